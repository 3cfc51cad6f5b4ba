"""Find parallel text: OPUS's `Corpus.en-sw.en` beside `Corpus.en-sw.sw`, and `Corpus.en-sw.tsv`."""

from collections.abc import Collection

from xlm_models.errors import UserError
from xlm_platform.corpus.files.layouts import for_testing, is_beside_the_corpus, without_split
from xlm_platform.corpus.files.listing import Listed, list_files
from xlm_platform.corpus.files.sources import RawFile
from xlm_platform.languages.codes import as_code, halves
from xlm_platform.settings.base import Bitext
from xlm_platform.settings.data import Data
from xlm_platform.storage.lines import uncompressed
from xlm_platform.storage.location import Location

_HOW_TO_NAME = (
    "Name the files Corpus.en-sw.en and Corpus.en-sw.sw, or Corpus.en-sw.tsv, "
    "or write data.parallel: [{path: FILE, languages: [en, sw]}]."
)


def find_bitext(data: Data, known: Collection[str], testing: bool = False) -> tuple[list[RawFile], list[str]]:
    """The corpora to read, and the names of the files passed over. `known` codes settle names such as en-zh-Hans."""
    found: dict[str, RawFile] = {}
    passed_over = []
    for source in data.parallel:
        listed, corpora = list_files(source.path, "data.parallel"), []
        beside = list_files(source.path.rpartition("/")[0], "data.parallel") if listed and listed[0].named else listed
        by_name = {uncompressed(file.location.path): file for file in beside}
        for file in listed:
            usable = (testing or not for_testing(file)) and not is_beside_the_corpus(file)
            if usable and (corpus := _recognise(file, source, by_name, {*known, *data.aliases})):
                files, format_, (first, second) = corpus
                if data.alias(first) == data.alias(second):
                    raise UserError(f"{file.location} pairs {data.alias(first)} with itself. TLM needs two languages.")
                corpora.append(RawFile(files, format_, (data.alias(first), data.alias(second))))
            else:
                passed_over.append(file.location.name)
        if not corpora:
            raise UserError(f"data.parallel found no bitext in {Location.of(source.path)}. {_HOW_TO_NAME}")
        found |= {corpus.location.name: corpus for corpus in corpora}
    return list(found.values()), passed_over


def _recognise(
    file: Listed, source: Bitext, by_name: dict[str, Listed], known: Collection[str]
) -> tuple[tuple[Listed, ...], str, tuple[str, str]] | None:
    path = uncompressed(file.location.path)
    stem, _, suffix = path.rpartition(".")
    written = without_split(stem.rpartition("/")[2]).rpartition(".")[2]
    splits = halves(written)
    shaped = [pair for pair in splits if all(code in known or as_code(code) for code in pair)]
    if source.languages and not any(set(pair) == set(source.languages) for pair in splits):
        if shaped and not file.named:
            return None  # Another pair's file.
        splits = shaped = [source.languages]
    elif source.languages:
        splits = shaped = [pair for pair in splits if set(pair) == set(source.languages)]
    if pair := next((pair for pair in splits if suffix in pair), None):
        for code in pair:
            if f"{stem}.{code}" not in by_name:
                raise UserError(
                    f"{file.location} has no {stem.rpartition('/')[2]}.{code} beside it. Add it, or remove both."
                )
        return tuple(by_name[f"{stem}.{code}"] for code in pair), "opus", pair
    if suffix.lower() != "tsv" and not (file.named and source.languages):
        return None
    if len(shaped) > 1:
        raise UserError(f"The name of {file.location} does not tell its two languages. {_HOW_TO_NAME}")
    return ((file,), "tsv", shaped[0]) if shaped else None
