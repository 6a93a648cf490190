method: mos
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
epochs: 10
batch_size: 16
optimizer: {name: SGD, lr: 0.05, weight_decay: 0.005}
options:
  initialization: paper
  merging: code
  alignment_decay: 0.005
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.7783
  average_accuracy: 0.8275
  source: The log of Sun et al., AAAI 2025, in sun-hailong/AAAI25-MOS
