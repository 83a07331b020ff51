"""Deep Contrastive Learning Approximates Ensembles of One-Class SVMs with Neural Tangent Kernels.

    python ocsvm_contrastive.py --quick          # a small run on generated shapes, no download
    python ocsvm_contrastive.py                  # the paper's protocol: the SVM step on CIFAR-10
    python ocsvm_contrastive.py --method dcl     # a baseline
    python ocsvm_contrastive.py --data photos/   # your own images

A triplet (x, x⁺, x⁻) has the value f = ½(‖h(x⁺) − h(x)‖² − ‖h(x⁻) − h(x)‖²). Every method here
steps along Σ α_i ∇f_i, and they differ only in α: a contrastive loss has it in closed form
(Table 1), and the paper's method takes it from a one-class SVM over the ∇f_i (Eq. 7).

    Part I    The paper: triplets, Table 1, the kernel, the dual and Algorithm 1. It stands alone.
    Part II   Beyond the paper: a family of SVMs, solved from products with K, as a loss.
    Part III  The experiment: settings, views, ResNet-18, training and the probe.
    Part IV   Files and the command line.
"""

import argparse
import contextlib
import copy
import hashlib
import json
import math
import numbers
import os
import platform
import re
import shutil
import socket
import sys
import tarfile
import tempfile
import time
import unicodedata
import warnings
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import filelock
import numpy as np
import scipy.optimize
import scipy.sparse
import torch
import torch.nn.functional as F
import torchvision
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.datasets import CIFAR10, STL10
from torchvision.models.resnet import BasicBlock
from tqdm import tqdm

__version__ = "0.2.0"
__all__ = [
    "Config",
    "DualSolution",
    "coefficients",
    "contrastive_loss",
    "evaluate",
    "load_encoder",
    "load_images",
    "run",
    "sample_triplets",
    "solve_dual",
    "svm_backward",
    "svm_loss",
    "triplet_gradients",
    "triplet_kernel",
    "triplet_values",
]

Array = NDArray[np.float64]
Triplets = Tensor | tuple[Tensor, Tensor, Tensor]  # rows [n, 3], or a miner's three columns [n]
MAX_BYTES = 16 * 2**30  # the most host memory given to decoded images, or to per-triplet gradients


class _NotFinite(ValueError):
    """NaN or infinity where numbers were needed. In training it means that the run diverged."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


# ==================================================================================================
# PART I. THE PAPER
# ==================================================================================================

# Triplets and their values (Section 3.1) ----------------------------------------------------------


def sample_triplets(
    batch_size: int, n: int | None = None, *, device: torch.device | str | None = None
) -> Tensor:
    """n rows of (anchor, positive, negative), uniformly without replacement; all if n is None.

    They index 2B views, of which i and i + B come from one image. There are 2B(2B − 2) in all.
    """
    B, total = batch_size, _count_triplets(batch_size)
    _require(isinstance(B, numbers.Integral) and B >= 2, f"batch_size is {B!r}; use 2 or more")
    fits = n is None or (isinstance(n, numbers.Integral) and 1 <= n <= total)
    _require(fits, f"n is {n!r}, but a batch of {B} has from 1 to {total} triplets")
    if n is None:
        index = torch.arange(total, device=device)
    elif B <= 1024:
        index = torch.randperm(total, device=device)[:n]
    else:  # too many to shuffle
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        index = torch.as_tensor(random.choice(total, n, replace=False), device=device)
    anchor, rank = index // (2 * B - 2), index % (2 * B - 2)
    image = rank % (B - 1)
    negative = image + (image >= anchor % B) + B * (rank // (B - 1))  # skip the anchor's own image
    return torch.stack([anchor, (anchor + B) % (2 * B), negative], 1)


def _count_triplets(batch_size: int) -> int:
    return 2 * batch_size * (2 * batch_size - 2)


def triplet_values(z: Tensor, triplets: Triplets) -> Tensor:
    """f = ½(‖z⁺ − z‖² − ‖z⁻ − z‖²) for embeddings [m, d] and triplets [n, 3] -> [n].

    z is used as given. The result is float32 or wider, whatever the precision of z.
    """
    _require(isinstance(z, Tensor) and z.ndim == 2, "the embeddings must be one tensor [m, d]")
    a, p, n = _as_rows(triplets, len(z)).to(z.device).T
    dtype, (m, d) = torch.promote_types(z.dtype, torch.float32), z.shape
    z = z.double()  # f is a small difference of large terms, and TF32 and autocast spare float64
    if len(a) * d <= m * m:
        anchor, positive, negative = (z.index_select(0, i) for i in (a, p, n))
        f = 0.5 * ((positive - anchor).square() - (negative - anchor).square()).sum(1)
    else:  # many triplets: look them up among the m² inner products
        z = z - z.detach().mean(0)
        half = (0.5 * z.square().sum(1) - z @ z.T).flatten()  # ½‖z_j − z_i‖² − ½‖z_i‖² at (i, j)
        f = half.index_select(0, a * m + p) - half.index_select(0, a * m + n)
    return f.to(dtype)


def _is_columns(triplets: Any) -> bool:
    return isinstance(triplets, tuple) and all(torch.is_tensor(t) and t.ndim for t in triplets)


def _as_rows(triplets: Any, m: int = sys.maxsize, mined: bool = False) -> Tensor:
    """Triplets among m views as int64 [n, 3]. There may be none only if they were mined."""
    if _is_columns(triplets):
        fits = len(triplets) == 3 and len({column.shape for column in triplets}) == 1
        _require(fits, "a tuple of triplets must be three tensors [n]; use a triplet miner")
        triplets, mined = torch.stack(triplets, 1), True
    t = torch.as_tensor(triplets)
    if mined and not t.numel():
        return t.long().reshape(0, 3)
    _require(
        t.ndim == 2 and t.shape[1] == 3 and len(t) and not t.is_floating_point(),
        f"triplets must be integers of shape [n, 3] with n >= 1, not {t.dtype} {list(t.shape)}",
    )
    t = t.long()
    # Unlike a test on the host, this does not wait for a GPU.
    check = _require if t.is_cpu else torch._assert_async
    check(((t >= 0) & (t < m)).all(), "triplets must index the views, from 0")
    return t


# Contrastive losses and their α (Eq. 1 and Table 1) -----------------------------------------------


class _Terms:
    """What Table 1's formulas are written in. Each tensor has one entry for each triplet."""

    def __init__(
        self, name: str, f: Tensor, anchors: Tensor, tau: float, eps: Any, c: float, ridge: float
    ) -> None:
        _require(name in _TABLE, f"unknown loss {name!r}; choose from {', '.join(_TABLE)}")
        self.row = _TABLE[name]
        self.f, self.c, self.ridge = f, c, ridge
        self.tau = tau if self.row.has_tau else 1.0
        self.eps = eps = DEFAULT_EPS.get(name, 0.0) if eps is None else eps
        _require(0 < tau < math.inf and 0 < c < math.inf, f"tau ({tau}), c ({c}) must be positive")
        _require(math.isfinite(eps), f"eps is {eps}, but must be finite")
        _require(eps >= 0 or name != "infonce", f"eps is {eps}, but infonce needs eps >= 0")
        _require(0 <= ridge < math.inf, f"ridge is {ridge}, but must be finite and not negative")
        # Where each triplet's anchor would first appear if they were sorted: a label below n.
        self.group = torch.searchsorted(anchors.sort().values, anchors.contiguous())

    def sum(self, x: Tensor) -> Tensor:
        """Σ over the negatives of each triplet's anchor."""
        return torch.zeros_like(x).index_add(0, self.group, x).index_select(0, self.group)

    def max(self, x: Tensor) -> Tensor:
        x = x.detach()
        return x.scatter_reduce(0, self.group, x, "amax", include_self=False)[self.group]

    def over_anchors(self, x: Tensor) -> Tensor:
        """Σ over the anchors of a quantity that each one's triplets all carry."""
        return (x / self.sum(torch.ones_like(x))).sum()

    @cached_property
    def log_sum(self) -> Tensor:
        """log Σ exp(f/τ), in which τ is 1 for a loss that has none."""
        top = self.max(self.f / self.tau)
        return top + self.sum((self.f / self.tau - top).exp()).log()


def _log_add(constant: float, log_x: Tensor) -> Tensor:
    """log(constant + x), from log x."""
    return torch.logaddexp(log_x, torch.full_like(log_x, constant).log())


class _Row(NamedTuple):
    """A loss Σ_anchors φ(Σ_negatives ψ(f)) and its α = φ′ψ′. Neither is computed from the other."""

    loss: Callable[[_Terms], Tensor]
    alpha: Callable[[_Terms], Tensor]
    has_tau: bool = False


DEFAULT_EPS: dict[str, float] = {"infonce": 1.0, "soft-triplet": 0.2, "triplet": 0.2, "lifted": 0.2}
_TABLE: dict[str, _Row] = {
    # φ = τ log(ε + x)     ψ = exp(f/τ)         α = exp(f/τ) / (ε + Σ exp(f/τ))
    "infonce": _Row(
        lambda t: t.over_anchors(t.tau * _log_add(t.eps, t.log_sum)),
        lambda t: (t.f / t.tau - _log_add(t.eps, t.log_sum)).exp(),
        has_tau=True,
    ),
    # φ = τ log x          ψ = exp(f/τ)         α = exp(f/τ) / Σ exp(f/τ)
    "dcl": _Row(
        lambda t: t.over_anchors(t.tau * t.log_sum),
        lambda t: (t.f / t.tau - t.log_sum).exp(),
        has_tau=True,
    ),
    # φ = log x            ψ = exp(f)           α = exp(f) / Σ exp(f)
    "mine": _Row(lambda t: t.over_anchors(t.log_sum), lambda t: (t.f - t.log_sum).exp()),
    # φ = τ log(1 + x)     ψ = exp(f/τ + ε)     α = exp(f/τ) / (exp(−ε) + Σ exp(f/τ))
    "soft-triplet": _Row(
        lambda t: t.over_anchors(t.tau * _log_add(1, t.log_sum + t.eps)),
        lambda t: (t.f / t.tau + t.eps - _log_add(1, t.log_sum + t.eps)).exp(),
        has_tau=True,
    ),
    # φ = log(1 + x)       ψ = exp(f)           α = exp(f) / (1 + Σ exp(f))
    "tuplet": _Row(
        lambda t: t.over_anchors(_log_add(1, t.log_sum)),
        lambda t: (t.f - _log_add(1, t.log_sum)).exp(),
    ),
    # φ = x                ψ = max(f + ε, 0)    α = 1{f + ε > 0}
    "triplet": _Row(lambda t: (t.f + t.eps).relu().sum(), lambda t: (t.f + t.eps > 0).to(t.f)),
    # φ = max(log x, 0)²   ψ = exp(f + ε)       α = 1{β > 0} 2β exp(f) / Σ exp(f), β = log Σψ
    "lifted": _Row(
        lambda t: t.over_anchors((t.log_sum + t.eps).relu().square()),
        lambda t: 2 * (t.log_sum + t.eps).relu() * (t.f - t.log_sum).exp(),
    ),
    # φ = x                ψ = σ(cf)            α = c σ(cf) (1 − σ(cf))
    "modified-triplet": _Row(
        lambda t: (t.c * t.f).sigmoid().sum(),
        lambda t: t.c * (t.c * t.f).sigmoid() * (-t.c * t.f).sigmoid(),
    ),
    # φ = x                ψ = f                α = 1
    "triplet-contrastive": _Row(lambda t: t.f.sum(), lambda t: torch.ones_like(t.f)),
}


def contrastive_loss(
    name: str,
    z: Tensor,
    triplets: Triplets,
    tau: float = 0.07,
    eps: float | None = None,
    c: float = 4.0,
    ridge: float = 0.0125,
) -> Tensor:
    """Σ_anchors φ(Σ_negatives ψ(f)), over the anchors that appear in `triplets`.

    `ridge` belongs to "sparsemax", the row that Part II adds to the table.
    """
    f = triplet_values(z, triplets)
    terms = _Terms(name, f, _as_rows(triplets)[:, 0].to(f.device), tau, eps, c, ridge)
    return terms.row.loss(terms)


def coefficients(
    name: str,
    f: Tensor,
    anchors: Tensor,
    tau: float = 0.07,
    eps: float | None = None,
    c: float = 4.0,
    ridge: float = 0.0125,
) -> Tensor:
    """Table 1: the α for which the loss's gradient is Σ α_i ∇f_i (Eq. 1). [n] -> [n]"""
    f = torch.as_tensor(f)
    f = f.to(torch.promote_types(f.dtype, torch.float32))
    anchors = torch.as_tensor(anchors, device=f.device)
    _require(f.ndim == 1 and f.shape == anchors.shape, "f and anchors must both have shape [n]")
    terms = _Terms(name, f, anchors, tau, eps, c, ridge)
    return terms.row.alpha(terms)


# Per-triplet gradients (Eq. 5) and their kernel (Eq. 13) ------------------------------------------


def triplet_gradients(model: nn.Module, views: Any, triplets: Triplets) -> Tensor:
    """Each ∇f_i over the trainable parameters, [n, p]. Buffers and `.grad` are left untouched."""
    with torch.enable_grad(), _untouched(model):
        f = triplet_values(model(views), triplets)
        _graph_leaves(model, f)  # refuses a model that hides gradients from autograd
        return _jacobian(f, [w for w in model.parameters() if w.requires_grad])


def triplet_kernel(model: nn.Module, views: Any, triplets: Triplets) -> Tensor:
    """Eq. 13: K_ij = ∇f_i · ∇f_j, [n, n]. Buffers and `.grad` are left untouched."""
    J = triplet_gradients(model, views, triplets)
    return _gram(J).to(J.dtype)


