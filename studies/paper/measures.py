"""Measurements on a trained encoder, for Figures 1 and 3 and the sheet of triplets."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torch import Tensor

import ocsvm_contrastive as oc
from studies.cells import ANCHOR_SVM, Measure
from studies.paper import negatives

ETAS = (0, 0.01, 0.1, 1)
ANCHORS = 8


def batch(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> Tensor:
    """Views of one fixed batch of training images."""
    torch.manual_seed(0)
    chosen = torch.randperm(len(data.train))[: config.batch_size]
    views = oc.augment(data.train[chosen.repeat(2)], config.size, config.strength)
    return views.to(encoder.mean.device)


@torch.no_grad()
def similarities(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> dict[str, Any]:
    """Figure 1: the cosine similarity of anchors with each kind of negative."""
    views = batch(encoder, data, config)
    z = encoder(views)
    anchor, _, negative = oc.sample_triplets(config.batch_size).T
    cosines = {"dataset": (z @ z.T)[anchor, negative]}
    for kind, make in negatives.KINDS.items():
        draws = [(z * encoder(make(encoder, views))).sum(1) for _ in range(16)]
        cosines[kind] = torch.cat(draws)
    counts = {}
    means = {}
    for kind, values in cosines.items():
        counts[kind] = values.cpu().clamp(-1, 1).histc(40, -1, 1).int().tolist()
        means[kind] = float(values.mean())
    return {"similarities": {"counts": counts, "means": means}}


def importance(encoder: oc.Encoder, data: oc.Images, config: oc.Config) -> dict[str, Any]:
    """Figure 3: an anchor's weights under InfoNCE, and under each SVM as eta grows from 0.

    The paper's SVM is solved over one anchor's triplets, and anchor-svm over the whole batch.
    """
    views = batch(encoder, data, config)
    m = len(views)
    triplets = oc.sample_triplets(config.batch_size)
    by_anchor = triplets.view(m, m - 2, 3)[:ANCHORS]
    f = oc.triplet_values(encoder.train()(views).detach(), triplets).cpu()
    infonce = oc.coefficients("infonce", f, triplets[:, 0], config.tau).view(m, -1)[:ANCHORS]
    C = max(config.C, 1 / (m - 2))
    found: dict[str, Any] = {"infonce": infonce[0].tolist(), "svm": {}, "anchor-svm": {}}
    for eta in ETAS:
        papers = [oc.svm_loss(encoder, views, rows, C, eta=eta)[1].alpha for rows in by_anchor]
        _, ours = oc.svm_loss(encoder, views, triplets, 1, **ANCHOR_SVM | {"eta": eta})
        found["svm"][str(eta)] = agreement(infonce, torch.stack(papers))
        found["anchor-svm"][str(eta)] = agreement(infonce, m * ours.alpha.view(m, -1)[:ANCHORS])
    return {"importance": found}


def agreement(infonce: Tensor, alpha: Tensor) -> dict[str, Any]:
    """Of two sets of weights, [anchors, negatives]."""
    correlations = []
    shared_peaks = []
    for p, a in zip(infonce.numpy(), alpha.numpy(force=True), strict=True):
        if np.ptp(p) > 0 and np.ptp(a) > 0:
            correlations.append(spearmanr(p, a).statistic)
        shared_peaks.append(a[p.argmax()] >= 0.999 * a.max())
    return {
        "weights": alpha[0].double().round(decimals=5).tolist(),
        "correlations": correlations,
        "shared_peaks": float(np.mean(shared_peaks)),
    }


FOR: dict[tuple[str, Any], Measure] = {
    ("infonce", "all"): similarities,
    ("infonce", 100): importance,
    ("svm", 60): importance,
    ("svm", 100): importance,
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
    triplets = everything[drawn]
    family: Any = {"eta": config.eta, "ridge": config.ridge} if config.method == "svm" else {}
    _, svm = oc.svm_loss(encoder.train(), views, tuple(triplets.T), config.C, tol=0.3, **family)
    f = oc.triplet_values(encoder(views).detach(), everything).cpu()
    infonce = oc.coefficients("infonce", f, everything[:, 0], config.tau)[drawn]

    order = sorted(range(len(drawn)), key=lambda i: (-svm.alpha[i], -svm.f[i]))
    shown = min(6, len(order) // 2)
    figure = Figure(figsize=(15, 5), dpi=80, layout="constrained")
    figure.suptitle(f"The {shown} highest and the {shown} lowest α of {len(drawn)} triplets")
    panels = figure.subplots(3, 2 * shown, subplot_kw={"xticks": [], "yticks": []})
    lines = ["    α  InfoNCE       f  anchor and positive | negative"]
    for column, i in zip(panels.T, order[:shown] + order[-shown:], strict=True):
        names = [file_name(data, int(image)) for image in images[triplets[i]]]
        figures = svm.alpha[i], infonce[i], svm.f[i]
        lines.append("{:.3f} {:8.3f} {:7.3f}".format(*figures) + f"  {names[0]} | {names[2]}")
        column[0].set_title("α {:.3f}\nInfoNCE {:.3f}\nf {:.2f}".format(*figures), fontsize=9)
        for axes, view, name in zip(column, views[triplets[i]], names, strict=True):
            axes.imshow(view.permute(1, 2, 0).clamp(0, 1).cpu().numpy())
            short = name if len(name) <= 22 else "…" + name[-22:]
            axes.set_xlabel(short, fontsize=7, parse_math=False)
    for axes, role in zip(panels[:, 0], ("anchor", "positive", "negative"), strict=True):
        axes.set_ylabel(role)
    return figure, "\n".join(lines)


def file_name(data: oc.Images, index: int) -> str:
    return data.train_files[index] if data.train_files else f"image {index}"
