"""Time and peak memory of load_images, on folders of generated 32 px JPEGs."""

import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

import ocsvm_contrastive as oc
from studies import flags, records, report
from studies.records import Record


def load(folder: Path) -> tuple[float, float]:
    os.environ["XDG_CACHE_HOME"] = str(folder.with_name("cache"))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    oc.load_images(folder)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - start, grown / (2**20 if sys.platform == "darwin" else 2**10)


def parts(found: list[Record]) -> report.Parts:
    rows = []
    for r in found:
        count = r["config"]["images"]
        rows.append(
            [f"{count:,}", *(f"{x:.0f}" for x in (count * 3072 / 2**20, *r["first"], *r["cached"]))]
        )
    header = ["Images", "Pixels, MiB", "First, s", "Peak MiB", "Cached, s", "Peak MiB"]
    return {"loading": report.table(header, rows)}


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(__doc__, [])
    parser.add_argument("counts", type=int, nargs="*", default=[60_000, 600_000])
    args, jpeg, found = parser.read(argv, "runs/loading"), io.BytesIO(), []
    Image.effect_noise((32, 32), 30).convert("RGB").save(jpeg, "JPEG")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            classes = [Path(scratch, "images", str(label)) for label in range(10)]
            for folder in classes:
                folder.mkdir(parents=True)
            for i in range(count):
                (classes[i % 10] / f"{i}.jpg").write_bytes(jpeg.getvalue())
            found.append(records.new({"images": count}))
            for reading in ("first", "cached"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                    found[-1][reading] = pool.submit(load, classes[0].parent).result()
    records.write(args.out.with_suffix(".jsonl"), found)
    report.publish(args.out, parts(found))


if __name__ == "__main__":
    flags.launch(main)
