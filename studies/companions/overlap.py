"""Augmentation overlap (Wang et al., ICLR 2022), and whether its ARC ranks our encoders."""

import argparse
import math
from functools import partial
from pathlib import Path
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
WIDTH = 64  # of the toy's layers; the paper's have 1,000
STEPS = (0, 200, 19000)  # when the toy is scored; the paper trains for the last


def caps(count: int) -> tuple[Tensor, Tensor]:
    """Points uniform on the two polar caps x² + y² ≤ 0.7 of the unit sphere, and their classes."""
    labels = torch.arange(2 * count) % 2
    edge = math.sqrt(0.3)
    height = edge + (1 - edge) * torch.rand(2 * count)
    angle = 2 * math.pi * torch.rand(2 * count)
    radius = (1 - height**2).sqrt()
    coordinates = radius * angle.cos(), radius * angle.sin(), height * (2 * labels - 1)
    return torch.stack(coordinates, 1), labels


def graph(x: Tensor, labels: Tensor, radii: list[float]) -> list[tuple[int, float]]:
    """For each r, the components within classes and the share of cross-class pairs that are joined.

    Two points' views overlap when no coordinate differs by 2r or more.
    """
    classes = [x[labels == label].numpy() for label in (0, 1)]
    merges = np.concatenate([linkage(points, "single", "chebyshev")[:, 2] for points in classes])
    across = cdist(*classes, "chebyshev")
    found = []
    for r in radii:
        components = 2 + int((merges >= 2 * r).sum())
        found.append((components, float((across < 2 * r).mean())))
    return found


def sphere_accuracies(x: Tensor, labels: Tensor, r: float, width: int, at: Any) -> list[float]:
    """The probe's accuracy after each number of steps in `at`, then that of a standardised one."""
    layers = [nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, width), nn.Softmax(1))
    test, test_labels = caps(1000)

    def loss() -> Tensor:
        batch = torch.randperm(len(x))[:256]
        noise = r * (2 * torch.rand(512, 3) - 1)
        views = x[batch.repeat(2)] + noise
        return common.simclr(F.normalize(model(views)), 0.1)

    def accuracy() -> float:
        z = model(x).detach()
        linear = oc.linear_probe(lambda i: z[i], labels, width, 1.0, epochs=50)
        predicted = linear(model(test)).argmax(1)
        return 100 * float((predicted == test_labels).float().mean())

    steps = common.descend(torch.optim.SGD(model.parameters(), 1.0), loss, at[-1])
    path = [accuracy(), *(accuracy() for step in steps if step in at)]
    return [*path, common.probe(model(x).detach(), labels)]


