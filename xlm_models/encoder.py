"""The Transformer encoder. Shapes: B rows, L tokens a row, T targets a row, W width."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from xlm_models.config import EncoderConfig
from xlm_models.dropout import attention, dropout, eager_on_cpu


def norm(config: EncoderConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, eps=config.norm_eps)


def select(x: Tensor, positions: Tensor | None) -> Tensor:
    """[B, L, W] to [B, T, W] at `positions` [B, T]; all of x if there are none."""
    return x if positions is None else x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1]))


class SelfAttention(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, visible: Tensor | None, positions: Tensor | None, p: float) -> Tensor:
        if positions is None:
            projected = self.qkv(x).chunk(3, dim=-1)
        else:
            parts = [x.shape[-1], 2 * x.shape[-1]]
            to_query, to_key_value = zip(self.qkv.weight.split(parts), self.qkv.bias.split(parts), strict=True)
            projected = (F.linear(select(x, positions), *to_query), *F.linear(x, *to_key_value).chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projected)
        return self.out(attention(query, key, value, visible, p).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.ffn_width)
        self.down = nn.Linear(config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.attention, self.attention_norm = SelfAttention(config), norm(config)
        self.ffn, self.ffn_norm = FeedForward(config), norm(config)

    def forward(self, x: Tensor, visible: Tensor | None, positions: Tensor | None) -> Tensor:
        p = self.config.dropout if self.training else 0.0
        if self.config.pre_norm:
            x = select(x, positions) + dropout(self.attention(self.attention_norm(x), visible, positions, p), p)
            return x + dropout(self.ffn(self.ffn_norm(x)), p)
        x = self.attention_norm(select(x, positions) + dropout(self.attention(x, visible, positions, p), p))
        return self.ffn_norm(x + dropout(self.ffn(x), p))


class Embeddings(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.tokens = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.positions = nn.Parameter(torch.empty(config.max_len, config.width))
        self.norm = nn.Identity() if config.layout == "xlm-r-xl" else norm(config)

    def forward(self, tokens: Tensor) -> Tensor:
        # Autograd adds a sparse gradient into the tied projection's dense one, which saves a second table of zeros.
        x = F.embedding(tokens, self.tokens, sparse=eager_on_cpu(tokens)) + self.positions[: tokens.shape[1]]
        return dropout(self.norm(x), self.dropout if self.training else 0.0)


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = norm(config) if config.pre_norm else nn.Identity()
        self.recompute = False  # Activation checkpointing: keep only each block's input for the backward pass.

    def forward(
        self, tokens: Tensor, real: Tensor | None = None, positions: Tensor | None = None, layers: int | None = None
    ) -> Tensor:
        """The states [B, L, W] after `layers` blocks (default: all). `real` [B, L] is false on padding.

        With `positions` [B, T] the result is [B, T, W]. Nothing reads the last block's other outputs, so it
        computes queries and the feed-forward layer for those positions alone.
        """
        depth = len(self.blocks) if layers is None else layers
        visible = None if real is None else real[:, None, None, :]
        x = self.embeddings(tokens)
        for index in range(depth):
            block, inputs = self.blocks[index], (x, visible, positions if index == depth - 1 else None)
            x = checkpoint(block, *inputs, use_reentrant=False) if self.recompute and self.training else block(*inputs)
        return self.final_norm(x) if depth == len(self.blocks) else x
