"""The paper's Table 2 or 3 and its figures, with our accuracy beside the paper's."""

import dataclasses
from typing import Any

from studies import records, report
from studies.paper import figures, measures, negatives
from studies.paper.grid import EVERY, Cell, Grid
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
COSINE: dict[str, Any] = {"lr": 0.5, "schedule": "cosine"}
# The rate of 0.25 and the decay of 1e-4 that suit weights which sum to 1, given DCL's 1/τ.
TUNED_DCL: dict[str, Any] = {"lr": 0.0175, "schedule": "cosine", "weight_decay": 0.0014}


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
    last = [
        dataclasses.replace(cell("infonce", "all", f"infonce, {kind}"), negatives=kind)
        for kind in negatives.KINDS
    ]
    last += [cell("uniform", "all"), cell("svm", "all")]
    by_seed = (zip(*map(grid.repeats, cells), strict=True) for cells in (first, last))
    return [one for group in by_seed for seed in group for one in seed]


def rows_of(found: list[Record]) -> dict[tuple[str, Any], list[Record]]:
    """The seeds of each (label, triplets)."""
    groups = records.grouped(found, "label", "method", "triplets")
    return {(label or method, n): seeds for (label, method, n), seeds in groups.items()}


def summary(seeds: list[Record]) -> str:
    done = [r for r in seeds if r["accuracy"] is not None]
    collapsed = sum(r["collapsed"] for r in done)
    note = f", {collapsed} collapsed" if collapsed else ""
    return report.spread(r["accuracy"] for r in done) + note if done or not seeds else "unfinished"


def curves(rows: dict[tuple[str, Any], list[Record]]) -> str:
    """Each run's test accuracy along the way, and what its training took."""
    length = max((r["config"]["epochs"] for seeds in rows.values() for r in seeds), default=0)
    epochs, lines = [*range(EVERY, length, EVERY), length], []
    for label, n in sorted(rows, key=lambda row: (COLUMNS.index(row[1]), row[0])):
        seeds = rows[label, n]
        points = [point for r in seeds for point in figures.curve(r)]
        if label != "none" and points:
            cells = [[p["accuracy"] for p in points if p["epoch"] == e] for e in epochs[:-1]]
            minutes = sum(p["seconds"] for p in points) / sum(p["epoch"] for p in points) / 60
            lines.append([label, n, len(seeds), *map(report.spread, cells), summary(seeds)])
            lines[-1].append(f"{minutes:.1f}")
    header = ["Method", "Triplets", "Seeds", *(f"Epoch {e}" for e in epochs), "Minutes an epoch"]
    return report.table(header, lines)


def parts(found: list[Record]) -> report.Parts:
    rows = rows_of(found)
    paper = PAPER.get(found[0]["config"]["dataset"], {}) if found else {}
    lines = []
    for method in METHODS:
        lines.append([method, *(summary(rows.get((method, n), [])) for n in COLUMNS)])
        if method in paper:
            lines.append(["*the paper's*", *[f"*{x:.2f}*" for x in paper[method]], "–"][:7])
    untrained = f"The untrained encoder: {summary(rows.get(('none', 100), []))}."
    page: report.Parts = {
        "table": report.table(["Method", *COLUMNS], lines) + f"\n\n{untrained}",
        "curves": curves(rows),
    }
    return page | figures.draw(rows, paper, METHODS, COLUMNS)


def main(argv: list[str] | None = None) -> None:
    grid = Grid("paper", __doc__, argv)
    grid.refuse_if_hopeless(plan(grid))
    grid.run(plan(grid))
    svms = [c for c in plan(grid) if c.config.method == "svm" and c.measure]
    kept = [c for c in svms if grid.result(c) and (grid.folder(c) / "encoder.pt").exists()]
    if kept and not (grid.args.report or grid.rank or grid.out_of_time):
        sheet = measures.sheet(grid.folder(kept[0]), grid.data, kept[0].config)
        sheet.savefig(grid.out / "triplets.png")
    grid.finish(parts)
