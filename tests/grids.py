"""A tiny grid, for the tests of the tables and of the contest."""

from pathlib import Path

from toys import TINY, flags

from studies.grid import Grid

SMALL = flags(**TINY | {"size": 8, "epochs": 1, "fraction": 1 / 256, "probe_epochs": 1, "out": "g"})


FEW = [*SMALL, "--fraction", str(1 / 32)]


def grid_of(argv, study="paper"):
    return Grid(study, Grid.parser("").read(argv, "runs/{dataset}"))


def finished():
    return sorted(path.parent.name for path in Path("g/cells").glob("*/result.json"))
