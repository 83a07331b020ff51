"""Inductive biases (Saunshi et al., ICML 2022), and which minimiser the SVM step finds."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, report
from studies.companions import common
from studies.records import Record

D, RELEVANT, OUTPUT, TAU, DECAY = 50, 10, 20, 0.5, 0.004
PAPER = {
    "linear": "5.13 / 99.5",
    "MLP": "– / 74.1",
    "MLP, decay": "5.04 / 89.5",
    "spurious": "4.94 / 50",
}
Representation = Callable[[Tensor], Tensor]


def hypercube(count: int) -> tuple[Tensor, Tensor]:
    x = 2.0 * torch.randint(2, (count, D)) - 1
    return x, (x[:, :RELEVANT] @ torch.randn(RELEVANT) > 0).long()


def augment(x: Tensor) -> Tensor:
    """Scale the coordinates that the label ignores by one number from (0, 1]."""
    return torch.cat([x[:, :RELEVANT], x[:, RELEVANT:] * (1 - torch.rand(len(x), 1))], 1)


def pairs(x: Tensor, batch_size: int) -> Tensor:
    return augment(x[torch.randint(len(x), [batch_size]).repeat(2)])


def spurious(x: Tensor) -> Representation:
    """Recover a view's source from its signs, and give each source an arbitrary unit vector."""
    powers, table = 2 ** torch.arange(D), F.normalize(torch.randn(len(x), 512))
    codes = ((x > 0) * powers).sum(1).sort().values
    return lambda views: table[torch.searchsorted(codes, ((views > 0) * powers).sum(1))]


def score(h: Representation, x: Tensor, labels: Tensor) -> tuple[float, float]:
    """SimCLR's loss on all triplets of batches of 512, and the probe's accuracy."""
    triplets, batches = oc.sample_triplets(512), x[:2048].split(512)
    losses = [
        oc.contrastive_loss("infonce", h(augment(b.repeat(2, 1))), triplets, TAU) for b in batches
    ]
    return float(torch.stack(losses).mean()) / (1024 * TAU), common.probe(h(x), labels)


def network(hidden: bool) -> nn.Module:
    layers = [nn.Linear(D, 100), nn.ReLU(), nn.Linear(100, OUTPUT)]
    return nn.Sequential(*layers if hidden else [nn.Linear(D, OUTPUT, False)], common.Normalise())


