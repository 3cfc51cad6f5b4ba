"""A task's examples as the model's rows and batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.batch import IGNORED, Batch, padded
from xlm_models.config import EncoderConfig, Task
from xlm_models.tokenizers import Tokenizer
from xlm_platform.corpus.codes import embedded_as
from xlm_platform.evaluate.task_formats import Example

_TEXTS_AT_ONCE = 50_000


@dataclass(frozen=True, slots=True)
class Row:
    example: int  # A long sentence to tag has several rows, one after another.
    tokens: np.ndarray
    positions: Sequence[int]
    labels: Sequence[float]
    language: int | None


def task_rows(
    examples: Sequence[Example], code: str, task: Task, tokenizer: Tokenizer, config: EncoderConfig, seq_len: int
) -> list[Row]:
    language = config.language_row(embedded_as(code, config.languages)) if config.languages else None
    ids = tokenizer.ids
    room = min(seq_len, config.max_len) - 2
    index_of = {name: i for i, name in enumerate(task.labels)}
    every = [text for example in examples for text in example.texts]
    encode = (
        tokenizer.encode_words if task.kind == "tagging" else lambda some: [row[1:-1] for row in tokenizer.encode(some)]
    )
    parts = (
        part for start in range(0, len(every), _TEXTS_AT_ONCE) for part in encode(every[start : start + _TEXTS_AT_ONCE])
    )
    rows = []
    for number, example in enumerate(examples):
        texts = [next(parts) for _ in example.texts]
        labels = [float(x) if task.kind == "regression" else index_of.get(x, IGNORED) for x in example.labels]
        if task.kind == "tagging":
            windows = _windows([word[:room] or [ids.unk] for word in texts], labels, room)
            made = [([ids.bos, *tokens, ids.eos], positions, own) for tokens, positions, own in windows]
        elif len(texts) == 1:
            made = [([ids.bos, *texts[0][:room], ids.eos], [0], labels)]
        else:
            made = [(tokenizer.pair(*_cut_longer(texts[0], texts[1], room - tokenizer.pair_separators)), [0], labels)]
        rows += [Row(number, np.array(tokens, np.int32), positions, own, language) for tokens, positions, own in made]
    return rows


def batch_of(rows: Sequence[Row], pad: int, new_ids: np.ndarray | None = None) -> Batch[np.ndarray]:
    tokens = padded([row.tokens.tolist() for row in rows], pad)
    return Batch(
        tokens if new_ids is None else new_ids[tokens],
        padded([row.positions for row in rows], 0),
        real=tokens != pad,
        languages=None if rows[0].language is None else np.array([[row.language] for row in rows]),
        packed=True,
        labels=padded([row.labels for row in rows], IGNORED),
        objective="task",
    )


def shuffled(rows: Mapping[str, Sequence[Row]], batch_size: int, seed: int) -> Iterator[list[Row]]:
    """Without end. Batches run on over the end of an epoch, so every worker always has its share."""
    every, rng, waiting = [row for own in rows.values() for row in own], np.random.default_rng(seed), list[int]()
    while True:
        waiting += rng.permutation(len(every)).tolist()
        whole = len(waiting) - len(waiting) % batch_size
        yield from (
            [every[index] for index in waiting[start : start + batch_size]] for start in range(0, whole, batch_size)
        )
        del waiting[:whole]


def _cut_longer(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    shorter = min(len(first), len(second), room // 2)
    lengths = (shorter, room - shorter) if len(first) <= len(second) else (room - shorter, shorter)
    return first[: lengths[0]], second[: lengths[1]]


def _windows(
    words: Sequence[list[int]], labels: Sequence[float], room: int
) -> Iterator[tuple[list[int], list[int], list[float]]]:
    """Every word has its first piece in exactly one window."""
    tokens: list[int] = []
    positions: list[int] = []
    own: list[float] = []
    for word, label in zip(words, labels, strict=True):
        if len(tokens) + len(word) > room:
            yield tokens, positions, own
            tokens, positions, own = [], [], []
        positions.append(1 + len(tokens))
        own.append(label)
        tokens += word
    yield tokens, positions, own
