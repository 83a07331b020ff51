"""The grid behind the paper's tables: it skips, resumes, survives failures and mixes nothing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import pytest
import torch
from PIL import Image
from toys import ROOT, TINY, docs_code, flags, put

import ocsvm_contrastive as oc
from studies import grid, records
from studies.grid import Grid
from studies.paper import controls, measures, negatives, table, triplets

SMALL = flags(**TINY | {"size": 8, "epochs": 1, "fraction": 1 / 256, "probe_epochs": 1, "out": "g"})


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    images = oc.shapes(8, 256, 64)
    monkeypatch.setattr(oc, "load_dataset", lambda config: images)
    monkeypatch.setattr(measures, "ANCHORS", 2)


FEW = [*SMALL, "--fraction", str(1 / 32)]


def grid_of(argv, study="paper"):
    return Grid(study, Grid.parser("").read(argv, "runs/{dataset}"))


def finished():
    return sorted(path.parent.name for path in Path("g/cells").glob("*/result.json"))


def test_the_plan_runs_the_printed_cells_first_and_the_svm_on_all_triplets_last():
    cells = table.plan(grid_of(["--seeds", "2"]))
    keys = [(c.config.method, c.config.triplets) for c in cells]
    printed = [("infonce", 100), ("dcl", 100), ("svm", 100), ("infonce", "all"), ("dcl", "all")]
    assert keys[1:8] == [*printed, ("sparsemax", "all"), ("anchor-svm", "all")]
    assert keys[9:21] == [(m, n) for n in (20, 40, 60, 80) for m in ("infonce", "dcl", "svm")]
    assert [c.config.seed for c in cells[:50]] == [0] * 25 + [1] * 25 and keys[-1] == ("svm", "all")
    assert all(c.config.lr == 0.5 for c in cells if c.config.method == "infonce")


def test_the_documented_full_size_command_picks_the_17_printed_cells():
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    only = re.search(r"torchrun.*?--only '(.*?)'", page, re.S)[1]
    cells = [c for c in table.plan(grid_of([])) if re.search(only, c.name(""))]
    paper = table.PAPER["cifar10"]
    printed = [(m, n, "") for m in paper for n in table.COLUMNS[: len(paper[m])]]
    assert {(c.config.method, c.config.triplets, c.label) for c in cells} == set(printed)
    assert len(cells) == 17


@pytest.mark.parametrize("k", [0, 1, 2, 7])
def test_an_embedding_that_spreads_evenly_in_k_directions_has_k_dimensions(k):
    axes = torch.linalg.qr(torch.randn(9, 9, generator=torch.Generator().manual_seed(0))).Q
    z = torch.cat([axes[:k], -axes[:k], torch.zeros(4, 9)]) + 3
    assert oc.dimensions(z) == pytest.approx(k, abs=1e-4)


def test_the_geometry_is_of_every_class_when_the_images_are_in_order_of_class():
    images, encoder = oc.shapes(8, 2048, 8), oc.Encoder(oc.Config(**TINY | {"size": 8})).eval()
    images.train[:1024], images.train[1024:] = 0, 255
    lengths = encoder.features(images.train[[0, -1]]).detach().norm(dim=1)
    expected = {"feature_length": float(lengths.mean()), "dimensions": 1}
    assert grid.geometry(encoder, images) == pytest.approx(expected, rel=1e-3)


def test_small_is_a_preset_that_flags_override():
    c = grid_of(["--small", "--tol", "0.2"]).config
    assert (c.width, c.stem_stride, c.probe, c.tol, c.epochs) == (16, 2, "augmented", 0.2, 50)
    assert c.holdout == 0 and grid_of(["--small"]).out != grid_of([]).out


@pytest.mark.parametrize("given, tols", [([], [0.3, 0.1, 0.1]), (["--tol", "0.3"], [0.3] * 3)])
def test_small_loosens_only_the_svm_without_a_ridge(given, tols):
    grid = grid_of(["--small", *given])
    cells = grid.cell("svm"), grid.cell("svm", ridge=0.2), grid.cell("anchor-svm")
    assert [cell.config.tol for cell in cells] == tols


def test_a_cell_keeps_the_folder_name_that_the_first_release_gave_it():
    reduced = "--width 16 --stem-stride 2 --epochs 2 --probe cached --holdout 0.1"
    cell = table.plan(grid_of(reduced.split()))[3]
    assert (
        cell.name("921b60412eff3519eee4f9b192f8d0eb489a6e62bb1fbf27ae7e1483fe9b6dfb")
        == "svm-100-lr0.0075-C0.15-seed0-2464b20c"
    )


def test_a_partial_grid_is_reported_with_its_gaps_and_again_from_its_result_file(monkeypatch):
    monkeypatch.setattr(grid, "EVERY", 1)
    table.main([*FEW, "--epochs", "2", "--only", "^infonce-all|^svm-60"])
    text, (svm,) = Path("g/paper.md").read_text(), Path("g/cells").glob("svm*/result.json")
    assert f"| svm | not run | not run | {json.loads(svm.read_text())['accuracy']:.1f} (" in text
    assert "4 of 29 planned cells" in text and "Rank correlation" in text
    pictures = {"triplets", "learning", "figure1", "figure2", "figure3"}
    assert {p.stem for p in Path("g").glob("*.png")} == pictures
    for line in records.read(Path("g/paper.jsonl")):
        assert {"config", "accuracy", "hardware", "commit"} <= line.keys()
        assert [point["epoch"] for point in line["curve"]] == [1]
    shutil.rmtree("g/cells")
    monkeypatch.setattr(oc, "load_dataset", lambda config: pytest.fail("read the images"))
    table.main([*FEW, "--epochs", "2", "--report"])
    assert Path("g/paper.md").read_text() == text


def test_a_failed_cell_is_listed_exits_with_an_error_and_is_retried(monkeypatch):
    run, calls, arguments = oc.run, [], [*FEW, "--only", "^(uniform|dcl)-100"]

    def flaky(config, **hooks):
        calls.append(config.method)
        if len(calls) == 1:
            raise RuntimeError("out of luck")
        return run(config, **hooks)

    monkeypatch.setattr(oc, "run", flaky)
    with pytest.raises(SystemExit, match="1 of the cells failed"):
        table.main(arguments)
    assert "out of luck" in Path("g/paper.md").read_text() and len(finished()) == 1
    table.main(arguments)
    assert calls == ["dcl", "uniform", "dcl"] and "Failed" not in Path("g/paper.md").read_text()


def test_results_from_other_settings_or_images_are_never_reported(monkeypatch):
    table.main([*FEW, "--only", "^none"])
    table.main([*FEW, "--report", "--tau", "0.1"])
    assert "\n0 of 29" in Path("g/paper.md").read_text()
    monkeypatch.setattr(oc, "load_dataset", lambda config: oc.shapes(8, 255, 64))
    table.main([*FEW, "--report", "--data", "other", "--dataset", "shapes"])
    assert "\n0 of 29" in Path("g/paper.md").read_text() and len(finished()) == 1


def test_only_must_match_a_cell():
    with pytest.raises(ValueError, match="matches no cell.*dcl-20-lr0.0075; svm-20"):
        table.main([*FEW, "--only", "simclr"])
    with pytest.raises(ValueError, match="matches no cell.*no-kernel-100"):
        controls.main([*FEW, "--only", "simclr"])


def test_a_grid_reads_and_checksums_its_images_once(monkeypatch):
    calls, property_ = [], oc.Images.checksum
    checksum = property_.func
    monkeypatch.setattr(oc, "load_dataset", lambda c: calls.append("read") or oc.shapes(8, 256, 64))
    monkeypatch.setattr(property_, "func", lambda self: calls.append("sum") or checksum(self))
    table.main([*FEW, "--only", "^dcl-[24]0"])
    assert calls == ["read", "sum"] and len(finished()) == 2


@pytest.mark.parametrize(
    "change", [{"width": 64}, {"probe": "cached"}, {"weight_decay": 0.1}, "images", "code"]
)
def test_runs_that_differ_in_more_than_the_seed_are_never_averaged(change):
    shipped = records.read(ROOT / "studies/results/paper.jsonl")
    one = records.where(shipped, dataset="stl10", method="dcl", triplets=100)[0] | {"accuracy": 10}
    seed = one | {"accuracy": 30, "config": one["config"] | {"seed": 1}}
    assert "| 20.0 ± 14.1 (" in table.parts([one, seed])["table"]
    others = {"images": {"data_checksum": "f" * 64}, "code": {"code": {"edit": "1"}}}
    other = seed | (
        others[change] if isinstance(change, str) else {"config": seed["config"] | change}
    )
    page = table.parts([one, other])
    assert "| 10.0 (" in page["table"] and "| 30.0 (" in page["table"] and "learning-2" in page
    name = {"images": "images", "code": "edit"}[change] if isinstance(change, str) else [*change][0]
    assert f"With {name} " in page["table"]


@pytest.mark.parametrize("ctrl_c", [signal.default_int_handler, signal.SIG_IGN], ids=["fg", "bg"])
def test_minutes_breaks_off_any_work_reports_and_can_be_resumed(monkeypatch, request, ctrl_c):
    before = signal.signal(signal.SIGINT, ctrl_c)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def endless(*args, **options):
        for _ in range(6000):
            time.sleep(0.01)
        pytest.fail("was not interrupted")

    arguments = [*FEW, "--only", "^(uniform|dcl)-100"]
    with monkeypatch.context() as patch:
        patch.setattr(oc, "evaluate", endless)
        patch.setattr(grid, "STARTED", time.monotonic())
        table.main([*arguments, "--minutes", "0.05"])
    assert (
        "\n0 of 29" in Path("g/paper.md").read_text()
        and "Failed" not in Path("g/paper.md").read_text()
    )
    assert not list(Path("g/cells").glob("uniform*")) and signal.getsignal(signal.SIGINT) == ctrl_c
    table.main(arguments)
    assert len(finished()) == 2


def test_ranks_under_torchrun_share_the_cells():
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m studies.paper"
    command = [sys.executable, *launch.split(), *SMALL, "--only", "^dcl-[246]0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(finished()) == done.stderr.count("epoch 1/1") == 3
    assert "\n3 of 29" in Path("g/paper.md").read_text()


def test_ranks_share_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "5")
    assert grid_of([]).device == "cuda:1" and grid_of(["--device", "cuda:0"]).device == "cuda:0"


@pytest.mark.parametrize("other_finishes, ours", [(True, [1]), (False, [1, 0])])
def test_a_cell_that_another_process_holds_is_passed_over_and_then_awaited(
    monkeypatch, other_finishes, ours
):
    here, other, seeds = grid_of(FEW), grid_of(FEW), []
    cells = [here.cell("dcl", seed=seed) for seed in (0, 1)]
    held, passed_over = threading.Event(), threading.Event()

    def be_the_other():
        with filelock.FileLock(f"g/cells/.{other.folder(cells[0]).name}.lock"):
            held.set(), passed_over.wait(60), time.sleep(0.2)
            if other_finishes:
                other.update(cells[0], accuracy=1.0)

    monkeypatch.setattr(
        here, "run_cell", lambda c: (seeds.append(c.config.seed), passed_over.set())
    )
    threading.Thread(target=be_the_other).start()
    held.wait(60)
    here.run(cells)
    assert seeds == ours and records.settled(here.record(cells[0])) == other_finishes


@pytest.mark.parametrize("report", [[], ["--report"]])
def test_without_a_gpu_or_runs_the_shipped_table_is_shown_as_ours(report, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Grid, "step_seconds", 4.0)
    table.main(["--dataset", "stl10", "--data", "my set", *report])
    shown = capsys.readouterr().out
    assert "ship with the project" in shown and "*46.66*" in shown and not os.listdir()
    assert "reproduce.sh stl10 --data 'my set' --small --only '^dcl-20'" in shown
    assert bool(re.search(r"\d+ days", shown)) != bool(report)


def pretend(config, collapsed, **result):
    """Leave the files that a run would."""
    oc._save(config.folder / "result.json", result | {"history": [{"collapsed": collapsed}]})
    weights = {"config": config.settings, "encoder": oc.new_encoder(config).state_dict()}
    oc._save(config.folder / "encoder.pt", weights)


def test_the_contest_follows_held_out_accuracy_and_never_the_test_set(monkeypatch):
    def fake(config, **_):
        """Held-out images prefer a rate of 0.15, and the test set the least. A kernel is slow."""
        held_out = 50 - abs(torch.tensor(config.lr / 0.15).log()) - abs(config.weight_decay - 1e-4)
        scores = {"validation_accuracy": float(held_out), "accuracy": 40 - 20 * config.lr}
        seconds = config.epochs * (30 if config.method in oc.SVMS and config.eta else 6)
        pretend(config, config.seed == 1, train_seconds=seconds, knn_accuracy=30, **scores)

    monkeypatch.setattr(oc, "run", fake)
    controls.main([*FEW, "--epochs", "5", "--seeds", "2", "--only", "ridged|kernel|uni|untr"])
    text, lines = Path("g/controls.md").read_text(), records.read(Path("g/controls.jsonl"))
    scored = "37.0 ± 0.0, 1 collapsed | 30.0 ± 0.0 | 2"
    assert f"| ridged-svm-100 | {scored} | 5 | 2.5 ± 0.0 | 0.15, 0.0001 |" in text
    assert f"| no-kernel-100, for as long | {scored} | 25 | 2.5 ± 0.0 |" in text
    assert "| 2 | 0 |  |  |" in text.partition("| untrained |")[2]
    assert "0.202, 0.0001 (at an edge)" in text  # uniform's search starts too far away
    tuned = "ridged-svm-100", "no-kernel-100", "uniform-100"
    assert {len(records.where(lines, label=name, seed=0)) for name in tuned} == {6}


def test_a_contest_by_the_papers_probe_shows_the_other_two_scores_beside_it(monkeypatch):
    def fake(config, **_):
        scores = {"accuracy": 35, "cached_accuracy": 41, "knn_accuracy": 38}
        pretend(config, False, train_seconds=60, validation_accuracy=34, **scores)

    monkeypatch.setattr(oc, "run", fake)
    controls.main([*FEW, "--probe", "augmented", "--seeds", "1", "--only", "^dcl-all"])
    text = Path("g/controls.md").read_text()
    assert "| Method | Test accuracy, % | Cached probe | kNN | Seeds |" in text
    assert "| dcl-all | 35.0 | 41.0 | 38.0 | 1 |" in text


@pytest.mark.parametrize("peak", [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (2, 0), (1, 1), (0, 2)])
def test_the_search_brackets_a_nearby_best_in_both_rate_and_decay(peak):
    scores = {}
    for _ in range(controls.TRIALS):
        i, j = controls.next_point(scores)
        scores[i, j] = -abs(i - peak[0]) - abs(j - peak[1])
    assert max(scores, key=scores.get) == peak
    for best, tried in zip(peak, zip(*scores, strict=True), strict=True):
        assert min(tried) < best < max(tried)


@pytest.mark.parametrize("stable", [0, -1, -2])
def test_the_search_leaves_rates_that_collapse_however_well_they_score(stable):
    scores = {}
    for _ in range(controls.TRIALS):
        i, j = controls.next_point(scores)
        scores[i, j] = controls.merit({"collapsed": i > stable, "validation_accuracy": 35 + i})
    assert max(scores, key=scores.get) == (stable, 0)
    assert sum(i > stable for i, _ in scores) <= 2


def test_a_trial_ends_once_it_has_collapsed(monkeypatch):
    monkeypatch.setattr(oc, "COLLAPSED", 9)
    contest = grid_of([*FEW, "--epochs", "5"], "controls")
    cell = grid.Cell(contest.cell("dcl").config, give_up=True)
    contest.run([cell])
    assert contest.record(cell)["collapsed"] and len(contest.record(cell)["loss"]) == 2


@pytest.mark.parametrize("again", [["--report"], []])
def test_trials_that_collapse_or_diverge_stay_in_the_report_and_the_search(monkeypatch, again):
    def fake(config, **_):
        if config.lr > 0.04:
            raise oc.Diverged
        pretend(config, config.lr > 0.01, train_seconds=1, **dict.fromkeys(oc.SCORES, 35.0))

    monkeypatch.setattr(oc, "run", fake)
    arguments = [*FEW, "--seeds", "1", "--only", "infonce-100"]
    controls.main(arguments)
    first = Path("g/controls.md").read_text()
    assert "0.05, 0.0014: diverged | 0.0167, 0.0014: collapsed | 0.00556, 0.0014: 35.0" in first
    monkeypatch.setattr(oc, "run", lambda *_, **__: pytest.fail("ran again"))
    controls.main([*arguments, *again])
    assert Path("g/controls.md").read_text() == first


def test_the_docs_rule_enters_the_contest_beside_the_rivals_that_only_names():
    Path("my_rule.py").write_text(docs_code("docs/your-rule.md")[0])
    controls.main([*FEW, "--rule", "my_rule.py:weights", "--only", "^dcl-all", "--seeds", "2"])
    found = records.read(Path("g/controls.jsonl"))
    assert {k: len(v) for k, v in records.grouped(found, "label").items()} == {
        "weights": 7,
        "dcl-all": 7,
    }
    assert re.search(r"\| weights \|( [\d.]+ ± [^|]+\|){2} 2 \|", Path("g/controls.md").read_text())


@pytest.mark.parametrize(
    "rule, cause",
    [
        ("r.py:bad", "'bad' returned"),
        ("r.py:other", "no function 'other'"),
        ("r.py", "FILE.py:NAME"),
    ],
)
def test_a_bad_rule_ends_the_contest_before_its_rivals_run(rule, cause):
    Path("r.py").write_text("def bad(f, triplets, K): return f[1:]")
    with pytest.raises(ValueError, match=cause):
        controls.main([*FEW, "--rule", rule])
    assert not finished()


def test_the_sheet_of_triplets_is_drawn_for_any_run_with_its_files_names(monkeypatch, capsys):
    monkeypatch.setattr(oc, "load_dataset", lambda c: oc.load_images(c.data, c.size))
    for i in range(20):
        put(f"d/$x^{{{i % 2}$/{i}.png", Image.effect_noise((16, 16), 60))
    with pytest.raises(ValueError, match="no finished run"):
        triplets.main(["run"])
    oc.run(oc.Config(**TINY | {"data": "d", "fraction": 1, "method": "dcl", "out": "run"}))
    triplets.main(["run"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    alpha = [float(row[0]) for row in rows]
    assert len(rows) == 12 and alpha == sorted(alpha, reverse=True) and alpha[0] > alpha[-1]
    assert all(Path("d", row[3]).exists() and row[3] != row[5] for row in rows)
    assert Path("run/triplets.png").read_bytes().startswith(b"\x89PNG")


def test_each_kind_of_extra_negative_changes_the_run():
    table.main([*FEW, "--only", "^infonce-all"])
    lines = records.grouped(records.read(Path("g/paper.jsonl")), "negatives")
    assert lines.keys() == {"", *negatives.KINDS}
    assert len({line["loss"][0] for (line,) in lines.values()}) == 3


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
