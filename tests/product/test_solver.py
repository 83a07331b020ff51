"""solve_dual returns a certified answer or names the cause, whatever it is given."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import SOLVERS, lp_gap, needs, problems, seeds, solvers

import ocsvm_contrastive as oc

DIAGONAL, ANSWER = np.diag([1.0, 2, 4]), [4 / 7, 2 / 7, 1 / 7]
each_solver = pytest.mark.parametrize("solver", SOLVERS)


@each_solver
@pytest.mark.parametrize("power", range(-8, 9, 2))
def test_the_scale_of_k_does_not_matter(solver, power):
    alpha = oc.solve_dual(10.0**power * DIAGONAL, np.zeros(3), 1, solver).alpha
    assert alpha.tolist() == pytest.approx(ANSWER, abs=1e-9)


@each_solver
def test_a_tiny_k_is_not_drowned_by_f(solver):
    alpha = oc.solve_dual(1e-10 * DIAGONAL, -np.ones(3), 1, solver).alpha
    assert alpha.tolist() == pytest.approx(ANSWER, abs=1e-9)
    alpha = oc.solve_dual(1e-10 * np.diag([1, 1, 2, 4, 1]), [5, 0, 0, 0, -5], 0.5, solver).alpha
    assert alpha.tolist() == pytest.approx([1 / 2, 2 / 7, 1 / 7, 1 / 14, 0], abs=1e-9)


@settings(max_examples=150)
@given(problems(), st.integers(-8, 8), st.integers(-8, 8), st.sampled_from([0, 1e-6, 1]), solvers)
def test_singular_and_collapsed_kernels_are_certified_at_any_scale(problem, a, b, spread, solver):
    G, f, C = problem
    G = G[0] + spread * (G - G[0])
    K, f = 10.0**a * G @ G.T, 10.0**b * f
    solution = oc.solve_dual(K, f, C, solver)
    alpha, rounding = solution.alpha.numpy(), 1e-13 * np.abs(f).max()
    assert alpha.min() >= 0 and alpha.max() <= C and alpha.sum() == pytest.approx(1, abs=1e-12)
    assert 0 <= solution.gap <= 1e-8 * K.max() + rounding
    assert lp_gap(K, f, C, alpha) <= 1e-8 * K.max() + rounding


@each_solver
@pytest.mark.parametrize(
    "n, rank, spread, size_of_f, nC",
    [(6, 6, 1e-7, 0.1, 1.2), (12, 12, 0, 3e-7, 12), (20, 3, 1, 1e-6, 5)],
    ids=["collapsed, on the bounds", "collapsed, with a tiny f", "low rank"],
)
def test_nearly_flat_duals_are_solved(solver, n, rank, spread, size_of_f, nC):
    random = np.random.default_rng(0)
    for _ in range(40):
        G = random.normal(size=rank) + spread * random.normal(size=(n, rank))
        K, f, C = G @ G.T, size_of_f * random.normal(size=n), nC / n
        alpha = oc.solve_dual(K, f, C, solver).alpha.numpy()
        assert lp_gap(K, f, C, alpha) <= 1e-8 * K.max()


@each_solver
def test_an_anchor_whose_weights_are_all_capped_does_not_hold_back_the_others(solver, monkeypatch):
    if solver == "scipy":
        monkeypatch.setitem(sys.modules, "cvxopt", None)
    random = np.random.default_rng(0)
    for _ in range(100):
        anchors = random.integers(0, 4, size=7)
        G, f = 1e-3 * random.normal(size=(7, 4)), random.permutation(7)
        solution = oc._Dual(f, anchors, 1, 1, 0).solve_exactly(G @ G.T)  # a lone triplet is capped
        hardest = np.array([f[i] == f[anchors == anchors[i]].max() for i in range(7)])
        assert solution.solver == solver
        assert solution.alpha.tolist() == pytest.approx(hardest / hardest.sum(), abs=1e-9)


def test_a_wrong_answer_for_several_anchors_is_not_accepted(monkeypatch):
    def uniform(*problem):
        return np.full(4, 1 / 4)

    dual = oc._Dual(np.zeros(4), np.array([0, 0, 1, 1]), 1, 1, 0)
    K = np.diag([1.0, 3, 1, 4])
    monkeypatch.setattr(oc, "_solve_cvxopt", uniform)
    assert dual.solve_exactly(K).alpha.tolist() == pytest.approx([3 / 8, 1 / 8, 2 / 5, 1 / 10])
    monkeypatch.setattr(oc, "_solve_scipy", uniform)
    with pytest.raises(ValueError, match="neither CVXOPT nor scipy"):
        dual.solve_exactly(K)


@each_solver
def test_a_float32_gram_matrix_is_solved_though_slightly_indefinite(solver):
    G = 1e4 + 100 * torch.randn(20, 3)
    K = G @ G.T
    assert torch.linalg.eigvalsh(K.double())[0] < 0
    alpha = oc.solve_dual(K, torch.zeros(20), 0.15, solver).alpha
    exact = oc.solve_dual(G.double() @ G.double().T, torch.zeros(20), 0.15).alpha
    assert torch.allclose(alpha @ G.double(), exact @ G.double(), rtol=1e-3)


@each_solver
def test_edge_cases_have_their_known_answers(solver):
    def alpha(K, f, C):
        return oc.solve_dual(K, f, C, solver).alpha.tolist()

    assert alpha(np.diag([1, 2, 3, 4]), [1, 0, 3, 2], 0.25) == pytest.approx([0.25] * 4, abs=1e-15)
    assert alpha(np.eye(49), np.arange(49), 1 / 49) == pytest.approx([1 / 49] * 49)
    assert alpha(DIAGONAL, [0, 0, 0], np.inf) == pytest.approx(ANSWER)
    assert alpha(np.zeros((4, 4)), [1, 0, 3, 2], 0.4) == pytest.approx([0.2, 0, 0.4, 0.4])
    assert alpha([[2]], [1], 1) == [1]


@pytest.mark.parametrize(
    "K, f, C, cause",
    [
        (-np.eye(3), np.zeros(3), 1, "not positive semidefinite"),
        ([[1, 2], [2, 1]], [0, 0], 1, "not positive semidefinite"),
        ([[1, 1], [0, 1]], [0, 0], 1, "not symmetric"),
        (np.eye(4), np.zeros(4), 0.15, "infeasible"),
        (np.eye(2), [0, 0], np.nan, "infeasible"),
        (np.eye(2), [0, 0], -1, "infeasible"),
        ([[np.nan]], [0], 1, "K is not finite"),
        ([[1]], [np.inf], 1, "f is not finite"),
        (np.eye(2), [0, 0, 0], 1, r"K must be \[n, n\]"),
        (np.eye(0), [], 1, "n >= 1"),
    ],
)
def test_bad_problems_are_refused_by_name(K, f, C, cause):
    with pytest.raises(ValueError, match=cause):
        oc.solve_dual(K, f, C)


@pytest.mark.parametrize("fault", ["missing", "raises", "unknown", "wrong", "nan"])
def test_scipy_takes_over_when_cvxopt_fails(fault, monkeypatch):
    def qp(*args, **kwargs):
        if fault == "raises":
            raise ArithmeticError("singular KKT matrix")
        x = {"unknown": ANSWER, "wrong": [0.0, 0, 1], "nan": [np.nan] * 3}[fault]
        return {"status": "unknown" if fault == "unknown" else "optimal", "x": x}

    monkeypatch.setattr(needs("cvxopt.solvers"), "qp", qp)
    monkeypatch.setattr(oc, "_polish", lambda alpha, *_: alpha)  # it could mend so small a problem
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "cvxopt", None)
    solution = oc.solve_dual(DIAGONAL, np.zeros(3), 1)
    assert solution.solver == "scipy" and solution.alpha.tolist() == pytest.approx(ANSWER)
    cause = "cannot import cvxopt" if fault == "missing" else "no certified solution.*cvxopt"
    with pytest.raises(ValueError, match=cause):
        oc.solve_dual(DIAGONAL, np.zeros(3), 1, "cvxopt")


def test_the_solution_is_frozen_float64_and_leaves_its_inputs_alone():
    K, f = torch.eye(3, requires_grad=True), np.array([0.1, 0.2, 0.3])
    solution = oc.solve_dual(K, f, 1)
    assert solution.alpha.dtype == solution.f.dtype == torch.float64
    assert solution.f.tolist() == f.tolist() == [0.1, 0.2, 0.3]
    with pytest.raises(dataclasses.FrozenInstanceError):
        solution.rho = 0
    with pytest.raises(ValueError, match="unknown solver"):
        oc.solve_dual(K, f, 1, "osqp")


def test_cvxopts_own_options_are_left_alone():
    oc.solve_dual(DIAGONAL, np.zeros(3), 1)
    assert not needs("cvxopt.solvers").options


@given(problems(), st.sampled_from([0, 0.01]))
def test_the_models_dual_is_solved_to_its_goal_by_one_way_or_the_other(problem, ridge):
    G, f, C = problem
    K = G @ G.T + 1e-3 * np.eye(len(f))
    dual = oc._Dual(f, np.zeros(len(f)), C, 1, ridge)
    alpha = oc._solve_model(dual, lambda v: v @ K, dual.feasible.project(0 * f), 1e-6)
    assert alpha.min() >= 0 and alpha.max() <= C and alpha.sum() == pytest.approx(1, abs=1e-12)
    assert lp_gap(K + ridge * len(f) * np.eye(len(f)), f, C, alpha) < (1e-2 if ridge else 2e-6)


def test_the_active_set_solves_a_dual_of_100_unknowns_exactly():
    random = np.random.default_rng(0)
    G, f = random.normal(size=(100, 300)), 10 * random.normal(size=100)
    dual = oc._Dual(f, np.zeros(100), 0.03, 1, 0)
    alpha = oc._active_set(dual, G @ G.T, np.full(100, 0.01))
    assert lp_gap(G @ G.T, f, 0.03, alpha) < 1e-9 and 0 in alpha.round(12) and 0.03 in alpha


@given(seeds, st.integers(1, 300), st.floats(1, 50), st.integers(-9, 9))
def test_projection_finds_the_nearest_feasible_point(seed, n, nC, power):
    v, C = 10.0**power * np.random.default_rng(seed).normal(size=n), min(nC / n, 1)
    alpha = oc._Feasible(C, np.zeros(n)).project(v)
    assert alpha.min() >= 0 and alpha.max() <= C and alpha.sum() == pytest.approx(1, abs=1e-12)
    assert lp_gap(np.eye(n), v, C, alpha) <= 1e-10 * max(1, 10.0**power)
