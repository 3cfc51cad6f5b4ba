"""The training step. Pretraining and the benchmarks both call it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from xlm_models import hardware
from xlm_models.batch import IGNORED, Batch
from xlm_models.config import OptimizerConfig
from xlm_models.hardware import Execution
from xlm_models.heads import Model
from xlm_models.objectives import MASK_RATE
from xlm_models.optim import Optimizer

# In fp16 the loss is scaled up. An overflow skips the step and halves the scale; 1,000 clean steps double it.
FP16_FIRST_SCALE, FP16_GROWTH = 2.0**14, 2.0 ** (1 / 1000)


class StepResult(NamedTuple):
    """Scalars on the device, the same on every rank. Reading one waits for the step."""

    loss: Tensor
    grad_norm: Tensor
    skipped_in_a_row: Tensor


def as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype({"b": bool, "f": np.float32}.get(array.dtype.kind, np.int64)))


def sum_over_ranks(value: Tensor) -> Tensor:
    if distributed.is_initialized():
        distributed.all_reduce(value)
    return value


def _with_round_slots(batch: Batch[Tensor]) -> Batch[Tensor]:
    """Add spare target slots, so that a masking rate on a schedule makes few shapes to compile."""
    if batch.positions is None:
        return batch
    spare = (0, -batch.labels.shape[1] % max(8, batch.tokens.shape[1] // 32))
    return replace(batch, positions=F.pad(batch.positions, spare), labels=F.pad(batch.labels, spare, value=IGNORED))


class Step:
    """Updates `model` from this rank's share of a batch, under DDP if there is a process group.

    `rows` and `seq_len` are the largest shape that it will be given, and `target_rate` the most targets a token.
    """

    def __init__(
        self,
        model: Model,
        optimizer: OptimizerConfig,
        execution: Execution,
        rows: int,
        seq_len: int,
        target_rate: float = MASK_RATE,
    ) -> None:
        device = model.device
        if device.type == "cpu":
            hardware.keep_freed_memory()
        self.model = model.train()
        model.encoder.recompute = execution.activation_checkpointing
        self.precision = execution.precision or hardware.best_precision(device)
        self.micro_batch = execution.micro_batch or hardware.find_micro_batch(
            model, seq_len, rows, target_rate, self.precision
        )
        self.pass_tokens = self.micro_batch * seq_len  # Shorter rows go through in greater numbers.
        self.compiled = hardware.can_compile(device) if execution.compile is None else execution.compile
        if self.compiled:
            hardware.compile_in_place(model)
        self.ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        self.ddp = (
            DistributedDataParallel(model, gradient_as_bucket_view=True) if distributed.is_initialized() else None
        )
        self.optimizer = Optimizer(model, optimizer)
        self.skipped_in_a_row = torch.tensor(0, device=device)
        self.loss_scale = torch.tensor(FP16_FIRST_SCALE if self.precision == "fp16" else 1.0, device=device)

    def __call__(self, batch: Batch[Tensor], lr: float, dropout_seed: int) -> StepResult:
        device, loss_scale = self.model.device, self.loss_scale
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(dropout_seed)
        batch = batch.map(lambda part: part.to(device, non_blocking=True))
        if self.compiled:
            batch = _with_round_slots(batch)
        # The loss is a sum over targets divided by their global number. DDP averages over ranks, which is undone.
        targets = sum_over_ranks((batch.labels != IGNORED).sum()).clamp_min(1)
        scale = loss_scale * self.ranks / targets

        passes = -(-len(batch.tokens) // max(1, self.pass_tokens // batch.tokens.shape[1]))
        total = torch.zeros((), device=device)
        for index, part in enumerate(batch.split(passes)):
            with self._exchanging(index == passes - 1):
                with hardware.autocast(device, self.precision):
                    loss = (self.ddp or self.model)(part, scale)
                loss.backward()
            total += loss.detach()

        total = sum_over_ranks(total) / (loss_scale * self.ranks)
        grad_norm, skipped = self.optimizer.update(lr, loss_scale)
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * skipped
        if self.precision == "fp16":
            self.loss_scale = loss_scale * torch.where(skipped, 0.5, FP16_GROWTH)
        return StepResult(total, grad_norm, self.skipped_in_a_row)

    def _exchanging(self, last: bool) -> AbstractContextManager[None]:
        return nullcontext() if last or self.ddp is None else self.ddp.no_sync()

    def state_dict(self) -> dict[str, Tensor]:
        """All that an exact resume needs beside the weights."""
        return self.optimizer.state_dict() | ({"loss_scale": self.loss_scale} if self.precision == "fp16" else {})

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.optimizer.load_state_dict({key: value for key, value in state.items() if key != "loss_scale"})
        if self.precision == "fp16":
            self.loss_scale = state.get("loss_scale", self.loss_scale).to(self.model.device)
