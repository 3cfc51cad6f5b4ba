"""The files that a job's data settings mean, and what their paths alone show to be wrong."""

import difflib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.corpus.files.bitext import find_bitext
from xlm_platform.corpus.files.listing import Listed
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.files.sources import find_text, in_languages, named_codes
from xlm_platform.languages.codes import halves, twins
from xlm_platform.output.console import note, some_of
from xlm_platform.output.quoting import escaped, quoted
from xlm_platform.settings.data import Data
from xlm_platform.storage.location import Location


@dataclass(frozen=True)
class Found:
    text: list[RawFile]
    valid: list[RawFile]
    parallel: list[RawFile]
    passed_over: list[str]
    codes: set[str]  # All that the paths name, wanted or not.

    @property
    def by_role(self) -> dict[str, list[RawFile]]:
        return {"text": self.text, "valid": self.valid, "parallel": self.parallel}

    @property
    def files(self) -> list[RawFile]:
        return [*self.text, *self.valid, *self.parallel]


def find(data: Data, storage: str, complete: bool = True) -> Found:
    """List the files. If they must be `complete`, refuse a language that the settings name and that has no text."""
    valid, beside_valid = find_text(data.valid, data, "data.valid")
    ignore = {storage, *(file.location.name for file in valid)}
    ignore |= {source.path for source in data.parallel} - {source.path for source in data.text}
    text, passed_over = find_text(data.text, data, "data.text", ignore)
    if both := _names(text) & _names(valid):
        raise UserError(f"{min(both)} is in both data.text and data.valid. Take it out of one.")
    parallel, beside_bitext = find_bitext(data, named_codes(text))
    codes = named_codes([*text, *parallel])
    if complete and all(file.languages for file in text):
        check_codes(data, codes)
    unused = {*passed_over, *beside_valid, *beside_bitext} - _names([*text, *valid, *parallel])
    text, valid, parallel = (in_languages(files, data.languages) for files in (text, valid, parallel))
    found = Found(text, valid, parallel, sorted(unused), codes)
    _stamp([side for file in found.files for side in file.files])
    if complete:
        _refuse_empty_languages(text)
    return found


def _names(files: Sequence[RawFile]) -> set[str]:
    return {side.location.name for file in files for side in file.files}


def _stamp(files: Sequence[Listed]) -> None:
    """Check that the files exist. On object storage a stamp takes a request, so those are made together."""
    for file in files:
        file.check_exists()
    remote = [file for file in files if not file.location.is_local]
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(lambda file: file.stamp, remote))


def _refuse_empty_languages(text: Sequence[RawFile]) -> None:
    sizes = Counter[tuple[str, ...]]()
    for file in text:
        sizes[file.languages] += file.size
    if empty := [file for file in text if file.languages and not sizes[file.languages]]:
        raise no_text(empty[0].location, empty[0].languages[0])


def tell_passed_over(names: Sequence[str], for_training: bool = True) -> None:
    if not names:
        return
    purpose = "training text" if for_training else "text to score"
    hint = " (`xlm prepare --json` lists all)" if for_training and len(names) > 5 else ""
    note(f"Not read, since they are no {purpose} by their names: {escaped(some_of(names, 5))}{hint}")


def tell_odd_names(files: Sequence[RawFile]) -> None:
    """Name the files whose language had to be taken from a name that is no code."""
    odd = [f"{file.location} as {file.guess or file.languages[0]}" for file in files if file.has_odd_name]
    if odd:
        note(
            f"The language is taken from a name that is no known code: {escaped(some_of(odd))}. "
            "To change it, set data.aliases or write {path: PATH, language: CODE}."
        )


def refuse_twins(codes: Sequence[str], data: Data) -> None:
    """Refuse codes that differ only as sw and SW do, unless data.aliases has decided."""
    for spellings in twins(set(codes) - set(data.aliases)):
        usual = min(spellings, key=lambda code: (len(code), not code[0].islower()))
        others = [code for code in spellings if code != usual]
        raise UserError(
            f"The text has the languages {', '.join(map(quoted, spellings))}. {alias_advice(others, usual)}"
        )


def alias_advice(codes: Sequence[str], same: str) -> str:
    as_one = ", ".join(f"{code}: {same}" for code in codes)
    apart = ", ".join(f"{code}: {code}" for code in codes)
    return f"Make them one with data.aliases={{{as_one}}}, or keep them apart with data.aliases={{{apart}}}."


def no_text(file: Location, language: str) -> UserError:
    return UserError(f"{file} holds no text in {language}. Remove it, or leave {language} out of data.languages.")


def check_codes(data: Data, present: set[str]) -> None:
    """Refuse a language that the settings name and the text lacks. It would otherwise do nothing, in silence."""

    def is_pair(name: str) -> bool:
        return any(set(pair) <= present for pair in halves(name))

    for key, codes in data.codes_named().items():
        if missing := [code for code in codes if code not in present and not (key == "weights" and is_pair(code))]:
            nearest = ", ".join(difflib.get_close_matches(missing[0], sorted(present), 5, 0))
            raise UserError(
                f"data.{key} has {missing[0]}, and data.text has no text in it. The nearest codes there: {nearest}."
            )
