"""The paper's Table 2 or 3 and its figures, with our accuracy beside the paper's."""

from typing import Any

from matplotlib.figure import Figure

import ocsvm_contrastive as oc
from studies import figures, negatives, report
from studies.grid import Cell, Grid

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
FIXED: dict[str, Any] = {"lr": 0.0075, "schedule": "fixed"}
COSINE: dict[str, Any] = {"lr": 0.5, "schedule": "cosine"}


def cell(grid: Grid, method: str, triplets: int | str = 100, **settings: Any) -> Cell:
    rate = COSINE if method == "infonce" else FIXED
    return grid.cell(method, triplets=triplets, **rate | settings)


def svm_variants(grid: Grid) -> list[Cell]:
    return [cell(grid, "svm", C=C, **rate) for C in (0.15, 0.17) for rate in (FIXED, COSINE)]


def extra_negatives(grid: Grid) -> list[Cell]:
    return [cell(grid, "infonce", "all", negatives=kind) for kind in ("", *negatives.KINDS)]


def plan(grid: Grid) -> list[Cell]:
    """Most telling first: 100 and all triplets, the other columns, more seeds, Figure 1."""
    cells = [cell(grid, "none")]
    cells += [cell(grid, method, n) for n in (100, "all") for method in ("uniform", *METHODS)]
    cells += svm_variants(grid)[1:]
    cells += [cell(grid, method, n) for n in COLUMNS[:4] for method in METHODS]
    by_seed = [
        zip(*map(grid.repeats, group), strict=True) for group in (cells, extra_negatives(grid)[1:])
    ]
    return [one for group in by_seed for seed in group for one in seed]


def tables(grid: Grid) -> list[str]:
    paper, rows = PAPER.get(grid.config.dataset, {}), []
    for method in METHODS:
        rows.append([method, *(grid.summary(cell(grid, method, n)) for n in COLUMNS)])
        if method in paper:
            rows.append(["*paper*", *[f"*{x:.2f}*" for x in paper[method]], "–"][:7])
    rows.append(
        ["uniform", *[""] * 4, *(grid.summary(cell(grid, "uniform", n)) for n in COLUMNS[4:])]
    )
    variants = [
        [f"{v.config.lr} {v.config.schedule}", v.config.C, grid.summary(v)]
        for v in svm_variants(grid)
    ]
    return [
        "## Test accuracy, %, by triplets per step",
        report.table(["Method", *COLUMNS], rows),
        f"The untrained encoder: {grid.summary(cell(grid, 'none'))}.",
        "## The paper's four possible SVM settings, at 100 triplets",
        "The table above uses the first.",
        report.table(["Learning rate", "C", "Accuracy"], variants),
    ]


def illustrations(grid: Grid) -> list[str]:
    def show(figure: Figure, name: str) -> str:
        figure.savefig(grid.out / f"{name}.png")
        return f"![{name}]({name}.png)"

    grid.out.mkdir(parents=True, exist_ok=True)
    parts = ["## Figure 1: kinds of negatives, under InfoNCE on all triplets"]
    trainings = extra_negatives(grid)
    if found := figures.measured(grid, trainings[0], figures.similarities):
        means = ", ".join(f"{kind} {mean:.2f}" for kind, mean in found["means"].items())
        parts += [show(figures.figure1(found), "figure1"), f"Mean similarity: {means}."]
    rows = [[c.negatives or "none", grid.summary(c)] for c in trainings]
    parts += [
        report.table(["Extra negatives", "Accuracy"], rows),
        "The paper reports about +7 for both.",
    ]

    ours = {
        m: [[r["accuracy"] for r in grid.results(cell(grid, m, n))] for n in COLUMNS]
        for m in METHODS
    }
    figure = figures.figure2(ours, PAPER.get(grid.config.dataset, {}), COLUMNS)
    parts += ["## Figure 2: accuracy against triplets", show(figure, "figure2")]

    parts.append("## Figure 3: InfoNCE's p(x⁻) and the SVM's α")
    finished = [c for n in (60, 100) if grid.result(c := cell(grid, "svm", n))]  # the paper uses 60
    if finished and (found := figures.measured(grid, finished[0], figures.importance)):
        ranks = found["correlations"]
        parts.append(show(figures.figure3(found), "figure3"))
        parts.append(
            f"On the encoder of the SVM at {finished[0].config.n} triplets, their rank correlation "
            f"over {len(ranks)} anchors is {report.spread(ranks, 2)}."
        )
        if (grid.folder(finished[0]) / "encoder.pt").exists():
            figures.sheet(grid, finished[0], grid.out / "triplets.png")
            oc._say(f"the highest and lowest triplets are in {str(grid.out / 'triplets.png')!r}")
    else:
        parts.append("Not run: it needs the SVM at 60 or 100 triplets.")

    losses = {
        m: [[e["loss"] for e in r["history"]] for r in grid.results(cell(grid, m))] for m in METHODS
    }
    return [*parts, "## Figure 4: loss at 100 triplets", show(figures.figure4(losses), "figure4")]


def main(argv: list[str] | None = None) -> None:
    grid = Grid("", __doc__, argv)
    grid.refuse_if_hopeless(plan(grid))
    grid.run(plan(grid))
    if not grid.rank:
        grid.publish("paper", "The paper's experiment", tables(grid) + illustrations(grid), {})


if __name__ == "__main__":
    with oc._plain_errors():
        main()
