"""A stored run is reused unasked only if this very file made it and no function shaped it."""

import json
import os
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toys import ROOT, TINY, put

import ocsvm_contrastive as oc

DCL = TINY | {"method": "dcl"}


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    shapes = oc.shapes
    monkeypatch.setattr(oc, "shapes", lambda size: shapes(size, 2048, 64))


def run(module=oc, hooks=None, **settings):
    return module.run(module.Config(**DCL | settings), **hooks or {})


def losses(result):
    return [epoch["loss"] for epoch in result["history"]]


def folder(result):
    return result["config"]["out"]


def edited(old, new):
    source = (ROOT / "ocsvm_contrastive.py").read_text("utf-8")
    assert old in source
    Path("edited.py").write_bytes(source.replace(old, new).encode())
    module = SimpleNamespace(**runpy.run_path("edited.py"))
    module.run.__globals__["shapes"] = oc.shapes
    return module


def unfinished(**settings):
    with pytest.raises(oc.Interrupted):
        run(hooks={"after_step": interrupt}, **settings)


def interrupt(step):
    if step.number == 3:
        os.kill(os.getpid(), 15)


def soft(f, triplets, K):
    return (f / float(os.environ["TEMPERATURE"])).softmax(0)


def test_a_sweep_over_what_a_rule_reads_gives_a_run_for_each_value(monkeypatch):
    results = []
    for temperature in ("0.01", "5", "1"):
        monkeypatch.setenv("TEMPERATURE", temperature)
        results.append(run(hooks={"rule": soft}))
    first, second, third = results
    assert len({losses(result)[0] for result in results}) == 3
    assert [folder(second), folder(third)] == [f"{folder(first)}-2", f"{folder(first)}-3"]
    assert run(hooks={"rule": soft}, resume=True) == third
    with pytest.raises(ValueError, match="function of yours.*--resume"):
        run(hooks={"rule": soft}, out=folder(first))
    assert run(hooks={"rule": soft}, out=folder(first), resume=True) == first


@pytest.mark.parametrize("resume", [False, True])
def test_a_function_of_another_name_or_none_is_another_run_whatever_is_asked(resume, monkeypatch):
    def more(encoder, views):
        return torch.ones(len(views), 1, 128)

    monkeypatch.setenv("TEMPERATURE", "1")
    first = run(hooks={"rule": soft})
    for hooks in ({}, {"rule": lambda f, *_: f}, {"add_negatives": more}):
        with pytest.raises(ValueError, match="rule was soft.*another --out"):
            run(hooks=hooks, out=folder(first), resume=resume)
        assert losses(run(hooks=hooks, resume=resume)) != losses(first)


@pytest.mark.parametrize(
    "old, new",
    [
        ("alpha = (t.f / t.tau - t.log_sum).exp()", "alpha = (t.f - t.log_sum).exp()"),
        (
            "            optimiser.step()\n            yield",
            "        optimiser.step()\n        yield",
        ),
    ],
    ids=["a formula", "an indent"],
)
def test_an_edit_gives_a_new_run_and_a_note_of_the_old_one(old, new, capsys, monkeypatch):
    first = run(epochs=8)
    module = edited(old, new)
    with pytest.raises(ValueError, match="other code.*--resume"):
        run(module, epochs=8, out=folder(first))
    second = run(module, {"after_step": lambda step: step.number == 4}, epochs=8)
    assert losses(second)[0] != losses(first)[0] and folder(second) == f"{folder(first)}-2"
    assert f"note: {folder(first)!r} holds a run that other code made" in capsys.readouterr().err
    assert run(epochs=8) == first


def test_line_ends_are_no_edit():
    assert run() == run(edited("\n", "\r\n"))


