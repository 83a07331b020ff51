"""The family of SVMs: its primal and dual, its certificate, and the losses at eta = 0."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import (
    batch,
    dense_dual,
    flat_grad,
    loop_of_backwards,
    membership,
    mlp,
    networks,
    relative_error,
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
    sizes = np.unique(anchors, return_counts=True)[1]
    return oc._Dual(f, oc._Feasible(C, sizes), eta, ridge * len(f))


def primal(G, f, anchors, C, eta, lam, delta, rho):
    """½η‖Δ‖² + Σ huber(ξ) − mean ρ at the least feasible ξ, and its gradient in (Δ, ρ)."""
    A = membership(len(f), anchors)
    xi = np.maximum(f - eta * G @ delta + rho @ A, 0)
    huber = np.where(xi <= lam * C, xi**2 / (2 * lam), C * xi - lam * C**2 / 2)
    slope = np.minimum(xi / lam, C)
    gradient = np.append(eta * (delta - slope @ G), A @ slope - 1 / len(A))
    return 0.5 * eta * delta @ delta + huber.sum() - rho.mean(), gradient


@given(members(), etas, ridges)
def test_the_primal_and_the_dual_agree(member, eta, ridge):
    G, f, anchors, C = member
    lam, start = ridge * len(f), np.zeros(5 + len(set(anchors)))
    best = scipy.optimize.minimize(
        lambda x: primal(*member, eta, lam, x[:5], x[5:]), start, jac=True, tol=1e-12
    )
    dual = ours(f, anchors, C, eta, ridge)
    solution = oc._solve_matrix_free(dual, lambda v: G @ (v @ G), lambda v: v, 1e-5)
    alpha = solution.alpha.numpy()
    value = alpha @ f - 0.5 * eta * solution.step_norm**2 - 0.5 * lam * alpha @ alpha
    assert value == pytest.approx(best.fun, abs=1e-7)
    assert alpha @ G == pytest.approx(best.x[:5], abs=1e-4)
    free = (alpha > 1e-3) & (alpha < C - 1e-3)
    if (membership(len(f), anchors) @ free).all():  # otherwise some ρ is not unique
        assert solution.rho == pytest.approx(best.x[5:].mean(), abs=1e-3)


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


@settings(max_examples=25)
@given(networks, seeds, st.just(0) | etas, st.just(0) | ridges, st.booleans(), st.booleans())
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
    value, svm = oc.svm_loss(model, views, triplets, 1, eta=0, ridge=ridge, per_anchor=True)
    assert torch.allclose(G * svm.alpha, beta, atol=1e-5) and torch.allclose(G * value, loss)
    assert (svm.gap, svm.products) == (0, 0) and np.isnan(svm.step_norm)


def test_sparsemax_on_cases_worked_by_hand():
    f, anchors = torch.tensor([0.9, 7, 0.5, -3, 7]), torch.tensor([5, 2, 5, 5, 2])
    beta = oc.coefficients("sparsemax", f, anchors, ridge=0.4)  # λ/G = 1, and the threshold is 0.2
    assert beta.tolist() == pytest.approx([0.7, 0.5, 0.3, 0, 0.5])
    assert oc.coefficients("sparsemax", f, anchors, ridge=0).tolist() == [1, 0.5, 0, 0, 0.5]


@given(seeds, st.integers(1, 10), st.floats(0.2, 2))
def test_entropy_in_place_of_the_ridge_gives_dcl(seed, n, tau):
    model, views, triplets = batch(mlp, seed, n, batch_size=3)
    z = model(views).detach()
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
