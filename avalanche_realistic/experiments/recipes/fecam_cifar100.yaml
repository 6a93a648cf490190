method: fecam
data: [cifar100]
experiences: 10
benchmark: {class_order: natural}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.857
  source: Goswami et al., NeurIPS 2023, arXiv:2309.14062
