"""The one flag parser of the studies. Each takes some of the module's flags, and adds its own."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

import ocsvm_contrastive as oc

FIELDS = {field.name for field in fields(oc.Config)}


def count(text: str) -> int:
    """The type of a flag that must be 1 or more."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"is {text}, but must be 1 or more")
    return int(text)


def count_or_zero(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"is {text}, but must not be negative")
    return int(text)


class Parser(oc.Parser):
    """`takes` names the module's flags that the study obeys."""

    def __init__(self, text: str, takes: Collection[str] = FIELDS, seeds: int = 0) -> None:
        super().__init__(text, {*takes, "out"})
        if seeds:
            self.add_argument("--seeds", type=count, default=seeds, help=f"(default: {seeds})")

    def read(self, argv: list[str] | None, out: str | None) -> argparse.Namespace:
        """The study's own flags, `out` as a path, and the module's other flags as `base`."""
        given = vars(self.parse_args(argv))
        base = {name: given.pop(name) for name in FIELDS & given.keys()}
        config = oc.Config(method="dcl", **base)  # which checks them
        if out:
            out = out.format(dataset=f"{config.dataset}-small" if config.small else config.dataset)
        out = base.pop("out", None) or out
        folder = Path(out).expanduser() if out else None
        return argparse.Namespace(**given, base=base, out=folder)


def seeds(args: argparse.Namespace) -> range:
    first = args.base.get("seed", 0)
    return range(first, first + args.seeds)
