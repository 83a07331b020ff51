"""The paper's Table 2 or 3 and its figures, with our accuracy beside the paper's."""

import math
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import ocsvm_contrastive as oc
from studies import records, report
from studies.grid import EVERY, TUNED_DCL, Cell, Grid
from studies.paper import figures, measures, negatives
from studies.records import Record

COLUMNS: list[Any] = [20, 40, 60, 80, 100, "all"]
PAPER = {  # as printed in its Tables 2 and 3
    "cifar10": {
        "infonce": [28.56, 28.99, 23.46, 36.91, 36.92, 57.75],
        "dcl": [20.41, 24.82, 28.41, 34.35, 37.04, 64.58],
        "svm": [30.22, 34.62, 38.79, 45.13, 49.41],
    },
    "stl10": {
        "infonce": [27.48, 28.93, 35.58, 33.70, 35.09, 50.65],
        "dcl": [20.12, 19.90, 26.85, 31.89, 32.01, 59.45],
        "svm": [31.91, 42.70, 45.38, 44.17, 46.66],
    },
}
METHODS = ("infonce", "dcl", "svm")
PROTOCOL: dict[str, Any] = {"epochs": 50, "probe": "augmented"}  # of the printed cells
COSINE: dict[str, Any] = {"lr": 0.5, "schedule": "cosine"}
VARIED = ("lr", "schedule", "weight_decay", "C", "eta", "ridge", "eps", "tol")  # between the rows


def plan(grid: Grid) -> list[Cell]:
    """The printed cells at 100 and all triplets, our methods, the other columns, and the rest."""

    def cell(method: str, n: int | str = 100, label: str = "", **settings: Any) -> Cell:
        rate = COSINE if method == "infonce" else {"lr": 0.0075, "schedule": "fixed"}
        made = grid.cell(method, label, triplets=n, **rate | settings)
        made.measure = None if label else measures.FOR.get((method, n))
        return made

    first = [cell("none"), *map(cell, METHODS), cell("infonce", "all"), cell("dcl", "all")]
    first += [grid.cell(m, triplets="all") for m in ("sparsemax", "anchor-svm")]
    first += [cell("dcl", "all", "dcl, tuned", **TUNED_DCL)]
    first += [cell(method, n) for n in COLUMNS[:4] for method in METHODS]
    first += [cell("svm", 100, "svm, cosine", **COSINE), cell("svm", 100, "svm, C 0.17", C=0.17)]
    first += [cell("svm", 100, "svm, cosine, C 0.17", C=0.17, **COSINE), cell("uniform")]
    extra = {kind: cell("infonce", "all", f"infonce, {kind}") for kind in negatives.KINDS}
    last = [replace(c, negatives=k, hook=partial(negatives.add, k)) for k, c in extra.items()]
    last += [cell("uniform", "all"), cell("svm", "all")]
    by_seed = (zip(*map(grid.repeats, cells), strict=True) for cells in (first, last))
    return [one for group in by_seed for seed in group for one in seed]


def rows_of(found: list[Record]) -> dict[tuple[str, Any], list[Record]]:
    """The seeds of each (label, triplets)."""
    groups = records.grouped(found, "label", "method", "triplets")
    rows = {(label or method, n): seeds for (label, method, n), seeds in groups.items()}
    return {row: rows[row] for row in sorted(rows, key=lambda row: (COLUMNS.index(row[1]), row[0]))}


def scores(seeds: list[Record]) -> str:
    """The accuracy by the run's own probe, and in brackets its other scores."""
    done = [r for r in seeds if r["accuracy"] is not None]
    if not done:
        return report.accuracy(seeds)
    others = ["cached_accuracy"] * (done[0]["config"]["probe"] != "cached") + ["knn_accuracy"]
    means = (statistics.mean(r.get(key, math.nan) for r in done) for key in others)
    return f"{report.accuracy(seeds)} ({', '.join(f'{x:.1f}' for x in means)})"


def runs(rows: dict[tuple[str, Any], list[Record]]) -> str:
    """Each row's three scores with their spreads, and the geometry of its encoders."""
    columns = {"Cached probe": "cached_accuracy", "kNN": "knn_accuracy"}
    columns |= {"Feature length": "feature_length", "Dimensions": "dimensions"}
    lines = []
    for (label, n), seeds in rows.items():
        if any(r["accuracy"] is not None for r in seeds):
            cells = report.spreads(seeds, columns.values())
            lines.append([label, n, len(seeds), report.accuracy(seeds), *cells])
    return report.table(["Method", "Triplets", "Seeds", "Accuracy", *columns], lines)


def curves(rows: dict[tuple[str, Any], list[Record]]) -> str:
    """Each run's test accuracy along the way by the cached probe, and its products with K."""
    length = max((r["config"]["epochs"] for seeds in rows.values() for r in seeds), default=0)
    epochs, lines = [*range(EVERY, length, EVERY), length], []
    for (label, n), seeds in rows.items():
        if label != "none" and (points := figures.curve(seeds)):
            cells = [report.spread(points.get(epoch, [])) for epoch in epochs]
            products = statistics.mean([x for r in seeds for x in r["products"]] or [0])
            lines.append([label, n, len(seeds), *cells, f"{products:.2g}"])
    header = ["Method", "Triplets", "Seeds", *(f"Epoch {e}" for e in epochs), "Products a step"]
    return report.table(header, lines)


def one_table(found: list[Record]) -> report.Parts:
    rows, config = rows_of(found), found[0]["config"] if found else {}
    paper, lines = PAPER.get(config.get("dataset", ""), {}), []
    for method in METHODS:
        lines.append([method, *(scores(rows.get((method, n), [])) for n in COLUMNS)])
        if method in paper:
            lines.append(["*the paper's*", *[f"*{x:.2f}*" for x in paper[method]], "–"][:7])
    key = "the paper's probe (the cached probe, kNN)"
    key = "the cached probe (kNN)" if config.get("probe") == "cached" else key
    note = f"Percent accuracy by {key}. Untrained: {scores(rows.get(('none', 100), []))}."
    page: report.Parts = {
        "table": report.table(["Triplets", *COLUMNS], lines) + f"\n\n{note}",
        "runs": runs(rows),
        "curves": curves(rows),
    }
    return page | figures.draw(rows, paper, METHODS, COLUMNS)


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found, ("label", "method", "triplets", "negatives"), VARIED)


def main(argv: list[str] | None = None) -> None:
    grid = Grid("paper", Grid.parser(__doc__).read(argv, "runs/{dataset}"))
    cells = plan(grid)
    if grid.shows_shipped(cells, lambda found: parts(records.where(found, **PROTOCOL))["table"]):
        return
    grid.require_match(cells)
    grid.run(cells)
    svms = [c for c in cells if c.config.method == "svm" and c.measure]
    kept = [c for c in svms if (grid.folder(c) / "encoder.pt").exists()]
    if kept and not (grid.args.report or grid.rank or grid.out_of_time):
        encoder = oc.load_encoder(grid.folder(kept[0])).to(grid.device)
        measures.sheet(encoder, grid.data, kept[0].config)[0].savefig(grid.out / "triplets.png")
    grid.finish(parts)
