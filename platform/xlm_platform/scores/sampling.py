"""How much a score owes to the text that it happened to be taken on.

A score is also taken on each of ten parts of its text. Two models that were scored on the same parts are compared part
by part, so that what makes a part hard for both does not count as noise.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

PARTS = 10


@dataclass(frozen=True)
class Sample:
    """A sample describes the text behind one language's score."""

    size: int  # In spans, sentences, examples or masked tokens.
    parts: list[float] = field(default_factory=list)  # Each part's score. Fewer than PARTS items give none.


def parts_of(count: int) -> list[slice]:
    """Cut so many items into PARTS runs of neighbours, or into none if there are too few."""
    if count < PARTS:
        return []
    return [slice(part * count // PARTS, (part + 1) * count // PARTS) for part in range(PARTS)]


def sample_of(count: int, score: Callable[[slice], float]) -> Sample:
    """Describe a text of `count` items, of which `score` can score any slice."""
    return Sample(count, [score(part) for part in parts_of(count)])


def mean_sample(samples: Sequence[Sample | None]) -> Sample:
    """Average the parts that several seeds got on one text. If one of them has none, neither has the result."""
    known = [sample or Sample(0) for sample in samples]
    by_part = zip(*(sample.parts for sample in known), strict=False)
    return Sample(max(sample.size for sample in known), [statistics.fmean(scores) for scores in by_part])


def differences_by_part(first: Mapping[str, Sequence[float]], second: Mapping[str, Sequence[float]]) -> list[float]:
    """Subtract the second model's parts from the first's, and average each part over the languages that have parts."""
    codes = [code for code, parts in first.items() if parts and second.get(code)]
    if not codes:
        return []
    return [statistics.fmean(first[code][part] - second[code][part] for code in codes) for part in range(PARTS)]


def margin_of(differences: Sequence[float]) -> float:
    """Return half the width of the 95% interval around the mean of these differences."""
    return t_quantile(len(differences) - 1) * statistics.stdev(differences) / len(differences) ** 0.5


def t_quantile(degrees_of_freedom: int) -> float:
    """Return the factor on a standard error that gives a 95% interval."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))
