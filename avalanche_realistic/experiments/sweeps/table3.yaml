# The LibContinual paper's Table III: one pass in batches of 10, at the learning rates of Table II.
# The paper gives no task counts: here CIFAR-10 has 5 and the others 10. Our methods read each
# image once, where LibContinual's read a task again to herd, tune or gather statistics.
# Networks trained from scratch get ImageNet-R at 64 pixels; LibContinual gives its ResNets 224.
# Its split of ImageNet-R is not published as a list, so those runs carry no published score.
common:
  as_published: true
  # These undo the recipes' own tasks: classes are ordered by the seed, and tested without a task.
  experiences: null
  benchmark: {class_order: null, first_task: null, task_aware: false, validation: 0}
  online: true
  published: {source: "Li et al., LibContinual, Table III"}
methods:
  - &lwf
    recipe: lwf_cifar100
    optimizer: {lr: 0.3}
    data: cifar100
    published: {last_accuracy: 0.0922, average_accuracy: 0.1353}
  - {<<: *lwf, data: cifar10, published: {last_accuracy: 0.266, average_accuracy: 0.4654}}
  - {<<: *lwf, data: tiny_imagenet, published: {last_accuracy: 0.0749, average_accuracy: 0.1105}}
  - {<<: *lwf, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &ewc
    recipe: ewc_cifar100
    optimizer: {lr: 0.1}
    data: cifar100
    published: {last_accuracy: 0.0527, average_accuracy: 0.1151}
  - {<<: *ewc, data: cifar10, published: {last_accuracy: 0.1, average_accuracy: 0.3591}}
  - {<<: *ewc, data: tiny_imagenet, published: {last_accuracy: 0.05, average_accuracy: 0.0937}}
  - {<<: *ewc, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &icarl
    recipe: icarl_cifar100
    optimizer: {lr: 0.05}
    data: cifar100
    published: {last_accuracy: 0.1616, average_accuracy: 0.1974}
  - {<<: *icarl, data: cifar10, published: {last_accuracy: 0.4278, average_accuracy: 0.5571}}
  - {<<: *icarl, data: tiny_imagenet, published: {last_accuracy: 0.1054, average_accuracy: 0.1287}}
  - {<<: *icarl, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &bic
    recipe: bic_cifar100
    optimizer: {lr: 0.1}
    data: cifar100
    published: {last_accuracy: 0.0597, average_accuracy: 0.13}
  - {<<: *bic, data: cifar10, published: {last_accuracy: 0.2762, average_accuracy: 0.4579}}
  - {<<: *bic, data: tiny_imagenet, published: {last_accuracy: 0.0223, average_accuracy: 0.0485}}
  - {<<: *bic, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &lucir
    recipe: lucir_cifar100
    optimizer: {lr: 0.1}
    data: cifar100
    published: {last_accuracy: 0.0651, average_accuracy: 0.1281}
  - {<<: *lucir, data: cifar10, published: {last_accuracy: 0.2363, average_accuracy: 0.4502}}
  - {<<: *lucir, data: tiny_imagenet, published: {last_accuracy: 0.031, average_accuracy: 0.0694}}
  - {<<: *lucir, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &wa
    recipe: wa_cifar100
    optimizer: {lr: 0.1}
    data: cifar100
    options: {memory_size: 2000}
    published: {last_accuracy: 0.0952, average_accuracy: 0.1861}
  - {<<: *wa, data: cifar10, published: {last_accuracy: 0.3718, average_accuracy: 0.5294}}
  - {<<: *wa, data: tiny_imagenet, published: {last_accuracy: 0.0399, average_accuracy: 0.0917}}
  - {<<: *wa, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &gpm
    recipe: gpm_cifar100
    optimizer: {lr: 0.01}
    schedule: {validation: false}
    data: cifar100
    published: {last_accuracy: 0.134, average_accuracy: 0.2249}
  - {<<: *gpm, data: cifar10, published: {last_accuracy: 0.2924, average_accuracy: 0.47}}
  - {<<: *gpm, data: tiny_imagenet, published: {last_accuracy: 0.0241, average_accuracy: 0.0513}}
  - {<<: *gpm, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &er_aml
    recipe: er_aml_cifar100
    optimizer: {lr: 0.1}
    data: cifar100
    published: {last_accuracy: 0.2167, average_accuracy: 0.2807}
  - {<<: *er_aml, data: cifar10, published: {last_accuracy: 0.5082, average_accuracy: 0.6564}}
  - {<<: *er_aml, data: tiny_imagenet, published: {last_accuracy: 0.1529, average_accuracy: 0.2032}}
  - <<: *er_aml
    data: imagenet_r
    options: {memory_size: 20000}
    benchmark: {size: 64}
    published: {comparable: false}
  - &er_ace
    recipe: er_ace_cifar100
    optimizer: {lr: 0.1}
    data: cifar100
    published: {last_accuracy: 0.2471, average_accuracy: 0.3242}
  - {<<: *er_ace, data: cifar10, published: {last_accuracy: 0.4835, average_accuracy: 0.6557}}
  - {<<: *er_ace, data: tiny_imagenet, published: {last_accuracy: 0.2062, average_accuracy: 0.2653}}
  - <<: *er_ace
    data: imagenet_r
    options: {memory_size: 20000}
    benchmark: {size: 64}
    published: {comparable: false}
  - &trgp
    recipe: trgp_cifar100
    optimizer: {lr: 0.01}
    schedule: {validation: false}
    data: cifar100
    published: {last_accuracy: 0.1336, average_accuracy: 0.2301}
  - {<<: *trgp, data: cifar10, published: {last_accuracy: 0.2706, average_accuracy: 0.4673}}
  - {<<: *trgp, data: tiny_imagenet, published: {last_accuracy: 0.0209, average_accuracy: 0.05}}
  - {<<: *trgp, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &api
    recipe: api_cifar100
    optimizer: {lr: 0.01}
    schedule: {validation: false}
    data: cifar100
    options: {horizon: 10}
    published: {last_accuracy: 0.1285, average_accuracy: 0.2627}
  - <<: *api
    data: cifar10
    options: {horizon: 5}
    published: {last_accuracy: 0.2666, average_accuracy: 0.4444}
  - {<<: *api, data: tiny_imagenet, published: {last_accuracy: 0.0167, average_accuracy: 0.0511}}
  - {<<: *api, data: imagenet_r, benchmark: {size: 64}, published: {comparable: false}}
  - &l2p
    recipe: l2p_cifar100
    optimizer: {lr: 0.001875}
    data: cifar100
    published: {last_accuracy: 0.7907, average_accuracy: 0.8468}
  - {<<: *l2p, data: cifar10, published: {last_accuracy: 0.8761, average_accuracy: 0.937}}
  - {<<: *l2p, data: tiny_imagenet, published: {last_accuracy: 0.8247, average_accuracy: 0.8709}}
  - {<<: *l2p, data: imagenet_r, published: {comparable: false}}
  - &ocm
    recipe: ocm_cifar100
    optimizer: {lr: 0.001}
    data: cifar100
    published: {last_accuracy: 0.412, average_accuracy: 0.44}
  - {<<: *ocm, data: cifar10, published: {last_accuracy: 0.7791, average_accuracy: 0.8236}}
  - {<<: *ocm, data: tiny_imagenet, published: {last_accuracy: 0.2004, average_accuracy: 0.248}}
  - <<: *ocm
    data: imagenet_r
    options: {memory_size: 2000}
    benchmark: {size: 64}
    published: {comparable: false}
  - &dualprompt
    recipe: dualprompt_cifar100
    optimizer: {lr: 0.001}
    data: cifar100
    published: {last_accuracy: 0.7622, average_accuracy: 0.8328}
  - {<<: *dualprompt, data: cifar10, published: {last_accuracy: 0.8234, average_accuracy: 0.91}}
  - <<: *dualprompt
    data: tiny_imagenet
    published: {last_accuracy: 0.8121, average_accuracy: 0.8606}
  - {<<: *dualprompt, data: imagenet_r, published: {comparable: false}}
  - &coda_prompt
    recipe: coda_prompt_cifar100
    optimizer: {lr: 0.001}
    data: cifar100
    published: {last_accuracy: 0.8173, average_accuracy: 0.8717}
  - <<: *coda_prompt
    data: cifar10
    options: {components_per_task: 20}
    published: {last_accuracy: 0.8448, average_accuracy: 0.9123}
  - <<: *coda_prompt
    data: tiny_imagenet
    published: {last_accuracy: 0.8442, average_accuracy: 0.8889}
  - {<<: *coda_prompt, data: imagenet_r, published: {comparable: false}}
  - &ranpac
    recipe: ranpac_cifar100
    optimizer: {lr: 0.01}
    data: cifar100
    published: {last_accuracy: 0.8814, average_accuracy: 0.9327}
  - {<<: *ranpac, data: cifar10, published: {last_accuracy: 0.9442, average_accuracy: 0.981}}
  - {<<: *ranpac, data: tiny_imagenet, published: {last_accuracy: 0.8409, average_accuracy: 0.9033}}
  - {<<: *ranpac, data: imagenet_r, published: {comparable: false}}
  - &inflora
    recipe: inflora_cifar100
    optimizer: {lr: 0.0005}
    data: cifar100
    published: {last_accuracy: 0.8296, average_accuracy: 0.8899}
  - <<: *inflora
    data: cifar10
    options: {horizon: 5}
    published: {last_accuracy: 0.8672, average_accuracy: 0.9232}
  - <<: *inflora
    data: tiny_imagenet
    published: {last_accuracy: 0.8033, average_accuracy: 0.8696}
  - {<<: *inflora, data: imagenet_r, published: {comparable: false}}
  - &moe_adapter
    recipe: moe_adapter_cifar100
    optimizer: {lr: 0.001}
    data: cifar100
    published: {last_accuracy: 0.7942, average_accuracy: 0.8603}
  - {<<: *moe_adapter, data: cifar10, published: {last_accuracy: 0.8921, average_accuracy: 0.9434}}
  - <<: *moe_adapter
    data: tiny_imagenet
    published: {last_accuracy: 0.7668, average_accuracy: 0.8371}
  - {<<: *moe_adapter, data: imagenet_r, published: {comparable: false}}
  - &rapf
    recipe: rapf_cifar100
    optimizer: {lr: 0.001}
    data: cifar100
    published: {last_accuracy: 0.7154, average_accuracy: 0.8074}
  - {<<: *rapf, data: cifar10, published: {last_accuracy: 0.9439, average_accuracy: 0.9662}}
  - {<<: *rapf, data: tiny_imagenet, published: {last_accuracy: 0.8165, average_accuracy: 0.8592}}
  - {<<: *rapf, data: imagenet_r, published: {comparable: false}}
  - &sd_lora
    recipe: sd_lora_cifar100
    optimizer: {lr: 0.008}
    data: cifar100
    published: {last_accuracy: 0.8278, average_accuracy: 0.8873}
  - {<<: *sd_lora, data: cifar10, published: {last_accuracy: 0.8916, average_accuracy: 0.9437}}
  - <<: *sd_lora
    data: tiny_imagenet
    published: {last_accuracy: 0.8872, average_accuracy: 0.9267}
  - {<<: *sd_lora, data: imagenet_r, published: {comparable: false}}
seeds: [0, 1, 2, 3, 4]
