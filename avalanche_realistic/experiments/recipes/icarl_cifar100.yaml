method: icarl
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
published:
  average_accuracy: 0.6367
  source: Li et al., LibContinual, Table II
