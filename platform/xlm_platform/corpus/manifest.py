"""What a prepared corpus holds, and how its files are read."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from xlm_models.config import VocabularyKind
from xlm_models.tokenizers import SpecialIds, Tokenizer, load_tokenizer
from xlm_platform.corpus.cache import Cache

# The lengths that TLM's rows are padded to: seven to an octave, so that under a tenth of any row is padding.
BUCKETS = sorted({math.ceil(2 ** (step / 7)) for step in range(14, 15 * 7 + 1)})


@dataclass(frozen=True)
class Vocabulary:
    folder: str
    digest: str
    size: int
    kind: VocabularyKind = "unigram"
    files: tuple[str, ...] = ()
    mask: int | None = None

    @property
    def ids(self) -> SpecialIds:
        return SpecialIds.xlm(self.size) if self.kind == "bpe" else SpecialIds.xlm_r(self.size, self.mask)

    @property
    def dtype(self) -> np.dtype:
        """Token files are bare arrays of this type, so any range of one can be read by itself."""
        return np.dtype("<u2" if self.size <= 1 << 16 else "<u4")

    def read(self, cache: Cache) -> dict[str, bytes]:
        return {name: cache.read(f"{self.folder}/{name}") for name in self.files}

    def tokenizer(self, cache: Cache) -> Tokenizer:
        """A process keeps the last one, which takes a second to build and has learned words by heart."""
        return _tokenizer(tuple(self.read(cache).items()))


@functools.lru_cache(1)
def _tokenizer(files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    return load_tokenizer(dict(files))


@dataclass(frozen=True)
class Tally:
    """The source's own documents and lines, or pairs, that were kept: training and validation together."""

    documents: int = 0
    lines: int = 0
    bytes: int = 0
    tokens: int = 0
    tokens_per_character: float = 0.0
    unknown_rate: float = 0.0
    held_out_lines: int = 0
    dropped_lines: int = 0  # Further copies of lines that are held out.
    empty: int = 0  # Records with no text, and pairs with a blank side.
    over_limit: int = 0  # Lines beyond data.max_bytes, and pairs too long for any model.


@dataclass(frozen=True)
class Language:
    tally: Tally
    train_lines: int
    shards: list[str]
    shard_tokens: list[int]
    valid_path: str
    valid_text_path: str
    counts_path: str  # How often each id occurs in the training part.

    @property
    def train_tokens(self) -> int:
        return sum(self.shard_tokens)


@dataclass(frozen=True)
class Pair:
    """A shard holds one bucket after another. A row is `a </s> b </s>`, padded to two less than its bucket."""

    languages: tuple[str, str]  # Of a and b.
    tally: Tally
    shards: list[str]
    shard_rows: list[dict[int, int]]  # In each bucket.
    valid_path: str  # Sides end to end, with no padding.
    counts_paths: tuple[str, str]

    @functools.cached_property
    def rows(self) -> dict[int, int]:
        buckets = sorted({bucket for rows in self.shard_rows for bucket in rows})
        return {bucket: sum(rows.get(bucket, 0) for rows in self.shard_rows) for bucket in buckets}


@dataclass(frozen=True)
class Corpus:
    digest: str  # Of the tokens, wherever they are stored and whichever files they came from.
    vocabulary: Vocabulary
    languages: dict[str, Language]
    pairs: dict[str, Pair]
    counts_path: str  # Of all training text.
    text_paths: list[str] = field(default_factory=list)  # What it was made from, which `xlm clean` then keeps.

    @property
    def codes(self) -> list[str]:
        """With those that only the bitext has."""
        return sorted({*self.languages, *(code for pair in self.pairs.values() for code in pair.languages)})


def read_tokens(cache: Cache, path: str, vocabulary: Vocabulary) -> np.ndarray:
    return np.frombuffer(cache.read(path), vocabulary.dtype).astype(np.int64)


def write_tokens(cache: Cache, tokens: np.ndarray, vocabulary: Vocabulary) -> str:
    return cache.write("tokens", ".bin", tokens.astype(vocabulary.dtype).tobytes())


def write_counts(cache: Cache, counts: np.ndarray) -> str:
    ids = np.flatnonzero(counts)
    return cache.write("counts", ".bin", np.stack([ids, counts[ids]]).astype("<i8").tobytes())


def read_counts(cache: Cache, vocab_size: int, *paths: str) -> np.ndarray:
    """Their sum."""
    counts = np.zeros(vocab_size, np.int64)
    for path in paths:
        ids, values = np.frombuffer(cache.read(path), "<i8").reshape(2, -1)
        counts[ids] += values
    return counts
