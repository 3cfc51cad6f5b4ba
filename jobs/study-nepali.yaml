# Do English and Hindi help a Nepali language model? XLM's study, in miniature. Train this first, then the other arms
# with its vocabulary, and compare the perplexity of ne:
#   xlm train job.yaml name=alone vocab.from=runs/study-nepali 'data.languages=[ne]'
# and the same with [ne, en] and [ne, hi]. `python -m benchmarks.claims nepali` runs all four over three seeds.
name: study-nepali
recipe: xlm
data:
  text: corpus
  languages: [ne, en, hi]
  alpha: 0.5
  held_out_share: 0.2
vocab: {size: 3000}
model: {size: tiny}
train:
  objectives: {clm: 1}
  steps: 1500
  batch_size: 16
  seq_len: 64
  watch: ne             # the best checkpoint, and the stop, go by Nepali alone
  valid_every: 25
  valid_tokens: 4096
