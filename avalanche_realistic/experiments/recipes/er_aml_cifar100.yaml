method: er_aml
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
online: true
optimizer: {name: SGD, lr: 0.1}
options:
  initialization: paper
  transforms: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
published:
  last_accuracy: 0.1807
  source: Li et al., LibContinual, Table II
