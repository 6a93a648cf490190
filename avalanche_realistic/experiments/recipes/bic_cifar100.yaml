method: bic
data: [cifar100]
experiences: 5
benchmark: {class_order: 1993}
options:
  initialization: paper
  transforms: {mean: [0.5071, 0.4866, 0.4409], std: [0.2673, 0.2564, 0.2762]}
published:
  last_accuracy: 0.5409
  source: Li et al., LibContinual, Table II
