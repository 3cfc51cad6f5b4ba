# The curse of multilinguality: more languages at a fixed size. XLM-R's low-resource ones gain up to 15, then all lose.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-languages
data:
  text: corpus
vocab: {size: 150000}
model: {size: base}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
cluster: {workers: 8}   # for each trial
search:
  space:
    data.max_languages: [7, 15, 30, 60, 100]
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
        data.max_languages: [7, 15, 30, 40]
