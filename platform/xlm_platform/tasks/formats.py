"""Tell what kind of file a task's file is, and read it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from xlm_models.config import TaskKind
from xlm_models.errors import UserError
from xlm_platform.settings.finetuning import Columns
from xlm_platform.storage.lines import numbered_lines, suffix_of
from xlm_platform.storage.location import Location
from xlm_platform.tables.formats import RECORD_SUFFIXES
from xlm_platform.tasks.columns import choose_columns, has_known_header, open_task_table
from xlm_platform.tasks.examples import TaskFile
from xlm_platform.tasks.read_table import NO_LABEL, read_examples
from xlm_platform.tasks.read_tagged import (
    Line,
    has_entity_tags,
    has_sentences_of_words,
    read_conllu,
    read_words_and_tags,
)

_SAMPLE_LINES = 400


def read_task_file(
    location: Location,
    kind: TaskKind | None = None,
    columns: Columns | None = None,
    like: TaskFile | None = None,
    may_be_unlabelled: bool = False,
) -> TaskFile:
    """Read a file as it is published. `like` is the task's first file, which settles what this one leaves open."""
    given = columns or Columns()
    suffix = suffix_of(location.base_name)
    if suffix == "conllu":
        return read_conllu(location, _lines(location), given)
    if suffix not in RECORD_SUFFIXES:
        sample = _sample(location)
        if suffix != "csv" and _is_tagged(location, sample, kind, given, like, may_be_unlabelled):
            return read_words_and_tags(location, list(_lines(location)), given)
        if like and may_be_unlabelled and suffix != "csv" and _is_bare_text(sample, like):
            return TaskFile(remarks=Counter({NO_LABEL: sum(bool(line.strip()) for _, line in _lines(location))}))
    like_columns = like.columns if like else None
    table, records = open_task_table(location, given, like_columns)
    if not records:
        return TaskFile()
    return read_examples(table, records, choose_columns(table, records, given, like_columns))


def _lines(location: Location) -> Iterator[Line]:
    return ((number, line.decode().replace("\r", " ")) for number, line, _ in numbered_lines(location))


def _sample(location: Location) -> list[Line]:
    first = [(number, line.decode()) for number, line, _ in itertools.islice(numbered_lines(location), _SAMPLE_LINES)]
    filled = [line.strip() for _, line in first if line.strip()]
    if not filled:
        raise UserError(f"{location} is empty.")
    if filled[0].count("\r") >= len(filled):
        raise UserError(f"{location} ends its lines with CR alone. Save it with LF or CRLF.")
    return [(number, line.replace("\r", " ")) for number, line in first]


def _is_tagged(
    location: Location,
    sample: Sequence[Line],
    kind: TaskKind | None,
    given: Columns,
    like: TaskFile | None,
    may_be_unlabelled: bool,
) -> bool:
    """Tell whether a file has a word on each line, and is no table of texts."""
    expected = kind or (like.kind if like else None)
    if expected not in (None, "tagging"):
        return False
    if has_entity_tags(sample):
        return True
    if has_sentences_of_words(sample):
        return bool(expected) or not has_known_header(open_task_table(location, given, None)[0])
    return bool(expected) and not (like and may_be_unlabelled and _is_bare_text(sample, like))


def _is_bare_text(sample: Sequence[Line], like: TaskFile) -> bool:
    """Tell whether each line holds an example's texts and nothing else, as in XTREME's test files."""
    lines = [line for _, line in sample if line.strip()]
    label = like.columns.label if like.columns and like.columns.by_name else None
    names_the_label = bool(label) and any((label or "").lower() in line.lower() for line in lines[:10])
    ends_in_labels = 2 * sum(line.rstrip('" ').endswith(tuple(like.first_places)) for line in lines) > len(lines)
    return not (names_the_label or ends_in_labels) and all(line.count("\t") + 1 == like.text_count for line in lines)
