"""Prepared data that is damaged is made again with the same bytes, or refused by name."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.helpers import sentences, write_files
from xlm_platform import api
from xlm_platform.corpus.ingest import one_file
from xlm_platform.corpus.manifest import Vocabulary
from xlm_platform.corpus.token_shards import read_token_ranges, read_token_shard, write_token_shard
from xlm_platform.storage.cache import Cache, DamagedData
from xlm_platform.storage.location import Location

HARMS = {
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "flipped": lambda file: file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:]),
    "deleted": Path.unlink,
}
KINDS = ["tokens/blocks-*", "tokens/xxh3-*", "counts/*", "text/*.arrow", "text/*.txt", "vocabularies/*/*"]


def bulk_files(storage):
    files = (file for kind in KINDS for file in (storage / "prepared").glob(kind))
    return {file.relative_to(storage): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A job with bitext and several shards a language, and its storage."""
    folder = tmp_path_factory.mktemp("whole")
    write_files(folder, {"text/a.txt": sentences(900), "text/b.txt": sentences(100, 1)})
    write_files(folder, {"pairs/c.a-b.a": sentences(60, 2), "pairs/c.a-b.b": sentences(60, 3)})
    job = {"data": {"text": str(folder / "text"), "parallel": str(folder / "pairs")}, "vocab": {"size": 80}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(one_file, "SHARD_BYTES", 20_000)
        digest = api.prepare(job, [f"storage={folder}/runs"]).digest
        yield job, folder / "runs", digest


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", KINDS)
def test_prepare_makes_damaged_files_again_with_the_same_bytes(whole, tmp_path, kind, harm, capsys):
    job, original, digest = whole
    storage = shutil.copytree(original, tmp_path / "runs")
    for file in list((storage / "prepared").glob(kind)):
        HARMS[harm](file)
    assert api.prepare(job, [f"storage={storage}"]).digest == digest
    assert bulk_files(storage) == bulk_files(original)
    assert "damaged or missing" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["text/*.arrow", "tokens/blocks-*", "counts/*"])
def test_a_new_corpus_does_not_build_on_damaged_files(whole, tmp_path, kind):
    job, original, _ = whole
    [vocabulary] = (original / "prepared" / "vocabularies").iterdir()
    other = [f"vocab.from={vocabulary}", "data.max_bytes={b: 2000}"]
    storages = [shutil.copytree(original, tmp_path / name) for name in ("harmed", "sound")]
    for file in (storages[0] / "prepared").glob(kind):
        HARMS["zeroed"](file)
    harmed, sound = (api.prepare(job, [f"storage={storage}", *other]) for storage in storages)
    assert (harmed.digest, harmed.languages) == (sound.digest, sound.languages)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.integers(1, 3000), st.sampled_from([1000, 100_000]))
def test_any_ranges_read_back_and_any_changed_byte_in_them_shows(tmp_path_factory, data, count, vocab_size):
    cache, vocabulary = Cache(Location.of(tmp_path_factory.mktemp("shard"))), Vocabulary("", "", vocab_size)
    tokens = np.random.default_rng(count).integers(1, vocab_size, count)
    path = write_token_shard(cache, tokens, vocabulary)
    starts = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=5))
    ranges = [(path, start, data.draw(st.integers(1, count - start))) for start in starts]
    expected = np.concatenate([tokens[start : start + size] for _, start, size in ranges])
    assert read_token_ranges(cache, ranges, vocabulary).tolist() == expected.tolist()

    content = bytearray((cache.root / path).read())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (cache.root / path).write(bytes(content))
    with pytest.raises(DamagedData, match=path):
        read_token_shard(cache, path, count, vocabulary)


def test_a_block_that_is_whole_but_in_the_wrong_place_shows(tmp_path):
    cache, vocabulary = Cache(Location.of(tmp_path)), Vocabulary("", "", 2000)
    first, second = (write_token_shard(cache, np.arange(start, start + 1000), vocabulary) for start in (1, 2))
    content = (cache.root / first).read()
    for path, wrong in [(second, content), (first, content[512:1024] + content[:512] + content[1024:])]:
        (cache.root / path).write(wrong)
        with pytest.raises(DamagedData):
            read_token_ranges(cache, [(path, 0, 10)], vocabulary)
