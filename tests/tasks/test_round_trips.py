"""A task that other libraries write in any layout reads back as the same examples."""

import csv
import gzip
import json
import random

import datasets
import pandas as pd
import pytest

from tests.tasks.helpers import awkward_text, job_on
from xlm_platform import api
from xlm_platform.settings.finetuning import TaskData
from xlm_platform.tasks.dataset import load_dataset

SPLITS = ("train", "validation", "test")
CLASSES = ["positive", "neutral", "negative"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def separated(separator, **options):
    return lambda frame, path: frame.to_csv(path, sep=separator, **{"index": False} | options)


def from_a_spreadsheet(frame, path):
    rows = frame.rename(columns=str.title).to_csv(sep=";", index=False, lineterminator="\r\n")
    path.write_bytes(f"\ufeffOur data;\r\n;\r\n{rows};\r\n".encode())


FORMATS = [
    ("csv", separated(",")),
    ("csv", separated(",", index=True, quoting=csv.QUOTE_ALL)),
    ("csv", separated(";")),
    ("csv", separated("|")),
    ("csv", separated("\t")),
    ("csv", from_a_spreadsheet),
    ("tsv", separated("\t")),
    ("tsv", separated("\t", quoting=csv.QUOTE_ALL)),
    ("tsv", separated("\t", header=False)),
    ("tsv.gz", separated("\t")),
    ("jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
    ("json", lambda frame, path: frame.to_json(path, orient="records", indent=2)),
    ("json", lambda frame, path: path.write_text(json.dumps({"data": frame.to_dict("records")}))),
    ("jsonl.gz", lambda frame, path: path.write_bytes(gzip.compress(frame.to_json(orient="records").encode()))),
    ("parquet", lambda frame, path: frame.to_parquet(path)),
    ("arrow", lambda frame, path: frame.to_feather(path)),
]
PATHS = [
    "{code}/{split}",
    "{split}/{code}",
    "{split}-{code}",
    "{code}_{split}",
    "news.{split}.{code}",
    "news_{code}_{split}",
    "{split}/{code}_{split}",
    "data/{code}/{split}-00000-of-00001",
]
LANGUAGES = [("en", "sw"), ("pcm", "hau", "bbj"), ("english", "javanese"), ("zho_Hans", "zho_Hant"), ("mix", "eng")]


def frame_of(rng, mark, columns):
    rows = [[awkward_text(rng, f"{mark}{row}") for _ in columns] + [CLASSES[row % 3]] for row in range(9)]
    return pd.DataFrame(rows, columns=[*columns, "label"])


def examples_of(frame):
    return [(tuple(row[:-1]), (row[-1],)) for row in frame.values.tolist()]


def splits_of(dataset):
    return dict(zip(SPLITS, (dataset.train, dataset.dev, dataset.test), strict=True))


@pytest.mark.parametrize("seed", range(80))
def test_any_format_under_any_naming(tmp_path, seed):
    rng = random.Random(seed)
    suffix, write = FORMATS[seed % len(FORMATS)]
    naming = rng.choice(PATHS)
    codes = rng.choice(LANGUAGES)
    columns = rng.choice([["text"], ["tweet"], ["premise", "hypothesis"], ["sent_a", "sent_b"]])
    expected = {split: {} for split in SPLITS}
    for split in SPLITS:
        for code in codes:
            frame = frame_of(rng, split + code, columns)
            path = tmp_path / f"{naming.format(code=code, split=split)}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            write(frame, path)
            expected[split][code] = examples_of(frame)
    dataset = load_dataset(TaskData(data=str(tmp_path), source=codes[0], protocol="translate-train-all"))
    assert splits_of(dataset) == expected


@pytest.mark.parametrize("seed", range(10))
def test_tabs_without_quoting_keep_every_quote_and_with_it_every_line_break(tmp_path, seed):
    rng = random.Random(seed)
    texts = [rng.choice(['"{} a', '{} 2"', '"{}" b', "{}", 'a "{}"']).format(row) for row in range(30)]
    rows = [f"{CLASSES[row % 3]}\t{text}" for row, text in enumerate(texts)]
    (tmp_path / "train.tsv").write_text("\n".join(["category\ttext", *rows]))
    broken = [f"{text}\n\nmore" if rng.random() < 0.5 else f"{text}\tmore" for text in texts]
    pd.DataFrame({"category": CLASSES * 10, "text": broken}).to_csv(tmp_path / "dev.tsv", sep="\t", index=False)
    dataset = load_dataset(TaskData(data=str(tmp_path), score_on="dev"))
    assert [example.texts[0] for example in dataset.train["en"]] == texts
    assert [example.texts[0] for example in dataset.test["en"]] == [f"{text} more" for text in texts]


def tagged_sentences(rng, mark):
    lengths = [rng.randint(1, 6) for _ in range(12)]
    words = ["Asha", "#", '"', "Dar", "2", "a:b", "text"]
    return [
        ((f"{mark}{row}", *rng.choices(words, k=length)), tuple(rng.choices(TAGS, k=length + 1)))
        for row, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("suffix", "line"),
    [
        ("txt", "{word} {tag}"),
        ("tsv", "{word}\t{tag}"),
        ("conll", "{word} _ _ {tag}"),
        ("tsv", "{number}\t{word}\t{tag}"),
        ("bio", "sw:{word}\t{tag}"),
        ("conllu", "{number}\t{word}\t_\t{tag}" + "\t_" * 6),
    ],
)
def test_words_and_tags(tmp_path, seed, suffix, line):
    rng = random.Random(seed)
    expected = {split: {"sw": tagged_sentences(rng, split)} for split in SPLITS}
    for split in SPLITS:
        lines = []
        for words, tags in expected[split]["sw"]:
            lines += ["# sent_id = B"] * seed
            lines += [line.format(number=at + 1, word=word, tag=tags[at]) for at, word in enumerate(words)]
            lines.append("")
        (tmp_path / f"sw.{split}.{suffix}").write_text("\n".join(lines))
    dataset = load_dataset(TaskData(data=str(tmp_path)))
    assert (splits_of(dataset), dataset.metric) == (expected, "entity_f1")


def as_shards(parts, folder):
    for split, part in parts.items():
        for index in range(2):
            part.shard(2, index).to_parquet(folder / "sw" / f"{split}-0000{index}-of-00002.parquet")


@pytest.mark.parametrize("write", [as_shards, lambda parts, folder: parts.save_to_disk(folder / "sw", num_shards=None)])
@pytest.mark.parametrize("kind", ["classification", "tagging"])
def test_hugging_faces_forms_keep_the_names_and_the_order_of_their_classes(tmp_path, write, kind):
    rng = random.Random(0)
    expected = {}
    parts = datasets.DatasetDict()
    for split in SPLITS:
        if kind == "tagging":
            examples = tagged_sentences(rng, split)
            columns = {"tokens": [words for words, _ in examples]}
            columns["ner_tags"] = [[TAGS.index(tag) for tag in tags] for _, tags in examples]
            cast = ("ner_tags", datasets.Sequence(datasets.ClassLabel(names=TAGS)))
        else:
            examples = examples_of(frame_of(rng, split, ["text"]))
            columns = {"text": ["has no label", *(texts[0] for texts, _ in examples)], "label": [-1, *[0, 1, 2] * 3]}
            cast = ("label", datasets.ClassLabel(names=CLASSES))
        parts[split] = datasets.Dataset.from_dict(columns).cast_column(*cast)
        expected[split] = {"sw": examples}
    (tmp_path / "sw").mkdir()
    write(parts, tmp_path)
    dataset = load_dataset(TaskData(data=str(tmp_path)))
    assert splits_of(dataset) == expected
    assert list(dataset.task.labels) == (TAGS if kind == "tagging" else CLASSES)


def test_objects_stand_for_paths(tmp_path):
    rng = random.Random(0)
    frames = {split: frame_of(rng, split, ["sentence"]) for split in SPLITS}
    names = datasets.ClassLabel(names=["unacceptable", "acceptable"])
    cola = datasets.DatasetDict(
        (split, datasets.Dataset.from_pandas(frame.assign(label=[0, 1, 1] * 3)).cast_column("label", names))
        for split, frame in frames.items()
    )
    job = job_on("") | {"storage": str(tmp_path)}
    plan = api.plan(job | {"task": {"data": cola.filter(lambda _, row: row < 6, with_indices=True)}})
    assert (plan.metric, plan.labels) == ("matthews", {"unacceptable": 2, "acceptable": 4})
    plan = api.plan(job | {"task": {"data": {"en": frames, "yo": {"test": frames["test"][:4]}}}})
    assert plan.languages == {"en": {"train": 9, "dev": 9, "test": 9}, "yo": {"train": 0, "dev": 0, "test": 4}}
    task = {"train": {"path": frames["train"], "language": "sw"}, "test": [{"path": frames["test"], "language": "ha"}]}
    assert api.plan(job | {"task": task}).languages["ha"]["test"] == 9
