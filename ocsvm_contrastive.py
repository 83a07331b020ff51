"""Deep Contrastive Learning Approximates Ensembles of One-Class SVMs with Neural Tangent Kernels.

    python ocsvm_contrastive.py --quick          # a small run on generated shapes, no download
    python ocsvm_contrastive.py                  # the paper's protocol: the SVM step on CIFAR-10
    python ocsvm_contrastive.py --method dcl     # a baseline
    python ocsvm_contrastive.py --data photos/   # your own images

A triplet (x, x⁺, x⁻) has the value f = ½(‖h(x⁺) − h(x)‖² − ‖h(x⁻) − h(x)‖²). Every method here
steps along Σ α_i ∇f_i, and they differ only in α: a contrastive loss has it in closed form
(Table 1), and the paper's method takes it from a one-class SVM over the ∇f_i (Eq. 7).

Each section uses only those above it: configuration, files, data, views, encoder, triplets and
losses, gradients and kernel, dual QP, SVM step, training, probe, runs, command line.
"""

import argparse
import contextlib
import hashlib
import json
import math
import numbers
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import time
import unicodedata
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import scipy.optimize
import torch
import torch.nn.functional as F
import torchvision
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torchvision.datasets import CIFAR10, STL10
from torchvision.models.resnet import BasicBlock

__version__ = "0.1.0"
__all__ = [
    "Config",
    "DualSolution",
    "coefficients",
    "contrastive_loss",
    "load_encoder",
    "load_images",
    "run",
    "sample_triplets",
    "solve_dual",
    "svm_backward",
    "triplet_gradients",
    "triplet_kernel",
    "triplet_values",
]

Array = NDArray[np.float64]
PathLike = str | os.PathLike[str]

# ==================================================================================================
# Configuration
# ==================================================================================================

FORMAT_VERSION = 1  # of checkpoint.pt, encoder.pt and result.json
MAX_BYTES = 16 * 2**30  # the most host memory given to decoded images, or to per-triplet gradients

LOSSES = (
    "infonce",
    "dcl",
    "mine",
    "soft-triplet",
    "tuplet",
    "triplet",
    "lifted",
    "modified-triplet",
    "triplet-contrastive",
)
METHODS = ("svm", *LOSSES, "uniform", "hardest", "none")
DEFAULT_EPS = {"infonce": 1.0, "soft-triplet": 0.2, "triplet": 0.2, "lifted": 0.2}
CHANNELS = {  # mean and standard deviation of red, green and blue
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "stl10": ((0.4406, 0.4273, 0.3858), (0.2312, 0.2265, 0.2237)),
    "shapes": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    "custom": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
}
QUICK = {
    "epochs": 2,
    "batch_size": 16,
    "width": 8,
    "stem_stride": 2,
    "lr": 0.02,
    "schedule": "cosine",
    "probe": "cached",
}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _require_feasible(n: int, C: float) -> None:
    _require(
        n * C >= 1 - 1e-12,
        f"the dual is infeasible: {n} weights of at most C = {C:g} cannot sum to 1 (it needs "
        f"nC >= 1); raise C to {1 / n:g} or more, or use more triplets",
    )


def _flag(default: Any, text: str, valid: str | tuple[str, ...] = "") -> Any:
    """A field of Config. `valid` lists its choices, or gives its range as in "(0, 1]"."""
    return field(default=default, metadata={"help": text, "valid": valid})


