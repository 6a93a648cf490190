method: coda_prompt
data: [imagenet_r]
experiences: 10
epochs: 50
drop_last: true
schedule: {shape: quarter_cosine, delay: 1}
options:
  initialization: paper
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.7545
  source: Smith et al., CVPR 2023, arXiv:2211.13218
