"""Cross-entropy over a large vocabulary, a bounded chunk of logits at a time.

Shapes: N targets, W width, V vocabulary. A label of IGNORED marks a slot that holds no target.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlm_models.batch import IGNORED
from xlm_models.config import CPU_LOGITS, GPU_LOGITS
from xlm_models.cpu_kernels import eager_on_cpu


def linear_cross_entropy(states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
    """scale × Σ -log softmax(states weightᵀ + bias)[label], for states [N, W], weight [V, W] and labels [N]."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(states.to(dtype), weight, bias, labels, scale)


def score(states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's loss in nats [N], and whether its label is the likeliest token [N]."""
    losses, hits = [], []
    for rows in _chunks(states, len(weight), CPU_LOGITS // 8):
        log_p = F.linear(states[rows], weight, bias).float().log_softmax(-1)
        losses.append(-log_p.gather(1, labels[rows, None])[:, 0])
        hits.append(log_p.argmax(-1) == labels[rows])
    return torch.cat(losses), torch.cat(hits)


def _chunks(states: Tensor, vocab_size: int, cpu_chunk: int) -> Iterator[slice]:
    most = max(1, (cpu_chunk if states.device.type == "cpu" else GPU_LOGITS) // vocab_size)
    count = max(1, -(-len(states) // most))
    for index in range(count):
        yield slice(index * len(states) // count, (index + 1) * len(states) // count)


def _softmax_loss(logits: Tensor, labels: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The losses [N, 1], and the gradient [N, V] of their sum weighted by `shares`. May overwrite the logits."""
    if eager_on_cpu(logits) and logits.dtype == shares.dtype:  # In place: a CPU pays dearly for fresh memory.
        p = torch.softmax(logits, -1, out=logits)
        own = p.gather(1, labels)
        return -own.clamp_min(torch.finfo(p.dtype).tiny).log(), p.scatter_(1, labels, own - 1).mul_(shares)
    # Pointwise, so that the compiler can fuse it and keep no fp32 copy of the logits.
    log_p = logits.to(shares.dtype).log_softmax(-1)
    one_hot = torch.arange(logits.shape[1], device=logits.device) == labels
    return -log_p.gather(1, labels), ((log_p.exp() - one_hot.to(shares.dtype)) * shares).to(logits.dtype)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)


class _LinearCrossEntropy(torch.autograd.Function):
    """The logits' gradient is softmax - one-hot, so the forward pass finishes with each chunk while it has it.

    The scale goes in before that gradient is rounded to half precision, where small probabilities would vanish.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
        vocab_size, full = len(weight), weight.dtype
        if states.dtype != full:  # Tensor cores need aligned rows, and XLM-R's V of 250,002 is not.
            extra = -vocab_size % 64
            weight = F.pad(weight.to(states.dtype), (0, 0, 0, extra))
            bias = F.pad(bias.to(states.dtype), (0, extra), value=-torch.inf)
        shares = ((labels != IGNORED) * scale).to(full)[:, None]
        labels = labels.clamp_min(0)[:, None]
        losses, grad_states, grad_bias, grad_weight = [], [], [], None
        for rows in _chunks(states, vocab_size, CPU_LOGITS):
            loss, grad = _softmax_loss(torch.addmm(bias, states[rows], weight.T), labels[rows], shares[rows])
            losses.append(loss)
            grad_states.append(grad @ weight)
            grad_bias.append(grad.sum(0, dtype=full))
            grad_weight = _add_product(grad_weight, grad.T, states[rows], full)
            del grad  # Let go of this chunk before the next one is made.
        assert grad_weight is not None
        if len(weight) > vocab_size:
            grad_weight = grad_weight[:vocab_size]
        ctx.save_for_backward(torch.cat(grad_states), grad_weight, torch.stack(grad_bias).sum(0)[:vocab_size])
        return (torch.cat(losses) * shares).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [saved.mul_(grad) if eager_on_cpu(saved) else saved * grad for saved in ctx.saved_tensors]
        return *scaled, None, None
