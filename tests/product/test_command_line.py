"""The command line, as a lone file and as an installed command."""

import os
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from toys import ROOT, TINY, flags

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
    def exhaust(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(oc._ForwardRules, "batch_norm", exhaust)
    with pytest.raises(SystemExit, match="out of memory; lower --batch-size"):
        oc.main(flags(**TINY))


def test_a_failed_allocation_on_a_cpu_gives_the_same_line(monkeypatch):
    monkeypatch.setattr(oc._ForwardRules, "batch_norm", lambda *args: torch.empty(2**60 // 4))
    with pytest.raises(SystemExit, match="^error: out of memory; lower --batch-size"):
        oc.main(flags(**TINY))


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
