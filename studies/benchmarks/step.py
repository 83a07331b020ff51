"""Time, peak memory and error of one SVM step, beside its rivals and a plain DCL step.

Each takes turns with DCL steps, so that a ratio holds even where the machine's speed drifts.
"""

import argparse
import copy
import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks import common, counts
from studies.benchmarks.process import apart, peak_mib
from studies.cells import ANCHOR_SVM
from studies.records import Record

C = 0.15
RIVALS = ["loop", "batched", "torchjd", "loose", "bfloat16"]
type Solved = oc.DualSolution | None
type Contest = tuple[str, list[str]]  # the triplets, and the ways; the first way is the reference


# The ways to take a step --------------------------------------------------------------------------


def loss(name: str, model: nn.Module, views: Tensor, triplets: Tensor) -> None:
    oc.contrastive_loss(name, model(views), triplets).backward()


def from_kernel(K: Tensor, f: Tensor) -> Solved:
    solution = oc.solve_dual(K, f, C)
    f.backward(solution.alpha.to(f))
    return solution


def batched(model: nn.Module, views: Tensor, triplets: Tensor) -> Solved:
    if getattr(model, "channels_last", False):  # cuDNN cannot batch BatchNorm's backward in it
        vars(model)["channels_last"] = False
        model.to(memory_format=torch.contiguous_format)
    f = oc.triplet_values(model(views), triplets)
    weights = list(model.parameters())
    J = f.new_empty(len(f), sum(w.numel() for w in weights))
    for rows, picks in zip(J.split(5), torch.eye(len(f)).to(f).split(5), strict=True):
        grads = torch.autograd.grad(f, weights, picks, retain_graph=True, is_grads_batched=True)
        torch.cat([g.flatten(1) for g in grads], 1, out=rows)
    return from_kernel(J @ J.T, f)


def torchjd(model: nn.Module, views: Tensor, triplets: Tensor) -> Solved:
    from torchjd.autogram import Engine

    if "engine" not in vars(model):  # it hooks the model, and must do so only once
        torch.func.replace_all_batch_norm_modules_(model)  # it refuses running statistics
        vars(model)["engine"] = Engine(model, batch_dim=None)  # None, since BatchNorm couples views
    f = oc.triplet_values(model(views), triplets)
    return from_kernel(vars(model)["engine"].compute_gramian(f), f)


def svm(model: nn.Module, views: Tensor, rows: Tensor, half: bool = False, **given: Any) -> Solved:
    with torch.autocast(views.device.type, torch.bfloat16, half):
        return oc.svm_backward(model, views, rows, C, **given)


WAYS: dict[str, Callable[[nn.Module, Tensor, Tensor], Solved]] = {
    "dcl": partial(loss, "dcl"),
    "sparsemax": partial(loss, "sparsemax"),
    "anchor-svm": partial(svm, **ANCHOR_SVM),
    "anchor-svm, long": partial(svm, **ANCHOR_SVM, tol=0.01),
    "loop": partial(svm, exact=True),  # the paper's way: a backward for each triplet, then CVXOPT
    "long": partial(svm, tol=0.03),
    "batched": batched,
    "torchjd": torchjd,
    "fast": svm,
    "loose": partial(svm, tol=0.3),
    "bfloat16": partial(svm, half=True),
}


# Measuring them -----------------------------------------------------------------------------------


def measure(way: str, config: oc.Config, problem: Path, seconds: float) -> dict[str, Any]:
    """Repeat one way's step for about `seconds`, and leave its Δ beside the problem's file."""
    device = torch.device(config.device)
    model, views, triplets = (x.to(device) for x in torch.load(problem, "cpu", weights_only=False))
    plain = copy.deepcopy(model)
    everything = oc.sample_triplets(config.batch_size, device=device)

    def timed(way: str, model: nn.Module, triplets: Tensor) -> tuple[float, Solved]:
        model.zero_grad()
        return common.timed(partial(WAYS[way], model, views, triplets), device)

    # A toy does the imports, so that they count as no step's memory.
    toy = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).to(device)
    toy_views = torch.rand(16, 3, 4, 4, device=device)
    WAYS[way](toy, toy_views, oc.sample_triplets(8, device=device))

    # The first step gives the memory and the error, and warms up for the timed ones.
    before = peak_mib(device)
    with common.without_tf32():
        _, solution = timed(way, model, triplets)
    row: dict[str, Any] = {"MiB": peak_mib(device) - before}
    torch.save(common.flat_step(model).cpu(), problem.with_name(way))
    timed("dcl", plain, everything)

    times: list[float] = []
    dcl_times = []
    while not times or sum(times) < seconds:
        times.append(timed(way, model, triplets)[0])
        dcl_times.append(timed("dcl", plain, everything)[0])
    row["seconds"] = statistics.median(times)
    row["dcl_seconds"] = statistics.median(dcl_times)
    row["repeats"] = len(times)
    if solution:
        eta = ANCHOR_SVM["eta"] if way.startswith("anchor-svm") else 1
        row["bound"] = (max(solution.gap, 0) / eta) ** 0.5 / solution.step_norm
        row["products"] = solution.products
    if way == "fast" and row["products"]:
        row |= counts.per_product(model, views, triplets, oc.Config(C=C))
    return row


