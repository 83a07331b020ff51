"""Deep Contrastive Learning Approximates Ensembles of One-Class SVMs with Neural Tangent Kernels.

    python ocsvm_contrastive.py --quick          # a small run on generated shapes, no download
    python ocsvm_contrastive.py                  # the paper's protocol: the SVM step on CIFAR-10
    python ocsvm_contrastive.py --method dcl     # a baseline

A triplet (x, x⁺, x⁻) has the value f = ½(‖h(x⁺) − h(x)‖² − ‖h(x⁻) − h(x)‖²). Every method steps
along Σ α_i ∇f_i, and is only a rule for α: a contrastive loss has it in closed form (Table 1), and
the paper takes it from a one-class SVM over the ∇f_i (Eq. 7). Each part uses only those above it.

    I    The paper: `triplet_values`, Table 1, `triplet_kernel`, `solve_dual` and `scp_step`.
    II   Beyond it: a family of SVMs, its matrix-free solver, `Kernel` and `svm_loss`.
    III  The experiment: `Config`, `augment`, `Encoder`, the rules, `training_steps` and `evaluate`.
    IV   Files and the command line: `load_images`, `run`, `load_encoder` and `main`.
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
import random
import re
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
import threading
import time
import unicodedata
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import InitVar, asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple, NoReturn

import filelock
import numpy as np
import scipy
import torch
import torch.nn.functional as F
import torchvision
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.models.resnet import BasicBlock
from tqdm import tqdm

__version__ = "0.3.0"

Array = NDArray[np.float64]
Triplets = Tensor | Sequence[Tensor]  # rows [n, 3]; or a miner's three columns, as a list or tuple
MAX_BYTES = 16 * 2**30  # the most host memory given to decoded images, or to per-triplet gradients


class Diverged(ValueError):
    """NaN or infinity where numbers were needed."""


class Interrupted(KeyboardInterrupt):
    """A run was asked to stop, and has been saved."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


# ==================================================================================================
# PART I. THE PAPER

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
    """f = ½(‖z⁺ − z‖² − ‖z⁻ − z‖²) for embeddings [m, d], as given -> [n], in float32 or wider."""
    return _values(_as_embeddings(z), _as_rows(triplets, len(z)).to(z.device))


def _values(z: Tensor, rows: Tensor) -> Tensor:
    (a, p, n), (m, d), dtype = rows.T, z.shape, torch.promote_types(z.dtype, torch.float32)
    z = z.double()  # f is a small difference of large terms, and TF32 and autocast spare float64
    if len(a) * d <= m * m:
        anchor, positive, negative = (z.index_select(0, i) for i in (a, p, n))
        f = 0.5 * ((positive - anchor).square() - (negative - anchor).square()).sum(1)
    else:  # many triplets: look them up among the m² inner products
        z = z - z.detach().mean(0)
        half = (0.5 * z.square().sum(1) - z @ z.T).flatten()  # ½‖z_j − z_i‖² − ½‖z_i‖² at (i, j)
        f = half.index_select(0, a * m + p) - half.index_select(0, a * m + n)
    return f.to(dtype)


def _as_embeddings(z: Any, normalize: bool = False) -> Tensor:
    fits = isinstance(z, Tensor) and z.ndim == 2
    _require(fits, "the embeddings must be one tensor [m, d]; svm_loss can get it by forward=")
    if not normalize:
        return z
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    length = z.norm(dim=1, keepdim=True)
    return z / torch.where(length > 0, length, 1)


def _is_columns(triplets: Any) -> bool:
    return isinstance(triplets, list | tuple) and any(map(torch.is_tensor, triplets))


def _as_rows(triplets: Any, m: int = sys.maxsize, mined: bool = False) -> Tensor:
    """Triplets among m views as int64 [n, 3]. There may be none only if they were mined."""
    if _is_columns(triplets):
        fits = len(triplets) == 3 and len({np.shape(column) for column in triplets}) == 1
        _require(fits, "listed tensors must be a triplet miner's three columns; stack rows in one")
        triplets, mined = torch.stack([*map(torch.as_tensor, triplets)], 1), True
    t = torch.as_tensor(triplets)
    if mined and not t.numel():
        return t.long().reshape(0, 3)
    fits = t.ndim == 2 and t.shape[1] == 3 and len(t) > 0 and not t.is_floating_point()
    _require(fits, f"triplets must be integers [n, 3] with n >= 1, not {t.dtype} {list(t.shape)}")
    t = t.to(torch.int64, copy=True)
    _require(((t >= 0) & (t < m)).all(), "triplets must index the views, from 0")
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
    ridge: float = 0.0125,  # for "sparsemax", the row that Part II adds to the table
    normalize: bool = True,
) -> Tensor:
    """Σ_anchors φ(Σ_negatives ψ(f)), with z scaled to unit length unless `normalize` is off."""
    z = _as_embeddings(z, normalize)
    rows = _as_rows(triplets, len(z)).to(z.device)
    terms = _Terms(name, _values(z, rows), rows[:, 0], tau, eps, c, ridge)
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
    """Each ∇f_i over the trainable parameters, [n, p]. It runs a copy of the model."""
    held = (t for m in model.modules() for t in vars(m).values() if isinstance(t, Tensor))
    model = copy.deepcopy(model, {id(t): t.detach() for t in held if not t.is_leaf})
    with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        f = triplet_values(model(views), triplets)
        return _jacobian(f, _trainable(model, f))


def triplet_kernel(model: nn.Module, views: Any, triplets: Triplets) -> Tensor:
    """Eq. 13: K_ij = ∇f_i · ∇f_j, [n, n]. It runs a copy of the model."""
    J = triplet_gradients(model, views, triplets)
    return _gram(J).to(J.dtype)


def _jacobian(f: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """J = ∂f/∂ω, [n, p]. BatchNorm couples the views, so each row is a whole backward pass."""
    _require_room(len(f), weights, f.device)
    J = f.new_empty(len(f), sum(w.numel() for w in weights))
    for i in range(len(f)):
        torch.cat([g.flatten() for g in _gradients(f[i], weights)], out=J[i])
    return J


def _gradients(f: Tensor, weights: Sequence[Tensor], v: Tensor | None = None) -> list[Tensor]:
    with torch.autocast(f.device.type, enabled=False):
        found = torch.autograd.grad(f, weights, v, retain_graph=True, materialize_grads=True)
    return [g.to_dense() for g in found]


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
    cause = f"exact gradients of {n} triplets need {need >> 30} GiB, and the limit is {room >> 30}"
    _require(need <= room, f"{cause}; use fewer triplets, or the fast step (no --exact)")


def _trainable(model: nn.Module, f: Tensor) -> list[Tensor]:
    """The trainable parameters, once it is certain that autograd shows all of f's gradient."""
    weights: list[Tensor] = [w for w in model.parameters() if w.requires_grad]
    _require(weights, "the model has no trainable parameters; unfreeze some")
    _require(f.requires_grad, "the model's output does not depend on its parameters")
    if any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in _graph(f)):
        grads = [w.grad for w in weights]  # such a node may run a backward pass of its own
        try:
            model.zero_grad()
            _gradients(f.sum(), _leaves(f))
            _require(all(w.grad is None for w in weights), "it wrote .grad")
        except (RuntimeError, ValueError) as error:
            if _out_of_memory(error):
                raise
            cause = "a layer's backward pass hides its gradients, or cannot be repeated"
            raise ValueError(f"{cause}; to checkpoint, pass use_reentrant=False") from error
        finally:
            for w, grad in zip(weights, grads, strict=True):
                w.grad = grad
    return weights


def _leaves(f: Tensor) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from f would write."""
    return [node.variable for node in _graph(f) if hasattr(node, "variable")]


def _graph(f: Tensor) -> Iterable[Any]:
    nodes: dict[Any, None] = {}
    stack = [f.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes[node] = None
            stack += [parent for parent, _ in node.next_functions]
    return nodes


def _out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


# The dual (Eq. 7) and Algorithm 1 -----------------------------------------------------------------


@dataclass(frozen=True)
class DualSolution:
    """A feasible α with its certificate: Δ = Σ α_i ∇f_i obeys ‖Δ − Δ*‖² ≤ gap (÷ eta)."""

    alpha: Tensor
    f: Tensor
    value: float  # of Eq. 7
    rho: float  # the best ρ of Eq. 6 for this Δ; the smallest, where several are as good
    gap: float  # Eq. 6's value minus Eq. 7's
    solver: str  # "cvxopt", "scipy", "matrix-free" or "closed-form"
    step_norm: float = math.nan  # ‖Δ‖
    products: int = 0  # with K, by the matrix-free solver

    @property
    def support(self) -> Tensor:
        """Which triplets are support vectors: α > 0 beyond rounding. Boolean [n]."""
        return self.alpha * len(self.alpha) > 1e-6


def solve_dual(
    K: Tensor | ArrayLike, f: Tensor | ArrayLike, C: float, solver: str = "auto"
) -> DualSolution:
    """Eq. 7: max α·f − ½αᵀKα subject to 0 ≤ α ≤ C and Σα = 1, by CVXOPT or else scipy."""
    device = next((x.device for x in (f, K) if isinstance(x, Tensor)), None)
    K, f = _to_host(K, "K"), _to_host(f, "f")
    alpha, solver = _solve_qp(K, f, C, solver)
    square = max(float(alpha @ K @ alpha), 0)  # ‖Δ‖²
    return DualSolution(
        alpha=torch.as_tensor(alpha, device=device),
        f=torch.as_tensor(f, device=device),
        value=float(alpha @ f) - square / 2,
        rho=-_pivot(f - K @ alpha, C),  # Eq. 12, its sign corrected: ∇f_j·Δ − f_j
        gap=_gap(alpha, f - _pivot(f, C) - K @ alpha, C),
        solver=solver,
        step_norm=math.sqrt(square),
    )


def scp_step(
    model: nn.Module, optimiser: torch.optim.Optimizer, views: Any, triplets: Triplets, C: float
) -> DualSolution:
    """One step of Algorithm 1, as printed. Repeated over batches, that is the whole algorithm."""
    f = triplet_values(model(views), triplets)
    J = _jacobian(f, _trainable(model, f))  # Eq. 5: linearise f
    solution = solve_dual(_gram(J), f, C)  # Eqs. 13 and 7: the SVM with the tangent kernel
    optimiser.zero_grad()
    f.backward(solution.alpha.to(f))  # Eq. 8: Δ = Σ α_i ∇f_i
    optimiser.step()  # ω ← ω − ηΔ
    return solution


# Solvers of Eq. 7, and their safeguards -----------------------------------------------------------


def _to_host(x: Tensor | ArrayLike, name: str) -> Array:
    array = np.array(x.double().numpy(force=True) if isinstance(x, Tensor) else x, np.float64)
    if not np.isfinite(array).all():
        raise Diverged(f"{name} is not finite: it holds NaN or infinity; check what produced it")
    return array


def _require_feasible(n: int, C: float, total: float = 1) -> None:
    cause = f"{n} weights of at most C = {C:g} cannot sum to {total:g}"
    remedy = f"raise C to {total / n:g} or more, or use more triplets"
    cause += ", the share of one anchor" * (total < 1)
    _require(n * C >= total * (1 - 1e-12), f"the dual is infeasible: {cause}; {remedy}")


def _pivot(r: Array, C: float) -> float:
    """The last r to get any weight, if the largest are filled to C until the weights sum to 1."""
    return float(np.sort(r)[-min(max(math.ceil(1 / C - 1e-12), 1), len(r))])


def _gap(alpha: Array, r: Array, C: float) -> float:
    """The duality gap at a feasible α, given r = f − Kα: max over feasible β of (β − α)·r."""
    r = r - _pivot(r, C)
    return float(np.where(r > 0, min(C, 1) - alpha, -alpha) @ r)


def _solve_qp(K: Array, f: Array, C: float, solver: str) -> tuple[Array, str]:
    """The α of the first solver whose answer its gap certifies, and that solver's name."""
    fits = f.ndim == 1 and len(f) and K.shape == (len(f), len(f))
    _require(fits, f"K must be [n, n] and f [n] with n >= 1, not {K.shape} and {f.shape}")
    _require_feasible(len(f), C)
    C, (K, f) = min(float(C), 1.0), _rescale(K, f - _pivot(f, C))
    for name, rough in _answers(K, f, C, np.ones((1, len(f))), solver):
        for alpha in (_polish(rough, K, f, C), rough, np.full(len(f), C)):  # the last, if nC = 1
            if abs(alpha.sum() - 1) <= 1e-12 and _gap(alpha, f - K @ alpha, C) <= 1e-8:
                return alpha, name
    raise ValueError(f"no certified solution of the dual by {solver}; check that K is a kernel")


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


