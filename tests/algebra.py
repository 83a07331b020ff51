"""What the symbolic proofs share: symbols, and the way from an expression to its value."""

import numpy as np
import pytest
import sympy as sp


def vector(name, n, **assumptions):
    return sp.Matrix(sp.symbols(f"{name}:{n}", real=True, **assumptions))


def is_zero(expression):
    terms = expression if isinstance(expression, sp.MatrixBase) else [expression]
    return all(sp.expand(x) == 0 or sp.simplify(x) == 0 for x in terms)


def near(expected):
    return pytest.approx(expected, abs=1e-7)


def value(expression, *pairs):
    """The expression as floats, given (symbols, numbers) pairs."""
    numbers = {}
    for symbols, x in pairs:
        flat = symbols if isinstance(symbols, sp.MatrixBase) else [symbols]
        numbers |= zip(flat, map(sp.Float, np.ravel(x).tolist()), strict=True)
    return np.array(expression.xreplace(numbers).evalf(), float).squeeze()


# Four triplets, with gradients in three dimensions as the rows of g.
g = vector("g", 12).reshape(4, 3)
f, alpha, xi, mu, delta = (vector(x, 4 - (x == "D")) for x in ("f", "alpha", "xi", "mu", "D"))
C, eta, lam, tau = sp.symbols("C eta lambda tau", positive=True)
K, ones = g * g.T, sp.ones(4, 1)
