"""Time and peak memory of load_images, on folders of generated 32 px JPEGs."""

import io
import os
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.benchmarks.process import apart, peak_mib
from studies.records import Record


def load(folder: Path) -> tuple[float, float]:
    os.environ["XDG_CACHE_HOME"] = str(folder.with_name("cache"))
    cpu = torch.device("cpu")
    before = peak_mib(cpu)
    start = time.perf_counter()
    oc.load_images(folder)
    return time.perf_counter() - start, peak_mib(cpu) - before


def parts(found: list[Record]) -> report.Parts:
    rows = []
    for r in found:
        count = r["config"]["images"]
        figures = count * 3072 / 2**20, *r["first"], *r["cached"]
        rows.append([f"{count:,}", *(f"{x:.0f}" for x in figures)])
    header = ["Images", "Pixels, MiB", "First, s", "Peak MiB", "Cached, s", "Peak MiB"]
    return {"loading": report.table(header, rows)}


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, [])
    parser.add_argument("counts", type=flags.count, nargs="*", default=[60_000, 600_000])
    args = parser.read(argv, "runs/loading")
    found = []
    jpeg = io.BytesIO()
    Image.effect_noise((32, 32), 30).convert("RGB").save(jpeg, "JPEG")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            classes = [Path(scratch, "images", str(label)) for label in range(10)]
            for folder in classes:
                folder.mkdir(parents=True)
            for i in range(count):
                (classes[i % 10] / f"{i}.jpg").write_bytes(jpeg.getvalue())
            readings = {name: apart(load, classes[0].parent) for name in ("first", "cached")}
            found.append(records.new({"images": count}, **readings))
    records.write(args.out.with_suffix(".jsonl"), found)
    report.publish(args.out, parts(found))
