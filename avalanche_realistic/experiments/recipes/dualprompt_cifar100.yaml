method: dualprompt
data: [cifar100]
experiences: 10
drop_last: true
schedule: {shape: quarter_cosine, delay: 1}
options:
  initialization: paper
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8305
  source: Smith et al., CVPR 2023, arXiv:2211.13218
