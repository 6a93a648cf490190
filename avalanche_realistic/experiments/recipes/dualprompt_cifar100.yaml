method: dualprompt
data: [cifar100]
experiences: 10
published:
  last_accuracy: 0.8305
  source: Smith et al., CVPR 2023, arXiv:2211.13218
