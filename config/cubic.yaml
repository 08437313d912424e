# The second default study: y = x³ with two levels of noise, from the review of Deep Ensembles.
name: cubic
data: cubic
likelihood: heteroscedastic
model:
  source: mlp
  options: {hidden: [10, 6, 30], init: he}
training:
  l2: 0.001
  steps: 4400  # 400 epochs
  learning_rate: 0.01
bootstrap:
  replicates: 50
  kinds: [drwi]
delta:
  repetitions: 4
  estimators: [refit, ggn, opg, jackknife]
  max_rank: 400
  ranks: [5, 10, 25, 50, 100, 400]
ensemble:
  members: 10
  fgsm: 0.4
compute:
  fits_gb: 0
