method: sd_lora
data: [imagenet_r]
experiences: 10
optimizer: {lr: 0.01}
published:
  last_accuracy: 0.7734
  source: Wu et al., ICLR 2025, arXiv:2501.13198, on their own 80/20 split
  comparable: false  # the split of the images is not ours
