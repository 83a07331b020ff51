"""The family of SVMs: its primal and dual, its certificate, and the losses at eta = 0."""

import algebra as s
import numpy as np
import pytest
import scipy.optimize
import sympy as sp
import torch
from algebra import is_zero, near, value
from hypothesis import given
from hypothesis import strategies as st
from toys import (
    Unit,
    against_cvxopt,
    batch,
    dense_dual,
    flat_grad,
    loop_of_backwards,
    lp_gap,
    membership,
    mlp,
    primal_value,
    problems,
    seeds,
)

import ocsvm_contrastive as oc

etas, ridges = st.sampled_from([0.05, 0.3, 2]), st.sampled_from([1e-3, 0.0125, 0.5])


@st.composite
def members(draw):
    """Gradients G, f, sorted anchors, and a C between the least feasible and no cap."""
    random, n = np.random.default_rng(draw(seeds)), draw(st.integers(1, 12))
    anchors = np.sort(random.integers(draw(st.sampled_from([1, 4])), size=n))
    sizes = membership(n, anchors).sum(1)
    C = draw(st.sampled_from([1.1, 2, 30])) / (len(sizes) * sizes.min())
    return random.normal(size=(n, 5)) + 0.5, random.normal(size=n), anchors, C


def ours(f, anchors, C, eta, ridge):
    return oc._Dual(f, anchors, C, eta, ridge)


def primal(G, f, anchors, C, eta, lam, delta, rho):
    """½η‖Δ‖² + Σ huber(ξ) − mean ρ at the least feasible ξ, and its gradient in (Δ, ρ)."""
    A = membership(len(f), anchors)
    xi = np.maximum(f - eta * G @ delta + rho @ A, 0)
    huber = np.where(xi <= lam * C, xi**2 / (2 * lam), C * xi - lam * C**2 / 2)
    slope = np.minimum(xi / lam, C)
    gradient = np.append(eta * (delta - slope @ G), A @ slope - 1 / len(A))
    return 0.5 * eta * delta @ delta + huber.sum() - rho.mean(), gradient


GROUPS = sp.Matrix([[1, 1, 0, 0], [0, 0, 1, 1]])
DUAL = s.alpha.dot(s.f - s.eta * s.K * s.alpha / 2 - s.lam * s.alpha / 2)


def example():
    random = np.random.default_rng(0)
    G, f, anchors = random.normal(size=(4, 3)), random.normal(size=4), np.array([0, 0, 1, 1])
    return G, ours(f, anchors, 1, 0.3, 0.5), [(s.g, G), (s.f, f), (s.eta, 0.3), (s.lam, 2)]


def test_the_familys_dual_follows_from_its_primal():
    # huber(ξ) is the maximum over 0 ≤ α ≤ C of αξ − ½λα², and the least ξ is f − ηgΔ + ρ.
    rho = s.vector("rho", 2)
    xi = s.f - s.eta * s.g * s.delta + GROUPS.T * rho
    L = s.eta * s.delta.dot(s.delta) / 2 + s.alpha.dot(xi - s.lam * s.alpha / 2) - sum(rho) / 2
    slopes = sp.Matrix([L]).jacobian([*s.delta, *rho])
    (found,) = sp.solve([*slopes], [*s.delta, s.alpha[1], s.alpha[3]], dict=True)
    assert is_zero((s.delta - s.g.T * s.alpha).subs(found))
    assert is_zero((GROUPS * s.alpha).subs(found) - sp.ones(2, 1) / 2)
    assert is_zero(L.subs(found) - DUAL.subs(found))

    G, dual, at = example()
    solution = dual.solve_exactly(G @ G.T)
    assert value(sp.expand(L.subs(found)), *at, (s.alpha, solution.alpha)) == near(solution.value)


