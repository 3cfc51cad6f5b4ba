"""The optimizer, with clipping and skipping decided on the device."""

import torch
from torch import Tensor, nn

from xlm_models.config import OptimizerConfig
from xlm_models.muon import Muon


class Optimizer:
    """Fused AdamW, and Muon. The state is keyed by parameter name, however the model is wrapped."""

    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = dict(model.named_parameters())
        hidden = {name: p for name, p in self.parameters.items() if p.ndim > 1 and ".embeddings." not in name}
        self.muon = Muon(
            {} if config.muon_momentum is None else hidden, config.muon_momentum or 0.0, config.weight_decay
        )
        rest = [p for name, p in self.parameters.items() if name not in self.muon.matrices]
        decayed = {p for p in rest if p.ndim > 1} if config.decay_embeddings else set(hidden.values())
        groups = [
            {"params": [p for p in rest if p in decayed], "weight_decay": config.weight_decay},
            {"params": [p for p in rest if p not in decayed], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)

    def update(self, lr: float, loss_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Apply and clear the gradients. Returns their norm, and whether it was not finite and nothing changed."""
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None]) / loss_scale
        skipped = ~norm.isfinite()
        grad_scale = loss_scale * (norm / self.config.clip_norm).clamp_min(1.0)
        for group in self.adam.param_groups:
            group["lr"] = lr
        # The fused kernel reads these two, as it does for GradScaler: clipping costs no pass and skipping no sync.
        vars(self.adam).update(grad_scale=grad_scale, found_inf=skipped.float())
        self.adam.step()
        self.adam.zero_grad()
        self.muon.step(lr, grad_scale, skipped)
        return norm, skipped

    def state_dict(self) -> dict[str, Tensor]:
        adam = {
            f"{name}/{key}": value
            for name, p in self.parameters.items()
            for key, value in self.adam.state.get(p, {}).items()
        }
        return adam | {f"{name}/momentum": value for name, value in self.muon.momentum.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for path, value in state.items():
            name, key = path.split("/")
            if key == "momentum":
                self.muon.momentum[name].copy_(value)
            else:
                self.adam.state[self.parameters[name]][key] = value.to(self.parameters[name].device, copy=True)
