method: ease
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.858
  average_accuracy: 0.9151
  source: The log of Zhou et al., CVPR 2024, in sun-hailong/CVPR24-Ease
