"""What a prepared corpus holds, and how its files are read."""

from dataclasses import dataclass

import numpy as np

from xlm_models.tokenizers import SpecialIds
from xlm_platform.corpus.cache import Cache


@dataclass(frozen=True)
class Vocabulary:
    path: str
    digest: str
    size: int

    @property
    def ids(self) -> SpecialIds:
        return SpecialIds.xlm_r(self.size)

    @property
    def dtype(self) -> np.dtype:
        """Token files are bare arrays of this type, so any range of one can be read by itself."""
        return np.dtype("<u2" if self.size <= 1 << 16 else "<u4")


@dataclass(frozen=True)
class Language:
    documents: int
    train_lines: int
    valid_lines: int
    dropped_lines: int  # Further copies of lines that are held out.
    valid_tokens: int
    unknown_rate: float
    shards: list[str]
    shard_tokens: list[int]
    valid_path: str
    counts_path: str  # How often each id occurs in the training part.

    @property
    def train_tokens(self) -> int:
        return sum(self.shard_tokens)


@dataclass(frozen=True)
class Corpus:
    digest: str  # Of the tokens, wherever they are stored and whichever files they came from.
    vocabulary: Vocabulary
    languages: dict[str, Language]


def write_counts(cache: Cache, counts: np.ndarray) -> str:
    ids = np.flatnonzero(counts)
    return cache.write("counts", ".bin", np.stack([ids, counts[ids]]).astype("<i8").tobytes())


def read_counts(cache: Cache, path: str, vocab_size: int) -> np.ndarray:
    ids, values = np.frombuffer(cache.read(path), "<i8").reshape(2, -1)
    counts = np.zeros(vocab_size, np.int64)
    counts[ids] = values
    return counts
