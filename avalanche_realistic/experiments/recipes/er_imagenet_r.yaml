method: er
data: [imagenet_r]
experiences: 10
benchmark: {class_order: natural}
backbone: vit_base_patch16_224.augreg_in21k_ft_in1k
batch_size: 128
optimizer: {name: SGD, lr: 0.01}
options:
  initialization: paper
  memory_size: 2000
  replay_size: 128
  transforms:
    {crop: 0.875, scale: [0.08, 1.0], crop_interpolation: bicubic, pad: 0, mean: [0, 0, 0], std: [1, 1, 1]}
published:
  source: The benchmark of aimagelab/mammoth
  comparable: false  # It lists no score, so the rate and the buffer's size are ours.
