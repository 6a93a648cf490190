method: layup
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
options:
  initialization: paper
  tuning: adapter
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  source: The settings of ky-ah/LayUP, with its adapters
  comparable: false  # We could not check the paper's score.
