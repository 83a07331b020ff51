"""Does training with the fast SVM step end where training with the exact one does? On shapes."""

import ocsvm_contrastive as oc
from studies import companion, report


def main(argv: list[str] | None = None) -> None:
    args, rows = companion.options(__doc__, argv), []
    for name, exact in (("fast", False), ("exact", True)):
        configs = [companion.small(args, False, exact=exact, seed=seed) for seed in args.seeds]
        accuracies = [oc.run(config)["accuracy"] for config in configs]
        rows.append([name, ", ".join(f"{a:.1f}" for a in accuracies), report.spread(accuracies)])
    print(report.table(["Step", "Accuracy by seed, %", "Mean"], rows))


if __name__ == "__main__":
    with oc._plain_errors():
        main()
