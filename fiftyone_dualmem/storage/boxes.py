"""Bulk reads of boxes and their attributes."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, pause_garbage_collection, to_object_array
from fiftyone_dualmem.core.box_formats import enclose_rotated_boxes
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import DualMemError, InvalidArgumentError
from fiftyone_dualmem.core.geometry import to_xywh, to_xyxy
from fiftyone_dualmem.core.threads import map_threaded
from fiftyone_dualmem.storage import review_log
from fiftyone_dualmem.storage.selection import SampleSelection, require_field, require_unedited

Update = tuple[dict[str, Any], dict[str, Any]]
"""A query with a sample's `_id`, and the expressions to set on that sample."""
CONNECTIONS = 3
"""Number of concurrent reads or writes. MongoDB uses one core for each, while Python processes the results."""
_BATCH_SIZE = 250  # images
_FALLBACK_IMAGE_SIZE = 1000.0  # pixels, for an unreadable image without metadata. IoU does not depend on it
PIXEL_DECIMALS = 6  # removes the rounding error of the conversion from normalized coordinates
_DEGREES = {"$ifNull": ["$$this.rotation", "$$this.attributes.rotation.value"]}
# The box of a mask is already axis-aligned, and a 3D label's `rotation` is a list.
_IS_ROTATED = {"$and": [_DEGREES, {"$isNumber": _DEGREES}, {"$not": {"$or": ["$$this.mask", "$$this.mask_path"]}}]}
_ROTATED_BOX = {"$cond": [_IS_ROTATED, {"box": "$$this.bounding_box", "degrees": _DEGREES}, "$$this.bounding_box"]}


