"""What preparation made of each language: the result of `xlm prepare`, and its plot."""

from dataclasses import dataclass
from pathlib import Path

from xlm_platform.corpus.manifest import Corpus, Tally
from xlm_platform.storage.cache import Cache

_MOST_PLOTTED = 200


@dataclass(frozen=True)
class PreparedPair:
    """The counts of one pair of languages, for training and validation together."""

    pairs: int
    tokens: int
    unknown_rate: float
    held_out_pairs: int
    dropped_pairs: int  # With a side that is held out elsewhere.
    blank_pairs: int
    too_long_pairs: int


@dataclass(frozen=True)
class Prepared:
    digest: str
    vocab_size: int
    vocabulary: str
    languages: dict[str, Tally]
    pairs: dict[str, PreparedPair]
    passed_over: list[str]
    left_out: list[str]  # Languages and pairs of which no text was left to train on.


def summarise(cache: Cache, corpus: Corpus, passed_over: list[str]) -> Prepared:
    return Prepared(
        digest=corpus.digest,
        vocab_size=corpus.vocabulary.size,
        vocabulary=(cache.root / corpus.vocabulary.folder).name,
        languages={code: language.tally for code, language in corpus.languages.items()},
        pairs={name: _prepared_pair(pair.tally) for name, pair in corpus.pairs.items()},
        passed_over=passed_over,
        left_out=corpus.left_out,
    )


def _prepared_pair(tally: Tally) -> PreparedPair:
    return PreparedPair(
        pairs=tally.lines,
        tokens=tally.tokens,
        unknown_rate=tally.unknown_rate,
        held_out_pairs=tally.held_out_lines,
        dropped_pairs=tally.dropped_lines,
        blank_pairs=tally.empty,
        too_long_pairs=tally.over_limit,
    )


def _dropped_share(tally: Tally) -> float:
    return 1 - tally.lines / (tally.lines + tally.dropped_lines + tally.over_limit)


def plot(prepared: Prepared, path: Path) -> None:
    """Draw a row for each language, the largest first. Of very many, draw the largest and the smallest."""
    from matplotlib.figure import Figure

    rows = sorted(prepared.languages.items(), key=lambda row: -row[1].tokens)
    rows[_MOST_PLOTTED // 2 : -_MOST_PLOTTED // 2] = []
    tallies = [tally for _, tally in rows]
    panels = {
        "tokens": [tally.tokens for tally in tallies],
        "tokens a character": [tally.tokens_per_character for tally in tallies],
        "unknown tokens, %": [100 * tally.unknown_rate for tally in tallies],
        "lines dropped, %": [100 * _dropped_share(tally) for tally in tallies],
    }
    figure = Figure(figsize=(10, 1 + 0.18 * len(rows)), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        axes.barh(range(len(rows)), values, log=title == "tokens")
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5), xlim=(None if title == "tokens" else 0, None))
    figure.axes[0].set_yticks(range(len(rows)), [code for code, _ in rows], parse_math=False, fontsize=8)
    figure.savefig(path)
