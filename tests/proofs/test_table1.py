"""Table 1 and Eq. 1: each loss's gradient is Σ α ∇f, with α as the paper prints it."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import exp, log, sigmoid
from toys import batch, flat_grad, loop_of_backwards, networks, plain_values, seeds

import ocsvm_contrastive as oc

# One anchor's α, from the values f of its triplets, typed from the paper.
PRINTED = {
    "infonce": lambda f, tau, eps, c: exp(f / tau) / (eps + exp(f / tau).sum()),
    "dcl": lambda f, tau, eps, c: exp(f / tau) / exp(f / tau).sum(),
    "mine": lambda f, tau, eps, c: exp(f) / exp(f).sum(),
    "soft-triplet": lambda f, tau, eps, c: exp(f / tau) / (math.exp(-eps) + exp(f / tau).sum()),
    "tuplet": lambda f, tau, eps, c: exp(f) / (1 + exp(f).sum()),
    "triplet": lambda f, tau, eps, c: (f + eps > 0).to(f),
    "lifted": lambda f, tau, eps, c: (
        ((beta := log(exp(f + eps).sum())) > 0) * 2 * beta * exp(f) / exp(f).sum()
    ),
    "modified-triplet": lambda f, tau, eps, c: c * sigmoid(c * f) * (1 - sigmoid(c * f)),
    "triplet-contrastive": lambda f, tau, eps, c: torch.ones_like(f),
}
# One anchor's φ(Σψ(f)).
DEFINED = {
    "infonce": lambda f, tau, eps, c: tau * log(eps + exp(f / tau).sum()),
    "dcl": lambda f, tau, eps, c: tau * log(exp(f / tau).sum()),
    "mine": lambda f, tau, eps, c: log(exp(f).sum()),
    "soft-triplet": lambda f, tau, eps, c: tau * log(1 + exp(f / tau + eps).sum()),
    "tuplet": lambda f, tau, eps, c: log(1 + exp(f).sum()),
    "triplet": lambda f, tau, eps, c: (f + eps).clamp(min=0).sum(),
    "lifted": lambda f, tau, eps, c: log(exp(f + eps).sum()).clamp(min=0) ** 2,
    "modified-triplet": lambda f, tau, eps, c: sigmoid(c * f).sum(),
    "triplet-contrastive": lambda f, tau, eps, c: f.sum(),
}
each_loss = pytest.mark.parametrize("name", PRINTED)
parameters = st.fixed_dictionaries(
    {"tau": st.floats(0.1, 2), "eps": st.floats(0, 2), "c": st.floats(0.5, 5)}
)


@each_loss
@settings(max_examples=8)
@given(networks, seeds, st.integers(1, 24), parameters)
def test_the_gradient_of_the_loss_is_alpha_times_the_triplet_gradients(name, net, seed, n, given):
    model, views, triplets = batch(net, seed, n, batch_size=3)
    J, f = loop_of_backwards(model, views, triplets)
    alpha, value = torch.zeros_like(f), 0
    for anchor in triplets[:, 0].unique():
        own = triplets[:, 0] == anchor
        alpha[own] = PRINTED[name](f[own], **given)
        value += DEFINED[name](f[own], **given)
    loss = oc.contrastive_loss(name, model(views), triplets, **given)
    loss.backward()
    assert torch.allclose(loss, value, atol=1e-10)
    assert torch.allclose(flat_grad(model), alpha @ J, atol=1e-10)
    assert torch.allclose(oc.coefficients(name, f, triplets[:, 0], **given), alpha, atol=1e-12)


@each_loss
@given(seeds, st.integers(1, 30), parameters)
def test_alpha_has_the_stated_bounds(name, seed, n, given):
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
    for name, value in usual.items():
        ours = oc.contrastive_loss(name, z, oc.sample_triplets(B), tau=tau) / (2 * B * tau)
        assert torch.allclose(ours, value)


def test_eq1_as_printed_drops_the_squares_and_the_half():
    z = torch.tensor([[0.0], [3.0], [-2.0]], requires_grad=True)
    (ours,) = torch.autograd.grad(oc.contrastive_loss("triplet-contrastive", z, [[0, 1, 2]]), z)
    (printed,) = torch.autograd.grad((z[1] - z[0]).norm() - (z[2] - z[0]).norm(), z)
    assert ours.flatten().tolist() == [-5, 3, 2] and printed.flatten().tolist() == [-2, 1, 1]


@pytest.mark.parametrize(
    "name, tau, value",
    [("dcl", 0.5, -1.306853), ("infonce", 0.5, 0.239545), ("dcl", 5e-3, -199.307)],
)
def test_two_orthogonal_images_give_the_known_values(name, tau, value):
    loss = oc.contrastive_loss(name, torch.eye(2).repeat(2, 1), oc.sample_triplets(2), tau=tau)
    assert float(loss) / 4 / tau == pytest.approx(value, rel=3e-6)


@pytest.mark.parametrize("name", oc.LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("n", [20, None])
def test_low_temperature_half_precision_zeros_and_empty_anchors_stay_finite(name, dtype, n):
    z, triplets = F.normalize(torch.randn(128, 2)).to(dtype), oc.sample_triplets(64, n)
    z[triplets[0, 0]] = 0
    loss = oc.contrastive_loss(name, z.requires_grad_(), triplets, tau=0.01)
    loss.backward()
    assert loss.isfinite() and z.grad.isfinite().all()
    assert not z.grad[~torch.isin(torch.arange(128), triplets)].any()


@given(seeds, st.integers(1, 48), st.integers(1, 9), st.sampled_from([0, 1e3]))
def test_triplet_values_are_half_the_difference_of_squared_distances(seed, n, d, offset):
    torch.manual_seed(seed)
    z, triplets = torch.randn(8, d) + offset, torch.randint(8, (n, 3))
    expected = plain_values(z.double(), triplets).float()
    assert torch.allclose(oc.triplet_values(z, triplets), expected, atol=1e-6)


def test_a_batch_of_64_has_16128_triplets_and_not_16256():
    views = range(128)
    expected = {(a, (a + 64) % 128, n) for a, n in itertools.product(views, views) if (a - n) % 64}
    ours = oc.sample_triplets(64).tolist()
    assert len(ours) == 16128 and set(map(tuple, ours)) == expected


def test_triplets_are_drawn_uniformly_without_replacement():
    draws = torch.stack([oc.sample_triplets(3, 6) for _ in range(2000)])
    assert all(len(draw.unique(dim=0)) == 6 for draw in draws[:200])
    rows, counts = draws.flatten(0, 1).unique(dim=0, return_counts=True)
    assert len(rows) == 24 and (counts - 500).abs().max() < 80  # four standard deviations


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: oc.sample_triplets(1), "2 or more"),
        (lambda: oc.sample_triplets(2, 9), "from 1 to 8"),
        (lambda: oc.sample_triplets(2, 0), "from 1 to 8"),
        (lambda: oc.triplet_values(torch.eye(3), [[0, 1, 3]]), "must index"),
        (lambda: oc.triplet_values(torch.eye(3), [[0, 1, -1]]), "must index"),
        (lambda: oc.triplet_values(torch.eye(3), [[0, 1]]), r"\[n, 3\]"),
        (lambda: oc.triplet_values(torch.eye(3), [[0.0, 1, 2]]), "integers"),
        (lambda: oc.triplet_values(torch.ones(3), [[0, 1, 2]]), r"\[m, d\]"),
        (lambda: oc.contrastive_loss("simclr", torch.eye(3), [[0, 1, 2]]), "unknown loss"),
        (lambda: oc.contrastive_loss("dcl", torch.eye(3), [[0, 1, 2]], tau=0), "positive"),
        (lambda: oc.coefficients("infonce", torch.ones(1), [0], eps=-1), "eps >= 0"),
        (lambda: oc.coefficients("dcl", torch.ones(2), [0]), "shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
