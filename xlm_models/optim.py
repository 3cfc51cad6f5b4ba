"""The optimizer, with clipping and skipping decided on the device."""

import torch
from torch import Tensor, distributed, nn

from xlm_models.config import OptimizerConfig
from xlm_models.model import Model
from xlm_models.muon import Muon
from xlm_models.sharding import local, share_of


class Optimizer:
    """Fused AdamW and Muon, on this rank's rows. The state is keyed by parameter name, however the model is wrapped."""

    def __init__(self, model: Model, config: OptimizerConfig) -> None:
        self.config, self.share, self.sources = config, share_of(model), dict(model.named_parameters())
        self.parameters = {name: local(p) for name, p in self.sources.items()}
        hidden = {name: p for name, p in self.parameters.items() if p.ndim > 1 and ".embeddings." not in name}
        shapes = {name: self.sources[name].shape for name in hidden if config.muon_momentum is not None}
        self.muon = Muon(self.parameters, shapes, config.muon_momentum or 0.0, config.weight_decay, self.share)
        rest = [p for name, p in self.parameters.items() if name not in shapes]
        decayed = {p for p in rest if p.ndim > 1} if config.decay_embeddings else set(hidden.values())
        groups = [
            {"params": [p for p in rest if p in decayed], "weight_decay": config.weight_decay},
            {"params": [p for p in rest if p not in decayed], "weight_decay": 0.0},
        ]
        self.adam = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True)

    def update(self, lr: float, loss_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Apply and clear the gradients. Returns their norm, and whether it was not finite and nothing changed."""
        for name, source in self.sources.items():
            rows = self.parameters[name]
            rows.data = local(source)  # FSDP moves them when it first runs.
            rows.grad, source.grad = None if source.grad is None else local(source.grad), None
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        if self.share.ranks > 1:
            distributed.all_reduce(norm.square_())
            norm = norm.sqrt()
        norm = norm / loss_scale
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
