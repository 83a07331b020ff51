"""Folders and archives as people have them, and the official sets."""

import errno
import hashlib
import os
import pickle
import runpy
import shutil
import socket
import struct
import tarfile
import time
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from torchvision.datasets import CIFAR10, STL10
from toys import ROOT, TINY, flags, put

import ocsvm_contrastive as oc

SHADES = {"a": 40, "b": 120, "c": 200}


def classes(folder, count, names="abc"):
    """Each class has a shade of its own, so that a shifted label shows."""
    for name in names:
        for i in range(count):
            put(f"{folder}/{name}/{i}.png", Image.new("RGB", (8, 8), (SHADES[name], i, 0)))


def assert_labelled(images, train, test):
    assert (len(images.train), len(images.test), images.classes) == (train, test, ["a", "b", "c"])
    for x, y in ((images.train, images.train_labels), (images.test, images.test_labels)):
        assert x.dtype == torch.uint8 and y.dtype == torch.int64
        assert x[:, 0, 0, 0].tolist() == [SHADES[images.classes[label]] for label in y]


@pytest.mark.parametrize("names", ["train test", "Train VAL", "x/y/TRAINING x/y/Validation"])
def test_splits_are_found_in_any_case_and_under_wrappers(names):
    for name, count in zip(names.split(), (3, 2), strict=True):
        classes(f"d/{name}", count)
    put("d/preview.jpg")
    assert_labelled(oc.load_images("d"), 9, 6)


def test_test_is_preferred_to_val_unless_it_has_no_labels(capsys):
    classes("d/train", 3), classes("d/val", 1), put("d/test/1.png")
    assert_labelled(oc.load_images("d"), 9, 3)
    classes("d/test", 2)
    assert_labelled(oc.load_images("d"), 9, 6)
    assert "val/a/0.png" in capsys.readouterr().err


def test_class_folders_alone_are_split_the_same_way_and_say_so_each_time(capsys):
    classes("d", 10), classes("e/wrapper", 10)
    first = oc.load_images("d")
    assert_labelled(first, 24, 6)
    assert len(torch.cat([first.train, first.test]).unique(dim=0)) == 30
    assert first.checksum == oc.load_images("e").checksum == oc.load_images("d").checksum
    assert capsys.readouterr().err.count("a fixed 20% of each class") == 3


def test_copies_of_an_image_fall_on_one_side_of_the_split_so_noise_scores_at_chance():
    for i in range(200):
        noise = Image.fromarray(torch.randint(256, (8, 8, 3)).byte().numpy())
        put(f"d/{i % 4}/{i}.png", noise), put(f"d/{i % 4}/{i} (1).png", noise)
    images = oc.load_images("d", 8)
    sides = [
        {name.replace(" (1)", "") for name in x} for x in (images.train_files, images.test_files)
    ]
    assert not sides[0] & sides[1] and 50 <= len(images.test) <= 110
    scores = oc.evaluate(lambda x: x.flatten(1) - 0.5, images, held_out=torch.arange(0, 200, 2))
    assert max(scores.values()) < 45


@pytest.mark.parametrize("source", ["d", "x.zip"])
def test_a_failing_disk_is_not_blamed_on_the_images(source, monkeypatch):
    def fail(*args, **options):
        raise OSError(errno.EIO, "Input/output error")

    classes("d", 2), shutil.make_archive("x", "zip", "d")
    monkeypatch.setattr(*((Image, "open") if source == "d" else (zipfile, "ZipFile")), fail)
    with pytest.raises(OSError, match="Input/output error"):
        oc.load_images(source)


def test_a_class_called_train_is_not_taken_for_a_split():
    for name in ("bus", "car", "train"):
        put(f"d/{name}/1.png")
    assert oc.load_images("d").classes == ["bus", "car", "train"]


def test_classes_too_small_to_test_are_still_pretrained_on():
    classes("d", 1)
    settings = TINY | {"data": "d", "fraction": 1, "batch_size": 3, "method": "dcl"}
    assert oc.run(oc.Config(**settings))["accuracy"] is None


