"""What a run tells the outside. Steps here count the updates that are done."""

from dataclasses import dataclass, field

from xlm_platform.scores.sampling import Sample
from xlm_platform.scores.validation import Scores


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class Busy:
    """Work between two steps, which is shown if it lasts."""

    doing: str


@dataclass(frozen=True)
class Progress:
    """Means since the last report, but for `tokens_per_second_overall`, which covers this launch."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens_per_second: float
    tokens_per_second_overall: float
    losses: dict[str, float]  # Of each objective that had a step.
    speed: dict[str, float] = field(default_factory=dict)  # On rank 0: the shares of its time, MFU and memory.


@dataclass(frozen=True)
class Validated:
    step: int
    scores: Scores


@dataclass(frozen=True)
class Measured:
    step: int
    measures: dict[str, dict[str, float]]  # By measure and language.
    before: bool = False  # Of model.from as it was, before its vocabulary changed.

    @property
    def title(self) -> str:
        return "model.from" if self.before else f"step {self.step:,}"


@dataclass(frozen=True)
class Sampled:
    """The text behind the `Measured` that comes next. A search weighs its verdict with it."""

    samples: dict[str, dict[str, Sample]]  # By measure and language.


@dataclass(frozen=True)
class Saved:
    step: int
    checkpoint: str


Event = Notice | Busy | Progress | Validated | Sampled | Measured | Saved
