"""The title's claim, along training runs: is contrastive learning an ensemble of one-class SVMs?"""

import dataclasses
import math
import statistics
from collections.abc import Iterable
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.paper import claim
from studies.paper.printed import METHODS, NAMES
from studies.records import Record

RATES = {1: "the paper's rate", 0.1: "a tenth of it"}  # as multiples of the paper's
COMPARISONS = 5  # of the steps along a run, besides the one at its start
UNSEEN_IMAGES = 32
FORMS = {
    "printed": "as Eq. 14 prints it",
    "with start": "with f(ω₀)",
    "with momentum": "with f(ω₀), momentum and decay",
    "actual moves": "over the weights' actual moves",
}


def batch_of(images: Tensor, count: int, config: oc.Config) -> tuple[Tensor, Tensor]:
    """Views of that many of these images, and the run's number of triplets among them."""
    chosen = torch.randperm(len(images), device=images.device)[:count]
    views = oc.augment(images[chosen.repeat(2)], config.size, config.strength)
    everything = oc.sample_triplets(len(chosen), device=images.device)
    return views, everything[torch.randperm(len(everything), device=images.device)[: config.n]]


def follow(config: oc.Config, data: oc.Images, compare: bool) -> dict[str, Any]:
    """Train, and take both measures along the way."""
    encoder = oc.new_encoder(config).to(data.train.device)
    optimiser = oc.new_optimiser(encoder, config)
    total = config.epochs * oc.steps_per_epoch(len(data.train), config)
    to_score = {*(2**power for power in range(total.bit_length())), total}
    to_compare = {round(i * total / COMPARISONS) for i in range(COMPARISONS + 1)}

    torch.manual_seed(config.seed)
    unseen = batch_of(data.test, UNSEEN_IMAGES, config)
    ensemble = claim.Ensemble(encoder, *unseen, config.momentum, config.weight_decay)
    # These are drawn now, so that the run's own draws are those of a run that nobody measures.
    batches = {number: batch_of(data.train, config.batch_size, config) for number in to_compare}
    likeness = {}
    errors = {}

    def compare_steps(number: int) -> None:
        if compare and number in batches:
            with torch.random.fork_rng([]):
                likeness[number] = claim.compare_steps(encoder, *batches[number], config)

    compare_steps(0)
    steps = oc.training_steps(encoder, data.train, config, optimiser)
    for number, _ in enumerate(tqdm(steps, total=total, leave=False, disable=None), 1):
        delta = [w.grad for w in encoder.parameters() if w.grad is not None]
        ensemble.add(delta, optimiser.param_groups[0]["lr"])
        if number in to_score:
            errors[number] = ensemble.errors()
        compare_steps(number)
    if not all(map(math.isfinite, errors[total].values())):
        raise oc.Diverged(f"{config.method} has diverged or stood still; try other settings")
    return {"likeness": likeness, "errors": errors}


def along_the_run(run: Record, rival: str, measure: str) -> float:
    """The mean over the comparisons after the first, which is of the untrained encoder."""
    trained = [at for number, at in run["likeness"].items() if number != "0"]
    return statistics.mean(at[rival][measure] for at in trained)


def likeness_table(runs: list[Record]) -> str:
    """Each rival's cosine and share: before training, and along the run of each method."""
    by_method = records.grouped(runs, "method")
    untrained = [seeds[0]["likeness"]["0"] for seeds in records.grouped(runs, "seed").values()]

    def pair(cosines: Iterable[float], shares: Iterable[float]) -> str:
        return f"{statistics.mean(cosines):.2f}, {statistics.mean(shares):.0%}"

    lines = []
    for rival in untrained[0]:
        cosines = [at[rival]["cosine"] for at in untrained]
        shares = [at[rival]["share"] for at in untrained]
        line = [rival, pair(cosines, shares)]
        for seeds in by_method.values():
            cosines = [along_the_run(run, rival, "cosine") for run in seeds]
            shares = [along_the_run(run, rival, "share") for run in seeds]
            line.append(pair(cosines, shares))
        lines.append(line)
    runs_of = [f"Along {NAMES[method]}'s run" for method in by_method]
    table = report.table(["Cosine, share of Eq. 6", "Untrained", *runs_of], lines)
    counts = [f"{len(seeds)} of {NAMES[method]}" for method, seeds in by_method.items()]
    return f"{table}\n\nMeans over the seeds: {', '.join(counts)}."


