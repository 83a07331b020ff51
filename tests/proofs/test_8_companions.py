"""The companion papers' exact statements."""

import math
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from toys import seeds

import ocsvm_contrastive as oc
from studies.companions import biases, common, drift, overlap


@given(seeds)
def test_proposition_3_1_aligned_uniform_features_minimise_infonce(seed):
    simplex, triplets = (
        F.normalize(torch.eye(6).double() - 1 / 6).repeat(2, 1),
        oc.sample_triplets(6),
    )
    best = oc.contrastive_loss("infonce", simplex, triplets, tau=1)
    assert best == pytest.approx(12 * math.log(1 + 10 * math.exp(-1.2)))
    noise = torch.randn(12, 6, generator=torch.manual_seed(seed)) * 10.0 ** -(seed % 3)
    assert oc.contrastive_loss("infonce", F.normalize(simplex + noise), triplets, tau=1) > best


def test_proposition_3_1_such_features_can_classify_at_chance():
    found = overlap.scattered(2000)
    assert found["loss, at random"] == pytest.approx(found["loss, by hemisphere"], abs=0.01)
    assert found["accuracy, at random"] < 57 and found["accuracy, by hemisphere"] > 95


def test_the_toys_loss_is_the_modules_infonce():
    z = F.normalize(torch.randn(12, 5, dtype=torch.float64))
    table = oc.contrastive_loss("infonce", z, oc.sample_triplets(6), tau=0.3)
    assert common.simclr(z, 0.3) == pytest.approx(float(table) / (12 * 0.3))


def test_acr_and_arc_on_a_case_worked_by_hand():
    def circle(*degrees):
        angles = torch.tensor(degrees).deg2rad()
        return torch.stack([angles.cos(), angles.sin()], 1)

    sources, mixed, apart = (
        torch.tensor([0, 0, 1, 1]),
        circle(0, 30, 40, 90.0),
        circle(0, 9, 80, 90.0),
    )
    assert overlap.acr(mixed, sources, 1) == 0.5  # the middle two are each other's nearest
    assert overlap.acr(apart, sources, 1) == 0 and overlap.acr(apart, sources, 2) == 0.5
    assert overlap.arc(mixed, apart, sources, 1) == 2


def test_the_augmentation_graph_on_a_case_worked_by_hand():
    x, labels = torch.tensor([[0, 0], [1, 1], [0, 5], [3, 5.0]]), torch.tensor([0, 0, 1, 1])
    assert overlap.graph(x, labels, [0, 0.6, 1.6, 2.1]) == [(4, 0), (3, 0), (2, 0), (2, 0.5)]


def test_the_gap_for_one_negative_and_two_classes():
    assert overlap.gaps(1, 2)[0] == pytest.approx(math.log(math.cosh(1)))


def test_the_spurious_minimiser_has_the_least_loss_and_chance_accuracy():
    x, labels = biases.hypercube(4096)
    h = biases.spurious(x)
    loss, accuracy = biases.score(h, x, labels)
    assert torch.equal(h(biases.augment(x)), h(x)) and accuracy < 55
    assert loss == pytest.approx(math.log(1 + 1022 * math.exp(-2)), abs=0.01)


def test_the_closed_form_spectral_loss_matches_sampling():
    W, (x, _) = 0.1 * torch.randn(20, 50), biases.hypercube(200_000)
    z, positive = biases.augment(x) @ W.T, biases.augment(x) @ W.T
    sampled = -2 * (z * positive).sum(1).mean() + (z * positive.roll(1, 0)).sum(1).square().mean()
    assert biases.spectral_loss(W) == pytest.approx(float(sampled), rel=0.01)


def test_the_affine_bound_holds_along_descent_and_is_tight_at_the_optimum():
    path = biases.descent(Namespace(tiny=False), 0)["spectral"]
    margins = [bound - error for _, error, bound in path]
    assert min(margins) > -0.01 and margins[-1] < 0.01  # 0.01 allows for the finite sample


@settings(max_examples=5)
@given(seeds)
def test_training_an_orthonormal_output_layer_is_pca(seed):
    torch.manual_seed(seed)
    x, V = torch.randn(40, 6).double().repeat(2, 1), torch.randn(12, 6).double()
    x, W = x + 0.3 * torch.randn_like(x), drift.orthonormal(torch.randn(12, 8).double())
    C = drift.contrast(x, V)
    assert drift.loss(drift.h(x, V, W)) == pytest.approx(-float((W.T @ C @ W).trace()))
    assert 0.995 < drift.pca_ratio(x, V, 600) <= 1 + 1e-12


def test_the_closed_form_ntk_matches_autograd():
    x, V, W = torch.randn(5, 3), torch.randn(7, 3), torch.randn(7, 2)
    parts = torch.func.jacrev(lambda V, W: drift.h(x, V, W)[:, 0], (0, 1))(V, W)
    J = torch.cat([part.flatten(1) for part in parts], 1)
    assert torch.allclose(drift.ntk(x, V, W), J @ J.T, atol=1e-5)
