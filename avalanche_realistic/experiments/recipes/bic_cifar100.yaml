method: bic
data: [cifar100]
experiences: 5
benchmark: {class_order: 1993}
published:
  last_accuracy: 0.5409
  source: Li et al., LibContinual, Table II
