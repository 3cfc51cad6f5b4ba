"""The three studies. Each prints Markdown tables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.time_to_loss.bench import Bench, together
from benchmarks.time_to_loss.plot import plot
from benchmarks.time_to_loss.trial import PEER, Result, Trial

# Each is the modern recipe with one change, and the factors on its default rate to try.
ABLATIONS = {
    "another seed": ("train.seed=1", [1]),
    "AdamW for Muon": ("train.optimizer=adamw", [0.25, 0.5]),
    "no language directions in the embeddings": ("model.init=unigram", [1]),
    "nor an output bias from unigram counts": ("model.init=normal", [1]),
    "no local attention": ("model.local_attention=0", [1]),
    "15% masking": ("train.mask_rate=0.15", [1]),
    "masking that falls from 45% to 15%": ("train.mask_rate={0: 0.45, 100%: 0.15}", [1]),
    "linear decay with no stable stretch": ("train.lr={0: 0, 5%: 1e-2, 100%: 0}", [1]),
    "a batch ramp from 8 to 32 rows": ("train.batch_size={0: 8, 50%: 32}", [1]),
}
# Where each peer's sweep starts, as a factor on the default rate of the recipe whose schedule it uses.
FIRST_FACTOR = {"xlm-r": 2.0, PEER: 0.25}
# For 4 × 256: the best batch of `tune`, and rates around half of its best one.
PEER_ROWS = 8
PEER_RATES = {"xlm-r": (1.5e-4, 3e-4, 6e-4, 1.2e-3), PEER: (5e-4, 1e-3, 2e-3)}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def rates(results: Iterable[Result]) -> str:
    return ", ".join(f"{r.lr:.2g}: {r.loss:.2f}" for r in sorted(results, key=lambda r: r.lr))


def tune(bench: Bench, seconds: float) -> None:
    """At 2 × 128: each peer's rate and batch, and what each ingredient of `modern` is worth."""

    def peer(name: str) -> list[object]:
        sweep = bench.sweep(Trial(name, seconds, ("train.batch_size=16",), FIRST_FACTOR[name]))
        best = next(iter(sweep))
        batches = together(bench.run, [replace(best, overrides=(f"train.batch_size={rows}",)) for rows in (8, 32)])
        return [name, rates(sweep.values()), *(f"{result.loss:.2f}" for result in batches)]

    def ablate(change: tuple[str, list[float]]) -> float:
        return min(bench.run(Trial("modern", seconds, (change[0],), factor)).loss for factor in change[1])

    peers, losses, whole = together(
        lambda call: call(),
        [
            lambda: together(peer, FIRST_FACTOR),
            lambda: together(ablate, ABLATIONS.values()),
            lambda: bench.run(Trial("modern", seconds)),
        ],
    )
    table(["peer", "rate: loss, at 16 rows", "8 rows", "32 rows"], peers)
    changes = ([name, f"{loss:.3f}", f"{loss - whole.loss:+.3f}"] for name, loss in zip(ABLATIONS, losses, strict=True))
    table(["change", "loss", "difference"], [["none", f"{whole.loss:.3f}", ""], *changes])
    longer = [Trial("modern", 4 * seconds), Trial("modern", 4 * seconds, ("train.optimizer=adamw",), 0.5)]
    table(["Muon, four times as long", "AdamW"], [[f"{result.loss:.3f}" for result in together(bench.run, longer)]])
    print(f"\nUnigram loss {whole.unigram_loss:.3f}")


def widths(bench: Bench, seconds: float) -> None:
    """Whether the default rate of `modern` is the best one, on two layers of three widths."""
    trials = {
        width: Trial(
            "modern", seconds if width == 128 else seconds * 4 / 3, (f"model.width={width}",) if width != 128 else ()
        )
        for width in (128, 256, 384)
    }
    sweeps = together(bench.sweep, trials.values())
    rows = (
        [width, f"{t.seconds:.0f}", f"{s[t].lr:.2g}", rates(s.values())]
        for (width, t), s in zip(trials.items(), sweeps, strict=True)
    )
    table(["width", "seconds", "default rate", "rate: loss"], rows)


def confirm(bench: Bench, seconds: float, picture: Path) -> None:
    """At 4 × 256: each peer at several rates for the whole time, and `modern` at its defaults for shares of it."""
    size = "model.size=mini"
    trials = [
        Trial(name, seconds, (size, f"train.batch_size={PEER_ROWS}", f"train.lr={lr}"), looks=3)
        for name, own in PEER_RATES.items()
        for lr in own
    ]
    trials += [
        Trial("modern", seconds / share, (size,), looks=3 if share == 1 else 1) for share in (1, 2.1, 5, 10, 20, 40)
    ]
    results: dict[str, list[Result]] = defaultdict(list)
    for trial, result in zip(trials, together(bench.run, trials), strict=True):
        results[trial.contender].append(result)
    ours = results["modern"][::-1]
    finals = {name: min(results[name], key=lambda r: r.loss) for name in PEER_RATES} | {"modern": ours[-1]}
    table(["peer", "rate: loss"], ([name, rates(results[name])] for name in PEER_RATES))
    table(
        ["contender", "seconds", "parameters", "tokens", "rate", "loss", "modern gets there"],
        (
            [
                name,
                r.seconds,
                f"{r.parameters:,}",
                f"{r.tokens:,}",
                f"{r.lr:.2g}",
                f"{r.loss:.3f}",
                "" if name == "modern" else sooner(r, ours),
            ]
            for name, r in [*finals.items(), *(("modern", result) for result in ours[-2::-1])]
        ),
    )
    table(
        ["contender", *ours[0].languages],
        ([name, *(f"{loss:.2f}" for loss in r.languages.values())] for name, r in finals.items()),
    )
    print(f"\nUnigram loss {ours[0].unigram_loss:.3f}")
    plot(finals, ours, picture)


def sooner(peer: Result, ours: Sequence[Result]) -> str:
    """By the shortest whole run of ours that ends at or below the peer's loss. Nothing is interpolated."""
    seconds = min((result.seconds for result in ours if result.loss <= peer.loss), default=math.inf)
    return f"{peer.seconds / seconds:.1f}× sooner" if seconds < math.inf else "never"
