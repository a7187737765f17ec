"""Export of the boxes that a filter keeps: in their input format, or for a detector's evaluation script."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import SPLITS, enumerate_classes, is_in_classes, is_number, normalize_class_name
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.geometry import find_best_overlap, to_xywh
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.io import files, table
from fiftyone_dualmem.io.codecs import coco, voc_lines
from fiftyone_dualmem.io.ingest.alignment import MatchedBoxes

FORMATS = {"coco": "results.json", "voc": "voc"}
"""The default output name of each evaluation format."""
_COCO_CLASS_COUNT = 80  # open-world evaluators expect the unknown class after COCO's classes


def require_format(format: str) -> None:
    if format not in FORMATS:
        raise InvalidArgumentError(f"There is no export format {format!r}.", hint=f"Choose {' or '.join(FORMATS)}.")


def is_kept(filter_results: Boxes) -> BoolArray:
    """Return a mask of the boxes that are not suppressed, or that a reviewer accepted."""
    return ~filter_results.get_flag("suppressed") | get_verdict_mask(filter_results.attrs["verdict"], "is_novel")


@dataclass(frozen=True)
class ClassIds:
    """The class names and ids of a run."""

    input_mappings: Sequence[
        Mapping[str, str]
    ]  # class id -> name, from the predictions file and then from the annotations
    split: str | None
    known_classes: Sequence[str]
    unknown_label: str

    @property
    def default_mapping(self) -> dict[str, str]:
        """Class ids that do not depend on the detections. Empty if an input provided ids."""
        order = SPLITS.get(self.split or "", self.known_classes)
        if not order or any(is_number(key) for names in self.input_mappings for key in names):
            return {}
        return {**enumerate_classes(order, 1), str(max(len(order), _COCO_CLASS_COUNT) + 1): self.unknown_label}

    def assign_ids(self, labels: set[str]) -> dict[str, int]:
        return coco.assign_class_ids(labels, *self.input_mappings, self.default_mapping)


def write_results(path: Path, boxes: Boxes, coco_ids: Array, classes: ClassIds) -> list[str]:
    """Write a COCO results list that can be imported again without annotations. Return notes for the user."""
    extra_columns = {"file_name": boxes.images.distinct_name[boxes.image_index], "category_name": boxes.label}
    is_unknown = is_in_classes(boxes.label, [classes.unknown_label])
    if is_unknown.any() and np.array_equal(boxes.attrs["objectness"][is_unknown], boxes.confidence[is_unknown]):
        extra_columns["complete_scores"] = boxes.attrs["objectness"]
    image_ids = coco.assign_image_ids(boxes.images, coco_ids)
    files.write_file(
        path, json.dumps(coco.make_records(boxes, image_ids, classes.assign_ids(set(boxes.label)), **extra_columns))
    )
    if not (default_ids := list(classes.default_mapping)):
        return []
    return [
        f"No input had class ids, so the known classes are 1 to {len(default_ids) - 1} in the order of "
        f"{classes.split or 'the alphabet'}, and {classes.unknown_label!r} is {default_ids[-1]}."
    ]


def write_voc_lines(output_directory: Path, boxes: Boxes, labels: set[str], classes: ClassIds) -> None:
    """Write one file for each label and each class of the benchmark split, in the split's spelling."""
    images = boxes.images
    stems = images.stem if len(set(images.stem)) == len(images) else images.distinct_name
    split_spellings = {normalize_class_name(name): name for name in SPLITS.get(classes.split or "", ())}
    names = {*labels, *classes.input_mappings[0].values(), classes.unknown_label, *split_spellings.values()}
    spelling = {name: split_spellings.get(normalize_class_name(name), name) for name in names}
    voc_lines.write_boxes(
        output_directory,
        replace(boxes, label=to_object_array(map(spelling.get, boxes.label))),
        stems,
        spelling.values(),
    )


