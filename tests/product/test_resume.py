"""No interruption, full disk or damaged file loses a run, and no run overwrites another."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from toys import ROOT, TINY, flags

import ocsvm_contrastive as oc

DCL = TINY | {"method": "dcl", "out": "run"}


def interrupt(config, at=6, by=signal.SIGINT):
    def send(step):
        if step.number == at:
            signal.raise_signal(by)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            oc.run(config, after_step=send)
    finally:
        signal.signal(signal.SIGINT, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def assert_same_run(*folders):
    weights = [torch.load(f"{f}/encoder.pt", weights_only=True)["encoder"] for f in folders]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    a, b = (json.loads(Path(f, "result.json").read_text()) for f in folders)
    assert a["accuracy"] == b["accuracy"]
    assert [e["loss"] for e in a["history"]] == [e["loss"] for e in b["history"]]


@pytest.mark.parametrize("by", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("method, at", [("svm", 6), ("dcl", 1), ("dcl", 4), ("dcl", 8)])
def test_an_interrupted_run_ends_bit_for_bit_where_an_unbroken_one_does(method, at, by):
    config, steps = oc.Config(**DCL | {"method": method}), []
    oc.run(oc.Config(**DCL | {"method": method, "out": "whole"}))
    interrupt(config, at, by)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    result = oc.run(config, after_step=lambda step: steps.append(step.number))
    assert steps == list(range(at + 1, 9)) and len(result["stretches"]) == 1
    assert_same_run("run", "whole")


def test_the_papers_probe_carries_on_bit_for_bit_from_within_an_epoch(monkeypatch):
    settings = DCL | {"probe": "augmented", "holdout": 0.25}
    whole = oc.run(oc.Config(**settings | {"out": "whole"}))
    batches, cropped = [], oc._Frozen.cropped

    def stop_at_every_third(self, index):
        batches.append(len(index))
        if len(batches) % 3 == 0:
            signal.raise_signal(signal.SIGTERM)
        return cropped(self, index)

    monkeypatch.setattr(oc._Frozen, "cropped", stop_at_every_third)
    for _ in range(6):
        with pytest.raises(oc.Interrupted):
            oc.run(oc.Config(**settings))
    fits = torch.load("run/checkpoint.pt")["probes"]
    assert {name: fit["steps"] for name, fit in fits.items()} == {"test": 8, "validation": 4}
    result = oc.run(oc.Config(**settings))
    assert [result[key] for key in oc.SCORES] == [whole[key] for key in oc.SCORES]


def test_a_run_saves_by_the_clock_and_not_by_the_epoch(monkeypatch):
    now, saves, save = [0.0], [], oc._save

    def note(path, content):
        if path.name == "checkpoint.pt":
            saves.append(4 * len(content["history"]) + len(content["logs"]))
        save(path, content)

    monkeypatch.setattr(oc.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(oc, "_save", note)
    oc.run(oc.Config(**DCL), after_step=lambda step: now.__setitem__(0, 101.0 * step.number))
    assert saves == [3, 6, 8]


def test_a_signal_after_the_last_step_keeps_the_result_and_still_ends_the_program(monkeypatch):
    monkeypatch.setattr(oc, "knn_accuracy", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(oc.Interrupted):
        oc.run(oc.Config(**DCL))
    assert Path("run/result.json").exists()


def test_the_result_says_what_made_each_stretch(monkeypatch):
    interrupt(oc.Config(**DCL), at=3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    first, second = oc.run(oc.Config(**DCL))["stretches"]
    assert (first["from_step"], second["from_step"], second["hardware"]["threads"]) == (0, 3, 77)
    assert first["precision"] == "float32" and first["versions"]["torch"] == torch.__version__
    assert torch.cpu.get_capabilities()["cpu_name"] in first["hardware"]["device"]
    blob = subprocess.check_output(["git", "hash-object", ROOT / "ocsvm_contrastive.py"], text=True)
    assert first["code"] == blob[:12]


def test_a_failing_disk_is_not_blamed_on_the_checkpoint(monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    interrupt(oc.Config(**DCL))
    monkeypatch.setattr(zipfile, "_EndRecData", fail)  # zipfile calls that a bad zip
    with pytest.raises(SystemExit, match="Input/output error.*checkpoint.pt"):
        oc.main(flags(**DCL))


@pytest.mark.filterwarnings("ignore:flock")
def test_without_flock_a_lock_left_on_another_host_is_named_and_not_awaited_for_ever(monkeypatch):
    def no_flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", no_flock)
    monkeypatch.setattr(oc, "STALE_AFTER", 0.1)
    interrupt(oc.Config(**DCL))
    Path("run/.lock").write_text("12345\nanother-host\n")
    with pytest.raises(ValueError, match="remove 'run/.lock'"):
        oc.run(oc.Config(**DCL))
    with pytest.raises(ValueError, match="remove"), oc.locked(Path("run/.lock"), wait=float("inf")):
        pass
    Path("run/.lock").unlink()
    assert len(oc.run(oc.Config(**DCL))["history"]) == 2


def test_a_kill_in_the_middle_of_a_save_is_survived():
    script = f"""import os, sys; sys.path.insert(0, {str(ROOT)!r}); import ocsvm_contrastive as oc