def test_a_tar_cut_between_two_files_is_refused():
    classes("d", 3)
    with tarfile.open(shutil.make_archive("x", "tar", "d")) as tar:
        os.truncate("x.tar", tar.getmembers()[-1].offset)
    with pytest.raises(ValueError, match="cut short"):
        oc.load_images("x.tar")


def test_litter_nesting_links_and_odd_names():
    name = "crème brûlée; $(x) {y}"
    for split, form in (("train", "NFC"), ("test", "NFD")):
        put(f"d/{split}/a/deep/er/x..y.JPG")
        put(f"d/{split}/{unicodedata.normalize(form, name)}/é 1.PNG")
        put(f"d/{split}/.ipynb_checkpoints/x.png")
    for litter in ("d/.DS_Store", "d/train/a/._x.jpg", "d/train/Thumbs.db", "d/train/a/notes.txt"):
        Path(litter).write_bytes(b"\0\5")
    put("d/__MACOSX/train/a/x.jpg"), put("elsewhere/x.png")
    Path("d/train/a/loop").symlink_to(Path("d").resolve())
    Path("d/train/a/linked").symlink_to(Path("elsewhere").resolve())
    images = oc.load_images("d")
    assert images.classes == ["a", name]
    assert images.train_labels.tolist() == [0, 0, 1] and images.test_labels.tolist() == [0, 1]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "bztar", "zstdtar"])
def test_an_archive_reads_as_its_folder_does(kind):
    classes("d/my set", 5)
    assert (
        oc.load_images(shutil.make_archive("x", kind, "d")).checksum == oc.load_images("d").checksum
    )


def test_an_archive_cannot_write_outside_the_cache(tmp_path):
    put("x.png")
    with tarfile.open("bad.tar", "w") as tar, zipfile.ZipFile("bad.zip", "w") as zipped:
        tar.add("x.png", "../../../escaped.png")
        zipped.writestr("../../../escaped.png", Path("x.png").read_bytes())
    with pytest.raises(ValueError, match="cannot unpack"):
        oc.load_images("bad.tar")
    assert len(oc.load_images("bad.zip").train) == 1 and not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("raw", ["é".encode(), "e\u0301".encode(), "é".encode("cp437")])
def test_a_zip_that_does_not_declare_its_encoding_keeps_its_accents(raw):
    mark = "Q" * len(raw)  # an ASCII name leaves the zip's UTF-8 flag unset
    for name in (f"caf{mark}", "thé"):
        put(f"d/{name}/0.png")
    archive = Path(shutil.make_archive("x", "zip", "d"))
    archive.write_bytes(archive.read_bytes().replace(f"caf{mark}".encode(), b"caf" + raw))
    assert oc.load_images(archive).classes == ["café", "thé"]


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar", "zstdtar", "tar"])
def test_an_archive_cut_short_is_refused(kind):
    classes("d", 30)
    archive = Path(shutil.make_archive("x", kind, "d"))
    whole = archive.read_bytes()
    for length in (len(whole) // 2, len(whole) // 1024 * 512 + 100, 0):
        archive.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cannot unpack"):
            oc.load_images(archive)


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    "name, image, options, colour",
    [
        ("x.png", Image.fromarray(np.full((8, 8), 32768, np.uint16)), {}, [128] * 3),
        ("x.pgm", Image.fromarray(np.full((8, 8), 32768, np.uint16)), {}, [128] * 3),
        ("x.tif", Image.fromarray(np.full((8, 8), 0.2, np.float32)), {}, [51] * 3),
        ("x.bmp", Image.new("L", (5, 90), 77), {}, [77] * 3),
        ("x.png", Image.new("1", (1, 1), 1), {}, [255] * 3),
        ("x.gif", palette(), {}, [10, 20, 30]),
        ("x.png", palette(), {"transparency": 1}, [255] * 3),
        ("x.png", Image.new("RGBA", (8, 8), (255, 0, 0, 128)), {}, [255, 127, 127]),
        ("x.png", Image.new("LA", (8, 8), (0, 0)), {}, [255] * 3),
        ("x.jpg", Image.new("CMYK", (900, 600), (0, 255, 255, 0)), {}, [255, 0, 0]),
        (
            "x.jpg",
            Image.new("RGB", (8, 8), (1, 2, 3)),
            {"format": "WEBP", "lossless": 1},
            [1, 2, 3],
        ),
    ],
)
def test_every_pixel_format_becomes_rgb(name, image, options, colour):
    put(f"d/{name}", image, **options)
    pixels = oc.load_images("d", size=16).train
    assert pixels.shape == (1, 3, 16, 16) and pixels[0, :, 8, 8].tolist() == colour


