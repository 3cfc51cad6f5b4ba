"""`xlm tune` from the driver's side: prepare, run the trials that have not ended, record them, and report."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.finetune.records import fixed_settings as task_settings
from xlm_platform.job_session import at_work, tracker_beside_ray
from xlm_platform.output.console import note
from xlm_platform.runtime.session import Runtime
from xlm_platform.scores.version import SCORING_VERSION, check_scoring_version
from xlm_platform.search.plots import label
from xlm_platform.search.proposals import Proposals, known_points
from xlm_platform.search.ranking import Ranked, ranked, verdict
from xlm_platform.search.records import SCORED_LANGUAGES, Scoring, SearchRecord, Trial, Trials
from xlm_platform.search.report import PAGE, WINNER, report_files
from xlm_platform.search.shared import Shared, settle
from xlm_platform.search.space import Point, Space, settings_at
from xlm_platform.settings.pretraining import Job
from xlm_platform.settings.resume_rules import fixed_settings, refuse_changes
from xlm_platform.storage.cache import key_of
from xlm_platform.storage.layout import SEARCH
from xlm_platform.storage.location import Damaged
from xlm_platform.tasks.dataset import load_dataset
from xlm_platform.tracking.tracker import Tracker, job_parameters

_FIXED = (
    "search.score",
    "search.equal",
    "search.trial_seconds",
    "search.asha",
    "train.steps",
    "evaluate.",
)
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


@dataclass(frozen=True)
class Searched:
    trials: list[Trial]
    points: list[Ranked]  # Best first.
    best: Ranked
    verdict: str
    scoring: Scoring
    report: str
    best_job: str
    mlflow_run_id: str


def tune(job: Job) -> Searched:
    """The space, the seeds and the budget may grow between launches. Trials that have ended stay as they are."""
    space = Space.of(job)
    points = known_points(space, job.search)
    with at_work(job, SEARCH) as (runtime, lease):
        trials = Trials(job.folder / "trials", lease)
        try:
            return _search(job, space, points, trials, runtime)
        except _FoundDamage:  # The second time, the data is verified and made again first.
            return _search(job, space, points, trials, runtime)


class _FoundDamage(Damaged):
    """A trial has read damaged data."""


def _search(job: Job, space: Space, points: list[Point] | None, trials: Trials, runtime: Runtime) -> Searched:
    folder, so_far = job.folder, trials.all()
    stored = (folder / SEARCH).read_record(SearchRecord)
    earlier = stored if so_far else None
    if earlier:  # This much is known before any text is read.
        refuse_changes(job, earlier.settings, fixed_settings(job))
    thorough = any(trial.found_damage for trial in so_far)
    setting = settle(job, space, folder, runtime.map, points, earlier, thorough)
    record = SearchRecord(_settings(job, setting), setting.digests, "", SCORING_VERSION, setting.modernbert_layers)
    if earlier:
        refuse_changes(job, earlier.settings, record.settings)
        record = replace(record, digests=earlier.digests | record.digests, scoring_version=earlier.scoring_version)
    proposals = Proposals(space, job.search, trials, setting.scoring.sign)
    first = proposals.next()
    if first is not None and setting.task:
        check_scoring_version(record.scoring_version, load_dataset(setting.task.task).task, folder)
    with tracker_beside_ray(job, stored.mlflow_run_id if stored else None, runtime, first is not None) as parent:
        (folder / SEARCH).write_record(replace(record, mlflow_run_id=parent.run_id))
        parent.parameters(job_parameters(job))
        ended = _run(setting, trials, first, proposals, parent, runtime)
        if reasons := [trial.reason for trial in ended if trial.found_damage]:
            raise _FoundDamage(reasons[0])
        return _conclude(job, space, setting.scoring, ended, parent)


def _conclude(job: Job, space: Space, scoring: Scoring, ended: list[Trial], parent: Tracker) -> Searched:
    folder, files = job.folder, report_files(job, space, scoring, ended)
    for name, content in files.items():
        (folder / name).write(content)
    parent.files("report", lambda target: _write(files, target))
    if not (points := ranked(ended, scoring)):
        reason = next((trial.reason for trial in ended if trial.status == "failed"), "")
        raise UserError(f"No trial finished. {reason} All the reasons are in {folder / PAGE}.")
    parent.metrics(len(ended), {f"best/{name}": value for name, value in points[0].summary.items()})
    page, winner = (folder / PAGE).name, (folder / WINNER).name
    return Searched(ended, points, points[0], verdict(ended, scoring), scoring, page, winner, parent.run_id)


def _settings(job: Job, setting: Shared) -> dict[str, Any]:
    spans = {code: [vars(span) for span in own] for code, own in setting.quick.spans.items()}
    scored = {name: getattr(setting.scoring, name) for name in ("name", "languages", "high", "low")}
    task = setting.task and task_settings(setting.task, load_dataset(setting.task.task))
    seeds = setting.task and [setting.task.train.seed, setting.task.train.seeds]
    own = {key: value for key, value in job.flat().items() if key.startswith(_FIXED)}
    return (
        fixed_settings(job)
        | own
        | {SCORED_LANGUAGES: scored, "the scored spans": key_of(spans), "the budget": setting.budget}
        | {f"in search.task, {key}": value for key, value in (task or {}).items()}
        | {"the task's seeds": seeds}
    )


def _write(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _run(
    setting: Shared, trials: Trials, first: Trial | None, proposals: Proposals, parent: Tracker, runtime: Runtime
) -> list[Trial]:
    children: dict[str, Tracker] = {}
    died: dict[str, Trial] = {}  # These are not stored, so the next launch tries them again.

    def started(trial: Trial) -> None:
        children[trial.name] = parent.child(trial.name, f"{label(trial.params)}, seed {trial.seed}"[:200])
        children[trial.name].parameters(settings_at(trial.params) | {"seed": trial.seed})

    def ended(trial: Trial, death: str | None) -> None:
        if (trial := trials.get(trial)).status == "running":
            trial = died[trial.name] = replace(trial, status="failed", score=None, reason=death or trial.reason)
        child = children.pop(trial.name)
        child.metrics_by_language(trial.steps, "scores", {"score_by_language": trial.languages})
        child.end(_MLFLOW_STATUS[trial.status], trial.reason)
        outcome = (
            f"{setting.scoring.name} {trial.score:.4f}"
            if trial.status == "finished"
            else f"{trial.status}. {trial.reason}"
        )
        note(f"{label(trial.params)}, seed {trial.seed}: {outcome} ({trial.seconds:.0f} s)")

    try:
        if first is not None:
            runtime.start()
            from xlm_platform.search.ray_tune import Listener, run_trials  # Ray reads its settings when it is imported.

            listener = Listener(started, lambda trial, step, values: children[trial.name].metrics(step, values), ended)
            run_trials(setting, trials, first, proposals, listener, runtime)
    finally:  # Also those that a killed launch left open.
        parent.end_children({trial.name: _MLFLOW_STATUS.get(trial.status, "KILLED") for trial in trials.all()})
    earlier = {one.name: one for one in trials.all() if one.status != "running" and proposals.space.holds(one.params)}
    return [died.get(name) or trials.get(trial) for name, trial in (proposals.proposed | earlier).items()]
