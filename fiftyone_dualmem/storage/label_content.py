"""A label's content as attributes of a FiftyOne `Detection`.

A *content document* is a `Detection`'s stored attributes, without its class, its box and the attributes that steps
derive. Promotion copies it as it is. Import builds it from a `LabelContent`, and the export parses it back.
"""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any

import fiftyone as fo
import fiftyone.core.utils as fou
import numpy as np
from bson import ObjectId
from mongoengine import ValidationError

from fiftyone_dualmem.core import masks
from fiftyone_dualmem.core.arrays import Array, FloatArray, pause_garbage_collection, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.label_content import CONTENT, LabelContent, build_content_column, reset_rotation
from fiftyone_dualmem.storage.attributes import IMPORTED, LOG, REVIEW, RUN_COLUMNS
from fiftyone_dualmem.storage.boxes import read_columns, to_stored_boxes
from fiftyone_dualmem.storage.runs import list_run_keys

Document = dict[str, Any]
DOCUMENT = "content_document"
"""The column of `Boxes.attrs` with each box's content document, or None."""
HASHES = "dualmem_content_hashes"
"""JSON text with the hash of each content attribute that an import or a promotion last wrote on the box."""
CATEGORY_INFO = "dualmem_category_attributes"
"""In a field's `info`: JSON text with each class's COCO keys besides `id` and `name`."""
_POLYGONS = "dualmem_polygons"  # [x1, y1, x2, y2, ...] for each part, normalized
_KEYPOINTS = "dualmem_keypoints"  # [x, y] or [x, y, visibility] for each keypoint, normalized
_RLE = "dualmem_rle"  # JSON text of the imported RLE. `mask` has only its part inside the box
_NESTED_NAMES = "dualmem_nested_names"  # the attributes that the file had in CVAT's `attributes`
_ESCAPED = "dualmem_attributes"  # JSON text of the attributes whose name or value a `Detection` cannot store
_STORABLE_NAME = re.compile(r"(?!_|dualmem_)[^.$\0]+")


def get_derived_names(dataset: fo.Dataset) -> set[str]:
    """Return the attribute names that are not content: the box itself, and what steps and evaluations write."""
    names = {"_id", "_cls", "label", "bounding_box", "confidence", LOG, *IMPORTED, *REVIEW}
    names |= {f"{key}_{name}" for key in list_run_keys(dataset) for name in RUN_COLUMNS}
    return names | {key + suffix for key in dataset.list_evaluations() for suffix in ("", "_id", "_iou")}


@pause_garbage_collection()
def read_documents(dataset: fo.Dataset, field: str, sample_ids: Array) -> dict[ObjectId, Document]:
    """Return the nonempty content documents on these samples, with `HASHES`, by label id."""
    is_derived = {"$in": ["$$pair.k", {"$literal": sorted(get_derived_names(dataset))}]}
    is_empty = {"$in": ["$$pair.v", {"$literal": [None, [], {}]}]}
    condition = {"$not": {"$or": [is_derived, is_empty]}}
    pairs = {"$filter": {"input": {"$objectToArray": "$$this"}, "as": "pair", "cond": condition}}
    documents = {}
    for _, columns in read_columns(dataset, field, sample_ids, {"id": "_id", "content": {"$arrayToObject": pairs}}):
        for label_id, document in zip(columns["id"], columns["content"], strict=True):
            for embedding_name in [name for name in document if f"{name}_stamp" in document]:
                del document[embedding_name], document[f"{embedding_name}_stamp"]
            if document:
                documents[label_id] = document
    return documents


def attach_source_documents(dataset: fo.Dataset, source_field: str | None, copies: Boxes) -> Boxes:
    """Give each copy the content document of the label in `source_field` whose id is the copy's `source_id`."""
    if source_field is None:
        return copies
    sources = read_documents(dataset, source_field, copies.images.id[np.unique(copies.image_index)])
    documents = {str(label_id): _copy_document(document) for label_id, document in sources.items()}
    if not any(documents.values()):
        return copies
    return copies.with_attrs(
        **{DOCUMENT: to_object_array(documents.get(key) or None for key in copies.attrs["source_id"])}
    )


def _copy_document(document: Document) -> Document:
    """Return a copy without `HASHES`. A rotated source becomes its enclosing box, so the copy's `rotation` is 0."""
    copy = {name: value for name, value in document.items() if name != HASHES}
    legacy_attributes = copy.get("attributes", {})
    degrees = copy.get("rotation", legacy_attributes.get("rotation", {}).get("value"))
    if type(degrees) not in (int, float) or not np.isfinite(degrees) or "mask" in copy or "mask_path" in copy:
        return copy
    if degrees and "rotation" in legacy_attributes:
        copy["attributes"] = {name: value for name, value in legacy_attributes.items() if name != "rotation"}
    return dict(reset_rotation({name: value for name, value in copy.items() if value != {}}, degrees))


