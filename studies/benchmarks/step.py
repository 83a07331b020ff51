"""Time, peak memory and error of the SVM steps, beside their rivals and a plain DCL step.

Each takes turns with DCL steps, so that a ratio holds even where the machine's speed drifts.
"""

import copy
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks.process import apart, peak_mib
from studies.cells import ANCHOR_SVM
from studies.records import Record

C = 0.15
Solved = oc.DualSolution | None


def loss(name: str, model: nn.Module, views: Tensor, triplets: Tensor) -> None:
    oc.contrastive_loss(name, model(views), triplets).backward()


def from_kernel(K: Tensor, f: Tensor) -> Solved:
    solution = oc.solve_dual(K, f, C)
    f.backward(solution.alpha.to(f))
    return solution


def batched(model: nn.Module, views: Tensor, triplets: Tensor) -> Solved:
    f, weights = oc.triplet_values(model(views), triplets), list(model.parameters())
    J, rows = f.new_empty(len(f), sum(p.numel() for p in weights)), torch.eye(len(f)).to(f)
    for part, chunk in zip(J.split(5), rows.split(5), strict=True):
        grads = torch.autograd.grad(f, weights, chunk, retain_graph=True, is_grads_batched=True)
        torch.cat([g.flatten(1) for g in grads], 1, out=part)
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


class Traffic(torch.overrides.TorchFunctionMode):
    """Counts the calls that would wait for a GPU, and the time that is spent in torch at all."""

    READS = {"item", "tolist", "numpy", "cpu", "equal", "unique", "nonzero", "__array__"}
    READS |= {"__bool__", "__float__", "__int__", "__index__"}
    reads, seconds = 0, 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, result = time.perf_counter(), func(*args, **kwargs or {})
        self.reads += getattr(func, "__name__", "") in self.READS
        self.seconds += time.perf_counter() - start
        return result


def measure(way: str, config: oc.Config, problem: Path, seconds: float) -> dict[str, Any]:
    """Repeat one way's step for about `seconds`, and leave its Δ beside the problem's file."""
    device = torch.device(config.device)
    model, views, triplets = torch.load(problem, device, weights_only=False)
    plain, everything = copy.deepcopy(model), oc.sample_triplets(config.batch_size, device=device)

    def timed(way: str, model: nn.Module, triplets: Tensor) -> tuple[float, Solved]:
        model.zero_grad()
        start = time.perf_counter()
        solution = WAYS[way](model, views, triplets)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start, solution

    small = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).to(device)
    WAYS[way](small, views[:8, :, :4, :4], oc.sample_triplets(4, device=device))  # set-up
    before = peak_mib(device)
    first, solution = timed(way, model, triplets)
    row: dict[str, Any] = {"MiB": peak_mib(device) - before}
    torch.save([p.grad for p in model.parameters()], problem.with_name(way))
    times: list[float] = []
    floors = [timed("dcl", plain, everything)[0] for _ in range(2)][1:]  # the first warms up
    while first + sum(times) < seconds:
        times.append(timed(way, model, triplets)[0])
        floors.append(timed("dcl", plain, everything)[0])
    row |= {"seconds": statistics.median(times or [first]), "repeats": len(times) or 1}
    row["dcl_seconds"] = statistics.median(floors)
    if solution:
        eta = ANCHOR_SVM["eta"] if way.startswith("anchor-svm") else 1
        bound = (solution.gap / eta) ** 0.5 / solution.step_norm
        row |= {"products": solution.products, "bound": bound}
    if way in ("anchor-svm", "loose"):
        with Traffic() as traffic:
            whole = timed(way, model, triplets)[0]
        row |= {"reads": traffic.reads, "solver_share": 1 - traffic.seconds / whole}
    return row


def compare(ways: list[str], config: oc.Config, problem: Path, seconds: float) -> dict[str, Any]:
    """Each way's measurements. The first is the reference for the others' errors."""

    def step(way: str) -> Tensor:
        return torch.cat([g.flatten() for g in torch.load(problem.with_name(way), "cpu")]).double()

    rows = {}
    for way in ways:
        try:
            rows[way] = apart(measure, way, config, problem, seconds)
        except RuntimeError as error:  # a rival may run out of memory, or be killed for it
            if way == ways[0]:
                raise
            rows[way] = {"failed": str(error).partition("\n")[0][:80]}
            continue
        if way != ways[0]:
            rows[way]["error"] = float((step(way) - step(ways[0])).norm() / step(ways[0]).norm())
        report.say(f"  {way}: {rows[way]}")
    return rows


