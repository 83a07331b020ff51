"""A study's result file: JSON Lines, with a line for each run."""

import functools
import json
import math
import subprocess
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch

import ocsvm_contrastive as oc

type Record = dict[str, Any]
FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "results"


@functools.cache
def commit() -> str:
    """The commit of the running code, marked if that has been edited since."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    root = Path(oc.__file__).parent
    try:
        return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def new(config: dict[str, Any], device: str = "cpu", **scores: Any) -> Record:
    stretch = oc.stretch(torch.device(device), config.get("bfloat16", False))
    line = {
        "format_version": FORMAT_VERSION,
        "config": config,
        "commit": commit(),
        "versions": stretch["versions"],
        "hardware": stretch["hardware"],
        "stretches": [stretch],
        **scores,
    }
    return json.loads(json.dumps(line))  # as it will be read back


def read(path: Path) -> list[Record]:
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    try:
        found = [json.loads(line) for line in lines if line.strip()]
        newer = any(record["format_version"] > FORMAT_VERSION for record in found)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{str(path)!r} is damaged; restore it, or move it away") from error
    if newer:
        raise ValueError(f"{str(path)!r} is from a newer release; upgrade ocsvm_contrastive")
    return found


def write(path: Path, found: Iterable[Record]) -> None:
    with oc.replacing(path) as file:
        file.write("".join(json.dumps(record) + "\n" for record in found).encode())


def put(path: Path, record: Record, key: Callable[[Record], object] = oc.identity) -> None:
    """Add a line, in place of any with the same key. Processes may share the file."""
    own = key(record)
    with oc.locked(path.with_name(f".{path.name}.lock"), wait=math.inf):
        others = [line for line in read(path) if key(line) != own]
        write(path, [*others, record])


def put_timing(path: Path, record: Record) -> None:
    """The same settings on other hardware are another result, which stays."""
    put(path, record, key=lambda line: (oc.identity(line), line["hardware"]))


def reusable(path: Path, wanted: Record, resume: bool) -> Record | None:
    """The line of the wanted run, if the file has one. One that other code made needs --resume."""
    identity = oc.identity(wanted)
    for line in read(path):
        if oc.identity(line) == identity:
            if not (resume or oc.made_by_this_file(line)):
                raise ValueError(
                    f"{str(path)!r} holds runs that other code made; "
                    "add --resume, or choose another --out"
                )
            return line
    return None


def settled(record: Record) -> bool:
    """To diverge is a result too, which another try would only repeat."""
    return record.get("accuracy") is not None or record.get("diverged", False)


def has_sound_probe(record: Record) -> bool:
    """Before records named their code, the cached probe was a fit that might not converge."""
    last = record.get("stretches", [{}])[-1]
    return record["config"]["probe"] == "augmented" or last.get("code") is not None


def name_and_triplets(record: Record) -> tuple[str, int | str]:
    """What a list of runs calls this one. An untrained encoder has met no triplets."""
    config = record["config"]
    if config["method"] == "none":
        return "untrained", ""
    return config.get("label") or config["method"], config["triplets"]


def comparable(found: Iterable[Record], row: Collection[str], free: Collection[str]) -> list[Any]:
    """Tables, as (what its runs share, those runs).

    The settings in `row` name a row, and those in `free` may differ between rows. A row's runs
    differ in nothing but the seed.
    """
    tables: dict[str, tuple[dict[str, Any], list[Record]]] = {}
    firsts: dict[str, dict[str, Any]] = {}  # the first run of each row
    for record in found:
        own = dict(sorted(oc.identity(record).items()))
        shared = {name: value for name, value in own.items() if name not in {*row, *free, "seed"}}
        place = json.dumps([shared, [own.get(name) for name in row]])
        first = firsts.setdefault(place, own)
        # A run that differs from its row's first in a free setting starts another table.
        shared |= {name: own.get(name) for name in free if own.get(name) != first.get(name)}
        _, members = tables.setdefault(json.dumps(shared), (shared, []))
        members.append(record)
    return list(tables.values())


def where(found: Iterable[Record], **settings: Any) -> list[Record]:
    return [record for record in found if settings.items() <= record["config"].items()]


def grouped(found: Iterable[Record], *names: str) -> dict[Any, list[Record]]:
    """By the value of one setting, or the tuple of several, in order of appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in found:
        values = tuple(record["config"][name] for name in names)
        key = values if len(names) > 1 else values[0]
        groups.setdefault(key, []).append(record)
    return groups
