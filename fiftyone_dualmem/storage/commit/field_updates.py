"""Validation and writing of a `Merge`. Each image's list of boxes is replaced in one update."""

from dataclasses import replace
from typing import Any

import bson
import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import Array, group_indices_by_key, pause_garbage_collection, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import ConflictError
from fiftyone_dualmem.storage import attributes, guards, runs
from fiftyone_dualmem.storage.attributes import LOG, SUPERSEDED
from fiftyone_dualmem.storage.boxes import Update, fill_unselected_with_none
from fiftyone_dualmem.storage.commit import checksums
from fiftyone_dualmem.storage.commit.merge import Merge
from fiftyone_dualmem.storage.updates import build_merge_expression, update_images, write_attrs

_NO_ROWS = np.empty(0, dtype=int)


def check_merge(dataset: fo.Dataset, merge: Merge) -> None:
    if not merge.changed.any():
        return
    parent = f"{merge.field}.detections"
    attribute_names = ("label", "bounding_box", "confidence", *merge.boxes.attrs)
    patches = () if merge.content_patches is None else merge.content_patches
    attribute_names += tuple(set().union(*filter(None, patches)))
    content_bytes = np.zeros(len(merge.boxes.images), dtype=np.int64)
    if len(patches):
        np.add.at(
            content_bytes, merge.boxes.image_index, [len(bson.encode(patch)) if patch else 0 for patch in patches]
        )
    guards.require_editable(dataset, (f"{parent}.{name}" for name in attribute_names))
    if isinstance(dataset.get_field(f"{parent}.source_id"), fo.IntField) and not _has_integer_ids(merge.boxes):
        raise ConflictError(
            f"The boxes in {merge.field!r} have integer source ids, and the new boxes have string ids.",
            hint="Use another field.",
        )
    guards.check_document_size(
        dataset, merge.field, merge.boxes, merge.dimensions, are_new=True, content_bytes=content_bytes
    )


@pause_garbage_collection()
def write_merge(dataset: fo.Dataset, merge: Merge, sample_ids: Array) -> None:
    field = merge.field
    if not dataset.has_sample_field(field):
        dataset.add_sample_field(field, fo.EmbeddedDocumentField, embedded_doc_type=fo.Detections)
    if not merge.changed.any():
        return
    _mark_superseded(dataset, merge)
    boxes = _declare_box_attributes(dataset, field, merge.boxes)
    has_superseded = dataset.has_sample_field(f"{field}.detections.{SUPERSEDED}")
    cleared_flag = {SUPERSEDED: None} if has_superseded else {}
    rows_by_image = dict(group_indices_by_key(boxes.image_index))
    removed_rows_by_image = dict(group_indices_by_key(merge.removed.image_index))
    exists = np.not_equal(merge.ids, np.array(None))

    def build_update(image_index: int) -> Update:
        query = {"_id": sample_ids[image_index]}
        if merge.emptied is not None and merge.emptied[image_index]:
            return query, {field: None}
        rows = rows_by_image.get(image_index, _NO_ROWS)
        rows = rows[exists[rows]]
        documents = _build_documents(boxes[rows], merge.ids[rows])
        entries = [
            (document if is_written else {"_id": document["_id"]}) | cleared_flag
            for document, is_written in zip(documents, merge.is_written[rows], strict=True)
        ]
        if merge.content_patches is not None:
            patches = merge.content_patches[rows]
            entries = [entry | patch if patch else entry for entry, patch in zip(entries, patches, strict=True)]
        removed_ids = merge.removed.attrs["id"][removed_rows_by_image.get(image_index, _NO_ROWS)].tolist()
        parts = {
            "detections": _build_detections_expression(field, entries, removed_ids),
            checksums.NAME: merge.checksums[image_index],
        }
        return query, {field: {"$mergeObjects": [{"_cls": "Detections"}, f"${field}", parts]}}

    update_images(dataset, map(build_update, np.flatnonzero(merge.changed).tolist()))


def _build_detections_expression(
    field: str, entries: list[dict[str, Any]], removed_ids: list[ObjectId]
) -> dict[str, Any]:
    """Return the expression for `entries`, each merged over its stored box, followed by the retained stored boxes."""
    stored = {"$ifNull": [f"${field}.detections", []]}
    stored_ids = {"$ifNull": [f"${field}.detections._id", []]}
    merged = build_merge_expression({"$literal": entries}, stored_ids, stored, others_win=False)
    # An entry without coordinates refers to a box that was deleted concurrently.
    merged = {"$filter": {"input": merged, "cond": {"$isArray": "$$this.bounding_box"}}}
    merged = {
        "$map": {"input": merged, "in": {"$mergeObjects": [{"attributes": {"$literal": {}}, "tags": []}, "$$this"]}}
    }
    is_other = {"$not": {"$in": ["$$this._id", [entry["_id"] for entry in entries]]}}
    # A box that was reviewed concurrently is not removed.
    is_retained = {"$or": [{"$not": {"$in": ["$$this._id", removed_ids]}}, {"$isArray": f"$$this.{LOG}"}]}
    return {"$concatArrays": [merged, {"$filter": {"input": stored, "cond": {"$and": [is_other, is_retained]}}}]}


def _mark_superseded(dataset: fo.Dataset, merge: Merge) -> None:
    """Flag the superseded boxes, and clear every run's attributes on them."""
    if not len(merge.superseded):
        return
    parent = f"{merge.field}.detections"
    columns = {SUPERSEDED: np.ones(len(merge.superseded), dtype=bool)}
    for key in runs.list_run_keys(dataset):
        for name, attribute in attributes.get_run_attributes(key).items():
            if attributes.is_declared_by_plugin(dataset, f"{parent}.{name}", attribute):
                columns |= dict.fromkeys((name, *attribute.hidden), np.full(len(merge.superseded), None))
    attributes.declare_attributes(dataset, parent, {SUPERSEDED: attributes.IMPORTED[SUPERSEDED]})
    write_attrs(dataset, merge.field, merge.superseded, columns)


def _has_integer_ids(boxes: Boxes) -> bool:
    return all(type(value) is int for value in boxes.attrs["source_id"])


def _declare_box_attributes(dataset: fo.Dataset, field: str, boxes: Boxes) -> Boxes:
    """Declare the boxes' attributes, and return the boxes with `source_id` converted to the field's type."""
    declarations = {name: attributes.IMPORTED[name] for name in boxes.attrs}
    if not _has_integer_ids(boxes):
        declarations["source_id"] = replace(declarations["source_id"], field_type=fo.StringField)
    attributes.declare_attributes(dataset, f"{field}.detections", declarations)
    if isinstance(dataset.get_field(f"{field}.detections.source_id"), fo.StringField):
        return boxes.with_attrs(source_id=to_object_array(map(str, boxes.attrs["source_id"])))
    return boxes


def _build_documents(boxes: Boxes, ids: Array) -> list[dict[str, Any]]:
    """Return the boxes as FiftyOne `Detection` documents."""
    columns = {
        "_id": ids.tolist(),
        "label": boxes.label.tolist(),
        "bounding_box": checksums.to_stored_boxes(boxes).tolist(),
        "confidence": fill_unselected_with_none(boxes.confidence, ~np.isnan(boxes.confidence)).tolist(),
        **{name: column.tolist() for name, column in boxes.attrs.items()},
    }
    rows = zip(*columns.values(), strict=True)
    return [{"_cls": "Detection", **dict(zip(columns, row, strict=True))} for row in rows]
