"""The low-level database updates of `commit` and `EmbeddingStore`. Callers do the validation.

FiftyOne's API builds an object and sends an update for each box. This module sends one update per image, which
matches boxes by id inside the database: values cannot be misaligned, and all other attributes are unchanged.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from itertools import islice
from typing import Any

import fiftyone as fo
from pymongo import UpdateMany, UpdateOne

from fiftyone_dualmem.core.arrays import Array, group_indices_by_key, iterate_chunks, pause_garbage_collection
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.threads import map_threaded
from fiftyone_dualmem.storage.boxes import CONNECTIONS, Update

_BATCH_SIZE = 100


def build_merge_expression(boxes: object, ids: object, others: object, others_win: bool) -> dict[str, Any]:
    """Return the expression that merges each of `boxes` with the entry of `others` at the index of its id in `ids`.

    The first three arguments are aggregation expressions. With `others_win`, values in `others` take precedence.
    """
    other = {"$cond": [{"$gte": ["$$at", 0]}, {"$arrayElemAt": [others, "$$at"]}, {}]}
    merged = {"$mergeObjects": ["$$this", other] if others_win else [other, "$$this"]}
    variables = {"at": {"$indexOfArray": [ids, "$$this._id"]}}
    return {"$map": {"input": boxes, "in": {"$let": {"vars": variables, "in": merged}}}}


def update_images(dataset: fo.Dataset, updates: Iterable[Update]) -> None:
    """Apply the updates in unspecified order. Each is atomic."""

    def send_batch(batch: list[Update]) -> None:
        operations = [UpdateOne(query, [{"$set": values | _build_timestamp_update()}]) for query, values in batch]
        dataset._bulk_write(operations, ids=[query["_id"] for query, _ in batch])

    updates = iter(updates)
    batches = iter(lambda: list(islice(updates, _BATCH_SIZE)), [])
    list(map_threaded(send_batch, batches, CONNECTIONS))


@pause_garbage_collection()
def write_attrs(dataset: fo.Dataset, field: str, boxes: Boxes, columns: Mapping[str, Array]) -> None:
    """Set attributes on boxes. A box that was deleted concurrently is skipped."""
    path = f"{field}.detections"

    def build_update(image_index: int, rows: Array) -> Update:
        values = zip(*(column[rows].tolist() for column in columns.values()), strict=True)
        patches = {"$literal": [dict(zip(columns, row, strict=True)) for row in values]}
        merged = build_merge_expression(
            f"${path}", {"$literal": boxes.attrs["id"][rows].tolist()}, patches, others_win=True
        )
        return {"_id": boxes.images.id[image_index], path: {"$type": "array"}}, {path: merged}

    update_images(
        dataset, (build_update(image_index, rows) for image_index, rows in group_indices_by_key(boxes.image_index))
    )


def set_tag(dataset: fo.Dataset, tag: str, tagged_ids: Array, untagged_ids: Array) -> None:
    """Add `tag` to `tagged_ids` and remove it from `untagged_ids`. Only the samples that change are modified."""
    for ids, condition, operator in ((tagged_ids, {"$ne": tag}, "$push"), (untagged_ids, tag, "$pull")):
        for batch in iterate_chunks(ids):  # a MongoDB command is limited to 16 MB
            query = {"_id": {"$in": list(batch)}, "tags": condition}
            dataset._bulk_write(
                [UpdateMany(query, {operator: {"tags": tag}, "$set": _build_timestamp_update()})], ids=list(batch)
            )


def copy_attrs(dataset: fo.Dataset, field: str, names: Mapping[str, str]) -> None:
    """Copy attributes (old name -> new name) on every box that has them."""
    path = f"{field}.detections"
    copies = {new_name: f"$$this.{old_name}" for old_name, new_name in names.items()}
    merged = {"$map": {"input": f"${path}", "in": {"$mergeObjects": ["$$this", copies]}}}
    dataset._bulk_write([UpdateMany({path: {"$type": "array"}}, [{"$set": {path: merged}}])])


def drop_attrs(dataset: fo.Dataset, field: str, names: Iterable[str]) -> None:
    if not (paths := [f"{field}.detections.{name}" for name in names]):
        return
    query = {"$or": [{path: {"$exists": True}} for path in paths]}
    dataset._bulk_write([UpdateMany(query, [{"$unset": paths}, {"$set": _build_timestamp_update()}])])
    dataset.remove_dynamic_sample_fields([path for path in paths if dataset.has_sample_field(path)])


def _build_timestamp_update() -> dict[str, datetime]:
    return {"last_modified_at": datetime.now(timezone.utc)}
