"""Oversized records are refused at their limits, and what is read takes bounded memory."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.corpus.helpers import prepare_files, write_files
from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import find
from xlm_platform.corpus.read.readers import READERS
from xlm_platform.settings.load import load_job
from xlm_platform.storage.location import Location
from xlm_platform.tables import parquet as parquet_rows

MIB = 1 << 20
POOLS = []


def as_parquet(column, **options):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table({"text": column}), sink, compression="zstd", **options)
    return sink.getvalue().to_pybytes()


def repeating(values, indices):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), values)


@pytest.fixture
def pool():
    """Counts what pyarrow allocates."""
    usual = pa.default_memory_pool()
    counting = pa.proxy_memory_pool(usual)
    POOLS.append(counting)  # Buffers may outlive the test, and must not outlive their pool.
    pa.set_memory_pool(counting)
    yield counting
    pa.set_memory_pool(usual)


@pytest.mark.parametrize(("short_rows", "typed"), [(0, True), (0, False), (5000, False)])
def test_a_dictionary_that_repeats_a_huge_row_is_not_unpacked(tmp_path, pool, short_rows, typed):
    column = repeating(["short", "a b " * 5_000_000], [0] * short_rows + [1] * 256)
    files = {"en.parquet": as_parquet(column, store_schema=typed)}
    assert len(files["en.parquet"]) < 3000
    with pytest.raises(UserError, match=rf"en\.parquet, row {short_rows + 1:,}, is over 16 MiB"):
        prepare_files(tmp_path, files)
    assert 20_000_000 < pool.max_memory() < 500 * MIB


@pytest.mark.parametrize(
    ("row_bytes", "rows", "message"),
    [(17 * MIB, 2, "has rows of over 16 MiB"), (MIB, 300, "has a row group that unpacks to over 256 MiB")],
)
def test_huge_pages_are_refused_by_the_footer(tmp_path, row_bytes, rows, message):
    column = pa.chunked_array([pa.array(["a" * row_bytes])] * rows)
    with pytest.raises(UserError, match=f"from row 1 on, {message}"):
        prepare_files(tmp_path, {"en.parquet": as_parquet(column, use_dictionary=False)})


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False}, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}],
)
def test_the_size_of_a_batch_changes_no_row(tmp_path, monkeypatch, options):
    rows = [{"text": f"row {number % 70}", "meta": {"tags": ["a"] * (number % 3)}, "id": 1} for number in range(500)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "x.parquet", row_group_size=170, **options)
    monkeypatch.setattr(parquet_rows, "_BATCH_BYTES", 100)
    read = list(parquet_rows.parquet_rows(Location.of(tmp_path / "x.parquet"), {"text", "meta"}))
    assert [number for number, _, _ in read] == list(range(1, 501))
    assert [row | {"id": 1} for _, row, _ in read] == rows


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("en.txt", "fine\n", "word ", "line 2, is over 32 MiB"),
        ("en.txt", "fine\r", "word ", "line 2, is over 32 MiB"),
        ("en.jsonl", '{"text": "fine"}\n{"text": "', "word ", "line 2, is over 32 MiB"),
        ("en/wiki_00", '\n<doc id="1">\n', "word " * 20 + "\n", "line 2, opens a <doc> that is not closed within 16"),
    ],
    ids=["LF", "CR", "JSON", "doc"],
)
def test_an_endless_record_is_refused_with_its_place(tmp_path, name, start, repeated, message):
    with pytest.raises(UserError, match=message):
        prepare_files(tmp_path, {name: start + repeated * (40 * MIB // len(repeated))})


def test_long_pairs_come_a_few_at_a_time(tmp_path):
    write_files(tmp_path, {"en.txt": "a", "pairs/en-sw.tsv": ["a" * MIB + "\tb"] * 20})
    job = load_job({"data": {"text": str(tmp_path / "en.txt"), "parallel": str(tmp_path / "pairs")}})
    [file] = find(job.data, job.storage).parallel
    assert [len(block.lines) for block in READERS["tsv"](file)] == [4] * 5


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"all.jsonl": [json.dumps({"text": "a", "lang": code}) for code in ("en", "\x1b[2J")]}, r"line 2, gives"),
        ({"all.jsonl": [json.dumps({"text": "a", "lang": "x" * 300})]}, "line 1, .* and this has 300"),
        ({"AA/wiki_00": [json.dumps({"text": "a", "url": f"http://{'x' * 300}.wikipedia.org/"})]}, "this has 300"),
        ({"\x1b[2J.txt": "a"}, r"The name of .*/\\x1b\[2J\.txt gives the language '\\x1b\[2J'"),
        ({"c4-\x9b.00000-of-00001.json": "{}"}, r"language '\\x9b'"),
        ({"x" * 200 + ".txt": "a"}, "and this has 200"),
        ({"en.jsonl": [json.dumps({"\x1b[2J": "a"})]}, r"Its fields are \\x1b"),
    ],
)
def test_an_unfit_language_code_is_refused_and_shown_escaped(tmp_path, files, message):
    with pytest.raises(UserError, match=message) as caught:
        prepare_files(tmp_path, files)
    assert str(caught.value).isprintable()


def test_an_unfit_code_in_the_name_of_bitext_is_refused(tmp_path):
    bitext = write_files(tmp_path / "pairs", {"A.en-\x1b.en": "a", "A.en-\x1b.\x1b": "b"})
    with pytest.raises(UserError, match=r"gives the language '\\x1b'"):
        prepare_files(tmp_path, {"en.txt": "a"}, f"data.parallel={bitext}")
