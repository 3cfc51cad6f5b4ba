# With and without TLM, by sentence retrieval. TLM raised XLM's mean on XNLI from 71.5 to 75.1.
# xlm tune job.yaml runs it at the paper's scale, and search.scale=small on a laptop.
name: study-with-tlm
data:
  text: corpus
  parallel: bitext
vocab: {size: 150000}
model: {size: base}
train: {steps: 500000, batch_size: 2048, seq_len: 256}
evaluate: {retrieval: tatoeba}
cluster: {workers: 8}   # for each trial
search:
  space:
    train.objectives: [{mlm: 1}, {mlm: 1, tlm: 1}]
  score: retrieval
  scales:
    small:
      recipe: modern
      cluster.workers: 1
      data.max_languages: null
      vocab.size: 16000
      model.size: tiny
      train.steps: 750
      train.batch_size: 32
      train.seq_len: 128
      search.seeds: 2
      search.space:
        train.objectives: [{mlm: 1}, {mlm: 1, tlm: 1}]
