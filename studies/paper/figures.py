"""The paper's figures and ours, drawn from the grid's records. One with no data is left out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from studies import report
from studies.records import Record

Rows = dict[tuple[str, Any], list[Record]]  # the seeds of each (label, triplets)
ORDER = ["infonce", "dcl", "svm", "anchor-svm", "sparsemax", "dcl, tuned", "svm, cosine"]
ACCURACY = "test accuracy of the probe, %"


def curve(seeds: list[Record]) -> dict[int, list[float]]:
    """The seeds' accuracies by the cached probe, at each epoch that was scored."""
    found: dict[int, list[float]] = {}
    for r in seeds:
        end = {"epoch": r["config"]["epochs"], "accuracy": r.get("cached_accuracy", r["accuracy"])}
        for point in r["curve"] + [end] * (end["accuracy"] is not None):
            found.setdefault(point["epoch"], []).append(point["accuracy"])
    return dict(sorted(found.items()))


def accuracies(rows: Rows, label: str, n: Any) -> list[float]:
    return [r["accuracy"] for r in rows.get((label, n), []) if r["accuracy"] is not None]


def mark_untrained(axes: Any, untrained: list[float]) -> None:
    if untrained:
        axes.axhline(np.mean(untrained), color="grey", linestyle=":", label="untrained")


def figure1(found: dict[str, Any]) -> Figure:
    figure, (axes,) = report.panels()
    for i, (kind, counts) in enumerate(found["counts"].items()):
        label = f"{kind} (mean {found['means'][kind]:.2f})"
        look = {"color": report.COLOURS[i], "linestyle": ("-", "--", "-.")[i], "linewidth": 1.5}
        axes.stairs(np.divide(counts, sum(counts)), np.linspace(-1, 1, 41), label=label, **look)
    axes.set(xlabel="cosine similarity to the anchor", ylabel="share of negatives")
    figure.legend(title="negatives", loc="outside upper center", ncols=3, fontsize="small")
    return figure


def figure2(rows: Rows, paper: dict[str, Any], methods: Sequence[str], columns: Any) -> Figure:
    figure, (ours, theirs) = report.panels(2, sharex=True, sharey=True)
    for i, method in enumerate(methods):
        seeds = [accuracies(rows, method, n) for n in columns]
        report.band(ours, range(len(columns)), seeds, label=method, **report.style(i))
        theirs.plot(paper.get(method, []), label=method, **report.style(i))
    mark_untrained(ours, accuracies(rows, "none", 100))
    for axes, title in ((ours, "ours"), (theirs, "the paper's, from its full-size network")):
        axes.set_xticks(range(len(columns)), columns)
        axes.set(xlabel="triplets in a step", ylabel=ACCURACY, title=title)
        axes.legend()
    return figure


def figure3(found: dict[str, Any], encoder: str) -> Figure:
    figure, panels = report.panels(2, sharey=True)
    order = np.argsort(found["infonce"])[::-1]
    ranks = np.arange(1, len(order) + 1)
    for axes, name in zip(panels, ("svm", "anchor-svm"), strict=True):
        axes.plot(ranks, np.take(found["infonce"], order), color="black", label="InfoNCE's p(x⁻)")
        for i, (eta, solved) in enumerate(found[name].items()):
            look = report.style(i) | {"markersize": 3.5, "linestyle": "none"}
            axes.plot(ranks, np.take(solved["weights"], order), label=f"α at eta {eta}", **look)
        axes.set(xlabel="negative, ranked by InfoNCE's weight", ylabel="weight", xscale="log")
        axes.set_title(f"{name}, on the encoder of {encoder}")
        axes.legend()
    return figure


def agreement(found: dict[str, Any]) -> str:
    def cell(solved: dict[str, Any]) -> str:
        return f"{report.spread(solved['correlations'], 2)}; {solved['shared_peaks']:.0%}"

    lines = [[name, *map(cell, found[name].values())] for name in ("svm", "anchor-svm")]
    return report.table(["Rank correlation; same peak", *(f"eta {e}" for e in found["svm"])], lines)


def figure4(losses: dict[str, list[list[float]]]) -> Figure:
    figure, panels = report.panels(len(losses))
    for axes, (method, seeds) in zip(panels, losses.items(), strict=True):
        look = report.style(ORDER.index(method), marked=False)
        by_epoch = list(zip(*seeds, strict=True))
        report.band(axes, range(1, len(by_epoch) + 1), by_epoch, label=method, **look)
        axes.set(xlabel="epoch", ylabel="value of the dual" if method == "svm" else "loss")
        axes.legend(title="100 triplets")
    return figure


def learning(rows: Rows) -> Figure:
    figure, panels = report.panels(2, sharex=True, sharey=True)
    for axes, n in zip(panels, (100, "all"), strict=True):
        for i, label in enumerate(ORDER):
            if points := curve(rows.get((label, n), [])):
                report.band(axes, [*points], [*points.values()], label=label, **report.style(i))
        mark_untrained(axes, sum(curve(rows.get(("none", 100), [])).values(), []))
        axes.set(xlabel="epochs", ylabel="accuracy of the cached probe, %", title=f"{n} triplets")
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    return figure


def draw(rows: Rows, paper: dict[str, Any], methods: Sequence[str], columns: Any) -> report.Parts:
    def measured(key: str, *cells: tuple[str, Any]) -> list[tuple[Any, str]]:
        named = [(r, f"{m} at {n}") for m, n in cells for r in rows.get((m, n), [])]
        return [(record[key], name) for record, name in named if key in record][:1]

    parts: report.Parts = {}
    if any(curve(seeds) for (label, _), seeds in rows.items() if label != "none"):
        parts["learning"] = learning(rows)
    for found, _ in measured("similarities", ("infonce", "all")):
        parts["figure1"] = figure1(found)
    parts["figure2"] = figure2(rows, paper, methods, columns)
    for found, name in measured("importance", ("svm", 60), ("svm", 100), ("infonce", 100)):
        parts |= {"figure3": figure3(found, name), "weights": agreement(found)}
    losses = {m: [r["loss"] for r in rows.get((m, 100), []) if r["loss"]] for m in methods}
    if any(losses.values()):
        parts["figure4"] = figure4({method: seeds for method, seeds in losses.items() if seeds})
    return parts
