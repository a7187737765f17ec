"""Queries and updates for review decisions and groups. They belong to no run, so they survive refits and new queues.

Each change is appended to the `review_log` of the box and of its image in one atomic update, so concurrent reviewers
lose no data. `review_log.py` replicates the image's log, and restores boxes from it.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import fiftyone as fo
from bson import ObjectId

from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.storage.attributes import AS_PROPOSED, LOG, PROPOSAL
from fiftyone_dualmem.storage.boxes import Update
from fiftyone_dualmem.storage.review_log import FORMAT_VERSION, build_repair_stages, read_repairs
from fiftyone_dualmem.storage.review_log import Entry as Entry

Box = dict[str, Any]
"""A projection of a box document, with its `_id`, `sample_id` and `filepath`."""


@dataclass(frozen=True)
class LogUpdate:
    """An entry for a box's log, and the attributes that it sets."""

    box: Box
    entry: Entry
    values: Mapping[str, Any]
    is_new: bool = False  # whether the box must be inserted into the field
    is_removed: bool = False  # whether the entry undoes the action that inserted the box


def create_action(reviewer: str, action: str | None = None) -> Entry:
    now = datetime.now(timezone.utc).isoformat(timespec="microseconds")
    return {"version": FORMAT_VERSION, "action": action or uuid.uuid4().hex, "by": reviewer, "at": now}


def find_boxes(dataset: fo.Dataset, field: str, box_query: Mapping[str, Any], attrs: Sequence[str]) -> list[Box]:
    """Return the boxes that match a MongoDB query, including boxes and decisions that only the review log still has."""
    path = f"{field}.detections"
    box_stages = [
        {"$project": {"filepath": 1, **{f"{path}.{name}": 1 for name in {"_id", *attrs, *box_query}}}},
        {"$unwind": f"${path}"},
        {"$replaceWith": {"$mergeObjects": [f"${path}", {"sample_id": "$_id", "filepath": "$filepath"}]}},
        {"$match": dict(box_query)},
    ]
    samples = dataset._sample_collection
    repairs = read_repairs(dataset, field)
    intact_query = {path: {"$elemMatch": dict(box_query)}, "_id": {"$nin": [log.sample_id for log in repairs]}}
    boxes = list(samples.aggregate([{"$match": intact_query}, *box_stages]))
    for log in repairs:
        repair_stages = build_repair_stages(field, [log])
        boxes += samples.aggregate([{"$match": {"_id": log.sample_id}}, *repair_stages, *box_stages])
    return boxes


def find_logged_boxes(dataset: fo.Dataset, field: str, attrs: Sequence[str]) -> list[Box]:
    """Return all boxes that have a review log."""
    return find_boxes(dataset, field, {LOG: {"$type": "string"}}, attrs)


def has_deleted_samples(dataset: fo.Dataset) -> bool:
    dataset._doc.reload("last_deletion_at")
    return dataset.last_deletion_at is not None


def find_existing_images(dataset: fo.Dataset, ids: Sequence[ObjectId]) -> set[ObjectId]:
    return {document["_id"] for document in dataset._sample_collection.find({"_id": {"$in": list(ids)}}, [])}


def to_object_ids(label_ids: Sequence[ObjectId | str], of: str = "a box") -> list[ObjectId]:
    if invalid_ids := [label_id for label_id in label_ids if not ObjectId.is_valid(label_id)]:
        raise InvalidArgumentError(f"{invalid_ids[0]!r} is not the id of {of}.")
    return [ObjectId(label_id) for label_id in label_ids]


def create_box_document(label_id: ObjectId, label: str, bounding_box: Sequence[float]) -> Box:
    """Return the `Detection` document of a proposed or drawn box. `bounding_box` is normalized xywh."""
    box = {"_id": label_id, "_cls": "Detection", "attributes": {}, "tags": [], "label": label}
    return box | {"bounding_box": list(bounding_box), PROPOSAL: True}


