"""How much of a rank's stream is held in memory on its way to the step."""

from xlm_platform.stream.plan import Plan

_MOST_PREFETCHED_STEPS = 8
_MOST_PREFETCHED_TOKENS = 1 << 23
_LEAST_QUEUED_BYTES = 1 << 26
_QUEUED_STEPS = 4  # Reading a span takes less time than training so many steps, even on a GPU.


def prefetched_steps(plan: Plan, ranks: int) -> int:
    """Return how many batches a rank keeps ready as tensors."""
    return max(1, min(_MOST_PREFETCHED_STEPS, _MOST_PREFETCHED_TOKENS // _tokens_a_step(plan, ranks)))


def queued_bytes(plan: Plan, ranks: int) -> int:
    """Return how much of a rank's stream may wait in Ray's object store."""
    return max(_LEAST_QUEUED_BYTES, _QUEUED_STEPS * _batch_bytes(plan, ranks))


def _batch_bytes(plan: Plan, ranks: int) -> int:
    """Count the tokens, and the position and label of each target, at 4 bytes each."""
    return int(4 * _tokens_a_step(plan, ranks) * (1 + 2 * plan.highest_target_rate))


def _tokens_a_step(plan: Plan, ranks: int) -> int:
    return -(-max(plan.batch_sizes) // ranks) * plan.seq_len
