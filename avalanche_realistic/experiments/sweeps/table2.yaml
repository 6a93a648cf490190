# The LibContinual paper's Table II: each method's published CIFAR-100 experiment.
methods:
  - api_cifar100
  - bic_cifar100
  - coda_prompt_cifar100
  - dualprompt_cifar100
  - er_ace_cifar100
  - er_aml_cifar100
  - ewc_cifar100
  - gpm_cifar100
  - icarl_cifar100
  - inflora_cifar100
  - l2p_cifar100
  - lucir_cifar100
  - lwf_cifar100
  - moe_adapter_cifar100
  - ocm_cifar100
  - ranpac_cifar100
  - rapf_cifar100
  - sd_lora_cifar100
  - trgp_cifar100
  - wa_cifar100
seeds: [0, 1, 2]
