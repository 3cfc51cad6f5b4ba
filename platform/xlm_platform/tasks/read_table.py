"""Read a task's examples from a table."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from xlm_models.config import TaskKind
from xlm_models.errors import UserError
from xlm_platform.languages.codes import check_code
from xlm_platform.output.quoting import quoted
from xlm_platform.tables.table import ABSENT, Record, Table, value_of
from xlm_platform.tasks.columns import COLA
from xlm_platform.tasks.examples import Example, TaskFile, UsedColumns

NO_LABEL = "rows with no label, left out"
_REPEATED_HEADER = "repeats of the header, left out"
_TOTAL = "rows of totals, left out"
_BLANK_TEXT = "rows with a blank text, kept"
_UNLABELLED = ("", "-")  # In SNLI and MultiNLI the second means that the annotators had no majority.
_SAME_LABEL = {"contradictory": "contradiction"}
# What GLUE reports where that is not accuracy, by the label's column, and by the classes of Hugging Face's copy.
_METRIC_OF_COLUMN = {"is_duplicate": "f1", "quality": "f1", "score": "pearson"}
_METRIC_OF_CLASSES: dict[tuple[str, ...], str] = {
    ("unacceptable", "acceptable"): "matthews",
    ("not_equivalent", "equivalent"): "f1",
    ("not_duplicate", "duplicate"): "f1",
}


def read_examples(table: Table, sample: Sequence[Record], columns: UsedColumns) -> TaskFile:
    """Read the rows of a table whose columns have been chosen."""
    if columns.label is None:
        return TaskFile(remarks=Counter({NO_LABEL: sum(1 for _ in table.rows(table.columns[:1]))}))
    used = [*columns.texts, columns.label, *filter(None, [columns.language])]
    _refuse_repeated_names(table, used)
    is_tagging = isinstance(value_of(sample[0], columns.texts[0]), list)
    reader = _RowReader(table, columns.texts, columns.label)
    read_row = reader.tagged if is_tagging else reader.labelled
    by_language = defaultdict(list)
    for number, record, _ in table.rows({*used, *(name.partition(".")[0] for name in used)}):
        if example := read_row(record, number):
            code = _language(table, record, columns.language, number) if columns.language else ""
            by_language[code].append(example)
    if 2 * reader.remarks[_BLANK_TEXT] > sum(map(len, by_language.values())):
        raise UserError(f"Most rows of {table.location} have no text under {' or '.join(map(quoted, columns.texts))}.")
    for code in by_language:
        check_code(code, f"The column {columns.language} of {table.location}")
    return TaskFile(
        by_language=dict(by_language),
        kind="tagging" if is_tagging else _kind(columns.label),
        metric=_metric(columns, reader.class_names),
        columns=columns,
        class_names=reader.class_names,
        first_places=reader.first_places,
        remarks=reader.remarks + table.remarks,
    )


def _refuse_repeated_names(table: Table, used: Sequence[str]) -> None:
    for name in used:
        if table.columns.count(name) > 1:
            raise UserError(f"{table.location} has two columns called {quoted(name)}. Rename one.")


def _kind(label_column: str) -> TaskKind:
    return "regression" if label_column.lower() == "score" else "classification"


def _metric(columns: UsedColumns, class_names: tuple[str, ...]) -> str | None:
    if columns == COLA:
        return "matthews"
    return _METRIC_OF_COLUMN.get((columns.label or "").lower()) or _METRIC_OF_CLASSES.get(class_names)


def _language(table: Table, record: Record, column: str, number: int) -> str:
    value = value_of(record, column)
    names = table.class_names.get(column, ())
    if isinstance(value, int) and 0 <= value < len(names):
        return names[value]
    if not (isinstance(value, str) and value.strip()):
        raise UserError(f"{table.place(number)} has no language under {quoted(column)}.")
    return value.strip()


class _RowReader:
    """Turns records into examples, and keeps count of those that it leaves out."""

    def __init__(self, table: Table, text_columns: Sequence[str], label_column: str) -> None:
        self._table = table
        self._text_columns = text_columns
        self._label_column = label_column
        self._labels: dict[str, tuple[str, ...]] = {}  # By what the file has. Examples share these tuples.
        self.class_names = tuple(table.class_names.get(label_column, ()))
        self.first_places: dict[str, str] = {}
        self.remarks = Counter[str]()

    def labelled(self, record: Record, number: int) -> Example | None:
        """Read a text or a pair with its label."""
        value = value_of(record, self._label_column)
        is_known = isinstance(value, str) and value in self._labels
        labels = self._labels[value] if is_known else self._label(self._single(value, number), number)
        if not labels:
            self.remarks[NO_LABEL] += 1
            return None
        texts: tuple[str, ...] = ()
        for column in self._text_columns:
            text = value_of(record, column)
            if not isinstance(text, str):
                text = self._number_as_text(text, column, number)
            if "  " in text or not text.isprintable():  # No other white space than the space is printable.
                text = " ".join(text.split())
            texts += (text.strip(),)
        if value == self._label_column and texts == self._text_columns:
            self.remarks[_REPEATED_HEADER] += 1
            return None
        if not all(texts):
            is_total = str(next(iter(record.values()))).strip().lower() == "total"
            self.remarks[_TOTAL if is_total else _BLANK_TEXT] += 1
            if is_total:
                return None
        return Example(texts, labels)

    def tagged(self, record: Record, number: int) -> Example | None:
        """Read a list of words with a list of their tags."""
        words = value_of(record, self._text_columns[0])
        values = value_of(record, self._label_column)
        if not (isinstance(words, list) and isinstance(values, list) and len(words) == len(values)):
            raise UserError(
                f"{self._table.place(number)} should have a list of words under {quoted(self._text_columns[0])}, "
                f"and as many tags under {quoted(self._label_column)}."
            )
        tags = tuple(tag for value in values for tag in self._label(value, number))
        if not words or len(tags) < len(words):
            self.remarks[NO_LABEL] += 1
            return None
        return Example(tuple(map(str, words)), tags)

    def _single(self, value: Any, number: int) -> Any:
        if not isinstance(value, (list, dict)):
            return value
        if isinstance(value, list) and len(value) == 1:
            return value[0]
        raise UserError(
            f"{self._table.place(number)} has the label {quoted(value)}. A text can have only one label. "
            "For tagging, the text has to be a list of words."
        )

    def _number_as_text(self, value: Any, column: str, number: int) -> str:
        if not isinstance(value, int | float):
            raise UserError(f"{self._table.place(number)} has no text under {quoted(column)}.")
        return str(value)

    def _label(self, value: Any, number: int) -> tuple[str, ...]:
        """Return the label that a value stands for, or nothing if it stands for none."""
        if value is ABSENT:
            raise UserError(f"{self._table.place(number)} lacks {quoted(self._label_column)}.")
        is_missing = value is None or value != value  # NaN is how pandas says it.
        written = "" if is_missing else str(value)
        if written not in self._labels:
            label = self._class_name(value, number) if self.class_names else written.strip()
            label = _SAME_LABEL.get(label, label)
            self._labels[written] = () if label in _UNLABELLED else (label,)
            self.first_places.setdefault(label, f"{self._table.unit} {number:,}")
        return self._labels[written]

    def _class_name(self, value: Any, number: int) -> str:
        if value is None or value == -1:
            return ""
        if not (isinstance(value, int) and 0 <= value < len(self.class_names)):
            raise UserError(
                f"{self._table.place(number)} has the label {quoted(value)}, "
                f"and the file names only {len(self.class_names)} classes."
            )
        return self.class_names[value]
