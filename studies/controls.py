"""Is it the QP that helps? The SVM against baselines and controls, tuned on held-out images."""

import dataclasses
import math
from typing import Any

import ocsvm_contrastive as oc
from studies import report
from studies.grid import Cell, Grid

METHODS = ("svm", "infonce", "dcl", "uniform", "hardest")
SIZES: tuple[Any, ...] = (100, "all", 20)
RATES = [(0.0075, "fixed"), (0.05, "cosine"), (0.5, "cosine"), (0.15, "cosine")]


def trials(grid: Grid, method: str, n: int | str) -> list[Cell]:
    """Four for every method. One that has a C spends its fourth on that, and not on a rate."""
    cells = [grid.cell(method, triplets=n, lr=lr, schedule=schedule) for lr, schedule in RATES]
    if method in ("svm", "hardest"):
        C = {20: 0.5, 100: 0.05, "all": 15 / cells[0].config.n}[n]
        cells[3] = changed(cells[1], C=C)
    return cells


def changed(cell: Cell, seconds: float = 0, **settings: Any) -> Cell:
    return Cell(dataclasses.replace(cell.config, **settings), seconds=seconds)


def choose(grid: Grid, cells: list[Cell]) -> Cell | None:
    """The best on held-out images, once every trial has ended. Test accuracy plays no part."""
    scored = [(r["validation_accuracy"], cell) for cell in cells if (r := grid.result(cell))]
    ended = len(scored) + sum(map(bool, map(grid.failure, cells))) == len(cells)
    return max(scored, key=lambda pair: pair[0])[1] if scored and ended else None


def equal_time(grid: Grid, svm: Cell, dcl: Cell) -> Cell:
    """The SVM with DCL's training time, and with its schedule shortened to fit."""
    ours, theirs = ((grid.result(cell) or {})["train_seconds"] for cell in (svm, dcl))
    return changed(svm, theirs, epochs=math.ceil(svm.config.epochs * theirs / ours))


def label(cell: Cell) -> str:
    c = cell.config
    return f"{c.lr} {c.schedule}" + (f", C {c.C:.3g}" if c.method in ("svm", "hardest") else "")


def validation(grid: Grid, cell: Cell) -> str:
    if result := grid.result(cell):
        collapsed = ", collapsed" * result["history"][-1]["collapsed"]
        return f"{result['validation_accuracy']:.1f}{collapsed}"
    return "failed" if grid.failure(cell) else report.NOT_RUN


def main(argv: list[str] | None = None) -> None:
    grid = Grid("controls", __doc__, argv, holdout=0.1)
    oc._require(
        grid.config.holdout > 0, "the controls are tuned on held-out images; raise --holdout"
    )
    search = {(method, n): trials(grid, method, n) for n in SIZES for method in METHODS}
    none = grid.cell("none", triplets=100, lr=0.0075, schedule="fixed")
    still = grid.cell("uniform", triplets=100, lr=0, schedule="fixed", epochs=1)
    grid.refuse_if_hopeless([cell for cells in search.values() for cell in cells])
    grid.run([none, still, *(cell for cells in search.values() for cell in cells)])

    best = {key: cell for key, cells in search.items() if (cell := choose(grid, cells))}
    both = [n for n in SIZES if ("svm", n) in best and ("dcl", n) in best]
    timed = {n: equal_time(grid, best["svm", n], best["dcl", n]) for n in both}
    centred = {
        k: changed(c, centre=True) for k, c in best.items() if k[0] in METHODS[:3] and k[1] != 20
    }
    finals = [none, still, *best.values(), *timed.values()]
    grid.run([*(one for cell in finals for one in grid.repeats(cell)), *centred.values()])
    if grid.rank:
        return

    def row(name: str, cells: list[Cell | None]) -> list[str]:
        return [name, *(f"{grid.summary(c)}; {label(c)}" if c else "not tuned yet" for c in cells)]

    order = (20, 100, "all")
    rows = [row(method, [best.get((method, n)) for n in order]) for method in METHODS]
    rows.append(row("svm in DCL's time", [timed.get(n) for n in order]))
    tried = [
        [*key, *(validation(grid, c) for c in cells), label(cells[3])]
        for key, cells in search.items()
    ]
    beyond = [
        [*k, validation(grid, best[k]), validation(grid, c), grid.summary(c)]
        for k, c in centred.items()
    ]
    parts = [
        "## Test accuracy, %, at equal steps",
        "The last row compares at equal wall time, since all but the SVM cost about the same.",
        report.table(["Method", *order], rows),
        f"The untrained encoder: {grid.summary(none)}. With its weights untouched but BatchNorm's "
        f"statistics fitted to the views: {grid.summary(still)}.",
        "## The search: accuracy on held-out training images, first seed",
        report.table(
            ["Method", "Triplets", *(f"{lr} {s}" for lr, s in RATES[:3]), "Fourth", "which is"],
            tried,
        ),
        "## Beyond the paper: centred embeddings, at each method's chosen setting",
        report.table(
            ["Method", "Triplets", "Held out, plain", "Held out, centred", "Test, centred"], beyond
        ),
    ]
    chosen = {f"{method} {n}": grid.folder(cell).name for (method, n), cell in best.items()}
    grid.publish("controls", "Controls", parts, {"chosen": chosen})


if __name__ == "__main__":
    with oc._plain_errors():
        main()
