method: gpm
data: [cifar100]
experiences: 10
benchmark: {class_order: natural, task_aware: true, validation: 0.05}
schedule: {shape: patience, validation: true}
options:
  initialization: paper
  horizon: 10
  max_columns: [20184, 14400, 2500]
  transforms: {mean: [0.491373, 0.482353, 0.446667], std: [0.247059, 0.243529, 0.261569]}
published:
  last_accuracy: 0.7248
  source: Saha et al., ICLR 2021, arXiv:2103.09762, with --options.batch_statistics true
  needs: {options: {batch_statistics: true}}
