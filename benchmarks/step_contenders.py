"""One training step in three implementations, with the same shapes and mathematics.

All use dropout 0.1, 15% targets, fused AdamW and clipping, and on a GPU the same half precision and `torch.compile`.
Each function trains on `batches` and calls `tick` after every step.
"""

import importlib.util
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.plain_loop import plain_step, stock_inputs
from xlm_models import hardware
from xlm_models.config import EncoderConfig, OptimizerConfig
from xlm_models.heads import MaskedLM
from xlm_models.huggingface.config import to_hf_config
from xlm_models.objectives import Batch
from xlm_models.step import Step

LR = 1e-4
HAS_TRAINER = importlib.util.find_spec("accelerate") is not None  # The Trainer needs it.
Tick = Callable[[], None]


def ours(config: EncoderConfig, batches: list[Batch[Tensor]], device: torch.device, tick: Tick) -> None:
    rows, seq_len = batches[0].tokens.shape
    step = Step(MaskedLM.initialised(config, 0).to(device), OptimizerConfig(), hardware.Execution(), rows, seq_len)
    for index, batch in enumerate(batches):
        step(Batch(*(part.pin_memory() for part in batch)) if device.type == "cuda" else batch, LR, index)
        tick()


def stock(config: EncoderConfig, batches: list[Batch[Tensor]], device: torch.device, tick: Tick) -> None:
    """transformers' model as it comes, under its Trainer."""
    from transformers import XLMRobertaConfig, XLMRobertaForMaskedLM

    model = XLMRobertaForMaskedLM(XLMRobertaConfig(**to_hf_config(config)))
    _train(model, [stock_inputs(batch) for batch in batches], device, tick)


def targets_only(config: EncoderConfig, batches: list[Batch[Tensor]], device: torch.device, tick: Tick) -> None:
    """The same model and Trainer, projecting only the targets onto the vocabulary, as fairseq and XLM do."""
    from transformers import XLMRobertaConfig, XLMRobertaForMaskedLM

    class TargetsOnly(XLMRobertaForMaskedLM):
        def forward(self, tokens: Tensor, positions: Tensor, labels: Tensor) -> dict[str, Tensor]:
            states = self.roberta(tokens).last_hidden_state.take_along_dim(positions[..., None], dim=1)
            return {"loss": F.cross_entropy(self.lm_head(states).flatten(0, 1), labels.flatten())}

    model = TargetsOnly(XLMRobertaConfig(**to_hf_config(config)))
    _train(model, [batch._asdict() for batch in batches], device, tick)


def _train(model: Any, batches: list[dict[str, Tensor]], device: torch.device, tick: Tick) -> None:
    if HAS_TRAINER:
        _run_trainer(model, batches, device, tick)
        return
    step = plain_step(model, device)
    for inputs in batches:
        step(inputs, LR)
        tick()


def _run_trainer(model: Any, batches: list[dict[str, Tensor]], device: torch.device, tick: Tick) -> None:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Ticks(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    optimizer, precision = OptimizerConfig(), hardware.best_precision(device)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=len(batches),
            per_device_train_batch_size=1,  # An item of the dataset is a whole batch, so collating costs nothing.
            learning_rate=LR,
            optim="adamw_torch_fused",
            adam_beta2=optimizer.betas[1],
            adam_epsilon=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            max_grad_norm=optimizer.clip_norm,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            torch_compile=hardware.can_compile(device),
            use_cpu=device.type == "cpu",
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, lambda items: items[0], batches, callbacks=[Ticks()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


CONTENDERS = {"ours": ours, "targets-only": targets_only, "stock": stock}
