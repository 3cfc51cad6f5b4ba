"""Decide between several files for one split and language. Shards add up, copies count once, and rivals are refused."""

from collections.abc import Sequence
from dataclasses import dataclass

from xlm_models.errors import UserError
from xlm_platform.tasks.examples import Example, labels_in
from xlm_platform.tasks.find import SUFFIXES, SplitFile


@dataclass(frozen=True, eq=False)
class Part:
    """One file's examples in one language."""

    found: SplitFile
    examples: list[Example]


def without_rivals(parts: Sequence[Part], language: str, passed_over: dict[str, str]) -> list[Part]:
    """Return the parts that add up, and enter the others in `passed_over`."""
    kept = _without_copies(parts, passed_over) if len(parts) > 1 else list(parts)
    files = [part.found for part in kept]
    if len(files) > 1 and not (_are_shards(files) or _are_asked_for(files)):
        first, second, *_ = files
        raise UserError(
            f"{first.location} and {second.location} both hold {first.split} examples in {language}. Name the right "
            f"one in task.{first.split}, or list both there if they add up. If their languages differ, write "
            f"task.{first.split}=[{{path: FILE, language: CODE}}, ...]."
        )
    return kept


def _without_copies(parts: Sequence[Part], passed_over: dict[str, str]) -> list[Part]:
    kept: list[Part] = []
    seen: set[Example] = set()
    for part in sorted(parts, key=_preference):
        twin = next((other for other in kept if _have_the_same_texts(part, other)), None)
        if seen.issuperset(part.examples):
            passed_over[part.found.location.name] = f"its rows repeat those of {kept[0].found.location.base_name}"
        elif twin and _has_one_label(part) and not _has_one_label(twin):
            passed_over[part.found.location.name] = f"it is {twin.found.location.base_name} with one label throughout"
        elif twin:
            raise UserError(
                f"{twin.found.location} and {part.found.location} give the same texts different labels. "
                f"Name the right one in task.{part.found.split}."
            )
        else:
            kept.append(part)
            seen.update(part.examples)
    return [part for part in parts if part in kept]


def _preference(part: Part) -> tuple[int, bool, int, int]:
    """Put first the largest file, one with real labels, the plainest name, and the most usual format."""
    name = part.found.meaning.name
    suffix_rank = SUFFIXES.index(name.suffix) if name.suffix in SUFFIXES else 0
    return -len(part.examples), _has_one_label(part), len(name.stem), suffix_rank


def _has_one_label(part: Part) -> bool:
    return len(labels_in({"": part.examples})) == 1


def _have_the_same_texts(part: Part, other: Part) -> bool:
    if len(part.examples) != len(other.examples):
        return False
    return all(one.texts == another.texts for one, another in zip(part.examples, other.examples, strict=True))


def _are_asked_for(files: Sequence[SplitFile]) -> bool:
    """Tell whether the user listed the files, or else each has a source or a treebank of its own."""
    origins = {(found.source.path, found.meaning.subset) for found in files}
    return len(origins) == len(files) or all(found.is_listed for found in files)


def _are_shards(files: Sequence[SplitFile]) -> bool:
    """Tell whether the names differ only in a running number. train_100 and train_500 are sizes, not shards."""
    names = [found.meaning.name for found in files]
    kinds = {
        (found.file.folders, name.stem, name.suffix, name.shard_count) for found, name in zip(files, names, strict=True)
    }
    numbers = {name.shard for name in names if name.shard is not None}
    if len(kinds) > 1 or len(numbers) < len(files):
        return False
    return all(name.shard_count for name in names) or max(numbers) - min(numbers) < len(files)
