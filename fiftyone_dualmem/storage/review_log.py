"""The review log of each image: its entries, a snapshot of each reviewed box, and its finished and confirmed status.

The log is the source of truth. The `review_*` attributes of a box repeat it, so that the App can filter on them.
It has two replicas, because neither location is sufficient alone:

- The journal is in the dataset's execution store, which no view's `save()` reaches. It is not cloned or exported.
- The embedded replica is beside the image's boxes. It follows a clone, an export, a copied sample and a renamed field.

Entries are append-only, so the log is the union of the replicas. Readers apply `read_repairs` in their query and write
nothing. Writers call `synchronize_logs`, which also migrates the logs of releases that stored no snapshots.
"""

import json
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from operator import itemgetter
from typing import Any

import bson
import fiftyone as fo
from bson import ObjectId
from fiftyone.core.odm import get_db_conn
from fiftyone.operators.store import ExecutionStore
from pymongo import UpdateOne

from fiftyone_dualmem.core.errors import UnsupportedVersionError
from fiftyone_dualmem.storage import attributes
from fiftyone_dualmem.storage.attributes import CONFIRMED, FINISHED, LOG, REVIEW, SNAPSHOTS

FORMAT_VERSION = 2  # of a log entry. It adds the verdict "bad box" and `model` to version 1
SNAPSHOT_VERSION = 1  # of the snapshots and of a journal record
MARKS = {**FINISHED, **CONFIRMED}
_BATCH_SIZE = 250  # images
_MAX_QUERY_KEYS = 10_000  # for more samples, reading the whole journal is cheaper than a query by key

Entry = dict[str, Any]
"""`action`, `box`, `by` and `at`; then `verdict` and `class`, or `set` and `was` with other attributes, or `undo`.

A decision imported from a hand-off has its source in `from`, and a pseudo-label has `model`.
The entry that inserted its box has `new`.
"""
Document = dict[str, Any]


def get_active_entries(log: Sequence[str] | None) -> list[Entry]:
    """Return the entries of `log` that were not undone, oldest first."""
    entries = [json.loads(text) for text in log or ()]
    if (version := max((entry["version"] for entry in entries), default=0)) > FORMAT_VERSION:
        raise UnsupportedVersionError(
            f"A review decision has format version {version}; this release reads {FORMAT_VERSION}.",
            hint="Upgrade fiftyone-dualmem.",
        )
    undone = {entry["undo"] for entry in entries if "undo" in entry}
    return [entry for entry in entries if "undo" not in entry and entry["action"] not in undone]


def get_verdict_attributes(entries: Sequence[Entry]) -> dict[str, Any]:
    """Return the `review_*` attribute values of the latest decision in `entries`, all None if there is none."""
    decisions = [entry for entry in entries if "verdict" in entry]
    if not decisions:
        return dict.fromkeys(REVIEW)
    latest = decisions[-1]
    values = latest["verdict"], latest["class"], latest["by"], datetime.fromisoformat(latest["at"]), latest.get("model")
    return dict(zip(REVIEW, values, strict=True))


@dataclass(frozen=True)
class ImageLog:
    """The union of one image's replicas, and its differences from the sample as it was read."""

    sample_id: ObjectId
    modified_at: datetime  # the sample's `last_modified_at`
    embedded_entries: list[str] | None  # as read
    values: Document  # the entries, the snapshots and the image status, by attribute name in the field
    stale_values: Document  # those of `values` that the embedded replica lacks
    stale_boxes: dict[ObjectId, Document]  # the review attributes of each box whose own log is incomplete
    missing_boxes: list[tuple[int, Document]]  # each with its former index in the field, in ascending order

    @property
    def needs_repair(self) -> bool:
        """Whether the sample is missing review data."""
        return bool(self.stale_boxes or self.missing_boxes or self.stale_values.keys() & MARKS.keys())

    def build_expression(self, field: str) -> Document:
        """Return the aggregation expression for the repaired value of `field`."""
        path = f"${field}.detections"
        patches = {"$literal": [*self.stale_boxes.values(), {}]}  # index -1 selects the empty patch
        patch = {"$arrayElemAt": [patches, {"$indexOfArray": [list(self.stale_boxes), "$$this._id"]}]}
        present_boxes = {"$map": {"input": {"$ifNull": [path, []]}, "in": {"$mergeObjects": ["$$this", patch]}}}
        missing_boxes = {"$literal": [{"index": index, "box": box} for index, box in self.missing_boxes]}
        head = {"$slice": ["$$value", "$$this.index"]}
        tail = {"$slice": ["$$value", "$$this.index", {"$add": [{"$size": "$$value"}, 1]}]}
        inserted = {"$concatArrays": [head, ["$$this.box"], tail]}
        insertion = {"$cond": [{"$in": ["$$this.box._id", "$$value._id"]}, "$$value", inserted]}
        boxes = {"detections": {"$reduce": {"input": missing_boxes, "initialValue": present_boxes, "in": insertion}}}
        return {"$mergeObjects": [{"_cls": "Detections"}, f"${field}", {"$literal": self.stale_values}, boxes]}


