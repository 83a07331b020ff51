"""What the three companion studies share: their flags, and small runs on toys and on images."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.records import Record


class Experiment(NamedTuple):
    measure: Callable[[argparse.Namespace, int], dict[str, Any]]  # for one seed
    parts: Callable[[list[Record]], report.Parts]  # from all its seeds
    reads: tuple[str, ...] = ()  # the flags that decide its result


def parser(text: str) -> flags.Parser:
    made = flags.Parser(text, ["data", "seed", "resume"], seeds=3)
    made.add_argument("--tiny", action="store_true", help="a check of the code, on shapes")
    return made


def parts(experiments: dict[str, Experiment], found: list[Record]) -> report.Parts:
    page: report.Parts = {}
    for name, experiment in experiments.items():
        lines = records.where(found, experiment=name)
        if lines:
            page |= report.separately(experiment.parts, lines)
    return page


def conduct(
    study: str, experiments: dict[str, Experiment], parser: flags.Parser, argv: list[str] | None
) -> None:
    """Write a line for each experiment and seed as it ends, in place of any earlier one."""
    parser.add_argument("--only", nargs="+", choices=experiments, default=[*experiments])
    args = parser.read(argv, "runs/companions")
    path = args.out / f"{study}.jsonl"
    args.data = args.base.get("data")
    for seed in flags.seeds(args):
        for name in args.only:
            experiment = experiments[name]
            config = {"experiment": name, "seed": seed, "tiny": args.tiny}
            config |= {flag: getattr(args, flag) for flag in experiment.reads if flag != "data"}
            about: dict[str, Any] = {}
            if "data" in experiment.reads:
                about["data_checksum"] = oc.load_dataset(small(args, real=True)).checksum
            torch.manual_seed(seed)
            scores = experiment.measure(args, seed)
            if scores:
                records.put(path, records.new(config, **about, **scores))
    found = records.where(records.read(path), tiny=args.tiny)
    report.publish(args.out / study, parts(experiments, found))


def small(args: argparse.Namespace, real: bool, **settings: Any) -> oc.Config:
    """A CPU run: the grid's small network on CIFAR-10 if `real`, and otherwise --quick."""
    if args.tiny:
        settings |= {"width": 2, "size": 8, "epochs": 1, "fraction": 1 / 32, "probe_epochs": 1}
    elif real:
        settings |= {"small": True, "dataset": "cifar10", "data": args.data}
        settings |= {"probe": "cached", "holdout": 0.1}
    config = oc.Config(quick=args.tiny or not real, device="cpu", **settings)
    out = args.out / "runs" / config.folder.name
    return dataclasses.replace(config, out=out, resume=args.base.get("resume", False))


class Normalise(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return F.normalize(z)


def simclr(z: Tensor, tau: float) -> Tensor:
    """InfoNCE on all triplets as a cross-entropy, which is quicker for a toy's large batches."""
    logits = (z / tau @ z.T).fill_diagonal_(-math.inf)
    return F.cross_entropy(logits, torch.arange(len(z)).roll(len(z) // 2))


def descend(
    optimiser: torch.optim.Optimizer, loss: Callable[[], Tensor], steps: int
) -> Iterator[int]:
    """Take that many steps, and yield the count after each."""
    for step in trange(1, steps + 1, leave=False, disable=None):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        yield step


def probe(z: Tensor, labels: Tensor) -> float:
    """Percent accuracy on the last fifth, of 20 epochs of SGD on the standardised rest."""
    z = (z - z.mean(0)) / z.std(0).clamp(min=1e-8)
    cut = len(z) * 4 // 5
    linear = oc.linear_probe(lambda i: z[i], labels[:cut], z.shape[1], 0.1, epochs=20)
    predicted = linear(z[cut:]).argmax(1)
    return 100 * float((predicted == labels[cut:]).float().mean())
