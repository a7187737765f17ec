"""Class completion: queue every remaining candidate of the given classes, so that images can be finished."""

import getpass
import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, indices_to_mask, rank_within_groups, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes, normalize_class_name, parse_class_list
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, QUEUE_SIZE
from fiftyone_dualmem.core.errors import InsufficientDataError, format_count, format_names, format_suggestion
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.class_names import get_reviewed_classes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.api.finish import make_finished_columns
from fiftyone_dualmem.review.api.proposal_candidates import ProposalRanker
from fiftyone_dualmem.review.api.queue import replace_queue, require_queue_size, with_queue_settings
from fiftyone_dualmem.review.api.state import COMPLETE, get_finished_mask, get_started_mask, read_completed_classes
from fiftyone_dualmem.review.gaussian_process import MIN_CLASS_SIMILARITY
from fiftyone_dualmem.storage import attributes
from fiftyone_dualmem.storage.commit import Changes, ImageColumns
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset, list_sample_ids
from fiftyone_dualmem.training_data.api.coverage import find_confident_detections, find_exhaustive_images
from fiftyone_dualmem.training_data.api.pseudo_labels import find_reliable_confidence

_MIN_PROBABILITY = 0.05
_IMAGE_BATCH_SIZE = 24
_SHORTLIST_SIZE = 20_000  # proposals that are scored to order the images
_CLASS_SIMILARITY_TOLERANCE = 0.1  # a box may belong to any class within this cosine similarity of its nearest class


@with_dataset_lock
def complete_classes(
    samples: SampleCollection,
    pred_field: str,
    *,
    classes: str | Sequence[str] | None = None,
    size: int = QUEUE_SIZE,
    reviewer: str | None = None,
    key: str = DEFAULT_KEY,
    progress: Progress = None,
) -> fo.DatasetView:
    """Queue every candidate of `classes`, image by image. An image is finished when its last box is reviewed.

    Repeat until the returned queue is empty. The candidates come from the proposal pool, which is built first if
    the run has none. Low-confidence detections of known classes are also queued where no labels cover the class.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        classes: by default, all that have an accepted box.
        size: the approximate number of boxes to queue. The boxes of an image are queued together.
        reviewer: who is recorded as finishing the started images that have no candidate left.
        key: the run's name.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        queue = dm.complete_classes(dataset, "predictions", classes=["shark"])
        ```
    """
    require_queue_size(size)
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key), proposals=True)
    target_classes = _resolve_target_classes(context, classes)
    context = with_queue_settings(context, samples, {"classes": None if classes is None else sorted(target_classes)})
    ranker = ProposalRanker.from_run_context(context, ExecutionOptions(cache=True, progress=progress))
    previous_classes = read_completed_classes(context)
    is_done = get_finished_mask(context) & np.array(
        [target_classes <= completed_classes for completed_classes in previous_classes], dtype=bool
    )
    is_pending = context.scope.contains_ids(list_sample_ids(samples)) & context.predictions.predicted & ~is_done
    is_pending &= ~find_exhaustive_images(context, target_classes)
    boxes, is_searched = _select_image_candidates(context, ranker, is_pending, target_classes, size)

    ids = context.scope.images.id
    is_queued = boxes.count_per_image() > 0
    json_values = to_object_array(
        json.dumps(sorted(target_classes | completed_classes)) for completed_classes in previous_classes[is_searched]
    )
    confirmed = ranker.confirmed_objects
    is_unclassified = (confirmed.label == "") & get_verdict_mask(confirmed.attrs["verdict"], "is_novel")
    is_unresolved = confirmed.count_per_image(is_unclassified | confirmed.get_flag("lacks_box")) > 0
    is_exhausted = is_searched & ~is_queued & ~is_unresolved & get_started_mask(context) & ~get_finished_mask(context)
    image_columns = [
        ImageColumns(pred_field, ids[is_searched], {"completed_for": json_values}, attributes.COMPLETED),
        make_finished_columns(context.run, ids[is_queued & get_finished_mask(context)], None),
        make_finished_columns(context.run, ids[is_exhausted], reviewer or getpass.getuser()),
    ]
    queue = replace_queue(context, boxes, boxes.label + "?", COMPLETE, Changes(image_columns=image_columns))
    if not len(boxes) and (is_blocked := is_pending & is_unresolved).any():
        logging.getLogger(__name__).warning(
            "No candidate is left, but an object lacks a good box or a class on "
            f"{format_count(is_blocked.sum(), 'image')} ({format_names(context.scope.images.name[is_blocked], 5)}). "
            "Until you redraw or classify it, its image is unfinished and is not exported. "
            "`images_to_finish` shows those boxes."
        )
    return queue


