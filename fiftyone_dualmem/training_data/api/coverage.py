"""Which source covers each class on each image: the labels, the detector, or the review."""

from collections.abc import Iterable, Sequence

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import find_class_indices, is_in_classes
from fiftyone_dualmem.core.defaults import MIN_KNOWN_CONFIDENCE
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.class_names import list_known_classes
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.review.api.state import get_finished_mask
from fiftyone_dualmem.training_data.api.pseudo_labels import select_unreviewed_detections

SOURCES = ("labels", "detector", "review", "none")


def count_boxes(boxes: Boxes, classes: Sequence[str]) -> IntArray:
    """Return the number of boxes per image and class, shape (images, classes). Other classes are ignored."""
    class_indices = find_class_indices(boxes.label, classes)
    is_listed = class_indices >= 0
    counts = np.zeros((len(boxes.images), len(classes)), dtype=np.int64)
    np.add.at(counts, (boxes.image_index[is_listed], class_indices[is_listed]), 1)
    return counts


def find_confident_detections(context: RunContext) -> Boxes:
    """Return the unreviewed detections that are probably objects, including those without a confidence."""
    boxes = select_unreviewed_detections(context)
    return boxes[(boxes.confidence == 0) | (boxes.confidence >= MIN_KNOWN_CONFIDENCE)]


def find_exhaustive_images(context: RunContext, classes: Iterable[str]) -> BoolArray:
    """Return, per image, whether its labels alone have every object of `classes` and of the known classes.

    Labels that are declared complete are not exhaustive if the label field has no box of one of the new classes,
    or on an image where the review or the detector found an object that they lack.
    """
    names = to_object_array(classes)
    new_classes = names[~is_in_classes(names, list_known_classes(context))]
    if not is_in_classes(new_classes, context.labels.labeled_classes).all():
        return np.zeros(len(context.scope.images), dtype=bool)
    reviewed = context.predictions.reviewed
    accepted = reviewed[get_verdict_mask(reviewed.attrs["verdict"], "is_exportable") & reviewed.get_flag("class")]
    truth = context.truth.boxes
    is_unlabeled = find_best_overlap(accepted.xyxy, accepted.image_index, truth.xyxy, truth.image_index)[0] < MATCH_IOU
    unlabeled_counts = accepted.count_per_image(is_unlabeled) + find_confident_detections(context).count_per_image()
    return context.truth.complete & (unlabeled_counts == 0)


def find_sources(context: RunContext, classes: Sequence[str], promoted: Boxes, min_confidence: float) -> IntArray:
    """Return the index in `SOURCES` of what covers each class on each image, shape (images, classes).

    Args:
        context: the run's images, labels and boxes.
        classes: the promoted classes.
        promoted: the promoted boxes, with `origin`.
        min_confidence: the lowest confidence of a detection that is used as a pseudo-label.
    """
    names = to_object_array(classes)
    is_known = is_in_classes(names, list_known_classes(context))
    has_labels = np.where(is_known, context.labels.labeled[:, None], context.truth.complete[:, None])
    by_labels = has_labels & is_in_classes(names, context.labels.labeled_classes)

    detections = find_confident_detections(context)
    has_omitted_detection = count_boxes(detections[detections.confidence < min_confidence], classes) > 0
    origin = promoted.attrs["origin"]
    has_pseudo_label = count_boxes(promoted[origin == "detector"], classes) > 0
    has_reviewed_box = count_boxes(promoted[~np.isin(origin, ["detector", "ground_truth"])], classes) > 0
    has_detector = not context.run.discovery or bool(context.run.discovery.known_field)
    # The absence of a known class on an image is also the detector's prediction.
    by_detector = has_pseudo_label | (
        is_known & has_detector & context.predictions.predicted[:, None] & ~has_reviewed_box
    )
    by_review = np.where(is_known, has_reviewed_box, get_finished_mask(context)[:, None])
    conditions = [by_labels, has_omitted_detection, by_detector, by_review]
    choices = [SOURCES.index(source) for source in ("labels", "none", "detector", "review")]
    return np.select(conditions, choices, SOURCES.index("none"))


def count_sources(sources: IntArray, classes: Sequence[str]) -> dict[str, dict[str, int]]:
    """Return class name -> source -> number of images, from rows of `find_sources`. Zeros are omitted."""
    return {
        name: {
            SOURCES[index]: int(image_count)
            for index, image_count in zip(*np.unique(column, return_counts=True), strict=True)
        }
        for name, column in zip(classes, sources.T, strict=True)
    }
