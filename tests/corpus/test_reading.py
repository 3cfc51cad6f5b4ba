import bz2
import gzip
import lzma

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus.helpers import sentences
from xlm_models.errors import UserError
from xlm_platform.corpus import formats
from xlm_platform.corpus.cache import Cache
from xlm_platform.corpus.ingest import ingest, read_shard
from xlm_platform.corpus.sources import RawFile, find_files
from xlm_platform.job import Source
from xlm_platform.storage import Location

CLEAN = "Première ligne\nsecond line\n\nтретья строка\n".encode()
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda b: pa.compress(b, "zstd", True),
}


def ingested(folder, content, name="x.txt"):
    (folder / name).write_bytes(content)
    cache = Cache.under(Location.of(folder))
    text = ingest(cache, RawFile(Location.of(folder / name), "x"))
    return text, [line for shard in text.shards for line in read_shard(cache, shard)["text"].to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN[:-1],
        CLEAN.replace("è".encode(), "e\u0300".encode()),
        CLEAN.replace(b" ", "\u00a0 ".encode()),
        b"\n\n" + CLEAN.replace(b"\n\n", b"\n \t\n\n\n") + b"\n\n",
        CLEAN.replace(b"line\n", b"line  \n"),
    ],
)
def test_files_as_people_save_them_equal_the_clean_one(tmp_path, content):
    text, lines = ingested(tmp_path, content)
    assert (text.documents, lines) == (2, ["Première ligne", "second line", "третья строка"])
    assert text.digest == ingested(tmp_path, CLEAN, "clean.txt")[0].digest


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_archives_are_read_to_their_last_member(tmp_path, suffix):
    archive = COMPRESSORS[suffix](CLEAN[:20]) + COMPRESSORS[suffix](CLEAN[20:])
    assert ingested(tmp_path, archive, f"x.txt.{suffix}")[0].digest == ingested(tmp_path, CLEAN)[0].digest


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kept", [slice(-3), slice(9000), slice(5, None)])
def test_a_broken_archive_is_named(tmp_path, suffix, kept):
    archive = COMPRESSORS[suffix]("\n".join(sentences(3000)).encode())
    with pytest.raises(UserError, match=rf"Cannot read .*x\.txt\.{suffix} past line"):
        ingested(tmp_path, archive[kept], f"x.txt.{suffix}")
    assert not list(tmp_path.glob("prepared/**/*.*"))


def test_only_lf_ends_a_line(tmp_path):
    assert ingested(tmp_path, "a\u2028b\x85c\rd\x0ce\n".encode())[1] == ["a b c d e"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\n\ncaf\xe9\n", "line 3, is not UTF-8 at byte 4"),
        ("text\n".encode("utf-16"), "line 1, is not UTF-8"),
        ("текст\n".encode("utf-16-le"), "NUL bytes"),
        (b"\n \n", "holds no text"),
        (b"fine\n" + b"a" * 2000, "line 2, is over"),
    ],
)
def test_what_is_not_text_is_refused_with_its_place(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(formats, "MAX_LINE_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        ingested(tmp_path, content)


@settings(derandomize=True, deadline=None)
@given(st.text("aé中😀 ", min_size=1).map(str.strip).filter(bool), st.integers(8, 20))
def test_cutting_a_line_loses_nothing(line, most):
    parts = list(formats.cut(line.encode(), most))
    assert all(0 < len(part) <= most for part in parts)
    assert "".join(part.decode() for part in parts).replace(" ", "") == line.replace(" ", "")


@pytest.fixture
def folder(tmp_path):
    for name in [
        "no.txt",
        "nan.txt.xz",
        "zh-Hans.TXT",
        "README.txt",
        "LICENSE",
        "._no.txt",
        "notes.md",
        "more/swh_Latn.txt",
    ]:
        (tmp_path / "a [b]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a [b]" / name).write_text("text")
    return tmp_path / "a [b]"


def codes(*sources, languages=None):
    return [file.language for file in find_files([Source.model_validate(s) for s in sources], languages)[0]]


def test_folders_files_and_globs(folder):
    assert codes(folder) == codes(folder, folder / "no.txt") == ["nan", "no", "zh-Hans"]
    assert codes(folder, languages=["no"]) == codes(folder.parent / "*" / "n?.txt") == ["no"]
    assert codes(folder.parent / "**" / "*.txt") == codes(folder / "*.txt", folder / "m*") == ["no", "swh_Latn"]
    assert codes({"path": str(folder / "notes.md"), "language": "en"}) == ["en"]
    passed_over = find_files([Source(path=str(folder))], None)[1]
    assert [name.rpartition("/")[2] for name in passed_over] == ["LICENSE", "README.txt", "more", "notes.md"]


@pytest.mark.parametrize("name", ["README_en.txt", "LICENSES.txt", "licence-cc.txt", "SHA256SUMS.txt"])
def test_papers_beside_a_corpus_are_no_language(folder, name):
    (folder / name).write_text("text")
    assert codes(folder) == ["nan", "no", "zh-Hans"]


def test_json_is_not_trained_on_as_text(folder):
    (folder / "sw.jsonl.zst").write_text("text")
    with pytest.raises(UserError, match="not plain text"):
        codes({"path": str(folder / "sw.jsonl.zst"), "language": "sw"})


def test_a_file_that_is_not_there_is_not_called_cut_off(tmp_path):
    with pytest.raises(UserError, match=r"Cannot open .*typo\.txt: No such file"):
        list(formats.read_lines(Location.of(tmp_path / "typo.txt")))


def test_missing_and_empty_files_are_named(folder):
    with pytest.raises(UserError, match="nowhere, which does not exist"):
        codes(folder / "nowhere")
    with pytest.raises(UserError, match=r"Found no text in .*notes\.md"):
        codes(folder / "notes.md")
    with pytest.raises(UserError, match=r"data\.languages has zh, .* zh-Hans"):
        codes(folder, languages=["zh"])
    (folder / "zu.txt").touch()
    with pytest.raises(UserError, match=r"zu\.txt holds no text"):
        codes(folder)
