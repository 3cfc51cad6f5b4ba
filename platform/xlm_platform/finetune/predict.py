"""A task model's labels for some rows."""

import itertools
from collections.abc import Sequence

import torch
from torch import distributed

from xlm_models import hardware
from xlm_models.batch import IGNORED, in_groups
from xlm_models.step import Step, as_tensor
from xlm_models.tasks import TaskModel, task_loss
from xlm_platform.finetune.batches import Row, batch_of


@torch.no_grad()
def predict(step: Step, rows: Sequence[Row], pad: int, rank: int = 0, ranks: int = 1) -> tuple[float, list[list[str]]]:
    """The mean loss, and each example's labels. The ranks share the work, and all get the result."""
    model = step.model.eval()
    assert isinstance(model, TaskModel)
    task, found, loss = model.task, {}, 0.0
    for group in itertools.islice(in_groups([len(row.tokens) for row in rows], step.pass_tokens), rank, None, ranks):
        batch = batch_of([rows[index] for index in group], pad).map(lambda part: as_tensor(part).to(model.device))
        with hardware.autocast(model.device, step.precision):
            logits = model.logits(batch).float()
        loss += task_loss(task, logits, batch.labels).item()
        for index, answers in zip(group, model.answers(logits), strict=True):
            found[index] = [str(answer) for answer in answers[: rows[index].answers]]
    model.train()
    shares = [(loss, found)] * ranks
    if ranks > 1:
        distributed.all_gather_object(shares, (loss, found))
    labels: list[list[str]] = [[] for _ in range(rows[-1].example + 1)]
    for index, own in sorted(item for _, share in shares for item in share.items()):
        labels[rows[index].example] += own
    return sum(own for own, _ in shares) / max(1, sum(x != IGNORED for row in rows for x in row.labels)), labels
