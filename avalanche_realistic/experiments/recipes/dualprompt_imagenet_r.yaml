method: dualprompt
data: [imagenet_r]
experiences: 10
epochs: 50
options:
  transforms: {crop: 0.875}
published:
  last_accuracy: 0.7132
  source: Smith et al., CVPR 2023, arXiv:2211.13218, on their own 80/20 split
  comparable: false  # the split of the images is not ours
