"""The Transformer encoder. Shapes: B rows, L tokens a row, T targets a row, W width, D width of a head."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from xlm_models.batch import Inputs
from xlm_models.config import EncoderConfig
from xlm_models.cpu_kernels import attention, dropout, eager_on_cpu


def norm(config: EncoderConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, eps=config.norm_eps, bias=not config.modern)


def linear(config: EncoderConfig, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=not config.modern)


def select(x: Tensor, positions: Tensor | None) -> Tensor:
    """[B, L, W] to [B, T, W] at `positions` [B, T]; all of x if there are none."""
    return x if positions is None else x.gather(1, positions[..., None].expand(-1, -1, x.shape[-1]))


def rotate(x: Tensor, places: Tensor, theta: float) -> Tensor:
    """RoPE on [B, L, heads, D]: features i and i + D/2 turn by place × θ^(-2i/D). `places` is [B or 1, L]."""
    half = x.shape[-1] // 2
    angles = places[..., None, None] * theta ** (-torch.arange(half, device=x.device) / half)
    cos, sin = angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1)
    return torch.addcmul(x * cos, x.roll(half, dims=-1), sin).to(x.dtype)


@dataclass(frozen=True)
class View:
    """What a block needs to know about its rows."""

    visible: Tensor | None  # [B, 1, 1, L]: the keys that are no padding.
    causal: bool
    positions: Tensor | None = None  # [B, T]: the only outputs that are wanted.
    slots: tuple[Tensor, ...] | None = None  # If given, states are [N, W]: the tokens at these rows and columns.

    def pack(self, x: Tensor) -> Tensor:
        return x if self.slots is None else x[self.slots]

    def unpack(self, x: Tensor) -> Tensor:
        if self.slots is None or self.visible is None:
            return x
        return x.new_zeros(len(self.visible), self.visible.shape[-1], x.shape[-1]).index_put_(self.slots, x)


class SelfAttention(nn.Module):
    def __init__(self, config: EncoderConfig, local: bool) -> None:
        super().__init__()
        self.heads, self.rotary = config.heads, config.modern
        self.reach = config.local_window // 2 if local else None
        self.theta = config.local_rope_theta if local else config.rope_theta
        self.qkv = linear(config, config.width, 3 * config.width)
        self.out = linear(config, config.width, config.width)

    def forward(self, x: Tensor, view: View, p: float) -> Tensor:
        visible, causal, positions = view.visible, view.causal, view.positions
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in self._project(x, view))
        key_places = torch.arange(key.shape[1], device=x.device)[None]
        query_places = key_places if positions is None else positions
        if self.rotary:
            query, key = rotate(query, query_places, self.theta), rotate(key, key_places, self.theta)
        if self.reach is not None:
            near = (query_places[:, None, :, None] - key_places).abs() <= self.reach
            # Padding sees itself, since a query that sees nothing gives NaN in some kernels.
            visible = near if visible is None else (near & visible) | (query_places[:, None, :, None] == key_places)
        if causal and positions is not None:
            visible, causal = key_places <= positions[:, None, :, None], False
        mixed = attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), visible, p, causal)
        return self.out(view.pack(mixed.transpose(1, 2)).flatten(-2))

    def _project(self, x: Tensor, view: View) -> tuple[Tensor, ...]:
        if (positions := view.positions) is None:
            return view.unpack(self.qkv(x)).chunk(3, dim=-1)
        parts = [x.shape[-1], 2 * x.shape[-1]]
        weights = self.qkv.weight.split(parts)
        biases = (None, None) if self.qkv.bias is None else self.qkv.bias.split(parts)
        return F.linear(select(x, positions), weights[0], biases[0]), *F.linear(x, weights[1], biases[1]).chunk(2, -1)


class FeedForward(nn.Module):
    """GELU(x W₁) W₂, or GeGLU: (GELU(x W₁) ⊙ x V) W₂, with W₁ and V in one matrix."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.gated = config.modern
        self.up = linear(config, config.width, (2 if self.gated else 1) * config.ffn_width)
        self.down = linear(config, config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self.down(F.gelu(self.up(x)))
        # Two products, because GELU is several times slower on a strided half of one.
        inner, gate = (F.linear(x, weight) for weight in self.up.weight.chunk(2))
        return self.down(F.gelu(inner) * gate)


class Block(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.config = config
        self.attention = SelfAttention(config, local=index in config.local_layers)
        # ModernBERT's embeddings have just been normalised.
        self.attention_norm = nn.Identity() if config.modern and index == 0 else norm(config)
        self.ffn, self.ffn_norm = FeedForward(config), norm(config)

    def forward(self, x: Tensor, view: View) -> Tensor:
        p = self.config.dropout if self.training else 0.0
        if self.config.pre_norm:
            x = select(x, view.positions) + dropout(self.attention(self.attention_norm(x), view, p), p)
            return x + dropout(self.ffn(self.ffn_norm(x)), p)
        x = self.attention_norm(select(x, view.positions) + dropout(self.attention(x, view, p), p))
        return self.ffn_norm(x + dropout(self.ffn(x), p))


class Embeddings(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.dropout, self.tied = config.dropout, config.task is None
        self.tokens = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.positions = None if config.modern else nn.Parameter(torch.empty(config.max_len, config.width))
        self.languages = nn.Parameter(torch.empty(len(config.languages), config.width)) if config.languages else None
        self.norm = nn.Identity() if config.layout == "xlm-r-xl" else norm(config)

    def forward(self, tokens: Tensor, languages: Tensor | None, places: Tensor | None) -> Tensor:
        # Autograd adds a sparse gradient into the tied projection's dense one, which saves a second table of zeros.
        x = F.embedding(tokens, self.tokens, sparse=self.tied and eager_on_cpu(tokens))
        if self.positions is not None:
            x = x + (self.positions[: tokens.shape[1]] if places is None else F.embedding(places, self.positions))
        if self.languages is not None:
            assert languages is not None, "this model needs each token's language"
            x = x + F.embedding(languages, self.languages)
        return dropout(self.norm(x), self.dropout if self.training else 0.0)


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.embeddings = Embeddings(config)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.layers))
        self.final_norm = norm(config) if config.pre_norm else nn.Identity()
        self.recompute = False  # Activation checkpointing: keep only each block's input for the backward pass.

    def forward(self, inputs: Inputs[Tensor], layers: int | None = None) -> Tensor:
        """The states [B, L, W] after `layers` blocks (default: all), or [B, T, W] at the inputs' positions.

        Nothing reads the last block's other outputs, so it computes queries and the feed-forward layer for those
        positions alone.
        """
        depth = len(self.blocks) if layers is None else layers
        # Padding comes last, so a causal mask hides it already.
        visible = None if inputs.real is None or inputs.causal else inputs.real[:, None, None, :]
        slots = visible[:, 0, 0].nonzero(as_tuple=True) if inputs.packed and visible is not None else None
        view = View(visible, inputs.causal, slots=slots)
        x = view.pack(self.embeddings(inputs.tokens, inputs.languages, inputs.places))
        for index in range(depth):
            if index == depth - 1 and inputs.positions is not None:
                x, view = view.unpack(x), replace(view, positions=inputs.positions, slots=None)
            block = self.blocks[index]
            x = checkpoint(block, x, view, use_reentrant=False) if self.recompute and self.training else block(x, view)
        return view.unpack(self.final_norm(x) if depth == len(self.blocks) else x)
