import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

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


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has its own working folder, cache and seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
