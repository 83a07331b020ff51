"""The contest tunes every method alike, and on held-out images alone."""

import re
from pathlib import Path

import pytest
import torch
from grids import FEW, finished, grid_of
from toys import docs_code

import ocsvm_contrastive as oc
from studies import cells, records
from studies.paper import controls

pytestmark = pytest.mark.usefixtures("few_images")


def pretend(config, collapsed, **result):
    """Leave the encoder that a run would, and return its result."""
    weights = {"config": config.settings, "encoder": oc.new_encoder(config).state_dict()}
    oc._save(config.folder / "encoder.pt", weights)
    return result | {"history": [{"collapsed": collapsed}]}


def test_the_contest_follows_held_out_accuracy_and_never_the_test_set(monkeypatch):
    def fake(config, **_):
        """Held-out images prefer a rate of 0.15, and the test set the least. A kernel is slow."""
        held_out = 50 - abs(torch.tensor(config.lr / 0.15).log()) - abs(config.weight_decay - 1e-4)
        scores = {"validation_accuracy": float(held_out), "accuracy": 40 - 20 * config.lr}
        seconds = config.epochs * (30 if config.method in oc.SVMS and config.eta else 6)
        return pretend(config, config.seed == 1, train_seconds=seconds, knn_accuracy=30, **scores)

    monkeypatch.setattr(oc, "run", fake)
    controls.main([*FEW, "--epochs", "5", "--seeds", "2", "--only", "ridged|kernel|uni|untr"])
    text, lines = Path("g/controls.md").read_text(), records.read(Path("g/controls.jsonl"))
    scored = "37.0 ± 0.0, 1 collapsed | 30.0 ± 0.0, 1 collapsed | 2"
    ridged = r"\| 2.5 ± 0.0 \| .*lr 0.15, .*C 0.05, eta 0.05, ridge 0.2, tol 0.1 \|"
    assert re.search(rf"ridged-svm-100 \| {re.escape(scored)} {ridged}", text)
    assert f"| no-kernel-100, for as long | {scored} | 2.5 ± 0.0 | epochs 25, " in text
    assert controls.parts(lines[::-1])["contest"] == controls.parts(lines)["contest"]
    assert re.search(
        r"uniform-100.*lr 0.202.*\(at an edge\)", text
    )  # uniform's search starts too far away
    tuned = "ridged-svm-100", "no-kernel-100", "uniform-100"
    assert {len(records.where(lines, label=name, seed=0)) for name in tuned} == {6}


def test_the_papers_svm_is_tried_at_six_weights_of_its_kernel_and_a_fixed_rate(monkeypatch):
    def fake(config, **_):
        scores = {"accuracy": config.eta, "knn_accuracy": 38, "train_seconds": 60}
        return pretend(
            config, False, validation_accuracy=50 - abs(config.eta - 3) - config.lr, **scores
        )

    monkeypatch.setattr(oc, "run", fake)
    controls.main([*FEW, "--probe", "augmented", "--only", "^fixed-svm"])
    text, lines = Path("g/controls.md").read_text(), records.read(Path("g/controls.jsonl"))
    tried = [*records.grouped(records.where(lines, schedule="fixed", C=0.15), "eta", "lr")]
    pairs = [(1, 0.0075), (1, 0.0225), (0.5, 0.0075), (3, 0.0225), (3, 0.0675), (14.3, 0.107)]
    assert sorted(tried) == sorted(pairs) and len(records.where(lines, eta=3, lr=0.0225)) == 3
    assert "| Method | The paper's probe | kNN | Seeds |" in text and "7e-06, eta 14.3" in text
    assert "| fixed-svm-100 | 3.0 ± 0.0 | 38.0 ± 0.0 | 3 |" in text


def test_a_contest_that_is_killed_in_a_rules_second_trial_carries_on_with_resume():
    rule = """import os, signal
calls = []
def weights(f, triplets, K):
    calls.append(1)
    if len(calls) == 3 and not os.path.exists("killed"):
        os.mkdir("killed"), signal.raise_signal(signal.SIGTERM)
    return f.softmax(0)"""
    Path("r.py").write_text(rule)
    arguments = [*FEW, "--epochs=2", "--rule", "r.py:weights", "--only", "^weights", "--seeds=1"]
    with pytest.raises(oc.Interrupted):
        controls.main(arguments)
    assert len(finished()) == 1
    with pytest.raises(ValueError, match="rule of yours.*--resume"):
        controls.main(arguments)
    controls.main([*arguments, "--resume"])
    assert len(finished()) == 6


def test_two_rules_of_one_name_are_refused():
    for name in "ab":
        Path(f"{name}.py").write_text("def weights(f, triplets, K): return f")
    with pytest.raises(ValueError, match="two rules are called 'weights'"):
        controls.main([*FEW, "--rule", "a.py:weights", "--rule", "b.py:weights"])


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
    cell = cells.Cell(contest.cell("dcl").config, give_up=True)
    contest.run([cell])
    assert contest.record(cell)["collapsed"] and len(contest.record(cell)["loss"]) == 2


@pytest.mark.parametrize("again", [["--report"], []])
def test_trials_that_collapse_or_diverge_stay_in_the_report_and_the_search(monkeypatch, again):
    def fake(config, **_):
        if config.lr > 0.04:
            raise oc.Diverged
        return pretend(config, config.lr > 0.01, train_seconds=1, **dict.fromkeys(oc.SCORES, 35.0))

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
