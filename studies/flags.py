"""The one flag parser of the studies. Each takes some of the module's flags, and adds its own."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import ocsvm_contrastive as oc

FIELDS = {field.name for field in fields(oc.Config)}


class Parser(oc._Parser):
    """`takes` names the module's flags that the study obeys."""

    def __init__(self, text: str, takes: Collection[str] = FIELDS) -> None:
        self.unwanted = {"--" + name.replace("_", "-") for name in FIELDS - {*takes, "out"}}
        super().__init__(text)
        self.unwanted = set()  # a study may give such a flag a meaning of its own

    def add_argument(self, *names: Any, **options: Any) -> Any:
        if names[0] not in self.unwanted:
            return super().add_argument(*names, **options)

    def seeds(self, default: int) -> None:
        self.add_argument("--seeds", type=int, default=default, help=f"(default: {default})")

    def read(self, argv: list[str] | None, out: str) -> argparse.Namespace:
        """The study's own flags, `out` as a path, and the module's other flags as `base`."""
        given = vars(self.parse_args(argv))
        if given.get("seeds", 1) < 1:
            raise ValueError("--seeds must be 1 or more")
        base = {name: given.pop(name) for name in FIELDS & given.keys()}
        any_method: dict[str, Any] = base | {"method": "dcl"}
        folder = base.pop("out", None) or out.format(dataset=oc.Config(**any_method).dataset)
        return argparse.Namespace(**given, base=base, out=Path(folder).expanduser())


def launch(main: Callable[[], None]) -> None:
    with oc._plain_errors():
        main()
