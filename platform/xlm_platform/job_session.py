"""What pretraining, fine-tuning and searching share: a folder of their own, and a Ray."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from xlm_models.errors import UserError
from xlm_platform.runtime.session import Runtime
from xlm_platform.settings.base import BaseJob
from xlm_platform.storage.layout import FINETUNING, PRETRAINING, SEARCH
from xlm_platform.storage.lease import Lease, exclusively
from xlm_platform.tracking.client import warm_up
from xlm_platform.tracking.database import own_database, tracking_uri
from xlm_platform.tracking.tracker import Tracker

_KINDS = {PRETRAINING: "a pretraining run", FINETUNING: "a fine-tuning run", SEARCH: "a search"}


@contextmanager
def at_work(job: BaseJob, record: str) -> Iterator[tuple[Runtime, Lease]]:
    """How each long command opens: the job's folder is its own, and holds no other kind of work."""
    tracking_uri(job)  # It refuses remote storage with no server.
    with Runtime(job.root) as runtime, exclusively(job.folder) as lease:
        if others := [kind for name, kind in _KINDS.items() if name != record and (job.folder / name).exists()]:
            raise UserError(f"{job.folder} is {others[0]}. Use name=OTHER.")
        yield runtime, lease


def tracker_beside_ray(job: BaseJob, run_id: str | None, runtime: Runtime, needs_ray: bool) -> Tracker:
    """The storage's own database opens while Ray starts. Any other goes first, since it may be a mistake."""
    if needs_ray and (uri := tracking_uri(job)) == own_database(job):
        with ThreadPoolExecutor(1) as thread:
            runtime.start(meanwhile=lambda: thread.submit(warm_up, uri))
    return Tracker(job, run_id)
