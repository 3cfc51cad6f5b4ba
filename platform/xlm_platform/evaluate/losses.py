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
from xlm_models.masking import StoredRows, make_batch
from xlm_models.step import as_tensor
from xlm_models.tokenizers import Tokenizer
from xlm_platform.evaluate.spans import Span, choose_spans
from xlm_platform.evaluate.transfer import Results
from xlm_platform.languages.codes import embedded_as
from xlm_platform.scores.sampling import Sample, sample_of

SPANS = 300
_TOKENS, _ROW = 4096, 128


def text_losses(model: Pretrained, texts: Mapping[str, Sequence[str]], most: int | None = None) -> Results:
    """Score `most` spans and `most` lines of each language. A causal model has only the loss for each token."""
    results = {}
    for code, lines in texts.items():
        lang = embedded_as(code, model.model.config.languages)
        chosen = [] if model.model.config.causal else choose_spans(lines, most or SPANS)
        results[code] = {"bits_per_byte": bits_per_byte(model, chosen, lang)} if chosen else {}
        tokens = model.tokenizer.encode_stream(lines[:most])
        results[code] |= token_loss(model, (tokens if most else tokens[:_TOKENS]).tolist(), lang)
    return results


@torch.no_grad()
def token_loss(model: Pretrained, tokens: Sequence[int], lang: str) -> dict[str, float]:
    """In nats a target, on rows of running text, masked as in validation."""
    config, ids = model.model.config, model.tokenizer.ids
    length = min(_ROW, config.max_len) - 1
    inputs = model.inputs([[ids.bos, *tokens[start : start + length]] for start in range(0, len(tokens), length)], lang)
    made = make_batch("clm" if config.causal else "mlm", StoredRows(inputs.tokens.cpu().numpy(), ids, [0]))
    targets = made.map(lambda part: as_tensor(part).to(model.model.device)).arrays()
    batch = Batch(**vars(inputs) | targets)
    scored = [model.language_model.score(part) for part in batch.split(math.ceil(len(tokens) / _TOKENS))]
    losses, hits = map(torch.cat, zip(*scored, strict=True))
    if not len(losses):
        raise UserError(f"The text in {lang} is too short to mask a token of. Add some lines.")
    return {"loss": losses.mean().item(), "accuracy": hits.float().mean().item()}


def bits_per_byte(model: Pretrained, spans: Sequence[Span], lang: str) -> float:
    return sampled_bits_per_byte(model, spans, lang)[0]


def sampled_bits_per_byte(model: Pretrained, spans: Sequence[Span], lang: str) -> tuple[float, Sample]:
    bits = _bits_of_spans(model, spans, lang)
    sizes = np.array([len(span.text.encode()) for span in spans])

    def score(part: slice) -> float:
        return float(bits[part].sum() / sizes[part].sum())

    return score(slice(None)), sample_of(len(spans), score)


@torch.no_grad()
def _bits_of_spans(model: Pretrained, spans: Sequence[Span], lang: str) -> np.ndarray:
    """The length of a code for each span, given its context: how many pieces it has, then each piece in turn.

    A piece is scored with those before it shown and those after it masked. What the pieces do not spell, because it is
    unknown or normalised away, costs 8 bits a byte.
    """
    tokenizer, ids, room = model.tokenizer, model.tokenizer.ids, model.model.config.max_len - 2
    rows, places, labels, lengths = [], [], [], []
    bits = np.zeros(len(spans))
    for number, span in enumerate(spans):
        pieces = tokenizer.encode_part(span.text, span.before[-1:] in ("", " "))[:room]
        before, after = tokenizer.encode_part(span.before), tokenizer.encode_part(span.after, span.after[:1] == " ")
        while len(before) + len(pieces) + len(after) > room:
            before, after = (before[1:], after) if len(before) > len(after) else (before, after[:-1])
        for shown, piece in enumerate(pieces):
            rows.append([ids.bos, *before, *pieces[:shown], *[ids.mask] * (len(pieces) - shown), *after, ids.eos])
            places.append([1 + len(before) + shown])
            labels.append([piece])
        lengths.append(len(pieces))
        bits[number] = 8 * _unspelled_bytes(tokenizer, span.text, pieces)
    span_of_row = np.repeat(np.arange(len(spans)), lengths)
    for group in in_groups(list(map(len, rows)), BATCH_TOKENS):
        inputs = vars(model.inputs([rows[index] for index in group], lang))
        targets: dict[str, Any] = {
            name: torch.tensor(np.array([own[i] for i in group]), device=model.model.device)
            for name, own in [("positions", places), ("labels", labels)]
        }
        nats = model.language_model.score(Batch(**{**inputs, **targets}))[0]
        np.add.at(bits, span_of_row[group], nats.double().cpu().numpy() / math.log(2))
    return bits + _length_bits(lengths)


def _length_bits(lengths: Sequence[int]) -> np.ndarray:
    """The masks give each span's number of pieces away, so that is paid for at its entropy."""
    return -np.log2(np.bincount(lengths)[lengths] / len(lengths))


def _unspelled_bytes(tokenizer: Tokenizer, text: str, pieces: Sequence[int]) -> int:
    spelled = tokenizer.decode([piece for piece in pieces if piece != tokenizer.ids.unk])
    return len("".join((Counter(text) - Counter(spelled)).elements()).encode())
