"""One trial: train at a point for the search's budget, and score it. It never raises; a fault is its result."""

import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from xlm_models.config import EncoderConfig
from xlm_models.errors import UserError
from xlm_platform.evaluate.during_training import QuickMeasures
from xlm_platform.finetune.records import outcomes_in, pending_trials, usable
from xlm_platform.finetune.results import table_of, trials_of
from xlm_platform.finetune.worker import Rank, work
from xlm_platform.models.checkpoint import Checkpoint
from xlm_platform.models.holds import holding
from xlm_platform.models.load import load_model
from xlm_platform.scores.sampling import Sample, mean_sample
from xlm_platform.scores.validation import main_scores
from xlm_platform.search.records import EIGHTHS, RUNGS, Paused, Trial, Trials, falls_behind
from xlm_platform.search.shared import Shared, cost, planned
from xlm_platform.search.space import job_at
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.load import load, load_job
from xlm_platform.storage.cache import DamagedData
from xlm_platform.storage.location import StorageFault
from xlm_platform.tasks.dataset import load_dataset
from xlm_platform.train.events import Event, Measured, Progress, Sampled, Saved, Validated
from xlm_platform.train.planning.estimate import estimate
from xlm_platform.train.planning.run import Run
from xlm_platform.train.worker.measurer import measured

_CALIBRATION_STEPS = 12
Train = Callable[[Run, Checkpoint | None, QuickMeasures | None], Generator[Event, None, None]]
Report = Callable[[int, dict[str, float]], None]


def run_trial(setting: Shared, trials: Trials, trial: Trial, train: Train, report: Report, here: Rank) -> Trial:
    attempt = _Attempt(setting, trials, trials.get(trial), report)
    try:
        return attempt.run(train, here)
    except StorageFault as error:  # The point is not to blame, so the trial stays open.
        return attempt.store(reason=str(error), found_damage=isinstance(error, DamagedData))
    except UserError as error:
        return attempt.store(status="failed", score=None, reason=str(error))
    except Paused:
        return attempt.store()
    except Exception as error:  # It may be the cluster's fault, so the trial stays open for the next launch.
        traceback.print_exc()
        return attempt.store(reason=f"{type(error).__name__}: {error}")


class _Attempt:
    """Takes a trial from where its record and its checkpoints have it."""

    def __init__(self, setting: Shared, trials: Trials, trial: Trial, report: Report) -> None:
        self.setting, self.trials, self.trial, self.report = setting, trials, trial, report
        self.start, self.flops_a_step = time.monotonic() - trial.seconds, 0.0

    def store(self, **changes: Any) -> Trial:
        self.trial = self.trials.put(replace(self.trial, seconds=time.monotonic() - self.start, **changes))
        return self.trial

    def run(self, train: Train, here: Rank) -> Trial:
        setting, steps = self.setting, self.trial.planned_steps or _steps(self.setting, self.trial, train)
        run = replace(_run(setting, self.trial, steps), lease=self.trials.lease)
        every, plan = run.job.train.valid_every, estimate(run)
        rungs = {rung * every: rung for rung in RUNGS if setting.job.search.asha and rung * every < steps}
        quick = replace(setting.quick, layer=run.job.evaluate.layer, steps=frozenset({*rungs, steps}))
        self.flops_a_step = plan.flops / steps
        self.store(planned_steps=steps, parameters=plan.parameters, reason=None, found_damage=False)

        resume = run.checkpoints.resumable(print)
        run.checkpoints.clear_the_way(resume, print)
        last = resume if run.is_over(resume) else None
        training = _scored_again(last, quick, here) if last else train(run, resume, quick)
        with holding([run.weights]), closing(training) as events:
            for step, scores, samples in self._scores(events, run):
                if step == steps or step in rungs:
                    self._score(step, scores, samples)
                if step in rungs and self._falls_behind(rungs[step]):
                    return self.store(status="stopped", reason=f"Not in the best third at step {step:,}.")
        if setting.task:
            self._score(steps, *_fine_tuned(setting.task, run, here))
        if self.trial.steps != steps:
            raise UserError(f"It ended with no {setting.scoring.name}, which its objectives cannot give.")
        return self.store(status="finished")

    def _scores(self, events: Iterable[Event], run: Run) -> Iterator[tuple[int, dict[str, float], dict[str, Sample]]]:
        """Each step's scores by language. The other events are dealt with here."""
        name = self.setting.scoring.name
        samples: dict[str, Sample] = {}
        for event in events:
            match event:
                case Progress(step, loss):
                    self.report(step, {"train/loss": loss, "train/tokens_per_second": event.tokens_per_second})
                case Saved(step):
                    self.store()  # For its seconds.
                    run.prune(step)
                case Sampled():
                    samples = event.samples.get(name, {})
                case Measured(step, measures) if name in measures:
                    yield step, measures[name], samples
                case Validated(step, scores) if name == "loss":
                    main = main_scores(scores)
                    samples = {code: Sample(score.targets, score.parts) for code, score in main.items()}
                    yield step, {code: score.loss for code, score in main.items()}, samples

    def _score(self, step: int, scores: dict[str, float], samples: dict[str, Sample]) -> None:
        scoring = self.setting.scoring
        if missing := [code for code in scoring.languages if not math.isfinite(scores.get(code, math.nan))]:
            raise UserError(f"At step {step:,} its {scoring.name} in {missing[0]} is not a number.")
        summary, languages = scoring.summary(scores), {code: scores[code] for code in scoring.languages}
        self.report(step, {f"score/{name}": value for name, value in summary.items()})
        self.store(
            score=summary["all"],
            summary=summary,
            languages=languages,
            samples={code: samples[code] for code in scoring.languages if code in samples},
            steps=step,
            flops=self.flops_a_step * step,
        )

    def _falls_behind(self, rung: int) -> bool:
        trial = self.store(rungs=self.trial.rungs | {rung: self.trial.summary["all"]})
        return falls_behind(trial, rung, self.trials.all(), self.setting.scoring.sign)


