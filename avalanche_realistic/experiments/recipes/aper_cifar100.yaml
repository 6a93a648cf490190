method: aper
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8514
  average_accuracy: 0.9061
  source: The log of Zhou et al., IJCV 2024, in zhoudw-zdw/RevisitingCIL
