"""FSDP2: each rank holds some rows of every parameter, and of its gradient and its optimizer's state."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from xlm_models.model import Model

AnyModel = TypeVar("AnyModel", bound=Model)


@dataclass(frozen=True)
class Share:
    """One rank's rows. A model that is not sharded is the one share of itself."""

    rank: int = 0
    ranks: int = 1

    def rows(self, length: int) -> range:
        """As FSDP cuts them: equal parts, of which the last ones may be short or empty."""
        size = -(-length // self.ranks)
        return range(length)[self.rank * size : (self.rank + 1) * size]

    def cut(self, whole: Tensor) -> Tensor:
        if not whole.ndim:
            return whole
        return whole[(rows := self.rows(len(whole))).start : rows.stop]

    def join(self, part: Tensor, length: int) -> Tensor:
        """Every rank must call this."""
        if self.ranks == 1:
            return part
        size = -(-length // self.ranks)
        whole = part.new_empty(size * self.ranks, *part.shape[1:])
        distributed.all_gather(list(whole.split(size)), F.pad(part, (0, 0) * (part.ndim - 1) + (0, size - len(part))))
        return whole[:length]


def is_sharded(model: Model) -> bool:
    return hasattr(model, "unshard")  # Asking isinstance would cost every run the import of FSDP.


def share_of(model: Model) -> Share:
    return Share(distributed.get_rank(), distributed.get_world_size()) if is_sharded(model) else Share()


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, in the same memory."""
    detached = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def shard(model: AnyModel, device: torch.device, dtype: torch.dtype) -> AnyModel:
    """In place, a block at a time. Between GPUs blocks travel in `dtype`, and gradients are summed in fp32.

    The embeddings and the head are tied, so they are one unit. A model on the meta device gets empty rows.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, empty = init_device_mesh(device.type, (distributed.get_world_size(),)), model.device.type == "meta"
    policy = MixedPrecisionPolicy(dtype if device.type == "cuda" else None, torch.float32, cast_forward_inputs=False)
    for block in model.encoder.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)
    return model.to_empty(device=device) if empty else model


def whole(model: AnyModel, dtype: torch.dtype) -> AnyModel:
    """A model that any rank can call by itself, under autocast to `dtype`. Every rank must call this."""
    if not is_sharded(model):
        return model
    weights = {
        name: share_of(model).join(local(p).to(dtype if p.ndim > 1 and ".blocks." in name else p.dtype), len(p))
        for name, p in model.named_parameters()
    }
    plain = next(kind for kind in type(model).__mro__ if not hasattr(kind, "unshard"))
    return plain.from_weights(model.config, weights)  # type: ignore[attr-defined]
