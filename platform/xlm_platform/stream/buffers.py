"""How much of a rank's stream is held in memory on its way to the step."""

from xlm_platform.stream.plan import Plan

_MOST_PREFETCHED_STEPS = 8
_MOST_PREFETCHED_TOKENS = 1 << 23
_LEAST_QUEUED_BYTES = 1 << 26
_MASKING_BYTES_A_TOKEN = 44  # The random draws, the keys that are sorted, and their order, at 8 bytes each.
_QUEUED_STEPS = 4  # These keep the step fed while the next span is read.


def prefetched_steps(plan: Plan, ranks: int) -> int:
    """Return how many batches a rank keeps ready as tensors."""
    return max(1, min(_MOST_PREFETCHED_STEPS, _MOST_PREFETCHED_TOKENS // _tokens_a_step(plan, ranks)))


def queued_bytes(plan: Plan, ranks: int) -> int:
    """Return how much of a rank's stream may wait in Ray's object store."""
    return max(_LEAST_QUEUED_BYTES, _QUEUED_STEPS * _batch_bytes(plan, ranks))


def stream_bytes(plan: Plan, ranks: int) -> int:
    """Estimate all that a rank's stream holds at its peak, in the task that reads a span and in the worker."""
    tokens = _tokens_a_step(plan, ranks)
    span = min(plan.end, max(phase.span for phase in plan.phases))
    reading = 4 * span * tokens + _MASKING_BYTES_A_TOKEN * tokens
    queued = min(queued_bytes(plan, ranks), plan.end * _batch_bytes(plan, ranks))
    as_tensors = 2 * _batch_bytes(plan, ranks) * (prefetched_steps(plan, ranks) + 1)
    return reading + queued + as_tensors


def _batch_bytes(plan: Plan, ranks: int) -> int:
    """Count the tokens, and the position and label of each target, at 4 bytes each."""
    return int(4 * _tokens_a_step(plan, ranks) * (1 + 2 * plan.highest_target_rate))


def _tokens_a_step(plan: Plan, ranks: int) -> int:
    return plan.most_rows_a_rank(ranks) * plan.seq_len
