# The Delta method against the bootstrap, in regression. For another UCI set, add
# --config name=wine data=wine
name: concrete
data: concrete
likelihood: heteroscedastic
model:
  source: mlp
  options: {hidden: [50]}
training:
  l2: auto
  steps: 3000
  learning_rate: 0.02
bootstrap:
  replicates: 100
  kinds: [drwi]
delta:
  repetitions: 4
  estimators: [refit, ggn, opg, jackknife]
  max_rank: 900
  ranks: [25, 50, 100, 200, 400, 900]
compute:
  pack_size: 100
