"""Pseudo-labels: confident known-class detections, used where no labels cover their class."""

from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, rank_within_groups
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import find_class_indices, is_in_classes, merge_class_lists
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.filtering.api.class_names import list_known_classes
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.review.api.state import SAME_BOX_IOU
from fiftyone_dualmem.training_data.acceptance_sampling import AcceptancePlan


def select_known_detections(context: RunContext) -> Boxes:
    """Return the known-class detections without a verdict. A missing confidence becomes 0."""
    boxes = context.boxes
    boxes = boxes[
        is_in_classes(boxes.label, list_known_classes(context))
        & ~context.run.prefilter.get_unknown_mask(boxes)
        & ~boxes.get_flag("verdict")
    ]
    return replace(boxes, confidence=np.nan_to_num(boxes.confidence))


def select_unreviewed_detections(context: RunContext) -> Boxes:
    """Return the known-class detections that no labels cover, and that no decision has confirmed or overruled."""
    boxes = select_known_detections(context)
    reviewed = context.predictions.reviewed
    overlap, row = find_best_overlap(boxes.xyxy, boxes.image_index, reviewed.xyxy, reviewed.image_index)
    is_confirmed = (overlap >= MATCH_IOU) & np.append(reviewed.get_flag("class"), False)[row]
    is_overruled = (overlap > SAME_BOX_IOU) & np.append(reviewed.attrs["verdict"] != Verdict.KNOWN.value, False)[row]
    return boxes[~context.labels.covers(boxes) & ~is_confirmed & ~is_overruled]


def match_same_class(boxes: Boxes, labels: Boxes) -> IntArray:
    """Return, per box, the index of the label of the same class that it matches, or -1."""
    classes = merge_class_lists([sorted(set(labels.label)), sorted(set(boxes.label))])
    class_indices = find_class_indices([*boxes.label, *labels.label], classes)
    group_keys = (class_indices + 1) * len(boxes.images) + np.append(boxes.image_index, labels.image_index)
    overlap, row = find_best_overlap(boxes.xyxy, group_keys[: len(boxes)], labels.xyxy, group_keys[len(boxes) :])
    return np.where(overlap >= MATCH_IOU, row, -1)


def evaluate_detections(context: RunContext) -> tuple[Boxes, BoolArray]:
    """Return the detections that labels cover, and which are correct. Duplicates are omitted, as in `promote`."""
    boxes = select_known_detections(context)
    boxes = boxes[context.labels.covers(boxes)]
    match = match_same_class(boxes, context.truth.boxes)
    is_counted = (match < 0) | (rank_within_groups(match, boxes.confidence) == 0)
    return boxes[is_counted], match[is_counted] >= 0


def find_reliable_confidence(context: RunContext) -> float:
    """Return the lowest confidence that meets the default `AcceptancePlan` on the labeled images, or infinity."""
    boxes, is_correct = evaluate_detections(context)
    return AcceptancePlan().find_min_score(boxes.confidence, is_correct)
