"""svm_backward stands in for loss.backward() on the models that people bring."""

import copy
import os
import sys
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import EXACT, Apply, Residual, batch, convnet, flat_grad, mlp, relative_error, true_step

import ocsvm_contrastive as oc


def check(model, views, triplets, solver="matrix-free", within=1e-3, **options):
    """The step equals the one from a loop of backwards with the same dropout masks."""
    torch.manual_seed(1)
    expected = true_step(model, views, triplets, 0.15)
    after_one_forward = torch.get_rng_state()
    torch.manual_seed(1)
    solution = oc.svm_backward(model, views, triplets, 0.15, tol=within, **options)
    assert solution.solver == solver and relative_error(flat_grad(model), expected) < within
    assert torch.equal(torch.get_rng_state(), after_one_forward)


def shared():
    layer, twin = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
    twin.weight = layer.weight
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), twin, mlp())


def frozen(*names):
    model = convnet()
    for name, p in model.named_parameters():
        p.requires_grad_(not name.startswith(names))
    return model


MODELS = {
    "eval-mode BatchNorm": lambda: convnet().eval(),
    "BatchNorm without weights": lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4, affine=False)),
    "BatchNorm first": lambda: nn.Sequential(nn.BatchNorm2d(2, momentum=None), mlp()),
    "BatchNorm1d": lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4)),
    "other norms": lambda: nn.Sequential(nn.GroupNorm(1, 2), nn.InstanceNorm2d(2), mlp()),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), convnet(), nn.Dropout(0.2)),
    "frozen stem": lambda: frozen("0.", "1."),
    "frozen middle": lambda: frozen("3.0", "1.bias"),
    "shared weights": shared,
    "in-place ReLU": lambda: nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(inplace=True), mlp()),
    "reflected padding": lambda: nn.Sequential(
        Residual(nn.Conv2d(2, 2, 3, padding="same", padding_mode="reflect", groups=2)), mlp()
    ),
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_step_is_right_for_a_model_with(name, exact):
    check(*batch(MODELS[name]), EXACT if exact else "matrix-free", exact=exact)


def test_a_torchvision_resnet():
    model = torchvision.models.resnet18(num_classes=8)
    check(model, torch.randn(8, 3, 32, 32), oc.sample_triplets(4, 8), within=0.02)


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_on_a_dictionary_of_tokens(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    parts = nn.Embedding(20, 8), nn.TransformerEncoder(layer, 2)
    model = Apply(lambda x, embed, blocks: blocks(embed(x["tokens"])).mean(1), *parts)
    views = {"tokens": torch.randint(20, (8, 5))}
    check(model.double().train(training), views, oc.sample_triplets(4, 12))


def test_triplets_mined_from_labels():
    model, views, _ = batch(convnet)
    same = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])[:, None] == torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])
    triplets = ((same & ~torch.eye(8, dtype=bool))[:, :, None] & ~same[:, None]).nonzero()
    check(model, views, triplets.int())


def test_unused_and_frozen_parameters_get_no_grad():
    model, views, triplets = batch(lambda: Apply(lambda x, net, _: net(x), frozen("0."), mlp()))
    check(model, views, triplets)
    assert all(p.grad is None for p in [*model.parts[1].parameters(), model.parts[0][0].weight])


def test_gradients_accumulate_with_their_scale():
    model, views, triplets = batch(convnet)
    expected = true_step(model, views, triplets, 0.15) + true_step(model, -views, triplets, 0.15)
    for part in (views, -views):
        oc.svm_backward(model, part, triplets, 0.15, tol=1e-4, scale=0.5)
    assert relative_error(flat_grad(model), expected / 2) < 1e-3


@pytest.mark.parametrize("exact", [False, True])
def test_autocast_gives_nearly_the_float32_step(exact):
    model, views, triplets = batch(convnet)
    expected = true_step(model, views, triplets, 0.15)
    with torch.autocast("cpu", torch.bfloat16):
        solution = oc.svm_backward(model.float(), views.float(), triplets, 0.15, exact=exact)
    assert solution.solver == (EXACT if exact else "matrix-free")
    assert 1e-4 < relative_error(flat_grad(model), expected) < 0.1