def fsync(fd):
    if os.path.exists("run/checkpoint.pt"):
        os.ftruncate(fd, 100), os.kill(os.getpid(), 9)
os.fsync = fsync
oc.SAVE_EVERY = 0
oc.main()"""
    killed = subprocess.run([sys.executable, "-c", script, *flags(**DCL)])
    assert killed.returncode == -signal.SIGKILL
    assert list(Path("run").glob("*.partial"))
    oc.main(flags(**DCL))  # so the dead process's lock blocks nothing
    assert not list(Path("run").glob("*.partial"))
    oc.run(oc.Config(**DCL | {"out": "whole"}))
    assert_same_run("run", "whole")


def test_a_finished_run_is_returned_and_not_repeated():
    first, before = oc.run(oc.Config(**DCL)), contents("run")
    assert oc.run(oc.Config(**DCL | {"out": Path("run")})) == first and contents("run") == before


@pytest.mark.parametrize("finished", [False, True])
def test_other_settings_or_images_are_refused_and_overwrite_nothing(finished, monkeypatch):
    (oc.run if finished else interrupt)(oc.Config(**DCL))
    before = contents("run")
    with pytest.raises(ValueError, match="other settings.*seed was 0.*--out"):
        oc.run(oc.Config(**DCL, seed=1))
    monkeypatch.setattr(oc, "load_dataset", lambda config: oc.shapes(16, 2048, 1023))
    with pytest.raises(ValueError, match="images was"):
        oc.run(oc.Config(**DCL))
    assert contents("run") == before


def test_a_full_disk_keeps_the_last_checkpoint():
    resource = pytest.importorskip("resource")
    interrupt(oc.Config(**DCL))
    before, limits = contents("run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="cannot write.*checkpoint.pt.*free some disk space"):
            oc.main(flags(**DCL))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents("run") == before and len(oc.run(oc.Config(**DCL))["history"]) == 2


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("damage", ["cut", "flipped", "code", "foreign", "newer"])
def test_a_bad_checkpoint_is_named_and_kept(damage):
    interrupt(oc.Config(**DCL))
    path = Path("run/checkpoint.pt")
    data, saved = path.read_bytes(), torch.load(path)
    weight = saved["encoder"]["head.2.weight"].numpy().tobytes()
    if damage in ("cut", "flipped"):
        path.write_bytes(data[:999] if damage == "cut" else data.replace(weight, weight[::-1]))
    else:
        others = {"code": saved | {"x": Payload()}, "foreign": {"format_version": 1}}
        torch.save(others.get(damage, saved | {"format_version": 99}), path)
    before = contents("run")
    with pytest.raises(ValueError, match="checkpoint.pt.*(damaged|newer release)"):
        oc.run(oc.Config(**DCL))
    assert contents("run") == before and not Path("unpickled").exists()


def test_a_checkpoint_of_format_1_still_opens_and_resumes():
    Path("run").mkdir()
    Path("run/checkpoint.pt").write_bytes((ROOT / "tests/product/format-1.checkpoint").read_bytes())
    assert oc.load_encoder("run/checkpoint.pt")(torch.rand(2, 3, 16, 16)).shape == (2, 128)
    first = torch.load("run/checkpoint.pt")["history"][0]
    history = oc.run(oc.Config(**DCL | {"width": 1}, resume=True))["history"]
    assert len(history) == 2 and history[0] == first


def test_a_second_run_on_one_folder_is_refused():
    refusals = []

    def start_another(step):
        if step.number in (1, 5):
            with pytest.raises(ValueError, match="another run is using.*--out") as refusal:
                oc.run(oc.Config(**DCL))
            refusals.append(refusal)

    oc.run(oc.Config(**DCL), after_step=start_another)
    oc.run(oc.Config(**DCL | {"out": "whole"}))
    assert len(refusals) == 2
    assert_same_run("run", "whole")


def fixed(epochs, out="run"):
    return oc.Config(**DCL | {"schedule": "fixed", "epochs": epochs, "out": out})


def test_a_longer_run_ends_where_an_unbroken_one_does_and_sets_the_shorter_ones_files_aside():
    oc.run(fixed(1))
    before = contents("run")
    interrupt(fixed(3), at=8)
    assert contents("run/epochs-1") == {k: before[k] for k in ("encoder.pt", "result.json")}
    assert not Path("run/result.json").exists()
    oc.run(fixed(2, "two"))
    torch.testing.assert_close(*(oc.load_encoder(f).state_dict() for f in ("run", "two")))
    assert oc.run(fixed(3))["config"]["epochs"] == 3
    oc.run(fixed(3, "whole"))
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    "first, second, stop, reason",
    [
        (oc.Config(**DCL), oc.Config(**DCL | {"epochs": 3}), None, "2 epochs.*cosine"),
        (fixed(2), fixed(1), None, "trained for longer"),
        (fixed(2), fixed(3), 6, "after_step ended early"),
    ],
)
def test_a_run_that_cannot_be_continued_says_why(first, second, stop, reason):
    oc.run(first, after_step=lambda step: step.number == stop)
    before = contents("run")
    with pytest.raises(ValueError, match=reason):
        oc.run(second)
    assert contents("run") == before


def test_an_encoder_can_be_pickled_whole():
    encoder, x = oc.Encoder(oc.Config(width=16)).eval(), torch.rand(2, 3, 8, 8)
    torch.save(encoder, "whole.pt")
    assert torch.equal(torch.load("whole.pt", weights_only=False)(x), encoder(x))


def test_every_stored_tensor_is_moved_to_the_cpu():
    class Elsewhere(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return torch.ones(1) if func is torch.Tensor.cpu else NotImplemented

    oc._save(Path("x.pt"), {"optimiser": {"state": [torch.zeros(1).as_subclass(Elsewhere)]}})
    assert torch.load("x.pt")["optimiser"]["state"] == [1]


STORED = {"method": "dcl", "width": 1, "size": 8, "batch_size": 4, "probe_epochs": 1}
STORED |= {"probe": "cached", "device": "cpu", "resume": True}


def test_a_format_1_run_on_a_users_images_opens_and_continues():
    shutil.unpack_archive(ROOT / "tests/product/format-1.zip")
    stored = json.loads(Path("finished/result.json").read_text())
    settings = STORED | {"data": "photos", "out": "finished", "epochs": 1}
    with pytest.raises(ValueError, match="other code.*--resume"):
        oc.run(oc.Config(**settings | {"resume": False}))
    assert oc.run(oc.Config(**settings)).items() >= stored.items()
    longer = oc.run(oc.Config(**STORED, data="photos", out="finished", epochs=2))
    assert len(longer["history"]) == 2 and longer["history"][0] == stored["history"][0]
    assert [stretch["code"] for stretch in longer["stretches"]] == [None, oc.CODE]


def test_a_format_1_run_on_misread_images_opens_and_says_why_it_cannot_resume():
    shutil.unpack_archive(ROOT / "tests/product/format-1.zip")
    assert oc.load_encoder("of-misread")(torch.rand(2, 3, 8, 8)).shape == (2, 128)
    with pytest.raises(ValueError, match="images was"):
        oc.run(oc.Config(**STORED, data="misread", out="of-misread", epochs=1))