def test_exif_orientation_is_obeyed():
    image, exif = Image.new("L", (32, 32)), Image.Exif()
    image.paste(255, (0, 0, 16, 32))  # the left half, which orientation 6 shows at the top
    exif[0x0112] = 6
    put("d/x.jpg", image, exif=exif)
    pixels = oc.load_images("d").train[0]
    assert pixels[:, :14].min() > 240 and pixels[:, 18:].max() < 15


def test_unreadable_images_are_all_named():
    classes("d", 3)
    put("d/a/cut.jpg", Image.effect_noise((64, 64), 50))
    os.truncate("d/a/cut.jpg", 900)
    Path("d/b/empty.png").touch(), Path("d/c/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("d/c/link.png").symlink_to("gone.png")
    with pytest.raises(
        ValueError, match=r"a/cut.jpg.*b/empty.png.*c/link.png.*c/phone.HEIC.*remove"
    ):
        oc.load_images("d")


def test_a_class_missing_from_a_split_is_named_and_shifts_no_label(capsys):
    classes("d/train", 2), classes("d/test", 1, "c")
    assert_labelled(oc.load_images("d"), 6, 1)
    assert "no test images: 'a', 'b'" in capsys.readouterr().err
    shutil.rmtree("d/train/c"), classes("d/test", 1, "a")
    with pytest.raises(ValueError, match="no training images: 'c'"):
        oc.load_images("d")


def test_the_cache_is_used_until_a_file_changes_or_it_is_damaged(capsys):
    def reads():
        images = oc.load_images("d")
        return "reading" in capsys.readouterr().err, int(images.train.max())

    put("d/x.bmp", Image.new("L", (8, 8), 1))
    assert [reads(), reads()] == [(True, 1), (False, 1)]
    stat = os.stat("d/x.bmp")
    put("d/x.bmp", Image.new("L", (8, 8), 2))
    os.utime("d/x.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))  # the same size and date
    assert reads() == (True, 2)
    (entry,) = oc._cache().iterdir()
    entry.write_bytes(b"damaged")
    assert reads() == (True, 2)


def test_limits_are_enforced_before_decoding(monkeypatch):
    classes("d", 2)
    with pytest.raises(ValueError, match="memory limit.*--size"):
        oc.load_images("d", size=40000)
    Path("d/a/huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(ValueError, match="huge.pgm.*exceeds limit"):
        oc.load_images("d")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10}))
    with pytest.raises(ValueError, match="fill the disk"):
        oc.load_images(shutil.make_archive("x", "zip", "d"))


def test_missing_and_empty_folders_are_refused():
    Path("empty").mkdir()
    for path, cause in (("absent", "does not exist"), ("empty", "found no images")):
        with pytest.raises(ValueError, match=cause):
            oc.load_images(path)


