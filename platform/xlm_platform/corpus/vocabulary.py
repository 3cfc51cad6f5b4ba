"""Draw an alpha-weighted sample of the training lines, and learn the vocabulary on it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from xlm_models.config import VocabularyKind
from xlm_models.errors import UserError
from xlm_models.tokenizers import Tokenizer
from xlm_models.tokenizers.adapt import extended
from xlm_models.tokenizers.alphabet import count_characters
from xlm_models.tokenizers.bpe import Code
from xlm_models.tokenizers.learn_bpe import learn_bpe
from xlm_models.tokenizers.learn_unigram import MAX_LINE_BYTES, learn_unigram
from xlm_platform.corpus.held_out import Barred, split_shard
from xlm_platform.corpus.ingest.gather import Gathered, Key
from xlm_platform.corpus.manifest import Vocabulary, vocabulary_digest
from xlm_platform.corpus.normalise import cut
from xlm_platform.corpus.temperature import temperature_shares
from xlm_platform.corpus.text_shards import TextShard
from xlm_platform.runtime.parallel_map import MapStage, ParallelMap
from xlm_platform.settings.data import Vocab
from xlm_platform.storage.cache import Cache, is_intact

DEFAULT_SIZE = 32_000
SAMPLE_BYTES_PER_PIECE = 1000
LEAST_SAMPLE_BYTES = 8 * 10**6


@dataclass(frozen=True)
class VocabularySample:
    lines: list[str]
    characters: Counter[str]  # Of all the text that the lines were drawn from.


class _ShardToSample(NamedTuple):
    key: Key
    shard: TextShard
    rates: list[float]  # One for each side.
    keep: float


def sampling_rates(gathered: Mapping[Key, Gathered], settings: Vocab) -> dict[str, float]:
    """Compute how often to draw each line of a language, so that the sample's lines have the shares q_i.

    The sample has as many lines as the corpus, or fewer if that would pass the cap in bytes.
    """
    lines: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    for key, source in gathered.items():
        for code in _sampled_sides(key, gathered):
            lines[code] += source.keep * source.text.lines
            sizes[code] += source.keep * source.text.size / len(key)
    shares = temperature_shares(lines, settings.alpha)
    mean_line_bytes = sum(shares[code] * sizes[code] / lines[code] for code in lines)
    sample_lines = min(sum(lines.values()), _most_sample_bytes(settings) / mean_line_bytes)
    return {code: shares[code] * sample_lines / lines[code] for code in lines}


def _most_sample_bytes(settings: Vocab) -> int:
    if settings.sample_bytes:
        return settings.sample_bytes
    pieces_to_learn = settings.extend or settings.size or DEFAULT_SIZE
    return max(LEAST_SAMPLE_BYTES, SAMPLE_BYTES_PER_PIECE * pieces_to_learn)


def sample_shard(
    cache: Cache, shard: TextShard, barred: Barred, rates: Sequence[float], keep: float, kind: VocabularyKind
) -> list[VocabularySample]:
    """Draw a sample from each side of a shard's training lines. Barred lines give only their characters."""
    training, barred_rows = split_shard(cache, shard, barred, keep)
    lines = training["text"].to_pylist() + barred_rows["text"].to_pylist()
    is_bitext = len(rates) > 1
    rng = np.random.default_rng(int(shard.digest, 16))
    samples = []
    for side, rate in enumerate(rates):
        side_lines = [line.split("\t")[side] for line in lines] if is_bitext else lines
        copies = (rate + rng.random(len(training))).astype(int)  # A rate of 1.3 gives one, and 3 times in 10 two.
        drawn: list[str] = []
        for index in np.repeat(np.arange(len(training)), copies):
            drawn += [part.decode() for part in cut(side_lines[index].encode(), MAX_LINE_BYTES)]
        samples.append(VocabularySample(drawn, count_characters(side_lines, kind)))
    return samples


def draw_samples(
    cache: Cache, gathered: Mapping[Key, Gathered], barred: Barred, settings: Vocab, parallel_map: ParallelMap
) -> dict[str, VocabularySample]:
    """Sample all shards in parallel, and merge what they give by language."""
    rates = sampling_rates(gathered, settings)
    tasks = []
    for key, source in gathered.items():
        sampled = _sampled_sides(key, gathered)
        side_rates = [rates[code] if code in sampled else 0.0 for code in key]
        tasks += [_ShardToSample(key, shard, side_rates, source.keep) for shard in source.text.shards]

    def draw(task: _ShardToSample) -> list[VocabularySample]:
        return sample_shard(cache, task.shard, barred, task.rates, task.keep, settings.kind)

    drawn = parallel_map(draw, tasks, MapStage("Sampling lines", lambda task: task.shard.size))
    samples: dict[str, VocabularySample] = defaultdict(lambda: VocabularySample([], Counter()))
    for task, sides in zip(tasks, drawn, strict=True):
        for code, sample in zip(task.key, sides, strict=True):
            samples[code].lines.extend(sample.lines)
            samples[code].characters.update(sample.characters)
    return dict(samples)


def learn_tokenizer(
    samples: Mapping[str, VocabularySample], settings: Vocab, codes: Sequence[Code] | None, given: Tokenizer | None
) -> Tokenizer:
    """Learn a new vocabulary from the samples or, with vocab.extend, more pieces for the `given` one."""
    lines = [line for sample in samples.values() for line in sample.lines]
    characters = {code: sample.characters for code, sample in samples.items()}
    if given and settings.extend:
        return extended(given, lines, characters, settings.extend)

    size = settings.size or DEFAULT_SIZE
    tokenizer: Tokenizer
    if settings.kind == "bpe":
        tokenizer = learn_bpe(lines, characters, size, codes)
    else:
        tokenizer = learn_unigram(lines, characters, size)
    if settings.size and tokenizer.size < size:
        raise UserError(
            f"This text can fill a vocabulary of {tokenizer.size:,} at most, and vocab.size is {size:,}. "
            "Lower it, leave it out, or add text."
        )
    return tokenizer


def store_vocabulary(cache: Cache, tokenizer: Tokenizer) -> Vocabulary:
    """Write a tokenizer's files into the cache, unless they are there and intact."""
    digest = vocabulary_digest(tokenizer.files)
    cached = cache.get(Vocabulary, digest)
    if cached and is_intact(partial(cached.read, cache)):
        return cached
    folder = f"vocabularies/{digest}"
    for name, content in tokenizer.files.items():
        (cache.root / folder / name).write(content)
    vocabulary = Vocabulary(folder, digest, tokenizer.size, tokenizer.kind, tuple(tokenizer.files), tokenizer.ids.mask)
    return cache.put(digest, vocabulary)


def _sampled_sides(key: Key, gathered: Mapping[Key, Gathered]) -> list[str]:
    """List the languages whose lines are drawn from a source. Bitext counts only for those that have no other text."""
    if len(key) == 1:
        return list(key)
    return [code for code in key if (code,) not in gathered]
