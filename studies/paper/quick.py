"""A first comparison on generated shapes: no training, DCL, the paper's SVM, and our two."""

import ocsvm_contrastive as oc
from studies import flags


def main(argv: list[str] | None = None) -> None:
    args = flags.Parser(__doc__).read(argv, "runs")
    rows = [["Method", "Triplets", "Probe, %", "kNN, %", "Seconds"], ["---"] * 5]
    for method in ("none", "dcl", "svm", "sparsemax", "anchor-svm"):
        config = oc.Config(
            **{"quick": True} | args.base | {"method": method, "exact": method == "svm"}
        )
        config.out = str(args.out / config.folder.name)
        result = oc.run(config)
        if not result["images"]["test"]:
            raise ValueError("the comparison needs labels; give class folders to --data")
        scores = (f"{result[key]:.1f}" for key in ("accuracy", "knn_accuracy", "seconds"))
        rows.append([method, "" if method == "none" else str(config.triplets), *scores])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))  # studies.report needs matplotlib


if __name__ == "__main__":
    flags.launch(main)
