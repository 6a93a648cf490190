method: l2p
data: [imagenet_r]
experiences: 10
epochs: 10
batch_size: 32
options:
  initialization: paper
  transforms: {mean: [0, 0, 0], std: [1, 1, 1]}
published:
  last_accuracy: 0.6157
  source: Wang et al., ECCV 2022, arXiv:2204.04799, with --options.batch_voting true
  needs: {options: {batch_voting: true}}
  comparable: false  # These settings are LAMDA-PILOT's. The paper has other weights and prompts.
