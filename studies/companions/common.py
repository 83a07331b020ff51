"""What the three companion studies share: their flags, and small runs on toys and on images."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import ocsvm_contrastive as oc
from studies import flags, records, report


def options(text: str, argv: list[str] | None) -> argparse.Namespace:
    parser = flags.Parser(text, ["data"])
    parser.seeds(3)
    parser.add_argument("--tiny", action="store_true", help="a check of the code, on shapes")
    args = parser.read(argv, "runs/companions")
    args.seeds, args.data = range(args.seeds), args.base.get("data")
    return args


def conduct(
    study: str,
    args: argparse.Namespace,
    measure: Callable[[argparse.Namespace, int], dict[str, Any]],
    parts: Callable[[list[records.Record]], report.Parts],
) -> None:
    """Write a line for each seed as it ends, and then the report."""
    found = []
    for seed in args.seeds:
        found.append(records.new({"seed": seed, "tiny": args.tiny}, **measure(args, seed)))
        records.write(args.out / f"{study}.jsonl", found)
    report.publish(args.out / study, parts(found))


def small(args: argparse.Namespace, real: bool, **settings: Any) -> oc.Config:
    """A --quick run on the CPU: on CIFAR-10 if `real`, and otherwise on shapes."""
    if args.tiny:
        settings |= {"width": 2, "size": 8, "epochs": 1, "fraction": 1 / 32, "probe_epochs": 1}
    elif real:
        settings |= {"dataset": "cifar10", "data": args.data, "batch_size": 32, "epochs": 1}
        settings |= {"lr": 0.05, "probe_epochs": 10}
    config = oc.Config(quick=True, device="cpu", **settings)
    config.out = str(args.out / "runs" / config.folder.name)
    return config


def untrained(config: oc.Config) -> oc.Encoder:
    """The encoder that a run with these settings starts from."""
    return oc._new_encoder(config)


@torch.no_grad()
def embed_views(encoder: oc.Encoder, images: Tensor, count: int, strength: float = 1) -> Tensor:
    """[count × N, 128], in which row i is a view of image i mod N."""
    chunks = images.repeat(count, 1, 1, 1).split(500)
    return torch.cat([encoder.eval()(oc._augment(x, encoder.size, strength)) for x in chunks])


class Normalise(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return F.normalize(z)


def infonce(batch_size: int, n: int, tau: float) -> Callable[[nn.Module, Tensor], None]:
    """A backward pass of InfoNCE on n triplets, with ε scaled down as the negatives are.

    The batches are random, so one draw of triplets serves every step.
    """
    triplets, eps = oc.sample_triplets(batch_size, n), n / (2 * batch_size * (2 * batch_size - 2))

    def backward(model: nn.Module, views: Tensor) -> None:
        loss = oc.contrastive_loss("infonce", model(views), triplets, tau, eps)
        (loss / (len(views) * tau)).backward()

    return backward


def fit(
    model: nn.Module,
    views: Callable[[], Tensor],
    backward: Callable[[nn.Module, Tensor], object],
    steps: int,
    weight_decay: float = 0,
) -> nn.Module:
    """Train a toy network with Adam at 1e-3."""
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=weight_decay)
    for _ in trange(steps, leave=False, disable=None):
        optimiser.zero_grad()
        backward(model, views())
        optimiser.step()
    return model.requires_grad_(False)


def probe(z: Tensor, labels: Tensor) -> float:
    """Percent accuracy of the module's linear probe on the last fifth, fitted on the rest."""
    z, cut = (z - z.mean(0)) / z.std(0).clamp(min=1e-8), len(z) * 4 // 5
    predicted = oc._linear_probe(lambda i: z[i], labels[:cut], z[cut:], 0.1, epochs=20)
    return 100 * float((predicted == labels[cut:]).float().mean())
