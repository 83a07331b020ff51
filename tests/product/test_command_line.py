"""The command line, as a lone file and as an installed command."""

import os
import re
import runpy
import shutil
import subprocess
import symtable
import sys
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toys import ROOT, TINY, Unit, flags

import ocsvm_contrastive as oc


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--method simclr", "--method is 'simclr'.*one of svm"),
        ("--triplets 5", "infeasible.*raise C to 0.2"),
        ("--triplets 16256", "from 1 to 16128"),
        ("--triplets many", "'all' or a number"),
        ("--triplets all --exact", "GiB.*fewer triplets"),
        ("--device cuda:99", "not available; use cpu"),
        ("--epochs 0", r"--epochs is 0.*\[1, inf\)"),
        ("--epochs 1.5", "invalid int"),
        ("--lr nan", "--lr is nan"),
        ("--eta -1", "--eta is -1"),
        ("--ridge inf", "--ridge is inf"),
        ("--method anchor-svm --triplets 100 --C 0.005", "infeasible.*one anchor.*raise C"),
        ("--holdout 1", "--holdout is 1"),
        ("--epoch 3", "unrecognized.*--help"),
        ("--data absent", "does not exist"),
        ("--dataset custom", "needs --data"),
    ],
)
def test_an_impossible_setting_is_refused_in_one_line_before_any_work(arguments, cause, capsys):
    with pytest.raises(SystemExit, match=cause) as refusal:
        oc.main(arguments.split())
    assert "\n" not in str(refusal.value) and not capsys.readouterr().err and not os.listdir()


def test_help_gives_every_flag_and_its_default(capsys):
    with pytest.raises(SystemExit):
        oc.main(["--help"])
    entries = capsys.readouterr().out.split("\n  --")[1:]
    assert [entry.split()[0] for entry in entries] == [
        f.name.replace("_", "-") for f in fields(oc.Config)
    ]
    assert all("default" in entry for entry in entries)


def test_running_out_of_gpu_memory_names_the_flag_to_lower(monkeypatch):
    def exhaust(*args, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(oc._Replayer, "batch_norm", exhaust)
    with pytest.raises(SystemExit, match="out of memory; lower --batch-size"):
        oc.main(flags(**TINY))


def test_a_failed_allocation_on_a_cpu_gives_the_same_line(monkeypatch):
    monkeypatch.setattr(oc._Replayer, "batch_norm", lambda *_, **__: torch.empty(2**60 // 4))
    with pytest.raises(SystemExit, match="^error: out of memory; lower --batch-size"):
        oc.main(flags(**TINY))


def test_the_file_cut_off_after_part_one_trains_a_toy_network_by_algorithm_1():
    source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
    Path("part1.py").write_text(source[: source.index("# PART II.")], "utf-8")
    part, data = SimpleNamespace(**runpy.run_path("part1.py")), torch.randn(64, 6)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4), Unit())
    optimiser, noise = torch.optim.SGD(model.parameters(), 0.3), torch.tensor([0, 0, 0, 2, 2, 2])

    def views(x):
        return x.repeat(2, 1) + noise * torch.randn(2 * len(x), 6)

    def ordered():
        f = part.triplet_values(model(views(data)), part.sample_triplets(64))
        return float((f < 0).float().mean())

    before = ordered()
    for _ in range(80):
        batch = views(data[torch.randperm(64)[:16]]), part.sample_triplets(16, 20)
        part.scp_step(model, optimiser, *batch, 0.15)
    assert ordered() > before + 0.15 and part.triplet_kernel(model, *batch).shape == (20, 20)
    assert part.contrastive_loss("dcl", model(batch[0]), batch[1]) < 0


@pytest.mark.parametrize("part", ["PART II", "PART III", "APPENDIX A", "APPENDIX B"])
def test_nothing_above_a_part_uses_a_name_from_it_or_below(part):
    source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
    scopes = [symtable.symtable(source[: source.index(f"# {part}.")], "above", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    used = {s.get_name() for scope in scopes for s in scope.get_symbols() if s.is_global()}
    defined = {s.get_name() for s in scopes[0].get_symbols() if s.is_local()}
    assert "torch" in used and not (used - defined) & {k for k in vars(oc) if k[:2] != "__"}


def test_the_docstring_names_every_part_and_seam_and_only_what_each_part_holds():
    source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
    parts = dict(re.findall(r"^# (\w+ [IAB]+)\. (.*?)(?=^# ===|\Z)", source, re.M | re.S))
    listed = dict(re.findall(r"^    ([A-Z]+ [IAB]+) +(.*)", oc.__doc__, re.M))
    assert list(listed) == list(parts) and len(parts) == 5
    for part, line in listed.items():
        for name in re.findall(r"`(\w+)`", line):
            assert re.search(rf"^(def|class) {name}\b", parts[part], re.M), name
    joined = re.findall(r"^(\w+)\W.*# Seam$", parts["APPENDIX A"] + parts["APPENDIX B"], re.M)
    assert sorted(joined) == sorted(re.findall(r"^    `(\w+)`", oc.__doc__, re.M))


def test_every_exported_name_is_documented():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for name in oc.__all__:
        assert hasattr(oc, name) and re.search(rf"`{name}[`(]", manual), name


def test_pasted_into_a_notebook_it_starts_nothing_and_runs_but_reuses_only_when_asked():
    cell = {"__name__": "__main__", "get_ipython": None}
    exec((ROOT / "ocsvm_contrastive.py").read_text("utf-8"), cell)
    settings = TINY | {"method": "dcl", "out": "run"}
    first = cell["run"](cell["Config"](**settings))
    with pytest.raises(ValueError, match="other code.*--resume"):
        cell["run"](cell["Config"](**settings))
    assert cell["run"](cell["Config"](**settings, resume=True)) == first


def test_a_run_first_names_its_protocol_and_each_departure_from_the_papers(capsys):
    assert oc.Config(method="dcl").departures == oc.Config(exact=True).departures == {}
    assert oc.Config(method="dcl", data="x").departures == {"fraction": 0.25, "probe": "augmented"}
    assert oc.Config(small=True).departures == {"width": 64, "stem_stride": 1, "tol": 0}
    oc.main(flags(**TINY, method="dcl"))
    protocol, departures, *_ = capsys.readouterr().err.splitlines()
    assert protocol == "protocol: shapes" and "width 2 (not 64)" in departures


def test_the_file_runs_when_copied_alone():
    shutil.copy(ROOT / "ocsvm_contrastive.py", "lone.py")
    command = [sys.executable, "-I", "lone.py", *flags(**TINY, exact=True, out="a b/{c}")]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("accuracy ") and Path("a b/{c}/result.json").exists()


def test_the_installed_command_runs_outside_the_checkout():
    pytest.importorskip("setuptools", minversion="70.1")
    Path("source").mkdir()
    for name in ("ocsvm_contrastive.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    install = "-m pip install -q --no-deps --no-index --no-build-isolation --target site ./source"
    subprocess.run([sys.executable, *install.split()], check=True)
    command = ["site/bin/ocsvm-contrastive", *flags(**TINY, method="none", out="run")]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert Path("run/result.json").exists()