def minimisers(seed: int, tiny: bool) -> dict[str, tuple[float, float]]:
    """The paper's four rows, then the SVM step and InfoNCE on 100 triplets at batch 64."""
    torch.manual_seed(seed)
    x, labels = hypercube(1024 if tiny else 50000)
    found, steps = {}, 4 if tiny else 1500

    def train(hidden: bool, B: int, backward: Any, steps: int, decay: float) -> tuple[float, float]:
        torch.manual_seed(seed)
        model = common.fit(network(hidden), lambda: pairs(x, B), backward, steps, decay)
        return score(model, x, labels)

    def svm(model: nn.Module, views: Tensor) -> None:
        oc.svm_backward(model, views, oc.sample_triplets(64, 100), 0.15)

    simclr = common.infonce(512, 8192, TAU)
    for name, hidden, decay in (
        ("linear", False, 0),
        ("MLP", True, 0),
        ("MLP, decay", True, DECAY),
    ):
        found[name] = train(hidden, 512, simclr, steps, decay)
    torch.manual_seed(seed)
    found["spurious"] = score(spurious(x), x, labels)
    found["MLP, untrained"] = train(True, 64, simclr, 0, 0)
    found["MLP, decay, InfoNCE on 100"] = train(
        True, 64, common.infonce(64, 100, TAU), steps // 3, DECAY
    )
    found["MLP, decay, SVM on 100"] = train(True, 64, svm, steps // 3, DECAY)
    return found


def spectral_loss(W: Tensor) -> Tensor:
    """−2 E[h(x)·h(x⁺)] + E[(h(x)·h(x⁻))²] for h = Wx, from the scale's moments ½ and ⅓."""
    relevant = torch.arange(D) < RELEVANT
    cross, second = (torch.where(relevant, 1, moment).to(W) for moment in (1 / 4, 1 / 3))
    return -2 * (W * cross * W).sum() + ((W * second) @ W.T).square().sum()


def linear_bound(W: Tensor, x: Tensor, labels: Tensor) -> tuple[float, float, float]:
    """The spectral loss L of h = Wx, the least squared error for the ±1 label, and its bound.

    In whitened coordinates L ≥ −tr(ΠΛ²), where Π projects on W's rows and Λ is 1 on the relevant
    coordinates and ¾ elsewhere. So Π misses at most (16/7)(L − L*) of any relevant unit vector,
    and the error is at most 1 − ‖b‖² + ‖b‖² (16/7)(L − L*), where b = E[yx].
    """
    y, z, loss = 2.0 * labels - 1, augment(x) @ W.T, float(spectral_loss(W))
    error = float((z @ torch.linalg.lstsq(z, y[:, None]).solution[:, 0] - y).square().mean())
    best = -RELEVANT - (len(W) - RELEVANT) * 9 / 16
    explained = float((y @ x[:, :RELEVANT] / len(x)).square().sum())
    return loss, error, 1 - explained + explained * 16 / 7 * (loss - best)


def descent(seed: int, tiny: bool) -> list[tuple[float, float, float]]:
    torch.manual_seed(seed)
    x, labels = hypercube(1024 if tiny else 50000)
    W, path = 0.1 * torch.randn(OUTPUT, D), []
    for step in range(10 if tiny else 300):
        if step % 5 == 0:
            path.append(linear_bound(W, x, labels))
        W = W - 0.03 * torch.func.grad(spectral_loss)(W)
    return path


def identify(args: argparse.Namespace, seed: int) -> float:
    """Percent of new views whose nearest, among 8 views of each image, shares their source."""
    config = common.small(args, True, method="infonce", seed=seed)
    oc.run(config)
    images, count = oc._dataset(config).train, 50 if args.tiny else 5000
    torch.manual_seed(seed)
    z = common.embed_views(
        oc.load_encoder(config.folder), images[torch.randperm(len(images))[:count]], 9
    )
    nearest = torch.cat([(new @ z[count:].T).argmax(1) for new in z[:count].split(500)])
    return 100 * float((nearest % count == torch.arange(count)).float().mean())


def measure(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    return {
        "identified": identify(args, seed),
        "minimisers": minimisers(seed, args.tiny),
        "spectral": descent(seed, args.tiny),
    }


def parts(found: list[Record]) -> report.Parts:
    figure, (left, right) = report.panels(2)
    rows = []
    for name in found[0]["minimisers"]:
        losses, accuracies = zip(*(r["minimisers"][name] for r in found), strict=True)
        rows.append(
            [name, PAPER.get(name, ""), report.spread(losses, 3), report.spread(accuracies)]
        )
        if "untrained" in name:
            left.axhline(np.mean(accuracies), color="grey", linestyle=":", label=name)
        else:
            left.plot(
                losses, accuracies, linestyle="none", label=name, **report.style(len(rows) - 1)
            )
    left.set(xlabel="SimCLR loss", ylabel="accuracy, %", title="a mark for each seed")
    left.legend(fontsize=8)
    for seed, path in enumerate(np.array([r["spectral"] for r in found])):
        look = report.style(0) | {"linestyle": "none", "markersize": 3}
        right.plot(path[:, 0], path[:, 1], label=None if seed else "measured", **look)
        right.plot(path[:, 0], path[:, 2], color=report.COLOURS[1], label=None if seed else "bound")
    right.set(xlabel="spectral loss", ylabel="squared error of the label", ylim=(0.2, 1))
    right.set_title("linear representations, for each seed")
    right.legend()
    slack = [min(bound - error for _, error, bound in r["spectral"]) for r in found]
    header = ["Representation", "Paper: loss / accuracy", "Loss", "Accuracy, %"]
    return {
        "minimisers": report.table(header, rows),
        "bound": f"Along a descent, the bound's least margin is {report.spread(slack, 4)}.",
        "sources": "A view's source among 5,000 images is found in "
        f"{report.spread(r['identified'] for r in found)}% of cases (the paper: 99.6%).",
        "hypercube": figure,
    }


def main(argv: list[str] | None = None) -> None:
    common.conduct("biases", common.options(__doc__, argv), measure, parts)


if __name__ == "__main__":
    flags.launch(main)
