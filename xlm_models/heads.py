"""The encoder with its masked-language-model head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xlm_models.config import EncoderConfig
from xlm_models.encoder import Encoder, linear, norm
from xlm_models.loss import linear_cross_entropy, score
from xlm_models.objectives import IGNORED, Batch

INIT_STD = 0.02


class Head(nn.Module):
    """Dense, GELU and LayerNorm, then a projection that is tied to the token embeddings."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.dense = linear(config, config.width, config.width)
        self.norm = norm(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def transform(self, states: Tensor) -> Tensor:
        return self.norm(F.gelu(self.dense(states)))

    def forward(self, states: Tensor, embeddings: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
        return linear_cross_entropy(self.transform(states), embeddings, self.bias, labels, scale)


class MaskedLM(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.head = Head(config)

    @classmethod
    def initialised(cls, config: EncoderConfig, seed: int) -> "MaskedLM":
        """Matrices from N(0, 0.02), zero biases and unit gains."""
        with torch.device("meta"):
            model = cls(config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.to_empty(device="cpu").named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=INIT_STD, generator=generator)
            else:
                nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
        return model

    @classmethod
    def from_weights(cls, config: EncoderConfig, weights: dict[str, Tensor]) -> "MaskedLM":
        with torch.device("meta"):
            model = cls(config)
        model.load_state_dict(weights, assign=True)
        return model

    @property
    def device(self) -> torch.device:
        return self.head.bias.device

    def forward(self, batch: Batch[Tensor], scale: Tensor) -> Tensor:
        """The sum of the targets' losses, times `scale`. Training rows are full, so there is no padding."""
        states = self.encoder(batch.tokens, positions=batch.positions)
        return self.head(states.flatten(0, 1), self.encoder.embeddings.tokens, batch.labels.flatten(), scale)

    def logits(self, tokens: Tensor, real: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        """[B, L, V], or [B, T, V] at `positions`."""
        states = self.head.transform(self.encoder(tokens, real, positions))
        return F.linear(states, self.encoder.embeddings.tokens, self.head.bias)

    def score(self, batch: Batch[Tensor], real: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The loss of each target and whether it was predicted, both flat and in the order of the rows."""
        targets = batch.labels != IGNORED
        states = self.head.transform(self.encoder(batch.tokens, real, batch.positions)[targets])
        return score(states, self.encoder.embeddings.tokens, self.head.bias, batch.labels[targets])
