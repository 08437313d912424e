# The exact settings of Nilsen et al. for MNIST (P = 93,322). Meant for a GPU.
name: mnist
data: mnist
model:
  source: lenet
  options: {init: normal}
training:
  l2: 0.01
  steps: 90000
  batch_size: 100
  schedule: [[0, 1.0e-3], [60000, 1.0e-4], [70000, 1.0e-5], [80000, 1.0e-6]]
  shuffle: false
bootstrap:
  replicates: 100
delta:
  repetitions: 16
  estimators: [opg]
  max_rank: 1500
  ranks: [50, 100, 200, 400, 600, 800, 1000, 1250, 1500]
timing:
  rank: 600
compute:
  delta_pack_size: 8
