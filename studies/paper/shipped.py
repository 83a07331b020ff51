"""Show the project's own results, to one who has none to report or no GPU for a full-size grid."""

import shlex
from collections.abc import Callable

from studies import records
from studies.grid import Grid
from studies.records import Record


def shown_instead(
    grid: Grid, tables: Callable[[list[Record]], object], command: list[str], cheapest: str
) -> bool:
    """Whether they were shown. `command` is reproduce.sh's for this grid."""
    config = grid.config
    no_gpu = grid.device == "cpu" and config.device == "auto"
    too_slow = no_gpu and config.width >= 32 and not grid.args.report
    nothing_to_report = grid.args.report and not grid.known
    if not (too_slow or nothing_to_report):
        return False

    shipped = records.read(records.SHIPPED / f"{grid.study}.jsonl")
    shipped = records.where(shipped, dataset=config.dataset)
    if shipped:
        print(f"These results ship with the project.\n\n{tables(shipped)}\n")
    if too_slow:
        print("Nothing was run: there is no GPU, and at full size an SVM takes days on a CPU.")
        print("Add --device cpu to run the cells anyway.")
    else:
        print(f"There are no runs of your own in {str(grid.out)!r}.")
    if config.data:
        command = [*command, "--data", str(config.data)]
    command = [*command, "--small", "--only", cheapest]
    print(f"The cheapest cell of your own:\n  bash reproduce.sh {shlex.join(command)}")
    return True
