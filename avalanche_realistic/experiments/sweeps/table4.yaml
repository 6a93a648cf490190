# The LibContinual paper's Table IV: the same 50 classes, grouped by data set or at random.
common:
  as_published: true
  # These undo the recipes' own tasks: classes are ordered by the seed, and tested without a task.
  experiences: 5
  benchmark: {class_order: null, first_task: null, task_aware: false, validation: 0}
  data: [cifar10, mnist, fashion_mnist, svhn, notmnist]
  published: {source: "Li et al., LibContinual, Table IV"}
methods:
  - &lwf
    recipe: lwf_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.3979, average_accuracy: 0.6423}
  - <<: *lwf
    setting: category_randomized
    published: {last_accuracy: 0.5486, average_accuracy: 0.7412}
  - &ewc
    recipe: ewc_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.2624, average_accuracy: 0.5324}
  - <<: *ewc
    setting: category_randomized
    published: {last_accuracy: 0.287, average_accuracy: 0.4946}
  - &icarl
    recipe: icarl_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.8118, average_accuracy: 0.857}
  - <<: *icarl
    setting: category_randomized
    published: {last_accuracy: 0.8179, average_accuracy: 0.9032}
  - &bic
    recipe: bic_cifar100
    options: {memory_size: 1000}
    setting: cross_domain
    published: {last_accuracy: 0.5164, average_accuracy: 0.6698}
  - <<: *bic
    setting: category_randomized
    published: {last_accuracy: 0.4754, average_accuracy: 0.7219}
  - &lucir
    recipe: lucir_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.6669, average_accuracy: 0.7694}
  - <<: *lucir
    setting: category_randomized
    published: {last_accuracy: 0.4951, average_accuracy: 0.7475}
  - &wa
    recipe: wa_cifar100
    options: {memory_size: 2000}
    setting: cross_domain
    published: {last_accuracy: 0.8356, average_accuracy: 0.8764}
  - <<: *wa
    setting: category_randomized
    published: {last_accuracy: 0.7151, average_accuracy: 0.8533}
  - &gpm
    recipe: gpm_cifar100
    schedule: {validation: false}
    setting: cross_domain
    published: {last_accuracy: 0.6987, average_accuracy: 0.8108}
  - <<: *gpm
    setting: category_randomized
    published: {last_accuracy: 0.6251, average_accuracy: 0.7643}
  - &er_aml
    recipe: er_aml_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.8411, average_accuracy: 0.8022}
  - <<: *er_aml
    setting: category_randomized
    published: {last_accuracy: 0.8012, average_accuracy: 0.8694}
  - &er_ace
    recipe: er_ace_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.8585, average_accuracy: 0.8176}
  - <<: *er_ace
    setting: category_randomized
    published: {last_accuracy: 0.8269, average_accuracy: 0.8847}
  - &trgp
    recipe: trgp_cifar100
    schedule: {validation: false}
    setting: cross_domain
    published: {last_accuracy: 0.6043, average_accuracy: 0.7236}
  - <<: *trgp
    setting: category_randomized
    published: {last_accuracy: 0.542, average_accuracy: 0.7251}
  - &l2p
    recipe: l2p_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.6469, average_accuracy: 0.8269}
  - <<: *l2p
    setting: category_randomized
    published: {last_accuracy: 0.4759, average_accuracy: 0.6739}
  - &ocm
    recipe: ocm_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.8372, average_accuracy: 0.7849}
  - <<: *ocm
    setting: category_randomized
    published: {last_accuracy: 0.814, average_accuracy: 0.8777}
  - &dualprompt
    recipe: dualprompt_cifar100
    drop_last: false
    setting: cross_domain
    published: {last_accuracy: 0.7353, average_accuracy: 0.8705}
  - <<: *dualprompt
    setting: category_randomized
    published: {last_accuracy: 0.5281, average_accuracy: 0.7121}
  - &api
    recipe: api_cifar100
    schedule: {validation: false}
    options: {horizon: 5}
    setting: cross_domain
    published: {last_accuracy: 0.6285, average_accuracy: 0.7789}
  - <<: *api
    setting: category_randomized
    published: {last_accuracy: 0.6248, average_accuracy: 0.7702}
  - &coda_prompt
    recipe: coda_prompt_cifar100
    drop_last: false
    options: {components_per_task: 20}
    setting: cross_domain
    published: {last_accuracy: 0.7154, average_accuracy: 0.8699}
  - <<: *coda_prompt
    setting: category_randomized
    published: {last_accuracy: 0.5535, average_accuracy: 0.7594}
  - &ranpac
    recipe: ranpac_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.871, average_accuracy: 0.9433}
  - <<: *ranpac
    setting: category_randomized
    published: {last_accuracy: 0.5802, average_accuracy: 0.7705}
  - &inflora
    recipe: inflora_cifar100
    options: {horizon: 5}
    setting: cross_domain
    published: {last_accuracy: 0.8367, average_accuracy: 0.9278}
  - <<: *inflora
    setting: category_randomized
    published: {last_accuracy: 0.5713, average_accuracy: 0.7741}
  - &moe_adapter
    recipe: moe_adapter_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.5294, average_accuracy: 0.7748}
  - <<: *moe_adapter
    setting: category_randomized
    published: {last_accuracy: 0.7678, average_accuracy: 0.874}
  - &rapf
    recipe: rapf_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.8788, average_accuracy: 0.9227}
  - <<: *rapf
    setting: category_randomized
    published: {last_accuracy: 0.804, average_accuracy: 0.8757}
  - &sd_lora
    recipe: sd_lora_cifar100
    setting: cross_domain
    published: {last_accuracy: 0.6903, average_accuracy: 0.8778}
  - <<: *sd_lora
    setting: category_randomized
    published: {last_accuracy: 0.7339, average_accuracy: 0.8364}
seeds: [0, 1, 2, 3, 4]
