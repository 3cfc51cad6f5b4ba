"""Prepared artifacts, each named by a hash of its inputs and settings, and complete or absent.

An artifact is a JSON record under its key. Bulk data goes first, and the record that points to it goes last, so an
interrupted attempt never shows. A bulk file is named by the checksum of its content. So its name verifies it, two
commands that prepare the same text write the same files, and a file that is made again takes the damaged one's place.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import pyarrow as pa
import xxhash
from pyarrow import fs

from xlm_platform.storage.layout import PREPARED
from xlm_platform.storage.location import Damaged, Location

RECORDS = "records"
_REQUESTS_AT_ONCE = 32
_BULK_PATH = re.compile(r"(?<![\w/])(?:text|tokens|counts|vocabularies)/(?:[a-z0-9]+-)?[0-9a-f]{32}[.\w]*")
_CHECKSUM_IN_NAME = re.compile(r"/xxh3-([0-9a-f]{32})\.")  # Format 1 has random names, and so no checksums.

Item = TypeVar("Item")
Record = TypeVar("Record")
Range = tuple[str, int, int]  # A file, a start and a size.


def key_of(*inputs: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


def bulk_paths(record: object) -> set[str]:
    """Return the bulk files and vocabulary folders that a record, or its JSON text, points to."""
    return set(_BULK_PATH.findall(str(record)))


class DamagedData(Damaged):
    """Some bulk files are missing, or do not hold what was written. `paths` count from the cache's root."""

    def __init__(self, root: str, paths: Collection[str]) -> None:
        super().__init__(root, paths)
        self.root = root
        self.paths = frozenset(paths)

    def __str__(self) -> str:
        others = f" and {len(self.paths) - 1:,} more files are" if len(self.paths) > 1 else " is"
        return f"In {self.root}, {min(self.paths)}{others} damaged or missing."


def damaged_among(items: Iterable[Item], read: Callable[[Item], object]) -> set[str]:
    """Read each item, and return the bulk files that turned out to be damaged."""
    damaged: set[str] = set()
    for item in items:
        try:
            read(item)
        except DamagedData as damage:
            damaged |= damage.paths
    return damaged


@dataclass(frozen=True)
class Cache:
    root: Location
    damaged: frozenset[str] = frozenset()  # A record that points to one of these counts as absent.

    @classmethod
    def under(cls, storage: Location) -> "Cache":
        return cls(storage / PREPARED)

    def without(self, damaged: Collection[str]) -> "Cache":
        """Return a view in which whatever points to these bulk files has to be made again."""
        return replace(self, damaged=self.damaged.union(damaged))

    def get(self, kind: type[Record], key: str) -> Record | None:
        try:
            record = (self._folder(kind) / f"{key}.json").read_record(kind)
        except Damaged:
            return None  # It can be made again.
        return None if self.damaged and self.damaged & bulk_paths(record) else record

    def all(self, kind: type[Record]) -> dict[str, Record]:
        """Read every record of a kind, by its key."""
        names = [file.base_name for file in self._folder(kind).children()]
        keys = [name.removesuffix(".json") for name in names if name.endswith(".json")]
        records = self.at_once(lambda key: self.get(kind, key), keys)
        return {key: record for key, record in zip(keys, records, strict=True) if record}

    def put(self, key: str, record: Record) -> Record:
        (self._folder(type(record)) / f"{key}.json").write_record(record)
        return record

    def write(self, folder: str, suffix: str, content: bytes | pa.Buffer) -> str:
        """Store a file that is read whole. The path that comes back counts from the root, so storage can be moved."""
        path = f"{folder}/xxh3-{xxhash.xxh3_128_hexdigest(content)}{suffix}"
        (self.root / path).write(content)
        return path

    def read(self, path: str) -> bytes:
        """Read a whole file, and verify it if its name holds a checksum."""
        with self._open(path) as file:
            content = file.read()
        checksum = _CHECKSUM_IN_NAME.search(path)
        if checksum and checksum[1] != xxhash.xxh3_128_hexdigest(content):
            raise self.damage(path)
        return content

    def read_ranges(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        """Read ranges of bytes as they are stored. A file that ends before one of its ranges does is damaged."""
        if not self.root.is_local:
            yield from self.at_once(lambda one: b"".join(self._read_in_file(one[0], [one])), ranges)
            return
        for path, in_file in groupby(ranges, itemgetter(0)):
            yield from self._read_in_file(path, in_file)

    def sizes(self, folder: str = "") -> dict[str, int]:
        """List the bytes of every file below a folder, by its path from the root."""
        listed = self.root.filesystem.get_file_info(
            fs.FileSelector(f"{self.root.path}/{folder}".rstrip("/"), recursive=True, allow_not_found=True)
        )
        return {info.path.removeprefix(f"{self.root.path}/"): info.size for info in listed if info.is_file}

    def at_once(self, request: Callable[[Any], Record], items: Sequence[Any]) -> list[Record]:
        """On object storage the requests overlap, since each one mostly waits."""
        if self.root.is_local:
            return list(map(request, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(request, items))

    def damage(self, *paths: str) -> DamagedData:
        return DamagedData(self.root.name, paths)

    def _read_in_file(self, path: str, ranges: Iterable[Range]) -> Iterator[bytes]:
        with self._open(path) as file:
            file_size = file.size()
            for _, start, size in ranges:
                if start + size > file_size:
                    raise self.damage(path)
                yield file.read_at(size, start)

    def _open(self, path: str) -> pa.NativeFile:
        try:
            return (self.root / path).open()
        except FileNotFoundError:
            raise self.damage(path) from None

    def _folder(self, kind: type) -> Location:
        return self.root / RECORDS / kind.__name__
