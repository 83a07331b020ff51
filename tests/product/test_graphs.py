"""A run's products as CUDA graphs: on a GPU if there is one, and always on an imitation."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from toys import flat_grad, on_a_gpu, relative_error

import ocsvm_contrastive as oc


class Imitation(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations on the memory that they were recorded with."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, "a graph cannot wait"
        result = func(*args, **kwargs or {})
        if not func.is_view:
            memory = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))
            self.operations.append((func, *memory))
        return result

    def replay(self):
        for func, args, kwargs, result in self.operations:
            again = func(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and not old._is_zerotensor():
                    old.copy_(new)


def imitated_record(graphs, work):
    work()
    with Imitation() as graph:
        return graph, work()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_a_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
        monkeypatch.setattr(oc._Graphs, "record", imitated_record)
        monkeypatch.setattr(oc, "_suits_graphs", lambda K: True)
    monkeypatch.setattr(oc, "WIDE", 1)
    return request.param


def settings(**changes):
    return oc.Config(**{"quick": True, "width": 4, "batch_size": 8, "tol": 1e-4} | changes)


def step(encoder, config):
    """Whether the twin served this step; the step; and the paper's, on the same batch."""
    views = torch.rand(2 * config.batch_size, 3, 16, 16).to(encoder.mean)
    triplets = oc.sample_triplets(config.batch_size, config.n, device=views.device)
    reference = copy.deepcopy(encoder)
    oc.train_step(reference, views, triplets, oc.Config(**config.settings | {"exact": True}))
    kernels, solve = [], oc._solve_svm
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oc, "_solve_svm", lambda *args: kernels.append(args[2]) or solve(*args))
        encoder.zero_grad()
        oc.train_step(encoder, views, triplets, config)
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict())
    return isinstance(kernels[0], oc._TwinKernel), flat_grad(encoder), flat_grad(reference)


@pytest.mark.parametrize(
    "changes", [{}, {"centre": True}, {"method": "anchor-svm", "triplets": "all", "batch_size": 4}]
)
def test_each_step_along_a_run_is_the_papers(device, changes):
    config = settings(**changes)
    encoder = oc.new_encoder(config).double().to(device)  # which TF32 leaves alone
    optimiser = oc.new_optimiser(encoder, config)
    for _ in range(3):
        by_twin, ours, papers = step(encoder, config)
        assert by_twin and relative_error(ours, papers) < 1e-3
        optimiser.step()


def test_a_recorded_guess_is_the_one_that_each_step_would_make_afresh(device, monkeypatch):
    errors, launch = [], oc._TwinKernel.launch

    def compare(K, work, *arguments):
        result = launch(K, work, *arguments)
        if work is oc._layer_kernel:
            errors.append(relative_error(result, work(*arguments)))
        return result

    monkeypatch.setattr(oc._TwinKernel, "launch", compare)
    config = settings(tol=0.3)
    encoder = oc.new_encoder(config).double().to(device)
    for _ in range(3):
        step(encoder, config)
    assert len(errors) == 3 and max(errors) < 1e-5


def test_the_twin_can_take_the_papers_way_too(device, default_choice):
    config = settings(triplets=8)
    encoder = oc.new_encoder(config).double().to(device)
    optimiser = oc.new_optimiser(encoder, config)
    for _ in range(2):
        by_twin, ours, papers = step(encoder, config)
        assert by_twin and relative_error(ours, papers) < 1e-6
        optimiser.step()


@pytest.mark.parametrize(
    "change",
    [
        lambda encoder: encoder.backbone.layer1.requires_grad_(False),
        lambda encoder: setattr(encoder.backbone, "relu", nn.Tanh()),
        lambda encoder: encoder.head.append(nn.Linear(128, 128).to(encoder.mean)),
        lambda encoder: encoder.backbone.bn1.register_forward_hook(lambda _, x, y: y + 1),
        lambda encoder: encoder.mean.add_(0.5),
    ],
    ids=["frozen", "another layer", "more layers", "hooked", "another buffer"],
)
def test_an_encoder_that_has_changed_takes_its_own_products(device, change):
    config = settings()
    encoder = oc.new_encoder(config).double().to(device)
    step(encoder, config)
    change(encoder)
    by_twin, ours, papers = step(encoder, config)
    assert not by_twin and relative_error(ours, papers) < 1e-3


def test_the_twin_is_freed_with_its_encoder(device):
    config = settings(tol=0.3)
    encoder = oc.new_encoder(config).to(device)
    step(encoder, config)
    twin = weakref.ref(oc._TWINS[encoder])
    del encoder
    gc.collect()
    assert twin() is None


@on_a_gpu
def test_a_large_pass_and_anomaly_detection_do_without_graphs(monkeypatch):
    config = settings(tol=0.3)
    with torch.autograd.set_detect_anomaly(True):
        assert not step(oc.new_encoder(config).cuda(), config)[0]
    monkeypatch.setattr(oc, "GRAPHS_UP_TO", 1000)
    assert not step(oc.new_encoder(config).cuda(), config)[0]


@on_a_gpu
@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_twin_rounds_as_the_encoder_does(bfloat16):
    config = settings(width=16, tol=0.3, bfloat16=bfloat16)
    by_twin, ours, papers = step(oc.new_encoder(config).cuda(), config)
    assert by_twin and relative_error(ours, papers) < config.tol


@on_a_gpu
def test_deterministic_algorithms_can_be_recorded(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    config = settings()
    torch.use_deterministic_algorithms(True)
    try:
        by_twin, ours, papers = step(oc.new_encoder(config).double().cuda(), config)
    finally:
        torch.use_deterministic_algorithms(False)
    assert by_twin and relative_error(ours, papers) < 1e-3
