"""The matrix-free step solves the same problem as per-triplet gradients and CVXOPT."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import (
    EXACT,
    Apply,
    Unit,
    against_cvxopt,
    batch,
    convnet,
    dense_dual,
    flat_grad,
    loop_of_backwards,
    lp_gap,
    membership,
    mlp,
    networks,
    relative_error,
    seeds,
    true_step,
)

import ocsvm_contrastive as oc


@given(networks, seeds, st.integers(1, 30), st.floats(1, 12), st.sampled_from([0.3, 0.1, 1e-3]))
def test_the_fast_step_is_within_tol_and_reports_its_true_gap(network, seed, n, nC, tol):
    model, views, triplets = batch(network, seed, n, batch_size=6)
    J, f = loop_of_backwards(model, views, triplets)
    K, C = J @ J.T, nC / n
    solution = oc.svm_backward(model, views, triplets, C, tol=tol)
    alpha, delta = solution.alpha, flat_grad(model)
    assert solution.solver == "matrix-free" and torch.allclose(solution.f, f)
    assert alpha.min() >= 0 and alpha.max() <= C and alpha.sum() == pytest.approx(1, abs=1e-12)
    assert relative_error(delta, alpha @ J) < 1e-10
    assert solution.step_norm == pytest.approx(float(delta.norm()))
    assert solution.gap == pytest.approx(lp_gap(K.numpy(), f.numpy(), C, alpha.numpy()), abs=1e-8)
    error = (delta - torch.from_numpy(dense_dual(K, f, C)) @ J).square().sum()
    assert error - 1e-12 <= solution.gap <= (tol * solution.step_norm) ** 2


@settings(max_examples=10)
@given(networks, seeds)
def test_the_exact_step_is_eq8(network, seed):
    model, views, triplets = batch(network, seed)
    expected = true_step(model, views, triplets, 0.15)
    assert oc.svm_backward(model, views, triplets, 0.15, exact=True).solver == EXACT
    assert relative_error(flat_grad(model), expected) < 1e-6


@pytest.mark.parametrize("centre", [False, True])
def test_the_default_step_on_the_resnet_is_within_five_percent_in_few_products(centre):
    model = oc.Encoder(oc.Config(width=4, stem_stride=2, centre=centre))
    views = oc.augment(oc.shapes(32, 16, 0).train.repeat(2, 1, 1, 1), 32)
    triplets = oc.sample_triplets(16, 40)
    expected = true_step(model, views, triplets, 0.15)
    assert oc.svm_backward(model, views, triplets, 0.15).products <= 20
    assert relative_error(flat_grad(model), expected) < 0.05


@pytest.mark.parametrize(
    "inputs, n, tol, exact",
    [
        (5, 24, 0.1, True),
        (5, 64, 0.1, True),  # a tiny network
        (5, 65, 0.1, False),
        (9000, 24, 0.1, True),
        (9000, 25, 0.1, False),
        (9000, 12, 0.3, True),
        (9000, 20, 0.3, False),
    ],
)
def test_few_triplets_take_the_papers_way_by_a_fixed_rule(inputs, n, tol, exact, default_choice):
    model = torch.nn.Linear(inputs, 4).double()
    views, triplets = torch.randn(16, inputs).double(), oc.sample_triplets(8, n)
    expected = true_step(model, views, triplets, 0.15)
    solution = oc.svm_backward(model, views, triplets, 0.15, tol=tol)
    assert solution.solver == (EXACT if exact else "matrix-free")
    assert relative_error(flat_grad(model), expected) < (1e-5 if exact else tol)


def test_few_triplets_of_a_large_model_do_not_take_the_papers_way(default_choice):
    weights = [torch.empty(8_000_000, device="meta")]
    assert oc._exact_is_quicker(8, weights, False) and not oc._exact_is_quicker(20, weights, False)


@given(seeds, st.sampled_from([1e-4, 0.01, 0.1, 3]))
def test_however_rough_the_steering_products_the_certificate_is_true(seed, noise):
    random = np.random.default_rng(seed)
    G, f = random.normal(size=(30, 60)) + 0.3 * random.normal(size=60), random.normal(size=30)
    K, dual = G @ G.T, oc._Dual(f, np.zeros(30), 0.15, 1, 0)

    def rough(v):
        return K @ v + noise * (K @ v).std() * random.normal(size=30)

    solution = oc._solve_roughly(dual, lambda v: K @ v, rough, lambda v: v, 0.3)
    assert solution.gap == pytest.approx(lp_gap(K, f, 0.15, solution.alpha.numpy()), abs=1e-8)
    assert solution.gap <= (0.3 * solution.step_norm) ** 2
    assert 0 < solution.rough_products < solution.products
    assert noise > 1e-4 or solution.products - solution.rough_products <= 2


@pytest.mark.parametrize(
    "bfloat16, width, options, rough",
    [
        (True, 64, {}, True),
        (False, 64, {}, False),
        (True, 16, {}, False),
        (True, 64, {"tol": 0.1}, False),
        (True, 64, {"ridge": 0.1}, False),
    ],
)
def test_wide_convolutions_steer_by_bfloat16_and_step_in_float32(
    bfloat16, width, options, rough, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bfloat16})
    layers = [torch.nn.Conv2d(2 * width, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Flatten()]
    model, views = torch.nn.Sequential(*layers), torch.randn(16, 2 * width, 4, 4)
    triplets = oc.sample_triplets(8, 30)
    J, f = loop_of_backwards(model, views, triplets)
    solution = oc.svm_backward(model, views, triplets, 0.15, **{"tol": 0.3} | options)
    assert (solution.rough_products > 0) == rough
    assert relative_error(flat_grad(model), solution.alpha @ J) < 1e-5
    if "ridge" not in options:
        problem = (x.double().numpy() for x in (J @ J.T, f))
        gap = lp_gap(*problem, 0.15, solution.alpha.double().numpy())
        assert solution.gap == pytest.approx(gap, rel=1e-2, abs=1e-6)


def test_all_16128_triplets_are_solved_without_the_jacobian(monkeypatch):
    model, views, triplets = batch(mlp, n=None, batch_size=64)
    monkeypatch.delattr(oc, "_jacobian")
    solution = oc.svm_backward(model, views, triplets, 0.001)
    delta, origin = flat_grad(model), torch.nn.utils.parameters_to_vector(model.parameters())
    torch.nn.utils.vector_to_parameters(origin - 1e-7 * delta, model.parameters())
    r = (
        solution.f
        + (oc.triplet_values(Unit()(model(views)), triplets).detach() - solution.f) / 1e-7
    )
    gap = 0.001 * r.topk(1000).values.sum() - solution.alpha @ r  # by finite differences
    assert gap == pytest.approx(solution.gap, rel=0.01) and gap.sqrt() <= 0.1 * delta.norm()


@pytest.mark.parametrize("exact", [False, True])
def test_batchnorm_statistics_advance_exactly_once(exact):
    model, views, triplets = batch(convnet)
    twin = copy.deepcopy(model)
    twin(views)
    oc.svm_backward(model, views, triplets, 0.15, exact=exact)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("n, dense", [(12, 256), (12, 0), (60, 0)])  # dense, sparse, and by pairs
@pytest.mark.parametrize("unit", [False, True])
def test_the_preconditioner_is_the_kernel_of_free_embeddings(unit, n, dense, monkeypatch):
    monkeypatch.setattr(oc, "DENSE_UP_TO", dense)
    z, triplets = (
        Unit()(torch.randn(40, 5).double()) * (1 if unit else 2),
        oc.sample_triplets(20, n),
    )
    table = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(z, freeze=False))
    J, _ = loop_of_backwards(table, torch.arange(40), triplets, normalize=unit)
    M = oc._output_kernel(z, triplets.numpy())
    assert relative_error(torch.tensor(np.array([M(v) for v in np.eye(n)])), J @ J.T) < 2e-3


def test_a_collapsed_network_gets_the_hardest_triplets():
    model, views, triplets = batch(mlp, n=20)
    model[-1].weight.data *= 1e-9
    model[-1].requires_grad_(False)
    solution = oc.svm_backward(model, views, triplets, 0.25)
    assert solution.alpha[solution.f.topk(4).indices].tolist() == pytest.approx([0.25] * 4)
    assert oc.svm_backward(model, 0 * views, triplets, 0.25).step_norm == 0


def test_stopping_short_is_reported_with_an_honest_gap(monkeypatch):
    model, views, triplets = batch(convnet, n=30)
    expected = true_step(model, views, triplets, 0.15)
    monkeypatch.setattr(oc, "MAX_PRODUCTS", 2)
    with pytest.warns(UserWarning, match="stopped short"):
        solution = oc.svm_backward(model, views, triplets, 0.15)
    assert 0 < (flat_grad(model) - expected).square().sum() <= solution.gap


def test_gradients_and_kernel_leave_statistics_and_grad_untouched():
    model, views, triplets = batch(convnet)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        oc.triplet_gradients(model, views, triplets)
    oc.triplet_kernel(model, views, triplets)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_the_kernel_sums_over_every_chunk_of_columns():
    J = torch.ones(2, 2**23 + 5)
    assert oc._gram(J).tolist() == [[2**23 + 5] * 2] * 2


def test_a_jacobian_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="GiB.*fewer triplets"):
        oc.triplet_gradients(
            torch.nn.Linear(999, 999), torch.ones(128, 999), oc.sample_triplets(64)
        )


@against_cvxopt
@settings(max_examples=25)
@given(
    networks,
    seeds,
    st.just(0) | st.sampled_from([0.05, 0.3, 2]),
    st.just(0) | st.sampled_from([1e-3, 0.0125, 0.5]),
    st.booleans(),
    st.booleans(),
)
def test_both_paths_solve_every_member(network, seed, eta, ridge, per_anchor, exact):
    model, views, triplets = batch(network, seed, n=16)
    J, f = loop_of_backwards(model, views, triplets)
    anchors = triplets[:, 0] if per_anchor else None
    A = membership(16, anchors)
    C = 1.3 / (len(A) * A.sum(1).min())
    alpha = torch.from_numpy(dense_dual(J @ J.T, f, C, eta, ridge, anchors))
    options = {"eta": eta, "ridge": ridge, "per_anchor": per_anchor, "exact": exact, "tol": 1e-4}
    loss, solution = oc.svm_loss(model, views, triplets, C, **options)
    loss.backward()
    value = alpha @ f - 0.5 * eta * (alpha @ J).square().sum() - 8 * ridge * alpha @ alpha
    assert loss.item() == pytest.approx(float(value), abs=1e-6) and torch.allclose(solution.f, f)
    assert relative_error(flat_grad(model), solution.alpha @ J) < 1e-10
    if eta or ridge:  # otherwise ties in f leave α free
        assert relative_error(flat_grad(model), alpha @ J) < 2e-4
    assert A @ solution.alpha.numpy() == pytest.approx(1 / len(A), abs=1e-12)
    assert torch.equal(solution.support, solution.alpha > 1e-7)


def in_place_relu_of_a_view(x):
    nn.functional.relu(x[:, :4], inplace=True)
    return x


@pytest.mark.parametrize(
    "layer",
    [
        nn.ReLU(inplace=True),
        in_place_relu_of_a_view,
        lambda x: x.add_(x),
        lambda x: x.add_(x.mean(0).sin()),
        lambda x: x.add_(x.sin().detach()),
        lambda x: x.add_(x.mean(0).sin(), alpha=3),
        lambda x: x.add_(1),
        lambda x: torch.ones_like(x).add_(x),
        lambda x: x + x.clone().add_(x.sin()).relu_() + nn.functional.relu(x + 1, inplace=True),
    ],
    ids=["relu", "view", "itself", "broadcast", "constant", "alpha", "number", "into", "branches"],
)
def test_operations_in_place_give_the_true_step(layer):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(32, 8), Apply(first), nn.Linear(8, 4))

    def first(x):
        return layer(x + 0.5)

    model, views, triplets = batch(network)
    expected = true_step(model, views, triplets, 0.15)
    solution = oc.svm_backward(model, views, triplets, 0.15, tol=1e-4)
    assert solution.solver == "matrix-free" and relative_error(flat_grad(model), expected) < 1e-3
