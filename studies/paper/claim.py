"""Two measures of the title's claim: is a loss's step the SVM's, and is a network the ensemble?"""

import copy
from collections.abc import Sequence

import scipy.optimize
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

import ocsvm_contrastive as oc


def rival_weights(f: Tensor, anchors: Tensor, K: Tensor, config: oc.Config) -> dict[str, Tensor]:
    """The α of each loss, and of each control that it must beat to mean anything."""
    weights = {}
    for loss in ("infonce", "dcl"):
        weights[loss] = oc.coefficients(loss, f, anchors, config.tau)
        weights[f"{loss}, shuffled"] = weights[loss][torch.randperm(len(f))]
    weights["uniform"] = torch.ones_like(f) / len(f)
    weights["hardest"] = oc.solve_dual(torch.zeros_like(K), f, config.C).alpha
    weights["svm, f = 0"] = oc.solve_dual(K, torch.zeros_like(f), config.C).alpha
    return weights


def primal(step: Tensor, K: Tensor, f: Tensor, C: float) -> float:
    """Eq. 6's value at Δ = Σ step_i ∇f_i, with the best ρ and ξ.

    Those contribute the largest mean of the linearised f that weights of at most C can give.
    """
    linearised = (f - K @ step).sort(descending=True).values
    weights = (1 - C * torch.arange(len(f)).to(f)).clamp(0, C)
    return float(step @ K @ step / 2 + weights @ linearised)


def likeness(alpha: Tensor, svm: oc.DualSolution, K: Tensor, C: float) -> dict[str, float]:
    """How like the SVM's step the one along α is.

    `share` is how much of the SVM's fall in Eq. 6 that step achieves, at its best length.
    """
    length = float(alpha @ K @ alpha) ** 0.5
    if length == 0 or svm.step_norm == 0:
        return {"cosine": 0.0, "share": 0.0}
    unit = alpha / length
    at_rest = primal(0 * unit, K, svm.f, C)
    # Eq. 6 is convex in the length, and past this one its ½‖Δ‖² alone outweighs any gain.
    longest = 2 * float(K.diagonal().max()) ** 0.5
    best = scipy.optimize.minimize_scalar(
        lambda t: primal(t * unit, K, svm.f, C), bounds=(0, longest), options={"xatol": 1e-9}
    )
    return {
        "cosine": float(unit @ K @ svm.alpha) / svm.step_norm,
        "share": max(at_rest - best.fun, 0) / (at_rest - svm.value),
    }


def compare_steps(
    model: nn.Module, views: Tensor, triplets: Tensor, config: oc.Config
) -> dict[str, dict[str, float]]:
    """Each rival's likeness to the exact SVM on this batch. The model is left as it is."""
    K = oc.triplet_kernel(model, views, triplets).double().cpu()
    with torch.no_grad():
        f = oc.triplet_values(copy.deepcopy(model)(views), triplets).double().cpu()
    svm = oc.solve_dual(K, f, config.C)
    rivals = rival_weights(f, triplets[:, 0].cpu(), K, config)
    return {name: likeness(alpha, svm, K, config.C) for name, alpha in rivals.items()}


class Ensemble:
    """Lemma 2's sum of kernel terms for one batch of unseen triplets, kept up along a run.

    Step t adds the term Σ_i α_i κ_t(i, y) = ∇f(y; ω_t)·Δ_t, which is one forward-mode pass.
    A second pass gives ∇f(y; ω_t)·(ω_t+1 − ω_t). Under momentum that is no kernel term, since it
    pairs gradients from different steps, but its sum shows what linearising alone loses.
    """

    def __init__(
        self, model: nn.Module, views: Tensor, triplets: Tensor, momentum: float, decay: float
    ) -> None:
        self.model = model
        # A twin does the passes, so that the unseen batch stays out of the running statistics.
        self.twin = copy.deepcopy(model).train()
        self.views = views
        self.triplets = triplets
        self.momentum = momentum
        self.decay = decay
        self.weights = self.current_weights()
        self.start = self.values(self.weights)  # f(y; ω₀)
        self.plain_sum = torch.zeros_like(self.start)
        self.weighted_sum = torch.zeros_like(self.start)
        self.velocity = torch.zeros_like(self.start)
        self.sum_of_moves = torch.zeros_like(self.start)

    def current_weights(self) -> dict[str, Tensor]:
        return {name: w.detach().clone() for name, w in self.model.named_parameters()}

    def values(self, weights: dict[str, Tensor]) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in self.twin.named_buffers()}
        z = torch.func.functional_call(self.twin, (weights, buffers), self.views)
        return oc.triplet_values(z, self.triplets).double()

    def rate_along(self, direction: Sequence[Tensor]) -> Tensor:
        """∇f(y)·direction, at the weights before the latest step."""
        oc.set_up_forward_mode()
        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, self.weights.values(), direction)
            f = self.values(dict(zip(self.weights, duals, strict=True)))
            rate = forward_ad.unpack_dual(f).tangent
        assert rate is not None
        return rate

    def add(self, step: Sequence[Tensor], lr: float) -> None:
        """Count the step Δ that the model has just taken."""
        term = self.rate_along(step)
        self.plain_sum -= lr * term
        # SGD's own recurrence gives each past term the weight that its Δ has in ω.
        self.velocity = self.momentum * self.velocity + term + self.decay * self.weighted_sum
        self.weighted_sum -= lr * self.velocity
        weights = self.current_weights()
        self.sum_of_moves += self.rate_along([weights[k] - self.weights[k] for k in weights])
        self.weights = weights

    def errors(self) -> dict[str, float]:
        """Each form's distance from the true f, over f's change. To predict no change scores 1."""
        f = self.values(self.weights)
        forms = {
            "printed": self.plain_sum,
            "with start": self.start + self.plain_sum,
            "with momentum": self.start + self.weighted_sum,
            "actual moves": self.start + self.sum_of_moves,
        }
        change = (f - self.start).norm()
        return {name: float((form - f).norm() / change) for name, form in forms.items()}
