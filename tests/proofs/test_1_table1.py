"""Table 1 and Eq. 1: each loss's gradient is Σ α ∇f, with α as the paper prints it."""

import itertools
import math

import pytest
import sympy as sp
import torch
import torch.nn.functional as F
from algebra import is_zero, near, tau, value, vector
from hypothesis import given, settings
from hypothesis import strategies as st
from sympy import exp, log
from toys import batch, flat_grad, loop_of_backwards, networks, plain_values, seeds

import ocsvm_contrastive as oc

x, eps, c = sp.symbols("x epsilon c", positive=True)
f = vector("f", 3)
HINGED = ("triplet", "lifted")


def total(term):
    return sum(term.subs(x, value) for value in f)


def table1(active=1):
    """Each row's φ(x), ψ(x) and α for a triplet with f = x, as the paper prints them.

    `active` is 1 where a hinge's argument is positive, and 0 where it is not.
    """
    e, hot, beta = exp(x), exp(x / tau), log(total(exp(x + eps)))
    sigma = 1 / (1 + exp(-c * x))
    return {
        "infonce": (tau * log(eps + x), hot, hot / (eps + total(hot))),
        "dcl": (tau * log(x), hot, hot / total(hot)),
        "mine": (log(x), e, e / total(e)),
        "soft-triplet": (tau * log(1 + x), exp(x / tau + eps), hot / (exp(-eps) + total(hot))),
        "tuplet": (log(1 + x), e, e / (1 + total(e))),
        "triplet": (x, active * (x + eps), sp.Integer(active)),
        "lifted": (active * log(x) ** 2, exp(x + eps), active * 2 * beta * e / total(e)),
        "modified-triplet": (x, sigma, c * sigma * (1 - sigma)),
        "triplet-contrastive": (x, x, sp.Integer(1)),
    }


each_loss = pytest.mark.parametrize("name", table1())
parameters = st.fixed_dictionaries(
    {"tau": st.floats(0.1, 2), "eps": st.floats(0, 2), "c": st.floats(0.5, 5)}
)


@given(seeds, st.integers(1, 48), st.integers(1, 9), st.sampled_from([0, 1e3]))
def test_triplet_values_are_half_the_difference_of_squared_distances(seed, n, d, offset):
    torch.manual_seed(seed)
    z, triplets = torch.randn(8, d) + offset, torch.randint(8, (n, 3))
    expected = plain_values(z.double(), triplets).float()
    assert torch.allclose(oc.triplet_values(z, triplets), expected, atol=1e-6)


@each_loss
def test_table1_alpha_follows_from_phi_and_psi(name):
    for active in (1, 0) if name in HINGED else (1,):
        phi, psi, printed = table1(active)[name]
        loss = phi.subs(x, total(psi))
        derived = sp.Matrix([loss]).jacobian(f).T
        assert is_zero(derived[0] - printed.subs(x, f[0]))  # and so for all, by symmetry

        d = torch.tensor([0.0, 1, 0.7, 0.9, 1.1] if active else [0.0, 1, 3, 4, 5]).double()
        z, rows, given = (
            d[:, None],
            [[0, 1, n] for n in (2, 3, 4)],
            {"tau": 0.3, "eps": 0.4, "c": 3},
        )
        values = oc.triplet_values(z, rows)
        at = (f, values), *zip((tau, eps, c), given.values(), strict=True)
        assert oc.coefficients(name, values, [0] * 3, **given).numpy() == near(value(derived, *at))
        ours = oc.contrastive_loss(name, z, rows, **given, normalize=False)
        assert float(ours) == near(value(loss, *at))


@each_loss
@settings(max_examples=4)
@given(networks, seeds, st.integers(1, 16), parameters)
def test_eq1_the_gradient_of_a_loss_is_alpha_times_the_triplet_gradients(name, net, seed, n, given):
    model, views, triplets = batch(net, seed, n, batch_size=3)
    J, values = loop_of_backwards(model, views, triplets)
    alpha = torch.zeros_like(values)
    for anchor in triplets[:, 0].unique():
        own = triplets[:, 0] == anchor
        alpha[own] = oc.coefficients(name, values[own], triplets[own, 0], **given)
    oc.contrastive_loss(name, model(views), triplets, **given).backward()
    assert torch.allclose(flat_grad(model), alpha @ J, atol=1e-10)


