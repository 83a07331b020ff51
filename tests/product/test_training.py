"""The training loop, the encoder and the probe follow the protocol."""

import copy
import dataclasses
import json
import math
import os
import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from toys import (
    EXACT,
    TINY,
    against_cvxopt,
    batch,
    convnet,
    dense_dual,
    flat_grad,
    loop_of_backwards,
    relative_error,
)

import ocsvm_contrastive as oc


def test_the_defaults_are_the_papers_protocol():
    paper = {"method": "svm", "dataset": "cifar10", "triplets": 100, "fraction": 0.25, "epochs": 50}
    paper |= {"batch_size": 64, "C": 0.15, "tau": 0.07, "lr": 0.0075, "schedule": "fixed"}
    paper |= {"momentum": 0.9, "weight_decay": 1e-4, "width": 64, "probe": "augmented"}
    small = oc.Config(small=True, dataset="stl10")
    assert (small.width, small.stem_stride, small.size, small.tol) == (16, 2, 32, 0.3)
    assert paper.items() <= oc.Config().settings.items()
    infonce = oc.Config(method="infonce")
    assert (infonce.n, infonce.lr, infonce.schedule, infonce.eps) == (16128, 0.5, "cosine", 1)
    rates = [oc._learning_rate(infonce, epoch) for epoch in (0, 25, 50)]
    assert rates == pytest.approx([0.5, 0.275, 0.05])
    assert oc.Config(quick=True, lr=0.3).lr == 0.3 and oc.Config(data="d").fraction == 1
    assert len({oc.Config(method=m, seed=s).folder for m in oc.METHODS for s in (0, 1)}) == 30


@against_cvxopt
@pytest.mark.parametrize("method", [m for m in oc.METHODS if m != "none"])
def test_each_method_steps_along_its_own_alpha_at_its_own_scale(method):
    model, views, triplets = batch(convnet)
    J, f = loop_of_backwards(model, views, triplets)
    if method in oc.LOSSES:
        twin, tau = (
            copy.deepcopy(model),
            0.07 if method in ("infonce", "dcl", "soft-triplet") else 1,
        )
        loss = oc.contrastive_loss(method, twin(views), triplets) / (8 * tau)
        loss.backward()
        expected = flat_grad(twin)
    else:
        eta, ridge = {"svm": (1, 0), "anchor-svm": (0.3, 0.0125)}.get(method, (0, 0))
        C, anchors = 0.1 if method == "uniform" else 0.3, triplets[:, 0] if ridge else None
        alpha = torch.from_numpy(dense_dual(J @ J.T, f, C, eta, ridge, anchors))
        expected = alpha @ J
        loss = alpha @ f - 0.5 * eta * expected @ expected - 0.5 * ridge * 10 * alpha @ alpha
    _, log = oc.train_step(
        model,
        views,
        triplets,
        oc.Config(method=method, exact=True, C=0.3, batch_size=4, triplets=10),
    )
    assert relative_error(flat_grad(model), expected) < 1e-6 and float(
        log["loss"]
    ) == pytest.approx(loss.item())


def test_added_negatives_count_against_their_own_anchor_alone():
    model, views, triplets = batch(convnet, n=None)
    extra, twin = torch.randn(8, 2, 4, dtype=torch.float64), copy.deepcopy(model)
    z = twin(views)
    logits = torch.cat([(z @ z.T).fill_diagonal_(-math.inf), (extra * z[:, None]).sum(2)], 1)
    F.cross_entropy(logits / 0.07, torch.arange(8).roll(4)).backward()
    config = oc.Config(method="infonce", batch_size=4)
    oc.train_step(model, views, triplets, config, add_negatives=lambda *_: extra)
    assert relative_error(flat_grad(model), flat_grad(twin)) < 1e-10


@pytest.mark.parametrize("method", ["infonce", "lifted", "sparsemax", "uniform", "hardest"])
def test_a_baseline_step_never_reads_a_value_from_the_device(method):
    config = oc.Config(method=method, width=16, centre=True)
    encoder = oc.Encoder(config).to("meta")  # holds no values, and mixes with no CPU tensor
    views = oc.augment(torch.empty(128, 3, 32, 32, dtype=torch.uint8, device="meta"), 32)
    oc.train_step(encoder, views, oc.sample_triplets(64, config.n, device="meta"), config)
    assert all(p.grad.is_meta for p in encoder.parameters())


def test_training_on_shapes_beats_the_untrained_encoder():
    none, dcl = (oc.run(oc.Config(quick=True, method=method)) for method in ("none", "dcl"))
    assert (
        dcl["accuracy"] > none["accuracy"] + 20 and dcl["knn_accuracy"] > none["knn_accuracy"] + 20
    )
    assert dcl["history"][-1]["loss"] < dcl["history"][0]["loss"] and none["history"] == []


