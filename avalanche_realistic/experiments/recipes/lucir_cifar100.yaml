method: lucir
data: [cifar100]
experiences: 6
benchmark: {class_order: 1993, first_task: 50}
published:
  average_accuracy: 0.6234
  source: Li et al., LibContinual, Table II