class _Journal:
    """One record for each reviewed image. `ExecutionStore` has no bulk calls, so this uses its collection."""

    def __init__(self, dataset: fo.Dataset, field: str) -> None:
        # `created_at` distinguishes a field from a deleted one of the same name, whose log must not be restored.
        created_at = dataset.get_field(field).created_at
        field_id = f"{field} {int(bson.DatetimeMS(created_at))}" if created_at else field
        self._store = {"store_name": f"fiftyone-dualmem-review {field_id}", "dataset_id": dataset._doc.id}
        self._collection = get_db_conn().execution_store

    def is_empty(self) -> bool:
        return self._collection.find_one(self._store, []) is None

    def _find_values(self, sample_ids: Sequence[ObjectId] | None, path: str) -> dict[ObjectId, Document]:
        keys = {} if sample_ids is None else {"key": {"$in": list(map(str, sample_ids))}}
        records = self._collection.find(self._store | keys, ["key", path])
        return {ObjectId(record["key"]): record["value"] for record in records}

    def read_timestamps(self, sample_ids: Sequence[ObjectId] | None) -> dict[ObjectId, datetime | None]:
        """Return the `last_modified_at` at which each sample last agreed with its record."""
        return {key: value["modified_at"] for key, value in self._find_values(sample_ids, "value.modified_at").items()}

    def read_records(self, sample_ids: Sequence[ObjectId]) -> dict[ObjectId, Document]:
        return self._find_values(sample_ids, "value")

    def write_records(self, logs: Sequence[ImageLog]) -> None:
        if self.is_empty():
            ExecutionStore.create(**self._store)  # creates the collection's indexes
        operations = []
        for log in logs:
            is_synchronized = not log.needs_repair and not log.stale_values
            values = {**log.values, "modified_at": log.modified_at if is_synchronized else None}
            update = {
                "$addToSet": {f"value.{LOG}": {"$each": values.pop(LOG)}},
                "$set": {f"value.{name}": value for name, value in values.items()},
                "$setOnInsert": {"policy": "persist", "expires_at": None, "created_at": datetime.now(timezone.utc)},
            }
            operations.append(UpdateOne(self._store | {"key": str(log.sample_id)}, update, upsert=True))
        self._collection.bulk_write(operations, ordered=False)


def has_log(dataset: fo.Dataset, field: str) -> bool:
    """Return whether `field` has ever had a review decision or a finished image. This reads only the schema."""
    indicator_attributes = {
        f"{field}.detections.review_verdict": REVIEW["review_verdict"],
        f"{field}.finished_at": FINISHED["finished_at"],
    }
    return any(
        attributes.is_declared_by_plugin(dataset, path, attribute) for path, attribute in indicator_attributes.items()
    )


def read_repairs(dataset: fo.Dataset, field: str, sample_ids: Sequence[ObjectId] | None = None) -> list[ImageLog]:
    """Return the logs of those of `sample_ids` (default: all reviewed images) that are missing review data."""
    if not has_log(dataset, field):
        return []
    return [log for batch in _read_changed_logs(dataset, field, sample_ids) for log in batch if log.needs_repair]


def build_repair_stages(field: str, repairs: Sequence[ImageLog]) -> list[Document]:
    """Return the aggregation stages that present the samples as `synchronize_logs` would leave them."""
    branches = [{"case": {"$eq": ["$_id", log.sample_id]}, "then": log.build_expression(field)} for log in repairs]
    return [{"$set": {field: {"$switch": {"branches": branches, "default": f"${field}"}}}}] if branches else []