def write_decisions(
    output_directory: Path,
    matched: MatchedBoxes,
    label_ids: Array,
    filter_results: Boxes,
    coco_ids: Array,
    classes: ClassIds,
) -> None:
    """Write boxes.csv, kept.json and objects.json, in the order of the predictions file.

    An unknown box without an image is kept, but has no object probability, and is omitted from objects.json.
    `label_ids` identify the file's boxes in `filter_results`, and `coco_ids` belong to the available images.
    """
    source = matched.source
    rows = {label_id: row for row, label_id in enumerate(filter_results.attrs["id"])}
    result_indices = np.array([rows.get(label_id, -1) for label_id in label_ids], dtype=np.int64)

    def to_file_order(values: Array, fill_value: object = None) -> Array:
        return np.append(values.astype(object), np.array([fill_value], dtype=object))[result_indices]

    source_boxes = replace(
        source.boxes, label=to_object_array(source.categories.get(key, key) for key in source.boxes.label)
    )
    is_distinct = ~matched.dropped_duplicates
    source_names = np.where(source_boxes.images.path != "", source_boxes.images.path, source_boxes.images.id)
    names = np.where(matched.rows >= 0, matched.boxes.images.distinct_name[matched.rows], source_names)
    columns = {
        "id": source_boxes.attrs["source_id"],
        "image": names[source_boxes.image_index],
        **dict(zip("xywh", to_xywh(source_boxes.xyxy).round(6).T, strict=True)),
        "confidence": source_boxes.confidence,
        "tag": to_file_order(filter_results.attrs["tag"]),
        "score": to_file_order(filter_results.attrs["score"]),
        "suppressed": to_file_order(filter_results.get_flag("suppressed"), False),
    }
    is_listed = is_in_classes(source_boxes.label, [classes.unknown_label]) & is_distinct
    table.write_table(
        output_directory / "boxes.csv", {name: values[is_listed].tolist() for name, values in columns.items()}
    )

    def write_selection(name: str, box_mask: BoolArray, scores: FloatArray | None = None) -> None:
        if source.entries is not None:
            coco.write_subset(
                source.path,
                source.entries[box_mask],
                output_directory / name,
                None if scores is None else scores[box_mask],
            )
            return
        boxes = (
            source_boxes
            if scores is None
            else replace(source_boxes, confidence=np.where(np.isnan(scores), source_boxes.confidence, scores))
        )
        has_coordinates = np.isfinite(source_boxes.xyxy).all(axis=1)
        _write_dataset(output_directory / name, boxes[box_mask & has_coordinates], matched, coco_ids, classes)

    write_selection("kept.json", is_distinct & to_file_order(is_kept(filter_results), True).astype(bool))
    probabilities = np.where(
        is_listed, to_file_order(_compute_object_probabilities(filter_results), 0).astype(float), np.nan
    )
    write_selection("objects.json", is_distinct & (probabilities != 0), probabilities)


def _compute_object_probabilities(filter_results: Boxes) -> FloatArray:
    """Return each box's object probability, or 0. An accepted box supersedes the other boxes on its object."""
    is_accepted = get_verdict_mask(filter_results.attrs["verdict"], "is_novel")
    accepted = filter_results[is_accepted]
    is_decided = filter_results.get_flag("verdict") | (
        find_best_overlap(filter_results.xyxy, filter_results.image_index, accepted.xyxy, accepted.image_index)[0]
        >= MATCH_IOU
    )
    return np.where(is_decided, is_accepted, filter_results.attrs["object"].round(5))


def _write_dataset(path: Path, boxes: Boxes, matched: MatchedBoxes, coco_ids: Array, classes: ClassIds) -> None:
    """Write a COCO dataset file, with image paths relative to the images' common directory."""
    available_images = matched.boxes.images
    is_matched = matched.rows >= 0
    names = available_images.relative_path[matched.rows]
    source_names = np.where(boxes.images.path != "", boxes.images.path, boxes.images.id)
    images = replace(boxes.images, path=np.where(is_matched, names, source_names))
    image_ids = coco.assign_image_ids(images, np.where(is_matched, coco_ids[matched.rows], np.array(None)))
    class_ids = classes.assign_ids({*boxes.label, *classes.input_mappings[0].values()})
    coco.write_dataset(path, replace(boxes, images=images), class_ids, image_ids)
