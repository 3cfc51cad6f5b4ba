"""A fair sample of each language's lines, from any layout that training reads."""

from collections import defaultdict
from collections.abc import Sequence

from xlm_models.errors import UserError
from xlm_platform.corpus.clean import clean
from xlm_platform.corpus.readers import READERS
from xlm_platform.corpus.sources import find_text, in_languages
from xlm_platform.job import Data

SAMPLE_LINES = 2000


def load_texts(path: str, languages: Sequence[str] | None = None, language: str | None = None) -> dict[str, list[str]]:
    """The lines with the lowest hashes, in that order. `language` is that of all the files."""
    data = Data.model_validate({"text": {"path": path, "language": language}})
    lowest: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for file in in_languages(find_text(data.text, data, "The text to score")[0], languages):
        for block in READERS[file.format](file):
            code, (text, hashes) = "".join(file.languages) or block.language or file.guess or "", clean(block.lines)
            rows = set(zip(hashes.tolist(), text.to_pylist(), strict=True))
            lowest[code] = sorted({*lowest[code], *(row for row in rows if row[1])})[:SAMPLE_LINES]
    texts = {
        code: [line for _, line in own] for code, own in sorted(lowest.items()) if own and code in (languages or [code])
    }
    if (missing := [code for code in languages or () if code not in texts]) or not texts:
        raise UserError(f"{path} holds no text{f' in {missing[0]}' if texts else ''}.")
    return texts
