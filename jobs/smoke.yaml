# Proves a new cluster in about two minutes: its nodes, the storage, MLflow, and two workers that train together.
# xlm submit --address URL train job.yaml storage=s3://BUCKET/xlm
name: smoke
recipe: modern
data:
  text: demo://           # the demo's text, which the command writes into the storage; it needs the `demo` extra
  languages: [en, ru, sw]
vocab: {size: 1000}
model: {size: tiny}
train:
  steps: 100
  batch_size: 16
  seq_len: 64
  valid_every: 50
  checkpoint_every: 50
  compile: false
cluster: {workers: 2}
