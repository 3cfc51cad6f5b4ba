"""What a fine-tuning run stores, beside its models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xlm_models.config import Task
from xlm_platform.finetune.results import Outcome, TaskTrial
from xlm_platform.models.checkpoint import Checkpoints
from xlm_platform.scores.version import check_scoring_version
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.roles import Role
from xlm_platform.storage.location import Location
from xlm_platform.tasks.dataset import Dataset

OUTCOME = "outcome.json"
_EXAMPLES_DIGEST = "the examples' digest"  # A key in the stored settings, so it cannot be reworded.


@dataclass(frozen=True)
class FinetuneRecord:
    settings: dict[str, Any]
    mlflow_run_id: str


def fixed_settings(job: FinetuneJob, dataset: Dataset) -> dict[str, Any]:
    """Return what a fine-tuning stores of its job and its data, and compares at each launch."""
    return job.flat_with(Role.FIXED) | {_EXAMPLES_DIGEST: dataset.digest}


def outcomes_in(run: Location) -> dict[str, Outcome]:
    """By the trial's name."""
    return {own.base_name: found for own in run.children() if (found := (own / OUTCOME).read_record(Outcome))}


def usable(stored: dict[str, Outcome], trials: Sequence[TaskTrial]) -> dict[str, Outcome]:
    """Return the stored outcomes of these trials, which need not run again."""
    return {
        trial.name: replace(outcome, trial=trial)  # The same weights may have gone by another name.
        for trial in trials
        if (outcome := stored.get(trial.name)) and outcome.trial.identity == trial.identity
    }


def pending_trials(run: Location, trials: Sequence[TaskTrial], task: Task) -> list[TaskTrial]:
    """Return the trials that have yet to run. Raise if their scores would not compare with the stored ones."""
    done = usable(outcomes_in(run), trials)
    pending = [trial for trial in trials if trial.name not in done]
    if pending and done:
        check_scoring_version(min(outcome.scoring_version for outcome in done.values()), task, run)
    return pending


def unfinished(trial: Location) -> Checkpoints:
    """What a trial that was stopped goes on from."""
    return Checkpoints(trial / "unfinished")
