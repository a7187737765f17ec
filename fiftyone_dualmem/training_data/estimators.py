"""Estimators of the missing-label rate and the label error rate, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import gamma, nbinom

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.proportions import compute_clopper_pearson_interval, compute_design_effect

_INTERVAL_QUANTILES = (0.025, 0.975)
_CLASS_PRIOR_COUNT = 0.5  # pseudo-observations that shrink a class's estimate toward the pooled rate


class ProportionEstimate(float):
    """An estimated proportion, with the bounds of its 95% confidence interval."""

    low: float
    high: float

    def __new__(cls, value: float, low: float = 0, high: float = 1) -> "ProportionEstimate":
        estimate = super().__new__(cls, value)
        estimate.low = float(min(low, value))
        estimate.high = float(max(high, value))
        return estimate

    def scale_by(self, factor: float) -> "ProportionEstimate":
        return ProportionEstimate(self * factor, self.low * factor, self.high * factor)

    def __str__(self) -> str:
        """The bounds are rounded outward, so that a narrow interval is not shown as a point."""
        if self.low == self.high:
            return f"{self:.0%}"
        return f"{self:.0%} ({math.floor(round(100 * self.low, 6))}% to {math.ceil(round(100 * self.high, 6))}%)"

    def to_dict(self) -> dict[str, float]:
        return {"share": round(float(self), 4), "low": round(self.low, 4), "high": round(self.high, 4)}


class ClassEstimates(dict[str, ProportionEstimate]):
    """An estimate for each class that has evidence, and `overall` for the new classes together.

    Looking up one of `unchecked_classes`, which have no evidence, returns None.
    """

    overall: ProportionEstimate | None
    unchecked_classes: list[str]

    @classmethod
    def from_classes(
        cls, classes: Sequence[str], estimates: Sequence[ProportionEstimate | None], overall: ProportionEstimate | None
    ) -> "ClassEstimates":
        class_estimates = cls(
            (name, estimate) for name, estimate in zip(classes, estimates, strict=True) if estimate is not None
        )
        class_estimates.overall = overall
        class_estimates.unchecked_classes = [name for name in classes if name not in class_estimates]
        return class_estimates

    def __missing__(self, name: str) -> None:
        if name not in self.unchecked_classes:
            raise KeyError(name)

    def to_dict(self) -> dict[str, Any]:
        return {
            "new_classes": None if self.overall is None else self.overall.to_dict(),
            "classes": {name: estimate.to_dict() for name, estimate in self.items()},
        }


def sample_proportional_to_size(
    sizes: FloatArray, sample_size: int, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Draw a systematic sample with probability proportional to size. Return its rows and inclusion probabilities."""
    inclusion_probabilities = np.ones(len(sizes))
    is_uncapped = np.ones(len(sizes), dtype=bool)
    while sample_size < len(sizes):
        inclusion_probabilities[is_uncapped] = (
            sizes[is_uncapped] * (sample_size - (~is_uncapped).sum()) / sizes[is_uncapped].sum()
        )
        if (inclusion_probabilities <= 1).all():
            break
        is_uncapped &= inclusion_probabilities < 1
        inclusion_probabilities[~is_uncapped] = 1
    order = np.lexsort((rng.random(len(sizes)), sizes))
    points = rng.random() + np.arange(min(sample_size, len(sizes)))
    rows = np.unique(order[np.searchsorted(np.cumsum(inclusion_probabilities[order]), points).clip(max=len(sizes) - 1)])
    return rows, inclusion_probabilities[rows]


