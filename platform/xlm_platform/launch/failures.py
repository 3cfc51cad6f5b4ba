"""Why a worker ended, and so whether starting it again can help."""

import traceback

from xlm_models.errors import UserError


class WorkersLost(RuntimeError):
    """A worker or its node has gone, or could not reach the others. New workers may well succeed."""


class GaveUp(RuntimeError):
    """The workers were lost more often in a row than cluster.restarts allows."""


class WorkerBug(RuntimeError):
    """A worker raised an exception that nobody expected. The message is its traceback."""


def lasting_failure(error: BaseException) -> UserError | WorkerBug | None:
    """Return what to tell the user of a failure that would only repeat. Return None for one that may pass."""
    import ray
    import torch

    if isinstance(error, ray.exceptions.RayTaskError):  # One of the stream's tasks has raised it.
        cause = lasting_failure(error.cause)
        return _bug(error) if isinstance(cause, WorkerBug) else cause
    if isinstance(error, UserError):
        return error
    if isinstance(error, ray.exceptions.RayError | OSError | torch.distributed.DistError | torch.AcceleratorError):
        return None
    # Gloo reports a dead peer as a plain RuntimeError that names one of its source files.
    if isinstance(error, RuntimeError) and ("gloo" in str(error) or "NCCL" in str(error)):
        return None
    return _bug(error)


def _bug(error: BaseException) -> WorkerBug:
    return WorkerBug(f"A worker failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
