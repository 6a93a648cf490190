method: lwf
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
published:
  average_accuracy: 0.4488
  source: Li et al., LibContinual, Table II
