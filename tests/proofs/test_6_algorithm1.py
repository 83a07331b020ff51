"""`run` is Algorithm 1, and the probe is Section 4.2's, step for step against plain references."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from toys import TINY, dense_dual, plain_values, relative_error

import ocsvm_contrastive as oc


def algorithm1(model, batches, steps_per_epoch, epochs, lr, C, momentum=0.9, decay=0.01):
    """Yield the weights after each step."""
    weights = list(model.parameters())
    velocity = 0
    for t, (views, triplets) in enumerate(batches):
        f = plain_values(model(views), triplets)
        rows = [torch.autograd.grad(value, weights, retain_graph=True) for value in f]
        J = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
        alpha = torch.from_numpy(dense_dual(J @ J.T, f.detach(), C))
        omega = torch.cat([w.detach().flatten() for w in weights])
        velocity = momentum * velocity + alpha @ J + decay * omega
        cosine = (1 + math.cos(math.pi * (t // steps_per_epoch) / epochs)) / 2
        omega = omega - lr * (0.1 + 0.9 * cosine) * velocity
        torch.nn.utils.vector_to_parameters(omega, weights)
        yield omega


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("solver", [{"exact": True}, {"tol": 1e-5}])
def test_run_matches_a_plain_algorithm_1_step_for_step(solver, float64):
    settings = {"size": 8, "fraction": 1 / 128, "triplets": 6, "C": 0.3, "weight_decay": 0.01}
    config, batches, ours = oc.Config(**TINY | settings | solver), [], []

    class Enough(Exception):
        pass

    def watch(step):
        batches.append((step.views, step.triplets))
        ours.append(torch.nn.utils.parameters_to_vector(step.encoder.parameters()).detach())
        if step.number == 4:
            raise Enough

    with pytest.raises(Enough):
        oc.run(config, after_step=watch)
    model = oc.new_encoder(config)
    start = torch.nn.utils.parameters_to_vector(copy.deepcopy(model).parameters()).detach()
    for found, plain in zip(ours, algorithm1(model, batches, 2, 2, 0.02, 0.3), strict=True):
        assert relative_error(found - start, plain - start) < 1e-4


def test_the_probe_matches_sgd_with_a_rate_that_falls_tenfold_at_60_and_80_percent():
    x, labels = torch.randn(700, 6), torch.randint(3, [700])
    torch.manual_seed(1)
    linear = torch.nn.Linear(6, 3)
    optimiser = torch.optim.SGD(linear.parameters(), 10, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [30, 40], 0.1)
    for _ in range(50):
        for index in torch.randperm(700).split(512):
            optimiser.zero_grad()
            F.cross_entropy(linear(0.1 * x[index]), labels[index]).backward()
            optimiser.step()
        schedule.step()
    torch.manual_seed(1)
    ours = oc.linear_probe(lambda index: 0.1 * x[index], labels, 6, 10, 50)
    assert relative_error(ours.weight.data, linear.weight.data) < 1e-5
    assert torch.equal(ours(x).argmax(1), linear(x).argmax(1))
