"""The batch size and the mixture of each stretch of a run: alpha, weights, late languages and the cap on passes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.temperature import capped, normalised, temperature_shares
from xlm_platform.settings.places import offset
from xlm_platform.settings.pretraining import Data, Job
from xlm_platform.stream.plan import Plan, Stage
from xlm_platform.stream.schedule import Schedule

_STAIRS = 8  # A ramp goes in stairs, because each new batch size is compiled anew on a GPU.


def pair_rows(job: Job, corpus: Corpus) -> dict[str, dict[int, int]]:
    """A pair is never cut, so only those that fit in a row are trained on."""
    if "tlm" not in job.train.objectives:
        return {}
    fitting = {
        name: {b: n for b, n in pair.rows.items() if b <= job.train.seq_len} for name, pair in corpus.pairs.items()
    }
    if not fitting:
        raise UserError("train.objectives has tlm, and no pair of data.parallel has both sides in data.languages.")
    if empty := [name for name, rows in fitting.items() if not rows]:
        raise UserError(
            f"No pair of {empty[0]} fits in train.seq_len ({job.train.seq_len}). "
            f"The shortest needs {min(corpus.pairs[empty[0]].rows, default=0):,}."
        )
    return fitting


def source_rows(plan: Plan, corpus: Corpus) -> dict[str, float]:
    """The rows in one pass over each language and each pair."""
    languages = {code: own.train_tokens / plan.text_len for code, own in corpus.languages.items()}
    return languages | {name: sum(rows.values()) for name, rows in plan.pair_rows.items()}


class _Stretch(NamedTuple):
    start: int
    end: int
    batch_size: int
    alpha: float

    @property
    def rows(self) -> int:
        return (self.end - self.start) * self.batch_size


class _Source(NamedTuple):
    """A language or a pair."""

    size: float  # What alpha is applied to.
    joins_at: int
    rows_left: float  # Under data.max_passes.


def next_stages(job: Job, corpus: Corpus, plan: Plan) -> list[Stage]:
    """Up to train.steps. After earlier phases they go on with the last batch size and alpha, and all languages."""
    data, start = job.data, plan.end if plan.phases else 0
    joins = {} if start else {code: round(offset(place, job.train.steps)) for code, place in data.join_at.items()}
    stretches = _stretches(job, plan, start, joins.values())
    one_pass, used = source_rows(plan, corpus), plan.rows_by_source(start) if start else {}

    def source(name: str, codes: Sequence[str], tokens: int, lines: int) -> _Source:
        left = max(0.0, (data.max_passes or 0) * one_pass[name] - used.get(name, 0))
        return _Source(tokens if data.unit == "tokens" else lines, max(joins.get(code, 0) for code in codes), left)

    languages = {
        code: source(code, [code], own.train_tokens, max(1, own.train_lines)) for code, own in corpus.languages.items()
    }
    pairs = {
        name: source(
            name, corpus.pairs[name].languages, sum(n * length for length, n in own.items()), sum(own.values())
        )
        for name, own in plan.pair_rows.items()
    }
    tlm = plan.objectives.get("tlm", 0.0)
    mixtures = _mixtures(data, languages, stretches, 1 - tlm), _mixtures(data, pairs, stretches, tlm)
    return [
        Stage(own.start, own.end, own.batch_size, *shares) for own, *shares in zip(stretches, *mixtures, strict=True)
    ]


def _stretches(job: Job, plan: Plan, start: int, joins: Iterable[int]) -> list[_Stretch]:
    """A new one begins at each stair of the batch size or of alpha, and where a language joins."""
    end = job.train.steps
    rows, alpha = Schedule.of(job.train.batch_size, 0, end), Schedule.of(job.data.alpha, 0, end)
    if start:
        return [_Stretch(start, end, plan.batch_size(start - 1), alpha.values[-1])]
    bounds = sorted({0, end, *(step for step in [*_stairs(rows), *_stairs(alpha), *joins] if step < end)})
    return [_Stretch(a, b, round(rows.at(a)), alpha.at((a + b) // 2)) for a, b in pairwise(bounds)]


def _mixtures(
    data: Data, sources: Mapping[str, _Source], stretches: Sequence[_Stretch], of_steps: float
) -> Iterator[dict[str, float]]:
    """The sources' shares in each stretch. `of_steps` is the part of the steps that draws on them."""
    left = {name: source.rows_left for name, source in sources.items()}
    for index, stretch in enumerate(stretches):
        present = {name: source.size for name, source in sources.items() if source.joins_at <= stretch.start}
        if sources and not present:
            raise UserError(f"data.join_at leaves none of {', '.join(list(sources)[:5])} for step {stretch.start:,}.")
        shares = _weighted(data, present) or temperature_shares(present, stretch.alpha)
        if data.max_passes and of_steps:
            here, to_come = of_steps * stretch.rows, of_steps * sum(later.rows for later in stretches[index:])
            shares = _within(shares, left, here, to_come, data.max_passes)
            left |= {name: left[name] - share * here for name, share in shares.items()}
        yield dict.fromkeys(sources, 0.0) | shares


def _stairs(schedule: Schedule) -> list[int]:
    ramps = zip(pairwise(schedule.steps), pairwise(schedule.values), strict=True)
    return [round(step) for ends, (a, b) in ramps if a != b for step in np.linspace(*ends, _STAIRS + 1)]


def _weighted(data: Data, present: Mapping[str, float]) -> dict[str, float]:
    missing = [name for name in present if name not in data.weights]
    if len(missing) == len(present):
        return {}
    if missing:
        raise UserError(
            f"data.weights takes the place of alpha, so it needs a weight for {', '.join(missing[:5])} too."
        )
    return normalised({name: data.weights[name] for name in present})


def _within(
    shares: dict[str, float], left: dict[str, float], here: float, to_come: float, max_passes: float
) -> dict[str, float]:
    """A source's rows that are `left` are spread evenly over those to come, or sooner if these need them."""
    if (room := sum(left[name] for name in shares)) < here * (1 - 1e-9):
        raise UserError(
            f"At data.max_passes={max_passes:g} the text lasts for only {room / to_come:.1%} of the steps to come. "
            "Raise it, lower train.steps, or add text."
        )
    return capped(shares, {name: max(0.0, left[name]) / min(to_come, room) for name in shares})
