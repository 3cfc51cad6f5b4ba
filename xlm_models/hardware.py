"""How to run on the device at hand: precision, compilation, the allocator and the size of a micro-batch."""

import ctypes
import platform
from dataclasses import dataclass
from typing import Literal

import torch

from xlm_models.batch import Batch
from xlm_models.masking import target_slots
from xlm_models.model import Model
from xlm_models.sharding import is_sharded, share_of

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The numbers of mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class Execution:
    """These choices change speed and memory, but the update only by rounding. None picks what suits the device."""

    micro_batch: int | None = None
    precision: Precision | None = None
    compile: bool | None = None
    activation_checkpointing: bool = False


def best_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


def can_compile(device: torch.device) -> bool:
    """Compiling gains nothing on a CPU, and Triton needs a GPU from Volta on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def compile_in_place(model: Model) -> None:
    """Compile each part by itself: all blocks share one graph, and DDP exchanges gradients between them."""
    torch._dynamo.config.optimize_ddp = False  # It would cut the graphs again.
    # Each kind of block is compiled for each shape that the schedules bring.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    for part in (model.encoder.embeddings, *model.encoder.blocks, model.head):
        part.forward = torch.compile(part.forward, fullgraph=True, dynamic=False)  # Hooks, FSDP's too, stay outside.


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors. By default it unmaps them, and every step pays the page faults again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def find_micro_batch(model: Model, seq_len: int, most: int, target_rate: float, precision: Precision) -> int:
    """Return how many rows, up to `most`, to pass at once. On a GPU the estimate is halved until a trial pass fits."""
    device = model.device
    recompute = model.encoder.recompute
    if device.type == "cpu":
        return min(most, model.config.micro_batch(seq_len, None, recompute))
    _, memory = torch.cuda.mem_get_info(device)
    if is_sharded(model):  # Every pass needs every rank, so none can try one by itself, and all need the same size.
        least_memory = torch.tensor(memory, device=device)
        torch.distributed.all_reduce(least_memory, torch.distributed.ReduceOp.MIN)
        return min(most, model.config.micro_batch(seq_len, int(least_memory), recompute, share_of(model).ranks))
    rows = min(most, model.config.micro_batch(seq_len, memory, recompute))
    while rows > 1 and not fits(model, rows, seq_len, target_rate, precision):
        rows //= 2
    return rows


def fits(model: Model, rows: int, seq_len: int, target_rate: float, precision: Precision) -> bool:
    """Try a forward and backward pass of so many rows, and tell whether the GPU's memory was enough."""
    device = model.device
    targets = torch.zeros(rows, target_slots(seq_len, target_rate), dtype=torch.int64, device=device)
    tokens = targets.new_zeros(rows, seq_len)
    batch = Batch(tokens, targets, languages=tokens, labels=targets)
    try:
        # Stands in for what a real step also holds: Adam's moments, summed gradients and DDP's buckets.
        ballast = torch.empty(model.config.state_bytes, dtype=torch.uint8, device=device)
        with autocast(device, precision):
            loss = model(batch, torch.ones((), device=device))
        loss.backward()
        del ballast
    except torch.OutOfMemoryError:
        return False
    finally:
        model.zero_grad()
    return True
