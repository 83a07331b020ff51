"""What the benchmarks of the step share: a trained encoder, a clock, and a step as one vector."""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ocsvm_contrastive as oc
from studies import flags, report

DEFAULTS = {"dataset": {"": "shapes", "data": "cifar10"}}  # so that none needs a download


def add_encoder_flags(parser: flags.Parser) -> None:
    parser.add_argument(
        "--train-steps",
        type=flags.count_or_zero,
        default=200,
        help="of the paper's SVM, before any timing; 0 for a fresh encoder (default: 200)",
    )
    parser.add_argument("--encoder", help="a run's folder: time its encoder in place of that one")


def trained(config: oc.Config, images: Tensor, steps: int) -> oc.Encoder:
    """The encoder after that many steps of a run."""
    encoder = oc.new_encoder(config).to(images.device)
    if steps > config.epochs * oc.steps_per_epoch(len(images), config):
        raise ValueError(f"{steps} steps are longer than a whole run; ask for fewer")
    report.say(f"training {config.method} for {steps} steps")
    for _ in islice(oc.training_steps(encoder, images, config), steps):
        pass
    return encoder


def encoder_to_time(
    args: argparse.Namespace, config: oc.Config, images: Tensor
) -> tuple[oc.Encoder, str]:
    """The encoder that the flags ask for, and how it was trained."""
    if not args.encoder:
        name = f"{args.train_steps} steps of svm" if args.train_steps else "fresh"
        return trained(config, images, args.train_steps), name
    encoder = oc.load_encoder(args.encoder).to(images.device).train()
    stored = oc.stored_run(Path(args.encoder).expanduser()) or {}
    for name in ("width", "stem_stride"):
        theirs = stored.get("config", {}).get(name, getattr(config, name))
        if theirs != getattr(config, name):
            raise ValueError(
                f"that encoder has a {name} of {theirs}; give the same flags as its run"
            )
    if "history" not in stored:
        return encoder, "given"
    steps = oc.reached(stored)["steps"]
    return encoder, f"{steps} steps of {stored['config']['method']}"


def timed(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """Seconds, and what the work returns."""
    wait_for(device)
    start = time.perf_counter()
    result = work()
    wait_for(device)
    return time.perf_counter() - start, result


def wait_for(device: torch.device) -> float:
    """The seconds that the device takes to finish what it has been given."""
    start = time.perf_counter()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def flat_step(model: nn.Module) -> Tensor:
    """The Δ that a step has left in `.grad`."""
    return torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])


def relative_error(value: Tensor, truth: Tensor) -> float:
    return float((value.double() - truth.double()).norm() / truth.double().norm())


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU rounds its convolutions by default, by more than the errors that are measured here."""
    cudnn: Any = torch.backends.cudnn
    convolutions = cudnn.conv
    usual = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = usual
