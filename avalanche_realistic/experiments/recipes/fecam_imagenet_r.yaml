method: fecam
data: [imagenet_r]
experiences: 10
benchmark: {class_order: natural}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  shrinkage: 10
  off_diagonal_shrinkage: 10
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.637
  source: Goswami et al., NeurIPS 2023, arXiv:2309.14062
  comparable: false  # The authors' script draws its own split and class order.
