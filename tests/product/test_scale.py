"""The solver's work follows the triplets, and ends where rounding does."""

import tracemalloc

import pytest
import torch
from toys import flat_grad, relative_error, true_step

import ocsvm_contrastive as oc
from studies.benchmarks.counts import Traffic, per_product
from studies.benchmarks.rounding import TF32


@pytest.mark.parametrize("rounding", [TF32, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_the_solver_stops_at_the_floor_that_rounding_sets_and_reports_the_gap(rounding):
    model = oc.Encoder(oc.Config(width=4, stem_stride=2))
    views = oc.augment(oc.shapes(16, 16, 0).train.repeat(2, 1, 1, 1), 16)
    with rounding(), pytest.warns(UserWarning, match="stopped short"):
        svm = oc.svm_backward(model, views, oc.sample_triplets(16, 100), 0.15, tol=1e-3)
    assert 8 <= svm.products <= 32
    assert 1e-3 < svm.gap**0.5 / svm.step_norm < (0.1 if rounding is TF32 else 0.5)


@pytest.mark.parametrize("n", [100, 5000])
def test_host_memory_follows_the_triplets_and_not_the_square_of_the_views(n):
    model, views = torch.nn.Linear(5, 4).double(), torch.randn(20_000, 5).double()
    triplets = oc.sample_triplets(10_000, n)
    oc.svm_loss(model, views, triplets[:9], 1)  # so that imports are not counted
    tracemalloc.start()
    try:
        oc.svm_backward(model, views, triplets, 0.1, ridge=0.01, tol=1e-3)
        assert tracemalloc.get_traced_memory()[1] < 10_000 * n
    finally:
        tracemalloc.stop()
    if n == 100:
        ours = flat_grad(model)
        assert relative_error(ours, true_step(model, views, triplets, 0.1, ridge=0.01)) < 1e-3


def test_few_triplets_of_a_huge_batch_are_drawn_without_listing_them_all():
    B = 10**7
    a, p, n = oc.sample_triplets(B, 4000).T
    assert ((p - a).abs() == B).all() and ((n - a) % B != 0).all() and n.max() < 2 * B
    assert a.double().mean() == pytest.approx(B, rel=0.04) == n.double().mean()
    assert not torch.equal(oc.sample_triplets(B, 4000)[:, 0], a)
    torch.manual_seed(0)
    assert torch.equal(oc.sample_triplets(B, 4000)[:, 0], a)


def test_a_product_takes_under_500_operations_and_two_reads():
    config = oc.Config(width=2, batch_size=8)
    found = per_product(
        oc.Encoder(config), torch.rand(16, 3, 8, 8), oc.sample_triplets(8, 20), config
    )
    assert 300 < found["operations"] <= 500 and found["reads"] == 2


def test_few_triplets_of_many_labels_are_drawn_without_listing_them_all():
    labels = torch.arange(20_000) % 10  # which have 7 × 10¹¹ triplets
    anchor, positive, negative = oc.label_triplets(labels, 500)
    assert (labels[anchor] == labels[positive]).all() and (anchor != positive).all()
    assert (labels[anchor] != labels[negative]).all() and len(anchor) == 500
    for column in (anchor, positive, negative):
        assert column.double().mean() == pytest.approx(10_000, rel=0.1)


def test_a_small_batch_keeps_the_draws_that_stored_runs_were_made_with():
    expected = oc.sample_triplets(64)[torch.randperm(16128)[:100]]
    torch.manual_seed(0)
    assert torch.equal(oc.sample_triplets(64, 100), expected)


def test_sparsemax_needs_memory_linear_in_n_however_uneven_the_anchors():
    anchors = torch.cat([torch.zeros(200_000), torch.arange(1, 200_001)]).long() * 10**9
    beta = oc.coefficients("sparsemax", torch.randn(400_000), anchors)
    assert beta[:200_000].sum() == pytest.approx(1) and (beta[200_000:] == 1).all()


@pytest.mark.parametrize("way", ["svm_backward", "train_step"])
def test_a_step_reads_from_the_device_12_times_and_3_more_for_each_product(way):
    config = oc.Config(width=2, batch_size=8)
    arguments = oc.Encoder(config), torch.rand(16, 3, 8, 8), oc.sample_triplets(8, 20)
    with Traffic() as traffic:
        found = getattr(oc, way)(*arguments, config if way == "train_step" else 0.15)
    products = found[1]["products"] if way == "train_step" else found.products
    assert products <= traffic.reads <= 12 + 3 * products
