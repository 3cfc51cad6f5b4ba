"""Tasks in the layouts that they are published in, and their metrics."""

import json

import pytest

from tests.corpus.helpers import write_files
from xlm_models.config import Task
from xlm_models.errors import UserError
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.storage.location import Location
from xlm_platform.tasks.dataset import load_dataset
from xlm_platform.tasks.formats import read_task_file
from xlm_platform.tasks.metrics import measure, only_answer

A, B = '"Open quote, never closed', 'He said "no".'
PAIR = [((A, B), ("contradiction",))]
TAGGED = [(("Dar", "es", "."), ("B-LOC", "I-LOC", "O")), (("\u200b", "a:b"), ("O", "O"))]
CONLLU = [
    "# text = zum",
    "1-2\tzum" + "\t_" * 8,
    "1\tzu\t_\tADP" + "\t_" * 6,
    "2\t#\t_\tSYM" + "\t_" * 6,
    "2.1\tx" + "\t_" * 8,
]
FILES = {
    "xtreme.tsv": ([f"{A}\t{B}\tcontradiction"], PAIR, None),
    "multinli.train.sw.tsv": (["premise\thypo\tlabel", f"{A}\t{B}\tcontradictory"], PAIR, None),
    "mnli.tsv": (
        ["sentence1\tsentence2\tlabel1\tgold_label", "a\tb\tneutral\t-", f"{A}\t{B}\tneutral\tcontradiction"],
        PAIR,
        None,
    ),
    "mnli.jsonl": ([json.dumps({"sentence1": A, "sentence2": B, "gold_label": "contradiction"})], PAIR, None),
    "resaved.tsv": (["sentence1\tsentence2\tlabel", 'a\t"He said ""no""."\t1'], [(("a", B), ("1",))], None),
    "sib.tsv": (
        ["index_id\tcategory\ttext", '1\tsports\t"He said ""no""."', '2\ttravel\t"a\tb"'],
        [((B,), ("sports",)), (("a b",), ("travel",))],
        None,
    ),
    "all-quoted.tsv": (['"a"\t"b"\t"1"'], [(("a", "b"), ("1",))], None),
    "trailing.tsv": (["a\tb\t1\t"], [(("a", "b"), ("1",))], None),
    "own.csv": (["Text,Label", '"a, b",x'], [(("a, b",), ("x",))], None),
    "cola.tsv": ([f"gj04\t0\t*\t{A}"], [((A,), ("0",))], "matthews"),
    "sst.tsv": (["sentence\tlabel", f"{A} \t1"], [((A,), ("1",))], None),
    "mrpc.tsv": (["Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", f"1\t7\t8\t{A}\t{B}"], [((A, B), ("1",))], "f1"),
    "qqp.tsv": (["id\tquestion1\tquestion2\tis_duplicate", f"7\t{A}\t{B}\t0"], [((A, B), ("0",))], "f1"),
    "qnli.tsv": (["index\tquestion\tsentence\tlabel", f"7\t{A}\t{B}\tentailment"], [((A, B), ("entailment",))], None),
    "stsb.tsv": (["index\tsentence1\tsentence2\tscore", f"7\t{A}\t{B}\t3.800"], [((A, B), ("3.800",))], "pearson"),
    "unlabelled.tsv": (["index\tsentence", f"0\t{A}"], [], None),
    "de.conllu": (CONLLU, [(("zu", "#"), ("ADP", "SYM"))], None),
    "wikiann": (["sw:Dar\tB-LOC", "sw:es\tI-LOC", "sw:.\tO", "", "", "sw:\u200b\tO", "sw:a:b\tO"], TAGGED, None),
    "masakha.txt": (["-DOCSTART- O", "", "Dar B-LOC", "es I-LOC", ". O", "", "\u200b O", "a:b O"], TAGGED, None),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "saved", [lambda lines: "\n".join(lines), lambda lines: "\ufeff" + "\r\n".join([*lines, "", ""])]
)
def test_each_layout(tmp_path, name, saved):
    lines, expected, metric = FILES[name]
    read = read_task_file(Location.of(write_files(tmp_path, {name: saved(lines)}) / name))
    assert ([(one.texts, one.labels) for one in read.examples], read.metric) == (expected, metric)


