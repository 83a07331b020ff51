"""The fast step's true error along a real training run, against per-triplet gradients."""

import copy
import dataclasses

import numpy as np
import torch
from torch import Tensor

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.records import Record

TOLS = (0.1, 0.3)


def errors(encoder: oc.Encoder, views: Tensor, triplets: Tensor, C: float) -> Record:
    """For each tol, at these weights and on this batch: the error, its bound, and the products."""

    def solve(exact: bool, tol: float) -> tuple[Tensor, oc.DualSolution]:
        model = copy.deepcopy(encoder)
        svm = oc.svm_backward(model, views, triplets, C, exact=exact, tol=tol)
        return torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None]), svm

    truth, found = solve(True, 1)[0], {}
    for tol in TOLS:
        fast, svm = solve(False, tol)
        error = float((fast - truth).norm() / fast.norm())
        found[str(tol)] = [error, svm.gap**0.5 / svm.step_norm, svm.products]
    return found


def one_table(found: list[Record]) -> report.Parts:
    rows = []
    for tol in map(str, TOLS):
        error, bound, products = np.array([at[tol] for r in found for at in r["errors"].values()]).T
        shares = np.median(error), error.max(), bound.max(), (error / bound).max()
        rows.append([tol, len(error), *(f"{x:.1%}" for x in shares), f"{products.mean():.1f}"])
    header = ["tol", "Steps", "Median error", "Worst", "Worst bound", "Worst error ÷ bound"]
    table = report.table([*header, "Products"], rows)
    return {"agreement": f"{table}\n\n{report.hardware(found)}"}


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found)


def follow(config: oc.Config, every: int) -> Record:
    data, device, found = oc.load_dataset(config), oc.find_device(config.device), {}
    encoder, images = oc.new_encoder(config).to(device), data.train.to(device)
    for i, (views, rows, *_) in enumerate(oc.training_steps(encoder, images, config)):
        if i % every == 0:
            found[i + 1] = errors(encoder, views, rows, config.C)
    about = {"errors": found, "data_checksum": data.checksum, "code": oc.provenance()}
    return records.new(config.settings | {"every": every}, str(device), **about)


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, flags.FIELDS - {"method", "eta", "ridge"}, seeds=1)
    parser.add_argument("--every", type=int, default=16, help="steps between checks (default: 16)")
    args = parser.read(argv, "runs/benchmarks")
    if args.every < 1:
        raise ValueError("--every must be 1 or more")
    config, path = oc.Config(**{"quick": True} | args.base), args.out / "agreement.jsonl"
    for seed in range(config.seed, config.seed + args.seeds):
        line = follow(dataclasses.replace(config, seed=seed), args.every)
        records.put(path, line, records.identity)
    report.publish(args.out / "agreement", parts(records.read(path)))
