"""The metrics of the open-world detection literature."""

from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, StringArray, group_indices_by_key, rank_within_groups
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.matching import GroundTruth
from fiftyone_dualmem.evaluation.metrics.assignment import Overlaps, compute_average_precision, compute_group_keys
from fiftyone_dualmem.evaluation.metrics.protocols import MatchingRules, Protocol

MetricValues = dict[str, float | None]
"""Metrics by name. A metric that is undefined on the data is None."""

WI_RECALL = 0.8
NOVEL = -1  # the class index of every label that is not a known class


class Benchmark:
    """A detector's known boxes and the ground truth, against which streams of unknown boxes are evaluated.

    `image_mask` selects the images to evaluate, on all of which at least the known classes are labeled.
    The ground truth may have the attributes `iscrowd`, `difficult` and `times_listed`.
    """

    def __init__(self, known: Boxes, truth: GroundTruth, image_mask: BoolArray, protocol: Protocol) -> None:
        self.protocol = protocol
        self.image_mask = image_mask
        self.classes = {
            name: index for index, name in enumerate(dict.fromkeys(map(normalize_class_name, truth.known_classes)))
        }
        objects = truth.boxes[image_mask[truth.boxes.image_index]]
        class_index = self._get_class_indices(objects.label)
        skips_difficult = np.isin(np.where(class_index == NOVEL, "novel", "known"), protocol.skips_difficult)
        self.objects = objects.with_attrs(
            class_index=class_index, difficult=objects.get_flag("difficult") & skips_difficult
        )

        self.repeat_counts = np.ones(len(image_mask), dtype=np.int64)
        if protocol.uses_voc_lines and "times_listed" in objects.attrs:
            list_counts = np.nan_to_num(objects.attrs["times_listed"].astype(float))
            np.maximum.at(self.repeat_counts, objects.image_index, list_counts.astype(np.int64))
        self.open_image_mask = image_mask & (truth.complete | protocol.trusts_known_only)
        if protocol.needs_novel:
            self.open_image_mask &= objects.count_per_image(class_index == NOVEL) > 0

        known = self._rank_boxes(known, self._get_class_indices(known.label), image_mask)
        known = known[known.attrs["class_index"] != NOVEL]
        self.known_ap = self._compute_known_ap(known)
        self._compute_open_set_errors(known[self.open_image_mask[known.image_index]])

    def _get_class_indices(self, labels: StringArray) -> IntArray:
        indices = {label: self.classes.get(normalize_class_name(label), NOVEL) for label in set(labels)}
        return np.fromiter(map(indices.__getitem__, labels), dtype=np.int64, count=len(labels))

    def _rank_boxes(self, boxes: Boxes, class_index: IntArray, image_mask: BoolArray) -> Boxes:
        """Return the boxes on `image_mask` in the protocol's precision, by descending confidence, then by image."""
        boxes = replace(boxes, attrs={"class_index": class_index})
        if self.protocol.uses_voc_lines:
            boxes = replace(boxes, xyxy=boxes.xyxy.round(1), confidence=boxes.confidence.round(3))
        order = np.lexsort((boxes.image_index, -boxes.confidence))
        return boxes[np.repeat(order, (self.repeat_counts * image_mask)[boxes.image_index[order]])]

    def _compute_object_weights(self, rules: MatchingRules, image_mask: BoolArray) -> IntArray:
        """Return how many times each object counts in the denominator of recall."""
        counted = ~self.objects.get_flag("difficult") & ~(self.objects.get_flag("iscrowd") & rules.ignores_crowds)
        return counted * (self.repeat_counts * image_mask)[self.objects.image_index]

    def _count_known_objects(self, rules: MatchingRules, image_mask: BoolArray) -> IntArray:
        """Return the number of objects of each known class."""
        return np.bincount(
            self.objects.attrs["class_index"] + 1,
            self._compute_object_weights(rules, image_mask),
            len(self.classes) + 1,
        )[1:]

    def _compute_known_ap(self, boxes: Boxes) -> dict[str, float]:
        rules = self.protocol.known
        object_counts = self._count_known_objects(self.protocol.known, self.image_mask)
        if not object_counts.any() or np.isnan(boxes.confidence).any():
            return {}
        if rules.max_detections:
            boxes = boxes[rank_within_groups(compute_group_keys(boxes), boxes.confidence) < rules.max_detections]
        overlaps = Overlaps(boxes, self.objects, rules)
        rows_by_class = list(group_indices_by_key(boxes.attrs["class_index"]))
        scores = np.zeros(len(object_counts))
        for assignment in map(overlaps.assign_matches, rules.ious):
            for class_index, rows in rows_by_class:
                if object_counts[class_index]:
                    counted = rows[assignment.is_counted[rows]]
                    scores[class_index] += compute_average_precision(
                        assignment.object_index[counted] >= 0, object_counts[class_index], rules
                    )
        return {
            name: float(scores[class_index] / len(rules.ious))
            for name, class_index in self.classes.items()
            if object_counts[class_index] or self.protocol.absent_is_zero
        }

    def _compute_open_set_errors(self, boxes: Boxes) -> None:
        """Compute A-OSE, WI, and which novel objects the known boxes cover."""
        rules = self.protocol.rules
        overlaps = Overlaps(boxes.with_attrs(class_index=np.full(len(boxes), NOVEL)), self.objects, rules)
        is_object = ~overlaps.is_crowd[overlaps.object_indices]
        is_on_novel = np.bincount(overlaps.box_indices[is_object], minlength=len(boxes)) > 0
        self.is_covered = np.bincount(overlaps.object_indices[is_object], minlength=len(self.objects)) > 0
        is_open_set_error = (
            overlaps.assign_matches().object_index >= 0 if self.protocol.errors_by_object else is_on_novel
        )
        self.a_ose = int(is_open_set_error.sum())

        assignment = Overlaps(boxes, self.objects, rules).assign_matches()
        object_counts = self._count_known_objects(rules, self.open_image_mask)
        error_count = detection_count = 0
        for class_index, rows in group_indices_by_key(boxes.attrs["class_index"]):
            recall = np.cumsum(assignment.object_index[rows] >= 0) / max(object_counts[class_index], 1)
            top_rows = rows[: np.abs(recall - WI_RECALL).argmin() + 1]
            error_count += is_on_novel[top_rows].sum()
            detection_count += assignment.is_counted[top_rows].sum()
        self.wi = None if np.isnan(boxes.confidence).any() else compute_ratio(error_count, detection_count)

    def compute_metrics(self, unknown: Boxes) -> MetricValues:
        """Return the metrics of a stream of unknown boxes.

        With TP the novel objects detected as unknown, and FN* the other novel objects that a known box covers:
        UDR = (TP + FN*) / novel objects, and UDP = TP / (TP + FN*).
        UDR = (TP + FN*) / novel objects, and UDP = TP / (TP + FN*).
        """
        rules = self.protocol.rules
        boxes = self._rank_boxes(unknown, np.full(len(unknown), NOVEL), self.open_image_mask)
        assignment = Overlaps(boxes, self.objects, rules).assign_matches()
        is_true_positive = assignment.object_index[assignment.is_counted] >= 0
        weights = self._compute_object_weights(rules, self.open_image_mask) * (
            self.objects.attrs["class_index"] == NOVEL
        )
        is_localized = self.is_covered & (weights > 0)
        is_localized[assignment.object_index[assignment.object_index >= 0]] = True
        true_positive_count = is_true_positive.sum()
        novel_count = int(weights.sum())
        can_rank = novel_count > 0 and not np.isnan(boxes.confidence).any()
        return {
            "known_map": compute_ratio(sum(self.known_ap.values()), len(self.known_ap)),
            "u_recall": compute_ratio(true_positive_count, novel_count),
            "wi": self.wi,
            "a_ose": self.a_ose if self.open_image_mask.any() else None,
            "u_ap": compute_average_precision(is_true_positive, novel_count, rules) if can_rank else None,
            "u_f1": compute_ratio(2 * true_positive_count, len(is_true_positive) + novel_count)
            if novel_count
            else None,
            "u_pre": compute_ratio(true_positive_count, len(is_true_positive)),
            "u_rec": compute_ratio(true_positive_count, novel_count),
            "udr": compute_ratio(is_localized.sum(), novel_count),
            "udp": compute_ratio(true_positive_count, is_localized.sum()),
        }


def compute_box_precision(tags: StringArray) -> float | None:
    """Return pos / (pos + neg + known), which the DualMem paper's tables call UDP."""
    return compute_ratio((tags == "pos").sum(), np.isin(tags, ["pos", "neg", "known"]).sum())


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
