"""Augmentation overlap (Wang et al., ICLR 2022), and whether its ARC ranks our encoders."""

import argparse
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import cdist
from scipy.stats import binom, spearmanr
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, report
from studies.companions import common
from studies.records import Record

PAPER = {0: 50, 1e-4: 94.8, 0.1: 100, 3: 50, 10: 50}  # accuracy on the sphere, by r
NEIGHBOURS = (1, 5, 20)
STRENGTHS = (0.1, 0.5, 1, 2)
METHODS = ("svm", "infonce", "dcl")


def caps(count: int) -> tuple[Tensor, Tensor]:
    """Points uniform on the two polar caps x² + y² ≤ 0.7 of the unit sphere, and their classes."""
    labels, edge = torch.arange(2 * count) % 2, math.sqrt(0.3)
    height, angle = edge + (1 - edge) * torch.rand(2 * count), 2 * math.pi * torch.rand(2 * count)
    radius = (1 - height**2).sqrt()
    return torch.stack(
        [radius * angle.cos(), radius * angle.sin(), height * (2 * labels - 1)], 1
    ), labels


def graph(x: Tensor, labels: Tensor, radii: list[float]) -> list[tuple[int, float]]:
    """For each r, the components within classes and the share of cross-class pairs that are joined.

    Two points' views overlap when no coordinate differs by 2r or more.
    """
    classes = [x[labels == label].numpy() for label in (0, 1)]
    merges = np.concatenate([linkage(points, "single", "chebyshev")[:, 2] for points in classes])
    across = cdist(*classes, "chebyshev")
    return [(2 + int((merges >= 2 * r).sum()), float((across < 2 * r).mean())) for r in radii]


def sphere_accuracy(x: Tensor, labels: Tensor, r: float, steps: int) -> float:
    def views() -> Tensor:
        return x[torch.randperm(len(x))[:256].repeat(2)] + r * (2 * torch.rand(512, 3) - 1)

    model = nn.Sequential(nn.Linear(3, 1000), nn.ReLU(), nn.Linear(1000, 128), common.Normalise())
    common.fit(model, views, common.infonce(256, 8192, 0.1), steps)
    return common.probe(model(x), labels)


def scattered(count: int) -> dict[str, float]:
    """Proposition 3.1: aligned, uniform features, labelled at random or by hemisphere."""
    z, found = F.normalize(torch.randn(count, 8)), {}
    orders = {"at random": torch.arange(count), "by hemisphere": z[:, 0].argsort()}
    for name, order in orders.items():
        shuffle = torch.randperm(count)
        features, labels = z[order][shuffle], (2 * shuffle >= count).long()
        pairs = [features[batch].repeat(2, 1) for batch in torch.arange(count).split(100)]
        losses = [
            oc.contrastive_loss("infonce", p, oc.sample_triplets(100), 0.5) / 100 for p in pairs
        ]
        found[f"loss, {name}"] = float(torch.stack(losses).mean())
        found[f"accuracy, {name}"] = common.probe(features, labels)
    return found


def gaps(M: int, K: int = 10) -> tuple[float, float]:
    """|L_CE + log(M/K) − L_NCE| at the optimum, and the mean of that gap for single anchors.

    There each class is a corner of a simplex, so an anchor's loss depends only on how many of its
    M negatives share its class. That number is binomial, and the expectations are exact.
    """
    means = F.normalize(torch.eye(K, dtype=torch.float64) - 1 / K)
    supervised = float(F.cross_entropy(means @ means.T, torch.arange(K))) + math.log(M / K)
    same = range(M + 1)
    triplets = [
        F.pad((torch.arange(M) >= j).long()[:, None], (2, 0)) for j in same
    ]  # (0, 0, 0 or 1)
    gap = supervised - np.array([float(oc.contrastive_loss("mine", means, t)) for t in triplets])
    chance = binom.pmf(same, M, 1 / K)
    return abs(float(chance @ gap)), float(chance @ np.abs(gap))


def acr(z: Tensor, sources: Tensor, k: int) -> float:
    """Average confusion ratio: the share of each view's k nearest that come from another image."""
    nearest = (z @ z.T).fill_diagonal_(-math.inf).topk(k).indices
    return float((sources[nearest] != sources[:, None]).double().mean())


def arc(initial: Tensor, final: Tensor, sources: Tensor, k: int) -> float:
    return (1 - acr(final, sources, k)) / (1 - acr(initial, sources, k))


