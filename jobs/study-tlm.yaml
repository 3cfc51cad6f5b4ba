# Does a model trained with TLM use the translation beside a sentence? `python -m benchmarks.claims tlm` trains this
# over three seeds, and masks held-out words beside their true translation and beside a wrong one.
name: study-tlm
recipe: xlm
data:
  text: corpus
  parallel: bitext
  languages: [en, bg]
  max_bytes: 500000     # this text only shapes the vocabulary
vocab: {size: 2000}
model: {size: tiny}
train:
  objectives: {tlm: 1}
  steps: 3000
  batch_size: 48
  seq_len: 64
  valid_every: 500
