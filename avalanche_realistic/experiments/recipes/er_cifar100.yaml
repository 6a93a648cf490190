method: er
data: [cifar100]
experiences: 10
benchmark: {class_order: natural}
schedule: {shape: steps, milestones: [35, 45], gamma: 0.2}
options:
  initialization: paper
  memory_size: 500
  transforms: {mean: [0.5071, 0.4867, 0.4408], std: [0.2675, 0.2565, 0.2761]}
published:
  source: The benchmark of aimagelab/mammoth
  comparable: false  # Mammoth lists no score for ER here.
