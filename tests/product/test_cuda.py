"""The CUDA path against the CPU's. Skipped without a GPU."""

import pytest
import torch
from torch import nn
from toys import TINY, batch, convnet, flat_grad, on_a_gpu, relative_error, true_step

import ocsvm_contrastive as oc

pytestmark = on_a_gpu


@pytest.mark.parametrize("exact", [False, True])
def test_the_step_on_cuda_equals_the_step_on_the_cpu(exact):
    model, views, triplets = batch(convnet)  # float64, which TF32 leaves alone
    expected = true_step(model, views, triplets, 0.15)
    solution = oc.svm_backward(model.cuda(), views.cuda(), triplets, 0.15, exact=exact, tol=1e-4)
    assert solution.alpha.is_cuda and relative_error(flat_grad(model).cpu(), expected) < 1e-3


def test_dropout_keeps_one_mask_on_cuda():
    model, views, triplets = batch(lambda: nn.Sequential(convnet(), nn.Dropout(0.3)))
    assert oc.svm_backward(model.cuda(), views.cuda(), triplets, 0.15).solver == "matrix-free"


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("method", ["svm", "anchor-svm", "dcl", "sparsemax", "hardest"])
def test_a_run_takes_the_gpu_by_itself(method, bfloat16):
    settings = TINY | {"device": "auto", "width": 16, "probe": "augmented", "holdout": 0.1}
    result = oc.run(oc.Config(**settings, method=method, bfloat16=bfloat16))
    assert result["hardware"]["device"] == torch.cuda.get_device_name()
    assert [epoch["steps"] for epoch in result["history"]] == [4, 4]
    saved = torch.load(oc.Config(**result["config"]).folder / "checkpoint.pt")
    assert all(t.is_cpu and t.isfinite().all() for t in saved["encoder"].values())


def test_a_triplet_out_of_range_is_an_error_that_the_process_survives():
    with pytest.raises(ValueError, match="must index"):
        oc.triplet_values(torch.eye(3).cuda(), torch.tensor([[0, 1, 3]]).cuda())
    assert torch.ones(1).cuda().item() == 1
