"""The docs' recipes, run as written against the real libraries, which only CI must have."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook
from toys import TINY, docs_code, flat_grad, needs, put, relative_error, true_step

import ocsvm_contrastive as oc


@pytest.fixture
def scope():
    """What the page's plain loop sets up."""
    exec(docs_code("docs/your-model.md")[1].partition("for batch")[0], scope := {})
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


def test_the_plain_loop_orders_more_triplets_of_new_items_than_it_did_at_first(scope):
    views, rows = scope["two_views"](torch.randn(64, 20)), oc.sample_triplets(64)
    exec(docs_code("docs/your-model.md")[1], trained := {})
    before, after = (
        (oc.triplet_values(F.normalize(s["model"].eval()(views)), rows) < 0).float().mean()
        for s in (scope, trained)
    )
    assert after > before + 0.15


def test_fine_tuning_raises_the_score_on_test_images():
    needs("timm")
    images = oc.shapes(32, 64, 120)
    for split, x in (("train", images.train), ("test", images.test)):
        tinted = x / 2 + 128 * torch.rand(len(x), 3, 1, 1) + 90 * torch.randn(x.shape)
        for i, pixels in enumerate(tinted.clamp(0, 255).byte()):
            put(f"photos/{split}/{i % 4}/{i}.png", Image.fromarray(pixels.permute(1, 2, 0).numpy()))
    code = docs_code("docs/your-model.md")[0]
    exec(code.replace("size=96", "size=32"), scope := {})
    assert len(code.splitlines()) <= 20
    assert scope["after"]["knn_accuracy"] > scope["before"]["knn_accuracy"] + 2


def test_the_readmes_lines_and_the_rules_first_run_work(capsys, monkeypatch):
    model, images = torch.nn.Linear(5, 4), torch.randn(8, 5)
    scope = {"torch": torch, "model": model, "images": images}
    exec(docs_code("README.md")[0], scope | {"augment": lambda x: x + torch.randn_like(x)})
    assert flat_grad(model).any()
    rule, first_run, one_step = docs_code("docs/your-rule.md")
    Path("my_rule.py").write_text(rule), monkeypatch.syspath_prepend(".")
    exec(first_run.replace("quick=True", f"**{TINY}"), scope)
    assert scope["result"]["code"] == {"rule": "weights"}
    exec(one_step, scope)
    assert scope["svm"].alpha.shape == scope["infonce"].shape == (20,)


def test_lightning_takes_the_plain_loops_steps_and_its_validation_figure_rises(scope, monkeypatch):
    module, logged = needs("lightning").LightningModule, []
    log = module.log
    monkeypatch.setattr(module, "log", lambda *args: logged.append(args[2]) or log(*args))
    errors = follow(scope, 2, plain_loop)
    assert len(errors) == 16 and max(errors) < 1e-6
    assert len(logged) == 4 and min(logged[2:]) > max(logged[:2])  # two batches, before and after


@pytest.mark.parametrize("last", [1, 5])
def test_lightnings_epoch_ends_however_short_the_last_batch(scope, last):
    needs("lightning")
    code = docs_code("docs/your-model.md")[2]
    exec(code.replace(":512", f":{32 + last}").replace("1984:", f"-{32 + last}:"), scope)
    assert scope["trainer"].global_step == 2


def test_a_miner_gives_the_step_of_its_rows(scope):
    def from_rows(model, views, mine, C):
        rows = torch.stack(mine(F.normalize(model(views).detach())), 1)
        return true_step(model, views, rows, max(C, 1 / len(rows)))

    needs("pytorch_metric_learning")
    errors = follow(scope, 3, from_rows)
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
    errors = follow(scope, 4, checked, clip=1)  # the trainer clips gradients by default
    assert len(errors) == 3 and max(errors) < 1e-3


def test_sentence_transformers_takes_hard_negatives_and_a_last_batch_of_one(scope):
    needs("sentence_transformers"), needs("datasets")
    seen = []

    def spy(model, views, triplets, **options):
        seen.append(torch.stack(triplets, 1).tolist())
        return oc.svm_loss(model, views, triplets, **options)

    exec(
        docs_code("docs/your-model.md")[4].partition("pairs =")[0],
        scope := scope | {"svm_loss": spy},
    )
    model = scope["model"]
    for texts in (["a puppy", "a dog", "a cat"], ["a puppy", "a dog"]):
        scope["SVMLoss"](model)([model.tokenize([text]) for text in texts], None).backward()
    assert seen == [[[0, 1, 2], [1, 0, 2]], []] and flat_grad(model).any()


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
    scope = {"evaluate": oc.evaluate, "load_images": oc.load_images}
    exec(photos[3], scope)
    assert scope["theirs"]["accuracy"] == 100 and scope["backbone"].training
    assert scope["large"].train.shape[-1] == 224
