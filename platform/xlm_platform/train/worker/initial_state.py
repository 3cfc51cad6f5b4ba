"""What a launch starts with: its checkpoint, the weights of model.from, or new ones."""

import numpy as np
import torch
from torch import Tensor

from xlm_models.hardware import DTYPES, Execution, best_precision
from xlm_models.language_prior import start_at_languages, start_at_unigram, unigram_p
from xlm_models.losses import objective_losses
from xlm_models.model import LanguageModel, Model
from xlm_models.resize import carry_over
from xlm_models.sharding import Share, local, shard
from xlm_models.step import Step
from xlm_models.tokenizers.adapt import token_sources
from xlm_platform.corpus.manifest import read_counts
from xlm_platform.models.checkpoint import MODEL, OPTIMIZER, Checkpoint
from xlm_platform.models.find import find_model
from xlm_platform.models.load import read_weights
from xlm_platform.models.tensors import empty_model, read_tensors
from xlm_platform.train.planning.recipe import initialisation
from xlm_platform.train.planning.run import Run


def first_step(run: Run, resume: Checkpoint | None, device: torch.device, rank: int, ranks: int) -> tuple[Step, str]:
    """The step with its model and its optimizer's state, and words for where they are from."""
    share = Share(rank, ranks) if run.is_sharded(ranks) else Share()
    dtype = DTYPES[run.job.train.precision or best_precision(device)]
    if resume:  # A rank reads only its own rows.
        empty = empty_model(resume)
        loaded = shard(empty, device, dtype) if share.ranks > 1 else empty.to_empty(device=device)
        for name, rows in read_tensors(resume, MODEL, share).items():
            local(loaded.get_parameter(name)).copy_(rows)
        step = make_step(run, loaded, ranks)
        step.load_state_dict(read_tensors(resume, OPTIMIZER, share))
        return step, f"Resuming at step {resume.record.step:,}"
    model, state = inherited(run, run.weights) if run.weights else (new_model(run), {})
    step = make_step(run, shard(model, device, dtype) if share.ranks > 1 else model.to(device), ranks)
    step.load_state_dict({name: share.cut(tensor) for name, tensor in state.items()})
    return (
        step,
        f"Going on from {run.weights}, with {'its' if state else 'a new'} optimizer" if run.weights else "Training",
    )


def make_step(run: Run, model: Model, ranks: int = 1) -> Step:
    train, plan = run.job.train, run.plan
    execution = Execution(train.micro_batch, train.precision, train.compile, train.activation_checkpointing)
    rows = -(-max(plan.batch_sizes) // ranks)
    return Step(
        model, objective_losses(plan.objectives), run.optimizer, execution, rows, plan.seq_len, plan.highest_target_rate
    )


def new_model(run: Run) -> LanguageModel:
    model, kind = LanguageModel.initialised(run.config, run.plan.seed), initialisation(run.job)
    if kind == "normal":
        return model
    vocabulary, stages = run.corpus.vocabulary, run.plan.phases[0].stages
    languages = list(run.corpus.languages.values())

    def p(language: int) -> np.ndarray:
        counts = read_counts(run.cache, vocabulary.size, languages[language].counts_path)
        return unigram_p(counts, vocabulary.ids, run.config.causal)

    shares = torch.tensor([list(stage.shares.values()) for stage in stages]).mean(0)
    if kind == "unigram":
        start_at_unigram(model, p, shares)
    else:
        start_at_languages(model, p, shares, vocabulary.ids, run.plan.seed + 1)
    return model


def inherited(run: Run, name: str) -> tuple[LanguageModel, dict[str, Tensor]]:
    """The model, and the optimizer's state if it has one of this run's kind."""
    found = find_model(name)
    state = read_tensors(found, OPTIMIZER) if isinstance(found, Checkpoint) else {}
    if any(key.endswith("/momentum") for key in state) != (run.optimizer.muon_momentum is not None):
        state = {}
    old, new = found.tokenizer(), run.corpus.vocabulary.tokenizer(run.cache)
    sources = None if old.files == new.files else token_sources(old, new)
    weights, state = (
        carry_over(own, found.config, run.config, sources) for own in (read_weights(found).state_dict(), state)
    )
    if run.config.languages and not found.config.languages:
        weights["encoder.embeddings.languages"] = torch.zeros(len(run.config.languages), run.config.width)
    return LanguageModel.from_weights(run.config, weights), state
