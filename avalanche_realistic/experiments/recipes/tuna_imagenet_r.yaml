method: tuna
data: [imagenet_r_pilot]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
epochs: 10
batch_size: 32
optimizer: {name: SGD, lr: 0.02}
options:
  initialization: paper
  partner: newest
  orthogonality: 0.001
  ageing: true
  transforms: {crop: 0.875, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.793
  average_accuracy: 0.8409
  source: The log of Wang et al., ICCV 2025, published with their code
