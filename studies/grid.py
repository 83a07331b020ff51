"""Run many cells, in one process or several, and keep a record of each."""

import argparse
import dataclasses
import math
import os
import re
import sys
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

import ocsvm_contrastive as oc
from studies import STARTED, flags, records, report
from studies.cells import Cell, geometry, progress
from studies.records import Record

EVERY = 5  # epochs between the points of a learning curve
FROM_RESULT = (*oc.SCORES, "seconds", "train_seconds", "stretches")


class Grid:
    """The flags shared by a study's cells, and the folder that holds their results."""

    @staticmethod
    def parser(text: str, seeds: int = 1, defaults: oc.Defaults | None = None) -> flags.Parser:
        varied = {"method", "triplets", "lr", "schedule", "C"}
        parser = flags.Parser(text, flags.FIELDS - varied, seeds, defaults)
        add = parser.add_argument
        add("--only", default="", help="run only cells whose name or label has this regex")
        add("--minutes", type=float, default=math.inf, help="save, stop and report by this time")
        add("--report", action="store_true", help="train nothing")
        return parser

    def __init__(self, study: str, args: argparse.Namespace) -> None:
        if not args.minutes > 0:
            raise ValueError("--minutes must be positive")
        try:
            self.only = re.compile(args.only)
        except re.error as error:
            raise ValueError(f"--only is not a regular expression: {error}") from error
        self.study = study
        self.args = args
        self.out: Path = args.out
        self.file = self.out / f"{study}.jsonl"
        self.base = args.base
        self.config = oc.Config(**self.base)
        self.seeds = flags.seeds(args)

        self.rank = int(os.getenv("RANK", "0"))
        self.device = str(oc.find_device(self.config.device))
        if self.device == "cuda":  # torchrun's ranks may share one
            self.device += f":{int(os.getenv('LOCAL_RANK', '0')) % torch.cuda.device_count()}"
        seconds = 60 * args.minutes
        self.deadline = STARTED + seconds - min(20, seconds / 4)  # leaves time for the report
        self.out_of_time = False

        self.planned: dict[str, Cell] = {}
        self.tried: set[str] = set()
        self.read()
        # What this command's other ranks make from now on is not stale.
        self.earlier = {*self.known, *(folder.name for folder in self.out.glob("cells/*"))}

    # Cells and their records ----------------------------------------------------------------------

    def cell(self, method: str, label: str = "", **settings: Any) -> Cell:
        shared = self.base | {"dataset": self.config.dataset, "device": self.device}
        return Cell(oc.Config(method=method, **shared | settings), label)

    def repeats(self, cell: Cell) -> list[Cell]:
        return [cell.changed(seed=seed) for seed in self.seeds]

    @cached_property
    def data(self) -> oc.Images:
        """On the host. Only the cell that is running has a copy on the device."""
        data = oc.load_dataset(self.config)
        if len(data.test) == 0:
            raise ValueError("the grid needs labels; give class folders to --data")
        return data

    @cached_property
    def checksum(self) -> str:
        """Of the images; with --report and no --data, of those that the latest cell had."""
        if self.args.report and not self.config.data:
            return list(self.known.values())[-1]["data_checksum"] if self.known else ""
        return self.data.checksum

    def read(self) -> None:
        self.known = {record["cell"]: record for record in records.read(self.file)}
        self.names = {oc.digest(oc.identity(record)): name for name, record in self.known.items()}

    def name(self, cell: Cell) -> str:
        """The name that its record has, whichever release gave it, or else a new one."""
        identity = oc.identity(cell.describe(self.checksum))
        return self.names.get(oc.digest(identity)) or cell.name(self.checksum)

    def folder(self, cell: Cell) -> Path:
        return self.out / "cells" / self.name(cell)

    def record(self, cell: Cell) -> Record:
        return self.known.get(self.name(cell), {})

    def update(self, cell: Cell, **news: Any) -> None:
        description = cell.describe(self.checksum)
        line = records.new(description["config"], self.device, cell=self.name(cell), curve=[])
        line |= dict.fromkeys([*oc.SCORES, "seconds", "train_seconds"])
        line |= progress([])
        line |= self.record(cell)
        line |= description | cell.notes | news
        line["commit"] = records.commit()
        latest = line["stretches"][-1]
        line |= {key: latest[key] for key in ("versions", "hardware") if key in latest}
        records.put(self.file, line, key=lambda record: record["cell"])
        self.read()

    # Which cells to run ---------------------------------------------------------------------------

    def is_wanted(self, cell: Cell) -> bool:
        return bool(cell.rule or self.only.search(self.name(cell)) or self.only.search(cell.label))

    def require_match(self, cells: list[Cell]) -> None:
        names = []
        for cell in cells:
            names += [self.name(repeat) for repeat in self.repeats(cell)]
            names.append(cell.label)
        if not any(map(self.only.search, names)):
            starts = dict.fromkeys(name.partition("-seed")[0] for name in names if name)
            raise ValueError(f"--only matches no cell; their names start {'; '.join(starts)}")

    def require_fresh(self, cell: Cell) -> None:
        """Ask for --resume before reusing a cell that other code, or a user's rule, has made."""
        if self.config.resume or self.name(cell) not in self.earlier:
            return
        record = self.record(cell)
        stored = record if records.settled(record) else oc.stored_run(self.folder(cell))
        if stored and (cell.rule or not oc.made_by_this_file(stored)):
            maker = "a rule of yours" if cell.rule else "other code"
            raise ValueError(
                f"{str(self.out)!r} holds {self.name(cell)}, which {maker} made; "
                "add --resume, or choose another --out"
            )

    # Running them ---------------------------------------------------------------------------------

    def run(self, cells: list[Cell]) -> None:
        """Run the unfinished cells in order. Processes share them out, by a lock for each."""
        named = {self.name(cell): cell for cell in cells}
        self.planned |= named
        if self.args.report:
            return
        wanted = [cell for name, cell in named.items() if name not in self.tried]
        wanted = [cell for cell in wanted if self.is_wanted(cell)]
        for cell in wanted:
            self.require_fresh(cell)
        self.tried |= {self.name(cell) for cell in wanted}
        due = [cell for cell in wanted if not records.settled(self.record(cell))]
        if due and self.rank == 0:
            report.say("\n  ".join(["cells to run:", *map(self.name, due)]))
        try:
            taken = [cell for cell in due if not self.claim(cell, wait=False)]
            for cell in taken:
                self.claim(cell, wait=True)
        except (oc.Interrupted, oc.Busy):
            self.out_of_time = time.monotonic() >= self.deadline
            if not self.out_of_time:
                raise

    def claim(self, cell: Cell, wait: bool) -> bool:
        """Run a cell, unless another process has it."""
        time_left = self.deadline - time.monotonic()
        if time_left <= 0:
            raise oc.Interrupted
        lock = self.out / "cells" / f".{self.name(cell)}.lock"
        try:
            with oc.locked(lock, time_left if wait else 0):
                self.read()
                if not records.settled(self.record(cell)):
                    self.run_cell(cell)
        except oc.Busy:
            if wait:
                raise
            return False
        return True

    def run_cell(self, cell: Cell) -> None:
        # `require_fresh` has decided on --resume, since the grid's own hooks are not the user's.
        config = dataclasses.replace(cell.config, out=self.folder(cell), resume=True)
        try:
            self.update(cell, failure=None)
            steps = oc.steps_per_epoch(len(self.data.train), config)
            result = oc.run(
                config,
                rule=cell.rule,
                add_negatives=cell.hook,
                after_step=partial(self.watch, cell, self.name(cell), steps),
                images=self.data,
                deadline=self.deadline,
            )
            encoder = oc.load_encoder(config.folder).to(self.device)
            news = {key: result[key] for key in FROM_RESULT if key in result}
            news |= progress(result["history"])
            news |= geometry(encoder, self.data)
            if cell.measure:
                news |= cell.measure(encoder, self.data, config)
            self.update(cell, **news)
        except oc.Interrupted:
            self.note_interruption(cell)
            raise
        except oc.Diverged:
            self.update(cell, diverged=True)
        except Exception as error:  # one cell's failure must not cost the others
            report.say(f"{config.folder.name} failed: {error}")
            self.update(cell, failure=str(error).partition("\n")[0])
            if cell.rule:  # unless the user's rule is what the others are for
                raise

    def watch(self, cell: Cell, name: str, steps_per_epoch: int, step: oc.Step) -> bool:
        """Record each epoch as it ends, and a point of the learning curve now and then."""
        epoch, within = divmod(step.number, steps_per_epoch)
        if within == 0 and epoch % EVERY == 0 and epoch < cell.config.epochs:
            accuracy = oc.knn_accuracy(step.encoder.features, self.data)
            earlier = [point for point in self.known[name]["curve"] if point["epoch"] < epoch]
            self.update(cell, curve=[*earlier, {"epoch": epoch, "knn_accuracy": accuracy}])
        # After a kill, the record may also be ahead of the checkpoint.
        if len(step.history) != len(self.known[name]["loss"]):
            reached = {"steps": step.number, "probe_steps": 0}
            self.update(cell, **progress(step.history), reached=reached, stretches=step.stretches)
        return cell.give_up and self.known[name]["collapsed"]

    def note_interruption(self, cell: Cell) -> None:
        """Record how far the cell's checkpoint has come."""
        stored = oc.stored_run(self.folder(cell))
        if stored and "logs" in stored:
            news = progress(stored["history"])
            self.update(cell, **news, reached=oc.reached(stored), stretches=stored["stretches"])

    def finish(self, parts: Callable[[list[Record]], report.Parts]) -> None:
        """Write the report, and exit with an error if a cell has failed."""
        if self.rank:
            return
        self.read()
        found = [
            self.known[name] | cell.notes
            for name, cell in self.planned.items()
            if name in self.known
        ]
        done = sum(map(records.settled, found))
        about = (
            f"{done} of {len(self.planned)} planned cells are finished, on the images whose "
            f"checksum starts {self.checksum[:8]}. {report.hardware(found)}"
        )
        page = {"about": about, **parts(found)}
        failed = [f"{line['cell']}: {line['failure']}" for line in found if line.get("failure")]
        if failed:
            page["failed"] = "\n".join(["```", *failed, "```"])
        report.publish(self.out / self.study, page)
        if self.out_of_time:
            report.say("out of time; the same command carries on from here")
        if failed:
            sys.exit(f"error: {len(failed)} of the cells failed; the same command tries them again")
