"""The review state of a run's boxes and images, derived from its labels and review decisions."""

import json
from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, StringArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.errors import InsufficientDataError
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.review.acquisition import Selection
from fiftyone_dualmem.storage.attributes import PROPOSAL
from fiftyone_dualmem.storage.boxes import read_image_attribute

COMPLETE = "complete"
CHECK = "check"
MIN_REPLACEMENT_IOU = 0.1  # at which a correct box replaces a bad box
SAME_BOX_IOU = 0.99  # above which two boxes are copies of each other


class EmptyQueueError(InsufficientDataError):
    """There is no box to queue."""


@dataclass(frozen=True, eq=False)
class QueueCandidates:
    """The boxes of a queue in rank order, and the data to suggest their classes."""

    boxes: Boxes
    selection: Selection
    name_probabilities: FloatArray | None  # (boxes, vocabulary)
    accepted_embeddings: FloatArray  # of the boxes that were accepted as novel
    classes: StringArray  # of the accepted boxes, or ""


def get_finished_mask(context: RunContext) -> BoolArray:
    """Return, per image, whether its review is finished."""
    return read_image_attribute(context.scope, context.run.pred_field, "finished_at").astype(bool)


def get_started_mask(context: RunContext) -> BoolArray:
    """Return, per image, whether a person has confirmed it or reviewed one of its boxes."""
    reviewed = context.predictions.reviewed
    is_confirmed = read_image_attribute(context.scope, context.run.pred_field, "confirmed_at").astype(bool)
    return (reviewed.count_per_image(~reviewed.get_flag("model")) > 0) | is_confirmed


def _get_mislocalized_mask(reviewed: Boxes) -> BoolArray:
    """Return which reviewed boxes are on an object but cannot be its label."""
    verdicts = reviewed.attrs["verdict"]
    return get_verdict_mask(verdicts, "is_on_object") & ~get_verdict_mask(verdicts, "is_exportable")


def select_confirmed_objects(reviewed: Boxes) -> Boxes:
    """Return the reviewed boxes on objects. `lacks_box` marks a bad box that no correct box has replaced."""
    is_correct = get_verdict_mask(reviewed.attrs["verdict"], "is_exportable")
    correct_boxes = reviewed[is_correct]
    iou, _ = find_best_overlap(reviewed.xyxy, reviewed.image_index, correct_boxes.xyxy, correct_boxes.image_index)
    needs_box = _get_mislocalized_mask(reviewed) & (iou < MIN_REPLACEMENT_IOU)
    return reviewed.with_attrs(lacks_box=needs_box)[needs_box | is_correct]


def match_verdicts(boxes: Boxes, reviewed: Boxes) -> tuple[StringArray, StringArray]:
    """Return the manual verdict and normalized class name at the coordinates of each box, or ""."""
    manual_boxes = reviewed[~reviewed.get_flag("model")]
    overlap, row = find_best_overlap(boxes.xyxy, boxes.image_index, manual_boxes.xyxy, manual_boxes.image_index)
    row = np.where(overlap > SAME_BOX_IOU, row, -1)
    names = to_object_array(normalize_class_name(name or "") for name in [*manual_boxes.attrs["class"], ""])
    return np.append(manual_boxes.attrs["verdict"], "")[row], names[row]


def is_explained(context: RunContext) -> BoolArray:
    """Return which boxes match a label, or a reviewed box whose object needs no better box."""
    boxes = context.boxes
    truth = context.truth.boxes
    reviewed = context.predictions.reviewed
    reference_sets = truth[~truth.get_flag("iscrowd")], reviewed[~_get_mislocalized_mask(reviewed)]
    overlaps = [
        find_best_overlap(boxes.xyxy, boxes.image_index, references.xyxy, references.image_index)[0]
        for references in reference_sets
    ]
    return np.maximum(*overlaps) >= MATCH_IOU


def read_completed_classes(context: RunContext) -> Array:
    """Return, per image, the set of classes that `complete_classes` has searched it for."""
    json_values = read_image_attribute(context.scope, context.run.pred_field, "completed_for")
    return to_object_array(frozenset(json.loads(json_value or "[]")) for json_value in json_values)


def get_pending_mask(context: RunContext) -> BoolArray:
    """Return the boxes that block finishing: queued boxes, kept detections, and objects without a class or a good box.

    On an image that `complete_classes` has searched, kept detections that it did not queue are ignored.
    """
    boxes = context.boxes
    is_kept = context.predictions.context.stream & ~boxes.get_flag("suppressed") & ~boxes.get_flag(PROPOSAL)
    is_kept &= ~is_explained(context) & ~read_completed_classes(context).astype(bool)[boxes.image_index]
    is_queued = boxes.get_flag("rank") & (boxes.get_flag(PROPOSAL) | (boxes.attrs["purpose"] == COMPLETE))
    confirmed_objects = select_confirmed_objects(context.predictions.reviewed)
    is_unclassified = get_verdict_mask(confirmed_objects.attrs["verdict"], "is_novel") & ~confirmed_objects.get_flag(
        "class"
    )
    unresolved_ids = set(confirmed_objects.attrs["id"][is_unclassified | confirmed_objects.get_flag("lacks_box")])
    is_pending = (is_kept | is_queued) & ~boxes.get_flag("verdict")
    reviewed_rows = np.flatnonzero(boxes.get_flag("verdict"))
    is_pending[reviewed_rows] = [label_id in unresolved_ids for label_id in boxes.attrs["id"][reviewed_rows]]
    return is_pending
