"""Read text with a word on each line and a blank line after each sentence: CoNLL-U, and a word with its tag."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from xlm_models.errors import UserError
from xlm_platform.languages.codes import check_code
from xlm_platform.settings.finetuning import Columns
from xlm_platform.storage.location import Location
from xlm_platform.tasks.examples import Example, TaskFile
from xlm_platform.tasks.tags import OUTSIDE, entity_type, is_entity_tag

_COMMENT = re.compile(r"#+( |$)")
_HEADER = re.compile(r"(word|token|text)s?\s+(\w+\s+)*(tag|label|ner|ner_tag|pos)s?\s*", re.IGNORECASE)
_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_LONGEST_USUAL_WORD = 20

Line = tuple[int, str]
Word = tuple[int, str, str]  # Its line, its text and its tag.


def has_entity_tags(sample: Sequence[Line]) -> bool:
    """Tell whether most lines end in a tag such as O or B-PER."""
    tags = [line.split()[-1] for _, line in _without_comments(sample) if line.strip()]
    fitting = [tag for tag in tags if is_entity_tag(tag)]
    is_unmistakable = any(tag == OUTSIDE or entity_type(tag) for tag in fitting)
    return is_unmistakable and len(fitting) >= 0.7 * len(tags)


def has_sentences_of_words(sample: Sequence[Line]) -> bool:
    """Tell whether blank lines part runs of lines that each hold one word and something else."""
    lines = [line for _, line in _without_comments(sample)]
    rows = [_fields(line) for line in lines if line.strip()]
    sentences = len(re.findall(r"x+", "".join("x" if line.strip() else " " for line in lines)))
    words = sum(" " not in row[0] and len(row[0]) <= _LONGEST_USUAL_WORD for row in rows)
    return sentences > 1 and all(len(row) == 2 for row in rows) and 2 * words > len(rows)


def read_conllu(location: Location, lines: Iterable[Line], given: Columns) -> TaskFile:
    """Read each word with its UPOS, or with the column that is given."""
    name = (given.label or "upos").lower()
    tag_column = _CONLLU_COLUMNS.index(name) if name in _CONLLU_COLUMNS else _index(location, name)

    def words() -> Iterator[Word | None]:
        for number, line in lines:
            if not line.strip():
                yield None
            elif not line.startswith("#"):
                fields = line.rstrip("\t").split("\t")
                if len(fields) != len(_CONLLU_COLUMNS) or tag_column >= len(fields):
                    raise UserError(f"{location}, line {number:,}, has {len(fields)} columns, and CoNLL-U has 10.")
                if fields[0].isdecimal():  # 1-2 is a contraction of words that follow, and 5.1 an empty node.
                    yield number, fields[1], fields[tag_column]

    return _sentences(words(), "")


def read_words_and_tags(location: Location, all_lines: Sequence[Line], given: Columns) -> TaskFile:
    """Read each line's first field as the word, after a running number if there is one, and its last as the tag."""
    lines = list(_without_comments(all_lines))
    filled = [line for _, line in lines if line.strip()]
    is_numbered = all(line[0].isdigit() and _is_numbered(_fields(line)) for line in filled)
    word_column = _index(location, given.text[0]) if given.text else int(is_numbered)
    tag_column = _index(location, given.label) if given.label else -1
    language = check_code(_common_prefix(filled), f"The prefix of the words in {location}")
    prefix = f"{language}:" if language else ""

    def words() -> Iterator[Word | None]:
        for number, line in lines:
            fields = _fields(line)
            if not line.strip() or fields[0] == "-DOCSTART-":
                yield None
            elif len(fields) <= max(1, word_column, tag_column):
                raise UserError(f"{location}, line {number:,}, should hold a word and its tag.")
            else:
                yield number, fields[word_column].removeprefix(prefix), fields[tag_column].strip()

    read = _sentences(words(), language)
    read.remarks["lines of comment or header, skipped"] = len(all_lines) - len(lines)
    return read


def _index(location: Location, column: str) -> int:
    if not column.isdigit() or int(column) < 1:
        raise UserError(f"{location} has a word on each line. In task.columns, count its columns from 1.")
    return int(column) - 1


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t")
    fields = line.split("\t" if "\t" in line else " ")
    if line[-1:] == '"' and all(len(field) > 1 and field[0] == field[-1] == '"' for field in fields):
        return [field[1:-1].replace('""', '"') for field in fields]  # A spreadsheet has quoted them all.
    return fields


def _is_numbered(fields: Sequence[str]) -> bool:
    return len(fields) > 2 and fields[0].isdecimal()


def _common_prefix(lines: Iterable[str]) -> str:
    """Return the language that WikiANN writes before every word, as in sw:Dar."""
    prefixes = {line.partition(":")[0] if ":" in line else "" for line in lines}
    return prefixes.pop() if len(prefixes) == 1 else ""


def _without_comments(lines: Iterable[Line]) -> Iterator[Line]:
    """Drop a header, and the comments before each sentence. Within a sentence # is a word."""
    is_between_sentences = True
    for number, line in lines:
        is_header = number == 1 and _HEADER.fullmatch(line)
        if not (is_header or (is_between_sentences and _is_comment(line))):
            is_between_sentences = not line.strip()
            yield number, line


def _is_comment(line: str) -> bool:
    if not _COMMENT.match(line):
        return False
    fields = line.split()
    ends_in_a_tag = is_entity_tag(fields[-1]) or (len(fields) == 2 and not fields[-1].islower())
    return "=" in line or not ends_in_a_tag


def _sentences(words: Iterable[Word | None], language: str) -> TaskFile:
    """Join words into sentences, which None ends."""
    examples = []
    first_lines: dict[str, int] = {}
    texts: list[str] = []
    tags: list[str] = []
    for word in (*words, None):
        if word:
            number, text, tag = word
            texts.append(text)
            tags.append(tag)
            first_lines.setdefault(tag, number)
        elif texts:
            examples.append(Example(tuple(texts), tuple(tags)))
            texts = []
            tags = []
    places = {tag: f"line {number:,}" for tag, number in first_lines.items()}
    return TaskFile({language: examples} if examples else {}, "tagging", first_places=places, remarks=Counter())
