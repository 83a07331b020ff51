"""Does training with the fast SVM step differ from the exact one by more than rounding does?"""

import numpy as np
import torch

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.companions import common
from studies.records import Record

NUDGED = "exact, rounded otherwise"
STEPS = ("exact", NUDGED, "fast")


def nudge(step: oc.Step) -> None:
    """After the first step, move every weight to the next floating-point number."""
    for w in step.encoder.parameters() if step.number == 1 else ():
        w.data.copy_(w.data.nextafter(torch.full_like(w, torch.inf)))


def parts(found: list[Record]) -> report.Parts:
    by_step = {
        k: [r["accuracy"] for r in seeds] for k, seeds in records.grouped(found, "step").items()
    }
    rows = []
    for step, accuracies in by_step.items():
        apart = np.abs(np.subtract(accuracies, by_step["exact"])).mean()
        listed = ", ".join(f"{a:.1f}" for a in accuracies)
        rows.append([step, listed, report.spread(accuracies), f"{apart:.1f}"])
    header = ["Step", "Accuracy by seed, %", "Mean", "Mean distance from exact"]
    return {"agreement": report.table(header, rows) + "\n\n" + report.hardware(found)}


def main(argv: list[str] | None = None) -> None:
    args, found = common.options(common.parser(__doc__), argv), []
    for seed in args.seeds:
        for step in STEPS:
            config = common.small(args, False, exact=step != "fast", seed=seed)
            nudged = step == NUDGED
            config.out = f"{config.out}{'-nudged' * nudged}"
            result = oc.run(config, after_step=nudge if nudged else None)
            found.append(records.new(config.settings | {"step": step}, accuracy=result["accuracy"]))
        records.write(args.out / "agreement.jsonl", found)
    report.publish(args.out / "agreement", parts(found))


if __name__ == "__main__":
    flags.launch(main)
