# Strata, frozen and adapting, on the whole of CIFAR-100 and of 5-datasets. It needs a GPU.
common:
  method: strata
  memory_budget: 16
  batch_size: 128
  evaluate: final
methods:
  - {label: "ViT-B, frozen", backbone: &base vit_base_patch16_224.augreg_in21k}
  - {label: "ViT-B, first", backbone: *base, options: {adapt: first}}
  - {label: "ViT-B, always", backbone: *base, options: {adapt: always}}
  - {label: "ViT-Tiny, frozen", backbone: &tiny vit_tiny_patch16_224.augreg_in21k_ft_in1k}
  - {label: "ViT-Tiny, first", backbone: *tiny, options: {adapt: first}}
  - {label: "ViT-Tiny, always", backbone: *tiny, options: {adapt: always}}
data:
  - {data: cifar100, experiences: 10, benchmark: {class_order: 1993}}
  - {data: [cifar10, mnist, fashion_mnist, svhn, notmnist], setting: category_randomized}
