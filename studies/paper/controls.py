"""A fair contest: every method gets six trials on held-out images, and its best gets the seeds."""

import argparse
import dataclasses
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.cells import TUNED_DCL, Cell
from studies.grid import Grid
from studies.paper import shipped
from studies.records import Record

RIDGED = {"method": "svm", "triplets": 100, "lr": 0.05, "C": 0.05, "ridge": 0.2}
STARTS: dict[
    str, dict[str, Any]
] = {  # each contestant's first trial, under a cosine unless it says
    "infonce-100": {"method": "infonce", "triplets": 100, "lr": 0.05, "weight_decay": 0.0014},
    # The paper's C, and a cosine whose mean is the paper's rate.
    "svm-100": {"method": "svm", "triplets": 100, "lr": 0.015, "C": 0.15},
    "fixed-svm-100": {"method": "svm", "triplets": 100, "C": 0.15, "schedule": "fixed"},
    "ridged-svm-100": RIDGED | {"eta": 0.05},
    "no-kernel-100": RIDGED | {"eta": 0},
    "uniform-100": {"method": "uniform", "triplets": 100, "lr": 0.0075},
    "infonce-all": {"method": "infonce", "triplets": "all"} | TUNED_DCL,
    "dcl-all": {"method": "dcl", "triplets": "all"} | TUNED_DCL,
    "anchor-svm-all": {"method": "anchor-svm", "triplets": "all", "lr": 0.4},
    "sparsemax-all": {"method": "sparsemax", "triplets": "all", "lr": 0.4},
}
# The paper's SVM learns or collapses by the weight of its kernel, so its trials vary that.
LISTED_TRIALS: dict[str, list[dict[str, float]]] = {
    "fixed-svm-100": [
        {"eta": 1, "lr": 0.0075},
        {"eta": 1, "lr": 0.0225},
        {"eta": 0.5, "lr": 0.0075},
        {"eta": 3, "lr": 0.0225},
        {"eta": 3, "lr": 0.0675},
        {"eta": 14.3, "lr": 0.107, "weight_decay": 7e-6},  # the paper's, if f is divided by τ
    ]
}
WITH_KERNEL = {"no-kernel-100": "ridged-svm-100", "sparsemax-all": "anchor-svm-all"}
NOT_SEARCHED = [*(f"{label}, for as long" for label in WITH_KERNEL), "untrained"]
SEARCHED = ("lr", "weight_decay", "eta")
VARIED = ("method", "triplets", "epochs", "schedule", "C", "ridge", "eps", "tol", "rule")
TRIALS = 6
type Point = tuple[int, int]  # the start's rate × 3^i, and its weight decay × 4^j
MOVES = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, -1), (-1, 1)]  # the last two keep rate × decay


# The search ---------------------------------------------------------------------------------------


def merit(trial: Record) -> float:
    """Accuracy on held-out images: the test images play no part.

    A probe can still read something from the features under a collapsed embedding, but that must
    not lead the search, so it scores 0.
    """
    if trial["collapsed"] or trial.get("diverged"):
        return 0
    return trial["validation_accuracy"]


def next_point(scores: dict[Point, float]) -> Point:
    """An untried neighbour of the best so far: past an edge at which that lies, if there is one."""
    if not scores:
        return 0, 0
    rates, decays = zip(*scores, strict=True)
    if not any(scores.values()):  # every trial has collapsed or diverged, so lower the rate
        return min(rates) - 1, 0
    i, j = max(scores, key=scores.__getitem__)
    neighbours = [(i + di, j + dj) for di, dj in MOVES]
    untried = [point for point in neighbours if point not in scores]
    past_an_edge = [(i, j) for i, j in untried if i not in rates or j not in decays]
    return (past_an_edge or untried)[0]


