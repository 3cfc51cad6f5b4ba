"""ASHA: only the best third of the points that have reached a rung go on from it.

Trials decide this themselves, from the records. Ray Tune's scheduler would end them from outside, which leaks the
workers of a Ray Train run, and it would forget its rungs when the search is killed.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from xlm_platform.search.records import Trial

EIGHTHS = 8
RUNGS = (1, 2, 4)  # In eighths of a trial's steps.


def falls_behind(trial: Trial, rung: int, stored: Sequence[Trial], sign: int) -> bool:
    """Tell whether a trial stops at this rung. All the seeds of a point share one fate."""
    trials = list({other.name: other for other in [*stored, trial]}.values())
    siblings = [other for other in trials if other.point == trial.point and other.seed != trial.seed]
    for sibling in siblings:
        if sibling.status == "finished" or max(sibling.rungs, default=0) > rung:
            return False
        if sibling.status == "stopped":
            return True
    means = _means_by_point(trials, rung, sign)
    better_points = sum(mean < means[trial.point] for mean in means.values())
    return better_points >= math.ceil(len(means) / 3)


def _means_by_point(trials: Sequence[Trial], rung: int, sign: int) -> dict[str, float]:
    """Return the mean score of each point that has reached the rung. Lower is better."""
    scores = defaultdict(list)
    for trial in trials:
        if rung in trial.rungs:
            scores[trial.point].append(sign * trial.rungs[rung])
    return {point: statistics.fmean(of_seeds) for point, of_seeds in scores.items()}