def _within(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    closed = (interval[0] == "[" and value == low) or (interval[-1] == "]" and value == high)
    return low < value < high or closed


@dataclass(kw_only=True)
class Config:
    """A run's settings, and the command line's flags. The defaults are the paper's protocol.

    A default that depends on other fields is filled in, and all are checked, on construction.
    """

    method: str = _flag("svm", "how the triplet weights alpha are chosen", METHODS)
    triplets: int | str = _flag(
        None, "triplets per batch, N or all (default: all for a loss, else 100, or 20 with --quick)"
    )
    dataset: str = _flag(
        None,
        "whose protocol to follow (default: cifar10; custom with --data; shapes with --quick)",
        tuple(CHANNELS),
    )
    data: PathLike | None = _flag(None, "a folder or archive of images (default: download them)")
    size: int = _flag(None, "side of a view in pixels (default: 32; 64 for stl10)", "[8, 1024]")
    fraction: float = _flag(
        None, "share of training images to pretrain on (default: 1; 0.25 for cifar10)", "(0, 1]"
    )
    holdout: float = _flag(0.0, "share of training images held out for validation", "[0, 1)")
    strength: float = _flag(1.0, "strength of the augmentations; 0 turns them off", "[0, 2.5]")
    width: int = _flag(None, "channels of the ResNet's first stage (default: 64)", "[1, inf)")
    stem_stride: int = _flag(None, "stride of the first convolution (default: 1)", "[1, inf)")
    centre: bool = _flag(False, "subtract the batch mean before normalising; not in the paper")
    epochs: int = _flag(None, "pretraining epochs (default: 50)", "[1, inf)")
    batch_size: int = _flag(None, "images per batch, two views of each (default: 64)", "[2, inf)")
    lr: float = _flag(None, "learning rate (default: 0.0075; 0.5 for infonce)", "[0, inf)")
    schedule: str = _flag(
        None, "learning-rate schedule (default: fixed; cosine for infonce)", ("fixed", "cosine")
    )
    momentum: float = _flag(0.9, "SGD momentum", "[0, 1)")
    weight_decay: float = _flag(1e-4, "SGD weight decay", "[0, inf)")
    C: float = _flag(0.15, "cap on each alpha, for svm and hardest; 1 is no cap", "(0, inf)")
    exact: bool = _flag(False, "solve the SVM the paper's way: per-triplet gradients and CVXOPT")
    tol: float = _flag(0.1, "bound on the fast SVM step's relative error", "(0, inf)")
    tau: float = _flag(0.07, "temperature of infonce, dcl and soft-triplet", "(0, inf)")
    eps: float = _flag(
        None, "epsilon of Table 1 (default: 1 for infonce; 0.2 as a margin)", "[0, inf)"
    )
    c: float = _flag(4.0, "slope of modified-triplet's sigmoid", "(0, inf)")
    probe: str = _flag(
        None,
        "the paper's probe, or a faster one on features computed once (default: augmented)",
        ("augmented", "cached"),
    )
    probe_epochs: int = _flag(50, "epochs of the linear probe", "[1, inf)")
    bfloat16: bool = _flag(False, "pretrain under bfloat16 autocast")
    seed: int = _flag(0, "seed of the weights, views and triplets", "[0, 4294967295]")
    device: str = _flag("auto", "cpu, cuda or cuda:N; auto takes CUDA where there is one")
    out: PathLike | None = _flag(None, "the run's folder (default: under runs/, by its settings)")
    quick: bool = _flag(False, "small defaults: " + ", ".join(f"{k} {v}" for k, v in QUICK.items()))

    def __post_init__(self) -> None:
        if self.dataset is None:
            self.dataset = "custom" if self.data else "shapes" if self.quick else "cifar10"
        defaults = {
            "triplets": "all" if self.method in LOSSES else 20 if self.quick else 100,
            "size": 64 if self.dataset == "stl10" else 32,
            "fraction": 0.25 if self.dataset == "cifar10" else 1.0,
            "width": 64,
            "stem_stride": 1,
            "epochs": 50,
            "batch_size": 64,
            "lr": 0.5 if self.method == "infonce" else 0.0075,
            "schedule": "cosine" if self.method == "infonce" else "fixed",
            "eps": DEFAULT_EPS.get(self.method, 0.0),
            "probe": "augmented",
        } | (QUICK if self.quick else {})
        for f in fields(self):
            value, valid = getattr(self, f.name), f.metadata["valid"]
            value = defaults.get(f.name, f.default) if value is None else value
            must = f"--{f.name.replace('_', '-')} is {value!r}, but must be"
            if isinstance(valid, tuple):
                _require(value in valid, f"{must} one of {', '.join(valid)}")
            elif valid:
                kind, noun = (numbers.Integral, "whole ") if f.type is int else (numbers.Real, "")
                fits = isinstance(value, kind) and _within(float(value), valid)
                _require(fits, f"{must} a {noun}number in {valid}")
            if f.type in (int, float, bool, str):  # plain values, so that checkpoints load safely
                value = f.type(value)  # type: ignore[arg-type]
            setattr(self, f.name, os.fspath(value) if isinstance(value, os.PathLike) else value)

        if self.triplets != "all":
            most = _count_triplets(self.batch_size)
            _require(
                str(self.triplets).isdecimal() and 1 <= int(self.triplets) <= most,
                f"--triplets is {self.triplets!r}, but must be 'all' or a number from 1 to {most}, "
                f"the triplets in a batch of {self.batch_size}",
            )
            self.triplets = int(self.triplets)
        if self.method in ("svm", "hardest"):
            _require_feasible(self.n, self.C)
        _require(self.data != "", "--data is empty; give a folder or archive of images")
        _require(self.data or self.dataset != "custom", "--dataset custom needs --data PATH")

    @property
    def n(self) -> int:
        """The number of triplets in a step."""
        return _count_triplets(self.batch_size) if self.triplets == "all" else int(self.triplets)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, given the images."""
        incidental = ("data", "device", "out", "quick")
        return {name: value for name, value in asdict(self).items() if name not in incidental}

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings less those at a constant default, so that a new field renames no folder."""
        return {k: v for k, v in self.settings.items() if v != getattr(Config, k)}

    @property
    def folder(self) -> Path:
        """Where the run is kept: `out`, or a name that no run with other settings has."""
        digest = _digest([self.chosen, self.data and os.path.abspath(self.data)])[:8]
        name = f"{self.dataset}-{self.method}-{self.triplets}-seed{self.seed}-{digest}"
        return Path(self.out or Path("runs", name)).expanduser()


def _count_triplets(batch_size: int) -> int:
    return 2 * batch_size * (2 * batch_size - 2)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# ==================================================================================================
# Files and messages
# ==================================================================================================


def _save(path: Path, content: dict[str, Any]) -> None:
    """Write JSON or tensors atomically: `path` holds the old content or the new, never a part."""
    content = {"format_version": FORMAT_VERSION, **content}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        raise OSError(
            f"cannot write {str(path)!r} ({error.__context__ or error}); earlier files are intact, "
            "so free some disk space or fix the permissions, and run the same command again"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path, *keys: str) -> dict[str, Any]:
    """Read what `_save` wrote, which must have `keys`, without running any code from the file."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch.load does not check its own checksums
                _require(archive.testzip() is None, "bad checksum")
            content = torch.load(path, map_location="cpu", weights_only=True)
        newer = content["format_version"] > FORMAT_VERSION
        _require(newer or all(key in content for key in keys), "incomplete")
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(
            f"{str(path)!r} is damaged, or was not written by this program; restore it from a "
            "copy, move it away, or choose another --out"
        ) from error
    _require(not newer, f"{str(path)!r} is from a newer release; upgrade ocsvm_contrastive")
    return content


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ocsvm_contrastive")


def _say(message: str) -> None:
    print(("\r\033[K" if sys.stderr.isatty() else "") + message, file=sys.stderr, flush=True)


def _some(names: Sequence[object]) -> str:
    """The first few names, quoted."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(repr(str(name)) for name in names[:5]) + more


def _progress(steps: range, label: str, later: int = 0) -> Iterator[int]:
    """Iterate under a bar whose time left includes `later` more steps. Logs get a line a minute."""
    start = shown = time.monotonic()
    terminal = sys.stderr.isatty()
    for done, step in enumerate(steps, 1):
        yield step
        if (now := time.monotonic()) - shown > (0.2 if terminal else 60):
            left = timedelta(seconds=round((now - start) / done * (len(steps) - done + later)))
            bar = f"{label} [{'#' * (20 * done // len(steps)):20}] {done}/{len(steps)}, {left} left"
            print(f"\r\033[K{bar}" if terminal else f"{bar}\n", end="", file=sys.stderr, flush=True)
            shown = now


# ==================================================================================================
# Data
# ==================================================================================================

OFFICIAL = {"cifar10": CIFAR10, "stl10": STL10}
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = {  # HEIC cannot be decoded, and is listed so that it is named rather than skipped
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")  # name prefixes
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # in order of preference

Tree = dict[Path, tuple[str, ...]]  # each file, with the folders above it, outermost first


@dataclass(frozen=True)
class Images:
    """A data set in memory. Without labels, `classes` and `test` are empty and labels are -1."""

    train: Tensor  # uint8 [N, 3, size, size]
    test: Tensor
    train_labels: Tensor  # int64 [N], indices into classes
    test_labels: Tensor
    classes: list[str]
    notes: list[str] = field(default_factory=list)  # what was assumed or left out while reading

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for tensor in (self.train, self.test, self.train_labels, self.test_labels):
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


def load_images(path: PathLike, size: int = 32) -> Images:
    """Read a folder, zip or tar of images, cropped to squares of `size` pixels. Cached on disk.

    It may hold train/ with test/ or val/, class folders alone, unlabelled images, or CIFAR-10 or
    STL-10 in their official layouts.
    """
    path = _existing(path)
    _require(isinstance(size, int) and size > 0, f"size is {size!r}, not a number of pixels")
    files: Tree = _walk(path) if path.is_dir() else {path: ()}
    stats = ((str(file), file.stat() if file.exists() else file.lstat()) for file in files)
    stamp = _digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
    cached = _cache() / f"images-{_digest([str(path), size, __version__])[:16]}.pt"
    try:
        entry = _load(cached, "stamp", "images")
        _require(entry["stamp"] == stamp, "the files have changed")
        images = Images(**entry["images"])
    except ValueError:
        _say(f"reading {str(path)!r}")
        images = _read_tree(files, path, size) if path.is_dir() else _read_archive(path, size)
        _save(cached, {"stamp": stamp, "images": vars(images)})
    for note in images.notes:
        _say(f"note: {note}")
    return images


def _existing(path: PathLike) -> Path:
    found = Path(path).expanduser().resolve()
    _require(found.exists(), f"{str(path)!r} does not exist; give a folder or archive of images")
    return found


def _walk(folder: Path, above: tuple[str, ...] = (), seen: tuple[Path, ...] = ()) -> Tree:
    """Every file under `folder` but system litter, in the same order on any file system."""
    tree: Tree = {}
    if (real := folder.resolve()) not in seen:  # links are followed, but not round a loop
        entries = [(unicodedata.normalize("NFC", entry.name), entry) for entry in folder.iterdir()]
        for name, entry in sorted(entries):
            if name.startswith(LITTER):
                continue
            if entry.is_dir():
                tree |= _walk(entry, (*above, name), (*seen, real))
            else:
                tree[entry] = above
    return tree


def _read_archive(path: Path, size: int) -> Images:
    _cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unpacked-", dir=_cache()) as scratch:
        room = shutil.disk_usage(scratch).free
        too_large = f"it would fill the disk of {str(_cache())!r}"
        try:
            if tarfile.is_tarfile(path):
                with tarfile.open(path) as tar:
                    _require(sum(m.size for m in tar) < room, too_large)
                    tar.extractall(scratch, filter="data")
                    tar.fileobj.seek(tar.offset)  # tarfile takes a cut between files for the end
                    _require(tar.fileobj.read(2**20).startswith(bytes(512)), "it is cut short")
            else:
                with zipfile.ZipFile(path) as zipped:
                    _require(sum(m.file_size for m in zipped.infolist()) < room, too_large)
                    for member in zipped.infolist():  # macOS writes UTF-8 without declaring it
                        with contextlib.suppress(UnicodeError):
                            member.filename = member.filename.encode("cp437").decode()
                        zipped.extract(member, scratch)
        except Exception as error:  # each compression library has errors of its own
            raise ValueError(
                f"cannot unpack {str(path)!r} ({error}); give a whole zip or tar, or a folder"
            ) from error
        return _read_tree(_walk(Path(scratch)), Path(scratch), size)


def _read_tree(files: Tree, root: Path, size: int) -> Images:
    folders = {folder.name: folder for folder in {file.parent for file in files}}
    official = {k: folders[v.base_folder] for k, v in OFFICIAL.items() if v.base_folder in folders}
    _require(len(official) < 2, "the folder holds CIFAR-10 and STL-10; choose one with --dataset")
    for name, folder in official.items():
        return _read_official(name, folder.parent, size)

    pictures = {file: up for file, up in files.items() if file.suffix.lower() in IMAGE_SUFFIXES}
    _require(pictures, f"found no images; give files ending in {' '.join(sorted(IMAGE_SUFFIXES))}")
    train, test, notes = _split(pictures)
    if unused := [f.relative_to(root) for f in files if f not in train and f not in test]:
        notes.append(f"left out, as not images or not in a class of a split: {_some(unused)}")
    classes = sorted(set(train.values()) - {""})
    unseen = sorted(set(test.values()) - set(classes))
    _require(not unseen, f"classes with no training images: {_some(unseen)}; add or rename them")
    if untested := sorted(set(classes) - set(test.values())):
        notes.append(f"classes with no test images: {_some(untested)}")

    order = [*train, *test]
    pixels, unreadable = _allocate(len(order), size), []
    for i in _progress(range(len(order)), "decoding"):
        try:
            with Image.open(order[i], formats=IMAGE_FORMATS) as image:
                pixels[i] = _decode(image, size)
        except Exception as error:  # each of Pillow's decoders has errors of its own
            unreadable.append(f"{order[i].relative_to(root)}: {error}".replace(f"{root}/", ""))
    _require(not unreadable, f"unreadable images: {_some(unreadable)}; convert or remove them")
    index = {name: i for i, name in enumerate(classes)}
    labels = torch.tensor([index.get(name, -1) for name in (train | test).values()])
    x, n = torch.from_numpy(pixels), len(train)
    return Images(x[:n], x[n:], labels[:n], labels[n:], classes, notes)


def _split(tree: Tree) -> tuple[dict[Path, str], dict[Path, str], list[str]]:
    """The class of each training and test image ("" without labels), and notes for the user."""

    def under(names: Sequence[str]) -> Tree:
        return {f: up[depth + 1 :] for f, up in tree.items() if top[f].casefold() in names}

    def classes(part: Tree, level: int) -> dict[Path, str]:
        return {file: up[level] for file, up in part.items() if len(up) > level}

    def wrappers(part: Tree) -> int:
        """How many folders wrap the images, leaving aside stray ones such as a preview."""
        level = 0
        while len(set(classes(part, level).values())) == 1:
            if 2 * len(classes(part, level)) <= len(part):
                break
            level += 1
        return level

    depth = wrappers(tree)
    top = dict.fromkeys(tree, "") | classes(tree, depth)
    training, tests = under(TRAIN_NAMES), [under([name]) for name in TEST_NAMES]
    if not (training and (any(tests) or classes(training, 0))):  # "train" can be a class, too
        training, tests = tree, []
    level = wrappers(training)
    train = classes(training, level)
    if 2 * len(train) <= len(training):
        return dict.fromkeys(training, ""), {}, ["no class folders: there will be no probe"]
    for part in tests:
        if test := classes(part, level):
            return train, test, []

    members: dict[str, list[Path]] = {}
    for file, name in train.items():
        members.setdefault(name, []).append(file)
    random, test = np.random.RandomState(0), {}
    for group in members.values():
        for i in sorted(random.permutation(len(group))[: (len(group) + 3) // 5]):
            test[group[i]] = train.pop(group[i])
    return train, test, ["no labelled test/ or val/: a fixed 20% of each class is the test set"]


def _allocate(count: int, size: int) -> NDArray[np.uint8]:
    _require(
        count * 3 * size**2 <= MAX_BYTES,
        f"{count} images of {size} px exceed the memory limit of {MAX_BYTES >> 30} GiB; "
        "lower --size or use fewer images",
    )
    return np.empty((count, 3, size, size), np.uint8)


def _decode(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """The upright central square in 8-bit RGB, [3, size, size]. Transparency becomes white."""
    image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a reduced scale
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        grey = np.asarray(image) / np.float32(1 if image.mode == "F" else 65535)
        _require(grey.min() >= 0 and grey.max() <= 1, "values are neither 16-bit nor in [0, 1]")
        image = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size))).transpose(2, 0, 1)


def _read_official(name: str, root: Path, size: int, download: bool = False) -> Images:
    """CIFAR-10 or STL-10 through torchvision, which verifies each file before it unpickles any."""
    source = OFFICIAL[name]
    if download and not (root / source.base_folder).exists():
        extra = " (its 2.8 GB of unlabelled images go unused)" if source is STL10 else ""
        _say(f"downloading {name}{extra} to {str(root)!r}")
    try:
        splits = (True, False) if source is CIFAR10 else ("train", "test")
        sets = [source(root, split, download=download) for split in splits]
    except Exception as error:  # from the network, the archive or a checksum
        raise ValueError(
            f"{name} is missing or damaged in {str(root)!r} ({type(error).__name__}); download "
            f"{source.url} by hand and give that file to --data"
        ) from error
    pixels, labels = [], []
    for part in sets:
        pixels.append(_allocate(len(part), size))
        for i, (image, _) in enumerate(part):
            pixels[-1][i] = _decode(image, size)
        labels.append(torch.tensor(part.targets if source is CIFAR10 else part.labels).long())
    train, test = map(torch.from_numpy, pixels)
    return Images(train, test, labels[0], labels[1], list(sets[0].classes))


def _shapes(size: int, train: int = 2048, test: int = 1024) -> Images:
    """Noisy wallpapers of one of four shapes, at a random scale, offset, angle and brightness."""
    random, count = np.random.RandomState(0), train + test
    pixels, labels = _allocate(count, size), torch.arange(count) % 4
    y, x = np.mgrid[:size, :size] / size
    for i in range(count):
        tiles, angle, du, dv, light = random.uniform([3, -0.2, 0, 0, 0.1], [4, 0.2, 1, 1, 0.5])
        u = np.abs((tiles * (x * np.cos(angle) - y * np.sin(angle)) + du) % 1 - 0.5)
        v = np.abs((tiles * (x * np.sin(angle) + y * np.cos(angle)) + dv) % 1 - 0.5)
        inside = {  # positive within the shape; (u, v) is the offset from the centre of a tile
            "disc": 0.3 - np.hypot(u, v),
            "cross": 0.1 - np.abs(u - v),
            "bar": 0.15 - v,
            "post": 0.15 - u,
        }
        ink = (0.5 + [*inside.values()][i % 4] * size / tiles).clip(0, 1)
        pixels[i] = 255 * (light + 0.4 * ink + 0.1 * random.randn(3, size, size)).clip(0, 1)
    images = torch.from_numpy(pixels)
    return Images(images[:train], images[train:], labels[:train], labels[train:], [*inside])


def _dataset(config: Config) -> Images:
    stored = config.size * 3 // 2 if config.dataset == "stl10" else config.size  # 64 is cut from 96
    source = OFFICIAL.get(config.dataset)
    if config.data:
        path = _existing(config.data)
        inner = path / source.base_folder if source else path  # as in a torchvision root
        return load_images(inner if inner.is_dir() else path, stored)
    if source:
        return _read_official(config.dataset, _cache(), stored, download=True)
    return _shapes(stored)


# ==================================================================================================
# Views
# ==================================================================================================


def _augment(images: Tensor, size: int, strength: float = 1.0) -> Tensor:
    """One random view of each image, uint8 [N, 3, S, S] -> [N, 3, size, size] in [0, 1].

    At strength 1: a crop of area 0.2–1, a flip, colour jitter (0.4, 0.4, 0.4, 0.1) in a random
    order with probability 0.8, and grey with probability 0.2. All are drawn per image.
    """
    x = _crop_and_flip(images, size, min_area=0.2**strength, flip=0.5 * min(strength, 1))
    u = torch.rand(len(x), 10, device=x.device)
    amounts = (2 * u[:, :4] - 1) * strength * (u[:, 4:5] < 0.8)
    x = _jitter(x, 1 + 0.4 * amounts[:, :3], 0.1 * amounts[:, 3], order=u[:, 5:9].argsort(1))
    return torch.where(u[:, 9].view(-1, 1, 1, 1) < 0.2 * strength, _grey(x), x)


def _crop_and_flip(images: Tensor, size: int, min_area: float, flip: float = 0.5) -> Tensor:
    x = _resized_crop(images / 255, _crop_boxes(images, min_area), size)
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < flip, x.flip(3), x)


def _crop_boxes(images: Tensor, min_area: float) -> Tensor:
    """(top, left, height, width) per square image: the first of ten draws that fits, else all."""
    side, u = images.shape[-1], torch.rand(3, len(images), 10, device=images.device)
    area = side**2 * (min_area + (1 - min_area) * u[0])
    aspect = (4 / 3) ** (2 * u[1] - 1)
    extents = torch.stack([area / aspect, area * aspect], 2).sqrt().round()  # [N, 10, 2]
    fits, first = ((extents >= 1) & (extents <= side)).all(2, keepdim=True).byte().max(1, True)
    extent = torch.where(fits > 0, extents.take_along_dim(first, 1), side)[:, 0]  # [N, 2]
    return torch.cat([(u[2, :, :2] * (side - extent + 1)).floor(), extent], 1)


def _resized_crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Antialiased bilinear resampling of each image's box, as one matrix per axis."""
    start, extent = boxes[:, :2, None, None], boxes[:, 2:, None, None]  # [N, 2, 1, 1]
    source = torch.arange(x.shape[-1], device=x.device) + 0.5 - start
    target = (torch.arange(size, device=x.device)[:, None] + 0.5) * extent / size
    weights = (1 - (source - target).abs() / (extent / size).clamp(min=1)).clamp(min=0)
    weights = weights * ((source > 0) & (source < extent))  # [N, 2, size, S]
    weights = weights / weights.sum(3, keepdim=True)
    return weights[:, :1] @ x @ weights[:, 1:].mT


def _jitter(x: Tensor, factors: Tensor, hue: Tensor, order: Tensor) -> Tensor:
    """Apply brightness, contrast and saturation (`factors`) and hue, in each image's `order`."""
    hue_slot = order.argmax(1)

    def blend(x: Tensor, slot: int, due: Tensor) -> Tensor:
        """The first three all blend x with something: black, its mean grey, or its grey."""
        op = order[:, slot, None].clamp(max=2)
        factor = torch.where(due[:, None], factors.gather(1, op), 1)[..., None, None]
        grey, op = _grey(x), op[..., None, None]
        other = grey.mean((2, 3), keepdim=True) * (op == 1) + grey * (op == 2)
        return torch.lerp(other, x, factor).clamp(0, 1)

    for slot in (0, 1, 2):
        x = blend(x, slot, slot < hue_slot)
    x = _shift_hue(x, hue)
    for slot in (1, 2, 3):
        x = blend(x, slot, slot > hue_slot)
    return x


def _shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    r, g, b = x.split(1, 1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    hue = torch.where(g == value, b - r + 2 * chroma, r - g + 4 * chroma)
    hue = torch.where(r == value, g - b, hue) / chroma.clamp(min=1e-12)  # in sixths of a turn
    k = hue + 6 * turns.view(-1, 1, 1, 1) + torch.arange(5, 0, -2, device=x.device)[:, None, None]
    return value - chroma * (2 - (k % 6 - 2).abs()).clamp(0, 1)


def _grey(x: Tensor) -> Tensor:
    return 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


# ==================================================================================================
# Encoder
# ==================================================================================================


class Encoder(nn.Module):
    """h: ResNet-18 for small images, a two-layer head, and a unit-norm output.

    It takes images [N, 3, H, W], as uint8 or as floats in [0, 1], and standardises them itself.
    `backbone` has torchvision's parameter names.
    """

    mean: Tensor
    std: Tensor
    running_centre: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.size, self.centre, width = config.size, config.centre, config.width
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, width, 3, config.stem_stride, 1, bias=False),
            bn1=nn.BatchNorm2d(width),
            relu=nn.ReLU(inplace=True),
            layer1=nn.Sequential(BasicBlock(width, width), BasicBlock(width, width)),
        )
        for stage in (2, 3, 4):
            narrow, width = width, 2 * width
            skip = nn.Sequential(nn.Conv2d(narrow, width, 1, 2, bias=False), nn.BatchNorm2d(width))
            blocks = BasicBlock(narrow, width, 2, skip), BasicBlock(width, width)
            layers[f"layer{stage}"] = nn.Sequential(*blocks)
        layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
        self.backbone = nn.Sequential(layers)
        for layer in self.backbone.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))
        mean, std = torch.tensor(CHANNELS[config.dataset]).view(2, 3, 1, 1)
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())
        self.register_buffer("running_centre", torch.zeros(128))
        # Channels-last is faster, but in it the CPU backward of a strided 1×1 convolution corrupts
        # memory when there are only a few channels (seen in torch 2.11 and 2.14).
        self.layout = torch.channels_last if config.width >= 16 else torch.contiguous_format
        self.to(memory_format=self.layout)

    def features(self, images: Tensor) -> Tensor:
        """The backbone's output, [N, 8 × width], which the probe sees."""
        x = ((images / 255 if images.dtype == torch.uint8 else images) - self.mean) / self.std
        return self.backbone(x.contiguous(memory_format=self.layout))

    def forward(self, images: Tensor) -> Tensor:
        z = self.head(self.features(images)).to(self.mean.dtype)  # out of any half precision
        if self.centre and self.training:
            self.running_centre.lerp_(z.detach().mean(0), 0.1)
            z = z - z.mean(0)
        elif self.centre:
            z = z - self.running_centre
        return F.normalize(z, dim=1)