def sphere(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    x, labels = caps(300 if args.tiny else 5000)
    at = (0, 2) if args.tiny else STEPS
    found = {"width": args.layers, "steps": at, "graph": graph(x, labels, list(PAPER))}
    torch.set_flush_denormal(True)  # a saturated softmax makes denormal numbers, which are slow
    try:
        found["accuracy"] = [sphere_accuracies(x, labels, r, args.layers, at) for r in PAPER]
    finally:
        torch.set_flush_denormal(False)
    return found


def sphere_parts(found: list[Record]) -> report.Parts:
    accuracies = np.array([r["accuracy"] for r in found]).transpose(1, 2, 0)  # [r, step, seed]
    graphs = np.array([r["graph"] for r in found]).transpose(1, 2, 0)
    rows = [
        [r, report.spread(pieces, 0), f"{crossing.mean():.0%}", *map(report.spread, path), PAPER[r]]
        for r, path, (pieces, crossing) in zip(PAPER, accuracies, graphs, strict=True)
    ]
    steps = (f"After {step:,} steps" if step else "Untrained, %" for step in found[0]["steps"])
    header = ["r", "Components", "Cross-class edges", *steps, "Standardised", "The paper's"]
    return {"sphere": report.table(header, rows)}


def scattered(count: int) -> dict[str, float]:
    """Proposition 3.1: aligned, uniform features, labelled at random or by hemisphere."""
    z = F.normalize(torch.randn(count, 8))
    found = {}
    orders = {"at random": torch.arange(count), "by hemisphere": z[:, 0].argsort()}
    for name, order in orders.items():
        shuffle = torch.randperm(count)
        features = z[order][shuffle]
        labels = (2 * shuffle >= count).long()
        pairs = [features[batch].repeat(2, 1) for batch in torch.arange(count).split(100)]
        found[f"loss, {name}"] = float(np.mean([common.simclr(p, 0.5) for p in pairs]))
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
    # Rows of (0, 0, 0) for the j negatives of the anchor's class, and (0, 0, 1) for the rest.
    triplets = [F.pad((torch.arange(M) >= j).long()[:, None], (2, 0)) for j in same]
    gap = supervised - np.array([float(oc.contrastive_loss("mine", means, t)) for t in triplets])
    chance = binom.pmf(same, M, 1 / K)
    return abs(float(chance @ gap)), float(chance @ np.abs(gap))


def theory(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    negatives = [4, 16, 64, 256] if args.tiny else [16, 64, 256, 1024]
    gap, anchor_gap = zip(*map(gaps, negatives), strict=True)
    found = {"negatives": negatives, "gap": gap, "anchor_gap": anchor_gap}
    return found | {"scattered": scattered(300 if args.tiny else 5000)}


def theory_parts(found: list[Record]) -> report.Parts:
    first = found[0]
    rows = []
    for name in first["scattered"]:
        seeds = [record["scattered"][name] for record in found]
        rows.append([name, report.spread(seeds, 2)])
    slopes = [report.exponent(first["negatives"], first[gap]) for gap in ("gap", "anchor_gap")]
    return {
        "uniform": report.table(["Uniform features, labelled", "Ours"], rows),
        "gap": f"The gap to the supervised loss falls as M^{slopes[0]:.2f}, and for single anchors "
        f"as M^{slopes[1]:.2f}. The paper's bound is M^-0.5.",
    }


def acr(z: Tensor, sources: Tensor, k: int) -> float:
    """Average confusion ratio: the share of each view's k nearest that come from another image."""
    nearest = (z @ z.T).fill_diagonal_(-math.inf).topk(k).indices
    return float((sources[nearest] != sources[:, None]).double().mean())


def arc(initial: Tensor, final: Tensor, sources: Tensor, k: int) -> float:
    return (1 - acr(final, sources, k)) / (1 - acr(initial, sources, k))


@torch.no_grad()
def confusion(config: oc.Config, result: dict[str, Any]) -> dict[str, float]:
    """A finished run's accuracy, and its ARC on six views each of 500 training images."""
    images = oc.load_dataset(config).train
    images = images[:: len(images) // 500][:500]
    sources = torch.arange(500).repeat(6)
    torch.manual_seed(0)
    views = oc.augment(images[sources], config.size, config.strength).split(500)
    untrained = oc.new_encoder(config).eval()
    trained = oc.load_encoder(config.folder)
    initial = torch.cat([untrained(batch) for batch in views])
    final = torch.cat([trained(batch) for batch in views])
    found = {"accuracy": result["accuracy"], "ACR, k = 1": acr(final, sources, 1)}
    return found | {f"ARC, k = {k}": arc(initial, final, sources, k) for k in NEIGHBOURS}


def strengths(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    settings = {"method": "infonce", "epochs": 10, "seed": seed}
    configs = [common.small(args, real=True, strength=s, **settings) for s in STRENGTHS]
    return {"runs": {f"strength {c.strength:g}": confusion(c, oc.run(c)) for c in configs}}


def encoders(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    """The grid's longest runs with this seed, if there are any."""
    finished = []
    for path in sorted(Path(args.encoders).expanduser().glob("*/result.json")):
        result = oc.stored_run(path.parent) or {}
        place = {"data": args.data, "out": path.parent, "device": "cpu"}
        config = oc.Config(**result["config"] | place)
        if config.seed == seed and config.method != "none":
            finished.append((config, result))
    longest = max((config.epochs for config, _ in finished), default=0)
    kept = [(config, result) for config, result in finished if config.epochs == longest]
    runs = {c.folder.name.partition("-seed")[0]: confusion(c, result) for c, result in kept}
    return {"runs": runs, "epochs": longest} if runs else {}


def ranking(found: list[Record]) -> report.Parts:
    """ARC beside the accuracy of each run."""
    names = dict.fromkeys(name for r in found for name in r["runs"])
    runs = {name: [r["runs"][name] for r in found if name in r["runs"]] for name in names}
    every_run = [run for seeds in runs.values() for run in seeds]
    keys = list(every_run[0])  # the accuracy comes first
    rows = []
    for name, seeds in runs.items():
        rows.append([name, *(report.spread((run[key] for run in seeds), 2) for key in keys)])
    accuracies, *columns = ([run[key] for run in every_run] for key in keys)
    ranks = [f"{spearmanr(accuracies, column).statistic:.2f}" for column in columns]
    rows.append(["rank correlation with accuracy", "", *ranks])
    name = found[0]["config"]["experiment"]
    return {name: report.table(["Run", *keys], rows)}


EXPERIMENTS = {
    "theory": common.Experiment(theory, theory_parts),
    "sphere": common.Experiment(sphere, sphere_parts, ("layers",)),
    "strengths": common.Experiment(strengths, ranking, ("data",)),
    "encoders": common.Experiment(encoders, ranking, ("data",)),
}
parts = partial(common.parts, EXPERIMENTS)


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument(
        "--layers", type=flags.count, default=WIDTH, help="units in the sphere toy's"
    )
    parser.add_argument("--encoders", default="runs/cifar10-small/cells", help="runs to rank")
    common.conduct("overlap", EXPERIMENTS, parser, argv)
