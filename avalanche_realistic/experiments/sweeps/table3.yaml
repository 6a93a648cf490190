# The LibContinual paper's Table III: one pass in batches of 10.
common: {online: true}
methods: [lwf, ewc, icarl, bic, lucir, wa, er_ace, er_aml, ocm, gpm, trgp, api, l2p, dualprompt,
  coda_prompt, ranpac, inflora, sd_lora, moe_adapter, rapf]
data: [cifar10, cifar100, tiny_imagenet, imagenet_r]
seeds: [0, 1, 2, 3, 4]