def test_gradient_checkpointing_advances_the_statistics_only_as_it_does_under_a_loss():
    def forward(x, net):
        return checkpoint(net, x, use_reentrant=False)

    model, views, triplets = batch(lambda: Apply(forward, MODELS["dropout"]()))
    ordinary = copy.deepcopy(model)
    ordinary(views).sum().backward()
    oc.triplet_gradients(model, views, triplets)
    check(model, views, triplets)
    counts = [[b for b in m.buffers() if b.ndim == 0] for m in (model, ordinary)]
    assert counts[0] == counts[1] == [2, 2]


def rank_of_two(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    oc.EXACT_UP_TO = []
    dist.init_process_group("gloo", store.as_uri(), timedelta(minutes=1), 2, rank)
    model, views, triplets = batch(convnet)
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        own = copy.deepcopy(model)
        parallel = nn.parallel.DistributedDataParallel(own, **options)
        for step in (1, 2, 3):
            parts = step * views, -step * views
            steps = [true_step(model, part, triplets, 0.15) for part in parts]
            idle = step == 3  # then the second rank's miner finds nothing
            mined = tuple(triplets[: 0 if idle and rank else None].T)
            own.zero_grad()
            loss, _ = oc.svm_loss(parallel, parts[rank], mined, 0.15, tol=1e-4, exact=bool(rank))
            loss.backward()
            assert relative_error(flat_grad(own), (steps[0] + steps[1] * (not idle)) / 2) < 1e-3
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        oc.svm_loss(nn.SyncBatchNorm.convert_sync_batchnorm(own), views, triplets, 0.15)

    def by_hand(z):
        dist.all_gather(parts := [torch.empty_like(z), torch.empty_like(z)], z)
        return [z if i == rank else part for i, part in enumerate(parts)]

    for gather in (by_hand, torch.distributed.nn.all_gather):
        with pytest.raises(ValueError, match="couples the ranks"):
            oc.svm_loss(
                model, views, triplets, 1, forward=lambda m, x, g=gather: torch.cat(g(m(x)))
            )


def test_distributed_data_parallel_averages_the_ranks_steps(tmp_path):
    torch.multiprocessing.spawn(rank_of_two, (tmp_path / "store",), nprocs=2)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def self_teaching(x, net):
    with torch.no_grad():
        target = net(2 * x)
    return net(x) + target


def test_the_exact_path_serves_where_forward_mode_is_missing():
    with pytest.warns(UserWarning, match="using exact gradients"):
        check(*batch(lambda: Apply(lambda x, net: Cube.apply(net(x)), mlp())), solver=EXACT)


def test_weights_reused_under_no_grad_have_no_derivative_there():
    check(*batch(lambda: Apply(self_teaching, mlp())))


@pytest.mark.parametrize("seed", range(20))
def test_the_certificate_holds_when_a_few_views_are_embedded_under_no_grad(seed):
    def forward(x, net):
        with torch.no_grad():
            fixed = net(x[14:])
        return torch.cat([net(x[:14]), fixed])

    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
    views, triplets = torch.randn(16, 5), oc.sample_triplets(8)
    expected = true_step(Apply(forward, net), views, triplets, 0.3, ridge=0.05)
    options = {"ridge": 0.05, "tol": 0.3, "forward": lambda m, x: forward(x, m)}
    svm = oc.svm_backward(net, views, triplets, 0.3, **options)
    assert (flat_grad(net) - expected).norm() <= svm.gap**0.5 + 1e-5


class Keeper(nn.Module):
    """Holds a tensor that it writes to, and generators that it draws from, in odd places."""

    def __init__(self, box, unbox):
        super().__init__()
        self.net, self.unbox = mlp(), unbox
        self.box = box((torch.zeros(4), torch.Generator().manual_seed(1), np.random.default_rng(1)))

    def forward(self, x):
        tally, generator, numpy = self.unbox(self.box)
        noise = torch.randn(len(x), 4, generator=generator) * numpy.normal()
        return self.net(x) + 0.1 * (tally.add_(1) + noise)


@pytest.mark.parametrize(
    "box, unbox",
    [
        (list, lambda box: box),
        (lambda x: {"a": [x]}, lambda box: box["a"][0]),
        (lambda x: SimpleNamespace(x=x), lambda box: box.x),
        (namedtuple("Box", "x"), lambda box: box.x),
        (lambda x: type("Own", (list,), {})([x]), lambda box: box[0]),
    ],
)
def test_tensors_and_generators_that_a_model_holds_advance_once_a_step(box, unbox):
    model, views, triplets = batch(lambda: Keeper(box, unbox))
    ordinary = copy.deepcopy(model)
    check(model, views, triplets), ordinary(views)
    assert unbox(model.box)[0].tolist() == [1] * 4 and torch.equal(model(views), ordinary(views))


def test_a_counter_that_the_model_holds_advances_once_a_step():
    def forward(x, net):
        model.seen["batches"] += 1
        return net(x)

    model, views, triplets = batch(lambda: Apply(forward, mlp()))
    model.seen = Counter(batches=5)
    assert oc.svm_backward(model, views, triplets, 0.15).products > 1
    assert model.seen == Counter(batches=6)


def test_embeddings_from_before_the_call_get_an_error_that_says_why_when_nothing_can_serve():
    model = nn.Linear(999, 999)
    z = model(torch.randn(128, 999))
    with pytest.raises(ValueError, match="fast step cannot serve.*no forward-mode derivative"):
        oc.svm_loss(model, None, oc.sample_triplets(64), 0.15, forward=lambda *_: z)


def test_apples_gpu_is_refused_with_the_advice_to_use_the_cpu(monkeypatch):
    model, views, triplets = batch(mlp)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with pytest.raises(ValueError, match="mps.*CPU"):
        oc.svm_loss(model, views, triplets, 0.15)
    with pytest.raises(ValueError, match="mps.*CPU"):
        oc.contrastive_loss("dcl", model(views), triplets)


def test_attention_inside_a_checkpoint_gives_the_step_without_one():
    def attend(x, net):
        return F.scaled_dot_product_attention(q := net(x), q, q).flatten(1)

    net, views, triplets = nn.Linear(8, 8), torch.randn(8, 1, 3, 8), oc.sample_triplets(4, 10)
    expected = true_step(Apply(attend, net), views, triplets, 0.3)
    model = Apply(lambda x, net: checkpoint(attend, x, net, use_reentrant=False), net)
    assert oc.svm_backward(model, views, triplets, 0.3, tol=0.01).solver == "matrix-free"
    assert relative_error(flat_grad(model), expected) < 0.01


def test_threads_with_a_model_each_all_get_their_own_step():
    problems = [batch(convnet, seed) for seed in range(6)]
    expected = [true_step(*problem, 0.3) for problem in problems]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda problem: oc.svm_backward(*problem, 0.3, tol=1e-4), problems))
    for (model, *_), step in zip(problems, expected, strict=True):
        assert relative_error(flat_grad(model), step) < 1e-3


