"""Random problems, toy networks, and references that share no code with the module."""

import copy
import hashlib
import importlib.util
import os
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import ocsvm_contrastive as oc

ROOT = Path(__file__).resolve().parent.parent
needs = importlib.import_module if os.getenv("CI") else pytest.importorskip
seeds = st.integers(0, 2**31)
SOLVERS = ["cvxopt", "scipy"] if importlib.util.find_spec("cvxopt") else ["scipy"]
EXACT = SOLVERS[0]  # the one that the paper's way uses here
solvers = st.sampled_from(SOLVERS)
against_cvxopt = pytest.mark.skipif(EXACT != "cvxopt", reason="scipy is too rough a reference")
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TINY = {"quick": True, "width": 2, "size": 16, "epochs": 2, "batch_size": 8, "fraction": 1 / 64}
TINY |= {"probe_epochs": 2, "device": "cpu"}


def flags(**settings):
    pairs = [("--" + name.replace("_", "-"), value) for name, value in settings.items()]
    return [flag if value is True else f"{flag}={value}" for flag, value in pairs]


@st.composite
def problems(draw):
    """(G, f, C), with gradients as the rows of G. K = GGᵀ is often singular."""
    n, p = draw(st.integers(1, 12)), draw(st.integers(1, 14))
    random = np.random.default_rng(draw(seeds))
    G = random.normal(size=(n, p)) + draw(st.sampled_from([0, 1])) * random.normal(size=p)
    f = draw(st.sampled_from([0, 0.1, 1, 10])) * random.normal(size=n)
    return G, f, draw(st.sampled_from([1, 1.2, 2, 2.7, 5, 2 * n])) / n


def lp_gap(K, f, C, alpha):
    """max over feasible β of (β − α)·r, as a linear programme."""
    r = f - K @ alpha
    r = r - np.median(r)
    size = np.abs(r).max() or 1
    ones, tight = np.ones((1, len(f))), {"dual_feasibility_tolerance": 1e-10}
    best = scipy.optimize.linprog(-r / size, A_eq=ones, b_eq=1, bounds=(0, C), options=tight)
    return (best.x - alpha) @ r


def primal_value(G, f, C, delta, rho):
    """Eq. 6 at (Δ, ρ), with the smallest feasible ξ."""
    return 0.5 * delta @ delta + C * np.maximum(f - G @ delta + rho, 0).sum() - rho


class Unit(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=1, keepdim=True)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 4))


def convnet():
    block = Residual(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.Tanh())
    stem = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Softplus()
    return nn.Sequential(*stem, block, nn.Flatten(), nn.Linear(48, 4), Unit())


networks = st.sampled_from([mlp, convnet])


def batch(network, seed=0, n=10, batch_size=4):
    """A float64 network in train mode, its views, and n triplets."""
    torch.manual_seed(seed)
    model = network().double()
    with torch.no_grad():  # away from BatchNorm's initial 1 and 0, which would hide mistakes
        for p in model.parameters():
            p += 0.1 * torch.randn_like(p)
    images = torch.randn(batch_size, 2, 4, 4, dtype=torch.float64).repeat(2, 1, 1, 1)
    return model, images + 0.7 * torch.randn_like(images), oc.sample_triplets(batch_size, n)


def plain_values(z, triplets):
    rows = [(z[p] - z[a]) @ (z[p] - z[a]) - (z[n] - z[a]) @ (z[n] - z[a]) for a, p, n in triplets]
    return torch.stack(rows) / 2


def flat_grad(model):
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in weights]
    )


def loop_of_backwards(model, views, triplets, normalize=True):
    """(J, f) by one ordinary backward for each triplet, on a copy of the model."""
    model, rows = copy.deepcopy(model), []
    f = plain_values(Unit()(model(views)) if normalize else model(views), triplets)
    for value in f:
        model.zero_grad()
        value.backward(retain_graph=True)
        rows.append(flat_grad(model))
    return torch.stack(rows), f.detach()


def membership(n, anchors=None):
    """[G, n]: which group each triplet is in."""
    anchors = np.zeros(n) if anchors is None else np.asarray(anchors)
    return (np.unique(anchors)[:, None] == anchors).astype(float)


def dense_dual(K, f, C, eta=1, ridge=0, anchors=None):
    """The α of max α·f − ½ηαᵀKα − ½λ‖α‖², straight from CVXOPT or else scipy."""
    K, f, n = np.asarray(K, float), np.asarray(f, float), len(f)
    P, A = eta * K + ridge * n * np.eye(n), membership(n, anchors)
    box, size = np.vstack([-np.eye(n), np.eye(n)]), np.abs(P).max() or 1
    if EXACT == "scipy":
        return scipy.optimize.minimize(
            lambda x: ((x @ P @ x / 2 - x @ f) / size, (P @ x - f) / size),
            np.full(n, 1 / n),
            jac=True,
            bounds=[(0, C)] * n,
            constraints=scipy.optimize.LinearConstraint(A, 1 / len(A), 1 / len(A)),
            options={"ftol": 1e-18, "maxiter": 2000},
        ).x
    import cvxopt

    data = P / size, -f / size, box, np.repeat([0.0, C], n), A, np.full(len(A), 1 / len(A))
    options = {"show_progress": False, "abstol": 1e-14, "reltol": 1e-14, "feastol": 1e-11}
    return np.array(cvxopt.solvers.qp(*map(cvxopt.matrix, data), options=options)["x"]).ravel()


def true_step(model, views, triplets, C, per_anchor=False, normalize=True, **family):
    J, f = loop_of_backwards(model, views, triplets, normalize)
    J, anchors = J.double(), triplets[:, 0] if per_anchor else None
    return torch.from_numpy(dense_dual(J @ J.T, f, C, anchors=anchors, **family)) @ J


def docs_code(page):
    """The page's Python blocks."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def put(path, image=None, **options):
    """Save an image. By default it has a colour that follows from its path, so it is no copy."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    colour = tuple(hashlib.sha256(str(path).encode()).digest()[:3])
    (image or Image.new("RGB", (8, 8), colour)).save(path, **options)


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def relative_error(value, truth):
    return float((value - truth).norm() / truth.norm())
