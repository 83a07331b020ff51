"""The paper's figures, and a sheet of the triplets that the SVM weights most and least."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torch import Tensor

import ocsvm_contrastive as oc
from studies import negatives, report
from studies.grid import Cell, Grid

Measure = Callable[[oc.Encoder, Tensor, oc.Config], dict[str, Any]]


def batch(grid: Grid, cell: Cell) -> tuple[oc.Encoder, Tensor]:
    """The cell's encoder, and views of one fixed batch of training images."""
    encoder, c = oc.load_encoder(grid.folder(cell)).to(grid.device), cell.config
    torch.manual_seed(0)
    images = grid.data.train[torch.randperm(len(grid.data.train))[: c.batch_size].repeat(2)]
    return encoder, oc._augment(images, c.size, c.strength).to(grid.device)


def measured(grid: Grid, cell: Cell, measure: Measure) -> dict[str, Any] | None:
    """A measurement on a cell's encoder, kept beside its result so that it outlives the weights."""
    path = grid.folder(cell) / f"{measure.__name__}.json"
    if not path.exists() and path.with_name("encoder.pt").exists():
        oc._save(path, measure(*batch(grid, cell), cell.config))
    return oc._load(path) if path.exists() else None


@torch.no_grad()
def similarities(encoder: oc.Encoder, views: Tensor, config: oc.Config) -> dict[str, Any]:
    """Figure 1: the cosine similarity of anchors with each kind of negative."""
    z, (anchor, _, negative) = encoder(views), oc.sample_triplets(config.batch_size).T
    found = {"dataset": (z @ z.T)[anchor, negative]}
    for kind, make in negatives.KINDS.items():
        found[kind] = torch.cat([(z * encoder(make(encoder, views))).sum(1) for _ in range(16)])
    counts = {k: s.cpu().clamp(-1, 1).histc(40, -1, 1).int().tolist() for k, s in found.items()}
    return {"counts": counts, "means": {kind: float(s.mean()) for kind, s in found.items()}}


def importance(encoder: oc.Encoder, views: Tensor, config: oc.Config) -> dict[str, Any]:
    """Figure 3: InfoNCE's p(x⁻) and the SVM's α over one anchor's negatives, for many anchors."""
    m = len(views)

    def weights(anchor: int, with_positive: bool) -> list[list[float]]:
        positive = (anchor + m // 2) % m
        others = [j for j in range(m) if j != anchor and (with_positive or j != positive)]
        triplets = torch.tensor([[anchor, positive, j] for j in others])
        svm = oc.svm_backward(encoder.train(), views, triplets, config.C, tol=0.03)
        p = oc.coefficients("infonce", svm.f, triplets[:, 0], config.tau)
        return [p.tolist(), svm.alpha.tolist()]

    pairs = [weights(anchor, False) for anchor in range(min(16, m))]
    correlations = [spearmanr(*pair).statistic for pair in pairs if min(map(np.ptp, pair)) > 0]
    return {"true": pairs[0], "with_positive": weights(0, True), "correlations": correlations}


def figure1(found: dict[str, Any]) -> Figure:
    figure, (axes,) = report.panels()
    for kind, counts in found["counts"].items():
        axes.stairs(np.divide(counts, sum(counts)), np.linspace(-1, 1, 41), label=kind)
    axes.set(xlabel="cosine similarity to the anchor", ylabel="share of negatives")
    axes.legend()
    return figure


def figure2(
    ours: dict[str, list[list[float]]], paper: dict[str, list[float]], columns: list[Any]
) -> Figure:
    figure, (axes,) = report.panels()
    for i, (method, cells) in enumerate(ours.items()):
        means = [np.mean(cell) if cell else np.nan for cell in cells]
        spreads = [np.std(cell, ddof=1) if len(cell) > 1 else 0 for cell in cells]
        axes.errorbar(range(len(columns)), means, spreads, fmt=f"o-C{i}", label=method)
        axes.plot(paper.get(method, []), f"x:C{i}")
    axes.set_xticks(range(len(columns)), columns)
    axes.set(xlabel="triplets", ylabel="accuracy, %", title="solid: ours; dotted: the paper's")
    axes.legend()
    return figure


def figure3(found: dict[str, Any]) -> Figure:
    figure, panels = report.panels(2)
    titles = {"true": "true negatives", "with_positive": "the positive counted as a negative"}
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for weights, label in zip(found[key], ("InfoNCE p(x⁻)", "SVM α"), strict=True):
            axes.plot(range(1, len(weights) + 1), weights, label=label, linewidth=1)
        axes.set(xlabel="triplet", ylabel="weight", title=title)
    panels[0].legend()
    return figure


def figure4(histories: dict[str, list[list[float]]]) -> Figure:
    figure, panels = report.panels(len(histories))
    for axes, (method, seeds) in zip(panels, histories.items(), strict=True):
        for losses in seeds:
            axes.plot(range(1, len(losses) + 1), losses, ".-")
        axes.set(xlabel="epoch", ylabel="dual objective" if method == "svm" else "loss")
        axes.set_title(method if seeds else f"{method}: {report.NOT_RUN}")
        axes.locator_params(axis="x", integer=True)
    return figure


def sheet(grid: Grid, cell: Cell, path: Path) -> None:
    encoder, views = batch(grid, cell)
    triplets = oc.sample_triplets(cell.config.batch_size, 100)
    svm = oc.svm_backward(encoder.train(), views, triplets, cell.config.C, tol=0.03)
    order = sorted(range(100), key=lambda i: (-svm.alpha[i], -svm.f[i]))
    figure = Figure(figsize=(11, 3.6), dpi=80, layout="constrained")
    figure.suptitle("The six highest and the six lowest α of 100 triplets")
    panels = figure.subplots(3, 12, subplot_kw={"xticks": [], "yticks": []})
    for column, i in zip(panels.T, order[:6] + order[-6:], strict=True):
        column[0].set_title(f"α {svm.alpha[i]:.3f}\nf {svm.f[i]:.2f}", fontsize=9)
        for axes, view in zip(column, views[triplets[i]], strict=True):
            axes.imshow(view.permute(1, 2, 0).clamp(0, 1).cpu().numpy())
    for axes, role in zip(panels[:, 0], ("anchor", "positive", "negative"), strict=True):
        axes.set_ylabel(role)
    figure.savefig(path)
