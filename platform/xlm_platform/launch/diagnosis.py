"""Inside a worker: tell why it failed, and so whether starting it again can help."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import ray
import torch

from xlm_models.errors import UserError
from xlm_platform.launch.failures import WorkerBug


def lasting_failure(error: BaseException) -> UserError | WorkerBug | None:
    """Return what to tell the user of a failure that would only repeat. Return None for one that may pass."""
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


@contextmanager
def explaining_resources(gpu: bool) -> Iterator[None]:
    """Turn a lack of memory, or a failure to compile, into a UserError that names the setting which mends it."""
    if gpu and not torch.cuda.is_available():
        raise UserError("Ray found a GPU that torch cannot use. Mend torch or the driver, or set cluster.device=cpu.")
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU is out of memory. Lower train.micro_batch or model.size, "
            "or set train.activation_checkpointing=true."
        ) from None
    except torch._dynamo.exc.TorchDynamoException as error:
        raise UserError(
            f"torch.compile failed: {str(error).strip().splitlines()[0]} Set train.compile=false."
        ) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise UserError("The machine is out of memory. Lower train.micro_batch or model.size.") from None
        raise
