method: inflora
data: [imagenet_r]
experiences: 10
benchmark: {class_order: natural}
epochs: 50
schedule: {shape: quarter_cosine, delay: 1}
options:
  initialization: paper
  horizon: 10
  threshold: 0.98
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.7565
  source: Liang and Li, CVPR 2024, arXiv:2404.00228
  comparable: false  # The authors split the images in another way.
