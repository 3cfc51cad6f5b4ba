"""What every step trains on. Nothing here depends on the workers or on what ran before.

A run is a list of phases, and a phase is cut into spans of steps. Row i of every step is lane i, and a rank has
neighbouring lanes. Within a span, a language's visits are handed out lane by lane, so a rank gets one range of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from xlm_platform.schedule import Schedule
from xlm_platform.stream.mixture import quota, spread

_SPAN_TOKENS, _SHORTEST_SPAN, _LONGEST_SPAN = 1 << 23, 16, 256
_LONGEST_CHUNK_TOKENS, _CHUNKS_PER_SPAN = 1 << 15, 2048


def span_length(tokens_per_step: int) -> int:
    """Long spans make long reads, but a rank holds its share of a span in memory."""
    return max(_SHORTEST_SPAN, min(_LONGEST_SPAN, _SPAN_TOKENS // tokens_per_step))


def chunk_rows(batch_size: int, seq_len: int) -> int:
    """Rows that are shuffled and read together: 64 KiB at scale, but never so many that a span sees few places."""
    span_rows = span_length(batch_size * seq_len) * batch_size
    return max(1, min(span_rows // _CHUNKS_PER_SPAN, -(-_LONGEST_CHUNK_TOKENS // (seq_len - 1))))


@dataclass(frozen=True)
class Phase:
    start: int
    end: int
    span: int
    batch_sizes: dict[int, int]  # From each of these steps on. They lie between spans.
    shares: dict[str, float]
    lr: Schedule
    mask_rate: Schedule

    def batch_size(self, step: int) -> int:
        return self.batch_sizes[max(first for first in self.batch_sizes if first <= step)]

    def rows_through(self, step: int) -> int:
        bounds = pairwise(min(step, bound) for bound in [*self.batch_sizes, self.end])
        return sum((last - first) * rows for (first, last), rows in zip(bounds, self.batch_sizes.values(), strict=True))


@dataclass(frozen=True)
class Span:
    start: int
    end: int
    before: np.ndarray  # Each language's rows in all earlier steps.
    languages: np.ndarray  # [steps, lanes]


@dataclass(frozen=True)
class Plan:
    """Steps count from 0. Every phase lists the same languages in the same order."""

    seed: int
    seq_len: int
    chunk_rows: int
    phases: list[Phase]

    @property
    def end(self) -> int:
        return self.phases[-1].end

    @property
    def codes(self) -> list[str]:
        return list(self.phases[0].shares)

    def phase(self, step: int) -> Phase:
        return next(phase for phase in self.phases if step < phase.end)

    def lr(self, step: int) -> float:
        return self.phase(step).lr.at(step)

    def mask_rate(self, step: int) -> float:
        return self.phase(step).mask_rate.at(step)

    def batch_size(self, step: int) -> int:
        return self.phase(step).batch_size(step)

    @property
    def batch_sizes(self) -> list[int]:
        return [rows for phase in self.phases for rows in phase.batch_sizes.values()]

    @property
    def peak_lr(self) -> float:
        return max(self.phases[0].lr.values)

    @property
    def highest_mask_rate(self) -> float:
        return max(rate for phase in self.phases for rate in phase.mask_rate.values)

    def span_bounds(self, step: int) -> tuple[int, int]:
        phase = self.phase(step)
        start = step - (step - phase.start) % phase.span
        return start, min(start + phase.span, phase.end)

    def span_starts(self, step: int) -> Iterator[int]:
        """`step`, then the first step of each later span."""
        while step < self.end:
            yield step
            step = self.span_bounds(step)[1]

    def span(self, step: int) -> Span:
        start, end = self.span_bounds(step)
        before = self._quota(start)
        return Span(start, end, before, spread(self._quota(end) - before, end - start))

    def rows_through(self, step: int) -> int:
        """The rows of all languages in the first `step` steps."""
        return sum(phase.rows_through(step) for phase in self.phases)

    def rows_before(self, step: int) -> np.ndarray:
        """Each language's rows in all steps before this one."""
        if step == self.end:
            return self._quota(step)
        span = self.span(step)
        return span.before + np.bincount(span.languages[: step - span.start].ravel(), minlength=len(span.before))

    def visits(self, span: Span) -> np.ndarray:
        """[steps, lanes]: for each row, how many rows of its language were handed out before it."""
        # A lane takes its steps in a shuffled order, or neighbouring steps would read neighbouring text.
        steps = np.random.default_rng([self.seed, span.start]).permutation(span.end - span.start)
        by_lane = span.languages[steps].T
        counts = np.bincount(by_lane.ravel(), minlength=len(span.before))
        numbers = np.empty(by_lane.size, np.int64)
        offsets = np.repeat(span.before - (counts.cumsum() - counts), counts)
        numbers[np.argsort(by_lane.ravel(), kind="stable")] = np.arange(by_lane.size) + offsets
        return numbers.reshape(by_lane.shape).T[np.argsort(steps)]

    def _quota(self, step: int) -> np.ndarray:
        return np.sum([quota(np.array(list(p.shares.values())), p.rows_through(step)) for p in self.phases], axis=0)


def lanes_of(rank: int, ranks: int, batch_size: int) -> slice:
    return slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
