"""Run many cells, each one training run, and remember which are finished."""

import contextlib
import dataclasses
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import ocsvm_contrastive as oc
from studies import negatives, report

REDUCED = "--width 16 --stem-stride 2 --epochs 2 --probe cached --holdout 0.1"
Result = dict[str, Any]


@dataclass
class Cell:
    config: oc.Config
    negatives: str = ""  # a kind of extra negatives
    seconds: float = 0  # a limit on the training time


class Grid:
    """The flags shared by a study's cells, and the folder that holds their results."""

    def __init__(self, command: str, text: str, argv: list[str] | None, **base: Any) -> None:
        parser = oc._Parser(text)
        parser.add_argument("--seeds", type=int, default=1, help="seeds per cell (default: 1)")
        parser.add_argument("--only", default="", help="run only cells whose name has this regex")
        parser.add_argument("--report", action="store_true", help="report on finished cells only")
        self.argv = sys.argv[1:] if argv is None else argv
        self.base = base | vars(parser.parse_args(self.argv))
        seeds, only, self.idle = (self.base.pop(k) for k in ("seeds", "only", "report"))
        oc._require(seeds >= 1, "--seeds must be 1 or more")
        try:
            self.only = re.compile(only)
        except re.error as error:
            raise ValueError(f"--only is not a regular expression: {error}") from error
        for name in ("method", "triplets", "lr", "schedule", "C"):
            oc._require(name not in self.base, f"the grid sets --{name}; pick cells with --only")
        self.config = oc.Config(**self.base)
        self.seeds = range(self.config.seed, self.config.seed + seeds)
        self.command = [command, "--dataset"] * bool(command) + [self.config.dataset]
        self.out = Path(self.base.pop("out", Path("runs", self.config.dataset))).expanduser()
        self.rank, self.ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        self.device = oc._device(self.config.device)
        if self.ranks > 1:  # under torchrun
            dist.init_process_group("gloo", timeout=timedelta(days=30))
            if self.device.type == "cuda":
                self.device = oc._device(f"cuda:{os.environ['LOCAL_RANK']}")
        self.cells: dict[str, Cell] = {}  # all that have been planned, by name

    def cell(self, method: str, negatives: str = "", seconds: float = 0, **settings: Any) -> Cell:
        settings = self.base | {"method": method, "device": str(self.device)} | settings
        return Cell(oc.Config(**settings), negatives, seconds)

    @contextlib.contextmanager
    def first_rank_first(self) -> Iterator[None]:
        if self.ranks > 1 and self.rank:
            dist.barrier()
        yield
        if self.ranks > 1 and not self.rank:
            dist.barrier()

    @cached_property
    def data(self) -> oc.Images:
        with self.first_rank_first():  # so that one rank downloads and decodes
            data = oc._dataset(self.config)
        oc._require(len(data.test), "the grid needs labels; give class folders to --data")
        return data

    @cached_property
    def checksum(self) -> str:
        return self.data.checksum()

    def folder(self, cell: Cell) -> Path:
        """Named by the settings and the images, so that results never mix."""
        c = cell.config
        digest = oc._digest([c.chosen, self.checksum, cell.negatives, cell.seconds])[:8]
        parts: list[object] = [
            c.method,
            c.triplets,
            f"lr{c.lr}",
            c.method in ("svm", "hardest") and f"C{c.C:.3g}",
        ]
        parts += [c.centre and "centred", cell.negatives, cell.seconds and "timed"]
        return (
            self.out / "cells" / "-".join(map(str, [*filter(None, parts), f"seed{c.seed}", digest]))
        )

    def result(self, cell: Cell) -> Result | None:
        path = self.folder(cell) / "result.json"
        with contextlib.suppress(ValueError):  # a damaged one is named when its cell is run
            return oc._load(path, "accuracy")
        return None

    def failure(self, cell: Cell) -> str | None:
        path = self.folder(cell) / "failure.json"
        return oc._load(path, "error")["error"] if path.exists() and not self.result(cell) else None

    def repeats(self, cell: Cell) -> list[Cell]:
        return [
            dataclasses.replace(cell, config=dataclasses.replace(cell.config, seed=s))
            for s in self.seeds
        ]

    def results(self, cell: Cell) -> list[Result]:
        return [result for result in map(self.result, self.repeats(cell)) if result]

    def summary(self, cell: Cell) -> str:
        """Test accuracy over the finished seeds, with their number and the minutes of one."""
        results = self.results(cell)
        if not results:
            return "failed" if any(map(self.failure, self.repeats(cell))) else report.NOT_RUN
        notes = [f"{len(results)} seed{'s' * (len(results) > 1)}"]
        notes.append(f"{np.mean([r['seconds'] for r in results]) / 60:.1f} min")
        if collapsed := sum(e["collapsed"] for r in results for e in r["history"][-1:]):
            notes.append(f"{collapsed} collapsed" if len(results) > 1 else "collapsed")
        return f"{report.spread(r['accuracy'] for r in results)} ({', '.join(notes)})"

    @cached_property
    def step_seconds(self) -> float:
        config, times = self.cell("dcl").config, []
        encoder, B = oc.Encoder(config).to(self.device), config.batch_size
        views = torch.rand(2 * B, 3, config.size, config.size, device=self.device)
        with oc._isolated(self.device):
            for _ in range(3):
                start = time.perf_counter()
                _, log = oc._backward(
                    encoder, views, oc.sample_triplets(B, device=self.device), config
                )
                float(log["loss"])  # waits for a GPU
                times.append(time.perf_counter() - start)
        return min(times)

    def estimate(self, cell: Cell, images: int) -> float:
        """Rough seconds, from a timed DCL step and the SVM's usual cost in such steps."""
        c = cell.config
        svm = (
            0.7 * c.n
            if c.exact
            else np.interp(math.log(c.n), np.log([20, 100, 16128]), [9, 14, 50])
        )
        cost = {"none": 0, "svm": svm}.get(c.method, 1.3 if cell.negatives else 1)
        train = cost * c.epochs * (images * c.fraction // c.batch_size) * self.step_seconds
        passes = 1.2 + (c.probe == "augmented") * c.probe_epochs * (2 if c.holdout else 1)
        return (cell.seconds or train) + passes * images * self.step_seconds / (6 * c.batch_size)

    def refuse_if_hopeless(self, cells: list[Cell]) -> None:
        """Without a GPU, a full-size grid starts only if the CPU was asked for by name."""
        if self.idle or self.device.type != "cpu" or self.config.device == "cpu":
            return
        if self.config.width >= 32:
            images = 5000 if self.config.dataset == "stl10" else 50000
            days = sum(self.estimate(cell, images) for cell in cells) / 86400
            data = ["--data", str(self.config.data)] if self.config.data else []
            sys.exit(
                f"There is no GPU, and these {len(cells)} cells would take about {days:.0f} "
                "days here. Add --device cpu to run them anyway, or run a reduced grid:\n"
                f"  {shlex.join(['bash', 'reproduce.sh', *self.command, *data])} {REDUCED}"
            )

    def run(self, cells: list[Cell]) -> None:
        """Run this rank's share of the unfinished cells, in order, and wait for the other ranks."""
        named = {self.folder(cell).name: cell for cell in cells}
        self.cells |= named
        todo = {k: c for k, c in named.items() if self.only.search(k) and not self.result(c)}
        if self.idle:
            return
        if self.ranks > 1:
            dist.barrier()  # every rank has now seen the same list
        if todo and not self.rank:
            minutes = {k: self.estimate(c, len(self.data.train)) / 60 for k, c in todo.items()}
            oc._say("\n".join(f"{m:8.1f} min  {name}" for name, m in minutes.items()))
            total = sum(minutes.values()) / self.ranks
            oc._say(f"{len(todo)} of {len(named)} cells to run, in about {total:.0f} min")
        for cell in list(todo.values())[self.rank :: self.ranks]:
            self.run_cell(cell)
        if self.ranks > 1:
            dist.barrier()

    def run_cell(self, cell: Cell) -> None:
        folder = self.folder(cell)
        try:
            oc.run(
                dataclasses.replace(cell.config, out=folder),
                add_negatives=negatives.hook(cell.negatives) if cell.negatives else None,
                after_step=lambda step: 0 < cell.seconds <= step.seconds,
            )
            (folder / "failure.json").unlink(missing_ok=True)
        except Exception as error:  # one cell's failure must not cost the others
            oc._say(f"{folder.name} failed: {error}")
            oc._save(folder / "failure.json", {"error": str(error).partition("\n")[0]})

    def publish(self, name: str, title: str, parts: list[str], data: dict[str, Any]) -> None:
        c, done = self.config, {k: r for k, cell in self.cells.items() if (r := self.result(cell))}
        machines = sorted(
            {"{device}, threads: {threads}".format(**r["hardware"]) for r in done.values()}
        )
        about = (
            f"{c.dataset} protocol, images with checksum {self.checksum[:12]}; width {c.width}, "
            f"stem stride {c.stem_stride}, {c.epochs} epochs, {c.probe} probe. {len(done)} of "
            f"{len(self.cells)} planned cells are finished, on: {'; '.join(machines) or 'nothing'}."
        )
        failed = {k: error for k, cell in self.cells.items() if (error := self.failure(cell))}
        if failed:
            parts = [
                *parts,
                "## Failed cells",
                "```\n" + "\n".join(map(": ".join, failed.items())) + "\n```",
            ]
        accuracies = {k: r["accuracy"] for k, r in done.items()}
        data = {"arguments": self.argv, "accuracies": accuracies, "failed": failed} | data
        report.publish(self.out / name, [f"# {title}", about, *parts], data, str(self.device))
