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
    stale: int = 0

    def loss(self, scores: Scores) -> float | None:
        counted = watched_scores(scores, self.names)
        return mean_of(counted) if counted else None

    def see(self, scores: Scores, is_a_round: bool = True) -> bool:
        """Tell whether these are the best so far. Only a regular round uses up patience."""
        if (loss := self.loss(scores)) is None:
            return False
        if loss < self.best:
            self.best, self.stale = loss, 0
            return True
        self.stale += is_a_round
        return False

    @property
    def spent(self) -> bool:
        return 0 < self.patience <= self.stale
