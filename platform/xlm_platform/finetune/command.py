"""`xlm finetune` from the driver's side: read the task, launch the trials that are not done, and add them up."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from xlm_platform.console import note
from xlm_platform.corpus.cache import key_of
from xlm_platform.evaluate.task_data import Dataset, load_dataset
from xlm_platform.finetune.results import Outcome, Started, Table, Trial, table_of, trials_of
from xlm_platform.lease import Lease
from xlm_platform.task_job import FinetuneJob
from xlm_platform.tracking.tracker import Tracker, job_parameters, metric_name
from xlm_platform.train.events import Notice, Progress, Validated, mean_of
from xlm_platform.train.run import refuse_changes
from xlm_platform.train.stored_model import BEST, Best
from xlm_platform.workplace import at_work

_RECORD, _OUTCOME = "finetune.json", "outcome.json"
_FREE = (
    "name",
    "storage",
    "cluster.",
    "tracking.",
    "model.baselines",
    "model.from",
    "train.seed",
    "train.log_every",
    "train.micro_batch",
)
_FILES = ("task.data", "task.train", "task.dev", "task.test")


@dataclass(frozen=True)
class FinetuneRecord:
    settings: dict[str, Any]
    mlflow_run_id: str


@dataclass(frozen=True)
class Finetuned(Table):
    run: str  # As a model, the trial that was best on dev.
    metric: str
    mlflow_run_id: str
    baselines: dict[str, Table]


def finetune(job: FinetuneJob) -> Finetuned:
    folder, dataset = job.folder, load_dataset(job.task)
    trials = trials_of(job, dataset)
    settings = _fixed_settings(job, dataset, trials[0])
    with at_work(job, _RECORD) as (runtime, lease):
        done = {own.base_name: found for own in folder.children() if (found := (own / _OUTCOME).read_record(Outcome))}
        if stored := (folder / _RECORD).read_record(FinetuneRecord) if done else None:
            refuse_changes(job, stored.settings, settings)

        def remaining() -> tuple[int, Any] | None:
            pending = [one for one in trials if one.name not in done or done[one.name].trial.identity != one.identity]
            return (len(trials) - len(pending), partial(_work, job, dataset, pending, lease)) if pending else None

        with Tracker(job, stored.mlflow_run_id if stored else None) as tracker:
            (folder / _RECORD).write_record(FinetuneRecord(settings, tracker.run_id))
            tracker.parameters(job_parameters(job))
            if remaining():
                runtime.start()
                from xlm_platform.train.launch import on_ray  # Ray reads its settings when it is imported.

                with closing(on_ray(remaining, job.cluster, job.train.batch_size, runtime, can_save=False)) as events:
                    for outcome in _recorded(events, tracker, dataset):
                        lease.check()
                        (folder / outcome.trial.name / _OUTCOME).write_record(outcome)
                        done[outcome.trial.name] = outcome
            return _conclude(job, dataset, [done[trial.name] for trial in trials], tracker)


def _fixed_settings(job: FinetuneJob, dataset: Dataset, first: Trial) -> dict[str, Any]:
    examples = [
        {code: [(one.texts, one.labels) for one in own] for code, own in split.items()}
        for split in (dataset.train, dataset.dev, dataset.test)
    ]
    settings = {key: value for key, value in job.flat().items() if not key.startswith((*_FREE, *_FILES))}
    return settings | {"the examples' digest": key_of(examples), "model.from": first.identity}


def _conclude(job: FinetuneJob, dataset: Dataset, outcomes: list[Outcome], tracker: Tracker) -> Finetuned:
    folder, metric = job.folder, dataset.metric
    by_model = {one.trial.model: [own for own in outcomes if own.trial.model == one.trial.model] for one in outcomes}
    (folder / BEST).write_record(Best(max(by_model[job.model.origin], key=lambda outcome: outcome.dev).trial.name))
    tables = {model: table_of(own, dataset) for model, own in by_model.items()}
    table = tables.pop(job.model.origin)
    result = Finetuned(**vars(table), run=folder.name, metric=metric, mlflow_run_id=tracker.run_id, baselines=tables)
    metrics = {f"test_{metric}/{metric_name(code)}": own[metric] for code, own in table.languages.items()}
    metrics |= {"test/mean": table.mean, "test/gap": table.gap, "test/spread": table.spread}
    tracker.metrics(job.train.seeds, {name: value for name, value in metrics.items() if value is not None})
    tracker.json("results", "table.json", asdict(result))
    return result


def _work(
    job: FinetuneJob, dataset: Dataset, trials: list[Trial], lease: Lease, device: Any, rank: int, ranks: int, _: object
) -> Iterator[Any]:
    from xlm_platform.finetune.worker import work  # The driver needs no torch.

    return work(job, dataset, trials, device, rank, ranks, lease)


def _recorded(events: Iterable[Any], tracker: Tracker, dataset: Dataset) -> Iterator[Outcome]:
    """Shows and logs the events, and passes the outcomes on."""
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
            case Outcome():
                yield event
