"""Eqs. 2–3 and 6–8, Eq. 12, and the invariances of the dual."""

import algebra as s
import numpy as np
import pytest
import sympy as sp
from algebra import is_zero, near, value
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.svm import OneClassSVM
from toys import needs, primal_value, problems, seeds, solvers

import ocsvm_contrastive as oc


def step(G, f, C, solver="auto"):
    return oc.solve_dual(G @ G.T, f, C, solver).alpha.numpy() @ G


def solve_primal(G, f, C):
    """Eq. 6 in its own variables x = (Δ, ξ, ρ). The dual plays no part."""
    n, p = G.shape
    P = np.diag([1.0] * p + [0.0] * (n + 1))
    q = np.array([0.0] * p + [C] * n + [-1.0])
    A = np.block([[-G, -np.eye(n), np.ones((n, 1))], [0 * G, -np.eye(n), np.zeros((n, 1))]])
    options = {"show_progress": False, "abstol": 1e-10, "reltol": 1e-10, "feastol": 1e-9}
    cvxopt = needs("cvxopt")
    data = map(cvxopt.matrix, (P, q, A, np.append(-f, np.zeros(n))))
    answer = cvxopt.solvers.qp(*data, kktsolver="ldl", options=options)
    x = np.array(answer["x"]).ravel()
    return x[:p], x[-1], answer["primal objective"]


@given(seeds, st.integers(8, 40), st.floats(0.1, 0.9), solvers)
def test_eqs_2_and_3_f_zero_gives_scholkopfs_one_class_svm(seed, n, nu, solver):
    X = np.random.default_rng(seed).normal(size=(n, 5)) + 2
    theirs = OneClassSVM(kernel="linear", nu=nu, tol=1e-9).fit(X)  # its α sums to νn
    ours = oc.solve_dual(X @ X.T, np.zeros(n), 1 / (nu * n), solver)
    alpha = ours.alpha.numpy()
    assert alpha @ X == pytest.approx(theirs.coef_[0] / (nu * n), abs=1e-4)
    if ((alpha > 1e-4) & (alpha < 1 / (nu * n) - 1e-4)).any():
        assert ours.rho == pytest.approx(theirs.offset_[0] / (nu * n), abs=1e-3)


@given(seeds, st.integers(8, 40), st.floats(0.1, 0.9))
def test_eqs_2_and_3_nu_bounds_the_shares_of_outliers_and_support_vectors(seed, n, nu):
    X = np.random.default_rng(seed).normal(size=(n, 5)) + 2
    solution = oc.solve_dual(X @ X.T, np.zeros(n), 1 / (nu * n))
    alpha = solution.alpha.numpy()
    outliers = X @ (alpha @ X) < solution.rho - 1e-7
    assert outliers.mean() - 1e-12 <= nu <= (alpha > 1e-9).mean() + 1e-12


RHO = sp.Symbol("rho", real=True)
# Eq. 6, with multipliers α ≥ 0 for f − gΔ ≤ ξ − ρ and μ ≥ 0 for ξ ≥ 0.
OBJECTIVE = s.delta.dot(s.delta) / 2 + s.C * sum(s.xi) - RHO
CONSTRAINTS = s.f - s.g * s.delta - s.xi + RHO * s.ones
LAGRANGIAN = OBJECTIVE + s.alpha.dot(CONSTRAINTS) - s.mu.dot(s.xi)
# Here one α is at its cap, one is 0, and two lie between.
EXAMPLE = np.array([[1, 0, 0.5], [0, 1, 0], [-0.5, 0.5, 1], [2, 2, 0]]), [2, 0.3, 0.1, -1], 0.5


def stationary():
    """Δ, μ and the last α, from the Lagrangian's derivatives in Δ, ξ and ρ."""
    slopes = sp.Matrix([LAGRANGIAN]).jacobian([*s.delta, *s.xi, RHO])
    return sp.solve([*slopes], [*s.delta, *s.mu, s.alpha[3]], dict=True)[0]


def at(solution):
    G, f, C = EXAMPLE
    return (s.g, G), (s.f, f), (s.C, C), (s.alpha, solution.alpha)


def test_eqs_7_and_8_follow_from_the_lagrangian_of_eq6():
    found = stationary()
    assert is_zero((s.delta - s.g.T * s.alpha).subs(found))  # Eq. 8
    assert is_zero(sum(s.alpha).subs(found) - 1)
    assert is_zero((s.mu - (s.C * s.ones - s.alpha)).subs(found))  # so μ ≥ 0 is α ≤ C
    dual = LAGRANGIAN.subs(found)
    assert is_zero(dual - (s.alpha.dot(s.f) - s.alpha.dot(s.K * s.alpha) / 2).subs(found))  # Eq. 7

    G, f, C = EXAMPLE
    ours, (delta, _, best) = oc.solve_dual(G @ G.T, f, C), solve_primal(G, np.array(f), C)
    assert value(sp.expand(dual), *at(ours)) == near(ours.value) == best
    assert value(s.delta.subs(found), *at(ours)) == pytest.approx(delta, abs=1e-5)
    assert value(s.mu.subs(found), *at(ours)).min() == near(0)


