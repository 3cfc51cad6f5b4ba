# A small model that a laptop can train. Only data.text is required; docs/jobs.md lists every key.
# Any key can be set on the command line: xlm train job.yaml name=try train.steps=50
name: my-encoder        # the run's folder under storage; the same name resumes it
storage: runs           # prepared data, runs and MLflow's database; paths count from this file
recipe: xlm-r           # as in the paper; `modern` reaches the same loss many times sooner

data:
  text: corpus          # a folder of <language>.txt files, plain or .xz, .gz, .bz2, .zst
  # languages: [en, sw] # default: all that are found
  alpha: 0.3            # 1 samples languages as they come, 0 samples them equally

# vocab: {size: 32000}  # default: 32,000, or as many as the text can fill

model:
  size: mini            # tiny, mini, small, base, large or xl; or give layers, width and heads

train:
  steps: 10000          # raise it later to go on
  batch_size: 32        # rows an update, over all workers
  seq_len: 128
  # lr: 6.0e-4          # default: what suits the model and the batch
  valid_every: 1000
  checkpoint_every: 1000

# cluster: {workers: 2} # default: one for each GPU, or one that uses all cores
