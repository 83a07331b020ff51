"""The one flag parser of the studies. Each takes some of the module's flags, and adds its own."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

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
    """`takes` names the module's flags that the study obeys.

    `defaults` departs from the module's. Each case names a flag, or is "" for any command.
    The last that applies wins, and where none does the module's default stands.
    """

    def __init__(
        self,
        text: str,
        takes: Collection[str] = FIELDS,
        seeds: int = 0,
        defaults: oc.Defaults | None = None,
    ) -> None:
        self.own_defaults = defaults or {}
        shown = dict(oc.DEFAULTS)
        for name, cases in self.own_defaults.items():
            shown[name] = cases if "" in cases else shown[name] | cases
        super().__init__(text, {*takes, "out"}, shown)
        if seeds:
            self.add_argument("--seeds", type=count, default=seeds, help=f"(default: {seeds})")

    def with_own_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = {}
        for name, cases in self.own_defaults.items():
            for flag, value in cases.items():
                if not flag or given.get(flag):
                    defaults[name] = value
        return defaults | given

    def read(self, argv: list[str] | None, out: str | None) -> argparse.Namespace:
        """The study's own flags, `out` as a path, and the module's other flags as `base`."""
        given = self.with_own_defaults(vars(self.parse_args(argv)))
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