def _jacobian(f: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """J = ∂f/∂ω, [n, p]. BatchNorm couples the views, so each row is a whole backward pass."""
    _require_room(len(f), weights, f.device)
    J = f.new_empty(len(f), sum(w.numel() for w in weights))
    with torch.autocast(f.device.type, enabled=False):
        for i in range(len(f)):
            row = torch.autograd.grad(f[i], weights, retain_graph=True, materialize_grads=True)
            torch.cat([g.to_dense().flatten() for g in row], out=J[i])
    return J


def _gram(J: Tensor) -> Tensor:
    """JJᵀ, summed in float64 over chunks of columns."""
    K = J.new_zeros(len(J), len(J), dtype=torch.float64)
    for chunk in J.split(max(1, 2**23 // max(len(J), 1)), dim=1):
        chunk = chunk.double()
        K += chunk @ chunk.T
    return K


def _require_room(n: int, weights: Sequence[Tensor], device: torch.device) -> None:
    need = n * sum(w.nbytes for w in weights) + 80 * n * n  # J, then K and the solver's copies
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else MAX_BYTES
    _require(
        need <= room,
        f"exact gradients of {n} triplets need {need / 2**30:.0f} GiB, over the limit of "
        f"{room / 2**30:.0f} GiB; use fewer triplets, or the fast step (no --exact)",
    )


# The dual (Eq. 7):  max α·f − ½αᵀKα  subject to  0 ≤ α ≤ C and Σα = 1 -----------------------------


@dataclass(frozen=True)
class DualSolution:
    """A feasible α with its certificate: Δ = Σ α_i ∇f_i obeys ‖Δ − Δ*‖² ≤ gap (÷ eta)."""

    alpha: Tensor
    f: Tensor
    rho: float  # the best ρ of Eq. 6 for this Δ; the smallest, where several are as good
    gap: float  # Eq. 6's value minus Eq. 7's
    solver: str  # "cvxopt", "scipy", "matrix-free" or "closed-form"
    step_norm: float = math.nan  # ‖Δ‖
    products: int = 0  # with K, by the matrix-free solver

    @property
    def support(self) -> Tensor:
        """Which triplets are support vectors: α > 0 beyond rounding. Boolean [n]."""
        return self.alpha * len(self.alpha) > 1e-6


class _Feasible:
    """0 ≤ α ≤ C, where each of G consecutive groups of α sums to 1/G. The paper has one group."""

    def __init__(self, C: float, sizes: ArrayLike) -> None:
        self.sizes = np.asarray(sizes)
        self.starts, self.total = self.sizes.cumsum() - self.sizes, 1 / len(self.sizes)
        fewest = self.sizes.min()
        _require(
            fewest * C >= self.total * (1 - 1e-12),
            f"the dual is infeasible: {'' if self.total == 1 else 'for one anchor, '}{fewest} "
            f"weights of at most C = {C:g} cannot sum to {self.total:g}; raise C to "
            f"{self.total / fewest:g} or more, or use more triplets",
        )
        self.C = min(float(C), self.total)
        self.k = min(math.ceil(self.total / self.C - 1e-12), fewest)  # the fewest that can fill it

    def sums(self, x: NDArray[Any]) -> Array:
        return np.add.reduceat(x, self.starts, dtype=np.float64)

    @cached_property
    def group(self) -> NDArray[np.int64]:
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def pivots(self, r: Array) -> Array:
        """Each group's k-th largest r: the last to get weight if the largest are filled to C."""
        if self.k == 1:
            return np.maximum.reduceat(r, self.starts)
        if self.total == 1:
            return np.partition(r, -self.k)[[-self.k]]
        return r[np.lexsort((-r, self.group))[self.starts + self.k - 1]]

    def centred(self, r: Array) -> Array:
        """r less its pivots. That changes no solution, and stops a large f rounding Kα away."""
        return r - self.pivots(r).repeat(self.sizes)

    def gap(self, alpha: Array, r: Array) -> float:
        """The duality gap at a feasible α, given r = f − Kα: max over feasible β of (β − α)·r."""
        r = self.centred(r)
        return float(np.where(r > 0, self.C - alpha, -alpha) @ r)

    def project(self, v: Array, near: Array | None = None) -> Array:
        """The feasible α nearest to v: clip(v + t, 0, C), with the t that gives the right sums."""
        C, v = self.C, self.centred(v).clip(-self.C, self.C)  # now t is in [0, C], whatever v was
        low, high, t = (np.full(len(self.sizes), x) for x in (0.0, C, C))
        if near is not None:  # a feasible guess at the answer
            t = ((self.total - self.sums(v * (near > 0))) / self.sums(near > 0)).clip(0, C)
        for _ in range(100):  # Newton's method on t, or bisection where that leaves the bracket
            alpha = (v + t.repeat(self.sizes)).clip(0, C)
            excess = self.sums(alpha) - self.total
            low, high = np.where(excess > 0, low, t), np.where(excess > 0, t, high)
            done = (np.abs(excess) < 1e-14 * self.total) | (low == high)
            if done.all():
                break
            newton = t - excess / self.sums((alpha > 0) & (alpha < C)).clip(min=1)
            inside = (low < newton) & (newton < high)
            t = np.where(done, t, np.where(inside, newton, (low + high) / 2))
        return alpha


def solve_dual(
    K: Tensor | ArrayLike, f: Tensor | ArrayLike, C: float, solver: str = "auto"
) -> DualSolution:
    """Solve Eq. 7 in float64, by CVXOPT or scipy ("auto" tries them in that order).

    An answer is returned only if its gap certifies it. Otherwise, and unless nC ≥ 1 and K is
    symmetric and positive semidefinite up to rounding, this raises ValueError.
    """
    device = next((x.device for x in (f, K) if isinstance(x, Tensor)), torch.device("cpu"))
    K, f = _to_host(K, "K"), _to_host(f, "f")
    fits = f.ndim == 1 and len(f) and K.shape == (len(f), len(f))
    _require(fits, f"K must be [n, n] and f [n] with n >= 1, not {K.shape} and {f.shape}")
    feasible = _Feasible(C, [len(f)])
    alpha, solver = _solve_qp(K, f, feasible, solver)
    return DualSolution(
        alpha=torch.from_numpy(alpha).to(device),
        f=torch.from_numpy(f).to(device),
        rho=-float(feasible.pivots(f - K @ alpha)[0]),  # Eq. 12, its sign corrected: ∇f_j·Δ − f_j
        gap=feasible.gap(alpha, feasible.centred(f) - K @ alpha),
        solver=solver,
        step_norm=math.sqrt(max(float(alpha @ K @ alpha), 0)),
    )


def _to_host(x: Tensor | ArrayLike, name: str) -> Array:
    array = np.array(x.detach().double().cpu().numpy() if isinstance(x, Tensor) else x, np.float64)
    if not np.isfinite(array).all():
        raise _NotFinite(f"{name} is not finite: it holds NaN or infinity; check what produced it")
    return array


def _solve_qp(K: Array, f: Array, feasible: _Feasible, solver: str = "auto") -> tuple[Array, str]:
    """The α of the first solver whose answer is certified, and that solver's name."""
    solvers, failures = {"cvxopt": _solve_cvxopt, "scipy": _solve_scipy}, []
    _require(solver in ("auto", *solvers), f"unknown solver {solver!r}; use auto, cvxopt or scipy")
    K, f = _rescale(K, feasible.centred(f))
    for name in solvers if solver == "auto" else [solver]:
        try:
            alpha = _polish(solvers[name](K, f, feasible), K, f, feasible)
            gap = feasible.gap(alpha, f - K @ alpha)
            _require(gap <= 1e-8, f"a relative gap of {gap:.1e} remains")
            return alpha, name
        except Exception as error:  # however a solver fails, the next may succeed
            failures.append(f"{name}: {error}")
    raise ValueError(f"no certified solution of the dual ({'; '.join(failures)}); try solver=auto")


def _rescale(K: Array, f: Array) -> tuple[Array, Array]:
    """An equivalent problem with |K| ≤ 1 and |f| ≤ 4, since the solvers' tolerances are absolute.

    A factor common to K and f changes nothing. Nor does the clip: |Kα| ≤ 1, so a centred f beyond
    ±2 has its α on a bound. Without it a wide f would drown K.
    """
    scale = np.abs(K).max()
    if scale == 0:
        return K, np.sign(f)
    K = K / scale
    _require(np.abs(K - K.T).max() <= 1e-4, "K is not symmetric; pass a Gram matrix")
    values, vectors = np.linalg.eigh((K + K.T) / 2)
    _require(values[0] >= -1e-5 * values[-1], "K is not positive semidefinite; pass a Gram matrix")
    return (vectors * values.clip(min=0)) @ vectors.T, f.clip(-4 * scale, 4 * scale) / scale


def _solve_cvxopt(K: Array, f: Array, feasible: _Feasible) -> Array:
    from cvxopt import matrix, solvers, spmatrix  # here, so that scipy can stand in without it

    n, G = len(f), len(feasible.sizes)
    box = spmatrix([-1.0] * n + [1.0] * n, range(2 * n), [*range(n)] * 2)
    bounds = matrix([0.0] * n + [feasible.C] * n)
    sums, totals = matrix(np.eye(G)[:, feasible.group]), matrix(1 / G, (G, 1))
    options = {"show_progress": False, "abstol": 1e-12, "reltol": 1e-12, "feastol": 1e-10}
    answer = solvers.qp(matrix(K), matrix(-f), box, bounds, sums, totals, options=options)
    _require(answer["status"] == "optimal", f"status {answer['status']}")
    return np.array(answer["x"]).ravel()


def _solve_scipy(K: Array, f: Array, feasible: _Feasible) -> Array:
    G = len(feasible.sizes)
    return scipy.optimize.minimize(
        lambda alpha: (0.5 * alpha @ K @ alpha - alpha @ f, K @ alpha - f),
        feasible.project(0 * f),
        jac=True,
        method="SLSQP",
        bounds=[(0, feasible.C)] * len(f),
        constraints=scipy.optimize.LinearConstraint(np.eye(G)[:, feasible.group], 1 / G, 1 / G),
        options={"ftol": 1e-16, "maxiter": 2000},
    ).x


def _polish(alpha: Array, K: Array, f: Array, feasible: _Feasible) -> Array:
    """Make a solver's answer feasible, and exact if it shows which α are on their bounds."""
    alpha = feasible.project(alpha)
    exact = feasible.project(alpha + f - K @ alpha)  # a gradient step lands on the active bounds
    if (free := (exact > 0) & (exact < feasible.C)).any():  # on the rest, f − Kα must be constant
        together = feasible.group[free] == feasible.group[free, None]
        centring = np.eye(free.sum()) - together / together.sum(0)
        system = centring @ K[np.ix_(free, free)] @ centring
        move = np.linalg.lstsq(system, centring @ (f - K @ exact)[free], 1e-12)[0]
        exact[free] = (exact[free] + centring @ move).clip(0, feasible.C)
    if np.abs(feasible.sums(exact) - feasible.total).max() > 1e-13:
        return alpha
    return min(exact, alpha, key=lambda a: feasible.gap(a, f - K @ a))


# Algorithm 1: sequential convex programming (SCP) -------------------------------------------------


def scp_step(f: Tensor, weights: Sequence[Tensor], C: float) -> DualSolution:
    """One step of Algorithm 1, for the values f of a batch's triplets. `--exact` takes this way.

    Its α makes `f.backward(alpha)` the Δ = Σ α_i ∇f_i of Eq. 8, and the optimiser then moves the
    weights by ω ← ω − ηΔ. Repeated over batches, that is the whole algorithm.
    """
    J = _jacobian(f, weights)  # Eq. 5: linearise each triplet's f
    K = _gram(J)  # Eq. 13: the neural tangent kernel
    return solve_dual(K, f, C)  # Eq. 7: the one-class SVM


# ==================================================================================================
# PART II. BEYOND THE PAPER
# ==================================================================================================

# A family of SVMs ---------------------------------------------------------------------------------
#
#     max α·f − ½η αᵀKα − ½λ‖α‖²   subject to 0 ≤ α ≤ C, and each of G groups of α sums to 1/G
#
# with λ = ridge × n, and one group or one for each anchor. Eq. 7 is η = 1, λ = 0 and one group.


@dataclass(frozen=True)
class _Dual:
    """One member of the family, all but its kernel."""

    f: Array
    feasible: _Feasible
    eta: float
    lam: float

    def best_response(self, r: Array) -> Array:
        """The feasible β that maximises h(β) = β·r − ½λ‖β‖². At r = f it solves the η = 0 dual."""
        r = self.feasible.centred(r)
        return self.feasible.project(r / self.lam if self.lam else np.sign(r))

    def certify(self, alpha: Array, K_alpha: Array, solver: str) -> DualSolution:
        """With r = f − ηKα, the gap is max h − h(α), and η‖Δ − Δ*‖² ≤ gap."""
        r = self.feasible.centred(self.feasible.centred(self.f) - self.eta * K_alpha)
        beta = self.best_response(r)
        slopes = self.f - self.eta * K_alpha - self.lam * beta
        return DualSolution(
            alpha=torch.from_numpy(alpha),
            f=torch.from_numpy(self.f),
            rho=-float(self.feasible.pivots(slopes).mean()),
            gap=max(float((beta - alpha) @ (r - self.lam * (beta + alpha) / 2)), 0.0),
            solver=solver,
            step_norm=math.sqrt(max(float(alpha @ K_alpha), 0)) if self.eta else math.nan,
        )

    def solve_exactly(self, f: Tensor, weights: Sequence[Tensor]) -> DualSolution:
        if (self.eta, self.lam, self.feasible.total) == (1, 0, 1):
            return scp_step(f, weights, self.feasible.C)
        K = _to_host(_gram(_jacobian(f, weights)), "K")
        alpha, solver = _solve_qp(self.eta * K + self.lam * np.eye(len(K)), self.f, self.feasible)
        return self.certify(alpha, K @ alpha, solver)


def _sparsemax(t: _Terms) -> tuple[Tensor, Tensor, Tensor]:
    """(μ, x, θ): each anchor's β = max(x − θ, 0) sums to 1, with x = (f − max f)/μ and μ = λ/G.

    This β is G times the family's α at η = 0, with a group for each anchor and no cap.
    """
    f, place = t.f.double(), torch.arange(len(t.f), device=t.f.device)
    G = t.over_anchors(torch.ones_like(f)).round().clamp(min=1)
    mu = (t.ridge * len(f) / G).clamp(min=1e-100)
    x = ((f - t.max(f)) / mu).clamp(min=-2)  # β is 0 below −1, and the clamp keeps sums accurate
    order = x.detach().argsort(descending=True)
    order = order[t.group[order].argsort(stable=True)]  # by anchor, and then by falling x
    ranked, first = x.detach()[order], t.group[order]
    running = ranked.cumsum(0)
    kept = (place - first + 1) * ranked > running - (running - ranked)[first] - 1
    support = torch.zeros_like(f).scatter(0, order, kept.double())
    return mu, x, (t.sum(x.detach() * support) - 1) / t.sum(support)


def _sparsemax_loss(t: _Terms) -> Tensor:
    """Σ_anchors max over the simplex of β·f − ½μ‖β‖², as the value of that problem's dual."""
    mu, x, theta = _sparsemax(t)
    slack = (x - theta).relu().square().sum()
    return (t.over_anchors(t.max(t.f) + mu * theta) + 0.5 * mu * slack).to(t.f.dtype)


def _sparsemax_alpha(t: _Terms) -> Tensor:
    _, x, theta = _sparsemax(t)
    return (x - theta).relu().to(t.f.dtype)


_TABLE["sparsemax"] = _Row(_sparsemax_loss, _sparsemax_alpha)


# The dual from products with K --------------------------------------------------------------------

MAX_PRODUCTS = 200
Operator = Callable[[Array], Array]


def _solve_matrix_free(dual: _Dual, K: Operator, M: Operator, tol: float) -> DualSolution:
    """The dual from a few products with K, given a cheap guess M at K.

    Each round learns K on the span of the iterates so far, corrects M to agree with it there,
    and solves that model's dual for the next α. Only the true K enters the certificate.
    """
    alpha = dual.feasible.project(0 * dual.f)
    if dual.lam:  # then the guess's own solution is cheap, and a better start than a uniform α
        alpha = _ascend(dual, M, alpha, 0.03 * dual.certify(alpha, M(alpha), "").gap)
    S = KS = MS = np.empty((0, len(alpha)))  # rows: an orthonormal basis of the iterates; images
    tried: list[DualSolution] = []
    goal = math.inf
    for _ in range(MAX_PRODUCTS):
        s = alpha - (S @ alpha) @ S
        s -= (S @ s) @ S  # twice, for rounding
        if (length := np.linalg.norm(s)) > 1e-12:
            s /= length
            S, KS, MS = np.vstack([S, s]), np.vstack([KS, K(s)]), np.vstack([MS, M(s)])
        new = dual.certify(alpha, (S @ alpha) @ KS, "matrix-free")
        wanted = dual.eta * (tol * new.step_norm) ** 2
        if new.gap <= wanted:
            return replace(new, products=len(S))
        tried.append(new)
        model = _bfgs_model(M, S, KS, MS)
        # But for rounding, the model has the same gap here. Once most of the gap is rounding, or
        # there is nothing new to learn and no progress, more products cannot help.
        rounded = dual.certify(alpha, model(alpha), "").gap < 0.3 * new.gap
        if rounded or (length <= 1e-12 and new.gap > 10 * goal):
            break
        goal = 0.03 * new.gap
        alpha = _ascend(dual, model, alpha, goal)
    warnings.warn("the SVM step stopped short of tol; its gap bounds the error", stacklevel=4)
    return replace(min(tried, key=lambda solution: solution.gap), products=len(S))


def _output_kernel(z: Tensor, triplets: Tensor) -> Operator:
    """Products with the K of a network whose parameters are its embeddings, plus a small ridge.

    Its time and memory follow the number of triplets.
    """
    used, index = triplets.unique(return_inverse=True)
    x, rows = _to_host(z.detach()[used.to(z.device)], "z"), index.cpu().numpy()
    (m, d), (a, p, n) = x.shape, rows.T
    on_sphere = np.allclose((x * x).sum(1), 1, atol=0.02)  # unit vectors move only along it
    floor = 1e-3 * x.var(0).sum() or 1.0
    if m * m > 32 * len(rows):  # few triplets for their views: ∂f/∂z as a sparse matrix
        blocks = x[rows[:, [2, 1, 0]]] - x[rows[:, [1, 0, 2]]]  # [n, 3, d]
        if on_sphere:
            blocks -= (blocks * x[rows]).sum(2, keepdims=True) * x[rows]
        parts = blocks.reshape(-1, 1, d), rows.ravel(), np.arange(0, rows.size + 1, 3)
        A = scipy.sparse.bsr_array(parts, (len(rows), m * d))
        A_T = A.T
        return lambda v: A @ (A_T @ v) + floor * v
    ap, an, gram = a * m + p, a * m + n, x @ x.T

    def M(v: Array) -> Array:
        W = (np.bincount(ap, v, m * m) - np.bincount(an, v, m * m)).reshape(m, m)
        W = W + W.T  # v·f = ¼ Σ W_ij ‖z_i − z_j‖², whose gradient is ż = (diag(W1) − W) z
        W_gram = W @ gram if m <= 2 * d else W @ x @ x.T
        E = W.sum(1)[:, None] * gram - W_gram  # ż_i · z_j
        if on_sphere:
            E -= E.diagonal()[:, None] * gram
        half = (E.diagonal() - E - E.T).ravel()  # the rate of ½‖z_i − z_j‖² − ½‖z_i‖²
        return half[ap] - half[an] + floor * v

    return M


def _bfgs_model(M: Operator, S: Array, KS: Array, MS: Array) -> Operator:
    """Block BFGS: σM, corrected to equal K on the span of the rows of S."""

    def factor(AS: Array) -> Array:  # U with UᵀU = AS (SᵀAS)⁺ SᵀA
        values, vectors = np.linalg.eigh((S @ AS.T + AS @ S.T) / 2)
        keep = values > 1e-10 * np.abs(values).max()
        return (vectors[:, keep] / np.sqrt(values[keep])).T @ AS

    sigma = max(float(np.median((S * KS).sum(1) / (S * MS).sum(1))), 0.0)
    U, V = factor(KS), factor(MS)
    return lambda v: sigma * (M(v) - (V @ v) @ V) + (U @ v) @ U


def _ascend(dual: _Dual, K: Operator, alpha: Array, goal: float) -> Array:
    """The dual with kernel K, to a gap of `goal`: accelerated projected gradient with restarts."""
    feasible, f = dual.feasible, dual.feasible.centred(dual.f)

    def gradient(alpha: Array) -> Array:
        return f - dual.eta * K(alpha) - dual.lam * alpha

    r = gradient(alpha)
    ahead, r_ahead, age, step = alpha, r, 0, feasible.C / (np.ptp(r) or 1.0)
    for _ in range(1000):
        new = feasible.project(ahead + step * r_ahead, near=alpha)
        r_new, move = gradient(new), new - ahead
        if dual.lam:  # the slope that the constraints do not absorb bounds the gap more cheaply
            slope = r_new - r_ahead + move / step
            gap = float(slope @ slope) / (2 * dual.lam)
        else:
            gap = feasible.gap(new, r_new)
        if gap <= goal or np.abs(move).max() < 1e-15:
            return new
        if step * move @ (r_ahead - r_new) > move @ move:  # too long for the curvature
            step /= 2
            continue
        age = age + 1 if move @ (new - alpha) > 0 else 0
        momentum = age / (age + 3)
        ahead, r_ahead = new + momentum * (new - alpha), r_new + momentum * (r_new - r)
        alpha, r, step = new, r_new, 1.1 * step
    return alpha


# Products with K, for any model -------------------------------------------------------------------


class _NoForwardMode(Exception):
    """The model cannot give products with K, so its per-triplet gradients are needed."""


class _Snapshot:
    """A model's parameters, buffers and attributes, so that a pass can run and leave no trace."""

    BOOKKEEPING = frozenset(vars(nn.Module()))

    def __init__(self, model: nn.Module, may_change: Callable[[Tensor], bool]) -> None:
        self.modules = list(model.modules())
        self.stores: list[Any] = [
            s for m in self.modules for s in (m._parameters, m._buffers, vars(m))
        ]
        self.contents = self.copied(self.read(), {})
        self.tensors = {t for held in self.contents for t in held.values() if isinstance(t, Tensor)}
        usable = (t for t in self.tensors if not (nn.parameter.is_lazy(t) or t.is_inference()))
        self.versions = {t: t._version for t in usable if may_change(t)}
        self.copies = {t: t.detach().clone() for t in self.versions}

    def read(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in s.items() if k not in self.BOOKKEEPING} for s in self.stores]

    def write(self, contents: list[dict[str, Any]]) -> None:
        for store, held in zip(self.stores, contents, strict=True):
            for name in set(store.keys()) - held.keys() - self.BOOKKEEPING:
                del store[name]
            for name, value in held.items():
                store[name] = value

    @staticmethod
    def copied(contents: list[dict[str, Any]], stand_ins: dict[Tensor, Tensor]) -> list[Any]:
        def lend(x: Any) -> Any:
            x = copy.copy(x) if type(x) in (list, dict, set, deque) else x
            return stand_ins.get(x, x) if isinstance(x, Tensor) else x

        return [{name: lend(value) for name, value in held.items()} for held in contents]

    def forget_unchanged(self) -> None:
        """Keep only the copies of tensors that were written to, be it through `.data`."""
        for t, first in list(self.copies.items()):
            if t._version == self.versions[t] and t.layout == torch.strided and t.equal(first):
                del self.copies[t]

    @contextlib.contextmanager
    def lent(self, tangents: Iterable[tuple[Tensor, Tensor]] = ()) -> Iterator[None]:
        """Lend the model a copy of this state, in which some weights may carry tangents."""
        stand_ins, own = {t: first.clone() for t, first in self.copies.items()}, self.read()
        with warnings.catch_warnings(action="ignore"):  # torch's set-up warns of its own JIT
            for w, tangent in tangents:
                stand_ins[w] = forward_ad.make_dual(stand_ins.get(w, w.detach()), tangent)
        try:
            self.write(self.copied(self.contents, stand_ins))
            for m in self.modules:  # a pass that does not count must not involve the other ranks
                if isinstance(m, nn.parallel.DistributedDataParallel):
                    vars(m).update(forward=m.module, _static_graph_delay_allreduce_enqueued=True)
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.write(own)


def _untouched(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For passes that must not count. Backward ones too, as checkpointing runs layers again."""
    return _Snapshot(model, lambda t: not t.requires_grad).lent()


def _graph_leaves(model: nn.Module, f: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from f would write. All must be visible."""
    weights = [w for w in model.parameters() if w.requires_grad]
    _require(weights, "the model has no trainable parameters; unfreeze some")
    _require(f.requires_grad, "the model's output does not depend on its parameters")
    nodes: dict[Any, None] = {}
    stack = [f.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes[node] = None
            stack += [parent for parent, _ in node.next_functions]
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    if any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes):
        grads = [w.grad for w in weights]  # such a node may run a backward pass of its own
        try:
            model.zero_grad()
            with _untouched(model), torch.autocast(f.device.type, enabled=False):
                torch.autograd.grad(f.sum(), leaves, retain_graph=True, allow_unused=True)
            _require(all(w.grad is None for w in weights), "it wrote .grad")
        except (RuntimeError, ValueError) as error:
            if _out_of_memory(error):
                raise
            cause = "a layer's backward pass hides its gradients, or cannot be repeated"
            raise ValueError(f"{cause}; to checkpoint, pass use_reentrant=False") from error
        finally:
            for w, grad in zip(weights, grads, strict=True):
                w.grad = grad
    return leaves


def _out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


class _Linearisation:
    """The one forward pass that counts, and products with K = JJᵀ at it.

    A product replays that pass from the state, inputs and random numbers that it started with.
    """

    def __init__(self, model: nn.Module, embed: Callable[[Any], Tensor], views: Any) -> None:
        coupled = any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules())
        _require(
            not (coupled and torch.distributed.is_initialized()),
            "SyncBatchNorm couples the ranks, but each solves its own dual; use BatchNorm",
        )
        self.model, self.embed, self.inputs = model, embed, set(map(id, tree_leaves(views)))
        self.before = _Snapshot(model, lambda t: True)
        with contextlib.suppress(Exception), _ForwardRules():  # with no copy, the replay will fail
            self.views = copy.deepcopy(views)  # the model may write to its input
        self.gpus = list({w.device for w in model.parameters() if w.is_cuda})
        self.random = torch.get_rng_state(), [torch.cuda.get_rng_state(g) for g in self.gpus]
        self.first = _ForwardRules()
        # Neither fused attention nor a compiled graph has a forward mode.
        with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"), self.first:
            self.z = embed(views)
        self.before.forget_unchanged()
        self.after = _Snapshot(model, lambda t: t in self.before.copies and not t.requires_grad)

    def weights(self, f: Tensor) -> list[Tensor]:
        """ω: all that the step would train, be it the model's or not, but no mere input."""
        passing = self.inputs | self.first.made
        leaves = _graph_leaves(self.model, f)
        found = [t for t in leaves if isinstance(t, nn.Parameter) or id(t) not in passing]
        _require(found, "the model's output does not depend on its parameters")
        place: dict[Tensor, int] = {w: i for i, w in enumerate(self.model.parameters())}
        return sorted(found, key=lambda w: place.get(w, len(place)))

    def kernel(self, f: Tensor, triplets: Tensor, weights: list[Tensor]) -> Operator:
        """v -> Kv = J(Jᵀv), by a backward pass and a forward-mode replay."""
        if not self.before.tensors.issuperset(weights):
            raise _NoForwardMode("it trains a tensor that the model did not hold")

        def K(on_host: Array) -> Array:
            v = torch.from_numpy(on_host).to(f)
            with torch.autocast(f.device.type, enabled=False), self.after.lent():
                dz, *step = torch.autograd.grad(
                    f, [self.z, *weights], v, retain_graph=True, materialize_grads=True
                )
            step = [g.to_dense() for g in step]
            norm = torch.nn.utils.get_total_norm(step).double()
            unit = torch.exp2(torch.frexp(norm).exponent.double())  # keeps float16 in range
            step = [g / unit for g in step]
            z, z_dot, f_dot = self.replay(zip(weights, step, strict=True), triplets)
            # The replay must be the same function, with the same derivative: v·Kv = ‖Jᵀv‖². A model
            # that draws from NumPy, say, or reuses its weights under no_grad, would give a wrong K.
            rounding, Kv = 1e-5 if f.dtype == torch.float64 else 0.02, unit * f_dot.double()
            size = unit * dz.double().norm() * z_dot.double().norm()
            same = (z - self.z.detach()).double().norm() <= rounding * z.double().norm()
            if not same & (((v * Kv).sum() - norm**2).abs() <= rounding * size) & size.isfinite():
                raise _NoForwardMode("a second forward pass does not agree with the first")
            return _to_host(Kv, "K")

        return K

    def replay(self, tangents: Iterable[Any], triplets: Tensor) -> tuple[Tensor, ...]:
        """z, and the rates of z and of f as each weight moves along its tangent."""
        rules = _ForwardRules(self.first)
        with torch.random.fork_rng(self.gpus), torch.no_grad(), forward_ad.dual_level():
            torch.set_rng_state(self.random[0])
            for gpu, state in zip(self.gpus, self.random[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            try:
                with self.before.lent(tangents), sdpa_kernel(SDPBackend.MATH), rules:
                    z = self.embed(copy.deepcopy(self.views))
                f_dot = _tangent(triplet_values(z, triplets))
            except Exception as error:  # most often a layer with no forward-mode rule
                cause = _NoForwardMode(str(error).partition("\n")[0])
                raise error if _out_of_memory(error) else cause from error
            z, z_dot = forward_ad.unpack_dual(z)
        if f_dot is None or z_dot is None:
            raise _NoForwardMode("its output carries no forward-mode derivative")
        return z, z_dot, f_dot


class _ForwardRules(TorchFunctionMode):
    """Quicker forward-mode rules for two layers. All others use torch's own.

    In the first pass it only records each convolution, whose tensors autograd mostly keeps anyway.
    """

    def __init__(self, first: "_ForwardRules | None" = None) -> None:
        self.recorded: list[tuple[Tensor, Tensor, tuple[int, int]]] = []
        self.made: set[int] = set()  # tensors born in the pass, which no optimiser can be training
        self.replay = first and iter(first.recorded)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and len(args) == 7:  # as nn.Conv2d calls it
            result = self.convolution(*args)
        elif func is F.batch_norm and self.replay and kwargs["training"]:
            result = self.batch_norm(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        elif func is Tensor.__deepcopy__:  # which would copy the whole data set behind a slice
            result = args[0].detach().clone()
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (kwargs.get("requires_grad") or not result.requires_grad):
            self.made.add(id(result))
        return result

    def convolution(self, x: Tensor, w: Tensor, b: Tensor | None, *shape: Any) -> Tensor:
        """Reuse the first pass's output, so that a replay takes two convolutions and not three."""
        if not self.replay:
            y = F.conv2d(x, w, b, *shape)
            self.recorded.append((x.detach(), y.detach(), (x._version, y._version)))
            return y
        first_x, y, versions = next(self.replay)
        x_dot, w_dot, b_dot = map(_tangent, (x, w, b))
        if w_dot is None or versions != (first_x._version, y._version):  # frozen, or overwritten
            return F.conv2d(x, w, b, *shape)
        y_dot = F.conv2d(first_x, w_dot, b_dot, *shape)
        if x_dot is not None:
            y_dot += F.conv2d(x_dot, forward_ad.unpack_dual(w).primal, None, *shape)
        return forward_ad.make_dual(y, y_dot)

    def batch_norm(self, x: Tensor, w: Tensor | None, b: Tensor | None, eps: float) -> Tensor:
        """BatchNorm's Jacobian in x is symmetric, so its fused backward is its forward rule too."""
        x_dot, w_dot, b_dot = map(_tangent, (x, w, b))
        if x_dot is None or w_dot is None or b_dot is None:
            return torch.native_batch_norm(x, w, b, None, None, True, 0, eps)[0]
        x, w, b = (forward_ad.unpack_dual(t).primal for t in (x, w, b))
        y, mean, inverse_std = torch.native_batch_norm(x, w, b, None, None, True, 0, eps)
        y_dot, _, _ = torch.ops.aten.native_batch_norm_backward(
            x_dot, x, w, None, None, mean, inverse_std, True, eps, [True, False, False]
        )
        slope, channels = w_dot * inverse_std, (-1, *[1] * (x.ndim - 2))
        y_dot.addcmul_(x, slope.view(channels)).add_((b_dot - mean * slope).view(channels))
        return forward_ad.make_dual(y, y_dot)


def _tangent(x: Tensor | None) -> Tensor | None:
    return None if x is None else forward_ad.unpack_dual(x).tangent


# The SVM step as a loss ---------------------------------------------------------------------------


def svm_loss(
    model: nn.Module,
    views: Any,
    triplets: Triplets | Callable[[Tensor], Triplets],
    C: float,
    *,
    eta: float = 1.0,
    ridge: float = 0.0,
    per_anchor: bool = False,
    forward: Callable[[Any, Any], Tensor] | None = None,
    exact: bool = False,
    tol: float = 0.1,
) -> tuple[Tensor, DualSolution]:
    """The dual's value, as a scalar whose gradient is the Δ of Eq. 8; and the dual's solution.

    `model(views)`, or `forward(model, views)`, gives the embeddings [m, d]. `triplets` are rows, a
    miner's tuple, or a function that mines either from the detached embeddings; for mined ones, C
    is raised as far as feasibility needs. The dual is solved from products with K until
    ‖Δ − Δ*‖ ≤ tol × ‖Δ‖ is certain, or, if `exact`, from per-triplet gradients. Where gradients
    are off there is no K, and the value is that of eta = 0.
    """
    _require(0 < tol < math.inf, f"tol is {tol}, but must be positive")
    _require(C > 0, f"C is {C}, which is infeasible; it must be positive")
    for name, value in (("eta", eta), ("ridge", ridge)):
        _require(0 <= value < math.inf, f"{name} is {value}, but must be finite and not negative")
    mined = callable(triplets) or _is_columns(triplets)
    if not callable(triplets):  # so that a refusal comes before the model is touched
        rows, order, feasible = _grouped(_as_rows(triplets), C, per_anchor, mined)
    eta = eta if torch.is_grad_enabled() else 0.0
    embed = partial(forward, model) if forward else model
    linearised = _Linearisation(model, embed, views) if eta else None
    z = linearised.z if linearised else embed(views)
    _require(
        isinstance(z, Tensor) and z.ndim == 2,
        "the embeddings must be one tensor [m, d]; say how to get them with forward=",
    )
    if callable(triplets):
        found = _as_rows(triplets(z.detach()), mined=True)
        rows, order, feasible = _grouped(found, C, per_anchor, mined)
    if not len(rows):
        f = triplet_values(z, tuple(rows.T))
        return f.sum(), DualSolution(f.detach(), f.detach(), math.nan, 0.0, "closed-form", 0.0)

    rows = rows.to(z.device)
    f = triplet_values(z, rows)
    dual = _Dual(_to_host(f, "f"), feasible, eta, ridge * len(f))
    if linearised:
        solution = _solve(dual, linearised, f, rows, exact, tol)
    else:
        solution = replace(dual.certify(dual.best_response(dual.f), dual.f, "closed-form"), gap=0.0)
    penalty = dual.lam * float(solution.alpha.square().sum())
    penalty += eta * solution.step_norm**2 if eta else 0.0
    alpha, back = solution.alpha.to(f), order.argsort().to(f.device)
    loss = (alpha * f).sum() - 0.5 * penalty  # α and K are constants, so its gradient is Σ α_i ∇f_i
    return loss, replace(solution, alpha=alpha[back], f=f.detach()[back])


def _grouped(rows: Tensor, C: float, per_anchor: bool, mined: bool) -> tuple[Tensor, Tensor, Any]:
    """The rows with each group's together, the order that does that, and the constraints on α."""
    groups, order = (rows[:, 0].cpu() * bool(per_anchor)).sort(stable=True)
    sizes = groups.unique_consecutive(return_counts=True)[1].numpy()
    if not len(sizes):
        return rows, order, None
    least = 1 / (len(sizes) * sizes.min())
    return rows[order], order, _Feasible(max(C, least) if mined else C, sizes)


def _solve(
    dual: _Dual, linearised: _Linearisation, f: Tensor, rows: Tensor, exact: bool, tol: float
) -> DualSolution:
    weights = linearised.weights(f)
    if not exact:
        try:
            K, M = linearised.kernel(f, rows, weights), _output_kernel(linearised.z, rows)
            return _solve_matrix_free(dual, K, M, tol)
        except _NoForwardMode as cause:
            warnings.warn(f"using exact gradients for this model: {cause}", stacklevel=3)
    with linearised.after.lent():
        return dual.solve_exactly(f, weights)


def svm_backward(
    model: nn.Module, views: Any, triplets: Any, C: float, *, scale: float = 1.0, **options: Any
) -> DualSolution:
    """`svm_loss` with its options, and then the backward pass: add scale × Δ to `.grad`."""
    _require(math.isfinite(scale), f"scale is {scale}, but must be finite")
    with torch.enable_grad():
        loss, solution = svm_loss(model, views, triplets, C, **options)
        _require(loss.requires_grad, "the model's output has no gradient; is the model frozen?")
        with torch.autocast(loss.device.type, enabled=False):
            (scale * loss).backward()
    return solution


# ==================================================================================================
# PART III. THE EXPERIMENT
# ==================================================================================================

# Settings (Section 4.2) ---------------------------------------------------------------------------

PathLike = str | os.PathLike[str]
LOSSES = tuple(_TABLE)
SVMS = ("svm", "anchor-svm")
METHODS = (*SVMS, *LOSSES, "uniform", "hardest", "none")
CHANNELS = {  # mean and standard deviation of red, green and blue
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "stl10": ((0.4406, 0.4273, 0.3858), (0.2312, 0.2265, 0.2237)),
    "shapes": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    "custom": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
}
QUICK = {
    "epochs": 2,
    "batch_size": 16,
    "width": 8,
    "stem_stride": 2,
    "lr": 0.02,
    "schedule": "cosine",
    "probe": "cached",
}
PAPER_DUAL = {"eta": 1.0, "ridge": 0.0}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "infonce": {"lr": 0.5, "schedule": "cosine"},
    "sparsemax": {"lr": 0.4, "schedule": "cosine", "ridge": 0.0125},
    "anchor-svm": {"lr": 0.4, "schedule": "cosine", "ridge": 0.0125, "eta": 0.3, "triplets": "all"},
}
QUICK_RATES = {"sparsemax": 0.3, "anchor-svm": 0.3}  # of 0.03, 0.1, 0.3 and 1, on held-out shapes


def _flag(default: Any, text: str, valid: str | tuple[str, ...] = "") -> Any:
    """A field of Config. `valid` lists its choices, or gives its range as in "(0, 1]"."""
    return field(default=default, metadata={"help": text, "valid": valid})


def _within(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    closed = (interval[0] == "[" and value == low) or (interval[-1] == "]" and value == high)
    return low < value < high or closed


@dataclass(kw_only=True)
class Config:
    """A run's settings, and the command line's flags. The defaults are the paper's protocol.

    A default that depends on other fields is filled in, and all are checked, on construction.
    """

    method: str = _flag("svm", "anchor-svm and sparsemax are ours, not the paper's", METHODS)
    triplets: int | str = _flag(None, "N or all (default: all; 100 for svm and the controls)")
    dataset: str = _flag(None, "protocol (default: cifar10; custom with --data)", tuple(CHANNELS))
    data: PathLike | None = _flag(None, "a folder or archive of images (default: download them)")
    size: int = _flag(None, "side of a view in pixels (default: 32; 64 for stl10)", "[8, 1024]")
    fraction: float = _flag(None, "share to pretrain on (default: 1; 0.25 for cifar10)", "(0, 1]")
    holdout: float = _flag(0.0, "share of training images held out for validation", "[0, 1)")
    strength: float = _flag(1.0, "strength of the augmentations; 0 turns them off", "[0, 2.5]")
    width: int = _flag(None, "channels of the ResNet's first stage (default: 64)", "[1, inf)")
    stem_stride: int = _flag(None, "stride of the first convolution (default: 1)", "[1, inf)")
    centre: bool = _flag(False, "subtract the batch mean before normalising; not in the paper")
    epochs: int = _flag(None, "pretraining epochs (default: 50)", "[1, inf)")
    batch_size: int = _flag(None, "images per batch, two views of each (default: 64)", "[2, inf)")
    lr: float = _flag(None, "learning rate (default: 0.0075; 0.5 infonce; 0.4 ours)", "[0, inf)")
    schedule: str = _flag(None, "default: cosine for infonce and ours", ("fixed", "cosine"))
    momentum: float = _flag(0.9, "SGD momentum", "[0, 1)")
    weight_decay: float = _flag(1e-4, "SGD weight decay", "[0, inf)")
    C: float = _flag(0.15, "cap on each alpha, for the SVMs and hardest; 1 is no cap", "(0, inf)")
    eta: float = _flag(None, "weight of the kernel (default: 1; 0.3 for anchor-svm)", "[0, inf)")
    ridge: float = _flag(None, "mean slack (default: 0; 0.0125 for ours)", "[0, inf)")
    exact: bool = _flag(False, "solve the SVM the paper's way: per-triplet gradients and CVXOPT")
    tol: float = _flag(0.1, "bound on the fast SVM step's relative error", "(0, inf)")
    tau: float = _flag(0.07, "temperature of infonce, dcl and soft-triplet", "(0, inf)")
    eps: float = _flag(None, "Table 1's (default: 1 for infonce; 0.2 as a margin)", "[0, inf)")
    c: float = _flag(4.0, "slope of modified-triplet's sigmoid", "(0, inf)")
    probe: str = _flag(None, "cached is faster (default: the paper's)", ("augmented", "cached"))
    probe_epochs: int = _flag(50, "epochs of the linear probe", "[1, inf)")
    bfloat16: bool = _flag(False, "pretrain under bfloat16 autocast")
    seed: int = _flag(0, "seed of the weights, views and triplets", "[0, 4294967295]")
    device: str = _flag("auto", "cpu, cuda or cuda:N; auto takes CUDA where there is one")
    out: PathLike | None = _flag(None, "the run's folder (default: under runs/, by its settings)")
    quick: bool = _flag(False, "small defaults: " + ", ".join(f"{k} {v}" for k, v in QUICK.items()))

    def __post_init__(self) -> None:
        if self.dataset is None:
            self.dataset = "custom" if self.data else "shapes" if self.quick else "cifar10"
        defaults: dict[str, Any] = {
            "triplets": "all" if self.method in LOSSES else 20 if self.quick else 100,
            "size": 64 if self.dataset == "stl10" else 32,
            "fraction": 0.25 if self.dataset == "cifar10" else 1.0,
            "width": 64,
            "stem_stride": 1,
            "epochs": 50,
            "batch_size": 64,
            "lr": 0.0075,
            "schedule": "fixed",
            "eps": DEFAULT_EPS.get(self.method, 0.0),
            "probe": "augmented",
        }
        defaults |= PAPER_DUAL | METHOD_DEFAULTS.get(self.method, {})
        if self.quick:
            defaults |= QUICK | {"lr": QUICK_RATES.get(self.method, QUICK["lr"])}
        for f in fields(self):
            value, valid = getattr(self, f.name), f.metadata["valid"]
            value = defaults.get(f.name, f.default) if value is None else value
            must = f"--{f.name.replace('_', '-')} is {value!r}, but must be"
            if isinstance(valid, tuple):
                _require(value in valid, f"{must} one of {', '.join(valid)}")
            elif valid:
                kind, noun = (numbers.Integral, "whole ") if f.type is int else (numbers.Real, "")
                fits = isinstance(value, kind) and _within(float(value), valid)
                _require(fits, f"{must} a {noun}number in {valid}")
            if f.type in (int, float, bool, str):  # plain values, so that checkpoints load safely
                value = f.type(value)
            setattr(self, f.name, os.fspath(value) if isinstance(value, os.PathLike) else value)

        if self.triplets != "all":
            most = _count_triplets(self.batch_size)
            _require(
                str(self.triplets).isdecimal() and 1 <= int(self.triplets) <= most,
                f"--triplets is {self.triplets!r}, but must be 'all' or a number from 1 to {most}, "
                f"the triplets in a batch of {self.batch_size}",
            )
            self.triplets = int(self.triplets)
        if self.method in (*SVMS, "hardest"):  # a sample is apt to leave some anchor one triplet
            sampled = self.per_anchor and self.triplets != "all"
            _Feasible(self.C, [1] * min(self.n, 2 * self.batch_size) if sampled else [self.n])
        _require(self.data != "", "--data is empty; give a folder or archive of images")
        _require(self.data or self.dataset != "custom", "--dataset custom needs --data PATH")

    @property
    def n(self) -> int:
        """The number of triplets in a step."""
        return _count_triplets(self.batch_size) if self.triplets == "all" else int(self.triplets)

    @property
    def per_anchor(self) -> bool:
        return self.method == "anchor-svm"

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, given the images."""
        incidental = ("data", "device", "out", "quick")
        return {name: value for name, value in asdict(self).items() if name not in incidental}

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings less those at a constant default, so that a new field renames no folder."""
        return {k: v for k, v in self.settings.items() if v != (vars(Config) | PAPER_DUAL)[k]}

    @property
    def folder(self) -> Path:
        """Where the run is kept: `out`, or a name that no run with other settings has."""
        digest = _digest([self.chosen, self.data and os.path.abspath(self.data)])[:8]
        name = f"{self.dataset}-{self.method}-{self.triplets}-seed{self.seed}-{digest}"
        return Path(self.out or Path("runs", name)).expanduser()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# Views --------------------------------------------------------------------------------------------


def _augment(images: Tensor, size: int, strength: float = 1.0) -> Tensor:
    """One random view of each image, uint8 [N, 3, S, S] -> [N, 3, size, size] in [0, 1].

    At strength 1: a crop of area 0.2–1, a flip, colour jitter (0.4, 0.4, 0.4, 0.1) in a random
    order with probability 0.8, and grey with probability 0.2. All are drawn per image.
    """
    boxes = _crop_boxes(images, min_area=0.2**strength)
    flips = torch.rand(len(images), device=images.device) < 0.5 * min(strength, 1)
    x = _crop_and_flip(images, boxes, flips, size)
    u = torch.rand(len(x), 10, device=x.device)
    amounts = (2 * u[:, :4] - 1) * strength * (u[:, 4:5] < 0.8)
    x = _jitter(x, 1 + 0.4 * amounts[:, :3], 0.1 * amounts[:, 3], order=u[:, 5:9].argsort(1))
    return torch.where(u[:, 9].view(-1, 1, 1, 1) < 0.2 * strength, _grey(x), x)


def _crop_and_flip(images: Tensor, boxes: Tensor, flips: Tensor, size: int) -> Tensor:
    x = _resized_crop(images / 255, boxes, size)
    return torch.where(flips.view(-1, 1, 1, 1), x.flip(3), x)


def _crop_boxes(images: Tensor, min_area: float) -> Tensor:
    """(top, left, height, width) per square image: the first of ten draws that fits, else all."""
    side, u = images.shape[-1], torch.rand(3, len(images), 10, device=images.device)
    area = side**2 * (min_area + (1 - min_area) * u[0])
    aspect = (4 / 3) ** (2 * u[1] - 1)
    extents = torch.stack([area / aspect, area * aspect], 2).sqrt().round()  # [N, 10, 2]
    fits, first = ((extents >= 1) & (extents <= side)).all(2, keepdim=True).byte().max(1, True)
    extent = torch.where(fits > 0, extents.take_along_dim(first, 1), side)[:, 0]  # [N, 2]
    return torch.cat([(u[2, :, :2] * (side - extent + 1)).floor(), extent], 1)


def _resized_crop(x: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Antialiased bilinear resampling of each image's box, as one matrix per axis."""
    start, extent = boxes[:, :2, None, None], boxes[:, 2:, None, None]  # [N, 2, 1, 1]
    source = torch.arange(x.shape[-1], device=x.device) + 0.5 - start
    target = (torch.arange(size, device=x.device)[:, None] + 0.5) * extent / size
    weights = (1 - (source - target).abs() / (extent / size).clamp(min=1)).clamp(min=0)
    weights = weights * ((source > 0) & (source < extent))  # [N, 2, size, S]
    weights = weights / weights.sum(3, keepdim=True)
    return weights[:, :1] @ x @ weights[:, 1:].mT


def _jitter(x: Tensor, factors: Tensor, hue: Tensor, order: Tensor) -> Tensor:
    """Apply brightness, contrast and saturation (`factors`) and hue, in each image's `order`."""
    hue_slot = order.argmax(1)

    def blend(x: Tensor, slot: int, due: Tensor) -> Tensor:
        """The first three all blend x with something: black, its mean grey, or its grey."""
        op = order[:, slot, None].clamp(max=2)
        factor = torch.where(due[:, None], factors.gather(1, op), 1)[..., None, None]
        grey, op = _grey(x), op[..., None, None]
        other = grey.mean((2, 3), keepdim=True) * (op == 1) + grey * (op == 2)
        return torch.lerp(other, x, factor).clamp(0, 1)

    for slot in (0, 1, 2):
        x = blend(x, slot, slot < hue_slot)
    x = _shift_hue(x, hue)
    for slot in (1, 2, 3):
        x = blend(x, slot, slot > hue_slot)
    return x


def _shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    r, g, b = x.split(1, 1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    hue = torch.where(g == value, b - r + 2 * chroma, r - g + 4 * chroma)
    hue = torch.where(r == value, g - b, hue) / chroma.clamp(min=1e-12)  # in sixths of a turn
    k = hue + 6 * turns.view(-1, 1, 1, 1) + torch.arange(5, 0, -2, device=x.device)[:, None, None]
    return value - chroma * (2 - (k % 6 - 2).abs()).clamp(0, 1)


def _grey(x: Tensor) -> Tensor:
    return 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


# ResNet-18 ----------------------------------------------------------------------------------------


class Encoder(nn.Module):
    """h: ResNet-18 for small images, a two-layer head, and a unit-norm output.

    It takes images [N, 3, H, W], as uint8 or as floats in [0, 1], and standardises them itself.
    `backbone` has torchvision's parameter names.
    """

    mean: Tensor
    std: Tensor
    running_centre: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.size, self.centre, width = config.size, config.centre, config.width
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, width, 3, config.stem_stride, 1, bias=False),
            bn1=nn.BatchNorm2d(width),
            relu=nn.ReLU(inplace=True),
            layer1=nn.Sequential(BasicBlock(width, width), BasicBlock(width, width)),
        )
        for stage in (2, 3, 4):
            narrow, width = width, 2 * width
            skip = nn.Sequential(nn.Conv2d(narrow, width, 1, 2, bias=False), nn.BatchNorm2d(width))
            blocks = BasicBlock(narrow, width, 2, skip), BasicBlock(width, width)
            layers[f"layer{stage}"] = nn.Sequential(*blocks)
        layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
        self.backbone = nn.Sequential(layers)
        for layer in self.backbone.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128))
        mean, std = torch.tensor(CHANNELS[config.dataset]).view(2, 3, 1, 1)
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())
        self.register_buffer("running_centre", torch.zeros(128))
        # Channels-last is faster, but in it the CPU backward of a strided 1×1 convolution corrupts
        # memory when there are only a few channels (seen in torch 2.11 and 2.14).
        self.channels_last = config.width >= 16
        self.to(memory_format=self.layout)

    @property
    def layout(self) -> torch.memory_format:  # not stored, since a memory format cannot be pickled
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def features(self, images: Tensor) -> Tensor:
        """The backbone's output, [N, 8 × width], which the probe sees."""
        x = ((images / 255 if images.dtype == torch.uint8 else images) - self.mean) / self.std
        return self.backbone(x.contiguous(memory_format=self.layout))

    def forward(self, images: Tensor) -> Tensor:
        z = self.head(self.features(images)).to(self.mean.dtype)  # out of any half precision
        if self.centre and self.training:
            self.running_centre.lerp_(z.detach().mean(0), 0.1)
            z = z - z.mean(0)
        elif self.centre:
            z = z - self.running_centre
        return F.normalize(z, dim=1)


# Training: Algorithm 1's loop ---------------------------------------------------------------------

AddNegatives = Callable[[Encoder, Tensor], Tensor]  # views [2B, ...] -> embeddings [2B, k, d]


def _train_epoch(
    encoder: Encoder,
    optimiser: torch.optim.Optimizer,
    images: Tensor,
    subset: Tensor,
    config: Config,
    epoch: int,
    add_negatives: AddNegatives | None = None,
) -> Iterator[tuple[Tensor, Tensor, Tensor, dict[str, Any]]]:
    """One pass over `images[subset]`. After each step it yields the views, triplets, α and log."""
    torch.manual_seed(_seed(config.seed, 1, epoch))
    optimiser.param_groups[0]["lr"] = _learning_rate(config, epoch)
    B, n = config.batch_size, None if config.triplets == "all" else config.n
    order = subset.to(images.device)[torch.randperm(len(subset), device=images.device)]
    for batch in order.split(B)[: len(subset) // B]:
        views = _augment(images[batch.repeat(2)], config.size, config.strength)
        triplets = sample_triplets(B, n, device=views.device)
        optimiser.zero_grad()
        alpha, log = _backward(encoder.train(), views, triplets, config, add_negatives)
        optimiser.step()
        yield views, triplets, alpha, log


def _backward(
    encoder: Encoder,
    views: Tensor,
    triplets: Tensor,
    config: Config,
    add_negatives: AddNegatives | None = None,
) -> tuple[Tensor, dict[str, Any]]:
    """Add Σ α_i ∇f_i to `.grad`, for any method. Returns α and the figures to log."""
    autocast = torch.autocast("cuda" if views.is_cuda else "cpu", torch.bfloat16, config.bfloat16)
    if config.method in SVMS:
        log: dict[str, Any] = {}

        def watch(z: Tensor) -> Tensor:  # a miner that only looks
            log["spread"] = _spread(z)
            return triplets

        options = {name: getattr(config, name) for name in ("C", "eta", "ridge", "exact", "tol")}
        with autocast:
            loss, svm = svm_loss(encoder, views, watch, per_anchor=config.per_anchor, **options)
        loss.backward()
        log |= {"loss": loss.detach(), "mean_f": svm.f.mean(), "support_vectors": svm.support.sum()}
        log |= {"gap": svm.gap, "products": svm.products, "solver": svm.solver}
        if config.eta:
            log["error_bound"] = math.sqrt(svm.gap / config.eta) / (svm.step_norm or 1.0)
        return svm.alpha, log

    with autocast:
        z = encoder(views)
        f, anchors = triplet_values(z, triplets), triplets[:, 0]
        if add_negatives:  # constants, each set against its own anchor alone
            extra = add_negatives(encoder, views).detach() - z.roll(len(z) // 2, 0)[:, None]
            f = torch.cat([f, (extra * z[:, None]).sum(2).T.flatten()])
            own = torch.arange(len(z), device=z.device).repeat(extra.shape[1])
            anchors = torch.cat([anchors, own])
    alpha, loss = _closed_form(f.detach(), anchors, config, len(z))
    f.backward(alpha)
    return alpha, {"loss": loss, "mean_f": f.detach().mean(), "spread": _spread(z.detach())}


def _closed_form(f: Tensor, anchors: Tensor, config: Config, views: int) -> tuple[Tensor, Tensor]:
    """The α and the value of a loss or a control."""
    if config.method in LOSSES:
        t = _Terms(config.method, f, anchors, config.tau, config.eps, config.c, config.ridge)
        scale = 1 / (views * t.tau)  # as NT-Xent is scaled: the mean over all 2B anchors, over τ
        return scale * t.row.alpha(t), scale * t.row.loss(t)
    if config.method == "hardest":  # Eq. 7 with K = 0: C on each of the largest f, up to a sum of 1
        alpha = (1 - config.C * f.argsort(descending=True).argsort().to(f)).clamp(0, config.C)
    else:
        alpha = torch.full_like(f, 1 / len(f))
    return alpha, alpha @ f


def _spread(z: Tensor) -> Tensor:
    """The embeddings' RMS distance from their mean: 1 at best, and 0 after a collapse."""
    return z.var(0, correction=0).sum().sqrt()


def _learning_rate(config: Config, epoch: int) -> float:
    """Fixed, or a cosine down to a tenth, stepped per epoch from epoch 0."""
    if config.schedule == "fixed":
        return config.lr
    return config.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * epoch / config.epochs)))


def _seed(*keys: int) -> int:
    """Each epoch has a seed of its own, so a checkpoint needs no random state."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Turn on gradients, and TF32 for a GPU; give the caller back its settings and random state."""
    matmul, cuda = torch.backends.cuda.matmul, device.type == "cuda"
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if cuda else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if cuda:
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32"
        yield


# The probe (Section 4.2) --------------------------------------------------------------------------


@dataclass(frozen=True)
class Images:
    """A data set in memory. Without labels, `classes` and `test` are empty and labels are -1."""

    train: Tensor  # uint8 [N, 3, size, size]
    test: Tensor
    train_labels: Tensor  # int64 [N], indices into classes
    test_labels: Tensor
    classes: list[str]
    notes: list[str] = field(default_factory=list)  # what was assumed or left out while reading
    train_files: list[str] = field(default_factory=list)  # each row's path in what was loaded
    test_files: list[str] = field(default_factory=list)

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for tensor in (self.train, self.test, self.train_labels, self.test_labels):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def to(self, device: torch.device | str) -> "Images":
        return Images(**tree_map_only(Tensor, lambda x: x.to(device), vars(self)))


def evaluate(
    features: Callable[[Tensor], Tensor],
    images: Images,
    *,
    probe: str = "augmented",
    probe_epochs: int = 50,
    batch_size: int = 128,
    size: int | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    held_out: Tensor | None = None,
) -> dict[str, float]:
    """The percent `accuracy` of the paper's linear probe on the test images, and `knn_accuracy`.

    `features` maps up to `batch_size` float images in [0, 1] to [N, d]. It runs in eval mode, and
    modes and random state are put back. If it is a module or a module's method, `device` defaults
    to that module's. `held_out` indexes training images, for a `validation_accuracy` by a probe
    that is fitted on the rest.
    """
    _require(probe in ("augmented", "cached"), f"probe is {probe!r}; use augmented or cached")
    _require(min(probe_epochs, batch_size) >= 1, "probe_epochs and batch_size must be 1 or more")
    _require(len(images.test), "there are no labelled test images; load class folders")
    owner = getattr(features, "__self__", features)
    weights = owner.parameters() if isinstance(owner, nn.Module) else iter([])
    device = torch.device(device or next(weights, images.train).device)
    size = size or (owner.size if isinstance(owner, Encoder) else images.train.shape[-1])
    data = images.to(device)
    labels, everything = data.train_labels, torch.arange(len(data.train), device=device)

    @torch.no_grad()
    def embed(batches: Iterable[Tensor]) -> Tensor:
        parts = [features(batch) for batch in batches]
        _require(getattr(parts[0], "ndim", 0) == 2, "features must return one tensor [N, d]")
        return torch.cat(parts).float()

    def whole(x: Tensor) -> Tensor:
        batches = _progress(x.split(batch_size), "features")
        return embed(F.interpolate(b / 255, size, mode="bilinear", antialias=True) for b in batches)

    def augmented(index: Tensor) -> Tensor:
        boxes = _crop_boxes(data.train[:1].expand(len(index), -1, -1, -1), min_area=0.08)
        flips = torch.rand(len(index), device=device) < 0.5
        batches = zip(*(x.split(batch_size) for x in (index, boxes, flips)), strict=True)
        return embed(_crop_and_flip(data.train[i], box, flip, size) for i, box, flip in batches)

    def classify(fit: Tensor, test: Tensor, probe: str = probe) -> Tensor:
        torch.manual_seed(_seed(seed, 2))
        if probe == "augmented":
            return _linear_probe(lambda i: augmented(fit[i]), labels[fit], test, 10.0, probe_epochs)
        std, mean = torch.std_mean(train[fit], 0)
        std = torch.where(std > 0, std, math.inf)
        test = test.clamp(*train[fit].aminmax(dim=0))  # or a unit that was silent would decide
        x = (train[fit] - mean) / std
        return _linear_probe(lambda i: x[i], labels[fit], (test - mean) / std, 0.1, probe_epochs)

    with _isolated(device), _eval_mode(owner):
        train, test = whole(data.train), whole(data.test)
        _require(train.isfinite().all(), "the features are not finite; has the model diverged?")
        answers = {
            "accuracy": classify(everything, test) == data.test_labels,
            "knn_accuracy": _knn(train, labels, test) == data.test_labels,
        }
        if probe == "augmented":
            answers["cached_accuracy"] = classify(everything, test, "cached") == data.test_labels
        if held_out is not None and len(held_out):
            held_out = torch.as_tensor(held_out, device=device)
            rest = everything[~torch.isin(everything, held_out)]
            answers["validation_accuracy"] = classify(rest, train[held_out]) == labels[held_out]
    return {name: 100 * int(right.sum()) / len(right) for name, right in answers.items()}


@contextlib.contextmanager
def _eval_mode(owner: object) -> Iterator[None]:
    """Hold `owner`, and any module that is called meanwhile, in eval mode."""
    modes: dict[nn.Module, bool] = {}

    def hold(module: object, _: object = None) -> None:
        if isinstance(module, nn.Module) and module not in modes:
            for part in module.modules():
                modes.setdefault(part, part.training)
                part.training = False

    try:
        with nn.modules.module.register_module_forward_pre_hook(hold):
            hold(owner)
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _linear_probe(
    batch: Callable[[Tensor], Tensor], labels: Tensor, test: Tensor, lr: float, epochs: int
) -> Tensor:
    """Fit a linear classifier to the features `batch(indices)`, and classify `test`."""
    linear = nn.Linear(test.shape[1], int(labels.max()) + 1, device=test.device)
    optimiser = torch.optim.SGD(linear.parameters(), lr, momentum=0.9)
    for epoch in _progress(range(epochs), "probe"):
        optimiser.param_groups[0]["lr"] = lr * 0.1 ** sum(epoch >= s * epochs for s in (0.6, 0.8))
        for index in torch.randperm(len(labels), device=labels.device).split(512):
            optimiser.zero_grad()
            F.cross_entropy(linear(batch(index)), labels[index]).backward()
            optimiser.step()
    return linear(test).argmax(1)


def _knn(train: Tensor, labels: Tensor, test: Tensor, k: int = 20) -> Tensor:
    """Predict by the k nearest in cosine similarity s, each with a vote of exp(s / 0.07)."""
    train, classes, predictions = F.normalize(train), int(labels.max()) + 1, []
    for chunk in F.normalize(test).split(max(1, 2**25 // len(train))):
        s, nearest = (chunk @ train.T).topk(min(k, len(train)))
        votes = s.new_zeros(len(chunk), classes).scatter_add(1, labels[nearest], (s / 0.07).exp())
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


# ==================================================================================================
# PART IV. FILES AND THE COMMAND LINE
# ==================================================================================================

# Messages and stored files ------------------------------------------------------------------------

FORMAT_VERSION = 1  # of checkpoint.pt, encoder.pt and result.json
RUN_FILES = ("result.json", "encoder.pt", "checkpoint.pt")


def _say(message: str) -> None:
    tqdm.write(message, sys.stderr)


def _progress(steps: Iterable[Any] | None, label: str, **options: Any) -> Any:
    return tqdm(steps, label, leave=False, disable=None, **options)  # on a terminal only


def _quoted(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(str(name)) for name in names[:most]) + more


def _save(path: Path, content: dict[str, Any]) -> None:
    """Write JSON or tensors atomically: `path` holds the old content or the new, never a part."""
    content = {"format_version": FORMAT_VERSION, **content}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
            else:
                torch.save(tree_map_only(Tensor, Tensor.cpu, content), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        raise OSError(
            f"cannot write {str(path)!r} ({error.__context__ or error}); earlier files are intact, "
            "so free some disk space or fix the permissions, and run the same command again"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path, *keys: str) -> dict[str, Any]:
    """Read what `_save` wrote, which must have `keys`, without running any code from the file."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch.load does not check its own checksums
                _require(archive.testzip() is None, "bad checksum")
            content = torch.load(path, map_location="cpu", weights_only=True)
        newer = content["format_version"] > FORMAT_VERSION
        _require(newer or all(key in content for key in keys), "incomplete")
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(
            f"{str(path)!r} is damaged, or was not written by this program; restore it from a "
            "copy, move it away, or choose another --out"
        ) from error
    _require(not newer, f"{str(path)!r} is from a newer release; upgrade ocsvm_contrastive")
    return content


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ocsvm_contrastive")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Have `folder` to this process alone. The system lifts the lock if the process is killed."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout as error:
            message = f"another run is using {str(folder)!r}; wait, or choose another --out"
            raise ValueError(message) from error
        yield


# Reading images -----------------------------------------------------------------------------------

OFFICIAL = {"cifar10": CIFAR10, "stl10": STL10}
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = {  # HEIC cannot be decoded, and is listed so that it is named rather than skipped
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")  # name prefixes

Tree = dict[Path, tuple[str, ...]]  # each file, with the folders above it, outermost first


def load_images(path: PathLike, size: int = 32) -> Images:
    """Read an image, or a folder, zip or tar of them, as squares of `size` pixels. Cached on disk.

    It may hold training and test splits, class folders alone, unlabelled images, or CIFAR-10 or
    STL-10 in their official layouts.
    """
    path = _existing(path)
    _require(isinstance(size, int) and size > 0, f"size is {size!r}, not a number of pixels")
    files: Tree = _walk(path) if path.is_dir() else {path: ()}
    stats = ((str(file), file.stat() if file.exists() else file.lstat()) for file in files)
    stamp = _digest(
        [__version__, *((k, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for k, s in stats)]
    )
    cached = _cache() / f"images-{_digest([str(path), size])[:16]}.pt"
    with _scratch() as scratch:
        try:
            entry = _load(cached, "stamp", "images")
            _require(entry["stamp"] == stamp, "the files have changed")
            images = Images(**entry["images"])
        except ValueError:
            _say(f"reading {str(path)!r}")
            root = path if path.is_dir() else path.parent
            if path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES:
                files = _walk(root := _unpack(path, scratch / "files"))
            images = _read_tree(files, root, size)
            try:
                _save(scratch / cached.name, {"stamp": stamp, "images": vars(images)})
                (scratch / cached.name).replace(cached)
            except OSError:
                _say(f"note: cannot write to the cache {str(_cache())!r}; set XDG_CACHE_HOME")
    for note in images.notes:
        _say(f"note: {note}")
    return images


def _existing(path: PathLike) -> Path:
    found = Path(path).expanduser().resolve()
    _require(found.exists(), f"{str(path)!r} does not exist; give a folder or archive of images")
    return found


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """A temporary folder, in the cache if possible. Those of killed processes are cleared first."""
    try:
        _cache().mkdir(parents=True, exist_ok=True)
        for left in _cache().glob("unpacked-*"):
            with contextlib.suppress(ValueError, OSError), _locked(left):
                shutil.rmtree(left)
        for left in _cache().glob(".*.partial"):
            left.unlink(missing_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="unpacked-", dir=_cache())
    except OSError:
        scratch = tempfile.TemporaryDirectory()
    with scratch as name, filelock.FileLock(Path(name, ".lock")):
        yield Path(name)


def _walk(folder: Path, above: tuple[str, ...] = (), seen: tuple[Path, ...] = ()) -> Tree:
    """Every file under `folder` but litter and our own output, in one order on any file system."""
    tree: Tree = {}
    if (real := folder.resolve()) not in seen:  # links are followed, but not round a loop
        entries = [(unicodedata.normalize("NFC", entry.name), entry) for entry in folder.iterdir()]
        for name, entry in sorted(entries):
            if name.startswith(LITTER) or name in RUN_FILES:
                continue
            if not entry.is_dir():
                tree[entry] = above
            elif name == "runs" and (real == Path.cwd() or any(entry.rglob("encoder.pt"))):
                _say(f"note: left out {str(entry)!r}, where runs are kept; rename it if it is data")
            else:
                tree |= _walk(entry, (*above, name), (*seen, real))
    return tree


def _unpack(archive: Path, folder: Path) -> Path:
    folder.mkdir()
    room, too_large = shutil.disk_usage(folder).free, f"it would fill the disk of {str(folder)!r}"
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                _require(sum(m.size for m in tar) < room, too_large)
                tar.extractall(folder, filter="data")
                tar.fileobj.seek(tar.offset)  # tarfile takes a cut between files for the end
                _require(tar.fileobj.read(2**20).startswith(bytes(512)), "it is cut short")
        else:
            with zipfile.ZipFile(archive) as zipped:
                _require(sum(m.file_size for m in zipped.infolist()) < room, too_large)
                for member in zipped.infolist():
                    with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 undeclared
                        member.filename = member.filename.encode("cp437").decode()
                    member.filename = member.filename.replace("\\", "/")  # as Windows may write
                    zipped.extract(member, folder)
    except Exception as error:  # each compression library has errors of its own
        raise ValueError(
            f"cannot unpack {str(archive)!r} ({error}); give a whole zip or tar, or a folder"
        ) from error
    return folder


def _read_tree(files: Tree, root: Path, size: int) -> Images:
    folders = {folder.name: folder for folder in {file.parent for file in files}}
    official = {k: folders[v.base_folder] for k, v in OFFICIAL.items() if v.base_folder in folders}
    if "cifar10" not in official:
        for file in files:
            if file.name in STL10_FILES:
                return _read_stl10(file.parent, size)
    _require(len(official) < 2, "the folder holds CIFAR-10 and STL-10; choose one with --dataset")
    for name, folder in official.items():
        return _read_official(name, folder.parent, size)

    pictures = {file: up for file, up in files.items() if file.suffix.lower() in IMAGE_SUFFIXES}
    _require(pictures, f"found no images; give files ending in {' '.join(sorted(IMAGE_SUFFIXES))}")
    train, test, notes = _label(pictures)
    if unused := [f.relative_to(root) for f in files if f not in train and f not in test]:
        notes.append(f"left out, as not images or not in a class of a split: {_quoted(unused)}")
    classes = sorted(set(train.values()) - {""})
    unseen = sorted(set(test.values()) - set(classes))
    _require(not unseen, f"classes with no training images: {_quoted(unseen)}; add or rename them")
    if untested := sorted(set(classes) - set(test.values())):
        notes.append(f"classes with no test images: {_quoted(untested)}")

    names = [file.relative_to(root).as_posix() for file in train | test]
    x, n = torch.from_numpy(_decode_all(root, names, size)), len(train)
    index = {name: i for i, name in enumerate(classes)}
    y = torch.tensor([index.get(name, -1) for name in (train | test).values()])
    return Images(x[:n], x[n:], y[:n], y[n:], classes, notes, names[:n], names[n:])


def _decode_all(root: Path, names: list[str], size: int) -> NDArray[np.uint8]:
    pixels, unreadable = _allocate(len(names), size), []
    peaks: dict[str, int] = {}
    for i, name in enumerate(_progress(names, "decoding")):
        try:
            with Image.open(root / name, formats=IMAGE_FORMATS) as image:
                deep = image.mode.startswith("I") or ";16" in str(image.tile)
                pixels[i], peak = _decode(image, size)
            peaks |= {name: peak} if deep else {}
        except Exception as error:  # each of Pillow's decoders has errors of its own
            unreadable.append(f"{name}: {error}".replace(f"{root}/", ""))
    _require(not unreadable, f"unreadable images: {_quoted(unreadable)}; convert or remove them")
    _require(  # judged over the whole set, as one dark image is no fault
        max(peaks.values(), default=255) > 16,
        f"the 16-bit images ({_quoted([*peaks])}) use at most 12 bits, and would be nearly black; "
        "scale them to their declared bit depth",
    )
    return pixels


def _allocate(count: int, size: int) -> NDArray[np.uint8]:
    _require(
        count * 3 * size**2 <= MAX_BYTES,
        f"{count} images of {size} px exceed the memory limit of {MAX_BYTES >> 30} GiB; "
        "lower --size or use fewer images",
    )
    return np.empty((count, 3, size, size), np.uint8)


def _decode(image: Image.Image, size: int) -> tuple[NDArray[np.uint8], int]:
    """The upright central square in 8-bit RGB, [3, size, size], and the brightest value."""
    image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a reduced scale
    bits = min(16, *getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16]))
    image.load()
    with contextlib.suppress(Exception):  # it turns the pixels first, then may trip on odd tags
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        grey = np.asarray(image) / np.float32(1 if image.mode == "F" else 2**bits - 1)
        _require(grey.min() >= 0 and grey.max() <= 1, "values are neither 16-bit nor in [0, 1]")
        image = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    square = np.asarray(ImageOps.fit(image, (size, size))).transpose(2, 0, 1)
    return square, int(np.max(image.getextrema()))


# Telling splits and classes from the folders ------------------------------------------------------

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval", "dev", "holdout")
FILLER = "(?:sets?|data|images?|imgs?|pics|photos|split)"  # as in training_set


def _label(tree: Tree) -> tuple[dict[Path, str], dict[Path, str], list[str]]:
    """The class of each training and test image ("" without labels), and notes for the user."""
    training, tests, notes = _find_splits(tree)
    train = _folder_names(training, _wrappers(training))
    if 2 * len(train) <= len(training):
        return dict.fromkeys(training, ""), {}, ["no class folders: there will be no probe"]
    classes = set(train.values())
    for part in tests:  # its classes are at the first depth that has any of the training set's
        levels = [_folder_names(part, level) for level in range(max(map(len, part.values())))]
        known = [names for names in levels if classes & set(names.values())]
        if found := known or [names for names in levels if len(set(names.values())) > 1]:
            return train, found[0], notes

    members: dict[str, list[Path]] = {}
    for file, name in train.items():
        members.setdefault(name, []).append(file)
    random, test = np.random.RandomState(0), {}
    for group in members.values():
        for i in sorted(random.permutation(len(group))[: (len(group) + 3) // 5]):
            test[group[i]] = train.pop(group[i])
    return (
        train,
        test,
        [*notes, "no labelled test split: a fixed 20% of each class is the test set"],
    )


def _find_splits(tree: Tree) -> tuple[Tree, list[Tree], list[str]]:
    """The training split (else everything), the test splits from the best down, and notes."""
    depth = _wrappers(tree)
    parts: dict[str, Tree] = {}
    for file, name in _folder_names(tree, depth).items():
        parts.setdefault(name, {})[file] = tree[file][depth + 1 :]
    inside = {k: set(_folder_names(part, _wrappers(part)).values()) for k, part in parts.items()}
    trains, tests = _split_names(parts, TRAIN_NAMES), _split_names(parts, TEST_NAMES)
    plain = [k for k in parts if k not in trains and k not in tests]
    rivals = sum(len(parts[k]) for k in plain if "label" not in k.casefold())  # as in "unlabelled"

    def echo(a: str, b: str) -> bool:  # b holds a's classes
        return a != b and len(inside[a] & inside[b]) > len(inside[b]) / 2 and len(inside[a]) > 1

    for name in trains or (plain if len(plain) == 1 else []):
        found = [k for k in tests if k != name and (tests[k] == trains.get(name) or echo(name, k))]
        found = found or [k for k in plain if len(parts) == 2 and echo(name, k)]
        named = found or (trains.get(name) == "" and inside[name])
        # Either another split holds its classes, or it is named as one and outweighs the rest.
        if (found and inside[name]) or (named and 2 * rivals < len(parts[name])):
            same = [k for k in parts if k == name or k.casefold() in TRAIN_NAMES]
            return {f: parts[k][f] for k in same for f in parts[k]}, [parts[k] for k in found], []
    doubt = (trains and tests) or any(inside[k] for k in trains)
    doubt = doubt or any(echo(next(iter(parts)), k) for k in parts)
    note = f"{_quoted([*parts])} are read as classes; if they are splits, name them train and test"
    return tree, [], [note] if doubt else []


def _split_names(folders: Iterable[str], words: Sequence[str]) -> dict[str, str]:
    """The folders that one of `words` names, the likeliest first, each with its name's rest."""
    word, found = f"(?:^| ){FILLER}?({'|'.join(words)}){FILLER}*(?= |$)", []
    for folder in folders:
        spaced = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", folder).casefold()
        if match := re.search(word, spaced):
            rest = re.sub(rf"{word}|\b{FILLER}+\b| ", "", spaced)
            found.append((rest, folder.casefold() != match[1], words.index(match[1]), folder))
    return {folder: rest for rest, *_, folder in sorted(found)}


def _folder_names(tree: Tree, level: int) -> dict[Path, str]:
    return {file: up[level] for file, up in tree.items() if len(up) > level}


def _wrappers(tree: Tree) -> int:
    """How many folders wrap the images, leaving aside stray ones such as a preview."""
    level = 0
    while True:
        names = _folder_names(tree, level).values()
        if len(set(names)) != 1 or 2 * len(names) <= len(tree):
            return level
        level += 1


# The data sets ------------------------------------------------------------------------------------


def _read_official(name: str, root: Path, size: int, download: bool = False) -> Images:
    """CIFAR-10 or STL-10 through torchvision, which verifies each file before it unpickles any."""
    source = OFFICIAL[name]
    if download and not (root / source.base_folder).exists():
        extra = " (its 2.8 GB of unlabelled images go unused)" if source is STL10 else ""
        _say(f"downloading {name}{extra} to {str(root)!r}")
    patience = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(20)  # torchvision sets none, and tries a download twice
        splits = (True, False) if source is CIFAR10 else ("train", "test")
        sets = [source(root, split, download=download) for split in splits]
    except Exception as error:  # from the network, the archive or a checksum
        raise ValueError(
            f"{name} is missing or damaged in {str(root)!r} ({type(error).__name__}); download "
            f"{source.url} by hand and give that file to --data"
        ) from error
    finally:
        socket.setdefaulttimeout(patience)
    pixels, labels = [], []
    for part in sets:
        pixels.append(_allocate(len(part), size))
        for i, (image, _) in enumerate(part):
            pixels[-1][i], _ = _decode(image, size)
        labels.append(torch.tensor(part.targets if source is CIFAR10 else part.labels).long())
    train, test = map(torch.from_numpy, pixels)
    return Images(train, test, labels[0], labels[1], list(sets[0].classes))


STL10_FILES = ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin")
STL10_CLASSES = "airplane bird car cat deer dog horse monkey ship truck"


def _read_stl10(folder: Path, size: int) -> Images:
    """STL-10's labelled images. The paper uses none of the unlabelled ones."""
    remedy, each = f"unpack {STL10.url} again", 3 * 96 * 96
    paths, pixels, labels = [folder / name for name in STL10_FILES], [], []
    for path in paths:
        _require(path.is_file(), f"{path.name} is missing; {remedy}")
    for x_path, y_path in (paths[:2], paths[2:]):
        x, y = np.fromfile(x_path, np.uint8), np.fromfile(y_path, np.uint8)
        short = y_path if len(x) > each * len(y) else x_path
        _require(len(x) == each * len(y) > 0, f"{short.name} is cut short; {remedy}")
        pixels.append(_allocate(len(y), size))
        for i, image in enumerate(x.reshape(-1, 3, 96, 96)):  # stored column by column
            pixels[-1][i], _ = _decode(Image.fromarray(image.T), size)
        labels.append(torch.from_numpy(y).long() - 1)
    train, test = map(torch.from_numpy, pixels)
    return Images(train, test, labels[0], labels[1], STL10_CLASSES.split())


def _shapes(size: int, train: int = 2048, test: int = 1024) -> Images:
    """Noisy wallpapers of one of four shapes, at a random scale, offset, angle and brightness."""
    random, count = np.random.RandomState(0), train + test
    pixels, labels = _allocate(count, size), torch.arange(count) % 4
    y, x = np.mgrid[:size, :size] / size
    for i in range(count):
        tiles, angle, du, dv, light = random.uniform([3, -0.2, 0, 0, 0.1], [4, 0.2, 1, 1, 0.5])
        u = np.abs((tiles * (x * np.cos(angle) - y * np.sin(angle)) + du) % 1 - 0.5)
        v = np.abs((tiles * (x * np.sin(angle) + y * np.cos(angle)) + dv) % 1 - 0.5)
        inside = {  # positive within the shape; (u, v) is the offset from the centre of a tile
            "disc": 0.3 - np.hypot(u, v),
            "cross": 0.1 - np.abs(u - v),
            "bar": 0.15 - v,
            "post": 0.15 - u,
        }
        ink = (0.5 + [*inside.values()][i % 4] * size / tiles).clip(0, 1)
        pixels[i] = 255 * (light + 0.4 * ink + 0.1 * random.randn(3, size, size)).clip(0, 1)
    images = torch.from_numpy(pixels)
    return Images(images[:train], images[train:], labels[:train], labels[train:], [*inside])


def _dataset(config: Config) -> Images:
    stored = config.size * 3 // 2 if config.dataset == "stl10" else config.size  # 64 is cut from 96
    source = OFFICIAL.get(config.dataset)
    if config.data:
        path = _existing(config.data)
        inner = path / source.base_folder if source else path  # as in a torchvision root
        return load_images(inner if inner.is_dir() else path, stored)
    if source:
        return _read_official(config.dataset, _cache(), stored, download=True)
    return _shapes(stored)


# Runs: pretrain, checkpoint, resume and score -----------------------------------------------------

SCORES = (
    "accuracy",
    "cached_accuracy",
    "knn_accuracy",
    "untrained_knn_accuracy",
    "validation_accuracy",
)
COLLAPSED = 0.05  # a spread below this is reported as a collapse


@dataclass(frozen=True)
class Step:
    """What `after_step` is shown, once the weights have moved."""

    encoder: Encoder
    number: int  # steps so far, this one included
    seconds: float  # of training so far, less the time spent in `after_step`
    views: Tensor
    triplets: Tensor
    alpha: Tensor


AfterStep = Callable[[Step], bool | None]  # True ends the training


def run(
    config: Config,
    *,
    add_negatives: AddNegatives | None = None,
    after_step: AfterStep | None = None,
) -> dict[str, Any]:
    """Pretrain and probe, and return what is written to result.json. A second call resumes.

    `add_negatives(encoder, views)` returns k more negatives for each view, as embeddings
    [2B, k, d]. `after_step(step)` is given a Step, and may return True to end the pretraining.
    """
    config = replace(config)  # checks any field that was set after construction
    device, folder = _device(config.device), config.folder
    _require(not add_negatives or config.method not in SVMS, "add_negatives is not for the SVMs")
    encoder = _new_encoder(config).to(device)
    if config.method in SVMS and config.exact and config.eta:
        _require_room(config.n, list(encoder.parameters()), device)
    data = _dataset(config)
    pretrain, held_out = _subsets(len(data.train), config)
    identity: dict[str, Any] = {"config": asdict(config), "data_checksum": data.checksum()}
    if result := _finished(_saved_files(config, identity), config):
        _say("this run has finished already")
        return result

    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder), _isolated(device):
        saved = _saved_files(config, identity)  # again, now that no other run can change them
        for left in folder.glob(".*.partial"):
            left.unlink()
        _announce(config, data, len(pretrain), device)
        data = data.to(device)
        state = saved.get("checkpoint.pt", {"history": [], "stopped": False}) | identity
        if config.method != "none":
            _pretrain(encoder, data.train, pretrain, config, state, add_negatives, after_step)
        weights = identity | {"encoder": encoder.state_dict()}
        if "result.json" not in saved:  # a shorter run's files stand until this one has ended
            _save(folder / "encoder.pt", weights)
        start, scores = time.monotonic(), {}
        if len(data.test):
            options = {k: getattr(config, k) for k in ("probe", "probe_epochs", "seed")}
            options |= {"batch_size": 2 * config.batch_size, "held_out": held_out}
            scores = evaluate(encoder.features, data, **options)
            scores.setdefault("cached_accuracy", scores["accuracy"])
            before = evaluate(_new_encoder(config).to(device).features, data, probe="cached")
            scores["untrained_knn_accuracy"] = before["knn_accuracy"]
        train_seconds = sum(entry["seconds"] for entry in state["history"])
        result = identity | dict.fromkeys(SCORES) | scores | _environment(device)
        result |= {
            "seconds": train_seconds + time.monotonic() - start,
            "train_seconds": train_seconds,
            "stopped_early": state["stopped"],
            "images": {"pretrain": len(pretrain), "train": len(data.train), "test": len(data.test)},
            "classes": data.classes,
            "history": state["history"],
        }
        if "result.json" in saved:
            _save(folder / "encoder.pt", weights)
        _save(folder / "result.json", result)
        return _load(folder / "result.json")


def _pretrain(
    encoder: Encoder,
    images: Tensor,
    subset: Tensor,
    config: Config,
    state: dict[str, Any],
    add_negatives: AddNegatives | None,
    after_step: AfterStep | None,
) -> None:
    """Continue the run in `state`, which is updated and checkpointed after each epoch."""
    optimiser = torch.optim.SGD(
        encoder.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay
    )
    history, steps = state["history"], len(subset) // config.batch_size
    if history:
        encoder.load_state_dict(state["encoder"])
        optimiser.load_state_dict(state["optimiser"])
        _say(f"resuming after epoch {len(history)}")
    bar = _progress(None, "training", initial=len(history) * steps, total=config.epochs * steps)
    with bar:
        while (epoch := len(history)) < config.epochs and not state["stopped"]:
            label, logs = f"epoch {epoch + 1}/{config.epochs}", []
            start, earlier = time.monotonic(), sum(past["seconds"] for past in history)
            batches = _train_epoch(encoder, optimiser, images, subset, config, epoch, add_negatives)
            try:
                for *batch, log in batches:
                    logs.append(log)
                    bar.update()
                    now = time.monotonic()
                    step = Step(encoder, epoch * steps + len(logs), earlier + now - start, *batch)
                    state["stopped"] = bool(after_step and after_step(step))
                    start += time.monotonic() - now
                    if state["stopped"]:
                        break
                entry = {"epoch": epoch + 1, "lr": _learning_rate(config, epoch)} | _summarise(logs)
                _to_host(torch.stack([t.sum() for t in encoder.state_dict().values()]), "ω")
            except _NotFinite as error:
                message = f"the loss stopped being finite in {label}; start again with a lower --lr"
                raise _NotFinite(message) from error
            history.append(entry | {"seconds": time.monotonic() - start})
            state |= {"encoder": encoder.state_dict(), "optimiser": optimiser.state_dict()}
            _save(config.folder / "checkpoint.pt", state)
            _report(label, history[-1])


def _summarise(logs: list[dict[str, Any]]) -> dict[str, Any]:
    """An epoch's means. A loss or control waits for the device here, and not at each step."""
    entry: dict[str, Any] = {"steps": len(logs)}
    for key in logs[0]:
        values = [log[key] for log in logs]
        if key == "solver":
            entry[key] = "+".join(sorted(set(values)))
        else:
            series = _to_host(torch.stack([torch.as_tensor(v) for v in values]), key)
            entry[key] = float(series.max() if key == "error_bound" else series.mean())
    return entry | {"collapsed": bool(logs[-1]["spread"] < COLLAPSED)}


def _report(label: str, entry: dict[str, Any]) -> None:
    line = "  loss {loss:.4f}  mean f {mean_f:.4f}  spread {spread:.3f}"
    if "solver" in entry:
        line += "  support vectors {support_vectors:.1f}  gap {gap:.1e} ({solver})"
    _say(label + (line + "  {seconds:.1f} s").format(**entry))
    if entry["collapsed"]:
        _say("warning: the embedding has collapsed to one point; try a lower --lr, or --centre")


def _announce(config: Config, data: Images, pretrain: int, device: torch.device) -> None:
    classes = f"{len(data.classes)} classes: {_quoted(data.classes, 20)}"
    _say(classes if data.classes else "no classes")
    _say(f"{len(data.train)} training images and {len(data.test)} test; pretraining on {pretrain}")
    _say(f"{config.method}, {config.triplets} triplets, on {device}, in {str(config.folder)!r}")
    if device.type == "cpu" and config.width >= 32:
        _say("note: without a GPU this can take a day or more; --quick takes minutes")


def load_encoder(path: PathLike) -> Encoder:
    """The trained encoder in a run's folder, on the CPU and in eval mode."""
    path = Path(path).expanduser()
    if (path / "checkpoint.pt").exists() and not (path / "encoder.pt").exists():
        _say(f"note: the run in {str(path)!r} is unfinished; this is its latest checkpoint")
        path = path / "checkpoint.pt"
    path = path / "encoder.pt" if path.is_dir() else path
    _require(path.is_file(), f"{str(path)!r} does not exist; give the folder of a run")
    saved = _load(path, "config", "encoder")
    encoder = _new_encoder(Config(**saved["config"]))
    encoder.load_state_dict(saved["encoder"])
    return encoder.eval()


def _new_encoder(config: Config) -> Encoder:
    """The encoder that a run with these settings starts from."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(_seed(config.seed, 0))
        return Encoder(config)


def _saved_files(config: Config, identity: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What the run's folder holds already, if it is this run, or this run with fewer epochs."""
    paths = [config.folder / name for name in RUN_FILES]
    saved = {path.name: _load(path, *identity) for path in paths if path.exists()}
    holds, remedy = f"{str(config.folder)!r} holds a run", "choose another --out"
    for file in saved.values():
        theirs = Config(**file["config"]).settings
        changed = {k: f"{k} was {v}" for k, v in theirs.items() if v != config.settings[k]}
        other = f"{holds} with other settings ({', '.join(changed.values())})"
        _require(changed.keys() <= {"epochs"}, f"{other}; {remedy}")
        _require(
            file["data_checksum"] == identity["data_checksum"],
            f"{holds} on other images, or on these as an earlier release misread them, so it "
            f"cannot resume (load_encoder still opens it); {remedy}",
        )
        if changed and not _finished(saved, config):
            done = len(file["history"]) if "history" in file else theirs["epochs"]
            cosine = "under a cosine every epoch's rate depends on the length, so that is fixed"
            _require(config.schedule == "fixed", f"{other}, and {cosine}; {remedy}")
            _require(done <= config.epochs, f"{other}, which has trained for longer; {remedy}")
            _require(not file.get("stopped"), f"{other}, which after_step ended early; {remedy}")
    return saved


def _finished(saved: dict[str, dict[str, Any]], config: Config) -> dict[str, Any] | None:
    result = saved.get("result.json")
    return result if result and result["config"]["epochs"] == config.epochs else None


def _device(name: str) -> torch.device:
    name = name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if torch.cuda.is_available() else [])]
    _require(name in present, f"--device {name!r} is not available; use {' or '.join(present)}")
    return torch.device(name)


def _subsets(count: int, config: Config) -> tuple[Tensor, Tensor]:
    """The training images to pretrain on, and those held out. Neither depends on the seed."""
    order = torch.from_numpy(np.random.RandomState(0).permutation(count))
    kept = count - math.ceil(config.holdout * count)
    pretrain = order[: min(round(config.fraction * count), kept)]
    _require(kept >= 2, f"only {kept} training images are left; add images or lower --holdout")
    _require(
        len(pretrain) >= config.batch_size or config.method == "none",
        f"{len(pretrain)} pretraining images cannot fill a batch of {config.batch_size}; "
        "lower --batch-size, or add images",
    )
    return pretrain, order[kept:]


def _environment(device: torch.device) -> dict[str, Any]:
    versions = {m.__name__: str(m.__version__) for m in (torch, torchvision, np, scipy)}
    versions |= {"ocsvm_contrastive": __version__, "python": platform.python_version()}
    if "cvxopt" in sys.modules:
        versions["cvxopt"] = getattr(sys.modules["cvxopt"], "__version__", "missing")
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"versions": versions, "hardware": {"device": name, "threads": torch.get_num_threads()}}


