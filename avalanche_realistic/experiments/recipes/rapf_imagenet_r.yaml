method: rapf
data: [imagenet_r]
experiences: 10
batch_size: 64
options: {beta: 1, classes_per_step: 5, pair_distance: 0.65, fusion_bias: 0.7, shrinkage: true}
published:
  last_accuracy: 0.8028
  source: Huang et al., ECCV 2024, arXiv:2407.14143, on their own 80/20 split
  comparable: false  # the split of the images is not ours
