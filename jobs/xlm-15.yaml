# XLM-15 with MLM and TLM (Lample and Conneau, 2019), on Wikipedia and bitext with English. Run `xlm plan` first.
# The published model also lowercased and removed accents, which destroys Hindi, Thai and Vietnamese words.
name: xlm-15
recipe: xlm
data:
  text: wikipedia       # WikiExtractor's output, or <language>.txt
  parallel: bitext      # Corpus.en-sw.en beside Corpus.en-sw.sw, or Corpus.en-sw.tsv
  languages: [ar, bg, de, el, en, es, fr, hi, ru, sw, th, tr, ur, vi, zh]
  alpha: 0.7
vocab: {size: 95000, alpha: 0.5, sample_bytes: 1000000000}
model: {layers: 12, width: 1024, heads: 8}
train:
  objectives: {mlm: 1, tlm: 1}
  steps: 2000000        # an upper bound: it stops when validation has not improved for `patience` rounds
  patience: 10
  batch_size: 2048      # 32 rows on each of 64 GPUs
  seq_len: 256
  lr: 1.0e-4
  warmup_steps: 4000
  valid_every: 5000
  valid_tokens: 32768
