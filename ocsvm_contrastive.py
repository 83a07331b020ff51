"""Deep Contrastive Learning Approximates Ensembles of One-Class SVMs with Neural Tangent Kernels.

    python ocsvm_contrastive.py --quick          # a small run on generated shapes, no download
    python ocsvm_contrastive.py                  # the paper's protocol: the SVM step on CIFAR-10
    python ocsvm_contrastive.py --method dcl     # a baseline

A triplet (x, x⁺, x⁻) has the value f = ½(‖h(x⁺) − h(x)‖² − ‖h(x⁻) − h(x)‖²). Every method steps
along Σ α_i ∇f_i, and is only a rule for α. A contrastive loss has α in closed form (Table 1). The
paper takes it from a one-class SVM over the ∇f_i (Eq. 7). `train_step` is where they all meet.

Each part uses only those above it.

    PART I       The paper: `triplet_values`, Table 1, `triplet_kernel`, `solve_dual`, `scp_step`.
    PART II      The experiment: `Config`, `augment`, `Encoder`, `train_step`, `evaluate`.
    PART III     Running it: `load_dataset`, stored files, `run`, `load_encoder`, `main`.
    APPENDIX A   A faster step: a family of SVMs, its solver, products with K, `svm_loss`.
    APPENDIX B   Your own images: `load_images`, for folders and archives.

Parts I to III are the whole reproduction, and run without the appendix. The appendix is ours, not
the paper's. It joins them at four seams, each marked "Seam" where it is defined and set:

    `_TABLE`         gains the sparsemax loss.
    `_RULES`         gains our methods, and a faster rule for the paper's SVM.
    `_new_pass`      becomes a forward pass that can be replayed, which makes K cheap to use.
    `_read_images`   becomes `load_images`, which reads more than the two official sets.
"""

import argparse
import contextlib
import copy
import errno
import gc
import hashlib
import importlib.metadata
import inspect
import io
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
import weakref
import zipfile
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import Field, InitVar, asdict, dataclass, field, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NoReturn, Self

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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.models.resnet import BasicBlock
from tqdm import tqdm

__version__ = "0.6.3"
__all__ = [
    "Config",
    "DualSolution",
    "augment",
    "coefficients",
    "contrastive_loss",
    "evaluate",
    "label_triplets",
    "load_encoder",
    "load_images",
    "new_encoder",
    "run",
    "sample_triplets",
    "scp_step",
    "solve_dual",
    "svm_backward",
    "svm_loss",
    "triplet_gradients",
    "triplet_kernel",
    "triplet_values",
]

type Array = NDArray[np.float64]
type Triplets = Tensor | Sequence[Tensor]  # rows [n, 3], or a miner's three columns
MAX_BYTES = 16 * 2**30  # the most host memory given to decoded images, or to per-triplet gradients


class Diverged(ValueError):
    """NaN or infinity where numbers were needed."""


# ==================================================================================================
# PART I. THE PAPER

# Triplets and their values (Section 3.1) ----------------------------------------------------------


def sample_triplets(
    batch_size: int, n: int | None = None, *, device: torch.device | str | None = None
) -> Tensor:
    """n rows of (anchor, positive, negative), uniformly without replacement; all if n is None.

    They index 2B views, of which i and i + B come from one image. There are 2B(2B − 2) in all.
    """
    B = batch_size
    if not (isinstance(B, numbers.Integral) and B >= 2):
        raise ValueError(f"batch_size is {B!r}; use 2 or more")
    total = _count_triplets(B)
    if n is not None and not (isinstance(n, numbers.Integral) and 1 <= n <= total):
        raise ValueError(f"n is {n!r}, but a batch of {B} has from 1 to {total} triplets")

    index = _draw(total, n, device)
    anchor = index // (2 * B - 2)
    positive = (anchor + B) % (2 * B)
    # The rest of the index picks one of the other B − 1 images, and one of its two views.
    choice = index % (2 * B - 2)
    view = choice // (B - 1)
    image = choice % (B - 1)
    image = image + (image >= anchor % B)  # skip the anchor's own image
    negative = image + B * view
    return torch.stack([anchor, positive, negative], 1)


def _count_triplets(batch_size: int) -> int:
    return 2 * batch_size * (2 * batch_size - 2)


def _draw(total: int, n: int | None, device: torch.device | str | None) -> Tensor:
    """At most n different numbers below `total`, at random; or all of them in order."""
    if n is None:
        return torch.arange(total, device=device)
    if total <= max(2**22, n):
        return torch.randperm(total, device=device)[:n]
    # There are too many to shuffle.
    generator = np.random.default_rng(int(torch.randint(2**62, ())))
    return torch.as_tensor(generator.choice(total, n, replace=False), device=device)


def triplet_values(z: Tensor, triplets: Triplets) -> Tensor:
    """f = ½(‖z⁺ − z‖² − ‖z⁻ − z‖²) for embeddings [m, d], as given -> [n], in float32 or wider."""
    z = _as_embeddings(z)
    rows = _as_rows(triplets, len(z))
    return _values(z, rows.to(z.device))


def _values(z: Tensor, rows: Tensor) -> Tensor:
    anchor, positive, negative = rows.T
    views, dimensions = z.shape
    dtype = torch.promote_types(z.dtype, torch.float32)
    z = z.double()  # f is a small difference of large terms, and TF32 and autocast spare float64
    if len(rows) * dimensions <= views**2:
        origin = z.index_select(0, anchor)
        to_positive = z.index_select(0, positive) - origin
        to_negative = z.index_select(0, negative) - origin
        f = 0.5 * (to_positive.square() - to_negative.square()).sum(1)
    else:
        # With many triplets it is cheaper to look them up in a table of all pairs. Its entry
        # (i, j) is ½‖z_j − z_i‖² − ½‖z_i‖², and the second term cancels in f.
        z = z - z.detach().mean(0)
        table = (0.5 * z.square().sum(1) - z @ z.T).flatten()
        to_positive = table.index_select(0, anchor * views + positive)
        to_negative = table.index_select(0, anchor * views + negative)
        f = to_positive - to_negative
    return f.to(dtype)


def _as_embeddings(z: Any, normalize: bool = False) -> Tensor:
    if not (isinstance(z, Tensor) and z.ndim == 2):
        raise ValueError(
            "the embeddings must be one tensor [m, d]; svm_loss can get it by forward="
        )
    if z.is_mps:
        raise ValueError("f needs float64, which Apple's mps lacks; move the model to the CPU")
    if not normalize:
        return z
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    length = z.norm(dim=1, keepdim=True)
    return z / torch.where(length > 0, length, 1)


def _is_columns(triplets: Any) -> bool:
    return isinstance(triplets, list | tuple) and any(map(torch.is_tensor, triplets))


def _as_rows(triplets: Any, views: int = sys.maxsize, mined: bool = False) -> Tensor:
    """Triplets among that many views, as int64 [n, 3]. Only a miner may have found none."""
    if _is_columns(triplets):
        shapes = {np.shape(column) for column in triplets}
        if len(triplets) != 3 or len(shapes) != 1:
            raise ValueError(
                "listed tensors must be a triplet miner's three columns; stack rows in one"
            )
        triplets = torch.stack([torch.as_tensor(column) for column in triplets], 1)
        mined = True
    rows = torch.as_tensor(triplets)
    if mined and rows.numel() == 0:
        return rows.long().reshape(0, 3)
    if rows.ndim != 2 or rows.shape[1] != 3 or len(rows) == 0 or rows.is_floating_point():
        raise ValueError(
            f"triplets must be integers [n, 3] with n >= 1, not {rows.dtype} {list(rows.shape)}"
        )
    rows = rows.to(torch.int64, copy=True)
    if ((rows < 0) | (rows >= views)).any():
        raise ValueError("triplets must index the views, from 0")
    return rows


# Contrastive losses and their α (Eq. 1 and Table 1) -----------------------------------------------
#
# A loss is Σ_anchors φ(Σ_negatives ψ(f)), so its gradient is Σ α_i ∇f_i with α = φ′ψ′. Each row of
# Table 1 is a function that returns the loss and α. Neither is computed from the other, so that the
# tests can check one against the other.

DEFAULT_EPS = {"infonce": 1.0, "soft-triplet": 0.2, "triplet": 0.2, "lifted": 0.2}
WITH_TAU = ("infonce", "dcl", "soft-triplet")


class _Terms:
    """What Table 1's formulas are written in. Each tensor has one entry for each triplet."""

    def __init__(
        self, name: str, f: Tensor, anchors: Tensor, tau: float, eps: Any, c: float, ridge: float
    ) -> None:
        if name not in _TABLE:
            raise ValueError(f"unknown loss {name!r}; choose from {', '.join(_TABLE)}")
        if eps is None:
            eps = DEFAULT_EPS.get(name, 0.0)
        if not (0 < tau < math.inf and 0 < c < math.inf):
            raise ValueError(f"tau ({tau}), c ({c}) must be positive")
        if not math.isfinite(eps):
            raise ValueError(f"eps is {eps}, but must be finite")
        if name == "infonce" and eps < 0:
            raise ValueError(f"eps is {eps}, but infonce needs eps >= 0")
        if not 0 <= ridge < math.inf:
            raise ValueError(f"ridge is {ridge}, but must be finite and not negative")
        self.f = f
        self.tau = tau if name in WITH_TAU else 1.0
        self.eps = eps
        self.c = c
        self.ridge = ridge
        # Each anchor is labelled by its first place in sorted order. Unlike `unique`, this gives
        # labels below n without waiting for a GPU.
        self.group = torch.searchsorted(anchors.sort().values, anchors.contiguous())

    def sum(self, x: Tensor) -> Tensor:
        """The sum over the negatives of each triplet's anchor."""
        sums = torch.zeros_like(x).index_add(0, self.group, x)
        return sums.index_select(0, self.group)

    def max(self, x: Tensor) -> Tensor:
        """The maximum over the negatives of each triplet's anchor, as a constant."""
        x = x.detach()
        maxima = x.scatter_reduce(0, self.group, x, "amax", include_self=False)
        return maxima[self.group]

    def over_anchors(self, x: Tensor) -> Tensor:
        """The sum over the anchors of a quantity that all triplets of an anchor share."""
        negatives = self.sum(torch.ones_like(x))
        return (x / negatives).sum()

    @cached_property
    def log_sum(self) -> Tensor:
        """log Σ exp(f/τ), in which τ is 1 for a loss that has none."""
        top = self.max(self.f / self.tau)
        return top + self.sum((self.f / self.tau - top).exp()).log()


def _log_add(constant: float, log_x: Tensor) -> Tensor:
    """log(constant + x), from log x."""
    return torch.logaddexp(log_x, torch.full_like(log_x, constant).log())