def _answers(K: Array, f: Array, C: float, A: Array, solver: str) -> Iterator[tuple[str, Array]]:
    """Each solver's α, where the entries of Aα are equal and sum to 1. One that fails has none."""
    solvers = {"cvxopt": _solve_cvxopt, "scipy": _solve_scipy}
    _require(solver in ("auto", *solvers), f"unknown solver {solver!r}; use auto, cvxopt or scipy")
    for name in solvers if solver == "auto" else [solver]:
        with contextlib.suppress(ImportError, ArithmeticError, ValueError):
            yield name, _to_host(solvers[name](K, f, C, A), "α").ravel().clip(0, C)


def _solve_cvxopt(K: Array, f: Array, C: float, A: Array) -> ArrayLike:
    from cvxopt import matrix, solvers, spmatrix  # here, so that scipy can stand in without it

    n, totals = len(f), matrix(1 / len(A), (len(A), 1))
    box = spmatrix([-1.0] * n + [1.0] * n, range(2 * n), [*range(n)] * 2)
    bounds = matrix([0.0] * n + [C] * n)
    options = {"show_progress": False, "abstol": 1e-12, "reltol": 1e-12, "feastol": 1e-10}
    answer = solvers.qp(matrix(K), matrix(-f), box, bounds, matrix(A), totals, options=options)
    _require(answer["status"] == "optimal", "not solved")
    return answer["x"]


def _solve_scipy(K: Array, f: Array, C: float, A: Array) -> ArrayLike:
    return scipy.optimize.minimize(
        lambda alpha: (0.5 * alpha @ K @ alpha - alpha @ f, K @ alpha - f),
        1 / (len(A) * A.sum(1) @ A),
        jac=True,
        method="SLSQP",
        bounds=[(0, C)] * len(f),
        constraints=scipy.optimize.LinearConstraint(A, 1 / len(A), 1 / len(A)),
        options={"ftol": 1e-16, "maxiter": 2000},
    ).x


def _polish(alpha: Array, K: Array, f: Array, C: float) -> Array:
    """Make a solver's answer exact, if it shows which α are on their bounds."""
    r = f - K @ alpha
    alpha = (alpha + r - _pivot(r, C)).clip(0, C)  # a gradient step lands on the active bounds
    if (free := (alpha > 0) & (alpha < C)).any():  # on the rest, f − Kα must be constant
        alpha[free] += (1 - alpha.sum()) / free.sum()
        centring = np.eye(free.sum()) - 1 / free.sum()
        system = centring @ K[np.ix_(free, free)] @ centring
        move = np.linalg.lstsq(system, centring @ (f - K @ alpha)[free], 1e-12)[0]
        alpha[free] += centring @ move
    return alpha.clip(0, C)


# ==================================================================================================
# PART II. BEYOND THE PAPER

# A family of SVMs ---------------------------------------------------------------------------------
#
#     max α·f − ½η αᵀKα − ½λ‖α‖²   subject to 0 ≤ α ≤ C, and each of G groups of α sums to 1/G
#
# with λ = ridge × n, and one group or one for each anchor. Eq. 7 is η = 1, λ = 0 and one group.


class _Feasible:
    """The family's constraints on α, given a label of each triplet's group."""

    def __init__(self, C: float, labels: NDArray[Any]) -> None:
        _, self.group, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)
        order, shuffled = labels.argsort(kind="stable"), (np.diff(labels) < 0).any()
        self.order: Any = order if shuffled else slice(None)  # puts each group's together
        self.back: Any = order.argsort() if shuffled else slice(None)
        self.starts, self.total = self.sizes.cumsum() - self.sizes, 1 / len(self.sizes)
        self.C = float(np.clip(C, self.total / self.sizes.min(), self.total))  # raised, if too low
        self.k = min(math.ceil(self.total / self.C - 1e-12), self.sizes.min())  # how many fill it

    def sums(self, x: NDArray[Any]) -> Array:
        return np.add.reduceat(x[self.order], self.starts, dtype=np.float64)

    def pivots(self, r: Array) -> Array:
        """Each group's `_pivot`, which is its k-th largest r."""
        if self.k == 1:
            return np.maximum.reduceat(r[self.order], self.starts)
        if self.total == 1:
            return np.partition(r, -self.k)[[-self.k]]
        return r[np.lexsort((-r, self.group))[self.starts + self.k - 1]]

    def centred(self, r: Array) -> Array:
        """r less its pivots. That changes no solution, and stops a large f rounding Kα away."""
        return r - self.pivots(r).repeat(self.sizes)[self.back]

    def project(self, v: Array, near: Array | None = None) -> Array:
        """The feasible α nearest to v: clip(v + t, 0, C), with the t that gives the right sums."""
        C, v = self.C, self.centred(v).clip(-self.C, self.C)  # now t is in [0, C], whatever v was
        low, high, t = (np.full(len(self.starts), x) for x in (0.0, C, C))
        if near is not None:  # a feasible guess at the answer
            t = ((self.total - self.sums(v * (near > 0))) / self.sums(near > 0)).clip(0, C)
        for _ in range(100):  # Newton's method on t, or bisection where that leaves the bracket
            alpha = (v + t.repeat(self.sizes)[self.back]).clip(0, C)
            excess = self.sums(alpha) - self.total
            low, high = np.where(excess > 0, low, t), np.where(excess > 0, t, high)
            done = (np.abs(excess) < 1e-14 * self.total) | (low == high)
            if done.all():
                break
            newton = t - excess / self.sums((alpha > 0) & (alpha < C)).clip(min=1)
            inside = (low < newton) & (newton < high)
            t = np.where(done, t, np.where(inside, newton, (low + high) / 2))
        return alpha


class _Dual:
    """One member of the family, all but its kernel."""

    def __init__(self, f: Tensor, groups: NDArray[Any], C: float, eta: float, ridge: float) -> None:
        self.f, self.feasible = _to_host(f, "f"), _Feasible(C, groups)
        self.eta, self.lam = eta, ridge * len(f)

    def best_response(self, r: Array) -> Array:
        """The feasible β that maximises h(β) = β·r − ½λ‖β‖². At r = f it solves the η = 0 dual."""
        r = self.feasible.centred(r)
        return self.feasible.project(r / self.lam if self.lam else np.sign(r))

    def certify(self, alpha: Array, K_alpha: Array, solver: str) -> DualSolution:
        """With r = f − ηKα, the gap is max h − h(α), and η‖Δ − Δ*‖² ≤ gap."""
        feasible, square = self.feasible, max(float(alpha @ K_alpha), 0)  # ‖Δ‖²
        r = feasible.centred(feasible.centred(self.f) - self.eta * K_alpha)
        beta = self.best_response(r)
        return DualSolution(
            alpha=torch.from_numpy(alpha),
            f=torch.from_numpy(self.f),
            value=float(alpha @ (self.f - self.lam * alpha / 2)) - self.eta * square / 2,
            rho=-float(feasible.pivots(self.f - self.eta * K_alpha - self.lam * beta).mean()),
            gap=max(float((beta - alpha) @ (r - self.lam * (beta + alpha) / 2)), 0.0),
            solver=solver,
            step_norm=math.sqrt(square) if self.eta else math.nan,
        )

    def solve_exactly(self, K: Array) -> DualSolution:
        """Given the whole of K. With one group it is Eq. 7, for the kernel ηK + λI."""
        P, feasible = self.eta * K + self.lam * np.eye(len(K)), self.feasible
        if feasible.total == 1:
            alpha, solver = _solve_qp(P, self.f, feasible.C, "auto")
            return self.certify(alpha, K @ alpha, solver)
        groups, scaled = np.eye(len(feasible.starts)), _rescale(P, feasible.centred(self.f))
        for solver, rough in _answers(*scaled, feasible.C, groups[:, feasible.group], "auto"):
            return self.certify(alpha := feasible.project(rough), K @ alpha, solver)
        raise ValueError("neither CVXOPT nor scipy could solve the dual; add a ridge")


def _sparsemax(t: _Terms) -> tuple[Tensor, Tensor]:
    """Σ_anchors max over the simplex of β·f − ½μ‖β‖², with μ = λ/G; and that β = max(x − θ, 0).

    It is G times the family at η = 0 with a group for each anchor, and never leaves the device.
    """
    f, place = t.f.double(), torch.arange(len(t.f), device=t.f.device)
    G = t.over_anchors(torch.ones_like(f)).round().clamp(min=1)
    mu = (t.ridge * len(f) / G).clamp(min=1e-100)
    x = ((f - t.max(f)) / mu).clamp(min=-2)  # β is 0 below −1, and the clamp keeps sums accurate
    order = x.detach().argsort(descending=True)
    order = order[t.group[order].argsort(stable=True)]  # by anchor, and then by falling x
    ranked, first = x.detach()[order], t.group[order]
    running = ranked.cumsum(0)
    above = (place - first + 1) * ranked > running - (running - ranked)[first] - 1  # x > θ
    support = torch.zeros_like(f).scatter(0, order, above.double())
    theta = (t.sum(x.detach() * support) - 1) / t.sum(support)
    beta = (x - theta).relu()
    value = t.over_anchors(t.max(t.f) + mu * theta) + 0.5 * mu * beta.square().sum()  # its dual's
    return value.to(t.f.dtype), beta.to(t.f.dtype)


_TABLE["sparsemax"] = _Row(lambda t: _sparsemax(t)[0], lambda t: _sparsemax(t)[1])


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


def _output_kernel(z: Tensor, rows: NDArray[np.int64]) -> Operator:
    """A cheap guess at K: that of a network whose parameters are its embeddings, plus a ridge."""
    used, index = np.unique(rows, return_inverse=True)
    x, rows = _to_host(z.detach()[torch.from_numpy(used).to(z.device)], "z"), index.reshape(-1, 3)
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
        else:  # as `_gap`, in each group
            slope = feasible.centred(r_new)
            gap = float(np.where(slope > 0, feasible.C - new, -new) @ slope)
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


_ONE_THREAD = threading.RLock()  # forward mode, and torch's choice of attention, are global


class _NoForwardMode(ValueError):
    """The model cannot give products with K, so its per-triplet gradients are needed."""


