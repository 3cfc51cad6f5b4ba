"""Sentences beside their English, for retrieval: Tatoeba's and OPUS's pairs of files, or NTREX's one a language."""

import re
from collections.abc import Sequence

from xlm_models.errors import UserError
from xlm_platform.corpus.files.bitext import find_bitext
from xlm_platform.corpus.files.layouts import is_beside_the_corpus
from xlm_platform.corpus.files.listing import list_files
from xlm_platform.corpus.files.sources import RawFile
from xlm_platform.corpus.normalise import clean
from xlm_platform.corpus.read.readers import READERS
from xlm_platform.languages.codes import absent, base_language, chosen, matching
from xlm_platform.settings.data import Data
from xlm_platform.storage.lines import uncompressed

MAX_SENTENCES = 100_000  # Each is compared with each.
Aligned = dict[str, list[tuple[str, str]]]  # By language: a sentence and its English.


def load_aligned(path: str, languages: Sequence[str] | None = None, most: int | None = None) -> Aligned:
    """With `most`, each language's first sentences."""
    aligned: Aligned = {}
    files = _multiway(path) or find_bitext(Data.model_validate({"text": path, "parallel": path}), (), testing=True)[0]
    wanted = chosen(languages, {code for file in files for code in file.languages}) if languages else None
    for file in files:
        english = [base_language(code) == "en" for code in sorted(file.languages)]
        code = sorted(file.languages)[english[0]]
        if sum(english) != 1 or (wanted is not None and code not in wanted):
            continue
        pairs = aligned.setdefault(code, [])
        for block in READERS[file.format](file):
            sides = [clean(lines)[0].to_pylist() for lines in (block.lines, block.translations or [])]
            pairs += [pair for pair in zip(*(sides[::-1] if english[0] else sides), strict=True) if all(pair)]
            del pairs[most or len(pairs) :]
            if len(pairs) > MAX_SENTENCES:
                raise UserError(
                    f"{file.location} has over {MAX_SENTENCES:,} sentences. Take fewer with --max-examples."
                )
    aligned = {code: pairs for code, pairs in sorted(aligned.items()) if pairs}
    if (missing := absent(languages, aligned)) or not aligned:
        raise UserError(f"{path} has no sentences aligned with English{f' in {missing[0]}' if missing else ''}.")
    return aligned


def _multiway(path: str) -> list[RawFile]:
    """Files named <anything>.<code>.txt or <code>.txt, all aligned. Of several in a language, the source counts."""
    files = {}
    for file in sorted(list_files(path, "The retrieval data"), key=lambda file: "-src." in file.location.base_name):
        match = re.fullmatch(r"(?:.*\.)?([^.]+)\.txt", uncompressed(file.location.base_name))
        if match and not is_beside_the_corpus(file):
            files[match[1]] = file
    if not (english := next((code for code in ("eng", "en") if code in files), None) or matching("en", files)):
        return []
    return [RawFile((file, files[english]), "opus", (code, english)) for code, file in files.items() if code != english]
