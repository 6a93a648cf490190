method: moe_adapter
data: [imagenet_r]
experiences: 20
online: true
optimizer: {name: AdamW, lr: 0.001}
schedule: {shape: warmup_cosine, warmup: 30}
options:
  initialization: paper
  transforms: {mean: [0.48145466, 0.4578275, 0.40821073], std: [0.26862954, 0.26130258, 0.27577711]}
published:
  last_accuracy: 0.8659
  source: Li et al., LibContinual, Table III; the authors give none
  comparable: false  # LibContinual's split of the images is not published as a list.
