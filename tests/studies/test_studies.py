"""Each study runs at a tiny size, and the docs show what the result files hold."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from toys import ROOT, TINY, flags, needs, put

import ocsvm_contrastive as oc
from studies import docs, records
from studies.benchmarks import agreement, loading, rounding, scale, speed, step
from studies.companions import biases, drift, overlap
from studies.paper import fewshot, quick


def test_every_table_in_the_docs_is_what_its_result_file_gives(monkeypatch):
    monkeypatch.setattr(oc, "load_dataset", lambda config: pytest.fail("read the images"))
    parts, shown = docs.everything(ROOT), set()
    for page in docs.pages(ROOT):
        text = page.read_text(encoding="utf-8")
        assert docs.filled(text, parts) == text, "run: bash reproduce.sh docs"
        shown |= set(docs.pictures(text))
    assert shown == {picture.stem for picture in ROOT.glob("docs/*.png")}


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
        assert line["config"] and line["hardware"]
        # The few-shot runs' checkout had edits, but only in files that the study does not import.
        assert re.fullmatch("[0-9a-f]{7,}", line["commit"]) or line["commit"] == "4e1b05c-dirty"


def test_the_benchmarks_ways_all_compute_the_same_step(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # lets its processes start from one import
    arguments = "--width 2 --stem-stride 2 --batch-size 8 --triplets 70 --rivals loop batched"
    step.main(
        [*arguments.split(), "--train-steps=2", "--own-steps=2", "--seconds=0", "--device=cpu"]
    )
    found = records.grouped(records.read(Path("runs/bench.jsonl")), "way")
    (batched,), (fast,), (ours,) = (found[way] for way in ("batched", "fast", "anchor-svm"))
    assert batched["error"] < 1e-3 and ours["error"] <= 0.11
    assert fast["error"] <= fast["bound"] <= 0.1 and fast["operations"] > 0 < fast["solver_ms"]


def test_the_speed_benchmark_pairs_each_step_with_the_papers_on_the_same_weights():
    arguments = (
        "--quick --width 2 --train-steps 2 --steps 2 --paired 2 --triplets 30 all --tol 0.05"
    )
    speed.main([*arguments.split(), "--batch-size=9", "--models", "encoder", "mlp", "--device=cpu"])
    found = records.read(Path("runs/benchmarks/speed.jsonl"))
    assert [line["config"]["interface"] for line in found] == ["run"] * 2 + ["svm_loss"] * 2
    for some, everything in (found[:2], found[2:]):
        assert len(some["seconds"]) == len(some["exact_seconds"]) == 2
        assert 0 < max(some["error"]) <= 0.05 and "exact_seconds" not in everything


def test_a_timing_replaces_its_own_machines_and_is_shown_apart_from_anothers(monkeypatch):
    monkeypatch.setattr(oc, "GRAPHS_UP_TO", 1)
    path = Path("runs/benchmarks/speed.jsonl")
    arguments = flags(quick=True, width=2, train_steps=0, steps=1, triplets=8, device="cpu")
    speed.main(arguments)
    (line,) = records.read(path)
    elsewhere = line | {"hardware": {"device": "another", "threads": 1}}
    records.write(path, [line, elsewhere])
    speed.main(arguments)
    kept, again = records.read(path)
    assert kept == elsewhere and again["hardware"] == line["hardware"]
    assert path.with_suffix(".md").read_text().count("| Model |") == 2

    speed.main([*arguments, "--no-graphs"])
    assert oc.GRAPHS_UP_TO == 0 and records.read(path)[-1]["config"]["graphs"] is False


def test_rounding_moves_the_step_and_bfloat16_moves_it_most():
    rounding.main(["--quick", "--width=4"])
    (line,) = records.read(Path("runs/benchmarks/rounding.jsonl"))
    assert 0 < line["tf32"] < line["bfloat16"] < 1


def test_the_scale_benchmark_measures_every_feature(monkeypatch):
    monkeypatch.setattr(scale, "apart", lambda function, *arguments: function(*arguments))
    scale.main(["1"])
    assert all(
        feature in Path("runs/benchmarks/scale.md").read_text() for feature in scale.FEATURES
    )


def test_the_loading_benchmark_writes_its_table(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    loading.main(["1000"])
    assert "| 1,000 | 3 |" in Path("runs/loading.md").read_text()


@pytest.mark.parametrize("study", [overlap, biases, drift])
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
    Path("elsewhere").mkdir(), shutil.copy(ROOT / "reproduce.sh", "elsewhere")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{Path.cwd()}", "PATH": path}
    run = ["bash", "elsewhere/reproduce.sh", command, "--help"]
    Path("ocsvm_contrastive.py").write_text("raise SystemExit('the wrong copy')")
    done = subprocess.run(run, env=environment, capture_output=True, text=True)
    assert ("install hypothesis scikit-learn" in done.stderr) == installs == bool(done.returncode)


def test_reproduce_names_a_python_that_is_too_old_and_installs_nothing():
    Path("sitecustomize.py").write_text(
        "import importlib.metadata, sys; sys.version_info = (3, 11, 7)"
    )
    shutil.copy(ROOT / "reproduce.sh", ".")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": str(Path.cwd()), "PATH": path}
    run = ["bash", "reproduce.sh", "quick"]
    done = subprocess.run(run, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "too old; use Python 3.14" in done.stderr
    assert not Path(".venv").exists()


def test_quick_compares_the_papers_methods_on_equal_triplets_in_an_aligned_table(capsys):
    quick.main(["--steps", "3"])
    lines = capsys.readouterr().out.splitlines()
    rows = [" ".join(line.split()[:2]) for line in lines[2:6]]
    assert rows == ["infonce 40", "dcl 40", "svm 40", "sparsemax all"]
    assert len({*map(len, lines[:6])}) == 1 and "reproduce.sh" in lines[-1]


@pytest.mark.parametrize(
    "study, flag", [(quick, "--steps=-5"), (step, "--train-steps=-1"), (biases, "--sources=0")]
)
def test_a_count_that_is_too_low_is_refused(study, flag):
    with pytest.raises(ValueError, match=f"{flag.partition('=')[0]}: is -?\\d, but must"):
        study.main([flag])
    assert not os.listdir()


def test_a_clone_with_windows_line_ends_prints_the_table_to_a_pipe_that_lacks_greek():
    shutil.copytree(ROOT / "studies", "origin/studies", ignore=shutil.ignore_patterns("results"))
    for name in ("reproduce.sh", "ocsvm_contrastive.py", ".gitattributes"):
        shutil.copy(ROOT / name, "origin")
    git = ["git", "-c", "core.autocrlf=true", "-C", "origin"]
    for command in ("init -q", "add .", "checkout-index -a --prefix=../clone/"):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    assert b"\r\n" in Path("clone/ocsvm_contrastive.py").read_bytes()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PATH": path}
    command = ["bash", "clone/reproduce.sh", "quick", "--steps=1"]
    assert b"sparsemax" in subprocess.check_output(command, env=environment)


def test_in_the_shipped_quick_runs_each_method_learns_and_is_steady():
    found = records.grouped(records.read(records.SHIPPED / "quick.jsonl"), "method")
    untrained = [r["accuracy"] for r in found.pop("none")]
    for scores in ([r["accuracy"] for r in seeds] for seeds in found.values()):
        assert len(scores) == 5 and min(scores) > max(untrained) and max(scores) - min(scores) <= 5


def test_agreement_finds_the_true_error_within_its_bound():
    agreement.main([*flags(**TINY), "--every=4"])
    (line,) = records.read(Path("runs/benchmarks/agreement.jsonl"))
    assert [*line["errors"]] == ["1", "5"]
    for tol, (error, bound, _) in [x for at in line["errors"].values() for x in at.items()]:
        assert 0 < error <= bound <= float(tol)


def test_fewshot_tunes_on_held_out_images_and_pairs_its_draws(monkeypatch):
    needs("timm"), needs("pytorch_metric_learning")
    for i in range(30):
        put(f"d/{i % 3}/{i}.png", Image.effect_noise((16, 16), 5 + 40 * (i % 3)))
    arguments = "--data d --size 16 --shots 2 --rates 0.001 --lengths 1 2 --seeds 2"
    fewshot.main(arguments.split())
    found, text = records.read(Path("runs/fewshot/fewshot.jsonl")), Path("runs/fewshot/fewshot.md")
    for method in fewshot.LOSSES:
        trial, *draws = records.where(found, method=method)
        scores, steps = trial["held_out"], {r["config"]["steps"] for r in draws}
        assert "accuracy" not in trial and steps == {int(max(scores, key=scores.get))}
        assert [r["config"]["seed"] for r in draws] == [
            0,
            1,
        ] and f"| 2 | {method} |" in text.read_text()
    monkeypatch.setattr(fewshot, "train", lambda *_: pytest.fail("trained again"))
    fewshot.main(arguments.split())
    monkeypatch.setattr(oc, "CODE", "edited")
    with pytest.raises(ValueError, match="other code.*--resume"):
        fewshot.main(arguments.split())
    fewshot.main([*arguments.split(), "--resume"])
    with pytest.raises(ValueError, match="'0' has 8 training images.*--shots"):
        fewshot.main([*arguments.split(), "--shots", "16"])


def test_no_study_imports_another_or_a_private_name_of_the_module():
    paths = [p for p in ROOT.glob("studies/*/*.py") if p.stem != "__main__"]
    studies = {p.stem for p in paths if "def main(" in p.read_text("utf-8")}
    for path in [*paths, ROOT / "studies/grid.py", ROOT / "studies/cells.py"]:
        assert not re.search(r"\boc\._", source := path.read_text("utf-8")), path
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("studies"):
                assert not studies & {*node.module.split("."), *(x.name for x in node.names)}, path
