"""Markdown, figures and JSON, written the same way by every study."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import ocsvm_contrastive as oc

NOT_RUN = "not run"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def spread(values: Iterable[float], digits: int = 1) -> str:
    """Mean ± sample standard deviation; a single value stands alone."""
    x = list(values)
    if len(x) < 2:
        return f"{x[0]:.{digits}f}" if x else NOT_RUN
    return f"{np.mean(x):.{digits}f} ± {np.std(x, ddof=1):.{digits}f}"


def exponent(x: Sequence[float], y: Sequence[float]) -> float:
    """The p of the least-squares fit y ∝ xᵖ."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def panels(count: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.2 * count + 1, 3.4), dpi=90, layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def publish(
    stem: Path,
    parts: Sequence[str],
    data: dict[str, Any],
    device: str,
    figure: Figure | None = None,
) -> None:
    """Write stem.md, stem.json and perhaps stem.png, and print the Markdown."""
    environment = oc._environment(oc._device(device))
    oc._save(stem.with_suffix(".json"), data | environment)
    if figure:
        figure.savefig(stem.with_suffix(".png"))
        parts = [*parts, f"![{stem.name}]({stem.name}.png)"]
    text = "\n\n".join(parts) + "\n"
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    oc._say(f"written to {str(stem.with_suffix('.md'))!r}")


def hardware(device: str) -> str:
    found = oc._environment(oc._device(device))["hardware"]
    return f"{found['device']}, {found['threads']} threads, torch {torch.__version__}"