def confusion(config: oc.Config) -> dict[str, float]:
    """Train, then measure ARC on six views each of 500 training images, beside the accuracy."""
    found = {"accuracy": oc.run(config)["accuracy"]}
    images = oc._dataset(config).train
    images, z = images[:: len(images) // 500][:500], []
    for encoder in (common.untrained(config), oc.load_encoder(config.folder)):
        torch.manual_seed(0)  # the same views for both
        z.append(common.embed_views(encoder, images, 6, config.strength))
    sources = torch.arange(500).repeat(6)
    found["ACR, k = 1"] = acr(z[1], sources, 1)
    return found | {f"ARC, k = {k}": arc(z[0], z[1], sources, k) for k in NEIGHBOURS}


def ranking(name: str, found: list[Record], axes: Any) -> str:
    """A table of ARC beside the accuracy, for each value of the setting `name`; also plotted."""
    runs = {key: [r[name][key] for r in found] for key in found[0][name]}
    flat, rows = [run for seeds in runs.values() for run in seeds], []
    for i, (key, seeds) in enumerate(runs.items()):
        rows.append([key, *(report.spread((r[k] for r in seeds), 2) for k in flat[0])])
        points = [[r[k] for r in seeds] for k in ("ARC, k = 1", "accuracy")]
        axes.plot(*points, linestyle="none", label=key, **report.style(i))
    axes.set(xlabel="ARC, k = 1", ylabel="probe accuracy, %", title="a mark for each seed")
    axes.legend(title=name)
    columns = {k: [run[k] for run in flat] for k in flat[0]}
    ranks = [f"{spearmanr(columns['accuracy'], x).statistic:.2f}" for x in columns.values()]
    rows.append(["rank correlation with accuracy", "", *ranks[1:]])
    return report.table([name.capitalize(), *flat[0]], rows)


def measure(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    def encoder(real: bool, **settings: Any) -> dict[str, float]:
        return confusion(common.small(args, real, seed=seed, **settings))

    count, steps = (300, 2) if args.tiny else (5000, 200)
    found: dict[str, Any] = {
        "strength": {s: encoder(True, method="infonce", strength=s) for s in STRENGTHS},
        "method": {m: encoder(False, method=m, triplets=20, exact=m == "svm") for m in METHODS},
        "negatives": [4, 16, 64, 256] if args.tiny else [16, 64, 256, 1024],
    }
    found["gap"], found["anchor_gap"] = zip(*map(gaps, found["negatives"]), strict=True)
    torch.manual_seed(seed)
    x, labels = caps(count)
    found |= {"graph": graph(x, labels, list(PAPER)), "scattered": scattered(count), "sphere": []}
    for r in PAPER:
        torch.manual_seed(seed)
        found["sphere"].append(sphere_accuracy(x, labels, r, steps))
    return found


def parts(found: list[Record]) -> report.Parts:
    sphere = np.array([r["sphere"] for r in found]).T
    graphs, first = np.array([r["graph"] for r in found]).transpose(1, 2, 0), found[0]
    rows = [
        [r, PAPER[r], report.spread(accuracy), report.spread(pieces, 0), f"{crossing.mean():.0%}"]
        for r, accuracy, (pieces, crossing) in zip(PAPER, sphere, graphs, strict=True)
    ]
    uniform = [
        [k, report.spread((r["scattered"][k] for r in found), 2)] for k in first["scattered"]
    ]
    slopes = [report.exponent(first["negatives"], first[gap]) for gap in ("gap", "anchor_gap")]
    figure, (left, middle, right) = report.panels(3)
    left.loglog(first["negatives"], first["gap"], label="of the mean", **report.style(0))
    left.loglog(first["negatives"], first["anchor_gap"], label="of one anchor", **report.style(1))
    left.set(xlabel="negatives, M", ylabel="gap to the supervised loss")
    left.legend()
    return {
        "sphere": report.table(
            ["r", "Paper, %", "Ours, %", "Components", "Cross-class edges"], rows
        ),
        "uniform": report.table(["Uniform features, labelled", "Ours"], uniform),
        "gap": f"The gap to the supervised loss falls as M^{slopes[0]:.2f}, and for single anchors "
        f"as M^{slopes[1]:.2f}. The paper's bound is M^-0.5.",
        "strengths": ranking("strength", found, middle),
        "methods": ranking("method", found, right),
        "arc": figure,
    }


def main(argv: list[str] | None = None) -> None:
    common.conduct("overlap", common.options(__doc__, argv), measure, parts)


if __name__ == "__main__":
    flags.launch(main)
