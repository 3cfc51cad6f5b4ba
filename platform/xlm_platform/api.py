"""The platform from Python. Each command of `xlm` is a thin layer over one of these functions.

A job is a YAML file, a mapping or a `Job`; overrides are strings such as "train.steps=50". A mistake in settings or
input raises `UserError`. Heavy libraries load inside the functions that need them, so importing this is quick.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlm_models.errors import UserError
from xlm_platform.console import note
from xlm_platform.corpus.cache import Cache, key_of
from xlm_platform.job import BaseJob, Job
from xlm_platform.jobfile import load, load_either, load_job, write_template
from xlm_platform.lease import exclusively
from xlm_platform.runtime import Runtime
from xlm_platform.storage import Location, is_uri
from xlm_platform.submit import Jobs, RayJob, job_files
from xlm_platform.task_job import FinetuneJob
from xlm_platform.tracking.tracker import tracking_uri
from xlm_platform.tracking.ui import serve_ui

if TYPE_CHECKING:
    from xlm_models.inference import Pretrained
    from xlm_platform.corpus.manifest import Corpus
    from xlm_platform.corpus.summary import Prepared
    from xlm_platform.demo import FilledMask
    from xlm_platform.evaluation import Adapted, Evaluation
    from xlm_platform.finetune.command import Finetuned
    from xlm_platform.search.command import Searched
    from xlm_platform.train.estimate import Estimate
    from xlm_platform.train.pretrain import Trained
    from xlm_platform.train.run import Run
    from xlm_platform.train.setup import Setup
    from xlm_platform.unused import Unused

__all__ = [
    "Job",
    "UserError",
    "adapt",
    "clean",
    "demo",
    "demo_search",
    "evaluate",
    "export",
    "finetune",
    "init",
    "jobs",
    "load_job",
    "load_model",
    "plan",
    "prepare",
    "submit",
    "train",
    "tune",
    "ui",
]

JobLike = str | Path | Mapping[str, Any] | Job


def init(template: str = "starter", output: str | Path = "job.yaml") -> Path:
    """Write a commented job file."""
    write_template(template, Path(output))
    return Path(output)


def prepare(job: JobLike, overrides: Sequence[str] = ()) -> Prepared:
    """Ingest the text, learn the vocabulary and encode. What is cached is not done again."""
    setup, corpus = _prepared(load_job(job, overrides))
    from xlm_platform.corpus.summary import summarise

    return summarise(setup.cache, corpus, setup.found.passed_over)


def plan(job: JobLike, overrides: Sequence[str] = ()) -> Estimate:
    """What the job would train on and cost, as a new run. Prepares the data if needed."""
    from xlm_platform.train.estimate import estimate

    return estimate(_planned(load_job(job, overrides)))


def train(job: JobLike, overrides: Sequence[str] = ()) -> Trained:
    """Prepare if needed, then train, or resume the run of that name."""
    checked = load_job(job, overrides)
    from xlm_platform.train.pretrain import pretrain

    return pretrain(checked)


def tune(job: JobLike, overrides: Sequence[str] = ()) -> Searched:
    """Search the job's `search.space`, or resume that search, and write its report."""
    checked = load_job(job, overrides)
    from xlm_platform.search import command

    return command.tune(checked)


def finetune(job: JobLike | FinetuneJob, overrides: Sequence[str] = ()) -> Finetuned:
    """Train model.from on a task, and score each language. Seeds that are done are not run again."""
    checked = load(FinetuneJob, job.model_dump(exclude_unset=True) if isinstance(job, Job) else job, overrides)
    from xlm_platform.finetune import command

    return command.finetune(checked)


def evaluate(
    model: str | Path,
    measure: str,
    data: str | Path,
    layer: int | None = None,
    languages: Sequence[str] | None = None,
    lang: str | None = None,
    max_examples: int | None = None,
    baselines: Sequence[str] = (),
) -> Evaluation:
    """Score with no fine-tuning, by `retrieval`, `probe` or `loss`. `lang` is the probe's source, or the text's."""
    from xlm_platform import evaluation

    path = Location.of(data).name
    return evaluation.evaluate([str(model), *baselines], measure, path, layer, languages or None, lang, max_examples)


