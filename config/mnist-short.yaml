# The paper's LeNet on all of MNIST, with a short recipe and fewer networks, for a CPU.
name: mnist-short
data: mnist
model:
  source: lenet
  options: {init: he}
training:
  l2: 0.01
  steps: 6000
  learning_rate: 0.01
  warmup: 100
  schedule: cosine
  shuffle: false
  drop_dead_units: true
bootstrap:
  replicates: 50
delta:
  repetitions: 4
  estimators: [opg]
  max_rank: 1000
  ranks: [25, 50, 100, 200, 400, 600, 800, 1000]
timing:
  rank: 600
compute:
  delta_pack_size: 2
