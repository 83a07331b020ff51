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
Parts = dict[str, str | Figure]  # a report: its tables and pictures, by name


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def spread(values: Iterable[float], digits: int = 1) -> str:
    """Mean ± sample standard deviation; a single value stands alone."""
    x = list(values)
    if len(x) < 2:
        return f"{x[0]:.{digits}f}" if x else NOT_RUN
    return f"{np.mean(x):.{digits}f} ± {np.std(x, ddof=1):.{digits}f}"


def spreads(seeds: list[Record], keys: Iterable[str]) -> list[str]:
    """Each key's spread over the finished seeds that record it."""
    done = [r for r in seeds if r["accuracy"] is not None]
    return [spread(r[key] for r in done if key in r) for key in keys]


def accuracy(seeds: list[Record]) -> str:
    """Of the seeds that have finished, with a count of those that went wrong."""
    done = [r for r in seeds if r["accuracy"] is not None]
    counts = {fault: sum(r.get(fault, 0) for r in seeds) for fault in ("collapsed", "diverged")}
    notes = [f"{n} {fault}" for fault, n in counts.items() if n]
    mean = [spread(r["accuracy"] for r in done)] if done or not seeds else []
    return ", ".join(mean + notes) or "unfinished"


def separately(
    parts: Callable[[list[Record]], Parts],
    found: list[Record],
    row: Sequence[str] = (),
    free: Sequence[str] = (),
) -> Parts:
    """A report for each set of comparable runs. If there are several, each says what it is."""
    tables, page = records.comparable(found, row, free), Parts()
    if len(tables) < 2:
        return parts(found)
    for i, (shared, lines) in enumerate(tables):
        own = [k for k in shared if any(other.get(k) != shared[k] for other, _ in tables)]
        caption = "With " + (", ".join(f"{k} {shared[k]}" for k in own) or "the first settings")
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
    def describe(r: Record) -> str:
        machine = "{device}, threads: {threads}".format(**r["hardware"])
        return f"{machine}, torch {r['versions']['torch']}"

    return f"Hardware: {'; '.join(sorted(set(map(describe, found)))) or 'none yet'}."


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
    means = [np.mean(values) if len(values) else np.nan for values in seeds]
    errors = [np.std(values, ddof=1) if len(values) > 1 else np.nan for values in seeds]
    axes.errorbar(x, means, errors if max(map(len, seeds), default=0) > 1 else None, **look)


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
