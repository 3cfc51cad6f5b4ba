"""Read one rank's rows of a span from the token shards, and apply each step's objective."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from xlm_models.batch import Batch
from xlm_models.objectives import make_batch, rarity_weights
from xlm_platform.corpus.manifest import Corpus, read_counts
from xlm_platform.corpus.token_shards import read_token_ranges
from xlm_platform.storage.cache import Cache, Range
from xlm_platform.stream.plan import Part, Plan, lanes_of
from xlm_platform.stream.pools import Pool
from xlm_platform.stream.shuffle import shuffled_rows

_MASKS = 1  # Sets the masks' random stream apart from others with the same seed and step.
_TOKENS_AT_ONCE = 1 << 17  # The many small languages are read together, since each call has its cost.


@dataclass(frozen=True)
class Draw:
    """The rows that a rank takes from one source for one part of a span."""

    pool: Pool
    where: np.ndarray  # [steps, lanes]
    rows: np.ndarray
    passes: np.ndarray


def _in_groups(draws: Sequence[Draw], rows: int) -> Iterator[list[Draw]]:
    """Group neighbouring draws, and close a group once it has that many rows."""
    group: list[Draw] = []
    size = 0
    for draw in draws:
        group.append(draw)
        size += len(draw.rows)
        if size >= rows:
            yield group
            group, size = [], 0
    if group:
        yield group


def language_rows(corpus: Corpus, objective: str, sources: Sequence[str], embedded: Sequence[str]) -> np.ndarray | None:
    """[sources, 1], or [sources, 2] for pairs: which of a model's language embeddings each source takes."""
    if not embedded:
        return None
    row_of = {code: row for row, code in enumerate(embedded)}
    sides = [corpus.pairs[name].languages if objective == "tlm" else [name] for name in sources]
    return np.array([[row_of[code] for code in own] for own in sides], np.int32)


@dataclass(frozen=True)
class Stream:
    """One rank's batches. `embedded` has the codes of the model's language embeddings."""

    cache: Cache
    corpus: Corpus
    plan: Plan
    rank: int = 0
    ranks: int = 1
    embedded: tuple[str, ...] = ()

    def batches(self, step: int) -> Iterator[Batch[np.ndarray]]:
        """From `step` to the end of the run, in this process."""
        for start in self.plan.span_starts(step):
            yield from self.span_batches(start)

    def span_batches(self, step: int) -> Iterator[Batch[np.ndarray]]:
        """From `step` to the end of its span."""
        plan, vocabulary = self.plan, self.corpus.vocabulary
        lanes, weights, steps = self._lanes(step), None, {}
        if plan.mask_alpha:
            weights = rarity_weights(read_counts(self.cache, vocabulary.size, self.corpus.counts_path), plan.mask_alpha)
        for part in plan.span(step):
            if (due := part.steps >= step).any():
                objective = part.track.objective
                table = language_rows(self.corpus, objective, plan.sources(part.track), self.embedded)
                for number, sources, *read in zip(
                    part.steps[due].tolist(), part.sources[due, lanes], *self._read(part, step), strict=True
                ):
                    steps[number] = objective, read, None if table is None else table[sources]
        for number, (objective, (rows, swapped), languages) in sorted(steps.items()):
            key, rate = [plan.seed, number, _MASKS], plan.mask_rate(number)
            yield make_batch(objective, rows, vocabulary.ids, key, lanes.start, rate, weights, languages, swapped)

    def draws(self, part: Part, step: int) -> Iterator[Draw]:
        """Where this rank's rows lie, from `step` on. Nothing is read."""
        plan, track = self.plan, part.track
        sources, visits = (own[part.steps >= step, self._lanes(step)] for own in (part.sources, part.visits(plan.seed)))
        for index in np.unique(sources):
            name, where = plan.sources(track)[index], sources == index
            if track.objective == "tlm":
                pool = Pool.of_bucket(self.corpus.pairs[name], track.length)
            else:
                pool = Pool.of_language(self.corpus.languages[name], plan.text_len)
            key = xxhash.xxh3_64_intdigest(f"{track.objective} {name}".encode(), plan.seed)
            yield Draw(
                pool, where, shuffled_rows(visits[where], pool.rows, plan.chunk_rows, key), visits[where] // pool.rows
            )

    def _read(self, part: Part, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens [steps, lanes, length], and for pairs whether each is turned around."""
        vocabulary, draws = self.corpus.vocabulary, list(self.draws(part, step))
        shape, length = draws[0].where.shape, draws[0].pool.length
        rows = np.full(
            (*shape, length if part.track.objective == "tlm" else self.plan.seq_len), vocabulary.ids.bos, np.int32
        )
        swapped = np.zeros(shape, bool)
        for group in _in_groups(draws, _TOKENS_AT_ONCE // length):
            for draw, tokens in zip(group, self._read_draws(group), strict=True):
                rows[draw.where, -length:] = tokens
                # Half of the pairs go each way, and the other way in the next pass.
                swapped[draw.where] = (draw.rows + draw.passes) % 2
        return rows, swapped

    def _read_draws(self, draws: Sequence[Draw]) -> list[np.ndarray]:
        """Read the tokens [rows, length] of several draws in one call. A row that is drawn twice is read once."""
        ranges: list[Range] = []
        places = []  # Of each draw's rows among all that are read.
        rows_so_far = 0
        for draw in draws:
            distinct, order = np.unique(draw.rows, return_inverse=True)
            ranges += draw.pool.ranges(distinct)
            places.append(rows_so_far + order)
            rows_so_far += len(distinct)
        tokens = read_token_ranges(self.cache, ranges, self.corpus.vocabulary).reshape(rows_so_far, -1)
        return [tokens[of_draw] for of_draw in places]

    def _lanes(self, step: int) -> slice:
        return lanes_of(self.rank, self.ranks, self.plan.batch_size(step))
