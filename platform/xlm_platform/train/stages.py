"""The batch size and the mixture of each stretch of a run: alpha, weights, late languages and the cap on passes."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.temperature import capped, normalised, temperature_shares
from xlm_platform.job import Data, Job
from xlm_platform.schedule import Schedule, offset
from xlm_platform.stream.plan import Plan, Stage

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


def rows_used(plan: Plan, step: int) -> dict[str, int]:
    used = dict.fromkeys([*plan.codes, *plan.pair_rows], 0)
    for track, rows in plan.rows_before(step).items():
        for source, count in zip(plan.sources(track), rows.tolist(), strict=True):
            used[source] += count
    return used


def next_stages(job: Job, corpus: Corpus, plan: Plan) -> list[Stage]:
    """Up to train.steps. After earlier phases they go on with the last batch size and alpha, and all languages."""
    data, end = job.data, job.train.steps
    start, budget = plan.end if plan.phases else 0, source_rows(plan, corpus)
    rows, alpha = Schedule.of(job.train.batch_size, 0, end), Schedule.of(data.alpha, 0, end)
    joins = {code: round(offset(place, end)) for code, place in data.join_at.items()}
    used = rows_used(plan, start) if start else {}
    if start:
        rows, alpha, joins = Schedule([0], [plan.batch_size(start - 1)]), Schedule([0], alpha.values[-1:]), {}
    bounds = sorted({start, end, *(step for step in [*_stairs(rows), *_stairs(alpha), *joins.values()] if step < end)})
    steps = [(first, last, round(rows.at(first))) for first, last in pairwise(bounds)]

    def mixtures(sizes: Mapping[str, float], of_steps: float) -> list[dict[str, float]]:
        sides = {name: corpus.pairs[name].languages if name in plan.pair_rows else [name] for name in sizes}
        since = {name: max(joins.get(code, 0) for code in own) for name, own in sides.items()}
        left = {name: max(0.0, (data.max_passes or 0) * budget[name] - used.get(name, 0)) for name in sizes}
        mixed = []
        for first, last, batch_size in steps:
            present = {name: size for name, size in sizes.items() if since[name] <= first}
            if sizes and not present:
                raise UserError(f"data.join_at leaves none of {', '.join(list(sizes)[:5])} for step {first:,}.")
            shares = _weighted(data, present) or temperature_shares(present, alpha.at((first + last) // 2))
            if data.max_passes and of_steps:
                here = of_steps * (last - first) * batch_size
                to_come = of_steps * sum((b - a) * n for a, b, n in steps if a >= first)
                shares = _within(shares, left, here, to_come, data.max_passes)
                left |= {name: left[name] - share * here for name, share in shares.items()}
            mixed.append(dict.fromkeys(sizes, 0.0) | shares)
        return mixed

    by_tokens, tlm = data.unit == "tokens", plan.objectives.get("tlm", 0.0)
    languages = {
        code: own.train_tokens if by_tokens else max(1, own.train_lines) for code, own in corpus.languages.items()
    }
    pairs = {name: sum(n * (b if by_tokens else 1) for b, n in own.items()) for name, own in plan.pair_rows.items()}
    both = zip(steps, mixtures(languages, 1 - tlm), mixtures(pairs, tlm), strict=True)
    return [Stage(*stretch, shares, pair_shares) for stretch, shares, pair_shares in both]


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
