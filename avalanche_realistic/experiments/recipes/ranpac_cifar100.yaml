method: ranpac
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.922
  source: McDonnell et al., NeurIPS 2023, arXiv:2307.02251
