"""Run the trials on Ray Tune, as many at once as the cluster has room for."""

import itertools
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune

from xlm_models.errors import UserError
from xlm_platform.launch.resources import Room, room_for_trials
from xlm_platform.launch.supervisor import supervised
from xlm_platform.runtime.embedded import environment
from xlm_platform.runtime.nodes import live_nodes
from xlm_platform.runtime.session import Runtime
from xlm_platform.runtime.signals import StopRequest
from xlm_platform.search.proposals import Proposals
from xlm_platform.search.records import Paused, Trial, Trials
from xlm_platform.search.shared import Shared
from xlm_platform.search.space import Point, job_at
from xlm_platform.search.stop_flag import PassOn, Raised
from xlm_platform.settings.pretraining import Job
from xlm_platform.storage.location import Location
from xlm_platform.train.on_ray import pretraining

_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Or Ctrl-C would end the search as if it were complete.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The trials' own records are what a search resumes from.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class Listener:
    started: Callable[[Trial], None]
    measured: Callable[[Trial, int, dict[str, float]], None]
    ended: Callable[[Trial, str | None], None]  # With the reason, if its process died.


class _Searcher(tune.search.Searcher):
    """Gives Ray Tune our proposals, and tells the listener what becomes of them."""

    def __init__(
        self,
        proposals: Iterator[Trial],
        job: Job,
        trials: Trials,
        listener: Listener,
        log: Path | None,
        stop: StopRequest,
    ) -> None:
        super().__init__()
        self.proposals, self.job, self.trials = proposals, job, trials
        self.listener, self.log, self.stop = listener, log, stop
        self.known: dict[str, Trial] = {}

    def suggest(self, trial_id: str) -> Any:
        if self.stop.made() or (trial := next(self.proposals, None)) is None:
            return self.FINISHED
        self.known[trial_id] = trial
        self.listener.started(trial)
        return {"trial": trial, "workers": _workers_at(self.job, trial.params)}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        for step, metrics in result.get("reports", ()):
            self.listener.measured(self.known[trial_id], step, metrics)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial = self.known[trial_id]
        if not (self.stop.made() and self.trials.get(trial).status == "running"):  # That one has only paused.
            self.listener.ended(trial, f"Its process died. Ray's log is {self.log}" if error else None)

    def get_state(self) -> dict[str, Any]:
        """Ray Tune stores its searcher in three ways. A search resumes from the trials' records instead."""
        return {}

    __getstate__ = get_state

    def save(self, checkpoint_path: str) -> None:
        pass


def run_trials(
    setting: Shared, trials: Trials, first: Trial, proposals: Proposals, listener: Listener, runtime: Runtime
) -> None:
    job, nodes = setting.job, live_nodes().values()
    worker_counts = [_workers_at(job, point) for point in proposals.space.single_changes()]
    room = room_for_trials(job.cluster, nodes, worker_counts, proposals.most * job.search.seeds)
    stop, flag = StopRequest(), job.folder / f"stop-{uuid.uuid4().hex}"
    searcher = _Searcher(itertools.chain([first], iter(proposals.next, None)), job, trials, listener, runtime.log, stop)

    def resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """A larger trial only drives a Ray Train run, whose workers have their own."""
        own: dict[str, float] = {"CPU": room.cpus, "GPU": int(room.gpu)} if config["workers"] == 1 else {"memory": 1}
        return tune.PlacementGroupFactory([own])

    trainable = tune.with_parameters(_trainable, setting=setting, trials=trials, room=room, flag=flag)
    with environment(_VARIABLES | {"TUNE_MAX_PENDING_TRIALS_PG": str(room.trials)}), stop, suppress(Paused):
        stop.listen()
        stop.callback(flag.remove)
        tune.Tuner(
            tune.with_resources(trainable, resources),
            # Reused, a process imports torch once for all of its trials.
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=-1,
                max_concurrent_trials=room.trials,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(storage_path=runtime.scratch, verbose=0, callbacks=[PassOn(stop, flag)]),
        ).fit()


def _workers_at(job: Job, point: Point) -> int:
    """Trials do not change their size, so a range counts as its least."""
    with suppress(UserError):
        return job_at(job, point).cluster.least or 1
    return 1


def _trainable(config: dict[str, Any], setting: Shared, trials: Trials, room: Room, flag: Location) -> None:
    import torch

    from xlm_platform.finetune.worker import Rank
    from xlm_platform.search.trial import run_trial
    from xlm_platform.train.worker.main import work

    here = Rank(torch.device("cuda:0" if room.gpu and config["workers"] == 1 else "cpu"), interrupted=Raised(flag))
    torch.set_num_threads(room.cpus)
    reports, sent = [], time.monotonic()

    def should_end(nodes: set[str]) -> bool:
        if here.interrupted() and not nodes:
            raise Paused
        return here.interrupted()

    def train(run: Any, resume: Any, quick: Any) -> Generator[Any, None, None]:
        if config["workers"] == 1:
            yield from work(run, resume, here.device, quick=quick, interrupted=here.interrupted)
        else:
            workers = room.workers(config["workers"])
            with Runtime(run.job.root) as runtime:
                runtime.start()
                yield from supervised(pretraining(run, resume, quick), workers, runtime, should_end)
        if here.interrupted():
            raise Paused

    def report(step: int, metrics: dict[str, float]) -> None:
        """Each report waits for Ray Tune's loop, so they go in bundles."""
        nonlocal sent
        reports.append((step, metrics))
        if time.monotonic() - sent > 10:
            tune.report({"reports": list(reports)})
            reports.clear()
            sent = time.monotonic()

    run_trial(setting, trials, config["trial"], train, report, here)
    tune.report({"reports": reports})
