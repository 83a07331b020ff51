"""Tables and pictures, made the same way by every study from its records alone."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from studies import records
from studies.records import Record

NOT_RUN = "not run"
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")  # Okabe–Ito
MARKERS = "os^Dv<>"
type Parts = dict[str, str | Figure]  # a report: its tables and pictures, by name


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def spread(values: Iterable[float], digits: int = 1) -> str:
    """Mean ± sample standard deviation; a single value stands alone."""
    values = list(values)
    if not values:
        return NOT_RUN
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1):.{digits}f}"


def values(seeds: list[Record], key: str) -> list[float]:
    """A figure of each finished seed that has it."""
    finished = [seed for seed in seeds if seed["accuracy"] is not None]
    if key == "accuracy":
        finished = [seed for seed in finished if records.has_sound_probe(seed)]
    return [seed[key] for seed in finished if key in seed]


def score(seeds: list[Record], key: str = "accuracy") -> str:
    """Over the seeds that have finished, with a count of those that went wrong."""
    if not seeds:
        return NOT_RUN
    notes = []
    if any(seed["accuracy"] is not None for seed in seeds):
        notes.append(spread(values(seeds, key)))
    for fault in ("collapsed", "diverged"):
        count = sum(seed.get(fault, False) for seed in seeds)
        if count:
            notes.append(f"{count} {fault}")
    return ", ".join(notes) or "unfinished"


def score_columns(found: list[Record]) -> dict[str, str]:
    """The heading and the key of each score that these runs have."""
    sound = [record for record in found if records.has_sound_probe(record)]
    if not sound:
        return {"kNN": "knn_accuracy"}
    probe = "The paper's probe" if sound[0]["config"]["probe"] == "augmented" else "Cached probe"
    return {probe: "accuracy", "kNN": "knn_accuracy"}


def separately(
    parts: Callable[[list[Record]], Parts],
    found: list[Record],
    row: Sequence[str] = (),
    free: Sequence[str] = (),
) -> Parts:
    """A report for each set of comparable runs. If there are several, each says what it is."""
    tables = records.comparable(found, row, free)
    if len(tables) < 2:
        return parts(found)
    page: Parts = {}
    for i, (shared, lines) in enumerate(tables):
        distinctions = [
            f"{name} {value}"
            for name, value in shared.items()
            if any(other.get(name) != value for other, _ in tables)
        ]
        caption = "With " + (", ".join(distinctions) or "the first settings")
        for name, part in parts(lines).items():
            if isinstance(part, str):
                page[name] = f"{page.get(name, '')}\n\n{caption}:\n\n{part}".strip()
            else:
                part.suptitle(caption, fontsize="small")
                page[f"{name}-{i + 1}" if name in page else name] = part
    return page


def exponent(x: Sequence[float], y: Sequence[float]) -> float:
    """The p of the least-squares fit y ∝ xᵖ."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def hardware(found: Iterable[Record]) -> str:
    """Each machine that made a part of these runs."""
    machines = set()
    for record in found:
        for maker in record.get("stretches", [record]):
            if "hardware" in maker:
                device = "{device}, threads: {threads}".format(**maker["hardware"])
                machines.add(f"{device}, torch {maker['versions']['torch']}")
    return f"Hardware: {'; '.join(sorted(machines)) or 'none yet'}."


def panels(count: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.2 * count + 1.8, 3.7), dpi=100, layout="constrained")
    row = figure.subplots(1, count, squeeze=False, **options)[0]
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def style(i: int, marked: bool = True) -> dict[str, Any]:
    """The i-th line's look. Markers tell lines apart where colours do not."""
    marker = MARKERS[i % len(MARKERS)] if marked else None
    return {"color": COLOURS[i % len(COLOURS)], "marker": marker, "markersize": 5}


def band(axes: Any, x: Sequence[float], seeds: Sequence[Sequence[float]], **look: Any) -> None:
    """A line through the means, with a bar of one standard deviation over each point's seeds."""
    means = [np.mean(point) if len(point) else np.nan for point in seeds]
    errors = [np.std(point, ddof=1) if len(point) > 1 else np.nan for point in seeds]
    has_errors = any(len(point) > 1 for point in seeds)
    axes.errorbar(x, means, errors if has_errors else None, **look)


def publish(stem: Path, parts: Parts) -> None:
    """Write stem.md and its pictures, and print the Markdown."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    blocks = []
    for name, part in parts.items():
        if isinstance(part, Figure):
            part.savefig(stem.with_name(f"{name}.png"))
            part = f"![{name}]({name}.png)"
        blocks += [f"## {name.capitalize()}", part]
    text = "\n\n".join(blocks) + "\n"
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    say(f"written to {str(stem.with_suffix('.md'))!r}")
