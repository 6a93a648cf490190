method: slca
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  transforms: {crop: 0.875, mean: [0.5071, 0.4867, 0.4408], std: [0.2675, 0.2565, 0.2761]}
published:
  last_accuracy: 0.9153
  source: Zhang et al., ICCV 2023, arXiv:2303.05118
