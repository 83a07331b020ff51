"""What the paper prints in its Tables 2 and 3, and the settings of those cells."""

from typing import Any

METHODS = ("infonce", "dcl", "svm")
NAMES = {"infonce": "InfoNCE", "dcl": "DCL", "svm": "SVM"}
COLUMNS: list[Any] = [20, 40, 60, 80, 100, "all"]
PROTOCOL: dict[str, Any] = {"epochs": 50, "probe": "augmented"}
PAPER = {
    "cifar10": {
        "infonce": [28.56, 28.99, 23.46, 36.91, 36.92, 57.75],
        "dcl": [20.41, 24.82, 28.41, 34.35, 37.04, 64.58],
        "svm": [30.22, 34.62, 38.79, 45.13, 49.41],
    },
    "stl10": {
        "infonce": [27.48, 28.93, 35.58, 33.70, 35.09, 50.65],
        "dcl": [20.12, 19.90, 26.85, 31.89, 32.01, 59.45],
        "svm": [31.91, 42.70, 45.38, 44.17, 46.66],
    },
}


def cell(dataset: str, method: str, triplets: int | str) -> str:
    """The paper's figure, or a dash where it has none."""
    row = dict(zip(COLUMNS, PAPER.get(dataset, {}).get(method, []), strict=False))
    return f"{row[triplets]:.2f}" if triplets in row else "–"
