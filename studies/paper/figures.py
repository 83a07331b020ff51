"""The paper's figures and ours, drawn from the grid's records. One with no data is left out."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from studies import report
from studies.paper.printed import COLUMNS, METHODS, NAMES, PAPER
from studies.records import Record

type Rows = dict[tuple[str, Any], list[Record]]  # the seeds of each (label, triplets)
ORDER = ["infonce", "dcl", "svm", "anchor-svm", "sparsemax", "dcl, tuned", "svm, cosine"]
SVMS = ("svm", "anchor-svm")


def curve(seeds: list[Record]) -> dict[int, list[float]]:
    """The seeds' kNN accuracies, at each epoch that was scored."""
    by_epoch: dict[int, list[float]] = {}
    for seed in seeds:
        points = {point["epoch"]: point["knn_accuracy"] for point in seed["curve"]}
        if seed["accuracy"] is not None:
            points[seed["config"]["epochs"]] = seed["knn_accuracy"]
        for epoch, accuracy in points.items():
            by_epoch.setdefault(epoch, []).append(accuracy)
    return dict(sorted(by_epoch.items()))


def mark_untrained(axes: Any, rows: Rows, key: str) -> None:
    scores = report.values(rows.get(("none", 100), []), key)
    if scores:
        axes.axhline(np.mean(scores), color="grey", linestyle=":", label="untrained")


def figure1(similarities: dict[str, Any]) -> Figure:
    figure, (axes,) = report.panels()
    edges = np.linspace(-1, 1, 41)
    for i, (kind, counts) in enumerate(similarities["counts"].items()):
        axes.stairs(
            np.divide(counts, sum(counts)),
            edges,
            label=f"{kind} (mean {similarities['means'][kind]:.2f})",
            color=report.COLOURS[i],
            linestyle=("-", "--", "-.")[i],
            linewidth=1.5,
        )
    axes.set(xlabel="cosine similarity to the anchor", ylabel="share of negatives")
    figure.legend(title="negatives", loc="outside upper center", ncols=3, fontsize="small")
    return figure


def figure2(rows: Rows, dataset: str) -> Figure:
    figure, (ours, theirs) = report.panels(2, sharex=True, sharey=True)
    places = range(len(COLUMNS))
    for i, method in enumerate(METHODS):
        seeds = [report.values(rows.get((method, n), []), "accuracy") for n in COLUMNS]
        report.band(ours, places, seeds, label=NAMES[method], **report.style(i))
        printed = PAPER.get(dataset, {}).get(method, [])
        theirs.plot(printed, label=NAMES[method], **report.style(i))
    mark_untrained(ours, rows, "accuracy")
    for axes, title in ((ours, "ours"), (theirs, "the paper's, from its full-size network")):
        axes.set_xticks(places, COLUMNS)
        axes.set(xlabel="triplets in a step", ylabel="test accuracy of the probe, %", title=title)
        axes.legend()
    return figure


def figure3(importance: dict[str, Any], encoder: str) -> Figure:
    figure, panels = report.panels(2, sharey=True)
    order = np.argsort(importance["infonce"])[::-1]
    ranks = np.arange(1, len(order) + 1)
    for axes, name in zip(panels, SVMS, strict=True):
        infonce = np.take(importance["infonce"], order)
        axes.plot(ranks, infonce, color="black", label="InfoNCE's p(x⁻)")
        for i, (eta, solved) in enumerate(importance[name].items()):
            look = report.style(i) | {"markersize": 3.5, "linestyle": "none"}
            axes.plot(ranks, np.take(solved["weights"], order), label=f"α at eta {eta}", **look)
        axes.set(xlabel="negative, ranked by InfoNCE's weight", ylabel="weight", xscale="log")
        axes.set_title(f"{name}, on the encoder of {encoder}")
        axes.legend()
    return figure


def agreement(importance: dict[str, Any]) -> str:
    """Figure 3 in numbers, over all the anchors that were measured."""
    lines = []
    for name in SVMS:
        by_eta = importance[name].values()
        correlations = [report.spread(solved["correlations"], 2) for solved in by_eta]
        lines.append([name, "Rank correlation", *correlations])
        lines.append([name, "Same peak", *(f"{solved['shared_peaks']:.0%}" for solved in by_eta)])
    etas = [f"eta {eta}" for eta in importance["svm"]]
    return report.table(["Method", "With InfoNCE", *etas], lines)


def figure4(losses: dict[str, list[list[float]]]) -> Figure:
    figure, panels = report.panels(len(losses))
    for axes, (method, seeds) in zip(panels, losses.items(), strict=True):
        look = report.style(ORDER.index(method), marked=False)
        epochs = range(1, max(map(len, seeds)) + 1)
        by_epoch = [[seed[epoch - 1] for seed in seeds if len(seed) >= epoch] for epoch in epochs]
        report.band(axes, epochs, by_epoch, label=method, **look)
        axes.set(xlabel="epoch", ylabel="value of the dual" if method == "svm" else "loss")
        axes.legend(title="100 triplets")
    return figure


def learning(rows: Rows) -> Figure:
    figure, panels = report.panels(2, sharex=True, sharey=True)
    for axes, n in zip(panels, (100, "all"), strict=True):
        for i, label in enumerate(ORDER):
            points = curve(rows.get((label, n), []))
            if points:
                report.band(axes, [*points], [*points.values()], label=label, **report.style(i))
        mark_untrained(axes, rows, "knn_accuracy")
        axes.set(xlabel="epochs", ylabel="kNN accuracy, %", title=f"{n} triplets")
        handles, _ = axes.get_legend_handles_labels()
        if handles:
            axes.legend()
    return figure


def first_measured(rows: Rows, key: str, cells: list[tuple[str, Any]]) -> tuple[Any, str]:
    """The first of those cells' measurements, if there is one, and the cell's name."""
    for method, n in cells:
        for record in rows.get((method, n), []):
            if key in record:
                return record[key], f"{method} at {n}"
    return None, ""


def draw(rows: Rows, dataset: str) -> report.Parts:
    parts: report.Parts = {}
    if any(curve(seeds) for (label, _), seeds in rows.items() if label != "none"):
        parts["learning"] = learning(rows)

    similarities, _ = first_measured(rows, "similarities", [("infonce", "all")])
    if similarities:
        parts["figure1"] = figure1(similarities)

    parts["figure2"] = figure2(rows, dataset)

    encoders = [("svm", 60), ("svm", 100), ("infonce", 100)]
    importance, encoder = first_measured(rows, "importance", encoders)
    if importance:
        parts["figure3"] = figure3(importance, encoder)
        parts["weights"] = agreement(importance)

    losses = {}
    for method in METHODS:
        seeds = [record["loss"] for record in rows.get((method, 100), []) if record["loss"]]
        if seeds:
            losses[method] = seeds
    if losses:
        parts["figure4"] = figure4(losses)
    return parts
