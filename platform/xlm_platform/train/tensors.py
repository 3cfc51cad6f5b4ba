"""Tensors into a checkpoint's files and out again."""

from collections.abc import Iterator

from safetensors.torch import load, save
from torch import Tensor

from xlm_models.heads import Model
from xlm_models.tasks import model_class
from xlm_platform.train.checkpoint import MODEL, Checkpoint

_FILE_BYTES = 1 << 29  # A file passes through memory whole, so a large model gets many.


def tensor_files(prefix: str, tensors: dict[str, Tensor]) -> Iterator[tuple[str, bytes]]:
    groups: list[list[str]] = []
    size = _FILE_BYTES
    for name in sorted(tensors):
        size += tensors[name].nbytes
        if size > _FILE_BYTES:
            groups.append([])
            size = tensors[name].nbytes
        groups[-1].append(name)
    for index, names in enumerate(groups):
        yield f"{prefix}-{index:03d}.safetensors", save({name: tensors[name].cpu() for name in names})


def read_tensors(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    # Cloned into torch's own aligned memory: the alignment can change how a matrix product is rounded.
    return {name: tensor.clone() for content in checkpoint.read_all(prefix) for name, tensor in load(content).items()}


def read_model(checkpoint: Checkpoint) -> Model:
    return model_class(checkpoint.config).from_weights(checkpoint.record.config, read_tensors(checkpoint, MODEL))
