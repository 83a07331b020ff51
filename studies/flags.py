"""The one flag parser of the studies. Each takes some of the module's flags, and adds its own."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

import ocsvm_contrastive as oc

FIELDS = {field.name for field in fields(oc.Config)}


class Parser(oc.Parser):
    """`takes` names the module's flags that the study obeys."""

    def __init__(self, text: str, takes: Collection[str] = FIELDS, seeds: int = 0) -> None:
        super().__init__(text, {*takes, "out"})
        if seeds:
            self.add_argument("--seeds", type=int, default=seeds, help=f"(default: {seeds})")

    def read(self, argv: list[str] | None, out: str) -> argparse.Namespace:
        """The study's own flags, `out` as a path, and the module's other flags as `base`."""
        given = vars(self.parse_args(argv))
        if given.get("seeds", 1) < 1:
            raise ValueError("--seeds must be 1 or more")
        base = {name: given.pop(name) for name in FIELDS & given.keys()}
        dataset = oc.Config(method="dcl", **base).dataset + "-small" * given.get("small", False)
        folder = base.pop("out", None) or out.format(dataset=dataset)
        return argparse.Namespace(**given, base=base, out=Path(folder).expanduser())
