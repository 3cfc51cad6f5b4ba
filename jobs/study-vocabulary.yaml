# The vocabulary's size at a fixed number of parameters, so a larger one gets a narrower model. XLM-R gained up to 256k.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-vocabulary
data:
  text: corpus
vocab: {size: 150000}
model: {size: base, parameters: 200000000}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
cluster: {workers: 8}   # for each trial
search:
  space:
    vocab.size: [32000, 64000, 128000, 256000]
  scales:
    small:
      recipe: modern
      cluster.workers: 1
      data.max_languages: 7
      vocab.size: 8000
      model.size: tiny
      train.steps: 750
      train.batch_size: 32
      train.seq_len: 128
      model.parameters: 2000000
      search.seeds: 2
      search.space:
        vocab.size: [8000, 16000, 24000]
