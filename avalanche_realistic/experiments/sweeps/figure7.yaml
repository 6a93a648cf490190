# The LibContinual paper's Figure 7: accuracy against memory, on four data sets. A method that cannot
# fit a budget fails before it trains, and the report lists it.
# Networks trained from scratch get ImageNet-R at 64 pixels; LibContinual gives its ResNets 224.
common:
  as_published: true
  # These undo the recipes' own tasks: classes are ordered by the seed, and tested without a task.
  experiences: null
  benchmark: {class_order: null, first_task: null, task_aware: false, validation: 0}
methods:
  - &lwf {recipe: lwf_cifar100, data: cifar100}
  - {<<: *lwf, data: cifar10}
  - {<<: *lwf, data: tiny_imagenet}
  - {<<: *lwf, data: imagenet_r, benchmark: {size: 64}}
  - &ewc {recipe: ewc_cifar100, data: cifar100}
  - {<<: *ewc, data: cifar10}
  - {<<: *ewc, data: tiny_imagenet}
  - {<<: *ewc, data: imagenet_r, benchmark: {size: 64}}
  - &icarl {recipe: icarl_cifar100, data: cifar100}
  - {<<: *icarl, data: cifar10}
  - {<<: *icarl, data: tiny_imagenet}
  - {<<: *icarl, data: imagenet_r, benchmark: {size: 64}}
  - &bic {recipe: bic_cifar100, data: cifar100}
  - {<<: *bic, data: cifar10}
  - {<<: *bic, data: tiny_imagenet}
  - {<<: *bic, data: imagenet_r, benchmark: {size: 64}}
  - &lucir {recipe: lucir_cifar100, data: cifar100}
  - {<<: *lucir, data: cifar10}
  - {<<: *lucir, data: tiny_imagenet}
  - {<<: *lucir, data: imagenet_r, benchmark: {size: 64}}
  - &wa {recipe: wa_cifar100, data: cifar100}
  - {<<: *wa, data: cifar10}
  - {<<: *wa, data: tiny_imagenet}
  - {<<: *wa, data: imagenet_r, benchmark: {size: 64}}
  - &gpm {recipe: gpm_cifar100, schedule: {validation: false}, data: cifar100}
  - {<<: *gpm, data: cifar10}
  - {<<: *gpm, data: tiny_imagenet}
  - {<<: *gpm, data: imagenet_r, benchmark: {size: 64}}
  - &er_aml {recipe: er_aml_cifar100, data: cifar100}
  - {<<: *er_aml, data: cifar10}
  - {<<: *er_aml, data: tiny_imagenet}
  - {<<: *er_aml, data: imagenet_r, benchmark: {size: 64}}
  - &er_ace {recipe: er_ace_cifar100, data: cifar100}
  - {<<: *er_ace, data: cifar10}
  - {<<: *er_ace, data: tiny_imagenet}
  - {<<: *er_ace, data: imagenet_r, benchmark: {size: 64}}
  - &trgp {recipe: trgp_cifar100, schedule: {validation: false}, data: cifar100}
  - {<<: *trgp, data: cifar10}
  - {<<: *trgp, data: tiny_imagenet}
  - {<<: *trgp, data: imagenet_r, benchmark: {size: 64}}
  - &api
    recipe: api_cifar100
    schedule: {validation: false}
    data: cifar100
    options: {horizon: 10}
  - {<<: *api, data: cifar10, options: {horizon: 5}}
  - {<<: *api, data: tiny_imagenet}
  - {<<: *api, data: imagenet_r, benchmark: {size: 64}}
  - &l2p {recipe: l2p_cifar100, data: cifar100}
  - {<<: *l2p, data: cifar10}
  - {<<: *l2p, data: tiny_imagenet}
  - {<<: *l2p, data: imagenet_r}
  - &ocm {recipe: ocm_cifar100, data: cifar100}
  - {<<: *ocm, data: cifar10}
  - {<<: *ocm, data: tiny_imagenet}
  - {<<: *ocm, data: imagenet_r, benchmark: {size: 64}}
  - &dualprompt {recipe: dualprompt_cifar100, drop_last: false, data: cifar100}
  - {<<: *dualprompt, data: cifar10}
  - {<<: *dualprompt, data: tiny_imagenet}
  - {<<: *dualprompt, data: imagenet_r}
  - &coda_prompt {recipe: coda_prompt_cifar100, drop_last: false, data: cifar100}
  - {<<: *coda_prompt, data: cifar10, options: {components_per_task: 20}}
  - {<<: *coda_prompt, data: tiny_imagenet}
  - {<<: *coda_prompt, data: imagenet_r}
  - &ranpac {recipe: ranpac_cifar100, data: cifar100}
  - {<<: *ranpac, data: cifar10}
  - {<<: *ranpac, data: tiny_imagenet}
  - {<<: *ranpac, data: imagenet_r}
  - &inflora {recipe: inflora_cifar100, data: cifar100}
  - {<<: *inflora, data: cifar10, options: {horizon: 5}}
  - {<<: *inflora, data: tiny_imagenet}
  - {<<: *inflora, data: imagenet_r}
  - &moe_adapter {recipe: moe_adapter_cifar100, data: cifar100}
  - {<<: *moe_adapter, data: cifar10}
  - {<<: *moe_adapter, data: tiny_imagenet}
  - {<<: *moe_adapter, data: imagenet_r}
  - &rapf {recipe: rapf_cifar100, data: cifar100}
  - {<<: *rapf, data: cifar10}
  - {<<: *rapf, data: tiny_imagenet}
  - {<<: *rapf, data: imagenet_r}
  - &sd_lora {recipe: sd_lora_cifar100, data: cifar100}
  - {<<: *sd_lora, data: cifar10}
  - {<<: *sd_lora, data: tiny_imagenet}
  - {<<: *sd_lora, data: imagenet_r}
budgets: [4, 16, 64, 100, 256, 440]
seeds: [0, 1, 2]
