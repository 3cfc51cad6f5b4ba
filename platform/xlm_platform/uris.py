"""Paths and URIs as text: making them absolute, and keeping their passwords out of what is shown or stored."""

import os
import re
from pathlib import Path
from typing import Any

SQLITE = "sqlite:///"


def is_uri(location: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", location) is not None


def absolute(location: str, base: Path) -> str:
    """A URI as it is; a local path, or a file:// URI, as an absolute path."""
    if location.startswith("file://"):
        from pyarrow import fs

        return fs.FileSystem.from_uri(location)[1]
    return location if is_uri(location) else os.path.normpath(base / Path(location).expanduser())


def without_secrets(text: str) -> str:
    """Drop `user:password@` from any URI in the text, and the value of an option such as `password=`."""
    bare = re.sub(r"(?<=://)(?:[^/@:\s]*:(?!\d+[/?])[^\s?\"']*|[^/?\s\"']*)@", "", text)
    return re.sub(r"(?i)([?&][\w-]*(?:password|secret|token|sig)[\w-]*=)[^&\s\"']+", r"\1", bare)


def scrubbed(value: Any) -> Any:
    """JSON values, `without_secrets` in each string."""
    if isinstance(value, dict):
        return {key: scrubbed(own) for key, own in value.items()}
    if isinstance(value, list):
        return [scrubbed(own) for own in value]
    return without_secrets(value) if isinstance(value, str) else value
