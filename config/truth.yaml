# Known truth: every method is trained again on fresh samples of simulated data.
name: truth
model:
  source: mlp
  options: {hidden: [32]}
training:
  l2: 0.01
  steps: 1500
  learning_rate: 0.02
bootstrap:
  replicates: 20
delta:
  estimators: [refit, opg, ggn, jackknife]
benchmark:
  sets:
    - {data: simulated-regression, likelihood: heteroscedastic}
    - {data: simulated-classes, likelihood: categorical}
