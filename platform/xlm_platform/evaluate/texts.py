"""A fair sample of each language's lines, from any layout that training reads."""

from collections import defaultdict
from collections.abc import Sequence

from xlm_models.errors import UserError
from xlm_platform.corpus.clean import clean
from xlm_platform.corpus.codes import absent, chosen
from xlm_platform.corpus.readers import READERS
from xlm_platform.corpus.sources import find_text, in_languages, named_codes
from xlm_platform.settings.pretraining import Data

SAMPLE_LINES = 2000


def load_texts(path: str, languages: Sequence[str] | None = None, language: str | None = None) -> dict[str, list[str]]:
    """The lines with the lowest hashes, in that order. `language` is that of all the files."""
    data = Data.model_validate({"text": {"path": path, "language": language}})
    lowest: dict[str, list[tuple[int, str]]] = defaultdict(list)
    files = find_text(data.text, data, "The text to score")[0]
    for file in in_languages(files, languages and chosen(languages, named_codes(files))):
        for block in READERS[file.format](file):
            code, (text, hashes) = "".join(file.languages) or block.language or file.guess or "", clean(block.lines)
            rows = set(zip(hashes.tolist(), text.to_pylist(), strict=True))
            lowest[code] = sorted({*lowest[code], *(row for row in rows if row[1])})[:SAMPLE_LINES]
    found = sorted(code for code, own in lowest.items() if own)
    texts = {code: [line for _, line in lowest[code]] for code in (chosen(languages, found) if languages else found)}
    if (missing := absent(languages, found)) or not texts:
        raise UserError(f"{path} holds no text{f' in {missing[0]}' if missing else ''}.")
    return texts
