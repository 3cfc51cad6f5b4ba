"""A search's report: one self-contained page, a CSV, and the winning job file."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from ruamel.yaml import YAML

from xlm_platform.network.uris import scrubbed
from xlm_platform.output.spreadsheet import as_csv
from xlm_platform.search import plots
from xlm_platform.search.ranking import Ranked, lead_of, ranked, verdict
from xlm_platform.search.records import Scoring, Trial
from xlm_platform.search.space import Space, job_at
from xlm_platform.settings.pretraining import Job

PAGE, TABLE, WINNER = "report.html", "trials.csv", "best.yaml"


def report_files(job: Job, space: Space, scoring: Scoring, trials: Sequence[Trial]) -> dict[str, bytes]:
    """Make the report's files, by their names. If no point finished, there is no winning job."""
    points = ranked(trials, scoring)
    table = _csv(space, scoring, trials)
    winner = _winning_job(job, points[0], trials) if points else ""
    axes = {name: plots.along_axis(name, axis, points, scoring) for name, axis in space.axes.items() if points}
    page = _template().render(
        job=job,
        scoring=scoring,
        equal="train.steps" not in space.keys or job.search.equal == "time",
        points=points,
        trials=trials,
        verdict=verdict(trials, scoring),
        axes=axes,
        cost=plots.against_cost(points, scoring) if points else None,
        shades=_shades(points, scoring),
        sizes=_sizes(trials),
        is_clear=len(points) > 1 and lead_of(trials, scoring).is_clear,
        winner=winner,
        table=table,
    )
    report = {PAGE: page.encode(), TABLE: table}
    if winner:
        report[WINNER] = winner.encode()
    return report


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"label": plots.label, "base64": lambda content: base64.b64encode(content).decode()}
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))


def _shades(points: Sequence[Ranked], scoring: Scoring) -> dict[str, list[float]]:
    """Shade each language from 0 at its best point to 1 at its worst, since languages' own levels do not compare."""
    if not points:
        return {}
    shades = {}
    for code in scoring.languages:
        values = [scoring.sign * point.languages[code] for point in points]
        spread = max(values) - min(values) or 1
        shades[code] = [(value - min(values)) / spread for value in values]
    return shades


def _winning_job(job: Job, best: Ranked, trials: Sequence[Trial]) -> str:
    settings = scrubbed(job_at(job, best.params).model_dump(mode="json", exclude_unset=True))
    steps = next(trial.planned_steps for trial in trials if trial.params == best.params)
    settings |= {"name": f"{job.name[:75]}-best", "train": settings.get("train", {}) | {"steps": steps}}
    text = io.StringIO()
    YAML().dump(settings, text)
    return "# The best point of the search. Raise train.steps for the real run.\n" + text.getvalue()


def _sizes(trials: Sequence[Trial]) -> dict[str, int]:
    """Return how much text each language was scored on. Trials of format 1 did not note it."""
    return {code: sample.size for trial in trials for code, sample in trial.samples.items()}


def _csv(space: Space, scoring: Scoring, trials: Sequence[Trial]) -> bytes:
    def cell(value: Any) -> Any:
        return value if value is None or isinstance(value, int | float) else plots.label(value)

    groups = ("all", "high", "low", "worst")
    facts = ("seed", "status", "steps", "parameters", "flops", "seconds", "reason")
    rows: list[list[Any]] = [[*space.axes, *groups, *facts, *scoring.languages]]
    for trial in trials:
        row = [trial.params.get(name) for name in space.axes]
        row += [trial.summary.get(group) for group in groups]
        row += [getattr(trial, name) for name in facts]
        row += [trial.languages.get(code) for code in scoring.languages]
        rows.append(row)
    return as_csv(map(cell, row) for row in rows).encode()
