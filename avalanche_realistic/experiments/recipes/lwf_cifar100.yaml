method: lwf
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
optimizer: {name: SGD, lr: 0.3}
options:
  initialization: paper
  transforms: {mean: [0.5071, 0.4866, 0.4409], std: [0.2675, 0.2565, 0.2761]}
published:
  average_accuracy: 0.4488
  source: Li et al., LibContinual, Table II
