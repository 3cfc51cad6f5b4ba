"""The languages and the text that come out of published corpora, bitext and aligned sets."""

import json

import datasets
import pandas as pd
import pytest

from tests.corpus.helpers import prepare_files, sentences, write_files
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.corpus.files.find import find, tell_odd_names
from xlm_platform.corpus.read.readers import READERS
from xlm_platform.evaluate.aligned import load_aligned
from xlm_platform.evaluate.data import data_settings
from xlm_platform.evaluate.texts import load_texts
from xlm_platform.settings.load import load_job

EN = ["The river rose.", 'He said "no", twice.', "Children played."]
SW = ["Mto ulijaa.", 'Alisema "la".', "Watoto walicheza."]
PAIRS = pd.DataFrame({"en": EN, "sw": SW})


def records(*texts, **more):
    return [json.dumps({"text": text, **more}) for text in texts]


def found_in(folder, files, **data):
    job = load_job({"data": {"text": str(write_files(folder, files)), **data}})
    return find(job.data, job.storage)


def lines_of(files):
    lines = {}
    for file in files:
        for block in (block for block in READERS[file.format](file) if block.lines):
            code = "".join(file.languages) or block.language or file.guess
            lines.setdefault(code, []).extend(line.decode().strip() for line in block.lines if line.strip())
    return lines


WIKI_URL = "https://sw.wikipedia.org/wiki?curid=1"
CORPORA = {
    "Common Voice": (
        {"sw/collector.txt": "a", "sw/wiki.sw.txt": "b", "nan-tw/collector.txt": "c", "rm-sursilv/other.txt": "d"},
        {"sw": ["a", "b"], "nan-tw": ["c"], "rm-sursilv": ["d"]},
    ),
    "codes that are words": (
        {"sw/a.txt": "a", "mix/b.txt": "b", "web/c.txt": "c"},
        {"sw": ["a"], "mix": ["b"], "web": ["c"]},
    ),
    "folders in words": ({"javanese/a.txt": "a", "balinese/a.txt": "b"}, {"javanese": ["a"], "balinese": ["b"]}),
    "tables in words": ({"javanese.csv": "Text\na", "balinese.csv": "text\nb"}, {"javanese": ["a"], "balinese": ["b"]}),
    "eBible": ({"swh-swhulb.txt": "a\n<range>\nb", "swh-swhonen.txt": "c"}, {"swh": ["c", "a", "b"]}),
    "Leipzig": (
        {"eng_news_2020_10K-sentences.txt": "1\ta\n2\tb", "eng_news_2020_10K-words.txt": "x"},
        {"eng": ["a", "b"]},
    ),
    "MADLAD-400": (
        {"sw/sw_clean_0000.jsonl.gz": records("a\\nb"), "sw/sw_noisy_0000.jsonl.gz": records("c")},
        {"sw": ["a", "b"]},
    ),
    "OSCAR": (
        {f"{code}_meta/{code}_meta.jsonl": records(code) for code in ("sw", "x-eml", "multi")},
        {"sw": ["sw"], "x-eml": ["x-eml"], "multi": ["multi"]},
    ),
    "wikimedia": (
        {"20231101.zh-min-nan/train-00000-of-00001.parquet": pd.DataFrame({"text": ["a"]}).to_parquet()},
        {"zh-min-nan": ["a"]},
    ),
    "WikiExtractor": (
        {"AA/wiki_00": records("T\n\na&lt;br&gt;b\n<poem>\n<templatestyles src='x' />", title="T", url=WIKI_URL)},
        {"sw": ["a b"]},
    ),
    "a spreadsheet": ({"all.csv": ["Our texts;", "TEXT;Lang", '"a;b";sw'], "stats.csv": "a,b"}, {"sw": ["a;b"]}),
}


@pytest.mark.parametrize("layout", CORPORA)
def test_corpora(tmp_path, layout):
    files, expected = CORPORA[layout]
    assert lines_of(found_in(tmp_path, files).text) == expected


def test_a_data_set_on_disk_or_in_memory_is_a_corpus(tmp_path):
    lines = sentences(40)
    dataset = datasets.Dataset.from_dict({"text": lines})
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "text" / "swh_Latn")
    assert lines_of(found_in(tmp_path / "text", {}).text) == {"swh_Latn": lines}
    text = [{"sw": dataset}, pd.DataFrame({"text": sentences(9, 1), "lang": "yo"})]
    prepared = api.prepare({"storage": str(tmp_path / "runs"), "data": {"text": text}})
    assert {code: tally.documents for code, tally in prepared.languages.items()} == {"sw": 40, "yo": 9}


def test_an_odd_name_is_told_unless_the_records_make_it_needless(tmp_path, capsys):
    files = {
        "stories.txt": "a",
        "sw.txt": "b",
        "may.jsonl": records("c", lang="sw"),
        "june.jsonl": records("d", lang="sw"),
    }
    tell_odd_names(found_in(tmp_path, files).text)
    told = capsys.readouterr().err
    assert "stories.txt as stories" in told
    assert "sw.txt" not in told
    assert "june" not in told


def test_spellings_of_one_code_are_refused_until_they_are_joined(tmp_path):
    files = {"all.jsonl": records(*sentences(9), lang="sw") + records("one more", lang="SW")}
    with pytest.raises(UserError, match=r"'SW', 'sw'.*data\.aliases=\{SW: sw\}"):
        prepare_files(tmp_path, files)
    assert prepare_files(tmp_path, {}, "data.aliases={SW: sw}")[1].languages["sw"].tally.documents == 10


