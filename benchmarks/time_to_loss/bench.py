"""Runs trials side by side, each in a fresh process, and keeps their results so that a study can be taken up again."""

import json
import multiprocessing
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.time_to_loss.trial import Result, Trial, run_trial
from xlm_platform.settings.pretraining import Job
from xlm_platform.train.planning.inputs import prepared


def together(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(function, items))


class Bench:
    def __init__(self, job: Job, processes: int, threads: int) -> None:
        self.job, self.threads = job, threads
        with prepared(job) as (_, corpus):
            self.corpus = corpus
        self.pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        self.file = Path(job.storage, f"time-to-loss-{self.corpus.digest}-{threads}.jsonl")
        self.lock = threading.Lock()
        self.file.touch()
        self.done = dict(map(json.loads, self.file.read_text().splitlines()))

    def run(self, trial: Trial) -> Result:
        key = json.dumps(asdict(trial))
        if key not in self.done:
            result = asdict(self.pool.submit(run_trial, trial, self.job, self.corpus, self.threads).result())
            with self.lock, self.file.open("a") as file:
                self.done[key] = result
                print(json.dumps([key, result]), file=file)
        return Result(**self.done[key])

    def sweep(self, trial: Trial) -> dict[Trial, Result]:
        """The trial at half, once and twice its rate, and further out for as long as an end is best. Best first."""
        results: dict[Trial, Result] = {}
        best = trial
        while new := [
            t for t in (replace(best, lr_factor=best.lr_factor * f) for f in (0.5, 1, 2)) if t not in results
        ]:
            results |= zip(new, together(self.run, new), strict=True)
            best = min(results, key=lambda one: results[one].loss)
        return dict(sorted(results.items(), key=lambda item: item[1].loss))
