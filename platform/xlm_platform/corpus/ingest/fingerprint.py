"""A hash of the text that a file holds, whatever its name, its compression and its line endings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.read.readers import READERS
from xlm_platform.storage.cache import key_of
from xlm_platform.storage.lines import TextBlock


class Fingerprint:
    """Hashes a reader's blocks as they pass. Where one block ends and the next begins makes no difference."""

    def __init__(self) -> None:
        self._hashes: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def passing(self, blocks: Iterable[TextBlock]) -> Iterator[TextBlock]:
        for block in blocks:
            if not block.lines:  # It only carries remarks.
                yield block
                continue
            self._hashes[f"lines {block.language}"].update(b"\n".join([*block.lines, b""]))
            self._hashes[f"translations {block.language}"].update(b"\n".join([*(block.translations or ()), b""]))
            self._hashes[f"lengths {block.language}"].update(np.array(block.lengths or (), "<i8").tobytes())
            yield block

    @property
    def digest(self) -> str:
        return key_of({part: hashed.hexdigest() for part, hashed in self._hashes.items()})


def fingerprint_of(file: RawFile) -> str:
    fingerprint = Fingerprint()
    for _ in fingerprint.passing(READERS[file.format](file)):
        pass
    return fingerprint.digest
