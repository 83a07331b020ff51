"""Time and peak memory of the module's other features, at their usual size and at ten times it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks import common
from studies.benchmarks.process import apart, peak_mib
from studies.records import Record

type Work = Callable[[], Any]


def sampling(batch: int) -> Work:
    return partial(oc.sample_triplets, batch, 100)


def from_labels(labels: int) -> Work:
    return partial(oc.label_triplets, torch.arange(labels) % 10, 100)


def loss(name: str, batch: int) -> Work:
    z = torch.randn(2 * batch, 128, requires_grad=True)
    triplets = oc.sample_triplets(batch)
    return lambda: oc.contrastive_loss(name, z, triplets).backward()


def ridged_svm(batch: int) -> Work:
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 16))
    views = torch.randn(batch, 20).repeat(2, 1) + torch.randn(2 * batch, 20)
    triplets = oc.sample_triplets(batch)
    return partial(oc.svm_backward, model, views, triplets, 1, ridge=0.0125, per_anchor=True)


def dual(n: int) -> Work:
    J = torch.randn(n, 2 * n) / n**0.5
    return partial(oc.solve_dual, J @ J.T, torch.randn(n) / 10, 0.15)


def scoring(images: int) -> Work:
    projection = torch.randn(3 * 8 * 8, 512)
    data = oc.shapes(8, images, images // 5)
    return partial(oc.evaluate, lambda x: ((x.flatten(1) - 0.5) @ projection).relu(), data)


FEATURES: dict[str, tuple[Callable[[int], Work], int]] = {  # each with its usual size
    "`sample_triplets`, 100 of a batch": (sampling, 64),
    "`label_triplets`, 100 from labels": (from_labels, 64),
    "DCL on all triplets of a batch": (partial(loss, "dcl"), 64),
    "`sparsemax` on all triplets of a batch": (partial(loss, "sparsemax"), 64),
    "a ridged SVM on all triplets of a batch": (ridged_svm, 64),
    "`solve_dual`, unknowns": (dual, 100),
    "`evaluate`, images with 512 features": (scoring, 5000),
}


def measure(feature: str, size: int) -> dict[str, Any]:
    cpu = torch.device("cpu")
    prepare, usual = FEATURES[feature]
    torch.manual_seed(0)
    prepare(usual // 5)()  # to warm up
    work = prepare(size)
    before = peak_mib(cpu)
    seconds, result = common.timed(work, cpu)
    products = getattr(result, "products", 0)
    return {"seconds": seconds, "MiB": peak_mib(cpu) - before, "products": products}


def parts(found: list[Record]) -> report.Parts:
    lines = []
    for feature, sizes in records.grouped(found, "feature").items():
        lines.append(
            [
                feature,
                " and ".join(f"{record['config']['size']:,}" for record in sizes),
                " and ".join(f"{record['seconds']:.2g}" for record in sizes),
                " and ".join(f"{record['MiB']:.0f}" for record in sizes),
                " and ".join(str(record["products"]) for record in sizes if record["products"]),
            ]
        )
    table = report.table(["Feature", "Sizes", "Seconds", "Growth in MiB", "Products"], lines)
    return {"scale": f"{table}\n\n{report.hardware(found)}"}


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, [])
    parser.add_argument(
        "factors", type=flags.count, nargs="*", default=[1, 10], help="of each size"
    )
    args = parser.read(argv, "runs/benchmarks")
    found = []
    for feature, (_, usual) in FEATURES.items():
        for size in (usual * factor for factor in args.factors):
            figures = apart(measure, feature, size)
            found.append(records.new({"feature": feature, "size": size}, **figures))
            records.put_timing(args.out / "scale.jsonl", found[-1])
    report.publish(args.out / "scale", parts(found))