def test_an_unlabelled_heap_is_pretrained_on_and_not_probed():
    for i in range(9):
        put(f"d/{'' if i else 'misc/'}{i}.png", Image.effect_noise((9 + i, 20), 50))
    result = oc.run(oc.Config(**TINY | {"data": "d", "fraction": 1, "out": "run"}))
    assert result["accuracy"] is None and result["images"] == {"pretrain": 9, "train": 9, "test": 0}
    assert result["history"][0]["steps"] == 1 and oc.load_encoder("run").size == 16
    with pytest.raises(ValueError, match="9 pretraining images.*--batch-size"):
        oc.run(oc.Config(data="d", width=2))


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@pytest.fixture
def official(monkeypatch):
    """Small CIFAR-10 and STL-10 in their official layouts under tv/. Returns their first images."""
    random, cifar, stl = (
        np.random.default_rng(0),
        Path("tv", CIFAR10.base_folder),
        Path("tv", STL10.base_folder),
    )
    cifar.mkdir(parents=True), stl.mkdir()
    small, large = (random.integers(256, size=(10, 3, s, s), dtype=np.uint8) for s in (32, 96))
    for name in ("data_batch_1", "test_batch"):
        (cifar / name).write_bytes(
            pickle.dumps({"data": small.reshape(10, -1), "labels": [*range(10)]})
        )
    (cifar / "batches.meta").write_bytes(pickle.dumps({"label_names": [*"abcdefghij"]}))
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", md5(cifar / "data_batch_1")]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", md5(cifar / "test_batch")]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(cifar / "batches.meta"))
    for split in ("train", "test"):  # column-major pixels, and labels from 1
        (stl / f"{split}_X.bin").write_bytes(large.swapaxes(2, 3).tobytes())
        (stl / f"{split}_y.bin").write_bytes(bytes(range(1, 11)))
        names = f"{split}_X.bin", f"{split}_y.bin"
        monkeypatch.setattr(STL10, f"{split}_list", [[name, md5(stl / name)] for name in names])
    (stl / "class_names.txt").write_text("\n".join("abcdefghij"))
    return {"cifar10": torch.tensor(small), "stl10": torch.tensor(large)}


@pytest.mark.parametrize("name", ["cifar10", "stl10"])
def test_official_sets_are_read_from_a_torchvision_folder_or_their_archive(name, official):
    folder = oc.OFFICIAL[name].base_folder
    for path in ("tv", f"tv/{folder}", shutil.make_archive("x", "gztar", "tv", folder)):
        images = oc.load_dataset(oc.Config(dataset=name, data=path))
        assert torch.equal(images.train, official[name]) and images.classes[0][0] == "a"
        assert images.test_labels.tolist() == [*range(10)]
    with pytest.raises(ValueError, match="choose one with --dataset"):
        oc.load_images("tv")


def test_cifar10_loads_from_a_folder_of_any_name(official):
    os.rename(f"tv/{CIFAR10.base_folder}", "cifar10")
    assert torch.equal(oc.load_images("cifar10").train, official["cifar10"])


@pytest.mark.parametrize("dataset", ["shapes", "cifar10", "stl10"])
@pytest.mark.parametrize("method", ["dcl", "infonce", "svm"])
def test_the_file_cut_off_before_the_appendix_trains_and_probes_as_the_whole_does(
    method, dataset, official, monkeypatch
):
    source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
    Path("cut.py").write_text(source[: source.index("# APPENDIX A.")] + "\nmain()\n", "utf-8")
    settings = TINY | {"method": method, "dataset": dataset, "probe": "augmented", "triplets": 10}
    settings |= {"probe_epochs": 1} if dataset == "shapes" else {"data": "tv", "fraction": 1}
    monkeypatch.setattr("sys.argv", ["cut.py", *flags(**settings, out="cut")])
    runpy.run_path("cut.py")
    cut, whole = oc.stored_run(Path("cut")), oc.run(oc.Config(**settings, exact=True))
    assert len(cut["history"]) == 2 and cut["accuracy"] == whole["accuracy"]
    assert cut["history"][-1]["loss"] == pytest.approx(whole["history"][-1]["loss"])


def test_of_two_jobs_with_one_empty_cache_one_downloads_and_both_load(official, monkeypatch):
    downloads = []

    def download(dataset):
        downloads.append(dataset), time.sleep(0.3)
        shutil.copytree(f"tv/{CIFAR10.base_folder}", oc._cache() / CIFAR10.base_folder)

    monkeypatch.setattr(oc, "_download", download)
    with ThreadPoolExecutor(2) as pool:
        loaded = list(pool.map(oc.load_dataset, [oc.Config()] * 2))
    assert downloads == ["cifar10"] and [len(images.train) for images in loaded] == [10, 10]


def test_stl10_trains_on_64_px_views(official):
    seen = []
    settings = TINY | {
        "dataset": "stl10",
        "data": "tv",
        "size": None,
        "fraction": None,
        "epochs": 1,
    }
    result = oc.run(oc.Config(**settings), after_step=lambda step: seen.append(step.views.shape))
    assert seen == [(16, 3, 64, 64)] and result["images"]["pretrain"] == 10


