"""The boxes that `promote` copies into its field, and the check that those copies are current."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, FlagColumn
from fiftyone_dualmem.core.classes import find_class_indices, normalize_class_name, respell_labels
from fiftyone_dualmem.core.errors import StaleResultError, format_count, format_names
from fiftyone_dualmem.core.geometry import compute_area, compute_iou, iterate_index_pairs
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.review.api.state import get_finished_mask, get_started_mask
from fiftyone_dualmem.storage.boxes import read_boxes, read_image_attribute
from fiftyone_dualmem.storage.commit.checksums import WriteChecksums, find_changed_images, read_checksums
from fiftyone_dualmem.storage.migrations import compute_v1_decision_hashes
from fiftyone_dualmem.storage.predictions import apply_refined_boxes
from fiftyone_dualmem.storage.promoted import Promotion, list_promoted_fields
from fiftyone_dualmem.training_data.api.pseudo_labels import select_unreviewed_detections

FLAGS: tuple[FlagColumn, ...] = ("iscrowd", "difficult")
_CROSS_CLASS_DUPLICATE_IOU = 0.7  # at which two boxes of different classes are on the same object


def read_promoted_labels(context: RunContext, field: str) -> tuple[Boxes, BoolArray]:
    """Return a promoted field's boxes and the mask of images that have the field. Both are empty before `promote`."""
    if not context.dataset.has_sample_field(field):
        return context.boxes[:0], np.zeros(len(context.scope.images), dtype=bool)
    return read_boxes(context.scope, field, {name: name for name in ("origin", *FLAGS)}, with_normalized_boxes=True)


def select_classified_boxes(context: RunContext, renames: dict[str, str]) -> Boxes:
    """Return the accepted boxes that have a class, labeled with that class."""
    reviewed = context.predictions.reviewed
    classified = reviewed[reviewed.get_flag("class") & get_verdict_mask(reviewed.attrs["verdict"], "is_exportable")]
    drawn_rows = np.flatnonzero(
        classified.get_flag("drawn")
    )  # the most recently drawn box of an object takes precedence
    classified = classified[
        np.append(
            drawn_rows[np.argsort(classified.attrs["at"][drawn_rows])[::-1]],
            np.flatnonzero(~classified.get_flag("drawn")),
        )
    ]
    names = (renames.get(normalize_class_name(name)) or " ".join(name.split()) for name in classified.attrs["class"])
    return replace(apply_refined_boxes(classified), label=to_object_array(names))


def collect_training_labels(context: RunContext, promotion: Promotion, drawn: Boxes) -> tuple[Boxes, BoolArray]:
    """Return the boxes to copy, each with its `origin`, and the mask of images that they cover."""
    is_reviewed = (
        get_started_mask(context) | get_finished_mask(context) | (context.predictions.reviewed.count_per_image() > 0)
    )
    pseudo_labels = select_unreviewed_detections(context)
    is_copied = context.labels.labeled | is_reviewed
    pseudo_labels = pseudo_labels[
        is_copied[pseudo_labels.image_index] & (pseudo_labels.confidence >= promotion.known_confidence)
    ]
    classified = select_classified_boxes(context, promotion.renames)
    classified = classified[
        np.isin(respell_labels(classified.label, list(promotion.class_ids)), promotion.trained_classes)
    ]
    merged = _merge_without_duplicates(
        {
            "ground_truth": context.truth.boxes,
            None: drawn,
            "review": classified[~classified.get_flag("model")],
            "model": classified[classified.get_flag("model")],
            "detector": pseudo_labels[np.argsort(-pseudo_labels.confidence, kind="stable")],
        }
    )
    merged = merged[merged.get_flag("origin")]
    # The labels of a previous round keep their origin, instead of becoming ground truth.
    if context.run.gt_field and context.run.gt_field in list_promoted_fields(context.dataset):
        previous_labels, _ = read_promoted_labels(context, context.run.gt_field)
        origins = dict(zip(map(str, previous_labels.attrs["id"]), previous_labels.attrs["origin"], strict=True))
        sources = zip(merged.attrs["source_id"], merged.attrs["origin"], strict=True)
        merged = merged.with_attrs(
            origin=to_object_array(origins.get(source, origin) or "review" for source, origin in sources)
        )
    respelled_labels = respell_labels(merged.label, list(promotion.class_ids))
    return replace(merged, label=respelled_labels), is_copied


