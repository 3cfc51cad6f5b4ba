"""Paths and URIs as text: making them absolute, and keeping their passwords out of what is shown or stored."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

SQLITE = "sqlite:///"

# Where a URI's credentials would begin. `Path` turns the two slashes of a URI into one.
_AFTER_SCHEME = re.compile(r"(://|\b(?:s3|gs|https?):/(?!/))")
_USER_AND_COLON = r"[^\s/?#:\[]*+:"
_CREDENTIALS = re.compile(
    rf"""
    {_USER_AND_COLON} \S*@                              # A password may hold anything, so the last @ ends it.
    | {_USER_AND_COLON} (?![\s\d"']) [^@\n]*+ \S*@      # One that cannot be a port may also hold spaces.
    | (?!anonymous@) [^\s/?"']*@                        # A token alone. gs://anonymous@BUCKET has none.
    """,
    re.VERBOSE,
)
_PORT_AND_PATH = re.compile(r"[\w.-]++:\d{1,5}/")
_OPTION_NAME = re.compile(r"([?&][\w-]++=)")
_SECRET_NAME = re.compile(r"password|passwd|pwd|secret|token(?!s)|(?<![a-z])sig|odbc_connect", re.IGNORECASE)
_OPTION_VALUE = re.compile(r"""[^&\s]*?(?=["'][,.:)\]}]{0,3}(?:\s|$)|[&\s]|$)""")  # Up to a closing quote.


def is_uri(location: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*://", location) is not None


def absolute(location: str, base: Path) -> str:
    """Make a local path or a file:// URI into an absolute path, counted from `base`. Other URIs stay as they are."""
    if location.startswith("file://"):
        from pyarrow import fs

        return fs.FileSystem.from_uri(location)[1]
    if is_uri(location):
        return location
    return os.path.normpath(base / Path(location).expanduser())


def url_escaped(path: str) -> str:
    """Escape the characters that have a meaning in a URL. SQLAlchemy and MLflow read even a plain path as one."""
    return path.replace("%", "%25").replace("?", "%3F").replace("#", "%23")


def without_secrets(text: str) -> str:
    """Drop `user:password@` from each URI in the text, and the value of an option such as `password=`.

    Users do not always escape a password, so where the text could be read in two ways, more is hidden. The time is
    linear in the length of the text.
    """
    start, *pieces = _AFTER_SCHEME.split(text)
    kept = [start]
    for separator, rest in zip(pieces[::2], pieces[1::2], strict=True):
        rest = _without_secret_options(rest)
        credentials = _credentials(kept[-1] + separator, rest)
        kept += [separator, rest.removeprefix(credentials)]
    return "".join(kept)


def with_escaped_password(uri: str) -> str:
    """Escape the password of a URI. A client would take a part of `p@ss` for the host, and name it in its error."""
    scheme, separator, rest = uri.partition("://")
    credentials = _credentials(scheme + separator, _without_secret_options(rest))
    user, _, password = credentials.removesuffix("@").partition(":")
    if not password or not rest.startswith(credentials):
        return uri
    return f"{scheme}://{user}:{quote(password, safe='%')}@{rest.removeprefix(credentials)}"


def _credentials(before: str, rest: str) -> str:
    """Return the `user:password@` that `rest` begins with, if any. `before` ends with the URI's scheme and slashes."""
    has_ports = before.endswith(("http://", "https://", "hdfs://"))
    if has_ports and _PORT_AND_PATH.match(rest):  # As in http://host:5000/sr@latin.
        return ""
    match = _CREDENTIALS.match(rest)
    return match[0] if match else ""


def _without_secret_options(text: str) -> str:
    start, *pieces = _OPTION_NAME.split(text)
    kept = [start]
    for name, rest in zip(pieces[::2], pieces[1::2], strict=True):
        if _SECRET_NAME.search(name):
            rest = _OPTION_VALUE.sub("", rest, count=1)
        kept += [name, rest]
    return "".join(kept)


def scrubbed(value: Any) -> Any:
    """Apply `without_secrets` to each string in a JSON value."""
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value
