# A LightningModule and its LightningDataModule, trained as written: docs/own-training.md.
name: own-training
data: config/own_training.py:Digits
model: config/own_training.py:Classifier
training:
  trainer: {max_epochs: 20, gradient_clip_val: 1.0}
bootstrap:
  replicates: 20
delta:
  repetitions: 2
  max_rank: 300