class _State:
    """What a model's modules and their helper objects hold, for passes that must leave no trace."""

    BOOKKEEPING = frozenset(vars(nn.Module()))
    COPIED = (set, torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

    def __init__(self, model: nn.Module, may_change: Callable[[Tensor], bool]) -> None:
        self.modules = list(model.modules())
        self.stores: Any = [s for m in self.modules for s in (m._parameters, m._buffers, vars(m))]
        held = (x for m in self.modules for x in vars(m).values() if hasattr(x, "__dict__"))
        opaque = (Tensor, ModuleType, dict, *self.COPIED)
        self.stores += [vars(x) for x in held if not (callable(x) or isinstance(x, opaque))]
        self.met: dict[int, Any] = {}  # by id
        self.contents = self.duplicate(self.read(), self.met)
        tensors = filter(torch.is_tensor, self.met.values())
        self.copies = {t: t.detach().clone() for t in tensors if not is_lazy(t) and may_change(t)}
        self.versions = {t: t._version for t in self.copies if not t.is_inference()}

    def read(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in s.items() if k not in self.BOOKKEEPING} for s in self.stores]

    def write(self, contents: list[dict[str, Any]]) -> None:
        for store, held in zip(self.stores, contents, strict=True):
            for name in set(store.keys()) - held.keys() - self.BOOKKEEPING:
                del store[name]
            for name, value in held.items():
                store[name] = value

    def duplicate(self, x: Any, stand_ins: dict[int, Any]) -> Any:
        """Copy containers and generators. A tensor stays, unless its id has a stand-in."""
        if (kind := type(x)) in (int, bool, float, str) or x is None:
            return x
        if kind in (dict, OrderedDict, defaultdict):
            twin = x.copy()
            twin.update({key: self.duplicate(item, stand_ins) for key, item in x.items()})
            return twin
        if kind in (list, tuple, deque):
            items = [self.duplicate(item, stand_ins) for item in x]
            return deque(items, x.maxlen) if kind is deque else kind(items)
        if isinstance(x, Tensor):
            return stand_ins.setdefault(id(x), x)
        return copy.deepcopy(x, stand_ins) if isinstance(x, self.COPIED) else x

    def forget_unchanged(self, device: torch.device) -> None:
        """Keep only the copies of tensors that were written to, be it through `.data`."""
        alike = [(t, c) for t, c in self.copies.items() if t.shape == c.shape and not t.is_sparse]
        equal = [(t == c).all().to(device) for t, c in alike]
        for (t, _), same in zip(alike, torch.stack(equal).tolist() if equal else [], strict=True):
            if same and (t.is_inference() or t._version == self.versions[t]):
                del self.copies[t]

    @contextlib.contextmanager
    def on_loan(self, tangents: Iterable[tuple[Tensor, Tensor]] = ()) -> Iterator[None]:
        """Lend the model a copy of this state, in which some weights may carry tangents."""
        stand_ins, own = {id(t): first.clone() for t, first in self.copies.items()}, self.read()
        with warnings.catch_warnings(action="ignore"):  # torch's set-up warns of its own JIT
            for w, tangent in tangents:
                stand_ins[id(w)] = forward_ad.make_dual(stand_ins.get(id(w), w.detach()), tangent)
        try:
            self.write(self.duplicate(self.contents, stand_ins))
            for m in self.modules:  # a pass that does not count must not involve the other ranks
                if isinstance(m, nn.parallel.DistributedDataParallel):
                    vars(m).update(forward=m.module, _static_graph_delay_allreduce_enqueued=True)
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.write(own)


class _Pass:
    """The one forward pass that counts, which can be replayed from all that it started with.

    If a model's output depends on nothing that a pass changes, nothing is copied until a replay.
    """

    def __init__(self, model: nn.Module, embed: Any, views: Any, stateless: bool = False) -> None:
        self.model, self.embed, self.views = model, embed, views
        self.inputs, self.record = set(map(id, tree_leaves(views))), _ForwardRules()
        self.gpus = list({w.device for w in model.parameters() if w.is_cuda})
        self.random = torch.get_rng_state(), [torch.cuda.get_rng_state(g) for g in self.gpus]
        if not stateless:
            self.before = _State(model, lambda t: True)
            self.views = _copied(views)  # the model may write to its input
        with torch.compiler.set_stance("force_eager"), self.record:  # compiled, it has no tangents
            self.z = embed(views)
        if not stateless:
            self.before.forget_unchanged(self.z.device)

    @cached_property
    def before(self) -> _State:
        return _State(self.model, lambda t: not t.requires_grad)

    @cached_property
    def after(self) -> _State:
        """For backward passes that must not count, since checkpointing runs layers again."""
        return _State(self.model, lambda t: t in self.before.copies and not t.requires_grad)

    def replay(self, tangents: Iterable[Any], triplets: Tensor) -> tuple[Tensor, ...]:
        """z, and the rates of z and of f as each weight moves along its tangent."""
        rules = _ForwardRules(self.record)
        with torch.random.fork_rng(self.gpus), torch.enable_grad(), forward_ad.dual_level():
            torch.set_rng_state(self.random[0])
            for gpu, state in zip(self.gpus, self.random[1], strict=True):
                torch.cuda.set_rng_state(state, gpu)
            try:
                with self.before.on_loan(tangents), sdpa_kernel(SDPBackend.MATH), rules:
                    z = self.embed(copy.deepcopy(self.views))
                f_dot = _tangent(_values(z, triplets))
            except Exception as error:  # most often a layer with no forward-mode rule
                cause = _NoForwardMode(str(error).partition("\n")[0])
                raise error if _out_of_memory(error) else cause from error
            z, z_dot = forward_ad.unpack_dual(z)
        if f_dot is None or z_dot is None:
            raise _NoForwardMode("its output carries no forward-mode derivative")
        return z.detach(), z_dot.detach(), f_dot.detach()


class Kernel:
    """Eq. 13's K for one step, as a rule is given it. It costs nothing until it is used."""

    def __init__(self, first: _Pass, f: Tensor, triplets: Tensor) -> None:
        self.first, self.f, self.triplets = first, f, triplets

    @cached_property
    def weights(self) -> list[Tensor]:
        """ω: all that the step would train, be it the model's or not, but no mere input."""
        model, passing = self.first.model, self.first.inputs | self.first.record.temporaries
        with self.first.after.on_loan():
            place = {w: i for i, w in enumerate(_trainable(model, self.f))}
        found = [t for t in _leaves(self.f) if isinstance(t, nn.Parameter) or id(t) not in passing]
        _require(found, "the model's output does not depend on its parameters")
        return sorted(found, key=lambda w: place.get(w, len(place)))

    def matrix(self) -> Tensor:
        """All of K in float64, the paper's way: by a backward pass for each triplet."""
        with self.first.after.on_loan(), torch.enable_grad():
            return _gram(_jacobian(self.f, self.weights))

    def __call__(self, v: Tensor) -> Tensor:
        """Kv = J(Jᵀv) in v's precision, by one backward pass and one forward-mode replay."""
        first, f, weights, dtype = self.first, self.f, self.weights, torch.result_type(v, 1.0)
        _require(v.shape == f.shape, f"K takes a tensor of shape {[len(f)]}, not {list(v.shape)}")
        if not all(id(w) in first.before.met for w in weights):
            raise _NoForwardMode("it trains a tensor that the model did not hold")
        with _ONE_THREAD:
            with first.after.on_loan():
                dz, *step = _gradients(f, [first.z, *weights], v := v.to(f))
            norm = torch.nn.utils.get_total_norm(step).double()
            unit = torch.exp2(torch.frexp(norm).exponent.double())  # keeps float16 in range
            step = [g / unit for g in step]
            z, z_dot, f_dot = first.replay(zip(weights, step, strict=True), self.triplets)
        # The replay must be the same function, with the same derivative: v·Kv = ‖Jᵀv‖². A model
        # that draws from NumPy's global generator, say, would give a wrong K.
        rounding, Kv = first.record.rounding, unit * f_dot.double()
        size = unit * dz.double().norm() * z_dot.double().norm()
        same = (z - first.z.detach()).double().norm() <= rounding * z.double().norm()
        if not same & (((v * Kv).sum() - norm**2).abs() <= rounding * size) & size.isfinite():
            raise _NoForwardMode("a second forward pass does not agree with the first")
        return Kv.to(dtype)


class _ForwardRules(torch.overrides.TorchFunctionMode):
    """Watches the first pass. Given that pass's watcher, it makes a replay true to it, and quicker.

    It keeps the tensors of each convolution, which autograd mostly keeps anyway.
    """

    ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
    in_checkpoint = staticmethod(lambda: torch._C._autograd._top_saved_tensors_default_hooks(True))

    def __init__(self, first: "_ForwardRules | None" = None) -> None:
        self.recorded: list[tuple[Tensor, Tensor, tuple[int, int]]] = []
        self.temporaries: set[int] = set()  # born in the pass, so no optimiser is training them
        self.replay, self.rounding = first and iter(first.recorded), 1e-5

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in (getattr(func, "__module__", "") or ""):
            cause = "the forward pass couples the ranks, by a gather or SyncBatchNorm"
            raise ValueError(f"{cause}, but each solves its own dual; embed its own batch alone")
        if func is Tensor.__deepcopy__:  # which would copy the whole data set behind a slice
            result = args[0].detach().clone()
        elif not torch.is_grad_enabled():  # `no_grad` would let tangents through
            with forward_ad._set_fwd_grad_enabled(False):
                result = func(*args, **kwargs)
        elif func is F.conv2d and len(args) == 7:  # as nn.Conv2d calls it
            result = self.convolution(*args)
        elif func is F.batch_norm and self.replay and kwargs["training"]:
            result = self.batch_norm(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        elif func in self.ATTENTION and not self.in_checkpoint():
            with sdpa_kernel(SDPBackend.MATH):  # as a replay must; a checkpoint would redo it fused
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (kwargs.get("requires_grad") or not result.requires_grad):
            self.temporaries.add(id(result))
        elif isinstance(result, Tensor) and result.itemsize < 8:  # a GPU may round float32 to TF32
            coarse = result.itemsize < 4 or not result.is_cpu
            self.rounding = max(self.rounding, 0.02 if coarse else 1e-3)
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


def _copied(views: Any) -> Any:
    with contextlib.suppress(Exception), _ForwardRules():  # without a copy, a replay will fail
        views = copy.deepcopy(views)
    return views


def _tangent(x: Tensor | None) -> Tensor | None:
    return None if x is None else forward_ad.unpack_dual(x).tangent


# The SVM step as a loss ---------------------------------------------------------------------------


def _solve_svm(
    dual: _Dual, rows: NDArray[np.int64], K: Kernel | None, exact: bool, tol: float
) -> DualSolution:
    if K is None or not dual.eta:
        return replace(dual.certify(dual.best_response(dual.f), 0 * dual.f, "closed-form"), gap=0.0)
    if not exact:
        try:
            M = _output_kernel(K.first.z, rows)
            return _solve_matrix_free(dual, lambda v: _to_host(K(torch.from_numpy(v)), "K"), M, tol)
        except _NoForwardMode as cause:
            warnings.warn(f"using exact gradients for this model: {cause}", stacklevel=3)
    return dual.solve_exactly(_to_host(K.matrix(), "K"))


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
    normalize: bool = True,
) -> tuple[Tensor, DualSolution]:
    """The dual's value, as a scalar whose gradient is the Δ of Eq. 8; and the dual's solution.

    `model(views)`, or `forward(model, views)`, gives the embeddings [m, d]. `triplets` may be a
    function that mines them from the detached embeddings; for mined ones, C is raised as far as
    feasibility needs. The dual is solved from products with K until ‖Δ − Δ*‖ ≤ tol × ‖Δ‖ is
    certain, or, if `exact`, from per-triplet gradients.
    """
    _require(0 < tol < math.inf, f"tol is {tol}, but must be positive")
    _require(C > 0, f"C is {C}, which is infeasible; it must be positive")
    for name, value in (("eta", eta), ("ridge", ridge)):
        _require(0 <= value < math.inf, f"{name} is {value}, but must be finite and not negative")
    if not (mined := callable(triplets) or _is_columns(triplets)):  # before the model is touched
        sizes = Counter((_as_rows(triplets)[:, 0] * bool(per_anchor)).tolist()).values()
        _require_feasible(min(sizes), C, 1 / len(sizes))

    def embed(views: Any) -> Tensor:
        return _as_embeddings(forward(model, views) if forward else model(views), normalize)

    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled() or eta > 0
    torch.clear_autocast_cache()  # K needs gradients, and a cast made under `no_grad` has none
    with _ONE_THREAD, torch.inference_mode(False), torch.set_grad_enabled(gradients):
        views = _copied(views) if inference else views  # autograd refuses inference tensors
        first = _Pass(model, embed, views) if eta else None
        z = first.z if first else embed(views)
        found = triplets(z.detach()) if callable(triplets) else triplets
        f = _values(z, rows := _as_rows(found, len(z), mined).to(z.device))
        solution = DualSolution(f.detach(), f.detach(), 0.0, math.nan, 0.0, "closed-form", 0.0)
        if len(on_host := rows.numpy(force=True)):
            dual = _Dual(f, on_host[:, 0] * bool(per_anchor), C, eta, ridge)
            K = Kernel(first, f, rows) if first else None
            solution = _solve_svm(dual, on_host, K, exact, tol)
    solution = replace(solution, alpha=solution.alpha.to(f), f=f.detach())
    return (solution.alpha * (f - solution.f)).sum() + solution.value, solution


