"""Read a task's file as it is published: XNLI, PAWS-X, SIB-200, GLUE, CoNLL-U and BIO."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xlm_models.config import TaskKind
from xlm_models.errors import UserError
from xlm_platform.corpus.read.readers import json_records
from xlm_platform.languages.codes import check_code
from xlm_platform.storage.lines import numbered_lines, tab_fields, uncompressed
from xlm_platform.storage.location import Location

_TEXTS = [
    ("sentence1", "sentence2"),
    ("premise", "hypo"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1 string", "#2 string"),
    ("sentence",),
    ("text",),
]
# Each with the measure that GLUE reports for it, where that is not accuracy.
_LABELS = {
    "gold_label": None,
    "label": None,
    "category": None,
    "is_duplicate": "f1",
    "quality": "f1",
    "score": "pearson",
}
_SAME_LABEL = {"contradictory": "contradiction"}
_NO_MAJORITY = "-"
BIO_TAG = re.compile(r"O|[BIES]-\S+")

Line = tuple[int, str]


@dataclass(frozen=True)
class Example:
    texts: tuple[str, ...]  # A sentence, a pair, or for tagging the words.
    labels: tuple[str, ...]  # One, or one for each word.
    language: str | None = None  # If the file tells.


@dataclass(frozen=True)
class TaskFile:
    examples: list[Example] = field(default_factory=list)  # None at all if it has no labels, as GLUE's test files.
    kind: TaskKind = "classification"
    metric: str | None = None

    @property
    def texts(self) -> int:
        return 1 if self.kind == "tagging" else len(self.examples[0].texts)


def read_task_file(location: Location, kind: TaskKind | None = None, texts: int | None = None) -> TaskFile:
    """`texts` is how many an example has, if that is known. A bare file with no more columns has no labels."""
    suffix = uncompressed(location.base_name).rpartition(".")[2].lower()
    if suffix in ("jsonl", "json"):
        return _from_records(location, [(number, record) for number, record, _ in json_records(location)])
    lines = [(number, line.decode()) for number, line, _ in numbered_lines(location)]
    filled = [(number, line) for number, line in lines if line.strip()]
    if not filled:
        raise UserError(f"{location} is empty.")
    if filled[0][1].strip().count("\r") > len(filled) - 1:
        raise UserError(f"{location} ends its lines with CR alone. Save it with LF or CRLF.")
    lines, filled = ([(number, line.replace("\r", " ")) for number, line in own] for own in (lines, filled))
    if suffix == "conllu":
        return TaskFile(list(_sentences(_conllu_words(location, lines))), "tagging")
    separator = "," if suffix == "csv" else "\t"
    quoted = suffix == "csv" or all(re.fullmatch('"[^"]*"', name) for name in filled[0][1].split("\t"))
    header = [name.strip(' "').lower() for name in filled[0][1].split(separator)]
    if any(set(names) <= set(header) for names in _TEXTS) and len(header) > 1:
        rows = _csv_rows(location, lines, separator) if quoted or "category" in header else _tab_rows(filled)
        records = [(n, dict(zip(header, row, strict=True))) for n, row in _of_width(location, rows, len(header))]
        return _from_records(location, records[1:])
    if texts and all(len(line.split("\t")) == texts for _, line in filled) and not _looks_tagged(lines, filled):
        return TaskFile()
    if kind == "tagging" or (kind is None and _looks_tagged(lines, filled)):
        prefixes = {line.partition(":")[0] if ":" in line else "" for _, line in filled}
        language = min(prefixes) if len(prefixes) == 1 else ""  # WikiANN writes it before every word.
        return TaskFile(list(_sentences(_tagged_words(location, lines, language), language or None)), "tagging")
    return _without_header(location, list(_csv_rows(location, lines, separator) if quoted else _tab_rows(filled)))


def _from_records(location: Location, records: Sequence[tuple[int, Mapping[str, Any]]]) -> TaskFile:
    fields = records[0][1] if records else {}
    if not (texts := next((names for names in _TEXTS if set(names) <= fields.keys()), None)):
        raise UserError(f"{location} has no examples under `text`, `sentence`, or `sentence1` and `sentence2`.")
    if not (label := next((name for name in _LABELS if name in fields), None)):
        return TaskFile()
    examples = []
    for number, record in records:
        if any(record.get(name) is None for name in (*texts, label)):
            raise UserError(f"{location}, line {number:,}, lacks one of {', '.join((*texts, label))}.")
        examples += _example(location, number, [record[name] for name in texts], record[label], record.get("language"))
    return TaskFile(examples, "regression" if label == "score" else "classification", _LABELS[label])


def _without_header(location: Location, rows: Sequence[tuple[int, list[str]]]) -> TaskFile:
    """XTREME's pair and label, a text and its label, or CoLA's source, label, judgement and sentence."""
    width = max(index for index, cell in enumerate(["x", *rows[0][1]]) if cell.strip())
    cola = width == 4 and rows[0][1][1] in ("0", "1")
    if not cola and (width not in (2, 3) or _opens_with_a_header(rows, width)):
        raise UserError(
            f"{location} is in no known layout. Give it a header with tab-separated columns `text` and `label`, "
            "or `sentence1`, `sentence2` and `label`."
        )
    parts = (
        (number, row[3:], row[1]) if cola else (number, row[:-1], row[-1])
        for number, row in _of_width(location, rows, width)
    )
    return TaskFile([one for part in parts for one in _example(location, *part)], metric="matthews" if cola else None)


def _opens_with_a_header(rows: Sequence[tuple[int, list[str]]], width: int) -> bool:
    """Of names that we do not know, as `tweet` and `mood`. It would become an example, with a class of its own."""
    first = [cell.strip().lower() for cell in rows[0][1][:width]]
    others = Counter(row[width - 1].strip().lower() for _, row in rows[1:] if len(row) >= width)
    return first[-1] not in others and (bool(_LABELS.keys() & first) or min(others.values(), default=0) >= 10)


def _example(
    location: Location, number: int, texts: Sequence[Any], label: Any, language: str | None = None
) -> list[Example]:
    if not (label := str(label).strip()):
        raise UserError(f"{location}, line {number:,}, has no label.")
    if language:
        check_code(str(language), f"{location}, line {number:,},")
    cleaned = tuple(" ".join(str(text).split()) for text in texts)
    return [] if label == _NO_MAJORITY else [Example(cleaned, (_SAME_LABEL.get(label, label),), language)]


def _tab_rows(lines: Iterable[Line]) -> Iterator[tuple[int, list[str]]]:
    return ((number, tab_fields(line)) for number, line in lines)


def _csv_rows(location: Location, lines: Sequence[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, done = csv.reader((line + "\n" for _, line in lines), delimiter=separator, strict=True), 0
    try:
        for row in reader:
            done = reader.line_num
            if any(map(str.strip, row)):
                yield done, row
    except csv.Error as error:
        raise UserError(
            f"{location}, line {done + 1:,}, has a quote that is out of place or never closed ({error})."
        ) from None


def _of_width(location: Location, rows: Iterable[tuple[int, list[str]]], width: int) -> Iterator[tuple[int, list[str]]]:
    for number, row in rows:
        if len(row) < width or any(map(str.strip, row[width:])):
            raise UserError(f"{location}, line {number:,}, has {len(row)} columns, and the first line has {width}.")
        yield number, row[:width]


def _looks_tagged(lines: Sequence[Line], filled: Sequence[Line]) -> bool:
    fields = [line.strip().split("\t" if "\t" in line else None) for _, line in filled[:200]]
    in_sentences = any(not line.strip() for _, line in lines[filled[0][0] : filled[-1][0]])
    return all(BIO_TAG.fullmatch(own[-1]) for own in fields) or (
        in_sentences and all(len(own) == 2 for own in fields) and sum(" " in own[0] for own in fields) < len(fields) / 2
    )


def _conllu_words(location: Location, lines: Iterable[Line]) -> Iterator[tuple[str, str] | None]:
    for number, line in lines:
        if not line.strip():
            yield None
        elif not line.startswith("#"):
            [(_, fields)] = _of_width(location, [(number, line.split("\t"))], 10)
            if fields[0].isdecimal():  # 1-2 is a contraction of words that follow, and 5.1 an empty node.
                yield fields[1], fields[3]


def _tagged_words(location: Location, lines: Sequence[Line], language: str) -> Iterator[tuple[str, str] | None]:
    """The word is the first field and the tag the last."""
    for number, line in lines:
        fields = line.rstrip(" \t").split("\t" if "\t" in line.rstrip(" \t") else " ")
        if not line.strip() or fields[0] == "-DOCSTART-":
            yield None
        elif len(fields) < 2:
            raise UserError(f"{location}, line {number:,}, should hold a word and its tag.")
        else:
            yield fields[0].removeprefix(f"{language}:" if language else ""), fields[-1].strip()


def _sentences(words: Iterable[tuple[str, str] | None], language: str | None = None) -> Iterator[Example]:
    sentence: list[tuple[str, str]] = []
    for word in [*words, None]:
        if word:
            sentence.append(word)
        elif sentence:
            yield Example(tuple(text for text, _ in sentence), tuple(tag for _, tag in sentence), language)
            sentence = []
