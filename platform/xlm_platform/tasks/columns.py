"""Which columns of a task's table hold the texts, the label and the language."""

import itertools
import re
from collections.abc import Sequence

from xlm_models.errors import UserError
from xlm_platform.output.quoting import quoted
from xlm_platform.settings.finetuning import Columns
from xlm_platform.storage.location import Location
from xlm_platform.tables.formats import open_table
from xlm_platform.tables.table import ABSENT, Record, Table, value_of
from xlm_platform.tasks.examples import UsedColumns

# Of several that a table has, the first is read.
_TEXTS = [
    ("tokens",),
    ("words",),
    ("sentence1", "sentence2"),
    ("premise", "hypo"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1 string", "#2 string"),
    ("text", "text_pair"),
    ("sentence",),
    ("text",),
]
_LABELS = ("gold_label", "label", "ner_tags", "labels", "category", "is_duplicate", "quality", "score", "tags", "upos")
_LANGUAGES = ("language", "lang", "language_code", "lang_code", "locale")
_KNOWN_NAMES = {*itertools.chain(*_TEXTS), *_LABELS, *_LANGUAGES}
_BOOKKEEPING = re.compile(r"(.*[_ ])?(id|idx|index|guid|uid|url)|unnamed: \d+|__index_level_\d+__|split|", re.I)
_SIDE_OF_A_PAIR = re.compile(r"(?P<stem>.+?)[_ ]?(?P<side>[12ab])", re.I)
_LIKE_A_NAME = re.compile(r"[^\W\d][\w.-]{0,29}( [\w.-]{1,20}){0,2}|")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SAMPLE_ROWS = 500
_MOST_TITLE_ROWS = 4
COLA = UsedColumns(("4",), "2", by_name=False)
HOW_TO_NAME_COLUMNS = "Name them: task.columns={text: NAME, label: NAME}, with text: [NAME, NAME] for pairs."


def open_task_table(location: Location, given: Columns, like: UsedColumns | None) -> tuple[Table, list[Record]]:
    """Open a table, and return its first rows too. `like` has the columns of the task's first file."""
    names = _KNOWN_NAMES | {name.lower() for name in _names_of(given, like) if not name.isdigit()}
    table = open_table(location, names.__contains__)
    sample = _sample(table)
    if table.has_header and _header_is_an_example(table, sample, names):
        names = set()
    elif not table.has_header and (like is None or like.by_name) and (header := _unknown_header(sample)):
        names = {cell.strip().lower() for cell in header.values()}
    else:
        return table, sample
    table = open_table(location, names.__contains__)
    return table, _sample(table)


def has_known_header(table: Table) -> bool:
    return table.has_header and bool(_known_texts(table, [])) and bool(table.column(*_LABELS))


def choose_columns(table: Table, sample: Sequence[Record], given: Columns, like: UsedColumns | None) -> UsedColumns:
    """Take the columns that are given, then those with known names, and then what is left, if that is unambiguous."""
    texts = tuple(_given(table, sample, name) for name in given.text or ())
    label = _label_column(table, sample, given, like)
    language = _given(table, sample, given.language) if given.language else None
    if not table.has_header:
        return _without_header(table, sample, UsedColumns(texts, label, language, by_name=False), like)
    texts = texts or _texts_like(table, like) or _known_texts(table, sample)
    language = language or _usual_language(table, label)
    is_unlabelled = not label and like and like.label and _texts_like(table, like)
    if not (texts and label) and not is_unlabelled:
        rest = _other_columns(table, sample, (*texts, label, language))
        texts, label = _from_the_rest(table, sample, texts, label, rest)
    return UsedColumns(texts, label, language)


def _usual_language(table: Table, label: str | None) -> str | None:
    column = table.column(*_LANGUAGES)
    return None if column == label else column


def _other_columns(table: Table, sample: Sequence[Record], taken: Sequence[str | None]) -> list[str]:
    """Return the columns that are left, without ids and the like, and without those that are mostly blank."""
    names = [name for name in table.columns if name not in taken and not _BOOKKEEPING.fullmatch(name)]
    return [name for name in names if 2 * _cells(sample, name).count("") <= len(sample)]


def _names_of(given: Columns, like: UsedColumns | None) -> list[str]:
    names = [*(given.text or ()), given.label, given.language]
    if like:
        names += [*like.texts, like.label]
    return [name for name in names if name]


def _sample(table: Table) -> list[Record]:
    return [record for _, record, _ in itertools.islice(table.rows(table.columns), _SAMPLE_ROWS)]


def _header_is_an_example(table: Table, sample: Sequence[Record], names: set[str]) -> bool:
    """Tell whether the header's only known name is a label, such as `question`, that other rows have too."""
    known = [column for column in table.columns if column.lower() in names]
    rows = (record for record in sample if list(record.values()) != table.columns)
    return len(known) == 1 and any(record.get(known[0]) == known[0] for record in rows)


def _unknown_header(sample: Sequence[Record]) -> Record | None:
    """Find a header of unknown names: a row that, with any titles above it, is out of place among labels or numbers."""
    for index in reversed(range(min(_MOST_TITLE_ROWS, len(sample) - 2))):
        cells = [cell.strip() for cell in sample[index].values()]
        is_like_a_header = all(map(_LIKE_A_NAME.fullmatch, cells)) and sum(map(bool, cells)) > 1
        if is_like_a_header and _are_out_of_place(sample[: index + 1], sample[index + 1 :]):
            return sample[index]
    return None


def _are_out_of_place(top: Sequence[Record], below: Sequence[Record]) -> bool:
    verdicts = []
    for column in top[-1]:
        values = {cell.casefold() for cell in _cells(below, column)}
        cells = [cell.casefold() for cell in _cells(top, column) if cell]
        are_numbers = all(map(NUMBER.fullmatch, values))
        if are_numbers or 2 * len(values) <= len(below):
            verdicts.append(values.isdisjoint(cells) and not (are_numbers and any(map(NUMBER.fullmatch, cells))))
    return bool(verdicts) and all(verdicts)


def _given(table: Table, sample: Sequence[Record], name: str) -> str:
    if column := _find(table, sample, name):
        return column
    raise UserError(f"task.columns has {quoted(name)}, and {table.location} has the columns {table.listed_columns}.")


def _find(table: Table, sample: Sequence[Record], name: str) -> str | None:
    if column := table.column(name):
        return column
    if name.isdigit() and 1 <= int(name) <= len(table.columns):
        return table.columns[int(name) - 1]
    return name if sample and value_of(sample[0], name) is not ABSENT else None


def _label_column(table: Table, sample: Sequence[Record], given: Columns, like: UsedColumns | None) -> str | None:
    if given.label:  # A later file may be a test set without labels.
        return _find(table, sample, given.label) if like else _given(table, sample, given.label)
    if like and like.by_name and like.label and (same := table.column(like.label)):
        return same
    return table.column(*(name for name in _LABELS if name not in map(str.lower, given.text or ())))


def _texts_like(table: Table, like: UsedColumns | None) -> tuple[str, ...]:
    return _all_of(table, like.texts) if like and like.by_name else ()


def _all_of(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    columns = tuple(column for name in names if (column := table.column(name)))
    return columns if len(columns) == len(names) else ()


def _known_texts(table: Table, sample: Sequence[Record]) -> tuple[str, ...]:
    for names in _TEXTS:
        columns = _all_of(table, names)
        are_words = bool(columns and sample) and isinstance(sample[0].get(columns[0]), list)
        are_tagged = are_words and any(isinstance(sample[0].get(table.column(name) or ""), list) for name in _LABELS)
        if columns and (are_tagged or names not in (("tokens",), ("words",))):
            return columns
    return ()


def _from_the_rest(
    table: Table, sample: Sequence[Record], texts: tuple[str, ...], label: str | None, rest: list[str]
) -> tuple[tuple[str, ...], str | None]:
    """Complete the choice from the columns with unknown names."""
    if not texts:
        texts = _pair_among(rest) or _only_text(sample, rest, has_label=bool(label))
        rest = [name for name in rest if name not in texts]
    if texts and not label and len(rest) == 1 and _holds_labels(sample, rest[0], texts):
        return texts, rest[0]
    if texts and (label or not rest):
        return texts, label
    raise UserError(
        f"Cannot tell which columns of {table.location} hold the text and the label. "
        f"It has {table.listed_columns}. {HOW_TO_NAME_COLUMNS}"
    )


def _pair_among(names: Sequence[str]) -> tuple[str, ...]:
    """Find two names that differ only in a final 1 and 2, or a and b."""
    sides = [match for name in names if (match := _SIDE_OF_A_PAIR.fullmatch(name))]
    for first, second in itertools.permutations(sides, 2):
        if first["stem"] == second["stem"] and (first["side"] + second["side"]).lower() in ("12", "ab"):
            return first[0], second[0]
    return ()


def _only_text(sample: Sequence[Record], names: Sequence[str], has_label: bool) -> tuple[str, ...]:
    worded = [name for name in names if not _are_numbers(sample, name)]
    if len(worded) == 2 == len(names) and not has_label:
        worded = [name for name, other in (names, names[::-1]) if _holds_labels(sample, other, (name,))]
    return tuple(worded) if len(worded) == 1 else ()


def _holds_labels(sample: Sequence[Record], column: str, texts: Sequence[str]) -> bool:
    """Tell whether a column holds numbers, a tag for each word, or values that repeat more than the texts do."""
    cells = _cells(sample, column)
    if isinstance(sample[0].get(column), list) or all(map(NUMBER.fullmatch, cells)):
        return True
    distinct_texts = set(zip(*(_cells(sample, name) for name in texts), strict=True))
    return len(set(cells)) < len(distinct_texts)


def _cells(sample: Sequence[Record], column: str) -> list[str]:
    return [str(value_of(record, column)).strip() for record in sample]


def _without_header(
    table: Table, sample: Sequence[Record], given: UsedColumns, like: UsedColumns | None
) -> UsedColumns:
    """Recognise a text or a pair with its label last or first, and CoLA's source, label, judgement and sentence."""
    if like and _fits_bare_table(like, table):
        return like
    if not (given.texts or given.label) and _is_cola(table, sample):
        return COLA
    rest = _other_columns(table, sample, (*given.texts, given.label, given.language))
    label = given.label or _label_at_an_end(sample, rest or table.columns)
    texts = given.texts or tuple(name for name in rest if name != label and not _are_numbers(sample, name))
    is_in_doubt = not given.texts and _has_classes_among(texts, sample)
    if len(texts) not in (1, 2) or is_in_doubt:
        raise UserError(
            f"{table.location} has no header, and its {len(table.columns)} columns are in no known layout. "
            "Give it a header, or count them from 1: task.columns={text: 2, label: 1}."
        )
    return UsedColumns(texts, label, given.language, by_name=False)


def _fits_bare_table(like: UsedColumns, table: Table) -> bool:
    return not like.by_name and max(map(int, (*like.texts, like.label or 0))) == len(table.columns)


def _is_cola(table: Table, sample: Sequence[Record]) -> bool:
    return len(table.columns) == 4 and set(_cells(sample, "2")) <= {"0", "1"}


def _are_numbers(sample: Sequence[Record], column: str) -> bool:
    return all(map(NUMBER.fullmatch, _cells(sample, column)))


def _has_classes_among(texts: Sequence[str], sample: Sequence[Record]) -> bool:
    """Tell whether the second text of what seems a pair is a few single words, again and again."""
    cells = _cells(sample, texts[1]) if len(texts) == 2 else []
    distinct = set(cells)
    are_single_words = all(re.fullmatch(r"[\w-]{1,15}", cell, re.ASCII) for cell in distinct)
    return len(distinct) > 1 and _mostly_repeats(cells) and are_single_words


def _label_at_an_end(sample: Sequence[Record], columns: Sequence[str]) -> str:
    """Return the last column, unless that is plainly text and the first one plainly labels."""
    first = _cells(sample, columns[0])
    last = _cells(sample, columns[-1])
    first_is_labels = _mostly_repeats(first)
    last_is_text = not _mostly_repeats(last) and not _are_numbers(sample, columns[-1])
    return columns[0] if first_is_labels and last_is_text else columns[-1]


def _mostly_repeats(cells: Sequence[str]) -> bool:
    """Tell whether there are at most half as many distinct cells as cells."""
    return 2 * len(set(cells)) <= len(cells)