def test_a_pickle_that_is_not_the_official_one_is_never_opened(official, monkeypatch):
    Path("tv", CIFAR10.base_folder, "test_batch").write_bytes(pickle.dumps("other"))
    monkeypatch.setattr(pickle, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    with pytest.raises(ValueError, match="missing or damaged"):
        oc.load_dataset(oc.Config(dataset="cifar10", data="tv"))


@pytest.mark.parametrize("name", ["cifar10", "stl10"])
def test_a_broken_download_names_the_manual_route_and_the_next_starts_clean(
    name, official, monkeypatch
):
    source = oc.OFFICIAL[name]
    whole = Path(shutil.make_archive("x", "gztar", "tv", source.base_folder)).read_bytes()
    monkeypatch.setattr(source, "tgz_md5", hashlib.md5(whole).hexdigest())
    served = iter([whole[:100], whole])
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr(
        "torchvision.datasets.utils._urlretrieve",
        lambda url, path: Path(path).write_bytes(next(served)),
    )
    with pytest.raises(ValueError, match="by hand") as refusal:
        oc.load_dataset(oc.Config(dataset=name))
    advice = str(refusal.value).partition(" add ")[2].replace("FILE", "x.tar.gz")
    advised = oc.Config(**vars(oc.Parser("").parse_args(advice.split())))
    assert advised.settings == oc.Config(dataset=name).settings
    assert torch.equal(oc.load_dataset(oc.Config(dataset=name)).train, official[name])


def test_a_stalled_download_ends_with_the_manual_route(monkeypatch):
    waits, wait = [], socket.setdefaulttimeout
    monkeypatch.setattr(
        socket, "setdefaulttimeout", lambda s: waits.append(s) or wait(s and s / 100)
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{silent.getsockname()[1]}/x.tar.gz")
        with pytest.raises(ValueError, match="TimeoutError.*by hand"):
            oc.run(oc.Config(width=1))
    assert 2 * waits[0] < 60 and socket.getdefaulttimeout() is None  # torchvision may try twice


@pytest.mark.parametrize(
    "train, test",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "test"),
        ("Training Data", "Holdout"),
        ("TrainImages", "ValImages"),
        ("train2017", "val2017"),
        ("pets-train-v2", "pets-test-v2"),
    ],
)
def test_splits_are_told_by_their_place_and_sibling_however_they_are_spelled(train, test):
    classes(f"d/{train}", 5), classes(f"d/{test}", 2)
    images = oc.load_images("d")
    assert_labelled(images, 15, 6)
    assert images.test_files[0] == f"{test}/a/0.png" and not images.notes


@pytest.mark.parametrize(
    "folders",
    [
        "test tube, train",
        "bus, test tube, train",
        "bus, car, test, train",
        "constraint, protest, trainers",
    ],
)
def test_classes_may_be_named_like_splits(folders):
    for folder in folders.split(", "):
        put(f"d/{folder}/0.png")
    assert oc.load_images("d").classes == sorted({f.split("/")[0] for f in folders.split(", ")})


def test_loose_images_in_split_folders_have_no_labels():
    for name in ("train_images/0", "train_images/1", "train_images/2", "test_images/0"):
        put(f"d/{name}.png")
    Path("d/train.csv").touch()
    images = oc.load_images("d")
    assert (images.classes, len(images.train), len(images.test)) == ([], 3, 0)
    assert "no probe" in images.notes[0] and "test_images/0.png" in images.notes[1]


@pytest.mark.parametrize("unlabelled", ["val/images", "test/unknown", "unlabelled/heap"])
def test_a_split_without_labels_is_left_out_with_a_note(unlabelled):
    for i in range(5):
        put(f"d/train/n01/images/{i}.png"), put(f"d/train/n02/images/{i}.png")
        put(f"d/{unlabelled}/{i % 4}.png")
    images = oc.load_images("d")
    assert (images.classes, len(images.train), len(images.test)) == (["n01", "n02"], 8, 2)
    assert "20%" in images.notes[0] and unlabelled in images.notes[1]


