"""Lemma 1: the step lies in a trust region."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import batch, loop_of_backwards, networks, seeds

import ocsvm_contrastive as oc


def bounds(G, f, C):
    """‖Δ‖², the two bounds on it, and Eq. 11's max f + ρ, which the second must exceed."""
    K = G @ G.T
    solution = oc.solve_dual(K, f, C)
    alpha = solution.alpha.numpy()
    second = f.max() + (np.abs(K).max(0) - f)[alpha < C - 1e-7].min()  # there is one, as nC > 1
    return alpha @ K @ alpha, K.diagonal().max(), second, f.max() + solution.rho


def check(G, f, C):
    square, first, second, eq11 = bounds(G, f, C)
    slack = 1e-8 * max(first, 1)
    assert square <= first + slack and square - slack <= eq11 <= second + slack < np.inf


@st.composite
def uneven(draw):
    """Gradients of very different lengths, so that the second bound rests on the shortest."""
    random, n = np.random.default_rng(draw(seeds)), draw(st.integers(2, 10))
    G = (random.normal(size=(n, 4)) + 1) * np.geomspace(0.01, 3, n)[:, None]
    return G, draw(st.sampled_from([0, 0.01, 0.1])) * random.normal(size=n), draw(st.floats(0.7, 2))


@given(uneven())
def test_lemma1_both_bounds_hold_once_the_second_is_corrected(problem):
    check(*problem)


@settings(max_examples=10)
@given(networks, seeds, st.sampled_from([0.15, 0.5, 1]))
def test_lemma1_holds_for_the_gradients_of_real_networks(network, seed, C):
    J, f = loop_of_backwards(*batch(network, seed))
    check(J.numpy(), f.numpy(), C)


@given(seeds, st.integers(2, 8))
def test_lemma1_the_first_bound_is_attained_when_the_longest_gradient_is_far_the_hardest(seed, n):
    G = np.random.default_rng(seed).normal(size=(n, 4))
    lengths = (G * G).sum(1)
    square, first, *_ = bounds(G, 3 * lengths * (lengths == lengths.max()), 1)
    assert square == pytest.approx(first)


@given(seeds, st.integers(2, 8))
def test_lemma1_the_second_bound_is_attained_when_the_others_share_the_shortest_gradient(seed, n):
    random = np.random.default_rng(seed)
    G = np.hstack([np.ones((n, 1)), 3 + random.random((n, 3))])
    G[0, 1:] = 0  # so g₀·g_i = 1 for all i, and Δ = g₀
    square, first, second, _ = bounds(G, np.full(n, random.normal()), 2)
    assert square == pytest.approx(1) == second and first > 28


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
