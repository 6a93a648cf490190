method: gpm
data: [mnist]
experiences: 10
benchmark: {permuted: true, validation: 0.1}
backbone: mlp
epochs: 5
batch_size: 10
schedule: {shape: constant}
options:
  initialization: paper
  threshold: [0.95, 0.99, 0.99]
  samples: 300
  transforms: {mean: [0.1307], std: [0.3081]}
published:
  last_accuracy: 0.9391
  source: Saha et al., ICLR 2021, arXiv:2103.09762
