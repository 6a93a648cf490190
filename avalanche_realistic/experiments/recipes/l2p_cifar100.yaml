method: l2p
data: [cifar100]
experiences: 10
published:
  last_accuracy: 0.8383
  source: Wang et al., CVPR 2022, arXiv:2112.08654, with batch voting
  needs: {options: {batch_voting: true}}
