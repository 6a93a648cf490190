method: sd_lora
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
options:
  initialization: paper
  magnitude: 0.8
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.8801
  average_accuracy: 0.9254
  source: Wu et al., ICLR 2025, arXiv:2501.13198