def test_a_layer_used_twice_keeps_its_own_parameters_and_statistics():
    norm = nn.BatchNorm1d(4)
    model, views, triplets = batch(lambda: nn.Sequential(mlp(), norm, nn.Tanh(), norm))
    before = [*model.parameters(), *model.buffers()]
    oc.triplet_gradients(model, views, triplets)
    check(model, views, triplets)
    assert all(a is b for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))
    assert norm.num_batches_tracked == 2


@pytest.mark.filterwarnings("ignore:using exact gradients")
@pytest.mark.parametrize("name", ["spectral norm", "GRU"])
def test_stateful_layers_are_served_by_one_path_or_the_other(name):
    spectral = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 2, 1)), mlp())
    recurrent = Apply(lambda x, gru: gru(x.flatten(2))[1][0], nn.GRU(16, 5, batch_first=True))
    model, views, triplets = batch(lambda: recurrent if name == "GRU" else spectral)
    for _ in range(2):
        model.zero_grad()
        expected = true_step(model, views, triplets, 0.15)
        oc.svm_backward(model, views, triplets, 0.15, tol=1e-3)
        assert relative_error(flat_grad(model), expected) < 1e-3


def test_the_exact_path_serves_a_model_with_randomness_of_its_own():
    random = np.random.default_rng(0)  # in a closure, where no replay can rewind it
    noisy = Apply(lambda x, net: net(x * torch.tensor(random.normal(size=x.shape))), mlp())
    with pytest.warns(UserWarning, match="does not agree"):
        assert oc.svm_backward(*batch(lambda: noisy), 0.15).solver == EXACT


