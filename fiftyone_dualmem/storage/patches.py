"""Patches views that share one collection, so that the number of collections does not grow with the number of views.

Each `to_patches` call creates a collection, for which MongoDB holds six files open until FiftyOne exits. Here, each
dataset, field and purpose has one collection. A view selects its own rows by id, so a later view leaves it intact.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from functools import wraps
from typing import Any

import fiftyone as fo
import fiftyone.core.patches as fop
from bson import ObjectId, json_util
from fiftyone.core.odm import get_db_conn, get_field_kwargs
from pymongo import UpdateOne

from fiftyone_dualmem.core.errors import StaleResultError, format_names
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.storage.attributes import AS_PROPOSED, QUEUE_COLUMNS
from fiftyone_dualmem.storage.review import build_insert_update
from fiftyone_dualmem.storage.selection import SampleCollection
from fiftyone_dualmem.storage.updates import update_images

MAX_RETAINED_ROWS = 10_000
"""Number of rows of earlier views that a collection retains, in addition to those of the latest view."""

_NAME_PREFIX = "dualmem-patches-"
_SELECTED_AT = "dualmem_selected_at"  # time of the latest view that contains the row
_REMOVED_HASH = "dualmem_removed_hash"  # hash of a box that has left the source field; a mismatch means an edit
_LOCK = threading.RLock()

Document = dict[str, Any]


def create_view(
    source: SampleCollection, field: str, purpose: str, label_ids: Sequence[ObjectId | str]
) -> fo.DatasetView:
    """Return the equivalent of `source.to_patches(field).select(label_ids, ordered=True)`."""
    dataset = source._root_dataset
    selected_at = datetime.now(timezone.utc)
    with _LOCK:
        patches = _open_patches_dataset(dataset, field, purpose)
        added_fields = {"_dataset_id": patches._doc.id, _SELECTED_AT: selected_at, _REMOVED_HASH: None}
        pipeline = [
            {"$match": {"_id": {"$in": list(map(ObjectId, label_ids))}}},
            {"$set": added_fields},
            {"$merge": patches._sample_collection_name},  # `$out` would create a collection
        ]
        fop._make_patches_view(source, field)._aggregate(post_pipeline=pipeline)
        _synchronize_patches(dataset, patches, field)
        _evict_rows(patches, MAX_RETAINED_ROWS + len(label_ids))

    # With this state, the App reuses the collection when it rebuilds the view from its stages.
    state = {
        "dataset_id": str(dataset._doc.id),
        "stages": source.view()._serialize(include_uuids=False),
        "field": field,
        "config": None,
        "name": patches.name,
    }
    selection = fo.Select(list(map(str, label_ids)), ordered=True)
    selection._uuid = selected_at.isoformat(timespec="milliseconds")
    return SharedPatchesView(source, fo.ToPatches(field, _state=state), patches).add_stage(selection)


def is_shared(view: SampleCollection) -> bool:
    """Return whether `view` reads a shared collection. The App rebuilds such a view as a plain `PatchesView`."""
    return bool(view._is_patches and view._dataset.name.startswith(_NAME_PREFIX))


def synchronize_view(view: SampleCollection) -> bool:
    """Update the shared collection of `view` from the dataset, and return whether any row was outdated."""
    _update_schema(view._root_dataset, view._dataset, view.patches_field)
    return _synchronize_patches(view._root_dataset, view._dataset, view.patches_field)[0]


def restore_proposals(dataset: fo.Dataset, field: str, label_ids: Iterable[ObjectId] = ()) -> None:
    """Restore the proposals removed with a previous queue, if they were edited in the App or are in `label_ids`."""
    if fo.dataset_exists(_get_dataset_name(dataset, field, "queue")):
        patches = _open_patches_dataset(dataset, field, "queue")
        _synchronize_patches(dataset, patches, field, required_ids=frozenset(label_ids))


def _get_dataset_name(dataset: fo.Dataset, field: str, purpose: str) -> str:
    return f"{_NAME_PREFIX}{dataset._doc.id}-{purpose}-{hash_values(field)}"


def _open_patches_dataset(dataset: fo.Dataset, field: str, purpose: str) -> fo.Dataset:
    name = _get_dataset_name(dataset, field, purpose)
    if fo.dataset_exists(name):
        patches = fo.load_dataset(name, reload=True)
    else:
        _delete_orphaned_datasets()
        patches = fop.make_patches_dataset(dataset.limit(0), field, name=name, _generated=True)
    _update_schema(dataset, patches, field)
    return patches


def _delete_orphaned_datasets() -> None:
    """Delete the shared collections of deleted datasets, which FiftyOne would keep until its last client exits."""
    datasets = get_db_conn().datasets
    for name in datasets.distinct("name", {"name": {"$regex": f"^{_NAME_PREFIX}"}}):
        source_id = ObjectId(name.removeprefix(_NAME_PREFIX).partition("-")[0])
        if not datasets.count_documents({"_id": source_id}):
            fo.load_dataset(name)._delete()


def _update_schema(dataset: fo.Dataset, patches: fo.Dataset, field: str) -> None:
    if not patches.has_sample_field(_REMOVED_HASH):
        patches.add_sample_field(_SELECTED_AT, fo.DateTimeField)
        patches.add_sample_field(_REMOVED_HASH, fo.StringField)
    source_field = fop._get_patches_field(dataset, field, keep_label_lists=False)
    expected = {name: str(value) for name, value in source_field.get_field_schema().items()}
    actual = {name: str(value) for name, value in patches.get_field(field).get_field_schema().items()}
    if retyped := [name for name in actual if expected.get(name, actual[name]) != actual[name]]:
        patches.remove_dynamic_sample_fields([f"{field}.{name}" for name in retyped])
    if not expected.items() <= actual.items():
        patches.add_sample_field(field, **get_field_kwargs(source_field))


def _evict_rows(patches: fo.Dataset, max_rows: int) -> None:
    rows = patches._sample_collection
    if rows.count_documents({}) > max_rows:
        excess = rows.find({}, [_SELECTED_AT]).sort(_SELECTED_AT, -1).skip(max_rows).limit(1)
        for row in excess:
            rows.delete_many({_SELECTED_AT: {"$not": {"$gt": row.get(_SELECTED_AT)}}})


def _synchronize_patches(
    dataset: fo.Dataset,
    patches: fo.Dataset,
    field: str,
    label_ids: Sequence[ObjectId | str] | None = None,
    required_ids: frozenset[ObjectId] = frozenset(),
) -> tuple[bool, list[ObjectId]]:
    """Copy the current boxes into the rows, and restore each removed proposal whose row was edited.

    Returns:
        whether any row was outdated, and the ids of the edited rows whose box or image was deleted permanently.
    """
    with _LOCK:
        rows, images = _find_outdated_rows(dataset, patches, field, label_ids, required_ids)
        boxes = _read_boxes(dataset, field, rows)
        operations = []
        restorations = []
        deleted_ids = []
        for row in rows:
            image = images.get(row["_sample_id"], {"last_modified_at": None})
            box = boxes.get(row["_id"])
            removed_hash = None
            if box is None:
                previous_hash = row.get(_REMOVED_HASH)
                box = row[field] if previous_hash else _remove_queue_columns(row[field])
                is_edited = previous_hash is not None and previous_hash != _hash_box(box)
                is_restorable = row["_sample_id"] in images and AS_PROPOSED in box
                if is_restorable and (is_edited or row["_id"] in required_ids):
                    restorations.append(build_insert_update(field, row["_sample_id"], box))
                else:
                    removed_hash = _hash_box(box)
                    deleted_ids += [row["_id"]] * is_edited
                    image = {**image, "last_modified_at": row.get(_SELECTED_AT)}
            values = {**image, "_id": row["_id"], field: box, _REMOVED_HASH: removed_hash}
            # The second condition protects an edit that the App has made since the row was read.
            unchanged = {"_id": row["_id"], "last_modified_at": row.get("last_modified_at")}
            operations.append(UpdateOne(unchanged, {"$set": values}))
        update_images(dataset, restorations)
        if operations:
            patches._sample_collection.bulk_write(operations, ordered=False)
        return bool(rows), deleted_ids


def _find_outdated_rows(
    dataset: fo.Dataset,
    patches: fo.Dataset,
    field: str,
    label_ids: Sequence[ObjectId | str] | None,
    required_ids: frozenset[ObjectId],
) -> tuple[list[Document], dict[ObjectId, Document]]:
    """Return the rows whose `last_modified_at` differs from their image's, and the existing images by id.

    A removed box has its `_SELECTED_AT` there until it is edited. Such rows are skipped unless they are named.
    """
    if label_ids is None:
        is_active = {"$expr": {"$ne": ["$last_modified_at", f"${_SELECTED_AT}"]}}
        query: Document = {"$or": [is_active, {"_id": {"$in": list(required_ids)}}]}
    else:
        query = {"_id": {"$in": list(map(ObjectId, label_ids))}}
    rows = list(patches._sample_collection.find(query, ["_sample_id", "last_modified_at"]))
    image_query = {"_id": {"$in": list({row["_sample_id"] for row in rows})}}
    image_documents = dataset._sample_collection.find(image_query, ["filepath", "last_modified_at"])
    images = {image["_id"]: image for image in image_documents}
    outdated_ids = [
        row["_id"]
        for row in rows
        if row["_id"] in required_ids
        or row.get("last_modified_at") != images.get(row["_sample_id"], {}).get("last_modified_at")
    ]
    outdated_query = {"_id": {"$in": outdated_ids}, field: {"$type": "object"}}
    return list(patches._sample_collection.find(outdated_query)) if outdated_ids else [], images


def _read_boxes(dataset: fo.Dataset, field: str, rows: list[Document]) -> dict[ObjectId, Document]:
    pipeline = [
        {"$match": {"_id": {"$in": list({row["_sample_id"] for row in rows})}}},
        {"$project": {"box": f"${field}.detections"}},
        {"$unwind": "$box"},
        {"$replaceWith": "$box"},
        {"$match": {"_id": {"$in": [row["_id"] for row in rows]}}},
    ]
    return {box["_id"]: box for box in dataset._sample_collection.aggregate(pipeline)} if rows else {}


def _remove_queue_columns(box: Document) -> Document:
    suffixes = tuple(f"_{name}" for name in QUEUE_COLUMNS)
    return {name: value for name, value in box.items() if not name.endswith(suffixes)}


def _hash_box(box: Document) -> str:
    values = {name: value for name, value in box.items() if value not in (None, [], {})}
    return str(hash_values(json_util.dumps(values, sort_keys=True)))


def _with_synchronization(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a write method, so that it starts from the current boxes and its edits reach the removed proposals."""

    @wraps(method)
    def write_synchronized(view: "SharedPatchesView", *arguments: Any, **options: Any) -> Any:
        label_ids = view._get_label_ids()
        view._synchronize_rows(label_ids)
        result = method(view, *arguments, **options)
        view._synchronize_rows(label_ids)
        return result

    return write_synchronized


