"""Sentences beside their English, for retrieval: any bitext, or a set that is aligned across many languages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from xlm_models.errors import UserError
from xlm_platform.corpus.files.bitext import HOW_TO_NAME_BITEXT, corpora_in
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.corpus.files.meaning import Meaning, is_beside_the_data, meanings
from xlm_platform.corpus.files.pair_columns import languages_in_header, open_bitext, pair_columns
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.normalise import clean
from xlm_platform.corpus.read.readers import READERS
from xlm_platform.languages.codes import absent, base_language, chosen, matching
from xlm_platform.output.console import note, some_of
from xlm_platform.output.quoting import shown
from xlm_platform.settings.base import Bitext
from xlm_platform.settings.data import Data
from xlm_platform.tables.formats import TABLE_SUFFIXES

MAX_SENTENCES = 100_000  # Each is compared with each.
_SPLITS_BY_PREFERENCE = ("test", "eval", "dev", None, "train")

Aligned = dict[str, list[tuple[str, str]]]  # By language: a sentence and its English.
Corpus = tuple[RawFile, Meaning]


def load_aligned(data: str | Data, languages: Sequence[str] | None = None, most: int | None = None) -> Aligned:
    """Read a path, or data.parallel. With `most`, take each language's first sentences."""
    if isinstance(data, str):
        data = Data.model_validate({"text": data, "parallel": data})
    files = _files_by_language([corpus for source in data.parallel for corpus in _corpora(source, data)])
    aligned: Aligned = {}
    remarks: set[str] = set()
    for code in chosen(languages, sorted(files)) if languages else sorted(files):
        if pairs := _read(files[code], most, remarks):
            aligned[code] = pairs
    for remark in sorted(remarks):
        note(remark)
    missing = absent(languages, aligned)
    if missing or not aligned:
        paths = some_of([shown(source.path) for source in data.parallel])
        advice = (
            f" in {missing[0]}, only in {some_of(sorted(files))}." if files and missing else f". {HOW_TO_NAME_BITEXT}"
        )
        raise UserError(f"{paths} has no sentences aligned with English{advice}")
    return aligned


def _read(files: Sequence[RawFile], most: int | None, remarks: set[str]) -> list[tuple[str, str]]:
    """Read one language's files. A file that repeats another counts once."""
    contents: list[list[tuple[str, str]]] = []
    for file in files:
        pairs = _pairs(file, most, remarks)
        if pairs not in contents:
            contents.append(pairs)
    joined = [pair for pairs in contents for pair in pairs][:most]
    if len(joined) > MAX_SENTENCES:
        raise UserError(f"{files[0].location} has over {MAX_SENTENCES:,} sentences. Take fewer with --max-examples.")
    return joined


def _pairs(file: RawFile, most: int | None, remarks: set[str]) -> list[tuple[str, str]]:
    is_english_first = _is_english(min(file.languages))
    pairs: list[tuple[str, str]] = []
    for block in READERS[file.format](file):
        first, second = (clean(lines)[0].to_pylist() for lines in (block.lines, block.translations or []))
        sides = (second, first) if is_english_first else (first, second)
        pairs += [pair for pair in zip(*sides, strict=True) if all(pair)]
        del pairs[min(most or len(pairs), MAX_SENTENCES + 1) :]
        remarks |= {f"{file.location}: {count:,} {remark}." for remark, count in block.remarks.items()}
    return pairs


def _is_english(code: str) -> bool:
    return base_language(code) == "en"


def _files_by_language(corpora: Sequence[Corpus]) -> dict[str, list[RawFile]]:
    """Keep the bitext with English. Of a language's splits, keep the one that is most meant for testing."""
    by_language = defaultdict(list)
    without_english = set()
    for file, meaning in corpora:
        others = [code for code in file.languages if not _is_english(code)]
        if len(others) == 1:
            by_language[others[0]].append((_SPLITS_BY_PREFERENCE.index(meaning.split), file))
        elif others:
            without_english.add("-".join(others))
    files = {}
    other_splits = []
    for code, ranked in by_language.items():
        best = min(rank for rank, _ in ranked)
        files[code] = [file for rank, file in ranked if rank == best]
        other_splits += [file.location.name for rank, file in ranked if rank != best]
    if without_english:
        note(f"Not used, since neither side is English: {some_of(sorted(without_english))}.")
    if other_splits:
        note(f"Not used, since another split is the test: {some_of(sorted(set(other_splits)), 3)}.")
    return files


def _corpora(source: Bitext, data: Data) -> list[Corpus]:
    listed = list_files(source.path, "The retrieval data")
    candidates = [file for file in listed if not is_beside_the_data(file)]
    described = list(zip(candidates, meanings(candidates), strict=True))
    corpora = [] if source.languages else list(_aligned_files(described, data))
    return corpora or corpora_in(listed, source, data) or list(_aligned_columns(described))


def _aligned_files(described: Sequence[tuple[Listed, Meaning]], data: Data) -> Iterator[Corpus]:
    """Pair English with each other file of a set that has one for each language, as NTREX and FLORES-200 do."""
    by_split: dict[str | None, dict[str, tuple[Listed, Meaning]]] = defaultdict(dict)
    # Of several files in a language the last one counts, and that is NTREX's source.
    for file, meaning in sorted(described, key=lambda item: "-src." in item[0].location.base_name):
        name = meaning.name
        if name.suffix.lower() == "txt" or (not name.suffix and name.split):
            code = meaning.language or name.stem.rpartition(".")[2]
            by_split[meaning.split][data.alias(code)] = file, meaning
    for files in by_split.values():
        english = next((code for code in ("eng", "en") if code in files), None) or matching("en", files)
        for code, (file, meaning) in files.items():
            if english and code and code != english:
                yield RawFile((file, files[english][0]), "opus", (code, english)), meaning


def _aligned_columns(described: Sequence[tuple[Listed, Meaning]]) -> Iterator[Corpus]:
    """Pair English with each other column of a table that has one for each language."""
    for file, meaning in described:
        if meaning.name.suffix.lower() not in TABLE_SUFFIXES:
            continue
        table = open_bitext(file.location, ["en"])
        named = languages_in_header(table)
        english = next(filter(_is_english, named), None)
        are_codes = len(named) > 1
        others = named if are_codes else [name for name in table.columns if name.lower() not in ("", "id", "index")]
        for code in others:
            if english and code != english:
                columns = pair_columns(table, (code, english), None)
                yield RawFile((file,), "tsv", (code, english), columns=columns), meaning