@pytest.mark.parametrize("options", [{"C": 0.01}, {"tol": 0}, {"scale": float("nan")}])
def test_a_refused_call_changes_nothing(options):
    model, views, triplets = batch(convnet)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=next(iter(options))):
        oc.svm_backward(model, views, triplets, **{"C": 0.15} | options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not flat_grad(model).any()


def test_frozen_models_and_nan_outputs_are_refused():
    model, views, triplets = batch(mlp)
    with pytest.raises(ValueError, match="not finite"):
        oc.svm_backward(model, views * torch.nan, triplets, 0.15)
    with pytest.raises(ValueError, match="no trainable parameters"):
        oc.svm_backward(model.requires_grad_(False), views, triplets, 0.15)


class Reversible(torch.autograd.Function):
    """Keeps no graph, and runs a backward pass of its own."""

    @staticmethod
    def forward(ctx, x, net):
        ctx.x, ctx.net = x.detach().requires_grad_(), net
        return net(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.net(ctx.x).backward(grad)
        return ctx.x.grad, None


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "hide", [Reversible.apply, lambda x, net: checkpoint(net, x, use_reentrant=True)]
)
def test_a_block_that_hides_its_gradients_is_refused(hide, exact):
    parts = mlp(), nn.Linear(4, 4)
    model, views, triplets = batch(lambda: Apply(lambda x, a, b: b(hide(x, a)), *parts))
    with pytest.raises(ValueError, match="use_reentrant"):
        oc.svm_backward(model, views.requires_grad_(), triplets, 0.15, exact=exact)
    with pytest.raises(ValueError, match="use_reentrant"):
        oc.triplet_gradients(model, views, triplets)
    with pytest.raises(ValueError, match="use_reentrant"):
        oc.scp_step(model, torch.optim.SGD(model.parameters()), views, triplets, 0.15)
    assert all(p.grad is None for p in model.parameters())


class Momentum(nn.Module):
    """As in MoCo: `forward` moves a frozen key network, and keeps a queue and some tallies."""

    def __init__(self, update):
        super().__init__()
        self.query, self.key, self.update = mlp(), mlp().requires_grad_(False), update
        self.calls, self.queue, self.centre = 0, [], torch.zeros(4)

    def forward(self, x):
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                self.update(key, query)
        z = self.query(x) * (1 + self.calls + len(self.queue)) + self.key(x) - self.centre
        self.calls += 1
        self.queue.append(z.detach())
        self.centre = z.detach().mean(0)
        return z


UPDATES = {
    "in place": lambda key, query: key.lerp_(query.detach(), 0.1),
    "through .data": lambda key, query: key.data.mul_(0.9).add_(0.1 * query.data),
    "by rebinding": lambda key, query: setattr(key, "data", 0.9 * key.data + 0.1 * query.data),
    "from live weights": lambda key, query: key.lerp_(query, 0.1),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_model_that_changes_itself_does_so_once_a_step(name):
    model, views, triplets = batch(lambda: Momentum(UPDATES[name]))
    ordinary = copy.deepcopy(model)
    for _ in range(2):
        model.zero_grad(), ordinary(views)
        oc.triplet_gradients(model, views, triplets)
        check(model, views, triplets, "matrix-free")
        torch.testing.assert_close(model.state_dict(), ordinary.state_dict(), rtol=0, atol=0)
        assert model.calls == len(model.queue) == ordinary.calls
        assert torch.equal(model.centre, ordinary.centre)


@pytest.mark.filterwarnings("ignore:using exact gradients")
@pytest.mark.parametrize("held", ["in a closure", "as an attribute", "by an earlier network"])
def test_a_trainable_tensor_outside_the_parameters_is_in_k(held):
    whole, views, triplets = batch(lambda: nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), mlp()))
    expected, net = true_step(whole, views, triplets, 0.3), whole[1]
    w = whole[0].weight.detach().requires_grad_()
    model = Apply(lambda x, net: net(torch.conv2d(x, getattr(model, "w", w))), net)
    if held == "as an attribute":
        model.w = w
    elif held == "by an earlier network":
        model, views = net, torch.conv2d(views, w)
    oc.svm_backward(model, views, triplets, 0.3, tol=1e-4)
    assert relative_error(torch.cat([w.grad.flatten(), flat_grad(net)]), expected) < 1e-3


