"""`xlm finetune` from the driver's side: read the task, launch the trials that are not done, and add them up."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from xlm_platform.finetune.records import (
    FinetuneRecord,
    fixed_settings,
    outcomes_in,
    pending_trials,
    unfinished,
    usable,
)
from xlm_platform.finetune.results import Outcome, Started, Table, TaskTrial, table_of, trials_of
from xlm_platform.job_session import at_work, tracker_beside_ray
from xlm_platform.models.find import BEST, BestTrial
from xlm_platform.models.holds import holding
from xlm_platform.output.console import note
from xlm_platform.runtime.session import Runtime
from xlm_platform.scores.validation import mean_of
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.resume_rules import refuse_changes
from xlm_platform.storage.layout import FINETUNING
from xlm_platform.storage.lease import Lease
from xlm_platform.tasks.dataset import Dataset, load_dataset
from xlm_platform.tracking.tracker import Tracker, job_parameters
from xlm_platform.train.events import Notice, Progress, Validated


@dataclass(frozen=True)
class Finetuned(Table):
    run: str  # As a model, the trial that was best on dev.
    metric: str
    mlflow_run_id: str
    baselines: dict[str, Table]
    split: str = "test"  # The one that was scored.


def finetune(job: FinetuneJob) -> Finetuned:
    folder, dataset = job.folder, load_dataset(job.task)
    trials = trials_of(job, dataset)
    settings = fixed_settings(job, dataset) | {"model.from": trials[0].identity}
    with at_work(job, FINETUNING) as (runtime, lease), holding(trial.weights for trial in trials):
        begun, stored = bool(outcomes_in(folder)), (folder / FINETUNING).read_record(FinetuneRecord)
        if stored and begun:
            refuse_changes(job, stored.settings, settings)
        goes_on = stored if stored and (begun or stored.settings == settings) else None
        pending = partial(pending_trials, folder, trials, dataset.task)
        has_work = bool(pending())
        with tracker_beside_ray(job, goes_on.mlflow_run_id if goes_on else None, runtime, has_work) as tracker:
            (folder / FINETUNING).write_record(FinetuneRecord(settings, tracker.run_id))
            tracker.parameters(job_parameters(job))
            if has_work:
                with closing(_launch(job, dataset, pending, runtime, lease)) as events:
                    _record(events, tracker, dataset)
            return _conclude(job, dataset, list(usable(outcomes_in(folder), trials).values()), tracker)


def _launch(
    job: FinetuneJob, dataset: Dataset, pending: Callable[[], list[TaskTrial]], runtime: Runtime, lease: Lease
) -> Generator[Any, None, None]:
    runtime.start()
    from xlm_platform.launch.restarts import Remaining, on_ray  # Ray reads its settings when it is imported.

    def remaining() -> Remaining | None:
        if not (trials := pending()):
            return None
        steps = [one.record.step for one in unfinished(job.folder / trials[0].name).listed()]
        return Remaining((len(trials), steps), partial(_work, job, dataset, trials, lease))

    return on_ray(remaining, job.cluster, job.train.batch_size, runtime)


def _conclude(job: FinetuneJob, dataset: Dataset, outcomes: list[Outcome], tracker: Tracker) -> Finetuned:
    folder, metric = job.folder, dataset.metric
    by_model = {one.trial.model: [own for own in outcomes if own.trial.model == one.trial.model] for one in outcomes}
    (folder / BEST).write_record(BestTrial(max(by_model[job.model.origin], key=lambda outcome: outcome.dev).trial.name))
    tables = {model: table_of(own, dataset) for model, own in by_model.items()}
    table = tables.pop(job.model.origin)
    split = job.task.score_on
    result = Finetuned(
        **vars(table), run=folder.name, metric=metric, mlflow_run_id=tracker.run_id, baselines=tables, split=split
    )
    by_language = {code: scores[metric] or 0.0 for code, scores in table.languages.items()}
    tracker.metrics_by_language(job.train.seeds, "scores", {f"{split}_{metric}": by_language})
    summary = {f"{split}/mean": table.mean, f"{split}/gap": table.gap, f"{split}/spread": table.spread}
    tracker.metrics(job.train.seeds, {name: value for name, value in summary.items() if value is not None})
    tracker.json("results", "table.json", asdict(result))
    return result


def _work(job: FinetuneJob, dataset: Dataset, trials: list[TaskTrial], lease: Lease, *rank: Any) -> Iterator[Any]:
    from xlm_platform.finetune.worker import Rank, work  # The driver needs no torch.

    return work(job, dataset, trials, Rank(*rank), lease)


def _record(events: Iterable[Any], tracker: Tracker, dataset: Dataset) -> None:
    """Shows and logs them."""
    name, steps = "", 0
    for event in events:
        match event:
            case Started(trial, steps):
                name = trial.name
            case Notice(message):
                note(message)
            case Progress(step, loss):
                note(f"{name}: step {step:,}/{steps:,}  loss {loss:.3f}  {event.tokens_per_second:,.0f} tokens/s")
                tracker.metrics(step, {f"train_loss/{name}": loss, f"train_lr/{name}": event.lr})
            case Validated(step, scores):
                note(f"{name}: step {step:,}: dev {dataset.metric} {mean_of(scores['dev'], 'accuracy'):.1%}")
                tracker.metrics(step, {f"dev_{dataset.metric}/{name}": mean_of(scores["dev"], "accuracy")})
