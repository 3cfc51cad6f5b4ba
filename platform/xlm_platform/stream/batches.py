"""Read one rank's rows of a span from the token shards, and mask them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from xlm_models.objectives import Batch, mask_tokens
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.manifest import Corpus, Language
from xlm_platform.stream.plan import Plan, lanes_of
from xlm_platform.stream.shuffle import shuffled_rows

_MASKS = 1  # Sets the masks' random stream apart from others with the same seed and step.


@dataclass(frozen=True)
class Stream:
    """One rank's batches. A row is <s> and the next seq_len - 1 tokens of one language."""

    cache: Cache
    corpus: Corpus
    plan: Plan
    rank: int = 0
    ranks: int = 1

    def batches(self, step: int) -> Iterator[Batch[np.ndarray]]:
        """From `step` to the end of the run, in this process."""
        for start in self.plan.span_starts(step):
            yield from self.span_batches(start)

    def span_batches(self, step: int) -> Iterator[Batch[np.ndarray]]:
        """From `step` to the end of its span."""
        plan, ids = self.plan, self.corpus.vocabulary.ids
        span = plan.span(step)
        lanes = lanes_of(self.rank, self.ranks, span.languages.shape[1])
        languages, visits = (part[step - span.start :, lanes] for part in (span.languages, plan.visits(span)))
        rows = np.full((*languages.shape, plan.seq_len), ids.bos, np.int32)
        for index in np.unique(languages):
            own = languages == index
            rows[own, 1:] = self._read_rows(plan.codes[index], visits[own])
        for number, batch in enumerate(rows, step):
            yield mask_tokens(batch, ids, [plan.seed, number, _MASKS], lanes.start, plan.mask_rate(number))

    def _read_rows(self, code: str, visits: np.ndarray) -> np.ndarray:
        language, length = self.corpus.languages[code], self.plan.seq_len - 1
        key = xxhash.xxh3_64_intdigest(code.encode(), self.plan.seed)
        rows = shuffled_rows(visits, -(-language.train_tokens // length), self.plan.chunk_rows, key)
        wanted, order = np.unique(rows, return_inverse=True)
        ends = np.cumsum(language.shard_tokens)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        ranges = [part for run in runs for part in self._locate(language, ends, run[0] * length, len(run) * length)]
        content = b"".join(self.cache.read_ranges(ranges))
        return np.frombuffer(content, self.corpus.vocabulary.dtype).reshape(-1, length)[order]

    def _locate(self, language: Language, ends: np.ndarray, start: int, count: int) -> Iterator[tuple[str, int, int]]:
        """The files, offsets and sizes of a range of tokens. It wraps around, so the last row is full too."""
        width = self.corpus.vocabulary.dtype.itemsize
        while count:
            start %= ends[-1]
            shard = int(ends.searchsorted(start, side="right"))
            offset, size = start - ends[shard] + language.shard_tokens[shard], min(count, ends[shard] - start)
            yield language.shards[shard], int(offset * width), int(size * width)
            start, count = start + size, count - size
