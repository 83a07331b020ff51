"""The paper's Table 2 or 3 and its figures, with our accuracy beside the paper's."""

import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import ocsvm_contrastive as oc
from studies import records, report
from studies.cells import TUNED_DCL, Cell
from studies.grid import Grid
from studies.paper import figures, measures, negatives, printed, shipped, summary
from studies.paper.figures import Rows
from studies.paper.printed import COLUMNS, METHODS
from studies.records import Record

FIXED: dict[str, Any] = {"lr": 0.0075, "schedule": "fixed"}
COSINE: dict[str, Any] = {"lr": 0.5, "schedule": "cosine"}
TUNED_INFONCE: dict[str, Any] = {"lr": 0.05, "weight_decay": 0.0014}  # as the contest chose
VARIED = ("lr", "schedule", "weight_decay", "C", "eta", "ridge", "eps", "tol")  # between the rows


def plan(grid: Grid) -> list[Cell]:
    """For each seed the losses, which are cheap, and then the SVMs. The costliest comes last."""

    def cell(method: str, n: int | str = 100, label: str = "", **settings: Any) -> Cell:
        rate = COSINE if method == "infonce" else FIXED
        made = grid.cell(method, label, triplets=n, **rate | settings)
        if not label:
            made.measure = measures.FOR.get((method, n))
        return made

    cheap = [cell("none")]
    cheap += [cell(loss, n) for n in (100, "all", 20, 40, 60, 80) for loss in ("infonce", "dcl")]
    cheap += [
        grid.cell("sparsemax", triplets="all"),
        cell("dcl", "all", "dcl, tuned", **TUNED_DCL),
        cell("infonce", 100, "infonce, tuned", **TUNED_INFONCE),
        cell("uniform", 100),
        cell("uniform", "all"),
    ]
    for kind in negatives.KINDS:
        plain = cell("infonce", "all", f"infonce, {kind}")
        cheap.append(replace(plain, negatives=kind, hook=partial(negatives.add, kind)))

    costly = [cell("svm", n) for n in (100, 20, 40, 60, 80)]
    costly += [
        grid.cell("anchor-svm", triplets="all"),
        cell("svm", 100, "svm, cosine", **COSINE),
        cell("svm", 100, "svm, C 0.17", C=0.17),
        cell("svm", 100, "svm, cosine, C 0.17", C=0.17, **COSINE),
    ]
    cells = [one.changed(seed=seed) for seed in grid.seeds for one in cheap + costly]
    return cells + grid.repeats(cell("svm", "all"))


def rows_of(found: list[Record]) -> Rows:
    """The seeds of each (label, triplets), untrained first, then by the paper's columns."""
    rows = {}
    for (label, method, n), seeds in records.grouped(found, "label", "method", "triplets").items():
        rows[label or method, n] = seeds
    order = sorted(rows, key=lambda row: (row[0] != "none", COLUMNS.index(row[1]), row[0]))
    return {row: rows[row] for row in order}


def printed_table(rows: Rows, dataset: str, key: str) -> str:
    """The paper's table by one score. By the probe's, the paper's own figures are beside ours."""
    lines = []
    for method in METHODS:
        ours = [report.score(rows.get((method, n), []), key) for n in COLUMNS]
        lines.append([printed.NAMES[method], *ours])
        if key == "accuracy" and dataset in printed.PAPER:
            theirs = [printed.cell(dataset, method, n) for n in COLUMNS]
            lines.append([f"*{text}*" for text in ("the paper's", *theirs)])
    untrained = report.score(rows.get(("none", 100), []), key)
    return f"{report.table(['Triplets', *COLUMNS], lines)}\n\nUntrained: {untrained}."


def runs(rows: Rows, scores: dict[str, str]) -> str:
    """Each row's scores, the geometry of its encoders, and its products with K."""
    lines = []
    for seeds in rows.values():
        if all(seed["accuracy"] is None for seed in seeds):
            continue
        line = [*records.name_and_triplets(seeds[0]), len(seeds)]
        line += [report.score(seeds, key) for key in scores.values()]
        line += [
            report.spread(report.values(seeds, key)) for key in ("feature_length", "dimensions")
        ]
        products = [count for seed in seeds for count in seed["products"]]
        line.append(f"{statistics.mean(products):.1f}" if products else "")
        lines.append(line)
    header = ["Method", "Triplets", "Seeds", *scores, "Feature length", "Dimensions", "Products"]
    return report.table(header, lines)


def curves(rows: Rows) -> str:
    """Each run's kNN accuracy along the way, and the spread of its embedding at the end."""
    by_row = {row: figures.curve(seeds) for row, seeds in rows.items() if row[0] != "none"}
    epochs = sorted({epoch for curve in by_row.values() for epoch in curve})
    lines = []
    for row, curve in by_row.items():
        if curve:
            seeds = rows[row]
            points = [report.spread(curve[epoch]) if epoch in curve else "" for epoch in epochs]
            spreads = [seed["spread"][-1] for seed in seeds if seed["spread"]]
            name, triplets = records.name_and_triplets(seeds[0])
            lines.append([name, triplets, len(seeds), *points, report.spread(spreads, 2)])
    if not lines:
        return "No run has reached a point of its curve yet."
    header = ["Method", "Triplets", "Seeds", *(f"Epoch {epoch}" for epoch in epochs), "Last spread"]
    return report.table(header, lines)


def one_table(found: list[Record]) -> report.Parts:
    rows = rows_of(found)
    dataset = found[0]["config"]["dataset"] if found else ""
    return {
        "table": printed_table(rows, dataset, "accuracy"),
        "knn": printed_table(rows, dataset, "knn_accuracy"),
        "runs": runs(rows, report.score_columns(found)),
        "curves": curves(rows),
        **figures.draw(rows, dataset),
    }


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found, ("label", "method", "triplets", "negatives"), VARIED)


def shipped_tables(found: list[Record]) -> str:
    headline = summary.headline(found, found[0]["config"]["dataset"])
    small = records.where(found, **printed.PROTOCOL, **summary.SIZES["small"])
    return f"{headline}\n\nThe small network at every count:\n\n{parts(small)['table']}"


def draw_sheet(grid: Grid, cells: list[Cell]) -> None:
    """The sheet of triplets, for the first of the paper's SVMs that has an encoder."""
    for cell in cells:
        is_papers_svm = cell.config.method == "svm" and cell.measure
        if is_papers_svm and (grid.folder(cell) / "encoder.pt").exists():
            encoder = oc.load_encoder(grid.folder(cell)).to(grid.device)
            figure, _ = measures.sheet(encoder, grid.data, cell.config)
            figure.savefig(grid.out / "triplets.png")
            return


def main(argv: list[str] | None = None) -> None:
    grid = Grid("paper", Grid.parser(__doc__).read(argv, "runs/{dataset}"))
    if shipped.shown_instead(grid, shipped_tables, [grid.config.dataset], "^dcl-20"):
        return
    cells = plan(grid)
    grid.require_match(cells)
    grid.run(cells)
    if not (grid.args.report or grid.rank or grid.out_of_time):
        draw_sheet(grid, cells)
    grid.finish(parts)