def rows(count, labels="xy", mark=""):
    return [f"{mark}a{number}\tb\t{labels[number % len(labels)]}" for number in range(count)]


def loaded(folder, files, **settings):
    return load_dataset(TaskData(data=str(write_files(folder, files)), **settings))


def sizes_in(folder, files, **settings):
    """The rows of each split, of files that may repeat each other's texts."""
    return sizes(loaded(folder, files, overlap="keep", **settings))


def sizes(dataset):
    splits = (dataset.train, dataset.dev, dataset.test)
    return [{code: len(examples) for code, examples in split.items()} for split in splits]


def test_xnli_as_published(tmp_path):
    table = [
        "language\tgold_label\tsentence1\tsentence2",
        *(f"{code}\t{label}\ta\tb" for code in ("en", "sw") for label in "xyx"),
    ]
    files = {"xnli.dev.tsv": table[:-1], "xnli.test.tsv": table, "README.md": "about"}
    files |= {
        f"multinli/multinli.train.{code}.tsv": ["premise\thypo\tlabel", *rows(n)]
        for code, n in [("en", 20), ("sw", 10)]
    }
    assert sizes_in(tmp_path, files) == [{"en": 20}, {"en": 3}, {"en": 3, "sw": 3}]
    assert sizes_in(tmp_path, {}, protocol="translate-train-all", max_train=15)[:2] == [
        {"en": 15, "sw": 10},
        {"en": 3, "sw": 2},
    ]
    assert sizes_in(tmp_path, {}, languages=["swh"]) == [{"en": 20}, {"en": 3}, {"en": 3, "sw": 3}]
    assert sizes_in(tmp_path, {"mt/xnli.test.en.tsv": table})[2] == {
        "en": 3,
        "sw": 3,
    }  # Translations into English.


def test_glues_folders_hold_their_originals_too(tmp_path):
    files = {
        "train.tsv": rows(20),
        "dev.tsv": rows(4, mark="d"),
        "dev_ids.tsv": ["1\t2"],
        "msr_paraphrase_train.txt": rows(9),
    }
    files |= {"original/raw/in_domain_train.tsv": rows(20), "original/sts-dev.tsv": ["a\tb\tc\td\te"]}
    assert sizes_in(tmp_path / "rte", files) == [{"en": 18}, {"en": 2}, {"en": 4}]


def test_folders_beside_english_are_languages_and_a_choice_is_exact(tmp_path):
    files = {
        f"{code}/{split}.tsv": rows(10)
        for code in ("en", "simple", "zh-min-nan", "zho_Hans", "zho_Hant")
        for split in ("train", "test")
    }
    assert sizes_in(tmp_path, files)[::2] == [
        {"en": 9},
        dict.fromkeys(["en", "simple", "zh-min-nan", "zho_Hans", "zho_Hant"], 10),
    ]
    assert list(loaded(tmp_path, {}, languages=["zho_Hans"], overlap="keep").test) == ["en", "zho_Hans"]


def test_each_treebank_has_a_row_of_its_own(tmp_path):
    files = {
        f"{name}.conllu": [*CONLLU, ""] * n
        for name, n in [("en_gum-ud-train", 5), ("en_gum-ud-test", 1), ("en_ewt-ud-test", 2), ("de_pud-ud-test", 3)]
    }
    assert sizes_in(tmp_path, files)[2] == {"de": 3, "en": 1, "en ewt": 2}


def test_xtremes_test_files_have_no_labels(tmp_path):
    tagged = ["học sinh\tNOUN", "đi\tVERB", ".\tPUNCT", ""] * 3
    for name, labelled, bare in [("pairs", rows(3), ["a\tb"]), ("tags", tagged, ["học sinh", "", "đi"])]:
        assert sizes_in(tmp_path / name, {"train-en.tsv": labelled, "dev-vi.tsv": labelled, "test-vi.tsv": bare})[
            2
        ] == {"vi": 3}