def synchronize_logs(
    dataset: fo.Dataset, field: str, sample_ids: Sequence[ObjectId] | None = None, scan: bool = False
) -> None:
    """Restore missing review data, and update both replicas, on `sample_ids` (default: all reviewed images).

    `scan` also searches the dataset for logs that the journal lacks, such as those of samples from another dataset.
    """
    if not has_log(dataset, field):
        return
    journal = _Journal(dataset, field)
    if scan or journal.is_empty():
        sample_ids = list({*_scan_for_logs(dataset, field), *journal.read_timestamps(None)})
    for logs in _read_changed_logs(dataset, field, sample_ids):
        journal.write_records(logs)
        outdated = [log for log in logs if log.needs_repair or log.stale_values]
        if outdated and not dataset.get_field(field).read_only:
            _write_samples(dataset, field, outdated)
            for written_logs in _read_changed_logs(dataset, field, [log.sample_id for log in outdated]):
                journal.write_records(written_logs)


def restore_reviewed_boxes(dataset: fo.Dataset, field: str, sample_ids: Sequence[ObjectId]) -> None:
    """Synchronize only those of `sample_ids` that are missing review data."""
    if repairs := read_repairs(dataset, field, sample_ids):
        synchronize_logs(dataset, field, [log.sample_id for log in repairs])


def _write_samples(dataset: fo.Dataset, field: str, logs: Sequence[ImageLog]) -> None:
    """An update is skipped if its sample changed after it was read. The next call then repeats it."""
    operations = []
    for log in logs:
        unchanged = {"_id": log.sample_id, "last_modified_at": log.modified_at, f"{field}.{LOG}": log.embedded_entries}
        values = {field: log.build_expression(field), "last_modified_at": datetime.now(timezone.utc)}
        operations.append(UpdateOne(unchanged, [{"$set": values}]))
    dataset._bulk_write(operations, ids=[log.sample_id for log in logs])


def _build_log_query(field: str) -> Document:
    paths = [LOG, f"detections.{LOG}", *MARKS]
    return {"$or": [{f"{field}.{path}": {"$type": ["string", "date"]}} for path in paths]}


def _scan_for_logs(dataset: fo.Dataset, field: str) -> list[ObjectId]:
    return [sample["_id"] for sample in dataset._sample_collection.find(_build_log_query(field), [])]


def _read_changed_logs(
    dataset: fo.Dataset, field: str, sample_ids: Sequence[ObjectId] | None
) -> Iterator[list[ImageLog]]:
    """Yield batches of the logs whose samples were modified since they last agreed with the journal."""
    journal = _Journal(dataset, field)
    samples = dataset._sample_collection
    is_small_query = sample_ids is not None and len(sample_ids) <= _MAX_QUERY_KEYS
    timestamps = journal.read_timestamps(sample_ids if is_small_query else None)
    if sample_ids is None:
        sample_ids = list(timestamps) or _scan_for_logs(dataset, field)
    for start in range(0, len(sample_ids), _BATCH_SIZE):
        batch = list(sample_ids[start : start + _BATCH_SIZE])
        is_journaled = {"_id": {"$in": [sample_id for sample_id in batch if sample_id in timestamps]}}
        reviewed = samples.find(
            {"_id": {"$in": batch}, "$or": [is_journaled, _build_log_query(field)]}, ["last_modified_at"]
        )
        changed_ids = [
            document["_id"] for document in reviewed if document["last_modified_at"] != timestamps.get(document["_id"])
        ]
        if not changed_ids:
            continue
        documents = list(samples.aggregate([{"$match": {"_id": {"$in": changed_ids}}}, _build_projection(field)]))
        records = journal.read_records(changed_ids)
        if documents:
            yield [_merge_replicas(document, records.get(document["_id"], {})) for document in documents]


def _build_projection(field: str) -> Document:
    boxes = {"$ifNull": [f"${field}.detections", []]}
    return {
        "$project": {
            "last_modified_at": True,
            "box_ids": {"$map": {"input": boxes, "in": "$$this._id"}},
            "logged_boxes": {"$filter": {"input": boxes, "cond": {"$isArray": f"$$this.{LOG}"}}},
            **{name: f"${field}.{name}" for name in (LOG, SNAPSHOTS, *MARKS)},
        }
    }


