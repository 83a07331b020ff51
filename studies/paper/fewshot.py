"""Is the SVM step at its best in few-shot fine-tuning, as the paper's conclusion guesses?

Each contestant trains the last stage of a pretrained ResNet-18 on a few images of each class.
"""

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
RATES, LENGTHS = (1e-4, 3e-4, 1e-3, 3e-3), (10, 20, 40, 80)  # Adam's, and steps
CLASSES, EACH = 10, 4  # in a batch: that many classes, with that many images of each
HELD_OUT = 100  # images of each class at most, and never over a fifth of it
TUNING = -1  # the draw of labelled images that the trials have


def cross_entropy(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    """Of a cosine classifier, whose weights start at the class means."""
    return F.cross_entropy(10 * F.normalize(stage(x)) @ F.normalize(head).T, y)


def supcon(stage: nn.Module, x: Tensor, y: Tensor, head: Tensor) -> Tensor:
    from pytorch_metric_learning.losses import SupConLoss  # here, as a report needs none

    return SupConLoss()(stage(x), y)


OURS: dict[str, Any] = ANCHOR_SVM | {"C": 1}
LOSSES: dict[str, Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "supcon": supcon,
    "sparsemax": lambda stage, x, y, _: (
        oc.contrastive_loss("sparsemax", stage(x), oc.label_triplets(y)) / len(y)
    ),
    "svm": lambda stage, x, y, _: oc.svm_loss(stage, x, oc.label_triplets(y, 100), 0.15)[0],
    "anchor-svm": lambda stage, x, y, _: oc.svm_loss(stage, x, oc.label_triplets(y), **OURS)[0],
}


class Task:
    """A data set as the frozen stages leave it, and the last stage as it was pretrained."""

    def __init__(self, data: oc.Images, shots: int, device: str) -> None:
        import timm  # here, as a report needs none

        self.data, self.device = data, device
        random = torch.Generator().manual_seed(0)
        order = torch.randperm(len(data.train), generator=random)
        members = [order[data.train_labels[order] == c] for c in range(len(data.classes))]
        held = [own[: min(HELD_OUT, len(own) // 5)] for own in members]
        self.pools = [own[len(out) :] for own, out in zip(members, held, strict=True)]
        for name, out, pool in zip(data.classes, held, self.pools, strict=True):
            if not len(out) or len(pool) < shots:
                cause = f"{name!r} has {len(out) + len(pool)} training images"
                raise ValueError(f"{cause}, too few to hold some out; add more, or lower --shots")
        try:
            net: Any = timm.create_model(NETWORK, pretrained=True, num_classes=0)
        except Exception as error:  # from the network, or the hub
            cause = f"cannot download {NETWORK} ({error})"
            raise ValueError(f"{cause}; check the connection") from error
        net.eval().to(device, memory_format=torch.channels_last)  # BatchNorm keeps its statistics
        self.mean, self.std = (torch.tensor(net.pretrained_cfg[k]) for k in ("mean", "std"))
        self.frozen = nn.Sequential(*[*net.children()][:7])
        self.stage = nn.Sequential(net.layer4, net.global_pool)
        self.held_out = self.embed(data.train[torch.cat(held)]), data.train_labels[torch.cat(held)]
        self.test = self.embed(data.test), data.test_labels

    @torch.no_grad()
    def embed(self, images: Tensor) -> list[Tensor]:
        """The frozen stages' output, in batches that are kept on the host."""
        mean, std = self.mean[:, None, None], self.std[:, None, None]
        batches = ((batch / 255 - mean) / std for batch in images.split(100))
        return [self.frozen(batch.to(self.device)).cpu() for batch in batches]

    def draw(self, shots: int, seed: int) -> Tensor:
        """Labelled images and their mirror images, [2, classes, shots, ...]."""
        random = torch.Generator().manual_seed(seed - TUNING)
        index = [pool[torch.randperm(len(pool), generator=random)[:shots]] for pool in self.pools]
        images = self.data.train[torch.cat(index)]
        x = torch.cat(self.embed(torch.cat([images, images.flip(3)])))
        return x.unflatten(0, (2, -1, shots)).to(self.device)


@torch.no_grad()
def features(stage: nn.Module, x: Tensor) -> Tensor:
    """[classes, shots, d], of unit length."""
    return torch.stack([F.normalize(stage(own)) for own in x[0]])


@torch.no_grad()
def accuracy(stage: nn.Module, x: Tensor, batches: list[Tensor], labels: Tensor) -> float:
    """The one classifier: the nearest class mean by cosine, once the shots' mean is subtracted."""
    centre = (shots := features(stage, x)).mean((0, 1))
    means = F.normalize(F.normalize(shots - centre, dim=2).mean(1))
    z = torch.cat([F.normalize(stage(batch.to(x.device))) for batch in batches])
    return 100 * float((((z - centre) @ means.T).argmax(1).cpu() == labels).double().mean())


def train(task: Task, method: str, x: Tensor, lr: float, at: list[int]) -> Iterator[Any]:
    """The stage and the seconds so far, after each number of steps in `at`."""
    stage, (_, classes, shots) = copy.deepcopy(task.stage), x.shape[:3]
    head = nn.Parameter(features(stage, x).mean(1))
    optimiser, seconds = torch.optim.Adam([*stage.parameters(), head], lr, fused=True), 0.0
    random = torch.Generator().manual_seed(0)  # so that every method gets the same batches
    torch.manual_seed(0)
    for step in range(at[-1] + 1):
        if step:
            start, y = time.process_time(), torch.randperm(classes, generator=random)[:CLASSES]
            shot = torch.rand(len(y), shots, generator=random).argsort(1)[:, :EACH]
            y = y[:, None].expand_as(shot).flatten().to(x.device)
            batch = x[torch.randint(2, y.shape, generator=random), y, shot.flatten()]
            optimiser.zero_grad()
            LOSSES[method](stage, batch, y, head).backward()
            optimiser.step()
            seconds += time.process_time() - start
        if step in at:
            yield stage, seconds


def best(trials: list[Record]) -> tuple[float, int]:
    """The rate and length that did best on held-out images; of equals, the shortest."""
    tried = [(x, -int(n), r["config"]["lr"]) for r in trials for n, x in r["held_out"].items()]
    _, steps, lr = max(tried)
    return lr, -steps


def one_table(found: list[Record]) -> report.Parts:
    def paired(ours: dict[int, float], theirs: dict[int, float]) -> str:
        gains = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
        if ours is theirs or len(gains) < 2:
            return ""
        return f"{np.mean(gains):+.1f} ± {np.std(gains, ddof=1) / math.sqrt(len(gains)):.1f}"

    rows = []
    for shots, lines in sorted(records.grouped(found, "shots").items()):
        finals = records.grouped([r for r in lines if "accuracy" in r], "method")
        scores = {k: {r["config"]["seed"]: r["accuracy"] for r in rs} for k, rs in finals.items()}
        for method in filter(finals.get, ["frozen", *LOSSES]):
            c, seconds = finals[method][0]["config"], [r["seconds"] for r in finals[method]]
            edge = c["lr"] in (c["rates"][0], c["rates"][-1]) or c["steps"] == c["lengths"][-1]
            choice = f"{c['lr']:g}, {c['steps']}" + " (at an edge)" * edge
            gains = (paired(scores[method], scores.get(k, {})) for k in ("frozen", "supcon"))
            rows.append([shots, method, report.spread(scores[method].values()), *gains])
            rows[-1] += [choice, f"{np.mean(seconds):.0f}"] if c["steps"] else ["", ""]
    header = ["Shots", "Method", "Accuracy, %", "Less frozen", "Less SupCon", "Rate, steps"]
    return {"table": report.table([*header, "CPU seconds"], rows) + f"\n\n{report.hardware(found)}"}


def parts(found: list[Record]) -> report.Parts:
    return report.separately(one_table, found, ("shots", "method", "lr", "steps"))


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, ["data", "size", "device"], seeds=5)
    add = parser.add_argument
    add("--shots", type=int, nargs="+", default=[4, 16], help="labelled images of each class")
    add("--rates", type=float, nargs="+", default=RATES, help=f"to try (default: {RATES})")
    add("--lengths", type=int, nargs="+", default=LENGTHS, help=f"to try (default: {LENGTHS})")
    args = parser.read(argv, "runs/fewshot")
    if not args.base.get("data") or min(args.shots) < 2 or min(*args.lengths, *args.rates) <= 0:
        raise ValueError("give class folders to --data, 2 or more --shots, and positive trials")
    size, device = args.base.get("size", 96), str(oc.find_device(args.base.get("device", "auto")))
    if not len((data := oc.load_images(args.base["data"], size)).test):
        raise ValueError("fine-tuning needs labels; give class folders to --data")
    task, path = Task(data, max(args.shots), device), args.out / "fewshot.jsonl"
    search = {"rates": sorted(args.rates), "lengths": (lengths := sorted(set(args.lengths)))}
    about: dict[str, Any] = {"data_checksum": data.checksum, "code": oc.provenance()}

    def record(shots: int, method: str, seed: int, lr: float, steps: int) -> Record:
        """A trial, which is scored at each length, or a draw. One that is on file is not rerun."""
        config = {"shots": shots, "method": method, "seed": seed, "lr": lr, "steps": steps}
        new = records.new(config | {"network": NETWORK, "size": size} | search, device, **about)
        for line in records.read(path):
            if records.identity(line) == records.identity(new):
                return line
        x = task.draw(shots, seed)
        if seed == TUNING:
            runs = zip(lengths, train(task, method, x, lr, lengths), strict=True)
            new["held_out"] = {str(n): accuracy(stage, x, *task.held_out) for n, (stage, _) in runs}
        else:
            ((stage, new["seconds"]),) = train(task, method, x, lr, [steps])
            new["accuracy"] = accuracy(stage, x, *task.test)
        report.say(f"{config}: {new.get('accuracy') or new.get('held_out')}")
        records.put(path, new, records.identity)
        return new

    found = []
    for shots in args.shots:
        found += [record(shots, "frozen", seed, 0, 0) for seed in range(args.seeds)]
        for method in LOSSES:
            trials = [record(shots, method, TUNING, lr, lengths[-1]) for lr in search["rates"]]
            found += [record(shots, method, seed, *best(trials)) for seed in range(args.seeds)]
    report.publish(args.out / "fewshot", parts(found))
