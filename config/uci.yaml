# The regression benchmark of Lakshminarayanan et al., on its standard splits.
name: uci
likelihood: heteroscedastic
data:
  calibration_share: 0.1  # for the network, the bootstrap and the Delta method; the rest train on all
model:
  source: mlp
  options: {hidden: [50]}
training:
  l2: auto
  steps: 3000
  learning_rate: 0.02
bootstrap:
  replicates: 10
delta:
  estimators: [ggn]
ensemble:
  tuned: true
benchmark:
  methods: [paper, paper_fgsm, ensemble_tuned, network, bootstrap, delta_ggn]
  sets:
    - concrete
    - energy
    - kin8nm
    - naval
    - {data: protein, model: {options: {hidden: [100]}}}
    - wine
    - yacht