def svm_backward(
    model: nn.Module, views: Any, triplets: Any, C: float, *, scale: float = 1.0, **options: Any
) -> DualSolution:
    """`svm_loss` with its options, and then the backward pass: add scale × Δ to `.grad`."""
    _require(math.isfinite(scale), f"scale is {scale}, but must be finite")
    with torch.enable_grad():
        loss, solution = svm_loss(model, views, triplets, C, **options)
        _require(loss.requires_grad, "there is no gradient; is the model frozen, or in inference?")
        with torch.autocast(loss.device.type, enabled=False):
            (scale * loss).backward()
    return solution


def label_triplets(labels: Tensor, n: int | None = None) -> tuple[Tensor, ...]:
    """As a miner's columns, at most n triplets whose negative alone has another label."""
    _require(n is None or n >= 1, f"n is {n!r}; use 1 or more, or None for all")
    labels = torch.as_tensor(labels)
    _require(labels.ndim == 1, f"labels must have shape [m], not {list(labels.shape)}")
    same = labels[:, None] == labels
    anchor, positive = same.clone().fill_diagonal_(False).nonzero().T
    pair, negative = (~same[anchor]).nonzero().T
    drawn = slice(None) if n is None else torch.randperm(len(pair), device=pair.device)[:n]
    return anchor[pair[drawn]], positive[pair[drawn]], negative[drawn]


# ==================================================================================================
# PART III. THE EXPERIMENT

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
# The defaults that depend on other settings. The last entry whose words all apply to a run wins:
# its method and data set; `data` and `quick` if they are given; `loss`, and `ours` for our methods.
DEFAULTS: dict[str, dict[str, Any]] = {
    "dataset": {"": "cifar10", "quick": "shapes", "data": "custom"},
    "triplets": {"": 100, "quick": 20, "loss": "all", "ours": "all"},
    "size": {"": 32, "stl10": 64},
    "fraction": {"": 1.0, "cifar10": 0.25},
    "width": {"": 64, "quick": 8},
    "stem_stride": {"": 1, "quick": 2},
    "epochs": {"": 50, "quick": 2},
    "batch_size": {"": 64, "quick": 16},
    "lr": {"": 0.0075, "infonce": 0.5, "ours": 0.4, "quick": 0.02, "quick ours": 0.3},
    "schedule": {"": "fixed", "infonce": "cosine", "ours": "cosine", "quick": "cosine"},
    "eta": {"": 1.0, "anchor-svm": 0.3},
    "ridge": {"": 0.0, "ours": 0.0125},
    "eps": {"": 0.0} | DEFAULT_EPS,
    "probe": {"": "cached", "cifar10": "augmented", "stl10": "augmented", "quick": "cached"},
}


def _flag(default: Any, text: str, valid: str | tuple[str, ...] = "") -> Any:
    """A field of Config. `valid` lists its choices, or gives its range as in "(0, 1]"."""
    return field(default=default, metadata={"help": text, "valid": valid})


