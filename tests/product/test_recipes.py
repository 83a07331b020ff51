"""The docs' recipes, run as written against the real libraries, which only CI must have."""

import copy
import importlib
import os
import shutil

import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from toys import TINY, docs_code, flat_grad, put, relative_error, true_step

import ocsvm_contrastive as oc

needs = importlib.import_module if os.getenv("CI") else pytest.importorskip


@pytest.fixture
def scope():
    """What the page's first block, the plain loop, leaves behind."""
    scope = {}
    exec(docs_code("docs/your-model.md")[0], scope)
    return scope


def follow(scope, block, reference, clip=torch.inf):
    """Run a recipe. Returns each optimiser step's distance from the plain loop's gradient."""
    expected, errors = [], []

    def spy(model, views, triplets, C, **options):
        if torch.is_grad_enabled():
            with torch.random.fork_rng([]):  # so that dropout draws the same masks
                step = reference(*copy.deepcopy((model, views)), triplets, C, **options)
            expected.append((model, step * min(1, clip / step.double().norm())))
        return oc.svm_loss(model, views, triplets, C, **options)

    def compare(*_):
        model, step = expected.pop()
        errors.append(relative_error(flat_grad(model), step))

    with register_optimizer_step_post_hook(compare):
        exec(docs_code("docs/your-model.md")[block], scope | {"svm_loss": spy})
    return errors


def plain_loop(model, views, triplets, C, **options):
    oc.svm_loss(model, views, triplets, C, **options)[0].backward()
    return flat_grad(model)


def test_the_plain_loop_trains(scope):
    f = oc.triplet_values(scope["model"](scope["views"]), oc.sample_triplets(32))
    assert f.mean() < -2 and (f < 0).float().mean() > 0.99


def test_lightning_takes_the_plain_loops_steps_and_validates(scope, monkeypatch):
    module, logged = needs("lightning").LightningModule, []
    log = module.log
    monkeypatch.setattr(module, "log", lambda *args: logged.append(args[2]) or log(*args))
    errors = follow(scope, 1, plain_loop)
    assert len(errors) == 4 and max(errors) < 1e-6
    assert len(logged) == 4 and logged[-1] < logged[1]  # two batches, before training and after


def test_a_miner_gives_the_step_of_its_rows(scope):
    def from_rows(model, views, mine, C):
        rows = torch.stack(mine(model(views).detach()), 1)
        return true_step(model, views, rows, max(C, 1 / len(rows)))

    needs("pytorch_metric_learning")
    errors = follow(scope, 2, from_rows)
    assert len(errors) == 4 and max(errors) < 0.1


def test_sentence_transformers_takes_the_plain_loops_steps(scope):
    def checked(model, views, *args, **options):
        twin = copy.deepcopy((model, views))
        with torch.random.fork_rng([]):
            exact = plain_loop(*twin, *args, **options, exact=True)
        step = plain_loop(model, views, *args, **options)
        assert relative_error(step, exact) < 0.1
        return step

    needs("sentence_transformers"), needs("datasets")
    errors = follow(scope, 3, checked, clip=1)  # the trainer clips gradients by default
    assert len(errors) == 3 and max(errors) < 1e-3


@pytest.fixture
def photos():
    """Twenty red and twenty blue photos in a zip, and the page's blocks."""
    for i in range(40):
        noise = Image.effect_noise((24, 20), 30)
        bands = [noise, *[noise.point(lambda x: x // 4)] * 2][:: 1 if i % 2 else -1]
        put(f"d/{'red' if i % 2 else 'blue'}/{i}.png", Image.merge("RGB", bands))
    shutil.make_archive("photos", "zip", "d")
    return docs_code("docs/your-images.md")


def test_a_zip_of_photos_leads_to_named_neighbours_and_a_score(photos, capsys):
    settings = {"width": 64, "size": 8, "fraction": 1, "epochs": 1, "method": "sparsemax"}
    oc.run(oc.Config(**TINY | settings, data="photos.zip", out="runs/mine"))
    scope = {}
    for code in photos[:2] + photos[4:]:
        exec(code, scope)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 40 and all(line.count(line.partition("/")[0]) == 4 for line in lines)
    assert scope["scores"]["knn_accuracy"] == 100
    features = scope["encoder"].features(scope["photos"])
    assert torch.allclose(scope["same_features"], features, atol=1e-4)


def test_the_learning_curve_has_a_point_every_other_step(photos):
    scope = {"evaluate": oc.evaluate, "images": oc.load_images("photos.zip")}
    exec(photos[2], scope)
    assert scope["curve"] == [100, 100]


def test_a_timm_backbone_is_scored_by_the_same_probe(photos):
    needs("timm")
    scope = {"evaluate": oc.evaluate, "images": oc.load_images("photos.zip")}
    exec(photos[3], scope)
    assert scope["theirs"]["accuracy"] == 100 and scope["backbone"].training
