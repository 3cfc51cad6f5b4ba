"""A folder on any filesystem that pyarrow knows, and versioned JSON records in it."""

import errno
import functools
import json
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs
from pydantic import TypeAdapter

from xlm_models.errors import UserError
from xlm_platform.uris import absolute, is_uri, without_secrets

FORMAT_VERSION = 2
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)  # Of a network disk.
Record = TypeVar("Record")


def patiently(attempt: Callable[[], Record], waits: Sequence[float] = (2, 5, 15, 30, 60, 120, 300)) -> Record:
    """Tries again for some minutes, since storage on a network may be away for a while."""
    for seconds in waits:
        with suppress(OSError):
            return attempt()
        time.sleep(seconds)
    return attempt()


@dataclass(frozen=True)
class Location:
    """A file or folder. `name` is what users call it: an absolute path or a URI."""

    filesystem: fs.FileSystem
    path: str
    name: str

    @classmethod
    def of(cls, location: str | Path) -> "Location":
        name = absolute(str(location), Path.cwd())
        if not is_uri(name):
            return cls(fs.LocalFileSystem(), name, name)
        try:
            filesystem, path = fs.FileSystem.from_uri(name)
        except (pa.ArrowException, OSError) as error:
            raise UserError(without_secrets(f"Cannot open {name}: {error}")) from None
        return cls(filesystem, path.rstrip("/"), without_secrets(name).rstrip("/"))

    def __truediv__(self, child: str) -> "Location":
        name, mark, options = (self.name, "", "") if self.is_local else self.name.partition("?")
        return Location(self.filesystem, f"{self.path}/{child}", f"{name.rstrip('/')}/{child}{mark}{options}")

    def __str__(self) -> str:
        return self.name

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def base_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        name, mark, options = (self.name, "", "") if self.is_local else self.name.partition("?")
        return Location(self.filesystem, self.path.rpartition("/")[0], f"{name.rpartition('/')[0]}{mark}{options}")

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def children(self) -> list["Location"]:
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return [self / name for name in sorted(info.base_name for info in found)]

    def make_folder(self) -> None:
        try:
            self.filesystem.create_dir(self.path)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self}: {error}. Set storage to a folder that you can write to."
            ) from None

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def write(self, content: bytes | pa.Buffer) -> None:
        """The file appears whole or not at all: by a rename on a disk, by nature on object storage."""
        if not self.is_local:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)
            return
        partial = Path(f"{self.path}.{uuid.uuid4().hex[:8]}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            if error.errno in _PASSING:
                raise
            raise StorageFault(
                f"Cannot write to {self}: {error.strerror}. Mend that, and run the command again."
            ) from None

    def remove(self) -> None:
        if self.is_folder():
            self.filesystem.delete_dir(self.path)
        elif self.exists():
            self.filesystem.delete_file(self.path)

    def move_to(self, target: "Location") -> None:
        """Rename a folder of files. Object storage has no folders, so there the files move one by one."""
        if self.is_local:
            self.filesystem.move(self.path, target.path)
            return
        for file in self.children():
            self.filesystem.move(file.path, (target / file.base_name).path)
        self.remove()

    def write_record(self, record: Any) -> None:
        """Store a dataclass as JSON, with the format's version."""
        fields = _adapter(type(record)).dump_python(record, mode="json")
        self.write(json.dumps({"version": FORMAT_VERSION} | fields, ensure_ascii=False).encode())

    def read_record(self, kind: type[Record]) -> Record | None:
        """None if there is no such file. Raises Damaged if it cannot be understood."""
        try:
            fields = self._read_json()
            if (version := fields.pop("version")) > FORMAT_VERSION:
                raise UserError(f"{self} has format {version}, from a newer release. Upgrade xlm-platform.")
            return _adapter(kind).validate_python(fields)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{self} is damaged. Restore it from a copy.") from None

    def _read_json(self) -> Any:
        """On object storage pyarrow asks for the size and then for so many bytes. A record that is replaced in
        between comes back cut off, so it is damaged only if it reads the same again."""
        earlier = None
        while (content := self.read()) != earlier:
            with suppress(ValueError):
                return json.loads(content)
            earlier = content
        return json.loads(content)


class StorageFault(UserError):
    """The storage is at fault, and not the job. Once it is mended, the same command goes on."""


class Damaged(StorageFault):
    """Something that was stored does not read back as it was written."""


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
