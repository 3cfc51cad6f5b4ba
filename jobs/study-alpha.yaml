# How far to favour small languages. In XLM-R, a low alpha helped them and cost the large ones; 0.3 was best overall.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-alpha
data:
  text: corpus
vocab: {size: 150000}
model: {size: base}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
cluster: {workers: 8}   # for each trial
search:
  space:
    data.alpha: [0.01, 0.3, 0.7, 1.0]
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
      search.seeds: 2
      search.space:
        data.alpha: [0.01, 0.3, 0.7, 1.0]
