"""What each recipe makes of a job: the encoder, the optimizer and the schedules. docs/recipes.md gives the reasons."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from xlm_models.config import EncoderConfig, Layout, OptimizerConfig
from xlm_models.objectives import MASK_RATE
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.corpus.temperature import temperature_shares
from xlm_platform.job import Job
from xlm_platform.schedule import Schedule, highest
from xlm_platform.stream.plan import Phase, Plan, chunk_rows, span_length

LONGEST_WARM_UP = 15_000
MODERN_MASK_RATE = 0.3
MODERN_DECAY_SHARE = 0.8
_STAIRS = 8  # A batch ramp rises in stairs, because each new size is compiled anew on a GPU.


def encoder_config(job: Job, vocab_size: int) -> EncoderConfig:
    model, (layers, width, heads), seq_len = job.model, job.model.shape, job.train.seq_len
    if job.recipe == "xlm-r":
        layout: Layout = "xlm-r-xl" if model.size == "xl" else "xlm-r"
        dropout = 0.1 if model.dropout is None else model.dropout
        return EncoderConfig(vocab_size, layers, width, heads, 4 * width, seq_len, dropout, layout=layout)
    window = max(8, width // 16) if model.local_attention is None else model.local_attention
    # Every third layer is global, and so is the last.
    local = tuple(index for index in range(layers - 1) if index % 3 != 2) if window else ()
    ffn_width = max(1, round(8 / 3 * width / 32)) * 32  # GeGLU has three matrices, so this keeps the parameters.
    return EncoderConfig(
        vocab_size,
        layers,
        width,
        heads,
        ffn_width,
        seq_len,
        model.dropout or 0.0,
        layout="modern",
        local_layers=local,
        local_window=window or 128,
    )


def optimizer_config(job: Job) -> OptimizerConfig:
    train = job.train
    muon = train.optimizer == "muon" if train.optimizer else job.recipe == "modern"
    if job.recipe == "xlm-r" and not muon:
        return OptimizerConfig(weight_decay=train.weight_decay, clip_norm=train.clip_norm)
    # A short run cannot wait for a long memory: 0.8 up to 200 steps, and the usual 0.95 from 3,200.
    momentum = 1 - min(0.2, max(0.05, (8 / train.steps) ** 0.5))
    return OptimizerConfig(
        (min(0.9, momentum), 0.995), 1e-6, train.weight_decay, train.clip_norm, momentum if muon else None
    )


def initialisation(job: Job) -> str:
    return job.model.init or ("languages" if job.recipe == "modern" else "normal")


def peak_lr(job: Job) -> float:
    if job.train.lr is not None:
        return highest(job.train.lr)
    layers, width, _ = job.model.shape
    tokens = highest(job.train.batch_size) * job.train.seq_len
    if job.recipe == "xlm-r":  # 6e-4 for base at 8,192 × 512.
        rate = min(3e-3, 6e-4 * (768 / width) * (12 / layers) ** 0.5 * (tokens / (8192 * 512)) ** 0.25)
    else:  # 1e-2 at width 128, for 200 steps of 4,096 tokens.
        rate = min(2e-2, 1e-2 * (128 / width) * (tokens / 4096) ** 0.25 * (200 / max(200, job.train.steps)) ** 0.25)
    return float(f"{rate:.2g}")


def first_plan(job: Job, corpus: Corpus) -> Plan:
    train, steps = job.train, job.train.steps
    rows = int(highest(train.batch_size))
    span = span_length(rows * train.seq_len)
    if isinstance(train.batch_size, dict):  # The batch changes only between spans, so a short run needs short ones.
        span = min(span, max(1, steps // (4 * _STAIRS)))
    by_tokens = job.data.unit == "tokens"
    sizes = {code: own.train_tokens if by_tokens else max(1, own.train_lines) for code, own in corpus.languages.items()}
    phase = Phase(
        start=0,
        end=steps,
        span=span,
        batch_sizes=_stairs(Schedule.of(train.batch_size, 0, steps), span, steps),
        shares=temperature_shares(sizes, job.data.alpha),
        lr=Schedule.of(train.lr, 0, steps) if isinstance(train.lr, dict) else _lr_schedule(job, peak_lr(job), 0),
        mask_rate=Schedule.of(train.mask_rate or (MODERN_MASK_RATE if job.recipe == "modern" else MASK_RATE), 0, steps),
    )
    return Plan(train.seed, train.seq_len, chunk_rows(rows, train.seq_len), [phase])


def extended(plan: Plan, job: Job) -> Plan:
    """The plan up to train.steps. A new phase keeps the last batch size and masking rate, and warms up again."""
    start, last = plan.end, plan.phases[-1]
    if job.train.steps == start:
        return plan
    phase = replace(
        last,
        start=start,
        end=job.train.steps,
        batch_sizes={start: last.batch_size(start)},
        lr=_lr_schedule(job, min(plan.peak_lr, peak_lr(job)), start),
        mask_rate=Schedule([start], [last.mask_rate.at(start)]),
    )
    return replace(plan, phases=[*plan.phases, phase])


def _lr_schedule(job: Job, peak: float, start: int) -> Schedule:
    """A linear warm-up, then for `modern` a stable stretch, then a linear decay to zero at train.steps."""
    end, warm_up = job.train.steps, job.train.warmup_steps
    usual = min(LONGEST_WARM_UP, (end - start) // (20 if job.recipe == "modern" else 10))
    if warm_up is None or (start and warm_up > usual):  # A short later phase must not be all warm-up.
        warm_up = usual
    top = start + max(1, warm_up) - 1
    decay = max(top, end - math.ceil(MODERN_DECAY_SHARE * (end - start))) if job.recipe == "modern" else top
    points = {start - 1: 0.0, top: peak, decay: peak, end: 0.0}
    return Schedule(list(points), list(points.values()))


def _stairs(rows: Schedule, span: int, steps: int) -> dict[int, int]:
    places = {place for first, last in pairwise(rows.steps) for place in np.linspace(first, last, _STAIRS + 1)}
    starts = sorted({0} | {math.ceil(place / span) * span for place in places})
    return {start: round(rows.at(start)) for start in starts if start < steps}
