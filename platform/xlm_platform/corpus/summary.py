"""What preparation made of each language: the result of `xlm prepare`, and its plot."""

from dataclasses import dataclass
from pathlib import Path

from xlm_platform.corpus.manifest import Corpus, Tally
from xlm_platform.storage.cache import Cache

_MOST_PLOTTED = 200


@dataclass(frozen=True)
class PreparedPair:
    """Training and validation together."""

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
    tallies = {name: pair.tally for name, pair in corpus.pairs.items()}
    return Prepared(
        corpus.digest,
        corpus.vocabulary.size,
        (cache.root / corpus.vocabulary.folder).name,
        {code: language.tally for code, language in corpus.languages.items()},
        {
            name: PreparedPair(
                t.lines, t.tokens, t.unknown_rate, t.held_out_lines, t.dropped_lines, t.empty, t.over_limit
            )
            for name, t in tallies.items()
        },
        passed_over,
        corpus.left_out,
    )


def plot(prepared: Prepared, path: Path) -> None:
    """A row for each language, the largest first. Of very many, the largest and the smallest."""
    from matplotlib.figure import Figure

    rows = sorted(prepared.languages.items(), key=lambda row: -row[1].tokens)
    rows[_MOST_PLOTTED // 2 : -_MOST_PLOTTED // 2] = []
    panels = {
        "tokens": [own.tokens for _, own in rows],
        "tokens a character": [own.tokens_per_character for _, own in rows],
        "unknown tokens, %": [100 * own.unknown_rate for _, own in rows],
        "lines dropped, %": [
            100 * (1 - own.lines / (own.lines + own.dropped_lines + own.over_limit)) for _, own in rows
        ],
    }
    figure = Figure(figsize=(10, 1 + 0.18 * len(rows)), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        axes.barh(range(len(rows)), values, log=title == "tokens")
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5), xlim=(None if title == "tokens" else 0, None))
    figure.axes[0].set_yticks(range(len(rows)), [code for code, _ in rows], parse_math=False, fontsize=8)
    figure.savefig(path)