@pytest.mark.parametrize("out", [None, "run"])
def test_an_unfinished_run_carries_on_under_other_code_and_lists_both(out):
    unfinished(out=out)
    module = edited("resuming after step", "carrying on after step")
    result = run(module, out=out, resume=True)
    assert [(s["from_step"], s["code"]) for s in result["stretches"]] == [
        (0, oc.CODE),
        (3, module.CODE),
    ]
    assert losses(result) == losses(run(out="whole"))
    with pytest.raises(ValueError, match="other code"):
        run(module, out=folder(result))


def test_labels_that_are_changed_in_place_give_a_new_run():
    hooks = {"images": oc.shapes(16)}
    first = run(hooks=hooks, dataset="custom")
    hooks["images"].test_labels.add_(1).remainder_(4)
    assert run(hooks=hooks, dataset="custom")["accuracy"] != first["accuracy"]


def test_ones_own_images_are_never_recorded_as_the_default_data_set():
    with pytest.raises(ValueError, match="dataset='custom'"):
        oc.run(oc.Config(method="dcl"), images=oc.shapes(8))
    assert not os.listdir()


def test_a_hook_that_draws_random_numbers_changes_no_batch_and_gets_new_ones_each_step():
    drawn = []
    watched = run(hooks={"after_step": lambda step: drawn.append(oc.sample_triplets(16, 20))})
    assert losses(watched) == losses(run(out="plain")) and run() == watched
    assert len(torch.stack(drawn).unique(dim=0)) == 8


def test_a_finished_run_is_returned_to_a_hook_only_when_asked():
    steps = []
    hooks = {"after_step": lambda step: steps.append(step.number)}
    first = run(hooks=hooks)
    assert run(hooks=hooks, resume=True) == first and len(steps) == 8
    with pytest.raises(ValueError, match="no steps left for after_step.*--resume"):
        run(hooks=hooks, out=folder(first))
    assert folder(run(hooks=hooks)) != folder(first) and len(steps) == 16


def nudge(step):
    step.encoder.head[2].bias.data += 1


def freeze(step):
    step.encoder.head.requires_grad_(False)


@pytest.mark.parametrize("hook", [lambda step: True, nudge, freeze])
def test_a_run_that_a_hook_shaped_is_not_returned_as_the_plain_one(hook):
    shaped = run(hooks={"after_step": hook})
    with pytest.raises(ValueError, match="function of yours.*--resume"):
        run(out=folder(shaped))
    assert run(resume=True) == shaped and losses(run()) != losses(shaped)


def photos(place):
    for i in range(40):
        put(f"{place}/{'ab'[i % 2]}/{i}.png")
    return {"data": place, "fraction": 1}


def test_the_same_photos_in_another_place_resume(capsys):
    unfinished(**photos("job-1"))
    shutil.move("job-1", "job-2")
    run(data="job-2", fraction=1)
    assert "resuming after step 3" in capsys.readouterr().err and len(os.listdir("runs")) == 1


@pytest.mark.parametrize(
    "change, says", [("rename", "classes was.*'b'.*'c'"), ("add", "images was")]
)
def test_changed_photos_are_another_run(change, says):
    first = run(**photos("d"))
    os.rename("d/b", "d/c") if change == "rename" else put("d/a/new.png")
    with pytest.raises(ValueError, match=says):
        run(data="d", fraction=1, out=folder(first), resume=True)
    assert folder(run(data="d", fraction=1, resume=True)) != folder(first)


def test_a_rules_run_of_format_1_carries_on_under_the_rules_name(monkeypatch):
    monkeypatch.setenv("TEMPERATURE", "1")
    result = run(hooks={"rule": soft}, out="run")
    del result["stretches"]
    result |= {"format_version": 1, "code": {"rule": "soft 1a2b3c4d", "edit of the module": "5e6f"}}
    Path("run/result.json").write_text(json.dumps(result))
    assert run(hooks={"rule": soft}, out="run", resume=True).items() >= result.items()


def test_default_folders_keep_the_names_that_earlier_releases_gave_them():
    assert oc.Config(method="dcl").folder.name == "cifar10-dcl-all-seed0-9ef70fd9"
