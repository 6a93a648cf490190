method: mos
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  merging: code
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8925
  average_accuracy: 0.933
  source: The log of Sun et al., AAAI 2025, in sun-hailong/AAAI25-MOS
