"""Put what pydantic finds wrong with a job into plain words."""

import difflib
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import ValidationError

from xlm_models.errors import UserError
from xlm_platform.output.quoting import quoted, shown
from xlm_platform.settings.base import BaseJob
from xlm_platform.settings.fields import Section

_MOST_SENTENCES = 10


class UnknownSetting(UserError):
    """A key that no job has, as against a value that does not fit."""


def explained(schema: type[BaseJob], error: ValidationError) -> UserError:
    """Return an error with a sentence for each of the first mistakes."""
    mistakes = error.errors()
    sentences = [_sentence(schema, mistake) for mistake in mistakes[:_MOST_SENTENCES]]
    if len(mistakes) > _MOST_SENTENCES:
        sentences.append(f"There are {len(mistakes) - _MOST_SENTENCES:,} more mistakes.")
    kind = UnknownSetting if any(mistake["type"] == "extra_forbidden" for mistake in mistakes) else UserError
    return kind("\n".join(sentences))


def _sentence(schema: type[BaseJob], error: Mapping[str, Any]) -> str:
    key = shown(".".join(part for part in error["loc"] if isinstance(part, str) and not part.startswith("[")))
    match error["type"]:
        case "extra_forbidden":
            return f"Unknown setting {key}. Did you mean {_nearest(schema, key)}?"
        case "missing" if key == "data.text":
            return "data.text is required. Point data.text at a folder of files named like en.txt."
        case "missing":
            return f"{key} is required. `xlm init` writes examples."
        case "model_type" if key not in schema.sections():
            return f"{key} should be a mapping in braces, but is {quoted(error['input'])}."
        case "model_type":
            example = next(name for name in schema.sections()[key].written_keys() if name != "from")
            return f"{key} should hold settings, such as {key}.{example}, but is {quoted(error['input'])}."
    message = shown(error["msg"].removeprefix("Value error, ").removeprefix("Input "))
    if isinstance(error["input"], dict) and error["type"] == "value_error" and "." not in key:
        return f"Settings conflict: {message}."
    return f"{key} is {quoted(error['input'])}, but {message[0].lower()}{message[1:]}."


def _inner_keys(annotation: Any) -> list[str]:
    sections = [kind for kind in get_args(annotation) if isinstance(kind, type) and issubclass(kind, Section)]
    return [key for section in sections for key in section.written_keys()]


def _nearest(schema: type[BaseJob], key: str) -> str:
    """Return the setting with the same name in another section, or else the one that is most alike."""
    known = [*schema.sections(), *schema.settings()]
    for name, field in schema.settings().items():
        if key.startswith(name):  # Its items may have keys of their own, as the files of data.text do.
            known += [f"{name}.{inner}" for inner in _inner_keys(field.annotation)]
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return difflib.get_close_matches(key, same_leaf or known, 1, 0)[0]
