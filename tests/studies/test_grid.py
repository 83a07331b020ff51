"""The grid behind the paper's tables: it skips, resumes, survives failures and mixes nothing."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import pytest
import torch
from grids import FEW, SMALL, finished, grid_of
from PIL import Image
from toys import ROOT, TINY, put

import ocsvm_contrastive as oc
from studies import cells, grid, records
from studies.paper import controls, negatives, printed, summary, table, triplets

pytestmark = pytest.mark.usefixtures("few_images")


def test_the_plan_runs_each_seeds_cheap_cells_first_and_the_svm_on_all_triplets_last():
    plan = [cell.config for cell in table.plan(grid_of(["--seeds", "2"]))]
    keys = [(config.method, config.triplets) for config in plan]
    assert keys[1:5] == [("infonce", 100), ("dcl", 100), ("infonce", "all"), ("dcl", "all")]
    assert [config.method in oc.SVMS for config in plan[:29]] == [False] * 20 + [True] * 9
    assert keys[20] == ("svm", 100) and keys[-2:] == [("svm", "all")] * 2
    assert [config.seed for config in plan[:58]] == [0] * 29 + [1] * 29
    assert plan[1].lr == plan[3].lr == 0.5


def test_the_documented_full_size_command_picks_the_17_printed_cells():
    page = (ROOT / "docs/studies.md").read_text(encoding="utf-8")
    only = re.search(r"torchrun.*?--only '(.*?)'", page, re.S)[1]
    picked = [c for c in table.plan(grid_of([])) if re.search(only, c.name(""))]
    paper = printed.PAPER["cifar10"]
    wanted = [(m, n, "") for m in paper for n in printed.COLUMNS[: len(paper[m])]]
    assert {(c.config.method, c.config.triplets, c.label) for c in picked} == set(wanted)
    assert len(picked) == 17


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
    assert cells.geometry(encoder, images) == pytest.approx(expected, rel=1e-3)


def test_small_is_a_preset_that_flags_override():
    c = grid_of(["--small", "--tol", "0.2"]).config
    assert (c.width, c.stem_stride, c.probe, c.tol, c.epochs) == (16, 2, "augmented", 0.2, 50)
    assert c.holdout == 0 and grid_of(["--small"]).out != grid_of([]).out


@pytest.mark.parametrize("given, tols", [([], [0.3, 0.1, 0.1]), (["--tol", "0.3"], [0.3] * 3)])
def test_small_loosens_only_the_svm_without_a_ridge(given, tols):
    grid = grid_of(["--small", *given])
    made = grid.cell("svm"), grid.cell("svm", ridge=0.2), grid.cell("anchor-svm")
    assert [cell.config.tol for cell in made] == tols


def test_a_cell_keeps_the_folder_name_that_the_first_release_gave_it():
    reduced = "--width 16 --stem-stride 2 --epochs 2 --probe cached --holdout 0.1"
    cell = table.plan(grid_of(reduced.split()))[20]
    assert (
        cell.name("921b60412eff3519eee4f9b192f8d0eb489a6e62bb1fbf27ae7e1483fe9b6dfb")
        == "svm-100-lr0.0075-C0.15-seed0-2464b20c"
    )


def test_a_partial_grid_is_reported_with_its_gaps_and_again_from_its_result_file(monkeypatch):
    monkeypatch.setattr(grid, "EVERY", 1)
    table.main([*FEW, "--epochs", "2", "--only", "^infonce-all|^svm-60"])
    text, (svm,) = Path("g/paper.md").read_text(), Path("g/cells").glob("svm*/result.json")
    assert f"| SVM | not run | not run | {json.loads(svm.read_text())['accuracy']:.1f} |" in text
    assert "4 of 30 planned cells" in text and "Rank correlation" in text
    pictures = {"triplets", "learning", "figure1", "figure2", "figure3"}
    assert {p.stem for p in Path("g").glob("*.png")} == pictures
    for line in records.read(Path("g/paper.jsonl")):
        assert {"config", "accuracy", "hardware", "commit"} <= line.keys()
        assert [point["epoch"] for point in line["curve"]] == [1]
        result = oc.stored_run(Path("g/cells", line["cell"]))
        assert line["stretches"] == result["stretches"] and len(line["batch_dimensions"]) == 2
        for key in ("support_vectors", "capped", "step_norm"):
            expected = [epoch[key] for epoch in result["history"] if key in epoch]
            assert line[key] == pytest.approx(expected, abs=1e-4)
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
    assert "\n0 of 30" in Path("g/paper.md").read_text()
    monkeypatch.setattr(oc, "load_dataset", lambda config: oc.shapes(8, 255, 64))
    table.main([*FEW, "--report", "--data", "other", "--dataset", "shapes"])
    assert "\n0 of 30" in Path("g/paper.md").read_text() and len(finished()) == 1


def test_only_must_match_a_cell():
    with pytest.raises(ValueError, match="matches no cell.*dcl-20-lr0.0075; .*svm-20"):
        table.main([*FEW, "--only", "simclr"])
    with pytest.raises(ValueError, match="matches no cell.*no-kernel-100"):
        controls.main([*FEW, "--only", "simclr"])


def test_a_grid_reads_its_images_once(monkeypatch):
    calls = []
    monkeypatch.setattr(oc, "load_dataset", lambda c: calls.append(c) or oc.shapes(8, 256, 64))
    table.main([*FEW, "--only", "^dcl-[24]0"])
    assert len(calls) == 1 and len(finished()) == 2


@pytest.mark.parametrize("change", [{"width": 64}, {"tau": 0.1}, {"weight_decay": 0.1}, "images"])
def test_runs_that_differ_in_more_than_the_seed_or_the_code_are_never_averaged(change):
    shipped = records.read(ROOT / "studies/results/paper.jsonl")
    one = records.where(shipped, dataset="stl10", method="dcl", triplets=100)[0] | {"accuracy": 10}
    seed = one | {
        "accuracy": 30,
        "config": one["config"] | {"seed": 1},
        "stretches": [{"code": "x"}],
    }
    assert "| 20.0 ± 14.1 |" in table.parts([one, seed])["table"]
    if change == "images":
        other, name = seed | {"data_checksum": "f" * 64}, "images"
    else:
        other, (name,) = seed | {"config": seed["config"] | change}, change
    page = table.parts([one, other])
    assert "| 10.0 |" in page["table"] and "| 30.0 |" in page["table"] and "learning-2" in page
    assert f"With {name} " in page["table"]


def test_a_score_from_the_cached_probe_that_did_not_converge_is_not_shown():
    old = records.where(records.read(ROOT / "studies/results/paper.jsonl"), probe="cached")[0]
    old |= {"accuracy": 12.3, "knn_accuracy": 45.6}
    text = "".join(part for part in table.parts([old]).values() if isinstance(part, str))
    assert "45.6" in text and "12.3" not in text
    assert "12.3" in table.parts([old | {"stretches": [{"code": "x"}]}])["runs"]


def test_every_list_of_runs_gives_a_run_the_same_name():
    shipped = records.read(ROOT / "studies/results/paper.jsonl")
    untrained = records.where(shipped, method="none", **summary.SIZES["full size"])[0]
    found = [
        untrained | {"config": untrained["config"] | {"method": "svm", "label": label}}
        for label in ("", "svm, cosine")
    ]
    found.append(untrained)
    page = table.parts(found)

    def names(text):
        return [line.split(" | ")[:2] for line in text.splitlines()[2:]]

    trained = [["| svm", "100"], ["| svm, cosine", "100"]]
    assert names(page["curves"]) == trained
    assert names(page["runs"]) == [["| untrained", ""], *trained]
    assert sorted(names(summary.full_size(found))) == sorted(names(page["runs"]))


def test_a_cell_with_two_repeats_lists_each_of_its_runs_once():
    shipped = records.read(records.SHIPPED / "paper.jsonl")
    run = records.where(shipped, method="dcl", **summary.SIZES["full size"])[0]
    repeats = [run | {"accuracy": 11.0}, run | {"accuracy": 22.0}]
    rows = [line.split(" | ") for line in summary.repeated(shipped, repeats).splitlines()[2:]]
    expected = [("in the tables", f"{run['accuracy']:.1f}"), ("repeat", "11.0"), ("repeat", "22.0")]
    assert [(row[2], row[4]) for row in rows] == expected


def stop_by_the_clock(monkeypatch, arguments):
    """Run a grid whose time is up after its second step."""
    now, train_step = [0.0], oc.train_step

    def slow_step(*args, **options):
        now[0] += 25
        return train_step(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now[0])
        patch.setattr(grid, "STARTED", 0)
        patch.setattr(oc, "train_step", slow_step)
        table.main([*arguments, "--minutes", "1"])


def test_minutes_saves_the_step_in_hand_reports_and_can_be_resumed(monkeypatch, capsys):
    arguments = [*FEW, "--epochs", "3", "--only", "^(uniform|dcl)-100"]
    stop_by_the_clock(monkeypatch, arguments)
    text, (line,) = Path("g/paper.md").read_text(), records.read(Path("g/paper.jsonl"))
    assert "\n0 of 30" in text and "Failed" not in text
    assert line["reached"]["steps"] == len(line["loss"]) == 2
    table.main(arguments)
    assert len(finished()) == 2 and "resuming after step 2" in capsys.readouterr().err


@pytest.mark.parametrize("state", ["finished", "unfinished", "without its folder", "unrecorded"])
def test_after_an_edit_the_cells_are_reported_but_reused_only_with_resume(state, monkeypatch):
    arguments = [*FEW, "--epochs", "3", "--only", "^dcl-100"]
    stop_by_the_clock(monkeypatch, arguments) if state == "unfinished" else table.main(arguments)
    old = oc.CODE
    monkeypatch.setattr(oc, "CODE", "edited")
    table.main([*arguments, "--report"])
    assert f"\n{int(state != 'unfinished')} of 30" in Path("g/paper.md").read_text()
    if state == "without its folder":
        shutil.rmtree("g/cells")
    elif state == "unrecorded":
        os.remove("g/paper.jsonl")
    with pytest.raises(ValueError, match="dcl-100.*other code.*--resume"):
        table.main(arguments)
    table.main([*arguments, "--resume"])
    (line,) = records.read(Path("g/paper.jsonl"))
    codes = [old, "edited"] if state == "unfinished" else [old]
    assert records.settled(line) and [stretch["code"] for stretch in line["stretches"]] == codes


def test_an_unfinished_record_has_the_versions_of_its_latest_stretch(monkeypatch):
    arguments = [*FEW, "--epochs", "6", "--only", "^dcl-100"]
    for version in ("first", "second"):
        monkeypatch.setattr(oc, "__version__", version)
        stop_by_the_clock(monkeypatch, arguments)
    (line,) = records.read(Path("g/paper.jsonl"))
    assert not records.settled(line) and line["versions"]["ocsvm_contrastive"] == "second"


def test_a_cell_keeps_the_name_that_its_record_has():
    table.main([*FEW, "--only", "^dcl-100"])
    (line,) = records.read(Path("g/paper.jsonl"))
    records.write(Path("g/paper.jsonl"), [line | {"cell": "dcl-100-of-another-release"}])
    shutil.rmtree("g/cells")
    table.main([*FEW, "--only", "^dcl-100"])
    assert "\n1 of 30" in Path("g/paper.md").read_text() and not finished()


def test_a_run_by_the_modules_own_command_in_a_cells_folder_is_that_cell(monkeypatch):
    here = grid_of(FEW)
    folder = here.folder(here.cell("dcl", triplets="all", **table.FIXED))
    oc.main([*FEW, "--method=dcl", "--lr=0.0075", "--schedule=fixed", f"--out={folder}"])
    monkeypatch.setattr(oc, "train_step", lambda *_, **__: pytest.fail("trained again"))
    table.main([*FEW, "--only", "^dcl-all-lr0.0075"])
    (line,) = records.read(Path("g/paper.jsonl"))
    assert line["accuracy"] == oc.stored_run(folder)["accuracy"]


def test_ranks_under_torchrun_share_the_cells():
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 -m studies.paper"
    command = [sys.executable, *launch.split(), *SMALL, "--only", "^dcl-[246]0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(finished()) == done.stderr.count("epoch 1/1") == 3
    assert "\n3 of 30" in Path("g/paper.md").read_text()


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
    os.makedirs("g/cells")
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
    table.main(["--dataset", "stl10", "--data", "my set", *report])
    shown = capsys.readouterr().out
    assert "ship with the project" in shown and "*46.66*" in shown and not os.listdir()
    assert "reproduce.sh stl10 --data 'my set' --small --only '^dcl-20'" in shown
    assert shown.index("Ours, full size") < shown.index("| Triplets |")
    assert ("--device cpu" in shown) != bool(report)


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
    for out in (".", "elsewhere"):
        triplets.main(["run", "--out", out])
        assert Path(out, "triplets.png").exists()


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
