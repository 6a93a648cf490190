method: er_ace
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
online: true
published:
  last_accuracy: 0.2604
  source: Li et al., LibContinual, Table II