def encoders(args: Any, shared: dict[str, Any], images: Tensor) -> Iterator[tuple[str, nn.Module]]:
    if args.encoder:
        yield "given", oc.load_encoder(args.encoder).train()
        return
    yield "fresh", oc.new_encoder(oc.Config(method="dcl", **shared))
    for name, steps in {"DCL": args.train_steps, "anchor-svm": args.own_steps}.items():
        if steps == 0:
            continue
        config = oc.Config(method=name.lower(), **shared)
        encoder, images = oc.new_encoder(config).to(config.device), images.to(config.device)
        if steps is None:
            steps = len(oc.subsets(len(images), config)[0]) // config.batch_size
        if sum(1 for _ in islice(oc.training_steps(encoder, images, config), steps)) < steps:
            raise ValueError(f"{steps} steps are longer than a whole run; ask for fewer")
        yield f"after {name}", encoder


def parts(found: list[Record]) -> report.Parts:
    page: report.Parts = {}
    for width, lines in records.grouped(found, "width").items():
        rows = []
        for r in lines:
            c = r["config"]
            if "failed" in r:
                rows.append([c["encoder"], c["triplets"], c["way"], f"failed: {r['failed']}"])
                continue
            peers = records.where(lines, encoder=c["encoder"])
            (dcl,) = records.where(peers, way="dcl")
            loop = records.where(peers, way="loop", triplets=c["triplets"])
            rows.append([c["encoder"], c["triplets"], c["way"], f"{r['seconds']:.3g}"])
            rows[-1] += [
                f"{r['seconds'] / r['dcl_seconds']:.2f}",
                f"{loop[0]['seconds'] / r['seconds']:.1f}" if loop else "",
                f"{r['MiB'] / max(dcl['MiB'], 1):.2f}",
                *(r.get(k) or "" for k in ("products", "reads")),
                *(f"{r[k]:.1%}" if k in r else "" for k in ("error", "bound", "solver_share")),
            ]
        header = ["Encoder", "n", "Way", "Seconds", "× DCL", "Speed-up", "Memory × DCL"]
        header += ["Products", "Reads", "Error", "Certified", "Outside torch"]
        page[f"width-{width}"] = report.table(header, rows) + "\n\n" + report.hardware(lines)
    return page


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, ["data", "width", "stem_stride", "batch_size", "device"])
    add, rivals = parser.add_argument, ["loop", "batched", "torchjd", "loose", "bfloat16"]
    add("--triplets", dest="sizes", nargs="+", default=["20", "100", "1000", "all"], help="each n")
    add("--rivals", nargs="*", default=rivals[:4], choices=rivals, help="ways besides the fast one")
    add("--rivals-up-to", type=int, default=100, help="the largest n for rivals (default: 100)")
    add("--train-steps", type=int, default=780, help="of DCL, for an encoder; 0 for none")
    add("--own-steps", type=int, help="of anchor-svm (default: an epoch)")
    add("--encoder", help="a run's folder, of the same width: time its encoder and no other")
    add("--seconds", type=float, default=10, help="repeat a step for this long (default: 10)")
    args = parser.read(argv, "runs/bench")
    if "torchjd" in args.rivals and not importlib.util.find_spec("torchjd"):
        report.say("note: TorchJD is left out; pip install torchjd to include it")
        args.rivals = [way for way in args.rivals if way != "torchjd"]
    shared = args.base | {"dataset": "cifar10" if args.base.get("data") else "shapes"}
    shared["device"] = str(oc.find_device(shared.get("device", "auto")))
    config = oc.Config(method="dcl", **shared)
    images, B = oc.load_dataset(config).train, config.batch_size
    torch.manual_seed(0)
    views = oc.augment(images[torch.randperm(len(images))[:B].repeat(2)], config.size)
    problems = {n: oc.sample_triplets(B, oc.Config(triplets=n, **shared).n) for n in args.sizes}
    settings = {k: getattr(config, k) for k in ("dataset", "width", "stem_stride", "batch_size")}
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in encoders(args, shared, images):
            contests = [("all", oc.sample_triplets(B), [way]) for way in ("dcl", "sparsemax")]
            if name != "after DCL" and args.own_steps != 0:
                contests.append(("all", oc.sample_triplets(B), ["anchor-svm, long", "anchor-svm"]))
            for n, triplets in problems.items() if name != "after anchor-svm" else ():
                ways = args.rivals if len(triplets) <= args.rivals_up_to else []
                reference = "loop" if "loop" in ways else "long"
                contests.append((n, triplets, [*dict.fromkeys([reference, "fast", *ways])]))
            for n, triplets, ways in contests:
                report.say(f"{name} encoder, {n} triplets")
                model.zero_grad()
                torch.save((model, views, triplets), problem := Path(scratch, "problem"))
                for way, row in compare(ways, config, problem, args.seconds).items():
                    about = settings | {"encoder": name, "triplets": n, "way": way}
                    found.append(records.new(about, config.device, **row))
    records.write(args.out.with_suffix(".jsonl"), found)
    report.publish(args.out, parts(found))
