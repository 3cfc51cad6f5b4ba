# XLM's causal language model (Lample and Conneau, 2019), in the size that it pretrains for translation.
# Try it with: xlm generate runs/xlm-clm "Once upon" --lang en
name: xlm-clm
recipe: xlm
data:
  text: corpus
  alpha: 0.7
vocab: {size: 60000, alpha: 0.5}
model: {layers: 6, width: 1024, heads: 8}
train:
  objectives: {clm: 1}
  steps: 2000000        # an upper bound: it stops when validation has not improved for `patience` rounds
  patience: 10
  batch_size: 1024      # 32 rows on each of 32 GPUs
  seq_len: 256
  lr: 1.0e-4
  warmup_steps: 4000
  valid_every: 5000
  valid_tokens: 32768
