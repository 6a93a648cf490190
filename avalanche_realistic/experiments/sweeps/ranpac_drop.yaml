# Why would RanPAC lose 29 points on category-randomized 5-datasets? Only its first-task tuning and
# its search for the ridge depend on the grouping of classes, so this switches each on and off.
common:
  method: ranpac
  data: [cifar10, mnist, fashion_mnist, svhn, notmnist]
  per_class: [20, 10]
  backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  epochs: 5
  batch_size: 16
  evaluate: final
methods:
  - {label: "frozen, fixed ridge", options: {tuning: none, ridge: 1.0e+5}}
  - {label: "frozen, searched ridge", options: {tuning: none}}
  - {label: "tuned, fixed ridge", options: {ridge: 1.0e+5}}
  - {label: "tuned, searched ridge"}
settings: [cross_domain, category_randomized]
seeds: [0, 1, 2]
