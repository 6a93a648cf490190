method: inflora
data: [cifar100]
experiences: 10
benchmark: {class_order: natural}
schedule: {shape: quarter_cosine, delay: 1}
options:
  initialization: paper
  horizon: 10
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8651
  source: Liang and Li, CVPR 2024, arXiv:2404.00228
