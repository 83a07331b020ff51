"""The headline: our cells at 100 triplets beside the paper's, and the figures behind its claims."""

import statistics
from typing import Any

from studies import records, report
from studies.paper import printed
from studies.paper.figures import curve
from studies.records import Record

SIZES = {"full size": {"width": 64, "stem_stride": 1}, "small": {"width": 16, "stem_stride": 2}}
DATASETS = {"cifar10": "CIFAR-10", "stl10": "STL-10"}


def seeds_of(found: list[Record], size: str, method: str, triplets: Any) -> list[Record]:
    """The runs of one cell of the paper's protocol."""
    cell = {"method": method, "triplets": triplets, "label": ""}
    return records.where(found, **printed.PROTOCOL, **SIZES[size], **cell)


def headline(found: list[Record], dataset: str) -> str:
    """Three rows at 100 triplets, and a line with the two cells that give them their scale."""
    found = records.where(found, dataset=dataset)

    def figures(method: str, triplets: Any) -> list[str]:
        ours = [report.score(seeds_of(found, size, method, triplets)) for size in SIZES]
        return [printed.cell(dataset, method, triplets), *ours]

    header = ["At 100 triplets", "The paper", "Ours, full size", "Ours, small network"]
    rows = [[printed.NAMES[method], *figures(method, 100)] for method in printed.METHODS]
    _, *untrained = figures("none", 100)
    scale = (
        "The untrained encoder: {} at full size, and {} when small. ".format(*untrained)
        + "DCL on all triplets: {} in the paper, {} at full size, and {} when small."
    ).format(*figures("dcl", "all"))
    return f"{report.table(header, rows)}\n\n{scale}"


def full_size(found: list[Record]) -> str:
    """Each full-size run, with how far it has come."""
    rows = []
    for record in records.where(found, **SIZES["full size"]):
        if records.settled(record):
            state = "finished"
        else:
            reached = record.get("reached", {"steps": 0, "probe_steps": 0})
            state = "{steps:,} training steps, {probe_steps:,} of the probe".format(**reached)
        scores = [report.score([record], key) for key in ("accuracy", "knn_accuracy")]
        rows.append([*records.name_and_triplets(record), _device(record), state, *scores])
    header = ["Method", "Triplets", "Device", "State", "The paper's probe", "kNN"]
    return report.table(header, sorted(rows, key=str))


def repeated(found: list[Record], repeats: list[Record]) -> str:
    """Each cell that was run more than once: the run that the tables use, and the others."""
    epochs = (5, 10, 15, 20, 30, 40)
    cells = {repeat["cell"] for repeat in repeats}
    runs = [("in the tables", record) for record in found if record["cell"] in cells]
    runs += [("repeat", repeat) for repeat in repeats]
    rows = []
    for role, record in runs:
        points = {epoch: f"{knn:.1f}" for epoch, (knn,) in curve([record]).items()}
        row = [*records.name_and_triplets(record), role, _device(record), report.score([record])]
        rows.append([*row, *(points.get(epoch, "") for epoch in epochs)])
    header = ["Method", "Triplets", "Run", "Device", "The paper's probe"]
    header += [f"kNN, epoch {epoch}" for epoch in epochs]
    return report.table(header, sorted(rows, key=str))


def _device(record: Record) -> str:
    return record["hardware"]["device"]


def claims(found: list[Record]) -> str:
    """The figure that decides each of the paper's claims, for its tables and for ours."""
    header = ["The paper's claim", "Figure", "The paper", "Ours, small network", "Verdict"]
    theirs = [_deciding_figures(printed.PAPER[dataset]) for dataset in DATASETS]
    ours = [_deciding_figures(_means(records.where(found, dataset=name))) for name in DATASETS]
    wording = [
        ("The SVM leads both losses at every count.", "counts of five at which it leads", "{}"),
        ("It leads by about 12 points at 100 triplets.", "its lead over the better loss", "{:.1f}"),
        ("It gains with more triplets.", "its gain from 20 to 100", "{:.1f}"),
        ("The losses on all triplets beat it.", "the better one's lead over it", "{:.1f}"),
    ]
    rows = []
    for i, (claim, figure, form) in enumerate(wording):
        their_pair = [figures[i] for figures in theirs]
        our_pair = [figures[i] for figures in ours]
        cells = [" and ".join(map(form.format, pair)) for pair in (their_pair, our_pair)]
        rows.append([claim, figure, *cells, _verdict(their_pair, our_pair)])
    return report.table(header, rows)


def _means(found: list[Record]) -> dict[str, list[float]]:
    """Our small network's table, in the form of the paper's."""
    table = {}
    for method in printed.METHODS:
        cells = [seeds_of(found, "small", method, n) for n in printed.COLUMNS]
        accuracies = [report.values(seeds, "accuracy") for seeds in cells]
        table[method] = [statistics.mean(cell) for cell in accuracies if cell]
    return table


def _deciding_figures(table: dict[str, list[float]]) -> list[float]:
    svm = table["svm"][:5]
    better_loss = list(map(max, table["infonce"], table["dcl"]))
    leads = [ours - theirs for ours, theirs in zip(svm, better_loss, strict=False)]
    counts_led = sum(lead > 0 for lead in leads)
    gain = svm[-1] - svm[0]
    lead_of_all_triplets = better_loss[-1] - svm[-1]
    return [counts_led, leads[-1], gain, lead_of_all_triplets]


def _verdict(theirs: list[float], ours: list[float]) -> str:
    """By the smaller share of the paper's figure that we find on the two data sets."""
    share = min(our / their for our, their in zip(ours, theirs, strict=True))
    if share >= 0.5:
        return "reproduced"
    return "far weaker" if share >= 0.1 else "not reproduced"


def by_score(found: list[Record], trials: dict[str, list[Record]]) -> str:
    """Both scores at 100 triplets, with the tuned contestants of STL-10 below the untuned ones."""
    rows: list[tuple[str, str, list[Record]]] = []
    for dataset, name in DATASETS.items():
        for method in printed.METHODS:
            seeds = seeds_of(records.where(found, dataset=dataset), "small", method, 100)
            rows.append((name, printed.NAMES[method], seeds))
    rows += [("STL-10", label, seeds) for label, seeds in trials.items()]
    lines = [
        [name, method, report.score(seeds), report.score(seeds, "knn_accuracy")]
        for name, method, seeds in rows
    ]
    return report.table(["Data", "At 100 triplets", "The paper's probe", "kNN"], lines)
