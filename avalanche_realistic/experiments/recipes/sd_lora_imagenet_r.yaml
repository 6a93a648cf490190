method: sd_lora
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1995}
optimizer: {lr: 0.01}
options:
  initialization: paper
  magnitude: 0.8
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.7734
  source: Wu et al., ICLR 2025, arXiv:2501.13198
