"""The two measures of the title's claim, where their answers are known."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import ROOT, TINY, batch, convnet, flags, loop_of_backwards, primal_value

import ocsvm_contrastive as oc
from studies import records
from studies.paper import claim, ensemble


class LinearInItsWeights(nn.Module):
    """Only the first four views, the anchors, are embedded. So f is linear in ω."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(5, 5, dtype=torch.float64))

    def forward(self, x):
        return torch.cat([x[:4] + x[:4] @ self.weight, x[4:]])


def errors(model, draw, steps, lr, momentum=0.0, decay=0.0):
    """Train by the SVM, on a new batch at each step."""
    optimiser = torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=decay)
    unseen = claim.Ensemble(model, *draw(0), momentum, decay)
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = lr / step**0.5
        oc.scp_step(model, optimiser, *draw(step), 0.5)
        unseen.add([w.grad for w in model.parameters()], lr / step**0.5)
    return unseen.errors()


def anchors_first(step):
    return torch.randn(12, 5).double(), torch.arange(12).view(3, 4).T


def test_where_f_is_linear_the_sum_is_exact_once_it_has_the_start_and_the_steps_weights():
    plain = errors(LinearInItsWeights(), anchors_first, 10, 0.1)
    assert plain["with start"] < 1e-10 and plain["printed"] > 0.5
    heavy = errors(LinearInItsWeights(), anchors_first, 10, 0.1, momentum=0.9, decay=0.3)
    assert heavy["with momentum"] < 1e-10 > heavy["actual moves"] and heavy["with start"] > 0.3


def test_on_a_network_with_batchnorm_the_error_falls_with_the_rate():
    def error(lr):
        model, *_ = batch(convnet)
        found = errors(model, lambda step: batch(convnet, step)[1:], 5, lr, momentum=0.9)
        assert model[1].num_batches_tracked == 5  # the unseen batch is not among them
        return found["with momentum"]

    assert error(1e-5) == pytest.approx(error(1e-4) / 10, rel=0.1) and error(1e-5) < 0.01


def test_with_orthonormal_gradients_and_equal_values_likeness_has_a_closed_form():
    K, f = torch.eye(4).double(), torch.zeros(4).double()
    svm = oc.solve_dual(K, f, 0.25)  # α is uniform, and Eq. 6 is ½‖Δ‖² − mean Δ
    for k in (1, 2, 4):
        alpha = 7.0 * (torch.arange(4) < k).double()
        expected = {"cosine": (k / 4) ** 0.5, "share": k / 4}
        assert claim.likeness(alpha, svm, K, 0.25) == pytest.approx(expected, abs=1e-6)
    assert claim.likeness(-svm.alpha, svm, K, 0.25) == pytest.approx({"cosine": -1, "share": 0})


def test_on_a_network_the_measures_are_those_of_the_steps_themselves():
    model, views, triplets = batch(convnet, n=20)
    before = copy.deepcopy(model.state_dict())
    J, f = loop_of_backwards(model, views, triplets)
    svm = oc.solve_dual(J @ J.T, f, 0.15)
    found = claim.compare_steps(model, views, triplets, oc.Config())
    twin = copy.deepcopy(model)
    loss = oc.contrastive_loss("infonce", twin(views), triplets)
    step = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*twin.parameters()])])
    assert found["infonce"]["cosine"] == pytest.approx(
        torch.cosine_similarity(step, svm.alpha @ J, 0)
    )
    alpha = torch.rand(20).double() / 10
    problem = [x.numpy() for x in (J, f)] + [0.15, (alpha @ J).numpy()]
    by_definition = min(primal_value(*problem, float(rho)) for rho in J @ (alpha @ J) - f)
    assert claim.primal(alpha, J @ J.T, f, 0.15) == pytest.approx(by_definition)
    assert claim.likeness(svm.alpha, svm, J @ J.T, 0.15)["share"] == pytest.approx(1, abs=1e-6)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_measuring_a_run_does_not_change_it(monkeypatch):
    config = oc.Config(**TINY, method="infonce", triplets=10)
    data, plain, measured = oc.shapes(16), oc.new_encoder(config), oc.new_encoder(config)
    list(oc.training_steps(plain, data.train, config))
    monkeypatch.setattr(oc, "new_encoder", lambda config: measured)
    ensemble.follow(config, data, compare=True)
    torch.testing.assert_close(measured.state_dict(), plain.state_dict(), rtol=0, atol=0)


def tiny_flags(out):
    settings = {name: value for name, value in TINY.items() if name != "probe_epochs"}
    return flags(**settings | {"epochs": 1, "triplets": 10, "seeds": 1, "out": out})


def test_the_command_records_each_run_and_repeats_none(monkeypatch):
    arguments = tiny_flags(out="e")
    ensemble.main(arguments)
    found = records.read(Path("e/ensemble.jsonl"))
    assert len(found) == 6 and all([*line["errors"]] == ["1", "2", "4"] for line in found)
    assert [line["config"]["lr"] for line in records.where(found, method="svm")] == [0.02, 0.002]
    assert "| uniform |" in Path("e/ensemble.md").read_text() and Path("e/errors.png").exists()
    monkeypatch.setattr(ensemble, "follow", lambda *_, **__: pytest.fail("trained again"))
    ensemble.main(arguments)


def test_the_command_shows_no_warning(tmp_path):
    """In a process of its own, since torch warns only when forward mode is first used."""
    arguments = tiny_flags(out=tmp_path)
    command = [sys.executable, "-m", "studies", "paper.ensemble", "ensemble", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "Warning" not in done.stderr
