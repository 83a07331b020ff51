"""Time, peak memory and error of the SVM step, beside its rivals and a plain DCL step.

Each measurement has a process to itself, so that its peak memory is its own.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import report

C = 0.15
Solved = oc.DualSolution | None


def dcl(model: nn.Module, views: Tensor, triplets: Tensor) -> Solved:
    oc.contrastive_loss("dcl", model(views), triplets).backward()
    return None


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
    return from_kernel(oc._gram(J), f)


def torchjd(model: nn.Module, views: Tensor, triplets: Tensor) -> Solved:
    from torchjd.autogram import Engine

    if "engine" not in vars(model):  # it hooks the model, and must do so only once
        torch.func.replace_all_batch_norm_modules_(model)  # it refuses running statistics
        vars(model)["engine"] = Engine(model, batch_dim=None)  # None, since BatchNorm couples views
    f = oc.triplet_values(model(views), triplets)
    return from_kernel(vars(model)["engine"].compute_gramian(f), f)


def svm(bfloat16: bool = False, **options: Any) -> Callable[[nn.Module, Tensor, Tensor], Solved]:
    def step(model: nn.Module, views: Tensor, triplets: Tensor) -> Solved:
        with torch.autocast(views.device.type, torch.bfloat16, bfloat16):
            return oc.svm_backward(model, views, triplets, C, **options)

    return step


WAYS = {
    "dcl": dcl,
    "loop": svm(exact=True),  # the paper's way: a backward for each triplet, then CVXOPT
    "long": svm(tol=0.03),
    "batched": batched,
    "torchjd": torchjd,
    "fast": svm(),
    "loose": svm(tol=0.2),
    "bfloat16": svm(bfloat16=True),
}


def measure(way: str, config: oc.Config, problem: Path, seconds: float) -> dict[str, Any]:
    """Repeat one way's step for about `seconds`, and leave its Δ beside the problem's file."""
    device, saved = oc._device(config.device), torch.load(problem)
    model, cuda = oc.Encoder(config), device.type == "cuda"
    model.load_state_dict(saved["model"])
    model, views, triplets = (
        model.to(device),
        saved["views"].to(device),
        saved["triplets"].to(device),
    )

    def peak() -> float:
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        host *= 1 if sys.platform == "darwin" else 1024
        return (torch.cuda.max_memory_allocated(device) if cuda else host) / 2**20

    with oc._isolated(device):
        if way == "long":  # this reference is in full float32
            torch.backends.cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("highest")
        small = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).to(device)
        WAYS[way](small, views[:8, :, :4, :4], oc.sample_triplets(4, 8, device=device))  # set-up
        before, times = peak(), []  # type: tuple[float, list[float]]
        while not times or sum(times) < seconds:
            model.zero_grad()
            start = time.perf_counter()
            solution = WAYS[way](model, views, triplets)
            if cuda:
                torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    row = {"seconds": statistics.median(times), "repeats": len(times), "MiB": peak() - before}
    torch.save([p.grad for p in model.parameters()], problem.with_name(way))
    if solution:
        row |= {"products": solution.products, "bound": solution.gap**0.5 / solution.step_norm}
    return row


def compare(ways: list[str], config: oc.Config, problem: Path, seconds: float) -> dict[str, Any]:
    """Each way's measurements. The first is the reference for the others' errors."""

    def step(way: str) -> Tensor:
        return torch.cat([g.flatten() for g in torch.load(problem.with_name(way), "cpu")]).double()

    context, rows = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["ocsvm_contrastive", "studies.report"])
    for way in ways:
        try:
            with ProcessPoolExecutor(1, context) as pool:
                rows[way] = pool.submit(measure, way, config, problem, seconds).result()
        except RuntimeError as error:  # a rival may run out of memory, or be killed for it
            if way == ways[0]:
                raise
            rows[way] = {"failed": str(error).partition("\n")[0][:80]}
            continue
        if way != ways[0]:
            rows[way]["error"] = float((step(way) - step(ways[0])).norm() / step(ways[0]).norm())
        oc._say(f"  {way}: {rows[way]}")
    return rows


def lines(encoder: str, n: str, rows: dict[str, Any], floor: dict[str, Any]) -> list[list[object]]:
    out: list[list[object]] = []
    for way, row in rows.items():
        if "failed" in row:
            out.append([encoder, n, way, f"failed: {row['failed']}", *[""] * 7])
            continue
        out.append(
            [
                *(encoder, n, way, f"{row['seconds']:.3g}"),
                f"{row['seconds'] / floor['seconds']:.1f}",
                f"{rows['loop']['seconds'] / row['seconds']:.1f}" if "loop" in rows else "",
                f"{row['MiB']:.0f}",
                f"{row['MiB'] / max(floor['MiB'], 1):.1f}",
                row.get("products") or "",
                f"{row['error']:.2%}" if "error" in row else "",
                f"{row['bound']:.1%}" if "bound" in row else "",
            ]
        )
    return out


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, rivals = parser.add_argument, ["loop", "batched", "torchjd"]
    add("--data", help="CIFAR-10 as a folder or archive; without it, generated shapes")
    add("--width", type=int, default=64, help="of the ResNet")
    add("--stem-stride", type=int, default=1, help="of the ResNet")
    add("--batch-size", type=int, default=64, help="images in the batch")
    add("--triplets", nargs="+", default=["20", "100", "1000", "all"], help="the values of n")
    add("--rivals", nargs="*", default=rivals, choices=[*rivals, "loose", "bfloat16"], help="ways")
    add("--rivals-up-to", type=int, default=100, help="the largest n at which rivals are run")
    add("--train-steps", type=int, default=780, help="DCL steps behind the trained encoder")
    add("--encoder", help="a run's folder, of the same width: time its encoder and no other")
    add("--seconds", type=float, default=10, help="repeat a step for this long; take the median")
    add("--device", default="auto", help="cpu or cuda")
    add("--out", type=Path, default=Path("runs/bench"), help="the report, without its suffix")
    args = parser.parse_args(argv)
    if "torchjd" in args.rivals and not importlib.util.find_spec("torchjd"):
        oc._say("note: TorchJD is left out; pip install torchjd to include it")
        args.rivals = [way for way in args.rivals if way != "torchjd"]
    shared = {k: vars(args)[k] for k in ("data", "width", "stem_stride", "batch_size", "device")}
    shared["dataset"] = "cifar10" if args.data else "shapes"
    config, device = oc.Config(method="dcl", **shared), oc._device(args.device)
    sizes = {n: oc.Config(triplets=n, **shared).n for n in args.triplets}

    images, B = oc._dataset(config).train.to(device), config.batch_size
    torch.manual_seed(0)
    model = oc.Encoder(config).to(device)
    stages = {"fresh": 0, "trained": args.train_steps}
    if args.encoder:
        model.load_state_dict(oc.load_encoder(args.encoder).state_dict())
        stages = {"given": 0}
    optimiser = torch.optim.SGD(model.parameters(), config.lr, config.momentum)

    def draw() -> Tensor:
        return oc._augment(images[torch.randperm(len(images))[:B].repeat(2)], config.size)

    results: dict[str, Any] = {}
    rows, views = [], draw()
    problems = {"dcl": oc.sample_triplets(B)} | {
        k: oc.sample_triplets(B, n) for k, n in sizes.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        for encoder, steps in stages.items():
            for _ in oc._progress(range(steps), "training"):
                optimiser.zero_grad()
                oc._backward(model, draw(), problems["dcl"].to(device), config)
                optimiser.step()
            found = results[encoder] = {}
            for n, triplets in problems.items():
                oc._say(f"{encoder} encoder, {n}")
                problem = Path(scratch, "problem")
                torch.save(
                    {"model": model.state_dict(), "views": views, "triplets": triplets}, problem
                )
                ways = args.rivals if len(triplets) <= args.rivals_up_to else []
                reference = "loop" if "loop" in ways else "long"
                ways = ["dcl"] if n == "dcl" else [*dict.fromkeys([reference, *ways, "fast"])]
                found[n] = compare(ways, config, problem, args.seconds)
                rows += lines(encoder, "all" if n == "dcl" else n, found[n], found["dcl"]["dcl"])

    header = ["Encoder", "n", "Way", "Seconds", "× DCL", "Speed-up", "Peak MiB", "× DCL"]
    title = f"Width {config.width}, stem stride {config.stem_stride}, batch {B}, C = {C}"
    parts = [f"{title}; {report.hardware(args.device)}."]
    parts.append(report.table([*header, "Products", "Error", "Certified"], rows))
    settings = vars(args) | {"out": str(args.out)}
    report.publish(args.out, parts, {"settings": settings, "results": results}, args.device)


if __name__ == "__main__":
    with oc._plain_errors():
        main()
