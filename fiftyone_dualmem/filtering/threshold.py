"""Calibration: suppression thresholds from the held-out scores of novel boxes."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.boxes import SIZE_CLASSES
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.proportions import compute_design_effect, compute_upper_bound, is_bounded

# The design effect at one threshold is noisy, and lowest exactly when no large scene falls in the tail. So the
# maximum over several tail fractions is used. It is independent of alpha, which keeps the threshold monotonic.
_TAIL_FRACTIONS = (0.05, 0.1, 0.2, 0.35, 0.5)
_MIN_SIZE_CLASS_SCENE_COUNT = 8  # scenes with novel boxes that a size class needs for its own threshold
_MAX_SIZE_CLASS_LOSS_RATIO = 1.7  # times alpha: the largest expected loss within one size class
_LABEL_FREE_SUPPRESSION_RATIO = 1.5  # times alpha: the fraction of each size class that a label-free filter suppresses


def count_scenes(scene_keys: IntArray) -> tuple[int, str]:
    """Return the number of distinct keys, and its unit: "image" if each image is its own scene, else "scene"."""
    scene_count = len(np.unique(scene_keys))
    return scene_count, "image" if scene_count == len(scene_keys) else "scene"


@dataclass(frozen=True, eq=False)
class Calibration:
    """Out-of-fold scores of novel boxes, from which the thresholds for any budget can be computed."""

    scores: FloatArray  # inf for a box that the pre-filter removed, because no threshold keeps it
    scene_keys: IntArray  # of each box
    size: IntArray  # each box's size class
    labeled_scene_count: int  # including the scenes without novel boxes
    unit: str = "image"  # "image" or "scene", for messages
    includes_prefilter_loss: bool = False  # whether `scores` includes the boxes that the pre-filter removed
    is_label_free: bool = False  # if so, `scores` covers all unknown boxes

    def with_prefilter_losses(self, scene_keys: IntArray, size_classes: IntArray) -> "Calibration":
        """Return a copy that includes the novel boxes that the pre-filter removed from the same images."""
        return replace(
            self,
            scores=np.append(self.scores, np.full(len(scene_keys), np.inf)),
            scene_keys=np.append(self.scene_keys, scene_keys),
            size=np.append(self.size, size_classes),
            includes_prefilter_loss=True,
        )

    @property
    def prefilter_loss(self) -> float:
        return float(np.isinf(self.scores).mean())

    def compute_prefilter_bound(self, confidence: float) -> float:
        """Return the upper confidence bound on the fraction of novel boxes that the pre-filter removes."""
        return (
            compute_upper_bound(self.prefilter_loss, self.effective_sample_size, confidence)
            if self.prefilter_loss < 1
            else 1.0
        )

    @cached_property
    def effective_sample_size(self) -> float:
        """The box count divided by the design effect of the clustering in scenes."""
        scene_indices = np.unique(self.scene_keys, return_inverse=True)[1]
        box_counts = np.bincount(scene_indices)
        scores = np.nan_to_num(self.scores, posinf=1e30)
        thresholds = np.quantile(scores, 1 - np.array(_TAIL_FRACTIONS)).clip(max=1e29)
        design_effects = (
            compute_design_effect(np.bincount(scene_indices[scores > threshold], minlength=len(box_counts)), box_counts)
            for threshold in thresholds
        )
        return len(scores) / max(design_effects)

    def _count_allowed_losses(self, budget: Budget) -> int:
        """Return the largest number of calibration boxes that a threshold may suppress within `budget`."""
        box_count = len(self.scores)
        if budget.confidence is None:
            return min(math.floor(budget.alpha * box_count + 1e-9), box_count - 1)
        budget.validate_sample_size(
            self.scene_keys, self.labeled_scene_count, self.unit, self.effective_sample_size if box_count else 0
        )
        confidence = budget.confidence

        def is_over_budget(loss_count: int) -> bool:
            return not is_bounded(loss_count / box_count, self.effective_sample_size, confidence, budget.alpha)

        return max(bisect_left(range(math.ceil(budget.alpha * box_count)), True, key=is_over_budget) - 1, 0)

    def is_budget_exhausted(self, budget: Budget) -> bool:
        return bool(np.isinf(self.scores).sum() > self._count_allowed_losses(budget))

    def _group_size_classes(self) -> list[list[int]]:
        """Return groups of size classes, merging each undersampled one with its neighbor. Empty if all merge."""
        groups = [[size_class] for size_class in range(len(SIZE_CLASSES))]
        while len(groups) > 1:
            scene_counts = [len(np.unique(self.scene_keys[np.isin(self.size, group)])) for group in groups]
            if min(scene_counts) >= _MIN_SIZE_CLASS_SCENE_COUNT:
                return groups
            index = min(int(np.argmin(scene_counts)), len(groups) - 2)
            groups[index : index + 2] = [groups[index] + groups[index + 1]]
        return []

    def compute_thresholds(self, budget: Budget) -> FloatArray:
        """Return the threshold of each size class, shape (3,).

        The common threshold is the lowest that satisfies `budget`. With a confidence level, a size class gets a higher
        one where its expected loss would exceed `_MAX_SIZE_CLASS_LOSS_RATIO * alpha`.
        """
        if self.is_label_free:
            return self._compute_label_free_thresholds(budget)
        if self.is_budget_exhausted(budget):
            return np.full(len(SIZE_CLASSES), np.inf)
        is_prefiltered = np.isinf(self.scores)
        allowed_loss_count = self._count_allowed_losses(budget) - int(is_prefiltered.sum())
        min_thresholds = np.full(len(SIZE_CLASSES), -np.inf)
        size_groups = [] if budget.confidence is None else self._group_size_classes()
        for group in size_groups:
            group_scores = np.sort(self.scores[np.isin(self.size, group)])
            rank = np.clip(
                math.floor(_MAX_SIZE_CLASS_LOSS_RATIO * budget.alpha * (len(group_scores) + 1)), 1, len(group_scores)
            )
            min_thresholds[group] = group_scores[-rank]
        suppressible_scores = np.sort(self.scores[(self.scores > min_thresholds[self.size]) & ~is_prefiltered])
        common_threshold = (
            suppressible_scores[-1 - allowed_loss_count] if allowed_loss_count < len(suppressible_scores) else -np.inf
        )
        return np.maximum(min_thresholds, common_threshold)

    def _compute_label_free_thresholds(self, budget: Budget) -> FloatArray:
        """Return quantiles within each size class, which bounds the loss even for a random scorer."""
        keep_fraction = 1 - min(_LABEL_FREE_SUPPRESSION_RATIO * budget.alpha, 1)
        scores_by_size = [self.scores[self.size == size_class] for size_class in range(len(SIZE_CLASSES))]
        return np.array(
            [
                np.quantile(scores, keep_fraction, method="higher") if len(scores) else self.scores.max()
                for scores in scores_by_size
            ]
        )
