"""The fast step's true error along a real training run, against per-triplet gradients."""

import copy
import dataclasses
import tempfile

import numpy as np
import torch

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.records import Record

TOLS = (0.1, 0.3)


def errors(step: oc.Step, config: oc.Config) -> dict[str, list[float]]:
    """For each tol, at these weights and on this batch: the error, its bound, and the products."""

    def solve(exact: bool, tol: float) -> tuple[torch.Tensor, oc.DualSolution]:
        model = copy.deepcopy(step.encoder)
        svm = oc.svm_backward(model, step.views, step.triplets, config.C, exact=exact, tol=tol)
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
    return {
        "agreement": report.table([*header, "Products"], rows) + f"\n\n{report.hardware(found)}"
    }


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found)


def follow(config: oc.Config, every: int) -> Record:
    found = {}

    def watch(step: oc.Step) -> None:
        if (step.number - 1) % every == 0:
            found[step.number] = errors(step, config)

    with tempfile.TemporaryDirectory() as out:
        result = oc.run(dataclasses.replace(config, out=out), after_step=watch)
    about = {key: result[key] for key in ("data_checksum", "code")}
    device = "cpu" if "CPU" in result["hardware"]["device"] else "cuda"
    return records.new(config.settings | {"every": every}, device, errors=found, **about)


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, flags.FIELDS - {"method", "eta", "ridge"}, seeds=1)
    parser.add_argument("--every", type=int, default=16, help="steps between checks (default: 16)")
    args = parser.read(argv, "runs/benchmarks")
    if args.every < 1:
        raise ValueError("--every must be 1 or more")
    config, path = oc.Config(**{"quick": True} | args.base), args.out / "agreement.jsonl"
    for seed in range(config.seed, config.seed + args.seeds):
        records.put(
            path, follow(dataclasses.replace(config, seed=seed), args.every), records.identity
        )
    report.publish(args.out / "agreement", parts(records.read(path)))


if __name__ == "__main__":
    flags.launch(main)
