"""Find parallel text: two files whose lines correspond, or a table with a column for each language."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from xlm_models.errors import UserError
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.corpus.files.meaning import Meaning, is_beside_the_data, meanings, pairs_in_path
from xlm_platform.corpus.files.names import file_name
from xlm_platform.corpus.files.pair_columns import languages_in_header, open_bitext, pair_columns
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.languages.codes import check_code, is_known_code, matching
from xlm_platform.output.quoting import shown
from xlm_platform.settings.base import Bitext
from xlm_platform.settings.data import Data
from xlm_platform.storage.lines import uncompressed
from xlm_platform.tables.formats import TABLE_SUFFIXES

HOW_TO_NAME_BITEXT = (
    "Name the files Corpus.en-sw.en and Corpus.en-sw.sw, or Corpus.en-sw.tsv, "
    "or write data.parallel={path: FILE, languages: [en, sw]}."
)
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")

Pair = tuple[str, str]
Sides = Mapping[str, Listed]  # Files that differ only in their suffix, by that suffix.


def find_bitext(data: Data, known: Collection[str]) -> tuple[list[RawFile], list[str]]:
    """Return the corpora to train on, and the names of the files passed over.

    `known` codes settle names such as en-zh-Hans.
    """
    found: dict[str, RawFile] = {}
    seen = []
    for source in data.parallel:
        listed = list_files(source.path, "data.parallel")
        corpora = [corpus for corpus, _ in corpora_in(listed, source, data, known, for_training=True)]
        if not corpora:
            raise UserError(
                f"data.parallel found no bitext for training in {shown(source.path)}. {HOW_TO_NAME_BITEXT} "
                "A dev or test file is read only if its own path is given."
            )
        found |= {corpus.location.name: corpus for corpus in corpora}
        seen += [file.location.name for file in listed]
    used = {file.location.name for corpus in found.values() for file in corpus.files}
    return list(found.values()), [name for name in seen if name not in used]


def corpora_in(
    listed: Sequence[Listed], source: Bitext, data: Data, known: Collection[str] = (), for_training: bool = False
) -> list[tuple[RawFile, Meaning]]:
    """Recognise the bitext among one source's files."""
    is_one_file = bool(listed) and listed[0].named
    beside = list_files(listed[0].location.parent.name, "data.parallel") if is_one_file else listed
    sides: dict[str, dict[str, Listed]] = defaultdict(dict)
    for file in beside:
        sides[_without_suffix(file)][file_name(file.location.base_name).suffix] = file
    candidates = [file for file in listed if not is_beside_the_data(file)]
    corpora = {}
    for file, meaning in zip(candidates, meanings(candidates), strict=True):
        if for_training and meaning.is_for_testing and not file.named:
            continue
        if corpus := _recognise(file, source, sides[_without_suffix(file)], {*known, *data.aliases}):
            corpora[corpus.location.name] = _with_aliases(corpus, data), meaning
    return list(corpora.values())


def _without_suffix(file: Listed) -> str:
    return uncompressed(file.location.path).removesuffix(f".{file_name(file.location.base_name).suffix}")


def _with_aliases(corpus: RawFile, data: Data) -> RawFile:
    first, second = map(data.alias, corpus.languages)
    if first == second:
        raise UserError(f"{corpus.location} pairs {first} with itself. TLM needs two languages.")
    return RawFile(corpus.files, corpus.format, (first, second), columns=corpus.columns, min_score=corpus.min_score)


def _recognise(file: Listed, source: Bitext, sides: Sides, known: Collection[str]) -> RawFile | None:
    suffix = file_name(file.location.base_name).suffix
    pairs = _possible_pairs(file, source, known)
    if source.languages and not pairs:
        return None
    pair = next((pair for pair in pairs if suffix in pair), None) or _pair_of_suffixes(suffix, sides, source)
    if pair:
        return _two_files(file, pair, sides, source)
    if not _is_a_table(file, pairs):
        return None
    if len(pairs) > 1:
        raise UserError(f"The name of {file.location} does not tell its two languages. {HOW_TO_NAME_BITEXT}")
    pair = pairs[0] if pairs else _pair_in_header(file)
    return _table(file, pair, source) if pair else None


def _possible_pairs(file: Listed, source: Bitext, known: Collection[str]) -> list[Pair]:
    """Return the pairs that the path could mean. A source's own pair does not hold for another pair's file."""
    in_path = pairs_in_path(file, {*known, *(source.languages or ())})
    if not source.languages:
        return in_path
    suffix = file_name(file.location.base_name).suffix
    agreeing = [asked for pair in in_path if (asked := _as_asked(pair, source.languages, suffix))]
    return agreeing if agreeing or (in_path and not file.named) else [source.languages]


def _is_a_table(file: Listed, pairs: Sequence[Pair]) -> bool:
    """Tell by the suffix, or by a name that is nothing but the pair, as NLLB's are."""
    name = file_name(file.location.base_name)
    if name.suffix.lower() in TABLE_SUFFIXES:
        return file.location.base_name not in _DESCRIPTIONS
    return any(file.named or "-".join(pair) == (name.suffix or name.stem) for pair in pairs)


def _as_asked(pair: Pair, asked: Pair, suffix: str) -> Pair | None:
    """Return a path's pair if it is the one that is asked for. A table's takes the spelling that is asked for."""
    first, second = (matching(code, asked) for code in pair)
    if not first or not second or first == second:
        return None
    return pair if suffix in pair else (first, second)


def _pair_of_suffixes(suffix: str, sides: Sides, source: Bitext) -> Pair | None:
    """Return the languages of train.en beside train.sw, where nothing else names them."""
    codes = sorted(filter(is_known_code, sides))
    return (codes[0], codes[1]) if len(codes) == 2 and suffix in codes and not source.languages else None


def _two_files(file: Listed, pair: Pair, sides: Sides, source: Bitext) -> RawFile:
    for code in pair:
        check_code(code, f"The name of {file.location}")
        if code not in sides:
            stem = _without_suffix(file).rpartition("/")[2]
            raise UserError(f"{file.location} has no {stem}.{code} beside it. Add it, or remove both.")
    if source.min_score is not None:
        raise UserError(f"{file.location} has no column of scores for min_score to act on.")
    return RawFile((sides[pair[0]], sides[pair[1]]), "opus", pair)


def _pair_in_header(file: Listed) -> Pair | None:
    try:
        languages = languages_in_header(open_bitext(file.location, ()))
    except UserError:
        if file.named:
            raise
        return None  # A folder may hold other tables, of any shape.
    return (languages[0], languages[1]) if len(languages) == 2 else None


def _table(file: Listed, pair: Pair, source: Bitext) -> RawFile:
    for code in pair:
        check_code(code, f"The name of {file.location}")
    given = source.columns
    if given and source.languages and pair != source.languages:  # The path has the pair the other way round.
        pair = source.languages
    columns = pair_columns(open_bitext(file.location, pair, given or ()), pair, given)
    return RawFile((file,), "tsv", pair, columns=columns, min_score=source.min_score)
