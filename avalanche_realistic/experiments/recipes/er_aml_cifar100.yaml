method: er_aml
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
online: true
published:
  last_accuracy: 0.1807
  source: Li et al., LibContinual, Table II
