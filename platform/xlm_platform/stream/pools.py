"""The rows of one language, or of one pair's bucket, wherever in its token shards they lie."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xlm_models.objectives import PAIR_OPENERS
from xlm_platform.corpus.manifest import Language, Pair
from xlm_platform.storage.cache import Range


@dataclass(frozen=True)
class Pool:
    """Stretches of files, taken end to end and cut into rows. It wraps around, so the last row is full too."""

    paths: list[str]
    offsets: np.ndarray
    sizes: np.ndarray
    length: int

    @classmethod
    def of_language(cls, language: Language, length: int) -> "Pool":
        return cls(language.shards, np.zeros(len(language.shards), np.int64), np.array(language.shard_tokens), length)

    @classmethod
    def of_bucket(cls, pair: Pair, bucket: int) -> "Pool":
        length = bucket - PAIR_OPENERS
        offsets = [
            sum(n * (other - PAIR_OPENERS) for other, n in rows.items() if other < bucket) for rows in pair.shard_rows
        ]
        return cls(
            pair.shards, np.array(offsets), np.array([rows.get(bucket, 0) * length for rows in pair.shard_rows]), length
        )

    @property
    def rows(self) -> int:
        return -(-int(self.sizes.sum()) // self.length)

    def ranges(self, rows: np.ndarray) -> Iterator[Range]:
        """Locate sorted, distinct rows, in tokens. Neighbours are read together."""
        ends = self.sizes.cumsum().tolist()
        stops = (self.offsets + self.sizes).tolist()
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
        starts, counts = rows[firsts] * self.length, np.diff(firsts, append=len(rows)) * self.length
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            while count:
                start %= ends[-1]
                left = ends[shard := bisect_right(ends, start)] - start
                yield self.paths[shard], stops[shard] - left, (size := min(count, left))
                start, count = start + size, count - size
