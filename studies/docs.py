"""Rebuild every table and picture in the docs from studies/results. It needs no images.

A page asks for a table by a pair of comments, <!-- study/part --> and <!-- end -->, and for a
picture by linking to study-part.png.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from studies import flags, records, report
from studies.benchmarks import agreement, loading, rounding, scale, speed, step
from studies.companions import biases, drift, overlap
from studies.paper import controls, ensemble, fewshot, printed, quick, summary, table

ROOT = Path(__file__).resolve().parent.parent
STUDIES = {
    "ensemble": ensemble,
    "fewshot": fewshot,
    "quick": quick,
    "speed": speed,
    "bench": step,
    "agreement": agreement,
    "rounding": rounding,
    "scale": scale,
    "loading": loading,
    "overlap": overlap,
    "biases": biases,
    "drift": drift,
}


def from_the_grids(results: Path) -> dict[str, report.Parts]:
    cells = records.read(results / "paper.jsonl")
    trials = records.read(results / "controls.jsonl")
    small = records.where(cells, **summary.SIZES["small"])
    made = {}
    for dataset in printed.PAPER:
        made[dataset] = table.parts(records.where(small, dataset=dataset, **printed.PROTOCOL))
        made[dataset] |= controls.parts(records.where(trials, dataset=dataset))
    made["cached"] = table.parts(records.where(small, epochs=50, probe="cached"))
    made["ten"] = table.parts(records.where(small, epochs=10))  # for Figure 1
    made["full"] = table.parts(records.where(cells, **summary.SIZES["full size"]))

    contestants = records.where(trials, dataset="stl10")
    tuned = {
        name: controls.chosen(records.where(contestants, label=label))
        for label, name in {"infonce-100": "InfoNCE, tuned", "fixed-svm-100": "SVM, tuned"}.items()
    }
    made["summary"] = {
        "headline": summary.headline(cells, "cifar10"),
        "full": summary.full_size(cells),
        "repeats": summary.repeated(cells, records.read(results / "repeats.jsonl")),
        "claims": summary.claims(cells),
        "scores": summary.by_score(cells, tuned),
    }
    return made


def everything(root: Path) -> report.Parts:
    results = root / "studies/results"
    made = from_the_grids(results)
    for name, study in STUDIES.items():
        found = records.read(results / f"{name}.jsonl")
        if found:
            made[name] = study.parts(found)
    return {f"{study}/{name}": part for study in made for name, part in made[study].items()}


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def filled(text: str, parts: report.Parts) -> str:
    return re.sub(
        r"<!-- (\S+/\S+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- {block[1]} -->\n{parts[block[1]]}\n<!-- end -->",
        text,
        flags=re.S,
    )


def pictures(text: str) -> list[str]:
    return re.findall(r"!\[.*?\]\((?:docs/)?(\S+)\.png\)", text)


def main(argv: list[str] | None = None, root: Path = ROOT) -> None:
    flags.Parser(__doc__, []).parse_args(argv)
    parts = everything(root)
    for page in pages(root):
        text = filled(page.read_text(encoding="utf-8"), parts)
        page.write_text(text, encoding="utf-8")
        for name in pictures(text):
            figure = parts[name.replace("-", "/", 1)]
            assert isinstance(figure, Figure)
            figure.savefig(root / f"docs/{name}.png")
