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
from studies import companion, report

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

    model = nn.Sequential(
        nn.Linear(3, 1000), nn.ReLU(), nn.Linear(1000, 128), companion.Normalise()
    )
    companion.fit(model, views, companion.infonce(256, 8192, 0.1), steps)
    return companion.probe(model(x), labels)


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
        found[f"accuracy, {name}"] = companion.probe(features, labels)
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
    for encoder in (companion.untrained(config), oc.load_encoder(config.folder)):
        torch.manual_seed(0)  # the same views for both
        z.append(companion.embed_views(encoder, images, 6, config.strength))
    sources = torch.arange(500).repeat(6)
    found["ACR, k = 1"] = acr(z[1], sources, 1)
    return found | {f"ARC, k = {k}": arc(z[0], z[1], sources, k) for k in NEIGHBOURS}


def ranking(name: str, runs: dict[Any, list[dict[str, float]]]) -> list[str]:
    flat = [run for seeds in runs.values() for run in seeds]
    rows = [
        [key, *(report.spread((r[k] for r in seeds), 2) for k in flat[0])]
        for key, seeds in runs.items()
    ]
    columns = {k: [run[k] for run in flat] for k in flat[0]}
    ranks = [f"{spearmanr(columns['accuracy'], x).statistic:.2f}" for x in columns.values()]
    return [
        report.table([name, *flat[0]], [*rows, ["rank correlation with accuracy", "", *ranks[1:]]])
    ]


def toys(args: argparse.Namespace) -> dict[str, Any]:
    count, steps = (300, 2) if args.tiny else (5000, 200)
    found: dict[str, Any] = {"sphere": [], "graph": [], "scattered": []}
    for seed in args.seeds:
        torch.manual_seed(seed)
        x, labels = caps(count)
        found["graph"].append(graph(x, labels, list(PAPER)))
        found["scattered"].append(scattered(count))
        found["sphere"].append([])
        for r in PAPER:
            torch.manual_seed(seed)
            found["sphere"][-1].append(sphere_accuracy(x, labels, r, steps))
    return found


def main(argv: list[str] | None = None) -> None:
    args = companion.options(__doc__, argv)

    def seeds(real: bool, **settings: Any) -> list[dict[str, float]]:
        return [
            confusion(companion.small(args, real, seed=seed, **settings)) for seed in args.seeds
        ]

    strengths = {s: seeds(True, method="infonce", strength=s) for s in STRENGTHS}
    methods = {m: seeds(False, method=m, triplets=20, exact=m == "svm") for m in METHODS}
    found, negatives = toys(args), [4, 16, 64, 256] if args.tiny else [16, 64, 256, 1024]
    mean_gap, anchor_gap = zip(*map(gaps, negatives), strict=True)

    slopes = [report.exponent(negatives, gap) for gap in (mean_gap, anchor_gap)]
    sphere, graphs = np.array(found["sphere"]).T, np.array(found["graph"]).transpose(1, 2, 0)
    rows = [
        [r, PAPER[r], report.spread(accuracy), report.spread(parts, 0), f"{crossing.mean():.0%}"]
        for r, accuracy, (parts, crossing) in zip(PAPER, sphere, graphs, strict=True)
    ]
    proposition = [
        [k, report.spread((s[k] for s in found["scattered"]), 2)] for k in found["scattered"][0]
    ]
    parts = [
        "# Augmentation overlap",
        report.table(["r", "Paper, %", "Ours, %", "Components", "Cross-class edges"], rows),
        report.table(
            ["Proposition 3.1: uniform features", "Ours (the paper: one loss, and 50%)"],
            proposition,
        ),
        f"The gap to the supervised loss falls as M^{slopes[0]:.2f}, and for single anchors as "
        f"M^{slopes[1]:.2f}. The paper's bound is M^-0.5.",
        *ranking("Strength (InfoNCE, real images)", strengths),
        *ranking("Method (20 triplets, shapes)", methods),
    ]
    figure, (left, *others) = report.panels(3)
    left.loglog(negatives, mean_gap, "o-", label="gap")
    left.loglog(negatives, anchor_gap, "s-", label="single anchors")
    left.set(xlabel="negatives, M", ylabel="gap to the supervised loss")
    left.legend()
    groups: dict[str, Any] = {"strength": strengths, "method": methods}
    for axes, (title, runs) in zip(others, groups.items(), strict=True):
        for key, seeded in runs.items():
            axes.plot(
                [r["ARC, k = 1"] for r in seeded], [r["accuracy"] for r in seeded], "o", label=key
            )
        axes.set(xlabel="ARC, k = 1", ylabel="probe accuracy, %")
        axes.legend(title=title)
    data = found | groups | {"negatives": negatives, "gap": mean_gap, "anchor_gap": anchor_gap}
    report.publish(args.out / "overlap", parts, data, "cpu", figure)


if __name__ == "__main__":
    with oc._plain_errors():
        main()
