method: slca
data: [imagenet_r]
experiences: 10
benchmark: {class_order: 1993}
backbone: vit_base_patch16_224.augreg_in21k
epochs: 50
schedule: {shape: steps, milestones: [40]}
options:
  initialization: paper
  transforms: {crop: 0.875, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
published:
  last_accuracy: 0.77
  source: Zhang et al., ICCV 2023, arXiv:2303.05118
  comparable: false  # The authors' split of the images is not known to be this one.
