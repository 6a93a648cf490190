method: l2p
data: [imagenet_r]
experiences: 10
epochs: 10
batch_size: 32
published:
  last_accuracy: 0.6157
  source: Wang et al., ECCV 2022, arXiv:2204.04799, with batch voting, on their own 80/20 split
  comparable: false  # the split of the images is not ours
