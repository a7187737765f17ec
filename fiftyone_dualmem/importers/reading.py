"""Reading and validation of a file's boxes, matched to a dataset's images, before they are merged into a field."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, format_count, format_names
from fiftyone_dualmem.core.label_content import CONTENT
from fiftyone_dualmem.io.codecs import memory
from fiftyone_dualmem.io.codecs.class_file import Classes
from fiftyone_dualmem.io.codecs.vectors import read_embeddings
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.ingest import readers
from fiftyone_dualmem.io.ingest.alignment import (
    ImportOptions,
    MatchedBoxes,
    align_boxes,
    resolve_ground_truth_classes,
    resolve_prediction_classes,
)
from fiftyone_dualmem.io.ingest.ground_truth import SWAPPED_INPUTS_HINT, has_confidences
from fiftyone_dualmem.io.ingest.matching import lookup_image_sizes
from fiftyone_dualmem.io.npz import MappedArray
from fiftyone_dualmem.io.source import ParsedAnnotations
from fiftyone_dualmem.storage import fields
from fiftyone_dualmem.storage.boxes import fill_unselected_with_none, read_boxes
from fiftyone_dualmem.storage.commit.merge import MergeKind
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection, list_detection_fields, list_sample_ids

Predictions = PathLike | Mapping[Any, Any] | Sequence[Any]
"""A file or directory; detections by image name; or the detections of each image, in the collection's order."""
Annotations = PathLike | Sequence[PathLike]


@dataclass(frozen=True, eq=False)
class FieldContent:
    """The boxes to merge into one field."""

    matched: MatchedBoxes
    field: str
    kind: MergeKind
    paths: list[str]  # the source files and directories
    boxes: Boxes  # with the attributes to store
    covered: BoolArray  # per image: whether the source defines its boxes
    omits_empty: bool = False  # whether the format omits images without boxes
    embeddings: tuple[FloatArray | MappedArray, IntArray] | None = None  # (m, d), and each box's row index in it
    may_be_predictions: bool = False  # whether these are labels with confidences


def read_annotations(
    annotations: Annotations,
    field: str,
    images: Images,
    coco_ids: Array,
    options: ImportOptions | None,
    keep_empty: bool,
    detector_classes: Classes | None = None,
) -> FieldContent:
    options = options or ImportOptions()
    paths = [annotations] if isinstance(annotations, str | os.PathLike) else annotations
    source = readers.read_truth(paths, options.format, options.image_list)
    matched = resolve_ground_truth_classes(
        align_boxes(source, images, coco_ids, options, is_truth=True), options, detector_classes
    )
    matched_boxes = matched.boxes
    stored_names = ("source_id", "difficult", "times_listed", CONTENT)
    attrs = {name: matched_boxes.attrs[name] for name in stored_names if name in matched_boxes.attrs}
    boxes = replace(matched_boxes, attrs={**attrs, "iscrowd": matched_boxes.get_flag("iscrowd").astype(int)})
    may_be_predictions = options.format is None and has_confidences(source)
    covered = _get_covered_mask(matched, keep_empty)
    return FieldContent(
        matched, field, MergeKind.LABELS, _resolve_paths(paths), boxes, covered, may_be_predictions=may_be_predictions
    )


