"""Inductive biases (Saunshi et al., ICML 2022), and which minimiser the SVM step finds."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, report
from studies.companions import common
from studies.records import Record

D = 50  # coordinates of an input
RELEVANT = 10  # of those, which decide its label
OUTPUT = 20
TAU = 0.5
DECAY = 0.004
PAPER: dict[str, tuple[float | None, float]] = {  # loss and accuracy
    "linear": (5.13, 99.5),
    "MLP": (None, 74.1),
    "MLP, decay": (5.04, 89.5),
    "spurious": (4.94, 50),
}
SCORED = (1, 2, 3, 5, 10, 15, 20, 30, 50, 75, 100, 150, 200, 300, 400)  # epochs
type Representation = Callable[[Tensor], Tensor]


def hypercube(count: int) -> tuple[Tensor, Tensor]:
    x = 2.0 * torch.randint(2, (count, D)) - 1
    labels = x[:, :RELEVANT] @ torch.randn(RELEVANT) > 0
    return x, labels.long()


def augment(x: Tensor) -> Tensor:
    """Scale the coordinates that the label ignores by one number from (0, 1]."""
    scale = 1 - torch.rand(len(x), 1)
    return torch.cat([x[:, :RELEVANT], x[:, RELEVANT:] * scale], 1)


def pairs(x: Tensor, batch_size: int) -> Tensor:
    return augment(x[torch.randint(len(x), [batch_size]).repeat(2)])


def spurious(x: Tensor) -> Representation:
    """Recover a view's source from its signs, and give each source an arbitrary unit vector."""
    table = F.normalize(torch.randn(len(x), 512))

    def codes(views: Tensor) -> Tensor:
        return ((views > 0) * 2 ** torch.arange(D)).sum(1)

    sources = codes(x).sort().values
    return lambda views: table[torch.searchsorted(sources, codes(views))]


def score(h: Representation, x: Tensor, labels: Tensor) -> tuple[float, float]:
    """SimCLR's loss on all triplets of batches of 512, and the probe's accuracy."""
    batches = (augment(batch.repeat(2, 1)) for batch in x[:10240].split(512))
    losses = [common.simclr(h(views), TAU) for views in batches]
    with torch.no_grad():
        z = h(x)
    return float(torch.stack(losses).detach().mean()), common.probe(z, labels)


def network(hidden: bool) -> nn.Module:
    layers = [nn.Linear(D, 100), nn.ReLU(), nn.Linear(100, OUTPUT)]
    if not hidden:
        layers = [nn.Linear(D, OUTPUT, bias=False)]
    return nn.Sequential(*layers, common.Normalise())


def minimisers(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    """Each representation's (epoch, loss, accuracy) along its training."""
    x, labels = hypercube(1024 if args.tiny else 50000)
    epoch = len(x) // 512

    def simclr(model: nn.Module) -> Tensor:
        return common.simclr(model(pairs(x, 512)), TAU)

    def infonce(model: nn.Module) -> Tensor:  # with ε scaled down as the negatives are
        z = model(pairs(x, 64))
        triplets = oc.sample_triplets(64, 100)
        eps = 100 / (128 * 126)
        return oc.contrastive_loss("infonce", z, triplets, TAU, eps) / (128 * TAU)

    def svm(model: nn.Module) -> Tensor:
        return oc.svm_loss(model, pairs(x, 64), oc.sample_triplets(64, 100), 0.15)[0]

    def train(hidden: bool, loss: Callable[..., Tensor], epochs: int, decay: float) -> list[Any]:
        torch.manual_seed(seed)
        model = network(hidden)
        if args.tiny:
            epochs = 1
        optimiser = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=decay, fused=True)
        path = [(0.0, *score(model, x, labels))]
        for step in common.descend(optimiser, partial(loss, model), epochs * epoch):
            if step / epoch in (*SCORED, epochs):
                path.append((step / epoch, *score(model, x, labels)))
        return path

    paths = {
        "spurious": [(0, *score(spurious(x), x, labels))],
        "linear": train(False, simclr, 20, 0),
        "MLP": train(True, simclr, 500, 0),
        "MLP, decay": train(True, simclr, 500, DECAY),
        "MLP, decay, InfoNCE on 100": train(True, infonce, 5, DECAY),
        "MLP, decay, SVM on 100": train(True, svm, 5, DECAY),
    }
    return {"paths": paths}


