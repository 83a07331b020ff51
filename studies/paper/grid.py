"""Run many cells, each one training run, and keep a record of each."""

import _thread
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import ocsvm_contrastive as oc
from studies import STARTED, flags, records, report
from studies.paper import negatives
from studies.records import Record

SMALL = {"width": 16, "stem_stride": 2, "size": 32, "tol": 0.3}
EVERY = 10  # epochs between the points of a learning curve
Measure = Callable[[oc.Encoder, oc.Images, oc.Config], dict[str, Any]]


@dataclass
class Cell:
    config: oc.Config
    label: str = ""  # its row in the report, if that is not its method
    negatives: str = ""  # a kind of extra negatives
    give_up: bool = False  # end the training once the embedding has collapsed
    measure: Measure | None = None  # more to record about the trained encoder

    def changed(self, **settings: Any) -> "Cell":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **settings))

    def name(self, checksum: str) -> str:
        """From the settings and the images, so that results never mix."""
        c = self.config
        identity = [c.chosen, checksum, self.negatives and [self.negatives], int(self.give_up)]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
        capped = c.method in ("svm", "hardest") and f"C{c.C:.3g}"
        parts = [c.method, c.triplets, f"lr{c.lr}", capped, c.centre and "centred", self.negatives]
        return "-".join(map(str, [*filter(None, parts), f"seed{c.seed}", digest]))

    def cost(self, images: int) -> float:
        """Roughly, in plain training steps."""
        c, step = self.config, 1.3 if self.negatives else 1.0
        if c.method in oc.SVMS and c.eta:
            usual = (
                5 if c.ridge else np.interp(math.log(c.n), np.log([20, 100, 16128]), [9, 14, 50])
            )
            step = 0.7 * c.n if c.exact else float(usual)
        train = (c.method != "none") * step * c.epochs * (images * c.fraction // c.batch_size)
        passes = 1.2 + (c.probe == "augmented") * c.probe_epochs * (2 if c.holdout else 1)
        return train + passes * images / (6 * c.batch_size)


def read_result(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):  # a damaged one is named when its cell is run
        return json.loads(path.read_bytes())
    return {}


def history_so_far(folder: Path) -> list[dict[str, Any]]:
    with contextlib.suppress(Exception):  # as above
        return torch.load(folder / "checkpoint.pt", "cpu")["history"]
    return []


def share_out(costs: list[float], ranks: int) -> list[int]:
    """Each cell's rank: in the plan's order, the one with the least work so far."""
    loads, owners = np.zeros(ranks), []
    for cost in costs:
        owners.append(int(loads.argmin()))
        loads[owners[-1]] += cost
    return owners


class Grid:
    """The flags shared by a study's cells, and the folder that holds their results."""

    def __init__(self, study: str, text: str, argv: list[str] | None, **base: Any) -> None:
        parser = flags.Parser(text, flags.FIELDS - {"method", "triplets", "lr", "schedule", "C"})
        parser.seeds(base.pop("seeds", 1))
        add, preset = parser.add_argument, ", ".join(f"{k} {v}" for k, v in SMALL.items())
        small = f"a network that a CPU can train: {preset}; an SVM with a ridge keeps its tol"
        add("--small", action="store_true", help=small)
        add("--only", default="", help="run only cells whose name has this regex")
        add("--minutes", type=float, default=math.inf, help="stop, and report, within this time")
        add("--report", action="store_true", help="train nothing, and read no images")
        self.args = args = parser.read(argv, "runs/{dataset}")
        if not args.minutes > 0:
            raise ValueError("--minutes must be positive")
        try:
            self.only = re.compile(args.only)
        except re.error as error:
            raise ValueError(f"--only is not a regular expression: {error}") from error
        self.study, self.base = study, (SMALL if args.small else {}) | base | args.base
        if args.small and study == "controls":
            self.base.setdefault("probe", "cached")
        self.config, self.out = oc.Config(**self.base), args.out
        self.seeds = range(self.config.seed, self.config.seed + args.seeds)
        self.rank, self.ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        self.device = self.config.device
        if self.device in ("auto", "cuda") and (gpus := torch.cuda.device_count()):
            self.device = f"cuda:{int(os.getenv('LOCAL_RANK', '0')) % gpus}"  # ranks may share one
        self.device = self.device.replace("auto", "cpu")
        if self.ranks > 1:  # under torchrun
            dist.init_process_group("gloo", timeout=timedelta(days=30))
        self.file = self.out / f"{study}.jsonl"
        self.known = {record["cell"]: record for record in records.read(self.file)}
        self.planned: dict[str, Cell] = {}
        self.out_of_time = False

    def cell(self, method: str, label: str = "", **settings: Any) -> Cell:
        settings = self.base | {"method": method, "device": self.device} | settings
        config = oc.Config(**settings)
        if method in oc.SVMS and config.ridge and "tol" not in self.args.base:
            # A ridge makes the certificate tight, so --small's tol would admit an error as large
            # as the kernel's whole effect.
            config.tol = oc.Config.tol
        return Cell(config, label)

    def repeats(self, cell: Cell) -> list[Cell]:
        return [cell.changed(seed=seed) for seed in self.seeds]

    def wait_for_all_ranks(self) -> None:
        if self.ranks > 1:
            dist.barrier()

    @cached_property
    def data(self) -> oc.Images:
        """On the host. Only the cell that is running has a copy on the device."""
        if self.rank:  # so that one rank downloads and decodes
            self.wait_for_all_ranks()
        data = oc._dataset(self.config)
        if not self.rank:
            self.wait_for_all_ranks()
        if not len(data.test):
            raise ValueError("the grid needs labels; give class folders to --data")
        return data

    @cached_property
    def checksum(self) -> str:
        """Of the images; with --report, of those that the latest result was trained on."""
        if not self.args.report:
            return self.data.checksum()
        results = sorted(self.out.glob("cells/*/result.json"), key=os.path.getmtime)
        found = [*self.known.values(), *filter(None, map(read_result, results))]
        return found[-1]["data_checksum"] if found else ""

    def folder(self, cell: Cell) -> Path:
        return self.out / "cells" / cell.name(self.checksum)

    def record(self, cell: Cell) -> Record | None:
        """The cell's line, from its folder or the result file. Unfinished, it has only curves."""
        folder = self.folder(cell)
        extras, known = records.read(folder / "extras.jsonl"), self.known.get(folder.name)
        result = read_result(folder / "result.json")
        if not result and (known and known["accuracy"] is not None or not extras):
            return known
        history = result.get("history") or history_so_far(folder)
        line = extras[0] if extras else records.new({}) | {"commit": "unknown", "curve": []}
        config = cell.config.settings | {"label": cell.label, "negatives": cell.negatives}
        line |= {"config": config, "cell": folder.name, "data_checksum": self.checksum}
        line |= {key: result.get(key) for key in (*oc.SCORES, "seconds", "train_seconds")}
        line |= {key: result[key] for key in ("hardware", "versions") if key in result}
        for key in ("loss", "spread", "products"):
            line[key] = [round(epoch[key], 4) for epoch in history if key in epoch]
        return line | {"collapsed": bool(history and history[-1]["collapsed"])}

    def result(self, cell: Cell) -> Record | None:
        record = self.record(cell)
        return record if record and record["accuracy"] is not None else None

    def failure(self, cell: Cell) -> str | None:
        path = self.folder(cell) / "failure.json"
        return json.loads(path.read_bytes())["error"] if path.exists() else None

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

    def refuse_if_hopeless(self, cells: list[Cell]) -> None:
        """Without a GPU, a full-size grid starts only if the CPU was asked for by name."""
        c = self.config
        if self.device == "cpu" != c.device and c.width >= 32 and not self.args.report:
            images = 5000 if c.dataset == "stl10" else 50000
            days = sum(cell.cost(images) for cell in cells) * self.step_seconds / 86400
            command = [c.dataset] if self.study == "paper" else [self.study, "--dataset", c.dataset]
            data = ["--data", str(c.data)] if c.data else []
            sys.exit(
                f"There is no GPU, and these {len(cells)} cells would take about {days:.0f} "
                "days here. Add --device cpu to run them anyway, or use the small network:\n"
                f"  {shlex.join(['bash', 'reproduce.sh', *command, *data, '--small'])}"
            )

    @contextlib.contextmanager
    def time_limit(self) -> Iterator[None]:
        """Break off as Ctrl-C would, which loses only the epoch in hand, in time to report."""

        def expire() -> None:
            self.out_of_time = True
            _thread.interrupt_main()

        limit = 60 * self.args.minutes
        left = STARTED + limit - min(20, limit / 4) - time.monotonic()
        self.out_of_time |= left <= 0
        timer = threading.Timer(min(left, threading.TIMEOUT_MAX), expire)
        ctrl_c = signal.getsignal(signal.SIGINT)
        try:
            if limit < math.inf:  # a script's background job starts with Ctrl-C ignored
                signal.signal(signal.SIGINT, signal.default_int_handler)
            if not self.out_of_time:
                timer.start()
            yield
        except KeyboardInterrupt:
            if not self.out_of_time:
                raise
        finally:
            timer.cancel()
            signal.signal(signal.SIGINT, ctrl_c)

    def run(self, cells: list[Cell]) -> None:
        """Run this rank's share of the unfinished cells, in order, and wait for the other ranks."""
        named = {self.folder(cell).name: cell for cell in cells}
        self.planned |= named
        if self.args.report:
            return
        todo = {k: c for k, c in named.items() if self.only.search(k) and not self.complete(c)}
        self.wait_for_all_ranks()  # every rank has now seen the same list
        costs = [cell.cost(len(self.data.train)) for cell in todo.values()]
        with self.time_limit():
            if todo and not self.rank and not self.out_of_time:
                minutes = np.multiply(costs, self.step_seconds / 60)
                report.say("\n".join(map("{:8.1f} min  {}".format, minutes, todo)))
                report.say(f"{len(todo)} cells, in about {minutes.sum() / self.ranks:.0f} min")
            for cell, rank in zip(todo.values(), share_out(costs, self.ranks), strict=True):
                if rank == self.rank and not self.out_of_time:
                    self.run_cell(cell)
        self.wait_for_all_ranks()

    def complete(self, cell: Cell) -> bool:
        """Trained, and measured as far as its weights are still there to be measured."""
        record, folder = self.result(cell), self.folder(cell)
        return bool(record and (record.get("measured") or not (folder / "encoder.pt").exists()))

    def run_cell(self, cell: Cell) -> None:
        folder, c, count = self.folder(cell), cell.config, len(self.data.train)
        steps = min(round(c.fraction * count), count - math.ceil(c.holdout * count)) // c.batch_size

        def watch(step: oc.Step) -> bool:
            epoch, within = divmod(step.number, steps)
            if not within and epoch % EVERY == 0 and epoch < c.epochs:
                saved = {"encoder": step.encoder.state_dict(), "seconds": step.seconds}
                torch.save(saved, folder / "snapshot.partial")
                (folder / "snapshot.partial").replace(folder / f"epoch{epoch}.pt")
            if cell.give_up and step.number > steps and within == 1 % steps:  # an epoch's first
                return history_so_far(folder)[-1]["collapsed"]
            return False

        try:
            (folder / "failure.json").unlink(missing_ok=True)
            self.measure(cell)
            hook = negatives.hook(cell.negatives) if cell.negatives else None
            oc.run(dataclasses.replace(c, out=folder), add_negatives=hook, after_step=watch)
            self.measure(cell)
        except Exception as error:  # one cell's failure must not cost the others
            report.say(f"{folder.name} failed: {error}")
            failure = {"format_version": 1, "error": str(error).partition("\n")[0]}
            records.write(folder / "failure.json", [failure])

    def measure(self, cell: Cell) -> None:
        """Score the snapshots for the learning curve, and take the cell's own measurement."""
        folder, c = self.folder(cell), cell.config
        path = folder / "extras.jsonl"
        (extras,) = records.read(path) or [records.new({}, self.device, curve=[])]
        for epoch in range(EVERY * (len(extras["curve"]) + 1), c.epochs, EVERY):
            if not (snapshot := folder / f"epoch{epoch}.pt").exists():
                break
            saved, encoder = torch.load(snapshot, self.device), oc.Encoder(c).to(self.device)
            encoder.load_state_dict(saved["encoder"])
            options: dict[str, Any] = {"probe_epochs": c.probe_epochs, "seed": c.seed}
            scores = oc.evaluate(encoder.features, self.data, probe="cached", **options)
            extras["curve"].append({"epoch": epoch, "seconds": saved["seconds"], **scores})
        if (folder / "result.json").exists() and not extras.get("measured"):
            encoder = oc.load_encoder(folder).to(self.device)
            extras |= cell.measure(encoder, self.data, c) if cell.measure else {}
            with torch.no_grad():  # the paper's probe depends on it
                sample = torch.nn.functional.interpolate(
                    self.data.train[:512].to(self.device) / 255,
                    c.size,
                    mode="bilinear",
                    antialias=True,
                )
                features = oc.load_encoder(folder).to(self.device).features(sample)
            extras["feature_length"] = float(features.norm(dim=1).mean())
            extras["measured"] = True
        records.write(path, [extras])

    def finish(self, parts: Callable[[list[Record]], report.Parts]) -> None:
        """Write the result file and the report, and exit with an error if a cell has failed."""
        if self.rank:
            return
        found = {k: record for k, cell in self.planned.items() if (record := self.record(cell))}
        known = {record["cell"]: record for record in records.read(self.file)}
        records.write(self.file, (known | found).values())
        done = sum(record["accuracy"] is not None for record in found.values())
        about = f"{done} of {len(self.planned)} planned cells are finished. "
        about += report.hardware(found.values())
        failed = {k: error for k, cell in self.planned.items() if (error := self.failure(cell))}
        listed = "```\n" + "\n".join(map(": ".join, failed.items())) + "\n```"
        page = {"about": about} | parts([*found.values()]) | ({"failed": listed} if failed else {})
        report.publish(self.out / self.study, page)
        if self.out_of_time:
            report.say("out of time; the same command carries on from here")
        if failed:
            sys.exit(f"error: {len(failed)} of the cells failed; the same command tries them again")
