method: tuna
data: [cifar100]
experiences: 20
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
options:
  initialization: paper
  partner: newest
  orthogonality: 0.001
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.916
  average_accuracy: 0.9486
  source: The log of Wang et al., ICCV 2025, published with their code
