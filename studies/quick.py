"""A first comparison on generated shapes: the SVM the paper's way, DCL, and no training."""

from pathlib import Path
from typing import Any

import ocsvm_contrastive as oc
from studies import report


def main(argv: list[str] | None = None) -> None:
    given: dict[str, Any] = {"quick": True} | vars(oc._Parser(__doc__).parse_args(argv))
    out, rows = Path(given.pop("out", "runs")), []
    for method in ("none", "dcl", "svm"):
        given.update(method=method, exact=method == "svm")
        config = oc.Config(**given)
        config.out = str(out / config.folder.name)
        result = oc.run(config)
        oc._require(
            result["images"]["test"], "the comparison needs labels; give class folders to --data"
        )
        scores = (f"{result[key]:.1f}" for key in ("accuracy", "knn_accuracy", "seconds"))
        rows.append([method, "" if method == "none" else config.triplets, *scores])
    print(report.table(["Method", "Triplets", "Probe, %", "kNN, %", "Seconds"], rows))


if __name__ == "__main__":
    with oc._plain_errors():
        main()
