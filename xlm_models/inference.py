"""Use a trained model: fill masks, embed sentences and continue text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from xlm_models.batch import Inputs, in_groups, padded
from xlm_models.errors import UserError
from xlm_models.heads import LanguageModel, Model
from xlm_models.huggingface.folder import load_folder
from xlm_models.tokenizers import MASK, Tokenizer

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Candidate:
    token: int
    text: str
    probability: float

    @property
    def shown(self) -> str:
        """A bare word mark spells nothing."""
        return self.text or "▁"


class Pretrained:
    """A model with its tokenizer. `lang` is a text's language, which a model with language embeddings needs."""

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer

    def fill_mask(self, text: str, top: int = 5, lang: str | None = None) -> list[list[Candidate]]:
        """For each <mask> in the text, its likeliest tokens."""
        if MASK not in text:
            raise UserError(f"The text has no {MASK}. Put one where the model should guess.")
        return self.fill_tokens(self.tokenizer.encode_masked(text), top, lang)

    @torch.inference_mode()
    def fill_tokens(self, row: Sequence[int], top: int = 5, lang: str | None = None) -> list[list[Candidate]]:
        if self.model.config.causal:
            raise UserError("This model was trained with CLM alone, and never saw a mask. Use `xlm generate`.")
        if len(row) > self.model.config.max_len:
            raise UserError(
                f"The text has {len(row)} tokens and the model takes {self.model.config.max_len}. Shorten it."
            )
        tokens = torch.tensor([row], device=self.model.device)
        positions = (tokens[0] == self.tokenizer.ids.mask).nonzero().T
        logits = self.language_model.logits(Inputs(tokens, positions, languages=self._languages(lang)))
        p = logits[0].softmax(-1)[:, : self.tokenizer.size]
        best = p.topk(min(top, self.tokenizer.size))
        return [
            [Candidate(i, self.tokenizer.spelling(i), value) for i, value in zip(ids, values, strict=True)]
            for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    @torch.inference_mode()
    def generate(
        self, text: str = "", tokens: int = 50, temperature: float = 0.0, seed: int = 0, lang: str | None = None
    ) -> str:
        """The text and up to `tokens` more, until the line ends. Greedy at temperature 0, and else sampled."""
        config, ids, languages = self.model.config, self.tokenizer.ids, self._languages(lang)
        if "clm" not in config.objectives:
            raise UserError("This model was not trained with CLM, so it cannot continue text. Use `xlm fill-mask`.")
        row = [ids.eos, *self.tokenizer.encode([text])[0][1:-1]]  # In the stream, a line follows the end of another.
        allowed = torch.tensor([ids.eos, *ids.words])
        generator, given = torch.Generator().manual_seed(seed), len(row)
        for _ in range(tokens):
            window = torch.tensor([row[-max(1, config.max_len - 1) :]], device=self.model.device)
            last = window.new_tensor([[window.shape[1] - 1]])
            inputs = Inputs(window, last, languages=languages, causal=True)
            logits = self.language_model.logits(inputs)[0, 0].cpu()[allowed]
            if len(row) == given:  # The text is to be continued, even if it reads like a whole line.
                logits[0] = -torch.inf
            if temperature:
                logits = logits / temperature - torch.empty_like(logits).exponential_(generator=generator).log()
            if (token := int(allowed[logits.argmax()])) == ids.eos:
                break
            row.append(token)
        return text.rstrip() + self.tokenizer.prose(row)[len(self.tokenizer.prose(row[:given])) :]

    @torch.inference_mode()
    def embed(
        self, texts: Sequence[str], layer: int | None = None, truncate: bool = False, lang: str | None = None
    ) -> np.ndarray:
        """[texts, width]: the mean over each text's tokens, <s> and </s> included, after `layer` blocks."""
        config, ids = self.model.config, self.tokenizer.ids
        if layer is not None and not 0 <= layer <= config.layers:
            raise UserError(f"The model has no layer {layer}. Choose from 0 (the embeddings) to {config.layers}.")
        rows = self.tokenizer.encode(texts)
        for index, row in enumerate(rows):
            if len(row) > config.max_len and not truncate:
                raise UserError(
                    f"Text {index + 1} has {len(row)} tokens and the model takes {config.max_len}. "
                    "Shorten it, or ask to truncate (--truncate)."
                )
            row[config.max_len - 1 : -1] = []
        vectors = np.empty((len(rows), config.width), np.float32)
        for group in in_groups(list(map(len, rows)), BATCH_TOKENS):
            inputs = self.inputs([rows[index] for index in group], lang)
            states, real = self.model.encoder(inputs, layer), inputs.tokens != ids.pad
            vectors[group] = ((states * real[..., None]).sum(1) / real.sum(1, keepdim=True)).cpu().numpy()
        return vectors

    def inputs(self, rows: Sequence[Sequence[int]], lang: str | None) -> Inputs[Tensor]:
        pad, causal = self.tokenizer.ids.pad, self.model.config.causal
        tokens = torch.tensor(padded(rows, pad), device=self.model.device)
        return Inputs(tokens, real=tokens != pad, languages=self._languages(lang), causal=causal, packed=True)

    @property
    def language_model(self) -> LanguageModel:
        if self.model.config.task:
            raise UserError("This model was fine-tuned for a task, and no longer predicts words.")
        return cast(LanguageModel, self.model)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """MLflow's pyfunc interface: embeddings of a one-column table of texts."""
        params = params or {}
        layer = params.get("layer", -1)
        texts = np.ravel(model_input).tolist()
        return self.embed(
            texts, None if layer < 0 else layer, params.get("truncate", False), params.get("lang") or None
        )

    def _languages(self, lang: str | None) -> Tensor | None:
        config = self.model.config
        return torch.tensor([[config.language_row(lang)]], device=self.model.device) if config.languages else None


def _load_pyfunc(folder: str) -> Pretrained:
    """MLflow calls this, by this name, to load a logged model."""
    return Pretrained(*load_folder(Path(folder)))
