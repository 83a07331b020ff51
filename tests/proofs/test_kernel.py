"""Eq. 13: the per-triplet gradients and their kernel, BatchNorm's coupling included."""

import copy

import pytest
import torch
from hypothesis import given, settings
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from toys import batch, convnet, loop_of_backwards, networks, plain_values, relative_error, seeds

import ocsvm_contrastive as oc


@settings(max_examples=15)
@given(networks, seeds)
def test_eq13_matches_a_loop_of_backwards_and_is_positive_semidefinite(network, seed):
    model, views, triplets = batch(network, seed)
    J, _ = loop_of_backwards(model, views, triplets)
    K = oc.triplet_kernel(model, views, triplets)
    assert relative_error(oc.triplet_gradients(model, views, triplets), J) < 1e-12
    assert relative_error(K, J @ J.T) < 1e-12 and relative_error(K.T, K) < 1e-15
    assert torch.linalg.eigvalsh(K)[0] > -1e-12 * K.max()


@settings(max_examples=15)
@given(networks, seeds)
def test_eq13_matches_finite_differences(network, seed):
    model, views, triplets = batch(network, seed, n=5)
    J, K = oc.triplet_gradients(model, views, triplets), oc.triplet_kernel(model, views, triplets)
    origin = parameters_to_vector(model.parameters()).detach()

    def slope(direction):
        values = []
        for sign in (1, -1):
            vector_to_parameters(origin + sign * 1e-6 * direction, model.parameters())
            values.append(plain_values(model(views), triplets).detach())
        return (values[0] - values[1]) / 2e-6

    direction = torch.randn_like(origin)
    assert relative_error(J @ direction, slope(direction)) < 1e-6
    assert relative_error(K, torch.stack([slope(row) for row in J])) < 1e-6


@settings(max_examples=15)
@given(networks, seeds)
def test_products_without_the_jacobian_equal_products_with_k(network, seed):
    model, views, triplets = batch(network, seed)
    J, f = loop_of_backwards(model, views, triplets)
    linearised = oc._Linearisation(model, model, views)
    K = linearised.kernel(
        oc.triplet_values(linearised.z, triplets), triplets, [*model.parameters()]
    )
    for v in torch.randn(2, len(f), dtype=torch.float64):
        assert relative_error(torch.from_numpy(K(v.numpy())), J @ (v @ J)) < 1e-10


def test_a_triplets_gradient_depends_on_views_outside_it():
    model, views, _ = batch(convnet)
    before = oc.triplet_gradients(model, views, [[0, 4, 1]])
    views[7] *= 3
    assert relative_error(oc.triplet_gradients(model, views, [[0, 4, 1]]), before) > 0.05


def test_gradients_and_kernel_leave_statistics_and_grad_untouched():
    model, views, triplets = batch(convnet)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        oc.triplet_gradients(model, views, triplets)
    oc.triplet_kernel(model, views, triplets)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_the_kernel_sums_over_every_chunk_of_columns():
    J = torch.ones(2, 2**23 + 5)
    assert oc._gram(J).tolist() == [[2**23 + 5] * 2] * 2


def test_a_jacobian_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="GiB.*fewer triplets"):
        oc.triplet_gradients(
            torch.nn.Linear(999, 999), torch.ones(128, 999), oc.sample_triplets(64)
        )
