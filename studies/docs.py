"""Rebuild every table and picture in the docs from studies/results. It needs no images.

A page asks for a table by a pair of comments, <!-- study/part --> and <!-- end -->, and for a
picture by linking to study-part.png.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from studies import flags, records, report
from studies.benchmarks import agreement, loading, step
from studies.companions import biases, drift, overlap
from studies.paper import controls, fewshot, quick, table

ROOT = Path(__file__).resolve().parent.parent
STUDIES = {"fewshot": fewshot, "quick": quick}
STUDIES |= {"bench": step, "agreement": agreement, "loading": loading}
STUDIES |= {"overlap": overlap, "biases": biases, "drift": drift}


def everything(root: Path) -> report.Parts:
    found = {study: records.read(root / f"studies/results/{study}.jsonl") for study in STUDIES}
    made = {study: STUDIES[study].parts(lines) for study, lines in found.items() if lines}
    cells = records.read(root / "studies/results/paper.jsonl")
    trials = records.read(root / "studies/results/controls.jsonl")
    for dataset in table.PAPER:
        made[dataset] = table.parts(records.where(cells, dataset=dataset, **table.PROTOCOL))
        made[dataset] |= controls.parts(records.where(trials, dataset=dataset))
    made["cached"] = table.parts(records.where(cells, epochs=50, probe="cached"))
    made["ten"] = table.parts(records.where(cells, epochs=10))  # for Figure 1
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
