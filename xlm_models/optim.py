"""The optimizer, with clipping and skipping decided on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class OptimizerConfig:
    betas: tuple[float, float] = (0.9, 0.98)
    eps: float = 1e-6
    weight_decay: float = 0.01  # On matrices; not on biases and gains.
    clip_norm: float = 1.0


class Optimizer:
    """Fused AdamW. Its state is keyed by parameter name, so it does not depend on how the model is wrapped."""

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = dict(model.named_parameters())
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)

    def update(self, lr: float, loss_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Apply and clear the gradients. Returns their norm, and whether it was not finite and nothing changed."""
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None]) / loss_scale
        skipped = ~norm.isfinite()
        for group in self.adam.param_groups:
            group["lr"] = lr
        # The fused kernel reads these two, as it does for GradScaler: clipping costs no pass and skipping no sync.
        vars(self.adam).update(
            grad_scale=loss_scale * (norm / self.config.clip_norm).clamp_min(1.0), found_inf=skipped.float()
        )
        self.adam.step()
        self.adam.zero_grad()
        return norm, skipped

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value for name, p in self.parameters.items() for key, value in self.adam.state[p].items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for path, value in state.items():
            name, key = path.split("/")
            self.adam.state[self.parameters[name]][key] = value.to(self.parameters[name].device, copy=True)