def _scored_again(last: Checkpoint, quick: QuickMeasures, here: Rank) -> Generator[Event, None, None]:
    """For a trial that was cut off after its last save."""
    yield Validated(last.record.step, last.record.valid)
    if quick:
        yield from measured(quick, load_model(last.folder, here.device), last.record.step)


def _run(setting: Shared, trial: Trial, steps: int | None = None, folder: str = "", **train: int) -> Run:
    """Its folder lies in the search's. It is validated only where it is scored, and never stops early by itself."""
    search, job = setting.job.search, job_at(setting.job, trial.params)
    steps = steps or job.train.steps
    train |= {"steps": steps, "seed": job.train.seed + trial.seed, "patience": 0, "keep_checkpoints": 1}
    train |= {"valid_every": max(1, steps // EIGHTHS) if search.asha else steps}
    train |= {} if search.score == "loss" else {"valid_tokens": job.train.seq_len}
    job = load_job(job, [*(f"train.{key}={value}" for key, value in train.items()), "evaluate.every="])
    run = planned(job, setting.corpus_at(trial.params))
    if not setting.modernbert_layers and run.config.layout == "modern" and not job.model.origin:
        run = replace(run, config=_with_format_1_layers(run.config, job.model.local_attention != 0))
    return replace(run, job=run.job.model_copy(update={"name": f"{job.name}/trials/{trial.name}{folder}"}))


def _with_format_1_layers(config: EncoderConfig, has_local_layers: bool) -> EncoderConfig:
    """A search that format 1 began goes on with its `modern`: every third layer is global, and so is the last."""
    local_layers = tuple(index for index in range(config.layers - 1) if index % 3 != 2)
    return replace(config, local_layers=local_layers if has_local_layers else (), rope_theta=10_000.0)


def _steps(setting: Shared, trial: Trial, train: Train) -> int:
    run, search = _run(setting, trial), setting.job.search
    budget = (
        search.trial_seconds * _tokens_per_second(setting, trial, train) if search.trial_seconds else setting.budget
    )
    return run.plan.end if budget is None else max(1, round(run.plan.end * budget / cost(run, search.equal)))


def _tokens_per_second(setting: Shared, trial: Trial, train: Train) -> float:
    run = _run(setting, trial, folder="/calibration", log_every=1)
    with closing(train(run, None, None)) as events:
        rates = (event.tokens_per_second for event in events if isinstance(event, Progress))
        median = statistics.median(itertools.islice(rates, _CALIBRATION_STEPS))
    run.folder.remove()
    return median


def _fine_tuned(task: FinetuneJob, run: Run, here: Rank) -> tuple[dict[str, float], dict[str, Sample]]:
    settings: dict[str, Any] = task.model_dump(exclude_unset=True) | {"storage": run.folder.name, "name": "task"}
    job = load(FinetuneJob, settings | {"model": settings["model"] | {"from": run.folder.name}})
    dataset = load_dataset(job.task)
    trials = trials_of(job, dataset)
    for _ in work(job, dataset, pending_trials(job.folder, trials, dataset.task), here, run.lease):
        pass
    if len(outcomes := usable(outcomes_in(job.folder), trials)) < len(trials):
        raise Paused
    table = table_of(list(outcomes.values()), dataset)
    scores = {code: own[dataset.metric] or 0.0 for code, own in table.languages.items()}
    samples = {
        code: mean_sample([outcome.samples.get(code) for outcome in outcomes.values() if code in outcome.languages])
        for code in scores
    }
    return scores, samples