def build_insert_update(field: str, sample_id: ObjectId, box: Box) -> Update:
    """Return the update that appends the document `box` to `field`, unless the image has a box with that id."""
    path = f"{field}.detections"
    boxes = {"$concatArrays": [{"$ifNull": [f"${path}", []]}, {"$literal": [box]}]}
    detections = {"$mergeObjects": [{"_cls": "Detections"}, f"${field}", {"detections": boxes}]}
    return {"_id": sample_id, f"{path}._id": {"$ne": box["_id"]}}, {field: detections}


def build_insert_updates(field: str, changes: Sequence[LogUpdate]) -> Iterator[Update]:
    """Yield the idempotent updates that insert the new boxes."""
    for change in changes:
        if change.is_new:
            box = create_box_document(change.box["_id"], change.box["label"], change.box["bounding_box"])
            box |= {name: change.box[name] for name in [AS_PROPOSED] if name in change.box}
            yield build_insert_update(field, change.box["sample_id"], box)


def build_removal_updates(field: str, changes: Sequence[LogUpdate]) -> Iterator[Update]:
    """Yield the updates that remove undone boxes, except those with a concurrent entry. The image's log is kept."""
    path = f"{field}.detections"
    for change in changes:
        if change.is_removed:
            is_unchanged = {"$eq": [{"$size": {"$ifNull": [f"$$this.{LOG}", []]}}, len(change.box[LOG]) + 1]}
            should_remove = {"$and": [{"$eq": ["$$this._id", change.box["_id"]]}, is_unchanged]}
            yield (
                {"_id": change.box["sample_id"]},
                {path: {"$filter": {"input": f"${path}", "cond": {"$not": should_remove}}}},
            )


def build_append_updates(field: str, changes: Sequence[LogUpdate]) -> Iterator[Update]:
    """Yield the updates that append the log entries and set their attributes."""
    branches = defaultdict(list)
    texts = defaultdict(list)
    for change in changes:
        label_id = change.box["_id"]
        sample_id = change.box["sample_id"]
        text = json.dumps({**change.entry, "box": str(label_id)})
        texts[sample_id].append(text)
        branches[sample_id].append(
            _build_box_branch(label_id, change.values, {LOG: _build_append_expression(f"$$this.{LOG}", [text])})
        )
    log = f"{field}.{LOG}"
    for sample_id, sample_branches in branches.items():
        query, values = _build_switch_update(field, sample_id, sample_branches)
        yield query, {**values, log: _build_append_expression(f"${log}", texts[sample_id])}


def _build_append_expression(log: str, texts: list[str]) -> dict[str, Any]:
    return {"$concatArrays": [{"$ifNull": [log, []]}, {"$literal": texts}]}


def _build_box_branch(label_id: ObjectId, values: Mapping[str, Any], expressions: Mapping[str, Any]) -> dict[str, Any]:
    merged = {"$mergeObjects": ["$$this", {"$literal": values}, expressions]}
    return {"case": {"$eq": ["$$this._id", label_id]}, "then": merged}


def _build_switch_update(field: str, sample_id: ObjectId, branches: list[dict[str, Any]]) -> Update:
    path = f"{field}.detections"
    boxes = {"$map": {"input": f"${path}", "in": {"$switch": {"branches": branches, "default": "$$this"}}}}
    return {"_id": sample_id, path: {"$type": "array"}}, {path: boxes}


def build_queue_query(field: str, rank_attribute: str) -> dict[str, Any]:
    """Return the indexed query for the images with a queued box."""
    return {f"{field}.detections.{rank_attribute}": {"$gte": 0}}


def find_queued_images(dataset: fo.Dataset, field: str, rank_attribute: str) -> list[ObjectId]:
    """Return the ids of the samples with a queued box, including a box that the next commit restores."""
    stored_ids = [
        document["_id"] for document in dataset._sample_collection.find(build_queue_query(field, rank_attribute), [])
    ]
    repairs = read_repairs(dataset, field)
    restored_ids = [log.sample_id for log in repairs for _, box in log.missing_boxes if box.get(rank_attribute)]
    return list(dict.fromkeys([*stored_ids, *restored_ids]))
