import bz2
import gzip
import lzma
import random

import numpy as np
import pyarrow as pa

from xlm_platform.corpus.files.sources import find_text
from xlm_platform.corpus.ingest.one_file import ingest
from xlm_platform.corpus.manifest import read_tokens
from xlm_platform.corpus.text_shards import read_shard
from xlm_platform.corpus.token_shards import read_token_shard
from xlm_platform.settings.data import Data
from xlm_platform.settings.load import load_job
from xlm_platform.storage.cache import Cache
from xlm_platform.storage.location import Location
from xlm_platform.train.planning.inputs import RunInputs

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda b: pa.compress(b, "zstd", True),
}


def here(function, items, work):
    """Preparation's map, without Ray."""
    return map(function, items)


def prepared(job, run=here):
    setup = RunInputs.of(job)
    return setup.cache, setup.corpus(run)


def write_files(folder, files):
    """Compressed as their names say, unless they are bytes already."""
    for name, content in files.items():
        text = "\n".join(content) + "\n" if isinstance(content, list) else content
        compress = COMPRESSORS.get(name.rpartition(".")[2], bytes)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else compress(text.encode()))
    return folder


def ingested(folder, content, name="x.txt"):
    """The cache, one file's Text, and its lines."""
    write_files(folder, {name: content})
    cache, data = Cache.under(Location.of(folder)), Data(text={"path": str(folder / name), "language": "x"})
    text = ingest(cache, find_text(data.text, data, "data.text")[0][0]).texts[""]
    return cache, text, [line for shard in text.shards for line in read_shard(cache, shard.path)["text"].to_pylist()]


def prepare_files(folder, files, *overrides, run=here):
    """Write `files` (name: text, bytes or lines) and prepare them."""
    write_files(folder / "text", files)
    return prepared(load_job({"storage": str(folder / "runs"), "data": {"text": str(folder / "text")}}, overrides), run)


def sentences(count, seed=0, letters="abcdefghij"):
    """Distinct lines of made-up words, each beginning with its number."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(300)]
    return [f"{number} " + " ".join(rng.choices(words, k=rng.randint(4, 12))) for number in range(count)]


def tokens_of(cache, corpus, paths):
    """Of token shards, or of held-out text."""
    sizes = {
        path: size for own in corpus.sources.values() for path, size in zip(own.shards, own.shard_tokens, strict=True)
    }
    vocabulary = corpus.vocabulary
    return np.concatenate(
        [
            read_token_shard(cache, path, sizes[path], vocabulary)
            if path in sizes
            else read_tokens(cache, path, vocabulary)
            for path in paths
        ]
    )


def parts_of(cache, corpus, code):
    """The training lines and the validation lines, decoded from the token files."""
    tokenizer, language = corpus.vocabulary.tokenizer(cache), corpus.languages[code]
    streams = [tokens_of(cache, corpus, paths) for paths in (language.shards, [language.valid_path])]
    return [
        [tokenizer.decode(row.tolist()) for row in np.split(s, np.flatnonzero(s == tokenizer.ids.eos) + 1)[:-1]]
        for s in streams
    ]
