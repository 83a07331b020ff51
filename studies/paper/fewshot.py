"""Is the SVM step at its best in few-shot fine-tuning, as the paper's conclusion guesses?

Each contestant trains the last stage of a pretrained ResNet-18 on a few images of each class.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.cells import ANCHOR_SVM
from studies.records import Record

NETWORK = "resnet18.a1_in1k"
RATES = (1e-4, 3e-4, 1e-3, 3e-3)  # Adam's
LENGTHS = (10, 20, 40, 80)  # steps
CLASSES = 10  # in a batch
EACH = 4  # images of each of those
HELD_OUT = 100  # images of each class at most, and never over a fifth of it
TUNING = -1  # the draw of labelled images that the trials have


def cross_entropy(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    """Of a cosine classifier, whose weights start at the class means."""
    return F.cross_entropy(10 * F.normalize(stage(x)) @ F.normalize(head).T, y)


def supcon(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    from pytorch_metric_learning.losses import SupConLoss  # here, as a report needs none

    return SupConLoss()(stage(x), y)


def sparsemax(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    return oc.contrastive_loss("sparsemax", stage(x), oc.label_triplets(y)) / len(y)


def svm(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    return oc.svm_loss(stage, x, oc.label_triplets(y, 100), 0.15)[0]


def anchor_svm(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    return oc.svm_loss(stage, x, oc.label_triplets(y), 1, **ANCHOR_SVM)[0]


LOSSES: dict[str, Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "supcon": supcon,
    "sparsemax": sparsemax,
    "svm": svm,
    "anchor-svm": anchor_svm,
}


def pretrained(device: str) -> Any:
    import timm  # here, as a report needs none

    try:
        net: Any = timm.create_model(NETWORK, pretrained=True, num_classes=0)
    except Exception as error:  # from the network, or the hub
        remedy = "check the connection, and any HF_HUB_* variables"
        raise ValueError(f"cannot download {NETWORK} ({error}); {remedy}") from error
    net.eval()  # BatchNorm keeps its statistics
    return net.to(device, memory_format=torch.channels_last)


def split(data: oc.Images, shots: int) -> tuple[Tensor, list[Tensor]]:
    """The training images that are held out, and for each class those that shots are drawn from."""
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    held_out = []
    pools = []
    for label, name in enumerate(data.classes):
        members = order[data.train_labels[order] == label]
        count = min(HELD_OUT, len(members) // 5)
        if count == 0 or len(members) - count < shots:
            raise ValueError(
                f"{name!r} has {len(members)} training images, too few to hold some out; "
                "add more, or lower --shots"
            )
        held_out.append(members[:count])
        pools.append(members[count:])
    return torch.cat(held_out), pools


class Task:
    """A data set as the frozen stages leave it, and the last stage as it was pretrained."""

    def __init__(self, data: oc.Images, shots: int, device: str) -> None:
        self.data = data
        self.device = device
        held_out, self.pools = split(data, shots)
        net = pretrained(device)
        self.mean = torch.tensor(net.pretrained_cfg["mean"])[:, None, None]
        self.std = torch.tensor(net.pretrained_cfg["std"])[:, None, None]
        self.frozen = nn.Sequential(*list(net.children())[:7])
        self.stage = nn.Sequential(net.layer4, net.global_pool)
        self.held_out = self.embed(data.train[held_out]), data.train_labels[held_out]
        self.test = self.embed(data.test), data.test_labels

    @torch.no_grad()
    def embed(self, images: Tensor) -> list[Tensor]:
        """The frozen stages' output, in batches that are kept on the host."""
        batches = ((batch / 255 - self.mean) / self.std for batch in images.split(100))
        return [self.frozen(batch.to(self.device)).cpu() for batch in batches]

    def draw(self, shots: int, seed: int) -> Tensor:
        """Labelled images and their mirror images, [2, classes, shots, ...]."""
        generator = torch.Generator().manual_seed(seed - TUNING)
        drawn = [
            pool[torch.randperm(len(pool), generator=generator)[:shots]] for pool in self.pools
        ]
        images = self.data.train[torch.cat(drawn)]
        x = torch.cat(self.embed(torch.cat([images, images.flip(3)])))
        return x.unflatten(0, (2, -1, shots)).to(self.device)


