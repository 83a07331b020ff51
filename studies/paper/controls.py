"""A fair contest: every method gets six trials on held-out images, and its best gets the seeds."""

import dataclasses
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ocsvm_contrastive as oc
from studies import records, report
from studies.grid import TUNED_DCL, Cell, Grid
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
VARIED = ("method", "triplets", "epochs", "schedule", "C", "eta", "ridge", "eps", "tol", "rule")
TRIALS = 6
Point = tuple[int, int]  # the start's rate × 3^i, and its weight decay × 4^j
SIDES = [(1, 0), (-1, 0), (0, 1), (0, -1)]


def merit(trial: Record) -> float:
    """On held-out images: test accuracy plays no part. A probe can still read something from the
    features under a collapsed embedding, but that must not lead the search, so it scores 0."""
    return 0 if trial["collapsed"] or trial.get("diverged") else trial["validation_accuracy"]


def outcome(trial: Record) -> str:
    if trial.get("diverged"):
        return "diverged"
    return f"{score:.1f}" if (score := merit(trial)) else "collapsed"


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


def one_contest(found: list[Record]) -> report.Parts:
    contest: list[list[object]] = []
    search = []
    by_label = records.grouped(filter(records.settled, found), "label")
    finals = [*(f"{name}, for as long" for name in WITH_KERNEL), "untrained"]
    others = {"Cached probe": "cached_accuracy"} if records.where(found, probe="augmented") else {}
    others |= {"kNN": "knn_accuracy"}
    for label in filter(by_label.get, dict.fromkeys([*STARTS, *finals, *by_label])):
        points = records.grouped(by_label[label], "lr", "weight_decay")
        firsts = {p: min(seeds, key=lambda r: r["config"]["seed"]) for p, seeds in points.items()}
        held_out = {point: merit(trial) for point, trial in firsts.items()}
        if label not in finals:
            tried = [f"{lr:g}, {decay:g}: {outcome(r)}" for (lr, decay), r in firsts.items()]
            search.append([label, *tried, *[""] * (TRIALS - len(points))])
        best = max(held_out, key=held_out.__getitem__)
        rates, decays = map(sorted, zip(*points, strict=True))
        edge = not (rates[0] < best[0] < rates[-1] and decays[0] < best[1] < decays[-1])
        setting = "{:g}, {:g}".format(*best) + " (at an edge)" * (edge and label not in finals)
        seeds = points[best]
        minutes = report.spread(r["train_seconds"] / 60 for r in seeds if r["train_seconds"])
        training = [seeds[0]["config"]["epochs"], minutes, setting]
        if label == "untrained":
            training = [0, "", ""]
        beside = report.spreads(seeds, others.values())
        contest.append([label, report.accuracy(seeds), *beside, len(seeds), *training])
    header = ["Method", "Test accuracy, %", *others, "Seeds", "Epochs", "Minutes", "Rate, decay"]
    columns = ["Rate, decay: held-out accuracy", *(f"Trial {i + 1}" for i in range(TRIALS))]
    return {"contest": report.table(header, contest), "search": report.table(columns, search)}


def parts(found: list[Record]) -> report.Parts:
    lines, length = [], None
    for r in found:  # a run that was given more epochs belongs to the contest just before it
        config = r["config"]
        length = length if "as long" in config["label"] else config["epochs"]
        lines.append(r | {"config": config | {"length": length or config["epochs"]}})
    return report.separately(one_contest, lines, ("label", "lr", "weight_decay"), VARIED)


def load_rule(text: str) -> tuple[str, oc.Rule]:
    file, _, name = text.rpartition(":")
    if not (path := Path(file).expanduser()).is_file() or name == "untrained":
        raise ValueError(f"--rule is {text!r}; give FILE.py:NAME, for a file that exists")
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
    if not callable(rule := runpy.run_path(str(path)).get(name)):
        raise ValueError(f"{file!r} has no function {name!r}; define {name}(f, triplets, K)")
    return name, rule


def main(argv: list[str] | None = None) -> None:
    parser = Grid.parser(__doc__, seeds=3)
    add = parser.add_argument
    add("--rule", action="append", default=[], help="FILE.py:NAME, your own contestant")
    add("--rule-triplets", default=100, help="its triplets: a number, or all (default: 100)")
    add("--rule-lr", type=float, default=0.05, help="its first rate (default: 0.05)")
    args = parser.read(argv, "runs/{dataset}")
    grid = Grid("controls", args, holdout=0.1, epochs=5, probe="cached" if args.small else None)
    if not grid.config.holdout:
        raise ValueError("the controls are tuned on held-out images; raise --holdout")
    rules, starts = dict(map(load_rule, args.rule)), {}
    own = {"method": "uniform", "triplets": args.rule_triplets, "lr": args.rule_lr}
    for label, start in (dict.fromkeys(rules, own) | STARTS).items():
        config, rule = grid.cell(**start | {"schedule": "cosine"}).config, rules.get(label)
        starts[label] = Cell(config, label, give_up=True, rule=rule, code=oc.provenance(rule=rule))
    everything = [*starts.values()] * (TRIALS + len(grid.seeds) - 1)
    if grid.shows_shipped(everything, lambda found: parts(found)["contest"]):
        return

    def score(cell: Cell) -> float | None:
        """None until the trial has run."""
        return merit(trial) if records.settled(trial := grid.record(cell)) else None

    finals = [grid.cell("none", "untrained")]
    grid.require_match([*finals, *(c for start in starts.values() for c in trials(start, score))])
    for _ in range(TRIALS):
        search = {label: trials(start, score) for label, start in starts.items()}
        grid.run([cell for cells in search.values() for cell in cells])
    best = {
        label: max(cells, key=lambda cell: score(cell) or 0)
        for label, cells in search.items()
        if len(cells) == TRIALS and score(cells[-1]) is not None
    }
    finals += best.values()
    for cheap, costly in WITH_KERNEL.items():  # equal time: more epochs for the one with no kernel
        pair = [grid.record(best[label]) for label in (cheap, costly) if label in best]
        if len(seconds := [r["train_seconds"] for r in pair if r["train_seconds"]]) == 2:
            epochs = round(grid.config.epochs * seconds[1] / seconds[0])
            longer = best[cheap].changed(epochs=max(epochs, grid.config.epochs + 1))
            finals.append(dataclasses.replace(longer, label=f"{cheap}, for as long"))
    grid.run([one for cell in finals for one in grid.repeats(cell)])
    grid.finish(parts)
