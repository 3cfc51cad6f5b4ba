"""Use a trained model: fill masks, embed sentences, continue text, and predict a task's labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from xlm_models.batch import Inputs, in_groups, padded
from xlm_models.errors import UserError
from xlm_models.huggingface.folder import load_folder
from xlm_models.long_texts import encode_starts, most_characters
from xlm_models.model import LanguageModel, Model
from xlm_models.task_inputs import Window, as_examples, task_windows
from xlm_models.tasks import TaskModel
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

    def __init__(self, model: Model, tokenizer: Tokenizer, name: str = "This model") -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.name = name  # For messages.

    def fill_mask(self, text: str, top: int = 5, lang: str | None = None) -> list[list[Candidate]]:
        """For each <mask> in the text, its likeliest tokens."""
        if MASK not in text:
            raise UserError(f"The text has no {MASK}. Put one where the model should guess.")
        self._refuse_huge(text, "The text", "Shorten it.")
        return self.fill_tokens(self.tokenizer.encode_masked(text), top, lang)

    @torch.inference_mode()
    def fill_tokens(self, row: Sequence[int], top: int = 5, lang: str | None = None) -> list[list[Candidate]]:
        model = self.language_model
        if self.model.config.causal:
            raise UserError("This model was trained with CLM alone, and never saw a mask. Use `xlm generate`.")
        if len(row) > self.model.config.max_len:
            raise UserError(
                f"The text has {len(row)} tokens and the model takes {self.model.config.max_len}. Shorten it."
            )
        tokens = torch.tensor([row], device=self.model.device)
        positions = (tokens[0] == self.tokenizer.ids.mask).nonzero().T
        logits = model.logits(Inputs(tokens, positions, languages=self._languages(lang)))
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
        model = self.language_model
        if "clm" not in config.objectives:
            raise UserError("This model was not trained with CLM, so it cannot continue text. Use `xlm fill-mask`.")
        end = text.rstrip()[-most_characters(config.max_len) :]  # The model sees no further back.
        row = [ids.eos, *self.tokenizer.encode([end])[0][1:-1]]  # In the stream, a line follows the end of another.
        allowed = torch.tensor([ids.eos, *ids.words])
        generator, given = torch.Generator().manual_seed(seed), len(row)
        for _ in range(tokens):
            window = torch.tensor([row[-max(1, config.max_len - 1) :]], device=self.model.device)
            last = window.new_tensor([[window.shape[1] - 1]])
            inputs = Inputs(window, last, languages=languages, causal=True)
            logits = model.logits(inputs)[0, 0].cpu()[allowed]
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
        self, texts: str | Iterable[str], layer: int | None = None, truncate: bool = False, lang: str | None = None
    ) -> np.ndarray:
        """Return the mean over each text's tokens, <s> and </s> included, after `layer` blocks.

        The shape is [texts, width], or [width] for one string.
        """
        if isinstance(texts, str):
            return self.embed([texts], layer, truncate, lang)[0]
        config, ids = self.model.config, self.tokenizer.ids
        if layer is not None and not 0 <= layer <= config.layers:
            raise UserError(f"The model has no layer {layer}. Choose from 0 (the embeddings) to {config.layers}.")
        rows = self._rows_to_embed(list(texts), truncate)
        vectors = np.empty((len(rows), config.width), np.float32)
        for group in in_groups(list(map(len, rows)), BATCH_TOKENS):
            inputs = self.inputs([rows[index] for index in group], lang)
            states, real = self.model.encoder(inputs, layer), inputs.tokens != ids.pad
            vectors[group] = ((states * real[..., None]).sum(1) / real.sum(1, keepdim=True)).cpu().numpy()
        return vectors

    @torch.inference_mode()
    def predict(self, texts: str | Iterable[str | Sequence[str]], lang: str | None = None) -> Any:
        """Return a fine-tuned model's answer for each text, or for one string its one answer.

        A classifier gives a label and a regressor a number, for a string or a pair of strings. A tagger gives a tag for
        each word, of a list of words or of a string that is split at white space. Long texts are cut as in fine-tuning.
        """
        if isinstance(texts, str):
            return self.predict([texts], lang)[0]
        model = self.model
        if not isinstance(model, TaskModel):
            raise UserError(f"{self.name} has no head for a task. Fine-tune it first, or call embed for vectors.")
        examples = as_examples(texts, model.task.kind)
        by_example = list(task_windows(examples, model.task.kind, self.tokenizer, model.config.max_len))
        answers = iter(self._answers(model, [window for windows in by_example for window in windows], lang))
        joined = [[answer for _ in windows for answer in next(answers)] for windows in by_example]
        return joined if model.task.kind == "tagging" else [answer for [answer] in joined]

    def inputs(self, rows: Sequence[Sequence[int]], lang: str | None) -> Inputs[Tensor]:
        pad, causal = self.tokenizer.ids.pad, self.model.config.causal
        tokens = torch.tensor(padded(rows, pad), device=self.model.device)
        return Inputs(tokens, real=tokens != pad, languages=self._languages(lang), causal=causal, packed=True)

    @property
    def language_model(self) -> LanguageModel:
        self.model.config.require_language_head(self.name)
        return cast(LanguageModel, self.model)

    def _answers(self, model: TaskModel, windows: Sequence[Window], lang: str | None) -> list[list[Any]]:
        answers: list[list[Any]] = [[] for _ in windows]
        for group in in_groups([len(window.tokens) for window in windows], BATCH_TOKENS):
            inputs = self.inputs([windows[index].tokens for index in group], lang)
            positions = torch.tensor(padded([windows[index].answers for index in group], 0), device=model.device)
            logits = model.logits(replace(inputs, positions=positions))
            for index, row in zip(group, model.answers(logits), strict=True):
                answers[index] = row[: len(windows[index].answers)]
        return answers

    def _rows_to_embed(self, texts: Sequence[str], truncate: bool) -> list[list[int]]:
        max_len = self.model.config.max_len
        advice = "Shorten it, or ask to truncate (--truncate)."
        rows = []
        for index, row in enumerate(encode_starts(texts, self.tokenizer.encode, max_len)):
            if not truncate:
                self._refuse_huge(texts[index], f"Text {index + 1}", advice)
                if len(row) > max_len:
                    raise UserError(f"Text {index + 1} has {len(row)} tokens and the model takes {max_len}. {advice}")
            rows.append(row if len(row) <= max_len else [*row[: max_len - 1], row[-1]])
        return rows

    def _refuse_huge(self, text: str, subject: str, advice: str) -> None:
        """Raise if the text is too long to be tokenized whole."""
        max_len = self.model.config.max_len
        if len(text) > most_characters(max_len):
            raise UserError(f"{subject} has {len(text):,} characters and the model takes {max_len} tokens. {advice}")

    def _languages(self, lang: str | None) -> Tensor | None:
        config = self.model.config
        return torch.tensor([[config.language_row(lang)]], device=self.model.device) if config.languages else None


class LoggedModel:
    """A model behind MLflow's pyfunc interface."""

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Return the embeddings of a one-column table of texts, or a fine-tuned model's answers for its rows."""
        params = params or {}
        lang = params.get("lang") or None
        if self.pretrained.model.config.task:
            return self.pretrained.predict(model_input, lang)
        layer = params.get("layer", -1)
        texts = np.ravel(np.asarray(model_input, object)).tolist()
        return self.pretrained.embed(texts, None if layer < 0 else layer, params.get("truncate", False), lang)


def _load_pyfunc(folder: str) -> LoggedModel:
    """MLflow calls this, by this name, to load a logged model."""
    return LoggedModel(Pretrained(*load_folder(Path(folder))))
