"""A snapshot of a field's predictions, with their selection masks and review decisions."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, IntArray
from fiftyone_dualmem.core.box_features import ImageDetections
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.defaults import MIN_KNOWN_CONFIDENCE
from fiftyone_dualmem.core.errors import InsufficientDataError, format_names
from fiftyone_dualmem.core.geometry import compute_iou, iterate_index_pairs
from fiftyone_dualmem.core.hashing import sample_by_hash
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.storage.attributes import AS_PROPOSED, PROPOSAL, REFINED_BOX, RUN_COLUMNS, SUPERSEDED
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.decisions import infer_label_decision
from fiftyone_dualmem.storage.embeddings import EmbeddingStore, build_fingerprint_expression
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.storage.selection import SampleSelection

_COPY_IOU = 0.99  # above this, two boxes are copies of one box
_UNMOVED_IOU = 0.999  # above this, a box has not been edited
_IS_DRAWN = {
    "$and": [
        {"$ne": ["$$this.bounding_box", f"$$this.{AS_PROPOSED}"]},
        f"$$this.{PROPOSAL}",
    ]
}
"""True for a box that a user drew, or a proposal whose coordinates were edited."""


@dataclass(frozen=True, eq=False)
class Predictions:
    """All of the detector's boxes on the selected images, ignoring label filters. Box masks align with `boxes`."""

    scope: SampleSelection
    field: str
    boxes: Boxes  # with `id`, `source_id`, `objectness`, `verdict`, `class` and the run's columns
    context: ImageDetections
    predicted: BoolArray  # per image: whether the detector was run on it
    visible: BoolArray  # per box: whether the view includes it
    reviewed: Boxes  # the boxes with a review decision, including superseded ones

    @cached_property
    def unknown(self) -> BoolArray:
        """Per box: whether it is unknown and visible."""
        return ~self.context.known & self.visible

    @cached_property
    def passes_prefilter(self) -> BoolArray:
        """Per box: whether it is unknown and visible, and passes `top_k` and `min_confidence`."""
        return self.context.stream & self.visible

    def with_visible_mask(self, visible_mask: BoolArray | bool) -> "Predictions":
        """Return a copy whose `visible` is `visible_mask` instead of the view's."""
        return replace(self, visible=np.broadcast_to(visible_mask, len(self.boxes)))

    def sample_rows(self, box_mask: BoolArray, max_count: int = 5000) -> IntArray:
        """Return the indices in `box_mask`, subsampled deterministically by whole images to about `max_count`."""
        image_mask = self.boxes.count_per_image(box_mask) > 0
        fraction = min(max_count / max(box_mask.sum(), 1), 1)
        image_mask[image_mask] = sample_by_hash(self.scope.keys[image_mask], fraction, 0, "sample")
        return np.flatnonzero(box_mask & image_mask[self.boxes.image_index])

    def require_unknowns(self, run: Run) -> None:
        if not self.unknown.any():
            labels = format_names(sorted(set(self.boxes.label[self.visible])), 25)
            raise InsufficientDataError(
                f"No box in {self.field!r} on these images is labeled {run.prefilter.unknown_label!r}, so there is no "
                f"unknown stream. Its labels are: {labels or 'none'}.",
                hint="If one of them denotes unknown boxes, pass it as `unknown_label`.",
            )
        if not self.passes_prefilter.any():
            raise InsufficientDataError(
                f"No unknown box reaches `min_confidence={run.prefilter.min_confidence}`.",
                hint="Lower `min_confidence`.",
            )


def read_predictions(
    selection: SampleSelection, run: Run, proposals: bool = False
) -> tuple[Predictions, EmbeddingStore]:
    """Read the run's predictions and the fingerprints of their embeddings, in one pass over the database.

    Proposals and drawn boxes are not part of a detector's stream. They are included only with `proposals`, or for a
    discovery run.
    """
    attrs: dict[str, Any] = {
        "source_id": "source_id",
        "objectness": "objectness",
        "verdict": "review_verdict",
        "class": "review_class",
        **{name: run.get_attribute_name(name) for name in RUN_COLUMNS},
        **{_get_fingerprint_column(critic): build_fingerprint_expression(critic) for critic in run.critics},
    }
    parent = f"{run.pred_field}.detections"
    optional_attributes = {
        SUPERSEDED: SUPERSEDED,
        PROPOSAL: PROPOSAL,
        "at": "review_at",
        "model": "review_model",
        "tight": REFINED_BOX,
    }
    attrs |= {
        name: path
        for name, path in optional_attributes.items()
        if selection.dataset.has_sample_field(f"{parent}.{path}")
    }
    if PROPOSAL in attrs:
        attrs["drawn"] = _IS_DRAWN
    boxes, predicted = read_boxes(selection, run.pred_field, attrs)
    _apply_label_edits(boxes, run)
    is_unnamed_known = (boxes.attrs["verdict"] == Verdict.KNOWN.value) & ~boxes.get_flag("class")
    if is_unnamed_known.any():
        boxes.attrs["class"][is_unnamed_known] = find_detected_classes(boxes[is_unnamed_known], boxes, run)
    reviewed = _keep_latest_decisions(boxes[boxes.get_flag("verdict")])
    is_excluded = boxes.get_flag(SUPERSEDED) | (boxes.get_flag(PROPOSAL) & (not proposals and not run.discovery))
    if is_excluded.any():
        boxes = boxes[~is_excluded]

    columns = dict(boxes.attrs)
    fingerprints: dict[Critic, IntArray] = {
        critic: columns.pop(_get_fingerprint_column(critic)).astype(np.int64) for critic in run.critics
    }
    boxes = replace(boxes, attrs=columns)
    context = ImageDetections.from_boxes(replace(boxes, attrs={}), run.prefilter)
    visible_mask = selection.get_visible_mask(boxes, run.pred_field)
    predictions = Predictions(selection, run.pred_field, boxes, context, predicted, visible_mask, reviewed)
    return predictions, EmbeddingStore(selection, run.pred_field, boxes, fingerprints)


