"""The commit of a step's changes. All changes are validated before the first write.

Standalone MongoDB has no transactions, so validation errors precede all writes, and rerunning a step repairs a crash
between two writes. The boxes are written first, and the run with its filter last, in one update.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.io.images import compute_content_hash
from fiftyone_dualmem.storage import attributes, guards, review, review_log
from fiftyone_dualmem.storage.commit import run_records
from fiftyone_dualmem.storage.commit.changes import BoxColumns, Changes, ImageColumns, ImageTag, LogEntries
from fiftyone_dualmem.storage.commit.field_updates import check_merge, write_merge
from fiftyone_dualmem.storage.commit.queue_update import check_queue_update, write_queue_update
from fiftyone_dualmem.storage.relinking import CONTENT_HASH
from fiftyone_dualmem.storage.selection import list_detection_fields
from fiftyone_dualmem.storage.updates import set_tag, update_images, write_attrs

__all__ = [
    "BoxColumns",
    "Changes",
    "ImageColumns",
    "ImageTag",
    "LogEntries",
    "commit_changes",
    "commit_on_success",
    "validate_changes",
]


def commit_changes(dataset: fo.Dataset, changes: Changes, progress: Progress = False) -> list[ObjectId]:
    """Validate and write `changes`, and return the ids of the added samples."""
    validate_changes(dataset, changes)
    return _write_changes(dataset, changes, progress)


@contextmanager
def commit_on_success(dataset: fo.Dataset, changes: Changes) -> Iterator[None]:
    """Validate `changes` now, and write them if the block succeeds. For a step that also has external effects."""
    validate_changes(dataset, changes)
    yield
    _write_changes(dataset, changes, False)


def validate_changes(dataset: fo.Dataset, changes: Changes) -> None:
    for merge in changes.merges:
        check_merge(dataset, merge)
    guards.require_editable(
        dataset, [name for name, info in changes.field_info.items() if _has_new_info(dataset, name, info)]
    )
    for columns in changes.box_columns:
        if len(columns.boxes):
            guards.require_writable(dataset, f"{columns.field}.detections", columns.attributes)
        if columns.first_time is not None:
            guards.check_document_size(dataset, columns.field, columns.boxes[columns.first_time], 0)
    for image_columns in changes.image_columns:
        if len(image_columns.ids):
            guards.require_writable(dataset, image_columns.parent, image_columns.attributes)
    if changes.queue:
        check_queue_update(dataset, changes.queue)
    if changes.log:
        guards.require_writable(dataset, f"{changes.log.field}.detections", changes.log.attributes)


def _write_changes(dataset: fo.Dataset, changes: Changes, progress: Progress) -> list[ObjectId]:
    if changes.requires_persistence and not dataset.persistent:
        dataset.persistent = True
        logging.getLogger(__name__).warning(
            "The dataset %r is now persistent, so that its review data is kept when this process exits.", dataset.name
        )
    for field in list_detection_fields(dataset):
        review_log.synchronize_logs(
            dataset, field
        )  # restores deleted reviewed boxes, so that the changes apply to them
    new_ids = _add_images(dataset, changes.images, progress) if changes.images else {}
    for name, info in changes.field_info.items():
        _write_info(dataset, name, info)
    for merge in changes.merges:
        images = merge.boxes.images
        write_merge(dataset, merge, to_object_array(new_ids.get(image_id, image_id) for image_id in images.id))
    if any(dataset.classes.get(name) != classes for name, classes in changes.classes.items()):
        dataset.classes = {**dataset.classes, **changes.classes}

    for store in changes.embedding_stores:
        store.flush_staged()
    for columns in changes.box_columns:
        _write_box_columns(dataset, columns)
    for image_columns in changes.image_columns:
        _write_image_columns(
            dataset,
            replace(
                image_columns, ids=to_object_array(new_ids.get(image_id, image_id) for image_id in image_columns.ids)
            ),
        )
    if changes.image_tag and _is_editable(dataset, "tags"):
        set_tag(dataset, changes.image_tag.name, changes.image_tag.tagged_ids, changes.image_tag.untagged_ids)
    if changes.queue:
        write_queue_update(dataset, changes.queue)
    if changes.log:
        _write_log(dataset, changes.log)
    _replicate_logs(dataset, changes)
    if changes.run:
        run_records.save_run(dataset, changes.run, changes.filter)
    return list(new_ids.values())


def _replicate_logs(dataset: fo.Dataset, changes: Changes) -> None:
    """Update the log replicas. A change to only entries or image status lists its samples, and needs no scan."""
    if changes.run or changes.merges or changes.box_columns or changes.queue:
        for field in list_detection_fields(dataset):
            review_log.synchronize_logs(dataset, field, scan=True)
        return
    if changes.log:
        review_log.synchronize_logs(
            dataset, changes.log.field, list({update.box["sample_id"] for update in changes.log.entries})
        )
    for image_columns in changes.image_columns:
        if image_columns.values.keys() & review_log.MARKS.keys():
            review_log.synchronize_logs(dataset, image_columns.parent, list(image_columns.ids))


def _is_editable(dataset: fo.Dataset, field: str) -> bool:
    return not dataset.get_field(field).read_only


def _add_images(dataset: fo.Dataset, images: Images, progress: Progress) -> dict[str, ObjectId]:
    """Add the images as samples, and return path -> sample id."""

    def create_sample(path: str, width: float, height: float) -> fo.Sample:
        if (content_hash := compute_content_hash(path)) is None:
            return fo.Sample(path, media_type="image")
        dimensions = {} if np.isnan(width) else {"width": int(width), "height": int(height)}
        metadata = fo.ImageMetadata(size_bytes=Path(path).stat().st_size, **dimensions, **{CONTENT_HASH: content_hash})
        return fo.Sample(path, media_type="image", metadata=metadata)

    ids = dataset.add_samples(
        map(create_sample, images.path, *images.size.T), num_samples=len(images), progress=progress
    )
    return dict(zip(images.path, map(ObjectId, ids), strict=True))


def _has_new_info(dataset: fo.Dataset, field: str, info: dict[str, Any]) -> bool:
    declared = dataset.get_field(field)
    return declared is None or not info.items() <= (declared.info or {}).items()


def _write_info(dataset: fo.Dataset, field: str, info: dict[str, Any]) -> None:
    if not dataset.has_sample_field(field):
        dataset.add_sample_field(field, fo.EmbeddedDocumentField, fo.Detections, info=info)
    elif _has_new_info(dataset, field, info):
        declared = dataset.get_field(field)
        declared.info = {**(declared.info or {}), **info}
        declared.save()


def _write_box_columns(dataset: fo.Dataset, columns: BoxColumns) -> None:
    if len(columns.boxes):
        attributes.declare_attributes(dataset, f"{columns.field}.detections", columns.attributes)
        write_attrs(dataset, columns.field, columns.boxes, columns.values)


def _write_image_columns(dataset: fo.Dataset, image_columns: ImageColumns) -> None:
    if not len(image_columns.ids):
        return
    attributes.declare_attributes(dataset, image_columns.parent, image_columns.attributes)
    paths = [attributes.join_path(image_columns.parent, name) for name in image_columns.values]
    rows = zip(*(column.tolist() for column in image_columns.values.values()), strict=True)
    values = ({path: {"$literal": value} for path, value in zip(paths, row, strict=True)} for row in rows)
    update_images(dataset, zip(({"_id": sample_id} for sample_id in image_columns.ids), values, strict=True))


def _write_log(dataset: fo.Dataset, log: LogEntries) -> None:
    attributes.declare_attributes(dataset, f"{log.field}.detections", log.attributes)
    update_images(dataset, review.build_insert_updates(log.field, log.entries))
    update_images(dataset, review.build_append_updates(log.field, log.entries))
    update_images(dataset, review.build_removal_updates(log.field, log.entries))
