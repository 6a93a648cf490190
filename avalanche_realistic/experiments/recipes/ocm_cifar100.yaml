method: ocm
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
online: true
optimizer: {name: Adam, lr: 0.001}
options:
  initialization: paper
  transforms: {mean: [0.491373, 0.482353, 0.446667], std: [0.247059, 0.243529, 0.261569]}
published:
  last_accuracy: 0.4391
  source: Li et al., LibContinual, Table II
