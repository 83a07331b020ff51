"""The grid behind the paper's tables: it skips, resumes, survives failures and mixes nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from studies.grid import Grid
from toys import ROOT, TINY, flags

import ocsvm_contrastive as oc
from studies import bench, controls, negatives, paper, quick

SMALL = flags(**TINY | {"size": 8, "epochs": 1, "fraction": 1 / 256, "probe_epochs": 1, "out": "g"})


def finished():
    return sorted(path.parent.name for path in Path("g/cells").glob("*/result.json"))


def test_the_plan_holds_the_papers_cells_with_the_most_telling_first():
    cells = paper.plan(Grid("", "", ["--seeds", "2"]))
    keys = [(c.config.method, c.config.triplets, c.config.seed) for c in cells]
    assert len(cells) == 2 * (18 + 3 + 3 + 2) and {n for _, n, _ in keys[:12]} == {100, "all"}
    assert [seed for *_, seed in keys[:48]] == [0] * 24 + [1] * 24 and all(
        c.negatives for c in cells[48:]
    )
    assert all(c.config.lr == 0.5 for c in cells if c.config.method == "infonce")


def test_a_partial_grid_is_reported_with_its_gaps_and_figures():
    paper.main([*SMALL, "--only", "^infonce-all|^svm-60"])
    text, (svm,) = Path("g/paper.md").read_text(), Path("g/cells").glob("svm*/result.json")
    assert (
        f"| svm | not run | not run | {json.loads(svm.read_text())['accuracy']:.1f} (1 seed" in text
    )
    assert "4 of 26 planned cells" in text and "rank correlation" in text
    assert {p.stem for p in Path("g").glob("*.png")} == {
        "triplets",
        *(f"figure{i}" for i in "1234"),
    }
    for weights in Path("g").rglob("*.pt"):
        weights.unlink()
    paper.main([*SMALL, "--report"])
    assert Path("g/paper.md").read_text() == text


def test_a_failed_cell_is_listed_and_retried_and_finished_ones_are_skipped(monkeypatch):
    run, calls, arguments = oc.run, [], [*SMALL, "--only", "^(uniform|dcl)-100"]

    def flaky(config, **hooks):
        calls.append(config.method)
        if len(calls) == 1:
            raise RuntimeError("out of luck")
        return run(config, **hooks)

    monkeypatch.setattr(oc, "run", flaky)
    paper.main(arguments)
    assert "out of luck" in Path("g/paper.md").read_text() and len(finished()) == 1
    paper.main(arguments)
    assert calls == ["uniform", "dcl", "uniform"] and "fail" not in Path("g/paper.md").read_text()


def test_results_from_other_settings_or_images_are_never_reported(monkeypatch):
    paper.main([*SMALL, "--only", "^none"])
    paper.main([*SMALL, "--report", "--tau", "0.1"])
    assert " 0 of 26" in Path("g/paper.md").read_text()
    monkeypatch.setattr(oc, "_dataset", lambda config: oc._shapes(8, 2047))
    paper.main([*SMALL, "--report"])
    assert " 0 of 26" in Path("g/paper.md").read_text() and len(finished()) == 1


def test_ranks_under_torchrun_share_the_cells():
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m studies.paper"
    command = [sys.executable, *launch.split(), *SMALL, "--only", "^dcl-[246]0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(finished()) == done.stderr.count("epoch 1/1") == 3
    assert " 3 of 26" in Path("g/paper.md").read_text()


def test_without_a_gpu_the_full_grid_gives_its_cost_and_a_reduced_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Grid, "step_seconds", 4.0)
    with pytest.raises(
        SystemExit, match=r"\d+ days[\s\S]*reproduce.sh stl10 --data 'my set' --width 16"
    ):
        paper.main(["--dataset", "stl10", "--data", "my set"])


def test_controls_choose_on_held_out_images_and_not_on_the_test_set(monkeypatch):
    def fake(config, after_step, **_):
        """Validation prefers a rate of 0.05 and the test set 0.5. The SVM is ten times slower."""
        scores = {
            "validation_accuracy": 50 - abs(config.lr - 0.05),
            "accuracy": 40 + 20 * config.lr,
        }
        times = dict.fromkeys(["seconds", "train_seconds"], 60 if config.method == "svm" else 6)
        rest = {"history": [{"collapsed": config.seed == 1}], "config": config.settings}
        oc._save(
            config.folder / "result.json",
            scores | times | rest | oc._environment(torch.device("cpu")),
        )

    monkeypatch.setattr(oc, "run", fake)
    controls.main([*SMALL, "--epochs", "25", "--only=-100-lr0.05-"])
    assert json.loads(Path("g/controls.json").read_text())["chosen"] == {}  # trials remain
    controls.main([*SMALL, "--epochs", "25", "--seeds", "2"])
    chosen = json.loads(Path("g/controls.json").read_text())["chosen"]
    assert len(chosen) == 15 and all("-lr0.05-" in name for name in chosen.values())
    assert "| dcl | 41.0 ± 0.0 (2 seeds, 0.1 min, 1 collapsed)" in Path("g/controls.md").read_text()
    timed = [json.loads(p.read_text()) for p in Path("g/cells").glob("svm-*timed*/result.json")]
    assert [result["config"]["epochs"] for result in timed] == [3] * 6


def test_a_timed_cell_stops_at_its_limit():
    grid = Grid("", "", [*SMALL, "--epochs", "50"])
    cell = grid.cell("dcl", seconds=1e-6)
    grid.run([cell])
    assert len(grid.result(cell)["history"]) == 1


def test_a_non_semantic_negative_is_tiled_from_patches_of_its_own_view():
    views = torch.arange(20 * 3 * 32 * 32).view(20, 3, 32, 32)
    tiled = negatives.non_semantic(None, views)
    assert torch.equal(tiled // 1024, views // 1024)
    for canvas in tiled[:, 0]:
        shifts = canvas - views[0, 0]  # constant within a patch
        blocks = [
            shifts[::s, ::s].repeat_interleave(s, 0).repeat_interleave(s, 1) for s in range(2, 11)
        ]
        assert any(torch.equal(b[:32, :32], shifts) for b in blocks) and len(shifts.unique()) > 9


def test_quick_prints_the_three_way_comparison(capsys):
    quick.main(SMALL)
    printed = capsys.readouterr()
    assert [line.split()[1] for line in printed.out.splitlines()[2:]] == ["none", "dcl", "svm"]
    assert "(cvxopt)" in printed.err


def test_the_benchmarks_rivals_all_compute_the_same_step(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # lets its processes start from one import
    arguments = "--width 2 --stem-stride 2 --batch-size 4 --triplets 10 --rivals loop batched"
    bench.main([*arguments.split(), "--train-steps=2", "--seconds=0", "--out=b", "--device=cpu"])
    for encoder in json.loads(Path("b.json").read_text())["results"].values():
        assert encoder["10"]["batched"]["error"] < 1e-3
        assert encoder["10"]["fast"]["error"] <= encoder["10"]["fast"]["bound"] <= 0.1