def trials(start: Cell, score: Callable[[Cell], float | None]) -> list[Cell]:
    """The trials that are known so far. A search ends at the first that has no score yet."""
    if start.label in LISTED_TRIALS:
        return [start.changed(**settings) for settings in LISTED_TRIALS[start.label]]
    scores: dict[Point, float] = {}
    cells = []
    for _ in range(TRIALS):
        i, j = next_point(scores)
        lr = float(f"{start.config.lr * 3**i:.3g}")
        decay = float(f"{start.config.weight_decay * 4**j:.3g}")
        cells.append(start.changed(lr=lr, weight_decay=decay))
        found = score(cells[-1])
        if found is None:
            break
        scores[i, j] = found
    return cells


# The report ---------------------------------------------------------------------------------------


def first_seeds(runs: list[Record]) -> list[Record]:
    """A contestant's trials. The later seeds repeat its best."""
    points = records.grouped(filter(records.settled, runs), *SEARCHED)
    return [min(seeds, key=lambda run: run["config"]["seed"]) for seeds in points.values()]


def chosen(runs: list[Record]) -> list[Record]:
    """The seeds of a contestant's best trial, once it has had all its trials."""
    tried = first_seeds(runs)
    if not tried or (len(tried) < TRIALS and runs[0]["config"]["label"] not in NOT_SEARCHED):
        return []
    best = max(tried, key=merit)["config"]
    return records.where(filter(records.settled, runs), **{name: best[name] for name in SEARCHED})


def at_an_edge(best: Record, tried: list[Record]) -> bool:
    """Whether a setting that the trials varied is at its least or its greatest in the best."""
    for name in SEARCHED:
        values = {trial["config"][name] for trial in tried}
        if len(values) > 1 and best["config"][name] in (min(values), max(values)):
            return True
    return False


def departures(run: Record) -> list[str]:
    config = oc.Config(
        **{name: run["config"][name] for name in run["config"].keys() & flags.FIELDS}
    )
    return [f"{name} {getattr(config, name)}" for name in config.departures]


def standings(by_label: dict[str, list[Record]], scores: dict[str, str]) -> str:
    winners = {label: chosen(runs) for label, runs in by_label.items()}
    listed = [departures(seeds[0]) for seeds in winners.values() if seeds]
    shared = [item for item in (listed[0] if listed else []) if all(item in own for own in listed)]
    lines: list[list[object]] = []
    for label, seeds in winners.items():
        if not seeds:
            lines.append([label, *["unfinished"] * len(scores), "", "", ""])
            continue
        own = ", ".join(item for item in departures(seeds[0]) if item not in shared)
        if at_an_edge(seeds[0], first_seeds(by_label[label])):
            own += " (at an edge)"
        minutes = [seed["train_seconds"] / 60 for seed in seeds if seed["train_seconds"]]
        line = [label, *(report.score(seeds, key) for key in scores.values()), len(seeds)]
        lines.append([*line, report.spread(minutes) if minutes else "", own])
    header = ["Method", *scores, "Seeds", "Minutes", "Its departures from the paper"]
    note = f"Every row also has: {', '.join(shared) or 'no other departure'}."
    return f"{report.table(header, lines)}\n\n{note}"


def outcome(trial: Record) -> str:
    config = trial["config"]
    settings = f"{config['lr']:g}, {config['weight_decay']:g}"
    if config["label"] in LISTED_TRIALS:
        settings += f", eta {config['eta']:g}"
    if trial.get("diverged"):
        return f"{settings}: diverged"
    return f"{settings}: collapsed" if trial["collapsed"] else f"{settings}: {merit(trial):.1f}"


def search(by_label: dict[str, list[Record]]) -> str:
    lines = []
    for label, runs in by_label.items():
        if label not in NOT_SEARCHED:
            tried = [outcome(trial) for trial in first_seeds(runs)]
            lines.append([label, *tried, *[""] * (TRIALS - len(tried))])
    header = ["Rate, decay: held-out accuracy", *(f"Trial {i + 1}" for i in range(TRIALS))]
    return report.table(header, lines)


def one_contest(found: list[Record]) -> report.Parts:
    groups = records.grouped(found, "label")
    order = dict.fromkeys([*STARTS, *NOT_SEARCHED, *groups])
    by_label = {label: groups[label] for label in order if label in groups}
    return {"contest": standings(by_label, report.score_columns(found)), "search": search(by_label)}


