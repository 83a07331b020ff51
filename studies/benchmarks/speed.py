"""The default SVM step against the paper's way, on trained models and as users call it.

The two take turns on the same weights and batch, so a ratio holds even where the machine drifts.
"""

import argparse
import copy
import dataclasses
import importlib.util
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks import common, models
from studies.records import Record

MOST_EXACT = 200  # triplets, above which the paper's way is out of reach
FINE_TUNING_STEPS = 10  # of a model of the user's, before any timing
STILL: dict[str, Any] = {"lr": 0, "weight_decay": 0}  # a step that leaves the weights alone


class Timings:
    """The figures of each timed step. Only some steps are also taken the paper's way."""

    def __init__(self, steps: int, paired: int, triplets: int) -> None:
        self.to_pair = {steps * (i + 1) // paired for i in range(paired)}
        if triplets > MOST_EXACT:
            self.to_pair = set()
        self.figures: dict[str, list[Any]] = {}

    def add(self, **figures: Any) -> None:
        for name, value in figures.items():
            self.figures.setdefault(name, []).append(value)


def through_run(
    config: oc.Config, data: oc.Images, start: oc.Encoder, args: argparse.Namespace
) -> dict[str, list[Any]]:
    """Time the steps of `run`, whose first step warms up and then takes on the weights `start`."""
    device = start.mean.device
    timings = Timings(args.steps, args.paired, config.n)
    twin = copy.deepcopy(start)  # it holds the weights from before the latest step
    pixels = data.train[: 2 * config.batch_size].to(device)
    seconds_so_far = 0.0

    def whole_step(step: oc.Step, **changes: Any) -> float:
        """The twin's seconds for all that a run does in a step."""
        settings = oc.Config(**config.settings | changes | STILL)
        optimiser = oc.new_optimiser(twin, settings)

        def work() -> None:
            oc.augment(pixels, config.size, config.strength)
            optimiser.zero_grad()
            oc.train_step(twin, step.views, step.triplets, settings)
            optimiser.step()

        return common.timed(work, device)[0]

    def watch(step: oc.Step) -> bool:
        nonlocal seconds_so_far
        seconds = step.seconds - seconds_so_far + common.wait_for(device)
        number = step.number - 1
        if number == 0:
            step.encoder.load_state_dict(start.state_dict())
            whole_step(step, method="dcl")
        else:
            timings.add(seconds=seconds, products=step.log["products"])
            timings.add(rough_products=step.log["rough_products"])
            timings.add(plain_seconds=whole_step(step, method="dcl"))
        if number in timings.to_pair:
            timings.add(exact_seconds=whole_step(step, exact=True))
            ours = common.flat_step(step.encoder)
            timings.add(error=common.relative_error(ours, common.flat_step(twin)))
        twin.load_state_dict(step.encoder.state_dict())
        seconds_so_far = step.seconds
        return number == args.steps

    unlabelled = dataclasses.replace(data, test=data.test[:0])  # so that there is no probe
    with tempfile.TemporaryDirectory() as scratch:
        oc.run(dataclasses.replace(config, out=scratch), after_step=watch, images=unlabelled)
    return timings.figures


def through_svm_loss(
    problem: models.Problem, n: int | None, tol: float, args: argparse.Namespace
) -> dict[str, list[Any]]:
    """Time the steps of a user's own loop, after a first one that warms up."""
    model = problem.model
    device = next(model.parameters()).device

    def plain(views: Any, triplets: Any) -> None:
        z = problem.forward(model, views) if problem.forward else model(views)
        oc.contrastive_loss("dcl", z, triplets).backward()

    def svm(views: Any, triplets: Any, exact: bool) -> oc.DualSolution:
        return oc.svm_backward(
            model, views, triplets, 0.15, forward=problem.forward, tol=tol, exact=exact
        )

    def timed(step: Any) -> tuple[float, Any, Tensor]:
        model.zero_grad()
        with torch.random.fork_rng():  # so that every way has the same dropout masks
            seconds, solution = common.timed(step, device)
        return seconds, solution, common.flat_step(model)

    timings = Timings(args.steps, args.paired, n or MOST_EXACT + 1)
    for number in range(args.steps + 1):
        views, labels = problem.batch()
        triplets = oc.label_triplets(labels, n)
        plain_seconds, _, _ = timed(partial(plain, views, triplets))
        seconds, solution, ours = timed(partial(svm, views, triplets, exact=False))
        if number > 0:
            timings.add(seconds=seconds, plain_seconds=plain_seconds, products=solution.products)
            timings.add(rough_products=solution.rough_products)
        if number > 0 and number in timings.to_pair:
            seconds, _, truth = timed(partial(svm, views, triplets, exact=True))
            timings.add(exact_seconds=seconds, error=common.relative_error(ours, truth))
    return timings.figures


def fine_tune(problem: models.Problem) -> None:
    weights = [w for w in problem.model.parameters() if w.requires_grad]
    optimiser = torch.optim.Adam(weights, problem.lr)
    for _ in range(FINE_TUNING_STEPS):
        views, labels = problem.batch()
        triplets = oc.label_triplets(labels, 100)
        optimiser.zero_grad()
        oc.svm_backward(problem.model, views, triplets, 0.15, forward=problem.forward, tol=0.3)
        optimiser.step()


def measure(
    name: str, base: dict[str, Any], data: oc.Images, args: argparse.Namespace
) -> Iterator[tuple[Record, dict[str, list[Any]]]]:
    """The settings and the figures of each row for one model."""
    config = oc.Config(**base)
    device = oc.find_device(config.device)
    if name == "encoder":
        start, training = common.encoder_to_time(args, config, data.train.to(device))
        for n in args.sizes:
            settings = {"model": f"width {config.width}", "training": training, "triplets": n}
            settings |= {"interface": "run", "tol": config.tol, "batch_size": config.batch_size}
            yield settings, through_run(oc.Config(**base, triplets=n), data, start, args)
        return
    torch.manual_seed(config.seed)
    problem = models.MODELS[name](data, device)
    fine_tune(problem)
    for n in args.sizes:
        settings = {"model": name, "training": f"{FINE_TUNING_STEPS} steps of svm", "triplets": n}
        settings |= {"interface": "svm_loss", "tol": config.tol}
        count = None if n == "all" else oc.Config(triplets=n).n
        yield settings, through_svm_loss(problem, count, config.tol, args)


def speed_up(record: Record) -> float:
    return statistics.mean(record["exact_seconds"]) / statistics.mean(record["seconds"])


def table(found: list[Record]) -> str:
    lines = []
    for record in found:
        config = record["config"]
        seconds = statistics.mean(record["seconds"])
        paired = "exact_seconds" in record
        products = statistics.mean(record["products"])
        rough = statistics.mean(record["rough_products"])
        line = [config[name] for name in ("model", "training", "triplets", "tol")]
        line.append(f"{seconds:.3g}")
        line.append(f"{seconds / statistics.mean(record['plain_seconds']):.1f}")
        line.append(f"**{speed_up(record):.1f}**" if paired else "")
        line.append(f"{products:.1f} ({rough:.1f} rough)" if rough else f"{products:.1f}")
        line.append(f"{max(record['error']):.1%}" if paired else "")
        lines.append(line)
    header = ["Model", "After", "Triplets", "tol", "Seconds", "× DCL", "Speed-up", "Products"]
    return f"{report.table([*header, 'Error'], lines)}\n\n{report.hardware(found)}"


def place(record: Record) -> str:
    """Words for where a step ran, unless that was a CPU."""
    config = record["config"]
    if config.get("device", "cpu") == "cpu":
        return ""
    return " on a GPU" if config.get("graphs", True) else " on a GPU without graphs"


def parts(found: list[Record]) -> report.Parts:
    sections: dict[str, dict[str, list[Record]]] = {}  # each has a table for each machine
    for line in found:
        name = (line["config"]["interface"] + place(line)).replace(" ", "-")
        machines = sections.setdefault(name, {})
        machines.setdefault(str(line["hardware"]), []).append(line)
    page: report.Parts = {}
    for name, machines in sections.items():
        page[name] = "\n\n".join(map(table, machines.values()))

    at_100 = records.where(found, interface="run", triplets="100")
    ratios = []
    for line in sorted(at_100, key=speed_up, reverse=True):
        problem = "{model} with a `tol` of {tol}".format(**line["config"])
        ratios.append(f"- **{speed_up(line):.1f} times as fast** at {problem}{place(line)}")
    if ratios:
        lead = "Along a run at 100 triplets, beside the paper's way, the fast step is:"
        page["headline"] = "\n".join([lead, "", *ratios])
    return page


def main(argv: list[str] | None = None) -> None:
    takes = ["data", "dataset", "small", "quick", "width", "stem_stride", "batch_size"]
    parser = flags.Parser(__doc__, [*takes, "tol", "seed", "device"], defaults=common.DEFAULTS)
    add = parser.add_argument
    add("--models", nargs="+", default=["encoder"], choices=["encoder", *models.MODELS])
    add("--triplets", dest="sizes", nargs="+", default=["20", "40", "100", "all"], help="each n")
    add("--steps", type=flags.count, default=12, help="to time in each row (default: 12)")
    add("--paired", type=flags.count, default=3, help="of those, the paper's way too (default: 3)")
    add("--no-graphs", action="store_true", help="on a GPU, time a run without CUDA graphs")
    common.add_encoder_flags(parser)
    args = parser.read(argv, "runs/benchmarks")
    args.paired = min(args.paired, args.steps)
    for name in args.models:
        if name in models.NEEDS and not importlib.util.find_spec(models.NEEDS[name]):
            raise ValueError(f"the model {name} needs {models.NEEDS[name]}; install it")

    config = oc.Config(**args.base)
    data = oc.load_dataset(config)
    device = oc.find_device(config.device)
    where: Record = {"device": device.type}
    if args.no_graphs:
        oc.GRAPHS_UP_TO = 0
        where["graphs"] = False
    path = args.out / "speed.jsonl"
    for name in args.models:
        for settings, figures in measure(name, args.base, data, args):
            line = records.new(
                settings | where, str(device), data_checksum=data.checksum, **figures
            )
            records.put_timing(path, line)
    report.publish(args.out / "speed", parts(records.read(path)))