def test_a_zip_with_backslashes_reads_as_its_folder_does():
    classes("d/train", 5), classes("d/test", 2)
    with zipfile.ZipFile("windows.zip", "w") as zipped:
        for path in sorted(Path("d").rglob("*")):
            name = "\\".join(path.parts[1:]) + "\\" * path.is_dir()
            zipped.writestr(name, b"" if path.is_dir() else path.read_bytes())
    zipped, folder = oc.load_images("windows.zip"), oc.load_images("d")
    assert zipped.checksum == folder.checksum and zipped.train_files == folder.train_files


def test_each_row_keeps_its_file_name_and_a_single_file_loads():
    classes("d/my set", 5)
    for images in (oc.load_images("d"), oc.load_images("d")):  # the second from the cache
        files, rows = images.train_files + images.test_files, torch.cat([images.train, images.test])
        assert sorted(files) == [f"my set/{name}/{i}.png" for name in "abc" for i in range(5)]
        assert rows[:, :2, 0, 0].tolist() == [[SHADES[f[7]], int(f[9])] for f in files]
    one = oc.load_images(f"d/{files[3]}")
    assert torch.equal(one.train, rows[3:4]) and one.train_files == [Path(files[3]).name]


def test_a_tiff_that_declares_12_bits_is_scaled_by_them():
    tags = {256: 2, 257: 2, 258: 12, 259: 1, 262: 1, 273: 110, 278: 2, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    pixels = bytes.fromhex("fff800fff800")  # 4095 and 2048, in each of two rows
    Path("x.tif").write_bytes(b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4) + pixels)
    assert oc.load_images("x.tif", 2).train[0, 0].tolist() == [[255, 128]] * 2


@pytest.mark.parametrize("brightest", [255, 4095])
@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_16_bit_set_that_uses_few_of_its_bits_is_refused(suffix, brightest):
    dark = np.full((8, 8), brightest, np.uint16)
    dark[7, 7] = 65535  # a hot pixel
    put(f"d/dark.{suffix}", Image.fromarray(dark))
    with pytest.raises(ValueError, match=f"16-bit.*dark.{suffix}.*bit depth"):
        oc.load_images("d")
    put(f"d/light.{suffix}", Image.fromarray(np.full((8, 8), 65535, np.uint16)))
    assert oc.load_images("d").train[:, 0, 0, 0].tolist() == [round(brightest / 257), 255]


def test_odd_metadata_does_not_block_good_pixels():
    entries = struct.pack("<HHII", 0x0112, 3, 1, 3) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    image = Image.new("L", (32, 32))
    image.paste(255, (0, 0, 32, 16))
    put("d/x.jpg", image, exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4))
    pixels = oc.load_images("d").train[0]
    assert pixels[:, :14].max() < 15 and pixels[:, 18:].min() > 240


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_the_first_frame_of_several_is_read(suffix):
    first, second = (Image.new("L", (8, 8), shade) for shade in (50, 200))
    put(f"x.{suffix}", first, save_all=True, append_images=[second])
    assert oc.load_images(f"x.{suffix}").train.unique().tolist() == [50]


@pytest.mark.parametrize("fault", ["a plain file", "read-only"])
def test_images_load_without_a_cache(fault, monkeypatch):
    def refuse(path, *args, **options):  # permissions would not stop root
        if str(oc._cache()) in str(path):
            raise PermissionError(path)
        return mkdir(path, *args, **options)

    classes("d", 5)
    mkdir = os.mkdir
    if fault == "read-only":
        monkeypatch.setattr(os, "mkdir", refuse)
    else:
        Path(os.environ["XDG_CACHE_HOME"]).touch()
    for path in ("d", shutil.make_archive("x", "zip", "d")):
        assert_labelled(oc.load_images(path), 12, 3)


def test_images_cached_by_another_release_are_read_afresh(monkeypatch, capsys):
    put("x.png"), oc.load_images("x.png")
    monkeypatch.setattr(oc, "CODE", "99")
    oc.load_images("x.png")
    assert capsys.readouterr().err.count("reading") == 2


