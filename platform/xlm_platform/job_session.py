"""What pretraining, fine-tuning and searching share: a folder of their own, and a Ray."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from xlm_models.errors import UserError
from xlm_platform.runtime.session import Runtime
from xlm_platform.settings.base import BaseJob
from xlm_platform.storage.layout import FINETUNING, PRETRAINING, SEARCH
from xlm_platform.storage.lease import Lease, hold_lease
from xlm_platform.storage.location import Location
from xlm_platform.tracking.client import warm_up
from xlm_platform.tracking.database import default_database, tracking_uri
from xlm_platform.tracking.tracker import Tracker

_KIND_BY_RECORD = {PRETRAINING: "a pretraining run", FINETUNING: "a fine-tuning run", SEARCH: "a search"}


@contextmanager
def job_session(job: BaseJob, record: str) -> Iterator[tuple[Runtime, Lease]]:
    """Open a long command: take the lease on the job's folder, and give a Runtime that has not started Ray yet.

    `record` is the file that marks this kind of work. A folder that holds another kind is refused.
    """
    tracking_uri(job)  # It refuses remote storage with no server.
    with Runtime(job.root) as runtime, hold_lease(job.folder) as lease:
        _refuse_other_work(job.folder, record)
        yield runtime, lease


def _refuse_other_work(folder: Location, record: str) -> None:
    for other_record, kind in _KIND_BY_RECORD.items():
        if other_record != record and (folder / other_record).exists():
            raise UserError(f"{folder} is {kind}. Use name=OTHER.")


def open_tracker(job: BaseJob, run_id: str | None, runtime: Runtime, needs_ray: bool) -> Tracker:
    """Open the job's MLflow run. If that is in the storage's own database, save time by starting Ray meanwhile.

    Any other tracking URI may be a mistake, which should show before Ray is started.
    """
    uri = tracking_uri(job)
    if needs_ray and uri == default_database(job.root):
        with ThreadPoolExecutor(1) as thread:
            runtime.start(meanwhile=lambda: thread.submit(warm_up, uri))
    return Tracker(job, run_id)