@pytest.mark.parametrize(
    "options, solver",
    [({}, "matrix-free"), ({"method": "anchor-svm"}, "matrix-free"), ({"exact": True}, EXACT)],
)
def test_an_svm_run_reports_its_solver_and_gap(options, solver, capsys):
    config = oc.Config(**TINY | options | {"epochs": 1})
    result = oc.run(config)
    assert result == json.loads((config.folder / "result.json").read_text())
    assert {"format_version", "seconds", "data_checksum", "versions", "hardware"} <= result.keys()
    (epoch,) = result["history"]
    assert (
        epoch["solver"] == solver and epoch["error_bound"] <= 0.1 and epoch["support_vectors"] >= 7
    )
    assert re.search(
        rf"loss .* spread .* support vectors .* gap .*{solver}", capsys.readouterr().err
    )


def test_the_loop_alone_ends_at_the_weights_of_a_run_and_writes_nothing():
    config = oc.Config(**TINY, method="infonce")
    encoder = oc.new_encoder(config)
    steps = [*oc.training_steps(encoder, oc.load_dataset(config).train, config)]
    assert len(steps) == 8 and not os.listdir()
    oc.run(config)
    saved = oc.load_encoder(config.folder).state_dict()
    torch.testing.assert_close(encoder.state_dict(), saved, rtol=0, atol=0)


def test_bfloat16_changes_the_run_slightly():
    runs = [oc.run(oc.Config(**TINY, method="dcl", lr=0, bfloat16=b)) for b in (False, True)]
    full, half = (result["history"][0]["loss"] for result in runs)
    assert half != full and half == pytest.approx(full, rel=0.05)


def test_a_precision_that_cannot_reach_tol_gets_one_message_with_what_it_reaches():
    with warnings.catch_warnings(record=True, action="always") as shown:
        result = oc.run(oc.Config(**TINY, bfloat16=True, tol=0.001))
    (message,) = (str(w.message) for w in shown if "stopped short" in str(w.message))
    worst = result["history"][0]["error_bound"]
    assert 0.001 < float(re.search(r"reached ([\d.]+)", message)[1]) <= 1.05 * worst


def test_a_loop_of_the_users_is_warned_once_too():
    model, views, triplets = batch(convnet, n=30)
    oc.svm_loss(model, views, triplets, 0.15)
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            with torch.autocast("cpu"):
                oc.svm_loss(model.float(), views.float(), triplets, 0.15, tol=1e-4)
    assert sum("stopped short" in str(w.message) for w in shown) == 1


def test_after_step_is_shown_the_figures_whose_means_are_the_epochs():
    logs = []
    config = oc.Config(**TINY | {"epochs": 1})
    (epoch,) = oc.run(config, after_step=lambda step: logs.append(step.log))["history"]
    for key in ("loss", "lr", "dimensions", "step_norm", "capped", "support_vectors"):
        assert np.mean([log[key] for log in json.loads(json.dumps(logs))]) == pytest.approx(
            epoch[key]
        )


def test_an_svms_log_has_its_steps_length_and_the_count_at_the_cap():
    model, views, triplets = batch(convnet)
    z = copy.deepcopy(model)(views).detach()
    alpha, log = oc.train_step(model, views, triplets, oc.Config(batch_size=4, triplets=10))
    variances = torch.linalg.eigvalsh(z.T.cov())
    assert log["step_norm"] == pytest.approx(float(flat_grad(model).norm()))
    assert log["capped"] == (alpha > 0.149999).sum() > 0
    assert log["dimensions"] == pytest.approx(variances.sum() ** 2 / variances.square().sum())


def test_a_collapse_is_reported(capsys):
    def flatten(step):
        step.encoder.head[2].weight.data.zero_()

    result = oc.run(oc.Config(**TINY, method="hardest"), after_step=flatten)
    assert result["history"][-1]["collapsed"] and "has collapsed" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["svm", "dcl"])
def test_divergence_is_reported_and_keeps_the_last_good_checkpoint(method, monkeypatch):
    monkeypatch.setattr(oc, "SAVE_EVERY", 0)

    def poison(step):
        if step.number == 5:
            step.encoder.head[2].weight.data.fill_(math.nan)

    config = oc.Config(**TINY, method=method)
    with pytest.raises(ValueError, match="stopped being finite in epoch 2/2.*--lr"):
        oc.run(config, after_step=poison)
    assert oc.load_encoder(config.folder / "checkpoint.pt").head[2].weight.isfinite().all()


