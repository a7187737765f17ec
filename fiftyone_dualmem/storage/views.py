"""Patches views of a run's boxes: its queue, and the boxes selected in a plot."""

import threading
from collections.abc import Sequence
from copy import deepcopy
from datetime import datetime, timezone

import fiftyone as fo
from bson import ObjectId, json_util
from fiftyone import ViewField as F
from fiftyone.core.odm import get_field_kwargs
from fiftyone.core.patches import PatchesView, _get_patches_field, _make_patches_view

from fiftyone_dualmem.core.arrays import iterate_chunks, to_object_array
from fiftyone_dualmem.storage import patches
from fiftyone_dualmem.storage.review import build_queue_query
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.storage.selection import SampleCollection, build_image_stage, can_hide_boxes

_SELECTION_PREFIX = "dualmem-picked "
"""Prefix of the uuid of a selection's first stage. The rest is the serialized source view, which the App preserves."""
_RENEWAL_LOCK = threading.Lock()


def build_queue_view(dataset: fo.Dataset, run: Run) -> fo.DatasetView:
    """Return the run's queue as a patches view, in rank order."""
    path = f"{run.pred_field}.detections"
    rank = run.get_attribute_name("rank")
    pipeline = [
        {"$match": build_queue_query(run.pred_field, rank)},
        {"$project": {f"{path}._id": 1, f"{path}.{rank}": 1}},
        {"$unwind": f"${path}"},
        {"$project": {"label_id": f"${path}._id", "rank": f"${path}.{rank}"}},
        {"$match": {"rank": {"$gt": 0}}},
        {"$sort": {"rank": 1}},
    ]
    boxes = list(dataset._sample_collection.aggregate(pipeline))
    images = dataset.select(sorted({str(box["_id"]) for box in boxes}))
    return patches.create_view(images, run.pred_field, "queue", [box["label_id"] for box in boxes])


def build_selection_view(
    origin: SampleCollection,
    base: SampleCollection,
    run: Run,
    label_ids: Sequence[ObjectId | str] | None,
    tag: str | None = None,
    images: Sequence[ObjectId | str] | None = None,
) -> fo.DatasetView:
    """Return a patches view of the boxes of `base` with `tag` or in `label_ids`. `get_source_view` returns `origin`.

    `images` are the ids of the samples that contain these boxes. They avoid copying the boxes of all other images.
    """
    field = run.pred_field
    if base._is_patches and not base.has_sample_field(field):
        base = base._root_dataset
    base = refresh_view(base)
    has_run_result = F(run.get_attribute_name("tag")).exists() | F(run.get_attribute_name("suppressed")).exists()
    stages = [build_image_stage(base, images)] if images is not None else []
    stages.append(fo.FilterLabels(field, F(run.get_attribute_name("tag")) == tag if tag else has_run_result))
    stages[0]._uuid = _SELECTION_PREFIX + json_util.dumps(origin.view()._serialize())
    view = base
    for stage in stages:
        view = view.add_stage(stage)
    if not base._is_patches:
        if label_ids is None:
            label_ids = view.values(f"{field}.detections.id", unwind=True)
        return patches.create_view(view, field, "picks", label_ids)
    return view if label_ids is None else view.select([str(label_id) for label_id in label_ids])


def get_source_view(view: SampleCollection) -> SampleCollection:
    """Return the `origin` of a selection view, or `view` itself if it is not one."""
    for stage in view.view()._all_stages:
        if (stage._uuid or "").startswith(_SELECTION_PREFIX):
            return fo.DatasetView._build(
                view._root_dataset, json_util.loads(stage._uuid.removeprefix(_SELECTION_PREFIX))
            )
    return view


def drop_label_filters(view: SampleCollection) -> SampleCollection:
    """Return `view` truncated before its first stage that can hide boxes.

    Later stages are dropped too: they would select images by the remaining boxes, and thus by the filter's own results.
    """
    unfiltered_view = view._root_dataset.view()
    for stage in view.view()._all_stages:
        if stage.has_view or can_hide_boxes(extended_view := unfiltered_view.add_stage(stage)):
            break
        unfiltered_view = extended_view
    return unfiltered_view


def renew_patches(view: SampleCollection) -> bool:
    """Update the collection of a patches view if the dataset has changed, and return whether it was updated.

    FiftyOne's `reload` deletes the collection, which breaks every other view of it, including the App's requests.
    """
    if not view._is_patches:
        return False
    if patches.is_shared(view):
        return patches.synchronize_view(view)
    with _RENEWAL_LOCK:
        patches_dataset = view._dataset
        patches_dataset._doc.reload("created_at")
        dataset = view._root_dataset
        has_deletions = dataset.last_deletion_at is not None and dataset.last_deletion_at >= patches_dataset.created_at
        changed_since = {"last_modified_at": {"$gte": patches_dataset.created_at}}
        if not has_deletions and dataset._sample_collection.find_one(changed_since, []) is None:
            return False
        started_at = datetime.now(timezone.utc).replace(tzinfo=None)
        if isinstance(view, PatchesView):
            _update_patches(view)
        else:
            _regenerate_evaluation_patches(view)
        patches_dataset._doc.created_at = started_at
        patches_dataset._doc.save()
        return True


def _update_patches(view: PatchesView) -> None:
    """Update the rows in place. MongoDB holds the files of a dropped collection open until a later checkpoint."""
    patches_dataset = view._dataset
    source = view._source_collection
    field = view.patches_field
    config = view._patches_stage.config or {}
    keep_label_lists = config.get("keep_label_lists", False)
    patches_dataset.add_sample_field(field, **get_field_kwargs(_get_patches_field(source, field, keep_label_lists)))
    source_schema = source.get_field_schema()
    other_fields = config.get("other_fields") or []
    if other_fields is True:
        other_fields = [name for name in source_schema if name not in {field, *source._get_default_sample_fields()}]
    elif isinstance(other_fields, str):
        other_fields = [other_fields]
    patches_dataset._sample_doc_cls.merge_field_schema(
        {name: source_schema[name] for name in source_schema.keys() & other_fields}
    )

    rows = _make_patches_view(source, field, other_fields, keep_label_lists)
    collection = patches_dataset._sample_collection
    rows._aggregate(
        post_pipeline=[
            {"$set": {"_dataset_id": patches_dataset._doc.id}},
            {"$merge": {"into": collection.name, "whenMatched": "replace"}},
        ]
    )
    current_ids = {row["_id"] for row in rows._aggregate(post_pipeline=[{"$project": {"_id": 1}}])}
    stale_ids = to_object_array(row["_id"] for row in collection.find({}, ["_id"]) if row["_id"] not in current_ids)
    for batch in iterate_chunks(stale_ids):
        collection.delete_many({"_id": {"$in": list(batch)}})


def _regenerate_evaluation_patches(view: SampleCollection) -> None:
    patches_dataset = view._dataset
    stage = deepcopy(view._patches_stage)
    stage._state = None  # the state names the existing collection
    regenerated = view._source_collection.add_stage(stage)._dataset
    patches_dataset._sample_doc_cls.merge_field_schema(regenerated.get_field_schema())
    pipeline = [{"$set": {"_dataset_id": patches_dataset._doc.id}}, {"$out": patches_dataset._sample_collection_name}]
    regenerated._sample_collection.aggregate(pipeline)
    regenerated._delete()


def refresh_view(view: SampleCollection) -> SampleCollection:
    """Return `view`, after updating its collection if it is a patches view."""
    renew_patches(view)
    return view