def test_with_no_labelled_test_the_choice_is_not_made_on_what_is_reported(tmp_path):
    files = {
        "train.tsv": rows(50),
        "train.txt": rows(50),
        "dev_matched.tsv": rows(4, mark="d"),
        "dev_mismatched.tsv": rows(6, mark="d"),
    }
    dataset = loaded(tmp_path, files | {"test.tsv": ["index\tsentence1\tsentence2", "0\ta\tb"]})
    assert sizes(dataset) == [{"en": 45}, {"en": 5}, {"en": 4, "en mismatched": 6}]
    assert not set(dataset.dev["en"]) & {*dataset.train["en"], *dataset.test["en"]}


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        (
            {"train.tsv": rows(9), "test-sw.tsv": rows(4, "01")},
            {},
            "in sw have the label '0', '1', and the training examples only x, y",
        ),
        ({"train.tsv": [*rows(3), "a\tx"], "test.tsv": rows(4)}, {}, "line 4, has 2 tab-separated columns, not 3"),
        ({"train.tsv": rows(9), "test.conllu": CONLLU}, {}, "not of the same task"),
        (
            {"train-de.tsv": rows(9), "train-fr.tsv": rows(9)},
            {},
            "no training examples in English. There are some in de, fr",
        ),
        ({"train.tsv": rows(9)}, {}, "no labelled test or dev examples"),
        (
            {"train.tsv": rows(9), "test-sw.tsv": rows(4)},
            {"protocol": "translate-train"},
            "needs training examples in sw",
        ),
        ({"train.tsv": rows(9), "test.tsv": rows(4)}, {"metric": "pearson"}, "this task has accuracy, f1, matthews"),
        (
            {"train.tsv": rows(9, mark="long " * 9), "test.tsv": rows(4, mark="long " * 9)},
            {},
            "4 of the 4 test examples in en",
        ),
        ({"train.csv": ["text,label", '"open,x', "b,y"]}, {}, "line 2, has a quote"),
        ({"train.txt": "a O\rb O\rc O\n"}, {}, "CR alone"),
        ({"train.tsv": ["tweet\tmood\ttopic", *["a\tx\tp", "b\ty\tq"] * 10]}, {}, "It has tweet, mood, topic"),
        ({"train.tsv": ["a\tb\tc\td\te"]}, {}, "no known layout"),
        ({"data.tsv": rows(9)}, {}, "found no files"),
    ],
)
def test_a_task_that_cannot_be_run_is_explained(tmp_path, files, settings, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, files, **settings)


def test_metrics_on_counts_worked_by_hand():
    true, guessed = [[x] for x in "11110000"], [[x] for x in "11101100"]
    assert measure(Task("classification", ("0", "1")), true, guessed) == pytest.approx(
        {"accuracy": 5 / 8, "f1": 6 / 9, "matthews": 4 / 240**0.5}
    )
    scores = measure(Task("regression", ("score",)), [["1"], ["2"], ["3"]], [["1"], ["2"], ["9"]])
    assert scores == pytest.approx({"pearson": 8 / 76**0.5, "spearman": 1})
    assert measure(Task("regression", ("score",)), [["1"], ["2"]], [["1"], ["1"]]) == {"pearson": 0, "spearman": 0}
    assert (only_answer(true, [["1"]] * 8), only_answer(true, guessed)) == ("1", None)


def test_an_entity_counts_only_when_whole():
    true = [["B-PER", "I-PER", "B-PER", "O", "B-LOC", "I-LOC"], ["B-ORG"]]
    guessed = [["I-PER", "I-PER", "B-PER", "O", "B-LOC", "I-ORG"], ["O"]]
    task = Task("tagging", ("O", "B-PER", "I-PER", "B-LOC", "I-LOC", "B-ORG", "I-ORG"))
    assert measure(task, true, guessed) == {"entity_f1": 2 * 2 / (4 + 4), "accuracy": 4 / 7}
