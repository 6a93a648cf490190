method: inflora
data: [imagenet_r]
experiences: 10
benchmark: {class_order: natural}
epochs: 50
options:
  transforms: {crop: 0.875}
  horizon: 10
  threshold: 0.98
published:
  last_accuracy: 0.7565
  source: Liang and Li, CVPR 2024, arXiv:2404.00228, on their own 80/20 split
  comparable: false  # the split of the images is not ours
