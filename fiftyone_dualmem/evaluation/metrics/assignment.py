"""Vectorized matching of boxes to objects, with the results of the VOC and COCO evaluators.

Boxes are sorted by descending confidence. Boxes and objects have the attribute `class_index`.
"""

from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import compute_ioa, compute_iou, iterate_index_pairs
from fiftyone_dualmem.evaluation.metrics.protocols import MatchingRules


@dataclass(frozen=True, eq=False)
class Assignment:
    object_index: IntArray  # per box: the row of the matched object, or -1
    is_counted: BoolArray  # per box: false if it is ignored (neither a true nor a false positive)


class Overlaps:
    """The (box, object) pairs of one image and class that reach the lowest IoU threshold, sorted by box and IoU."""

    def __init__(self, boxes: Boxes, objects: Boxes, rules: MatchingRules) -> None:
        self.rules = rules
        self.box_count = len(boxes)
        self.is_difficult = objects.get_flag("difficult")
        self.is_crowd = objects.get_flag("iscrowd") & rules.ignores_crowds
        inclusive_offset = np.array([0, 0, 1, 1] if rules.inclusive else [0, 0, 0, 0])
        box_xyxy = boxes.xyxy + inclusive_offset
        object_xyxy = objects.xyxy + inclusive_offset
        chunks: list[tuple[IntArray, IntArray, FloatArray]] = [(np.arange(0), np.arange(0), np.empty(0))]
        for box_indices, object_indices in iterate_index_pairs(compute_group_keys(boxes), compute_group_keys(objects)):
            ious = compute_iou(box_xyxy[box_indices], object_xyxy[object_indices])
            is_crowd = self.is_crowd[object_indices]
            ious[is_crowd] = compute_ioa(box_xyxy[box_indices[is_crowd]], object_xyxy[object_indices[is_crowd]])
            meets_threshold = self._is_over_threshold(ious, min(rules.ious))
            chunks.append((box_indices[meets_threshold], object_indices[meets_threshold], ious[meets_threshold]))
        box_indices, object_indices, ious = map(np.concatenate, zip(*chunks, strict=True))
        order = np.lexsort(
            (-object_indices if rules.allows_next_best else object_indices, -ious, box_indices)
        )  # COCO breaks ties by the last object
        self.box_indices = box_indices[order]
        self.object_indices = object_indices[order]
        self.ious = ious[order]

    def _is_over_threshold(self, ious: FloatArray, threshold: float) -> BoolArray:
        ious = ious.round(9)  # an IoU of exactly 0.5 must not depend on floating-point error
        return ious > threshold if self.rules.strict else ious >= threshold

    def assign_matches(self, threshold: float = 0.5) -> Assignment:
        """Match each box, in rank order, to its best object if unmatched, or to the next best if `rules` allow."""
        meets_threshold = self._is_over_threshold(self.ious, threshold)
        box_indices = self.box_indices[meets_threshold]
        object_indices = self.object_indices[meets_threshold]
        is_eligible = ~self.is_crowd[object_indices]
        if not self.rules.allows_next_best:
            is_eligible[is_eligible] = _is_first_in_group(box_indices[is_eligible])
        is_ignored = np.zeros(self.box_count, dtype=bool)
        is_ignored[box_indices[self.is_crowd[object_indices] | (is_eligible & self.is_difficult[object_indices])]] = (
            True
        )
        is_eligible &= ~self.is_difficult[object_indices]
        box_indices = box_indices[is_eligible]
        object_indices = object_indices[is_eligible]

        # Deferred acceptance: each object rejects all but its highest-ranked box. The result equals greedy matching.
        best_box = np.full(len(self.is_crowd), self.box_count)
        while True:
            is_proposal = _is_first_in_group(box_indices)
            np.minimum.at(best_box, object_indices[is_proposal], box_indices[is_proposal])
            is_viable = box_indices <= best_box[object_indices]
            if is_viable.all():
                break
            box_indices = box_indices[is_viable]
            object_indices = object_indices[is_viable]
        object_index = np.full(self.box_count, -1)
        object_index[box_indices[is_proposal]] = object_indices[is_proposal]
        return Assignment(object_index, (object_index >= 0) | ~is_ignored)


def compute_group_keys(boxes: Boxes) -> IntArray:
    """Return a unique integer for each box's (class, image) pair."""
    return boxes.attrs["class_index"] * len(boxes.images) + boxes.image_index


def _is_first_in_group(keys: IntArray) -> BoolArray:
    return np.diff(keys, prepend=-1) != 0


def compute_average_precision(is_true_positive: BoolArray, object_count: int, rules: MatchingRules) -> float:
    """Return AP from the ranked, non-ignored boxes. Precision at a recall is the maximum at that recall or higher."""
    ranks = np.flatnonzero(is_true_positive) + 1
    true_positives = np.arange(1, len(ranks) + 1)
    precision_envelope = np.maximum.accumulate((true_positives / ranks)[::-1])[::-1]
    if rules.recalls is None:
        return float(precision_envelope.sum() / object_count)
    return float(np.append(precision_envelope, 0)[np.searchsorted(true_positives / object_count, rules.recalls)].mean())
