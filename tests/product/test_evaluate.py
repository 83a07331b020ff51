"""The probe and the kNN score, for any encoder."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from toys import TINY

import ocsvm_contrastive as oc


def colours():
    """Three easy classes. The 65th test image has the wrong label, and must count too."""
    labels = torch.arange(65) % 3
    images = (200 * F.one_hot(labels)[:, :, None, None] + torch.randint(20, (65, 3, 8, 8))).byte()
    return oc.Images(images, images, labels, torch.cat([labels[:-1], labels[:1]]), [*"rgb"])


@pytest.mark.parametrize("probe", ["augmented", "cached"])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_any_encoder_is_scored_in_eval_mode_and_left_as_it_was(wrap, probe):
    layers = nn.BatchNorm2d(3), nn.Dropout(0.99), nn.AdaptiveAvgPool2d(1), nn.Flatten().eval()
    model, images = nn.Sequential(*layers), colours()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():  # as in a validation loop
        scores = oc.evaluate(wrap(model), images, probe=probe, probe_epochs=10)
    assert [*scores.values()] == pytest.approx([100 * 64 / 65] * (2 if probe == "cached" else 3))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [True, True, True, True, False]
    assert torch.equal(torch.get_rng_state(), random)


def test_a_learning_curve_changes_nothing_and_ends_at_the_runs_own_score():
    curve, images = [], oc.shapes(16)

    def watch(step):
        if step.number in (3, 8):
            curve.append(oc.evaluate(step.encoder.features, images, probe="cached", probe_epochs=2))

    watched = oc.run(oc.Config(**TINY, method="dcl", out="a"), after_step=watch)
    plain = oc.run(oc.Config(**TINY, method="dcl", out="b"))
    torch.testing.assert_close(*(oc.load_encoder(f).state_dict() for f in "ab"), rtol=0, atol=0)
    assert watched["accuracy"] == plain["accuracy"] == pytest.approx(curve[-1]["accuracy"], abs=0.2)


def test_the_probe_takes_no_more_images_at_once_than_training_does(monkeypatch):
    sizes, features = set(), oc.Encoder.features
    monkeypatch.setattr(
        oc.Encoder, "features", lambda self, x: sizes.add(len(x)) or features(self, x)
    )
    oc.run(oc.Config(**TINY | {"probe": "augmented", "probe_epochs": 1, "method": "dcl"}))
    assert max(sizes) == 2 * TINY["batch_size"]


@pytest.mark.parametrize(
    "features, options, cause",
    [
        (lambda x: x, {}, r"one tensor \[N, d\]"),
        (lambda x: x.flatten(1) * math.nan, {}, "not finite"),
        (nn.Flatten(), {"probe": "linear"}, "augmented or cached"),
        (nn.Flatten(), {"probe_epochs": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused_by_name(features, options, cause):
    with pytest.raises(ValueError, match=cause):
        oc.evaluate(features, colours(), **options)


def test_images_without_labels_are_refused():
    with pytest.raises(ValueError, match="no labelled test images"):
        oc.evaluate(nn.Flatten(), oc.shapes(8, 4, 0))


def test_knn_agrees_with_scikit_learn():
    train, labels, test = torch.randn(200, 6), torch.randint(4, [200]), torch.randn(50, 6)
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda d: math.e ** (-d / 0.07))
    assert oc._knn(train, labels, test).tolist() == theirs.fit(train, labels).predict(test).tolist()


def test_the_default_probe_ignores_the_features_scale_and_matches_logistic_regression():
    images, projection = oc.shapes(8, 1024, 512), torch.randn(192, 64)
    train, test = ((x.flatten(1) / 255 - 0.5) @ projection for x in (images.train, images.test))
    train, test = ((x.abs() - train.abs().mean(0)) / train.abs().std(0) for x in (train, test))
    theirs = LogisticRegression().fit(train, images.train_labels).score(test, images.test_labels)
    scores = [
        oc.evaluate(lambda x, s=s: s * ((x.flatten(1) - 0.5) @ projection).abs(), images)
        for s in (2**-10, 1, 2**10)
    ]
    assert scores[0] == scores[1] == scores[2] and theirs > 0.3
    assert scores[0]["accuracy"] == pytest.approx(100 * theirs, abs=2)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("nuisance", [0, 30])
def test_the_cached_probe_converges_on_many_classes_and_on_correlated_features(nuisance):
    labels = torch.arange(1000).repeat(6)
    x = torch.randn(1000, 48)[labels] + torch.randn(6000, 48)
    x += nuisance * torch.randn(6000, 2) @ torch.randn(2, 48) / 4
    x = (x - x[:5000].mean(0)) / x[:5000].std(0)
    theirs = LogisticRegression(max_iter=500).fit(x[:5000], labels[:5000])
    logits = oc._cached_probe(x[:5000], labels[:5000])(x[5000:])
    ours = oc._percent(logits.argmax(1), labels[5000:])
    assert ours == pytest.approx(100 * theirs.score(x[5000:], labels[5000:]), abs=2) and ours > 40


@pytest.mark.parametrize("shape", [(300, 6), (12, 40)])
def test_the_cached_probes_fit_is_the_optimum_of_logistic_regression(shape):
    x = torch.randn(shape).double().cumsum(1)
    x, labels = x - x.mean(0), torch.arange(len(x)) % 3
    theirs = LogisticRegression(tol=1e-10, max_iter=9999).fit(x, labels).coef_.T
    assert oc._logistic_regression(x, labels)[0].numpy() == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("probe", ["augmented", "cached"])
def test_the_callers_autocast_reaches_its_features_and_not_the_probe(probe):
    def features(x):
        assert torch.is_autocast_enabled("cpu")
        return x.mean((2, 3))

    with torch.autocast("cpu"):
        assert oc.evaluate(features, colours(), probe=probe)["accuracy"] == 100 * 64 / 65
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("murmur", [0, 1e-6])
def test_a_unit_that_fires_only_on_test_images_changes_nothing(murmur):
    images = colours()
    images = dataclasses.replace(images, test=images.test.clone())
    images.test[:, 0, 0, 0] = 255

    def features(x):
        return torch.cat([x.mean((2, 3)), 99 * (x[:, :1, 0, 0] == 1) + murmur * x[:, :1, 1, 1]], 1)

    assert oc.evaluate(features, images)["accuracy"] == 100 * 64 / 65


def test_a_run_reports_the_untrained_encoders_knn_and_only_the_papers_sets_get_its_probe():
    none, dcl = (oc.run(oc.Config(**TINY, method=method)) for method in ("none", "dcl"))
    assert dcl["untrained_knn_accuracy"] == none["knn_accuracy"] != dcl["knn_accuracy"]
    probes = [oc.Config(dataset=name, data="d").probe for name in oc.CHANNELS]
    assert probes == ["augmented", "augmented", "cached", "cached"]
