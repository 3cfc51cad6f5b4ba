# XLM-100: MLM on 100 Wikipedias, with no language embeddings (Conneau et al., 2020). Run `xlm plan` first.
name: xlm-100
recipe: xlm
data:
  text: wikipedia       # WikiExtractor's output, or <language>.txt
  alpha: 0.7
vocab: {size: 200000, alpha: 0.5, sample_bytes: 1000000000}
model: {layers: 16, width: 1280, heads: 16, language_embeddings: false}
train:
  steps: 2000000        # an upper bound: it stops when validation has not improved for `patience` rounds
  patience: 10
  batch_size: 2048      # 32 rows on each of 64 GPUs
  seq_len: 256
  lr: 1.0e-4
  warmup_steps: 4000
  valid_every: 5000
  valid_tokens: 32768
