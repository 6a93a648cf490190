method: icarl
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
optimizer: {name: SGD, lr: 0.05}
# The table names a step schedule but not its milestones, so these are LUCIR's.
schedule: {shape: steps, milestones: [80, 120]}
options:
  initialization: paper
  transforms: {mean: [0.5071, 0.4866, 0.4409], std: [0.2675, 0.2565, 0.2761]}
published:
  average_accuracy: 0.6367
  source: Li et al., LibContinual, Table II
