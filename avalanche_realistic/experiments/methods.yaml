# Each method's plugin, the settings of its paper, and what an online run changes.
finetune:
  plugin: FinetunePlugin
  summary: Plain training on each task; the lower bound
  defaults:
    optimizer: {name: Adam, lr: 1.0e-4}
joint:
  plugin: JointPlugin
  summary: Retrains on all data so far; the upper bound
  defaults:
    optimizer: {name: Adam, lr: 1.0e-4}
    schedule: {shape: warmup_cosine, warmup: 5}
ncm:
  plugin: NCMPlugin
  summary: Nearest class mean on frozen features
ranpac:
  plugin: RanPACPlugin
  summary: Ridge regression on randomly projected frozen features
  defaults:
    epochs: 20
    batch_size: 48
    optimizer: {name: SGD, lr: 0.01, momentum: 0.9, weight_decay: 5.0e-4}
    schedule: {shape: cosine}
  online:
    options: {online: true, tuning: none}
l2p:
  plugin: L2PPlugin
  summary: Each image picks prompts from a shared pool
  defaults:
    backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
    epochs: 5
    batch_size: 16
    optimizer: {name: Adam, lr: 0.001875}
dualprompt:
  plugin: DualPromptPlugin
  summary: Shared prefixes, and an expert prefix for each task
  defaults: &prefix_tuning
    backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
    epochs: 20
    batch_size: 128
    optimizer: {name: Adam, lr: 0.001}
    schedule: {shape: quarter_cosine}
coda_prompt:
  plugin: CodaPromptPlugin
  summary: Prefixes as attention-weighted sums of components
  defaults: *prefix_tuning
inflora:
  plugin: InfLoRAPlugin
  summary: Low-rank updates outside old tasks' input directions
  defaults:
    epochs: 20
    batch_size: 128
    optimizer: {name: Adam, lr: 5.0e-4}
    schedule: {shape: quarter_cosine}
  online:
    options: {online: true}
sd_lora:
  plugin: SDLoRAPlugin
  summary: Fixed low-rank directions with relearned magnitudes
  defaults:
    backbone: vit_base_patch16_224.augreg2_in21k_ft_in1k
    epochs: 20
    batch_size: 128
    optimizer: {name: SGD, lr: 0.008, momentum: 0.9}
gpm:
  plugin: GPMPlugin
  summary: Projects gradients away from old tasks' inputs
  defaults: &projection
    backbone: alexnet5
    epochs: 200
    batch_size: 64
    optimizer: {name: SGD, lr: 0.01}
    schedule: {shape: patience}
  online:
    options: {online: true}
trgp:
  plugin: TRGPPlugin
  summary: GPM, with learned scalings inside related tasks' spaces
  defaults: *projection
  online:
    options: {online: true}
api:
  plugin: APIPlugin
  summary: GPM, with layers that grow when they lose plasticity
  defaults: *projection
  online:
    options: {online: true}
zero_shot:
  plugin: ZeroShotPlugin
  summary: Plain CLIP, by the classes' names
  defaults:
    backbone: ViT-B-16-quickgelu.openai
moe_adapter:
  plugin: MoEAdapterPlugin
  summary: Mixtures of adapters in both of CLIP's towers
  defaults:
    backbone: ViT-B-16-quickgelu.openai
    batch_size: 128
    optimizer: {name: AdamW, lr: 0.001, weight_decay: 0.0}
    schedule: {shape: warmup_cosine, warmup: 30}
  online:
    options: {online: true}
rapf:
  plugin: RAPFPlugin
  summary: An adapter on CLIP features, with replay from class Gaussians
  defaults:
    backbone: ViT-B-16-quickgelu.openai
    epochs: 15
    batch_size: 100
    optimizer: {name: Adam, lr: 0.001}
    schedule: {shape: steps, milestones: [4, 10]}
