"""Prepared artifacts, each named by a hash of its inputs and settings, and complete or absent.

An artifact is a JSON record under its key. Bulk data goes first, under a name unique to the attempt, and the record
that points to it goes last. So an interrupted or concurrent attempt never shows.
"""

import json
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

import pyarrow as pa
import xxhash

from xlm_platform.layout import PREPARED
from xlm_platform.storage import Damaged, Location

_REQUESTS_AT_ONCE = 32
Record = TypeVar("Record")


def key_of(*inputs: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


@dataclass(frozen=True)
class Cache:
    root: Location

    @classmethod
    def under(cls, storage: Location) -> "Cache":
        return cls(storage / PREPARED)

    def get(self, kind: type[Record], key: str) -> Record | None:
        try:
            return self._record(kind, key).read_record(kind)
        except Damaged:
            return None  # It can be made again.

    def put(self, key: str, record: Record) -> Record:
        self._record(type(record), key).write_record(record)
        return record

    def write(self, folder: str, suffix: str, content: bytes | pa.Buffer) -> str:
        """Store bulk data. The path that comes back counts from the root, so storage can be moved."""
        path = f"{folder}/{uuid.uuid4().hex}{suffix}"
        (self.root / path).write(content)
        return path

    def read(self, path: str) -> bytes:
        with self._open(path) as file:
            return file.read()

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Each (path, start, size)."""

        def read(file: pa.NativeFile, path: str, start: int, size: int) -> bytes:
            if start + size > file.size():
                raise self._damaged(path)
            return file.read_at(size, start)

        def read_apart(one: tuple[str, int, int]) -> bytes:
            with self._open(one[0]) as file:
                return read(file, *one)

        if not self.root.is_local:
            return self.at_once(read_apart, ranges)
        contents = []
        for path, own in groupby(ranges, lambda one: one[0]):
            with self._open(path) as file:
                contents += [read(file, *one) for one in own]
        return contents

    def at_once(self, request: Callable[[Any], Record], items: Sequence[Any]) -> list[Record]:
        """On object storage the requests overlap, since each one mostly waits."""
        if self.root.is_local:
            return list(map(request, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(request, items))

    def _open(self, path: str) -> pa.NativeFile:
        try:
            return (self.root / path).open()
        except FileNotFoundError:
            raise self._damaged(path) from None

    def _damaged(self, path: str) -> Damaged:
        return Damaged(
            f"{self.root / path} is missing or cut short. Every node must see the storage. If they do, "
            f"delete {self.root} and run the command again: it is rebuilt from the raw text."
        )

    def _record(self, kind: type, key: str) -> Location:
        return self.root / "records" / kind.__name__ / f"{key}.json"
