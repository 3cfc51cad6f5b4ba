"""The names under which the cache stores its records."""

import re
import tarfile
from pathlib import Path

import pytest

from xlm_platform.corpus.encode import TokenShard
from xlm_platform.corpus.held_out import HeldOut
from xlm_platform.corpus.ingest.bundles import Fingerprints
from xlm_platform.corpus.ingest.one_file import Ingested, Round
from xlm_platform.corpus.manifest import Corpus, Vocabulary
from xlm_platform.corpus.prepare import CorpusShortcut
from xlm_platform.corpus.text_shards import TextShard
from xlm_platform.storage.cache import Cache
from xlm_platform.storage.location import FORMAT_VERSION, Location

KINDS = [Corpus, Fingerprints, HeldOut, Ingested, Round, TextShard, TokenShard, CorpusShortcut, Vocabulary]
FOLDERS = {kind.RECORD_FOLDER for kind in KINDS}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_folder_that_a_release_stored_belongs_to_a_kind_of_record(version):
    with tarfile.open(Path(__file__).parents[1] / "stored" / f"format-{version}.tar.xz") as archive:
        stored = set(re.findall(r"prepared/records/(\w+)", " ".join(archive.getnames())))
    assert stored
    assert stored <= FOLDERS


def test_no_two_kinds_share_a_folder():
    assert len(FOLDERS) == len(KINDS)


def test_a_class_of_another_name_finds_the_same_records(tmp_path):
    class Renamed(HeldOut):
        pass

    cache = Cache(Location.of(tmp_path))
    cache.put("key", HeldOut(["a line"], 1))
    assert cache.get(Renamed, "key").lines == ["a line"]
