"""Which validation loss counts as a run's own, and early stopping on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xlm_platform.train.events import Scores, main_scores, mean_of


@dataclass
class Watch:
    patience: int = 0  # The rounds without a new best after which the run stops. 0: it never does.
    names: Sequence[str] | None = None  # The languages or pairs that count. None: all of the main objective's.
    best: float = math.inf
    stale: int = 0

    def loss(self, scores: Scores) -> float | None:
        first = {name: score for own in reversed(scores.values()) for name, score in own.items()}
        counted = {name: first[name] for name in self.names if name in first} if self.names else main_scores(scores)
        return mean_of(counted) if counted else None

    def see(self, scores: Scores) -> bool:
        """Whether these are the best so far."""
        if (loss := self.loss(scores)) is None:
            return False
        improved = loss < self.best
        self.best, self.stale = min(self.best, loss), 0 if improved else self.stale + 1
        return improved

    @property
    def spent(self) -> bool:
        return 0 < self.patience <= self.stale
