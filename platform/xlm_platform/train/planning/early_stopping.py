"""Stop a run when its validation loss no longer improves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xlm_platform.scores.validation import Scores, mean_of, watched_scores


@dataclass
class EarlyStopping:
    patience: int = 0  # The rounds without a new best after which the run stops. 0: it never does.
    names: Sequence[str] | None = None  # The languages or pairs that count. None: all of the main objective's.
    best: float = math.inf
    stale: int = 0  # The rounds since the best.

    def loss(self, scores: Scores) -> float | None:
        """Return the mean loss of the watched languages or pairs, or None if none has a score."""
        watched = watched_scores(scores, self.names)
        return mean_of(watched) if watched else None

    def update(self, scores: Scores, uses_patience: bool = True) -> bool:
        """Take note of a validation, and tell whether it is the best so far."""
        loss = self.loss(scores)
        if loss is None:
            return False
        if loss < self.best:
            self.best = loss
            self.stale = 0
            return True
        if uses_patience:
            self.stale += 1
        return False

    @property
    def patience_exhausted(self) -> bool:
        return 0 < self.patience <= self.stale
