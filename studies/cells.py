"""A cell of a grid: one training run, and what is recorded about it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F

import ocsvm_contrastive as oc
from studies.records import Record

# The rate of 0.25 and the decay of 1e-4 that suit weights which sum to 1, given DCL's 1/τ.
TUNED_DCL: dict[str, Any] = {"lr": 0.0175, "schedule": "cosine", "weight_decay": 0.0014}
_OURS = oc.Config(method="anchor-svm")
ANCHOR_SVM: Any = {"eta": _OURS.eta, "ridge": _OURS.ridge, "per_anchor": True}  # for svm_loss
SERIES = {  # each of a record's lists, and the figure of an epoch that it holds
    "loss": "loss",
    "spread": "spread",
    "batch_dimensions": "dimensions",
    "products": "products",
    "rough_products": "rough_products",
    "support_vectors": "support_vectors",
    "capped": "capped",
    "step_norm": "step_norm",
}
type Measure = Callable[[oc.Encoder, oc.Images, oc.Config], dict[str, Any]]


@dataclass
class Cell:
    config: oc.Config
    label: str = ""  # its row in the report, if that is not its method
    negatives: str = ""  # the kind of extra negatives that `hook` adds
    hook: oc.AddNegatives | None = None
    give_up: bool = False  # end the training once the embedding has collapsed
    measure: Measure | None = None  # more to record about the trained encoder
    rule: oc.Rule | None = None  # the user's
    notes: Record = field(default_factory=dict)  # more to record about the cell itself

    def changed(self, **settings: Any) -> Self:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **settings))

    def describe(self, checksum: str) -> Record:
        """The part of its record that `oc.identity` reads."""
        return {
            "config": self.config.settings | {"label": self.label, "negatives": self.negatives},
            "code": {"rule": self.label} if self.rule else {},
            "data_checksum": checksum,
        }

    def name(self, checksum: str) -> str:
        """For its folder: readable, and ending in a digest of its settings and images."""
        config = self.config
        words = [self.label if self.rule else config.method, str(config.triplets), f"lr{config.lr}"]
        if config.method in ("svm", "hardest"):
            words.append(f"C{config.C:.3g}")
        if config.centre:
            words.append("centred")
        if self.negatives:
            words.append(self.negatives)
        # In this form, the digest finds the cells of every release.
        negatives = [self.negatives] if self.negatives else ""
        mark = oc.digest([config.chosen, checksum, negatives, int(self.give_up)])[:8]
        return "-".join([*words, f"seed{config.seed}", mark])


def progress(history: list[dict[str, Any]]) -> Record:
    """What a record keeps of a run's epochs."""
    record: Record = {
        name: [round(epoch[key], 4) for epoch in history if key in epoch]
        for name, key in SERIES.items()
    }
    record["collapsed"] = bool(history and history[-1]["collapsed"])
    return record


@torch.no_grad()
def geometry(encoder: oc.Encoder, data: oc.Images) -> Record:
    """The features' length, on which the paper's probe depends, and the embedding's dimensions."""
    every = math.ceil(len(data.train) / 512)  # across the set, which may be in order of class
    sample = data.train[::every].to(encoder.mean.device) / 255
    sample = F.interpolate(sample, encoder.size, mode="bilinear", antialias=True)
    return {
        "feature_length": float(encoder.features(sample).norm(dim=1).mean()),
        "dimensions": float(oc.dimensions(encoder(sample))),
    }
