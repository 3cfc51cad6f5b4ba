"""Text to score a loss on, without the lines that the models were trained on."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xlm_models.errors import UserError
from xlm_platform.corpus.manifest import Corpus, read_held_out_lines
from xlm_platform.corpus.normalise import clean
from xlm_platform.corpus.text_shards import SIDES, read_shard
from xlm_platform.evaluate.texts import SAMPLE_LINES, paths_of, sample_lines
from xlm_platform.languages.codes import chosen
from xlm_platform.output.console import note, some_of
from xlm_platform.runtime.parallel_map import MapStage, with_progress
from xlm_platform.settings.data import Data
from xlm_platform.storage.cache import Cache

_SPARE = 4  # So many times the lines are drawn, since some will be left out.
_SEARCHED_WHOLE_BYTES = 1 << 30


@dataclass(frozen=True)
class TrainingText:
    cache: Cache
    corpus: Corpus


@dataclass(frozen=True)
class Unseen:
    lines: list[str]  # In the order of their hashes, so that any first part is a fair sample.
    drawn: int  # How many distinct lines of the text were sampled.
    trained_on: int  # How many of those were training text.


def unseen_texts(
    data: Data, languages: Sequence[str] | None, most: int | None, training: Sequence[TrainingText]
) -> dict[str, Unseen]:
    """Sample the text, and leave out what is in any of these corpora and not held out there."""
    count = max(SAMPLE_LINES, most or 0)
    lines_to_draw = count * _SPARE if training else count
    held_out = [_held_out_hashes(text) for text in training]
    # Of a large corpus a sample would hold none of the few lines that are held out, so those are looked for.
    all_held_out = set().union(*held_out)
    sampled = sample_lines(data, languages, lines_to_draw, all_held_out)
    lines_by_hash = {code: sample.lowest | sample.wanted for code, sample in sampled.items()}
    candidates = set().union(*lines_by_hash.values())
    seen: set[int] = set()
    for text, kept_from_training in zip(training, held_out, strict=True):
        seen |= _stored_among(candidates - kept_from_training, text, sampled.keys())

    texts = {}
    for code, sample in sampled.items():
        lines = _without_seen(lines_by_hash[code], seen)
        texts[code] = Unseen(lines[:count], drawn=len(sample.lowest), trained_on=len(seen.intersection(sample.lowest)))
    _tell_what_is_left_out(texts, is_all=all(sample.is_all for sample in sampled.values()))
    if not any(text.lines for text in texts.values()):
        raise UserError(f"The model was trained on all of {paths_of(data)}. Score it on other text.")
    return texts


def _without_seen(lines_by_hash: dict[int, str], seen: set[int]) -> list[str]:
    """Return the lines that were not trained on, in the order of their hashes."""
    return [line for hashed, line in sorted(lines_by_hash.items()) if hashed not in seen]


def _held_out_hashes(text: TrainingText) -> set[int]:
    lines = []
    for language in text.corpus.languages.values():
        lines += [line.encode() for line in read_held_out_lines(text.cache, language)]
    _, hashes = clean(lines)
    return set(hashes.tolist())


def _stored_among(candidates: Collection[int], text: TrainingText, codes: Collection[str]) -> set[int]:
    """Find the hashes that the corpus's text shards hold."""
    wanted = np.sort(np.fromiter(candidates, np.uint64))
    paths = _shards_to_search(text.corpus, codes) if len(wanted) else []

    def search() -> Iterator[list[int]]:
        for path in paths:
            table = read_shard(text.cache, path)
            columns = SIDES if SIDES[0] in table.column_names else ["hash"]
            hashes = np.concatenate([table[column].to_numpy() for column in columns])
            # A hash above all the wanted ones would be placed past their end, so that place wraps around.
            places = wanted.searchsorted(hashes) % len(wanted)
            yield hashes[wanted[places] == hashes].tolist()

    found = with_progress(search(), paths, MapStage("Looking for text that was trained on"))
    return {hashed for in_shard in found for hashed in in_shard}


def _shards_to_search(corpus: Corpus, codes: Collection[str]) -> list[str]:
    """Return the paths of the text shards that could hold lines in these languages."""
    if not corpus.training_text:  # Format 1 does not say which shard is of which language.
        return corpus.text_paths
    names = _sources_to_search(corpus, codes)
    paths = []
    for name, shards in corpus.training_text.items():
        if name in names:
            paths += shards
    return paths


def _sources_to_search(corpus: Corpus, codes: Collection[str]) -> set[str]:
    """Of a large corpus, only the scored languages and their pairs are searched, if it has all those languages."""
    is_small = sum(source.tally.bytes for source in corpus.sources.values()) <= _SEARCHED_WHOLE_BYTES
    if is_small or not all(chosen([code], corpus.codes) for code in codes):
        return set(corpus.sources)
    languages = set(chosen(codes, corpus.codes))
    pairs = {name for name, pair in corpus.pairs.items() if languages.intersection(pair.languages)}
    return languages | pairs


def _tell_what_is_left_out(texts: dict[str, Unseen], is_all: bool) -> None:
    trained_on = sum(text.trained_on for text in texts.values())
    if trained_on:
        drawn = sum(text.drawn for text in texts.values())
        lines = "distinct lines" if is_all else "lines that were sampled"
        note(f"Left out, since they are training text: {trained_on:,} of the {drawn:,} {lines}.")
    emptied = [code for code, text in texts.items() if not text.lines]
    if emptied:
        note(f"Not scored, since all their text is training text: {some_of(emptied, 200)}")
