"""A study runs with the defaults that its --help shows."""

import pytest

import ocsvm_contrastive as oc
from studies import flags
from studies.benchmarks import agreement, rounding, speed, step
from studies.paper import controls, ensemble, fewshot


@pytest.mark.parametrize(
    "study, shown",
    [
        (ensemble, "pretraining epochs (default: 10; quick 2)"),
        (controls, "pretraining epochs (default: 5)"),
        (controls, "for validation (default: 0.1)"),
        (controls, "stl10 augmented; quick cached; small cached)"),
        (fewshot, "in pixels (default: 96)"),
        (agreement, "a number, or all (default: 100)"),
        (speed, "(default: shapes; data cifar10)"),
    ],
)
def test_help_shows_the_study_s_own_default(study, shown, capsys):
    with pytest.raises(SystemExit):
        study.main(["--help"])
    assert shown in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "study, given, expected",
    [
        (ensemble, "--small", {"epochs": 10, "triplets": 100}),
        (ensemble, "--quick", {"epochs": 2, "triplets": 20}),
        (ensemble, "--quick --epochs 3", {"epochs": 3, "triplets": 20}),
        (controls, "", {"epochs": 5, "holdout": 0.1, "probe": "augmented"}),
        (controls, "--small", {"probe": "cached"}),
        (agreement, "", {"width": 8, "triplets": 100}),
        (agreement, "--small", {"width": 16, "triplets": 100}),
        (speed, "", {"dataset": "shapes"}),
        (speed, "--data images", {"dataset": "cifar10"}),
        (speed, "--data images --dataset stl10", {"dataset": "stl10"}),
        (step, "", {"dataset": "shapes"}),
        (step, "--data images", {"dataset": "cifar10"}),
        (rounding, "", {"dataset": "shapes"}),
        (rounding, "--quick --data images", {"dataset": "cifar10"}),
    ],
)
def test_a_flag_beats_the_study_s_default_which_beats_the_module_s(
    study, given, expected, monkeypatch
):
    read = flags.Parser.read

    def read_and_stop(*arguments):
        raise SystemExit(oc.Config(**read(*arguments).base))

    monkeypatch.setattr(flags.Parser, "read", read_and_stop)
    with pytest.raises(SystemExit) as stopped:
        study.main(given.split())
    assert {name: getattr(stopped.value.code, name) for name in expected} == expected
