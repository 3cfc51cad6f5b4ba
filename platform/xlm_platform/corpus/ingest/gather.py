"""From a job's files to the ingested text of each language and each pair."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.errors import UserError
from xlm_platform.corpus.files.find import Found, check_codes, no_text
from xlm_platform.corpus.files.sources import RawFile
from xlm_platform.corpus.ingest.bundles import Bundle
from xlm_platform.corpus.ingest.many_files import Read
from xlm_platform.corpus.ingest.one_file import Ingested
from xlm_platform.corpus.text_shards import SIDES, Text
from xlm_platform.languages.codes import matching
from xlm_platform.settings.data import Data

MAX_VALID_LINES = 10**7  # Their hashes go to every task.
Key = tuple[str, ...]  # A language, or a pair's two in sorted order.
Merged = dict[Key, tuple[Text, int]]  # With the number of empty records.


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
    in_tables = {code for of_role in read.values() for _, ingested in of_role.results for code in ingested.texts}
    _check(found, data, {data.alias(code) for code in in_tables if code}, text, valid, parallel)
    if data.max_languages and len(text) > data.max_languages:
        kept = _spread_over_sizes(sorted(text, key=lambda key: -text[key][0].size))[: data.max_languages]
        text = {key: own for key, own in text.items() if key in kept}
        parallel = {key: own for key, own in parallel.items() if all((code,) in kept for code in key)}

    gathered = {}
    for key, (own, empty) in text.items():
        cap = data.max_bytes.get(key[0]) if isinstance(data.max_bytes, dict) else data.max_bytes
        gathered[key] = Gathered(key[0], own, empty, min(1.0, (cap or own.size) / own.size), valid.get(key, [None])[0])
    partners, written = Counter(code for key in parallel for code in key), {file.languages for file in found.parallel}
    for key, (own, empty) in parallel.items():
        # Pairs that share their English then hold out the same sentences, and lose no more of them to each other.
        order = SIDES[partners[key[1]] > partners[key[0]]]
        gathered[key] = Gathered("-".join(key if key in written else key[::-1]), own, empty, order=order)
    return gathered


def _check(found: Found, data: Data, in_tables: set[str], text: Merged, valid: Merged, parallel: Merged) -> None:
    """Refuses what shows only once the files are read."""
    present = {code for key in [*text, *parallel] for code in key}
    check_codes(data, in_tables | found.codes)
    if not text and not data.languages:
        raise UserError(f"{found.text[0].location} holds no text.")
    if missing := [code for code in data.languages or () if code not in present]:
        raise UserError(
            f"data.languages has {missing[0]}, and the records name only {', '.join(sorted(in_tables)[:10])}."
        )
    for code in sorted(present - {key[0] for key in text}):
        if code not in data.aliases and (same := matching(code, [key[0] for key in text])):
            raise UserError(
                f"The bitext has {code} and the text has {same}. Make them one with data.aliases: {{{code}: {same}}}, "
                f"or keep them apart with data.aliases: {{{code}: {code}}}."
            )
    if not text:
        raise UserError("data.languages leaves none of the languages in data.text. Add one of them.")
    if strays := sorted(valid.keys() - text.keys()):
        raise UserError(
            f"data.valid has text in {strays[0][0]}, and data.text has none. Check data.aliases and data.languages."
        )
    if sum(own.lines for own, _ in valid.values()) > MAX_VALID_LINES:
        raise UserError(f"data.valid has over {MAX_VALID_LINES:,} lines. A few thousand for each language are plenty.")


def _merge(results: Iterable[tuple[RawFile | Bundle, Ingested]], data: Data) -> Merged:
    """In an order that depends on content alone. A file beside its own archive counts once."""
    by_digest: dict[Key, dict[str, tuple[Text, int]]] = defaultdict(dict)
    origin = {}
    for file, ingested in results:
        for code, text in (ingested.texts or {"": Text(0, [], [])}).items():
            key = tuple(sorted(file.languages)) or (data.alias(code) if code else file.guess or "",)
            if all(key) and (data.languages is None or set(key) <= set(data.languages)):
                by_digest[key][text.digest], origin[key] = (text, ingested.empty.get(code, 0)), file
    merged = {}
    for key, own in sorted(by_digest.items()):
        texts, empty = zip(*(own[digest] for digest in sorted(own)), strict=True)
        merged[key] = Text.joined(texts), sum(empty)
        if not merged[key][0].shards:
            raise no_text(origin[key].location, " or ".join(key))
    return merged


def _spread_over_sizes(ranked: Sequence[Key]) -> list[Key]:
    """The largest, the smallest, and then always the one furthest in rank from those before it."""
    order, distance = [], np.full(len(ranked), np.inf)
    for _ in ranked:
        order.append(ranked[place := int(distance.argmax())])
        distance = np.minimum(distance, abs(np.arange(len(ranked)) - place))
    return order