def minimisers_parts(found: list[Record]) -> report.Parts:
    figure, (ours, theirs) = report.panels(2, sharex=True, sharey=True)
    rows = []
    for i, name in enumerate(found[0]["paths"]):
        paths = np.array([r["paths"][name] for r in found])  # [seed, point, 3]
        _, losses, accuracies = paths[:, -1].T
        printed = " / ".join(f"{x or '–'}" for x in PAPER.get(name, ()))
        rows.append([name, report.spread(losses, 3), report.spread(accuracies), printed])
        if name in PAPER:
            for seed, path in enumerate(paths):
                trained = path[path[:, 0] > 0] if len(path) > 1 else path
                look = report.style(i) | {"markevery": [-1], "linewidth": 1, "markersize": 7}
                ours.plot(*trained[:, 1:].T, label=None if seed else name, **look)
            loss, accuracy = PAPER[name]
            if loss:
                theirs.plot(loss, accuracy, linestyle="none", label=name, **look)
            else:
                theirs.axhline(accuracy, color=look["color"], label=f"{name} (loss not given)")
    untrained = np.mean([r["paths"]["MLP"][0][2] for r in found])
    ours.axhline(untrained, color="grey", linestyle=":", label="MLP, untrained")
    titles = {ours: "ours: each seed, from epoch 1 to its mark", theirs: "the paper's"}
    for axes, title in titles.items():
        axes.set(xlabel="SimCLR loss", ylabel="accuracy, %", title=title)
        axes.legend(loc="lower right", fontsize=9)
    header = ["Representation", "Loss", "Accuracy, %", "The paper's loss / accuracy"]
    return {"minimisers": report.table(header, rows), "hypercube": figure}


def spectral_loss(W: Tensor) -> Tensor:
    """−2 E[h(x)·h(x⁺)] + E[(h(x)·h(x⁻))²] for h = Wx, from the scale's moments ½ and ⅓."""
    relevant = torch.arange(D) < RELEVANT
    cross = torch.where(relevant, 1, 1 / 4).to(W)
    second = torch.where(relevant, 1, 1 / 3).to(W)
    return -2 * (W * cross * W).sum() + ((W * second) @ W.T).square().sum()


def linear_bound(W: Tensor, x: Tensor, labels: Tensor) -> tuple[float, float, float]:
    """The spectral loss L of h = Wx, the least squared error for the ±1 label, and its bound.

    In whitened coordinates L ≥ −tr(ΠΛ²), where Π projects on W's rows and Λ is 1 on the relevant
    coordinates and ¾ elsewhere. So Π misses at most (16/7)(L − L*) of any relevant unit vector,
    and the error is at most 1 − ‖b‖² + ‖b‖² (16/7)(L − L*), where b = E[yx].
    """
    y = 2.0 * labels - 1
    z = augment(x) @ W.T
    loss = float(spectral_loss(W))
    classifier = torch.linalg.lstsq(z, y[:, None]).solution[:, 0]
    error = float((z @ classifier - y).square().mean())
    best = -RELEVANT - (len(W) - RELEVANT) * 9 / 16
    explained = float((y @ x[:, :RELEVANT] / len(x)).square().sum())
    return loss, error, 1 - explained + explained * 16 / 7 * (loss - best)


def descent(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    x, labels = hypercube(1024 if args.tiny else 50000)
    W = 0.1 * torch.randn(OUTPUT, D)
    path = []
    for step in range(10 if args.tiny else 300):
        if step % 5 == 0:
            path.append(linear_bound(W, x, labels))
        W = W - 0.03 * torch.func.grad(spectral_loss)(W)
    return {"spectral": path}


def bound_parts(found: list[Record]) -> report.Parts:
    slack = [min(bound - error for _, error, bound in r["spectral"]) for r in found]
    return {"bound": f"Along a descent, the bound's least margin is {report.spread(slack, 4)}."}


def sources(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    """Train the small ResNet to tell which image a view came from, and score it on new views."""
    config = common.small(args, real=True, seed=seed)
    count = 8 if args.tiny else args.sources
    steps = 4 if args.tiny else 4 * args.sources
    images = oc.load_dataset(config).train
    encoder = oc.Encoder(config)
    images = images[torch.randperm(len(images))[:count]]
    linear = nn.Linear(8 * config.width, count)
    optimiser = torch.optim.Adam([*encoder.backbone.parameters(), *linear.parameters()])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, steps)

    def logits(index: Tensor) -> Tensor:
        return linear(encoder.features(oc.augment(images[index], config.size)))

    def loss() -> Tensor:
        index = torch.randint(count, [128])
        return F.cross_entropy(logits(index), index)

    for _ in common.descend(optimiser, loss, steps):
        schedule.step()
    encoder.eval().requires_grad_(False)
    right = [logits(i).argmax(1) == i for i in torch.arange(count).repeat(20).split(500)]
    accuracy = 100 * float(torch.cat(right).float().mean())
    return {"images": count, "steps": steps, "accuracy": accuracy}


def sources_parts(found: list[Record]) -> report.Parts:
    task = "After {steps:,} steps, a view's source among {images:,} images".format(**found[0])
    share = report.spread(r["accuracy"] for r in found)
    return {"sources": f"{task} is found in {share}% of cases (the paper: 99.6% among 5,000)."}


EXPERIMENTS = {
    "bound": common.Experiment(descent, bound_parts),
    "minimisers": common.Experiment(minimisers, minimisers_parts),
    "sources": common.Experiment(sources, sources_parts, ("data", "sources")),
}
parts = partial(common.parts, EXPERIMENTS)


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--sources", type=flags.count, default=500, help="images to tell apart")
    common.conduct("biases", EXPERIMENTS, parser, argv)
