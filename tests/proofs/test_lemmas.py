"""Lemma 1 (the trust region) and Lemma 2 (the network is an ensemble of SVMs)."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from toys import batch, convnet, mlp, plain_values, problems

import ocsvm_contrastive as oc


@settings(max_examples=100)
@given(problems())
def test_lemma1_first_bound_holds(problem):
    G, f, C = problem
    delta = oc.solve_dual(G @ G.T, f, C).alpha.numpy() @ G
    assert np.linalg.norm(delta) <= np.linalg.norm(G, axis=1).max() + 1e-12


@settings(max_examples=100)
@given(problems())
def test_lemma1_second_bound_holds_once_corrected(problem):
    G, f, C = problem
    K = G @ G.T
    alpha = oc.solve_dual(K, f, C).alpha.numpy()
    bound = f.max() + (np.abs(K).max(0) - f)[alpha < C - 1e-7].min(initial=np.inf)
    assert alpha @ K @ alpha <= bound + 1e-7


@pytest.mark.parametrize(
    "G, f, C, square, printed",
    [
        ([[1.0]], [-0.25], 1.5, 1, 0.5),  # from the sign of f_j
        ([[0.0], [2.0]], [0, 0], 0.6, 0.64, 0),  # from counting a j whose α is at its cap
    ],
)
def test_lemma1_second_bound_fails_as_printed(G, f, C, square, printed):
    K, f = np.array(G) @ np.array(G).T, np.array(f)
    assert f.max() + (f + np.abs(K).max(0)).min() == printed < square
    assert oc.solve_dual(K, f, C).step_norm ** 2 == pytest.approx(square)


def ensemble(network, seed, rates):
    """Run SCP. Returns f on unseen triplets before and after, and Σ_t η_t Σ_i α_i κ_t on them."""
    model, unseen_views, unseen = batch(network, seed, n=4)
    batches = [batch(network, seed + 1 + t, n=6)[1:] for t in range(2)]
    before, total = plain_values(model(unseen_views), unseen).detach(), 0
    for t, rate in enumerate(rates):
        views, triplets = batches[2 * t // len(rates)]
        new = oc.triplet_gradients(model, unseen_views, unseen)
        kappa = oc.triplet_gradients(model, views, triplets) @ new.T
        model.zero_grad()
        total += rate * oc.svm_backward(model, views, triplets, 0.3, exact=True).alpha @ kappa
        torch.optim.SGD(model.parameters(), rate).step()
    return before, plain_values(model(unseen_views), unseen).detach(), total


@pytest.mark.parametrize("network", [mlp, convnet])
@pytest.mark.parametrize("seed", [0, 10])
def test_lemma2_the_sum_of_svms_predicts_unseen_triplets_to_second_order(network, seed):
    errors, squares = [], []
    for steps in (16, 32, 64):  # falling rates with one sum, so Ση² about halves each time
        rates = 1 / (1 + np.arange(steps) / steps)
        rates *= 0.02 / rates.sum()
        before, after, total = ensemble(network, seed, rates)
        errors.append(float((before - total - after).norm()))
        squares.append((rates**2).sum())
    assert np.polyfit(np.log(squares), np.log(errors), 1)[0] == pytest.approx(1, abs=0.15)
    assert errors[-1] < 0.05 * (after - before).norm()


def test_eq14_as_printed_is_off_by_the_initial_value():
    before, after, total = ensemble(mlp, 0, [0.005] * 8)
    assert torch.allclose(after - (-total), before, rtol=0.02) and before.abs().min() > 0.01