def estimate_missing_rate(
    label_counts: IntArray, net_added_counts: FloatArray, missing_counts: IntArray, inclusion_probabilities: FloatArray
) -> tuple[list[ProportionEstimate | None], ProportionEstimate | None]:
    """Return the missing-label rate of each class and of all, from a sample of images that a person completed.

    The total is the Horvitz-Thompson estimate, with the Fay-Feuer interval. Each class is shrunk toward the pooled
    rate, because a small sample has few objects of a rare class. A class without any label has no estimate.

    Args:
        label_counts: the training set's labels. (classes,).
        net_added_counts: labels added to the unsampled images since sampling, minus those removed. (classes,).
        missing_counts: labels that the sampled images were missing. (images, classes).
        inclusion_probabilities: of the sampled images. (images,).
    """
    weights = 1 / inclusion_probabilities - 1  # unsampled images per sampled image
    if not weights.any() or not len(label_counts):
        return [
            _compute_missing_rate([0, 0, 0], 0, label_count) for label_count in label_counts
        ], _compute_missing_rate([0, 0, 0], 0, label_counts.sum())
    image_missing_counts = missing_counts.sum(axis=1)
    total = float(weights @ image_missing_counts)
    weighted_mean = np.average(image_missing_counts / inclusion_probabilities, weights=1 - inclusion_probabilities)
    sum_of_squares = (1 - inclusion_probabilities) @ (
        image_missing_counts / inclusion_probabilities - weighted_mean
    ) ** 2
    variance = max(
        sum_of_squares * len(inclusion_probabilities) / max(len(inclusion_probabilities) - 1, 1),
        float((weights * (weights + 1)) @ image_missing_counts),
    )
    mean_weight = weights.mean() + 1
    low = _compute_gamma_quantile(_INTERVAL_QUANTILES[0], total, variance) if total else 0
    high = _compute_gamma_quantile(_INTERVAL_QUANTILES[1], total + mean_weight, variance + mean_weight**2)
    overall = _compute_missing_rate([total, low, high], net_added_counts.sum(), label_counts.sum())

    design_effect = max(variance / max(total, 1), mean_weight)  # objects per observation
    initial_counts = (label_counts - net_added_counts).clip(0) + 1
    expected = max(total, 0.5) * initial_counts / initial_counts.sum()
    shape = _CLASS_PRIOR_COUNT + weights @ missing_counts / design_effect
    rate = _CLASS_PRIOR_COUNT / expected + 1 / design_effect
    lows = nbinom.ppf(_INTERVAL_QUANTILES[0], shape, rate / (rate + 1))
    highs = nbinom.ppf(_INTERVAL_QUANTILES[1], shape + 1, rate / (rate + 1))
    counts = np.column_stack([shape / rate * (total > 0), lows, highs])
    has_evidence = (label_counts > 0) | (net_added_counts < 0)
    rows = zip(counts, net_added_counts, label_counts, has_evidence, strict=True)
    return [_compute_missing_rate(*row) if is_observed else None for *row, is_observed in rows], overall


def _compute_gamma_quantile(level: float, mean: float, variance: float) -> float:
    return float(gamma.ppf(level, mean**2 / variance, scale=variance / mean))


def _compute_missing_rate(
    missing_count_bounds: Any, net_added_count: float, label_count: int
) -> ProportionEstimate | None:
    """Return the missing fraction, from the estimate and the bounds of the number of missing objects.

    The upper bound is at least that of zero misses in `label_count` trials, since a reviewer can miss objects too.
    """
    if not label_count and net_added_count >= 0 and not missing_count_bounds[0]:
        return None
    remaining_counts = np.maximum(np.array(missing_count_bounds) - net_added_count, 0)
    value, low, high = remaining_counts / np.maximum(remaining_counts + label_count, 1)
    margin = compute_clopper_pearson_interval(0, label_count)[1]
    if high - low < margin:
        low, high = min(low, max(value - margin, 0)), min(max(high, value + margin), 1)
    return ProportionEstimate(value, low, high)


def estimate_rate_from_labels(
    hits: IntArray, totals: IntArray, target_counts: IntArray
) -> tuple[list[ProportionEstimate | None], ProportionEstimate | None]:
    """Estimate the rate among `target_counts` objects, per class and overall, from (images, classes) counts."""
    if not totals.any():
        return [None] * len(target_counts), None
    design_effect = compute_design_effect(hits.sum(axis=1), totals.sum(axis=1))
    pooled_rate = hits.sum() / totals.sum()

    def estimate_rate(hit_count: float, total: float, target_count: float) -> ProportionEstimate | None:
        if not total:
            return None
        value = (hit_count + 2 * pooled_rate * design_effect) / (total + 2 * design_effect)
        target_count = max(target_count / max(1 - value, 0.05), 1)
        effective_size = 1 / (
            design_effect / max(total, 1) + design_effect / target_count
        )  # both the labeled and the target images are samples
        return ProportionEstimate(value, *compute_clopper_pearson_interval(value, effective_size))

    class_estimates = [
        estimate_rate(*row) for row in zip(hits.sum(axis=0), totals.sum(axis=0), target_counts, strict=True)
    ]
    return class_estimates, estimate_rate(hits.sum(), totals.sum(), target_counts.sum())


def estimate_error_rate(
    error_count: int, checked_count: int, unchecked_count: int, box_count: int
) -> ProportionEstimate | None:
    """Return the label error rate of `box_count` boxes, after the errors among the checked boxes are fixed.

    The user's own labels, which count as neither checked nor unchecked, are assumed correct. The upper bound also
    covers the boxes that passed, since the check can be wrong too. Without a checked box there is no estimate.
    """
    if not checked_count or not box_count:
        return None
    low, high = compute_clopper_pearson_interval(error_count / checked_count, checked_count)
    uncertain_count = min(max(unchecked_count + checked_count - error_count, 1), box_count)
    return ProportionEstimate(
        error_count / checked_count * unchecked_count / box_count,
        low * unchecked_count / box_count,
        high * uncertain_count / box_count,
    )
