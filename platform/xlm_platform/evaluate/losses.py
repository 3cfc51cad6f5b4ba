"""Losses on plain text: the usual one for each token, and bits per byte, which compares across vocabularies."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xlm_models.batch import Batch, in_groups
from xlm_models.errors import UserError
from xlm_models.inference import BATCH_TOKENS, Pretrained
from xlm_models.objectives import make_batch
from xlm_models.step import as_tensor
from xlm_models.tokenizers import Tokenizer
from xlm_platform.corpus.codes import embedded_as
from xlm_platform.evaluate.spans import Span, choose_spans
from xlm_platform.evaluate.transfer import Results

SPANS = 300
_TOKENS, _ROW = 4096, 128


def text_losses(model: Pretrained, texts: Mapping[str, Sequence[str]], spans: int = SPANS) -> Results:
    """A causal model has only the loss for each token."""
    results = {}
    for code, lines in texts.items():
        lang = embedded_as(code, model.model.config.languages)
        chosen = [] if model.model.config.causal else choose_spans(lines, spans)
        results[code] = {"bits_per_byte": bits_per_byte(model, chosen, lang)} if chosen else {}
        results[code] |= token_loss(model, lines, lang)
    return results


@torch.no_grad()
def token_loss(model: Pretrained, lines: Sequence[str], lang: str) -> dict[str, float]:
    """In nats a target, on rows of running text, masked as in validation."""
    config, ids = model.model.config, model.tokenizer.ids
    tokens, length = model.tokenizer.encode_stream(lines)[:_TOKENS].tolist(), min(_ROW, config.max_len) - 1
    inputs = model.inputs([[ids.bos, *tokens[start : start + length]] for start in range(0, len(tokens), length)], lang)
    made = make_batch("clm" if config.causal else "mlm", inputs.tokens.cpu().numpy(), ids, [0])
    targets = made.map(lambda part: as_tensor(part).to(model.model.device)).arrays()
    losses, hits = model.language_model.score(Batch(**vars(inputs) | targets))
    if not len(losses):
        raise UserError(f"The text in {lang} is too short to mask a token of. Add some lines.")
    return {"loss": losses.mean().item(), "accuracy": hits.float().mean().item()}


@torch.no_grad()
def bits_per_byte(model: Pretrained, spans: Sequence[Span], lang: str) -> float:
    """The length of a code for the spans, given their contexts: how many pieces each has, then each piece in turn.

    A piece is scored with those before it shown and those after it masked. What the pieces do not spell, because it is
    unknown or normalised away, costs 8 bits a byte.
    """
    tokenizer, ids, room = model.tokenizer, model.tokenizer.ids, model.model.config.max_len - 2
    rows, places, labels, lengths, bits = [], [], [], [], 0.0
    for span in spans:
        pieces = tokenizer.encode_part(span.text, span.before[-1:] in ("", " "))[:room]
        before, after = tokenizer.encode_part(span.before), tokenizer.encode_part(span.after, span.after[:1] == " ")
        while len(before) + len(pieces) + len(after) > room:
            before, after = (before[1:], after) if len(before) > len(after) else (before, after[:-1])
        for shown, piece in enumerate(pieces):
            rows.append([ids.bos, *before, *pieces[:shown], *[ids.mask] * (len(pieces) - shown), *after, ids.eos])
            places.append([1 + len(before) + shown])
            labels.append([piece])
        lengths.append(len(pieces))
        bits += 8 * _unspelled_bytes(tokenizer, span.text, pieces)
    for group in in_groups(list(map(len, rows)), BATCH_TOKENS):
        inputs = vars(model.inputs([rows[index] for index in group], lang))
        targets: dict[str, Any] = {
            name: torch.tensor(np.array([own[i] for i in group]), device=model.model.device)
            for name, own in [("positions", places), ("labels", labels)]
        }
        bits += model.language_model.score(Batch(**{**inputs, **targets}))[0].sum().item() / math.log(2)
    return (bits + _length_bits(lengths)) / sum(len(span.text.encode()) for span in spans)


def _length_bits(lengths: Sequence[int]) -> float:
    """The masks give each span's number of pieces away, so that is paid for at its entropy."""
    return -sum(count * math.log2(count / len(lengths)) for count in Counter(lengths).values())


def _unspelled_bytes(tokenizer: Tokenizer, text: str, pieces: Sequence[int]) -> int:
    spelled = tokenizer.decode([piece for piece in pieces if piece != tokenizer.ids.unk])
    return len("".join((Counter(text) - Counter(spelled)).elements()).encode())
