"""What a run will train on and what it will cost, before it starts."""

import statistics
from dataclasses import dataclass

from xlm_models.config import CPU_LOGITS, GPU_LOGITS
from xlm_platform.train.run import Run

REFERENCE_GPU_BYTES = 80 * 10**9
_PROCESS_BYTES = 4 * 10**8


@dataclass(frozen=True)
class LanguagePlan:
    """Of the training part."""

    tokens: int
    lines: int
    natural_share: float
    share: float
    passes: float


@dataclass(frozen=True)
class Estimate:
    parameters: int
    embedding_parameters: int
    steps: int
    tokens: int
    lr: float
    flops: float
    cpu_memory_bytes: int  # For each worker, at the micro-batch that it would choose.
    gpu_memory_bytes: int  # The same on a GPU of 80 GB.
    languages: dict[str, LanguagePlan]


def estimate(run: Run) -> Estimate:
    config, plan, languages = run.config, run.plan, run.corpus.languages
    all_tokens = sum(language.train_tokens for language in languages.values())
    shares, rows = plan.phases[0].shares, plan.rows_before(plan.end).tolist()
    tokens = sum(rows) * plan.seq_len
    mask_rate = statistics.fmean(plan.mask_rate(plan.end * part // 100) for part in range(100))
    return Estimate(
        parameters=config.parameters,
        embedding_parameters=config.embedding_parameters,
        steps=plan.end,
        tokens=tokens,
        lr=plan.peak_lr,
        flops=tokens * config.flops_per_token(plan.seq_len, mask_rate),
        cpu_memory_bytes=memory_bytes(run, run.job.cluster.workers or 1, None),
        gpu_memory_bytes=memory_bytes(run, run.job.cluster.workers or 1, REFERENCE_GPU_BYTES),
        languages={
            code: LanguagePlan(
                own.train_tokens,
                own.train_lines,
                own.train_tokens / all_tokens,
                shares[code],
                count * (plan.seq_len - 1) / own.train_tokens,
            )
            for (code, own), count in zip(languages.items(), rows, strict=True)
        },
    )


def memory_bytes(run: Run, workers: int, gpu_bytes: int | None) -> int:
    """What one worker holds at its peak, on a CPU or on a GPU of that size."""
    config, train, gpu = run.config, run.job.train, gpu_bytes is not None
    rows = train.micro_batch or config.micro_batch(train.seq_len, gpu_bytes, train.activation_checkpointing)
    rows = min(rows, -(-max(run.plan.batch_sizes) // workers))
    activations = rows * config.activation_bytes(train.seq_len, gpu=gpu, recompute=train.activation_checkpointing)
    logits = min(
        int(rows * train.seq_len * run.plan.highest_mask_rate) * config.vocab_size, GPU_LOGITS if gpu else CPU_LOGITS
    )
    return _PROCESS_BYTES + config.state_bytes + activations + 4 * logits
