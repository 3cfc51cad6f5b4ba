"""Read a job file, and lay its scale and its overrides over it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from xlm_models.errors import UserError
from xlm_platform.settings.common import BaseJob, Checked
from xlm_platform.settings.finetuning import FinetuneJob
from xlm_platform.settings.mistakes import explained
from xlm_platform.settings.paths import with_absolute_paths
from xlm_platform.settings.pretraining import Job


class _DatesAreText(SafeConstructor):
    """So that `name: 2027-01-02` is a name."""


_DatesAreText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_job(job: str | Path | Mapping[str, Any] | Job, overrides: Sequence[str] = ()) -> Job:
    return load(Job, job, overrides)


def load_either(path: str | Path) -> BaseJob:
    return load(kind_of(Path(path)), path)


def kind_of(path: Path) -> type[BaseJob]:
    return FinetuneJob if "task" in _read(path) else Job


def load(
    schema: type[Checked],
    job: str | Path | Mapping[str, Any] | Checked,
    overrides: Sequence[str] = (),
    resolve: bool = True,
) -> Checked:
    """A checked job from a YAML file, a mapping or a job, with `key=value` overrides on top.

    `resolve` makes paths absolute, from the file that holds them, and otherwise from the working directory.
    """
    if isinstance(job, str | Path):
        path = Path(job).expanduser()
        settings, folder = {"name": path.stem} | _read(path), path.absolute().parent
    else:
        settings, folder = job.model_dump(exclude_unset=True) if isinstance(job, BaseJob) else dict(job), Path.cwd()
    given = _overridden(schema, overrides)
    if isinstance(job, str | Path) or "search.scale" in given:  # Otherwise it has been laid over already.
        settings = _with_scale(settings, _with_all(settings, given).get("search"))
    checked = _checked(schema, _with_all(settings, given))
    return with_absolute_paths(checked, lambda key: Path.cwd() if key in given else folder) if resolve else checked


def _overridden(schema: type[BaseJob], overrides: Sequence[str]) -> dict[str, Any]:
    """By dotted key, in the order in which they were last given."""
    given: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not a setting. Write key=value, as in train.steps=50.")
        for dotted, leaf in _leaves(schema, key, _parse(value, override)):
            given.pop(dotted, None)
            given[dotted] = leaf
    return given


def _with_scale(settings: dict[str, Any], search: Any) -> dict[str, Any]:
    with suppress(KeyError, TypeError, AttributeError):  # The schema says what is wrong.
        return _with_all(settings, search["scales"][search["scale"]])
    return settings


def _checked(schema: type[Checked], settings: dict[str, Any]) -> Checked:
    if schema is Job and "task" in settings:
        raise UserError("This job has a task section, so it is one for `xlm finetune`.")
    required: dict[str, Any] = {name: {} for name, field in schema.model_fields.items() if field.is_required()}
    try:
        return schema.model_validate(required | {key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        raise explained(schema, error) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read the job file {path}: {error.strerror}. `xlm init` writes one.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings. It needs at least `data: {{text: FOLDER}}`.")
    return settings


def _parse(text: str | bytes, where: str) -> Any:
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2, where `no` is Norwegian and 1e-4 is a number.
    yaml.Constructor = _DatesAreText
    try:
        return yaml.load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}.") from None


def _leaves(schema: type[BaseJob], key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`model={layers: 2}` sets model.layers and leaves the rest of that section alone."""
    if key in schema.sections() and isinstance(value, dict):
        yield from ((f"{key}.{inner}", leaf) for inner, leaf in value.items())
    else:
        yield key, value


def _with_all(settings: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    for dotted, value in values.items():
        settings = _with(settings, dotted.split("."), value)
    return settings


def _with(settings: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    section = settings if isinstance(settings, dict) else {}
    return section | {keys[0]: _with(section.get(keys[0]), keys[1:], value)}
