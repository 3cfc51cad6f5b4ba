"""Which trial comes next: from a grid, at random, or from Optuna."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from xlm_models.errors import UserError
from xlm_platform.search.records import Trial, Trials
from xlm_platform.search.space import Point, Space
from xlm_platform.search_section import Range, Search

DEFAULT_POINTS = 20


class Proposals:
    """Every point gets every seed. Trials that have ended are not proposed again."""

    def __init__(self, space: Space, search: Search, trials: Trials, sign: int) -> None:
        self.space, self.search, self.trials, self.sign = space, search, trials, sign
        self.method = search.method or ("random" if space.has_ranges else "grid")
        if self.method == "grid" and space.has_ranges:
            raise UserError("A grid cannot take a range. List its values, or set search.method to random or optuna.")
        unbounded = space.size if self.method == "grid" or search.seconds else DEFAULT_POINTS
        self.most = min(space.size, search.trials or unbounded)
        self.deadline = time.monotonic() + (search.seconds or float("inf"))
        self.proposed: dict[str, Trial] = {}
        self._waiting: deque[Trial] = deque()
        source = {"grid": lambda: iter(space.grid()), "random": lambda: space.random(0), "optuna": self._from_optuna}
        self._points = itertools.islice(source[self.method](), int(min(self.most, 1 << 40)))

    def next(self) -> Trial | None:
        """Past the deadline no new point is begun."""
        while True:
            while self._waiting:
                if (trial := self.trials.get(self._waiting.popleft())).status == "running":
                    return trial
            if (point := next(self._points, None)) is None:
                return None
            seeds = [Trial(point, seed) for seed in range(self.search.seeds)]
            if time.monotonic() > self.deadline and self.trials.get(seeds[0]).status == "running":
                return None
            self._waiting += seeds
            self.proposed |= {trial.name: trial for trial in seeds}

    def _from_optuna(self) -> Iterator[Point]:
        """Stored points first. Each new one comes from a study rebuilt from the records, so nothing else is stored."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        kinds: Any = optuna.distributions
        distributions: dict[str, Any] = {
            name: (kinds.IntDistribution if axis.whole else kinds.FloatDistribution)(axis.min, axis.max, log=axis.log)
            if isinstance(axis, Range)
            else kinds.CategoricalDistribution(range(len(axis)))
            for name, axis in self.space.axes.items()
        }
        seen = {trial.point: trial.params for trial in self.trials.all() if self.space.holds(trial.params)}
        yield from list(seen.values())
        for number, spare in enumerate(self.space.random(0)):
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=number, n_startup_trials=5))
            ended = [trial for trial in self.trials.all() if trial.status != "running"]
            worst = max((self.sign * trial.score for trial in ended if trial.score is not None), default=0.0)
            for key, point in seen.items():  # One that failed or was stopped counts as the worst.
                if values := [
                    self.sign * (t.score or 0) if t.status == "finished" else worst for t in ended if t.point == key
                ]:
                    params = {
                        name: point[name] if isinstance(axis, Range) else axis.index(point[name])
                        for name, axis in self.space.axes.items()
                    }
                    study.add_trial(
                        optuna.trial.create_trial(
                            params=params, distributions=distributions, value=statistics.fmean(values)
                        )
                    )
            asked = study.ask(distributions).params
            point = {
                name: axis.rounded(asked[name]) if isinstance(axis, Range) else axis[asked[name]]
                for name, axis in self.space.axes.items()
            }
            for new in (own for own in (point, spare) if Trial(own, 0).point not in seen):
                seen[Trial(new, 0).point] = new
                yield new
                break
