# The batch size, on equal tokens. XLM-R gained from 2,048 to 8,192 rows.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-batch-size
data:
  text: corpus
vocab: {size: 150000}
model: {size: base}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
cluster: {workers: 8}   # for each trial
search:
  space:
    train.batch_size: [2048, 4096, 8192]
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
        train.batch_size: [8, 32, 128]