def _keep_latest_decisions(reviewed: Boxes) -> Boxes:
    """Drop each decision that a later one on a copy of its box supersedes, and convert `at` to datetime64 or NaT.

    A quality check creates such copies.
    """
    reviewed_at = np.array(reviewed.attrs.get("at", np.full(len(reviewed), None)), dtype="datetime64[ms]")
    is_latest = np.ones(len(reviewed), dtype=bool)
    refined_xyxy = apply_refined_boxes(reviewed).xyxy
    copy_rows = np.flatnonzero(reviewed.get_flag(PROPOSAL))
    for rows, copy_indices in iterate_index_pairs(reviewed.image_index, reviewed.image_index[copy_rows]):
        is_later = reviewed_at[copy_rows[copy_indices]] > reviewed_at[rows]
        overlaps = [
            compute_iou(xyxy[rows], reviewed.xyxy[copy_rows[copy_indices]]) for xyxy in (reviewed.xyxy, refined_xyxy)
        ]
        is_latest[rows[is_later & (np.maximum(*overlaps) > _COPY_IOU)]] = False
    return reviewed.with_attrs(at=reviewed_at)[is_latest]


def apply_refined_boxes(boxes: Boxes) -> Boxes:
    """Return `boxes` with the refined coordinates of each box that has not been edited since its refinement."""
    rows = np.flatnonzero(boxes.get_flag("tight"))
    if not len(rows):
        return boxes
    original_xyxy, refined_xyxy = np.split(
        np.array(boxes.attrs["tight"][rows].tolist()) * np.tile(boxes.scale[rows], 2), 2, axis=1
    )
    xyxy = boxes.xyxy.copy()
    xyxy[rows] = np.where((compute_iou(original_xyxy, xyxy[rows]) > _UNMOVED_IOU)[:, None], refined_xyxy, xyxy[rows])
    return replace(boxes, xyxy=xyxy)


def _apply_label_edits(boxes: Boxes, run: Run) -> None:
    """Set, in place, the review decision implied by the label of a drawn box or of a relabeled queued box."""
    is_reviewable = boxes.get_flag("rank") | boxes.get_flag(PROPOSAL)
    if run.discovery:
        is_reviewable |= np.equal(boxes.attrs["source_id"], np.array(None))
    if not is_reviewable.any():
        return
    for row in np.flatnonzero(is_reviewable & ~run.prefilter.get_unknown_mask(boxes)):
        if decision := infer_label_decision(run, boxes.label[row]):
            boxes.attrs["verdict"][row] = decision.verdict.value
            boxes.attrs["class"][row] = decision.class_name


def _get_fingerprint_column(critic: Critic) -> str:
    return f"stamp {critic.name}"


def find_detected_classes(boxes: Boxes, field_boxes: Boxes, run: Run) -> Array:
    """Return the known class that the detector gave the object of each of `boxes`, or None.

    A detection with the same coordinates takes precedence. Otherwise it is the most confident one that matches the box.
    """
    detections = field_boxes[is_in_classes(field_boxes.label, run.known_classes) & ~field_boxes.get_flag(SUPERSEDED)]
    confidence = np.nan_to_num(detections.confidence, nan=1)
    classes = np.full(len(boxes), None)
    best_scores = np.full(len(boxes), -np.inf)
    for rows, detection_rows in iterate_index_pairs(boxes.image_index, detections.image_index):
        overlap = compute_iou(boxes.xyxy[rows], detections.xyxy[detection_rows])
        is_identical = overlap > _COPY_IOU
        matches = is_identical | ((overlap >= MATCH_IOU) & (confidence[detection_rows] >= MIN_KNOWN_CONFIDENCE))
        for row, detection_row, identical in zip(
            rows[matches], detection_rows[matches], is_identical[matches], strict=True
        ):
            if (score := confidence[detection_row] + identical) > best_scores[row]:
                best_scores[row] = score
                classes[row] = detections.label[detection_row]
    return classes
