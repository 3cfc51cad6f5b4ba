"""What every step trains on. Nothing here depends on the workers or on what ran before.

A run is a list of phases, a phase a list of stages, and a stage is cut into spans of steps. A step has one track:
an objective and a row length. Its rows come from sources, which are languages, or for TLM pairs. Row i of every step is
lane i, and a rank has neighbouring lanes. Within a span, a source's visits are handed out lane by lane, so a rank gets
one range of them.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xlm_platform.stream.quota import quota, spread
from xlm_platform.stream.schedule import Schedule

_SPAN_TOKENS, _SHORTEST_SPAN, _LONGEST_SPAN = 1 << 23, 16, 256
_LONGEST_CHUNK_TOKENS, _CHUNKS_PER_SPAN = 1 << 15, 2048


def span_length(tokens_per_step: int) -> int:
    """Long spans make long reads, but a rank holds its share of a span in memory."""
    return max(_SHORTEST_SPAN, min(_LONGEST_SPAN, _SPAN_TOKENS // tokens_per_step))


def chunk_rows(batch_size: int, seq_len: int) -> int:
    """Rows that are shuffled and read together: 64 KiB at scale, but never so many that a span sees few places."""
    span_rows = span_length(batch_size * seq_len) * batch_size
    return max(1, min(span_rows // _CHUNKS_PER_SPAN, -(-_LONGEST_CHUNK_TOKENS // (seq_len - 1))))


class Track(NamedTuple):
    objective: str
    length: int


@dataclass(frozen=True)
class Stage:
    """Steps with one batch size and one mixture. Every stage lists the same sources in the same order."""

    start: int
    end: int
    batch_size: int
    shares: dict[str, float]
    pair_shares: dict[str, float]


@dataclass(frozen=True)
class Phase:
    span: int
    stages: list[Stage]
    lr: Schedule
    mask_rate: Schedule

    @property
    def start(self) -> int:
        return self.stages[0].start

    @property
    def end(self) -> int:
        return self.stages[-1].end


@dataclass(frozen=True)
class Part:
    """One track's steps within a span."""

    track: Track
    steps: np.ndarray
    before: np.ndarray  # Each source's rows in this track, in all earlier spans.
    sources: np.ndarray  # [steps, lanes]

    def visits(self, seed: int) -> np.ndarray:
        """[steps, lanes]: for each row, how many rows of its source were handed out before it."""
        # A lane takes its steps in a shuffled order, or neighbouring steps would read neighbouring text.
        steps = np.random.default_rng([seed, self.steps[0]]).permutation(len(self.steps))
        by_lane = self.sources[steps].T
        counts = np.bincount(by_lane.ravel(), minlength=len(self.before))
        numbers = np.empty(by_lane.size, np.int64)
        offsets = np.repeat(self.before - (counts.cumsum() - counts), counts)
        numbers[np.argsort(by_lane.ravel(), kind="stable")] = np.arange(by_lane.size) + offsets
        return numbers.reshape(by_lane.shape).T[np.argsort(steps)]


Rows = dict[Track, np.ndarray]  # Of each source.


