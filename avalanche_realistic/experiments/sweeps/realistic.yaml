# The hardest test: 5-datasets with its classes mixed, blurry boundaries and a long tail, in one pass
# and 16 MB. A method that refuses the stream or cannot fit the budget is listed in the report.
common:
  data: [cifar10, mnist, fashion_mnist, svhn, notmnist]
  setting: blurry
  experiences: 5
  benchmark: {imbalance: 0.01, tail: shuffled}
  online: true
  memory_budget: 16
  evaluate_every: 1000
methods: [ncm, strata, ranpac, l2p, dualprompt, coda_prompt, inflora, sd_lora, moe_adapter, rapf,
  er_ace, er_aml, lwf, icarl]
seeds: [0, 1, 2]
report: {columns: [last, anytime, tail, memory], baseline: ncm}
