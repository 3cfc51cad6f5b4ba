"""Fit a trained model's embedding tables to another config: longer rows, or other languages."""

import torch
from torch import Tensor

from xlm_models.config import EncoderConfig


def carry_over(tensors: dict[str, Tensor], old: EncoderConfig, new: EncoderConfig) -> dict[str, Tensor]:
    """Of the weights, or of the optimizer's state, whose keys are a parameter's name, a slash and more."""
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
        carried[key] = tensor
    return carried