@given(members(), etas, ridges)
def test_the_familys_primal_and_the_dual_agree(member, eta, ridge):
    G, f, anchors, C = member
    lam, start = ridge * len(f), np.zeros(5 + len(set(anchors)))
    best = scipy.optimize.minimize(
        lambda x: primal(*member, eta, lam, x[:5], x[5:]), start, jac=True, tol=1e-12
    )
    dual = ours(f, anchors, C, eta, ridge)
    solution = oc._solve_matrix_free(dual, lambda v: G @ (v @ G), lambda v: v, 1e-5)
    alpha = solution.alpha.numpy()
    assert solution.value == pytest.approx(best.fun, abs=1e-7)
    assert alpha @ G == pytest.approx(best.x[:5], abs=1e-4)
    free = (alpha > 1e-3) & (alpha < C - 1e-3)
    if (membership(len(f), anchors) @ free).all():  # otherwise some ρ is not unique
        assert solution.rho == pytest.approx(best.x[5:].mean(), abs=1e-3)


def test_the_certificate_is_the_squared_error_plus_terms_that_are_never_negative():
    best = s.vector("beta", 4)
    r, d = s.f - s.eta * s.K * s.alpha, best - s.alpha
    rise = best.dot(r - s.lam * best / 2) - s.alpha.dot(r - s.lam * s.alpha / 2)  # h(α*) − h(α)
    slope = sp.Matrix([DUAL]).jacobian(s.alpha).T.subs(dict(zip(s.alpha, best, strict=True)))
    error = (s.g.T * d).dot(s.g.T * d)  # ‖Δ − Δ*‖²
    # The last term is not negative because α* is optimal, and the gap is the largest rise.
    assert is_zero(rise - (s.eta * error + s.lam * d.dot(d) / 2 + d.dot(slope)))

    (G, dual, at), alpha = example(), np.array([0.1, 0.4, 0.45, 0.05])
    gap, at = dual.certify(alpha, G @ (alpha @ G), "").gap, [*at, (s.alpha, alpha)]
    assert value(rise, *at, (best, dual.best_response(value(r, *at)))) == near(gap)
    assert 0 < value(s.eta * error, *at, (best, dual.solve_exactly(G @ G.T).alpha)) <= gap


@given(problems(), seeds, st.sampled_from([1, 0.1, 1e-3]))
def test_the_certificate_of_eq7_is_the_primal_less_the_dual(problem, seed, distance):
    G, f, C = problem
    K, random, C = G @ G.T, np.random.default_rng(seed), min(C, 1)
    corners = [(1 - C * random.permutation(len(f))).clip(0, C) for _ in range(3)]
    best = oc.solve_dual(K, f, C).alpha.numpy()
    alpha = best + distance * (random.dirichlet([1, 1, 1]) @ corners - best)
    found = oc._Dual(f, 0 * f, C, 1, 0).certify(alpha, K @ alpha, "any")
    assert np.sum(((alpha - best) @ G) ** 2) <= found.gap + 1e-12
    assert found.gap == pytest.approx(lp_gap(K, f, C, alpha), abs=1e-8)
    dual = alpha @ f - 0.5 * alpha @ K @ alpha
    assert found.gap == pytest.approx(primal_value(G, f, C, alpha @ G, found.rho) - dual, abs=1e-9)


@against_cvxopt
@given(members(), etas, st.just(0) | ridges, seeds, st.sampled_from([1, 0.1, 1e-3]))
def test_the_certificate_bounds_the_error_of_any_feasible_alpha(member, eta, ridge, seed, distance):
    G, f, anchors, C = member
    K, lam = G @ G.T, ridge * len(f)
    best = dense_dual(K, f, C, eta, ridge, anchors)
    other = dense_dual(K, np.random.default_rng(seed).normal(size=len(f)), C, 0, 0.1, anchors)
    alpha = best + distance * (other - best)
    gap, r = ours(f, anchors, C, eta, ridge).certify(alpha, K @ alpha, "").gap, f - eta * K @ alpha
    beta = dense_dual(K, r, C, 0, ridge, anchors)
    assert gap == pytest.approx((beta - alpha) @ (r - lam * (beta + alpha) / 2), abs=1e-8)
    assert eta * np.sum(((alpha - best) @ G) ** 2) <= gap + 1e-10


