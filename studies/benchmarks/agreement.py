"""The fast step's true error along a real training run, against per-triplet gradients."""

import copy
import dataclasses

import numpy as np
from torch import Tensor

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks import common
from studies.records import Record

TOLS = (0.1, 0.3)


def errors(encoder: oc.Encoder, views: Tensor, triplets: Tensor, C: float) -> Record:
    """For each tol, at these weights and on this batch: the error, its bound, and the products."""

    def solve(exact: bool, tol: float) -> tuple[Tensor, oc.DualSolution]:
        model = copy.deepcopy(encoder)
        with common.without_tf32():
            solution = oc.svm_backward(model, views, triplets, C, exact=exact, tol=tol)
        return common.flat_step(model), solution

    truth, _ = solve(exact=True, tol=1)
    found = {}
    for tol in TOLS:
        fast, solution = solve(exact=False, tol=tol)
        error = common.relative_error(truth, fast)  # over the fast step's length, as `tol` is
        bound = solution.gap**0.5 / solution.step_norm
        found[str(tol)] = [error, bound, solution.products]
    return found


def follow(config: oc.Config, every: int) -> Record:
    data = oc.load_dataset(config)
    device = oc.find_device(config.device)
    encoder = oc.new_encoder(config).to(device)
    found = {}
    steps = oc.training_steps(encoder, data.train.to(device), config)
    for i, (views, triplets, _, _) in enumerate(steps):
        if i % every == 0:
            found[i + 1] = errors(encoder, views, triplets, config.C)
    settings = config.settings | {"every": every}
    return records.new(settings, str(device), errors=found, data_checksum=data.checksum)


def one_table(found: list[Record]) -> report.Parts:
    rows = []
    for tol in map(str, TOLS):
        checks = [check[tol] for record in found for check in record["errors"].values()]
        error, bound, products = np.array(checks).T
        shares = np.median(error), error.max(), bound.max(), (error / bound.clip(min=1e-6)).max()
        rows.append([tol, len(error), *(f"{x:.1%}" for x in shares), f"{products.mean():.1f}"])
    header = ["tol", "Steps", "Median error", "Worst", "Worst bound", "Worst error ÷ bound"]
    table = report.table([*header, "Products"], rows)
    return {"agreement": f"{table}\n\n{report.hardware(found)}"}


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found)


def main(argv: list[str] | None = None) -> None:
    takes = flags.FIELDS - {"method", "eta", "ridge", "resume"}
    defaults: oc.Defaults = {
        "quick": {"": True, "small": False},
        "triplets": {"": 100},  # at --quick's own number, the default step is the exact one
    }
    parser = flags.Parser(__doc__, takes, seeds=1, defaults=defaults)
    parser.add_argument("--every", type=flags.count, default=16, help="steps (default: 16)")
    args = parser.read(argv, "runs/benchmarks")
    config = oc.Config(**args.base)
    path = args.out / "agreement.jsonl"
    for seed in flags.seeds(args):
        records.put(path, follow(dataclasses.replace(config, seed=seed), args.every))
    report.publish(args.out / "agreement", parts(records.read(path)))
