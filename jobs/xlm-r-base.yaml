# XLM-R base at the paper's scale (Conneau et al., 2020). The paper gives no learning rate: this one is
# that of XLM-V, which follows it. Run `xlm plan` first.
name: xlm-r-base
data:
  text: cc100           # <language>.txt.xz
  alpha: 0.3
vocab: {size: 250002, alpha: 0.3, sample_bytes: 1000000000}
model: {size: base}
train:
  steps: 1500000
  batch_size: 8192
  seq_len: 512
  lr: 6.0e-4
  warmup_steps: 15000
  valid_every: 5000
  valid_tokens: 32768
  checkpoint_every: 1000
