# What more text is worth. XLM-R's low-resource languages gained most in going from Wikipedia to CommonCrawl.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-corpus-size
data:
  text: corpus
  max_languages: 7
vocab: {size: 150000}
model: {size: base}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
cluster: {workers: 8}   # for each trial
search:
  space:
    data.max_bytes: [10000000, 100000000, 1000000000, 10000000000]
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
        data.max_bytes: [100000, 1000000, 10000000]