def parts(found: list[Record]) -> report.Parts:
    """A run that was given more epochs says which contest's length it belongs with."""
    lines = []
    for record in found:
        length = record.get("contest_epochs", record["config"]["epochs"])
        lines.append(record | {"config": record["config"] | {"length": length}})
    return report.separately(one_contest, lines, ("label", *SEARCHED), VARIED)


# Running it ---------------------------------------------------------------------------------------


def load_rule(text: str) -> tuple[str, oc.Rule]:
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file() or name == "untrained":
        raise ValueError(f"--rule is {text!r}; give FILE.py:NAME, for a file that exists")
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours
    rule = runpy.run_path(str(path)).get(name)
    if not callable(rule):
        raise ValueError(f"{file!r} has no function {name!r}; define {name}(f, triplets, K)")
    return name, rule


def contestants(grid: Grid, args: argparse.Namespace) -> dict[str, Cell]:
    """Each one's first trial, with the user's rules first."""
    rules = {}
    for name, rule in map(load_rule, args.rule):
        if name in rules:
            raise ValueError(
                f"two rules are called {name!r}, and a row takes that name; rename one"
            )
        rules[name] = rule
    own = {"method": "uniform", "triplets": args.rule_triplets, "lr": args.rule_lr}
    starts = {}
    for label, settings in (dict.fromkeys(rules, own) | STARTS).items():
        config = grid.cell(**{"schedule": "cosine"} | settings).config
        starts[label] = Cell(config, label, give_up=True, rule=rules.get(label))
    return starts


def for_as_long(grid: Grid, best: dict[str, Cell]) -> list[Cell]:
    """Each contestant without a kernel, with the epochs that fill its SVM's time."""
    epochs = grid.config.epochs
    cells = []
    for cheap, costly in WITH_KERNEL.items():
        if cheap not in best or costly not in best:
            continue
        cheap_seconds = grid.record(best[cheap])["train_seconds"]
        costly_seconds = grid.record(best[costly])["train_seconds"]
        if cheap_seconds and costly_seconds:
            longer = max(round(epochs * costly_seconds / cheap_seconds), epochs + 1)
            cell = best[cheap].changed(epochs=longer)
            label = f"{cheap}, for as long"
            cells.append(dataclasses.replace(cell, label=label, notes={"contest_epochs": epochs}))
    return cells


def main(argv: list[str] | None = None) -> None:
    defaults: oc.Defaults = {"holdout": {"": 0.1}, "epochs": {"": 5}, "probe": {"small": "cached"}}
    parser = Grid.parser(__doc__, seeds=3, defaults=defaults)
    add = parser.add_argument
    add("--rule", action="append", default=[], help="FILE.py:NAME, your own contestant")
    add("--rule-triplets", default=100, help="its triplets: a number, or all (default: 100)")
    add("--rule-lr", type=float, default=0.05, help="its first rate (default: 0.05)")
    args = parser.read(argv, "runs/{dataset}")
    grid = Grid("controls", args)
    if not grid.config.holdout:
        raise ValueError("the controls are tuned on held-out images; raise --holdout")
    starts = contestants(grid, args)
    command = ["controls", "--dataset", grid.config.dataset]
    if shipped.shown_instead(grid, lambda found: parts(found)["contest"], command, "^dcl-all"):
        return

    def score(cell: Cell) -> float | None:
        """None until the trial has run."""
        trial = grid.record(cell)
        return merit(trial) if records.settled(trial) else None

    def all_trials() -> list[Cell]:
        return [cell for start in starts.values() for cell in trials(start, score)]

    untrained = grid.cell("none", "untrained")
    grid.require_match([untrained, *all_trials()])
    for _ in range(TRIALS):
        grid.run(all_trials())

    best = {}
    for label, start in starts.items():
        cells = trials(start, score)
        if len(cells) == TRIALS and all(score(cell) is not None for cell in cells):
            best[label] = max(cells, key=lambda cell: score(cell) or 0)
    finals = [untrained, *best.values(), *for_as_long(grid, best)]
    grid.run([repeat for cell in finals for repeat in grid.repeats(cell)])
    grid.finish(parts)
