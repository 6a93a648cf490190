# The LibContinual paper's Figure 7: accuracy against memory. Methods that cannot fit a budget fail
# before they train, and the report lists them.
common: {data: [cifar100], experiences: 10}
methods: [lwf, ewc, icarl, bic, lucir, wa, er_ace, er_aml, ocm, gpm, trgp, api, l2p, dualprompt,
  coda_prompt, ranpac, inflora, sd_lora, moe_adapter, rapf]
budgets: [4, 16, 64, 256]
seeds: [0, 1, 2]