# The command line ---------------------------------------------------------------------------------


class _Parser(argparse.ArgumentParser):
    """One flag for each field of Config. Flags that are not given stay out of the result."""

    def __init__(self, description: str) -> None:
        super().__init__(description=description, allow_abbrev=False)
        for f in fields(Config):
            text, valid = f.metadata["help"], f.metadata["valid"]
            text += f": {', '.join(valid)}" if isinstance(valid, tuple) else ""
            if f.default is not None:
                text += f" (default: {'off' if f.default is False else f.default})"
            kind: dict[str, Any] = {"type": f.type if f.type in (int, float) else str}
            kind = {"action": "store_true"} if f.type is bool else kind
            flag = "--" + f.name.replace("_", "-")
            self.add_argument(flag, default=argparse.SUPPRESS, help=text, **kind)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """End the program with one line, not a traceback, on faults that the user can mend."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not _out_of_memory(error):
            raise
        sys.exit("error: out of memory; lower --batch-size, --size, or with --exact, --triplets")
    except KeyboardInterrupt:
        _say("interrupted; the same command resumes from the last finished epoch")
        sys.exit(130)


def main(argv: Sequence[str] | None = None) -> None:
    with _plain_errors():
        parser = _Parser("Pretrain a ResNet-18 with the SVM step or a loss, then probe it.")
        config = Config(**vars(parser.parse_args(argv)))
        result = run(config)
        _say(f"results and encoder are in {str(config.folder)!r}")
        shown = [f"{key} {result[key]:.2f}%" for key in SCORES if result.get(key) is not None]
        print("  ".join([*shown, f"{result['seconds']:.0f} s"]))


if __name__ == "__main__":
    main()