def _resolve_target_classes(context: RunContext, classes: str | Sequence[str] | None) -> frozenset[str]:
    reviewed = context.predictions.reviewed
    accepted = get_reviewed_classes(context)[get_verdict_mask(reviewed.attrs["verdict"], "is_novel")]
    available_classes = {normalize_class_name(name) for name in accepted if name}
    if classes is None and not available_classes:
        raise InsufficientDataError(
            "There is no class to complete.", hint="Accept some queued boxes with a class name first."
        )
    target_classes = available_classes if classes is None else set(map(normalize_class_name, parse_class_list(classes)))
    available_classes |= set(map(normalize_class_name, context.truth.boxes.label[context.truth.novel]))
    if missing_classes := sorted(target_classes - available_classes):
        raise InsufficientDataError(
            f"The class {missing_classes[0]!r} in `classes` has no example yet.",
            hint=format_suggestion(missing_classes[0], available_classes),
        )
    return frozenset(target_classes)


def _select_image_candidates(
    context: RunContext, ranker: ProposalRanker, is_pending: BoolArray, target_classes: frozenset[str], size: int
) -> tuple[Boxes, BoolArray]:
    """Return the boxes to queue and the mask of searched images. Images with more expected objects come first."""
    shortlist = _select_class_objects(
        ranker, ranker.find_pending_rows(is_pending, _SHORTLIST_SIZE), target_classes, _MIN_PROBABILITY
    )
    expected_counts = np.bincount(shortlist.image_index, shortlist.attrs["chance"], len(is_pending))
    has_labels = (
        ranker.confirmed_objects.count_per_image(is_in_classes(ranker.confirmed_objects.label, target_classes)) > 0
    )
    is_started = get_started_mask(context)
    uncertain_detections = find_confident_detections(context)
    uncertain_detections = uncertain_detections[uncertain_detections.confidence < find_reliable_confidence(context)]
    uncertain_detections = replace(uncertain_detections, attrs={"chance": uncertain_detections.confidence.clip(0, 1)})
    # `promote` copies every labeled image, so a detection that its labels do not cover needs a decision.
    has_uncovered = context.labels.labeled & (uncertain_detections.count_per_image() > 0)
    order = np.flatnonzero(is_pending & ((expected_counts > 0) | has_labels | is_started | has_uncovered))
    order = order[np.argsort(-expected_counts[order], kind="stable")]

    parts = [shortlist[:0]]
    is_searched = np.zeros(len(is_pending), dtype=bool)
    for start in range(0, len(order), _IMAGE_BATCH_SIZE):
        images = order[start : start + _IMAGE_BATCH_SIZE]
        rows = ranker.find_pending_rows(indices_to_mask(len(is_pending), images), len(ranker.pool.image_index))
        boxes = _select_class_objects(ranker, rows, target_classes, _MIN_PROBABILITY)
        # An image with only pseudo-labels needs one manual decision to be finished.
        needs_decision = has_labels & ~is_started & (boxes.count_per_image() == 0)
        best_boxes = _select_class_objects(ranker, rows[needs_decision[ranker.pool.image_index[rows]]], None, 0)
        best_boxes = best_boxes[rank_within_groups(best_boxes.image_index, best_boxes.attrs["chance"]) == 0]
        boxes = Boxes.concatenate_parts(
            [boxes, best_boxes, uncertain_detections[np.isin(uncertain_detections.image_index, images)]]
        )
        counts = boxes.count_per_image()[images]
        preceding_counts = sum(map(len, parts)) + np.cumsum(counts) - counts
        is_searched[images[preceding_counts < size]] = True
        parts.append(boxes[is_searched[boxes.image_index]])
        if sum(map(len, parts)) >= size:
            break
    return Boxes.concatenate_parts(parts), is_searched


def _select_class_objects(
    ranker: ProposalRanker, rows: IntArray, target_classes: frozenset[str] | None, min_probability: float
) -> Boxes:
    """Return the likely objects that may belong to `target_classes` (None for all), labeled with the nearest class."""
    boxes, classes, similarities = ranker.select_likely_objects(rows, min_probability)
    if not len(classes):
        raise InsufficientDataError(
            "No proposal overlaps an accepted box, so the classes have no embeddings.", hint="Accept more boxes."
        )
    boxes = replace(boxes, label=classes[similarities.argmax(axis=1)])
    if target_classes is None:
        return boxes
    target_similarities = similarities[:, is_in_classes(classes, target_classes)].max(axis=1, initial=-1)
    return boxes[
        (target_similarities > MIN_CLASS_SIMILARITY - _CLASS_SIMILARITY_TOLERANCE)
        & (target_similarities >= similarities.max(axis=1) - _CLASS_SIMILARITY_TOLERANCE)
    ]
