"""Which validation loss counts as a run's own, and early stopping on it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from xlm_platform.scores.sampling import differences_by_part, margin_of
from xlm_platform.train.events import Score, Scores, main_scores, mean_of

# Transfer goes on improving after the loss has levelled off, as XLM-R found. So a rise below this is no overfitting.
LEAST_OVERFIT_NATS = 0.05


@dataclass
class Watch:
    patience: int = 0  # The rounds without a new best after which the run stops. 0: it never does.
    names: Sequence[str] | None = None  # The languages or pairs that count. None: all of the main objective's.
    best: float = math.inf
    stale: int = 0

    def counted(self, scores: Scores) -> dict[str, Score]:
        """Pick the scores that count, each from the first objective that has its language or pair."""
        if not self.names:
            return main_scores(scores)
        first = {name: score for of_objective in reversed(scores.values()) for name, score in of_objective.items()}
        return {name: first[name] for name in self.names if name in first}

    def loss(self, scores: Scores) -> float | None:
        counted = self.counted(scores)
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

    def is_clearly_worse(self, later: Scores, best: Scores) -> bool:
        """Tell whether the loss has risen by more than the choice of held-out text could explain."""
        later_parts = {name: score.parts for name, score in self.counted(later).items()}
        best_parts = {name: score.parts for name, score in self.counted(best).items()}
        rises = differences_by_part(later_parts, best_parts)
        if not rises or (rise := statistics.fmean(rises)) < LEAST_OVERFIT_NATS:
            return False
        return rise > margin_of(rises)
