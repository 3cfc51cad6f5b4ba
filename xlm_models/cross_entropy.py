"""Cross-entropy over a large vocabulary, a bounded chunk of logits at a time.

Shapes: N targets, W width, V vocabulary. A label of IGNORED marks a slot that holds no target.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from xlm_models.batch import IGNORED, even_slices
from xlm_models.config import CPU_LOGITS, GPU_LOGITS
from xlm_models.cpu_kernels import eager_on_cpu


def linear_cross_entropy(states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
    """Compute scale × Σ -log softmax(states weightᵀ + bias)[label], for states [N, W], weight [V, W] and labels [N]."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(states.to(dtype), weight, bias, labels, scale)


def score(states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's loss in nats [N], and whether its label is the likeliest token [N]."""
    losses = []
    hits = []
    for rows in _chunks(states, len(weight), CPU_LOGITS // 8):
        log_p = F.linear(states[rows], weight, bias).float().log_softmax(-1)  # [rows, V]
        losses.append(-log_p.gather(1, labels[rows, None])[:, 0])
        hits.append(log_p.argmax(-1) == labels[rows])
    return torch.cat(losses), torch.cat(hits)


def _chunks(states: Tensor, vocab_size: int, cpu_logits: int) -> list[slice]:
    """Cut the N targets into as few even chunks as keep each chunk's logits within the device's bound."""
    most_logits = cpu_logits if states.device.type == "cpu" else GPU_LOGITS
    most_rows = max(1, most_logits // vocab_size)
    count = (len(states) + most_rows - 1) // most_rows  # Rounded up in integers, since a compiler may trace this.
    return even_slices(len(states), max(1, count))


def _softmax_loss(logits: Tensor, labels: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the losses [N, 1], and the gradient [N, V] of their sum weighted by `shares` [N, 1].

    The logits [N, V] may be overwritten.
    """
    if eager_on_cpu(logits) and logits.dtype == shares.dtype:  # In place: a CPU pays dearly for fresh memory.
        p = torch.softmax(logits, -1, out=logits)
        p_label = p.gather(1, labels)  # [N, 1]
        losses = -p_label.clamp_min(torch.finfo(p.dtype).tiny).log()
        grad = p.scatter_(1, labels, p_label - 1).mul_(shares)
        return losses, grad
    # Pointwise, so that the compiler can fuse it and keep no fp32 copy of the logits.
    log_p = logits.to(shares.dtype).log_softmax(-1)
    one_hot = torch.arange(logits.shape[1], device=logits.device) == labels
    losses = -log_p.gather(1, labels)
    grad = (log_p.exp() - one_hot.to(shares.dtype)) * shares
    return losses, grad.to(logits.dtype)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Add left @ right to a running total that is kept in `dtype`. A total of None starts one."""
    if total is None:
        return (left @ right).to(dtype)
    if left.dtype == dtype:
        return total.addmm_(left, right)
    return total.add_(left @ right)


class _LinearCrossEntropy(torch.autograd.Function):
    """The logits' gradient is softmax - one-hot, so the forward pass finishes with each chunk while it has it.

    The scale goes in before that gradient is rounded to half precision, where small probabilities would vanish.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
        vocab_size = len(weight)
        full_dtype = weight.dtype
        if states.dtype != full_dtype:  # Tensor cores need aligned rows, and XLM-R's V of 250,002 is not.
            padding = -vocab_size % 64
            weight = F.pad(weight.to(states.dtype), (0, 0, 0, padding))
            bias = F.pad(bias.to(states.dtype), (0, padding), value=-torch.inf)
        shares = ((labels != IGNORED) * scale).to(full_dtype)[:, None]  # [N, 1]: each loss's weight in the sum.
        labels = labels.clamp_min(0)[:, None]  # [N, 1]

        losses = []
        grad_states = []
        grad_biases = []
        grad_weight = None
        for rows in _chunks(states, vocab_size, CPU_LOGITS):
            logits = torch.addmm(bias, states[rows], weight.T)  # [rows, V]
            loss, grad_logits = _softmax_loss(logits, labels[rows], shares[rows])
            del logits
            losses.append(loss)
            grad_states.append(grad_logits @ weight)  # [rows, W]
            grad_biases.append(grad_logits.sum(0, dtype=full_dtype))  # [V]
            grad_weight = _add_product(grad_weight, grad_logits.T, states[rows], full_dtype)  # [V, W]
            del grad_logits  # Let go of this chunk before the next one is made.

        assert grad_weight is not None
        if len(weight) > vocab_size:
            grad_weight = grad_weight[:vocab_size]
        grad_bias = torch.stack(grad_biases).sum(0)[:vocab_size]
        ctx.save_for_backward(torch.cat(grad_states), grad_weight, grad_bias)
        return (torch.cat(losses) * shares).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [saved.mul_(grad) if eager_on_cpu(saved) else saved * grad for saved in ctx.saved_tensors]
        return *scaled, None, None
