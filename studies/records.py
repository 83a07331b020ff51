"""A study's result file: JSON Lines, with a line for each run."""

import functools
import json
import subprocess
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import filelock
import torch

import ocsvm_contrastive as oc

Record = dict[str, Any]
FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "results"


@functools.cache
def commit() -> str:
    """The commit of the running code, marked if that has been edited since."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        root = Path(oc.__file__).parent
        return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def new(config: dict[str, Any], device: str = "cpu", **scores: Any) -> Record:
    about = {"commit": commit(), **oc.environment(torch.device(device))}
    line = {"format_version": FORMAT_VERSION, "config": config} | about | scores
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


def put(path: Path, record: Record, key: Callable[[Record], object]) -> None:
    """Add a line, in place of any with the same key. Processes may share the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        write(path, [*(line for line in read(path) if key(line) != key(record)), record])


def settled(record: Record) -> bool:
    """To diverge is a result too, which another try would only repeat."""
    return record.get("accuracy") is not None or record.get("diverged", False)


def identity(record: Record) -> dict[str, Any]:
    """All that decides a run: its settings, its images, and any code besides the module's."""
    images = {"images": record["data_checksum"][:8]} if "data_checksum" in record else {}
    return record["config"] | images | record.get("code", {})


def comparable(found: Iterable[Record], row: Collection[str], free: Collection[str]) -> list[Any]:
    """Tables, as (what its runs share, those runs).

    The settings in `row` name a row, and those in `free` may differ between rows. A row's runs
    differ in nothing but the seed.
    """
    tables: dict[str, tuple[dict[str, Any], list[Record]]] = {}
    firsts: dict[str, dict[str, Any]] = {}
    for record in found:
        own = dict(sorted(identity(record).items()))
        shared = {k: v for k, v in own.items() if k not in {*row, *free, "seed"}}
        first = firsts.setdefault(json.dumps([shared, [own.get(k) for k in row]]), own)
        shared |= {k: own.get(k) for k in free if own.get(k) != first.get(k)}
        tables.setdefault(json.dumps(shared), (shared, []))[1].append(record)
    return [*tables.values()]


def where(found: Iterable[Record], **settings: Any) -> list[Record]:
    return [record for record in found if settings.items() <= record["config"].items()]


def grouped(found: Iterable[Record], *names: str) -> dict[Any, list[Record]]:
    """By the value of one setting, or the tuple of several, in order of appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in found:
        key = tuple(record["config"][name] for name in names)
        groups.setdefault(key if len(names) > 1 else key[0], []).append(record)
    return groups
