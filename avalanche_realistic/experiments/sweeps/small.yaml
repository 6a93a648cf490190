# Online 5-datasets on a few images of each class, sized for two cores.
common:
  data: [cifar10, mnist, fashion_mnist, svhn, notmnist]
  per_class: [20, 10]
  backbone: vit_tiny_patch16_224.augreg_in21k_ft_in1k
  online: true
methods:
  - ncm
  - gaussian
  - {method: ranpac, memory_budget: 16}
  - {method: strata, memory_budget: 16}
  - method: finetune
    label: frozen head
    options: {freeze_backbone: true, masked: true}
    optimizer: {lr: 0.01}
  - {method: finetune, backbone: mlp, optimizer: {lr: 0.001}}
  - {method: gpm, backbone: mlp, optimizer: {lr: 0.05}}
  - {method: er_ace, backbone: mlp, memory_budget: 1}
  - {method: icarl, backbone: mlp, memory_budget: 2}
settings: [cross_domain, category_randomized]
seeds: [0, 1, 2]
