method: lucir
data: [cifar100]
experiences: 6
benchmark: {class_order: 1993, first_task: 50}
options:
  initialization: paper
  transforms: {mean: [0.5071, 0.4866, 0.4409], std: [0.2009, 0.1984, 0.2023]}
published:
  average_accuracy: 0.6234
  source: Li et al., LibContinual, Table II
