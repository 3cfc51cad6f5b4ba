"""Published layouts whose path names the language in a way of its own."""

import re
from dataclasses import dataclass

_CODE = r"(?P<code>(?!(all|mix|out|raw|web)_)[a-z]{2,3}(-\w+)?(_[A-Z][a-z]{3})?)"
_LEIPZIG = r"/(?P<code>[a-z]{3})(-[a-z]+)?_[\w-]+_\d+[KM]-"


@dataclass(frozen=True)
class Layout:
    pattern: str  # For the end of the path, without .gz and the like. The group `part` tells test sets apart.
    format: str | None = None  # If the suffix does not tell how to read it.
    is_text: bool = True  # False for what a corpus comes with. Such a file is read only if a path or a glob matches it.


LAYOUTS = {
    "OSCAR's folders": Layout(r"/(?P<code>[\w-]+)_meta/(?P=code)_meta(_part_\d+)?\.jsonl"),
    "OSCAR": Layout(rf"/{_CODE}_meta(_part_\d+)?\.jsonl"),
    "mC4": Layout(r"/c4-(?!train\.|validation\.)(?P<code>[^/.]+?)(-validation)?\.(tfrecord-)?\d+-of-\d+\.json"),
    "CulturaX": Layout(rf"/{_CODE}_part_\d+\.(parquet|jsonl|txt)"),
    "FineWeb-2 and HPLT": Layout(
        r"/(?P<code>[a-z]{3}_[A-Z][a-z]{3})/((train|test)/)?(train-)?\d[^/]*\.(parquet|jsonl)"
    ),
    "wikimedia/wikipedia": Layout(r"/\d{8}\.(?P<code>[\w-]+)/[^/]+\.parquet"),
    "MADLAD-400": Layout(r"/(?P<code>[a-z]{2,3}([-_][A-Za-z]+)*)_clean_\d{4}\.jsonl", "escaped jsonl"),
    "MADLAD-400's noise": Layout(r"/(?P<code>[a-z]{2,3}([-_][A-Za-z]+)*)_noisy_\d{4}\.jsonl", "escaped jsonl", False),
    "Leipzig": Layout(rf"{_LEIPZIG}sentences\.txt", "numbered"),
    "Leipzig's indexes": Layout(rf"{_LEIPZIG}(words|sources|meta|inv_\w+|co_\w+|sentences_\w+)\.txt", is_text=False),
    "eBible": Layout(r"/(?P<code>[a-z]{3})-(?P=code)[\w-]*\.txt", "verses"),
    "Universal Dependencies": Layout(r"/(?P<code>[a-z]{2,3})_(?P<part>\w+)-ud-[^/]+"),
}
_PATTERNS = [(re.compile(f"{layout.pattern}$"), layout) for layout in LAYOUTS.values()]


def published_layout(path: str) -> tuple[Layout, dict[str, str]] | None:
    """Return the first layout that a path follows, and what its groups hold."""
    for pattern, layout in _PATTERNS:
        if match := pattern.search(path):
            return layout, match.groupdict()
    return None
