"""What a run will train on and what it will cost, before it starts."""

import itertools
import statistics
from dataclasses import dataclass

from xlm_platform.train.planning.memory import memory_bytes
from xlm_platform.train.planning.mixture import source_rows
from xlm_platform.train.planning.run import Run

REFERENCE_GPU_BYTES = 80 * 10**9
# Up to 4 passes are about as good as new text, and by 16 little is left to gain (Muennighoff et al., 2023).
TOO_MANY_PASSES = 16


@dataclass(frozen=True)
class LanguagePlan:
    """Of the training part, over the whole run."""

    tokens: int
    lines: int
    natural_share: float
    share: float
    passes: float
    first_step: int | None


@dataclass(frozen=True)
class PairPlan:
    pairs: int
    too_long: int  # For seq_len. They are left out.
    share: float
    passes: float


@dataclass(frozen=True)
class StagePlan:
    start: int
    end: int
    batch_size: int
    shares: dict[str, float]


@dataclass(frozen=True)
class Estimate:
    parameters: int
    embedding_parameters: int
    steps: int
    objectives: dict[str, float]
    tokens: int
    lr: float
    flops: float
    cpu_memory_bytes: int  # For each worker, at the micro-batch that it would choose.
    gpu_memory_bytes: int  # The same on a GPU of 80 GB.
    languages: dict[str, LanguagePlan]
    pairs: dict[str, PairPlan]
    stages: list[StagePlan]
    warnings: list[str]


def estimate(run: Run) -> Estimate:
    config, plan, corpus = run.config, run.plan, run.corpus
    sizes = source_rows(plan, corpus)
    used = dict.fromkeys(sizes, 0) | plan.rows_by_source(plan.end)
    passes = {name: used[name] / sizes[name] for name in used}
    weights = [(stage.end - stage.start) * stage.batch_size for stage in plan.stages]
    shares = {
        name: statistics.fmean([(stage.shares | stage.pair_shares)[name] for stage in plan.stages], weights)
        for name in used
    }
    tokens = {track: int(rows.sum()) * track.length for track, rows in plan.rows_before(plan.end).items()}
    mask_rate = statistics.fmean(plan.mask_rate(plan.end * part // 100) for part in range(100))
    all_tokens = sum(language.train_tokens for language in corpus.languages.values())
    pairs = {
        name: PairPlan(
            int(sizes[name]), sum(corpus.pairs[name].rows.values()) - int(sizes[name]), shares[name], passes[name]
        )
        for name in plan.pair_rows
    }
    return Estimate(
        parameters=config.parameters,
        embedding_parameters=config.embedding_parameters,
        steps=plan.end,
        objectives=plan.objectives,
        tokens=sum(tokens.values()),
        lr=plan.peak_lr,
        flops=sum(
            n * config.flops_per_token(t.length, 1 if t.objective == "clm" else mask_rate) for t, n in tokens.items()
        ),
        cpu_memory_bytes=memory_bytes(run, run.job.cluster.least or 1, None),
        gpu_memory_bytes=memory_bytes(run, run.job.cluster.least or 1, REFERENCE_GPU_BYTES),
        languages={
            code: LanguagePlan(
                own.train_tokens,
                own.train_lines,
                own.train_tokens / all_tokens,
                shares[code],
                passes[code],
                next((stage.start for stage in plan.stages if stage.shares[code]), None),
            )
            for code, own in corpus.languages.items()
        },
        pairs=pairs,
        stages=[StagePlan(s.start, s.end, s.batch_size, s.shares | s.pair_shares) for s in plan.stages],
        warnings=_warnings(passes, pairs, plan.seq_len),
    )


def _warnings(passes: dict[str, float], pairs: dict[str, PairPlan], seq_len: int) -> list[str]:
    warnings = []
    if repeated := sorted((name for name in passes if passes[name] > TOO_MANY_PASSES), key=lambda name: -passes[name]):
        named = ", ".join(f"{name} ({passes[name]:,.0f} times)" for name in repeated[:5])
        more = f" and {len(repeated) - 5:,} more" if len(repeated) > 5 else ""
        warnings.append(
            f"Repeated too often, and likely to be learned by heart: {named}{more}. "
            "Set data.max_passes, raise data.alpha, or train for fewer steps."
        )
    if too_long := sum(pair.too_long for pair in pairs.values()):
        total = too_long + sum(pair.pairs for pair in pairs.values())
        warnings.append(
            f"{too_long:,} of {total:,} pairs are left out, since they do not fit in train.seq_len ({seq_len})."
        )
    return warnings


def early_validations(run: Run) -> frozenset[int]:
    """Choose steps to validate before the first regular one, if a small corpus may be learned by heart by then.

    They lie at a half of it, a quarter and so on, down to where a typical language has been seen twice.
    """
    first = min(run.job.train.valid_every, run.plan.end)
    if typical_passes(run, first) <= TOO_MANY_PASSES:
        return frozenset()
    halves = (first >> times for times in range(1, first.bit_length()))
    return frozenset(itertools.takewhile(lambda step: typical_passes(run, step) >= 2, halves))


def typical_passes(run: Run, step: int) -> float:
    """Return how often the median language or pair has been trained on by that step."""
    rows_of_a_pass = source_rows(run.plan, run.corpus)
    return statistics.median(rows / rows_of_a_pass[name] for name, rows in run.plan.rows_by_source(step).items())
