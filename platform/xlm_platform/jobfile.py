"""Read a job file and its overrides, and put what is wrong with them into plain words."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from xlm_models.errors import UserError
from xlm_platform.editor_schema import editor_schema
from xlm_platform.job import BaseJob, Bitext, Files, Job, Source
from xlm_platform.schema import Section
from xlm_platform.storage import SQLITE, absolute
from xlm_platform.task_job import FinetuneJob

Checked = TypeVar("Checked", bound=BaseJob)

_HERE = Path(__file__).parent
TEMPLATES = _HERE / "jobs" if (_HERE / "jobs").is_dir() else _HERE.parents[1] / "jobs"  # In a wheel, or a checkout.
_PATHS = (
    *("data.text", "data.valid", "data.parallel", "vocab.codes", "vocab.from", "model.from", "model.baselines"),
    *("task.data", "task.train", "task.dev", "task.test", "evaluate.retrieval", "evaluate.probe"),
    *("search.task", "search.space", "tracking.uri"),
)


class UnknownSetting(UserError):
    """A key that no job has, as against a value that does not fit."""


class _DatesAreText(SafeConstructor):
    """So that `name: 2027-01-02` is a name."""


_DatesAreText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_job(job: str | Path | Mapping[str, Any] | Job, overrides: Sequence[str] = ()) -> Job:
    return load(Job, job, overrides)


def load_either(path: str | Path) -> BaseJob:
    return load(_kind_of(Path(path)), path)


def _kind_of(path: Path) -> type[BaseJob]:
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
    folder = Path.cwd()
    settings: dict[str, Any]
    if isinstance(job, str | Path):
        path = Path(job).expanduser()
        settings, folder = {"name": path.stem} | _read(path), path.absolute().parent
    else:
        settings = job.model_dump(exclude_unset=True) if isinstance(job, BaseJob) else dict(job)
    given: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not a setting. Write key=value, as in train.steps=50.")
        for dotted, leaf in _leaves(schema, key, _parse(value, override)):
            given.pop(dotted, None)
            given[dotted] = leaf
    search = _with_all(settings, given).get("search")
    if isinstance(search, dict) and (isinstance(job, str | Path) or "search.scale" in given):
        with suppress(KeyError, TypeError, AttributeError):  # The schema says what is wrong.
            settings = _with_all(settings, search["scales"][search["scale"]])
    settings, overridden = _with_all(settings, given), set(given)
    if schema is Job and "task" in settings:
        raise UserError("This job has a task section, so it is one for `xlm finetune`.")
    required: dict[str, Any] = {name: {} for name, field in schema.model_fields.items() if field.is_required()}
    try:
        checked = schema.model_validate(required | {key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        kind = UnknownSetting if any(one["type"] == "extra_forbidden" for one in error.errors()) else UserError
        raise kind("\n".join(_explain(schema, one) for one in error.errors())) from None

    return (
        _with_absolute_paths(checked, lambda key: Path.cwd() if key in overridden else folder) if resolve else checked
    )


def is_hub_name(name: str, base: Path) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not (base / name.partition("/")[0]).exists()


def _with_absolute_paths(job: Checked, base: Callable[[str], Path]) -> Checked:
    def resolved(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolved(key, one) for one in value]
        if key == "search.space":  # Values of keys that are paths count from where the space was written.
            return _space_with_paths(value, base(key))
        if isinstance(value, Files):
            return value.model_copy(update={"path": absolute(value.path, base(key))})
        if key == "tracking.uri":
            return SQLITE + absolute(value.removeprefix(SQLITE), base(key)) if value.startswith(SQLITE) else value
        return (
            value
            if key.endswith((".from", ".baselines")) and is_hub_name(value, base(key))
            else absolute(value, base(key))
        )

    for key in _PATHS:
        name, _, leaf = key.partition(".")
        section, field = getattr(job, name, None), "origin" if leaf == "from" else leaf
        if section and (value := getattr(section, field, None)):
            job = job.model_copy(update={name: section.model_copy(update={field: resolved(key, value)})})
    return job.model_copy(update={"storage": absolute(job.storage, base("storage"))})


def _space_with_paths(value: Any, base: Path, is_path: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _space_with_paths(own, base, key in (*_PATHS, "path")) for key, own in value.items()}
    if isinstance(value, list):
        return [_space_with_paths(own, base, is_path) for own in value]
    return absolute(value, base) if is_path and isinstance(value, str) and not is_hub_name(value, base) else value


def write_template(template: str, target: Path) -> None:
    names = sorted(path.stem for path in TEMPLATES.glob("*.yaml"))
    if template not in names:
        raise UserError(f"There is no template {template!r}. Choose from: {', '.join(names)}.")
    if target.exists():
        raise UserError(f"{target} exists already. Move it, or name another file with --output.")
    kind = _kind_of(source := TEMPLATES / f"{template}.yaml")
    schema = target.with_name(f".xlm-{'finetune' if kind is FinetuneJob else 'job'}.schema.json")
    target.write_bytes(f"# yaml-language-server: $schema=./{schema.name}\n".encode() + source.read_bytes())
    schema.write_text(json.dumps(editor_schema(kind), indent=1))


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


def _sections(schema: type[BaseJob]) -> dict[str, type[Section]]:
    kinds = {name: field.annotation for name, field in schema.model_fields.items()}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Section)}


def _keys(kind: type[Section]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]


def _leaves(schema: type[BaseJob], key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """`model={layers: 2}` sets model.layers and leaves the rest of that section alone."""
    if key in _sections(schema) and isinstance(value, dict):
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


def _explain(schema: type[BaseJob], error: Mapping[str, Any]) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str) and not part.startswith("["))
    if error["type"] == "extra_forbidden":
        known = [
            *schema.model_fields,
            *(f"{name}.{field}" for name, kind in _sections(schema).items() for field in _keys(kind)),
        ]
        lists: dict[str, type[Section]] = {"data.text": Source, "data.valid": Source, "data.parallel": Bitext}
        known += [f"{name}.{field}" for name, kind in lists.items() if key.startswith(name) for field in _keys(kind)]
        same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        return f"Unknown setting {key}. Did you mean {difflib.get_close_matches(key, same_leaf or known, 1, 0)[0]}?"
    if error["type"] == "missing":
        hint = (
            "Point data.text at a folder of files named like en.txt."
            if key == "data.text"
            else "`xlm init` writes examples."
        )
        return f"{key} is required. {hint}"
    if error["type"] == "model_type":
        example = next(name for name in _keys(_sections(schema)[key]) if name != "from")
        return f"{key} should hold settings, such as {key}.{example}, but is {error['input']!r}."
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(error["input"], dict) and error["type"] == "value_error" and "." not in key:
        return f"Settings conflict: {message}."
    return f"{key} is {error['input']!r}, but {message[0].lower()}{message[1:]}."
