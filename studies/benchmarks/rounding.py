"""How far bfloat16 and TF32 move a fresh encoder's step from float32's, for one and the same α."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks import common
from studies.records import Record


class TF32(TorchDispatchMode):
    """Rounds the inputs of each convolution to 10 bits, as a GPU does."""

    INPUTS = {torch.ops.aten.convolution.default: 2, torch.ops.aten.convolution_backward.default: 3}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = self.INPUTS.get(func, 0)
        rounded = [((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(x.dtype) for x in args[:count]]
        return func(*rounded, *args[count:], **kwargs or {})


def errors(config: oc.Config, images: Tensor) -> dict[str, float]:
    torch.manual_seed(config.seed)
    batch = torch.randperm(len(images))[: config.batch_size]
    views = oc.augment(images[batch.repeat(2)], config.size)
    triplets = oc.sample_triplets(config.batch_size, config.n)
    encoder = oc.new_encoder(config)
    _, solution = oc.svm_loss(encoder, views, triplets, config.C, tol=0.3)

    def step(rounding: Any, bfloat16: bool = False) -> Tensor:
        model = copy.deepcopy(encoder)
        with rounding:
            with torch.autocast("cpu", torch.bfloat16, bfloat16):
                z = model(views)
            oc.triplet_values(z, triplets).backward(solution.alpha)
        return common.flat_step(model)

    truth = step(contextlib.nullcontext())
    return {
        "bfloat16": common.relative_error(step(contextlib.nullcontext(), bfloat16=True), truth),
        "tf32": common.relative_error(step(TF32()), truth),
    }


def parts(found: list[Record]) -> report.Parts:
    lines = []
    for width, seeds in records.grouped(found, "width").items():
        percents = ([100 * seed[key] for seed in seeds] for key in ("bfloat16", "tf32"))
        lines.append([width, len(seeds), *(report.spread(values, 0) for values in percents)])
    return {"rounding": report.table(["Width", "Seeds", "bfloat16, %", "TF32, imitated, %"], lines)}


def main(argv: list[str] | None = None) -> None:
    takes = ["data", "small", "quick", "width", "seed"]
    parser = flags.Parser(__doc__, takes, seeds=1, defaults=common.DEFAULTS)
    args = parser.read(argv, "runs/benchmarks")
    data = oc.load_dataset(oc.Config(**args.base))
    path = args.out / "rounding.jsonl"
    for seed in flags.seeds(args):
        config = oc.Config(**args.base | {"seed": seed})
        found: Any = errors(config, data.train)
        records.put(path, records.new(config.settings, data_checksum=data.checksum, **found))
    report.publish(args.out / "rounding", parts(records.read(path)))