def _within(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    closed = (interval[0] == "[" and value == low) or (interval[-1] == "]" and value == high)
    return low < value < high or closed


@dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings, and the command line's flags. The defaults are the paper's protocol."""

    method: str = _flag("svm", "anchor-svm and sparsemax are ours, not the paper's", METHODS)
    triplets: int | str = _flag(None, "triplets in a step: a number, or all")
    dataset: str = _flag(None, "the protocol", tuple(CHANNELS))
    data: PathLike | None = _flag(None, "a folder or archive of images (default: download them)")
    size: int = _flag(None, "side of a view in pixels", "[8, 1024]")
    fraction: float = _flag(None, "share of the training images to pretrain on", "(0, 1]")
    holdout: float = _flag(0.0, "share of training images held out for validation", "[0, 1)")
    strength: float = _flag(1.0, "strength of the augmentations; 0 turns them off", "[0, 2.5]")
    width: int = _flag(None, "channels of the ResNet's first stage", "[1, inf)")
    stem_stride: int = _flag(None, "stride of the first convolution", "[1, inf)")
    centre: bool = _flag(False, "subtract the batch mean before normalising; not in the paper")
    epochs: int = _flag(None, "pretraining epochs", "[1, inf)")
    batch_size: int = _flag(None, "images per batch, with two views of each", "[2, inf)")
    lr: float = _flag(None, "learning rate", "[0, inf)")
    schedule: str = _flag(None, "of the learning rate", ("fixed", "cosine"))
    momentum: float = _flag(0.9, "SGD momentum", "[0, 1)")
    weight_decay: float = _flag(1e-4, "SGD weight decay", "[0, inf)")
    C: float = _flag(0.15, "cap on each alpha, for the SVMs and hardest; 1 is no cap", "(0, inf)")
    eta: float = _flag(None, "weight of the SVM's kernel", "[0, inf)")
    ridge: float = _flag(None, "mean slack, for the SVMs and sparsemax", "[0, inf)")
    exact: bool = _flag(False, "solve the SVM the paper's way: per-triplet gradients and CVXOPT")
    tol: float = _flag(0.1, "bound on the fast SVM step's relative error", "(0, inf)")
    tau: float = _flag(0.07, "temperature of infonce, dcl and soft-triplet", "(0, inf)")
    eps: float = _flag(None, "Table 1's epsilon", "[0, inf)")
    c: float = _flag(4.0, "slope of modified-triplet's sigmoid", "(0, inf)")
    probe: str = _flag(None, "augmented is the paper's", ("augmented", "cached"))
    probe_epochs: int = _flag(50, "epochs of the linear probe", "[1, inf)")
    bfloat16: bool = _flag(False, "pretrain under bfloat16 autocast")
    seed: int = _flag(0, "seed of the weights, views and triplets", "[0, 4294967295]")
    device: str = _flag("auto", "cpu, cuda or cuda:N; auto takes CUDA where there is one")
    out: PathLike | None = _flag(None, "the run's folder (default: under runs/, by its settings)")
    quick: bool = _flag(False, "a small network for two epochs, by the defaults above")
    defaulted: InitVar[Any] = None  # what was filled in, which `dataclasses.replace` passes on

    def __post_init__(self, defaulted: dict[str, Any] | None) -> None:
        ours, filled = self.method in ("anchor-svm", "sparsemax"), {}
        kinds = {"data": self.data, "quick": self.quick, "loss": self.method in LOSSES}
        words = {self.method, *(word for word, on in (kinds | {"ours": ours}).items() if on)}
        for f in fields(self):
            value, valid = getattr(self, f.name), f.metadata["valid"]
            choices = DEFAULTS.get(f.name, {"": f.default}).items()
            default = [x for when, x in choices if {*when.split()} <= {*words, self.dataset}][-1]
            if value is None or value == (defaulted or {}).get(f.name):
                stale = f"{f.name} is {value!r}, the default of the Config that this one replaces"
                _require(value in (None, default), f"{stale}, not {default!r}; build a new Config")
                value = filled[f.name] = default
            must = f"--{f.name.replace('_', '-')} is {value!r}, but must be"
            if isinstance(valid, tuple):
                _require(value in valid, f"{must} one of {', '.join(valid)}")
            elif valid:
                kind, noun = (numbers.Integral, "whole ") if f.type is int else (numbers.Real, "")
                fits = isinstance(value, kind) and _within(float(value), valid)
                _require(fits, f"{must} a {noun}number in {valid}")
            if f.type in (int, float, bool, str):  # plain values, so that checkpoints load safely
                value = f.type(value)
            vars(self)[f.name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        vars(self)["defaulted"] = filled

        if self.triplets != "all":
            most = _count_triplets(self.batch_size)
            fits = str(self.triplets).isdecimal() and 1 <= int(self.triplets) <= most
            must = f"'all' or a number from 1 to {most}, as a batch of {self.batch_size} has"
            _require(fits, f"--triplets is {self.triplets!r}, but must be {must}")
            vars(self)["triplets"] = int(self.triplets)
        if self.method == "anchor-svm" and self.triplets != "all":  # an anchor may have just one
            _require_feasible(1, self.C, 1 / min(self.n, 2 * self.batch_size))
        elif self.method in (*SVMS, "hardest"):
            _require_feasible(self.n, self.C)
        _require(self.data != "", "--data is empty; give a folder or archive of images")
        _require(self.data or self.dataset != "custom", "--dataset custom needs --data PATH")

    @property
    def n(self) -> int:
        """The number of triplets in a step."""
        return _count_triplets(self.batch_size) if self.triplets == "all" else int(self.triplets)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, given the images."""
        incidental = ("data", "device", "out", "quick")
        return {name: value for name, value in asdict(self).items() if name not in incidental}

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings less those at a constant default, so that a new field renames no folder."""
        constant = vars(Config) | {"eta": 1.0, "ridge": 0.0}
        return {name: value for name, value in self.settings.items() if value != constant[name]}

    @property
    def folder(self) -> Path:
        """Where the run is kept: `out`, or a name that no run with other settings has."""
        digest = _digest([self.chosen, self.data and os.path.abspath(self.data)])[:8]
        name = f"{self.dataset}-{self.method}-{self.triplets}-seed{self.seed}-{digest}"
        return Path(self.out or Path("runs", name)).expanduser()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# Views --------------------------------------------------------------------------------------------


def augment(images: Tensor, size: int, strength: float = 1.0) -> Tensor:
    """One random view of each image, uint8 [N, 3, S, S] -> [N, 3, size, size] in [0, 1].

    At strength 1: a crop of area 0.2–1, a flip, colour jitter (0.4, 0.4, 0.4, 0.1) in a random
    order with probability 0.8, and grey with probability 0.2. All are drawn per image.
    """
    boxes = _crop_boxes(images, min_area=0.2**strength)
    flips = torch.rand(len(images), device=images.device) < 0.5 * min(strength, 1)
    x = _resized_crop(images, boxes, flips, size)
    u = torch.rand(len(x), 10, device=x.device)
    amounts = (2 * u[:, :4] - 1) * strength * (u[:, 4:5] < 0.8)
    x = _jitter(x, 1 + 0.4 * amounts[:, :3], 0.1 * amounts[:, 3], order=u[:, 5:9].argsort(1))
    return torch.where(u[:, 9].view(-1, 1, 1, 1) < 0.2 * strength, _grey(x), x)


def _crop_boxes(images: Tensor, min_area: float) -> Tensor:
    """(top, left, height, width) per square image: the first of ten draws that fits, else all."""
    side, u = images.shape[-1], torch.rand(3, len(images), 10, device=images.device)
    area = side**2 * (min_area + (1 - min_area) * u[0])
    aspect = (4 / 3) ** (2 * u[1] - 1)
    extents = torch.stack([area / aspect, area * aspect], 2).sqrt().round()  # [N, 10, 2]
    fits, first = ((extents >= 1) & (extents <= side)).all(2, keepdim=True).byte().max(1, True)
    extent = torch.where(fits > 0, extents.take_along_dim(first, 1), side)[:, 0]  # [N, 2]
    return torch.cat([(u[2, :, :2] * (side - extent + 1)).floor(), extent], 1)


def _resized_crop(images: Tensor, boxes: Tensor, flips: Tensor, size: int) -> Tensor:
    """Antialiased bilinear resampling of each image's box, as one matrix per axis; then a flip."""
    start, extent = boxes[:, :2, None, None], boxes[:, 2:, None, None]  # [N, 2, 1, 1]
    source = torch.arange(images.shape[-1], device=images.device) + 0.5 - start
    target = (torch.arange(size, device=images.device)[:, None] + 0.5) * extent / size
    weights = (1 - (source - target).abs() / (extent / size).clamp(min=1)).clamp(min=0)
    weights = weights * ((source > 0) & (source < extent))  # [N, 2, size, S]
    weights = weights / weights.sum(3, keepdim=True)
    x = weights[:, :1] @ (images / 255) @ weights[:, 1:].mT
    return torch.where(flips.view(-1, 1, 1, 1), x.flip(3), x)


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


def new_encoder(config: Config) -> Encoder:
    """The encoder that a run with these settings starts from."""
    with torch.random.fork_rng([]):
        _reseed(torch.device("cpu"), config.seed, 0)
        return Encoder(config)


# Every method is a rule for α ---------------------------------------------------------------------

Rule = Callable[[Tensor, Tensor, Kernel], Tensor]  # f [n], triplets [n, 3], K -> α [n]
AddNegatives = Callable[[Encoder, Tensor], Tensor]  # views [2B, ...] -> embeddings [2B, k, d]
Log = dict[str, Any]  # a step's figures, to which our own rules add


def _loss_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """A row of Table 1, scaled as NT-Xent is: the mean over all 2B anchors, over τ."""
    t = _Terms(config.method, f, triplets[:, 0], config.tau, config.eps, config.c, config.ridge)
    scale = 1 / (2 * config.batch_size * t.tau)
    log["loss"] = scale * t.row.loss(t)
    return scale * t.row.alpha(t)


def _svm_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """Eq. 7, or another member of its family."""
    rows, per_anchor = triplets.numpy(force=True), config.method == "anchor-svm"
    dual = _Dual(f, rows[:, 0] * per_anchor, config.C, config.eta, config.ridge)
    svm = _solve_svm(dual, rows, K, config.exact, config.tol)
    log |= {"loss": svm.value, "support_vectors": svm.support.sum(), "gap": svm.gap}
    log |= {"products": svm.products, "solver": svm.solver}
    log["capped"] = (svm.alpha >= dual.feasible.C * (1 - 1e-6)).sum()
    if config.eta:
        log["step_norm"] = svm.step_norm
        log["error_bound"] = math.sqrt(svm.gap / config.eta) / (svm.step_norm or 1.0)
    return svm.alpha.to(f)


def _hardest_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """Eq. 7 with K = 0: C on each of the largest f, up to a sum of 1."""
    return (1 - config.C * f.argsort(descending=True).argsort().to(f)).clamp(0, config.C)


def _uniform_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    return torch.full_like(f, 1 / len(f))


_RULES = {"hardest": _hardest_rule, "uniform": _uniform_rule}
_RULES |= dict.fromkeys(SVMS, _svm_rule) | dict.fromkeys(LOSSES, _loss_rule)


def _users_rule(rule: Rule, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    _to_host(f, "f")  # a run that has diverged is not the rule's fault
    alpha, returned = rule(f.clone(), triplets.clone(), K), f"the rule {_name(rule)!r} returned"
    shape = list(alpha.shape) if isinstance(alpha, Tensor) else type(alpha).__name__
    _require(shape == [len(f)], f"{returned} {shape}; α must be a tensor of shape {[len(f)]}")
    alpha = alpha.detach().to(f)
    _require(alpha.isfinite().all(), f"{returned} values that are not finite; α must be")
    return alpha


def _name(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


# Training: Algorithm 1's loop, for any rule -------------------------------------------------------


def train_step(
    encoder: Encoder,
    views: Tensor,
    triplets: Tensor,
    config: Config,
    rule: Rule | None = None,
    add_negatives: AddNegatives | None = None,
) -> tuple[Tensor, Log]:
    """Add Σ α_i ∇f_i to `.grad`, with α by `rule` or else the method's. Returns α and a log."""
    log: Log = {}
    rule = partial(_users_rule, rule) if rule else partial(_RULES[config.method], config, log)
    kind = "cuda" if views.is_cuda else "cpu"
    autocast = torch.autocast(kind, torch.bfloat16, config.bfloat16, cache_enabled=False)
    first = _Pass(encoder, autocast(encoder), views, stateless=True)
    f = _values(z := first.z, triplets)
    if add_negatives:  # constants, each set against its own anchor alone
        extra = autocast(add_negatives)(encoder, views).detach() - z.roll(len(z) // 2, 0)[:, None]
        f = torch.cat([f, (extra * z[:, None]).sum(2).T.flatten()])
        own = torch.arange(len(z), device=z.device).repeat(extra.shape[1])
        triplets = torch.cat([triplets, own[:, None].expand(-1, 3)])
    alpha = rule(f.detach(), triplets, Kernel(first, f, triplets))
    del first  # so that the backward pass frees what a replay would need
    f.backward(alpha)
    # The spread is the embeddings' RMS distance from their mean: 1 at best, and 0 after a collapse.
    f, spread = f.detach(), z.detach().var(0, correction=0).sum().sqrt()
    figures = {"loss": alpha @ f, "mean_f": f.mean(), "spread": spread}
    return alpha, figures | {"dimensions": dimensions(z.detach())} | log


def dimensions(z: Tensor) -> Tensor:
    """How many directions the rows spread in: (Σλ)² / Σλ², over their covariance's eigenvalues."""
    centred = z.double() - z.double().mean(0)
    covariance = centred.T @ centred
    return (covariance.diagonal().sum() ** 2 / covariance.square().sum()).nan_to_num()


def training_steps(
    encoder: Encoder,
    images: Tensor,
    config: Config,
    optimiser: torch.optim.Optimizer | None = None,
    first_step: int = 0,
    **hooks: Any,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Log]]:
    """Take the steps of a run one by one, and yield each one's views, triplets, α and log."""
    B, n = config.batch_size, None if config.triplets == "all" else config.n
    subset = subsets(len(images), config)[0].to(images.device)
    optimiser = optimiser or _sgd(encoder, config)
    steps = len(subset) // B
    first_epoch, skipped = divmod(first_step, steps)
    for epoch in range(first_epoch, config.epochs):
        random_state = _random_state(images.device)
        _reseed(images.device, config.seed, 1, epoch)
        optimiser.param_groups[0]["lr"] = _learning_rate(config, epoch)
        order = subset[torch.randperm(len(subset), device=images.device)]
        batches = order.split(B)[:steps]
        if epoch == first_epoch and skipped:  # the caller has restored the generators
            _set_random_state(images.device, random_state)
            batches = batches[skipped:]
        for batch in batches:
            views = augment(images[batch.repeat(2)], config.size, config.strength)
            triplets = sample_triplets(B, n, device=images.device)
            optimiser.zero_grad()
            alpha, log = train_step(encoder.train(), views, triplets, config, **hooks)
            optimiser.step()
            yield views, triplets, alpha, log


def subsets(count: int, config: Config) -> tuple[Tensor, Tensor]:
    """The training images to pretrain on, and those held out. Neither depends on the seed."""
    order = torch.from_numpy(np.random.RandomState(0).permutation(count))
    kept = count - math.ceil(config.holdout * count)
    pretrain = order[: min(round(config.fraction * count), kept)]
    _require(kept >= 2, f"only {kept} training images are left; add images or lower --holdout")
    fills = len(pretrain) >= config.batch_size or config.method == "none"
    cause = f"{len(pretrain)} pretraining images cannot fill a batch of {config.batch_size}"
    _require(fills, f"{cause}; lower --batch-size, or add images")
    return pretrain, order[kept:]


def _sgd(encoder: Encoder, config: Config) -> torch.optim.Optimizer:
    options = {name: getattr(config, name) for name in ("lr", "momentum", "weight_decay")}
    return torch.optim.SGD(encoder.parameters(), **options)


def _learning_rate(config: Config, epoch: int) -> float:
    """Fixed, or a cosine down to a tenth, stepped per epoch from epoch 0."""
    if config.schedule == "fixed":
        return config.lr
    return config.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * epoch / config.epochs)))


def _reseed(device: torch.device, *keys: int) -> None:
    """Seed the host's generator and this device's, but no other GPU's."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def _set_random_state(device: torch.device, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Turn gradients on and autocast off, and give the caller back its random state."""
    gpus, autocast = [device] * (device.type == "cuda"), torch.is_autocast_enabled(device.type)
    try:  # within an autocast block, even a disabled one, casts of the weights would go stale
        torch.set_autocast_enabled(device.type, False)
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_autocast_enabled(device.type, autocast)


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

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for tensor in (self.train, self.test, self.train_labels, self.test_labels):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def to(self, device: torch.device | str) -> "Images":
        held = [getattr(self, f.name) for f in fields(self)]
        return Images(*[x.to(device) for x in held[:4]], *held[4:])


