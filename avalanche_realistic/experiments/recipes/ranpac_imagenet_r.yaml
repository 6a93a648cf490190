method: ranpac
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
options:
  initialization: paper
  tuning: ssf
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.779
  source: McDonnell et al., NeurIPS 2023, arXiv:2307.02251