def bare(frame, **options):
    return frame.to_csv(sep="\t", header=False, index=False, **options)


TRANSLATIONS = pd.DataFrame({"translation": PAIRS.to_dict("records")})
BITEXT = {
    "a pair's folder": {"en-sw/train.en": EN, "en-sw/train.sw": SW},
    "suffixes alone": {"train.en": EN, "train.sw": SW},
    "a header in the other order": {"en-sw/train.tsv": PAIRS[["sw", "en"]].to_csv(sep="\t", index=False)},
    "a header alone": {"pairs.csv": PAIRS.to_csv()},
    "a header in words": {"en-sw.csv": PAIRS.to_csv(header=["English", "Swahili"], index=False)},
    "all quoted": {"C.en-sw.tsv": bare(PAIRS, quoting=1)},
    "credits": {"en-sw.tsv": bare(PAIRS.assign(credit="CC-BY 2.0 (France) Attribution: someone"))},
    "NLLB": {"en-sw.gz": bare(PAIRS.assign(score=1.1, source="crawl", url="_"))},
    "JSON lines": {"en-sw/train.json": TRANSLATIONS.to_json(orient="records", lines=True)},
    "Parquet": {"data/train-00000-of-00001.parquet": TRANSLATIONS.to_parquet()},
}


@pytest.mark.parametrize("layout", BITEXT)
def test_bitext_for_training_and_for_retrieval(tmp_path, layout):
    folder = str(write_files(tmp_path / "pairs", BITEXT[layout]))
    [file] = found_in(tmp_path / "text", {"en.txt": "a"}, parallel=folder).parallel
    assert file.languages == ("en", "sw")
    assert load_aligned(folder) == {"sw": list(zip(SW, EN, strict=True))}


def test_a_threshold_drops_and_counts_pairs_and_is_part_of_the_cache_key(tmp_path, capsys):
    lines = [f"{1 + row / 100}\t{text}\t{text[::-1]}" for row, text in enumerate(sentences(40))]
    path = write_files(tmp_path / "pairs", {"WikiMatrix.en-sw.tsv": lines})
    for threshold, kept in [("null", 40), (1.1, 30), (1.3, 10)]:
        source = f"data.parallel={{path: {path}, min_score: {threshold}}}"
        assert prepare_files(tmp_path, {"en.txt": sentences(9, 1)}, source)[1].pairs["en-sw"].tally.lines == kept
    assert "30 pairs below min_score" in capsys.readouterr().err


def test_text_that_an_earlier_reader_cached_is_not_used_and_runs_still_know_their_files(tmp_path):
    wiki, plain = found_in(tmp_path, {"AA/wiki_00": records("a", url=WIKI_URL), "sw.txt": "b"}).text
    released = [[wiki.files[0].stamp], "wiki", None, "", False]
    assert wiki.source_stamp == released != wiki.stamp
    assert plain.stamp == [[plain.files[0].stamp], "text", None, None, False]


def test_flores_is_scored_on_its_devtest(tmp_path):
    files = {"devtest/eng_Latn.devtest": EN, "devtest/swh_Latn.devtest": SW}
    folder = str(write_files(tmp_path, files | {"dev/eng_Latn.dev": ["a"], "dev/swh_Latn.dev": ["b"]}))
    assert load_aligned(folder, ["sw"]) == {"swh_Latn": list(zip(SW, EN, strict=True))}
    assert load_aligned(f"{folder}/dev") == {"swh_Latn": [("b", "a")]}
    assert sorted(load_texts(f"{folder}/devtest")["swh_Latn"]) == sorted(SW)


def test_a_table_with_a_column_for_each_language_is_an_aligned_set(tmp_path):
    frame = pd.DataFrame({"ngaju": SW[::-1], "english": EN, "javanese": SW})
    aligned = load_aligned(str(write_files(tmp_path, {"test.csv": frame.to_csv()})))
    assert aligned == {"javanese": list(zip(SW, EN, strict=True)), "ngaju": list(zip(SW[::-1], EN, strict=True))}


def test_evaluate_takes_a_jobs_settings_and_its_own_advice(tmp_path):
    path = str(write_files(tmp_path, {"mine.tsv": bare(PAIRS.assign(note="a remark"))}) / "mine.tsv")

    def settings(measure, *overrides, data=path):
        return data_settings(measure, data, overrides, None, None, None)

    with pytest.raises(UserError, match=r"data\.parallel=\{path: FILE, languages: \[en, sw\]\}"):
        load_aligned(settings("retrieval"))
    advised = f"data.parallel={{path: {path}, languages: [sw, en], columns: [2, 1]}}"
    assert load_aligned(settings("retrieval", advised)) == {"sw": list(zip(SW, EN, strict=True))}
    assert settings("loss", "data.text.text_field=body").text[0].text_field == "body"
    write_files(tmp_path, {"job.yaml": "{model: {from: x}, task: {data: here, overlap: drop}}"})
    task = settings("probe", "task.columns.text=tweet", data=str(tmp_path / "job.yaml"))
    assert (task.data[0].path, task.overlap, task.columns.text) == (str(tmp_path / "here"), "drop", ["tweet"])
    with pytest.raises(UserError, match="probe takes settings under task"):
        settings("probe", "train.steps=5")
