"""Each study runs at a tiny size, and the docs show what the result files hold."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import ROOT, TINY, flags

import ocsvm_contrastive as oc
from studies import docs, records
from studies.benchmarks import agreement, loading, step
from studies.companions import biases, common, drift, overlap
from studies.paper import quick


def test_every_table_in_the_docs_is_what_its_result_file_gives(monkeypatch):
    monkeypatch.setattr(oc, "_dataset", lambda config: pytest.fail("read the images"))
    parts, shown = docs.everything(ROOT), set()
    for page in docs.pages(ROOT):
        text = page.read_text(encoding="utf-8")
        assert docs.filled(text, parts) == text, "run: bash reproduce.sh docs"
        shown |= set(docs.pictures(text))
    assert shown == {picture.stem for picture in ROOT.glob("docs/*.png")}


def test_the_runs_that_the_docs_average_differ_only_in_their_seed():
    found = records.read(ROOT / "studies/results/paper.jsonl")
    for row, seeds in records.grouped(found, "label", "method", "triplets", "epochs").items():
        first, *others = (record["config"] | {"seed": 0} for record in seeds)
        assert all(config == first for config in others), row


def test_rebuilding_the_docs_mends_an_edited_table_and_redraws_a_picture():
    shutil.copytree(ROOT / "studies/results", "studies/results"), Path("docs").mkdir()
    stale = "<!-- biases/minimisers -->\n| 100 |\n<!-- end -->\n![x](docs/biases-hypercube.png)"
    Path("README.md").write_text(stale)
    docs.main([], Path())
    assert (
        "| 100 |" not in Path("README.md").read_text()
        and "| spurious |" in Path("README.md").read_text()
    )
    assert Path("docs/biases-hypercube.png").read_bytes().startswith(b"\x89PNG")


def test_every_link_in_the_docs_leads_somewhere():
    for page in docs.pages(ROOT):
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), (page.name, link)


@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/results/*")), ids=lambda path: path.name)
def test_every_result_names_its_settings_hardware_and_commit(path):
    for line in records.read(path):
        assert line["config"] and line["hardware"] and re.fullmatch("[0-9a-f]{7,}", line["commit"])


def test_quick_compares_five_methods(capsys):
    quick.main(flags(**TINY | {"size": 8, "epochs": 1, "fraction": 1 / 256, "probe_epochs": 1}))
    printed = capsys.readouterr()
    methods = [line.split()[1] for line in printed.out.splitlines()[2:]]
    assert (
        methods == ["none", "dcl", "svm", "sparsemax", "anchor-svm"] and "(cvxopt)" in printed.err
    )


def test_the_benchmarks_ways_all_compute_the_same_step(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # lets its processes start from one import
    arguments = "--width 2 --stem-stride 2 --batch-size 4 --triplets 10 --rivals loop batched"
    step.main(
        [*arguments.split(), "--train-steps=2", "--own-steps=2", "--seconds=0", "--device=cpu"]
    )
    found = records.grouped(records.read(Path("runs/bench.jsonl")), "way")
    assert [r["error"] < 1e-3 for r in found["batched"]] == [True, True]
    assert [r["error"] <= r["bound"] <= 0.1 for r in found["fast"]] == [True, True]
    assert [r["error"] <= 0.11 and 0 < r["solver_share"] < 1 for r in found["anchor-svm"]] == [
        True
    ] * 2


def test_the_loading_benchmark_writes_its_table(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    loading.main(["1000"])
    assert "| 1,000 | 3 |" in Path("runs/loading.md").read_text()


def test_untrained_is_the_encoder_that_a_run_starts_from():
    config = common.small(
        common.options(common.parser(""), ["--tiny"]), False, method="none", seed=3
    )
    oc.run(config)
    torch.testing.assert_close(
        common.untrained(config).state_dict(), oc.load_encoder(config.folder).state_dict()
    )


@pytest.mark.parametrize("study", [overlap, biases, drift, agreement])
def test_each_study_writes_its_records_and_a_report_from_them(study):
    study.main(["--tiny", "--seeds", "1", "--out", "o"])
    stem = Path("o", study.__name__.rpartition(".")[2])
    for name, part in study.parts(records.read(stem.with_suffix(".jsonl"))).items():
        if isinstance(part, str):
            assert part in stem.with_suffix(".md").read_text()
        else:
            assert Path("o", f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "command, installs", [("quick", False), ("cifar10", False), ("test", True)]
)
def test_reproduce_installs_only_for_a_command_that_lacks_something(command, installs):
    hidden = ["cvxopt", "hypothesis", "sklearn", "venv"] + ["matplotlib"] * (command == "quick")
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    shutil.copy(ROOT / "reproduce.sh", ".")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}.", "PATH": path}
    run = ["bash", "reproduce.sh", command, "--help"]
    done = subprocess.run(run, env=environment, capture_output=True, text=True)
    assert (
        ("install cvxopt hypothesis scikit-learn" in done.stderr)
        == installs
        == bool(done.returncode)
    )
