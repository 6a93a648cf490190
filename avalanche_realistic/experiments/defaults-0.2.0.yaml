# The defaults and recipes of version 0.2.0, by which its folders are recognised and resumed.
# `options` holds each plugin's own defaults. An option that was added later belongs there too, with
# the value that gives that version's behaviour.
methods:
  finetune:
    defaults:
      optimizer: {name: Adam, lr: 0.0001}
    options:
      initialization: paper
      freeze_backbone: false
      masked: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  joint:
    defaults:
      optimizer: {name: Adam, lr: 0.0001}
      schedule: {shape: warmup_cosine, warmup: 5}
    options:
      initialization: paper
      only_last: false
      freeze_backbone: false
      masked: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  ncm:
    options:
      initialization: paper
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  strata:
    options:
      initialization: paper
      budget_mb: 16.0
      shrinkage: 0.5
      grid: 3
      shares: [3.0, 1.0, 3.0]
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  ranpac:
    defaults:
      epochs: 20
      batch_size: 48
      optimizer: {name: SGD, lr: 0.01, momentum: 0.9, weight_decay: 0.0005}
      schedule: {shape: cosine}
    online:
      options: {online: true, tuning: none}
    options:
      initialization: paper
      tuning: auto
      projection_size: 10000
      ridge: null
      online: false
      adapter_rank: 64
      dual: true
      seed: null
      transforms:
        interpolation: bicubic
        crop: 1.0
        scale: [0.05, 1.0]
        crop_interpolation: bilinear
        pad: 0
        flip: true
        mean: null
        std: null
  l2p:
    defaults:
      backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
      epochs: 5
      batch_size: 16
      optimizer: {name: Adam, lr: 0.001875}
    options:
      initialization: paper
      pool_size: 10
      length: 5
      top_k: 5
      pull: 1.0
      clip_norm: 1.0
      batch_voting: false
      read_class_token: false
      transforms:
        interpolation: bicubic
        crop: 0.875
        scale: [0.05, 1.0]
        crop_interpolation: bilinear
        pad: 0
        flip: true
        mean: null
        std: null
  dualprompt:
    defaults:
      backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
      epochs: 20
      batch_size: 128
      optimizer: {name: Adam, lr: 0.001}
      schedule: {shape: quarter_cosine}
    options:
      initialization: paper
      general_length: 6
      expert_length: 20
      general_blocks: null
      expert_blocks: null
      transforms:
        interpolation: bilinear
        crop: 1.0
        scale: [0.08, 1.0]
        crop_interpolation: bilinear
        pad: 0
        flip: true
        mean: null
        std: null
  coda_prompt:
    defaults:
      backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
      epochs: 20
      batch_size: 128
      optimizer: {name: Adam, lr: 0.001}
      schedule: {shape: quarter_cosine}
    options:
      initialization: paper
      components_per_task: 10
      length: 8
      blocks: null
      orthogonality: 0.0
      transforms:
        interpolation: bilinear
        crop: 1.0
        scale: [0.08, 1.0]
        crop_interpolation: bilinear
        pad: 0
        flip: true
        mean: null
        std: null
  inflora:
    defaults:
      epochs: 20
      batch_size: 128
      optimizer: {name: Adam, lr: 0.0005}
      schedule: {shape: quarter_cosine}
    online:
      options: {online: true}
    options:
      initialization: paper
      rank: 10
      threshold: 0.95
      horizon: null
      max_directions: null
      online: false
      transforms:
        interpolation: bilinear
        crop: 1.0
        scale: [0.08, 1.0]
        crop_interpolation: bilinear
        pad: 0
        flip: true
        mean: null
        std: null
  sd_lora:
    defaults:
      backbone: vit_base_patch16_224.augreg2_in21k_ft_in1k
      epochs: 20
      batch_size: 128
      optimizer: {name: SGD, lr: 0.008, momentum: 0.9}
    options:
      initialization: paper
      rank: 10
      magnitude: 1.0
      transforms:
        interpolation: bicubic
        crop: 0.875
        scale: [0.05, 1.0]
        crop_interpolation: bilinear
        pad: 0
        flip: true
        mean: null
        std: null
  gpm:
    defaults:
      backbone: alexnet5
      epochs: 200
      batch_size: 64
      optimizer: {name: SGD, lr: 0.01}
      schedule: {shape: patience}
    online:
      options: {online: true}
    options:
      initialization: paper
      threshold: 0.97
      horizon: null
      samples: 125
      max_columns: 20000
      layers: null
      shared_head: null
      train_norms: false
      batch_statistics: false
      max_directions: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  trgp:
    defaults:
      backbone: alexnet5
      epochs: 200
      batch_size: 64
      optimizer: {name: SGD, lr: 0.01}
      schedule: {shape: patience}
    online:
      options: {online: true}
    options:
      initialization: paper
      trust: 0.5
      most_trusted: 2
      collect_scaled: false
      threshold: 0.97
      horizon: null
      samples: 125
      max_columns: 20000
      layers: null
      shared_head: null
      train_norms: false
      batch_statistics: false
      max_directions: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  api:
    defaults:
      backbone: alexnet5
      epochs: 200
      batch_size: 64
      optimizer: {name: SGD, lr: 0.01}
      schedule: {shape: patience}
    online:
      options: {online: true}
    options:
      initialization: paper
      probe_epochs: 5
      probe_lr: 0.01
      pass_per_task: false
      threshold: 0.97
      horizon: null
      samples: 125
      max_columns: 20000
      layers: null
      shared_head: null
      train_norms: false
      batch_statistics: false
      max_directions: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  zero_shot:
    defaults: {backbone: ViT-B-16-quickgelu.openai}
    options:
      initialization: paper
      class_names: null
      template: null
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  moe_adapter:
    defaults:
      backbone: ViT-B-16-quickgelu.openai
      batch_size: 128
      optimizer: {name: AdamW, lr: 0.001, weight_decay: 0.0}
      schedule: {shape: warmup_cosine, warmup: 30}
    online:
      options: {online: true}
    options:
      initialization: paper
      experts: null
      top_k: 2
      rank: 64
      dropout: 0.1
      task_routers: false
      frozen_per_task: 2
      selector_threshold: null
      online: false
      class_names: null
      template: null
      transforms:
        interpolation: bicubic
        crop: 1.0
        scale: [0.9, 1.0]
        crop_interpolation: bicubic
        pad: 0
        flip: false
        mean: null
        std: null
  rapf:
    defaults:
      backbone: ViT-B-16-quickgelu.openai
      epochs: 15
      batch_size: 100
      optimizer: {name: Adam, lr: 0.001}
      schedule:
        shape: steps
        milestones: [4, 10]
    options:
      initialization: paper
      beta: 2.0
      classes_per_step: null
      pair_distance: 0.55
      fusion_bias: 0.6
      shrinkage: false
      class_names: null
      template: null
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  lwf:
    defaults:
      backbone: cifar_resnet32
      epochs: 100
      batch_size: 128
      optimizer: {name: SGD, lr: 0.1}
      schedule:
        shape: steps
        milestones: [30, 60, 90]
        gamma: 0.5
    options:
      initialization: paper
      alpha: 3.0
      temperature: 2.0
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 4,
        flip: true, mean: null, std: null}
  ewc:
    defaults:
      backbone: cifar_resnet32
      epochs: 100
      batch_size: 128
      optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 0.0005}
      schedule:
        shape: steps
        milestones: [60]
    online:
      options: {online: true}
      optimizer: {lr: 0.01}
    options:
      initialization: paper
      strength: 500.0
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 4,
        flip: true, mean: null, std: null}
  icarl:
    defaults:
      backbone: cifar_resnet32
      epochs: 170
      batch_size: 128
      optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 0.0005}
      schedule: {shape: cosine}
    online:
      options: {online: true}
      optimizer: {lr: 0.01}
    options:
      initialization: paper
      temperature: 2.0
      memory_size: 2000
      per_class: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 4,
        flip: true, mean: null, std: null}
  bic:
    defaults:
      backbone: cifar_resnet32
      epochs: 250
      batch_size: 128
      optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 0.0002}
      schedule:
        shape: steps
        milestones: [100, 150, 200]
    online:
      options: {online: true}
      optimizer: {lr: 0.01}
    options:
      initialization: paper
      held_out: 0.1
      temperature: 2.0
      memory_size: 2000
      per_class: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 4,
        flip: true, mean: null, std: null}
  wa:
    defaults:
      backbone: cifar_resnet32
      epochs: 250
      batch_size: 128
      optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 0.0002}
      schedule:
        shape: steps
        milestones: [100, 150, 200]
    online:
      options: {online: true}
      optimizer: {lr: 0.01}
    options:
      initialization: paper
      temperature: 2.0
      clip: true
      memory_size: 2000
      per_class: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 4,
        flip: true, mean: null, std: null}
  lucir:
    defaults:
      backbone: cifar_resnet32_signed
      epochs: 160
      batch_size: 128
      optimizer: {name: SGD, lr: 0.1, momentum: 0.9, weight_decay: 0.0005}
      schedule:
        shape: steps
        milestones: [80, 120]
    online:
      options: {online: true}
      optimizer: {lr: 0.01}
    options:
      initialization: paper
      feature_weight: 5.0
      margin: 0.5
      rivals: 2
      memory_size: 2000
      per_class: null
      online: false
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 4,
        flip: true, mean: null, std: null}
  er_ace:
    defaults:
      backbone: cifar_resnet18_slim
      batch_size: 10
      optimizer: {name: SGD, lr: 0.1}
    options:
      initialization: paper
      memory_size: 10000
      replay_size: 10
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  er_aml:
    defaults:
      backbone: cifar_resnet18_slim
      batch_size: 10
      optimizer: {name: SGD, lr: 0.1}
    options:
      initialization: paper
      temperature: 0.2
      memory_size: 10000
      replay_size: 10
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  ocm:
    defaults:
      backbone: cifar_resnet18
      batch_size: 10
      optimizer:
        name: Adam
        lr: 0.001
        betas: [0.9, 0.99]
        weight_decay: 0.0001
    options:
      initialization: paper
      memory_size: 5000
      replay_size: 64
      projection_size: 128
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  task_models:
    defaults:
      optimizer: {name: Adam, lr: 0.0001}
    options:
      initialization: paper
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
  gaussian:
    options:
      initialization: paper
      shrinkage: 0.5
      transforms: {interpolation: bicubic, crop: 1.0, scale: null, crop_interpolation: bilinear, pad: 0,
        flip: false, mean: null, std: null}
