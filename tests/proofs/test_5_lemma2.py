"""Lemma 2: the trained network is its start, less an ensemble of SVMs, plus a bounded remainder."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import batch, convnet, loop_of_backwards, mlp, plain_values, relative_error

import ocsvm_contrastive as oc


def ensemble(model, batches, unseen, rates):
    """Run SCP. After each step: f(y), and f(y; ω₀) − Σ_t η_t Σ_i α_i κ_t(i, y), for unseen y."""
    predicted = plain_values(model(unseen[0]), unseen[1]).detach()
    for seen, rate in zip(batches, rates, strict=True):
        J, new = (loop_of_backwards(model, *x, normalize=False)[0] for x in (seen, unseen))
        alpha = oc.scp_step(model, torch.optim.SGD(model.parameters(), rate), *seen, 0.6).alpha
        predicted = predicted - rate * alpha @ J @ new.T
        yield plain_values(model(unseen[0]), unseen[1]).detach(), predicted


@pytest.mark.parametrize("network", [mlp, convnet])
def test_lemma2_the_ensemble_predicts_unseen_triplets_to_the_order_of_the_squared_rates(network):
    errors, squares = [], []
    for steps in (8, 16, 32):  # falling rates with one sum, so Ση² about halves each time
        rates = 1 / (1 + np.arange(steps) / steps)
        rates *= 0.01 / rates.sum()
        batches = [batch(network, 1 + 2 * t // steps, n=3)[1:] for t in range(steps)]
        model, *unseen = batch(network, n=2)
        before = plain_values(model(unseen[0]), unseen[1]).detach()
        *_, (after, predicted) = ensemble(model, batches, unseen, rates)
        errors.append(float((after - predicted).norm()))
        squares.append((rates**2).sum())
    assert np.polyfit(np.log(squares), np.log(errors), 1)[0] == pytest.approx(1, abs=0.15)
    assert errors[-1] < 0.05 * (after - before).norm()


class Dial(nn.Module):
    """h(x) = sin(x + ω). With x = (0, 0, π), f = −2 sin²ω: it is smooth, and |f′| ≤ 2, |f″| ≤ 4."""

    def __init__(self):
        super().__init__()
        self.omega = nn.Parameter(torch.tensor(1.2, dtype=torch.float64))

    def forward(self, x):
        return (x + self.omega).sin()


def remainders(power, steps=256):
    """|f − its prediction| and Ση² along a run with η = 0.2 t^−power, whose Ση diverges.

    The batches pull ω one way and then the other, so that the steps never die out.
    """
    rates, rows = 0.2 * np.arange(1.0, steps + 1) ** -power, torch.tensor([[0, 1, 2]] * 2)
    x = torch.tensor([[0], [0], [torch.pi]], dtype=torch.float64)
    batches = [(x + torch.pi / 4 * (-1) ** t * 0.8, rows) for t in range(steps)]
    path = ensemble(Dial(), batches, (x, rows[:1]), rates)
    return np.array([float(abs(f - predicted)) for f, predicted in path]), (rates**2).cumsum()


def test_lemma2_the_remainder_stays_bounded_when_the_squared_rates_converge():
    remainder, squares = remainders(0.75)
    assert (remainder <= 0.5 * 4 * 2**2 * squares).all()  # Taylor: ½ max|f″| max‖Δ‖² Ση²
    doublings = np.diff(remainder[[31, 63, 127, 255]])
    ratios = (
        doublings[1:] / doublings[:-1]
    )  # those of Ση²'s tail tend to 2^−½, so its sum is finite
    assert ratios == pytest.approx(2**-0.5, abs=0.1)


def test_lemma2_fails_at_a_fixed_rate_where_the_remainder_grows_with_the_steps():
    remainder, _ = remainders(0, 64)
    assert remainder[63] / remainder[31] == pytest.approx(2, abs=0.2)
    assert remainder[-1] > 2  # the whole range of f


def test_eq14_as_printed_lacks_the_initial_value():
    model, *unseen = batch(mlp, n=4)
    before = plain_values(model(unseen[0]), unseen[1]).detach()
    *_, (after, predicted) = ensemble(model, [batch(mlp, 1, n=3)[1:]] * 8, unseen, [0.005] * 8)
    printed = predicted - before
    assert relative_error(after - printed, before) < 0.05 and before.abs().min() > 0.01