class SharedPatchView(fop.PatchView):
    """A patch that saves only its changed attributes, and not the outdated values of the others."""

    def _save(self, deferred: bool = False) -> Any:
        self._view._synchronize_rows([self.id])
        return super()._save(deferred=deferred)


class SharedPatchesView(fop.PatchesView):
    """A patches view whose writes affect only its own rows of a shared collection."""

    __slots__ = ()
    _sample_cls = SharedPatchView

    def _get_label_ids(self) -> list[str] | None:
        """Return the ids that `create_view` selected, or None for the base view, which has no stages."""
        return self._stages[0].sample_ids if self._stages else None

    def _pipeline(self, *arguments: Any, **options: Any) -> Any:
        if self._stages:
            self._require_retained()
        return super()._pipeline(*arguments, **options)

    def _require_retained(self) -> None:
        selection = self._stages[0]
        if not isinstance(selection, fo.Select):
            return
        rows = get_db_conn()[self._patches_dataset._doc.sample_collection_name]
        label_ids = list(map(ObjectId, selection.sample_ids))
        if rows.count_documents({"_id": {"$in": label_ids}}) == len(label_ids):
            return
        # Eviction removes whole views, the oldest first. If a row as old as this view remains, the user deleted rows.
        if not rows.find_one({_SELECTED_AT: {"$lte": datetime.fromisoformat(selection._uuid)}}, []):
            raise StaleResultError(
                f"This patches view of {self.patches_field!r} has expired: only the latest {MAX_RETAINED_ROWS:,} boxes "
                "of earlier queues are retained. Edits made through it are in the dataset.",
                hint="Run `build_queue` again.",
            )

    def _synchronize_rows(self, label_ids: Sequence[ObjectId | str] | None) -> None:
        _, deleted_ids = _synchronize_patches(self._root_dataset, self._patches_dataset, self.patches_field, label_ids)
        if deleted_ids:
            raise StaleResultError(
                f"The edit was not saved for the boxes {format_names(deleted_ids, 3)}, because they or their images "
                f"were deleted from {self._root_dataset.name!r}. It was saved for all other boxes."
            )

    save = _with_synchronization(fop.PatchesView.save)
    tag_labels = _with_synchronization(fop.PatchesView.tag_labels)
    untag_labels = _with_synchronization(fop.PatchesView.untag_labels)

    def set_values(self, *arguments: Any, **options: Any) -> None:
        # The caller's values are aligned with the rows that it has read, which the stages may not match afterwards.
        visible_ids = self.values("id")
        self._synchronize_rows(visible_ids)
        view = self if self.values("id") == visible_ids else self._select_rows(visible_ids)
        fop.PatchesView.set_values(view, *arguments, **options)

    def _select_rows(self, label_ids: list[str]) -> "SharedPatchesView":
        return self._base_view.add_stage(self._stages[0]).select(label_ids, ordered=True)

    @_with_synchronization
    def set_label_values(self, field_name: str, *arguments: Any, **options: Any) -> None:
        label_ids = self.values("id")
        fo.DatasetView.set_label_values(self, field_name, *arguments, **options)
        self._sync_source(ids=label_ids)
        self._sync_source_field_schema(field_name)

    def _sync_source_sample(self, sample: fop.PatchView) -> None:
        self._sync_source(ids=[sample.id])

    def _sync_source_field(
        self, field: str, ids: list[str] | None = None, update: bool = True, delete: bool = False
    ) -> None:
        label_ids = self._get_label_ids() if ids is None else ids
        super()._sync_source_field(field, ids=label_ids, update=update)
        self._synchronize_rows(label_ids)

    def keep(self) -> None:
        """Delete the boxes of the original view that this view excludes."""
        if excluded_ids := list(set(self._get_label_ids() or ()) - set(self.values("id"))):
            self._root_dataset.delete_labels(ids=excluded_ids, fields=self.patches_field)
            self._patches_dataset.delete_samples(excluded_ids)

    def reload(self) -> None:
        """Update the boxes in place. `PatchesView.reload` would delete the collection that other views read."""
        self._source_collection.reload()
        synchronize_view(self)
