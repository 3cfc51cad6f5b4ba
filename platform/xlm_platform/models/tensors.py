"""Tensors into a checkpoint's files and out again, whichever number of ranks wrote them and reads them."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from safetensors.torch import load, save
from torch import Tensor

from xlm_models.model import Model
from xlm_models.sharding import Share
from xlm_models.tasks import model_class
from xlm_platform.models.checkpoint import MODEL, Checkpoint

_FILE_BYTES = 1 << 29  # A file passes through memory whole, so a large model gets many.
_WHOLE = Share()


def _stem(prefix: str, shard: int) -> str:
    return f"{prefix}-{shard:04d}-"


def tensor_files(prefix: str, tensors: dict[str, Tensor], shard: int = 0) -> Iterator[tuple[str, bytes]]:
    groups: list[list[str]] = []
    size = _FILE_BYTES
    for name in sorted(tensors):
        size += tensors[name].nbytes
        if size > _FILE_BYTES:
            groups.append([])
            size = tensors[name].nbytes
        groups[-1].append(name)
    for index, names in enumerate(groups):
        yield f"{_stem(prefix, shard)}{index:03d}.safetensors", save({name: tensors[name].cpu() for name in names})


def read_tensors(checkpoint: Checkpoint, prefix: str, share: Share = _WHOLE) -> dict[str, Tensor]:
    """The share's rows, from the shards that hold any of them. An optimizer's tensor is named PARAMETER/KIND."""
    lengths = {name: len(parameter) for name, parameter in empty_model(checkpoint).named_parameters()}
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for shard in (Share(rank, checkpoint.record.shards) for rank in range(checkpoint.record.shards)):
        wanted = {length: _within(shard.rows(length), share.rows(length)) for length in set(lengths.values())}
        if any(rows.start < rows.stop for rows in wanted.values()):
            for content in checkpoint.read_all(_stem(prefix, shard.rank)):
                for name, tensor in load(content).items():
                    # Cloned into torch's own aligned memory: alignment can change how a matrix product is rounded.
                    part = tensor[wanted[lengths[name.partition("/")[0]]]] if tensor.ndim else tensor
                    parts[name].append(part.clone())
    return {name: _joined(parts.pop(name)) for name in list(parts)}


def whole_tensors(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint that one rank wrote, as a fine-tuning's is, whatever model they are of."""
    return {name: tensor for content in checkpoint.read_all(prefix) for name, tensor in load(content).items()}


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 and parts[0].ndim else parts[0]


def _within(held: range, wanted: range) -> slice:
    return slice(max(0, wanted.start - held.start), max(0, min(wanted.stop, held.stop) - held.start))


def empty_model(checkpoint: Checkpoint) -> Model:
    with torch.device("meta"):
        return model_class(checkpoint.config)(checkpoint.config)


def read_model(checkpoint: Checkpoint) -> Model:
    return model_class(checkpoint.config).from_weights(checkpoint.config, read_tensors(checkpoint, MODEL))


def on_the_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies, which training may then leave behind."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