def evaluate(
    features: Callable[[Tensor], Tensor],
    images: Images,
    *,
    probe: str = "cached",
    probe_epochs: int = 50,
    batch_size: int = 128,
    size: int | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    held_out: Tensor | None = None,
    checkpoint: "_Checkpoint | None" = None,
) -> dict[str, float]:
    """The percent `accuracy` of a linear probe on the test images, and `knn_accuracy`.

    `features` maps up to `batch_size` float images in [0, 1] to [N, d], in eval mode. If it is a
    module or a module's method, `device` defaults to that module's. `held_out` indexes training
    images, for a `validation_accuracy` by a probe that is fitted on the rest.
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
    kind = device.type  # the caller's autocast holds for its features, but not for the probe

    @torch.no_grad()
    @torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    def embed(batches: Iterable[Tensor]) -> Tensor:
        parts = []
        for batch in batches:
            parts.append(features(batch))
            if checkpoint:
                checkpoint.tick()
        _require(getattr(parts[0], "ndim", 0) == 2, "features must return one tensor [N, d]")
        return torch.cat(parts).float()

    def whole(x: Tensor) -> Tensor:
        batches = _progress(x.split(batch_size), "features")
        return embed(F.interpolate(b / 255, size, mode="bilinear", antialias=True) for b in batches)

    def augmented(index: Tensor) -> Tensor:
        boxes = _crop_boxes(data.train[:1].expand(len(index), -1, -1, -1), min_area=0.08)
        flips = torch.rand(len(index), device=device) < 0.5
        batches = zip(*(x.split(batch_size) for x in (index, boxes, flips)), strict=True)
        return embed(_resized_crop(data.train[i], box, flip, size) for i, box, flip in batches)

    def classify(fit: Tensor, test: Tensor, probe: str = probe, name: str = "test") -> Tensor:
        _reseed(device, seed, 2)
        if probe == "augmented":
            saved = checkpoint.state["probes"].setdefault(name, {}) if checkpoint else {}
            return linear_probe(
                lambda i: augmented(fit[i]), labels[fit], test, 10.0, probe_epochs, saved
            )
        std, mean = torch.std_mean(train[fit], 0)
        std = torch.where(std > 0, std, math.inf)
        test = test.clamp(*train[fit].aminmax(dim=0))  # or a unit that was silent would decide
        x = (train[fit] - mean) / std
        return linear_probe(lambda i: x[i], labels[fit], (test - mean) / std, 0.1, probe_epochs, {})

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
            predicted = classify(rest, train[held_out], name="validation")
            answers["validation_accuracy"] = predicted == labels[held_out]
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


def linear_probe(
    batch: Callable[[Tensor], Tensor],
    labels: Tensor,
    test: Tensor,
    lr: float,
    epochs: int,
    state: dict[str, Any],
) -> Tensor:
    """Fit a linear classifier to the features `batch(indices)`, and classify `test`.

    After each step, `state` holds all that is needed to carry on from there.
    """
    device = test.device
    linear = nn.Linear(test.shape[1], int(labels.max()) + 1, device=device)
    optimiser = torch.optim.SGD(linear.parameters(), lr, momentum=0.9)
    if state:
        linear.load_state_dict(state["linear"])
        optimiser.load_state_dict(state["optimiser"])
        _set_random_state(device, state["random"])
        order = state["order"].to(device)
    steps = math.ceil(len(labels) / 512)
    for step in _progress(range(state.get("steps", 0), epochs * steps), "probe"):
        epoch, within = divmod(step, steps)
        if within == 0:
            order = torch.randperm(len(labels), device=device)
        optimiser.param_groups[0]["lr"] = lr * 0.1 ** sum(epoch >= s * epochs for s in (0.6, 0.8))
        index = order.split(512)[within]
        optimiser.zero_grad()
        F.cross_entropy(linear(batch(index)), labels[index]).backward()
        optimiser.step()
        state.update(steps=step + 1, order=order, random=_random_state(device))
        state.update(linear=linear.state_dict(), optimiser=optimiser.state_dict())
    return linear(test).argmax(1)


def _knn(train: Tensor, labels: Tensor, test: Tensor, k: int = 20) -> Tensor:
    """Predict by the k nearest in cosine similarity s, each with a vote of exp(s / 0.07)."""
    train, classes, predictions = F.normalize(train), int(labels.max()) + 1, []
    for chunk in F.normalize(test).split(max(1, 2**25 // len(train))):
        s, nearest = (chunk @ train.T).topk(min(k, len(train)))
        votes = s.new_zeros(len(chunk), classes).scatter_add(1, labels[nearest], (s / 0.07).exp())
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def _progress(steps: Iterable[Any], label: str, total: int | None = None) -> Iterable[Any]:
    return tqdm(steps, label, total, leave=False, disable=None)  # on a terminal only


# ==================================================================================================
# PART IV. FILES AND THE COMMAND LINE

# Messages and stored files ------------------------------------------------------------------------

FORMAT_VERSION = 2  # of checkpoint.pt, encoder.pt and result.json
RUN_FILES = ("result.json", "encoder.pt", "checkpoint.pt")


def _say(message: str) -> None:
    tqdm.write(message, sys.stderr)


def _quoted(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(str(name)) for name in names[:most]) + more


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file atomically: `path` holds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        cause = f"cannot write {str(path)!r} ({error.__context__ or error}), so it is as it was"
        raise OSError(f"{cause}; free some disk space or fix the permissions, and retry") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _save(path: Path, content: dict[str, Any]) -> None:
    content = content | {"format_version": FORMAT_VERSION}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
        else:
            torch.save(tree_map_only(Tensor, Tensor.cpu, content), file)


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
        cause = f"{str(path)!r} is damaged, or was not written by this program"
        raise ValueError(f"{cause}; restore it, move it away, or choose another --out") from error
    _require(not newer, f"{str(path)!r} is from a newer release; upgrade ocsvm_contrastive")
    return content


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ocsvm_contrastive")


# Reading images -----------------------------------------------------------------------------------

IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = {  # HEIC cannot be decoded, and is listed so that it is named rather than skipped
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")  # name prefixes

Tree = dict[Path, tuple[str, ...]]  # each file, with the folders above it, outermost first


def load_images(path: PathLike, size: int = 32) -> Images:
    """Read an image, or a folder, zip or tar of them, as squares of `size` px. Cached on disk."""
    path, given = Path(path).expanduser().resolve(), str(path)
    _require(path.exists(), f"{given!r} does not exist; give a folder or archive of images")
    _require(isinstance(size, int) and size > 0, f"size is {size!r}, not a number of pixels")
    files: Tree = _walk(path) if path.is_dir() else {path: ()}
    stats = {str(file): file.stat() if file.exists() else file.lstat() for file in files}
    stamp = _digest([_SOURCE, [(k, s.st_size, s.st_mtime, s.st_ctime) for k, s in stats.items()]])
    cached = _cache() / f"images-{_digest([str(path), size])[:16]}.pt"
    images = None
    with contextlib.suppress(ValueError):  # a missing or damaged entry is made again
        entry = _load(cached, "stamp", "images")
        images = Images(**entry["images"]) if entry["stamp"] == stamp else None
    if images is None:
        _say(f"reading {str(path)!r}")
        with tempfile.TemporaryDirectory() as scratch:
            root, notes = path if path.is_dir() else path.parent, []
            if path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES:
                notes = _unpack(path, root := Path(scratch))
                files = _walk(root)
            images = _read_tree(files, root, size)
        images.notes.extend(notes)
        with contextlib.suppress(OSError):  # the cache only saves time
            _save(cached, {"stamp": stamp, "images": vars(images)})
    for note in images.notes:
        _say(f"note: {note}")
    return images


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


def _unpack(archive: Path, folder: Path) -> list[str]:
    """Extract files and folders, and nothing else. Returns notes for the user."""
    room, too_large = shutil.disk_usage(folder).free, f"it would fill the disk of {str(folder)!r}"
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                _require(sum(m.size for m in tar) < room, too_large)
                tar.extractall(folder, [m for m in tar if m.isfile() or m.isdir()], filter="data")
                tar.fileobj.seek(tar.offset)  # tarfile takes a cut between files for the end
                _require(tar.fileobj.read(2**20).startswith(bytes(512)), "it is cut short")
                odd = [m.name for m in tar if not (m.isfile() or m.isdir())]
            return [f"left out, as links or devices: {_quoted(odd)}"] if odd else []
        with zipfile.ZipFile(archive) as zipped:
            _require(sum(m.file_size for m in zipped.infolist()) < room, too_large)
            for member in zipped.infolist():
                with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 undeclared
                    member.filename = member.filename.encode("cp437").decode()
                member.filename = member.filename.replace("\\", "/")  # as Windows may write
                zipped.extract(member, folder)
        return []
    except Exception as error:  # each compression library has errors of its own
        remedy = "give a whole zip or tar, or a folder"
        raise ValueError(f"cannot unpack {str(archive)!r} ({error}); {remedy}") from error


def _read_tree(files: Tree, root: Path, size: int) -> Images:
    official = {_READERS[file.name]: file.parent for file in files if file.name in _READERS}
    _require(len(official) < 2, "the folder holds CIFAR-10 and STL-10; choose one with --dataset")
    for read, folder in official.items():
        return read(folder, size)

    pictures = {file: up for file, up in files.items() if file.suffix.lower() in IMAGE_SUFFIXES}
    others = f"only {_quoted([file.name for file in files]) or 'folders'}; unpack any archives, or"
    _require(pictures, f"found no images, {others} convert to {', '.join(IMAGE_FORMATS)}")
    train, test, notes = _label(pictures, root.name)
    if unused := [f.relative_to(root) for f in files if f not in train and f not in test]:
        notes.append(f"left out, as not images or not in a class of a split: {_quoted(unused)}")
    classes = sorted(set(train.values()) - {""})
    unseen = sorted(set(test.values()) - set(classes))
    remedy = "add or rename them, or give the training folder alone to pretrain on that"
    _require(not unseen, f"classes with no training images: {_quoted(unseen)}; {remedy}")
    if untested := sorted(set(classes) - set(test.values())):
        notes.append(f"classes with no test images: {_quoted(untested)}")

    names = [file.relative_to(root).as_posix() for file in train | test]
    x, n = torch.from_numpy(_decode_all(root, names, size)), len(train)
    index = {name: i for i, name in enumerate(classes)}
    y = torch.tensor([index.get(name, -1) for name in (train | test).values()])
    return Images(x[:n], x[n:], y[:n], y[n:], classes, notes, names[:n], names[n:])


def _decode_all(root: Path, names: list[str], size: int) -> NDArray[np.uint8]:
    pixels, unreadable, deep, lit = _allocate(len(names), size), [], [], False
    usual, PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_CHUNK, 2**26  # editors' notes
    for i, name in enumerate(_progress(names, "decoding")):
        try:
            with Image.open(root / name, formats=IMAGE_FORMATS) as image:
                is_deep = image.mode.startswith("I") or ";16" in str(image.tile)
                pixels[i] = _square(rgb := _upright_rgb(image, size), size)
            if is_deep:  # does it use more than 12 bits, a few hot pixels aside?
                deep.append(name)
                lit |= (np.asarray(rgb).max(2) > 16).sum() > 1 + rgb.width * rgb.height / 1000
        except Exception as error:  # each of Pillow's decoders has errors of its own
            unreadable.append(f"{name}: {error}".replace(f"{root}/", ""))
    PngImagePlugin.MAX_TEXT_CHUNK = usual
    _require(not unreadable, f"unreadable images: {_quoted(unreadable)}; convert or remove them")
    dark = f"the 16-bit images ({_quoted(deep)}) use at most 12 bits, and would be nearly black"
    _require(lit or not deep, f"{dark}; scale them to their declared bit depth")
    return pixels


def _allocate(count: int, size: int) -> NDArray[np.uint8]:
    cause = f"{count} images of {size} px exceed the memory limit of {MAX_BYTES >> 30} GiB"
    _require(count * 3 * size**2 <= MAX_BYTES, f"{cause}; lower --size or use fewer images")
    return np.empty((count, 3, size, size), np.uint8)


def _upright_rgb(image: Image.Image, size: int) -> Image.Image:
    image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a reduced scale
    tags = getattr(image, "tag_v2", {})
    bits = min(16, *tags.get(ExifTags.Base.BitsPerSample, [16]))
    planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    misread = planes and bits > 8 and image.info["compression"] == "raw"
    _require(not misread, "Pillow misreads an uncompressed 16-bit TIFF with separate planes")
    image.load()
    with contextlib.suppress(Exception):  # it turns the pixels first, then may trip on odd tags
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        grey = np.asarray(image) / np.float32(1 if image.mode == "F" else 2**bits - 1)
        _require(grey.min() >= 0 and grey.max() <= 1, "values are neither 16-bit nor in [0, 1]")
        image = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _square(image: Image.Image, size: int) -> NDArray[np.uint8]:
    return np.asarray(ImageOps.fit(image, (size, size))).transpose(2, 0, 1)


# Splits and classes, by the folders' names --------------------------------------------------------

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval", "dev", "holdout")
FILLER = "(?:sets?|data|images?|imgs?|pics|photos|split)"  # as in training_set


def _label(tree: Tree, root: str) -> tuple[dict[Path, str], dict[Path, str], list[str]]:
    """The class of each training and test image ("" without labels), and notes for the user."""
    training, tests = _splits(tree) or (tree, [])
    train = _folder_names(training, depth := _wrappers(training))
    if 2 * len(train) <= len(training):
        return dict.fromkeys(training, ""), {}, ["no class folders: there will be no probe"]
    if training is tree and not _split_names([root, *tree[min(train)][:depth]], TRAIN_NAMES):
        nested = sorted({name for file, name in train.items() if len(tree[file]) > depth + 1})
        cause = f"the folders {_quoted(nested)} hold further folders, so the classes are unclear"
        _require(not nested, f"{cause}; move the classes under train/, or give the inner folder")
    classes = set(train.values())
    for part in tests:  # its classes are at the first depth that has any of the training set's
        levels = [_folder_names(part, level) for level in range(max(map(len, part.values())))]
        known = [names for names in levels if classes & set(names.values())]
        if found := known or [names for names in levels if len(set(names.values())) > 1]:
            return train, found[0], []

    members: dict[str, list[Path]] = {}
    for file, name in train.items():
        members.setdefault(name, []).append(file)
    random, test = np.random.RandomState(0), {}
    for group in members.values():
        for i in sorted(random.permutation(len(group))[: (len(group) + 3) // 5]):
            test[group[i]] = train.pop(group[i])
    return train, test, ["no labelled test split: a fixed 20% of each class is the test set"]


def _splits(tree: Tree) -> tuple[Tree, list[Tree]] | None:
    """The training split and the test splits, from the best down, if the folders are named so."""
    depth = _wrappers(tree)
    parts: dict[str, Tree] = {}
    for file, name in _folder_names(tree, depth).items():
        parts.setdefault(name, {})[file] = tree[file][depth + 1 :]
    for name, rest in _split_names(parts, TRAIN_NAMES).items():
        tests = [k for k, other in _split_names(parts, TEST_NAMES).items() if other == rest]
        same = [k for k in parts if k == name or k.casefold() in TRAIN_NAMES]
        alone = all(k in same + tests or "label" in k.casefold() for k in parts)  # "unlabelled"
        # "train" is also a class, so it takes two of these three signs.
        if sum([bool(tests), alone, any(parts[name].values())]) >= 2:
            return {f: parts[k][f] for k in same for f in parts[k]}, [parts[k] for k in tests]
    return None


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


def _wrappers(tree: Tree, level: int = 0) -> int:
    """How many folders wrap the images, leaving aside stray ones such as a preview."""
    names = _folder_names(tree, level).values()
    wraps = len(set(names)) == 1 and 2 * len(names) > len(tree)
    return _wrappers(tree, level + 1) if wraps else level


# The data sets ------------------------------------------------------------------------------------

OFFICIAL = {"cifar10": torchvision.datasets.CIFAR10, "stl10": torchvision.datasets.STL10}
STL10_FILES = ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin")


def _read_cifar10(folder: Path, size: int) -> Images:
    source = OFFICIAL["cifar10"]
    try:  # torchvision verifies each file before it unpickles any
        train, test = (source(folder.parent, split) for split in (True, False))
    except RuntimeError as error:
        raise ValueError(f"CIFAR-10 is missing or damaged; unpack {source.url} again") from error
    return _resized([train.data, test.data], [train.targets, test.targets], train.classes, size)


def _read_stl10(folder: Path, size: int) -> Images:
    """STL-10's labelled images, which are stored column by column. The paper uses no others."""
    remedy, each = f"unpack {OFFICIAL['stl10'].url} again", 3 * 96 * 96
    for name in STL10_FILES:
        _require((folder / name).is_file(), f"{name} is missing; {remedy}")
    pixels, labels = [], []
    for split in ("train", "test"):
        x, y = (np.fromfile(folder / f"{split}_{part}.bin", np.uint8) for part in "Xy")
        short = f"{split}_{'y' if len(x) > each * len(y) else 'X'}.bin"
        _require(len(x) == each * len(y) > 0, f"{short} is cut short; {remedy}")
        pixels.append(x.reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1))
        labels.append(y - 1)
    classes = "airplane bird car cat deer dog horse monkey ship truck"
    return _resized(pixels, labels, classes.split(), size)