@pytest.mark.parametrize("inside", [False, True])
def test_an_input_that_requires_grad_is_not_in_k(inside):
    def forward(x, net):  # as Hugging Face's enable_input_require_grads does
        return net((x + 0).requires_grad_() if inside else x)

    model, views, triplets = batch(lambda: Apply(forward, mlp()))
    check(model, views.requires_grad_(not inside), triplets)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: SimpleNamespace(x=x)])
@pytest.mark.parametrize("first", [nn.LeakyReLU(0.2, inplace=True), lambda x: x.sub_(0.5)])
def test_a_model_may_write_to_its_input(first, wrap):
    model, views, triplets = batch(
        lambda: Apply(lambda v, net: net(first(getattr(v, "x", v))), mlp())
    )
    expected, once = true_step(model, views.clone(), triplets, 0.3), first(views.clone())
    assert oc.svm_backward(model, wrap(views), triplets, 0.3, tol=1e-4).solver == "matrix-free"
    assert relative_error(flat_grad(model), expected) < 1e-3 and torch.equal(views, once)


@pytest.mark.parametrize("seed", range(3))
def test_large_inputs_under_float16_give_the_float32_step(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 4))
    views, triplets = 100 * torch.randn(8, 5), oc.sample_triplets(4, 10)
    expected = true_step(model, views, triplets, 0.3)
    with torch.autocast("cpu", torch.float16):
        assert oc.svm_backward(model, views, triplets, 0.3).solver == "matrix-free"
    assert relative_error(flat_grad(model), expected) < 0.02


@pytest.mark.filterwarnings("ignore:using exact gradients", "ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["compiled", "scripted", "lazy", "sparse"])
def test_other_kinds_of_module_give_the_plain_modules_step(kind):
    if kind == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    plain, views, triplets = batch(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Tanh()))
    if kind == "sparse":
        plain, views = nn.Embedding(8, 4).double(), torch.arange(8)
    expected, model = true_step(plain, views, triplets, 0.3), copy.deepcopy(plain)
    plain(views)
    if kind == "lazy":
        model[1] = nn.LazyBatchNorm1d(dtype=torch.float64)
        plain[1].reset_parameters()
        expected = true_step(plain, views, triplets, 0.3)
        plain(views)
    model.sparse = True
    wrappers = {
        "compiled": lambda m: torch.compile(m, backend="aot_eager"),
        "scripted": lambda m: torch.jit.script(m),
    }
    oc.svm_backward(wrappers.get(kind, lambda m: m)(model), views, triplets, 0.3, tol=1e-4)
    ours = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()])
    assert relative_error(ours, expected) < 1e-3
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
