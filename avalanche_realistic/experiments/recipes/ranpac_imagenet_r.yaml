method: ranpac
data: [imagenet_r]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
options:
  tuning: ssf
  transforms: {interpolation: bicubic, crop: 0.875, scale: [0.05, 1.0], flip: true}
published:
  last_accuracy: 0.779
  source: McDonnell et al., NeurIPS 2023, arXiv:2307.02251, on their own 80/20 split
  comparable: false  # the split of the images is not ours
