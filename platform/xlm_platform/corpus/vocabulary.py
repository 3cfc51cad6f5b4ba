"""Draw an alpha-weighted sample of the training lines, and learn the vocabulary on it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from xlm_models.errors import UserError
from xlm_models.tokenizers.learn_unigram import MAX_LINE_BYTES, count_characters, learn_unigram
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.formats import cut
from xlm_platform.corpus.held_out import split_shard
from xlm_platform.corpus.ingest import TextShard
from xlm_platform.corpus.manifest import Vocabulary
from xlm_platform.corpus.temperature import temperature_shares
from xlm_platform.job import Vocab

DEFAULT_SIZE = 32_000
SAMPLE_BYTES_PER_PIECE, LEAST_SAMPLE_BYTES = 1000, 8 * 10**6


@dataclass(frozen=True)
class Sample:
    lines: list[str]
    characters: Counter[str]  # Of all the text that the lines were drawn from.


def sampling_rates(shards: Mapping[str, Sequence[TextShard]], settings: Vocab) -> dict[str, float]:
    """How often to draw each line of a language, so that the sample's lines have the shares q_i.

    The sample has as many lines as the corpus, or fewer if that would pass the cap in bytes.
    """
    lines = {language: sum(shard.lines for shard in own) for language, own in shards.items()}
    shares = temperature_shares(lines, settings.alpha)
    mean_line = sum(
        shares[language] * sum(shard.size for shard in own) / lines[language] for language, own in shards.items()
    )
    cap = settings.sample_bytes or max(LEAST_SAMPLE_BYTES, SAMPLE_BYTES_PER_PIECE * (settings.size or DEFAULT_SIZE))
    total = min(sum(lines.values()), cap / mean_line)
    return {language: shares[language] * total / lines[language] for language in shards}


def sample_shard(cache: Cache, shard: TextShard, barred: np.ndarray, rate: float) -> Sample:
    training, rest = split_shard(cache, shard, barred)
    lines = training["text"].to_pylist()
    copies = (rate + np.random.default_rng(int(shard.digest, 16)).random(len(lines))).astype(int)
    drawn = [
        part.decode()
        for index in np.repeat(np.arange(len(lines)), copies)
        for part in cut(lines[index].encode(), MAX_LINE_BYTES)
    ]
    return Sample(drawn, count_characters(lines + rest["text"].to_pylist()))


def learn_vocabulary(cache: Cache, samples: Mapping[str, Sample], size: int | None) -> Vocabulary:
    lines = [line for sample in samples.values() for line in sample.lines]
    characters = {language: sample.characters for language, sample in samples.items()}
    tokenizer = learn_unigram(lines, characters, size or DEFAULT_SIZE)
    if size and tokenizer.size < size:
        raise UserError(
            f"This text can fill a vocabulary of {tokenizer.size:,} at most, and vocab.size is {size:,}. "
            "Lower it, leave it out, or add text."
        )
    path = cache.write("vocabularies", ".model", tokenizer.model)
    return Vocabulary(path, xxhash.xxh3_128_hexdigest(tokenizer.model), tokenizer.size)
