"""Confidence bounds on a proportion of boxes that are clustered by image (Korn and Graubard, 1998)."""

import numpy as np

from fiftyone_dualmem.core.arrays import IntArray
from fiftyone_dualmem.core.special_functions import compute_beta_cdf

_BISECTION_STEPS = 44
_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


def compute_design_effect(hits: IntArray, totals: IntArray) -> float:
    """Return the design effect: the proportion's cluster-sampling variance divided by its binomial variance.

    `hits` and `totals` are counts per image. The result is at least 1.
    """
    n = totals.sum()
    image_count = np.count_nonzero(totals)
    if image_count < 2 or hits.sum() in (0, n):
        return float((totals**2).sum() / n)  # no variance estimate, so assume full correlation within an image
    rate = hits.sum() / n
    squared_residuals = ((hits - rate * totals) ** 2).sum() * image_count / (image_count - 1)
    return max(1.0, round(float(squared_residuals / (n * rate * (1 - rate) * n / (n - 1))), 9))


def compute_upper_bound(rate: float, n: float, confidence: float) -> float:
    """Return the one-sided Clopper-Pearson upper bound for `rate` < 1, observed in `n` independent trials."""
    low = 0.0
    high = 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if is_bounded(rate, n, confidence, middle):
            high = middle
        else:
            low = middle
    return high


def is_bounded(rate: float, n: float, confidence: float, limit: float) -> bool:
    """Return whether `compute_upper_bound` is at most `limit`."""
    return compute_beta_cdf(float(limit), float(rate * n + 1), float((1 - rate) * n)) >= confidence


def compute_clopper_pearson_interval(rate: float, n: float) -> tuple[float, float]:
    """Return the two-sided 95% interval for `rate`, observed in `n` independent trials. `n` may be fractional or 0."""
    low = 1 - compute_upper_bound(1 - rate, n, _UPPER_QUANTILE) if n and rate > 0 else 0.0
    high = compute_upper_bound(rate, n, _UPPER_QUANTILE) if n and rate < 1 else 1.0
    return low, high


def compute_interval(hits: IntArray, totals: IntArray) -> tuple[float, float]:
    """Return the two-sided 95% interval for sum(hits) / sum(totals), from counts per image."""
    effective_count = totals.sum() / compute_design_effect(hits, totals)
    return compute_clopper_pearson_interval(hits.sum() / totals.sum(), effective_count)
