"""The whole preparation: ingest, hold out, learn the vocabulary, encode. Each stage does only what is not cached."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from xlm_platform.console import note
from xlm_platform.corpus.cache import Cache, key_of
from xlm_platform.corpus.encode import TokenShard, encode_shard, finish_language
from xlm_platform.corpus.held_out import HeldOut, barred_hashes, hold_out
from xlm_platform.corpus.ingest import Text, TextShard, already_ingested, ingest
from xlm_platform.corpus.manifest import Corpus, Vocabulary
from xlm_platform.corpus.sources import RawFile, find_files
from xlm_platform.corpus.vocabulary import Sample, learn_vocabulary, sample_shard, sampling_rates
from xlm_platform.job import Data, Vocab

Item = TypeVar("Item")
Result = TypeVar("Result")


class Map(Protocol):
    """Runs a function on each item and gives the results in order, as `Runtime.map` does on Ray Data."""

    def __call__(
        self, function: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> Iterator[Result]: ...


def prepare_corpus(data: Data, vocab: Vocab, cache: Cache, run: Map) -> Corpus:
    files, passed_over = find_files(data.text, data.languages)
    if passed_over:
        more = f" and {len(passed_over) - 5:,} more" if len(passed_over) > 5 else ""
        note(f"Not read, since they are not a language's text by name: {', '.join(passed_over[:5])}{more}")
    texts = _ingest_all(cache, files, run)
    parts = {
        code: key_of([text.digest for text in own], data.held_out_share, data.held_out_bytes)
        for code, own in texts.items()
    }
    key = key_of(parts, vocab.size, vocab.alpha, vocab.sample_bytes)
    if corpus := cache.get(Corpus, key):
        return corpus

    def choose(code: str) -> HeldOut:
        return cache.put(parts[code], hold_out(cache, texts[code], data.held_out_share, data.held_out_bytes))

    held_out = _fill(
        {code: cache.get(HeldOut, parts[code]) for code in texts}, choose, run, "Holding out validation text"
    )
    barred = barred_hashes(held_out.values())
    shards = {code: [shard for text in own for shard in text.shards] for code, own in texts.items()}
    vocabulary = cache.get(Vocabulary, key) or cache.put(key, _learn(cache, shards, barred, vocab, run))

    tokens: dict[str, list[TokenShard]] = defaultdict(list)
    for code, shard in run(
        lambda item: (item[0], encode_shard(cache, item[1], vocabulary, barred)), _each(shards), "Encoding"
    ):
        tokens[code].append(shard)
    totals = [(code, sum(text.documents for text in texts[code]), tokens[code], held_out[code]) for code in texts]
    languages = run(lambda item: finish_language(cache, *item, vocabulary), totals, "Counting tokens")
    digest = key_of(parts, {code: [shard.key for shard in own] for code, own in tokens.items()})
    return cache.put(key, Corpus(digest, vocabulary, dict(zip(texts, languages, strict=True))))


def _ingest_all(cache: Cache, files: Sequence[RawFile], run: Map) -> dict[str, list[Text]]:
    """Each language's texts, in an order that depends on content alone. A file beside its own archive counts once."""
    known = {index: already_ingested(cache, file) for index, file in enumerate(files)}
    by_digest: dict[str, dict[str, Text]] = defaultdict(dict)
    for index, text in _fill(known, lambda index: ingest(cache, files[index]), run, "Reading files").items():
        by_digest[files[index].language][text.digest] = text
    return {code: [own[digest] for digest in sorted(own)] for code, own in sorted(by_digest.items())}


def _learn(
    cache: Cache, shards: Mapping[str, list[TextShard]], barred: np.ndarray, vocab: Vocab, run: Map
) -> Vocabulary:
    rates = sampling_rates(shards, vocab)
    samples = {code: Sample([], Counter()) for code in shards}
    for code, sample in run(
        lambda item: (item[0], sample_shard(cache, item[1], barred, rates[item[0]])), _each(shards), "Sampling lines"
    ):
        samples[code].lines.extend(sample.lines)
        samples[code].characters.update(sample.characters)
    [vocabulary] = run(lambda drawn: learn_vocabulary(cache, drawn, vocab.size), [samples], "Learning the vocabulary")
    return vocabulary


def _each(shards: Mapping[str, list[TextShard]]) -> list[tuple[str, TextShard]]:
    return [(code, shard) for code, own in shards.items() for shard in own]


def _fill(
    known: Mapping[Item, Result | None], make: Callable[[Item], Result], run: Map, description: str
) -> dict[Item, Result]:
    missing = [item for item, result in known.items() if result is None]
    made = dict(zip(missing, run(make, missing, description), strict=True))
    return {item: made[item] if result is None else result for item, result in known.items()}