def test_after_step_can_end_the_run_and_the_callers_random_state_is_kept():
    state = torch.get_rng_state()
    result = oc.run(oc.Config(**TINY, method="dcl"), after_step=lambda step: step.number == 6)
    assert [e["steps"] for e in result["history"]] == [4, 2] and result["stopped_early"]
    assert torch.equal(torch.get_rng_state(), state)


def test_held_out_images_are_neither_pretrained_on_nor_fitted(monkeypatch):
    pretrain, held_out = oc.subsets(1000, oc.Config(fraction=1, holdout=0.1))
    assert (
        sorted([*pretrain.tolist(), *held_out.tolist()]) == [*range(1000)] and len(held_out) == 100
    )
    assert torch.equal(oc.subsets(1000, oc.Config(seed=5, holdout=0.1))[0], pretrain[:250])
    sizes, probe = [], oc._cached_probe
    monkeypatch.setattr(oc, "_cached_probe", lambda *a: sizes.append(len(a[1])) or probe(*a))
    result = oc.run(oc.Config(**TINY, method="none", holdout=0.25))
    assert sizes == [2048, 1536]
    assert result["validation_accuracy"] == pytest.approx(result["accuracy"], abs=8)


def test_an_svm_with_no_kernel_takes_no_products_and_logs_no_bound():
    (epoch,) = oc.run(oc.Config(**TINY | {"epochs": 1}, eta=0, ridge=0.2))["history"]
    assert (epoch["products"], epoch["gap"], epoch["solver"]) == (0, 0, "closed-form")
    assert "error_bound" not in epoch


def test_our_methods_default_to_all_triplets_and_a_cosine():
    ours, loss = oc.Config(method="anchor-svm"), oc.Config(method="sparsemax")
    assert (ours.eta, ours.ridge, loss.ridge) == (0.3, 0.0125, 0.0125)
    assert {(c.triplets, c.lr, c.schedule) for c in (ours, loss)} == {("all", 0.4, "cosine")}
    assert (oc.Config().eta, oc.Config().ridge) == (1, 0)


@pytest.fixture
def matmul():
    """Restored by hand, since monkeypatch would try to delete the setting."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


def test_the_callers_matmul_precision_is_kept(matmul):
    matmul.fp32_precision = "tf32"
    assert len(oc.run(oc.Config(**TINY, method="dcl"))["history"]) == 2
    assert matmul.fp32_precision == "tf32"


def test_a_gpu_keeps_its_precision_and_no_other_gpu_is_seeded(matmul, monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: torch.enable_grad())
    monkeypatch.setattr(torch.cuda, "device", lambda d: seeded.append(d) or torch.enable_grad())
    monkeypatch.setattr(torch.cuda, "manual_seed", seeded.append)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("seeded them all"))
    matmul.fp32_precision = "ieee"
    oc.run(oc.Config(**TINY, method="dcl"))
    with oc._isolated(gpu := torch.device("cuda:1")):
        oc._reseed(gpu, 0)
        assert matmul.fp32_precision == "ieee" and seeded == [gpu, torch.initial_seed()]


def test_a_changed_config_never_keeps_another_methods_defaults():
    config = oc.Config()
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.method = "infonce"
    for change in ({"method": "infonce"}, {"quick": True}, {"data": "photos"}):
        with pytest.raises(ValueError, match="the default of the Config.*build a new Config"):
            dataclasses.replace(dataclasses.replace(config, seed=1), **change)
    assert dataclasses.replace(config, lr=0.1, method="uniform") == oc.Config(
        lr=0.1, method="uniform"
    )


@pytest.mark.parametrize(
    "answer, ends",
    [
        (2, False),
        ("x", False),
        (torch.ones(1), False),
        (torch.tensor(True), True),
        (np.True_, True),
    ],
)
def test_only_a_boolean_from_after_step_ends_the_run(answer, ends):
    result = oc.run(oc.Config(**TINY, method="dcl"), after_step=lambda step: answer)
    assert sum(epoch["steps"] for epoch in result["history"]) == (1 if ends else 8)


def test_a_run_inside_autocast_or_under_bfloat16_uses_its_current_weights():
    plain = oc.run(oc.Config(**TINY, method="dcl"))["history"][-1]["loss"]
    half = oc.run(oc.Config(**TINY, method="dcl", bfloat16=True))["history"][-1]["loss"]
    with torch.autocast("cpu"):
        inside = [oc.Config(**TINY, method="dcl", bfloat16=b, out=str(b)) for b in (False, True)]
        assert [oc.run(config)["history"][-1]["loss"] for config in inside] == [plain, half]