def _merge_replicas(sample: Document, record: Document) -> ImageLog:
    present_indices = {box_id: index for index, box_id in enumerate(sample["box_ids"])}
    present_ids = present_indices.keys()
    indices = dict(present_indices)
    boxes = {box["_id"]: box for box in sample["logged_boxes"] if box[LOG]}
    # FiftyOne gives a copied box a new id. Its first entry identifies it.
    first_entries = {box[LOG][0] for box in boxes.values()}
    for index, box in (*_decode_snapshots(sample.get(SNAPSHOTS)), *_decode_snapshots(record.get(SNAPSHOTS))):
        if box["_id"] not in boxes and (box["_id"] in present_ids or box[LOG][0] not in first_entries):
            boxes[box["_id"]] = box
            indices.setdefault(box["_id"], index)
            first_entries.add(box[LOG][0])

    box_entries = [text for box in boxes.values() for text in box[LOG]]
    entries = list(dict.fromkeys([*record.get(LOG, ()), *(sample.get(LOG) or ()), *box_entries]))
    entries_by_box = _group_entries(entries, boxes)
    stored_boxes = {box["_id"]: box for box in sample["logged_boxes"]}
    stale_boxes = {}
    snapshots = []
    missing_boxes = []
    for box_id in dict.fromkeys([*boxes, *(box_id for box_id in entries_by_box if box_id in present_ids)]):
        log = entries_by_box[box_id]
        values = {**get_verdict_attributes(get_active_entries(log)), LOG: log}
        stored = stored_boxes.get(box_id)
        if stored and len(stored[LOG]) >= len(log) and (stored.get("review_verdict") or not values["review_verdict"]):
            values = {}  # preserves a class that was corrected in the App's editor
        if box_id in present_ids:
            if values:
                stale_boxes[box_id] = values
        elif values["review_verdict"]:
            missing_boxes.append((indices[box_id], boxes[box_id] | values))
        else:  # retracted
            continue
        if box_id in boxes:
            snapshots.append((indices[box_id], boxes[box_id] | values))
    snapshots.sort(key=itemgetter(0))
    missing_boxes.sort(key=itemgetter(0))

    # A sample without snapshots had its field cleared or replaced, including the image status.
    image_status = {name: sample.get(name) or (None if SNAPSHOTS in sample else record.get(name)) for name in MARKS}
    log_values = {LOG: entries, SNAPSHOTS: _encode_snapshots(snapshots), **image_status}
    stale_values = {name: value for name, value in log_values.items() if (value or None) != (sample.get(name) or None)}
    return ImageLog(
        sample["_id"], sample["last_modified_at"], sample.get(LOG), log_values, stale_values, stale_boxes, missing_boxes
    )


def _group_entries(entries: Sequence[str], boxes: Mapping[ObjectId, Document]) -> dict[ObjectId, list[str]]:
    """Return the entries of each box: those with its id, and those that it has from the box that it was copied from."""
    box_ids_by_entry = defaultdict(list)
    for box_id, box in boxes.items():
        for text in box[LOG]:
            box_ids_by_entry[text].append(box_id)
    entries_by_box = defaultdict(list)
    for text in entries:
        for box_id in dict.fromkeys([*box_ids_by_entry[text], ObjectId(json.loads(text)["box"])]):
            entries_by_box[box_id].append(text)
    return entries_by_box


def _encode_snapshots(snapshots: list[tuple[int, Document]]) -> str:
    """Encode the snapshots as text, so that neither FiftyOne nor the App interprets them as labels."""
    return f"{SNAPSHOT_VERSION}:{b64encode(bson.encode({'snapshots': snapshots})).decode()}"


def _decode_snapshots(text: str | None) -> list[tuple[int, Document]]:
    if not text:
        return []
    version, _, content = text.partition(":")
    if int(version) > SNAPSHOT_VERSION:
        raise UnsupportedVersionError(
            f"The review log has format version {version}; this release reads {SNAPSHOT_VERSION}.",
            hint="Upgrade fiftyone-dualmem.",
        )
    return [(index, box) for index, box in bson.decode(b64decode(content))["snapshots"]]
