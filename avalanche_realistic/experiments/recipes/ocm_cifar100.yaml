method: ocm
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
online: true
published:
  last_accuracy: 0.4391
  source: Li et al., LibContinual, Table II
