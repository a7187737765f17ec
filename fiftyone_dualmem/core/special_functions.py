"""The special functions that inference needs. Depending on SciPy would double the size of a server's installation."""

import math

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray

_TOLERANCE = 1e-15
_TINY = 1e-300


def expit(x: FloatArray) -> FloatArray:
    """1 / (1 + exp(-x))."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def softmax(x: FloatArray, axis: int) -> FloatArray:
    weights = np.exp(x - x.max(axis=axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


def logsumexp(x: FloatArray, axis: int) -> FloatArray:
    return np.logaddexp.reduce(x, axis=axis)


def compute_gaussian_kernel(a: FloatArray, b: FloatArray, gamma: float) -> FloatArray:
    """exp(-gamma |a - b|^2) in the arrays' own precision. (n, d), (m, d) -> (n, m)."""
    origin = b.mean(axis=0)  # centering avoids cancellation in float32
    a = a - origin
    b = b - origin
    exponent = (2 * gamma * a) @ b.T
    exponent -= gamma * (a**2).sum(axis=1)[:, None]
    exponent -= gamma * (b**2).sum(axis=1)
    return np.exp(exponent, out=exponent)


def compute_beta_cdf(x: float, a: float, b: float) -> float:
    """Return the regularized incomplete beta function I_x(a, b), for 0 < x < 1."""
    prefactor = math.exp(math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log1p(-x))
    if x < (a + 1) / (a + b + 2):
        return prefactor / (a * _evaluate_continued_fraction(x, a, b))
    return 1 - prefactor / (b * _evaluate_continued_fraction(1 - x, b, a))


def _evaluate_continued_fraction(x: float, a: float, b: float) -> float:
    """Evaluate 1 + d1 / (1 + d2 / (1 + ...)) by Lentz's method, in about sqrt(a + b) terms."""
    value = 1.0
    upper = 1.0
    lower = 0.0
    for n in range(1, 100_000):
        m = n // 2
        factor = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        term = factor * x / ((a + n - 1) * (a + n))
        upper = (1 + term / upper) or _TINY
        lower = 1 / ((1 + term * lower) or _TINY)
        value *= upper * lower
        if abs(upper * lower - 1) < _TOLERANCE:
            break
    return value
