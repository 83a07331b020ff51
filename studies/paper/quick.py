"""The paper's comparison in miniature: a three-layer network on generated shapes."""

import math
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import ocsvm_contrastive as oc
from studies import flags, records
from studies.records import Record

SIZE, BATCH, TRIPLETS = 16, 16, 40
# The best of 0.003, 0.01, 0.03, 0.1 and 0.3 for each, in shorter runs on other seeds and shapes.
RATES = {"none": 0, "infonce": 0.03, "dcl": 0.003, "svm": 0.1, "sparsemax": 0.3}
LESSON = """\
A toy this easy shows that each rule for α learns, and what it costs. It cannot rank them.
Next, on real images: bash reproduce.sh cifar10"""


class Small(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for narrow, wide in ((3, 16), (16, 32)):
            self.body.extend([nn.Conv2d(narrow, wide, 3, 2), nn.BatchNorm2d(wide), nn.ReLU()])
        self.head = nn.Linear(32, 16)

    def features(self, images: Tensor) -> Tensor:
        return self.body(4 * images - 2).mean((2, 3))

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.head(self.features(images)))


def train(method: str, lr: float, steps: int, seed: int, data: oc.Images) -> Record:
    n, steps = None if method == "sparsemax" else TRIPLETS, steps * (method != "none")
    config = oc.Config(method=method, triplets=n or "all", batch_size=BATCH, tol=0.3)
    torch.manual_seed(seed)
    model: Any = Small()
    optimiser, start = torch.optim.SGD(model.parameters(), lr, 0.9), time.monotonic()
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        views = oc.augment(data.train[torch.randperm(len(data.train))[:BATCH].repeat(2)], SIZE)
        optimiser.zero_grad()
        oc.train_step(model, views, oc.sample_triplets(BATCH, n), config)
        optimiser.step()
    seconds = time.monotonic() - start
    settings = {"method": method, "triplets": config.triplets, "lr": lr, "steps": steps}
    scores: Any = oc.evaluate(model.features, data)
    return records.new(settings | {"seed": seed}, seconds=seconds, **scores)


def table(found: list[Record]) -> str:
    lines = [f"{'method':<10}{'triplets':>9}{'probe, %':>10}{'kNN, %':>8}{'seconds':>9}"]
    for method, seeds in records.grouped(found, "method").items():
        keys = "accuracy", "knn_accuracy", "seconds"
        means = (np.mean([r[key] for r in seeds]) for key in keys)
        row = ("untrained", "") if method == "none" else (method, seeds[0]["config"]["triplets"])
        lines.append("{:<10}{:>9}{:>10.1f}{:>8.1f}{:>9.0f}".format(*row, *means))
    return "\n".join([*lines, "", LESSON])


def parts(found: list[Record]) -> dict[str, Any]:
    by_method = records.grouped(found, "method").items()
    scores = {method: [r["accuracy"] for r in seeds] for method, seeds in by_method}
    ranges = "; ".join(f"`{k}` {min(x):.1f} to {max(x):.1f}" for k, x in scores.items())
    return {
        "output": f"```text\n{table(records.where(found, seed=0))}\n```",
        "seeds": f"Over {len(scores['none'])} seeds the probe's accuracy is: {ranges}.",
    }


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, ["seed"], seeds=1)
    parser.add_argument("--steps", type=int, default=300, help="of each method (default: 300)")
    args, data, found = parser.read(argv, "runs"), oc.shapes(SIZE, 1024, 512), []
    threads, first = torch.get_num_threads(), args.base.get("seed", 0)
    torch.set_num_threads(1)  # quicker at this size, and the figures then ignore the core count
    try:
        for seed in range(first, first + args.seeds):
            for method, lr in tqdm(RATES.items(), f"seed {seed}", leave=False, disable=None):
                found.append(train(method, lr, args.steps, seed, data))
    finally:
        torch.set_num_threads(threads)
    records.write(args.out / "quick.jsonl", found)
    print(table(found))