@given(problems(), solvers)
def test_eq7_its_kkt_conditions_hold(problem, solver):
    G, f, C = problem
    solution = oc.solve_dual(G @ G.T, f, C, solver)
    alpha = solution.alpha.numpy()
    assert solution.solver == solver
    assert alpha.min() >= 0 and alpha.max() <= C and alpha.sum() == pytest.approx(1, abs=1e-12)
    # Stationarity fixes the multipliers of the bounds: ξ − μ = f − Kα + ρ, with ξ, μ ≥ 0.
    margin = f - G @ (alpha @ G) + solution.rho
    xi, mu = np.maximum(margin, 0), np.maximum(-margin, 0)
    assert np.abs(xi * (C - alpha)).max() < 1e-6 and np.abs(mu * alpha).max() < 1e-6
    assert np.abs(margin[(alpha > 1e-3) & (alpha < C - 1e-3)]).max(initial=0) < 1e-5


@given(problems(), solvers)
def test_eqs_6_to_8_are_equivalent(problem, solver):
    G, f, C = problem
    assume(len(f) * C > 1.01)  # at nC = 1 the primal's ρ is unbounded above
    delta, rho, value = solve_primal(G, f, C)
    solution = oc.solve_dual(G @ G.T, f, C, solver)
    alpha = solution.alpha.numpy()
    assert alpha @ f - 0.5 * solution.step_norm**2 == pytest.approx(value, abs=1e-6)
    assert alpha @ G == pytest.approx(delta, abs=2e-4)
    assert primal_value(G, f, C, alpha @ G, solution.rho) == pytest.approx(value, abs=1e-6)
    if ((alpha > 1e-3) & (alpha < C - 1e-3)).any():
        assert solution.rho == pytest.approx(rho, abs=1e-3)


@given(problems(), seeds)
def test_eq7_permuting_the_triplets_changes_nothing(problem, seed):
    G, f, C = problem
    order = np.random.default_rng(seed).permutation(len(f))
    assert step(G[order], f[order], C) == pytest.approx(step(G, f, C), abs=1e-6)


@given(problems(), st.floats(-1e4, 1e4))
def test_eq7_shifting_f_moves_only_rho(problem, shift):
    G, f, C = problem
    before, after = oc.solve_dual(G @ G.T, f, C), oc.solve_dual(G @ G.T, f + shift, C)
    assert after.alpha.numpy() @ G == pytest.approx(before.alpha.numpy() @ G, abs=1e-6)
    assert after.rho == pytest.approx(before.rho - shift, abs=1e-5)


@given(problems(), st.integers(-8, 8), solvers)
def test_eq7_scaling_k_and_f_together_changes_nothing(problem, power, solver):
    G, f, C = problem
    alpha = oc.solve_dual(10.0**power * G @ G.T, 10.0**power * f, C, solver).alpha.numpy()
    assert alpha @ G == pytest.approx(step(G, f, C), abs=1e-6)


@given(problems(), solvers)
def test_eq7_duplicating_every_triplet_and_halving_c_changes_nothing(problem, solver):
    G, f, C = problem
    twice = step(np.vstack([G, G]), np.append(f, f), C / 2, solver)
    assert twice == pytest.approx(step(G, f, C), abs=1e-6)


def test_eq12_follows_from_complementary_slackness_with_its_sign_reversed():
    # Where 0 < α_j < C, μ_j > 0 gives ξ_j = 0, and α_j > 0 makes the constraint tight.
    (rho,) = sp.solve(CONSTRAINTS[1].subs(s.xi[1], 0), RHO)
    printed = s.f[1] - s.g[1, :].dot(s.delta)
    assert is_zero(rho + printed)

    G, f, C = EXAMPLE
    ours = oc.solve_dual(G @ G.T, f, C)
    assert 0.01 < ours.alpha[1] < C - 0.01 and abs(ours.rho) > 0.01
    assert value(rho.subs(stationary()), *at(ours)) == near(ours.rho)


def test_eq12_as_printed_has_the_wrong_sign():
    G, f = np.array([[1.0]]), np.array([-0.25])
    delta, rho, _ = solve_primal(G, f, 1.5)
    assert rho == pytest.approx(1.25) == G[0] @ delta - f[0]
    assert oc.solve_dual(G @ G.T, f, 1.5).rho == pytest.approx(1.25)


def test_eq12_rho_is_the_low_end_of_its_interval_when_no_alpha_is_free():
    G, f = np.zeros((4, 1)), np.array([4.0, 3, 1, 0])
    assert oc.solve_dual(G @ G.T, f, 0.5).rho == -3
    values = [primal_value(G, f, 0.5, np.zeros(1), rho) for rho in (-3.1, -3, -1, -0.9)]
    assert values[0] > values[1] == values[2] < values[3]
