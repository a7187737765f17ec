"""Acceptance sampling: bound the error rate of a lot of labels from a reviewed random sample."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.proportions import compute_upper_bound

_MAX_PLANNED_LOT_SIZE = 5000  # the sample size barely grows beyond this lot size
_MAX_FIRST_PREFIX_SIZE = 400
_PREFIX_GROWTH_FACTOR = 1.15


@dataclass(frozen=True)
class AcceptancePlan:
    """With probability `confidence`, the error rate of the accepted labels is at most `error`."""

    error: float = 0.05
    confidence: float = 0.9

    def __post_init__(self) -> None:
        if not (0 < self.error < 1 and 0.5 <= self.confidence < 1):
            raise InvalidArgumentError(
                f"`error` must be in (0, 1) and `confidence` in [0.5, 1); got {self.error} and {self.confidence}."
            )

    def compute_sample_size(self, lot_size: int, acceptance_number: int) -> int:
        """Return the smallest sample size at which at most `acceptance_number` errors accept the rest of the lot.

        In the worst case, the unsampled labels have one error more than `error` allows.
        """
        sample_sizes = np.arange(1, lot_size + 1)
        min_rejectable_errors = np.floor(self.error * (lot_size - sample_sizes)).astype(int) + 1
        risk = np.zeros(lot_size)
        for sample_errors in range(
            acceptance_number + 1
        ):  # errors in the sample, in addition to those in the rest of the lot
            lot_errors = np.minimum(min_rejectable_errors + sample_errors, lot_size)
            risk = np.maximum(risk, hypergeom.cdf(sample_errors, lot_size, lot_errors, sample_sizes))
        return int(sample_sizes[np.append(risk[:-1] <= 1 - self.confidence, True)][0])

    def compute_acceptance_number(self, lot_size: int) -> int:
        """Return the largest acceptance number (0 to 3) whose sample size is at most `lot_size / 4`."""
        planned_size = min(lot_size, _MAX_PLANNED_LOT_SIZE)
        feasible_numbers = [
            acceptance_number
            for acceptance_number in (1, 2, 3)
            if self.compute_sample_size(planned_size, acceptance_number) <= lot_size / 4
        ]
        return max(feasible_numbers, default=0)

    def find_min_score(self, scores: FloatArray, is_correct: BoolArray) -> float:
        """Return the lowest score threshold whose error rate is bounded by `error`, or infinity if there is none.

        Growing prefixes of the ranking are tested until one fails. This fixed-sequence test needs no correction.
        """
        order = np.argsort(-scores, kind="stable")
        sorted_scores = scores[order]
        error_counts = np.cumsum(~is_correct[order])
        min_sample_size = math.ceil(math.log(1 - self.confidence) / math.log(1 - self.error))
        next_size = max(min_sample_size, min(len(scores) // 4, _MAX_FIRST_PREFIX_SIZE))
        min_score = math.inf
        while next_size <= len(scores):
            prefix_size = int(
                np.searchsorted(-sorted_scores, -sorted_scores[next_size - 1], side="right")
            )  # including ties
            error_rate = error_counts[prefix_size - 1] / prefix_size
            if error_rate > self.error or compute_upper_bound(error_rate, prefix_size, self.confidence) > self.error:
                break
            min_score = float(sorted_scores[prefix_size - 1])
            next_size = max(min(math.ceil(_PREFIX_GROWTH_FACTOR * prefix_size), len(scores)), prefix_size + 1)
        return min_score
