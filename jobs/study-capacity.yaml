# Does more capacity make up for more languages? In XLM-R, 30 languages caught up with 7 that way, and 100 did not.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-capacity
data:
  text: corpus
vocab: {size: 150000}
model: {size: base}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
cluster: {workers: 8}   # for each trial
search:
  space:
    languages and width:
      - {data.max_languages: 7, model.width: 768}
      - {data.max_languages: 30, model.width: 768}
      - {data.max_languages: 30, model.width: 960}
      - {data.max_languages: 100, model.width: 768}
      - {data.max_languages: 100, model.width: 1152}
  scales:
    small:
      recipe: modern
      cluster.workers: 1
      data.max_languages: 7
      vocab.size: 12000
      model.size: tiny
      train.steps: 750
      train.batch_size: 32
      train.seq_len: 128
      search.seeds: 2
      search.space:
        languages and width:
          - {data.max_languages: 7, model.width: 128}
          - {data.max_languages: 30, model.width: 128}
          - {data.max_languages: 30, model.width: 192}
