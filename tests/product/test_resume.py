"""No interruption, full disk or damaged file loses a run, and no run overwrites another."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import ROOT, TINY, flags, put

import ocsvm_contrastive as oc

DCL = TINY | {"method": "dcl", "out": "run"}


def interrupt(config, at=6):
    def press_ctrl_c(step):
        if step.number == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        oc.run(config, after_step=press_ctrl_c)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def assert_same_run(*folders):
    weights = [torch.load(f"{f}/encoder.pt", weights_only=True)["encoder"] for f in folders]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    a, b = (json.loads(Path(f, "result.json").read_text()) for f in folders)
    assert a["accuracy"] == b["accuracy"]
    assert [e["loss"] for e in a["history"]] == [e["loss"] for e in b["history"]]


@pytest.mark.parametrize("method", ["svm", "dcl"])
def test_an_interrupted_run_ends_bit_for_bit_where_an_unbroken_one_does(method):
    config, steps = oc.Config(**DCL | {"method": method}), []
    oc.run(oc.Config(**DCL | {"method": method, "out": "whole"}))
    interrupt(config)
    assert torch.load("run/checkpoint.pt", weights_only=True)["format_version"] == 1
    oc.run(config, after_step=lambda step: steps.append(step.number))
    assert steps == [5, 6, 7, 8]
    assert_same_run("run", "whole")


def test_a_kill_in_the_middle_of_a_save_is_survived():
    script = f"""import os, sys; sys.path.insert(0, {str(ROOT)!r}); import ocsvm_contrastive as oc
def fsync(fd):
    if os.path.exists("run/checkpoint.pt"):
        os.ftruncate(fd, 100), os.kill(os.getpid(), 9)
os.fsync = fsync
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
    with pytest.raises(ValueError, match="other images"):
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
    history = oc.run(oc.Config(**DCL | {"width": 1}))["history"]
    assert len(history) == 2 and history[0] == first


def test_a_second_run_on_one_folder_is_refused():
    refusals = []

    def start_another(step):
        if step.number in (1, 5):  # before the first checkpoint, and after it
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
    interrupt(fixed(3), at=10)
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
        (fixed(2), fixed(3), 6, "after_step steered"),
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
STORED |= {"probe": "cached", "device": "cpu"}


def test_a_format_1_run_on_a_users_images_opens_and_continues():
    shutil.unpack_archive(ROOT / "tests/product/format-1.zip")
    stored = json.loads(Path("finished/result.json").read_text())
    assert oc.run(oc.Config(**STORED, data="photos", out="finished", epochs=1)) == stored
    longer = oc.run(oc.Config(**STORED, data="photos", out="finished", epochs=2))
    assert len(longer["history"]) == 2 and longer["history"][0] == stored["history"][0]


def test_a_format_1_run_on_misread_images_opens_and_says_why_it_cannot_resume():
    shutil.unpack_archive(ROOT / "tests/product/format-1.zip")
    assert oc.load_encoder("of-misread")(torch.rand(2, 3, 8, 8)).shape == (2, 128)
    with pytest.raises(ValueError, match="other images"):
        oc.run(oc.Config(**STORED, data="misread", out="of-misread", epochs=1))


def nudge(step):
    step.encoder.head[2].bias.data += 1


@pytest.mark.parametrize("hook", [lambda step: True, nudge])
def test_a_run_that_a_hook_steered_is_not_returned_as_the_plain_one(hook):
    oc.run(oc.Config(**DCL), after_step=hook)
    with pytest.raises(ValueError, match="after_step steered.*--out"):
        oc.run(oc.Config(**DCL))


def test_a_hook_is_used_or_refused_and_never_skipped():
    config, calls = oc.Config(**DCL | {"out": None}), []
    plain = oc.run(config, after_step=lambda step: None)
    assert oc.run(config) == plain  # a hook that only looked made no other run
    with pytest.raises(ValueError, match="no steps left for after_step"):
        oc.run(config, after_step=print)

    def more(encoder, views):
        return calls.append(1) or torch.ones(len(views), 1, 128)

    assert oc.run(config, add_negatives=more)["history"] != plain["history"] and len(calls) == 8
    with pytest.raises(ValueError, match="other code made.*add_negatives was None"):
        oc.run(oc.Config(**DCL | {"out": config.folder}), add_negatives=more)


def test_the_module_knows_its_released_source():
    assert oc.provenance() == {}, f"to release this edit, set _RELEASED to {oc._SOURCE}"


def test_an_edited_module_trains_again_or_names_the_edit():
    def copy_of_the_module(old, new):
        source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
        assert old in source
        Path("copy.py").write_bytes(source.replace(old, new).encode())
        return runpy.run_path("copy.py")

    settings = DCL | {"out": None}
    first, _ = oc.run(oc.Config(**settings)), oc.run(oc.Config(**DCL))
    resaved = copy_of_the_module("\n", "\r\n")
    assert resaved["run"](resaved["Config"](**settings)) == first
    edited = copy_of_the_module("(t.f / t.tau - t.log_sum).exp()", "(t.f - t.log_sum).exp()")
    again = edited["run"](edited["Config"](**settings))
    assert again["history"][0]["loss"] != first["history"][0]["loss"]
    with pytest.raises(ValueError, match="edit of the module"):
        edited["run"](edited["Config"](**DCL))
    with pytest.raises(ValueError, match="edit of the module"):
        oc.run(oc.Config(**again["config"]))


@pytest.mark.parametrize(
    "change, says", [("rename", "classes was.*'b'.*'c'"), ("add", "train': 8")]
)
def test_changed_photos_are_refused_with_what_changed(change, says):
    for i in range(10):
        put(f"d/{'ab'[i % 2]}/{i}.png")
    config = oc.Config(**DCL | {"data": "d", "fraction": 1, "out": None})
    oc.run(config)
    os.rename("d/b", "d/c") if change == "rename" else put("d/a/new.png")
    with pytest.raises(ValueError, match=f"other images.*{says}"):
        oc.run(config)