def _infonce(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = τ log(ε + x)     ψ = exp(f/τ)         α = exp(f/τ) / (ε + Σ exp(f/τ))"""
    log_total = _log_add(t.eps, t.log_sum)
    loss = t.over_anchors(t.tau * log_total)
    alpha = (t.f / t.tau - log_total).exp()
    return loss, alpha


def _dcl(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = τ log x          ψ = exp(f/τ)         α = exp(f/τ) / Σ exp(f/τ)"""
    loss = t.over_anchors(t.tau * t.log_sum)
    alpha = (t.f / t.tau - t.log_sum).exp()
    return loss, alpha


def _mine(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = log x            ψ = exp(f)           α = exp(f) / Σ exp(f)"""
    loss = t.over_anchors(t.log_sum)
    alpha = (t.f - t.log_sum).exp()
    return loss, alpha


def _soft_triplet(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = τ log(1 + x)     ψ = exp(f/τ + ε)     α = exp(f/τ) / (exp(−ε) + Σ exp(f/τ))"""
    log_total = _log_add(1, t.log_sum + t.eps)
    loss = t.over_anchors(t.tau * log_total)
    alpha = (t.f / t.tau + t.eps - log_total).exp()
    return loss, alpha


def _tuplet(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = log(1 + x)       ψ = exp(f)           α = exp(f) / (1 + Σ exp(f))"""
    log_total = _log_add(1, t.log_sum)
    loss = t.over_anchors(log_total)
    alpha = (t.f - log_total).exp()
    return loss, alpha


def _triplet(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = x                ψ = max(f + ε, 0)    α = 1{f + ε > 0}"""
    loss = (t.f + t.eps).relu().sum()
    alpha = (t.f + t.eps > 0).to(t.f)
    return loss, alpha


def _lifted(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = max(log x, 0)²   ψ = exp(f + ε)       α = 2β exp(f) / Σ exp(f), β = max(log Σψ, 0)"""
    beta = (t.log_sum + t.eps).relu()
    loss = t.over_anchors(beta.square())
    alpha = 2 * beta * (t.f - t.log_sum).exp()
    return loss, alpha


def _modified_triplet(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = x                ψ = σ(cf)            α = c σ(cf) (1 − σ(cf))"""
    sigma = (t.c * t.f).sigmoid()
    loss = sigma.sum()
    alpha = t.c * sigma * (-t.c * t.f).sigmoid()
    return loss, alpha


def _triplet_contrastive(t: _Terms) -> tuple[Tensor, Tensor]:
    """φ = x                ψ = f                α = 1"""
    return t.f.sum(), torch.ones_like(t.f)


_TABLE: dict[str, Callable[[_Terms], tuple[Tensor, Tensor]]] = {  # Seam
    "infonce": _infonce,
    "dcl": _dcl,
    "mine": _mine,
    "soft-triplet": _soft_triplet,
    "tuplet": _tuplet,
    "triplet": _triplet,
    "lifted": _lifted,
    "modified-triplet": _modified_triplet,
    "triplet-contrastive": _triplet_contrastive,
}


def contrastive_loss(
    name: str,
    z: Tensor,
    triplets: Triplets,
    tau: float = 0.07,
    eps: float | None = None,
    c: float = 4.0,
    ridge: float = 0.0125,  # for sparsemax, the row that Appendix A adds to the table
    normalize: bool = True,
) -> Tensor:
    """Σ_anchors φ(Σ_negatives ψ(f)), with z scaled to unit length unless `normalize` is off."""
    z = _as_embeddings(z, normalize)
    rows = _as_rows(triplets, len(z)).to(z.device)
    terms = _Terms(name, _values(z, rows), rows[:, 0], tau, eps, c, ridge)
    loss, _ = _TABLE[name](terms)
    return loss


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
    if f.ndim != 1 or f.shape != anchors.shape:
        raise ValueError("f and anchors must both have shape [n]")
    terms = _Terms(name, f, anchors, tau, eps, c, ridge)
    _, alpha = _TABLE[name](terms)
    return alpha


# Per-triplet gradients (Eq. 5) and their kernel (Eq. 13) ------------------------------------------


def triplet_gradients(model: nn.Module, views: Any, triplets: Triplets) -> Tensor:
    """Each ∇f_i over the trainable parameters, [n, p]. It runs a copy of the model."""
    # `deepcopy` refuses a tensor that has a graph, as one that a model has cached may.
    detached = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                detached[id(value)] = value.detach()
    twin = copy.deepcopy(model, detached)
    with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        f = triplet_values(twin(views), triplets)
        return _jacobian(f, _trainable(twin, f, _graph(f)))


def triplet_kernel(model: nn.Module, views: Any, triplets: Triplets) -> Tensor:
    """Eq. 13: K_ij = ∇f_i · ∇f_j, [n, n]. It runs a copy of the model."""
    J = triplet_gradients(model, views, triplets)
    return _gram(J).to(J.dtype)


def _jacobian(f: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """J = ∂f/∂ω, [n, p]. BatchNorm couples the views, so each row is a whole backward pass."""
    _require_room(len(f), weights, f.device)
    J = f.new_empty(len(f), sum(w.numel() for w in weights))
    for i in range(len(f)):
        gradients = _gradients(f[i], weights)
        torch.cat([g.flatten() for g in gradients], out=J[i])
    return J


def _gradients(f: Tensor, weights: Sequence[Tensor], v: Tensor | None = None) -> list[Tensor]:
    """Σ v_i ∇f_i for each weight, leaving the graph and `.grad` as they are."""
    with torch.autocast(f.device.type, enabled=False):
        gradients = torch.autograd.grad(f, weights, v, retain_graph=True, materialize_grads=True)
    return [g.to_dense() for g in gradients]


def _gram(J: Tensor) -> Tensor:
    """JJᵀ, summed in float64 over chunks of columns."""
    K = J.new_zeros(len(J), len(J), dtype=torch.float64)
    columns = max(1, 2**23 // max(len(J), 1))
    for chunk in J.split(columns, dim=1):
        chunk = chunk.double()
        K += chunk @ chunk.T
    return K


def _exact_bytes(n: int, weights: Sequence[Tensor]) -> int:
    """The memory that the paper's way needs: for J, and for K and the solver's copies of it."""
    return n * sum(w.nbytes for w in weights) + 80 * n * n


def _require_room(
    n: int,
    weights: Sequence[Tensor],
    device: torch.device,
    remedy: str = "use fewer triplets, or the fast step (no --exact)",
) -> None:
    need = _exact_bytes(n, weights)
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else MAX_BYTES
    if need > room:
        raise ValueError(
            f"exact gradients of {n} triplets need {need >> 30} GiB, "
            f"and the limit is {room >> 30}; {remedy}"
        )


def _trainable(model: nn.Module, f: Tensor, graph: list[Any]) -> list[Tensor]:
    """The trainable parameters, once it is certain that autograd shows all of f's gradient."""
    weights: list[Tensor] = [w for w in model.parameters() if w.requires_grad]
    if not weights:
        raise ValueError("the model has no trainable parameters; unfreeze some")
    if not f.requires_grad:
        raise ValueError("the model's output does not depend on its parameters")
    has_own_backward = any(isinstance(x, torch.autograd.function.BackwardCFunction) for x in graph)
    if has_own_backward and _hides_gradients(f, weights, graph):
        raise ValueError(
            "a layer's backward pass hides its gradients, or cannot be repeated; "
            "to checkpoint, pass use_reentrant=False"
        )
    return weights


def _hides_gradients(f: Tensor, weights: list[Tensor], graph: list[Any]) -> bool:
    """Whether a layer writes `.grad` by a backward pass of its own, which J would miss."""
    grads = [w.grad for w in weights]
    try:
        for w in weights:
            w.grad = None
        _gradients(f.sum(), _leaves(graph))
        return any(w.grad is not None for w in weights)
    except RuntimeError as error:
        if _out_of_memory(error):
            raise
        return True
    finally:
        for w, grad in zip(weights, grads, strict=True):
            w.grad = grad


def _graph(f: Tensor) -> list[Any]:
    """The nodes of the autograd graph that ends in f."""
    nodes: dict[Any, None] = {}  # a set that keeps its order
    stack = [f.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes[node] = None
            stack += [parent for parent, _ in node.next_functions]
    return list(nodes)


def _leaves(graph: list[Any]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass through this graph would write."""
    return [node.variable for node in graph if hasattr(node, "variable")]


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
    rough_products: int = 0  # those of them that were in bfloat16

    @property
    def support(self) -> Tensor:
        """Which triplets are support vectors: α > 0 beyond rounding. Boolean [n]."""
        return self.alpha * len(self.alpha) > 1e-6


def solve_dual(
    K: Tensor | ArrayLike, f: Tensor | ArrayLike, C: float, solver: str = "auto"
) -> DualSolution:
    """Eq. 7: max α·f − ½αᵀKα subject to 0 ≤ α ≤ C and Σα = 1, by CVXOPT or else scipy."""
    device = next((x.device for x in (f, K) if isinstance(x, Tensor)), None)
    K = _to_host(K, "K")
    f = _to_host(f, "f")
    alpha, solver = _solve_qp(K, f, C, solver)
    K_alpha = K @ alpha  # ∇f_j·Δ, for each j
    square = max(float(alpha @ K_alpha), 0)  # ‖Δ‖²
    return DualSolution(
        alpha=torch.as_tensor(alpha, device=device),
        f=torch.as_tensor(f, device=device),
        value=float(alpha @ f) - square / 2,
        rho=-_pivot(f - K_alpha, C),  # Eq. 12, with its sign corrected: ∇f_j·Δ − f_j
        gap=_gap(alpha, f - _pivot(f, C) - K_alpha, C),
        solver=solver,
        step_norm=math.sqrt(square),
    )


def scp_step(
    model: nn.Module, optimiser: torch.optim.Optimizer, views: Any, triplets: Triplets, C: float
) -> DualSolution:
    """One step of Algorithm 1, as printed. Repeated over batches, that is the whole algorithm."""
    f = triplet_values(model(views), triplets)
    weights = _trainable(model, f, _graph(f))
    J = _jacobian(f, weights)  # Eq. 5: linearise f
    K = _gram(J)  # Eq. 13: the tangent kernel
    solution = solve_dual(K, f, C)  # Eq. 7: the one-class SVM
    optimiser.zero_grad()
    f.backward(solution.alpha.to(f))  # Eq. 8: Δ = Σ α_i ∇f_i
    optimiser.step()  # ω ← ω − ηΔ
    return solution


# Solvers of Eq. 7, and their safeguards -----------------------------------------------------------


def _solve_qp(K: Array, f: Array, C: float, solver: str) -> tuple[Array, str]:
    """The α of the first solver whose answer its gap certifies, and that solver's name."""
    if f.ndim != 1 or len(f) == 0 or K.shape != (len(f), len(f)):
        raise ValueError(f"K must be [n, n] and f [n] with n >= 1, not {K.shape} and {f.shape}")
    _require_feasible(len(f), C)
    C = min(float(C), 1.0)
    K, f = _rescale(K, f - _pivot(f, C))  # since Σα = 1, a shift of f changes nothing
    one_group = np.ones((1, len(f)))
    all_capped = np.full(len(f), C)  # the only feasible α if nC = 1, which troubles the solvers
    for name, rough in _answers(K, f, C, one_group, solver):
        for alpha in (_polish(rough, K, f, C), rough, all_capped):
            feasible = abs(alpha.sum() - 1) <= 1e-12
            if feasible and _gap(alpha, f - K @ alpha, C) <= 1e-8:
                return alpha, name
    raise ValueError(f"no certified solution of the dual by {solver}; check that K is a kernel")


def _to_host(x: Tensor | ArrayLike, name: str) -> Array:
    if isinstance(x, Tensor):
        x = x.double().numpy(force=True)
    array = np.array(x, np.float64)
    if not np.isfinite(array).all():
        raise Diverged(f"{name} is not finite: it holds NaN or infinity; check what produced it")
    return array


def _require_feasible(n: int, C: float, total: float = 1) -> None:
    if not n * C >= total * (1 - 1e-12):
        share = ", the share of one anchor" if total < 1 else ""
        raise ValueError(
            f"the dual is infeasible: {n} weights of at most C = {C:g} cannot sum to {total:g}"
            f"{share}; raise C to {total / n:g} or more, or use more triplets"
        )


def _pivot(r: Array, C: float) -> float:
    """The last r to get any weight, if the largest are filled to C until the weights sum to 1."""
    count = math.ceil(1 / C - 1e-12)
    count = min(max(count, 1), len(r))
    return float(np.sort(r)[-count])


def _gap(alpha: Array, r: Array, C: float) -> float:
    """The duality gap at a feasible α, given r = f − Kα: max over feasible β of (β − α)·r."""
    r = r - _pivot(r, C)  # so the one β that lies between its bounds counts for nothing
    beta = np.where(r > 0, min(C, 1), 0)
    return float((beta - alpha) @ r)


def _rescale(K: Array, f: Array) -> tuple[Array, Array]:
    """An equivalent problem with |K| ≤ 1 and |f| ≤ 4, since the solvers' tolerances are absolute.

    A factor common to K and f changes nothing. Nor does the clip: |Kα| ≤ 1, so a centred f beyond
    ±2 has its α on a bound. Without it a wide f would drown K.
    """
    scale = np.abs(K).max()
    if scale == 0:
        return K, np.sign(f)
    K = K / scale
    f = f.clip(-4 * scale, 4 * scale) / scale
    if np.abs(K - K.T).max() > 1e-4:
        raise ValueError("K is not symmetric; pass a Gram matrix")
    values, vectors = np.linalg.eigh((K + K.T) / 2)
    if values[0] < -1e-5 * values[-1]:
        raise ValueError("K is not positive semidefinite; pass a Gram matrix")
    K = (vectors * values.clip(min=0)) @ vectors.T  # what is left below zero is rounding
    return K, f


def _answers(K: Array, f: Array, C: float, A: Array, solver: str) -> Iterator[tuple[str, Array]]:
    """Each solver's α, where the entries of Aα are equal and sum to 1. One that fails has none."""
    solvers = {"cvxopt": _solve_cvxopt, "scipy": _solve_scipy}
    if solver != "auto" and solver not in solvers:
        raise ValueError(f"unknown solver {solver!r}; use auto, cvxopt or scipy")
    for name in solvers if solver == "auto" else [solver]:
        try:
            alpha = _to_host(solvers[name](K, f, C, A), "α")
        except ImportError as error:
            if solver != "auto":
                raise ValueError(
                    f"cannot import {name} ({error}); install it, or use auto"
                ) from None
        except (ArithmeticError, ValueError):
            pass  # the next solver may succeed
        else:
            yield name, alpha.ravel().clip(0, C)


def _solve_cvxopt(K: Array, f: Array, C: float, A: Array) -> ArrayLike:
    from cvxopt import matrix, solvers, spmatrix  # here, so that scipy can stand in without it

    n = len(f)
    answer = solvers.qp(
        P=matrix(K),
        q=matrix(-f),
        G=spmatrix([-1.0] * n + [1.0] * n, range(2 * n), [*range(n), *range(n)]),  # −α and α
        h=matrix([0.0] * n + [C] * n),
        A=matrix(A),
        b=matrix(1 / len(A), (len(A), 1)),
        options={"show_progress": False, "abstol": 1e-12, "reltol": 1e-12, "feastol": 1e-10},
    )
    if answer["status"] != "optimal":
        raise ArithmeticError("CVXOPT did not converge")
    return answer["x"]


def _solve_scipy(K: Array, f: Array, C: float, A: Array) -> ArrayLike:
    """By SLSQP, as a move away from the uniform α.

    SLSQP stops at an absolute tolerance. So we drop the part of K and f that no feasible move
    feels, which is nearly all of a collapsed kernel, and scale up what is left.
    """
    group_sizes = A.sum(1) @ A
    uniform = 1 / (len(A) * group_sizes)
    centring = np.eye(len(f)) - A.T @ A / group_sizes
    curvature = centring @ K @ centring
    slope = centring @ (f - K @ uniform)
    scale = max(np.abs(curvature).max(), np.abs(slope).max(), 1e-8)  # the floor is for rounding
    room = np.maximum(C - uniform, 1e-12)  # SLSQP stalls if a group has none

    def value_and_gradient(move: Array) -> tuple[float, Array]:
        bend = curvature @ move
        return float(move @ (bend / 2 - slope)) / scale, (bend - slope) / scale

    answer = scipy.optimize.minimize(
        value_and_gradient,
        np.zeros(len(f)),
        jac=True,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(-uniform, room),
        # ftol bounds the sums' error too. Unless we shrink that, rounding keeps SLSQP from ending.
        constraints=scipy.optimize.LinearConstraint(A / 100, 0, 0),
        options={"ftol": 1e-16, "maxiter": 2000},
    )
    return uniform + answer.x


def _polish(alpha: Array, K: Array, f: Array, C: float) -> Array:
    """Make a solver's answer exact, if it shows which α are on their bounds."""
    r = f - K @ alpha
    alpha = (alpha + r - _pivot(r, C)).clip(0, C)  # a gradient step lands on the active bounds
    free = (alpha > 0) & (alpha < C)
    count = free.sum()
    if count == 0:
        return alpha
    # On the others f − Kα must be constant, which is a linear system.
    alpha[free] += (1 - alpha.sum()) / count
    centring = np.eye(count) - 1 / count
    system = centring @ K[np.ix_(free, free)] @ centring
    residual = centring @ (f - K @ alpha)[free]
    move = np.linalg.lstsq(system, residual, 1e-12)[0]
    alpha[free] += centring @ move
    return alpha.clip(0, C)


# ==================================================================================================
# PART II. THE EXPERIMENT

# Settings (Section 4.2) ---------------------------------------------------------------------------

type PathLike = str | os.PathLike[str]
type Defaults = dict[str, dict[str, Any]]  # for each setting, its value in each case
LOSSES = (*_TABLE, "sparsemax")
SVMS = ("svm", "anchor-svm")
METHODS = (*SVMS, *LOSSES, "uniform", "hardest", "none")
OURS = ("anchor-svm", "sparsemax")  # these two need Appendix A
CHANNELS = {  # mean and standard deviation of red, green and blue
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "stl10": ((0.4406, 0.4273, 0.3858), (0.2312, 0.2265, 0.2237)),
    "shapes": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    "custom": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
}
# The defaults that depend on other settings. The last entry whose words all describe a run wins.
# `Config._words` lists the words.
DEFAULTS: Defaults = {
    "dataset": {"": "cifar10", "quick": "shapes", "data": "custom"},
    "triplets": {"": 100, "quick": 20, "loss": "all", "ours": "all"},
    "size": {"": 32, "stl10": 64, "small": 32},
    "fraction": {"": 1.0, "cifar10": 0.25},
    "width": {"": 64, "small": 16, "quick": 8},
    "stem_stride": {"": 1, "small": 2, "quick": 2},
    "epochs": {"": 50, "quick": 2},
    "batch_size": {"": 64, "quick": 16},
    "lr": {"": 0.0075, "infonce": 0.5, "ours": 0.4, "quick": 0.02, "quick ours": 0.3},
    "schedule": {"": "fixed", "infonce": "cosine", "ours": "cosine", "quick": "cosine"},
    "eta": {"": 1.0, "anchor-svm": 0.3},
    "ridge": {"": 0.0, "ours": 0.0125},
    # A ridge makes the certificate tight, so there 0.3 would admit an error as large as K's effect.
    "tol": {"": 0.1, "small": 0.3, "small ridged": 0.1},
    "eps": {"": 0.0} | DEFAULT_EPS,
    "probe": {"": "cached", "cifar10": "augmented", "stl10": "augmented", "quick": "cached"},
}
INCIDENTAL = ("data", "device", "out", "resume", "small", "quick")  # these decide no result


def _flag(default: Any, text: str, valid: str | tuple[str, ...] = "") -> Any:
    """A field of Config. `valid` lists its choices, or gives its range as in "(0, 1]"."""
    return field(default=default, metadata={"help": text, "valid": valid})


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
    tol: float = _flag(None, "bound on the fast SVM step's relative error", "(0, inf)")
    tau: float = _flag(0.07, "temperature of infonce, dcl and soft-triplet", "(0, inf)")
    eps: float = _flag(None, "Table 1's epsilon", "[0, inf)")
    c: float = _flag(4.0, "slope of modified-triplet's sigmoid", "(0, inf)")
    probe: str = _flag(None, "augmented is the paper's", ("augmented", "cached"))
    probe_epochs: int = _flag(50, "epochs of the paper's probe", "[1, inf)")
    bfloat16: bool = _flag(False, "pretrain under bfloat16 autocast")
    seed: int = _flag(0, "seed of the weights, views and triplets", "[0, 4294967295]")
    device: str = _flag("auto", "cpu, cuda or cuda:N; auto takes CUDA where there is one")
    out: PathLike | None = _flag(None, "the run's folder (default: under runs/, by its settings)")
    resume: bool = _flag(False, "reuse a stored run, though other code or a function shaped it")
    small: bool = _flag(False, "a network that a CPU can train, by the defaults above")
    quick: bool = _flag(False, "a tiny network, by the defaults above")
    defaulted: InitVar[Any] = None  # what was filled in, which `dataclasses.replace` passes on

    def __post_init__(self, defaulted: dict[str, Any] | None) -> None:
        self._fill_in(defaulted or {})
        self._check_triplets()
        if self.data == "":
            raise ValueError("--data is empty; give a folder or archive of images")

    def _fill_in(self, inherited: dict[str, Any]) -> None:
        """Give each field its default if it needs one, and check its value."""
        values = vars(self)  # a way to write to a frozen dataclass
        values["defaulted"] = {}
        for setting in fields(self):
            name = setting.name
            value = values[name]
            if value is None or value == inherited.get(name):
                default = self._default(setting)
                if value is not None and value != default:
                    raise ValueError(
                        f"{name} is {value!r}, the default of the Config that this one replaces, "
                        f"not {default!r}; build a new Config"
                    )
                value = default
                values["defaulted"][name] = default
            values[name] = _checked(setting, value)

    def _default(self, setting: Field[Any]) -> Any:
        default = setting.default
        for words, value in DEFAULTS.get(setting.name, {}).items():
            if self._words().issuperset(words.split()):
                default = value
        return default

    def _words(self) -> set[str]:
        """The words of `DEFAULTS` that describe this run."""
        kinds = {
            "data": self.data,
            "small": self.small,
            "quick": self.quick,
            "loss": self.method in LOSSES,
            "ours": self.method in OURS,
            "ridged": self.method in SVMS and self.ridge,
        }
        return {self.method, self.dataset} | {word for word, holds in kinds.items() if holds}

    def _check_triplets(self) -> None:
        most = _count_triplets(self.batch_size)
        if self.triplets != "all":
            if not (str(self.triplets).isdecimal() and 1 <= int(self.triplets) <= most):
                raise ValueError(
                    f"--triplets is {self.triplets!r}, but must be 'all' or a number "
                    f"from 1 to {most}, as a batch of {self.batch_size} has"
                )
            vars(self)["triplets"] = int(self.triplets)
        if self.method == "anchor-svm" and self.triplets != "all":
            anchors = min(self.n, 2 * self.batch_size)
            _require_feasible(1, self.C, 1 / anchors)  # an anchor may have just one triplet
        elif self.method in (*SVMS, "hardest"):
            _require_feasible(self.n, self.C)

    @property
    def n(self) -> int:
        """The number of triplets in a step."""
        return _count_triplets(self.batch_size) if self.triplets == "all" else int(self.triplets)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, given the images."""
        return {name: value for name, value in asdict(self).items() if name not in INCIDENTAL}

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that name a folder. Usual values are left out, so new fields rename none."""
        usual = {setting.name: setting.default for setting in fields(self)}
        usual |= {name: DEFAULTS[name][""] for name in ("eta", "ridge", "tol")}
        return {name: value for name, value in self.settings.items() if value != usual[name]}

    @property
    def folder(self) -> Path:
        """`out`, or else the first of the default folders for these settings."""
        if self.out:
            return Path(self.out).expanduser()
        mark = digest([self.chosen, None])[:8]  # in this form, it finds every release's folders
        return Path("runs", f"{self.dataset}-{self.method}-{self.triplets}-seed{self.seed}-{mark}")

    @property
    def departures(self) -> dict[str, Any]:
        """The paper's value of each setting in which this run departs from it."""
        dataset = "stl10" if self.dataset == "stl10" else "cifar10"
        nearest = {"anchor-svm": "svm", "hardest": "svm", "uniform": "svm", "sparsemax": "dcl"}
        method = nearest.get(self.method, self.method)
        paper = Config(method=method, dataset=dataset).settings
        # The paper varies the triplets itself. Its SVM is exact, and ours departs by its `tol`.
        for name in ("dataset", "triplets", "seed", "exact", "tol"):
            del paper[name]
        departures = {name: value for name, value in paper.items() if value != getattr(self, name)}
        if self.method in SVMS and self.eta and not self.exact:
            departures["tol"] = 0
        return departures


def _checked(setting: Field[Any], value: Any) -> Any:
    """A field's value as a plain Python one, which a checkpoint can hold, if it is valid."""
    flag = _flag_name(setting)
    valid = setting.metadata["valid"]
    if isinstance(valid, tuple):
        if value not in valid:
            raise ValueError(f"{flag} is {value!r}, but must be one of {', '.join(valid)}")
    elif valid:
        whole = setting.type is int
        is_number = isinstance(value, numbers.Integral if whole else numbers.Real)
        if not (is_number and _within(float(value), valid)):
            noun = "whole number" if whole else "number"
            raise ValueError(f"{flag} is {value!r}, but must be a {noun} in {valid}")
    if setting.type in (int, float, bool, str):
        return setting.type(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _flag_name(setting: Field[Any]) -> str:
    return "--" + setting.name.replace("_", "-")


def _within(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    above = value >= low if interval.startswith("[") else value > low
    below = value <= high if interval.endswith("]") else value < high
    return above and below


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


# Views --------------------------------------------------------------------------------------------
#
# These are torchvision's transforms, for a whole batch at once and on the training device.


def augment(images: Tensor, size: int, strength: float = 1.0) -> Tensor:
    """One random view of each image, uint8 [N, 3, S, S] -> [N, 3, size, size] in [0, 1].

    At strength 1: a crop of area 0.2–1, a flip, colour jitter (0.4, 0.4, 0.4, 0.1) in a random
    order with probability 0.8, and grey with probability 0.2. All are drawn per image.
    """
    boxes = _crop_boxes(images, min_area=0.2**strength)
    flips = torch.rand(len(images), device=images.device) < 0.5 * min(strength, 1)
    x = _resized_crop(images, boxes, flips, size)

    draws = torch.rand(len(x), 10, device=x.device)
    for_amounts, for_jitter, for_order, for_grey = draws.split([4, 1, 4, 1], 1)
    amounts = (2 * for_amounts - 1) * strength * (for_jitter < 0.8)
    factors = 1 + 0.4 * amounts[:, :3]
    hue = 0.1 * amounts[:, 3]
    x = _jitter(x, factors, hue, order=for_order.argsort(1))

    greyed = for_grey[..., None, None] < 0.2 * strength
    return torch.where(greyed, _grey(x), x)


def _crop_boxes(images: Tensor, min_area: float) -> Tensor:
    """(top, left, height, width) per square image: the first of ten draws that fits, else all."""
    side = images.shape[-1]
    for_area, for_aspect, for_corner = torch.rand(3, len(images), 10, device=images.device)
    area = side**2 * (min_area + (1 - min_area) * for_area)
    aspect = (4 / 3) ** (2 * for_aspect - 1)
    extents = torch.stack([area / aspect, area * aspect], 2).sqrt().round()  # [N, 10, 2]
    fits = ((extents >= 1) & (extents <= side)).all(2, keepdim=True)
    any_fits, first = fits.byte().max(1, keepdim=True)
    extent = torch.where(any_fits > 0, extents.take_along_dim(first, 1), side)[:, 0]  # [N, 2]
    corner = (for_corner[:, :2] * (side - extent + 1)).floor()
    return torch.cat([corner, extent], 1)


def _resized_crop(images: Tensor, boxes: Tensor, flips: Tensor, size: int) -> Tensor:
    """Antialiased bilinear resampling of each image's box, as one matrix per axis; then a flip."""
    start = boxes[:, :2, None, None]  # [N, 2, 1, 1]
    extent = boxes[:, 2:, None, None]
    # The centres of the old pixels and of the new ones, measured from the box's edge.
    source = torch.arange(images.shape[-1], device=images.device) + 0.5 - start
    target = (torch.arange(size, device=images.device)[:, None] + 0.5) * extent / size
    reach = (extent / size).clamp(min=1)  # a filter that widens as the box shrinks does not alias
    weights = (1 - (source - target).abs() / reach).clamp(min=0)
    weights = weights * ((source > 0) & (source < extent))  # [N, 2, size, S]
    weights = weights / weights.sum(3, keepdim=True)
    vertical, horizontal = weights.split(1, 1)
    x = vertical @ (images / 255) @ horizontal.mT
    return torch.where(flips.view(-1, 1, 1, 1), x.flip(3), x)


def _jitter(x: Tensor, factors: Tensor, hue: Tensor, order: Tensor) -> Tensor:
    """Apply brightness (0), contrast (1), saturation (2) and hue (3), in each image's `order`."""
    hue_slot = order.argmax(1)

    def blend(x: Tensor, slot: int, due: Tensor) -> Tensor:
        """The first three all blend x with something: black, its mean grey, or its grey."""
        change = order[:, slot, None].clamp(max=2)
        factor = torch.where(due[:, None], factors.gather(1, change), 1)
        is_contrast = change[..., None, None] == 1
        is_saturation = change[..., None, None] == 2
        grey = _grey(x)
        other = grey.mean((2, 3), keepdim=True) * is_contrast + grey * is_saturation
        return torch.lerp(other, x, factor[..., None, None]).clamp(0, 1)

    # The hue is the costly one, so every image takes it together, between its other changes.
    for slot in (0, 1, 2):
        x = blend(x, slot, slot < hue_slot)
    x = _shift_hue(x, hue)
    for slot in (1, 2, 3):
        x = blend(x, slot, slot > hue_slot)
    return x


def _shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """To HSV and back, with the hue in sixths of a turn."""
    red, green, blue = x.split(1, 1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    hue = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == value, green - blue, hue) / chroma.clamp(min=1e-12)
    hue = hue + 6 * turns.view(-1, 1, 1, 1)
    phase = hue + torch.arange(5, 0, -2, device=x.device)[:, None, None]  # one for each channel
    return value - chroma * (2 - (phase % 6 - 2).abs()).clamp(0, 1)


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
        self.size = config.size
        self.centre = config.centre
        self.backbone = _resnet18(config.width, config.stem_stride)
        features = 8 * config.width
        self.head = nn.Sequential(
            nn.Linear(features, features), nn.ReLU(), nn.Linear(features, 128)
        )
        mean, std = CHANNELS[config.dataset]
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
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
        if images.dtype == torch.uint8:
            images = images / 255
        x = (images - self.mean) / self.std
        return self.backbone(x.contiguous(memory_format=self.layout))

    def forward(self, images: Tensor) -> Tensor:
        z = self.head(self.features(images))
        z = z.to(self.mean.dtype)  # out of any half precision
        if self.centre and self.training:
            self.running_centre.lerp_(z.detach().mean(0), 0.1)
            z = z - z.mean(0)
        elif self.centre:
            z = z - self.running_centre
        return F.normalize(z, dim=1)


def _resnet18(width: int, stem_stride: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["conv1"] = nn.Conv2d(3, width, 3, stem_stride, padding=1, bias=False)
    layers["bn1"] = nn.BatchNorm2d(width)
    layers["relu"] = nn.ReLU(inplace=True)
    layers["layer1"] = nn.Sequential(BasicBlock(width, width), BasicBlock(width, width))
    for stage in (2, 3, 4):
        wider = 2 * width
        skip = nn.Sequential(nn.Conv2d(width, wider, 1, 2, bias=False), nn.BatchNorm2d(wider))
        halving = BasicBlock(width, wider, stride=2, downsample=skip)
        layers[f"layer{stage}"] = nn.Sequential(halving, BasicBlock(wider, wider))
        width = wider
    layers["avgpool"] = nn.AdaptiveAvgPool2d(1)
    layers["flatten"] = nn.Flatten()
    backbone = nn.Sequential(layers)
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return backbone


def new_encoder(config: Config) -> Encoder:
    """The encoder that a run with these settings starts from."""
    with torch.random.fork_rng([]):
        _reseed(torch.device("cpu"), config.seed, 0)
        return Encoder(config)


# Every method is a rule for α ---------------------------------------------------------------------


class Kernel:
    """Eq. 13's K for one step, as a rule is given it. It costs nothing until it is used."""

    def __init__(self, model: nn.Module, f: Tensor) -> None:
        self.model = model
        self.f = f

    def matrix(self) -> Tensor:
        """All of K in float64, the paper's way: by a backward pass for each triplet."""
        with torch.enable_grad():
            weights = _trainable(self.model, self.f, _graph(self.f))
            return _gram(_jacobian(self.f, weights))

    def __call__(self, v: Tensor) -> Tensor:
        """Kv, in v's precision."""
        return (self.matrix() @ v.double()).to(torch.result_type(v, 1.0))


class _Pass:
    """A step's forward pass: its embeddings z, and the kernel of any f that is made from them."""

    def __init__(self, model: nn.Module, embed: Callable[[Any], Tensor], views: Any) -> None:
        self.model = model
        self.z = embed(views)

    def kernel(self, f: Tensor, triplets: Tensor) -> Kernel:
        return Kernel(self.model, f)

    def backward(self, f: Tensor, alpha: Tensor) -> None:
        """Eq. 8: add Σ α_i ∇f_i to `.grad`."""
        f.backward(alpha)


_new_pass: Callable[..., _Pass] = _Pass  # Seam

type Rule = Callable[[Tensor, Tensor, Kernel], Tensor]  # f [n], triplets [n, 3], K -> α [n]
type AddNegatives = Callable[[Encoder, Tensor], Tensor]  # views [2B, ...] -> embeddings [2B, k, d]
type Log = dict[str, Any]  # a step's figures, to which our own rules add


def _loss_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """A row of Table 1, scaled as NT-Xent is: the mean over all 2B anchors, over τ."""
    anchors = triplets[:, 0]
    terms = _Terms(config.method, f, anchors, config.tau, config.eps, config.c, config.ridge)
    loss, alpha = _TABLE[config.method](terms)
    scale = 1 / (2 * config.batch_size * terms.tau)
    log["loss"] = scale * loss
    return scale * alpha


def _svm_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """Eq. 7, the paper's way."""
    if not _is_eq7(config):
        raise ValueError("--eta and --ridge need the appendix of this file")
    solution = solve_dual(K.matrix(), f, config.C)
    log |= _svm_log(solution, config.C, eta=1)
    return solution.alpha.to(f)


def _is_eq7(config: Config) -> bool:
    return config.method == "svm" and config.eta == 1 and config.ridge == 0


def _svm_log(solution: DualSolution, C: float, eta: float) -> Log:
    log = {
        "loss": solution.value,
        "support_vectors": solution.support.sum(),
        "capped": (solution.alpha >= C * (1 - 1e-6)).sum(),
        "gap": solution.gap,
        "products": solution.products,
        "rough_products": solution.rough_products,
        "solver": solution.solver,
    }
    if eta:
        log["step_norm"] = solution.step_norm
        error = math.sqrt(max(solution.gap, 0) / eta)  # the certificate's bound on ‖Δ − Δ*‖
        log["error_bound"] = error / (solution.step_norm or 1.0)
    return log


def _hardest_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """Eq. 7 with K = 0: C on each of the largest f, up to a sum of 1."""
    rank = f.argsort(descending=True).argsort()
    weight_left = 1 - config.C * rank.to(f)
    return weight_left.clamp(0, config.C)


def _uniform_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    return torch.full_like(f, 1 / len(f))


_RULES: dict[str, Callable[..., Tensor]] = {  # Seam
    "svm": _svm_rule,
    "hardest": _hardest_rule,
    "uniform": _uniform_rule,
    **dict.fromkeys(_TABLE, _loss_rule),
}


def method_rule(config: Config, log: Log) -> Rule:
    """The rule of a run's method, which adds its figures to `log`."""
    if config.method not in _RULES:
        raise ValueError(f"this file has no rule for --method {config.method}; choose another")
    return partial(_RULES[config.method], config, log)


def _users_rule(rule: Rule, f: Tensor, triplets: Tensor, K: Kernel) -> Tensor:
    """Call a rule on copies of its arguments, and check its answer."""
    _to_host(f, "f")  # raises if the run has diverged, which is not the rule's fault
    alpha = rule(f.clone(), triplets.clone(), K)
    shape = list(alpha.shape) if isinstance(alpha, Tensor) else type(alpha).__name__
    if shape != [len(f)]:
        raise ValueError(
            f"the rule {_name(rule)!r} returned {shape}; α must be a tensor of shape {[len(f)]}"
        )
    alpha = alpha.detach().to(f)
    if not alpha.isfinite().all():
        raise ValueError(f"the rule {_name(rule)!r} returned values that are not finite; α must be")
    return alpha


def _name(function: Any) -> str:
    if isinstance(function, partial):
        function = function.func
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
    rule = partial(_users_rule, rule) if rule else method_rule(config, log)
    autocast = _autocast(config, views)

    forward = _new_pass(encoder, autocast(encoder), views)
    z = forward.z
    f = _values(z, triplets)
    if add_negatives:
        negatives = autocast(add_negatives)(encoder, views)
        f, triplets = _with_negatives(f, triplets, z, negatives.detach())
    alpha = rule(f.detach(), triplets, forward.kernel(f, triplets))
    forward.backward(f, alpha)

    f = f.detach()
    figures = {
        "loss": alpha @ f,
        "mean_f": f.mean(),
        "spread": z.detach().var(0, correction=0).sum().sqrt(),  # 1 at best, 0 after a collapse
        "dimensions": dimensions(z.detach()),
    }
    return alpha, figures | log


def _autocast(config: Config, views: Tensor) -> torch.autocast:
    device_type = "cuda" if views.is_cuda else "cpu"
    return torch.autocast(device_type, torch.bfloat16, config.bfloat16, cache_enabled=False)


def _with_negatives(
    f: Tensor, triplets: Tensor, z: Tensor, negatives: Tensor
) -> tuple[Tensor, Tensor]:
    """Append a triplet for each extra negative [2B, k, d], against its own anchor alone."""
    positives = z.roll(len(z) // 2, 0)
    extra_f = ((negatives - positives[:, None]) * z[:, None]).sum(2)  # f, for unit vectors
    anchors = torch.arange(len(z), device=z.device).repeat(negatives.shape[1])
    extra_triplets = anchors[:, None].expand(-1, 3)  # a loss reads only the first column
    return torch.cat([f, extra_f.T.flatten()]), torch.cat([triplets, extra_triplets])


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
    steps_done: int = 0,
    random_state: Any = None,
    **hooks: Any,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Log]]:
    """Take the steps of a run one by one, and yield each one's views, triplets, α and log.

    To carry on within an epoch, give the `random_state` that the last step left.
    """
    device = images.device
    optimiser = optimiser or new_optimiser(encoder, config)
    subset = subsets(len(images), config)[0].to(device)
    n = None if config.triplets == "all" else config.n
    steps = steps_per_epoch(len(images), config)
    first_epoch, first_step = divmod(steps_done, steps)

    for epoch in range(first_epoch, config.epochs):
        _reseed(device, config.seed, 1, epoch)
        optimiser.param_groups[0]["lr"] = _learning_rate(config, epoch)
        order = subset[torch.randperm(len(subset), device=device)]
        batches = order.split(config.batch_size)[:steps]
        if epoch == first_epoch and first_step > 0:
            batches = batches[first_step:]
            _set_random_state(device, random_state)
        for batch in batches:
            views = augment(images[batch.repeat(2)], config.size, config.strength)
            triplets = sample_triplets(config.batch_size, n, device=device)
            optimiser.zero_grad()
            alpha, log = train_step(encoder.train(), views, triplets, config, **hooks)
            optimiser.step()
            yield views, triplets, alpha, log


def subsets(count: int, config: Config) -> tuple[Tensor, Tensor]:
    """Of that many training images, those to pretrain on and those held out, for any seed."""
    order = torch.from_numpy(np.random.RandomState(0).permutation(count))
    kept = count - math.ceil(config.holdout * count)
    if kept < 2:
        raise ValueError(f"only {kept} training images are left; add images or lower --holdout")
    pretrain = order[: min(round(config.fraction * count), kept)]
    if len(pretrain) < config.batch_size and config.method != "none":
        raise ValueError(
            f"{len(pretrain)} pretraining images cannot fill a batch of {config.batch_size}; "
            "lower --batch-size, or add images"
        )
    return pretrain, order[kept:]


def steps_per_epoch(count: int, config: Config) -> int:
    """For that many training images. A last short batch is dropped."""
    pretrain, _ = subsets(count, config)
    return len(pretrain) // config.batch_size


def new_optimiser(encoder: nn.Module, config: Config) -> torch.optim.Optimizer:
    return torch.optim.SGD(
        encoder.parameters(), config.lr, config.momentum, weight_decay=config.weight_decay
    )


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
    gpus = [device] if device.type == "cuda" else []
    autocast = torch.is_autocast_enabled(device.type)
    # An autocast block would keep stale casts of the weights, even if it were a disabled one.
    torch.set_autocast_enabled(device.type, False)
    try:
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

    @property
    def checksum(self) -> str:
        """Of the pixels and labels as they are now."""
        sha = hashlib.sha256()
        for tensor in (self.train, self.test, self.train_labels, self.test_labels):
            sha.update(tensor.cpu().contiguous().numpy().data)
        return sha.hexdigest()

    def to(self, device: torch.device | str) -> Self:
        return replace(
            self,
            train=self.train.to(device),
            test=self.test.to(device),
            train_labels=self.train_labels.to(device),
            test_labels=self.test_labels.to(device),
        )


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
) -> dict[str, float]:
    """The percent `accuracy` of a linear probe on the test images, and `knn_accuracy`.

    `features` maps up to `batch_size` float images in [0, 1] to [N, d], in eval mode. If it is a
    module or a module's method, `device` defaults to that module's. `held_out` indexes training
    images, for a `validation_accuracy` by a probe that is fitted on the rest.
    """
    if probe not in ("augmented", "cached"):
        raise ValueError(f"probe is {probe!r}; use augmented or cached")
    if min(probe_epochs, batch_size) < 1:
        raise ValueError("probe_epochs and batch_size must be 1 or more")
    frozen = _Frozen(features, images, batch_size, size, device)
    return _scores(frozen, probe, probe_epochs, seed, held_out, saved={})


def knn_accuracy(features: Callable[[Tensor], Tensor], images: Images, **options: Any) -> float:
    """That one of `evaluate`'s scores, which needs no fit."""
    frozen = _Frozen(features, images, **options)
    with frozen.scoring():
        return _knn_score(frozen)


class _Frozen:
    """A function's features of a data set, computed in batches and without gradients."""

    def __init__(
        self,
        features: Callable[[Tensor], Tensor],
        images: Images,
        batch_size: int = 128,
        size: int | None = None,
        device: torch.device | str | None = None,
        after_batch: Callable[[], None] = lambda: None,
    ) -> None:
        if len(images.test) == 0:
            raise ValueError("there are no labelled test images; load class folders")
        self.features = features
        self.batch_size = batch_size
        self.after_batch = after_batch
        self.owner = getattr(features, "__self__", features)
        weights = self.owner.parameters() if isinstance(self.owner, nn.Module) else iter([])
        self.device = torch.device(device or next(weights, images.train).device)
        own_size = self.owner.size if isinstance(self.owner, Encoder) else images.train.shape[-1]
        self.size = size or own_size
        self.images = images.to(self.device)
        # The caller's autocast holds for its features, but not for the probe.
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind)
        self.autocast = torch.autocast(kind, dtype, torch.is_autocast_enabled(kind))

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        with _isolated(self.device), _eval_mode(self.owner):
            yield

    def embed(self, batches: Iterable[Tensor]) -> Tensor:
        parts = []
        for batch in batches:
            with torch.no_grad(), self.autocast:
                parts.append(self.features(batch))
            if getattr(parts[-1], "ndim", 0) != 2:
                raise ValueError("features must return one tensor [N, d]")
            self.after_batch()
        return torch.cat(parts).float()

    def whole(self, images: Tensor) -> Tensor:
        """The features of images that are only resized."""
        resize = partial(F.interpolate, size=self.size, mode="bilinear", antialias=True)
        batches = _progress(images.split(self.batch_size), "features")
        features = self.embed(resize(batch / 255) for batch in batches)
        if not features.isfinite().all():
            raise ValueError("the features are not finite; has the model diverged?")
        return features

    def cropped(self, index: Tensor) -> Tensor:
        """The features of these training images, each with a random crop and flip."""
        images = self.images.train[index]
        boxes = _crop_boxes(images, min_area=0.08)
        flips = torch.rand(len(index), device=self.device) < 0.5
        batches = torch.arange(len(index), device=self.device).split(self.batch_size)
        return self.embed(_resized_crop(images[i], boxes[i], flips[i], self.size) for i in batches)

    @cached_property
    def train(self) -> Tensor:
        return self.whole(self.images.train)

    @cached_property
    def test(self) -> Tensor:
        return self.whole(self.images.test)


def _scores(
    frozen: _Frozen, probe: str, epochs: int, seed: int, held_out: Any, saved: dict[str, Any]
) -> dict[str, float]:
    """`evaluate`'s scores. `saved` keeps the state of each fit of the paper's probe as it goes."""
    images = frozen.images
    everything = torch.arange(len(images.train), device=frozen.device)

    def fitted(rows: Tensor, name: str) -> Callable[[Tensor], Tensor]:
        if probe == "cached":
            return _cached_probe(frozen.train[rows], images.train_labels[rows])
        return _papers_probe(frozen, rows, epochs, seed, saved.setdefault(name, {}))

    with frozen.scoring():
        classifier = fitted(everything, "test")
        scores = {}
        if held_out is not None and len(held_out):
            held_out = torch.as_tensor(held_out, device=frozen.device)
            originals = _originals(images.train).to(frozen.device)
            rest = everything[~torch.isin(originals, originals[held_out])]  # nor any copy of them
            predicted = fitted(rest, "validation")(frozen.train[held_out]).argmax(1)
            scores["validation_accuracy"] = _percent(predicted, images.train_labels[held_out])
        scores["accuracy"] = _percent(classifier(frozen.test).argmax(1), images.test_labels)
        scores["knn_accuracy"] = _knn_score(frozen)
        if probe == "augmented":
            cached = _cached_probe(frozen.train, images.train_labels)
            scores["cached_accuracy"] = _percent(cached(frozen.test).argmax(1), images.test_labels)
    return scores


def _percent(predicted: Tensor, labels: Tensor) -> float:
    return 100 * int((predicted == labels).sum()) / len(labels)


def _originals(images: Tensor) -> Tensor:
    """For each image, the index of the first one that has the same pixels."""
    first: dict[bytes, int] = {}
    marks = (hashlib.sha256(image.tobytes()).digest() for image in images.numpy(force=True))
    return torch.tensor([first.setdefault(mark, i) for i, mark in enumerate(marks)])


def _papers_probe(
    frozen: _Frozen, rows: Tensor, epochs: int, seed: int, state: dict[str, Any]
) -> nn.Linear:
    """A linear layer on the features as they are, fitted at rate 10 to fresh crops."""
    width = frozen.whole(frozen.images.train[:1]).shape[1]
    labels = frozen.images.train_labels[rows]
    _reseed(frozen.device, seed, 2)
    return linear_probe(lambda i: frozen.cropped(rows[i]), labels, width, 10.0, epochs, state)


def linear_probe(
    batch: Callable[[Tensor], Tensor],
    labels: Tensor,
    width: int,
    lr: float,
    epochs: int,
    state: dict[str, Any] | None = None,
) -> nn.Linear:
    """Fit a linear classifier by SGD to the features `batch(indices)`, which have that width.

    After each step, `state` holds all that is needed to carry on from there.
    """
    device = labels.device
    linear = nn.Linear(width, int(labels.max()) + 1, device=device)
    optimiser = torch.optim.SGD(linear.parameters(), lr, momentum=0.9)
    if state is None:
        state = {}
    if state:
        linear.load_state_dict(state["linear"])
        optimiser.load_state_dict(state["optimiser"])
        order = state["order"].to(device)
        _set_random_state(device, state["random"])

    steps = math.ceil(len(labels) / 512)
    for number in _progress(range(state.get("steps", 0), epochs * steps), "probe"):
        epoch, step = divmod(number, steps)
        if step == 0:
            order = torch.randperm(len(labels), device=device)
        drops = (epoch >= 0.6 * epochs) + (epoch >= 0.8 * epochs)
        optimiser.param_groups[0]["lr"] = lr * 0.1**drops
        index = order[512 * step : 512 * (step + 1)]
        loss = F.cross_entropy(linear(batch(index)), labels[index])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        state.update(
            steps=number + 1,
            order=order,
            random=_random_state(device),
            linear=linear.state_dict(),
            optimiser=optimiser.state_dict(),
        )
    return linear


def _cached_probe(features: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Logistic regression on standardised features. Unlike the paper's, it ignores their scale."""
    std, mean = torch.std_mean(features, 0)
    std = torch.where(std > 0, std, math.inf)
    low, high = features.aminmax(dim=0)
    W, b = _logistic_regression((features - mean) / std, labels)

    def logits(x: Tensor) -> Tensor:
        x = x.clamp(low, high)  # or a unit that was nearly silent in training would decide
        return ((x - mean) / std) @ W + b

    return logits


def _logistic_regression(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The W and b that minimise Σ cross-entropy + ½‖W‖², for centred x, by L-BFGS."""
    classes = int(labels.max()) + 1
    # On correlated features L-BFGS would take thousands of steps. So W is sought along x's
    # principal axes, each scaled by its curvature. That leaves the optimum where it is.
    _, singular, axes = torch.linalg.svd(torch.linalg.qr(x, "r").R, full_matrices=False)
    curvature = (singular.square() / classes + 1) / len(x)
    scale = curvature.rsqrt()[:, None]
    basis = (scale * axes).T
    x = x @ basis
    V = x.new_zeros(x.shape[1], classes, requires_grad=True)
    b = x.new_zeros(classes, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [V, b], max_iter=1000, tolerance_grad=1e-5, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        penalty = 0.5 * (scale * V).square().sum() / len(x)
        loss = F.cross_entropy(x @ V + b, labels) + penalty
        loss.backward()
        return loss.detach()

    optimiser.step(objective)
    return basis @ V.detach(), b.detach()


def _knn_score(frozen: _Frozen) -> float:
    predicted = _knn(frozen.train, frozen.images.train_labels, frozen.test)
    return _percent(predicted, frozen.images.test_labels)


def _knn(train: Tensor, labels: Tensor, test: Tensor, k: int = 20) -> Tensor:
    """Predict by the k nearest in cosine similarity s, each with a vote of exp(s / 0.07)."""
    train = F.normalize(train)
    classes = int(labels.max()) + 1
    predictions = []
    for chunk in F.normalize(test).split(max(1, 2**25 // len(train))):
        similarity, nearest = (chunk @ train.T).topk(min(k, len(train)))
        votes = similarity.new_zeros(len(chunk), classes)
        votes.scatter_add_(1, labels[nearest], (similarity / 0.07).exp())
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


@contextlib.contextmanager
def _eval_mode(owner: object) -> Iterator[None]:
    """Hold `owner`, and any module that is called meanwhile, in eval mode."""
    modes: dict[nn.Module, bool] = {}

    def hold(module: object, inputs: object = None) -> None:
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


def _progress(steps: Iterable[Any], label: str) -> Iterable[Any]:
    return tqdm(steps, label, leave=False, disable=None)  # on a terminal only


# ==================================================================================================
# PART III. RUNNING IT

# The data sets ------------------------------------------------------------------------------------

OFFICIAL = {"cifar10": torchvision.datasets.CIFAR10, "stl10": torchvision.datasets.STL10}
STL10_FILES = ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin")
STL10_CLASSES = "airplane bird car cat deer dog horse monkey ship truck"


def load_dataset(config: Config) -> Images:
    """The images that a run with these settings uses. An official set is downloaded if need be."""
    size = config.size
    if config.dataset == "stl10":
        size = size * 3 // 2  # its views of 64 px are cut from images of 96
    if config.data:
        path = Path(config.data).expanduser()
        if config.dataset in OFFICIAL:
            inner = path / OFFICIAL[config.dataset].base_folder  # where torchvision keeps it
            path = inner if inner.is_dir() else path
        return _read_images(path, size)
    if config.dataset == "custom":
        raise ValueError("--dataset custom needs --data PATH")
    if config.dataset == "shapes":
        return shapes(size)
    return _downloaded(config.dataset, size)


def _downloaded(dataset: str, size: int) -> Images:
    folder = _cache() / OFFICIAL[dataset].base_folder
    with contextlib.suppress(ValueError, FileNotFoundError):
        return _read_images(folder, size)
    with locked(_cache() / f".{dataset}.lock", wait=math.inf):  # jobs may share the cache
        with contextlib.suppress(ValueError):  # another job may have fetched it meanwhile
            return _read_images(folder, size)
        _download(dataset)
        return _read_images(folder, size)


def _download(dataset: str) -> None:
    source = OFFICIAL[dataset]
    _say(f"downloading {source.url} to {str(_cache())!r}")
    usual_timeout = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(20)  # torchvision sets none, and tries a download twice
        torchvision.datasets.utils.download_and_extract_archive(
            source.url, _cache(), filename=source.filename, md5=source.tgz_md5
        )
    except Exception as error:  # from the network, the archive or its checksum
        raise ValueError(
            f"the download failed ({type(error).__name__}); "
            f"fetch {source.url} by hand, and add --dataset {dataset} --data FILE"
        ) from error
    finally:
        socket.setdefaulttimeout(usual_timeout)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ocsvm_contrastive")


def _read_cifar10(folder: Path, size: int) -> Images:
    class InAnyFolder(torchvision.datasets.CIFAR10):
        base_folder = ""

    try:  # torchvision verifies each file before it unpickles any
        train = InAnyFolder(folder, train=True)
        test = InAnyFolder(folder, train=False)
    except RuntimeError as error:
        raise ValueError(
            f"CIFAR-10 is missing or damaged; unpack {InAnyFolder.url} again"
        ) from error
    return Images(
        train=_resized(train.data, size),
        test=_resized(test.data, size),
        train_labels=torch.tensor(train.targets),
        test_labels=torch.tensor(test.targets),
        classes=train.classes,
    )


def _read_stl10(folder: Path, size: int) -> Images:
    """STL-10's labelled images. The paper uses no others."""
    for name in STL10_FILES:
        if not (folder / name).is_file():
            raise ValueError(f"{name} is missing; unpack {OFFICIAL['stl10'].url} again")

    def read(split: str) -> tuple[Tensor, Tensor]:
        pixels = np.fromfile(folder / f"{split}_X.bin", np.uint8)
        labels = np.fromfile(folder / f"{split}_y.bin", np.uint8)
        expected = 3 * 96 * 96 * len(labels)
        if len(pixels) != expected or expected == 0:
            short = f"{split}_y.bin" if len(pixels) > expected else f"{split}_X.bin"
            raise ValueError(f"{short} is cut short; unpack {OFFICIAL['stl10'].url} again")
        images = pixels.reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)  # stored column by column
        return _resized(images, size), torch.tensor(labels).long() - 1

    train, train_labels = read("train")
    test, test_labels = read("test")
    return Images(train, test, train_labels, test_labels, STL10_CLASSES.split())


_READERS = {"batches.meta": _read_cifar10} | dict.fromkeys(STL10_FILES, _read_stl10)


def _read_official(folder: Path, size: int) -> Images:
    """The official set whose files are in this folder."""
    for name, read in _READERS.items():
        if (folder / name).exists():
            return read(folder, size)
    raise ValueError(f"{str(folder)!r} holds neither CIFAR-10 nor STL-10; give one's own folder")


_read_images: Callable[[Path, int], Images] = _read_official  # Seam


def _resized(images: NDArray[np.uint8], size: int) -> Tensor:
    """[N, height, width, 3] -> [N, 3, size, size]"""
    pixels = _allocate(len(images), size)
    for i, image in enumerate(images):
        pixels[i] = _square(Image.fromarray(image), size)
    return torch.from_numpy(pixels)


def _square(image: Image.Image, size: int) -> NDArray[np.uint8]:
    return np.asarray(ImageOps.fit(image, (size, size))).transpose(2, 0, 1)


def _allocate(count: int, size: int) -> NDArray[np.uint8]:
    if count * 3 * size**2 > MAX_BYTES:
        raise ValueError(
            f"{count} images of {size} px exceed the memory limit of {MAX_BYTES >> 30} GiB; "
            "lower --size or use fewer images"
        )
    return np.empty((count, 3, size, size), np.uint8)


def shapes(size: int, train: int = 2048, test: int = 1024) -> Images:
    """Noisy wallpapers of one of four shapes, at a random scale, offset, angle and brightness."""
    classes = ["disc", "cross", "bar", "post"]
    generator = np.random.RandomState(0)
    pixels = _allocate(train + test, size)
    y, x = np.mgrid[:size, :size] / size
    for i in range(len(pixels)):
        tiles = generator.uniform(3, 4)
        angle = generator.uniform(-0.2, 0.2)
        shift_u, shift_v = generator.uniform(0, 1, size=2)
        light = generator.uniform(0.1, 0.5)
        # (u, v) is each pixel's distance from the centre of its tile.
        across = x * np.cos(angle) - y * np.sin(angle)
        down = x * np.sin(angle) + y * np.cos(angle)
        u = np.abs((tiles * across + shift_u) % 1 - 0.5)
        v = np.abs((tiles * down + shift_v) % 1 - 0.5)
        depth = {  # how far a pixel lies inside the shape
            "disc": 0.3 - np.hypot(u, v),
            "cross": 0.1 - np.abs(u - v),
            "bar": 0.15 - v,
            "post": 0.15 - u,
        }[classes[i % 4]]
        ink = (0.5 + depth * size / tiles).clip(0, 1)
        noise = generator.randn(3, size, size)
        pixels[i] = 255 * (light + 0.4 * ink + 0.1 * noise).clip(0, 1)
    images = torch.from_numpy(pixels)
    labels = torch.arange(len(images)) % 4
    return Images(images[:train], images[train:], labels[:train], labels[train:], classes)


# Stored files -------------------------------------------------------------------------------------

FORMAT_VERSION = 2
STALE_AFTER = 10  # seconds of waiting for a lock that may have outlived its holder
RUN_FILES = ("result.json", "checkpoint.pt", "encoder.pt")
type Stored = dict[str, Any]  # the content of one of those


class Busy(ValueError):
    """Another process holds a lock."""


@contextlib.contextmanager
def locked(path: Path, wait: float = 0) -> Iterator[None]:
    """Hold a lock among processes, after waiting for it up to that many seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The system lifts a killed holder's lock. Where it cannot, a plain file serves as the lock.
    # That would stay behind, so it must not be awaited for ever.
    may_be_stale = _lacks_flock(path.parent)
    lock = filelock.SoftFileLock(path) if may_be_stale else filelock.FileLock(path)
    try:
        lock.acquire(timeout=min(wait, STALE_AFTER if may_be_stale else 1e9))
    except filelock.Timeout:
        remedy = f"if none is, remove {str(path)!r}" if may_be_stale else "choose another --out"
        raise Busy(f"another run is using {str(path.parent)!r}; {remedy}") from None
    try:
        yield
    finally:
        lock.release()


def _lacks_flock(folder: Path) -> bool:
    """As some clusters' file systems do. Windows has locks of its own."""
    if sys.platform == "win32":
        return False
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
        except OSError:
            return True
    return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file atomically: `path` holds the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        raise OSError(
            f"cannot write {str(path)!r} ({error.__context__ or error}), so it is as it was; "
            "free some disk space or fix the permissions, and retry"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _save(path: Path, content: Stored) -> None:
    content = content | {"format_version": FORMAT_VERSION}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
        else:
            torch.save(tree_map_only(Tensor, Tensor.cpu, content), file)


def _load(path: Path, *keys: str) -> Stored:
    """Read what `_save` wrote, which must have `keys`, without running any code from the file."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch.load does not check its own checksums
                if archive.testzip() is not None:
                    raise ValueError("bad checksum")
            content = torch.load(path, map_location="cpu", weights_only=True)
        newer = content["format_version"] > FORMAT_VERSION
        if not newer and not content.keys() >= set(keys):
            raise ValueError("incomplete")
    except Exception as error:  # a damaged file can raise nearly anything
        _raise_if_from_system(error, path)
        raise ValueError(
            f"{str(path)!r} is damaged, or was not written by this program; "
            "restore it, move it away, or choose another --out"
        ) from error
    if newer:
        raise ValueError(f"{str(path)!r} is from a newer release; upgrade ocsvm_contrastive")
    return content


def _raise_if_from_system(error: BaseException, path: Path) -> None:
    """A failing disk or a missing permission is no fault of the file's, which may be sound."""
    from_content = (None, errno.EINVAL, errno.ENOENT)  # as from a bad offset, or a dead link
    for cause in (error, error.__context__):
        if isinstance(cause, OSError) and cause.errno not in from_content:
            raise OSError(cause.errno, cause.strerror, str(path)) from error


def stored_run(folder: Path) -> Stored | None:
    """The run in a folder: its result, or else its checkpoint, or else its encoder."""
    for name in RUN_FILES:
        if (folder / name).exists():
            return _load_run(folder / name)
    return None


def _load_run(path: Path) -> Stored:
    stored = _load(path, "config", "data_checksum")
    if stored["format_version"] == 1:
        # It had one stretch, as far as is known, and was saved only between epochs.
        known = {key: stored[key] for key in ("versions", "hardware") if key in stored}
        stored.setdefault("code", {})
        stored["stretches"] = [{"from_step": 0, "code": None, **known}]
    return stored


def _say(message: str) -> None:
    tqdm.write(message, sys.stderr)


def _quoted(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(str(name)) for name in names[:most]) + more


# Which run a folder holds -------------------------------------------------------------------------
#
# A run is its settings, its images and the text of this file. Nobody can tell what a function of
# the user's will do, so a run that one has shaped is reused only when --resume asks for that.


def _own_code() -> str | None:
    """This file's name in git, by which `git log --find-object` finds it. A notebook has none."""
    try:
        text = Path(inspect.getfile(_own_code)).read_text("utf-8-sig").encode()
    except OSError:
        return None
    return hashlib.sha1(b"blob %d\0" % len(text) + text).hexdigest()[:12]


CODE = _own_code()


def identity(run: Stored) -> dict[str, Any]:
    """What tells one run from another, in a run's files or in a study's record."""
    settings = {name: value for name, value in run["config"].items() if name not in INCIDENTAL}
    functions = run.get("code", {})
    # Format 1 has a digest after each function's name.
    names = {
        role: functions[role].split()[0] for role in functions.keys() & {"rule", "add_negatives"}
    }
    return settings | names | {"images": run.get("data_checksum", "")[:16]}


def made_by_this_file(run: Stored) -> bool:
    codes = {stretch["code"] for stretch in run.get("stretches", [])}
    return CODE is not None and codes == {CODE}


def _conflict(stored: Stored, wanted: Stored) -> str | None:
    """Why the stored run is neither the wanted one nor the start of it."""
    theirs = identity(stored | {"config": Config(**stored["config"]).settings})
    ours = identity(wanted)
    theirs["classes"] = stored.get("classes", wanted["classes"])
    ours["classes"] = wanted["classes"]
    changed = [name for name in ours | theirs if theirs.get(name) != ours.get(name)]
    if changed == ["epochs"]:
        if ours["schedule"] != "fixed":
            return f"of {theirs['epochs']} epochs, a length that its cosine fixes"
        if len(stored.get("history", [])) + bool(stored.get("logs")) > ours["epochs"]:
            return "that has trained for longer"
        return "that after_step ended early" if _ended_early(stored) else None
    changes = ", ".join(f"{name} was {theirs.get(name)}, not {ours.get(name)}" for name in changed)
    return f"with other settings or images ({changes})" if changed else None


def _doubt(stored: Stored, wanted: Stored, has_hook: bool) -> str | None:
    """Why a stored run with the right settings and images may yet not be the one that is meant."""
    if not made_by_this_file(stored):
        return "that other code made"
    if wanted["code"] or stored.get("steered") or _ended_early(stored):
        return "that a function of yours shaped"
    if has_hook and _finished(stored, wanted):
        return "that has no steps left for after_step"
    return None


def _ended_early(stored: Stored) -> bool:
    return bool(stored.get("stopped") or stored.get("stopped_early"))


def _finished(stored: Stored, wanted: Stored) -> bool:
    return "accuracy" in stored and stored["config"]["epochs"] == wanted["config"]["epochs"]


def _default_folder(config: Config, wanted: Stored, has_hook: bool) -> Path:
    """The latest folder whose run can be reused, or else a new one: name, name-2, name-3..."""
    first = config.folder
    folders = {1: first}
    for folder in first.parent.glob(f"{first.name}-*"):
        suffix = folder.name.removeprefix(f"{first.name}-")
        if suffix.isdecimal():
            folders[int(suffix)] = folder
    notes = []
    for _, folder in sorted(folders.items(), reverse=True):
        stored = stored_run(folder)
        if stored and not _conflict(stored, wanted):
            doubt = _doubt(stored, wanted, has_hook)
            if config.resume or not doubt:
                return folder
            notes.append(f"note: {str(folder)!r} holds a run {doubt}; --resume would reuse it")
    if notes:
        _say(notes[0])
    number = max(folders)
    while True:
        folder = first.with_name(f"{first.name}-{number}") if number > 1 else first
        with contextlib.suppress(FileExistsError):  # of two jobs, only one can make it
            folder.mkdir(parents=True)
            return folder
        number += 1


def _reusable_run(config: Config, wanted: Stored, has_hook: bool) -> Stored | None:
    """The run in the chosen folder, if there is one. One that cannot be reused is refused."""
    stored = stored_run(config.folder)
    if stored is None:
        return None
    place = repr(str(config.folder))
    conflict = _conflict(stored, wanted)
    if conflict:
        raise ValueError(f"{place} holds a run {conflict}; choose another --out")
    doubt = _doubt(stored, wanted, has_hook)
    if doubt and not config.resume:
        raise ValueError(f"{place} holds a run {doubt}; add --resume, or choose another --out")
    return stored


# Checkpoints --------------------------------------------------------------------------------------

SAVE_EVERY = 300  # seconds


class Interrupted(KeyboardInterrupt):
    """A run was asked to stop, and has been saved."""


def reached(run: Stored) -> dict[str, int]:
    """How many steps of pretraining a stored run has taken, and how many of the paper's probe."""
    in_whole_epochs = sum(entry["steps"] for entry in run["history"])
    probes = run.get("probes", {}).values()
    return {
        "steps": in_whole_epochs + len(run.get("logs", [])),
        "probe_steps": sum(probe.get("steps", 0) for probe in probes),
    }


class _Checkpoint:
    """All that a run has done. It is saved by the clock, and when the run is asked to stop."""

    def __init__(self, folder: Path, description: Stored, deadline: float) -> None:
        self.path = folder / "checkpoint.pt"
        self.deadline = deadline
        self.signalled = False
        self.saved_at = time.monotonic()
        self.state: Stored = {
            "history": [],  # an entry for each finished epoch
            "logs": [],  # one for each step of the epoch in hand
            "epoch_seconds": 0.0,
            "stopped": False,  # by after_step
            "steered": False,  # after_step has changed the weights
            "probes": {},  # the state of each fit of the paper's probe
            "probe_seconds": 0.0,
            "stretches": [],  # what made each part of the run
        }
        if self.path.exists():
            self.state |= _load_run(self.path)
        self.state |= description

    @property
    def steps(self) -> int:
        return reached(self.state)["steps"]

    @property
    def train_seconds(self) -> float:
        finished = sum(entry["seconds"] for entry in self.state["history"])
        return finished + self.state["epoch_seconds"]

    def begin_stretch(self, maker: dict[str, Any]) -> None:
        """Note what makes the run from here on, unless that made its last stretch too."""
        stretches = self.state["stretches"]
        if stretches and maker.items() <= stretches[-1].items():
            return
        probe_steps = reached(self.state)["probe_steps"]
        stretches.append({"from_step": self.steps, "from_probe_step": probe_steps, **maker})

    def save(self) -> None:
        sums = [tensor.sum() for tensor in self.state["encoder"].values()]
        _to_host(torch.stack(sums), "ω")  # raises, rather than overwrite good weights with NaN
        self.state["steered"] = bool(self.state["steered"])
        _save(self.path, self.state)
        self.saved_at = time.monotonic()

    def between_steps(self) -> None:
        """Save if that is due, and stop if that was asked for."""
        now = time.monotonic()
        stop = self.signalled or now >= self.deadline
        if stop or now - self.saved_at >= SAVE_EVERY:
            self.save()
        if stop:
            raise Interrupted

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Let Ctrl-C and SIGTERM wait for the step in hand. A handler of the user's is kept."""
        usual: dict[int, Any] = {
            signal.SIGINT: signal.default_int_handler,
            signal.SIGTERM: signal.SIG_DFL,
        }
        caught = [number for number in usual if signal.getsignal(number) == usual[number]]
        if threading.current_thread() is not threading.main_thread():
            caught = []

        def stop_soon(number: int, frame: object) -> None:
            self.signalled = True
            signal.signal(number, usual[number])
            with contextlib.suppress(OSError):  # `print` is not safe within a handler
                os.write(2, b"\nsaving after the step in hand; ask again to stop at once\n")

        try:
            for number in caught:
                signal.signal(number, stop_soon)
            yield
        finally:
            for number in caught:
                signal.signal(number, usual[number])
        if self.signalled:  # it came after the last step, and must still end a sweep
            raise Interrupted


# Runs: pretrain, then score -----------------------------------------------------------------------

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
    history: list[dict[str, Any]]  # of the epochs before this one
    stretches: list[dict[str, Any]]
    _log: Log

    @cached_property
    def log(self) -> Log:
        """The step's figures as plain numbers. Reading it waits for a GPU."""
        return tree_map_only(Tensor, Tensor.item, self._log)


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
    end the pretraining. `images` stands in for the data set. Once `time.monotonic()` passes
    `deadline`, the run is saved and stopped, as by Ctrl-C.
    """
    hooks: dict[str, Any] = {"rule": rule, "add_negatives": add_negatives}
    device = find_device(config.device)
    encoder = new_encoder(config).to(device)
    if add_negatives and (rule or config.method in SVMS):
        raise ValueError("add_negatives is not for the SVMs or a rule")
    if images and not config.data and "dataset" in vars(config)["defaulted"]:
        raise ValueError("images= needs its protocol named; for your own, Config(dataset='custom')")
    if config.method in SVMS and config.exact and config.eta:
        _require_room(config.n, list(encoder.parameters()), device)

    images = images or load_dataset(config)
    description = _describe(config, images, hooks)
    has_hook = after_step is not None
    if not config.out:
        config = replace(config, out=_default_folder(config, description, has_hook))
        description["config"]["out"] = config.out
    stored = _reusable_run(config, description, has_hook)
    if stored and _finished(stored, description):
        _say(f"this run has finished already, in {str(config.folder)!r}")
        stored["config"]["out"] = config.out  # the folder may have moved
        return stored

    with locked(config.folder / ".lock"), _isolated(device):
        _reusable_run(config, description, has_hook)  # again, now that no other run can change it
        _tidy(config)
        _announce(config, description, device)
        images = images.to(device)
        checkpoint = _Checkpoint(config.folder, description, deadline)
        checkpoint.begin_stretch(stretch(device, config.bfloat16))
        with checkpoint.catching_signals():
            training = _Pretraining(encoder, images.train, config, checkpoint, after_step, hooks)
            if rule or config.method != "none":
                training.finish()
            return _conclude(encoder, images, config, description, checkpoint)


def _conclude(
    encoder: Encoder, images: Images, config: Config, description: Stored, checkpoint: _Checkpoint
) -> Stored:
    """Write the trained encoder, score it, and write the result."""
    state = checkpoint.state
    description = description | {"steered": state["steered"], "stretches": state["stretches"]}
    _save(config.folder / "encoder.pt", description | {"encoder": encoder.state_dict()})
    scores = _score(encoder, images, config, checkpoint)
    result = {
        **description,
        **scores,
        **environment(images.train.device),
        "seconds": checkpoint.train_seconds + state["probe_seconds"],
        "train_seconds": checkpoint.train_seconds,
        "stopped_early": state["stopped"],
        "history": state["history"],
    }
    _save(config.folder / "result.json", result)
    return _load(config.folder / "result.json")


def _describe(config: Config, images: Images, hooks: dict[str, Any]) -> Stored:
    """What each of a run's files says about it."""
    pretrain, _ = subsets(len(images.train), config)
    return {
        "config": {name: value for name, value in asdict(config).items() if name != "resume"},
        "code": {role: _name(function) for role, function in hooks.items() if function},
        "data_checksum": images.checksum,
        "classes": images.classes,
        "images": {"pretrain": len(pretrain), "train": len(images.train), "test": len(images.test)},
    }


def _tidy(config: Config) -> None:
    """Remove what a killed save left, and move aside the files of a run of another length."""
    for draft in config.folder.glob(".*.partial"):
        draft.unlink()
    for path in (config.folder / "encoder.pt", config.folder / "result.json"):
        if path.exists():
            epochs = _load_run(path)["config"]["epochs"]
            if epochs != config.epochs:
                os.renames(path, config.folder / f"epochs-{epochs}" / path.name)


class _Pretraining:
    """Takes the steps that a checkpoint's run has left, and keeps that checkpoint up to date."""

    def __init__(
        self,
        encoder: Encoder,
        images: Tensor,
        config: Config,
        checkpoint: _Checkpoint,
        after_step: Callable[[Step], object] | None,
        hooks: dict[str, Any],
    ) -> None:
        self.encoder = encoder
        self.config = config
        self.checkpoint = checkpoint
        self.after_step = after_step
        self.device = images.device
        self.state = checkpoint.state
        self.steps_per_epoch = steps_per_epoch(len(images), config)
        self.has_warned = False
        self.optimiser = new_optimiser(encoder, config)
        if checkpoint.steps:
            encoder.load_state_dict(self.state["encoder"])
            self.optimiser.load_state_dict(self.state["optimiser"])
            _say(f"resuming after step {checkpoint.steps}")
        self.state["encoder"] = encoder.state_dict()
        random_state = self.state.get("random")
        self.steps = training_steps(
            encoder, images, config, self.optimiser, checkpoint.steps, random_state, **hooks
        )

    def finish(self) -> None:
        history = self.state["history"]
        epochs = self.config.epochs
        try:
            while len(history) < epochs and not self.state["stopped"]:
                label = f"epoch {len(history) + 1}/{epochs}"
                self.finish_epoch(label)
                _report(label, history[-1])
            self.checkpoint.save()
        except Diverged as error:
            raise Diverged(
                f"the loss stopped being finite in {label}; start again with a lower --lr"
            ) from error

    def finish_epoch(self, label: str) -> None:
        state = self.state
        for _ in _progress(range(len(state["logs"]), self.steps_per_epoch), label):
            self.checkpoint.between_steps()
            self.take_step()
            if state["stopped"]:
                break
        entry = {"epoch": len(state["history"]) + 1, "lr": self.optimiser.param_groups[0]["lr"]}
        entry |= _summarise(state["logs"])
        entry["seconds"] = state["epoch_seconds"]
        state["history"].append(entry)
        state.update(logs=[], epoch_seconds=0.0)

    def take_step(self) -> None:
        state = self.state
        start = time.monotonic()
        views, triplets, alpha, log = next(self.steps)
        state["logs"].append(log)
        state["random"] = _random_state(self.device)
        state["optimiser"] = self.optimiser.state_dict()
        state.update(probes={}, probe_seconds=0.0)  # those of a shorter run no longer hold
        state["epoch_seconds"] += time.monotonic() - start
        self.warn_if_short(log)
        if self.after_step:
            step = Step(
                encoder=self.encoder,
                number=self.checkpoint.steps,
                seconds=self.checkpoint.train_seconds,
                views=views,
                triplets=triplets,
                alpha=alpha,
                history=[dict(entry) for entry in state["history"]],
                stretches=copy.deepcopy(state["stretches"]),
                _log=log | {"lr": self.optimiser.param_groups[0]["lr"]},
            )
            self.show(self.after_step, step)
        state["encoder"] = self.encoder.state_dict()

    def warn_if_short(self, log: Log) -> None:
        """Say once in a run that the fast step cannot reach its `tol`."""
        short = log.get("solver") == "matrix-free" and log["error_bound"] > self.config.tol
        if short and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"the SVM step stopped short of --tol {self.config.tol:g}: at this precision it "
                f"reached {log['error_bound']:.2g}; each epoch's error_bound has its worst",
                stacklevel=1,
            )

    def show(self, after_step: Callable[[Step], object], step: Step) -> None:
        """Call the hook, and note whether it has ended the run or changed the encoder."""
        weights, trained = self.snapshot()
        with _isolated(self.device):  # its own generator, so that its draws change no batch
            _reseed(self.device, self.config.seed, 3, step.number)
            answer = after_step(step)
        new_weights, new_trained = self.snapshot()
        if trained != new_trained or weights.shape != new_weights.shape:
            self.state["steered"] = True
        else:
            self.state["steered"] |= (weights != new_weights).any()  # stays on the device
        is_boolean = (
            isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", 0) is torch.bool
        )
        self.state["stopped"] = is_boolean and bool(answer)

    def snapshot(self) -> tuple[Tensor, list[bool]]:
        tensors = [*self.encoder.parameters(), *self.encoder.buffers()]
        values = torch.cat([tensor.detach().flatten() for tensor in tensors])
        return values, [tensor.requires_grad for tensor in tensors]


def _summarise(logs: list[Log]) -> dict[str, Any]:
    """An epoch's means. A loss or control waits for the device here, and not at each step."""
    entry: dict[str, Any] = {"steps": len(logs)}
    for key in logs[-1]:
        values = [log[key] for log in logs if key in log]
        if key == "solver":
            entry[key] = "+".join(sorted(set(values)))
        else:
            series = _to_host([float(value) for value in values], key)
            entry[key] = float(series.max() if key == "error_bound" else series.mean())
    entry["collapsed"] = bool(logs[-1]["spread"] < COLLAPSED)
    return entry


def _score(encoder: Encoder, images: Images, config: Config, checkpoint: _Checkpoint) -> Stored:
    """A run's scores. One that was not measured is None."""
    scores: Stored = dict.fromkeys(SCORES)
    if len(images.test) == 0:
        return scores
    start = time.monotonic() - checkpoint.state["probe_seconds"]

    def after_batch() -> None:
        checkpoint.state["probe_seconds"] = time.monotonic() - start
        checkpoint.between_steps()

    options: Any = {"batch_size": 2 * config.batch_size, "after_batch": after_batch}
    frozen = _Frozen(encoder.features, images, **options)
    _, held_out = subsets(len(images.train), config)
    saved = checkpoint.state["probes"]
    scores |= _scores(frozen, config.probe, config.probe_epochs, config.seed, held_out, saved)
    if config.probe == "cached":
        scores["cached_accuracy"] = scores["accuracy"]
    if checkpoint.steps:
        untrained = new_encoder(config).to(frozen.device)
        scores["untrained_knn_accuracy"] = knn_accuracy(untrained.features, images, **options)
    else:
        scores["untrained_knn_accuracy"] = scores["knn_accuracy"]
    checkpoint.state["probe_seconds"] = time.monotonic() - start
    return scores


def _announce(config: Config, description: Stored, device: torch.device) -> None:
    _say(f"protocol: {config.dataset}")
    departures = [
        f"{name} {getattr(config, name)} (not {value})" for name, value in config.departures.items()
    ]
    _say(f"departures from the paper: {', '.join(departures) or 'none'}")
    if config.dataset == "custom":
        _say("note: for the paper's protocol on these images, add --dataset cifar10 or stl10")
    classes = description["classes"]
    _say(f"{len(classes)} classes: {_quoted(classes, 20)}" if classes else "no classes")
    counts = "{train} training images and {test} test; pretraining on {pretrain}"
    _say(counts.format(**description["images"]))
    method = description["code"].get("rule", config.method)
    _say(f"{method}, {config.triplets} triplets, on {device}, in {str(config.folder)!r}")
    if device.type == "cpu" and config.width >= 32:
        _say("note: without a GPU this can take days; --small takes hours, and --quick minutes")


def _report(label: str, entry: dict[str, Any]) -> None:
    line = "  loss {loss:.4f}  mean f {mean_f:.4f}  spread {spread:.3f}"
    if "solver" in entry:
        line += "  support vectors {support_vectors:.1f}  gap {gap:.1e} ({solver})"
    line += "  {seconds:.1f} s"
    _say(label + line.format(**entry))
    if entry["collapsed"]:
        _say("warning: the embedding has collapsed to one point; try a lower --lr, or --centre")


def load_encoder(path: PathLike) -> Encoder:
    """The latest encoder in a run's folder, or that of one file, on the CPU and in eval mode."""
    path = Path(path).expanduser()
    files = [file for file in (path / "checkpoint.pt", path / "encoder.pt", path) if file.is_file()]
    if not files:
        raise ValueError(f"{str(path)!r} holds no encoder; give the folder of a run")
    stored = _load(files[0], "config", "encoder")
    config = Config(**stored["config"])
    is_training = config.method != "none" and not stored.get("stopped", True)
    if is_training and len(stored["history"]) < config.epochs:
        epochs = len(stored["history"])
        _say(f"note: the run in {str(path)!r} is unfinished, after {epochs} whole epochs")
    encoder = new_encoder(config)
    encoder.load_state_dict(stored["encoder"])
    return encoder.eval()


def find_device(name: str) -> torch.device:
    present = ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name == "auto":
        name = "cuda" if "cuda" in present else "cpu"
    if name not in present:
        raise ValueError(f"--device {name!r} is not available; use {' or '.join(present)}")
    return torch.device(name)


def stretch(device: torch.device, bfloat16: bool = False) -> dict[str, Any]:
    """What is making a run now: the code, the libraries, the processor and the precision."""
    precision = "bfloat16" if bfloat16 else "float32"
    if device.type == "cuda":  # it may round float32 to TF32
        cudnn: Any = torch.backends.cudnn
        precision += f", convolutions {cudnn.conv.fp32_precision}"
        precision += f", matrix products {torch.backends.cuda.matmul.fp32_precision}"
    return {"code": CODE, **environment(device), "precision": precision}


def environment(device: torch.device) -> dict[str, Any]:
    versions = {m.__name__: str(m.__version__) for m in (torch, torchvision, np, scipy)}
    versions["ocsvm_contrastive"] = __version__
    versions["python"] = platform.python_version()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["cvxopt"] = importlib.metadata.version("cvxopt")
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{processor} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {"versions": versions, "hardware": {"device": name, "threads": torch.get_num_threads()}}


# The command line ---------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """A flag for each field of Config, or for those named. One not given is left out.

    `shown` holds the defaults that --help lists.
    """

    def __init__(
        self, description: str, names: Iterable[str] | None = None, shown: Defaults = DEFAULTS
    ) -> None:
        super().__init__(description=description, allow_abbrev=False)
        for setting in fields(Config):
            if names is not None and setting.name not in names:
                continue
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": _help(setting, shown)}
            if setting.type is bool:
                options["action"] = "store_true"
            elif setting.type in (int, float):
                options["type"] = setting.type
            self.add_argument(_flag_name(setting), **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


def _help(setting: Field[Any], defaults: Defaults) -> str:
    text = setting.metadata["help"]
    if isinstance(setting.metadata["valid"], tuple):
        text += ": " + ", ".join(setting.metadata["valid"])
    if setting.name in defaults:
        cases = [f"{words} {value}".strip() for words, value in defaults[setting.name].items()]
        text += f" (default: {'; '.join(cases)})"
    elif setting.default is not None:
        text += f" (default: {'off' if setting.default is False else setting.default})"
    return text


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """End the program with one line, not a traceback, on faults that the user can mend."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot encode α
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if not _out_of_memory(error):
            raise
        sys.exit("error: out of memory; lower --batch-size, --size or --triplets")
    except KeyboardInterrupt:
        _say("interrupted; the same command carries on from the last checkpoint")
        sys.exit(130)


def main(argv: Sequence[str] | None = None) -> None:
    with plain_errors():
        parser = Parser("Pretrain a ResNet-18 with the SVM step or a loss, then probe it.")
        config = Config(**vars(parser.parse_args(argv)))
        result = run(config)
        _say(f"results and encoder are in {result['config']['out']!r}")
        shown = [f"{key} {result[key]:.2f}%" for key in SCORES if result.get(key) is not None]
        print("  ".join([*shown, f"{result['seconds']:.0f} s"]))


# ==================================================================================================
# APPENDIX A. A FASTER STEP
#
# The paper's way takes a backward pass for each triplet. Its dual can also be solved from a few
# products Kv, each of which takes about two passes however many triplets there are.

# A family of SVMs ---------------------------------------------------------------------------------
#
# Eq. 7 is one member of this family, and sparsemax and anchor-svm are two more:
#
#     max α·f − ½η αᵀKα − ½λ‖α‖²   subject to 0 ≤ α ≤ C, and each of G groups of α sums to 1/G
#
# with λ = ridge × n, and one group or one for each anchor. Eq. 7 has η = 1, λ = 0 and one group.
# The ridge keeps the weight spread, and so keeps the embedding from collapsing on many triplets.


class _Feasible:
    """The family's constraints on α, given a label of each triplet's group."""

    def __init__(self, C: float, labels: NDArray[Any]) -> None:
        _, self.group, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self.starts = self.sizes.cumsum() - self.sizes
        self.total = 1 / len(self.sizes)  # of each group
        smallest = int(self.sizes.min())
        self.C = float(np.clip(C, self.total / smallest, self.total))  # raised, if it is too low
        self.k = min(math.ceil(self.total / self.C - 1e-12), smallest)  # how many α fill a group
        # `order` puts each group's triplets together, and `back` undoes that.
        self.order: Any = slice(None)
        self.back: Any = slice(None)
        if (np.diff(labels) < 0).any():
            self.order = labels.argsort(kind="stable")
            self.back = self.order.argsort()

    def sums(self, x: NDArray[Any]) -> Array:
        """One for each group."""
        return np.add.reduceat(x[self.order], self.starts, dtype=np.float64)

    def for_each_triplet(self, values: Array) -> Array:
        """From one value for each group."""
        return values.repeat(self.sizes)[self.back]

    def pivots(self, r: Array) -> Array:
        """Each group's `_pivot`, which is its k-th largest r."""
        if self.k == 1:
            return np.maximum.reduceat(r[self.order], self.starts)
        if self.total == 1:
            return np.partition(r, -self.k)[[-self.k]]
        ranked = np.lexsort((-r, self.group))
        return r[ranked[self.starts + self.k - 1]]

    def centred(self, r: Array) -> Array:
        """r less its pivots. That changes no solution, and stops a large f rounding Kα away."""
        return r - self.for_each_triplet(self.pivots(r))

    def gap(self, alpha: Array, r: Array) -> float:
        """As `_gap`, in each group."""
        r = self.centred(r)
        beta = np.where(r > 0, self.C, 0)
        return float((beta - alpha) @ r)

    def project(self, v: Array, near: Array | None = None) -> Array:
        """The feasible α nearest to v: clip(v + t, 0, C), with the t that gives the right sums.

        `near` is a feasible guess at the answer.
        """
        C = self.C
        v = self.centred(v).clip(-C, C)  # now each group's t is in [0, C], whatever v was
        low = np.zeros(len(self.sizes))
        high = np.full(len(self.sizes), C)
        t = high
        if near is not None:
            support = near > 0
            shortfall = self.total - self.sums(v * support)
            t = (shortfall / self.sums(support)).clip(0, C)
        for _ in range(100):  # Newton's method on t, or bisection where that leaves the bracket
            alpha = (v + self.for_each_triplet(t)).clip(0, C)
            excess = self.sums(alpha) - self.total
            low = np.where(excess > 0, low, t)
            high = np.where(excess > 0, t, high)
            done = (np.abs(excess) < 1e-14 * self.total) | (low == high)
            if done.all():
                break
            slope = self.sums((alpha > 0) & (alpha < C)).clip(min=1)
            newton = t - excess / slope
            inside = (low < newton) & (newton < high)
            t = np.where(done, t, np.where(inside, newton, (low + high) / 2))
        return alpha


class _Dual:
    """One member of the family, all but its kernel."""

    def __init__(self, f: Tensor, groups: NDArray[Any], C: float, eta: float, ridge: float) -> None:
        self.f = _to_host(f, "f")
        self.feasible = _Feasible(C, groups)
        self.centred_f = self.feasible.centred(self.f)
        self.eta = eta
        self.lam = ridge * len(f)

    def with_offset(self, offset: Array) -> Self:
        """The same dual, for a Kα that is short by `offset`."""
        twin = copy.copy(self)
        twin.centred_f = self.centred_f - self.eta * offset
        return twin

    def best_response(self, r: Array) -> Array:
        """The feasible β that maximises h(β) = β·r − ½λ‖β‖². At r = f it solves the η = 0 dual."""
        r = self.feasible.centred(r)
        return self.feasible.project(r / self.lam if self.lam else np.sign(r))

    def gap(self, alpha: Array, K_alpha: Array) -> float:
        """With r = f − ηKα, the gap is max h − h(α). It certifies that η‖Δ − Δ*‖² ≤ gap."""
        r = self.centred_f - self.eta * K_alpha
        if not self.lam:
            return max(self.feasible.gap(alpha, r), 0.0)
        r = self.feasible.centred(r)
        beta = self.best_response(r)
        gap = (beta - alpha) @ (r - self.lam * (beta + alpha) / 2)
        return max(float(gap), 0.0)

    def certify(self, alpha: Array, K_alpha: Array, solver: str) -> DualSolution:
        square = max(float(alpha @ K_alpha), 0)  # ‖Δ‖²
        r = self.f - self.eta * K_alpha
        if self.lam:
            r = r - self.lam * self.best_response(r)
        return DualSolution(
            alpha=torch.from_numpy(alpha),
            f=torch.from_numpy(self.f),
            value=float(alpha @ (self.f - self.lam * alpha / 2)) - self.eta * square / 2,
            rho=-float(self.feasible.pivots(r).mean()),
            gap=self.gap(alpha, K_alpha),
            solver=solver,
            step_norm=math.sqrt(square) if self.eta else math.nan,
        )

    def solve_without_kernel(self) -> DualSolution:
        alpha = self.best_response(self.f)
        solution = self.certify(alpha, np.zeros_like(alpha), "closed-form")
        return replace(solution, gap=0.0)

    def solve_exactly(self, K: Array) -> DualSolution:
        """Given the whole of K. With one group it is Eq. 7, for the kernel ηK + λI."""
        feasible = self.feasible
        P = self.eta * K + self.lam * np.eye(len(K))
        if feasible.total == 1:
            alpha, solver = _solve_qp(P, self.f, feasible.C, "auto")
            return self.certify(alpha, K @ alpha, solver)
        membership = np.eye(len(feasible.sizes))[:, feasible.group]
        P, f = _rescale(P, self.centred_f)
        for solver, rough in _answers(P, f, feasible.C, membership, "auto"):
            alpha = feasible.project(rough)
            if feasible.gap(alpha, f - P @ alpha) <= 1e-6:
                return self.certify(alpha, K @ alpha, solver)
        raise ValueError("neither CVXOPT nor scipy could solve the dual; add a ridge")


def _groups(rows: NDArray[np.int64], per_anchor: bool) -> NDArray[np.int64]:
    anchors = rows[:, 0]
    return anchors if per_anchor else np.zeros_like(anchors)


def _sparsemax(t: _Terms) -> tuple[Tensor, Tensor]:
    """Σ_anchors max over the simplex of β·f − ½μ‖β‖², with μ = λ/G; and that β.

    It is G times the family at η = 0 with a group for each anchor, and never leaves the device.
    """
    f = t.f.double()
    G = t.over_anchors(torch.ones_like(f)).round().clamp(min=1)
    mu = (t.ridge * len(f) / G).clamp(min=1e-100)
    x = ((f - t.max(f)) / mu).clamp(min=-2)  # β is 0 below −1, and the clamp keeps sums accurate
    theta = _threshold(t, x.detach())
    beta = (x - theta).relu()
    # This is the maximum in its dual form, whose gradient in f is β with θ held constant.
    loss = t.over_anchors(t.max(t.f) + mu * theta) + 0.5 * mu * beta.square().sum()
    return loss.to(t.f.dtype), beta.to(t.f.dtype)


def _threshold(t: _Terms, x: Tensor) -> Tensor:
    """The θ for which max(x − θ, 0) sums to 1 over each anchor's triplets."""
    order = x.argsort(descending=True)
    order = order[t.group[order].argsort(stable=True)]  # by anchor, and then by falling x
    ranked = x[order]
    first = t.group[order]  # where each anchor's triplets start in that order
    rank = torch.arange(len(x), device=x.device) - first + 1
    running = ranked.cumsum(0)
    sum_so_far = running - (running - ranked)[first]  # within the anchor
    above = rank * ranked > sum_so_far - 1  # whether x > θ
    support = torch.zeros_like(x).scatter(0, order, above.double())
    return (t.sum(x * support) - 1) / t.sum(support)


_TABLE["sparsemax"] = _sparsemax  # Seam


# The dual from products with K --------------------------------------------------------------------
#
# Each product is costly, and the host's arithmetic is not. So the solver keeps a model of K, which
# starts as a cheap guess M and is corrected by every product. It solves the model's dual for the
# next α, and takes a product there. Only the true K enters the certificate that ends the search.

MAX_PRODUCTS = 200
DENSE_UP_TO = 256  # triplets, for which the model of K is kept as a matrix
type Operator = Callable[[Array], Array]


def _solve_matrix_free(dual: _Dual, K: Operator, M: Operator, tol: float) -> DualSolution:
    """An α whose step is certain to be within `tol`, or else the best that rounding allows."""
    alpha = dual.feasible.project(np.zeros_like(dual.f))
    if dual.lam:  # then the guess's own solution is cheap, and a better start than a uniform α
        alpha = _solve_model(dual, M, alpha, 0.03 * dual.gap(alpha, M(alpha)))
    known = _KnownPart(len(alpha), M)
    best = None
    goal = math.inf
    for _ in range(MAX_PRODUCTS):
        learned = known.extend(alpha, K)
        solution = dual.certify(alpha, known.product(alpha), "matrix-free")
        if _is_within(tol, solution, dual.eta):
            return replace(solution, products=len(known.S))
        if best is None or solution.gap < best.gap:
            best = solution
        model = known.model()
        # But for rounding, the model has the same gap here. Once most of the gap is rounding, or
        # there is nothing new to learn and no progress, more products cannot help.
        mostly_rounding = dual.gap(alpha, model(alpha)) < 0.3 * solution.gap
        stuck = not learned and solution.gap > 10 * goal
        if mostly_rounding or stuck:
            break
        goal = 0.03 * solution.gap
        alpha = _solve_model(dual, model, alpha, goal)
    assert best is not None
    return replace(best, products=len(known.S))


def _solve_roughly(
    dual: _Dual, K: Operator, rough_K: Operator, M: Operator, tol: float
) -> DualSolution:
    """The same search, steered by cheaper products. Only a true product can end it."""
    alpha = dual.feasible.project(np.zeros_like(dual.f))
    known = _KnownPart(len(alpha), M)
    error = np.zeros_like(alpha)  # of the rough Kα, when it was last checked
    true_product = None
    checks = 0
    while checks < 4 and len(known.S) < MAX_PRODUCTS and known.extend(alpha, rough_K):
        if true_product is not None:  # this α has just failed its check
            error = true_product - known.product(alpha)
            true_product = None
        K_alpha = known.product(alpha) + error
        estimate = dual.certify(alpha, K_alpha, "matrix-free")
        model = known.model()
        corrected = dual.with_offset(K_alpha - model(alpha))
        alpha = _solve_model(corrected, model, alpha, 0.03 * estimate.gap)
        if _is_within(1.3 * tol, estimate, dual.eta):  # then the new α is likely to be within tol
            true_product = K(alpha)
            checks += 1
            solution = dual.certify(alpha, true_product, "matrix-free")
            if _is_within(tol, solution, dual.eta):
                break
    else:  # they were too rough, so start again
        solution = _solve_matrix_free(dual, K, M, tol)
    rough = len(known.S)
    return replace(solution, products=rough + checks + solution.products, rough_products=rough)


def _is_within(tol: float, solution: DualSolution, eta: float) -> bool:
    """Whether the gap makes it certain that ‖Δ − Δ*‖ ≤ tol × ‖Δ‖."""
    return solution.gap <= eta * (tol * solution.step_norm) ** 2


class _KnownPart:
    """K on the span of the α that have been tried."""

    def __init__(self, n: int, M: Operator) -> None:
        self.M = M
        self.S = np.empty((0, n))  # its rows are an orthonormal basis of that span
        self.KS = np.empty((0, n))  # K times each row
        self.MS = np.empty((0, n))

    def extend(self, alpha: Array, K: Operator) -> bool:
        """Take a product along the part of α that lies outside the span, if there is one."""
        s = alpha - (self.S @ alpha) @ self.S
        s -= (self.S @ s) @ self.S  # twice, for rounding
        length = np.linalg.norm(s)
        if length <= 1e-12:
            return False
        s /= length
        self.S = np.vstack([self.S, s])
        self.KS = np.vstack([self.KS, K(s)])
        self.MS = np.vstack([self.MS, self.M(s)])
        return True

    def product(self, alpha: Array) -> Array:
        """Kα, for an α in the span."""
        return (self.S @ alpha) @ self.KS

    def model(self) -> Operator:
        """Block BFGS: σM, with its part on the span replaced by K's."""
        on_K = self.S @ self.KS.T
        on_M = self.S @ self.MS.T
        sigma = max(float(np.median(on_K.diagonal() / on_M.diagonal())), 0.0)
        root_K = _inverse_root(on_K)
        root_M = _inverse_root(on_M)

        def product(v: Array) -> Array:
            K_part = v @ self.KS.T @ root_K @ root_K.T @ self.KS
            M_part = v @ self.MS.T @ root_M @ root_M.T @ self.MS
            return sigma * (self.M(v) - M_part) + K_part

        return product


def _inverse_root(A: Array) -> Array:
    """The R for which RRᵀ is the pseudo-inverse of A's symmetric, positive part."""
    values, vectors = np.linalg.eigh((A + A.T) / 2)
    keep = values > 1e-10 * np.abs(values).max()
    return vectors[:, keep] / np.sqrt(values[keep])


def _solve_model(dual: _Dual, K: Operator, alpha: Array, goal: float) -> Array:
    """The dual with kernel K, from the start α, to a gap of `goal`."""
    if len(alpha) <= DENSE_UP_TO and dual.feasible.total == 1:
        with contextlib.suppress(np.linalg.LinAlgError):
            found = _active_set(dual, K(np.eye(len(alpha))), alpha)
            if dual.gap(found, K(found)) <= goal:
                return found
    return _ascend(dual, K, alpha, goal)


def _active_set(dual: _Dual, K: Array, alpha: Array) -> Array:
    """Guess which α are on their bounds, solve for the rest, and repeat until the guess holds.

    This mostly takes a few rounds, but can cycle, so the caller checks the answer.
    """
    C = dual.feasible.C
    P = dual.eta * K + dual.lam * np.eye(len(K))
    f = dual.centred_f
    step = 1 / (P.diagonal().max() or 1.0)
    trial = dual.feasible.project(alpha + step * (f - P @ alpha), near=alpha)
    for _ in range(20):
        capped = trial >= C
        free = np.flatnonzero((trial > 0) & ~capped)
        alpha = np.where(capped, C, 0.0)
        # On the free α, f − Pα must equal one level, and Σα must be 1.
        system = np.ones((len(free) + 1, len(free) + 1))
        system[:-1, :-1] = P[free][:, free]
        system[-1, -1] = 0
        wanted = np.append((f - P @ alpha)[free], 1 - alpha.sum())
        answer = np.linalg.solve(system, wanted)
        alpha[free] = answer[:-1]
        level = answer[-1]
        trial = alpha + step * (f - P @ alpha - level)
        if np.abs(trial.clip(0, C) - alpha).max() < 1e-12:
            break
    return dual.feasible.project(alpha, near=alpha.clip(min=0))


def _ascend(dual: _Dual, K: Operator, alpha: Array, goal: float) -> Array:
    """The dual with kernel K, to a gap of `goal`: accelerated projected gradient with restarts."""
    feasible = dual.feasible

    def gradient(alpha: Array) -> Array:
        return dual.centred_f - dual.eta * K(alpha) - dual.lam * alpha

    r = gradient(alpha)
    ahead = alpha  # α, carried further by the momentum
    r_ahead = r
    age = 0  # steps since the momentum was last reset
    step = feasible.C / (np.ptp(r) or 1.0)
    for _ in range(1000):
        new = feasible.project(ahead + step * r_ahead, near=alpha)
        r_new = gradient(new)
        move = new - ahead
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
        ahead = new + momentum * (new - alpha)
        r_ahead = r_new + momentum * (r_new - r)
        alpha = new
        r = r_new
        step *= 1.1
    return alpha


def _output_kernel(z: Tensor, rows: NDArray[np.int64]) -> Operator:
    """The guess M: the K of a network whose parameters are its embeddings, plus a small ridge."""
    used, renumbered = np.unique(rows, return_inverse=True)
    x = _to_host(z.detach()[torch.from_numpy(used).to(z.device)], "z")
    rows = renumbered.reshape(-1, 3)
    floor = 1e-3 * x.var(0).sum() or 1.0
    if len(rows) > DENSE_UP_TO and len(x) ** 2 <= 32 * len(rows):  # many triplets for their views
        by_pairs = _guess_by_pairs(x, rows)
        return lambda v: by_pairs(v) + floor * v
    A = _output_jacobian(x, rows)
    A_T = A.T
    if len(rows) > DENSE_UP_TO:
        return lambda v: A @ (A_T @ v) + floor * v
    M = (A @ A_T).toarray() + floor * np.eye(len(rows))
    return lambda v: v @ M


def _on_sphere(x: Array) -> bool:
    """Whether the embeddings have unit length, and so can move only at right angles to it."""
    return np.allclose((x * x).sum(1), 1, atol=0.02)


def _output_gradients(x: Array, rows: NDArray[np.int64]) -> Array:
    """∂f/∂z for the three views of each triplet, [n, 3, d]."""
    # It is z⁻ − z⁺ for the anchor, z⁺ − z for the positive, and z − z⁻ for the negative.
    gradients = x[rows[:, [2, 1, 0]]] - x[rows[:, [1, 0, 2]]]
    if _on_sphere(x):
        gradients -= (gradients * x[rows]).sum(2, keepdims=True) * x[rows]
    return gradients


def _output_jacobian(x: Array, rows: NDArray[np.int64]) -> Any:
    """∂f/∂z, as a sparse matrix [n, m × d]."""
    row_starts = np.arange(0, rows.size + 1, 3)
    entries = _output_gradients(x, rows).reshape(rows.size, 1, -1)
    return scipy.sparse.bsr_array((entries, rows.ravel(), row_starts), (len(rows), x.size))


def _guess_by_pairs(x: Array, rows: NDArray[np.int64]) -> Operator:
    """Products with the guess by way of all pairs of views, whose cost ignores the triplets."""
    m, d = x.shape
    anchor, positive, negative = rows.T
    positive_pairs = anchor * m + positive
    negative_pairs = anchor * m + negative
    gram = x @ x.T
    on_sphere = _on_sphere(x)

    def product(v: Array) -> Array:
        # v·f = ¼ Σ W_ij ‖z_i − z_j‖², whose gradient is ż = (diag(W1) − W) z.
        weights = np.bincount(positive_pairs, v, m * m) - np.bincount(negative_pairs, v, m * m)
        W = weights.reshape(m, m)
        W = W + W.T
        W_gram = W @ gram if m <= 2 * d else W @ x @ x.T
        E = W.sum(1)[:, None] * gram - W_gram  # ż_i · z_j
        if on_sphere:
            E -= E.diagonal()[:, None] * gram
        rates = (E.diagonal() - E - E.T).ravel()  # of the table in `_values`, as z moves along ż
        return rates[positive_pairs] - rates[negative_pairs]

    return product


# Products with K, for any model -------------------------------------------------------------------
#
# Kv = J(Jᵀv). Jᵀv is a backward pass, and J times that is a forward pass in forward mode. That pass
# must compute the same function as the first one did, with the same dropout masks and statistics,
# and must leave no trace in the model. Most of this section serves those two needs.

ROUGH_FROM = 600  # multiplications for each output of a convolution, on average
LATE = 0.3  # the share of the convolutions' arithmetic that comes after a late layer
WIDE = 64  # channels; a narrower layer's kernel is too noisy to stand for the whole
_ONE_THREAD = threading.RLock()  # forward mode, and torch's choice of attention, are global


class _NoForwardMode(ValueError):
    """The model cannot give products with K, so its per-triplet gradients are needed."""


@dataclass(frozen=True)
class _KnownStep:
    """Jᵀv, as a length and a direction, which has a tensor for each weight."""

    v: Tensor
    weights: list[Tensor]
    length: Tensor
    direction: tuple[Tensor, ...]


class _ReplayablePass(_Pass):
    """The one forward pass that counts, which can be run again from all that it started with.

    A model is `stateless` if its output depends on nothing that a pass changes, as our encoder's
    does not. Then nothing is copied until a replay needs it.
    """

    def __init__(self, model: nn.Module, embed: Any, views: Any, stateless: bool = False) -> None:
        self.embed = embed
        self.views = views
        self.input_ids = {id(leaf) for leaf in tree_leaves(views)}
        self.gpus = list({w.device for w in model.parameters() if w.is_cuda})
        if self.gpus and torch.cuda.is_current_stream_capturing():
            self.gpus = []  # a CUDA graph cannot read their generators, and our encoder uses none
        self.host_random = torch.get_rng_state()
        self.gpu_random = [torch.cuda.get_rng_state(gpu) for gpu in self.gpus]
        self.record = _Recorder()
        self.last_step: _KnownStep | None = None
        if not stateless:
            self.before = _State(model, may_change=lambda tensor: True)
            self.views = _copied(views)  # the model may write to its input
        # A compiled model has no forward mode, and the first pass must match its replays.
        with torch.compiler.set_stance("force_eager"), self.record:
            super().__init__(model, embed, views)
        if not stateless:
            self.before.forget_unchanged(self.z.device)

    def kernel(self, f: Tensor, triplets: Tensor) -> "_FastKernel":
        return _FastKernel(self, f, triplets)

    def backward(self, f: Tensor, alpha: Tensor) -> None:
        """If the last product was with α, its first half has found the step already."""
        self.record.convolutions.clear()  # so that the pass can free each layer's activations
        known = self.last_step
        if known and torch.equal(known.v, alpha):
            torch._foreach_mul_(known.direction, known.length)
            torch.autograd.backward(known.weights, known.direction)
        else:
            super().backward(f, alpha)

    @cached_property
    def before(self) -> "_State":
        """The model as the first pass found it, for replays."""
        return _State(self.model, may_change=lambda tensor: not tensor.requires_grad)

    @cached_property
    def after(self) -> "_State":
        """The model as the first pass left it, for backward passes, which may run layers again."""
        changed = self.before.copies
        return _State(self.model, lambda tensor: tensor in changed and not tensor.requires_grad)

    def replay(self, tangents: Iterable[Any], triplets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z, and the rates of z and of f as each weight moves along its tangent."""
        set_up_forward_mode()
        with torch.random.fork_rng(self.gpus), torch.enable_grad(), forward_ad.dual_level():
            torch.set_rng_state(self.host_random)
            for gpu, state in zip(self.gpus, self.gpu_random, strict=True):
                torch.cuda.set_rng_state(state, gpu)
            try:
                lent = self.before.on_loan(tangents)
                with lent, sdpa_kernel(SDPBackend.MATH), _Replayer(self.record):
                    z = self.embed(copy.deepcopy(self.views))
                f_dot = _tangent(_values(z, triplets))
            except Exception as error:  # most often a layer with no forward-mode rule
                if _out_of_memory(error):
                    raise
                raise _NoForwardMode(str(error).partition("\n")[0]) from error
            z, z_dot = forward_ad.unpack_dual(z)
        if f_dot is None or z_dot is None:
            raise _NoForwardMode("its output carries no forward-mode derivative")
        return z.detach(), z_dot.detach(), f_dot.detach()


_new_pass = partial(_ReplayablePass, stateless=True)  # Seam


@cache
def set_up_forward_mode() -> None:
    """On its first use, torch warns about its own JIT. That is silenced here, and only once,
    since `catch_warnings` makes Python forget which warnings it has shown."""
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


class _FastKernel(Kernel):
    """A K whose products take two passes, and not one for each triplet."""

    def __init__(self, first: _ReplayablePass, f: Tensor, triplets: Tensor) -> None:
        super().__init__(first.model, f)
        self.first = first
        self.triplets = triplets

    @cached_property
    def graph(self) -> list[Any]:
        return _graph(self.f)

    @cached_property
    def weights(self) -> list[Tensor]:
        """ω: all that the step would train, be it the model's or not, but no mere input."""
        with self.first.after.on_loan():
            own = _trainable(self.model, self.f, self.graph)
        not_trained = self.first.input_ids | self.first.record.temporary_ids
        weights = [
            leaf
            for leaf in _leaves(self.graph)
            if isinstance(leaf, nn.Parameter) or id(leaf) not in not_trained
        ]
        if not weights:
            raise ValueError("the model's output does not depend on its parameters")
        place = {w: i for i, w in enumerate(own)}
        return sorted(weights, key=lambda w: place.get(w, len(own)))

    def matrix(self) -> Tensor:
        with self.first.after.on_loan(), torch.enable_grad():
            return _gram(_jacobian(self.f, self.weights))

    def __call__(self, v: Tensor, rounding: float = 0) -> Tensor:
        """Kv = J(Jᵀv), in v's precision."""
        if v.shape != self.f.shape:
            raise ValueError(f"K takes a tensor of shape {[len(self.f)]}, not {list(v.shape)}")
        if not all(id(w) in self.first.before.tensors for w in self.weights):
            raise _NoForwardMode("it trains a tensor that the model did not hold")
        with _ONE_THREAD:
            Kv = self.product(v.to(self.f), max(rounding, self.first.record.rounding))
        return Kv.to(torch.result_type(v, 1.0))

    def rough(self, v: Tensor) -> Tensor:
        """Kv to within a percent or so, with the convolutions of both its passes in bfloat16."""
        with _Bfloat16Convolutions():
            Kv = self(v, rounding=0.02)
        self.first.last_step = None  # the step itself must not be rough
        return Kv

    @property
    def rough_is_quicker(self) -> bool:
        """By the processor's features and the network's shape, so that runs repeat."""
        features = torch.cpu.get_capabilities()
        if not (features.get("avx512_bf16") or features.get("amx_bf16")):
            return False
        layers = self.first.record.convolutions
        in_float32 = all(layer.y.is_cpu and layer.y.dtype == torch.float32 for layer in layers)
        # The casts cost more than they save unless an output is the sum of many terms.
        outputs = sum(layer.y.numel() for layer in layers)
        multiplications = sum(layer.multiplications for layer in layers)
        return in_float32 and multiplications > ROUGH_FROM * outputs

    @property
    def launches_are_cheap(self) -> bool:
        """A GPU waits for Python to ask for each operation, and a CPU has longer work to do."""
        return self.f.is_cpu

    def layer_for_guess(self, ridge: float) -> "_Convolution | None":
        """A late convolution whose own kernel is a guess at K that repays its cost, if any is."""
        views = len(self.first.z)
        if ridge:  # a step then takes few products as it is
            return None
        if len(self.f) > min(2 * views, DENSE_UP_TO):  # the guess keeps few directions for a view
            return None
        if not self.first.record.has_batch_norm:  # without it, the plain guess does as well
            return None
        if not self.launches_are_cheap:  # the guess is many small operations
            return None
        graph = set(self.graph)
        layers = [layer for layer in self.first.record.convolutions if layer.node in graph]
        to_pass = LATE * sum(layer.multiplications for layer in layers)
        for layer in reversed(layers):
            if to_pass <= 0:
                sees_each_view = layer.y.shape[:-3] == (views,)
                is_wide = min(layer.x.shape[-3], layer.y.shape[-3]) >= WIDE
                return layer if sees_each_view and is_wide else None
            to_pass -= layer.multiplications
        return None

    def launch(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do work that never waits for the device, and that a CUDA graph could therefore hold."""
        return work(*arguments)

    def product(self, v: Tensor, rounding: float) -> Tensor:
        """Kv in float64, once the replay is shown to be true to within `rounding`."""
        self.first.last_step = None
        Kv, is_true, step = self.launch(self.two_passes, v, rounding)
        if not is_true:
            raise _NoForwardMode("a second forward pass does not agree with the first")
        self.first.last_step = step
        return Kv

    def two_passes(self, v: Tensor, rounding: float) -> tuple[Tensor, Tensor, _KnownStep]:
        """Kv, whether the replay was true, and Jᵀv."""
        first = self.first
        with first.after.on_loan():
            z_gradient, *gradients = _gradients(self.f, [first.z, *self.weights], v)  # Jᵀv
        norm = torch.nn.utils.get_total_norm(gradients).double()
        unit = torch.where(norm > 0, norm, 1).to(gradients[0].dtype)
        tangents = torch._foreach_div(gradients, unit)  # at unit length, float16 stays in range
        del gradients
        z, z_dot, f_dot = first.replay(zip(self.weights, tangents, strict=True), self.triplets)
        Kv = unit * f_dot.double()

        # A model that draws from NumPy's global generator, say, replays as another function.
        drift = (z - first.z.detach()).double().norm()
        same_output = drift <= rounding * z.double().norm()
        # And v·Kv must equal ‖Jᵀv‖², or the replay had another derivative.
        mismatch = ((v * Kv).sum() - norm**2).abs()
        size = unit * z_gradient.double().norm() * z_dot.double().norm()
        same_derivative = size.isfinite() & (mismatch <= rounding * size)
        step = _KnownStep(v.clone(), self.weights, unit, tangents)
        return Kv, same_output & same_derivative, step


class _Bfloat16Convolutions(TorchDispatchMode):
    """Casts the inputs of each convolution, and of its backward pass, and casts the result back."""

    CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self.CONVOLUTIONS:
            return func(*args, **kwargs or {})
        result = func(*tree_map_only(Tensor, Tensor.bfloat16, args))
        return tree_map_only(Tensor, Tensor.float, result)


class _State:
    """What a model's modules and their helper objects hold, for passes that must leave no trace."""

    BOOKKEEPING = frozenset(vars(nn.Module()))  # torch's own attributes, which a pass leaves alone
    COPIED = (set, torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

    def __init__(self, model: nn.Module, may_change: Callable[[Tensor], bool]) -> None:
        self.modules = list(model.modules())
        self.stores: list[Any] = []  # the dictionaries in which the model holds things
        for module in self.modules:
            self.stores += [module._parameters, module._buffers, vars(module)]
            self.stores += [vars(x) for x in vars(module).values() if self.is_helper(x)]
        self.tensors: dict[int, Any] = {}  # by id; `duplicate` fills it
        self.contents = self.duplicate(self.read(), self.tensors)
        self.copies = {
            x: x.detach().clone()
            for x in self.tensors.values()
            if isinstance(x, Tensor) and not is_lazy(x) and may_change(x)
        }
        self.versions = {x: x._version for x in self.copies if not x.is_inference()}

    def is_helper(self, x: object) -> bool:
        """Whether x is a plain object, whose attributes may be part of the model's state."""
        if not hasattr(x, "__dict__") or callable(x):
            return False
        return not isinstance(x, (Tensor, ModuleType, dict, *self.COPIED))

    def read(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in store.items() if name not in self.BOOKKEEPING}
            for store in self.stores
        ]

    def write(self, contents: list[dict[str, Any]]) -> None:
        for store, held in zip(self.stores, contents, strict=True):
            for name in set(store.keys()) - held.keys() - self.BOOKKEEPING:
                del store[name]
            for name, value in held.items():
                store[name] = value

    def duplicate(self, x: Any, stand_ins: dict[int, Any]) -> Any:
        """Copy containers and generators. A tensor stays, unless its id has a stand-in."""
        if x is None or isinstance(x, int | float | str):
            return x
        if isinstance(x, Tensor):
            return stand_ins.setdefault(id(x), x)
        if isinstance(x, dict | list | deque):
            twin = copy.copy(x)
            for key, item in x.items() if isinstance(x, dict) else enumerate(x):
                new = self.duplicate(item, stand_ins)
                if new is not item:
                    twin[key] = new
            return twin
        if type(x) is tuple:
            return tuple(self.duplicate(item, stand_ins) for item in x)
        if isinstance(x, tuple) and hasattr(x, "_make"):  # a named tuple
            return x._make(self.duplicate(item, stand_ins) for item in x)
        if isinstance(x, self.COPIED):
            return copy.deepcopy(x, stand_ins)
        return x

    def forget_unchanged(self, device: torch.device) -> None:
        """Keep only the copies of tensors that were written to, be it through `.data`."""
        comparable = [
            x for x, old in self.copies.items() if x.shape == old.shape and not x.is_sparse
        ]
        if not comparable:
            return
        equal = torch.stack([(x == self.copies[x]).all().to(device) for x in comparable])
        for x, same_values in zip(comparable, equal.tolist(), strict=True):  # one wait for a GPU
            untouched = x.is_inference() or x._version == self.versions[x]
            if same_values and untouched:
                del self.copies[x]

    @contextlib.contextmanager
    def on_loan(self, tangents: Iterable[tuple[Tensor, Tensor]] = ()) -> Iterator[None]:
        """Lend the model a copy of this state, in which some weights may carry tangents."""
        stand_ins: dict[int, Any] = {}
        for dtype in {old.dtype for old in self.copies.values()}:
            alike = {id(x): old for x, old in self.copies.items() if old.dtype == dtype}
            # Multiplying by True copies any type, and a GPU does the whole list in one operation.
            stand_ins |= zip(alike, torch._foreach_mul(list(alike.values()), True), strict=True)
        for w, tangent in tangents:
            value = stand_ins[id(w)] if id(w) in stand_ins else w.detach()
            stand_ins[id(w)] = forward_ad.make_dual(value, tangent)
        own = self.read()
        try:
            self.write(self.duplicate(self.contents, stand_ins))
            for module in self.modules:
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    # A pass that does not count must not involve the other ranks.
                    vars(module)["forward"] = module.module
                    vars(module)["_static_graph_delay_allreduce_enqueued"] = True
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.write(own)


class _Watcher(torch.overrides.TorchFunctionMode):
    """Sees each torch function that a pass calls, and makes first passes and replays alike."""

    ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "c10d" in (getattr(func, "__module__", "") or ""):
            raise ValueError(
                "the forward pass couples the ranks, by a gather or SyncBatchNorm, "
                "but each solves its own dual; embed its own batch alone"
            )
        if func is Tensor.__deepcopy__:  # it would copy the whole data set behind a slice
            return args[0].detach().clone()
        if not torch.is_grad_enabled():  # `no_grad` stops gradients, but would let tangents through
            with forward_ad._set_fwd_grad_enabled(False):
                return func(*args, **kwargs)
        if func is F.conv2d and len(args) == 7:  # as nn.Conv2d calls it
            return self.convolution(*args)
        if func is F.batch_norm:
            return self.batch_norm(*args, **kwargs)
        # Only unfused attention has a forward mode, so the first pass uses it too. Inside a
        # checkpoint it cannot: the backward pass would run the block again, and fuse it.
        if func in self.ATTENTION and not _inside_checkpoint():
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def convolution(self, x: Tensor, w: Tensor, b: Tensor | None, *shape: Any) -> Tensor:
        return F.conv2d(x, w, b, *shape)

    def batch_norm(self, *args: Any, **options: Any) -> Tensor:
        return F.batch_norm(*args, **options)


def _inside_checkpoint() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@dataclass(frozen=True)
class _Convolution:
    """A convolution that the first pass ran. Autograd mostly keeps its input and output anyway."""

    x: Tensor
    y: Tensor
    versions: tuple[int, int]  # of those two, which show whether they are overwritten later
    multiplications: int
    node: Any  # in the autograd graph, if it is in one


class _Recorder(_Watcher):
    """Notes what replays will need to know about the first pass."""

    def __init__(self) -> None:
        self.convolutions: list[_Convolution] = []
        self.has_batch_norm = False  # in train mode
        self.temporary_ids: set[int] = set()  # born in the pass, so no optimiser trains them
        self.rounding = 1e-5  # how far a true replay may differ, at the precisions seen

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call(func, args, kwargs)
        if not isinstance(result, Tensor):
            return result
        if kwargs.get("requires_grad") or not result.requires_grad:
            self.temporary_ids.add(id(result))
        elif result.itemsize < 8:
            coarse = result.itemsize < 4 or not result.is_cpu  # a GPU may round float32 to TF32
            self.rounding = max(self.rounding, 0.02 if coarse else 1e-3)
        return result

    def convolution(self, x: Tensor, w: Tensor, b: Tensor | None, *shape: Any) -> Tensor:
        y = F.conv2d(x, w, b, *shape)
        layer = _Convolution(
            x=x.detach(),
            y=y.detach(),
            versions=(x._version, y._version),
            multiplications=y.numel() * w.numel() // len(w),
            node=y.grad_fn,
        )
        self.convolutions.append(layer)
        return y

    def batch_norm(self, *args: Any, **options: Any) -> Tensor:
        self.has_batch_norm |= options["training"]
        return F.batch_norm(*args, **options)


class _Replayer(_Watcher):
    """Forward-mode rules for a ResNet's layers that are quicker than torch's own."""

    def __init__(self, record: _Recorder) -> None:
        self.recorded = iter(record.convolutions)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an operation in place, torch's own rule copies the tangent twice."""
        if func is F.relu and kwargs.get("inplace") and _is_plain_dual(args[0]):
            x, x_dot = forward_ad.unpack_dual(args[0])
            torch.ops.aten.threshold_backward(x_dot, x.relu_(), 0, grad_input=x_dot)
            return args[0]
        if func is Tensor.add_ and not kwargs and all(map(_is_plain_dual, args)):
            for total, term in zip(*map(forward_ad.unpack_dual, args), strict=True):
                total += term
            return args[0]
        return super().call(func, args, kwargs)

    def convolution(self, x: Tensor, w: Tensor, b: Tensor | None, *shape: Any) -> Tensor:
        """Reuse the first pass's output, so that a replay takes two convolutions and not three."""
        first = next(self.recorded)
        w_value, w_dot = forward_ad.unpack_dual(w)
        overwritten = first.versions != (first.x._version, first.y._version)
        if w_dot is None or overwritten:
            return F.conv2d(x, w, b, *shape)
        y_dot = F.conv2d(first.x, w_dot, _tangent(b), *shape)
        x_dot = _tangent(x)
        if x_dot is not None:
            y_dot += F.conv2d(x_dot, w_value, None, *shape)
        return forward_ad.make_dual(first.y, y_dot)

    def batch_norm(self, *args: Any, **options: Any) -> Tensor:
        """BatchNorm's Jacobian in x is symmetric, so its fused backward is its forward rule too."""
        if not options["training"]:
            return F.batch_norm(*args, **options)
        x = args[0]
        w = options["weight"]
        b = options["bias"]
        eps = options["eps"]
        x_dot, w_dot, b_dot = map(_tangent, (x, w, b))
        if x_dot is None or w_dot is None or b_dot is None:
            return torch.native_batch_norm(x, w, b, None, None, True, 0, eps)[0]
        x, w, b = (forward_ad.unpack_dual(t).primal for t in (x, w, b))
        y, mean, inverse_std = torch.native_batch_norm(x, w, b, None, None, True, 0, eps)
        y_dot, _, _ = torch.ops.aten.native_batch_norm_backward(
            x_dot, x, w, None, None, mean, inverse_std, True, eps, [True, False, False]
        )
        # The weight and the bias add (x − mean) × ẇ / std + ḃ, which is BatchNorm in eval mode.
        variance = inverse_std.pow(-2)
        y_dot += torch.native_batch_norm(x, w_dot, b_dot, mean, variance, False, 0, 0)[0]
        return forward_ad.make_dual(y, y_dot)


def _copied(views: Any) -> Any:
    """A deep copy if one can be made. If not, a replay will fail, and the exact path serves."""
    with contextlib.suppress(Exception), _Watcher():
        views = copy.deepcopy(views)
    return views


def _is_plain_dual(x: object) -> bool:
    """Whether x has a tangent that can be written to, with no gradient to keep track of."""
    if not (isinstance(x, Tensor) and torch.is_grad_enabled()):
        return False
    x_dot = _tangent(x)
    return not (x_dot is None or x_dot._is_zerotensor() or x_dot.requires_grad or x.requires_grad)


def _tangent(x: Tensor | None) -> Tensor | None:
    return None if x is None else forward_ad.unpack_dual(x).tangent


# A better guess at K, for convolutions with BatchNorm ---------------------------------------------
#
# The nearer the guess is to K, the fewer products a step needs. One late layer's share of K has
# much the same shape as the whole. If BatchNorm is taken to keep the views apart, one backward pass
# to that layer serves every view at once, and a few such passes give all the triplets' gradients.

GUESS_PASSES = 3
GUESS_CHANNELS = 256  # at most


def _better_guess(
    K: _FastKernel, layer: _Convolution, rows: NDArray[np.int64], M: Operator
) -> Operator:
    """The layer's kernel, plus a little of M."""
    z = K.first.z
    directions, slopes = _directions(_to_host(z, "z"), rows)
    of_layer = K.launch(_layer_kernel, K, layer, directions.to(z), slopes.float().to(z.device))
    of_layer = of_layer.numpy(force=True)
    if not 0 < of_layer.trace() < math.inf:
        return M
    of_output = M(np.eye(len(rows)))
    guess = of_layer / of_layer.trace() + 0.2 * of_output / of_output.trace()
    return lambda v: v @ guess


def _layer_kernel(
    K: _FastKernel, layer: _Convolution, directions: Tensor, slopes: Tensor
) -> Tensor:
    """The K of a 1×1 convolution in this one's place."""
    z = K.first.z
    _, _, height, width = layer.y.shape
    x = F.adaptive_avg_pool2d(layer.x[:, :GUESS_CHANNELS].float(), (height, width))
    x = x - x.mean((0, 2, 3), keepdim=True)  # BatchNorm would take away what the mean adds
    y = torch.autograd.graph.GradientEdge(layer.node, 0)

    J = torch.zeros(())
    precision = _Bfloat16Convolutions() if K.rough_is_quicker else contextlib.nullcontext()
    with K.first.after.on_loan(), torch.autocast(z.device.type, enabled=False), precision:
        for direction, slope in zip(directions, slopes, strict=True):
            with _ViewsApart():
                (y_gradient,) = torch.autograd.grad(z, [y], direction, retain_graph=True)
            y_gradient = y_gradient[:, :GUESS_CHANNELS].float()
            w_gradients = y_gradient.flatten(2) @ x.flatten(2).mT  # one for each view
            J = J + slope @ w_gradients.flatten(1)
    return _gram(J)


def _directions(z: Array, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
    """For each pass: a direction for each view [m, d], and each f's slope along it [n, m].

    This is Gram–Schmidt on the ∂f/∂z of each view, the longest first. It is exact for a view that
    is in no more triplets than there are passes, and otherwise keeps the larger part.
    """
    left = _output_gradients(z, rows).reshape(rows.size, -1)
    view = rows.ravel()  # of each row of `left`
    triplet = np.arange(len(rows)).repeat(3)
    directions = np.zeros((GUESS_PASSES, *z.shape))
    slopes = np.zeros((GUESS_PASSES, len(rows), len(z)))
    for direction, slope in zip(directions, slopes, strict=True):
        lengths = np.linalg.norm(left, axis=1)
        by_length = np.argsort(-lengths)
        used, first = np.unique(view[by_length], return_index=True)
        longest = by_length[first]
        direction[used] = left[longest] / lengths[longest, None].clip(min=1e-30)

        along = (left * direction[view]).sum(1)
        left = left - along[:, None] * direction[view]
        np.add.at(slope, (triplet, view), along)
    return torch.from_numpy(directions), torch.from_numpy(slopes)


class _ViewsApart(TorchDispatchMode):
    """Makes BatchNorm's backward pass hold the batch's statistics constant, as in eval mode."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        native = torch.ops.aten.native_batch_norm_backward.default
        training = False
        if func is native:
            gradient, x, w, _, _, mean, inverse_std, training, _, wanted = args
        elif func is torch.ops.aten.cudnn_batch_norm_backward.default:
            x, gradient, w, _, _, mean, inverse_std, _, _ = args
            training = True  # eval mode never calls it
            wanted = [True, False, False]
        if not training:
            return func(*args, **kwargs or {})
        variance = inverse_std.pow(-2)
        return native(gradient, x, w, mean, variance, mean, inverse_std, False, 0, wanted)


# Products as CUDA graphs --------------------------------------------------------------------------
#
# A product is some 500 operations, which a GPU does sooner than Python can ask for them. A CUDA
# graph asks for them all at once, but only on the tensors that it was recorded with. So a run takes
# its products from a twin of its encoder, which is given each step's weights and batch.

# Graphs serve a pass whose convolutions put out fewer bytes than this, so 0 turns them off.
# That admits the paper's network at 32 px. A much larger pass keeps a GPU busy as it is.
GRAPHS_UP_TO = 2**29


class _Graphs:
    """Records each function at its first call. Later calls may change only its tensors' values."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)  # a backward pass must be on its forward's stream
        self.recorded: dict[str, Any] = {}

    def launch(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """What `work` returns, in tensors that its next launch will overwrite."""
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if work.__name__ not in self.recorded:
            own = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
            inputs = [x for x in own if isinstance(x, Tensor)]
            self.recorded[work.__name__] = inputs, *self.record(partial(work, *own))
        inputs, graph, result = self.recorded[work.__name__]
        _overwrite(inputs, tensors)
        graph.replay()
        return result

    def record(self, work: Callable[[], Any]) -> tuple[Any, Any]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.stream.device)
        with torch.cuda.stream(self.stream):
            work()  # cuDNN and cuBLAS set themselves up on first use, which cannot be recorded
            gc.collect()  # nor can the freeing of an earlier run's graphs
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                return graph, work()


def _overwrite(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """By way of `.data`, so that autograd still accepts a pass that has saved the targets."""
    torch._foreach_copy_([x.data for x in targets], [x.data for x in sources])


class _TwinKernel(_FastKernel):
    """The K of a copy of our encoder, all of whose passes are CUDA graphs."""

    launches_are_cheap = True

    def __init__(self, K: _FastKernel, config: Config) -> None:
        self.graphs = _Graphs(K.f.device)
        self.form = self.form_of(K)
        self.model = copy.deepcopy(K.model)
        self.embed = _autocast(config, K.first.views)(self.model)
        super().__init__(*self.launch(self.first_pass, K.first.views, K.triplets))

    def launch(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return self.graphs.launch(work, *arguments)

    def product(self, v: Tensor, rounding: float) -> Tensor:
        return super().product(v, rounding).clone()  # or the next product would overwrite it

    def first_pass(self, views: Tensor, triplets: Tensor) -> tuple[_ReplayablePass, Tensor, Tensor]:
        first = _ReplayablePass(self.model, self.embed, views, stateless=True)
        return first, _values(first.z, triplets), triplets

    @staticmethod
    def form_of(K: _FastKernel) -> list[Any]:
        tensors = [K.first.views, K.triplets, K.first.z, *K.model.parameters()]
        return [(x.shape, x.dtype, x.device, x.requires_grad) for x in tensors]

    def become(self, K: _FastKernel) -> bool:
        """Take on K's weights and batch. False if `after_step`, say, has changed more than that."""
        if self.form_of(K) != self.form:
            return False
        _overwrite(self.model.parameters(), K.model.parameters())
        self.launch(self.first_pass, K.first.views, K.triplets)
        return torch.allclose(self.first.z, K.first.z, rtol=0, atol=1e-6)


_TWINS: weakref.WeakKeyDictionary[nn.Module, _TwinKernel] = weakref.WeakKeyDictionary()


def _as_graphs(K: _FastKernel, config: Config) -> _FastKernel:
    """The same kernel from the encoder's twin, or else K itself."""
    if K.model not in _TWINS:
        _TWINS[K.model] = _TwinKernel(K, config)
    twin = _TWINS[K.model]
    return twin if twin.become(K) else K


def _suits_graphs(K: _FastKernel) -> bool:
    if not K.f.is_cuda or torch.is_anomaly_enabled():  # that mode waits in each backward pass
        return False
    return sum(layer.y.nbytes for layer in K.first.record.convolutions) < GRAPHS_UP_TO


# The SVM step, as a rule and as a loss ------------------------------------------------------------
#
# These put the solver and the products together: for `run`, and for a training loop of the user's.

# The triplets and bytes up to which the paper's way is taken unasked. Few triplets need nearly as
# many passes either way, unless their gradients are large and JJᵀ is itself costly. In a tiny
# network, a product's fixed cost is that of many backward passes.
EXACT_UP_TO = [(24, 2**28), (64, 2**21)]
LOOSE_TOL = 0.25  # from here on a step needs about half the products, and rough ones will do


def _solve_svm(
    dual: _Dual, rows: NDArray[np.int64], K: _FastKernel | None, exact: bool, tol: float
) -> DualSolution:
    if K is None or not dual.eta:
        return dual.solve_without_kernel()
    layer = K.layer_for_guess(dual.lam)
    few_products = tol >= LOOSE_TOL or layer is not None
    if not (exact or _exact_is_quicker(len(rows), K.weights, few_products)):
        try:
            M = _output_kernel(K.first.z, rows)
            if layer:
                M = _better_guess(K, layer, rows, M)
            # With a ridge there are too few products to repay the one that confirms rough ones.
            if K.rough_is_quicker and not dual.lam and tol >= LOOSE_TOL:
                with contextlib.suppress(_NoForwardMode):  # bfloat16 alone may be at fault
                    return _solve_roughly(dual, _on_host(K), _on_host(K.rough), M, tol)
            return _solve_matrix_free(dual, _on_host(K), M, tol)
        except _NoForwardMode as cause:
            remedy = f"the fast step cannot serve this model, since {cause}; use fewer triplets"
            _require_room(len(rows), K.weights, K.f.device, remedy)
            warnings.warn(f"using exact gradients for this model: {cause}", stacklevel=3)
    return dual.solve_exactly(_to_host(K.matrix(), "K"))


def _exact_is_quicker(n: int, weights: list[Tensor], few_products: bool) -> bool:
    """Whether a backward pass for each triplet beats the products. A timing would not repeat."""
    need = _exact_bytes(n, weights)
    share = 0.5 if few_products else 1
    return any(n <= share * triplets and need <= memory for triplets, memory in EXACT_UP_TO)


def _on_host(product: Callable[[Tensor], Tensor]) -> Operator:
    return lambda v: _to_host(product(torch.from_numpy(v)), "K")


def _family_rule(config: Config, log: Log, f: Tensor, triplets: Tensor, K: _FastKernel) -> Tensor:
    """Eq. 7 by the fast step, or another member of its family."""
    if config.exact and _is_eq7(config):
        return _svm_rule(config, log, f, triplets, K)
    rows = triplets.numpy(force=True)
    groups = _groups(rows, per_anchor=config.method == "anchor-svm")
    dual = _Dual(f, groups, config.C, config.eta, config.ridge)
    if config.eta and not config.exact and _suits_graphs(K):
        K = _as_graphs(K, config)
    solution = _solve_svm(dual, rows, K, config.exact, config.tol)
    log |= _svm_log(solution, dual.feasible.C, config.eta)
    return solution.alpha.to(f)


_RULES |= {"svm": _family_rule, "anchor-svm": _family_rule, "sparsemax": _loss_rule}  # Seam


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
    certain, or from per-triplet gradients if `exact` asks for those or they are quicker.
    """
    _check_svm_settings(C, eta, ridge, tol)
    mined = callable(triplets) or _is_columns(triplets)
    if not mined:  # refuse them now, before a forward pass changes the model
        groups = _groups(_as_rows(triplets).numpy(force=True), per_anchor)
        _, sizes = np.unique(groups, return_counts=True)
        _require_feasible(int(sizes.min()), C, 1 / len(sizes))

    def embed(views: Any) -> Tensor:
        z = forward(model, views) if forward else model(views)
        return _as_embeddings(z, normalize)

    # K needs gradients even where the caller has turned them off.
    needs_gradients = torch.is_grad_enabled() or eta > 0
    in_inference = torch.is_inference_mode_enabled()
    torch.clear_autocast_cache()  # a cast that was made under `no_grad` has no gradient
    with _ONE_THREAD, torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
        if in_inference:
            views = _copied(views)  # autograd refuses inference tensors
        first = _ReplayablePass(model, embed, views) if eta else None
        z = first.z if first else embed(views)
        if callable(triplets):
            triplets = triplets(z.detach())
        rows = _as_rows(triplets, len(z), mined).to(z.device)
        f = _values(z, rows)
        if len(rows) == 0:
            solution = DualSolution(f.detach(), f.detach(), 0.0, math.nan, 0.0, "closed-form", 0.0)
        else:
            host_rows = rows.numpy(force=True)
            dual = _Dual(f, _groups(host_rows, per_anchor), C, eta, ridge)
            K = first.kernel(f, rows) if first else None
            solution = _solve_svm(dual, host_rows, K, exact, tol)
    if solution.solver == "matrix-free" and not _is_within(tol, solution, eta):
        warnings.warn("the SVM step stopped short of tol; its gap bounds the error", stacklevel=2)
    solution = replace(solution, alpha=solution.alpha.to(f), f=f.detach())
    zero_with_gradient = (solution.alpha * (f - f.detach())).sum()
    return solution.value + zero_with_gradient, solution


def _check_svm_settings(C: float, eta: float, ridge: float, tol: float) -> None:
    if not 0 < tol < math.inf:
        raise ValueError(f"tol is {tol}, but must be positive")
    if not C > 0:
        raise ValueError(f"C is {C}, which is infeasible; it must be positive")
    for name, value in (("eta", eta), ("ridge", ridge)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value}, but must be finite and not negative")


def svm_backward(
    model: nn.Module, views: Any, triplets: Any, C: float, *, scale: float = 1.0, **options: Any
) -> DualSolution:
    """`svm_loss` with its options, and then the backward pass: add scale × Δ to `.grad`."""
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}, but must be finite")
    with torch.enable_grad():
        loss, solution = svm_loss(model, views, triplets, C, **options)
        if not loss.requires_grad:
            raise ValueError("there is no gradient; is the model frozen, or in inference?")
        with torch.autocast(loss.device.type, enabled=False):
            (scale * loss).backward()
    return solution


def label_triplets(labels: Tensor, n: int | None = None) -> tuple[Tensor, ...]:
    """As a miner's columns, at most n triplets whose negative alone has another label."""
    if n is not None and n < 1:
        raise ValueError(f"n is {n!r}; use 1 or more, or None for all")
    labels = torch.as_tensor(labels)
    if labels.ndim != 1:
        raise ValueError(f"labels must have shape [m], not {list(labels.shape)}")

    # Number the triplets by anchor, then positive, then negative, and draw some of the numbers.
    _, classes, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    negatives = len(labels) - class_sizes[classes]
    counts = (class_sizes[classes] - 1) * negatives
    ends = counts.cumsum(0)
    index = _draw(int(counts.sum()), n, labels.device)
    anchor = torch.searchsorted(ends, index, right=True)
    within = index - (ends - counts)[anchor]
    negatives = negatives[anchor]

    # For each anchor that was drawn, list its negatives, then its positives, then itself.
    drawn, row = anchor.unique(return_inverse=True)
    kinds = (classes[drawn, None] == classes).byte()
    kinds.scatter_(1, drawn[:, None], 2)
    listed = kinds.argsort(dim=1, stable=True)
    positive = listed[row, negatives + within // negatives]
    negative = listed[row, within % negatives]
    return anchor, positive, negative


# ==================================================================================================
# APPENDIX B. YOUR OWN IMAGES

# Folders and archives -----------------------------------------------------------------------------
#
# People have images in folders, zips and tars, among the litter of their systems. Decoding them is
# slow, so the result is cached until a file changes.

IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
IMAGE_SUFFIXES = {  # HEIC cannot be decoded, and is listed so that it is named rather than skipped
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")  # name prefixes

type Tree = dict[Path, tuple[str, ...]]  # each file, with the folders above it, outermost first
type Labelled = dict[Path, str]  # each image, with the name of its class


def load_images(path: PathLike, size: int = 32) -> Images:
    """Read an image, or a folder, zip or tar of them, as squares of `size` px. Cached on disk."""
    source = Path(path).expanduser().resolve()
    if not source.exists():
        raise ValueError(f"{str(path)!r} does not exist; give a folder or archive of images")
    if not (isinstance(size, int) and size > 0):
        raise ValueError(f"size is {size!r}, not a number of pixels")
    files: Tree = _walk(source) if source.is_dir() else {source: ()}

    stamp = _stamp(files)
    entry = _cache() / f"images-{digest([str(source), size])[:16]}.pt"
    images = None
    with contextlib.suppress(ValueError, OSError):  # a missing or damaged entry is made again
        cached = _load(entry, "stamp", "images")
        if cached["stamp"] == stamp and CODE is not None:
            images = Images(**cached["images"])
    if images is None:
        _say(f"reading {str(source)!r}")
        images = _read_source(source, files, size)
        with contextlib.suppress(OSError):  # the cache only saves time
            _save(entry, {"stamp": stamp, "images": vars(images)})
    for note in images.notes:
        _say(f"note: {note}")
    return images


_read_images = load_images  # Seam


def _stamp(files: Tree) -> str:
    """It changes with this file's text, and with any image's name, size or times."""
    marks = []
    for file in files:
        stat = file.stat() if file.exists() else file.lstat()
        marks.append((str(file), stat.st_size, stat.st_mtime, stat.st_ctime))
    return digest([CODE, marks])


def _walk(folder: Path, above: tuple[str, ...] = (), seen: tuple[Path, ...] = ()) -> Tree:
    """Every file under `folder` but litter and our own output, in one order on any file system."""
    real = folder.resolve()
    if real in seen:  # links are followed, but not round a loop
        return {}
    tree: Tree = {}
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


def _read_source(source: Path, files: Tree, size: int) -> Images:
    if source.is_dir():
        return _read_tree(files, source, size)
    if source.suffix.lower() in IMAGE_SUFFIXES:
        return _read_tree(files, source.parent, size)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        left_out = _unpack(source, root)
        images = _read_tree(_walk(root), root, size)
    if left_out:
        images.notes.append(f"left out, as links or devices: {_quoted(left_out)}")
    return images


def _unpack(archive: Path, folder: Path) -> list[str]:
    """Extract files and folders, and nothing else. Returns the names of the rest."""
    try:
        if tarfile.is_tarfile(archive):
            return _unpack_tar(archive, folder)
        _unpack_zip(archive, folder)
        return []
    except Exception as error:  # each compression library has errors of its own
        _raise_if_from_system(error, archive)
        raise ValueError(
            f"cannot unpack {str(archive)!r} ({error}); give a whole zip or tar, or a folder"
        ) from error


def _unpack_tar(archive: Path, folder: Path) -> list[str]:
    with tarfile.open(archive) as tar:
        _require_disk_space(sum(member.size for member in tar), folder)
        plain = [member for member in tar if member.isfile() or member.isdir()]
        tar.extractall(folder, plain, filter="data")
        # A whole tar ends in zeros. Without this check, a cut between files would pass for its end.
        tar.fileobj.seek(tar.offset)
        if not tar.fileobj.read(2**20).startswith(bytes(512)):
            raise ValueError("it is cut short")
        return [member.name for member in tar if not (member.isfile() or member.isdir())]


def _unpack_zip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as zipped:
        _require_disk_space(sum(member.file_size for member in zipped.infolist()), folder)
        for member in zipped.infolist():
            with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without saying so
                member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")  # as Windows may write
            zipped.extract(member, folder)


def _require_disk_space(size: int, folder: Path) -> None:
    if size >= shutil.disk_usage(folder).free:
        raise ValueError(f"it would fill the disk of {str(folder)!r}")


def _read_tree(files: Tree, root: Path, size: int) -> Images:
    official = {_READERS[file.name]: file.parent for file in files if file.name in _READERS}
    if len(official) > 1:
        raise ValueError("the folder holds CIFAR-10 and STL-10; choose one with --dataset")
    if official:
        (folder,) = official.values()
        return _read_official(folder, size)

    pictures = {
        file: above for file, above in files.items() if file.suffix.lower() in IMAGE_SUFFIXES
    }
    if not pictures:
        others = _quoted([file.name for file in files]) or "folders"
        raise ValueError(
            f"found no images, only {others}; "
            f"unpack any archives, or convert to {', '.join(IMAGE_FORMATS)}"
        )
    train, test = _label(pictures, root.name)
    classes = sorted(set(train.values()) - {""})
    unseen = sorted(set(test.values()) - set(classes))
    if unseen:
        raise ValueError(
            f"classes with no training images: {_quoted(unseen)}; "
            "add or rename them, or give the training folder alone to pretrain on that"
        )

    notes = []
    labelled = train | test
    names = [file.relative_to(root).as_posix() for file in labelled]
    pixels = torch.from_numpy(_decode_all(root, names, size))
    number = {name: i for i, name in enumerate(classes)}
    labels = torch.tensor([number.get(name, -1) for name in labelled.values()])
    count = len(train)
    if not classes:
        notes.append("no class folders: there will be no probe")
    elif not test:
        notes.append("no labelled test split: a fixed 20% of each class is the test set")
        order, count = _split_off_a_fifth(pixels, labels)
        for line in pixels.unbind(2):  # a line at a time, so that the set is never held twice
            line.copy_(line[order])
        labels = labels[order]
        names = [names[i] for i in order.tolist()]
    unused = [file.relative_to(root) for file in files if file not in labelled]
    if unused:
        notes.append(f"left out, as not images or not in a class of a split: {_quoted(unused)}")
    tested = set(labels[count:].tolist())
    untested = [name for name in classes if number[name] not in tested]
    if untested:
        notes.append(f"classes with no test images: {_quoted(untested)}")
    return Images(
        train=pixels[:count],
        test=pixels[count:],
        train_labels=labels[:count],
        test_labels=labels[count:],
        classes=classes,
        notes=notes,
        train_files=names[:count],
        test_files=names[count:],
    )


# Pixels -------------------------------------------------------------------------------------------
#
# Every image becomes an upright square of 8-bit RGB. Pillow's plain conversion would silently turn
# deep or transparent images white or black, so those are handled here, or refused by name.


def _decode_all(root: Path, names: list[str], size: int) -> NDArray[np.uint8]:
    pixels = _allocate(len(names), size)
    unreadable = []
    deep = {}  # for each image of more than 8 bits, whether it is bright
    usual_limit = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # image editors write long notes
    try:
        for i, name in enumerate(_progress(names, "decoding")):
            try:
                with Image.open(root / name, formats=IMAGE_FORMATS) as image:
                    is_deep = image.mode.startswith("I") or ";16" in str(image.tile)
                    rgb = _upright_rgb(image, size)
                    pixels[i] = _square(rgb, size)
                if is_deep:
                    deep[name] = _uses_top_bits(rgb)
            except Exception as error:  # each of Pillow's decoders has errors of its own
                _raise_if_from_system(error, root / name)
                unreadable.append(f"{name}: {error}".replace(f"{root}/", ""))
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = usual_limit
    if unreadable:
        raise ValueError(f"unreadable images: {_quoted(unreadable)}; convert or remove them")
    if deep and not any(deep.values()):
        raise ValueError(
            f"the 16-bit images ({_quoted(list(deep))}) use at most 12 bits, and would be nearly "
            "black; scale them to their declared bit depth"
        )
    return pixels


def _uses_top_bits(rgb: Image.Image) -> bool:
    """Whether more than a few hot pixels are above a sixteenth of the full brightness."""
    bright = (np.asarray(rgb).max(2) > 16).sum()
    return bright > 1 + rgb.width * rgb.height / 1000


def _upright_rgb(image: Image.Image, size: int) -> Image.Image:
    image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster at a reduced scale
    tags = getattr(image, "tag_v2", {})
    bits = min(16, *tags.get(ExifTags.Base.BitsPerSample, [16]))
    in_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if in_planes and bits > 8 and image.info["compression"] == "raw":
        raise ValueError("Pillow misreads an uncompressed 16-bit TIFF with separate planes")
    image.load()
    with contextlib.suppress(Exception):  # it turns the pixels first, then may trip on odd tags
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        white = 1 if image.mode == "F" else 2**bits - 1
        grey = np.asarray(image) / np.float32(white)
        if not (grey.min() >= 0 and grey.max() <= 1):
            raise ValueError("values are neither 16-bit nor in [0, 1]")
        image = Image.fromarray(np.rint(255 * grey).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


# Splits and classes -------------------------------------------------------------------------------
#
# The folders' names say which images are for training and which class each has. People spell the
# splits in many ways, and a wrong guess would give a wrong score, so an unclear layout is refused.

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "eval", "dev", "holdout")
FILLER = "(?:sets?|data|images?|imgs?|pics|photos|split)"  # as in training_set


def _label(tree: Tree, root: str) -> tuple[Labelled, Labelled]:
    """The training images, with a class of "" if they have none, and any labelled test images."""
    splits = _splits(tree)
    training, tests = splits or (tree, [])
    depth = _wrappers(training)
    train = _folder_names(training, depth)
    if 2 * len(train) <= len(training):  # most images lie loose
        return dict.fromkeys(training, ""), {}
    wrappers = [root, *training[min(train)][:depth]]
    if not splits and not _split_names(wrappers, TRAIN_NAMES):
        nested = sorted({name for file, name in train.items() if len(tree[file]) > depth + 1})
        if nested:
            raise ValueError(
                f"the folders {_quoted(nested)} hold further folders, so the classes are unclear; "
                "move the classes under train/, or give the inner folder"
            )
    for split in tests:
        test = _test_classes(split, set(train.values()))
        if test:
            return train, test
    return train, {}


def _test_classes(split: Tree, classes: set[str]) -> Labelled:
    """By the first depth that has a training class, or else by the first with several folders."""
    deepest = max(len(above) for above in split.values())
    levels = [_folder_names(split, level) for level in range(deepest)]
    for names in levels:
        if classes & set(names.values()):
            return names
    for names in levels:
        if len(set(names.values())) > 1:
            return names
    return {}


def _split_off_a_fifth(pixels: Tensor, labels: Tensor) -> tuple[Tensor, int]:
    """An order of the images that ends in a fifth of each class, and the number before those."""
    generator = np.random.RandomState(0)
    is_test = torch.zeros(len(labels), dtype=torch.bool)
    for label in dict.fromkeys(labels.tolist()):
        members = (labels == label).nonzero()[:, 0]
        drawn = generator.permutation(len(members))[: (len(members) + 3) // 5]
        is_test[members[drawn]] = True
    is_test = is_test[_originals(pixels)]  # a copy goes where its original does
    return is_test.byte().argsort(stable=True), int((~is_test).sum())


def _splits(tree: Tree) -> tuple[Tree, list[Tree]] | None:
    """The training split and the test splits, from the best down, if the folders are named so."""
    depth = _wrappers(tree)
    parts: dict[str, Tree] = defaultdict(dict)
    for file, folder in _folder_names(tree, depth).items():
        parts[folder][file] = tree[file][depth + 1 :]
    test_names = _split_names(parts, TEST_NAMES)
    for name, rest in _split_names(parts, TRAIN_NAMES).items():
        tests = [folder for folder, other in test_names.items() if other == rest]
        trains = [folder for folder in parts if folder == name or folder.casefold() in TRAIN_NAMES]
        others = [folder for folder in parts if folder not in trains + tests]
        # A train is also a vehicle, so it takes two of these three signs to make it a split.
        has_test = bool(tests)
        stands_alone = all("label" in folder.casefold() for folder in others)  # as in "unlabelled"
        holds_folders = any(parts[name].values())
        if has_test + stands_alone + holds_folders >= 2:
            training = {file: above for folder in trains for file, above in parts[folder].items()}
            return training, [parts[folder] for folder in tests]
    return None


def _split_names(folders: Iterable[str], words: Sequence[str]) -> dict[str, str]:
    """The folders that one of `words` names, the likeliest first, each with the rest of its name.

    The rest of "pets-train_set" is "pets", which pairs it with "PetsTest".
    """
    word = f"(?:^| ){FILLER}?({'|'.join(words)}){FILLER}*(?= |$)"
    ranked = []
    for folder in folders:
        spaced = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", folder).casefold()
        match = re.search(word, spaced)
        if match:
            rest = re.sub(rf"{word}|\b{FILLER}+\b| ", "", spaced)
            is_decorated = folder.casefold() != match[1]
            ranked.append((rest, is_decorated, words.index(match[1]), folder))
    return {folder: rest for rest, _, _, folder in sorted(ranked)}


def _folder_names(tree: Tree, level: int) -> Labelled:
    return {file: above[level] for file, above in tree.items() if len(above) > level}


def _wrappers(tree: Tree, level: int = 0) -> int:
    """How many folders wrap the images, leaving aside stray ones such as a preview."""
    names = _folder_names(tree, level).values()
    wraps = len(set(names)) == 1 and 2 * len(names) > len(tree)
    return _wrappers(tree, level + 1) if wraps else level


# A notebook's cell is also called __main__, but the flags there are its kernel's.
if __name__ == "__main__" and "get_ipython" not in globals():
    main()