@dataclass(frozen=True)
class Plan:
    """Steps count from 0."""

    seed: int
    seq_len: int
    chunk_rows: int
    phases: list[Phase]
    objectives: dict[str, float] = field(default_factory=lambda: {"mlm": 1.0})  # Their shares of the steps.
    pair_rows: dict[str, dict[int, int]] = field(default_factory=dict)  # In each bucket that fits in seq_len.
    opened: bool = True  # Whether a row of running text starts with <s>.
    mask_alpha: float = 0.0

    @property
    def end(self) -> int:
        return self.phases[-1].end

    @property
    def stages(self) -> list[Stage]:
        return [stage for phase in self.phases for stage in phase.stages]

    @property
    def codes(self) -> list[str]:
        return list(self.phases[0].stages[0].shares)

    @property
    def text_len(self) -> int:
        """The tokens of running text in a row."""
        return self.seq_len - self.opened

    @property
    def batch_sizes(self) -> list[int]:
        return [stage.batch_size for stage in self.stages]

    @property
    def peak_lr(self) -> float:
        return max(self.phases[0].lr.values)

    @property
    def highest_target_rate(self) -> float:
        return 1.0 if "clm" in self.objectives else max(max(phase.mask_rate.values) for phase in self.phases)

    def sources(self, track: Track) -> list[str]:
        return list(self.pair_rows) if track.objective == "tlm" else self.codes

    def phase(self, step: int) -> Phase:
        return next(phase for phase in self.phases if step < phase.end)

    def stage(self, step: int) -> Stage:
        return next(stage for stage in self.phase(step).stages if step < stage.end)

    def lr(self, step: int) -> float:
        return self.phase(step).lr.at(step)

    def mask_rate(self, step: int) -> float:
        return self.phase(step).mask_rate.at(step)

    def batch_size(self, step: int) -> int:
        return self.stage(step).batch_size

    def span_bounds(self, step: int) -> tuple[int, int]:
        stage, span = self.stage(step), self.phase(step).span
        start = step - (step - stage.start) % span
        return start, min(start + span, stage.end)

    def span_starts(self, step: int) -> Iterator[int]:
        """`step`, then the first step of each later span."""
        while step < self.end:
            yield step
            step = self.span_bounds(step)[1]

    def span(self, step: int) -> list[Part]:
        (start, end), lanes = self.span_bounds(step), self.batch_size(step)
        before, after = self._quota(start), self._quota(end)
        counts = {track: new for track in after if (new := after[track] - before[track]).any()}
        steps = self._turns({track: int(new.sum()) // lanes for track, new in counts.items()}, start, end)
        return [Part(t, np.sort(steps[t]), before[t], spread(new, len(steps[t]))) for t, new in counts.items()]

    def _turns(self, counts: dict[Track, int], start: int, end: int) -> dict[Track, list[int]]:
        """Which steps of a span each track gets. Objectives take turns evenly, and TLM's lengths are shuffled."""
        owned = [[t for t, n in counts.items() if t.objective == name for _ in range(n)] for name in self.objectives]
        turns, steps = spread(np.array(list(map(len, owned))), end - start)[:, 0], defaultdict(list)
        for index, tracks in enumerate(owned):
            places = np.random.default_rng([self.seed, start, index]).permutation(np.flatnonzero(turns == index))
            for track, place in zip(tracks, places, strict=True):
                steps[track].append(start + place)
        return steps

    def rows_before(self, step: int) -> Rows:
        """In all steps before this one."""
        if step == self.end:
            return self._quota(step)
        rows = self._quota(self.span_bounds(step)[0])
        for part in self.span(step):
            rows[part.track] = part.before + np.bincount(
                part.sources[part.steps < step].ravel(), minlength=len(part.before)
            )
        return rows

    def rows_by_source(self, step: int, weight: Callable[[Track], int] = lambda _: 1) -> dict[str, int]:
        """Before this step: each language's, then each pair's, in the objectives that the run has."""
        totals: dict[str, int] = defaultdict(int)
        for track, rows in self.rows_before(step).items():
            for source, count in zip(self.sources(track), rows.tolist(), strict=True):
                totals[source] += count * weight(track)
        return dict(totals)

    def tokens_before(self, step: int) -> dict[str, int]:
        return self.rows_by_source(step, lambda track: track.length)

    def _quota(self, step: int) -> Rows:
        """The rows before a step that starts a span."""
        rows = dict(self._before_stages[index := sum(stage.end <= step for stage in self.stages)])
        return rows if step == self.end else self._with_stage(rows, self.stages[index], step)

    @functools.cached_property
    def _before_stages(self) -> list[Rows]:
        tracks = [Track(name, length) for name in self.objectives for length in self._lengths(name)]
        totals = [{track: np.zeros(len(self.sources(track)), np.int64) for track in tracks}]
        for stage in self.stages:
            totals.append(self._with_stage(totals[-1], stage, stage.end))
        return totals

    def _with_stage(self, rows: Rows, stage: Stage, step: int) -> Rows:
        """Quotas within quotas: steps go to objectives, an objective's to lengths, and a length's rows to sources."""
        rows = dict(rows)
        by_objective = quota(np.array(list(self.objectives.values())), step - stage.start)
        for name, steps in zip(self.objectives, by_objective, strict=True):
            shares = self._shares(stage, name)
            for length, own, count in zip(self._lengths(name), shares, quota(shares.sum(1), steps), strict=True):
                if count:
                    track = Track(name, length)
                    rows[track] = rows[track] + quota(own / own.sum(), count * stage.batch_size)
        return rows

    def _lengths(self, objective: str) -> list[int]:
        return (
            sorted({length for own in self.pair_rows.values() for length in own})
            if objective == "tlm"
            else [self.seq_len]
        )

    def _shares(self, stage: Stage, objective: str) -> np.ndarray:
        """[lengths, sources]. Within a pair, every sentence is as likely as any other."""
        if objective != "tlm":
            return np.array([list(stage.shares.values())])
        rows = np.array(
            [[own.get(length, 0) for own in self.pair_rows.values()] for length in self._lengths(objective)]
        )
        return rows / rows.sum(0) * list(stage.pair_shares.values())


def lanes_of(rank: int, ranks: int, batch_size: int) -> slice:
    return slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
