"""What a worker holds in memory at its peak."""

from xlm_models.config import CPU_LOGITS, GPU_LOGITS
from xlm_platform.train.planning.run import Run

_PROCESS_BYTES = 4 * 10**8


def memory_bytes(run: Run, workers: int, gpu_bytes: int | None) -> int:
    """What one worker holds at its peak, on a CPU or on a GPU of that size."""
    config, train, gpu = run.config, run.job.train, gpu_bytes is not None
    shards = workers if run.is_sharded(workers) else 1
    rows = train.micro_batch or config.micro_batch(train.seq_len, gpu_bytes, train.activation_checkpointing, shards)
    rows = min(rows, -(-max(run.plan.batch_sizes) // workers))
    activations = rows * config.activation_bytes(train.seq_len, gpu=gpu, recompute=train.activation_checkpointing)
    logits = min(
        int(rows * train.seq_len * run.plan.highest_target_rate) * config.vocab_size, GPU_LOGITS if gpu else CPU_LOGITS
    )
    saving = 0 if gpu else 12 * config.parameters // workers  # A copy of the weights and moments, once over all.
    validating = (2 if gpu else 4) * config.parameters if shards > 1 else 0  # Each rank then has the whole model.
    return _PROCESS_BYTES + config.shard_bytes(shards) + saving + max(activations, validating) + 4 * logits
