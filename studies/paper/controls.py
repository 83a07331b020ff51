"""A fair contest: every method gets six trials on held-out images, and its best gets the seeds."""

import dataclasses
from collections.abc import Callable
from typing import Any

from studies import flags, records, report
from studies.paper.grid import Cell, Grid
from studies.paper.table import TUNED_DCL, summary
from studies.records import Record

RIDGED = {"method": "svm", "triplets": 100, "lr": 0.05, "C": 0.05, "ridge": 0.2}
STARTS: dict[str, dict[str, Any]] = {  # each contestant's first trial
    "infonce-100": {"method": "infonce", "triplets": 100, "lr": 0.05, "weight_decay": 0.0014},
    # The paper's C, and a cosine whose mean is the paper's rate.
    "svm-100": {"method": "svm", "triplets": 100, "lr": 0.015, "C": 0.15},
    "ridged-svm-100": RIDGED | {"eta": 0.05},
    "no-kernel-100": RIDGED | {"eta": 0},
    "uniform-100": {"method": "uniform", "triplets": 100, "lr": 0.0075},
    "infonce-all": {"method": "infonce", "triplets": "all"} | TUNED_DCL,
    "dcl-all": {"method": "dcl", "triplets": "all"} | TUNED_DCL,
    "anchor-svm-all": {"method": "anchor-svm", "triplets": "all", "lr": 0.4},
    "sparsemax-all": {"method": "sparsemax", "triplets": "all", "lr": 0.4},
}
WITH_KERNEL = {"no-kernel-100": "ridged-svm-100", "sparsemax-all": "anchor-svm-all"}
TRIALS = 6
Point = tuple[int, int]  # the start's rate × 3^i, and its weight decay × 4^j
SIDES = [(1, 0), (-1, 0), (0, 1), (0, -1)]


def merit(trial: Record) -> float:
    """On held-out images: test accuracy plays no part. A probe can still read something from the
    features under a collapsed embedding, but that must not lead the search, so it scores 0."""
    return 0 if trial["collapsed"] else trial["validation_accuracy"]


def next_point(scores: dict[Point, float]) -> Point:
    """An untried neighbour of the best so far: past an edge at which that lies, if there is one."""
    if not scores:
        return 0, 0
    if not any(scores.values()):  # every trial has collapsed or diverged, so lower the rate
        return min(scores)[0] - 1, 0
    i, j = max(scores, key=scores.__getitem__)
    moves = [*SIDES, (1, -1), (-1, 1)]  # those two keep rate × decay about the same
    untried = [point for di, dj in moves if (point := (i + di, j + dj)) not in scores]
    rates, decays = zip(*scores, strict=True)
    return min(untried, key=lambda point: point[0] in rates and point[1] in decays)


def trials(start: Cell, score: Callable[[Cell], float | None]) -> list[Cell]:
    """The trials so far, up to the first that has no score yet."""
    scores: dict[Point, float] = {}
    cells = []
    for _ in range(TRIALS):
        i, j = point = next_point(scores)
        lr, decay = start.config.lr * 3**i, start.config.weight_decay * 4**j
        cells.append(start.changed(lr=float(f"{lr:.3g}"), weight_decay=float(f"{decay:.3g}")))
        if (found := score(cells[-1])) is None:
            break
        scores[point] = found
    return cells


def parts(found: list[Record]) -> report.Parts:
    contest: list[list[object]] = []
    search = []
    done = [record for record in found if record["accuracy"] is not None]
    by_label = records.grouped(done, "label")
    for label in [*STARTS, *(f"{name}, for as long" for name in WITH_KERNEL), "untrained"]:
        points = records.grouped(by_label.get(label, []), "lr", "weight_decay")
        held_out = {point: merit(seeds[0]) for point, seeds in points.items()}
        if label in STARTS and points:
            tried = (
                f"{lr:g}, {decay:g}: " + (f"{x:.1f}" if x else "collapsed")
                for (lr, decay), x in held_out.items()
            )
            search.append([label, *tried, *[""] * (TRIALS - len(points))])
        if not points:
            contest.append([label, report.NOT_RUN, *[""] * 4])
            continue
        best = max(held_out, key=held_out.__getitem__)
        edge = any(
            x in (min(all_), max(all_))
            for x, all_ in zip(best, zip(*points, strict=True), strict=True)
        )
        setting = "{:g}, {:g}".format(*best) + " (at an edge)" * (edge and label in STARTS)
        seeds = points[best]
        minutes = report.spread(r["train_seconds"] / 60 for r in seeds)
        training = [seeds[0]["config"]["epochs"], minutes, setting]
        if label == "untrained":
            training = [0, "", ""]
        contest.append([label, summary(seeds), len(seeds), *training])
    header = ["Method", "Test accuracy, %", "Seeds", "Epochs", "Minutes", "Rate, decay"]
    columns = ["Rate, decay: held-out accuracy", *(f"Trial {i + 1}" for i in range(TRIALS))]
    return {"contest": report.table(header, contest), "search": report.table(columns, search)}


def main(argv: list[str] | None = None) -> None:
    grid = Grid("controls", __doc__, argv, holdout=0.1, epochs=5, seeds=3)
    if not grid.config.holdout:
        raise ValueError("the controls are tuned on held-out images; raise --holdout")
    starts = {
        label: dataclasses.replace(
            grid.cell(label=label, **start | {"schedule": "cosine"}), give_up=True
        )
        for label, start in STARTS.items()
    }
    grid.refuse_if_hopeless([*starts.values()] * (TRIALS + len(grid.seeds) - 1))

    def diverged(cell: Cell) -> bool:
        return "stopped being finite" in (grid.failure(cell) or "")

    def score(cell: Cell) -> float | None:
        """None until the trial has run. One that diverged scores 0."""
        if result := grid.result(cell):
            return merit(result)
        return 0 if diverged(cell) else None

    for _ in range(TRIALS):
        search = {label: trials(start, score) for label, start in starts.items()}
        grid.run([cell for cells in search.values() for cell in cells if not diverged(cell)])
    best = {
        label: max(cells, key=lambda cell: score(cell) or 0)
        for label, cells in search.items()
        if len(cells) == TRIALS and score(cells[-1]) is not None
    }
    finals = [grid.cell("none", "untrained"), *best.values()]
    for cheap, costly in WITH_KERNEL.items():  # equal time: more epochs for the one with no kernel
        results = [grid.result(best[label]) for label in (cheap, costly) if label in best]
        if len(seconds := [result["train_seconds"] for result in results if result]) == 2:
            longer = best[cheap].changed(
                epochs=max(
                    round(grid.config.epochs * seconds[1] / seconds[0]), grid.config.epochs + 1
                )
            )
            finals.append(dataclasses.replace(longer, label=f"{cheap}, for as long"))
    grid.run([one for cell in finals for one in grid.repeats(cell)])
    grid.finish(parts)


if __name__ == "__main__":
    flags.launch(main)
