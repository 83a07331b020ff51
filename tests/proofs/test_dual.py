"""Eqs. 2–3 and 6–8, the certificate, and the invariances of the dual."""

import cvxopt
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.svm import OneClassSVM
from toys import lp_gap, primal_value, problems, seeds, solvers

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
    data = map(cvxopt.matrix, (P, q, A, np.append(-f, np.zeros(n))))
    answer = cvxopt.solvers.qp(*data, kktsolver="ldl", options=options)
    x = np.array(answer["x"]).ravel()
    return x[:p], x[-1], answer["primal objective"]


@pytest.mark.parametrize("solver", ["cvxopt", "scipy", "matrix-free"])
@given(problems())
def test_kkt_conditions_of_eq7_hold(solver, problem):
    G, f, C = problem
    if solver == "matrix-free":
        G = np.hstack([G, 0.3 * np.eye(len(f))])  # its tolerance is relative, so keep Δ* from 0
        dual = oc._Dual(f, oc._Feasible(C, [len(f)]), 1, 0)
        solution = oc._solve_matrix_free(dual, lambda v: G @ G.T @ v, lambda v: v, 1e-5)
    else:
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


def test_eq12_as_printed_has_the_wrong_sign():
    G, f = np.array([[1.0]]), np.array([-0.25])
    delta, rho, _ = solve_primal(G, f, 1.5)
    assert rho == pytest.approx(1.25) == G[0] @ delta - f[0]
    assert oc.solve_dual(G @ G.T, f, 1.5).rho == pytest.approx(1.25)


def test_rho_is_the_low_end_of_its_interval_when_no_alpha_is_free():
    G, f = np.zeros((4, 1)), np.array([4.0, 3, 1, 0])
    assert oc.solve_dual(G @ G.T, f, 0.5).rho == -3
    values = [primal_value(G, f, 0.5, np.zeros(1), rho) for rho in (-3.1, -3, -1, -0.9)]
    assert values[0] > values[1] == values[2] < values[3]


@given(seeds, st.integers(8, 40), st.floats(0.1, 0.9), solvers)
def test_f_zero_gives_scholkopfs_one_class_svm(seed, n, nu, solver):
    X = np.random.default_rng(seed).normal(size=(n, 5)) + 2
    theirs = OneClassSVM(kernel="linear", nu=nu, tol=1e-9).fit(X)  # its α sums to νn
    ours = oc.solve_dual(X @ X.T, np.zeros(n), 1 / (nu * n), solver)
    alpha = ours.alpha.numpy()
    assert alpha @ X == pytest.approx(theirs.coef_[0] / (nu * n), abs=1e-4)
    if ((alpha > 1e-4) & (alpha < 1 / (nu * n) - 1e-4)).any():
        assert ours.rho == pytest.approx(theirs.offset_[0] / (nu * n), abs=1e-3)


@given(seeds, st.integers(8, 40), st.floats(0.1, 0.9))
def test_nu_bounds_the_shares_of_outliers_and_support_vectors(seed, n, nu):
    X = np.random.default_rng(seed).normal(size=(n, 5)) + 2
    solution = oc.solve_dual(X @ X.T, np.zeros(n), 1 / (nu * n))
    alpha = solution.alpha.numpy()
    outliers = X @ (alpha @ X) < solution.rho - 1e-7
    assert outliers.mean() - 1e-12 <= nu <= (alpha > 1e-9).mean() + 1e-12


@given(problems(), seeds, st.sampled_from([1, 0.1, 1e-3]))
def test_the_gap_bounds_the_step_error_of_any_feasible_alpha(problem, seed, distance):
    G, f, C = problem
    K, random, C = G @ G.T, np.random.default_rng(seed), min(C, 1)
    corners = [(1 - C * random.permutation(len(f))).clip(0, C) for _ in range(3)]
    best = oc.solve_dual(K, f, C).alpha.numpy()
    alpha = best + distance * (random.dirichlet([1, 1, 1]) @ corners - best)
    ours = oc._Dual(f, oc._Feasible(C, [len(f)]), 1, 0).certify(alpha, K @ alpha, "any")
    assert np.sum(((alpha - best) @ G) ** 2) <= ours.gap + 1e-12
    assert ours.gap == pytest.approx(lp_gap(K, f, C, alpha), abs=1e-8)
    dual = alpha @ f - 0.5 * alpha @ K @ alpha
    assert ours.gap == pytest.approx(primal_value(G, f, C, alpha @ G, ours.rho) - dual, abs=1e-9)


@given(problems(), seeds)
def test_permuting_the_triplets_changes_nothing(problem, seed):
    G, f, C = problem
    order = np.random.default_rng(seed).permutation(len(f))
    assert step(G[order], f[order], C) == pytest.approx(step(G, f, C), abs=1e-6)


@given(problems(), st.floats(-1e4, 1e4))
def test_shifting_f_moves_only_rho(problem, shift):
    G, f, C = problem
    before, after = oc.solve_dual(G @ G.T, f, C), oc.solve_dual(G @ G.T, f + shift, C)
    assert after.alpha.numpy() @ G == pytest.approx(before.alpha.numpy() @ G, abs=1e-6)
    assert after.rho == pytest.approx(before.rho - shift, abs=1e-5)


@given(problems(), st.integers(-8, 8), solvers)
def test_scaling_k_and_f_together_changes_nothing(problem, power, solver):
    G, f, C = problem
    alpha = oc.solve_dual(10.0**power * G @ G.T, 10.0**power * f, C, solver).alpha.numpy()
    assert alpha @ G == pytest.approx(step(G, f, C), abs=1e-6)


@given(problems(), solvers)
def test_duplicating_every_triplet_and_halving_c_changes_nothing(problem, solver):
    G, f, C = problem
    twice = step(np.vstack([G, G]), np.append(f, f), C / 2, solver)
    assert twice == pytest.approx(step(G, f, C), abs=1e-6)
