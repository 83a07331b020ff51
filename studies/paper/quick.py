"""The paper's comparison in miniature: a three-layer network on generated shapes."""

import math
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import ocsvm_contrastive as oc
from studies import flags, records
from studies.records import Record

SIZE = 16
BATCH = 16
TRIPLETS = 40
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
    n = None if method == "sparsemax" else TRIPLETS
    if method == "none":
        steps = 0
    config = oc.Config(method=method, triplets=n or "all", batch_size=BATCH, tol=0.3)
    torch.manual_seed(seed)
    model: Any = Small()
    optimiser = torch.optim.SGD(model.parameters(), lr, momentum=0.9)

    start = time.monotonic()
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        batch = torch.randperm(len(data.train))[:BATCH]
        views = oc.augment(data.train[batch.repeat(2)], SIZE)
        optimiser.zero_grad()
        oc.train_step(model, views, oc.sample_triplets(BATCH, n), config)
        optimiser.step()
    seconds = time.monotonic() - start

    settings = {"method": method, "triplets": config.triplets, "lr": lr, "steps": steps}
    scores: Any = oc.evaluate(model.features, data)
    return records.new(settings | {"seed": seed}, seconds=seconds, **scores)


def table(found: list[Record]) -> str:
    lines = [f"{'method':<10}{'triplets':>9}{'probe, %':>10}{'kNN, %':>8}{'seconds':>9}"]
    for seeds in records.grouped(found, "method").values():
        name, triplets = records.name_and_triplets(seeds[0])
        probe = statistics.mean(seed["accuracy"] for seed in seeds)
        knn = statistics.mean(seed["knn_accuracy"] for seed in seeds)
        seconds = statistics.mean(seed["seconds"] for seed in seeds)
        lines.append(f"{name:<10}{triplets:>9}{probe:>10.1f}{knn:>8.1f}{seconds:>9.0f}")
    return "\n".join([*lines, "", LESSON])


def parts(found: list[Record]) -> dict[str, Any]:
    ranges = []
    for seeds in records.grouped(found, "method").values():
        name, _ = records.name_and_triplets(seeds[0])
        scores = [seed["accuracy"] for seed in seeds]
        ranges.append(f"`{name}` {min(scores):.1f} to {max(scores):.1f}")
    count = len(records.grouped(found, "seed"))
    return {
        "output": f"```text\n{table(records.where(found, seed=0))}\n```",
        "seeds": f"Over {count} seeds the probe's accuracy is: {'; '.join(ranges)}.",
    }


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, ["seed"], seeds=1)
    parser.add_argument("--steps", type=flags.count, default=300, help="of each (default: 300)")
    args = parser.read(argv, "runs")
    data = oc.shapes(SIZE, 1024, 512)
    found = []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # quicker at this size, and the figures then ignore the core count
    try:
        for seed in flags.seeds(args):
            for method, lr in tqdm(RATES.items(), f"seed {seed}", leave=False, disable=None):
                found.append(train(method, lr, args.steps, seed, data))
    finally:
        torch.set_num_threads(threads)
    records.write(args.out / "quick.jsonl", found)
    print(table(found))