@torch.no_grad()
def features(stage: nn.Module, x: Tensor) -> Tensor:
    """[classes, shots, d], of unit length."""
    return torch.stack([F.normalize(stage(one_class)) for one_class in x[0]])


@torch.no_grad()
def accuracy(stage: nn.Module, x: Tensor, batches: list[Tensor], labels: Tensor) -> float:
    """The one classifier: the nearest class mean by cosine, once the shots' mean is subtracted."""
    shots = features(stage, x)
    centre = shots.mean((0, 1))
    means = F.normalize(F.normalize(shots - centre, dim=2).mean(1))
    z = torch.cat([F.normalize(stage(batch.to(x.device))) for batch in batches])
    predicted = ((z - centre) @ means.T).argmax(1).cpu()
    return 100 * float((predicted == labels).double().mean())


def draw_batch(x: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A few shots of a few classes, each mirrored at random, and their labels."""
    _, classes, shots = x.shape[:3]
    chosen = torch.randperm(classes, generator=generator)[:CLASSES]
    shot = torch.rand(len(chosen), shots, generator=generator).argsort(1)[:, :EACH]
    labels = chosen[:, None].expand_as(shot).flatten().to(x.device)
    mirrored = torch.randint(2, labels.shape, generator=generator)
    return x[mirrored, labels, shot.flatten()], labels


def train(task: Task, method: str, x: Tensor, lr: float, at: list[int]) -> Iterator[Any]:
    """The stage and the seconds so far, after each number of steps in `at`."""
    stage = copy.deepcopy(task.stage)
    head = nn.Parameter(features(stage, x).mean(1))
    optimiser = torch.optim.Adam([*stage.parameters(), head], lr, fused=True)
    generator = torch.Generator().manual_seed(0)  # so that every method gets the same batches
    torch.manual_seed(0)
    seconds = 0.0
    for step in range(at[-1] + 1):
        if step > 0:
            start = time.process_time()
            batch, labels = draw_batch(x, generator)
            optimiser.zero_grad()
            LOSSES[method](stage, batch, labels, head).backward()
            optimiser.step()
            seconds += time.process_time() - start
        if step in at:
            yield stage, seconds


def best(trials: list[Record]) -> tuple[float, int]:
    """The rate and length that did best on held-out images; of equals, the shortest."""
    tried = []
    for trial in trials:
        for steps, score in trial["held_out"].items():
            tried.append((score, -int(steps), trial["config"]["lr"]))
    _, minus_steps, lr = max(tried)
    return lr, -minus_steps


def paired(ours: list[Record], theirs: list[Record]) -> str:
    """The mean gain over the draws that both have, with its standard error."""
    others = {record["config"]["seed"]: record["accuracy"] for record in theirs}
    shared = [record for record in ours if record["config"]["seed"] in others]
    gains = [record["accuracy"] - others[record["config"]["seed"]] for record in shared]
    if ours is theirs or len(gains) < 2:
        return ""
    return f"{np.mean(gains):+.1f} ± {np.std(gains, ddof=1) / math.sqrt(len(gains)):.1f}"


def training(draws: list[Record]) -> list[str]:
    """The rate and length that were chosen, and the seconds that they take."""
    config = draws[0]["config"]
    if config["steps"] == 0:
        return ["", ""]
    choice = f"{config['lr']:g}, {config['steps']}"
    extreme_rate = config["lr"] in (config["rates"][0], config["rates"][-1])
    if extreme_rate or config["steps"] == config["lengths"][-1]:
        choice += " (at an edge)"
    return [choice, f"{np.mean([draw['seconds'] for draw in draws]):.0f}"]


def one_table(found: list[Record]) -> report.Parts:
    rows = []
    for shots, lines in sorted(records.grouped(found, "shots").items()):
        by_method = records.grouped([line for line in lines if "accuracy" in line], "method")
        for method in filter(by_method.get, ["frozen", *LOSSES]):
            draws = by_method[method]
            score = report.spread(draw["accuracy"] for draw in draws)
            gains = [paired(draws, by_method.get(other, [])) for other in ("frozen", "supcon")]
            rows.append([shots, method, score, *gains, *training(draws)])
    header = ["Shots", "Method", "Accuracy, %", "Less frozen", "Less SupCon", "Rate, steps"]
    return {"table": report.table([*header, "CPU seconds"], rows) + f"\n\n{report.hardware(found)}"}


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found, ("shots", "method", "lr", "steps"))


class Contest:
    """Runs a trial or a draw, unless the result file has it."""

    def __init__(self, args: argparse.Namespace) -> None:
        size = args.base["size"]
        self.device = str(oc.find_device(args.base.get("device", "auto")))
        data = oc.load_images(args.base["data"], size)
        if len(data.test) == 0:
            raise ValueError("fine-tuning needs labels; give class folders to --data")
        self.task = Task(data, max(args.shots), self.device)
        self.checksum = data.checksum
        self.path = args.out / "fewshot.jsonl"
        self.resume = args.base.get("resume", False)
        self.rates = sorted(args.rates)
        self.lengths = sorted(set(args.lengths))
        self.shared = {
            "network": NETWORK,
            "size": size,
            "rates": self.rates,
            "lengths": self.lengths,
        }

    def record(self, shots: int, method: str, seed: int, lr: float, steps: int) -> Record:
        """A trial is scored at each length on held-out images, and a draw on the test images."""
        config = {"shots": shots, "method": method, "seed": seed, "lr": lr, "steps": steps}
        line = records.new(config | self.shared, self.device, data_checksum=self.checksum)
        stored = records.reusable(self.path, line, self.resume)
        if stored:
            return stored
        x = self.task.draw(shots, seed)
        if seed == TUNING:
            stages = train(self.task, method, x, lr, self.lengths)
            line["held_out"] = {
                str(length): accuracy(stage, x, *self.task.held_out)
                for length, (stage, _) in zip(self.lengths, stages, strict=True)
            }
        else:
            stage, line["seconds"] = next(train(self.task, method, x, lr, [steps]))
            line["accuracy"] = accuracy(stage, x, *self.task.test)
        report.say(f"{config}: {line.get('accuracy') or line.get('held_out')}")
        records.put(self.path, line)
        return line


def main(argv: list[str] | None = None) -> None:
    takes = ["data", "size", "device", "resume"]
    parser = flags.Parser(__doc__, takes, seeds=5, defaults={"size": {"": 96}})
    add = parser.add_argument
    add("--shots", type=int, nargs="+", default=[4, 16], help="labelled images of each class")
    add("--rates", type=float, nargs="+", default=RATES, help=f"to try (default: {RATES})")
    add("--lengths", type=int, nargs="+", default=LENGTHS, help=f"to try (default: {LENGTHS})")
    args = parser.read(argv, "runs/fewshot")
    if not args.base.get("data") or min(args.shots) < 2 or min(*args.lengths, *args.rates) <= 0:
        raise ValueError("give class folders to --data, 2 or more --shots, and positive trials")
    contest = Contest(args)
    record = contest.record
    longest = contest.lengths[-1]
    found = []
    for shots in args.shots:
        found += [record(shots, "frozen", seed, 0, 0) for seed in range(args.seeds)]
        for method in LOSSES:
            trials = [record(shots, method, TUNING, lr, longest) for lr in contest.rates]
            found += [record(shots, method, seed, *best(trials)) for seed in range(args.seeds)]
    report.publish(args.out / "fewshot", parts(found))
