# The LibContinual paper's Table II and Figure 6: 28 published CIFAR-100 experiments, in its order.
# A recipe brings the score of the code that it follows. The other rows have LibContinual's own.
common: {as_published: true}
methods:
  - lwf_cifar100
  - recipe: lwf_cifar100
    label: lwf b0-20-5
    experiences: 5
    published: {average_accuracy: 0.5638, source: &table "Li et al., LibContinual, Table II"}
  - ewc_cifar100
  - recipe: ewc_cifar100
    label: ewc b0-20-5
    experiences: 5
    published: {last_accuracy: 0.2055, source: *table}
  - icarl_cifar100
  - recipe: icarl_cifar100
    label: icarl b0-20-5
    experiences: 5
    published: {average_accuracy: 0.6683, source: *table}
  - bic_cifar100
  - recipe: bic_cifar100
    label: bic b50-50-2
    experiences: 2
    published: {last_accuracy: 0.6303, source: *table}
  - lucir_cifar100
  - recipe: lucir_cifar100
    label: lucir b50-5-11
    experiences: 11
    published: {average_accuracy: 0.5822, source: *table}
  - wa_cifar100
  - recipe: wa_cifar100
    label: wa b0-10-10
    experiences: 10
    published: {last_accuracy: 0.5162, source: *table}
  - gpm_cifar100
  - er_aml_cifar100
  - er_ace_cifar100
  - trgp_cifar100
  - api_cifar100
  - l2p_cifar100
  - ocm_cifar100
  - recipe: ocm_cifar100
    label: ocm b0-2-50
    experiences: 50
    published: {last_accuracy: 0.4277, source: *table}
  - dualprompt_cifar100
  - coda_prompt_cifar100
  - ranpac_cifar100
  - recipe: ranpac_cifar100
    label: ranpac b0-20-5
    experiences: 5
    published: {last_accuracy: 0.9243, source: *table}
  - inflora_cifar100
  - moe_adapter_cifar100
  - rapf_cifar100
  - sd_lora_cifar100
seeds: [0, 1, 2, 3, 4]