def read_columns(
    dataset: fo.Dataset, field: str, ids: Array, columns: Mapping[str, Any]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield, for each image that has `field`, its index in `ids` and one list per column with one entry per box.

    A column is an attribute name, or an aggregation expression of the box `$$this`. Reviewed boxes that were deleted
    from the field are included from the review log.
    """
    boxes = f"${field}.detections"
    projection = {
        name: {"$map": {"input": boxes, "in": f"$$this.{value}" if isinstance(value, str) else value}}
        for name, value in columns.items()
    }
    index_by_id = {sample_id: index for index, sample_id in enumerate(ids)}

    def query_batch(start: int) -> Iterator[dict[str, Any]]:
        batch = list(ids[start : start + _BATCH_SIZE])
        pipeline = [
            {"$match": {"_id": {"$in": batch}}},
            {"$sort": {"_id": 1}},
            *review_log.build_repair_stages(field, review_log.read_repairs(dataset, field, batch)),
            {"$match": {f"{field}.detections": {"$type": "array"}}},
            {"$project": projection},
        ]
        return dataset._sample_collection.aggregate(pipeline, batchSize=_BATCH_SIZE + 1)  # up to 16 MB at once

    for cursor in map_threaded(query_batch, range(0, len(ids), _BATCH_SIZE), CONNECTIONS):
        for document in cursor:
            yield index_by_id[document["_id"]], document


@pause_garbage_collection()
def read_boxes(
    selection: SampleSelection, field: str, attrs: Mapping[str, Any] | None = None, with_normalized_boxes: bool = False
) -> tuple[Boxes, BoolArray]:
    """Return all boxes of `field` on the selected images, ignoring label filters, and which images have the field set.

    `with_normalized_boxes` adds the column `shares`: each `bounding_box` exactly as stored. A box with a `rotation`, in
    degrees about its center, becomes its axis-aligned enclosing box, unless `attrs` includes `rotation`.
    """
    require_field(selection.dataset, field)
    require_unedited(selection.samples, field)
    expressions = {"id": "_id", **(attrs or {}), "label": "label", "confidence": "confidence", "box": "bounding_box"}
    if "rotation" not in expressions:
        expressions["box"] = _ROTATED_BOX
    degrees_by_row: dict[int, float] = {}
    values_by_name: dict[str, list[Any]] = {name: [] for name in expressions if name != "box"}
    interned_labels: dict[str | None, str] = {}  # interns the labels, which saves memory
    coordinates = array("d")
    has_field = np.zeros(len(selection.images), dtype=bool)
    image_indices: list[int] = []
    for image_index, document in read_columns(selection.dataset, field, selection.images.id, expressions):
        has_field[image_index] = True
        image_indices += [image_index] * len(document["id"])
        document["label"] = [interned_labels.setdefault(label, label or "") for label in document["label"]]
        for box in document["box"]:
            if type(box) is dict:
                degrees_by_row[len(coordinates) // 4] = box["degrees"]
                box = box.get("box")
            coordinates.extend(box if box and len(box) == 4 and None not in box else [np.nan] * 4)
        for name, values in values_by_name.items():
            values += document[name]

    images = replace(selection.images, size=np.nan_to_num(selection.images.size, nan=_FALLBACK_IMAGE_SIZE))
    box_image_indices = np.array(image_indices, dtype=np.int64)
    xywh = np.reshape(coordinates, (-1, 4))
    invalid_rows = np.flatnonzero(~np.isfinite(xywh).all(axis=1))
    if len(invalid_rows):
        path = images.path[box_image_indices[invalid_rows[0]]]
        label_id = values_by_name["id"][invalid_rows[0]]
        raise DualMemError(
            f"{path}: the box {label_id} in {field!r} has no valid bounding_box.",
            hint="Set it to [x, y, width, height] in normalized coordinates, or delete the box.",
        )
    xyxy = (to_xyxy(xywh) * np.tile(images.size[box_image_indices], 2)).round(PIXEL_DECIMALS)
    if rotated_rows := list(degrees_by_row):
        degrees = np.nan_to_num(np.array(list(degrees_by_row.values()), float), posinf=0, neginf=0)
        xyxy[rotated_rows] = enclose_rotated_boxes(xyxy[rotated_rows], degrees).round(PIXEL_DECIMALS)
    labels = to_object_array(values_by_name.pop("label"))
    confidence = np.array(values_by_name.pop("confidence"), float)
    columns = {name: to_object_array(values) for name, values in values_by_name.items()}
    if with_normalized_boxes:
        columns["shares"] = xywh
    return Boxes(images, box_image_indices, xyxy, labels, confidence, columns), has_field


def read_image_attribute(selection: SampleSelection, field: str, name: str) -> Array:
    """Return each image's value of `<field>.<name>`, or None."""
    path = f"{field}.{name}"
    documents = selection.dataset._sample_collection.find({**selection.query, path: {"$ne": None}}, [path])
    values = {document["_id"]: document[field][name] for document in documents}
    if name in review_log.MARKS:
        repairs = review_log.read_repairs(selection.dataset, field, list(selection.images.id))
        values |= {log.sample_id: log.values[name] for log in repairs}
    return to_object_array(map(values.get, selection.images.id))


def find_images_with_attribute(dataset: fo.Dataset, field: str, attribute_name: str) -> list[ObjectId]:
    """Return the ids of the samples with a box that has the attribute, including a box that only the review log has."""
    query = {f"{field}.detections": {"$elemMatch": {attribute_name: {"$ne": None}}}}
    stored_ids = [document["_id"] for document in dataset._sample_collection.find(query, [])]
    restored_ids = [
        log.sample_id
        for log in review_log.read_repairs(dataset, field)
        if any(box.get(attribute_name) is not None for _, box in log.missing_boxes)
    ]
    return list(dict.fromkeys([*stored_ids, *restored_ids]))


def get_changed_mask(boxes: Boxes, columns: Mapping[str, Array]) -> BoolArray:
    """Return which boxes have a stored value that differs from `columns`."""
    return np.any([boxes.attrs[name] != column for name, column in columns.items()], axis=0)


def fill_unselected_with_none(values: Array, mask: BoolArray) -> Array:
    """Return `values` as an object array, with None where `mask` is false."""
    return np.where(mask, values.astype(object), np.array(None))


def find_sample_id(dataset: fo.Dataset, field: str, label_id: str) -> str:
    """Return the id of the sample that contains the box `label_id`."""
    query = {f"{field}.detections._id": ObjectId(label_id) if ObjectId.is_valid(label_id) else label_id}
    if (document := dataset._sample_collection.find_one(query, [])) is None:
        raise InvalidArgumentError(f"No box in {field!r} has the id {label_id}.")
    return str(document["_id"])


def count_true(dataset: fo.Dataset, field: str, attribute_name: str) -> int:
    """Return the number of boxes in `field` whose boolean attribute is true."""
    path = f"{field}.detections.{attribute_name}"
    return int(dataset.count_values(path).get(True, 0)) if dataset.has_sample_field(path) else 0


def to_stored_boxes(boxes: Boxes) -> FloatArray:
    """Return the normalized xywh coordinates that FiftyOne stores. (n, 4)."""
    return to_xywh(boxes.xyxy) / boxes.scale