def errors_table(found: list[Record]) -> str:
    """Each form's error after one step, after a few, and at the end."""
    numbers = list(found[0]["errors"])
    shown = list(dict.fromkeys([numbers[0], numbers[len(numbers) // 2], numbers[-1]]))
    lines = []
    for (method, rate), seeds in records.grouped(found, "method", "rate").items():
        for form, name in FORMS.items():
            errors = [report.spread((run["errors"][n][form] for run in seeds), 2) for n in shown]
            lines.append([NAMES[method], RATES[rate], len(seeds), name, *errors])
    return report.table(["Run", "Rate", "Seeds", "Sum", *(f"Step {n}" for n in shown)], lines)


def errors_figure(found: list[Record]) -> Figure:
    by_method = records.grouped(found, "method")
    figure, panels = report.panels(len(by_method), sharey=True)
    for axes, (method, runs) in zip(panels, by_method.items(), strict=True):
        for rate, seeds in records.grouped(runs, "rate").items():
            numbers = list(seeds[0]["errors"])
            for i, (form, name) in enumerate(FORMS.items()):
                by_step = [[run["errors"][n][form] for run in seeds] for n in numbers]
                means = [statistics.mean(errors) for errors in by_step]
                look = report.style(i) | {"linestyle": "-" if rate == 1 else "--"}
                axes.plot(list(map(int, numbers)), means, label=f"{name}, at {RATES[rate]}", **look)
        axes.axhline(1, color="grey", linestyle=":", label="to predict no change")
        axes.set(xscale="log", yscale="log", xlabel="steps", title=NAMES[method])
    panels[0].set_ylabel("error of the sum ÷ change in f")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, fontsize="small")
    figure.set_figheight(4.5)
    return figure


def one_report(found: list[Record]) -> report.Parts:
    found = sorted(
        found, key=lambda run: (METHODS.index(run["config"]["method"]), -run["config"]["rate"])
    )
    return {
        "steps": likeness_table(records.where(found, rate=1)),
        "sums": f"{errors_table(found)}\n\n{report.hardware(found)}",
        "errors": errors_figure(found),
    }


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_report, found, ("method", "rate"), ("lr", "schedule", "eps"))


def main(argv: list[str] | None = None) -> None:
    not_taken = {"method", "lr", "schedule", "eta", "ridge", "eps", "probe", "probe_epochs"}
    quick = oc.Config(method="svm", quick=True)
    defaults: oc.Defaults = {
        "triplets": {"": 100, "quick": quick.triplets},  # for the losses too
        "epochs": {"": 10, "quick": quick.epochs},
    }
    parser = flags.Parser(__doc__, flags.FIELDS - not_taken, seeds=3, defaults=defaults)
    args = parser.read(argv, "runs/{dataset}")
    config = oc.Config(**args.base)
    device = oc.find_device(config.device)
    data = oc.load_dataset(config)
    if len(data.test) < 2:
        raise ValueError("the unseen triplets come from test images; give class folders to --data")
    checksum = data.checksum
    data = data.to(device)
    path = args.out / "ensemble.jsonl"

    found = []
    for seed in flags.seeds(args):
        for rate in RATES:
            for method in METHODS:
                config = oc.Config(**args.base | {"method": method, "seed": seed})
                config = dataclasses.replace(config, lr=float(f"{rate * config.lr:.6g}"))
                settings = config.settings | {"rate": rate}
                wanted = records.new(settings, str(device), data_checksum=checksum)
                line = records.reusable(path, wanted, config.resume)
                if line is None:
                    report.say(f"{method} at {RATES[rate]}, seed {seed}, on {config.dataset}")
                    measures = follow(config, data, compare=rate == 1)
                    line = records.new(settings, str(device), data_checksum=checksum, **measures)
                    records.put(path, line)
                found.append(line)
    report.publish(args.out / "ensemble", parts(found))
