import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import ocsvm_contrastive as oc

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate],  # the problems come from seeds, which do not shrink
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Pretrained models stay in the user's cache, outside the tests' own.
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
# A mirror of the hub may ask for a timeout of decades, and its client overflows above 24 days.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 60 * 60))


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has its own working folder, cache and seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def reach_the_fast_step(request, monkeypatch):
    """The tests' problems are so small that the default step would take the paper's way."""
    if "default_choice" not in request.fixturenames:
        monkeypatch.setattr(oc, "EXACT_UP_TO", [])


@pytest.fixture
def default_choice():
    """For a test of the choice between the two ways, as users get it."""


@pytest.fixture
def few_images(monkeypatch):
    images = oc.shapes(8, 256, 64)
    monkeypatch.setattr(oc, "load_dataset", lambda config: images)
    monkeypatch.setattr("studies.paper.measures.ANCHORS", 2)
