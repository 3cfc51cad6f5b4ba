"""Held-out loss against the clock."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.time_to_loss.trial import Result


def plot(finals: Mapping[str, Result], ours: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in finals.items():
        [line] = axes.plot(*zip(*result.curve, strict=True), marker=".", label=f"{name}, along one run")
        if name != "modern":
            axes.axhline(result.loss, color=line.get_color(), linewidth=0.6)
    seconds = [result.seconds for result in ours]
    axes.plot(seconds, [r.loss for r in ours], "o--", color=line.get_color(), label="modern, the ends of whole runs")
    axes.axhline(ours[0].unigram_loss, color="grey", linestyle=":", label="each language's unigram model")
    axes.set(xscale="log", xlabel="seconds of training", ylabel="held-out loss (nats)")
    axes.set_xticks(seconds, [f"{value:.0f}" for value in seconds])
    axes.minorticks_off()
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)
