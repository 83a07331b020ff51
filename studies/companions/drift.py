"""NTK drift and PCA (Anil, Esser and Ghoshdastidar, 2024), and the drift of our triplet kernel."""

import argparse
import copy
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import ocsvm_contrastive as oc
from studies import report
from studies.companions import common
from studies.records import Record

OUTPUT = 8
RATE = 1.0
CLAIMS = {
    "dot": ("NTK, dot product (steps to pass 1)", "large within O(log M) steps"),
    "cosine": ("NTK, cosine", "small for O(M^1/6) steps"),
    "orthonormal": ("C(t), cosine", "O(t M^-0.5)"),
}


def h(x: Tensor, V: Tensor, W: Tensor) -> Tensor:
    return (x @ V.T).relu() @ W / math.sqrt(len(V))


def loss(z: Tensor) -> Tensor:
    """The mean of s(x, x⁻) − s(x, x⁺). Row i + N is row i's positive and row i − 1's negative."""
    anchor, positive = z.chunk(2)
    return (anchor * (positive.roll(-1, 0) - positive)).sum(1).mean()


def ntk(x: Tensor, V: Tensor, W: Tensor) -> Tensor:
    """The NTK of h's first output."""
    u = (x @ V.T).relu()
    gates = (u > 0) * W[:, 0]
    return (u @ u.T + (x @ x.T) * (gates @ gates.T)) / len(V)


def contrast(x: Tensor, V: Tensor) -> Tensor:
    """C, the symmetric part of the mean of u(u⁺ − u⁻)ᵀ / M, for which the loss is −tr(WᵀCW)."""
    anchor, positive = (x @ V.T).relu().chunk(2)
    C = anchor.T @ (positive - positive.roll(-1, 0)) / (len(anchor) * len(V))
    return (C + C.T) / 2


