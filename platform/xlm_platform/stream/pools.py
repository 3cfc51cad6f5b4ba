"""The rows of one language, or of one pair's bucket, wherever in its token shards they lie."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xlm_models.objectives import PAIR_OPENERS
from xlm_platform.corpus.manifest import Language, Pair

Range = tuple[str, int, int]  # A file, and the offset and size in it, in tokens.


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
        """Of sorted, distinct rows. Neighbours are read together."""
        ends = self.sizes.cumsum()
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
        for start, count in zip(
            (rows[firsts] * self.length).tolist(),
            (np.diff(firsts, append=len(rows)) * self.length).tolist(),
            strict=True,
        ):
            while count:
                start %= int(ends[-1])
                left = int(ends[shard := ends.searchsorted(start, side="right")]) - start
                yield self.paths[shard], int(self.offsets[shard] + self.sizes[shard]) - left, (size := min(count, left))
                start, count = start + size, count - size