@pause_garbage_collection()
def serialize_contents(dataset: fo.Dataset, field: str, boxes: Boxes) -> Array:
    """Return the content document, or None, for each normalized content in the `CONTENT` column."""
    derived_names = get_derived_names(dataset)

    @cache
    def is_storable_name(name: str) -> bool:
        is_reserved = name in derived_names or (hasattr(fo.Detection, name) and name != "index")
        return not is_reserved and bool(_STORABLE_NAME.fullmatch(name))

    @cache
    def get_declared_field(name: str) -> fo.Field | None:
        return dataset.get_field(f"{field}.detections.{name}")

    def is_storable(name: str, value: object) -> bool:
        if not is_storable_name(name) or not _is_plain_value(value):
            return False
        # FiftyOne's `index` is an integer, and a stored `rotation` would be applied to the box.
        if (name == "index" and type(value) is not int) or (name == "rotation" and value != 0):
            return False
        if (declared_field := get_declared_field(name)) is not None:
            try:
                declared_field.validate(value)
            except (ValidationError, TypeError, ValueError):
                return False
        return True

    def serialize_content(content: LabelContent, bounding_box: FloatArray) -> Document:
        # A top-level attribute takes precedence over a nested one of the same name, which is then escaped.
        document = {name: value for name, value in content.attributes.items() if is_storable(name, value)}
        escaped = {"attributes": {name: value for name, value in content.attributes.items() if name not in document}}
        escaped["nested_attributes"] = {}
        for name, value in content.nested_attributes.items():
            if name not in document and is_storable(name, value):
                document[name] = value
                document.setdefault(_NESTED_NAMES, []).append(name)
            else:
                escaped["nested_attributes"][name] = value
        if any(escaped.values()):
            document[_ESCAPED] = json.dumps(escaped)
        return document | _serialize_geometry(content, bounding_box)

    return to_object_array(
        None if content is None else serialize_content(content, bounding_box)
        for content, bounding_box in zip(boxes.attrs[CONTENT], to_stored_boxes(boxes), strict=True)
    )


def _is_plain_value(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(not isinstance(item, list) and _is_plain_value(item) for item in value)
    if isinstance(value, str):
        return value.isprintable()
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)


def _serialize_geometry(content: LabelContent, bounding_box: FloatArray) -> Document:
    document: Document = {}
    if content.polygons:
        document[_POLYGONS] = [polygon.ravel().tolist() for polygon in content.polygons]
    if content.rle is not None:
        document[_RLE] = json.dumps(content.rle)
        document["mask"] = fou.serialize_numpy_array(masks.crop_rle(content.rle, bounding_box))
    if content.keypoints is not None:
        document[_KEYPOINTS] = content.keypoints.tolist()
    return document


def plan_category_info(dataset: fo.Dataset, field: str, category_attributes: Mapping[str, Any]) -> dict[str, str]:
    """Return the entry of the field's `info` that adds these classes' attributes to the stored ones."""
    if not category_attributes:
        return {}
    declared_field = dataset.get_field(field)
    stored_text = (declared_field.info or {}).get(CATEGORY_INFO, "{}") if declared_field else "{}"
    return {CATEGORY_INFO: json.dumps({**json.loads(stored_text), **category_attributes})}


def attach_contents(boxes: Boxes, documents: Mapping[ObjectId, Document]) -> Boxes:
    """Add the `CONTENT` column from `documents`. `boxes` must have been read with `with_normalized_boxes`."""
    is_difficult = boxes.get_flag("difficult")

    def parse_row(row: int) -> LabelContent | None:
        document = _copy_document(documents.get(boxes.attrs["id"][row], {}))
        if is_difficult[row]:
            document["difficult"] = 1
        if not document:
            return None
        return _parse_document(document, boxes.attrs["shares"][row], boxes.images.size[boxes.image_index[row]])

    return boxes.with_attrs(**build_content_column(map(parse_row, range(len(boxes)))))


def _parse_document(document: Document, bounding_box: FloatArray, image_size: FloatArray) -> LabelContent:
    """Parse and consume `document`. A `mask` added or edited in the dataset replaces the imported segmentation."""
    polygons = tuple(np.array(polygon, float).reshape(-1, 2) for polygon in document.pop(_POLYGONS, ()))
    keypoints = np.array(document.pop(_KEYPOINTS), float) if _KEYPOINTS in document else None
    rle = json.loads(document.pop(_RLE, "null"))
    box_mask = _load_mask(document.pop("mask", None), document.pop("mask_path", None))
    if box_mask is None:
        rle = None
    elif rle is None or not np.array_equal(box_mask, masks.crop_rle(rle, bounding_box)):
        rle = masks.paste_mask(box_mask, bounding_box, int(image_size[0]), int(image_size[1]))
        polygons = ()
        document.pop("area", None)

    escaped = json.loads(document.pop(_ESCAPED, "{}"))
    nested = {name: attribute.get("value") for name, attribute in document.pop("attributes", {}).items()}
    nested |= {name: document.pop(name) for name in document.pop(_NESTED_NAMES, ()) if name in document}
    attributes = escaped.get("attributes", {}) | _convert_to_json(document)
    return LabelContent(
        polygons, rle, keypoints, attributes, escaped.get("nested_attributes", {}) | _convert_to_json(nested)
    )


def _load_mask(serialized_mask: bytes | None, mask_path: str | None) -> Array | None:
    if serialized_mask is not None:
        box_mask = fou.deserialize_numpy_array(serialized_mask)
    elif mask_path is not None:
        try:
            box_mask = fo.Detection(mask_path=mask_path).get_mask()
        except (OSError, ValueError) as error:
            raise InvalidFileError(
                f"Cannot read mask_path={mask_path!r} ({error}).", hint="Restore the file, or clear the attribute."
            ) from None
    else:
        return None
    return np.asarray(np.atleast_3d(box_mask).any(axis=2)) if box_mask.size else None


def _convert_to_json(value: Any) -> Any:
    """Convert what BSON holds and JSON does not: dates, ids, and the arrays that FiftyOne serializes to bytes."""
    if isinstance(value, Mapping):
        return {name: _convert_to_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_to_json, value))
    if isinstance(value, bytes):
        return fou.deserialize_numpy_array(value).tolist()
    if isinstance(value, datetime):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int | float) else str(value)
