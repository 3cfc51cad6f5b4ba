import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.corpus import helpers
from tests.corpus.helpers import COMPRESSORS, prepare_files, sentences
from xlm_models.errors import UserError
from xlm_platform.corpus.normalise import clean, cut
from xlm_platform.storage import lines as formats
from xlm_platform.storage.location import Location

CLEAN = "Première ligne\nsecond line\n\nтретья строка\n".encode()


def ingested(*call):
    return helpers.ingested(*call)[1:]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"\n", b"\r")[:-1],
        CLEAN.replace(b"\n", b"\r") + b"\r" * 9 + b"\n",
        CLEAN.replace(b"second line", b"second\rline"),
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
    assert not list(tmp_path.glob("prepared/records/Ingested/*"))


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
@pytest.mark.parametrize("block", [1, 7, 16])
def test_the_size_of_a_read_changes_nothing(tmp_path, monkeypatch, block, ending):
    expected = ingested(tmp_path / "whole", CLEAN * 3)[0]
    monkeypatch.setattr(formats, "BLOCK_BYTES", block)
    text = ingested(tmp_path, (b"\xef\xbb\xbf" + CLEAN.replace(b"\n", ending)) * 3)[0]
    assert (text.digest, text.documents) == (expected.digest, 4)


def assert_cleaned_as_unicodedata_would(lines):
    text, hashes = clean([line.encode() for line in lines])
    expected = [" ".join(unicodedata.normalize("NFC", line).split()) for line in lines]
    assert text.to_pylist() == expected
    assert hashes.tolist() == clean([unicodedata.normalize("NFKC", line).encode() for line in expected])[1].tolist()


def test_a_hash_goes_by_letters_and_digits():
    hashes = clean(
        [
            line.encode()
            for line in ['"It\'s 5 - no..."', "“It’s ５\u200b—no…”", "«It's 5: no»", "It's 6 - no", "it's 5 no"]
        ]
    )[1]
    assert (hashes == hashes[0]).tolist() == [True, True, True, False, False]


def test_the_quick_check_misses_no_character():
    characters = [chr(point) for point in range(0x32000) if not 0xD800 <= point < 0xE000]
    assert_cleaned_as_unicodedata_would(
        [f"a{c}b" for c in characters] + [unicodedata.normalize("NFD", c) for c in characters]
    )


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ae \t\u00a0\u0301\u0323\u093c\u094dनड़ୋୋé각\u11a8ａ\u0e38\u0e48\u05b0\u05bc", max_size=6)))
def test_the_quick_check_misses_no_sequence(lines):
    assert_cleaned_as_unicodedata_would(lines)


def test_a_file_of_cr_lines_may_be_compressed_and_longer_than_a_line_may_be(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE_BYTES", 1000)
    lines = sentences(300)
    assert ingested(tmp_path, "\r".join(lines), "x.txt.gz")[1] == lines
    with pytest.raises(UserError, match="line 301, is not UTF-8 at byte 4"):
        ingested(tmp_path, "\r".join([*lines, "café"]).encode("latin-1"))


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
        prepare_files(tmp_path, {"x.txt": content})


@settings(derandomize=True, deadline=None)
@given(st.text("aé中😀 ", min_size=1).map(str.strip).filter(bool), st.integers(8, 20))
def test_cutting_a_line_loses_nothing(line, most):
    parts = list(cut(line.encode(), most))
    assert all(0 < len(part) <= most for part in parts)
    assert "".join(part.decode() for part in parts).replace(" ", "") == line.replace(" ", "")


def test_a_file_that_is_not_there_is_not_called_cut_off(tmp_path):
    with pytest.raises(UserError, match=r"Cannot open .*typo\.txt: No such file"):
        list(formats.read_lines(Location.of(tmp_path / "typo.txt")))
