"""Unigram models of the languages: the baseline for validation, and a head start for a new encoder."""

import numpy as np
import torch
from torch import Tensor, nn

from xlm_models.heads import LanguageModel
from xlm_models.tokenizers import SpecialIds

_FLOOR = 0.02  # On p(token | language) / p(token), so that a token's absence is not taken as certain.
_LANGUAGE_GAIN = 1.5


def unigram_p(counts: np.ndarray, ids: SpecialIds, causal: bool = False) -> np.ndarray:
    """The chance of each id as a target, with Witten-Bell smoothing, which stays sharp for a small language."""
    if not causal:  # Only CLM predicts the end of a line.
        counts = np.where(np.arange(len(counts)) == ids.eos, 0, counts)
    seen = np.count_nonzero(counts)
    return (counts + seen / len(counts)) / (counts.sum() + seen)


@torch.no_grad()
def start_at_unigram(model: LanguageModel, p: Tensor, shares: Tensor) -> None:
    """Set the output bias to log p(token), from p(token | language) [languages, V] and the languages' shares."""
    model.head.bias.copy_((shares @ p).log())


@torch.no_grad()
def start_at_languages(model: LanguageModel, p: Tensor, shares: Tensor, ids: SpecialIds, seed: int) -> None:
    """Also give each language a direction, along which a token's embedding holds log p(token | language) / p(token).

    A row's mean embedding then points at its language, and the tied projection turns that into the language's
    unigram model. Learning the same from gradients takes a visit to every token.
    """
    start_at_unigram(model, p, shares)
    embeddings, generator = model.encoder.embeddings.tokens, torch.Generator().manual_seed(seed)
    evidence = (p / (shares @ p)).add_(_FLOOR).log_()
    common = evidence.mean(0)
    evidence -= common
    evidence[:, [ids.bos, ids.pad, ids.eos, ids.unk, ids.mask]] = 0
    directions = nn.init.orthogonal_(torch.empty(len(p), model.config.width), generator=generator)
    embeddings.normal_(generator=generator).addmm_(evidence.T, directions, alpha=_LANGUAGE_GAIN)
    embeddings.div_(model.config.width**0.5)
    model.head.bias.add_(common)
