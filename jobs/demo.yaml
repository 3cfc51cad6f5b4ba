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
search:
  scales:
    search:               # what `xlm demo --tune` lays over the above
      data.max_languages: 12
      train.steps: 200
      search.seeds: 2
      search.space: {data.alpha: [0.0, 1.0], vocab.size: [3000, 5000]}
