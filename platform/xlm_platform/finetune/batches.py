"""A task's examples as the model's rows and batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.batch import IGNORED, Batch, padded
from xlm_models.config import EncoderConfig, Task
from xlm_models.task_inputs import task_windows
from xlm_models.tokenizers import Tokenizer
from xlm_platform.languages.codes import embedded_as
from xlm_platform.tasks.examples import Example

TASK = "task"  # The objective of a fine-tuning's batches.


@dataclass(frozen=True, slots=True)
class Row:
    example: int  # A long sentence to tag has several rows, one after another.
    tokens: np.ndarray
    positions: Sequence[int]
    labels: Sequence[float]
    answers: int  # So many of the first positions are scored. The others are only trained.
    language: int | None


def task_rows(
    examples: Sequence[Example], code: str, task: Task, tokenizer: Tokenizer, config: EncoderConfig, seq_len: int
) -> list[Row]:
    language = config.language_row(embedded_as(code, config.languages)) if config.languages else None
    index_of = {name: index for index, name in enumerate(task.labels)}
    texts = [example.texts for example in examples]
    rows = []
    for number, windows in enumerate(task_windows(texts, task.kind, tokenizer, min(seq_len, config.max_len))):
        names = examples[number].labels
        labels = (float(name) if task.kind == "regression" else index_of.get(name, IGNORED) for name in names)
        for window in windows:
            answers = [next(labels) for _ in window.answers]
            # A bare word mark is trained on its word's tag too, for those who read the first piece of each word.
            positions = (*window.answers, *(window.answers[index] - 1 for index in window.after_mark))
            targets = (*answers, *(answers[index] for index in window.after_mark))
            rows.append(Row(number, np.array(window.tokens, np.int32), positions, targets, len(answers), language))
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
        objective=TASK,
    )


def shuffled(rows: Sequence[Row], batch_size: int, seed: int) -> Iterator[list[Row]]:
    """Yield batches without end. They run on over the end of an epoch, so every worker always has its share."""
    rng = np.random.default_rng(seed)
    waiting: list[int] = []
    while True:
        waiting += rng.permutation(len(rows)).tolist()
        in_whole_batches = len(waiting) - len(waiting) % batch_size
        for start in range(0, in_whole_batches, batch_size):
            yield [rows[index] for index in waiting[start : start + batch_size]]
        del waiting[:in_whole_batches]
