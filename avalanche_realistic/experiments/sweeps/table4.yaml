# The LibContinual paper's Table IV: the same 50 classes, grouped by data set or at random.
common:
  data: [cifar10, mnist, fashion_mnist, svhn, notmnist]
methods: [lwf, ewc, icarl, bic, lucir, wa, er_ace, er_aml, ocm, gpm, trgp, api, l2p, dualprompt,
  coda_prompt, ranpac, inflora, sd_lora, moe_adapter, rapf]
settings: [cross_domain, category_randomized]
seeds: [0, 1, 2, 3, 4]
