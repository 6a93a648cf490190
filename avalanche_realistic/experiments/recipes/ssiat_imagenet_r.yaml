method: ssiat
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  later_epochs: 10
  paired: false
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.7938
  average_accuracy: 0.8363
  source: Tan et al., CVPR 2024, arXiv:2403.19979; the mean of three seeds
