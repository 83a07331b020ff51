"""svm_loss behaves as any loss does, on triplets and models as people have them."""

import copy
import math

import pytest
import torch
from toys import Apply, batch, convnet, flat_grad, loop_of_backwards, mlp, relative_error, true_step

import ocsvm_contrastive as oc


def test_it_can_be_scaled_summed_and_accumulated():
    model, views, triplets = batch(convnet)
    twin = copy.deepcopy(model)
    twin(views)[:, 0].sum().backward()
    steps = [true_step(model, part, triplets, 0.15) for part in (views, -views)]
    first, second = (oc.svm_loss(model, x, triplets, 0.15, tol=1e-4)[0] for x in (views, -views))
    assert first.shape == () and all(p.grad is None for p in model.parameters())
    (3 * first - second + model(views)[:, 0].sum()).backward()
    oc.svm_loss(model, views, triplets, 0.15, tol=1e-4)[0].backward()
    assert relative_error(flat_grad(model), 4 * steps[0] - steps[1] + flat_grad(twin)) < 1e-3


def test_a_gradient_scaler_scales_and_unscales_it():
    model, views, triplets = batch(mlp)
    (J, _), model = loop_of_backwards(model, views, triplets), model.float()
    scaler, optimiser = torch.amp.GradScaler("cpu", 1024), torch.optim.SGD(model.parameters())
    with torch.autocast("cpu", torch.float16):
        loss, svm = oc.svm_loss(model, views.float(), triplets, 0.15)
    expected = svm.alpha.double() @ J
    scaler.scale(loss).backward()
    assert relative_error(flat_grad(model), 1024 * expected) < 0.01
    scaler.unscale_(optimiser)
    assert relative_error(flat_grad(model), expected) < 0.01


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_it_has_one_value_whether_or_not_gradients_are_on(off, exact):
    model, views, triplets = batch(convnet)
    expected, on = oc.svm_loss(model, views, triplets, 0.25, exact=exact)
    with off():
        loss, svm = oc.svm_loss(model, views.clone(), triplets.clone(), 0.25, exact=exact)
    assert loss == expected and svm.gap == on.gap and not loss.requires_grad
    assert all(p.grad is None for p in model.parameters())
    step = true_step(model, views, triplets, 0.15)
    with torch.no_grad():
        oc.svm_backward(model, views, triplets, 0.15, tol=1e-4)
    assert relative_error(flat_grad(model), step) < 1e-3


@pytest.mark.parametrize("normalize", [False, True])
def test_it_normalises_unless_told_not_to(normalize):
    model, views, triplets = batch(mlp)
    steps = [true_step(model, views, triplets, 0.3, normalize=on) for on in (False, True)]
    oc.svm_backward(
        model, views, triplets, 0.3, tol=1e-4, **{} if normalize else {"normalize": False}
    )
    assert relative_error(flat_grad(model), steps[normalize]) < 1e-3 < relative_error(*steps)


@pytest.mark.parametrize("n", [3, 10])
@pytest.mark.parametrize(
    "form",
    [
        lambda rows: tuple(rows.T),  # three tensors are columns, even if each has length 3
        lambda rows: list(rows.T),
        lambda rows: rows.tolist(),
        lambda rows: tuple(rows.tolist()),  # three lists are rows
        lambda rows: lambda z: rows,
        lambda rows: lambda z: tuple(rows.T),
    ],
)
def test_every_form_of_triplets_gives_the_step_of_the_rows(form, n):
    model, views, triplets = batch(mlp, n=n)
    expected = true_step(model, views, triplets, 0.5)
    oc.svm_backward(model, views, form(triplets), 0.5, tol=1e-4)
    assert relative_error(flat_grad(model), expected) < 1e-3


def test_a_miner_is_called_once_on_the_detached_embeddings_of_the_same_pass():
    model, views, triplets = batch(lambda: torch.nn.Sequential(mlp(), torch.nn.Dropout()))
    seen = []
    _, svm = oc.svm_loss(model, views, lambda z: seen.append(z) or triplets, 0.15)
    (z,) = seen
    assert not z.requires_grad and torch.equal(svm.f, oc.triplet_values(z, triplets))


@pytest.mark.parametrize("per_anchor", [False, True])
@pytest.mark.parametrize("none", [(torch.zeros(0).long(),) * 3, lambda z: [], lambda z: z[:0, :3]])
def test_no_triplets_give_a_zero_loss_with_a_zero_gradient(none, per_anchor):
    model, views, _ = batch(convnet)
    loss, svm = oc.svm_loss(model, views, none, 0.15, per_anchor=per_anchor)
    loss.backward()
    assert loss == 0 and svm.support.shape == (0,)
    assert all(not p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("name", oc.LOSSES)
def test_every_loss_takes_a_miners_tuple_even_an_empty_one(name):
    z, rows = torch.randn(8, 4, requires_grad=True), oc.sample_triplets(4, 10)
    assert oc.contrastive_loss(name, z, tuple(rows.T)) == oc.contrastive_loss(name, z, rows)
    (loss := oc.contrastive_loss(name, z, tuple(rows[:0].T))).backward()
    assert loss == 0 and not z.grad.any()


def test_too_few_mined_triplets_share_the_weight_and_too_few_rows_are_refused():
    model, views, _ = batch(mlp)
    rows = torch.tensor([[0, 4, 1], [1, 5, 2], [0, 4, 2], [0, 4, 3]])
    assert oc.svm_loss(model, views, tuple(rows.T), 0.15)[1].alpha.tolist() == [0.25] * 4
    _, svm = oc.svm_loss(model, views, lambda z: rows, 0.15, per_anchor=True)
    assert svm.alpha[1] == pytest.approx(0.5) == svm.alpha[[0, 2, 3]].sum()
    with pytest.raises(ValueError, match="infeasible.*raise C to 0.25"):
        oc.svm_loss(model, views, rows, 0.15)
    with pytest.raises(ValueError, match="infeasible.*one anchor.*raise C to 0.5"):
        oc.svm_loss(model, views, rows, 0.3, per_anchor=True)


def test_forward_serves_keyword_inputs_and_dictionary_outputs():
    net, views, triplets = batch(convnet)
    expected, model = true_step(net, views, triplets, 0.15), Apply(lambda x, f: {"z": f(x)}, net)
    with pytest.raises(ValueError, match="forward="):
        oc.svm_loss(model, views, triplets, 0.15)
    svm = oc.svm_backward(model, {"x": views}, triplets, 0.15, forward=lambda m, v: m(**v)["z"])
    assert svm.solver == "matrix-free" and relative_error(flat_grad(model), expected) < 0.1


@pytest.mark.parametrize("name", ["eta", "ridge", "C"])
@pytest.mark.parametrize("value", [-1, math.nan, -math.inf])
def test_a_bad_setting_is_refused_by_name(name, value):
    model, views, triplets = batch(mlp)
    with pytest.raises(ValueError, match=f"^{name} is"):
        oc.svm_loss(model, views, tuple(triplets.T), **{"C": 1, name: value})


def test_a_pair_miners_tuple_and_a_bad_ridge_are_refused():
    model, views, triplets = batch(mlp)
    with pytest.raises(ValueError, match="triplet miner"):
        oc.svm_loss(model, views, (*triplets.T, triplets[:, 0]), 1)
    with pytest.raises(ValueError, match="stack rows"):
        oc.svm_loss(model, views, list(triplets), 1)
    with pytest.raises(ValueError, match="^ridge is inf"):
        oc.contrastive_loss("sparsemax", model(views), triplets, ridge=math.inf)
