method: derpp
data: [cifar100]
experiences: 10
benchmark: {class_order: natural}
schedule: {shape: steps, milestones: [35, 45], gamma: 0.2}
options:
  initialization: paper
  memory_size: 500
  n_classes: 100
  transforms: {mean: [0.5071, 0.4867, 0.4408], std: [0.2675, 0.2565, 0.2761]}
published:
  last_accuracy: 0.3825
  source: The result that aimagelab/mammoth lists for its own run