# ==================================================================================================
# Triplets and losses (Section 3.1)
# ==================================================================================================


def sample_triplets(
    batch_size: int, n: int | None = None, *, device: torch.device | str | None = None
) -> Tensor:
    """n rows of (anchor, positive, negative), uniformly without replacement; all if n is None.

    They index 2B views, of which i and i + B come from one image. There are 2B(2B − 2) in all.
    """
    B, total = batch_size, _count_triplets(batch_size)
    _require(isinstance(B, numbers.Integral) and B >= 2, f"batch_size is {B!r}; use 2 or more")
    if n is None:
        index = torch.arange(total, device=device)
    else:
        fits = isinstance(n, numbers.Integral) and 1 <= n <= total
        _require(fits, f"n is {n!r}, but a batch of {B} has from 1 to {total} triplets")
        index = torch.randperm(total, device=device)[:n]
    anchor, rank = index // (2 * B - 2), index % (2 * B - 2)
    image = rank % (B - 1)
    negative = image + (image >= anchor % B) + B * (rank // (B - 1))  # skip the anchor's own image
    return torch.stack([anchor, (anchor + B) % (2 * B), negative], 1)


def triplet_values(z: Tensor, triplets: Tensor) -> Tensor:
    """f = ½(‖z⁺ − z‖² − ‖z⁻ − z‖²) for embeddings [m, d] and triplets [n, 3] -> [n].

    z is used as given. The result is float32 or wider, whatever the precision of z.
    """
    _require(isinstance(z, Tensor) and z.ndim == 2, "the embeddings must be one tensor [m, d]")
    triplets = _as_triplets(triplets, len(z)).to(z.device)
    dtype, (m, d) = torch.promote_types(z.dtype, torch.float32), z.shape
    z = z.double()  # f is a small difference of large terms, and TF32 and autocast spare float64
    if len(triplets) * d <= m * m:
        anchor, positive, negative = (z.index_select(0, i) for i in triplets.T)
        f = 0.5 * ((positive - anchor).square() - (negative - anchor).square()).sum(1)
    else:  # many triplets: look them up among the m² inner products
        z = z - z.detach().mean(0)
        half = (0.5 * z.square().sum(1) - z @ z.T).flatten()  # ½‖z_j − z_i‖² − ½‖z_i‖² at (i, j)
        a, p, n = triplets.T
        f = half.index_select(0, a * m + p) - half.index_select(0, a * m + n)
    return f.to(dtype)


def _as_triplets(triplets: Any, m: int) -> Tensor:
    t = torch.as_tensor(triplets)
    _require(
        t.ndim == 2 and t.shape[1] == 3 and len(t) and not t.is_floating_point(),
        f"triplets must be integers of shape [n, 3] with n >= 1, not {t.dtype} {list(t.shape)}",
    )
    if t.is_cpu:
        _require(int(t.min()) >= 0 and int(t.max()) < m, "triplets must index the views, from 0")
    else:  # reading the answer would make the host wait for the device
        torch._assert_async(((t >= 0) & (t < m)).all(), "triplets must index the views, from 0")
    return t.long()


def contrastive_loss(
    name: str,
    z: Tensor,
    triplets: Tensor,
    tau: float = 0.07,
    eps: float | None = None,
    c: float = 4.0,
) -> Tensor:
    """Σ_anchors φ(Σ_negatives ψ(f)), over the anchors that appear in `triplets`."""
    f = triplet_values(z, triplets)
    return _loss(name, f, torch.as_tensor(triplets, device=f.device)[:, 0], tau, eps, c)


def _loss(name: str, f: Tensor, anchors: Tensor, tau: float, eps: float | None, c: float) -> Tensor:
    tau, eps = _loss_parameters(name, tau, eps, c)
    log_sum, negatives = _per_anchor(f / tau, anchors)  # log Σ exp(f/τ)
    match name:
        case "infonce":  # φ = τ log(ε + x), ψ = exp(x/τ)
            terms = tau * _log_add(eps, log_sum) / negatives
        case "dcl" | "mine":  # φ = τ log x, ψ = exp(x/τ); MINE has τ = 1
            terms = tau * log_sum / negatives
        case "soft-triplet":  # φ = τ log(1 + x), ψ = exp(x/τ + ε)
            terms = tau * _log_add(1, log_sum + eps) / negatives
        case "tuplet":  # φ = log(1 + x), ψ = exp(x)
            terms = _log_add(1, log_sum) / negatives
        case "triplet":  # φ = x, ψ = max(x + ε, 0)
            terms = (f + eps).relu()
        case "lifted":  # φ = max(log x, 0)², ψ = exp(x + ε)
            terms = (log_sum + eps).relu().square() / negatives
        case "modified-triplet":  # φ = x, ψ = sigmoid(cx)
            terms = (c * f).sigmoid()
        case _:  # triplet-contrastive: φ = ψ = x
            terms = f
    return terms.sum()  # an anchor's φ is shared out among its triplets, so empty anchors add 0


def coefficients(
    name: str,
    f: Tensor,
    anchors: Tensor,
    tau: float = 0.07,
    eps: float | None = None,
    c: float = 4.0,
) -> Tensor:
    """Table 1: the α = φ′ψ′ for which the loss's gradient is Σ α_i ∇f_i (Eq. 1). [n] -> [n]"""
    tau, eps = _loss_parameters(name, tau, eps, c)
    f = torch.as_tensor(f)
    f = f.to(torch.promote_types(f.dtype, torch.float32))
    anchors = torch.as_tensor(anchors, device=f.device)
    _require(f.ndim == 1 and f.shape == anchors.shape, "f and anchors must both have shape [n]")
    log_sum, _ = _per_anchor(f / tau, anchors)
    match name:
        case "infonce":  # exp(f/τ) / (ε + Σ exp(f/τ))
            return (f / tau - _log_add(eps, log_sum)).exp()
        case "dcl" | "mine":  # exp(f/τ) / Σ exp(f/τ)
            return (f / tau - log_sum).exp()
        case "soft-triplet":  # exp(f/τ) / (exp(−ε) + Σ exp(f/τ))
            return (f / tau + eps - _log_add(1, log_sum + eps)).exp()
        case "tuplet":  # exp(f) / (1 + Σ exp(f))
            return (f - _log_add(1, log_sum)).exp()
        case "triplet":  # 1{f + ε > 0}
            return (f + eps > 0).to(f.dtype)
        case "lifted":  # 1{β > 0} 2β exp(f) / Σ exp(f), with β = log Σ exp(f + ε)
            return 2 * (log_sum + eps).relu() * (f - log_sum).exp()
        case "modified-triplet":  # c σ(cf) (1 − σ(cf))
            return c * (c * f).sigmoid() * (-c * f).sigmoid()
        case _:  # triplet-contrastive: constant
            return torch.ones_like(f)


def _loss_parameters(name: str, tau: float, eps: float | None, c: float) -> tuple[float, float]:
    """The loss's τ (1 if it has none) and ε."""
    _require(name in LOSSES, f"unknown loss {name!r}; choose from {', '.join(LOSSES)}")
    eps = DEFAULT_EPS.get(name, 0.0) if eps is None else eps
    _require(0 < tau < math.inf and 0 < c < math.inf, f"tau ({tau}) and c ({c}) must be positive")
    _require(math.isfinite(eps), f"eps is {eps}, but must be finite")
    _require(eps >= 0 or name != "infonce", f"eps is {eps}, but infonce needs eps >= 0")
    return (tau if name in ("infonce", "dcl", "soft-triplet") else 1.0), eps


def _per_anchor(x: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """For each triplet, log Σ exp(x) over the triplets of its anchor, and their number."""
    group = torch.searchsorted(anchors.sort().values, anchors.contiguous())  # labels below n

    def total(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, group, values).index_select(0, group)

    top = x.detach().scatter_reduce(0, group, x.detach(), "amax", include_self=False)[group]
    return top + total((x - top).exp()).log(), total(torch.ones_like(x))


def _log_add(constant: float, log_x: Tensor) -> Tensor:
    """log(constant + x), from log x."""
    return torch.logaddexp(log_x, torch.full_like(log_x, constant).log())


# ==================================================================================================
# Gradients and kernel (Definition 1)
# ==================================================================================================


class _NotFinite(ValueError):
    """NaN or infinity where numbers were needed. In training it means that the run diverged."""


class _NoForwardMode(Exception):
    """The model cannot give products with K, so its per-triplet gradients are needed."""


class _Linearisation:
    """One forward pass, and the Jacobian J = ∂f/∂ω at it (Eq. 5), whose rows are the ∇f_i.

    Train-mode BatchNorm couples the views, so each ∇f_i runs through the whole batch. Everything
    here shares that pass's batch statistics and dropout masks. The model's buffers advance once
    if `advance` is set, and otherwise stay as they are.
    """

    def __init__(self, model: nn.Module, views: Any, triplets: Tensor, advance: bool) -> None:
        self.model, self.views = model, views
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self.model = model.module  # a replay must not wait for the other ranks
        self.weights = [p for p in model.parameters() if p.requires_grad]
        _require(self.weights, "the model has no trainable parameters; unfreeze some")
        self.buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        stores: list[Any] = [s for m in model.modules() for s in (m._parameters, m._buffers)]
        self.slots = [(store, name, tensor) for store in stores for name, tensor in store.items()]
        self.gpus = list({p.device for p in self.weights if p.is_cuda})
        self.random = torch.get_rng_state(), [torch.cuda.get_rng_state(g) for g in self.gpus]
        self.first = _Shortcuts()
        with torch.enable_grad(), contextlib.nullcontext() if advance else self._stand_ins({}):
            with self.first, sdpa_kernel(SDPBackend.MATH):  # fused attention has no forward mode
                self.z = (model if advance else self.model)(views)
            self.f = triplet_values(self.z, triplets)
        _require(self.f.requires_grad, "the model's output does not depend on its parameters")
        self.triplets = torch.as_tensor(triplets).long()

    @contextlib.contextmanager
    def _stand_ins(self, weights: dict[Tensor, Tensor]) -> Iterator[None]:
        """Lend the model stand-ins for `weights`, and copies of the buffers that it first had.

        torch.func.functional_call would leave its stand-ins in a layer that is registered twice.
        """
        stand_ins = weights | {buffer: first.clone() for buffer, first in self.buffers.items()}
        own = [store[name] for store, name, _ in self.slots]
        try:
            for store, name, tensor in self.slots:
                store[name] = stand_ins.get(tensor, tensor)
            yield
        finally:
            for (store, name, _), tensor in zip(self.slots, own, strict=True):
                store[name] = tensor

    def pull(self, v: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The gradient of v·f with respect to `inputs`: one backward pass."""
        # Stand-ins, because gradient checkpointing runs layers again during a backward pass.
        with torch.autocast(self.f.device.type, enabled=False), self._stand_ins({}):
            return torch.autograd.grad(self.f, inputs, v, retain_graph=True, materialize_grads=True)

    def gradients(self) -> Tensor:
        """J, [n, p]. Rows are filled one at a time, so it needs little memory beyond its own."""
        weights, n = self.weights, len(self.f)
        _require_room(n, weights, self.f.device)
        J = self.f.new_empty(n, sum(p.numel() for p in weights))
        for i in range(n):
            one = (torch.arange(n, device=J.device) == i).to(J.dtype)
            torch.cat([g.flatten() for g in self.pull(one, weights)], out=J[i])
        return J

    def product(self, v: Tensor) -> Tensor:
        """Kv = J(Jᵀv), by a backward pass and a forward-mode replay of the forward pass."""
        dz, *step = self.pull(v, [self.z, *self.weights])
        with torch.random.fork_rng(self.gpus), torch.no_grad(), forward_ad.dual_level():
            torch.set_rng_state(self.random[0])
            for gpu, state in zip(self.gpus, self.random[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            with warnings.catch_warnings(action="ignore"):  # torch's set-up warns of its own JIT
                duals = map(forward_ad.make_dual, self.weights, step)
                stand_ins = self._stand_ins(dict(zip(self.weights, duals, strict=True)))
            try:
                with stand_ins, _Shortcuts(replay=self.first), sdpa_kernel(SDPBackend.MATH):
                    z = self.model(self.views)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # most often a layer with no forward-mode rule
                raise _NoForwardMode(str(error).partition("\n")[0]) from error
            Kv = _tangent(triplet_values(z, self.triplets))
            z, z_dot = forward_ad.unpack_dual(z)
        if Kv is None or z_dot is None:
            raise _NoForwardMode("its output carries no forward-mode derivative")
        # The replay must be the same function, with the same derivative: v·Kv = ‖Jᵀv‖². A model
        # that draws from NumPy, say, or reuses its weights under no_grad, would give a wrong K.
        square = torch.nn.utils.get_total_norm(step).square()
        drifted = (z - self.z.detach()).norm() > 0.02 * z.norm()
        if drifted | (((v * Kv).sum() - square).abs() > 0.02 * dz.norm() * z_dot.norm()):
            raise _NoForwardMode("a second forward pass does not agree with the first")
        return Kv


class _Shortcuts(TorchFunctionMode):
    """Quicker forward-mode rules for two layers. All others use torch's own.

    Without `replay` it only records each convolution, whose tensors autograd mostly keeps anyway.
    """

    def __init__(self, replay: "_Shortcuts | None" = None) -> None:
        self.recorded: list[tuple[Tensor, Tensor, tuple[int, int]]] = []
        self.replay = replay and iter(replay.recorded)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) == 7:  # as nn.Conv2d calls it
            return self.convolution(*args)
        if func is F.batch_norm and self.replay and kwargs["training"]:
            return self.batch_norm(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return func(*args, **kwargs)

    def convolution(self, x: Tensor, w: Tensor, b: Tensor | None, *shape: Any) -> Tensor:
        """Reuse the first pass's output, so that a replay takes two convolutions and not three."""
        if not self.replay:
            y = F.conv2d(x, w, b, *shape)
            self.recorded.append((x.detach(), y.detach(), (x._version, y._version)))
            return y
        first_x, y, versions = next(self.replay)
        x_dot, w_dot, b_dot = map(_tangent, (x, w, b))
        if w_dot is None or versions != (first_x._version, y._version):  # frozen, or overwritten
            return F.conv2d(x, w, b, *shape)
        y_dot = F.conv2d(first_x, w_dot, b_dot, *shape)
        if x_dot is not None:
            y_dot += F.conv2d(x_dot, forward_ad.unpack_dual(w).primal, None, *shape)
        return forward_ad.make_dual(y, y_dot)

    def batch_norm(self, x: Tensor, w: Tensor | None, b: Tensor | None, eps: float) -> Tensor:
        """BatchNorm's Jacobian in x is symmetric, so its fused backward is its forward rule too."""
        x_dot, w_dot, b_dot = map(_tangent, (x, w, b))
        if x_dot is None or w_dot is None or b_dot is None:
            return torch.native_batch_norm(x, w, b, None, None, True, 0, eps)[0]
        x, w, b = (forward_ad.unpack_dual(t).primal for t in (x, w, b))
        y, mean, inverse_std = torch.native_batch_norm(x, w, b, None, None, True, 0, eps)
        y_dot, _, _ = torch.ops.aten.native_batch_norm_backward(
            x_dot, x, w, None, None, mean, inverse_std, True, eps, [True, False, False]
        )
        slope, channels = w_dot * inverse_std, (-1, *[1] * (x.ndim - 2))
        y_dot.addcmul_(x, slope.view(channels)).add_((b_dot - mean * slope).view(channels))
        return forward_ad.make_dual(y, y_dot)


def _tangent(x: Tensor | None) -> Tensor | None:
    return None if x is None else forward_ad.unpack_dual(x).tangent


def _require_room(n: int, weights: Sequence[Tensor], device: torch.device) -> None:
    need = n * sum(p.nbytes for p in weights) + 80 * n * n  # J, then K and the solver's copies
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else MAX_BYTES
    _require(
        need <= room,
        f"exact gradients of {n} triplets need {need / 2**30:.0f} GiB, over the limit of "
        f"{room / 2**30:.0f} GiB; use fewer triplets, or the fast step (no --exact)",
    )


def _gram(J: Tensor) -> Tensor:
    """JJᵀ, summed in float64 over chunks of columns."""
    K = J.new_zeros(len(J), len(J), dtype=torch.float64)
    for chunk in J.split(max(1, 2**23 // len(J)), dim=1):
        chunk = chunk.double()
        K += chunk @ chunk.T
    return K


def triplet_gradients(model: nn.Module, views: Any, triplets: Tensor) -> Tensor:
    """Each ∇f_i over the trainable parameters, [n, p]. Buffers and `.grad` are left untouched."""
    return _Linearisation(model, views, triplets, advance=False).gradients()


def triplet_kernel(model: nn.Module, views: Any, triplets: Tensor) -> Tensor:
    """Eq. 13: K_ij = ∇f_i · ∇f_j, [n, n]. Buffers and `.grad` are left untouched."""
    J = triplet_gradients(model, views, triplets)
    return _gram(J).to(J.dtype)


# ==================================================================================================
# Dual QP (Eq. 7):  max α·f − ½αᵀKα  subject to  0 ≤ α ≤ C and Σα = 1
# ==================================================================================================


@dataclass(frozen=True)
class DualSolution:
    """A feasible α with its certificate: Δ = Σ α_i ∇f_i obeys ‖Δ − Δ*‖² ≤ gap."""

    alpha: Tensor
    f: Tensor
    rho: float  # the best ρ of Eq. 6 for this Δ; the smallest, where several are as good
    gap: float  # Eq. 6's value minus Eq. 7's
    solver: str  # "cvxopt", "scipy" or "matrix-free"
    step_norm: float = math.nan  # ‖Δ‖
    products: int = 0  # with K, by the matrix-free solver


def solve_dual(
    K: Tensor | ArrayLike, f: Tensor | ArrayLike, C: float, solver: str = "auto"
) -> DualSolution:
    """Solve Eq. 7 in float64, by CVXOPT or scipy ("auto" tries them in that order).

    An answer is returned only if its gap certifies it. Otherwise, and unless nC ≥ 1 and K is
    symmetric and positive semidefinite up to rounding, this raises ValueError.
    """
    solvers = {"cvxopt": _solve_cvxopt, "scipy": _solve_scipy}
    _require(solver in ("auto", *solvers), f"unknown solver {solver!r}; use auto, cvxopt or scipy")
    device = next((x.device for x in (f, K) if isinstance(x, Tensor)), torch.device("cpu"))
    K, f = _to_host(K, "K"), _to_host(f, "f")
    fits = f.ndim == 1 and len(f) and K.shape == (len(f), len(f))
    _require(fits, f"K must be [n, n] and f [n] with n >= 1, not {K.shape} and {f.shape}")
    _require_feasible(len(f), C)
    C = min(float(C), 1.0)
    K_unit, f_unit = _rescale(K, f, C)
    failures = []
    for name in solvers if solver == "auto" else [solver]:
        try:
            alpha = _polish(solvers[name](K_unit, f_unit, C), K_unit, f_unit, C)
            gap = _gap(alpha, f_unit - K_unit @ alpha, C)
            _require(gap <= 1e-8, f"a relative gap of {gap:.1e} remains")
            return _solution(alpha, K @ alpha, f, C, name, device)
        except Exception as error:  # however a solver fails, the next may succeed
            failures.append(f"{name}: {error}")
    raise ValueError(f"no certified solution of the dual ({'; '.join(failures)}); try solver=auto")


def _to_host(x: Tensor | ArrayLike, name: str) -> Array:
    array = np.array(x.detach().double().cpu().numpy() if isinstance(x, Tensor) else x, np.float64)
    if not np.isfinite(array).all():
        raise _NotFinite(f"{name} is not finite: it holds NaN or infinity; check what produced it")
    return array


def _rescale(K: Array, f: Array, C: float) -> tuple[Array, Array]:
    """An equivalent problem with |K| ≤ 1 and |f| ≤ 4, since the solvers' tolerances are absolute.

    A shift of f, or a factor common to K and f, changes nothing. Nor does the clip: |Kα| ≤ 1, so
    an f more than 2 from the pivot has its α on a bound. Without it a wide f would drown K.
    """
    scale, f = np.abs(K).max(), f - _pivot(f, C)
    if scale == 0:
        return K, np.sign(f)
    K = K / scale
    _require(np.abs(K - K.T).max() <= 1e-4, "K is not symmetric; pass a Gram matrix")
    values, vectors = np.linalg.eigh((K + K.T) / 2)
    _require(values[0] >= -1e-5 * values[-1], "K is not positive semidefinite; pass a Gram matrix")
    return (vectors * values.clip(min=0)) @ vectors.T, f.clip(-4 * scale, 4 * scale) / scale


def _solve_cvxopt(K: Array, f: Array, C: float) -> Array:
    from cvxopt import matrix, solvers, spmatrix  # here, so that scipy can stand in without it

    n = len(f)
    box = spmatrix([-1.0] * n + [1.0] * n, range(2 * n), [*range(n)] * 2)
    bounds, ones = matrix([0.0] * n + [C] * n), matrix(1.0, (1, n))
    options = {"show_progress": False, "abstol": 1e-12, "reltol": 1e-12, "feastol": 1e-10}
    answer = solvers.qp(matrix(K), matrix(-f), box, bounds, ones, matrix(1.0), options=options)
    _require(answer["status"] == "optimal", f"status {answer['status']}")
    return np.array(answer["x"]).ravel()


def _solve_scipy(K: Array, f: Array, C: float) -> Array:
    return scipy.optimize.minimize(
        lambda alpha: (0.5 * alpha @ K @ alpha - alpha @ f, K @ alpha - f),
        np.full(len(f), 1 / len(f)),
        jac=True,
        method="SLSQP",
        bounds=[(0, C)] * len(f),
        constraints=scipy.optimize.LinearConstraint(np.ones(len(f)), 1, 1),
        options={"ftol": 1e-16, "maxiter": 2000},
    ).x


def _polish(alpha: Array, K: Array, f: Array, C: float) -> Array:
    """Make a solver's answer feasible, and exact if it shows which α are on their bounds."""
    alpha = _project(alpha, C)
    exact = _project(alpha + f - K @ alpha, C)  # a gradient step lands on the active bounds
    if (free := (exact > 0) & (exact < C)).any():  # on the rest, f − Kα must be constant
        centring = np.eye(free.sum()) - 1 / free.sum()
        system = centring @ K[np.ix_(free, free)] @ centring
        move = np.linalg.lstsq(system, centring @ (f - K @ exact)[free], 1e-12)[0]
        exact[free] = (exact[free] + centring @ move).clip(0, C)
    if abs(exact.sum() - 1) > 1e-13:
        return alpha
    return min(exact, alpha, key=lambda a: _gap(a, f - K @ a, C))


def _pivot(r: Array, C: float) -> float:
    """The ⌈1/C⌉-th largest of r: the last to get weight when the largest are filled up to C."""
    k = min(math.ceil(1 / C - 1e-12), len(r))
    return float(np.partition(r, -k)[-k])


def _project(v: Array, C: float) -> Array:
    """The feasible α nearest to v, which is clip(v + t, 0, C) for the t that makes it sum to 1."""
    v = (v - _pivot(v, C)).clip(-C, C)  # now t lies in [0, C], however large v was
    low, high, t = 0.0, C, C
    for _ in range(100):  # Newton's method on t, or bisection where that leaves the bracket
        alpha = np.minimum(np.maximum(v + t, 0), C)
        excess = alpha.sum() - 1
        low, high = (low, t) if excess > 0 else (t, high)
        if abs(excess) < 1e-14 or low == high:
            break
        t -= excess / max(np.count_nonzero((alpha > 0) & (alpha < C)), 1)
        t = t if low < t < high else (low + high) / 2
    return alpha


def _gap(alpha: Array, r: Array, C: float) -> float:
    """The duality gap at a feasible α, given r = f − Kα: max over feasible β of (β − α)·r."""
    r = r - _pivot(r, C)
    return float(np.where(r > 0, C - alpha, -alpha) @ r)


def _solution(
    alpha: Array, K_alpha: Array, f: Array, C: float, solver: str, device: torch.device
) -> DualSolution:
    shift = _pivot(f, C)  # taken out first, or a large f would round Kα away
    r = (f - shift) - K_alpha
    return DualSolution(
        alpha=torch.from_numpy(alpha).to(device),
        f=torch.from_numpy(f).to(device),
        rho=-(_pivot(r, C) + shift),  # Eq. 12 with its sign corrected: ρ = ∇f_j·Δ − f_j
        gap=_gap(alpha, r, C),
        solver=solver,
        step_norm=math.sqrt(max(float(alpha @ K_alpha), 0)),
    )


# ==================================================================================================
# SVM step (Eq. 8)
# ==================================================================================================

MAX_PRODUCTS = 200
Operator = Callable[[Array], Array]


def svm_backward(
    model: nn.Module,
    views: Any,
    triplets: Tensor,
    C: float,
    *,
    exact: bool = False,
    tol: float = 0.1,
    scale: float = 1.0,
) -> DualSolution:
    """Stand in for the forward pass and `loss.backward()`: add scale × Δ (Eq. 8) to `.grad`.

    `model(views)` gives the embeddings [m, d], which `triplets` index. The dual is solved from
    products with K until √gap ≤ tol × ‖Δ‖, or, if `exact`, from per-triplet gradients.
    """
    _require(0 < tol < math.inf, f"tol is {tol}, but must be positive")
    _require(math.isfinite(scale), f"scale is {scale}, but must be finite")
    _require_feasible(len(_as_triplets(triplets, sys.maxsize)), C)
    at = _Linearisation(model, views, triplets, advance=True)
    solution = _solve_svm(at, C, exact, tol)
    with torch.autocast(at.f.device.type, enabled=False):
        at.f.backward(scale * solution.alpha)
    return solution


def _solve_svm(at: _Linearisation, C: float, exact: bool, tol: float) -> DualSolution:
    f, solution = _to_host(at.f, "f"), None

    def K(v: Array) -> Array:
        return _to_host(at.product(torch.from_numpy(v).to(at.f)), "K")

    if not exact:
        try:
            M = _output_kernel(_to_host(at.z, "z"), at.triplets.cpu().numpy())
            solution = _solve_matrix_free(K, M, f, min(float(C), 1.0), tol)
        except _NoForwardMode as cause:
            warnings.warn(f"using exact gradients for this model: {cause}", stacklevel=3)
    solution = solution or solve_dual(_gram(at.gradients()), f, C)
    return replace(solution, alpha=solution.alpha.to(at.f), f=at.f.detach())


def _solve_matrix_free(K: Operator, M: Operator, f: Array, C: float, tol: float) -> DualSolution:
    """Eq. 7 from a few products with K, given a cheap guess M at K. Ours, not the paper's.

    Each round learns K on the span of the iterates so far, corrects M to agree with it there,
    and solves that model's dual for the next α. Only the true K enters the certificate.
    """
    alpha = np.full(len(f), 1 / len(f))
    S = KS = MS = np.empty((0, len(f)))  # rows: an orthonormal basis of the iterates, and images
    best, goal = None, math.inf
    for _ in range(MAX_PRODUCTS):
        s = alpha - (S @ alpha) @ S
        s -= (S @ s) @ S  # twice, for rounding
        if (length := np.linalg.norm(s)) > 1e-12:
            s /= length
            S, KS, MS = np.vstack([S, s]), np.vstack([KS, K(s)]), np.vstack([MS, M(s)])
        K_alpha = (S @ alpha) @ KS
        new = _solution(alpha, K_alpha, f, C, "matrix-free", torch.device("cpu"))
        if new.gap <= (tol * new.step_norm) ** 2:
            return replace(new, products=len(S))
        best = min(best or new, new, key=lambda solution: solution.gap)
        if length <= 1e-12 and new.gap > 10 * goal:  # nothing new to learn, and no progress
            break
        goal = 0.03 * new.gap
        alpha = _ascend(_corrected(M, S, KS, MS), f, C, alpha, goal)
    assert best is not None
    warnings.warn("the SVM step stopped short of tol; its gap bounds the error", stacklevel=4)
    return replace(best, products=len(S))


def _output_kernel(z: Array, triplets: NDArray[np.int64]) -> Operator:
    """Products with the K of a network whose parameters are its embeddings, plus a ridge."""
    used, index = np.unique(triplets.ravel(), return_inverse=True)
    z, m, (a, p, n) = z[used], len(used), index.reshape(-1, 3).T
    ap, an, gram = a * m + p, a * m + n, z @ z.T
    on_sphere = np.allclose(gram.diagonal(), 1, atol=0.02)
    ridge = 1e-3 * z.var(0).sum() or 1.0

    def M(v: Array) -> Array:
        W = (np.bincount(ap, v, m * m) - np.bincount(an, v, m * m)).reshape(m, m)
        W = W + W.T  # v·f = ¼ Σ W_ij ‖z_i − z_j‖², whose gradient is ż = (diag(W1) − W) z
        W_gram = W @ gram if m <= 2 * z.shape[1] else W @ z @ z.T
        E = W.sum(1)[:, None] * gram - W_gram  # ż_i · z_j
        if on_sphere:  # unit vectors move only along the sphere
            E -= E.diagonal()[:, None] * gram
        half = (E.diagonal() - E - E.T).ravel()  # the rate of ½‖z_i − z_j‖² − ½‖z_i‖²
        return half[ap] - half[an] + ridge * v

    return M


def _corrected(M: Operator, S: Array, KS: Array, MS: Array) -> Operator:
    """Block BFGS: σM, corrected to equal K on the span of the rows of S."""

    def factor(AS: Array) -> Array:  # U with UᵀU = AS (SᵀAS)⁺ SᵀA
        values, vectors = np.linalg.eigh((S @ AS.T + AS @ S.T) / 2)
        keep = values > 1e-10 * np.abs(values).max()
        return (vectors[:, keep] / np.sqrt(values[keep])).T @ AS

    sigma = max(float(np.median((S * KS).sum(1) / (S * MS).sum(1))), 0.0)
    U, V = factor(KS), factor(MS)
    return lambda v: sigma * (M(v) - (V @ v) @ V) + (U @ v) @ U


def _ascend(B: Operator, f: Array, C: float, alpha: Array, goal: float) -> Array:
    """The dual with kernel B, to a gap of `goal`: accelerated projected gradient with restarts."""
    f = f - _pivot(f, C)
    r = f - B(alpha)
    ahead, r_ahead, age = alpha, r, 0
    step = C / (np.ptp(r) or 1.0)
    for _ in range(1000):
        new = _project(ahead + step * r_ahead, C)
        r_new, move = f - B(new), new - ahead
        if _gap(new, r_new, C) <= goal or np.abs(move).max() < 1e-15:
            return new
        if step * move @ (r_ahead - r_new) > move @ move:  # too long for the curvature
            step /= 2
            continue
        age = age + 1 if move @ (new - alpha) > 0 else 0
        momentum = age / (age + 3)
        ahead, r_ahead = new + momentum * (new - alpha), r_new + momentum * (r_new - r)
        alpha, r, step = new, r_new, 1.1 * step
    return alpha


# ==================================================================================================
# Training (Algorithm 1)
# ==================================================================================================

COLLAPSED = 0.05  # a spread below this is reported as a collapse; well-spread embeddings have 1


@dataclass(frozen=True)
class Step:
    """What `after_step` is shown, once the weights have moved."""

    encoder: Encoder
    number: int  # steps so far, this one included
    seconds: float  # of training so far
    views: Tensor
    triplets: Tensor
    alpha: Tensor


AddNegatives = Callable[[Encoder, Tensor], Tensor]  # views [2B, ...] -> embeddings [2B, k, d]
AfterStep = Callable[[Step], bool | None]  # True ends the training


def _backward(
    encoder: Encoder,
    views: Tensor,
    triplets: Tensor,
    config: Config,
    add_negatives: AddNegatives | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """Add Σ α_i ∇f_i to `.grad`, for any method. Returns α and the figures to log."""
    log: dict[str, Any] = {}
    with torch.autocast("cuda" if views.is_cuda else "cpu", torch.bfloat16, config.bfloat16):
        if config.method == "svm":
            at = _Linearisation(encoder, views, triplets, advance=True)
            solution = _solve_svm(at, config.C, config.exact, config.tol)
            z, f = at.z, at.f
        else:
            z = encoder(views)
            f, anchors = triplet_values(z, triplets), triplets[:, 0]
            if add_negatives:  # constants, each set against its own anchor alone
                extra = add_negatives(encoder, views).detach() - z.roll(len(z) // 2, 0)[:, None]
                f = torch.cat([f, (extra * z[:, None]).sum(2).T.flatten()])
                own = torch.arange(len(z), device=z.device).repeat(extra.shape[1])
                anchors = torch.cat([anchors, own])
    with torch.no_grad():
        match config.method:
            case "svm":
                alpha = solution.alpha
                log = {
                    "loss": alpha @ f - 0.5 * solution.step_norm**2,  # Eq. 7's value
                    "support_vectors": (alpha > 1e-6 / len(f)).sum(),
                    "gap": solution.gap,
                    "error_bound": math.sqrt(solution.gap) / (solution.step_norm or 1.0),
                    "products": solution.products,
                    "solver": solution.solver,
                }
            case "uniform":
                alpha = torch.full_like(f, 1 / len(f))
                log["loss"] = alpha @ f
            case "hardest":  # Eq. 7 with K = 0: the largest f get C each until the weights sum to 1
                rank = f.argsort(descending=True).argsort().to(f.dtype)
                alpha = (1 - config.C * rank).clamp(0, config.C)
                log["loss"] = alpha @ f
            case name:  # as NT-Xent is scaled: the mean over all 2B anchors, divided by τ
                parameters = config.tau, config.eps, config.c
                scale = 1 / (len(z) * _loss_parameters(name, *parameters)[0])
                alpha = scale * coefficients(name, f, anchors, *parameters)
                log["loss"] = scale * _loss(name, f, anchors, *parameters)
        log |= {"mean_f": f.mean(), "spread": z.var(0, correction=0).sum().sqrt()}
    f.backward(alpha)
    return alpha, log


def _learning_rate(config: Config, epoch: int) -> float:
    """Fixed, or a cosine down to a tenth, stepped per epoch from epoch 0."""
    if config.schedule == "fixed":
        return config.lr
    return config.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * epoch / config.epochs)))


def _seed(*keys: int) -> None:
    """Each epoch seeds itself, so a checkpoint needs no random state."""
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def _train(
    encoder: Encoder,
    images: Tensor,
    config: Config,
    state: dict[str, Any],
    add_negatives: AddNegatives | None,
    after_step: AfterStep | None,
) -> None:
    """Continue the run in `state`, which is updated and checkpointed after each epoch."""
    optimiser = torch.optim.SGD(
        encoder.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay
    )
    history, B, steps = state["history"], config.batch_size, len(images) // config.batch_size
    if history:
        encoder.load_state_dict(state["encoder"])
        optimiser.load_state_dict(state["optimiser"])
        _say(f"resuming after epoch {len(history)}")
    while len(history) < config.epochs and not state["stopped"]:
        epoch, logs, start = len(history), [], time.monotonic()
        earlier, label = sum(e["seconds"] for e in history), f"epoch {epoch + 1}/{config.epochs}"
        _seed(config.seed, 1, epoch)
        optimiser.param_groups[0]["lr"] = lr = _learning_rate(config, epoch)
        order = torch.randperm(len(images), device=images.device)
        try:
            for i in _progress(range(steps), label, later=(config.epochs - epoch - 1) * steps):
                batch = images[order[i * B : (i + 1) * B].repeat(2)]
                views = _augment(batch, config.size, config.strength)
                n = None if config.triplets == "all" else config.n
                triplets = sample_triplets(B, n, device=views.device)
                optimiser.zero_grad()
                alpha, log = _backward(encoder.train(), views, triplets, config, add_negatives)
                optimiser.step()
                logs.append(log)
                seconds = earlier + time.monotonic() - start
                step = Step(encoder, epoch * steps + i + 1, seconds, views, triplets, alpha)
                if after_step and after_step(step):
                    state["stopped"] = True
                    break
            entry = _summarise(logs)
            if not torch.stack([t.isfinite().all() for t in encoder.state_dict().values()]).all():
                raise _NotFinite
        except _NotFinite as error:
            raise _NotFinite(
                f"the loss stopped being finite in {label}; start again with a lower --lr"
            ) from error
        history.append({"epoch": epoch + 1, "lr": lr, **entry, "seconds": time.monotonic() - start})
        state |= {"encoder": encoder.state_dict(), "optimiser": optimiser.state_dict()}
        _save(config.folder / "checkpoint.pt", state)
        _report(label, history[-1])


def _summarise(logs: list[dict[str, Any]]) -> dict[str, Any]:
    """An epoch's means. A loss or control waits for the device here, and not at each step."""
    entry: dict[str, Any] = {"steps": len(logs)}
    for key in logs[0]:
        values = [log[key] for log in logs]
        if key == "solver":
            entry[key] = "+".join(sorted(set(values)))
        else:
            series = _to_host(torch.stack([torch.as_tensor(v) for v in values]), key)
            entry[key] = float(series.max() if key == "error_bound" else series.mean())
    return entry | {"collapsed": bool(logs[-1]["spread"] < COLLAPSED)}


def _report(label: str, entry: dict[str, Any]) -> None:
    line = "  loss {loss:.4f}  mean f {mean_f:.4f}  spread {spread:.3f}"
    if "solver" in entry:
        line += "  support vectors {support_vectors:.1f}  gap {gap:.1e} ({solver})"
    _say(label + (line + "  {seconds:.1f} s").format(**entry))
    if entry["collapsed"]:
        _say("warning: the embedding has collapsed to one point; try a lower --lr, or --centre")


# ==================================================================================================
# Probe (Section 4.2)
# ==================================================================================================


@torch.no_grad()
def _features(encoder: Encoder, images: Tensor) -> Tensor:
    """The frozen backbone's features of whole images, resized to the size of a view."""
    parts = []
    for i in _progress(range(0, len(images), 256), "features"):
        x = images[i : i + 256] / 255
        x = F.interpolate(x, encoder.size, mode="bilinear", antialias=True)
        parts.append(encoder.eval().features(x))
    return torch.cat(parts)


def _linear_probe(
    batch: Callable[[Tensor], Tensor], labels: Tensor, test: Tensor, lr: float, config: Config
) -> Tensor:
    """Fit a linear classifier to the features `batch(indices)`, and classify `test`."""
    _seed(config.seed, 2)
    linear = nn.Linear(test.shape[1], int(labels.max()) + 1, device=test.device)
    optimiser = torch.optim.SGD(linear.parameters(), lr, momentum=0.9)
    for epoch in _progress(range(config.probe_epochs), "probe"):
        drops = sum(epoch >= share * config.probe_epochs for share in (0.6, 0.8))
        optimiser.param_groups[0]["lr"] = lr * 0.1**drops
        for index in torch.randperm(len(labels), device=labels.device).split(512):
            optimiser.zero_grad()
            F.cross_entropy(linear(batch(index)), labels[index]).backward()
            optimiser.step()
    return linear(test).argmax(1)


def _knn(train: Tensor, labels: Tensor, test: Tensor, k: int = 20) -> Tensor:
    """Predict by the k nearest in cosine similarity s, each with a vote of exp(s / 0.07)."""
    train, classes, predictions = F.normalize(train), int(labels.max()) + 1, []
    for chunk in F.normalize(test).split(max(1, 2**25 // len(train))):
        s, nearest = (chunk @ train.T).topk(min(k, len(train)))
        votes = s.new_zeros(len(chunk), classes).scatter_add(1, labels[nearest], (s / 0.07).exp())
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def _evaluate(encoder: Encoder, data: Images, held_out: Tensor, config: Config) -> dict[str, float]:
    """Percent accuracies after the probe's last epoch: on the test set, and on held-out images."""
    features, labels = _features(encoder, data.train), data.train_labels

    @torch.no_grad()
    def augmented(index: Tensor) -> Tensor:
        return encoder.features(_crop_and_flip(data.train[index], config.size, min_area=0.08))

    def probe(fit: Tensor, test: Tensor) -> Tensor:
        if config.probe == "augmented":
            return _linear_probe(lambda i: augmented(fit[i]), labels[fit], test, 10.0, config)
        std, mean = torch.std_mean(features[fit], 0)
        std = std.clamp(min=1e-4 * float(std.max()) or 1.0)  # for units that never fire
        x = (features[fit] - mean) / std
        return _linear_probe(lambda i: x[i], labels[fit], (test - mean) / std, 0.1, config)

    def percent(predicted: Tensor, truth: Tensor) -> float:
        return 100 * int((predicted == truth).sum()) / len(truth)

    everything = torch.arange(len(labels), device=labels.device)
    test = _features(encoder, data.test)
    scores = {
        "accuracy": percent(probe(everything, test), data.test_labels),
        "knn_accuracy": percent(_knn(features, labels, test), data.test_labels),
    }
    if len(held_out):
        rest = everything[~torch.isin(everything, held_out)]
        scores["validation_accuracy"] = percent(probe(rest, features[held_out]), labels[held_out])
    return scores


# ==================================================================================================
# Runs
# ==================================================================================================


def run(
    config: Config,
    *,
    add_negatives: AddNegatives | None = None,
    after_step: AfterStep | None = None,
) -> dict[str, Any]:
    """Pretrain and probe, and return what is written to result.json. A second call resumes.

    `add_negatives(encoder, views)` returns k more negatives for each view, as embeddings
    [2B, k, d]. `after_step(step)` is given a Step, and may return True to end the pretraining.
    """
    config = replace(config)  # checks any field that was set after construction
    device, folder = _device(config.device), config.folder
    _require(not add_negatives or config.method != "svm", "add_negatives needs a loss or a control")
    saved = _saved_files(config)
    with _isolated(device):
        _seed(config.seed, 0)
        encoder = Encoder(config).to(device)
        if config.method == "svm" and config.exact:
            _require_room(config.n, list(encoder.parameters()), device)
        if config.data:
            _existing(config.data)
        if device.type == "cpu" and config.width >= 32:
            _say("note: without a GPU this can take a day or more; --quick takes minutes")
        data = _dataset(config)
        identity = {"config": asdict(config), "data_checksum": data.checksum()}
        _require(
            all(file["data_checksum"] == identity["data_checksum"] for file in saved.values()),
            f"{str(folder)!r} holds a run on other images; choose another --out",
        )
        if "result.json" in saved:
            _say("this run has finished already")
            return saved["result.json"]

        tensors = {name: x.to(device) for name, x in vars(data).items() if isinstance(x, Tensor)}
        data = replace(data, **tensors)  # type: ignore[arg-type]
        pretrain, held_out = (index.to(device) for index in _subsets(len(data.train), config))
        _say(f"{config.method}, {config.triplets} triplets, on {device}, in {str(folder)!r}")
        state = saved.get("checkpoint.pt", identity | {"history": [], "stopped": False})
        folder.mkdir(parents=True, exist_ok=True)  # a bad --out should fail before the first epoch
        if config.method != "none":
            _train(encoder, data.train[pretrain], config, state, add_negatives, after_step)
        _save(folder / "encoder.pt", identity | {"encoder": encoder.state_dict()})
        start = time.monotonic()
        scores = _evaluate(encoder, data, held_out, config) if len(data.test) else {}

    train_seconds = sum(entry["seconds"] for entry in state["history"])
    result = {
        **identity,
        **dict.fromkeys(["accuracy", "knn_accuracy", "validation_accuracy"]),
        **scores,
        "seconds": train_seconds + time.monotonic() - start,
        "train_seconds": train_seconds,
        "stopped_early": state["stopped"],
        "images": {"pretrain": len(pretrain), "train": len(data.train), "test": len(data.test)},
        "classes": data.classes,
        "history": state["history"],
        **_environment(device),
    }
    _save(folder / "result.json", result)
    return _load(folder / "result.json")


def load_encoder(path: PathLike) -> Encoder:
    """The trained encoder in a run's folder, on the CPU and in eval mode."""
    path = Path(path).expanduser()
    path = path / "encoder.pt" if path.is_dir() else path
    _require(path.is_file(), f"{str(path)!r} does not exist; give the folder of a finished run")
    saved = _load(path, "config", "encoder")
    with torch.random.fork_rng([]):
        encoder = Encoder(Config(**saved["config"]))
    encoder.load_state_dict(saved["encoder"])
    return encoder.eval()


def _device(name: str) -> torch.device:
    name = name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if torch.cuda.is_available() else [])]
    _require(name in present, f"--device {name!r} is not available; use {' or '.join(present)}")
    return torch.device(name)


def _saved_files(config: Config) -> dict[str, dict[str, Any]]:
    """What the run's folder holds already, if it belongs to these settings."""
    paths = [config.folder / name for name in ("result.json", "encoder.pt", "checkpoint.pt")]
    saved = {path.name: _load(path, "config", "data_checksum") for path in paths if path.exists()}
    for file in saved.values():
        theirs = Config(**file["config"]).settings
        changed = [f"{k} was {theirs[k]}" for k, v in config.settings.items() if v != theirs[k]]
        _require(
            not changed,
            f"{str(config.folder)!r} holds a run with other settings ({', '.join(changed)}); "
            "choose another --out",
        )
    return saved


def _subsets(count: int, config: Config) -> tuple[Tensor, Tensor]:
    """The training images to pretrain on, and those held out. Neither depends on the seed."""
    order = torch.from_numpy(np.random.RandomState(0).permutation(count))
    kept = count - math.ceil(config.holdout * count)
    pretrain = order[: min(round(config.fraction * count), kept)]
    _require(kept >= 2, f"only {kept} training images are left; add images or lower --holdout")
    _require(
        len(pretrain) >= config.batch_size or config.method == "none",
        f"{len(pretrain)} pretraining images cannot fill a batch of {config.batch_size}; "
        "lower --batch-size, or add images",
    )
    return pretrain, order[kept:]


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Turn on TF32 for a GPU, and give the caller back its precision and random state."""
    precision, cuda = torch.get_float32_matmul_precision(), device.type == "cuda"
    with torch.random.fork_rng([device] if cuda else []), torch.enable_grad():
        torch.set_float32_matmul_precision("high" if cuda else precision)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(precision)


def _environment(device: torch.device) -> dict[str, Any]:
    versions = {m.__name__: str(m.__version__) for m in (torch, torchvision, np, scipy)}
    versions |= {"ocsvm_contrastive": __version__, "python": platform.python_version()}
    if "cvxopt" in sys.modules:
        versions["cvxopt"] = getattr(sys.modules["cvxopt"], "__version__", "missing")
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"versions": versions, "hardware": {"device": name, "threads": torch.get_num_threads()}}


# ==================================================================================================
# Command line
# ==================================================================================================


class _Parser(argparse.ArgumentParser):
    """One flag for each field of Config. Flags that are not given stay out of the result."""

    def __init__(self, description: str) -> None:
        super().__init__(description=description, allow_abbrev=False)
        for f in fields(Config):
            text, valid = f.metadata["help"], f.metadata["valid"]
            text += f": {', '.join(valid)}" if isinstance(valid, tuple) else ""
            if f.default is not None:
                text += f" (default: {'off' if f.default is False else f.default})"
            kind: dict[str, Any] = {"type": f.type if f.type in (int, float) else str}
            kind = {"action": "store_true"} if f.type is bool else kind
            flag = "--" + f.name.replace("_", "-")
            self.add_argument(flag, default=argparse.SUPPRESS, help=text, **kind)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """End the program with one line, not a traceback, on faults that the user can mend."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (torch.OutOfMemoryError, MemoryError):
        sys.exit("error: out of memory; lower --batch-size, --size, or with --exact, --triplets")
    except KeyboardInterrupt:
        _say("interrupted; the same command resumes from the last finished epoch")
        sys.exit(130)


def main(argv: Sequence[str] | None = None) -> None:
    with _plain_errors():
        parser = _Parser("Pretrain a ResNet-18 with the SVM step or a loss, then probe it.")
        config = Config(**vars(parser.parse_args(argv)))
        result = run(config)
        _say(f"results and encoder are in {str(config.folder)!r}")
        scores = {key: result[key] for key in ("accuracy", "knn_accuracy", "validation_accuracy")}
        shown = [f"{key} {value:.2f}%" for key, value in scores.items() if value is not None]
        print("  ".join([*shown, f"{result['seconds']:.0f} s"]))


if __name__ == "__main__":
    main()
