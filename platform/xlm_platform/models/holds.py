"""A command that starts from another run's checkpoint holds it, so that the run does not prune it meanwhile."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from xlm_models.errors import UserError
from xlm_platform.models.checkpoint import RECORD
from xlm_platform.network.uris import is_uri
from xlm_platform.storage.lease import hold_lease, is_held
from xlm_platform.storage.location import Location

_HOLDS = "holds"


@contextmanager
def holding(models: Iterable[str | None]) -> Iterator[None]:
    """Hold those of the models that are checkpoints of a run. One that cannot be written to is used without a hold."""
    with ExitStack() as stack:
        for name in set(models):
            checkpoint = _checkpoint_of_a_run(name)
            if checkpoint is None:
                continue
            hold = checkpoint.parent / _HOLDS / f"{checkpoint.base_name}-{uuid.uuid4().hex}"
            stack.callback(_remove, hold)
            with suppress(UserError, OSError):
                stack.enter_context(hold_lease(hold))
        yield


def _checkpoint_of_a_run(name: str | None) -> Location | None:
    """Return the folder that a model's name stands for, if that is one of a run's checkpoints."""
    if not name:
        return None
    if not (is_uri(name) or name.startswith("/")):
        return None
    folder = Location.of(name)
    is_checkpoint = folder.parent.base_name == "checkpoints" and (folder / RECORD).exists()
    return folder if is_checkpoint else None


def is_in_use(checkpoint: Location) -> bool:
    """Tell whether a living command holds the checkpoint."""
    holds = (checkpoint.parent / _HOLDS).children()
    return any(is_held(hold) for hold in holds if hold.base_name.startswith(f"{checkpoint.base_name}-"))


def _remove(hold: Location) -> None:
    with suppress(UserError, OSError):
        hold.remove()
