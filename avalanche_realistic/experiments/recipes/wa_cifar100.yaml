method: wa
data: [cifar100]
experiences: 5
benchmark: {class_order: 1993}
options:
  initialization: paper
  memory_size: 10000
  clip: false
  transforms: {mean: [0.5071, 0.4866, 0.4409], std: [0.2675, 0.2565, 0.2761]}
published:
  last_accuracy: 0.5858
  source: Li et al., LibContinual, Table II
