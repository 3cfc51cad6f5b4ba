"""`xlm finetune` from the driver's side: read the task, launch the trials that are not done, and add them up."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from xlm_platform.console import note
from xlm_platform.corpus.cache import key_of
from xlm_platform.evaluate.task_data import Dataset, load_dataset
from xlm_platform.finetune.results import Outcome, Started, Table, table_of, trials_of
from xlm_platform.runtime import Runtime
from xlm_platform.storage import Location
from xlm_platform.task_job import FinetuneJob
from xlm_platform.tracking import Tracker, metric_name, tracking_uri
from xlm_platform.train.events import Notice, Progress, Validated, mean_of
from xlm_platform.train.run import claim, exclusively, refuse_changes, run_folder
from xlm_platform.train.stored_model import BEST, Best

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
    storage, folder = Location.of(job.storage), run_folder(job)
    uri, dataset = tracking_uri(storage, job.tracking.uri), load_dataset(job.task)
    settings = {key: value for key, value in job.flat().items() if not key.startswith((*_FREE, *_FILES))}
    examples = [
        {code: [(one.texts, one.labels) for one in own] for code, own in split.items()}
        for split in (dataset.train, dataset.dev, dataset.test)
    ]
    trials = trials_of(job, dataset)
    settings |= {"the examples' digest": key_of(examples), "model.from": trials[0].identity}
    with exclusively(folder), Runtime(storage) as runtime:
        claim(folder, _RECORD)
        done = {
            child.base_name: found
            for child in folder.children()
            if child.is_folder() and (found := (child / _OUTCOME).read_record(Outcome))
        }
        if stored := (folder / _RECORD).read_record(FinetuneRecord) if done else None:
            refuse_changes(job, stored.settings, settings)
        with Tracker(
            uri, storage, job.tracking.experiment, job.name, stored.mlflow_run_id if stored else None
        ) as tracker:
            (folder / _RECORD).write_record(FinetuneRecord(settings, tracker.run_id))
            tracker.parameters(
                {key: value for key, value in job.flat().items() if value and not key.startswith("tracking.")}
            )
            if pending := [
                trial for trial in trials if trial.name not in done or done[trial.name].trial.identity != trial.identity
            ]:
                runtime.start()
                from xlm_platform.train.launch import on_ray  # Ray reads its settings when it is imported.

                with closing(
                    on_ray(partial(_work, job, dataset, pending), job.cluster, job.train.batch_size, runtime)
                ) as events:
                    for outcome in _recorded(events, tracker, dataset):
                        (folder / outcome.trial.name / _OUTCOME).write_record(outcome)
                        done[outcome.trial.name] = outcome
            by_model = {trial.model: [done[t.name] for t in trials if t.model == trial.model] for trial in trials}
            (folder / BEST).write_record(
                Best(max(by_model[job.model.origin], key=lambda outcome: outcome.dev).trial.name)
            )
            tables = {model: table_of(outcomes, dataset) for model, outcomes in by_model.items()}
            table = tables.pop(job.model.origin)
            result = Finetuned(
                **vars(table), run=folder.name, metric=dataset.metric, mlflow_run_id=tracker.run_id, baselines=tables
            )
            each = {
                f"test_{dataset.metric}/{metric_name(code)}": own[dataset.metric]
                for code, own in table.languages.items()
            }
            overall = {"test/mean": table.mean, "test/gap": table.gap, "test/spread": table.spread}
            tracker.metrics(
                job.train.seeds, {name: value for name, value in (each | overall).items() if value is not None}
            )
            tracker.json("results", "table.json", asdict(result))
    return result


def _work(*arguments: Any) -> Iterator[Any]:
    from xlm_platform.finetune.worker import work  # The driver needs no torch.

    return work(*arguments)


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
