"""What a fine-tuning run stores, beside its models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xlm_models.config import Task
from xlm_platform.finetune.results import Outcome, TaskTrial
from xlm_platform.models.checkpoint import Checkpoints
from xlm_platform.scores.version import check_scoring_version
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.resume_rules import changed_settings
from xlm_platform.settings.roles import Role
from xlm_platform.storage.layout import FINETUNING
from xlm_platform.storage.location import Location
from xlm_platform.tasks.dataset import Dataset

OUTCOME = "outcome.json"
_EXAMPLES_DIGEST = "the examples' digest"  # A key in the stored settings, so it cannot be reworded.


@dataclass(frozen=True)
class FinetuneRecord:
    settings: dict[str, Any]
    mlflow_run_id: str
    task: Task | None = None  # The first releases stored neither this nor the metric.
    metric: str | None = None
    first_settings: dict[str, Any] | None = None  # `settings` as they were at first, before a release added any.


def fixed_settings(job: FinetuneJob, dataset: Dataset) -> dict[str, Any]:
    """Return what a fine-tuning stores of its job and its data, and compares at each launch."""
    return job.flat_with(Role.FIXED) | {_EXAMPLES_DIGEST: dataset.digest}


def settings_it_began_with(job: FinetuneJob, dataset: Dataset) -> dict[str, Any]:
    """Return the fixed settings as the run first stored them, if they agree with the job's, and else the job's.

    A stopped trial knows its settings by their digest, which has to outlast a release that adds or frees one.
    """
    settings = fixed_settings(job, dataset)
    stored = (job.folder / FINETUNING).read_record(FinetuneRecord)
    if stored is None or not stored.settings or changed_settings(job, stored.settings, settings):
        return settings
    first = stored.first_settings or stored.settings
    return {key: value for key, value in first.items() if key != "model.from"}


def outcomes_in(run: Location) -> dict[str, Outcome]:
    """Read the stored outcomes, by the names of their trials."""
    outcomes = {folder.base_name: (folder / OUTCOME).read_record(Outcome) for folder in run.children()}
    return {name: outcome for name, outcome in outcomes.items() if outcome}


def usable(stored: dict[str, Outcome], trials: Sequence[TaskTrial]) -> dict[str, Outcome]:
    """Return the stored outcomes of these trials, which need not run again."""
    outcomes = {}
    for trial in trials:
        outcome = stored.get(trial.name)
        if outcome and outcome.trial.identity == trial.identity:
            outcomes[trial.name] = replace(outcome, trial=trial)  # The same weights may have gone by another name.
    return outcomes


def pending_trials(run: Location, trials: Sequence[TaskTrial], task: Task) -> list[TaskTrial]:
    """Return the trials that have yet to run. Raise if their scores would not compare with the stored ones."""
    done = usable(outcomes_in(run), trials)
    pending = [trial for trial in trials if trial.name not in done]
    if pending and done:
        check_scoring_version(min(outcome.scoring_version for outcome in done.values()), task, run)
    return pending


def unfinished(trial: Location) -> Checkpoints:
    """Return the checkpoints that a stopped trial goes on from."""
    return Checkpoints(trial / "unfinished")
