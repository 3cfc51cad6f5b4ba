import random

import numpy as np

from xlm_models.tokenizers.unigram import UnigramTokenizer
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.prepare import prepare_corpus
from xlm_platform.jobfile import load_job
from xlm_platform.storage import Location


def here(function, items, description):
    """Preparation's map, without Ray."""
    return map(function, items)


def prepared(job, run=here):
    cache = Cache.under(Location.of(job.storage))
    return cache, prepare_corpus(job.data, job.vocab, cache, run)


def prepare_files(folder, files, *overrides, run=here):
    """Write `files` (name: text, bytes or lines) and prepare them."""
    (folder / "text").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        text = "\n".join(content) + "\n" if isinstance(content, list) else content
        (folder / "text" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return prepared(load_job({"storage": str(folder / "runs"), "data": {"text": str(folder / "text")}}, overrides), run)


def sentences(count, seed=0, letters="abcdefghij"):
    """Distinct lines of made-up words, each beginning with its number."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(300)]
    return [f"{number} " + " ".join(rng.choices(words, k=rng.randint(4, 12))) for number in range(count)]


def tokens_of(cache, corpus, paths):
    return np.frombuffer(b"".join(map(cache.read, paths)), corpus.vocabulary.dtype)


def parts_of(cache, corpus, code):
    """The training lines and the validation lines, decoded from the token files."""
    tokenizer, language = UnigramTokenizer(cache.read(corpus.vocabulary.path)), corpus.languages[code]
    streams = [tokens_of(cache, corpus, paths) for paths in (language.shards, [language.valid_path])]
    return [
        [tokenizer.decode(row.tolist()) for row in np.split(s, np.flatnonzero(s == tokenizer.ids.eos) + 1)[:-1]]
        for s in streams
    ]