def adapt(job: JobLike, folder: str | Path, overrides: Sequence[str] = (), overwrite: bool = False) -> Adapted:
    """Export model.from with the job's trimmed or extended vocabulary, untrained."""
    if not (checked := load_job(job, overrides)).model.origin:
        raise UserError("There is nothing to adapt. Set model.from, and vocab.trim or vocab.extend.")
    target = _local(folder)
    from xlm_platform import evaluation

    return evaluation.adapt(_planned(checked, anew=True), target, overwrite)


def demo(overrides: Sequence[str] = (), folder: str | Path = "xlm-demo") -> tuple[Trained, list[FilledMask]]:
    """Pretrain a tiny model on Django's translations, and fill some masks in held-out lines."""
    from xlm_platform.demo import fill_held_out

    trained = train(job := _demo_job("demo", overrides, folder))
    return trained, list(fill_held_out(load_model(trained.run), *prepared_corpus(job)))


def demo_search(overrides: Sequence[str] = (), folder: str | Path = "xlm-demo") -> Searched:
    """A small search on the demo's text."""
    return tune(_demo_job("demo-search", overrides, folder, ["search.scale=search"]))


def _demo_job(title: str, overrides: Sequence[str], folder: str | Path, own: Sequence[str] = ()) -> Job:
    from xlm_platform.demo import write_demo

    name = re.sub(r"[^\w.]+", "-", " ".join([title, *overrides]))  # Other settings make another run.
    job = load_job(
        write_demo(Path(folder)), [f"name={name[:50]}{key_of(name)[:8] if name[50:] else ''}", *own, *overrides]
    )
    note(f"The demo's text and job file are in {folder}. Lay out your own text in the same way.")
    return job


def load_model(model: str | Path) -> Pretrained:
    """A run, a checkpoint, an exported folder or a hub name, ready for `fill_mask`, `embed` and `generate`."""
    from xlm_platform.train import pretrained

    return pretrained.load_model(model)


def export(model: str | Path, folder: str | Path, overwrite: bool = False) -> Path:
    """Write a folder that transformers loads."""
    from xlm_platform.train.pretrained import export_model

    export_model(model, _local(folder), overwrite)
    return Path(folder)


def ui(target: str | Path = "runs", port: int = 5000, on_ready: Callable[[str], object] = print) -> None:
    """Serve MLflow's UI for a job file or a storage folder until interrupted. `on_ready` gets its address."""
    job = _job_or_storage(target)
    serve_ui(tracking_uri(Location.of(job.storage), job.tracking.uri), port, on_ready)


def clean(target: str | Path = "runs", delete: bool = False) -> Unused:
    """The prepared data that no run or search uses, in a job file's storage or in a storage folder."""
    from xlm_platform import unused

    return unused.clean(Location.of(_job_or_storage(target).storage), delete)


def submit(
    command: str, job: JobLike | FinetuneJob, overrides: Sequence[str] = (), address: str | None = None
) -> RayJob:
    """Start `prepare`, `train`, `tune` or `finetune` on a cluster. `jobs(address).follow(job_id)` waits for it."""
    files = job_files(command, job, overrides)
    return Jobs(address).submit(command, files)


def jobs(address: str | None = None) -> Jobs:
    """A cluster's jobs, with `list`, `get`, `logs`, `follow`, `wait` and `stop`."""
    return Jobs(address)


def _job_or_storage(target: str | Path) -> BaseJob:
    return load_either(target) if Path(target).is_file() else BaseJob(storage=str(target))


def prepared_corpus(job: Job) -> tuple[Cache, Corpus]:
    """The job's token shards, for code that builds on the stream."""
    setup, corpus = _prepared(job)
    return setup.cache, corpus


def _local(folder: str | Path) -> Path:
    if is_uri(str(folder)):
        raise UserError(f"{folder} is not a local folder. Export to one, and copy it from there.")
    return Path(folder)


def _planned(job: Job, anew: bool = False) -> Run:
    from xlm_platform.train.run import Run

    setup, corpus = _prepared(job, anew)
    return Run.planned(setup.job, corpus, origin=setup.origin)


def _prepared(job: Job, anew: bool = False) -> tuple[Setup, Corpus]:
    from xlm_platform.train.setup import Setup

    setup, storage = Setup.of(job, anew), Location.of(job.storage)
    sign = storage / "logs" / f"preparing-{uuid.uuid4().hex}"  # `clean` waits for it.
    try:
        with Runtime(storage) as runtime, exclusively(sign):
            return setup, setup.corpus(runtime.map)
    finally:
        sign.remove()
