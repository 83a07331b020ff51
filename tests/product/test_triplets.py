"""Drawing triplets, and the losses on awkward input."""

import pytest
import torch
import torch.nn.functional as F

import ocsvm_contrastive as oc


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


def test_labels_give_every_triplet_whose_negative_alone_differs():
    y, m = [3, 3, 7, 3, 9, 7], range(6)
    expected = {(a, p, n) for a in m for p in m for n in m if a != p and y[a] == y[p] != y[n]}

    def drawn(*n):
        return [*map(tuple, torch.stack(oc.label_triplets(torch.tensor(y), *n), 1).tolist())]

    assert sorted(drawn()) == sorted(drawn(1000)) == sorted(expected)
    assert len(set(drawn(5))) == 5 and set(drawn(5)) < expected and drawn(5) != drawn(5)
    assert [len(column) for column in oc.label_triplets(torch.tensor([1, 1]), 100)] == [0, 0, 0]


@pytest.mark.parametrize("name", oc.LOSSES)
def test_a_loss_ignores_the_embeddings_lengths_unless_told_not_to(name):
    z, rows = F.normalize(torch.randn(8, 4)), oc.sample_triplets(4)
    longer, loss = z * (1 + 9 * torch.rand(8, 1)), oc.contrastive_loss(name, z, rows)
    assert torch.allclose(oc.contrastive_loss(name, longer, rows), loss, atol=1e-4)
    assert not torch.allclose(oc.contrastive_loss(name, longer, rows, normalize=False), loss)
