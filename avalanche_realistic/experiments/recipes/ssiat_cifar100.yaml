method: ssiat
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  later_epochs: 10
  paired: false
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.9135
  average_accuracy: 0.9435
  source: Tan et al., CVPR 2024, arXiv:2403.19979; the mean of three seeds
  comparable: false  # The authors' configuration has 5 tasks, and their table does not say.
