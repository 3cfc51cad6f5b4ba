"""What is read of a task, what is refused, and how both are shown."""

import json
import subprocess
import sys
import unicodedata

import huggingface_hub
import pytest
from typer.testing import CliRunner

from tests.corpus.helpers import write_files
from tests.tasks.helpers import job_on, planned, scored_rows, table
from xlm_models.errors import UserError
from xlm_platform import api
from xlm_platform.cli.commands import app
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.tasks.dataset import load_dataset

TRAIN_AND_DEV = {"train.tsv": table("train"), "dev.tsv": table("dev")}


def tagged(mark, *tags):
    return [f"{mark}{number} {tag}" for number, tag in enumerate(tags)] + [""]


def labelled(*labels):
    return {f"{split}.tsv": table(split, labels) for split in ("train", "dev", "test")}


def test_a_cross_lingual_job_trains_on_its_source_alone(tmp_path):
    files = {
        f"{name}/{split}.tsv": table(name + split) for name in ("english", "toba_batak") for split in ("train", "test")
    }
    plan = planned(tmp_path, files | {"english/valid.tsv": table("dev")})
    assert plan.labels == {"bad": 2, "good": 2}
    assert plan.languages["toba_batak"] == {"train": 0, "dev": 0, "test": 4}
    assert [(file.language, file.rows, file.used) for file in plan.files if file.split == "train"] == [
        ("english", 4, True),
        ("toba_batak", 4, False),
    ]
    apart = {"train": str(tmp_path / "english/train.tsv"), "test": str(tmp_path / "toba_batak/test.tsv")}
    assert scored_rows(api.plan(job_on(tmp_path, **apart))) == {"toba_batak": 4}


@pytest.mark.parametrize(
    ("folder", "code"), [("swa", "swa"), ("pcm", "pcm"), ("ner", "en"), ("rte", "en"), ("new", "en")]
)
def test_a_lone_folder_is_a_language_if_its_code_is_known(tmp_path, folder, code):
    plan = planned(tmp_path / folder, labelled("a", "b"))
    assert scored_rows(plan) == {code: 2}
    assert any("Nothing tells the language" in note for note in plan.notes) == (code == "en")


