"""Time and peak memory of load_images, on folders of generated 32 px JPEGs."""

import argparse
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
from studies import report


def load(folder: Path) -> tuple[float, float]:
    os.environ["XDG_CACHE_HOME"] = str(folder.with_name("cache"))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    oc.load_images(folder)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - start, grown / (2**20 if sys.platform == "darwin" else 2**10)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[60_000, 600_000])
    jpeg, rows, context = io.BytesIO(), [], multiprocessing.get_context("forkserver")
    Image.effect_noise((32, 32), 30).convert("RGB").save(jpeg, "JPEG")
    for count in parser.parse_args(argv).counts:
        with tempfile.TemporaryDirectory() as scratch:
            classes = [Path(scratch, "images", str(label)) for label in range(10)]
            for folder in classes:
                folder.mkdir(parents=True)
            for i in range(count):
                (classes[i % 10] / f"{i}.jpg").write_bytes(jpeg.getvalue())
            row = [f"{count:,}", f"{count * 3072 / 2**20:.0f}"]
            for _ in ("first", "cached"):
                with ProcessPoolExecutor(1, context) as pool:
                    row += [f"{x:.0f}" for x in pool.submit(load, classes[0].parent).result()]
            rows.append(row)
    print(
        report.table(
            ["Images", "Pixels, MiB", "First, s", "Peak MiB", "Cached, s", "Peak MiB"], rows
        )
    )


if __name__ == "__main__":
    main()
