# The exact settings of Nilsen et al. for CIFAR-10 (P = 122,570). Meant for a GPU.
name: cifar10
data: cifar10
model:
  source: lenet
  options: {init: normal}
training:
  l2: 0.01
  steps: 115000
  batch_size: 100
  schedule: [[0, 1.0e-3], [55000, 1.0e-4], [85000, 1.0e-5], [95000, 1.0e-6], [105000, 1.0e-7]]
  shuffle: false
bootstrap:
  replicates: 100
delta:
  repetitions: 16
  estimators: [opg]
  max_rank: 2500
  ranks: [100, 250, 500, 750, 1000, 1500, 2000, 2500]
ensemble:
  hybrid: false  # not in the paper, and at this K it would double the disk use
timing:
  rank: 1000
compute:
  delta_pack_size: 8
  memory_gb: 8
