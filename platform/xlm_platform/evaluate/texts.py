"""A fair sample of each language's lines, from any layout that training reads."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import refuse_twins, tell_odd_names, tell_passed_over
from xlm_platform.corpus.files.sources import find_text, in_languages, named_codes
from xlm_platform.corpus.ingest.one_file import rows_of
from xlm_platform.corpus.read.readers import READERS
from xlm_platform.languages.codes import absent, chosen
from xlm_platform.output.console import some_of
from xlm_platform.output.quoting import shown
from xlm_platform.settings.data import Data

SAMPLE_LINES = 2000


@dataclass
class SampledLines:
    """The distinct lines of one language with the lowest hashes, and any others that were asked for, by hash."""

    lowest: dict[int, str] = field(default_factory=dict)
    wanted: dict[int, str] = field(default_factory=dict)
    is_all: bool = True  # Whether `lowest` has every line.


def load_texts(data: str | Data, languages: Sequence[str] | None = None) -> dict[str, list[str]]:
    """Return each language's lines with the lowest hashes, in that order, from a path or from data.text."""
    if isinstance(data, str):
        data = Data.model_validate({"text": data})
    return {code: list(lines.lowest.values()) for code, lines in sample_lines(data, languages).items()}


def paths_of(data: Data) -> str:
    return some_of([shown(source.path) for source in data.text])


def sample_lines(
    data: Data,
    languages: Sequence[str] | None,
    most: int = SAMPLE_LINES,
    wanted: Collection[int] = (),
) -> dict[str, SampledLines]:
    """Draw `most` lines of each language, and also keep the lines whose hashes are `wanted`."""
    by_language: dict[str, SampledLines] = defaultdict(SampledLines)
    wanted_hashes = np.fromiter(wanted, np.uint64)
    for code, hashes, text in _cleaned_blocks(data, languages):
        lines = by_language[code]
        distinct, rows = np.unique(hashes, return_index=True)
        merged = dict(zip(distinct[:most].tolist(), text.take(rows[:most]).to_pylist(), strict=True)) | lines.lowest
        lines.is_all &= max(len(merged), len(distinct)) <= most
        lines.lowest = dict(sorted(merged.items())[:most])
        is_wanted = np.isin(distinct, wanted_hashes)
        lines.wanted |= zip(distinct[is_wanted].tolist(), text.take(rows[is_wanted]).to_pylist(), strict=True)
    found = sorted(code for code, lines in by_language.items() if lines.lowest)
    refuse_twins(found, data)
    codes = chosen(languages, found) if languages else found
    missing = absent(languages, found)
    if missing or not codes:
        raise UserError(f"{paths_of(data)} holds no text{f' in {missing[0]}' if missing else ''}.")
    return {code: by_language[code] for code in codes}


def _cleaned_blocks(data: Data, languages: Sequence[str] | None) -> Iterator[tuple[str, np.ndarray, pa.ChunkedArray]]:
    """Give each block's language, hashes and lines. They are cleaned, and long ones cut, just as for training."""
    files, passed_over = find_text(data.text, data, "The text to score")
    tell_passed_over(passed_over, for_training=False)
    tell_odd_names(files)
    for file in in_languages(files, languages and chosen(languages, named_codes(files))):
        for block in READERS[file.format](file):
            if block.lines:
                table, _ = rows_of(block)
                code = file.languages[0] if file.languages else data.alias(block.language) or file.guess
                yield code or "", table["hash"].to_numpy(), table["text"]