@given(seeds, st.integers(1, 24), ridges)
def test_eta_zero_is_sparsemax(seed, n, ridge):
    model, views, triplets = batch(mlp, seed, n, batch_size=3)
    J, f = loop_of_backwards(model, views, triplets)
    anchors, G = triplets[:, 0], len(triplets[:, 0].unique())
    beta = G * torch.from_numpy(dense_dual(J @ J.T, f, 1, 0, ridge, anchors))
    loss = oc.contrastive_loss("sparsemax", model(views), triplets, ridge=ridge)
    loss.backward()
    assert loss.item() == pytest.approx(float(beta @ (f - 0.5 * ridge * n / G * beta)), abs=1e-8)
    assert torch.allclose(flat_grad(model), beta @ J, atol=1e-5)
    assert torch.allclose(oc.coefficients("sparsemax", f, anchors, ridge=ridge), beta, atol=1e-5)
    mean, svm = oc.svm_loss(model, views, triplets, 1, eta=0, ridge=ridge, per_anchor=True)
    assert torch.allclose(G * svm.alpha, beta, atol=1e-5) and torch.allclose(G * mean, loss)
    assert (svm.gap, svm.products) == (0, 0) and np.isnan(svm.step_norm)


def test_sparsemax_on_cases_worked_by_hand():
    f, anchors = torch.tensor([0.9, 7, 0.5, -3, 7]), torch.tensor([5, 2, 5, 5, 2])
    beta = oc.coefficients("sparsemax", f, anchors, ridge=0.4)  # λ/G = 1, and the threshold is 0.2
    assert beta.tolist() == pytest.approx([0.7, 0.5, 0.3, 0, 0.5])
    assert oc.coefficients("sparsemax", f, anchors, ridge=0).tolist() == [1, 0.5, 0, 0, 0.5]


def test_entropy_in_place_of_the_ridge_has_dcl_as_its_maximum():
    beta, t = s.vector("beta", 4, positive=True), sp.Symbol("t", real=True)
    objective = beta.dot(s.f - s.tau * beta.applyfunc(sp.log))
    assert sp.hessian(objective, beta) == sp.diag(*(-s.tau / b for b in beta))  # it is concave
    L = objective - t * (sum(beta) - 1)
    unscaled = sp.Matrix([sp.solve(L.diff(b), b)[0] for b in beta])
    weights, Z = (s.f / s.tau).applyfunc(sp.exp), sp.Symbol("Z", positive=True)
    assert is_zero(unscaled * sp.exp(t / s.tau + 1) - weights)  # so β = exp(f/τ) / Z
    best = objective.subs(dict(zip(beta, weights / Z, strict=True)))
    assert is_zero(sp.expand_log(best) - s.tau * sp.log(Z) * sum(weights) / Z)  # τ log Z

    z, rows = torch.randn(6, 3).double(), [[0, 1, n] for n in (2, 3, 4, 5)]
    f, best = oc.triplet_values(z, rows), best.subs(Z, sum(weights))
    at, loss = [(s.f, f), (s.tau, 0.7)], oc.contrastive_loss("dcl", z, rows, 0.7, normalize=False)
    assert oc.coefficients("dcl", f, [0] * 4, 0.7).numpy() == near(
        value(weights / sum(weights), *at)
    )
    assert float(loss) == near(value(best, *at))


@given(seeds, st.integers(1, 10), st.floats(0.2, 2))
def test_entropy_in_place_of_the_ridge_gives_dcl_for_many_anchors(seed, n, tau):
    model, views, triplets = batch(mlp, seed, n, batch_size=3)
    z = Unit()(model(views)).detach()
    f, A = oc.triplet_values(z, triplets), membership(n, triplets[:, 0])
    G, values = len(A), f.numpy()
    best = scipy.optimize.minimize(  # max α·f − τ Σ α log α, by a general solver
        lambda a: (tau * a @ np.log(a) - a @ values, tau * (np.log(a) + 1) - values),
        1 / (G * A.sum(1) @ A),
        jac=True,
        method="SLSQP",
        bounds=[(1e-12, 1)] * n,
        constraints=scipy.optimize.LinearConstraint(A, 1 / G, 1 / G),
        options={"ftol": 1e-14},
    )
    assert G * best.x == pytest.approx(
        oc.coefficients("dcl", f, triplets[:, 0], tau).numpy(), abs=1e-4
    )
    loss = float(oc.contrastive_loss("dcl", z, triplets, tau))
    assert -best.fun == pytest.approx(loss / G + tau * np.log(G), abs=1e-7)