def test_infonce_is_the_cross_entropy_form_for_embeddings_of_equal_length():
    r, angles = sp.Symbol("r", positive=True), vector("theta", 5)
    anchor, positive, *negatives = (r * sp.Matrix([sp.cos(t), sp.sin(t)]) for t in angles)
    s = vector("s", 4)  # the anchor's inner products with the others
    for z in negatives:  # for any equal lengths, f = s⁻ − s⁺
        half = ((positive - anchor).dot(positive - anchor) - (z - anchor).dot(z - anchor)) / 2
        assert is_zero(half - (anchor.dot(z) - anchor.dot(positive)))
    entropy = -log(exp(s[0] / tau) / sum(exp(each / tau) for each in s))
    phi, psi, _ = table1()["infonce"]
    papers = phi.subs({x: total(psi), eps: 1}).subs({f[i]: s[i + 1] - s[0] for i in range(3)})
    assert is_zero(exp(papers / tau) - exp(entropy))

    z = 3 * F.normalize(torch.randn(5, 7, dtype=torch.float64))
    ours = oc.contrastive_loss("infonce", z, [[0, 1, n] for n in (2, 3, 4)], 0.8, normalize=False)
    assert float(ours) == near(value(tau * entropy, (s, z[1:] @ z[0]), (tau, 0.8)))


@each_loss
@settings(max_examples=15)
@given(seeds, st.integers(1, 30), parameters)
def test_table1_alpha_has_the_stated_bounds(name, seed, n, given):
    f = 4 * torch.rand(n, generator=torch.manual_seed(seed), dtype=torch.float64) - 2
    alpha = oc.coefficients(name, f, torch.full([n], 700), **given)
    assert alpha.min() >= 0
    if name in ("dcl", "mine"):
        assert alpha.sum() == pytest.approx(1)
    elif name in ("infonce", "soft-triplet", "tuplet"):
        assert alpha.sum() <= 1 + 1e-12
    elif name == "lifted":  # bounded because unit vectors have f ≤ 2
        assert alpha.sum() <= 2 * (math.log(n) + 2 + given["eps"]) + 1e-12
    else:
        assert alpha.max() <= (given["c"] / 4 if name == "modified-triplet" else 1) + 1e-12


@given(seeds, st.integers(2, 9), st.floats(0.05, 1))
def test_infonce_and_dcl_match_their_cross_entropy_forms(seed, B, tau):
    z = F.normalize(torch.randn(2 * B, 5, generator=torch.manual_seed(seed), dtype=torch.float64))
    logits, positive = (z @ z.T / tau).fill_diagonal_(-math.inf), torch.arange(2 * B).roll(B)
    negatives = logits.scatter(1, positive[:, None], -math.inf)
    decoupled = negatives.logsumexp(1) - logits[range(2 * B), positive]
    usual = {"infonce": F.cross_entropy(logits, positive), "dcl": decoupled.mean()}
    for name, expected in usual.items():
        ours = oc.contrastive_loss(name, z, oc.sample_triplets(B), tau=tau) / (2 * B * tau)
        assert torch.allclose(ours, expected)


def test_eq1_as_printed_drops_the_squares_and_the_half():
    z = torch.tensor([[0.0], [3.0], [-2.0]], requires_grad=True)
    loss = oc.contrastive_loss("triplet-contrastive", z, [[0, 1, 2]], normalize=False)
    (ours,) = torch.autograd.grad(loss, z)
    (printed,) = torch.autograd.grad((z[1] - z[0]).norm() - (z[2] - z[0]).norm(), z)
    assert ours.flatten().tolist() == [-5, 3, 2] and printed.flatten().tolist() == [-2, 1, 1]


@pytest.mark.parametrize(
    "name, tau, value",
    [("dcl", 0.5, -1.306853), ("infonce", 0.5, 0.239545), ("dcl", 5e-3, -199.307)],
)
def test_two_orthogonal_images_give_the_known_values(name, tau, value):
    loss = oc.contrastive_loss(name, torch.eye(2).repeat(2, 1), oc.sample_triplets(2), tau=tau)
    assert float(loss) / 4 / tau == pytest.approx(value, rel=3e-6)


def test_a_batch_of_64_has_16128_triplets_and_not_16256():
    views = range(128)
    expected = {(a, (a + 64) % 128, n) for a, n in itertools.product(views, views) if (a - n) % 64}
    ours = oc.sample_triplets(64).tolist()
    assert len(ours) == 16128 and set(map(tuple, ours)) == expected
