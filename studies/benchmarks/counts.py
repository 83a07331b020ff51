"""What a step would cost a GPU's host: operations to launch, waits, and time outside torch."""

import time
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import ocsvm_contrastive as oc


class Traffic(torch.overrides.TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    READS = {"item", "tolist", "numpy", "cpu", "equal", "unique", "nonzero", "__array__"}
    READS |= {"__bool__", "__float__", "__int__", "__index__"}
    reads = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads += getattr(func, "__name__", "") in self.READS
        return func(*args, **kwargs or {})


class Operations(TorchDispatchMode):
    """Counts the operations that compute a tensor. Views and questions about shape do not."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.count += not func.is_view and isinstance(result, Tensor | list | tuple)
        return result


def solver_milliseconds(f: Tensor, triplets: Tensor, K: Any, config: oc.Config) -> float:
    """The time that the SVM's rule spends outside its products, for each of them."""
    product = K.product
    in_products = []

    def timed_product(*arguments: Any) -> Tensor:
        start = time.perf_counter()
        Kv = product(*arguments).cpu()
        in_products.append(time.perf_counter() - start)
        return Kv

    K.product = timed_product
    K.layer_for_guess = lambda ridge: None  # that guess is made once a step, before the solver
    with mock.patch.object(oc, "GRAPHS_UP_TO", 0):  # or a twin would take the products
        start = time.perf_counter()
        oc.method_rule(config, {})(f, triplets, K)
        outside = time.perf_counter() - start - sum(in_products)
    return 1000 * outside / len(in_products)


def per_product(
    encoder: oc.Encoder, views: Tensor, triplets: Tensor, config: oc.Config
) -> dict[str, float]:
    """A product's operations and reads, and the milliseconds that the solver adds to it."""
    found: dict[str, float] = {}

    def count(f: Tensor, triplets: Tensor, K: oc.Kernel) -> Tensor:
        K(f)  # the first product also sets things up
        with Operations() as operations:
            K(f)
        with Traffic() as traffic:
            K(f).numpy(force=True)  # as the solver reads it
        found["operations"] = operations.count
        found["reads"] = traffic.reads
        found["solver_ms"] = solver_milliseconds(f, triplets, K, config)
        return f

    oc.train_step(encoder, views, triplets, config, rule=count)
    return found