def test_a_language_column_in_any_spelling(tmp_path):
    def rows(mark):
        return table(mark, ["a\ten", "b\ten", "a\tsw", "b\tsw", "a\tSW"], "text\tlabel\tLang")

    assert scored_rows(planned(tmp_path, {"train.tsv": rows("train"), "test.tsv": rows("test")})) == {"en": 2, "sw": 3}
    with pytest.raises(UserError, match="says ha, and its rows say en, sw"):
        planned(tmp_path, {"x/ha/test.tsv": rows("other")}, test=str(tmp_path / "x"))


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({"test_1.tsv": table("a"), "test_2.tsv": table("b")}, 8),
        ({"test_1.tsv": table("a"), "test_2.tsv": table("a")}, 4),
        ({"test.tsv": table("a"), "test copy.tsv": table("a"), "test_small.tsv": table("a")[:3]}, 4),
        ({"test_a.tsv": table("a"), "test_a_masked.tsv": table("a", ["bad"] * 4)}, 4),
    ],
)
def test_shards_add_up_and_copies_count_once(tmp_path, files, rows):
    load = load_dataset(TaskData(data=str(write_files(tmp_path, TRAIN_AND_DEV | files))))
    assert [example.labels[0] for example in load.test["en"]] == ["good", "bad"] * (rows // 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.tsv": table("a"), "test_fixed.tsv": table("b")}, r"test\.tsv and .*test_fixed\.tsv both hold test"),
        ({"test.tsv": table("a"), "test.csv": table("b")}, "both hold test"),
        ({"test_100.tsv": table("a"), "test_500.tsv": table("b")}, "both hold test"),
        ({"test.tsv": table("a"), "test_2.tsv": table("a", ["bad", "good"] * 2)}, "the same texts different labels"),
        ({"test-00000-of-00002.tsv": table("a")}, "one of 2 shards, and 1 are there"),
        ({"test.tsv": table("a"), "test-en.tsv": table("b")}, r"Nothing tells the language of .*test\.tsv"),
    ],
)
def test_rivals_are_refused_by_name(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        planned(tmp_path, TRAIN_AND_DEV | files)


def test_files_that_are_listed_add_up(tmp_path):
    files = TRAIN_AND_DEV | {"test.tsv": table("a"), "test_more.tsv": table("b")}
    assert scored_rows(planned(tmp_path, files, test=str(tmp_path / "test*"))) == {"en": 8}


def test_columns_are_recognised_or_listed_or_named(tmp_path):
    files = {name: table(name, ["a\tx", "b\ty"] * 2, "Review\tfood\tservice") for name in ("train.tsv", "test.tsv")}
    with pytest.raises(UserError, match=r"It has Review, food, service\. Name them: task\.columns"):
        planned(tmp_path, files)
    assert list(planned(tmp_path, {}, columns={"text": "review", "label": 3}).labels) == ["x", "y"]
    with pytest.raises(UserError, match=r"task\.columns has 'body'"):
        planned(tmp_path, {}, columns={"text": "body", "label": "food"})
    plan = planned(tmp_path, {name: table(name, header="post\tmood") for name in files})
    assert (plan.columns, scored_rows(plan)) == ({"text": ["post"], "label": ["mood"]}, {"en": 4})


def test_a_label_that_is_called_like_a_column_makes_no_header(tmp_path):
    files = {name: table(name, ["question", "answer"] * 2)[1:] for name in ("train.tsv", "dev.tsv", "test.tsv")}
    assert planned(tmp_path, files).labels == {"answer": 2, "question": 2}


def test_twins_are_one_class_unless_they_are_named(tmp_path):
    files = labelled("1", "1.0", "sport", "Sport", "sport", "é", unicodedata.normalize("NFD", "é"))
    assert planned(tmp_path, files).labels == {"1": 2, "sport": 3, "é": 2}
    assert planned(tmp_path, {}, rename_labels={"Sport": "Sport", "1.0": "sport"}).labels["Sport"] == 1


def test_numbers_keep_their_order_and_fractions_are_scores(tmp_path):
    assert list(planned(tmp_path, labelled(*range(11, -1, -1))).labels) == list(map(str, range(12)))
    plan = planned(tmp_path, labelled(1, 1.5, 2))
    assert (plan.kind, plan.metric) == ("regression", "pearson")
    assert planned(tmp_path, {}, kind="classification").metric == "accuracy"
    with pytest.raises(UserError, match="decimal comma"):
        planned(tmp_path, labelled(1, "1,5", 2))
    assert planned(tmp_path, {}, kind="regression").examples[1].labels == ["1.5"]


def test_minus_one_is_shown_and_can_be_dropped(tmp_path):
    assert planned(tmp_path, labelled(0, 1, -1)).labels == {"-1": 1, "0": 1, "1": 1}
    assert planned(tmp_path, {}, drop_labels=-1).languages == {"en": {"train": 2, "dev": 2, "test": 2}}
    secret = planned(tmp_path, labelled(0, 1, 0, 1) | {"test.tsv": table("test", [-1] * 9)})
    assert scored_rows(secret) == {"en": 4}


@pytest.mark.parametrize("label", [["a", "b"], "['a', 'b']"])
def test_a_list_is_no_class(tmp_path, label):
    rows = [json.dumps({"text": f"t{number}", "label": [label, "c"][number % 2]}) for number in range(4)]
    with pytest.raises(UserError, match="only one label"):
        planned(tmp_path, {"train.jsonl": rows, "test.jsonl": rows})


def test_a_label_that_training_lacks_matters_only_in_the_chosen_languages(tmp_path):
    files = {
        f"{code}/{split}.tsv": table(code + split) for code in ("eng", "yor") for split in ("train", "dev", "test")
    }
    files["tir/dev.tsv"] = files["tir/test.tsv"] = table("tir", ["good", "other"])
    assert "task.drop_labels=[other]" in planned(tmp_path, files).objections[0]
    assert not planned(tmp_path, {}, languages="yor").objections
    assert scored_rows(planned(tmp_path, {}, drop_labels="other"))["tir"] == 1


def test_a_stray_tag_is_named_with_its_line(tmp_path):
    files = {"train.txt": tagged("a", "B-PER", "I-PER", "O") * 3, "test.txt": tagged("b", "B-PER", "O", "O", "0")}
    with pytest.raises(UserError, match=r"test\.txt, line 4, has the tag '0'"):
        planned(tmp_path, files)
    assert planned(tmp_path, {}, rename_labels={"0": "O"}).metric == "entity_f1"
    assert planned(tmp_path, {}, metric="accuracy").metric == "accuracy"


def test_an_entity_type_that_training_lacks_is_said_and_can_be_left_out(tmp_path):
    files = {"en/train.txt": tagged("a", "U-PER", "O") * 3, "sw/test.txt": tagged("b", "U-PER", "B-DATE", "L-DATE")}
    plan = planned(tmp_path, files)
    assert plan.metric == "entity_f1"
    assert any("2 words tagged B-DATE, L-DATE" in note for note in plan.notes)
    assert load_dataset(TaskData(data=str(tmp_path), drop_labels="DATE")).test["sw"][0].labels == ("U-PER", "O", "O")


def test_overlap_of_short_texts_is_refused_until_it_is_dropped_or_kept(tmp_path):
    files = {"train.tsv": table("短", "ab" * 4), "dev.tsv": table("dev", "ab"), "test.tsv": table("短", "aba")}
    with pytest.raises(UserError, match="3 of the 3 test examples in en"):
        load_dataset(TaskData(data=str(write_files(tmp_path, files))))
    for choice, rows in [("keep", 8), ("drop", 5)]:
        dataset = load_dataset(TaskData(data=str(tmp_path), overlap=choice))
        assert (len(dataset.train["en"]), len(dataset.test["en"])) == (rows, 3)
        assert any("3 of the 3" in note for note in dataset.findings.notes)


def test_a_hub_address_is_fetched_by_huggingface_hub(tmp_path, monkeypatch):
    commit = "a" * 40
    repository = tmp_path / "datasets--owner--news"
    write_files(repository, {"refs/main": commit, "refs/v2": commit})
    write_files(repository / "snapshots" / commit / "yor", labelled("a", "b"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for address in ("owner/news", "owner/news@v2/yor", "owner/news/**/*.tsv"):
        assert scored_rows(api.plan(job_on(f"hf://datasets/{address}"))) == {"yor": 2}
    with pytest.raises(UserError, match="Cannot fetch hf://datasets/owner/other"):
        api.plan(job_on("hf://datasets/owner/other"))


def test_the_command_shows_files_labels_metric_and_examples_as_text(tmp_path):
    write_files(tmp_path, labelled("[red]a", "\x1b[2Jb") | {"job.yaml": "{model: {from: x}, task: {data: .}}"})
    shown = " ".join(CliRunner().invoke(app, ["plan", str(tmp_path / "job.yaml")]).stdout.split())
    for part in ("dev.tsv dev en 2", "[red]a 1", "Metric accuracy", r"train line 1 -> \x1b[2Jb"):
        assert part in shown
    command = [sys.executable, "-X", "importtime", "-m", "xlm_platform", "plan", str(tmp_path / "job.yaml"), "--json"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout)["languages"] == {"en": {"train": 2, "dev": 2, "test": 2}}
    assert not {"ray", "torch", "mlflow"} & {line.split()[-1] for line in ran.stderr.splitlines()}


def test_a_word_in_a_test_files_name_is_not_taken_for_english(tmp_path):
    (tmp_path / "train.tsv").write_text("text\tlabel\n" + "".join(f"line {n}\t{n % 2}\n" for n in range(20)))
    (tmp_path / "test_yoruba.tsv").write_text("text\tlabel\nbawo ni\t0\no dabo\t1\n")
    with pytest.raises(UserError, match="yoruba may be a language"):
        load_dataset(TaskData(data=str(tmp_path)))
    test_file = str(tmp_path / "test_yoruba.tsv")
    named = load_dataset(TaskData(data=str(tmp_path), test={"path": test_file, "language": "yo"}))
    assert (list(named.train), list(named.test)) == (["en"], ["yo"])
