"""The schema of a job file's `search` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, StrictInt, Tag, model_validator

from xlm_platform.settings.fields import NOT_EMPTY, Codes, Count, Positive, Section, Text
from xlm_platform.settings.roles import Role, setting


class Range(Section):
    """A range of values. They are whole numbers if both ends are written so and `max` is above 1."""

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
        """Return the value that lies that share of the way from min to max."""
        if self.log:
            return self.rounded(self.min * (self.max / self.min) ** share)
        return self.rounded(self.min + share * (self.max - self.min))

    def rounded(self, value: float) -> float:
        """Round to a whole number, or to three digits within the range."""
        if self.whole:
            return round(value)
        return min(self.max, max(self.min, float(f"{value:.3g}")))


_AXIS = Discriminator(lambda value: "[range]" if isinstance(value, dict | Range) else "[list]")
Axis = Annotated[Annotated[list[Any], NOT_EMPTY, Tag("[list]")] | Annotated[Range, Tag("[range]")], _AXIS]


_MAY_CHANGE = Role.FREE | Role.SHARED
_DECIDES_SCORES = Role.FREE | Role.SHARED | Role.FIXED_IN_SEARCH


class Search(Section):
    space: dict[Text, Axis] = setting(
        {}, _MAY_CHANGE | Role.PATH, "The settings to search, each with a list or a range."
    )
    method: Literal["grid", "random", "optuna"] | None = setting(
        None,
        _MAY_CHANGE,
        "`grid`, `random` or `optuna`.",
        "`grid`, or `random` if there is a range or `trials` cannot cover the grid",
    )
    trials: Annotated[Count, Field(le=10_000)] | None = setting(
        None, _MAY_CHANGE, "The budget in points, each of which gets all the seeds.", "the whole grid, else 20"
    )
    seconds: Positive | None = setting(None, _MAY_CHANGE, "The budget in time. Points that have begun are finished.")
    seeds: Annotated[Count, Field(le=100)] = setting(1, _MAY_CHANGE, "Trials at each point.")
    asha: bool = setting(
        False, _DECIDES_SCORES, "Let only the best third of the points go on at ⅛, ¼ and ½ of their steps."
    )
    equal: Literal["tokens", "flops", "time"] = setting(
        "tokens",
        _DECIDES_SCORES,
        "`tokens` or `flops`: each trial gets what the job's own settings would use. Or `time`.",
    )
    trial_seconds: Positive | None = setting(None, _DECIDES_SCORES, "What each trial gets under `equal: time`.")
    score: Literal["bits_per_byte", "retrieval", "probe", "task", "loss"] = setting(
        "bits_per_byte",
        _DECIDES_SCORES,
        "`bits_per_byte`, `loss` or `task`; or `retrieval` or `probe`, on the data in the `evaluate` section.",
    )
    task: Text | None = setting(None, _MAY_CHANGE | Role.PATH, "The fine-tuning job for `score: task`.")
    high: Codes = setting(None, _MAY_CHANGE, "The high-resource languages.", "the largest third")
    low: Codes = setting(None, _MAY_CHANGE, "The low-resource languages.", "the smallest third")
    scale: Text | None = setting(None, _MAY_CHANGE, "Which of `scales` is laid over the file.")
    scales: dict[Text, dict[Text, Any]] = setting({}, _MAY_CHANGE, "Named sets of settings.")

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
