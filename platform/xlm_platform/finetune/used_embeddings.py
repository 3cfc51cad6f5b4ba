"""Train only the embedding rows that a task's text uses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from xlm_models.encoder import Encoder
from xlm_models.tasks import TaskModel
from xlm_platform.finetune.batches import Row

_TABLE = "encoder.embeddings.tokens"


class UsedEmbeddings:
    """Leaves only the embedding rows of the training set in the model. With no decay, the others would never move."""

    def __init__(self, model: TaskModel, rows: Sequence[Row], pad: int) -> None:
        self.new_ids = None
        if isinstance(model.encoder, Encoder):
            self.embeddings = model.encoder.embeddings
            used = np.unique(np.concatenate([[pad], *(row.tokens for row in rows)]))
            self.table = self.embeddings.tokens.data
            self.used = torch.tensor(used, device=model.device)
            self.embeddings.tokens = nn.Parameter(self.table[self.used])
            self.new_ids = np.searchsorted(used, np.arange(len(self.table)))

    def narrowed(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights of a whole model with only the used rows, as the model in training has them."""
        if self.new_ids is None:
            return weights
        return weights | {_TABLE: weights[_TABLE][self.used.cpu()]}

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Within the block, the model has its whole table, with the rows that have been trained."""
        if self.new_ids is None:
            yield
            return
        trained = self.embeddings.tokens
        self.embeddings.tokens = nn.Parameter(self.table.index_copy_(0, self.used, trained.data), requires_grad=False)
        yield
        self.embeddings.tokens = trained