def read_predictions(
    selection: SampleSelection,
    predictions: Predictions,
    field: str,
    gt_field: str,
    images: Images,
    coco_ids: Array,
    options: ImportOptions | None,
    annotations: FieldContent | None,
    likely_classes: Mapping[Any, str] | None,
) -> FieldContent:
    """Read predictions. Numeric classes are named from `annotations` of the same import, or else from `gt_field`."""
    options = options or ImportOptions()
    existing_fields = sorted(
        list_detection_fields(selection.dataset), key=lambda name: (name != gt_field, name != field)
    )
    class_names_by_origin = {}
    ground_truth_boxes = None
    if annotations:
        class_names_by_origin["the annotations' ids"] = dict(annotations.matched.source.categories)
        ground_truth_boxes = annotations.matched.boxes
    elif gt_field in existing_fields and gt_field != field:
        ground_truth_boxes = read_boxes(selection, gt_field)[0]
    class_names_by_origin |= {
        f"the ids of {name!r}": fields.read_categories(selection.dataset, name) for name in existing_fields
    }
    class_names_by_origin["the filter's ids"] = {str(key): name for key, name in (likely_classes or {}).items()}
    class_names_by_origin = {origin: names for origin, names in class_names_by_origin.items() if names}

    source = _parse_predictions(selection.samples, predictions, options.format, images, coco_ids)
    if annotations and annotations.may_be_predictions and len(source.boxes) and not has_confidences(source):
        labels = annotations.matched.source
        raise InvalidFileError(
            f"{labels.path} has confidences, and {source.path} has none.",
            hint=SWAPPED_INPUTS_HINT.format(labels.format),
        )
    matched = align_boxes(source, images, coco_ids, options, is_truth=False, truth=ground_truth_boxes)
    matched = resolve_prediction_classes(matched, options, class_names_by_origin, ground_truth_boxes)
    matched_boxes = matched.boxes
    attrs = {"source_id": matched_boxes.attrs["source_id"]}
    if "objectness" in matched_boxes.attrs:
        attrs["objectness"] = fill_unselected_with_none(
            matched_boxes.attrs["objectness"], np.isfinite(matched_boxes.attrs["objectness"])
        )
    paths = _resolve_paths([predictions]) if isinstance(predictions, str | os.PathLike) else []
    return FieldContent(
        matched,
        field,
        MergeKind.PREDICTIONS,
        paths,
        replace(matched_boxes, attrs=attrs),
        _get_covered_mask(matched, True),
        not matched.source.lists_images,
        _read_detector_embeddings(matched, options),
    )


def _read_detector_embeddings(
    matched: MatchedBoxes, options: ImportOptions
) -> tuple[FloatArray | MappedArray, IntArray] | None:
    matched_boxes = matched.boxes
    if options.detector_features is None:
        return (matched_boxes.attrs["query"], np.arange(len(matched_boxes))) if "query" in matched_boxes.attrs else None
    known_mask = ~is_in_classes(matched_boxes.label, [options.unknown_label])
    all_mask = np.ones(len(matched_boxes), dtype=bool)
    embeddings, rows = read_embeddings(
        options.detector_features, matched_boxes, all_mask, known_mask, matched.source.last_positional_id
    )
    if len(matched_boxes) and (rows < 0).all():
        source_ids = format_names(matched_boxes.attrs["source_id"], 3)
        raise InvalidFileError(
            f"{options.detector_features}: no value of 'ids' matches a box's source id ({source_ids})."
        )
    return embeddings, rows


def _resolve_paths(paths: Sequence[PathLike]) -> list[str]:
    return [str(Path(path).expanduser().resolve()) for path in paths]


def _parse_predictions(
    samples: SampleCollection, predictions: Predictions, format: str | None, images: Images, coco_ids: Array
) -> ParsedAnnotations:
    get_image_sizes = partial(lookup_image_sizes, images, coco_ids)
    if isinstance(predictions, str | os.PathLike):
        return readers.read_predictions(predictions, format, get_image_sizes)
    if not isinstance(predictions, Mapping):
        paths = dict(zip(images.id, images.path, strict=True))
        names = [paths[sample_id] for sample_id in list_sample_ids(samples)]
        if not isinstance(predictions, list | tuple) or len(predictions) != len(names):
            raise InvalidArgumentError(
                "The predictions must be a path, a mapping from image name to detections, or a list with one entry "
                f"for each of the {format_count(len(names), 'image')}.",
                hint="For example, pass {'photo.jpg': detections}.",
            )
        predictions = dict(zip(names, predictions, strict=True))
    return memory.read_boxes(predictions, get_image_sizes)


def _get_covered_mask(matched: MatchedBoxes, include_empty: bool) -> BoolArray:
    covered_mask = matched.boxes.count_per_image() > 0
    covered_mask[matched.rows[matched.rows >= 0]] |= include_empty
    return covered_mask
