# The paper's LeNet on all of CIFAR-10, with a short recipe and fewer networks, for a CPU.
name: cifar10-short
data: cifar10
model:
  source: lenet
  options: {init: he}
training:
  l2: 0.01
  steps: 8000
  learning_rate: 0.002
  warmup: 100
  schedule: cosine
  shuffle: false
  drop_dead_units: true
bootstrap:
  replicates: 50
delta:
  repetitions: 2
  estimators: [opg]
  max_rank: 1000
  ranks: [50, 100, 250, 500, 750, 1000]
compute:
  pack_size: 2
  delta_pack_size: 1