_READERS = {"batches.meta": _read_cifar10} | dict.fromkeys(STL10_FILES, _read_stl10)


def _resized(splits: list[Any], labels: list[Any], classes: list[str], size: int) -> Images:
    train, test = (_allocate(len(split), size) for split in splits)
    for pixels, split in zip((train, test), splits, strict=True):
        for i, image in enumerate(split):
            pixels[i] = _square(Image.fromarray(image), size)
    y, test_y = (torch.tensor(split).long() for split in labels)
    return Images(torch.from_numpy(train), torch.from_numpy(test), y, test_y, classes)


def shapes(size: int, train: int = 2048, test: int = 1024) -> Images:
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


def load_dataset(config: Config) -> Images:
    """The images that a run with these settings uses. An official set is downloaded if need be."""
    size = config.size * 3 // 2 if config.dataset == "stl10" else config.size  # 64 is cut from 96
    if not (source := OFFICIAL.get(config.dataset)):
        return load_images(config.data, size) if config.data else shapes(size)
    folder = Path(config.data or _cache(), source.base_folder).expanduser()  # as torchvision has it
    if config.data:
        return load_images(folder if folder.is_dir() else config.data, size)
    with contextlib.suppress(ValueError):
        return load_images(folder, size)
    _say(f"downloading {source.url} to {str(_cache())!r}")
    patience = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(20)  # torchvision sets none, and tries a download twice
        fetch = torchvision.datasets.utils.download_and_extract_archive
        fetch(source.url, _cache(), filename=source.filename, md5=source.tgz_md5)
    except Exception as error:  # from the network, the archive or its checksum
        remedy = f"fetch {source.url} by hand, and add --dataset {config.dataset} --data FILE"
        raise ValueError(f"the download failed ({type(error).__name__}); {remedy}") from error
    finally:
        socket.setdefaulttimeout(patience)
    return load_images(folder, size)


# Which run a folder holds -------------------------------------------------------------------------

_RELEASED = "a304a6579099"  # what _SOURCE is, unless this file has been edited
_SOURCE = _digest(re.sub(rf"#.*|\s|{_RELEASED}", "", Path(__file__).read_text("utf-8")))[:12]


_TEXT = Path(__file__).read_text("utf-8").encode()
CODE = hashlib.sha1(b"blob %d\0" % len(_TEXT) + _TEXT).hexdigest()[:12]  # git's name for this file


def provenance(**functions: Any) -> dict[str, str]:
    """The code besides the released module that decides a run: an edit, and the given functions."""
    code = {"edit of the module": _SOURCE} if _SOURCE != _RELEASED else {}
    return code | {role: f"{_name(f)} {_fingerprint(f)}" for role, f in functions.items() if f}


def _fingerprint(function: Any) -> str:
    """A digest of a function's code and of all that it refers to, short of installed packages."""
    digest, seen, stack = hashlib.sha256(), {}, [function]
    while stack:
        if isinstance(x := stack.pop(), Tensor):
            digest.update(x.flatten().contiguous().view(torch.uint8).numpy(force=True).data)
        elif isinstance(x, str | bytes | numbers.Number | None):
            digest.update(repr(x).encode())
        elif id(x) not in seen:
            seen[id(x)] = x  # kept alive, so that no other object gets its id
            with contextlib.suppress(Exception):  # a file or a lock has no value to tell
                stack += _referents(x)
    return digest.hexdigest()[:8]


def _referents(x: Any) -> Iterable[Any]:
    if isinstance(x, list | tuple | set | frozenset):
        return x if isinstance(x, Sequence) else sorted(x, key=repr)
    if isinstance(x, dict | CodeType):
        return x.items() if isinstance(x, dict) else (x.co_code, x.co_consts, x.co_names)
    if not isinstance(x, FunctionType | type | ModuleType):
        return type(x), *x.__reduce_ex__(2)[1:3]
    home = x.__name__ if isinstance(x, ModuleType) else x.__module__ or ""
    file, known = getattr(sys.modules.get(home), "__file__", "") or "", sys.stdlib_module_names
    own = home != __name__ and home.split(".")[0] not in known and "-packages" not in file
    if isinstance(x, FunctionType):
        codes, cells = [x.__code__], [cell.cell_contents for cell in x.__closure__ or ()]
        for code in codes:  # it grows, by the functions and comprehensions inside
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        names = [x.__globals__.get(name) for code in codes for name in code.co_names if own]
        return x.__code__, x.__defaults__, x.__kwdefaults__, names, cells
    if not own:
        return [x.__name__]
    return [*vars(x).values(), *x.__bases__] if isinstance(x, type) else [Path(file).read_bytes()]


