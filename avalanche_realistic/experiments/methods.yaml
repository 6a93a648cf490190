# Each method's plugin, the settings of its paper, and what an online run changes.
finetune:
  plugin: FinetunePlugin
  summary: Plain training on each task; the lower bound
  defaults:
    optimizer: {name: Adam, lr: 1.0e-4}
joint:
  plugin: JointPlugin
  summary: Retrains on all data so far; the upper bound
  defaults:
    optimizer: {name: Adam, lr: 1.0e-4}
    schedule: {shape: warmup_cosine, warmup: 5}
ncm:
  plugin: NCMPlugin
  summary: Nearest class mean on frozen features
ranpac:
  plugin: RanPACPlugin
  summary: Ridge regression on randomly projected frozen features
  defaults:
    epochs: 20
    batch_size: 48
    optimizer: {name: SGD, lr: 0.01, momentum: 0.9, weight_decay: 5.0e-4}
    schedule: {shape: cosine}
  online:
    options: {online: true, tuning: none}
