# The demo: a tiny model on Django's translations, in a few minutes on two cores.
name: demo
recipe: modern
data:
  text: corpus          # <language>.txt, a paragraph a line, a blank line after each document
vocab: {size: 8000}
model: {size: tiny}
train:
  steps: 1200
  batch_size: 32
  seq_len: 64
  valid_every: 300
  checkpoint_every: 300