def orthonormal(W: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns."""
    U, _, Vh = torch.linalg.svd(W, full_matrices=False)
    return U @ Vh


def pca_ratio(x: Tensor, V: Tensor, steps: int) -> float:
    """The loss that descent on an orthonormal W reaches, over that of C's top eigenvectors."""
    values = torch.linalg.eigvalsh(contrast(x, V))
    W = orthonormal(torch.randn(len(V), OUTPUT).to(V))
    for _ in range(steps):
        gradient = torch.func.grad(lambda W: loss(h(x, V, W)))(W)
        W = orthonormal(W - 0.4 / values.abs().max() * gradient)
    return float(loss(h(x, V, W)) / -values[-OUTPUT:].sum())


def drift(x: Tensor, kind: str, M: int, steps: int) -> list[tuple[int, float]]:
    """(t, the NTK's relative drift), or for an orthonormal W, (t, ‖C(t) − C(0)‖).

    It ends once the drift passes 1, since the dot-product loss is unbounded and soon overflows.
    """

    def constrain(W: Tensor) -> Tensor:  # scaled, so that its entries stay of order 1
        return math.sqrt(M) * orthonormal(W) if kind == "orthonormal" else W

    def watched() -> Tensor:
        return contrast(x, V) if kind == "orthonormal" else ntk(x[:100], V, W)

    def objective(V: Tensor, W: Tensor) -> Tensor:
        return loss(h(x, V, W) if kind == "dot" else F.normalize(h(x, V, W)))

    V = torch.randn(M, x.shape[1])
    W = constrain(torch.randn(M, OUTPUT))
    start = watched()
    found = []
    unit = 1 if kind == "orthonormal" else start.norm()
    for t in range(1, steps + 1):
        dV, dW = torch.func.grad(objective, (0, 1))(V, W)
        V = V - RATE * dV
        W = constrain(W - RATE * dW)
        if t <= 32 or t % 16 == 0:
            found.append((t, float((watched() - start).norm() / unit)))
            if found[-1][1] > 1:
                break
    return found


def summary(kind: str, seeds: list[list[list[tuple[int, float]]]], widths: list[int]) -> list[str]:
    """For each width, the steps to a drift of 1 (dot) or the final drift; then fitted exponents."""
    by_width = [[curve[-1] for curve in curves] for curves in zip(*seeds, strict=True)]
    if kind == "dot":
        cells = [report.spread((t for t, _ in ends), 0) + " steps" for ends in by_width]
    else:
        cells = [report.spread((value for _, value in ends), 3) for ends in by_width]
    last_shared = min(len(curve) for curves in seeds for curve in curves) - 1
    drifts = [[curve[last_shared][1] for curve in curves] for curves in seeds]
    in_width = (report.exponent(widths, by_width) for by_width in drifts)
    in_steps = (report.exponent(*zip(*curves[-1], strict=True)) for curves in seeds)
    return [*cells, report.spread(in_width, 2), report.spread(in_steps, 2)]


def resnet(args: argparse.Namespace, seed: int) -> dict[int, dict[str, float]]:
    """Follow the kernel of 20 fixed triplets of test images through an SVM run on shapes."""
    config = common.small(args, real=False, seed=seed, exact=True, epochs=1)
    torch.manual_seed(seed)
    encoder = oc.new_encoder(config)
    data = oc.load_dataset(config)
    views = oc.augment(data.test[: config.batch_size].repeat(2, 1, 1, 1), config.size)
    triplets = oc.sample_triplets(config.batch_size, 20)

    def linearise() -> tuple[Tensor, ...]:
        weights = parameters_to_vector(encoder.parameters()).detach()
        J = oc.triplet_gradients(encoder, views, triplets)
        z = copy.deepcopy(encoder)(views).detach()
        return weights, J, J.double() @ J.double().T, oc.triplet_values(z, triplets)

    w0, J0, K0, f0 = linearise()
    found = {}
    for number, _step in enumerate(oc.training_steps(encoder, data.train, config), 1):
        if number in (1, 4, 16, 128):
            w, _, K, f = linearise()
            true = oc.solve_dual(K, f, config.C)
            stale = oc.solve_dual(K0 * K.norm() / K0.norm(), f, config.C)
            error = stale.alpha - true.alpha
            missed = f - f0 - J0 @ (w - w0)
            found[number] = {
                "‖K − K₀‖ / ‖K₀‖": float((K - K0).norm() / K0.norm()),
                "cos(K, K₀)": float((K * K0).sum() / (K.norm() * K0.norm())),
                "Step error with α from K₀": float((error @ K @ error).sqrt()) / true.step_norm,
                "Error in f − f₀ with ∇f frozen": float(missed.norm() / (f - f0).norm()),
            }
    return found


def measure(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    widths = [16, 32] if args.tiny else [16, 64, 256, 1024]
    steps = 2 if args.tiny else 256
    images = oc.load_dataset(common.small(args, real=True)).train
    torch.manual_seed(seed)
    chosen = torch.randperm(len(images))[:1000]
    views = oc.augment(images[chosen.repeat(2)], 8).flatten(1)
    x = F.normalize(views - views.mean(0))
    return {
        "widths": widths,
        "steps": steps,
        "pca": pca_ratio(x, torch.randn(64, x.shape[1]), 10 if args.tiny else 1000),
        "drift": {kind: [drift(x, kind, M, steps) for M in widths] for kind in CLAIMS},
        "resnet": resnet(args, seed),
    }


def parts(found: list[Record]) -> report.Parts:
    widths = found[0]["widths"]
    rows = []
    figure, panels = report.panels(3)
    for axes, (kind, (name, claim)) in zip(panels, CLAIMS.items(), strict=True):
        seeds = [r["drift"][kind] for r in found]
        rows.append([name, claim, *summary(kind, seeds, widths)])
        for seed, by_width in enumerate(seeds):
            for i, (M, curve) in enumerate(zip(widths, by_width, strict=True)):
                look = report.style(i) | {"markevery": [0], "linewidth": 1}
                axes.plot(*np.transpose(curve), label=None if seed else f"M = {M}", **look)
        axes.set(xscale="log", yscale="log", xlabel="steps", ylabel="drift", title=name)
    panels[0].legend(title="a line for each seed")
    header = [f"Drift after {found[0]['steps']} steps", "Paper", *(f"M = {M}" for M in widths)]
    kernel = []
    for steps, measures in found[0]["resnet"].items():
        seeds = [record["resnet"][steps] for record in found]
        cells = [report.spread((seed[name] for seed in seeds), 2) for name in measures]
        kernel.append([steps, *cells])
    ratio = report.spread((r["pca"] for r in found), 4)
    return {
        "claims": report.table([*header, "Exponent of M", "Exponent of t, widest"], rows)
        + f"\n\nDescent on an orthonormal W reaches {ratio} of PCA's optimum.",
        "widths": figure,
        "resnet": report.table(["SVM steps", *found[0]["resnet"]["1"]], kernel),
    }


def main(argv: list[str] | None = None) -> None:
    experiments = {"drift": common.Experiment(measure, parts, ("data",))}
    common.conduct("drift", experiments, common.parser(__doc__), argv)