recipes:
  api_cifar100:
    method: api
    data: [cifar100]
    experiences: 20
    benchmark: {class_order: natural, task_aware: true, validation: 0.05}
    schedule: {shape: patience, validation: true}
    options:
      horizon: 20
      max_columns: [20184, 14400, 2500]
  bic_cifar100:
    method: bic
    data: [cifar100]
    experiences: 5
    benchmark: {class_order: 1993}
  coda_prompt_cifar100:
    method: coda_prompt
    data: [cifar100]
    experiences: 10
  coda_prompt_imagenet_r:
    method: coda_prompt
    data: [imagenet_r]
    experiences: 10
    epochs: 50
    options:
      transforms: {crop: 0.875}
  dualprompt_cifar100:
    method: dualprompt
    data: [cifar100]
    experiences: 10
  dualprompt_imagenet_r:
    method: dualprompt
    data: [imagenet_r]
    experiences: 10
    epochs: 50
    options:
      transforms: {crop: 0.875}
  er_ace_cifar100:
    method: er_ace
    data: [cifar100]
    experiences: 20
    benchmark: {class_order: 1993}
    online: true
  er_aml_cifar100:
    method: er_aml
    data: [cifar100]
    experiences: 20
    benchmark: {class_order: 1993}
    online: true
  ewc_cifar100:
    method: ewc
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: 1993}
  gpm_cifar100:
    method: gpm
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: natural, task_aware: true, validation: 0.05}
    schedule: {shape: patience, validation: true}
    options:
      horizon: 10
      max_columns: [20184, 14400, 2500]
  gpm_permuted_mnist:
    method: gpm
    data: [mnist]
    experiences: 10
    benchmark: {permuted: true, validation: 0.1}
    backbone: mlp
    epochs: 5
    batch_size: 10
    schedule: {shape: constant}
    options:
      threshold: [0.95, 0.99, 0.99]
      samples: 300
  icarl_cifar100:
    method: icarl
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: 1993}
  inflora_cifar100:
    method: inflora
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: natural}
    options: {horizon: 10}
  inflora_imagenet_r:
    method: inflora
    data: [imagenet_r]
    experiences: 10
    benchmark: {class_order: natural}
    epochs: 50
    options:
      transforms: {crop: 0.875}
      horizon: 10
      threshold: 0.98
  l2p_cifar100:
    method: l2p
    data: [cifar100]
    experiences: 10
  l2p_imagenet_r:
    method: l2p
    data: [imagenet_r]
    experiences: 10
    epochs: 10
    batch_size: 32
  lucir_cifar100:
    method: lucir
    data: [cifar100]
    experiences: 6
    benchmark: {class_order: 1993, first_task: 50}
  lwf_cifar100:
    method: lwf
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: 1993}
  moe_adapter_cifar100:
    method: moe_adapter
    data: [cifar100]
    experiences: 10
    benchmark:
      class_order: [87, 0, 52, 58, 44, 91, 68, 97, 51, 15, 94, 92, 10, 72, 49, 78, 61, 14, 8, 86,
        84, 96, 18, 24, 32, 45, 88, 11, 4, 67, 69, 66, 77, 47, 79, 93, 29, 50, 57, 83, 17, 81, 41,
        12, 37, 59, 25, 20, 80, 73, 1, 28, 6, 46, 62, 82, 53, 9, 31, 75, 38, 63, 33, 74, 27, 22, 36,
        3, 16, 21, 60, 19, 70, 90, 89, 43, 5, 42, 65, 76, 40, 30, 23, 85, 2, 95, 56, 48, 71, 64, 98,
        13, 99, 7, 34, 55, 54, 26, 35, 39]
  moe_adapter_imagenet_r:
    method: moe_adapter
    data: [imagenet_r]
    experiences: 20
  ocm_cifar100:
    method: ocm
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: 1993}
    online: true
  ranpac_cifar100:
    method: ranpac
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: 1993}
    backbone: vit_base_patch16_224.augreg_in21k
  ranpac_imagenet_r:
    method: ranpac
    data: [imagenet_r]
    experiences: 10
    benchmark: {class_order: 1993}
    backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
    options:
      tuning: ssf
      transforms:
        interpolation: bicubic
        crop: 0.875
        scale: [0.05, 1.0]
        flip: true
  rapf_cifar100:
    method: rapf
    data: [cifar100]
    experiences: 10
    benchmark:
      class_order: [87, 0, 52, 58, 44, 91, 68, 97, 51, 15, 94, 92, 10, 72, 49, 78, 61, 14, 8, 86,
        84, 96, 18, 24, 32, 45, 88, 11, 4, 67, 69, 66, 77, 47, 79, 93, 29, 50, 57, 83, 17, 81, 41,
        12, 37, 59, 25, 20, 80, 73, 1, 28, 6, 46, 62, 82, 53, 9, 31, 75, 38, 63, 33, 74, 27, 22, 36,
        3, 16, 21, 60, 19, 70, 90, 89, 43, 5, 42, 65, 76, 40, 30, 23, 85, 2, 95, 56, 48, 71, 64, 98,
        13, 99, 7, 34, 55, 54, 26, 35, 39]
    options: {classes_per_step: 2}
  rapf_imagenet_r:
    method: rapf
    data: [imagenet_r]
    experiences: 10
    batch_size: 64
    options: {beta: 1, classes_per_step: 5, pair_distance: 0.65, fusion_bias: 0.7, shrinkage: true}
  sd_lora_cifar100:
    method: sd_lora
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: 1993}
  sd_lora_imagenet_r:
    method: sd_lora
    data: [imagenet_r]
    experiences: 10
    optimizer: {lr: 0.01}
  trgp_cifar100:
    method: trgp
    data: [cifar100]
    experiences: 10
    benchmark: {class_order: natural, task_aware: true, validation: 0.05}
    schedule: {shape: patience, validation: true}
    options:
      horizon: 10
      max_columns: [20184, 14400, 2500]
  trgp_permuted_mnist:
    method: trgp
    data: [mnist]
    experiences: 10
    benchmark: {permuted: true, task_aware: true, validation: 0.1}
    backbone: mlp
    epochs: 5
    batch_size: 10
    schedule: {shape: constant}
    options:
      threshold: [0.95, 0.99, 0.99]
      samples: 300
  wa_cifar100:
    method: wa
    data: [cifar100]
    experiences: 5
    benchmark: {class_order: 1993}
    options: {memory_size: 10000, clip: false}
