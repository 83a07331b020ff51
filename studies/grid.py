"""Run many cells, each one training run. All that is known of a cell is in its record."""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
import torch.nn.functional as F

import ocsvm_contrastive as oc
from studies import STARTED, flags, records, report
from studies.records import Record

SMALL: dict[str, Any] = {"width": 16, "stem_stride": 2, "size": 32, "tol": 0.3}
# The rate of 0.25 and the decay of 1e-4 that suit weights which sum to 1, given DCL's 1/τ.
TUNED_DCL: dict[str, Any] = {"lr": 0.0175, "schedule": "cosine", "weight_decay": 0.0014}
_OURS = oc.Config(method="anchor-svm")
ANCHOR_SVM: Any = {"eta": _OURS.eta, "ridge": _OURS.ridge, "per_anchor": True}  # for svm_loss
EVERY = 5  # epochs between the points of a learning curve
Measure = Callable[[oc.Encoder, oc.Images, oc.Config], dict[str, Any]]


@dataclass
class Cell:
    config: oc.Config
    label: str = ""  # its row in the report, if that is not its method
    negatives: str = ""  # the kind of extra negatives that `hook` adds
    hook: oc.AddNegatives | None = None
    give_up: bool = False  # end the training once the embedding has collapsed
    measure: Measure | None = None  # more to record about the trained encoder
    rule: oc.Rule | None = None
    code: dict[str, str] = field(default_factory=oc.provenance)

    def changed(self, **settings: Any) -> "Cell":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **settings))

    def name(self, checksum: str) -> str:
        """From the settings, the images and any code of the user's, so that results never mix."""
        c = self.config
        identity = [c.chosen, checksum, self.negatives and [self.negatives], int(self.give_up)]
        identity += [self.code] if self.code else []
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
        capped = c.method in ("svm", "hardest") and f"C{c.C:.3g}"
        parts = [self.label if self.rule else c.method, c.triplets, f"lr{c.lr}", capped]
        parts += [c.centre and "centred", self.negatives, f"seed{c.seed}", digest]
        return "-".join(map(str, filter(None, parts)))

    def cost(self, images: int) -> float:
        """Roughly, in plain training steps."""
        c, step = self.config, 1.3 if self.negatives else 1.0
        if c.method in oc.SVMS and c.eta:
            usual = np.interp(math.log(c.n), np.log([20, 100, 16128]), [9, 14, 50])
            step = 0.7 * c.n if c.exact else 5 if c.ridge else float(usual)
        train = (c.method != "none") * step * c.epochs * (images * c.fraction // c.batch_size)
        passes = 2.4 + (c.probe == "augmented") * c.probe_epochs * (2 if c.holdout else 1)
        return train + passes * images / (6 * c.batch_size)


def progress(history: list[dict[str, Any]]) -> Record:
    keys = "loss", "spread", "products", "support_vectors", "capped", "step_norm", "dimensions"
    series = {key: [round(epoch[key], 4) for epoch in history if key in epoch] for key in keys}
    series["batch_dimensions"] = series.pop("dimensions")
    return {**series, "collapsed": bool(history and history[-1]["collapsed"])}


@torch.no_grad()
def geometry(encoder: oc.Encoder, data: oc.Images) -> Record:
    """The features' length, on which the paper's probe depends, and the embedding's dimensions."""
    every = math.ceil(len(data.train) / 512)  # across the set, which may be in order of class
    sample = data.train[::every].to(encoder.mean.device) / 255
    sample = F.interpolate(sample, encoder.size, mode="bilinear", antialias=True)
    length = float(encoder.features(sample).norm(dim=1).mean())
    return {"feature_length": length, "dimensions": float(oc.dimensions(encoder(sample)))}


class Grid:
    """The flags shared by a study's cells, and the folder that holds their results."""

    @staticmethod
    def parser(text: str, seeds: int = 1) -> flags.Parser:
        varied = {"method", "triplets", "lr", "schedule", "C"}
        parser = flags.Parser(text, flags.FIELDS - varied, seeds)
        add, preset = parser.add_argument, ", ".join(f"{k} {v}" for k, v in SMALL.items())
        add("--small", action="store_true", help=f"a network that a CPU can train: {preset}")
        add("--only", default="", help="run only cells whose name or label has this regex")
        add("--minutes", type=float, default=math.inf, help="stop, and report, within this time")
        add("--report", action="store_true", help="train nothing")
        return parser

    def __init__(self, study: str, args: argparse.Namespace, **base: Any) -> None:
        if not args.minutes > 0:
            raise ValueError("--minutes must be positive")
        try:
            self.only = re.compile(args.only)
        except re.error as error:
            raise ValueError(f"--only is not a regular expression: {error}") from error
        self.study, self.base = study, (SMALL if args.small else {}) | base | args.base
        self.args, self.config, self.out = args, oc.Config(**self.base), args.out
        self.seeds = range(self.config.seed, self.config.seed + args.seeds)
        self.rank, self.ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        self.device = str(oc.find_device(self.config.device))
        if self.device == "cuda":  # torchrun's ranks may share one
            self.device += f":{int(os.getenv('LOCAL_RANK', '0')) % torch.cuda.device_count()}"
        self.file, self.out_of_time = self.out / f"{study}.jsonl", False
        self.planned: dict[str, Cell] = {}
        self.tried: set[str] = set()
        self.read()

    def cell(self, method: str, label: str = "", **settings: Any) -> Cell:
        settings = self.base | {"method": method, "device": self.device} | settings
        config = oc.Config(**settings)
        if method in oc.SVMS and config.ridge and "tol" not in self.args.base:
            # A ridge makes the certificate tight, so --small's tol would admit an error as large
            # as the kernel's whole effect.
            config = dataclasses.replace(config, tol=oc.Config.tol)
        return Cell(config, label)

    def repeats(self, cell: Cell) -> list[Cell]:
        return [cell.changed(seed=seed) for seed in self.seeds]

    @cached_property
    def data(self) -> oc.Images:
        """On the host. Only the cell that is running has a copy on the device."""
        with filelock.FileLock(self.out / ".images.lock"):  # one process downloads and decodes
            data = oc.load_dataset(self.config)
        if not len(data.test):
            raise ValueError("the grid needs labels; give class folders to --data")
        return data

    @cached_property
    def checksum(self) -> str:
        """Of the images; with --report and no --data, of those that the latest cell had."""
        if self.args.report and not self.config.data:
            return [*self.known.values()][-1]["data_checksum"] if self.known else ""
        return self.data.checksum

    def folder(self, cell: Cell) -> Path:
        return self.out / "cells" / cell.name(self.checksum)

    def read(self) -> None:
        self.known = {record["cell"]: record for record in records.read(self.file)}

    def record(self, cell: Cell) -> Record:
        return self.known.get(self.folder(cell).name, {})

    def update(self, cell: Cell, **news: Any) -> None:
        config = cell.config.settings | {"label": cell.label, "negatives": cell.negatives}
        blank = dict.fromkeys([*oc.SCORES, "seconds", "train_seconds"]) | progress([])
        about = {"cell": self.folder(cell).name, "data_checksum": self.checksum, "code": cell.code}
        line: Record = blank | {"curve": []} | self.record(cell)
        line |= records.new(config, self.device, **about)
        records.put(self.file, line | news, key=lambda record: record["cell"])
        self.read()

    @cached_property
    def step_seconds(self) -> float:
        c, times = self.config, []
        encoder, triplets = oc.Encoder(c).to(self.device), oc.sample_triplets(c.batch_size)
        views = torch.rand(2 * c.batch_size, 3, c.size, c.size, device=self.device)
        for _ in range(3):
            start = time.perf_counter()
            oc.contrastive_loss("dcl", encoder(views), triplets).backward()
            encoder.mean.cpu()  # waits for a GPU
            times.append(time.perf_counter() - start)
        return min(times)

    def shows_shipped(self, cells: list[Cell], table: Callable[[list[Record]], object]) -> bool:
        """Show our own results, to one who has none to report or no GPU for a full-size grid."""
        c = self.config
        hopeless = self.device == "cpu" != c.device and c.width >= 32 and not self.args.report
        if not (hopeless or (self.args.report and not self.known)):
            return False
        shipped = records.read(records.SHIPPED / f"{self.study}.jsonl")
        print("Nothing was run." if hopeless else f"There are no runs in {str(self.out)!r}.")
        if shipped := records.where(shipped, dataset=c.dataset):
            print("These results ship with the project, from its small network:")
            print(f"\n{table(shipped)}\n")
        if hopeless:
            images = 5000 if c.dataset == "stl10" else 50000
            days = sum(cell.cost(images) for cell in cells) * self.step_seconds / 86400
            cost = f"at full size these {len(cells)} cells would take about {days:.0f} days here"
            print(f"There is no GPU: {cost}. Add --device cpu to run them anyway.")
        command = [c.dataset] if self.study == "paper" else [self.study, "--dataset", c.dataset]
        command += ["--data", str(c.data)] * bool(c.data) + ["--small", "--only"]
        command += ["^dcl-20" if self.study == "paper" else "^dcl-all"]
        print(f"The cheapest cell of your own:\n  bash reproduce.sh {shlex.join(command)}")
        return True

    def is_due(self, cell: Cell) -> bool:
        name = self.folder(cell).name
        wanted = self.only.search(name) or self.only.search(cell.label) or cell.rule
        return bool(wanted) and name not in self.tried and not records.settled(self.record(cell))

    def require_match(self, cells: list[Cell]) -> None:
        names = [x for c in cells for s in self.repeats(c) for x in (self.folder(s).name, c.label)]
        if not any(map(self.only.search, names)):
            listed = dict.fromkeys(name.partition("-seed")[0] for name in names if name)
            raise ValueError(f"--only matches no cell; their names start {'; '.join(listed)}")

    def run(self, cells: list[Cell]) -> None:
        """Run the unfinished cells in order. Processes share them out, by a lock for each."""
        named = {self.folder(cell).name: cell for cell in cells}
        self.planned |= named
        todo = {name: cell for name, cell in named.items() if self.is_due(cell)}
        self.tried |= todo.keys()
        if self.args.report or not todo:
            return
        limit = 60 * self.args.minutes
        self.deadline = STARTED + limit - min(20, limit / 4)  # in time to report
        self.out_of_time = time.monotonic() >= self.deadline
        if self.out_of_time:
            return
        try:
            if not self.rank:
                costs = [cell.cost(len(self.data.train)) for cell in todo.values()]
                minutes = np.multiply(costs, self.step_seconds / 60)
                report.say("\n".join(map("{:8.1f} min  {}".format, minutes, todo)))
                report.say(f"about {minutes.sum() / self.ranks:.0f} min in all")
            for blocking in (False, True):  # the second round waits for those that were taken
                for name, cell in [*todo.items()]:
                    lock = filelock.FileLock(self.out / "cells" / f".{name}.lock")
                    with contextlib.suppress(filelock.Timeout), lock.acquire(blocking=blocking):
                        del todo[name]
                        self.read()
                        if not records.settled(self.record(cell)):
                            self.run_cell(cell)
        except oc.Interrupted:
            self.out_of_time = time.monotonic() >= self.deadline
            if not self.out_of_time:
                raise

    def run_cell(self, cell: Cell) -> None:
        config = dataclasses.replace(cell.config, out=self.folder(cell))
        try:
            self.update(cell, failure=None)
            if not (path := config.folder / "result.json").exists():
                hooks: Any = {"rule": cell.rule, "add_negatives": cell.hook, "images": self.data}
                steps = len(oc.subsets(len(self.data.train), config)[0]) // config.batch_size
                watch = partial(self.watch, cell, steps)
                oc.run(config, after_step=watch, deadline=self.deadline, **hooks)
            result, encoder = json.loads(path.read_bytes()), oc.load_encoder(config.folder)
            keys = *oc.SCORES, "seconds", "train_seconds", "stretches", "versions", "hardware"
            news = {k: result[k] for k in keys if k in result}
            news |= geometry(encoder.to(self.device), self.data) | progress(result["history"])
            news |= cell.measure(encoder, self.data, config) if cell.measure else {}
            self.update(cell, **news)
        except oc.Diverged:
            self.update(cell, diverged=True)
        except Exception as error:  # one cell's failure must not cost the others
            report.say(f"{config.folder.name} failed: {error}")
            self.update(cell, failure=str(error).partition("\n")[0])
            if cell.rule:  # unless the user's rule is what the others are for
                raise

    def watch(self, cell: Cell, steps: int, step: oc.Step) -> bool:
        """Record each epoch as it ends, and a point of the learning curve now and then."""
        c, (epoch, within) = cell.config, divmod(step.number, steps)
        if not within and epoch % EVERY == 0 and epoch < c.epochs:
            options: dict[str, Any] = {"probe_epochs": c.probe_epochs, "seed": c.seed}
            point = oc.evaluate(step.encoder.features, self.data, **options) | {"epoch": epoch}
            earlier = [p for p in self.record(cell)["curve"] if p["epoch"] < epoch]
            self.update(cell, curve=[*earlier, point])
        if len(step.history) > len(self.record(cell)["loss"]):
            self.update(cell, **progress(step.history))
        return cell.give_up and self.record(cell)["collapsed"]

    def finish(self, parts: Callable[[list[Record]], report.Parts]) -> None:
        """Write the report, and exit with an error if a cell has failed."""
        if self.rank:
            return
        found = [self.known[name] for name in self.planned if name in self.known]
        done = sum(map(records.settled, found))
        about = f"{done} of {len(self.planned)} planned cells are finished, on the images whose "
        about += f"checksum starts {self.checksum[:8]}. {report.hardware(found)}"
        failed = [f"{r['cell']}: {r['failure']}" for r in found if r.get("failure")]
        listed = {"failed": "\n".join(["```", *failed, "```"])} if failed else {}
        report.publish(self.out / self.study, {"about": about, **parts(found), **listed})
        if self.out_of_time:
            report.say("out of time; the same command carries on from here")
        if failed:
            sys.exit(f"error: {len(failed)} of the cells failed; the same command tries them again")
