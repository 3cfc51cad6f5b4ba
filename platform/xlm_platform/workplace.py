"""What pretraining, fine-tuning and searching share: a folder of their own, and a Ray."""

from collections.abc import Iterator
from contextlib import contextmanager

from xlm_models.errors import UserError
from xlm_platform.job import BaseJob
from xlm_platform.lease import Lease, exclusively
from xlm_platform.runtime import Runtime
from xlm_platform.storage import Location
from xlm_platform.tracking.tracker import tracking_uri

_KINDS = {"run.json": "a pretraining run", "finetune.json": "a fine-tuning run", "search.json": "a search"}


@contextmanager
def at_work(job: BaseJob, record: str) -> Iterator[tuple[Runtime, Lease]]:
    """How each long command opens: the job's folder is its own, and holds no other kind of work."""
    storage = Location.of(job.storage)
    tracking_uri(storage, job.tracking.uri)  # It refuses remote storage with no server.
    with Runtime(storage) as runtime, exclusively(job.folder) as lease:
        if others := [kind for name, kind in _KINDS.items() if name != record and (job.folder / name).exists()]:
            raise UserError(f"{job.folder} is {others[0]}. Use name=OTHER.")
        yield runtime, lease
