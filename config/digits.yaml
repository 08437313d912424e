# The default study: the paper's full design on scikit-learn's digits. Nothing is downloaded.
name: digits
data: digits
model:
  source: mlp
  options: {hidden: [32]}
training:
  l2: 0.01
  steps: 1300
  learning_rate: 0.02
  schedule: cosine
  shuffle: false
bootstrap:
  replicates: 100
delta:
  repetitions: 16
  estimators: [refit, opg, hessian, sandwich, ggn, jackknife]
  max_rank: 300
  ranks: [5, 10, 25, 50, 100, 200, 300]
compute:
  delta_pack_size: 8
  fits_gb: 0  # they take a second each to make again, and 12 MB to keep
