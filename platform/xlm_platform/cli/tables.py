"""Results for people to read, on standard output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from textwrap import shorten
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from xlm_models.objectives import OBJECTIVES
from xlm_platform.scores.validation import mean_of

if TYPE_CHECKING:
    from xlm_models.inference import Candidate
    from xlm_platform.cleanup import Unused, UnusedCorpus
    from xlm_platform.corpus.summary import Prepared
    from xlm_platform.demo.masks import FilledMask
    from xlm_platform.train.command import Trained
    from xlm_platform.train.planning.estimate import Estimate

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
# A file or a log has no edge to fold at.
_unbounded = Console(markup=False, highlight=False, emoji=False, width=10_000)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(title, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    (out if out.is_terminal else _unbounded).print(grid)


def show_prepared(prepared: Prepared) -> None:
    table(
        ["language", "documents", "lines", "bytes", "tokens", "a character", "unknown", "held out", "dropped"],
        (
            [
                code,
                *(f"{count:,}" for count in (own.documents, own.lines, own.bytes, own.tokens)),
                f"{own.tokens_per_character:.2f}",
                f"{own.unknown_rate:.3%}",
                f"{own.held_out_lines:,}",
                _dropped(copies=own.dropped_lines, empty=own.empty, capped=own.over_limit),
            ]
            for code, own in prepared.languages.items()
        ),
    )
    if prepared.pairs:
        out.print()
        table(
            ["pair", "pairs", "tokens", "unknown", "held out", "dropped"],
            (
                [
                    name,
                    *(f"{own.pairs:,}", f"{own.tokens:,}", f"{own.unknown_rate:.3%}", f"{own.held_out_pairs:,}"),
                    _dropped(copies=own.dropped_pairs, blank=own.blank_pairs, long=own.too_long_pairs),
                ]
                for name, own in prepared.pairs.items()
            ),
        )
    out.print("\nheld out: lines kept for validation. copies: their repeats, which were dropped from training.")
    out.print(f"Vocabulary of {prepared.vocab_size:,}: {prepared.vocabulary}")


def _dropped(**counts: int) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count) or "0"


def show_estimate(plan: Estimate) -> None:
    first, last = plan.stages[0].shares, plan.stages[-1].shares
    changing = ["from step", "at first", "at last"] if first != last else []
    table(
        ["language", "tokens", "natural share", "sampled share", "passes", *changing],
        (
            [code, f"{own.tokens:,}", f"{own.natural_share:.2%}", f"{own.share:.2%}", f"{own.passes:,.2f}"]
            + ([f"{own.first_step or 0:,}", f"{first[code]:.2%}", f"{last[code]:.2%}"] if changing else [])
            for code, own in plan.languages.items()
        ),
    )
    if plan.pairs:
        out.print()
        table(
            ["pair", "pairs", "too long", "sampled share", "passes"],
            (
                [name, f"{p.pairs:,}", f"{p.too_long:,}", f"{p.share:.2%}", f"{p.passes:,.2f}"]
                for name, p in plan.pairs.items()
            ),
        )
    body = plan.parameters - plan.embedding_parameters
    out.print(f"\nParameters  {plan.parameters:,}: {plan.embedding_parameters:,} in embeddings, {body:,} in the rest")
    out.print("Objectives  " + ", ".join(f"{name.upper()} {share:.0%}" for name, share in plan.objectives.items()))
    out.print(
        f"Training    {plan.steps:,} steps, {plan.tokens:,} tokens, {plan.flops:.2e} FLOPs, peak rate {plan.lr:g}"
    )
    out.print(
        f"Memory      about {plan.cpu_memory_bytes / 2**30:.1f} GiB a worker on a CPU, "
        f"{plan.gpu_memory_bytes / 2**30:.1f} GiB on an 80 GB GPU"
    )
    for warning in plan.warnings:
        out.print(f"\n{warning}")


def show_trained(trained: Trained) -> None:
    for objective, scores in trained.objectives.items():
        unit = "pair" if OBJECTIVES[objective].reads_pairs else "language"
        table(
            [unit, f"{objective.upper()} loss", "unigram loss", "perplexity", "accuracy", "targets"],
            (
                [
                    name,
                    f"{s.loss:.3f}",
                    f"{s.unigram_loss:.3f}",
                    f"{math.exp(min(s.loss, 99)):,.1f}",
                    f"{s.accuracy:.1%}",
                    f"{s.targets:,}",
                ]
                for name, s in scores.items()
            ),
        )
        loss, unigram = mean_of(scores), mean_of(scores, "unigram_loss")
        out.print(f"\nMean over {len(scores)} {unit}s: loss {loss:.3f}, unigram loss {unigram:.3f} (nats).")
    if history := trained.measured:
        show_measures({one.title: one.measures for one in history if one.step in (history[0].step, history[-1].step)})
    for line in trained.advice:
        out.print(line)
    if trained.model_step != trained.step:
        out.print(
            f"These are the scores of step {trained.model_step:,}, the best, which is the run's model. "
            "With train.final_model=last it is the last."
        )
    elif trained.best_checkpoint not in (None, trained.checkpoint):
        out.print(f"An earlier checkpoint had a lower validation loss, and loads as a model: {trained.best_checkpoint}")
    out.print(f"Step {trained.step:,}, {trained.tokens_per_second:,.0f} tokens/s. Run: {trained.run}")


def show_measures(columns: dict[str, dict[str, dict[str, float]]]) -> None:
    for name, last in list(columns.values())[-1].items():
        out.print()
        cells = {code: [own.get(name, {}).get(code) for own in columns.values()] for code in last}
        table(
            [name.replace("_", " "), *columns],
            ([code, *("" if x is None else f"{x:.3f}" for x in own)] for code, own in cells.items()),
        )


def show_filled(filled: Sequence[FilledMask]) -> None:
    if filled:
        out.print("\nThe held-out masks that the model is surest of:")
    for one in filled:
        out.print(f"  {one.language:8}{one.text}\n  {'':8}guessed {' | '.join(one.guesses)}   true {one.truth}")


def show_candidates(masks: Sequence[Sequence[Candidate]]) -> None:
    rows = ([str(number), one.shown, f"{one.probability:.4f}"] for number, own in enumerate(masks, 1) for one in own)
    table(["mask", "token", "probability"], rows, text_columns=2)


def show_unused(unused: Unused) -> None:
    if unused.files:
        rows = ([_languages_of(one), f"{one.vocab_size:,}", f"{one.tokens:,}"] for one in unused.corpora)
        table(["unused corpus", "vocabulary", "tokens"], rows)
        sizes = ", ".join(f"{decimal(size)} of {kind}" for kind, size in unused.bytes.items())
        out.print(f"\nRemoved {sizes}." if unused.removed else f"\nNo run uses {sizes}. --delete removes them.")
    elif not unused.kept:
        out.print("All prepared data is in use.")
    for corpus in unused.kept:
        out.print(
            f"No run uses the {corpus.tokens:,} tokens of {_languages_of(corpus)}, but they may be the only copy: "
            f"{corpus.kept_because}. They stay unless you give --delete --force."
        )


def _languages_of(corpus: UnusedCorpus) -> str:
    return shorten(" ".join(corpus.languages), 60)
