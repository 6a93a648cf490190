method: moe_adapter
data: [imagenet_r]
experiences: 20
published:
  last_accuracy: 0.8659
  source: Li et al., LibContinual, Table III, with --online; the authors give none
  comparable: false  # the split of the images is not ours
