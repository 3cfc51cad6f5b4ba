"""Fit a trained model's embedding tables to another config: longer rows, other languages, another vocabulary."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xlm_models.config import EncoderConfig


def carry_over(
    tensors: dict[str, Tensor], old: EncoderConfig, new: EncoderConfig, sources: Sequence[Sequence[int]] | None = None
) -> dict[str, Tensor]:
    """Of the weights, or of the optimizer's state, whose keys are a parameter's name, a slash and more.

    With `sources`, each token's row is the mean of those old rows.
    """
    carried = {}
    for key, tensor in tensors.items():
        name = key.partition("/")[0]
        if name == "encoder.embeddings.languages" and not new.languages:
            continue
        if name == "encoder.embeddings.languages" and tensor.ndim:  # By code. A new language starts at the mean.
            by_code = dict(zip(old.languages, tensor, strict=True))
            tensor = torch.stack([by_code.get(code, tensor.mean(0)) for code in new.languages])
        elif name == "encoder.embeddings.positions" and tensor.ndim:  # Repeating them keeps what neighbours mean.
            tensor = tensor[torch.arange(new.max_len) % old.max_len]
        elif name in ("encoder.embeddings.tokens", "head.bias") and tensor.ndim and sources:
            flat, starts = torch.tensor([t for own in sources for t in own]), np.cumsum([0, *map(len, sources[:-1])])
            means = F.embedding_bag(flat, tensor.view(len(tensor), -1), torch.tensor(starts))
            tensor = means.view(-1, *tensor.shape[1:])
        carried[key] = tensor
    return carried