def compare(ways: list[str], config: oc.Config, problem: Path, seconds: float) -> Iterator[Any]:
    """Each way, with its measurements. The first is the reference for the others' errors."""
    reference = ways[0]
    for way in ways:
        try:
            row = apart(measure, way, config, problem, seconds)
        except RuntimeError as error:  # a rival may run out of memory, or be killed for it
            if way == reference:
                raise
            yield way, {"failed": str(error).partition("\n")[0][:80]}
            continue
        if way != reference:
            steps = (torch.load(problem.with_name(name)) for name in (way, reference))
            row["error"] = common.relative_error(*steps)
        yield way, row


def contests(args: argparse.Namespace, shared: dict[str, Any], images: Tensor) -> Iterator[Any]:
    """Each encoder and its name, with the contests to hold on it."""
    papers: list[Contest] = [("all", ["dcl"]), ("all", ["sparsemax"])]
    for n in args.sizes:
        rivals = args.rivals if oc.Config(triplets=n, **shared).n <= args.rivals_up_to else []
        reference = "loop" if "loop" in rivals else "long"
        papers.append((n, list(dict.fromkeys([reference, "fast", *rivals]))))
    yield *common.encoder_to_time(args, oc.Config(tol=0.3, **shared), images), papers

    if args.own_steps != 0 and not args.encoder:
        config = oc.Config(method="anchor-svm", **shared)
        steps = args.own_steps or oc.steps_per_epoch(len(images), config)
        ours: list[Contest] = [("all", ["dcl"]), ("all", ["anchor-svm, long", "anchor-svm"])]
        yield common.trained(config, images, steps), f"{steps} steps of anchor-svm", ours


# The report ---------------------------------------------------------------------------------------


def steps_table(found: list[Record]) -> str:
    lines = []
    for record in found:
        config = record["config"]
        line = [config["encoder"], config["triplets"], config["way"]]
        if "failed" in record:
            lines.append([*line, f"failed: {record['failed']}"])
            continue
        peers = records.where(found, encoder=config["encoder"])
        dcl = records.where(peers, way="dcl")[0]
        loop = records.where(peers, way="loop", triplets=config["triplets"])
        line.append(f"{record['seconds']:.3g}")
        line.append(f"{record['seconds'] / record['dcl_seconds']:.2f}")
        line.append(f"{loop[0]['seconds'] / record['seconds']:.1f}" if loop else "")
        line.append(f"{record['MiB'] / max(dcl['MiB'], 1):.2f}")
        line.append(record.get("products") or "")
        line += [f"{record[key]:.1%}" if key in record else "" for key in ("error", "bound")]
        lines.append(line)
    header = ["After", "Triplets", "Way", "Seconds", "× DCL", "Speed-up", "Memory × DCL"]
    header += ["Products", "Error", "Certified"]
    return f"{report.table(header, lines)}\n\n{report.hardware(found)}"


def host_table(found: list[Record]) -> str:
    lines = []
    for record in found:
        if "operations" in record:
            problem = [record["config"]["width"], record["config"]["triplets"]]
            lines.append(
                [*problem, record["operations"], record["reads"], f"{record['solver_ms']:.2f}"]
            )
    return report.table(["Width", "Triplets", "Operations", "Reads", "Solver, ms"], lines)


def parts(found: list[Record]) -> report.Parts:
    page: report.Parts = {}
    for width, lines in records.grouped(found, "width").items():
        page[f"width-{width}"] = steps_table(lines)
    page["host"] = host_table(found)
    return page


def main(argv: list[str] | None = None) -> None:
    takes = ["data", "width", "stem_stride", "batch_size", "device"]
    parser = flags.Parser(__doc__, takes, defaults=common.DEFAULTS)
    add = parser.add_argument
    add("--triplets", dest="sizes", nargs="+", default=["20", "40", "100", "all"], help="each n")
    add("--rivals", nargs="*", default=RIVALS[:4], choices=RIVALS, help="ways besides the fast one")
    add("--rivals-up-to", type=flags.count, default=100, help="their largest n (default: 100)")
    add("--own-steps", type=flags.count_or_zero, help="of anchor-svm (default: an epoch)")
    add("--seconds", type=float, default=10, help="repeat a step for this long (default: 10)")
    common.add_encoder_flags(parser)
    args = parser.read(argv, "runs/bench")
    if "torchjd" in args.rivals and not importlib.util.find_spec("torchjd"):
        report.say("note: TorchJD is left out; pip install torchjd to include it")
        args.rivals = [way for way in args.rivals if way != "torchjd"]

    shared = args.base | {"device": str(oc.find_device(args.base.get("device", "auto")))}
    config = oc.Config(method="dcl", **shared)
    images = oc.load_dataset(config).train.to(config.device)
    torch.manual_seed(0)
    batch = torch.randperm(len(images))[: config.batch_size]
    views = oc.augment(images[batch.repeat(2)], config.size)
    drawn = {
        n: oc.sample_triplets(config.batch_size, oc.Config(triplets=n, **shared).n)
        for n in args.sizes
    }
    drawn["all"] = oc.sample_triplets(config.batch_size)
    settings = {name: getattr(config, name) for name in ("dataset", "width", "stem_stride")}
    settings["batch_size"] = config.batch_size

    path = args.out.with_suffix(".jsonl")
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        problem = Path(scratch, "problem")
        for encoder, name, held in contests(args, shared, images):
            encoder.zero_grad()
            for n, ways in held:
                torch.save((encoder.cpu(), views.cpu(), drawn[n]), problem)
                for way, row in compare(ways, config, problem, args.seconds):
                    report.say(f"after {name}, {n} triplets, {way}: {row}")
                    about = settings | {"encoder": name, "triplets": n, "way": way}
                    found.append(records.new(about, config.device, **row))
                    records.put_timing(path, found[-1])
    report.publish(args.out, parts(found))
