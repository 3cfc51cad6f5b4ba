"""The schema of a job file's `search` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, StrictInt, Tag, model_validator

from xlm_platform.settings.fields import NOT_EMPTY, Codes, Count, Positive, Section, Text


class Range(Section):
    """Of whole numbers, if both ends are written so and it is more than 0 to 1."""

    min: StrictInt | float
    max: StrictInt | float
    log: bool = False

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.min >= self.max or (self.log and self.min <= 0):
            raise ValueError("should have a min below its max, and above 0 if it is log")
        return self

    @property
    def whole(self) -> bool:
        return isinstance(self.min, int) and isinstance(self.max, int) and self.max > 1

    def at(self, share: float) -> float:
        return self.rounded(
            self.min * (self.max / self.min) ** share if self.log else self.min + share * (self.max - self.min)
        )

    def rounded(self, value: float) -> float:
        return round(value) if self.whole else min(self.max, max(self.min, float(f"{value:.3g}")))


_AXIS = Discriminator(lambda value: "[range]" if isinstance(value, dict | Range) else "[list]")
Axis = Annotated[Annotated[list[Any], NOT_EMPTY, Tag("[list]")] | Annotated[Range, Tag("[range]")], _AXIS]


class Search(Section):
    space: dict[Text, Axis] = Field(default={})
    method: Literal["grid", "random", "optuna"] | None = None  # Default: a grid, if the budget covers one.
    trials: Annotated[Count, Field(le=10_000)] | None = None  # Points, each of which gets all the seeds.
    seconds: Positive | None = None
    seeds: Annotated[Count, Field(le=100)] = 1
    asha: bool = False
    equal: Literal["tokens", "flops", "time"] = "tokens"
    trial_seconds: Positive | None = None
    score: Literal["bits_per_byte", "retrieval", "probe", "task", "loss"] = "bits_per_byte"
    task: Text | None = None
    high: Codes = None
    low: Codes = None
    scale: Text | None = None  # Which of `scales` is laid over the file.
    scales: dict[Text, dict[Text, Any]] = Field(default={})

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if (self.equal == "time") != bool(self.trial_seconds):
            raise ValueError("search.equal=time and search.trial_seconds go together")
        if self.score == "task" and (self.asha or not self.task):
            raise ValueError(
                "search.score=task needs a fine-tuning job in search.task, and is too dear for search.asha"
            )
        if self.scale and self.scale not in self.scales:
            raise ValueError(
                f"search.scale should be one of search.scales: {', '.join(self.scales) or 'there are none'}"
            )
        return self
