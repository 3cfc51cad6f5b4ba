"""Any transformers encoder, dressed as one of ours, so that it can be scored and fine-tuned as a baseline."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xlm_models.batch import IGNORED, Batch, Inputs
from xlm_models.config import EncoderConfig, Task
from xlm_models.encoder import select
from xlm_models.errors import UserError
from xlm_models.heads import Model
from xlm_models.inference import Pretrained
from xlm_models.tasks import TaskModel, new_head
from xlm_models.tokenizers import SpecialIds, Tokenizer


class ForeignTokenizer(Tokenizer):
    def __init__(self, theirs: Any) -> None:
        self.theirs, self.size = theirs, len(theirs)
        bos, eos = theirs("")["input_ids"]
        self.ids = SpecialIds(
            bos, theirs.pad_token_id, eos, theirs.unk_token_id, theirs.mask_token_id, range(self.size)
        )
        self.pair_separators = theirs.num_special_tokens_to_add(pair=True) - 2

    def encode_stream(self, lines: Sequence[str], threads: int = 1) -> np.ndarray:
        rows = self.theirs(list(lines), add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return np.array([token for row in rows for token in (*row, self.ids.eos)])

    def encode_part(self, text: str, opens_word: bool = True) -> list[int]:
        """After another word if it opens one, since byte-level vocabularies put the space into the piece."""
        if not (text := text.strip()):
            return []
        if opens_word:
            return self.encode_stream([f"a {text}"])[len(self.encode_stream(["a"])) - 1 : -1].tolist()
        tokens = self.encode_stream([text])[:-1].tolist()
        if not tokens or unicodedata.east_asian_width(text[0]) == "W":
            return tokens
        inside = self.theirs.convert_tokens_to_ids(f"##{self.piece(tokens[0])}")
        return tokens if inside in (None, self.ids.unk) else [inside, *tokens[1:]]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        return list(map(functools.cache(self.encode_part), words))

    def piece(self, token: int) -> str:
        return self.theirs.convert_ids_to_tokens(token)

    def spelling(self, token: int) -> str:
        return self.decode([token]).removeprefix("##").strip()

    def decode(self, tokens: Sequence[int]) -> str:
        return self.theirs.decode(tokens)


class ForeignEncoder(nn.Module):
    def __init__(self, theirs: Any, ids: SpecialIds) -> None:
        super().__init__()
        self.theirs, self.ids, self.two_types = theirs, ids, getattr(theirs.config, "type_vocab_size", 0) > 1

    def forward(self, inputs: Inputs[Tensor], layers: int | None = None) -> Tensor:
        arguments = {"input_ids": inputs.tokens, "attention_mask": (inputs.tokens != self.ids.pad).long()}
        if self.two_types:
            ends = inputs.tokens == self.ids.eos
            arguments["token_type_ids"] = (ends.cumsum(1) - ends.long()).clamp_max(1)
        output = self.theirs(**arguments, output_hidden_states=layers is not None)
        return select(output.last_hidden_state if layers is None else output.hidden_states[layers], inputs.positions)


class ForeignModel(Model):
    def __init__(self, theirs: Any, config: EncoderConfig, ids: SpecialIds) -> None:
        nn.Module.__init__(self)
        self.config, self.theirs = config, theirs
        self.encoder = ForeignEncoder(theirs.base_model, ids)  # type: ignore[assignment]

    def score(self, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        def only_targets(_: nn.Module, __: Any, output: Any) -> None:
            output["last_hidden_state"] = select(output[0], batch.positions)

        with self.theirs.base_model.register_forward_hook(only_targets):
            logits = self.theirs(input_ids=batch.tokens, attention_mask=batch.real).logits[batch.labels != IGNORED]
        labels = batch.labels[batch.labels != IGNORED]
        return nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels

    def for_task(self, task: Task, seed: int, dropout: float | None = None) -> TaskModel:
        """With a linear layer on the first token's state, or on each word's."""
        config = self.config.for_task(task, dropout)
        for module in self.encoder.modules() if dropout is not None else ():
            if isinstance(module, torch.nn.Dropout):
                module.p = config.dropout
        with torch.device("meta"):
            model = TaskModel(config)
        model.encoder, model.head = self.encoder, new_head(config, task, seed)
        return model


def load_foreign(name: str) -> Pretrained:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{name} is not in one of our layouts, so it needs transformers: pip install transformers"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = ForeignTokenizer(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"transformers cannot load {name} as an encoder: {str(error).strip().splitlines()[0]}"
        ) from None
    shape, width = theirs.config, theirs.config.hidden_size
    max_len = min(shape.max_position_embeddings, tokenizer.theirs.model_max_length)
    config = EncoderConfig(
        tokenizer.size, shape.num_hidden_layers, width, shape.num_attention_heads, 4 * width, max_len
    )
    return Pretrained(ForeignModel(theirs, config, tokenizer.ids), tokenizer)
