"""A task's examples as the model's rows and batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
    answers: int  # So many of the first positions are scored. The others are only trained.
    language: int | None


class _Cut(NamedTuple):
    """A row's tokens, and the position and label of each answer and of each other target."""

    tokens: list[int]
    answers: list[tuple[int, float]]
    others: list[tuple[int, float]]


def task_rows(
    examples: Sequence[Example], code: str, task: Task, tokenizer: Tokenizer, config: EncoderConfig, seq_len: int
) -> list[Row]:
    language = config.language_row(embedded_as(code, config.languages)) if config.languages else None
    room, index_of = min(seq_len, config.max_len) - 2, {name: i for i, name in enumerate(task.labels)}
    parts = _encoded([text for example in examples for text in example.texts], tokenizer, task.kind == "tagging")
    rows = []
    for number, example in enumerate(examples):
        texts = [next(parts) for _ in example.texts]
        labels = [float(x) if task.kind == "regression" else index_of.get(x, IGNORED) for x in example.labels]
        if task.kind == "tagging":
            cuts = _windows(texts, labels, room, tokenizer)
        else:
            cuts = [_Cut(_joined(texts, room, tokenizer), [(0, labels[0])], [])]
        for tokens, answers, others in cuts:
            positions, own = zip(*answers, *others, strict=True)
            rows.append(Row(number, np.array(tokens, np.int32), positions, own, len(answers), language))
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


def shuffled(rows: Sequence[Row], batch_size: int, seed: int) -> Iterator[list[Row]]:
    """Without end. Batches run on over the end of an epoch, so every worker always has its share."""
    rng, waiting = np.random.default_rng(seed), list[int]()
    while True:
        waiting += rng.permutation(len(rows)).tolist()
        whole = len(waiting) - len(waiting) % batch_size
        yield from (
            [rows[index] for index in waiting[start : start + batch_size]] for start in range(0, whole, batch_size)
        )
        del waiting[:whole]


def _encoded(texts: Sequence[str], tokenizer: Tokenizer, as_words: bool) -> Iterator[list[int]]:
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE]
        yield from tokenizer.encode_words(some) if as_words else (row[1:-1] for row in tokenizer.encode(some))


def _joined(texts: Sequence[list[int]], room: int, tokenizer: Tokenizer) -> list[int]:
    """Of a pair, the longer text loses its end first."""
    if len(texts) == 1:
        return [tokenizer.ids.bos, *texts[0][:room], tokenizer.ids.eos]
    (first, second), room = texts, room - tokenizer.pair_separators
    shorter = min(len(first), len(second), room // 2)
    lengths = (shorter, room - shorter) if len(first) <= len(second) else (room - shorter, shorter)
    return tokenizer.pair(first[: lengths[0]], second[: lengths[1]])


def _windows(words: Sequence[list[int]], labels: Sequence[float], room: int, tokenizer: Tokenizer) -> list[_Cut]:
    """Every word lies in one window, and is answered on its first piece that spells something.

    A bare word mark opens most Chinese words, but in English mostly punctuation, so its tag does not transfer. It is
    still trained, for those who read the first piece of each word.
    """
    ids, cuts = tokenizer.ids, list[_Cut]()
    for word, label in zip((word[:room] or [ids.unk] for word in words), labels, strict=True):
        if not cuts or len(cuts[-1].tokens) + len(word) > room + 1:
            cuts.append(_Cut([ids.bos], [], []))
        tokens, answers, others = cuts[-1]
        is_marked = len(word) > 1 and not tokenizer.spelling(word[0])
        answers.append((len(tokens) + is_marked, label))
        others += [(len(tokens), label)] * is_marked
        tokens += word
    return [cut._replace(tokens=[*cut.tokens, ids.eos]) for cut in cuts]
