method: strata
data: [cifar100]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
memory_budget: 16
options:
  adapt: always
  initialization: paper
  transforms: {mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
published:
  source: Our own method, under the protocol of ranpac_cifar100
  comparable: false  # It has no published score.
