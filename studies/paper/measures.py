"""Measurements on a trained encoder, for Figures 1 and 3 and the sheet of triplets."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torch import Tensor

import ocsvm_contrastive as oc
from studies.cells import ANCHOR_SVM
from studies.paper import negatives

ETAS = (0, 0.01, 0.1, 1)
ANCHORS = 8


def batch(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> Tensor:
    """Views of one fixed batch of training images."""
    torch.manual_seed(0)
    images = data.train[torch.randperm(len(data.train))[: config.batch_size].repeat(2)]
    return oc.augment(images, config.size, config.strength).to(encoder.mean.device)


@torch.no_grad()
def similarities(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> dict[str, Any]:
    """Figure 1: the cosine similarity of anchors with each kind of negative."""
    views = batch(encoder, data, config)
    z, (anchor, _, negative) = encoder(views), oc.sample_triplets(config.batch_size).T
    found = {"dataset": (z @ z.T)[anchor, negative]}
    for kind, make in negatives.KINDS.items():
        found[kind] = torch.cat([(z * encoder(make(encoder, views))).sum(1) for _ in range(16)])
    counts = {k: s.cpu().clamp(-1, 1).histc(40, -1, 1).int().tolist() for k, s in found.items()}
    means = {kind: float(s.mean()) for kind, s in found.items()}
    return {"similarities": {"counts": counts, "means": means}}


def importance(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> dict[str, Any]:
    """Figure 3: an anchor's weights under InfoNCE, and under each SVM as eta grows from 0.

    The paper's SVM is solved over one anchor's triplets, and anchor-svm over the whole batch.
    """
    views, m = batch(encoder, data, config), 2 * config.batch_size
    triplets = oc.sample_triplets(config.batch_size)
    own = triplets.view(m, m - 2, 3)[:ANCHORS]
    f = oc.triplet_values(encoder.train()(views).detach(), triplets).cpu()
    p = oc.coefficients("infonce", f, triplets[:, 0], config.tau).view(m, -1)[:ANCHORS]
    found: dict[str, Any] = {"infonce": p[0].tolist(), "svm": {}, "anchor-svm": {}}
    for eta in ETAS:
        C = max(config.C, 1 / (m - 2))
        paper = [oc.svm_loss(encoder, views, rows, C, eta=eta)[1].alpha for rows in own]
        _, ours = oc.svm_loss(encoder, views, triplets, 1, **ANCHOR_SVM | {"eta": eta})
        for name, alphas in (("svm", paper), ("anchor-svm", m * ours.alpha.view(m, -1))):
            pairs = [(a.numpy(), b.cpu().numpy()) for a, b in zip(p, alphas, strict=False)]
            ranks = [spearmanr(*pair).statistic for pair in pairs if min(map(np.ptp, pair)) > 0]
            peaks = np.mean([b[a.argmax()] >= 0.999 * b.max() for a, b in pairs])
            found[name][str(eta)] = {
                "weights": pairs[0][1].astype(float).round(5).tolist(),
                "correlations": ranks,
                "shared_peaks": float(peaks),
            }
    return {"importance": found}


FOR: dict[tuple[str, Any], Any] = {
    ("infonce", "all"): similarities,
    **dict.fromkeys([("svm", 60), ("svm", 100), ("infonce", 100)], importance),
}


def sheet(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> tuple[Figure, str]:
    """Of 100 triplets of 16 images, those that the SVM weights most and least: drawn, and listed.

    InfoNCE's weight is the one that it gives the negative among all of that anchor's.
    """
    torch.manual_seed(config.seed)
    images = torch.randperm(len(data.train))[: min(config.batch_size, 16)].repeat(2)
    views = oc.augment(data.train[images], config.size, config.strength).to(encoder.mean.device)
    everything = oc.sample_triplets(len(images) // 2)
    drawn = torch.randperm(len(everything))[:100]
    own: Any = {"eta": config.eta, "ridge": config.ridge} if config.method == "svm" else {}
    _, svm = oc.svm_loss(encoder.train(), views, [*everything[drawn].T], config.C, tol=0.3, **own)
    f = oc.triplet_values(encoder(views).detach(), everything).cpu()
    infonce = oc.coefficients("infonce", f, everything[:, 0], config.tau)[drawn]
    order = sorted(range(len(drawn)), key=lambda i: (-svm.alpha[i], -svm.f[i]))
    side = min(6, len(order) // 2)
    lines = ["    α  InfoNCE       f  anchor and positive | negative"]
    figure = Figure(figsize=(15, 5), dpi=80, layout="constrained")
    figure.suptitle(f"The {side} highest and the {side} lowest α of {len(drawn)} triplets")
    panels = figure.subplots(3, 2 * side, subplot_kw={"xticks": [], "yticks": []})
    for column, i in zip(panels.T, order[:side] + order[-side:], strict=True):
        triplet, weights = everything[drawn[i]], (svm.alpha[i], infonce[i], svm.f[i])
        names = [data.train_files[j] if data.train_files else f"image {j}" for j in images[triplet]]
        lines.append("{:.3f} {:8.3f} {:7.3f}  {} | {}".format(*weights, *names[1:]))
        column[0].set_title("α {:.3f}\nInfoNCE {:.3f}\nf {:.2f}".format(*weights), fontsize=9)
        for axes, view, name in zip(column, views[triplet], names, strict=True):
            axes.imshow(view.permute(1, 2, 0).clamp(0, 1).cpu().numpy())
            axes.set_xlabel("…" * (len(name) > 22) + name[-22:], fontsize=7, parse_math=False)
    for axes, role in zip(panels[:, 0], ("anchor", "positive", "negative"), strict=True):
        axes.set_ylabel(role)
    return figure, "\n".join(lines)
