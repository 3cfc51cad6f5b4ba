"""The model that a run starts with: new weights, or those of model.from."""

import torch
from torch import Tensor

from xlm_models.carry import carry_over
from xlm_models.heads import LanguageModel
from xlm_models.tokenizers.adapt import token_sources
from xlm_models.unigram import start_at_languages, start_at_unigram, unigram_p
from xlm_platform.corpus.manifest import read_counts
from xlm_platform.train.checkpoint import OPTIMIZER, Checkpoint
from xlm_platform.train.pretrained import read_weights
from xlm_platform.train.recipe import initialisation
from xlm_platform.train.run import Run
from xlm_platform.train.stored_model import find_model
from xlm_platform.train.tensors import read_tensors


def new_model(run: Run) -> LanguageModel:
    model, kind = LanguageModel.initialised(run.config, run.plan.seed), initialisation(run.job)
    if kind == "normal":
        return model
    vocabulary, stages = run.corpus.vocabulary, run.plan.phases[0].stages
    counts = (read_counts(run.cache, vocabulary.size, own.counts_path) for own in run.corpus.languages.values())
    p = torch.stack(
        [torch.tensor(unigram_p(own, vocabulary.ids, run.config.causal), dtype=torch.float32) for own in counts]
    )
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
