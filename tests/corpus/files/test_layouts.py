"""Corpora as they are published."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.corpus.helpers import parts_of, prepare_files, sentences, write_files
from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import find
from xlm_platform.settings.load import load_job

LINES = sentences(60)
DOCUMENTS = ["\n".join(LINES[start : start + 3]) for start in range(0, 60, 3)]
OTHER = ["not for training"]
PAPERS = {"README.md": "about", "LICENSE": "free", ".hidden/en.txt": "x", "dataset_info.json": "{\n}"}


def jsonl(documents=DOCUMENTS, field="text", **more):
    return [json.dumps({"id": 1, field: text, **more}) for text in documents]


def table(documents=DOCUMENTS, **more):
    parquet.write_table(
        pa.Table.from_pylist([{"text": text, **more} for text in documents]), sink := pa.BufferOutputStream()
    )
    return sink.getvalue().to_pybytes()


def wiki(host="https://sw.wikipedia.org/wiki"):
    return "".join(
        f'<doc id="1" url="{host}?curid=1" title="A title">\nA title\n\n{text}\n\n</doc>\n' for text in [*DOCUMENTS, ""]
    )


LAYOUTS = {
    "CC-100": ("sw", {"sw.txt.xz": "\n\n".join(DOCUMENTS)}),
    "WikiExtractor": ("sw", {"AA/wiki_00.bz2": wiki()}),
    "WikiExtractor in a folder": ("sw", {"swwiki-20260101/AA/wiki_00": wiki(host="")}),
    "WikiExtractor's JSON": (
        "sw",
        {"AA/wiki_00": jsonl([*DOCUMENTS, ""], url="https://sw.wikipedia.org/wiki?curid=1")},
    ),
    "OSCAR": ("sw", {"sw_meta/sw_meta_part_1.jsonl.zst": jsonl(field="content"), "sw_meta/checksum.sha256": "x"}),
    "mC4": (
        "hi-Latn",
        {
            "c4-hi-Latn.tfrecord-00000-of-00032.json.gz": jsonl(),
            "c4-hi-Latn-validation.tfrecord-00000-of-00001.json.gz": jsonl(OTHER),
        },
    ),
    "CulturaX": ("no", {"no/no_part_00000.parquet": table()}),
    "FineWeb-2": (
        "swh_Latn",
        {
            "data/swh_Latn/train/000_00000.parquet": table(language="swh"),
            "data/swh_Latn/test/000_00000.parquet": table(OTHER, language="swh"),
            "data/swh_Latn_removed/train/000_00000.parquet": table(OTHER, language="swh"),
        },
    ),
    "HPLT": ("swh_Latn", {"swh_Latn/1.jsonl.zst": jsonl(lang=["lug_Latn", "swh_Latn"])}),
    "datatrove": ("sw", {"out/00000.jsonl.gz": jsonl(metadata={"language": "sw"}), "logs/stats/00000.json": "{\n}"}),
    "datatrove's Parquet": ("sw", {"000_00000.parquet": table(metadata={"language": "sw", "language_score": 0.9})}),
    "datatrove by language": ("sw", {"sw/00000.jsonl.gz": jsonl(metadata={})}),
    "a table": ("nan", {"big.jsonl": jsonl([text.replace("\n", "\r\n \n") for text in DOCUMENTS], lang="nan")}),
    "a file for each language": ("sw", {"sw.jsonl": ["\ufeff" + jsonl()[0], "", *jsonl()[1:]]}),
    "JSON lines that end in CR": ("sw", {"sw.jsonl": "\r".join(jsonl())}),
    "WikiExtractor's lines ending in CR": ("sw", {"AA/wiki_00": wiki().replace("\n", "\r")}),
    "a folder for each language": ("sw", {"sw/news.txt": "\n\n".join(DOCUMENTS)}),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return parts_of(*prepare_files(tmp_path_factory.mktemp("plain"), {"x.txt": "\n\n".join(DOCUMENTS)}), "x")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pointing_at_the_folder_is_enough(tmp_path, plain, layout):
    code, files = LAYOUTS[layout]
    cache, corpus = prepare_files(tmp_path, files | PAPERS)
    assert list(corpus.languages) == [code]
    assert parts_of(cache, corpus, code) == plain
    tally = corpus.languages[code].tally
    assert (tally.documents, tally.lines, tally.bytes) == (20, 60, sum(map(len, LINES)))
    assert tally.empty == layout.startswith("Wiki")


def test_one_table_for_all_with_aliases_and_a_choice(tmp_path):
    rows = [{"body": text, "code": ["en", "swh_Latn", "sw", "zu"][number % 4]} for number, text in enumerate(DOCUMENTS)]
    source = f"data.text={{path: {tmp_path}/text, text_field: body, language_field: code}}"
    files = {"all.jsonl": list(map(json.dumps, rows))}
    cache, corpus = prepare_files(tmp_path, files, source, "data.aliases={swh_Latn: sw}", "data.languages=[en, sw]")
    assert {code: own.tally.documents for code, own in corpus.languages.items()} == {"en": 5, "sw": 10}
    assert {line for part in parts_of(cache, corpus, "en") for line in part} == {
        line for text in DOCUMENTS[::4] for line in text.split("\n")
    }
    with pytest.raises(UserError, match=r"data\.languages has zul, .* zu"):
        prepare_files(tmp_path, {}, source, "data.languages=[zul]")


def test_wikipedia_and_commoncrawl_add_up_and_repeated_names_do_not_clash(tmp_path):
    files = {
        "wiki/AA/wiki_00": wiki(),
        "hplt/swh_Latn/1.jsonl": jsonl(sentences(7, 1)),
        "hplt/zul_Latn/1.jsonl": jsonl(sentences(9, 2)),
    }
    corpus = prepare_files(tmp_path, files, "data.aliases={swh_Latn: sw}")[1]
    assert {code: own.tally.documents for code, own in corpus.languages.items()} == {"sw": 27, "zul_Latn": 9}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["sw/bbc.jsonl", "en/bbc.jsonl", "sw/faq.txt"], {"en": 1, "sw": 2}),
        (["sw/bbc/a1.txt", "en/bbc/a1.txt", "sw/train_part_0.txt"], {"en": 1, "sw": 2}),
        (["swh/a.txt", "hau/a.txt"], {"hau": 1, "swh": 1}),
        (["en.txt", "new/english.txt"], {"en": 1}),
        (["sw.txt", "sw_2.txt", "sw_train_1.txt", "sw.val.txt"], {"sw": 3}),
        (["dev_Latn/train/0.jsonl", "dev_Latn/eval/0.jsonl"], {"dev_Latn": 1}),
        (["corpus_part_0.column.jsonl", "corpus_part_1.jsonl", "ext/AA/wiki_00"], {"zu": 2, "sw": 20}),
    ],
)
def test_names_that_only_look_like_languages(tmp_path, names, expected):
    def content(name, text):
        return (
            wiki()
            if "wiki" in name
            else jsonl([text], **{"lang": "zu"} if "corpus" in name else {})
            if "json" in name
            else text
        )

    corpus = prepare_files(
        tmp_path, {name: content(name, text) for name, text in zip(names, sentences(9, 1), strict=False)}
    )[1]
    assert {code: own.tally.documents for code, own in corpus.languages.items()} == expected


def test_a_choice_of_languages_still_reads_tables_that_may_hold_them(tmp_path):
    files = {"sw.jsonl": jsonl(LINES[:5]), "ted.jsonl": jsonl(LINES[5:14], lang="sw"), "en.jsonl": "never read"}
    assert prepare_files(tmp_path, files, "data.languages=[sw]")[1].languages["sw"].tally.documents == 14
    for setting in ("weights={swh: 1}", "join_at={swh: 5}", "max_bytes={swh: 5}"):
        with pytest.raises(UserError, match=r"has swh, .* The nearest codes there: sw"):
            prepare_files(tmp_path, {}, "data.languages=[sw]", f"data.{setting}")


def test_validation_takes_each_languages_test_part_or_else_its_text(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a/en.txt", "a/sw.txt", "a/sw.valid.txt", "b/en.txt", "b/sw.dev.txt"], "x"))
    for valid, expected in [("a", ["sw.valid.txt"]), ("b", ["en.txt", "sw.dev.txt"])]:
        result = found(tmp_path / "a", valid=str(tmp_path / valid))
        assert [[file.location.base_name for file in own] for own in (result.text, result.valid)] == [
            ["en.txt", "sw.txt"],
            expected,
        ]


def test_wikiextractors_escapes_are_undone_and_a_nul_in_json_is_a_space(tmp_path):
    files = {"AA/wiki_00": jsonl(["a &lt;b&gt; &amp; c"], url="https://sw.wikipedia.org/"), "en.jsonl": jsonl(["a\0b"])}
    cache, corpus = prepare_files(tmp_path, files)
    assert [parts_of(cache, corpus, code)[0] for code in ("sw", "en")] == [["a <b> & c"], ["a b"]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"sw.jsonl": [*jsonl(), '{"text": "cut']}, r"sw\.jsonl, line 21, is not a line of JSON"),
        ({"sw.jsonl": ["[1]"]}, "line 1, is not a line of JSON"),
        ({"sw.jsonl": jsonl(field="body")}, "line 1, has no text under 'text'. Its fields are id, body"),
        ({"sw.jsonl": jsonl() + jsonl([5])}, "line 21, has no text"),
        ({"sw.jsonl": ['{"text": "\\ud83d"}']}, "line 1, holds half of a surrogate pair"),
        ({"all.jsonl": jsonl(lang="sw") + jsonl(lang=None)}, "line 21, has no language under 'lang'"),
        ({"all.jsonl": jsonl()}, "Neither the path nor the records"),
        ({"sw.parquet": table()[:-20]}, r"Cannot read .*sw\.parquet as Parquet"),
        ({"sw.parquet": table([1], url="x")}, "row 1, has no text under 'text'. Its fields are text, url"),
        ({"AA/wiki_00": wiki()[:-7]}, "ends inside the <doc> of line"),
        ({"sw.jsonl": jsonl(["", " "])}, "holds no text in sw"),
        ({"en.txt": "a", "zu.txt": ""}, r"zu\.txt holds no text"),
        ({"en/de.txt": "a"}, "could mean de or en"),
        ({"sw.jsonl": ""}, "holds no text"),
        ({"all.jsonl": ""}, "holds no text"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare_files(tmp_path, files)


@pytest.fixture
def folder(tmp_path):
    names = [
        "no.txt",
        "nan.txt.xz",
        "zh-Hans.TXT",
        "README.txt",
        "LICENSE",
        "._no.txt",
        "notes.md",
        "more/swh_Latn.txt",
    ]
    return write_files(tmp_path / "a [b]", dict.fromkeys(names, "text"))


def found(*sources, **data):
    job = load_job({"data": {"text": list(sources), **data}})
    return find(job.data, job.storage)


def codes(*sources, **data):
    return sorted(file.languages[0] for file in found(*sources, **data).text)


def test_folders_files_and_globs(folder):
    assert codes(folder) == codes(folder, folder / "no.txt") == ["nan", "no", "swh_Latn", "zh-Hans"]
    assert codes(folder, languages=["no"]) == codes(folder.parent / "*" / "n?.txt") == ["no"]
    assert codes(folder.parent / "**" / "*.txt") == codes(folder / "*.txt", folder / "m*") == ["no", "swh_Latn"]
    assert codes({"path": str(folder / "no.txt"), "language": "nb"}, folder) == ["nan", "nb", "swh_Latn", "zh-Hans"]
    assert codes({"path": str(folder), "language": "en"}) == ["en"] * 4
    assert codes({"path": str(folder / "notes.md"), "language": "en"}) == ["en"]
    assert [name.rpartition("/")[2] for name in found(folder).passed_over] == ["LICENSE", "README.txt", "notes.md"]


@pytest.mark.parametrize(
    "name", ["README_en.txt", "LICENSES.txt", "SHA256SUMS.txt", "en.test.txt", "valid/en.txt", "more/todo.txt"]
)
def test_what_lies_beside_a_corpus_is_no_language(folder, name):
    assert codes(write_files(folder, {name: "text"})) == ["nan", "no", "swh_Latn", "zh-Hans"]


def test_the_storage_may_lie_in_the_corpus(folder, monkeypatch):
    monkeypatch.chdir(write_files(folder, {"runs/prepared/en.txt": "text"}))
    assert "runs/" not in str(found("."))


def test_what_is_missing_is_named(folder):
    (folder / "sw.xml").write_text("text")
    for source, data, message in [
        (folder / "nowhere", {}, "nowhere, which does not exist"),
        (folder / "notes.md", {}, r"found no text in .*notes\.md"),
        ({"path": str(folder / "sw.xml"), "language": "sw"}, {}, "not plain text"),
        (folder, {"languages": ["zh"]}, r"data\.languages has zh, .* zh-Hans"),
        (folder / "no.txt", {"valid": str(folder / "no.txt")}, "in both"),
    ]:
        with pytest.raises(UserError, match=message):
            found(source, **data)
    (folder / "zu.txt").symlink_to("nothing")
    with pytest.raises(UserError, match="link to nothing"):
        found(folder)
