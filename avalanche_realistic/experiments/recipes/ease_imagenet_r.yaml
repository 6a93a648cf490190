method: ease
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
batch_size: 16
optimizer: {name: SGD, lr: 0.05, weight_decay: 0.005}
options:
  initialization: paper
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.7617
  average_accuracy: 0.8174
  source: The log of Zhou et al., CVPR 2024, in sun-hailong/CVPR24-Ease