def _merge_without_duplicates(parts: dict[str | None, Boxes]) -> Boxes:
    """Concatenate the boxes of each origin, without those that duplicate an earlier box. Ground truth is all kept."""
    box_sets = list(parts.values())
    origin = to_object_array(name for name, part in parts.items() for _ in range(len(part)))
    confidence = np.concatenate([part.confidence for part in box_sets])
    attrs = {"source_id": to_object_array(str(key) for part in box_sets for key in part.attrs["id"]), "origin": origin}
    attrs |= {flag: np.concatenate([part.get_flag(flag) for part in box_sets]).astype(int) for flag in FLAGS}
    boxes = Boxes(
        parts["review"].images,
        np.concatenate([part.image_index for part in box_sets]),
        np.concatenate([part.xyxy for part in box_sets]),
        np.concatenate([part.label for part in box_sets]),
        np.where(origin == "detector", confidence, np.nan),
        attrs,
    )
    is_kept = np.ones(len(boxes), dtype=bool)
    class_names = to_object_array(map(normalize_class_name, boxes.label))
    is_object = ~boxes.get_flag("iscrowd")
    added_rows = np.flatnonzero(np.isin(origin, ["review", "model", "detector"]))
    for added_indices, other_rows in iterate_index_pairs(boxes.image_index[added_rows], boxes.image_index):
        row = added_rows[added_indices]
        iou_thresholds = np.where(class_names[row] == class_names[other_rows], MATCH_IOU, _CROSS_CLASS_DUPLICATE_IOU)
        is_duplicate = (
            (compute_iou(boxes.xyxy[row], boxes.xyxy[other_rows]) >= iou_thresholds)
            & (other_rows < row)
            & is_object[other_rows]
        )
        is_kept[row[is_duplicate]] = False
    return boxes[is_kept]


def require_current(
    context: RunContext, field: str, promotion: Promotion, stored: Boxes, image_mask: BoolArray
) -> None:
    is_outdated = image_mask & _get_outdated_mask(context, field, promotion, stored)
    if is_outdated.any():
        raise StaleResultError(
            f"{field!r} is out of date: the review decisions or labels of {format_count(is_outdated.sum(), 'image')} "
            f"({format_names(context.scope.images.name[is_outdated], 3)}) have changed.",
            hint="Run `promote` again.",
        )


def select_class_labels(stored: Boxes, classes: Sequence[str]) -> Boxes:
    """Return the boxes of `classes`, clipped to their images, with the attribute `class_index`."""
    boxes = replace(stored, xyxy=stored.xyxy.clip(0, stored.scale))
    boxes = boxes[(find_class_indices(boxes.label, classes) >= 0) & (compute_area(boxes.xyxy) > 0)]
    class_indices = find_class_indices(boxes.label, classes)
    return replace(boxes, label=to_object_array(classes)[class_indices]).with_attrs(class_index=class_indices)


def _get_outdated_mask(context: RunContext, field: str, promotion: Promotion, stored: Boxes) -> BoolArray:
    """Return, per image, whether `promote` would now copy different boxes. Edits in `field` itself are ignored."""
    image_count = len(context.scope.images)
    expected_boxes, _ = collect_training_labels(context, promotion, stored[~stored.get_flag("origin")])
    written, stored_checksums = read_checksums(context.scope, field)
    has_checksum = stored_checksums.astype(bool)
    is_outdated = find_changed_images(WriteChecksums.from_boxes(expected_boxes), written, image_count) | ~has_checksum
    if has_checksum.all():
        return is_outdated
    truth_checksums = [
        WriteChecksums.from_boxes(boxes[boxes.attrs["origin"] == "ground_truth"]) for boxes in (expected_boxes, stored)
    ]
    is_as_promoted = has_v1_verdicts(context, field) & ~find_changed_images(
        truth_checksums[0], truth_checksums[1], image_count
    )
    return np.where(has_checksum, is_outdated, ~is_as_promoted)


def has_v1_verdicts(context: RunContext, field: str) -> BoolArray:
    """Return, per image, whether format version 1 promoted it, and its stored hash matches the current decisions."""
    hashes = compute_v1_decision_hashes(context.predictions.reviewed)
    return np.asarray(read_image_attribute(context.scope, field, "verdicts") == hashes)
