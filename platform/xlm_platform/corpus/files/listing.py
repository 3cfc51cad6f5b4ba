"""The files that a path, a folder or a glob stands for."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyarrow import fs

from xlm_models.errors import UserError
from xlm_platform.corpus.files.hub import HUB, fetched
from xlm_platform.storage.location import Location


@dataclass(frozen=True)
class Listed:
    location: Location
    size: int
    modified: int
    folders: tuple[str, ...] = ()  # Between what the user wrote out and the file.
    matched: bool = True  # By the path or the glob itself, not by lying in a folder that is.
    named: bool = False  # Outright.

    @property
    def above(self) -> str:
        """The name of the last folder that the user wrote out."""
        return self.location.path.split("/")[-len(self.folders) - 2]

    @functools.cached_property
    def stamp(self) -> tuple[str, int, int, str]:
        """What a file is recognised by once its content has been hashed."""
        return self.location.name, self.size, self.modified, _revision(self.location)

    def check_exists(self) -> None:
        if self.size < 0:
            raise UserError(f"{self.location} is a link to nothing. Mend it or remove it.")


def list_files(path: str, key: str) -> list[Listed]:
    """List a file, or the files of a folder or a glob to any depth, but no hidden ones. `key` is for messages."""
    if path.startswith(HUB):
        path = fetched(path)
    root = Location.of(path)
    if root.exists() and not root.is_folder():
        return [_listed(root, root.info(), named=True)]
    root, matches = (root, [root]) if root.exists() else _glob_matches(path)
    if not matches:
        raise UserError(
            f"{key} points at {Location.of(path)}, which does not exist. Paths in a job file count from it."
        )
    found = {}
    for match in matches:
        is_folder = match.is_folder()
        for info in _walk(match) if is_folder else [match.info()]:
            *folders, name = info.path.removeprefix(root.path).strip("/").split("/")
            is_hidden = any(part[0] in ".~" for part in (*folders, name))
            if info.type != fs.FileType.Directory and not is_hidden:
                location = root / "/".join([*folders, name])
                found[info.path] = _listed(location, info, tuple(folders), matched=not is_folder)
    return [found[name] for name in sorted(found)]


def _glob_matches(path: str) -> tuple[Location, list[Location]]:
    """Return the folder in which a glob's pattern begins, and what the pattern matches."""
    glob = re.fullmatch(r"(?P<folder>[^*?\[]*)/(?P<pattern>[^/]*[*?\[].*)", path)
    if not glob:
        return Location.of(path), []
    root = Location.of(glob["folder"] or "/")
    return root, list(_glob(root, glob["pattern"].strip("/").split("/")))


def _revision(file: Location) -> str:
    """Return what changes with every write. An archive can set a file's time of modification, and cannot set this."""
    if file.is_local:
        return str(Path(file.path).stat().st_ctime_ns)
    with file.open() as opened:
        metadata = opened.metadata()
    return (metadata.get("ETag") or metadata.get("etag") or metadata.get("generation") or b"").decode()


def _walk(folder: Location) -> list[fs.FileInfo]:
    """List all below a folder. pyarrow's own search would pass over a link to nothing in silence."""
    if not folder.is_local:
        return folder.filesystem.get_file_info(fs.FileSelector(folder.path, recursive=True))
    paths = []
    for parent, folders, names in os.walk(folder.path, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [f"{parent}/{name}" for name in names]
    return folder.filesystem.get_file_info(paths)


def _raise(error: OSError) -> None:
    raise error


def _listed(location: Location, info: fs.FileInfo, folders: tuple[str, ...] = (), **how: bool) -> Listed:
    size = -1 if info.type == fs.FileType.NotFound else info.size
    return Listed(location, size or 0, info.mtime_ns or 0, folders, **how)


def _glob(folder: Location, parts: list[str]) -> Iterator[Location]:
    if not parts:
        yield folder
    elif folder.is_folder():
        if (folder / parts[0]).exists():  # Also a name that only looks like a pattern, such as "data [old]".
            yield from _glob(folder / parts[0], parts[1:])
            return
        if parts[0] == "**":
            yield from _glob(folder, parts[1:])
        for child in folder.children():
            if not child.base_name.startswith(".") and fnmatch.fnmatchcase(child.base_name, parts[0]):
                yield from _glob(child, parts if parts[0] == "**" else parts[1:])
