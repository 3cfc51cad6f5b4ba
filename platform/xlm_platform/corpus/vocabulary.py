"""Draw an alpha-weighted sample of the training lines, and learn the vocabulary on it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
from xlm_platform.runtime.parallel_map import Map, MapStage
from xlm_platform.settings.data import Vocab
from xlm_platform.storage.cache import Cache, damaged_among

DEFAULT_SIZE = 32_000
SAMPLE_BYTES_PER_PIECE, LEAST_SAMPLE_BYTES = 1000, 8 * 10**6


@dataclass(frozen=True)
class VocabularySample:
    lines: list[str]
    characters: Counter[str]  # Of all the text that the lines were drawn from.


def sampling_rates(gathered: Mapping[Key, Gathered], settings: Vocab) -> dict[str, float]:
    """How often to draw each line of a language, so that the sample's lines have the shares q_i.

    The sample has as many lines as the corpus, or fewer if that would pass the cap in bytes.
    """
    lines: dict[str, float] = defaultdict(float)
    sizes: dict[str, float] = defaultdict(float)
    for key, own in gathered.items():
        for code in _sampled_sides(key, gathered):
            lines[code] += own.keep * own.text.lines
            sizes[code] += own.keep * own.text.size / len(key)
    shares = temperature_shares(lines, settings.alpha)
    mean_line = sum(shares[code] * sizes[code] / lines[code] for code in lines)
    cap = settings.sample_bytes or max(
        LEAST_SAMPLE_BYTES, SAMPLE_BYTES_PER_PIECE * (settings.extend or settings.size or DEFAULT_SIZE)
    )
    total = min(sum(lines.values()), cap / mean_line)
    return {code: shares[code] * total / lines[code] for code in lines}


def sample_shard(
    cache: Cache, shard: TextShard, barred: Barred, rates: Sequence[float], keep: float, kind: VocabularyKind
) -> list[VocabularySample]:
    """One sample for each side."""
    training, rest = split_shard(cache, shard, barred, keep)
    lines = training["text"].to_pylist() + rest["text"].to_pylist()
    rng = np.random.default_rng(int(shard.digest, 16))
    samples = []
    for side, rate in enumerate(rates):
        own = [line.split("\t")[side] for line in lines] if len(rates) > 1 else lines
        chosen = np.repeat(np.arange(len(training)), (rate + rng.random(len(training))).astype(int))
        drawn = [part.decode() for index in chosen for part in cut(own[index].encode(), MAX_LINE_BYTES)]
        samples.append(VocabularySample(drawn, count_characters(own, kind)))
    return samples


def draw_samples(
    cache: Cache, gathered: Mapping[Key, Gathered], barred: Barred, settings: Vocab, run: Map
) -> dict[str, VocabularySample]:
    rates, kind = sampling_rates(gathered, settings), settings.kind
    keys, items = [], []
    for key, own in gathered.items():
        own_rates = [rates[code] if code in _sampled_sides(key, gathered) else 0.0 for code in key]
        keys += [key] * len(own.text.shards)
        items += [(shard, own_rates, own.keep) for shard in own.text.shards]
    samples: dict[str, VocabularySample] = defaultdict(lambda: VocabularySample([], Counter()))
    work = MapStage("Sampling lines", lambda item: item[0].size)
    drawn = run(lambda item: sample_shard(cache, item[0], barred, item[1], item[2], kind), items, work)
    for key, sides in zip(keys, drawn, strict=True):
        for code, sample in zip(key, sides, strict=True):
            samples[code].lines.extend(sample.lines)
            samples[code].characters.update(sample.characters)
    return dict(samples)


def learn_tokenizer(
    samples: Mapping[str, VocabularySample], settings: Vocab, codes: Sequence[Code] | None, given: Tokenizer | None
) -> Tokenizer:
    lines = [line for sample in samples.values() for line in sample.lines]
    characters, size = {code: sample.characters for code, sample in samples.items()}, settings.size or DEFAULT_SIZE
    if given and settings.extend:
        return extended(given, lines, characters, settings.extend)
    tokenizer = (
        learn_bpe(lines, characters, size, codes) if settings.kind == "bpe" else learn_unigram(lines, characters, size)
    )
    if settings.size and tokenizer.size < size:
        raise UserError(
            f"This text can fill a vocabulary of {tokenizer.size:,} at most, and vocab.size is {size:,}. "
            "Lower it, leave it out, or add text."
        )
    return tokenizer


def store_vocabulary(cache: Cache, tokenizer: Tokenizer) -> Vocabulary:
    digest = vocabulary_digest(tokenizer.files)
    stored = cache.get(Vocabulary, digest)
    if stored and not damaged_among([cache], stored.read):
        return stored
    folder = f"vocabularies/{digest}"
    for name, content in tokenizer.files.items():
        (cache.root / folder / name).write(content)
    return cache.put(
        digest, Vocabulary(folder, digest, tokenizer.size, tokenizer.kind, tuple(tokenizer.files), tokenizer.ids.mask)
    )


def _sampled_sides(key: Key, gathered: Mapping[Key, Gathered]) -> list[str]:
    """Bitext gives its letters, but its lines only for a language that has no other text."""
    return [code for code in key if len(key) == 1 or (code,) not in gathered]
