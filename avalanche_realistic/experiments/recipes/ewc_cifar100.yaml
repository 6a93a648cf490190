method: ewc
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
published:
  last_accuracy: 0.1095
  source: Li et al., LibContinual, Table II
