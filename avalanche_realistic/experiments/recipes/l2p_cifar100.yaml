method: l2p
data: [cifar100]
experiences: 10
options:
  initialization: paper
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8285
  source: Li et al., LibContinual, Table II, with --options.batch_voting true
  needs: {options: {batch_voting: true}}
