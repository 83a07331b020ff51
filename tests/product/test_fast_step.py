"""The matrix-free step solves the same problem as per-triplet gradients and CVXOPT."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import (
    Unit,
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
    assert oc.svm_backward(model, views, triplets, 0.15, exact=True).solver == "cvxopt"
    assert relative_error(flat_grad(model), expected) < 1e-6


@pytest.mark.parametrize("centre", [False, True])
def test_the_default_step_on_the_resnet_is_within_five_percent_in_few_products(centre):
    model = oc.Encoder(oc.Config(width=4, stem_stride=2, centre=centre))
    views = oc.augment(oc.shapes(32, 16, 0).train.repeat(2, 1, 1, 1), 32)
    triplets = oc.sample_triplets(16, 40)
    expected = true_step(model, views, triplets, 0.15)
    assert oc.svm_backward(model, views, triplets, 0.15).products <= 20
    assert relative_error(flat_grad(model), expected) < 0.05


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


@pytest.mark.parametrize("n", [3, 12, 60])  # 12 takes the sparse form, and the others the dense
@pytest.mark.parametrize("unit", [False, True])
def test_the_preconditioner_is_the_kernel_of_free_embeddings(unit, n):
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
