method: dualprompt
data: [cifar100]
experiences: 10
drop_last: true
options:
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8305
  source: Smith et al., CVPR 2023, arXiv:2211.13218