def test_a_run_says_what_it_found_and_does_not_read_its_own_output(monkeypatch, capsys):
    classes("d", 5), monkeypatch.chdir("d")
    config = oc.Config(**TINY | {"data": ".", "fraction": 1, "method": "dcl"})
    first = oc.run(config)
    before_training = capsys.readouterr().err.partition("epoch 1")[0]
    assert "3 classes: 'a', 'b', 'c'\n12 training images and 3 test" in before_training
    put("runs/cifar10/figure1.png")
    assert oc.run(config) == first and oc.load_images("../d").classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    "folders, named",
    [
        ("bus/day bus/night train/day train/night", "'bus', 'train'"),
        ("entrenamiento/gato entrenamiento/perro prueba/gato prueba/perro", "'entrenamiento'"),
        ("data/train/cat data/train/dog data/test/cat data/test/dog samples", "'data'"),
        ("bus car train/steam train/electric", "'train'"),
    ],
)
def test_class_folders_that_hold_folders_are_refused_and_the_remedy_works(folders, named):
    for folder in folders.split():
        put(f"d/{folder}/0.png")
    with pytest.raises(ValueError, match=f"{named}.*under train/, or give the inner folder"):
        oc.load_images("d")
    os.renames("d", "e/train")
    tops = sorted({folder.partition("/")[0] for folder in folders.split()})
    assert oc.load_images("e").classes == oc.load_images("e/train").classes == tops


def test_a_test_split_of_other_classes_says_how_to_pretrain_on_the_training_split():
    classes("d/train", 5), put("d/test/x/0.png"), put("d/test/y/0.png")
    with pytest.raises(ValueError, match="'x', 'y'.*give the training folder alone"):
        oc.load_images("d")
    assert_labelled(oc.load_images("d/train"), 12, 3)


def test_a_folder_of_archives_names_them():
    (
        classes("e", 1),
        shutil.make_archive("d/train", "zip", "e"),
        shutil.make_archive("d/test", "zip", "e"),
    )
    with pytest.raises(ValueError, match="'test.zip', 'train.zip'; unpack"):
        oc.load_images("d")


@pytest.mark.parametrize("kind", ["text", "profile"])
def test_a_png_with_an_editors_long_notes_loads(kind):
    notes, limit = PngImagePlugin.PngInfo(), PngImagePlugin.MAX_TEXT_CHUNK
    notes.add_text("history", "x" * 2**21, zip=True)
    options = {"pnginfo": notes} if kind == "text" else {"icc_profile": bytes(2**21)}
    put("x.png", Image.new("L", (8, 8), 9), **options)
    assert oc.load_images("x.png").train.unique().tolist() == [9]
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_a_16_bit_tiff_in_planes_is_refused_and_not_read_as_black():
    tags = [(256, 1, 1), (257, 1, 1), (258, 3, 134), (259, 1, 1), (262, 1, 2), (273, 3, 146)]
    tags += [(277, 1, 3), (278, 1, 1), (279, 3, 158), (284, 1, 2)]
    entries = b"".join(struct.pack("<HHII", tag, 4, count, value) for tag, count, value in tags)
    arrays = struct.pack("<9I3H", 16, 16, 16, 170, 172, 174, 2, 2, 2, 0xFF00, 0x8000, 0x4000)
    Path("x.tif").write_bytes(b"II*\0\x08\0\0\0\x0a\0" + entries + bytes(4) + arrays)
    with pytest.raises(ValueError, match="x.tif.*separate planes.*convert"):
        oc.load_images("x.tif")


def test_only_files_and_folders_leave_a_tar():
    put("x.png")
    with tarfile.open("x.tar", "w") as tar:
        tar.add("x.png")
        for name, kind in (("link.png", tarfile.SYMTYPE), ("pipe.png", tarfile.FIFOTYPE)):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "x.png"
            tar.addfile(member)
    images = oc.load_images("x.tar")
    assert images.train_files == ["x.png"] and "'link.png', 'pipe.png'" in images.notes[-1]


@pytest.mark.parametrize("name", oc.STL10_FILES)
def test_a_missing_or_short_stl10_file_is_named(name, official):
    os.rename("tv/stl10_binary", "any name")
    assert len(oc.load_images("any name").test) == 10  # with no unlabelled images
    os.truncate(f"any name/{name}", os.path.getsize(f"any name/{name}") // 2)
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        oc.load_images("any name")
    os.remove(f"any name/{name}")
    with pytest.raises(ValueError, match=f"{name} is missing"):
        oc.load_images("any name")
