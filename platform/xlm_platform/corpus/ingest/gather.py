"""From a job's files to the ingested text of each language and each pair."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import Found, alias_advice, check_codes, no_text, refuse_twins
from xlm_platform.corpus.files.raw_file import RawFile
from xlm_platform.corpus.ingest.bundles import Bundle
from xlm_platform.corpus.ingest.many_files import Read, Results
from xlm_platform.corpus.text_shards import SIDES, Text
from xlm_platform.languages.codes import matching
from xlm_platform.output.console import note
from xlm_platform.settings.data import Data

MAX_VALID_LINES = 10**7  # Their hashes go to every task.
Key = tuple[str, ...]  # A language, or a pair's two in sorted order.


class Merged(NamedTuple):
    """The text of all the files of one language or pair."""

    text: Text
    empty: int  # Records with no text.


@dataclass(frozen=True)
class Gathered:
    """All the text of one language or pair."""

    name: str
    text: Text
    empty: int
    keep: float = 1.0  # The share of it that data.max_bytes leaves.
    valid: Text | None = None  # The user's own validation text.
    order: str = "piece"  # The column whose lowest values are held out.


def gather(found: Found, read: Mapping[str, Read], data: Data) -> dict[Key, Gathered]:
    """Merge what was read in each role. Languages come in the order of their codes, and then pairs."""
    text, valid, parallel = (_merge(read[role].results, data) for role in ("text", "valid", "parallel"))
    results = [result for of_role in read.values() for result in of_role.results]
    _tell_remarks(results)
    in_tables = {data.alias(code) for _, ingested in results for code in ingested.texts if code}
    check_codes(data, in_tables | found.codes)
    _check_languages(found, data, in_tables, text, parallel)
    _check_spellings(data, [code for (code,) in text], {code for key in parallel for code in key})
    _check_valid(valid, text)
    if data.max_languages:
        text, parallel = _fewer_languages(text, parallel, data.max_languages)
    return _languages(text, valid, data) | _pairs(parallel, found)


def _fewer_languages(
    text: dict[Key, Merged], parallel: dict[Key, Merged], most: int
) -> tuple[dict[Key, Merged], dict[Key, Merged]]:
    if len(text) <= most:
        return text, parallel
    largest_first = sorted(text, key=lambda key: -text[key].text.size)
    kept = _spread_over_sizes(largest_first)[:most]
    text = {key: merged for key, merged in text.items() if key in kept}
    parallel = {key: merged for key, merged in parallel.items() if all((code,) in kept for code in key)}
    return text, parallel


def _languages(text: Mapping[Key, Merged], valid: Mapping[Key, Merged], data: Data) -> dict[Key, Gathered]:
    gathered = {}
    for key, merged in text.items():
        [code] = key
        cap = data.max_bytes.get(code) if isinstance(data.max_bytes, dict) else data.max_bytes
        keep = min(1.0, cap / merged.text.size) if cap else 1.0
        gathered[key] = Gathered(code, merged.text, merged.empty, keep, valid[key].text if key in valid else None)
    return gathered


def _pairs(parallel: Mapping[Key, Merged], found: Found) -> dict[Key, Gathered]:
    partners = Counter(code for key in parallel for code in key)
    written = {file.languages for file in found.parallel}
    gathered = {}
    for key, merged in parallel.items():
        first, second = key
        # Pairs that share their English then hold out the same sentences, and lose no more of them to each other.
        order = SIDES[1] if partners[second] > partners[first] else SIDES[0]
        name = f"{first}-{second}" if key in written else f"{second}-{first}"
        gathered[key] = Gathered(name, merged.text, merged.empty, order=order)
    return gathered


def _tell_remarks(results: Results) -> None:
    remarks = Counter[str]()
    for _, ingested in results:
        remarks.update(ingested.remarks)
    if remarks:
        note(f"In the tables: {'; '.join(f'{count:,} {remark}' for remark, count in remarks.items())}.")


def _check_languages(
    found: Found, data: Data, in_tables: set[str], text: Mapping[Key, Merged], parallel: Mapping[Key, Merged]
) -> None:
    """Refuse a choice of languages that the files, now that they are read, do not bear out."""
    present = {code for key in [*text, *parallel] for code in key}
    if not text and not data.languages:
        raise UserError(f"{found.text[0].location} holds no text.")
    if missing := [code for code in data.languages or () if code not in present]:
        raise UserError(
            f"data.languages has {missing[0]}, and the records name only {', '.join(sorted(in_tables)[:10])}."
        )
    if not text:
        raise UserError("data.languages leaves none of the languages in data.text. Add one of them.")


def _check_spellings(data: Data, in_text: Sequence[str], in_bitext: set[str]) -> None:
    """Refuse two codes that seem to mean one language, unless data.aliases has decided."""
    for code in sorted(in_bitext.difference(in_text, data.aliases)):
        if same := matching(code, in_text):
            raise UserError(f"The bitext has {code} and the text has {same}. {alias_advice([code], same)}")
    refuse_twins(in_text, data)


def _check_valid(valid: Mapping[Key, Merged], text: Mapping[Key, Merged]) -> None:
    if strays := sorted(valid.keys() - text.keys()):
        raise UserError(
            f"data.valid has text in {strays[0][0]}, and data.text has none. Check data.aliases and data.languages."
        )
    if sum(merged.text.lines for merged in valid.values()) > MAX_VALID_LINES:
        raise UserError(f"data.valid has over {MAX_VALID_LINES:,} lines. A few thousand for each language are plenty.")


def _merge(results: Results, data: Data) -> dict[Key, Merged]:
    """Join each language's files, in an order that depends on content alone. Files with the same text count once."""
    by_digest: dict[Key, dict[str, Merged]] = defaultdict(dict)
    last_file = {}
    for file, ingested in results:
        for code, text in (ingested.texts or {"": Text(0, [], [])}).items():
            key = _key(file, code, data)
            if all(key) and (data.languages is None or set(key) <= set(data.languages)):
                by_digest[key][text.digest] = Merged(text, ingested.empty.get(code, 0))
                last_file[key] = file
    merged = {}
    for key, distinct in sorted(by_digest.items()):
        parts = [distinct[digest] for digest in sorted(distinct)]
        merged[key] = Merged(Text.joined([part.text for part in parts]), sum(part.empty for part in parts))
        if not merged[key].text.shards:
            raise no_text(last_file[key].location, " or ".join(key))
    return merged


def _key(file: RawFile | Bundle, code_in_records: str, data: Data) -> Key:
    if file.languages:
        return tuple(sorted(file.languages))
    return (data.alias(code_in_records) if code_in_records else file.guess or "",)


def _spread_over_sizes(ranked: Sequence[Key]) -> list[Key]:
    """Order languages so: the largest, the smallest, and then always the furthest in rank from those before it."""
    order = []
    distance = np.full(len(ranked), np.inf)
    for _ in ranked:
        place = int(distance.argmax())
        order.append(ranked[place])
        distance = np.minimum(distance, abs(np.arange(len(ranked)) - place))
    return order
