"""A study's result file: JSON Lines, with a line for each run."""

import functools
import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import ocsvm_contrastive as oc

Record = dict[str, Any]
FORMAT_VERSION = 1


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
    about = {"commit": commit(), **oc._environment(torch.device(device))}
    return json.loads(
        json.dumps({"format_version": FORMAT_VERSION, "config": config} | about | scores)
    )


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
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text("".join(json.dumps(record) + "\n" for record in found), encoding="utf-8")
    partial.replace(path)


def where(found: Iterable[Record], **settings: Any) -> list[Record]:
    return [record for record in found if settings.items() <= record["config"].items()]


def grouped(found: Iterable[Record], *names: str) -> dict[Any, list[Record]]:
    """By the value of one setting, or the tuple of several, in order of appearance."""
    groups: dict[Any, list[Record]] = {}
    for record in found:
        key = tuple(record["config"][name] for name in names)
        groups.setdefault(key if len(names) > 1 else key[0], []).append(record)
    return groups
