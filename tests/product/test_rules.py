"""A user's own rule for α trains as ours do."""

import math

import pytest
import torch
from toys import TINY, batch, convnet, flat_grad, loop_of_backwards, relative_error

import ocsvm_contrastive as oc

CONFIG = oc.Config(**TINY | {"epochs": 1})


def soft(f, triplets, K, tau=0.1):
    return (f / tau).softmax(0)


def losses(result):
    return [epoch["loss"] for epoch in result["history"]]


def test_a_rule_gets_f_and_k_and_its_alpha_is_the_step():
    model, views, triplets = batch(convnet)
    (J, true_f), v = loop_of_backwards(model, views, triplets), torch.randn(10).double()

    def rule(f, rows, K):
        assert torch.allclose(f, true_f) and not f.requires_grad and torch.equal(rows, triplets)
        with torch.no_grad():
            assert relative_error(K(v), J @ (v @ J)) < 1e-10 > relative_error(K.matrix(), J @ J.T)
        with pytest.raises(ValueError, match=r"K takes a tensor of shape \[10\]"):
            K(v[:3])
        f.zero_(), rows.zero_()  # they are the rule's own
        return v

    oc.train_step(model, views, triplets, CONFIG, rule)
    assert relative_error(flat_grad(model), v @ J) < 1e-10 and model[1].num_batches_tracked == 1


def test_a_rule_that_leaves_k_alone_costs_one_forward_pass_and_no_copy(monkeypatch):
    model, views, triplets = batch(convnet)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.delattr(oc, "_State")
    oc.train_step(model, views, triplets, CONFIG, soft)
    assert passes == [1]


@pytest.mark.parametrize(
    "last, passes",
    [
        (lambda K, v: K(v), 1),
        (lambda K, v: (K(v), K(v.flip(0))), 3),
        (lambda K, v: (K(v), v.neg_()), 2),
        (lambda K, v: K.rough(v), 2),
    ],
)
def test_a_last_product_with_alpha_spares_the_steps_own_backward_pass(last, passes):
    model, views, triplets = batch(convnet)
    model, views, v = model.float(), views.float(), torch.randn(10)
    J, _ = loop_of_backwards(model, views, triplets)
    for w in model.parameters():
        w.grad = torch.ones_like(w)
    seen = []

    def rule(f, rows, K):
        K.f.register_hook(seen.append)
        last(K, v)
        return v

    oc.train_step(model, views, triplets, CONFIG, rule)
    assert len(seen) == passes and relative_error(flat_grad(model) - 1, v @ J) < 1e-4


def test_a_rule_that_is_one_of_ours_gives_our_run():
    ours = oc.run(oc.Config(**TINY, method="uniform"))
    theirs = oc.run(
        oc.Config(**TINY, method="none"), rule=lambda f, *_: torch.ones_like(f) / len(f)
    )
    assert losses(theirs) == losses(ours) and theirs["accuracy"] == ours["accuracy"]


@pytest.mark.parametrize(
    "alpha, cause",
    [
        (lambda f: f[:, None], r"\[20, 1\].*shape \[20\]"),
        (lambda f: f.sum(), r"\[\].*shape \[20\]"),
        (lambda f: None, "NoneType"),
        (lambda f: f * math.nan, "not finite"),
        (lambda f: f / 0, "not finite"),
    ],
)
def test_a_bad_alpha_is_an_error_that_names_the_rule(alpha, cause):
    def my_idea(f, triplets, K):
        return alpha(f)

    with pytest.raises(ValueError, match=f"'my_idea' returned.*{cause}"):
        oc.run(CONFIG, rule=my_idea)
