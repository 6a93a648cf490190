method: sd_lora
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
published:
  last_accuracy: 0.8801
  source: Wu et al., ICLR 2025, arXiv:2501.13198
