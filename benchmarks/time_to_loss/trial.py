"""Train one contender for a fixed time, with a learning rate that follows the clock and ends at the budget."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import ModernBertConfig, ModernBertForMaskedLM

from benchmarks.plain_loop import plain_step, stock_inputs
from xlm_models.batch import Batch
from xlm_models.huggingface.config import from_hf_config, to_hf_config
from xlm_models.huggingface.weights import from_hf_weights
from xlm_models.model import LanguageModel
from xlm_models.step import as_tensor
from xlm_platform.corpus.manifest import Corpus
from xlm_platform.scores.validation import mean_of
from xlm_platform.settings.load import load_job
from xlm_platform.settings.pretraining import Job
from xlm_platform.train.planning import recipe
from xlm_platform.train.planning.run import Run
from xlm_platform.train.worker.initial_state import make_step, new_model
from xlm_platform.train.worker.validate import Validation

PEER = "ModernBERT"
_CALIBRATION_STEPS = 3

Update = Callable[[Batch[Tensor], float, int], object]


@dataclass(frozen=True)
class Trial:
    contender: str  # A recipe of ours, or PEER.
    seconds: float
    overrides: tuple[str, ...] = ()
    lr_factor: float = 1.0  # On the default rate.
    looks: int = 1  # Validations along the way, off the clock.


@dataclass(frozen=True)
class Result:
    seconds: float
    loss: float
    unigram_loss: float
    lr: float
    steps: int
    tokens: int
    parameters: int
    curve: list[tuple[float, float]]
    languages: dict[str, float]


def run_trial(trial: Trial, base: Job, corpus: Corpus, threads: int) -> Result:
    torch.set_num_threads(threads)
    # The peer gets the shape of our modern schedule, and the masking rate of ModernBERT's paper.
    own = ["recipe=modern", "train.mask_rate=0.3"] if trial.contender == PEER else [f"recipe={trial.contender}"]
    job = load_job(base, [*own, *trial.overrides])
    build = _transformers if trial.contender == PEER else _ours
    steps = max(_CALIBRATION_STEPS, round(trial.seconds / _seconds_a_step(build, job, corpus)))
    run = Run.planned(load_job(job, [f"train.steps={steps}"]), corpus)
    validation = Validation(run.stream(), job.train.valid_tokens)
    spare = replace(run, plan=recipe.extended(run.plan, load_job(job, [f"train.steps={100 * steps}"]), corpus))

    start, curve, tokens = time.perf_counter(), [], 0
    update, as_ours = build(run)  # On the clock, like reading and masking.
    for number, batch in enumerate(_batches(spare)):
        progress = (time.perf_counter() - start) / trial.seconds
        update(batch, trial.lr_factor * run.plan.phases[0].lr.at(int(progress * steps)), number)
        tokens += batch.tokens.numel()
        seconds = time.perf_counter() - start
        if seconds >= trial.seconds * (len(curve) + 1) / trial.looks:
            scores = validation(as_ours(), 16, "fp32")["mlm"]
            curve.append((round(seconds, 1), mean_of(scores)))
            start = time.perf_counter() - seconds
            if seconds >= trial.seconds:
                break
    return Result(
        seconds=curve[-1][0],
        loss=mean_of(scores),
        unigram_loss=mean_of(scores, "unigram_loss"),
        lr=trial.lr_factor * run.plan.peak_lr,
        steps=number + 1,
        tokens=tokens,
        parameters=run.config.parameters,
        curve=curve,
        languages={code: score.loss for code, score in scores.items()},
    )


def _batches(run: Run) -> Iterator[Batch[Tensor]]:
    for batch in run.stream().batches(0):
        yield batch.map(as_tensor)


def _seconds_a_step(build: Callable[[Run], tuple[Update, object]], job: Job, corpus: Corpus) -> float:
    """A first guess, from which the schedules in steps and the default rate follow."""
    run = Run.planned(load_job(job, ["train.steps=100"]), corpus)
    update, seconds = build(run)[0], []
    for batch in itertools.islice(_batches(run), 0, None, 99 // _CALIBRATION_STEPS):
        start = time.perf_counter()
        update(batch, 0.0, 0)
        seconds.append(time.perf_counter() - start)
    return sum(seconds[1:]) / len(seconds[1:])


def _ours(run: Run) -> tuple[Update, Callable[[], LanguageModel]]:
    step = make_step(run, new_model(run))
    return step, lambda: step.model


def _transformers(run: Run) -> tuple[Update, Callable[[], LanguageModel]]:
    """Their model, attention pattern and initialisation at our size, with sparse prediction and fused AdamW.

    The loop is bare, so the peer is spared the Trainer's overhead. Its weights are scored by our validation.
    """
    torch.manual_seed(run.plan.seed)
    theirs = ("layer_types", "local_attention", "rope_parameters")
    config = ModernBertConfig(
        **{k: v for k, v in to_hf_config(run.config).items() if k not in theirs}, sparse_prediction=True
    )
    model = ModernBertForMaskedLM(config)
    step = plain_step(model, torch.device("cpu"))

    def as_ours() -> LanguageModel:
        ours = from_hf_config(config.to_dict())
        return LanguageModel.from_weights(ours, from_hf_weights(ours, model.state_dict()))

    return lambda batch, lr, _: step(stock_inputs(batch), lr), as_ours
