"""Make a job's paths absolute, so that it means the same in every process and on every node."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xlm_platform.network.uris import SQLITE, absolute, url_escaped
from xlm_platform.settings.base import Checked, Files

_PATHS = (
    *("data.text", "data.valid", "data.parallel", "vocab.codes", "vocab.from", "model.from", "model.baselines"),
    *("task.data", "task.train", "task.dev", "task.test", "evaluate.retrieval", "evaluate.probe"),
    *("search.task", "search.space", "tracking.uri"),
)


def is_hub_name(name: str, base: Path) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not (base / name.partition("/")[0]).exists()


def with_absolute_paths(job: Checked, base: Callable[[str], Path]) -> Checked:
    """`base` gives the folder that a key's paths count from."""
    for key in _PATHS:
        name, _, leaf = key.partition(".")
        section, field = getattr(job, name, None), "origin" if leaf == "from" else leaf
        if section and (value := getattr(section, field, None)):
            job = job.model_copy(update={name: section.model_copy(update={field: _resolved(key, value, base(key))})})
    return job.model_copy(update={"storage": absolute(job.storage, base("storage"))})


def _resolved(key: str, value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_resolved(key, one, base) for one in value]
    if isinstance(value, Files):
        return value.model_copy(update={"path": absolute(value.path, base)})
    if key == "search.space":
        return _space_with_paths(value, base)
    if key == "tracking.uri":
        if not value.startswith(SQLITE):
            return value
        return SQLITE + absolute(value.removeprefix(SQLITE), Path(url_escaped(str(base))))
    return value if key.endswith((".from", ".baselines")) and is_hub_name(value, base) else absolute(value, base)


def _space_with_paths(value: Any, base: Path, key: str = "") -> Any:
    """`key` is the one that the value stands under, with its section if that was written around it."""
    if isinstance(value, dict):
        section = f"{key}." if any(path.startswith(f"{key}.") for path in _PATHS) else ""
        return {inner: _space_with_paths(own, base, f"{section}{inner}") for inner, own in value.items()}
    if isinstance(value, list):
        return [_space_with_paths(own, base, key) for own in value]
    is_path = key in (*_PATHS, "path") and isinstance(value, str)
    return absolute(value, base) if is_path and not is_hub_name(value, base) else value