def _saved_files(config: Config, identity: dict[str, Any], after_step: Any) -> dict[str, Any]:
    """What the run's folder holds already, if it is this run, or this run with fewer epochs."""
    paths = [config.folder / name for name in RUN_FILES]
    saved = {path.name: _load(path, "config", "data_checksum") for path in paths if path.exists()}

    def refuse_if(fault: object, what: str) -> None:
        _require(not fault, f"{str(config.folder)!r} holds a run {what}; choose another --out")

    def same(what: str, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
        names = [k for k in ours | theirs if theirs.get(k) != ours.get(k) and k != "epochs"]
        changes = ", ".join(f"{k} was {theirs.get(k)}, not {ours.get(k)}" for k in names)
        refuse_if(changes, f"{what} ({changes})")

    images = {key: identity[key] for key in ("classes", "images")}
    for name, file in saved.items():
        same("with other settings", theirs := Config(**file["config"]).settings, config.settings)
        same("that other code made", file.get("code", {}), identity["code"])
        same("on other images", {key: file.get(key, images[key]) for key in images}, images)
        refuse_if(file["data_checksum"] != identity["data_checksum"], "on other images or labels")
        stopped = file.get("stopped") or file.get("stopped_early")
        refuse_if((stopped or file.get("steered")) and not after_step, "that after_step steered")
        if (epochs := theirs["epochs"]) == config.epochs:
            refuse_if(after_step and name == "result.json", "that has no steps left for after_step")
            continue
        done = len(file["history"]) if name == "checkpoint.pt" else epochs
        refuse_if(config.schedule != "fixed", f"of {epochs} epochs, a length that its cosine fixes")
        refuse_if(done > config.epochs, "that has trained for longer")
        refuse_if(stopped, "that after_step ended early")
    return saved


# Runs: pretrain, checkpoint, resume and score -----------------------------------------------------

SCORES = tuple(f"{k}accuracy" for k in ("", "cached_", "knn_", "untrained_knn_", "validation_"))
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
    history: list[dict[str, Any]]  # of the epochs before this one


def run(
    config: Config,
    *,
    rule: Rule | None = None,
    add_negatives: AddNegatives | None = None,
    after_step: Callable[[Step], object] | None = None,
    images: Images | None = None,
    deadline: float = math.inf,
) -> dict[str, Any]:
    """Pretrain and probe, and return what is written to result.json. A second call resumes.

    `rule(f, triplets, K)` gives α in place of the method. `add_negatives(encoder, views)` gives k
    more negatives for each view, as embeddings [2B, k, d]. `after_step(step)` may return True to
    end the pretraining. `images` saves reading the data set again.
    """
    hooks = {"rule": rule, "add_negatives": add_negatives}
    if (code := provenance(**hooks)) and not config.out:
        config = replace(config, out=f"{config.folder}-{_digest(code)[:8]}")
    device, folder, svm = find_device(config.device), config.folder, config.method in SVMS
    _require(not (add_negatives and (svm or rule)), "add_negatives is not for the SVMs or a rule")
    encoder = new_encoder(config).to(device)
    if svm and config.exact and config.eta:
        _require_room(config.n, list(encoder.parameters()), device)
    data = images or load_dataset(config)
    pretrain, held_out = subsets(len(data.train), config)
    counts = {"pretrain": len(pretrain), "train": len(data.train), "test": len(data.test)}
    identity: dict[str, Any] = {"config": asdict(config), "code": code}
    identity |= {"data_checksum": data.checksum, "classes": data.classes, "images": counts}
    result = _saved_files(config, identity, after_step).get("result.json")
    if result and result["config"]["epochs"] == config.epochs:
        _say(f"this run has finished already, in {str(folder)!r}")
        return result

    with _locked(folder), _isolated(device):
        saved = _saved_files(config, identity, after_step)  # now that no other run can change them
        for name in saved.keys() - {"checkpoint.pt"}:  # a shorter run's files move aside together
            if (epochs := saved[name]["config"]["epochs"]) != config.epochs:
                os.renames(folder / name, folder / f"epochs-{epochs}" / name)
        _announce(config, identity, device)
        data = data.to(device)
        state: dict[str, Any] = {"history": [], "stopped": False, "steered": False}
        state |= {"logs": [], "epoch_seconds": 0.0, "probes": {}, "probe_seconds": 0.0}
        state |= {"stretches": []} | saved.get("checkpoint.pt", {}) | identity
        checkpoint = _Checkpoint(folder / "checkpoint.pt", state, deadline)
        checkpoint.begin_stretch(config, device)
        state.setdefault("encoder", encoder.state_dict())
        with checkpoint.catching_signals():
            if rule or config.method != "none":
                _pretrain(encoder, data.train, config, checkpoint, after_step, **hooks)
            identity |= {"steered": state["steered"], "stretches": state["stretches"]}
            _save(folder / "encoder.pt", identity | {"encoder": encoder.state_dict()})
            result = identity | dict.fromkeys(SCORES) | environment(device)
            checkpoint.start_clock("probe_seconds")
            if len(data.test):
                options = {k: getattr(config, k) for k in ("probe", "probe_epochs", "seed")}
                options |= {"batch_size": 2 * config.batch_size, "checkpoint": checkpoint}
                scores = evaluate(encoder.features, data, held_out=held_out, **options)
                options |= {"probe": "cached", "probe_epochs": 1}
                untrained = evaluate(new_encoder(config).to(device).features, data, **options)
                result |= {"cached_accuracy": scores["accuracy"]} | scores
                result["untrained_knn_accuracy"] = untrained["knn_accuracy"]
        seconds = sum(entry["seconds"] for entry in state["history"])
        result |= {"seconds": seconds + state["probe_seconds"], "train_seconds": seconds}
        result |= {"stopped_early": state["stopped"], "history": state["history"]}
        _save(folder / "result.json", result)
        return _load(folder / "result.json")


SAVE_EVERY = 300  # seconds


class _Checkpoint:
    """A run's state. It is saved by the clock, and when the run is asked to stop."""

    def __init__(self, path: Path, state: dict[str, Any], deadline: float) -> None:
        self.path = path
        self.state = state
        self.deadline = deadline
        self.saved_at = time.monotonic()
        self.start_clock("epoch_seconds")

    def begin_stretch(self, config: Config, device: torch.device) -> None:
        """Note what makes the run from here on, unless that made its last stretch too."""
        maker = {"code": CODE, **environment(device)}
        maker["precision"] = "bfloat16" if config.bfloat16 else "float32"
        stretches = self.state["stretches"]
        if not stretches or any(stretches[-1].get(key) != maker[key] for key in maker):
            probe_steps = sum(probe.get("steps", 0) for probe in self.state["probes"].values())
            stretches.append({"from_step": self.steps, "from_probe_step": probe_steps, **maker})

    @property
    def steps(self) -> int:
        return sum(entry["steps"] for entry in self.state["history"]) + len(self.state["logs"])

    def start_clock(self, account: str) -> None:
        self.account = account
        self.counted_at = time.monotonic()

    def count_time(self) -> None:
        self.state[self.account] += time.monotonic() - self.counted_at
        self.start_clock(self.account)

    def save(self) -> None:
        self.state["steered"] = bool(self.state["steered"])
        _save(self.path, self.state)
        self.saved_at = time.monotonic()

    def tick(self) -> None:
        """Called between steps, wherever the state is whole."""
        self.count_time()
        stop = time.monotonic() >= self.deadline
        if stop or time.monotonic() - self.saved_at >= SAVE_EVERY:
            self.save()
        if stop:
            raise Interrupted

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Let Ctrl-C and SIGTERM wait for the next tick. A second one acts at once."""
        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        ours = [number for number in usual if signal.getsignal(number) == usual[number]]
        if threading.current_thread() is not threading.main_thread():
            ours = []

        def stop_soon(number: int, frame: object) -> None:
            self.deadline = -math.inf
            signal.signal(number, usual[signal.Signals(number)])

        try:
            for number in ours:
                signal.signal(number, stop_soon)
            yield
        finally:
            for number in ours:
                signal.signal(number, usual[number])


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Have `folder` to this process alone. The system lifts the lock if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another run is using {str(folder)!r}; choose another --out") from None
    with lock:
        for left in folder.glob(".*.partial"):
            left.unlink()
        yield


def _pretrain(
    encoder: Encoder,
    images: Tensor,
    config: Config,
    checkpoint: _Checkpoint,
    after_step: Any,
    **hooks: Any,
) -> None:
    """Continue the run in the checkpoint, whose state is whole again after each step."""
    state, optimiser = checkpoint.state, _sgd(encoder, config)
    history = state["history"]
    if checkpoint.steps:
        encoder.load_state_dict(state["encoder"])
        optimiser.load_state_dict(state["optimiser"])
        _say(f"resuming after step {checkpoint.steps}")
    if state["logs"]:
        _set_random_state(images.device, state["random"])
    training = training_steps(encoder, images, config, optimiser, checkpoint.steps, **hooks)
    steps = state["images"]["pretrain"] // config.batch_size
    while (epoch := len(history)) < config.epochs and not state["stopped"]:
        label, logs = f"epoch {epoch + 1}/{config.epochs}", state["logs"]
        try:
            for _ in _progress(range(len(logs), steps), label):
                checkpoint.tick()
                views, rows, alpha, log = next(training)
                logs.append(log)
                checkpoint.count_time()
                state |= {"encoder": encoder.state_dict(), "optimiser": optimiser.state_dict()}
                state |= {"random": _random_state(images.device)}
                state |= {"probes": {}, "probe_seconds": 0.0}
                if after_step:
                    seconds = sum(entry["seconds"] for entry in history) + state["epoch_seconds"]
                    last = Step(encoder, checkpoint.steps, seconds, views, rows, alpha, history)
                    _show(after_step, last, state)
                    checkpoint.start_clock("epoch_seconds")
                if state["stopped"]:
                    break
            entry = {"epoch": epoch + 1, "lr": _learning_rate(config, epoch)} | _summarise(logs)
            _to_host(torch.stack([t.sum() for t in encoder.state_dict().values()]), "ω")
        except Diverged as error:
            message = f"the loss stopped being finite in {label}; start again with a lower --lr"
            raise Diverged(message) from error
        history.append(entry | {"seconds": state["epoch_seconds"]})
        state |= {"logs": [], "epoch_seconds": 0.0}
        _report(label, history[-1])
    checkpoint.save()


def _show(after_step: Callable[[Step], object], step: Step, state: dict[str, Any]) -> None:
    """Call the hook, and note whether it has ended the run or changed the encoder."""
    held = [*step.encoder.parameters(), *step.encoder.buffers()]
    before, answer = torch.cat([t.detach().flatten() for t in held]), after_step(step)
    state["steered"] |= (before != torch.cat([t.detach().flatten() for t in held])).any()
    boolean = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", 0) is torch.bool
    state["stopped"] = boolean and bool(answer)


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


def _announce(config: Config, identity: dict[str, Any], device: torch.device) -> None:
    classes, method = identity["classes"], identity["code"].get("rule", config.method)
    _say(f"{len(classes)} classes: {_quoted(classes, 20)}" if classes else "no classes")
    counts = "{train} training images and {test} test; pretraining on {pretrain}"
    _say(counts.format(**identity["images"]))
    _say(f"{method}, {config.triplets} triplets, on {device}, in {str(config.folder)!r}")
    if device.type == "cpu" and config.width >= 32:
        _say("note: without a GPU this can take a day or more; --quick takes minutes")


def load_encoder(path: PathLike) -> Encoder:
    """The latest encoder in a run's folder, or that of one file, on the CPU and in eval mode."""
    path = Path(path).expanduser()
    found = [p for p in (path / "checkpoint.pt", path / "encoder.pt", path) if p.is_file()]
    _require(found, f"{str(path)!r} holds no encoder; give the folder of a run")
    saved = _load(found[0], "config", "encoder")
    config = Config(**saved["config"])
    if not saved.get("stopped", True) and (done := len(saved["history"])) < config.epochs:
        _say(f"note: the run in {str(path)!r} is unfinished; these weights are from epoch {done}")
    encoder = new_encoder(config)
    encoder.load_state_dict(saved["encoder"])
    return encoder.eval()


def find_device(name: str) -> torch.device:
    name = name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if torch.cuda.is_available() else [])]
    _require(name in present, f"--device {name!r} is not available; use {' or '.join(present)}")
    return torch.device(name)


def environment(device: torch.device) -> dict[str, Any]:
    versions = {m.__name__: str(m.__version__) for m in (torch, torchvision, np, scipy)}
    versions |= {"ocsvm_contrastive": __version__, "python": platform.python_version()}
    versions |= {"cvxopt": m.__version__} if (m := sys.modules.get("cvxopt")) else {}
    features = torch.cpu.get_capabilities()
    cpu = f"{features['cpu_name']} CPU ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"versions": versions, "hardware": {"device": name, "threads": torch.get_num_threads()}}


# The command line ---------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """A flag for each field of Config, or for those named. One not given is left out."""

    def __init__(self, description: str, names: Iterable[str] = Config.__annotations__) -> None:
        super().__init__(description=description, allow_abbrev=False)
        for f in (f for f in fields(Config) if f.name in names):
            text, valid = f.metadata["help"], f.metadata["valid"]
            text += f": {', '.join(valid)}" if isinstance(valid, tuple) else ""
            cases = DEFAULTS.get(f.name, {"": "off" if f.default is False else f.default})
            listed = "; ".join(f"{when} {x}".strip() for when, x in cases.items() if x is not None)
            text += f" (default: {listed})" if listed else ""
            kind: dict[str, Any] = {"type": f.type if f.type in (int, float) else str}
            kind = {"action": "store_true"} if f.type is bool else kind
            flag = "--" + f.name.replace("_", "-")
            self.add_argument(flag, default=argparse.SUPPRESS, help=text, **kind)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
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
        _say("interrupted; the same command carries on")
        sys.exit(130)


def main(argv: Sequence[str] | None = None) -> None:
    with plain_errors():
        parser = Parser("Pretrain a ResNet-18 with the SVM step or a loss, then probe it.")
        result = run(Config(**vars(parser.parse_args(argv))))
        _say(f"results and encoder are in {str(Config(**result['config']).folder)!r}")
        shown = [f"{key} {result[key]:.2f}%" for key in SCORES if result.get(key) is not None]
        print("  ".join([*shown, f"{result['seconds']:.0f} s"]))


if __name__ == "__main__":
    main()
