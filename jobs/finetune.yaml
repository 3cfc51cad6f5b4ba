# Train on a task in English and test in every language: xlm finetune job.yaml
name: transfer
model:
  from: FacebookAI/xlm-roberta-base     # or a run, a checkpoint or an exported folder
  # baselines: [google-bert/bert-base-multilingual-cased]
task:
  data: xnli              # the task's files as they are published; or give train, dev and test one by one
  protocol: cross-lingual # or translate-train, or translate-train-all
  # languages: [en, sw]   # default: all that have a test file
  # max_train: 500        # examples of each language, for a quick try
train:
  epochs: 5
  batch_size: 32
  seeds: 3
  # lr: 2.0e-5            # default: what suits the model's width
