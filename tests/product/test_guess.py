"""A late layer's kernel is a guess at K that saves products, and can never change the answer."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Unit, batch, convnet, flat_grad, loop_of_backwards, relative_error, true_step

import ocsvm_contrastive as oc


def wide_network(dimensions=16):
    """Its first convolution is 1×1 and has a centred input, as the guess assumes of any."""
    first = nn.BatchNorm2d(64, affine=False), nn.Conv2d(64, 64, 1, bias=False)
    rest = nn.BatchNorm2d(64), nn.Tanh(), nn.Conv2d(64, 64, 1), nn.Flatten()
    return nn.Sequential(*first, *rest, nn.Linear(256, dimensions), Unit()).double()


def alike_views():
    """They vary in few directions, so their gradients overlap in ways that z does not show."""
    return (torch.randn(32, 3) @ torch.randn(3, 256)).view(32, 64, 2, 2).double()


@pytest.fixture
def guesses(monkeypatch):
    """Each layer's kernel that was computed."""
    found, layer_kernel = [], oc._layer_kernel

    def keep(*args):
        found.append(layer_kernel(*args))
        return found[-1]

    monkeypatch.setattr(oc, "_layer_kernel", keep)
    return found


def test_the_guess_is_the_layers_kernel_with_batchnorms_statistics_held(guesses):
    model = wide_network(dimensions=4)  # a view then moves in three directions, one for each pass
    views, triplets = torch.randn(16, 64, 2, 2).double(), oc.sample_triplets(8, 30)
    held = copy.deepcopy(model).requires_grad_(False)
    held[1].requires_grad_(True)
    y = held[:2](views).detach()
    held[2].running_var, held[2].running_mean = torch.var_mean(y, (0, 2, 3), correction=0)
    held[2].eval()
    J, _ = loop_of_backwards(held, views, triplets)
    oc.svm_backward(model, views, triplets, 0.15)
    assert relative_error(guesses[0], J @ J.T) < 1e-5


def test_cudnns_batchnorm_has_its_statistics_held_too():
    x, gradient = torch.randn(2, 6, 4, 3, 3)
    w = torch.randn(4)
    _, mean, inverse_std = torch.native_batch_norm(x, w, None, None, None, True, 0, 1e-5)
    with oc._ViewsApart():  # which answers the call itself, so that no GPU is needed
        x_gradient, _, _ = torch.ops.aten.cudnn_batch_norm_backward(
            x, gradient, w, None, None, mean, inverse_std, 1e-5, torch.empty(0)
        )
    torch.testing.assert_close(x_gradient, gradient * (w * inverse_std)[:, None, None])


def test_the_guess_saves_products(monkeypatch):
    problem = wide_network(), alike_views(), oc.sample_triplets(16, 40)
    with_guess = oc.svm_backward(*problem, 0.15).products
    monkeypatch.setattr(oc, "_better_guess", lambda K, layer, rows, M: M)
    assert with_guess <= 0.8 * oc.svm_backward(*problem, 0.15).products


@pytest.mark.parametrize("seed", range(5))
def test_a_guess_in_float32_does_not_limit_the_precision_of_a_step_in_float64(seed, monkeypatch):
    monkeypatch.setattr(oc, "WIDE", 1)
    solution = oc.svm_backward(*batch(convnet, seed), 0.3, tol=1e-5)
    assert solution.gap <= (1e-5 * solution.step_norm) ** 2


@pytest.mark.parametrize(
    "images, n, ridge, fast",
    [(16, 12, 0, False), (16, 20, 0, True), (16, 20, 0.1, False), (4, 20, 0, False)],
)
def test_only_with_the_guess_do_half_as_many_triplets_take_the_papers_way(
    images, n, ridge, fast, guesses, default_choice
):
    model = wide_network(dimensions=256)  # not tiny, which has a rule of its own
    views, triplets = alike_views()[: 2 * images], oc.sample_triplets(images, n)
    solution = oc.svm_backward(model, views, triplets, 0.15, ridge=ridge)
    assert (solution.solver == "matrix-free") == fast
    assert bool(guesses) == fast


def in_two_halves(model, views):
    return torch.cat([model(half) for half in views.chunk(2)])


def in_reverse(model, views):
    return model(views.flip(0)).flip(0)


def beside_an_unused_pass(model, views):
    z = model(views)
    model(views)
    return z


def in_a_checkpoint(model, views):
    return checkpoint(model, views, use_reentrant=False)


def with_the_layer_silenced(model, views):
    return model[2:](0 * model[:2](views) + views)


@pytest.mark.parametrize(
    "forward, guessed",
    [
        (in_two_halves, False),
        (in_reverse, True),
        (beside_an_unused_pass, True),
        (in_a_checkpoint, True),
        (with_the_layer_silenced, True),
    ],
)
def test_the_step_is_right_however_the_model_treats_its_batch(forward, guessed, guesses):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = wide_network()

        def forward(self, views):
            return forward(self.inner, views)

    model, views, triplets = Model(), torch.randn(32, 64, 2, 2).double(), oc.sample_triplets(16, 30)
    expected, twin = true_step(model, views, triplets, 0.15), copy.deepcopy(model)
    loss, solution = oc.svm_loss(model, views, triplets, 0.15, tol=0.01)
    twin(views)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    loss.backward()
    assert solution.solver == "matrix-free" and bool(guesses) == guessed
    assert relative_error(flat_grad(model), expected) < 0.01


def test_the_guess_is_left_out_where_it_would_not_repay_its_cost(guesses, monkeypatch):
    def is_guessed(model, n=30, **options):
        guesses.clear()
        oc.svm_backward(model, alike_views(), oc.sample_triplets(16, n), 0.15, **options)
        return bool(guesses)

    assert is_guessed(wide_network(), n=64) and not is_guessed(wide_network(), n=65)
    assert not is_guessed(wide_network(), ridge=0.1)
    assert not is_guessed(wide_network().eval())
    monkeypatch.setattr(oc, "WIDE", 65)
    assert not is_guessed(wide_network())
