"""Eq. 13: the per-triplet gradients and their kernel, BatchNorm's coupling included."""

import torch
from hypothesis import given, settings
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from toys import batch, convnet, loop_of_backwards, networks, plain_values, relative_error, seeds

import ocsvm_contrastive as oc


@settings(max_examples=8)
@given(networks, seeds)
def test_eq13_matches_a_loop_of_backwards_and_is_positive_semidefinite(network, seed):
    model, views, triplets = batch(network, seed)
    J, _ = loop_of_backwards(model, views, triplets, normalize=False)
    K = oc.triplet_kernel(model, views, triplets)
    assert relative_error(oc.triplet_gradients(model, views, triplets), J) < 1e-12
    assert relative_error(K, J @ J.T) < 1e-12 and relative_error(K.T, K) < 1e-15
    assert torch.linalg.eigvalsh(K)[0] > -1e-12 * K.max()


@settings(max_examples=8)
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


def test_eq13_a_triplets_gradient_depends_on_views_outside_it():
    model, views, _ = batch(convnet)
    before = oc.triplet_gradients(model, views, [[0, 4, 1]])
    views[7] *= 3
    assert relative_error(oc.triplet_gradients(model, views, [[0, 4, 1]]), before) > 0.05
