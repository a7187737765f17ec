"""The masks, keypoints and attributes that are exported with a promoted field."""

import json
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import StaleResultError, format_count, format_names
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.storage.boxes import read_columns
from fiftyone_dualmem.storage.commit.content_merge import is_outdated
from fiftyone_dualmem.storage.label_content import (
    CATEGORY_INFO,
    DOCUMENT,
    attach_contents,
    attach_source_documents,
    read_documents,
)
from fiftyone_dualmem.storage.promoted import list_promoted_fields, read_promotion


def attach_current_contents(context: RunContext, field: str, labels: Boxes) -> Boxes:
    """Add the content column to `labels` of a promoted field. Raise if their sources' content has changed since."""
    sample_ids = labels.images.id[np.unique(labels.image_index)]
    documents = read_documents(context.dataset, field, sample_ids)
    source_ids: dict[ObjectId, str | None] = {}
    for _, columns in read_columns(context.dataset, field, sample_ids, {"id": "_id", "source_id": "source_id"}):
        source_ids |= dict(zip(columns["id"], columns["source_id"], strict=True))
    truth_ids = set(map(str, context.truth.boxes.attrs["id"]))
    copies = labels.with_attrs(source_id=to_object_array(map(source_ids.get, labels.attrs["id"])))
    copies = copies[np.array([source_id in truth_ids for source_id in copies.attrs["source_id"]], dtype=bool)]
    sources = attach_source_documents(context.dataset, context.run.gt_field, copies).attrs.get(DOCUMENT)
    outdated_images = {
        copies.image_index[row]
        for row, label_id in enumerate(copies.attrs["id"])
        if is_outdated(documents.get(label_id, {}), None if sources is None else sources[row])
    }
    if outdated_images:
        image_names = format_names(labels.images.name[sorted(outdated_images)], 3)
        raise StaleResultError(
            f"{field!r} lacks the current masks or attributes of {context.run.gt_field!r} on "
            f"{format_count(len(outdated_images), 'image')} ({image_names}).",
            hint="Run `promote` again.",
        )
    return attach_contents(labels, documents)


def read_category_attributes(dataset: fo.Dataset, field: str | None) -> dict[str, dict[str, Any]]:
    """Return each class's other COCO keys, from the labels that `field` was promoted from, through all rounds."""
    remaining_fields = set(list_promoted_fields(dataset))
    while field in remaining_fields:
        remaining_fields.remove(field)
        field = read_promotion(dataset, field).run.gt_field
    declared_field = dataset.get_field(field) if field else None
    if text := declared_field and (declared_field.info or {}).get(CATEGORY_INFO):
        return dict(json.loads(text))
    categories = dataset.info.get("categories")  # as FiftyOne's COCO importer stores them
    if not isinstance(categories, list):
        return {}
    return {str(category.get("name")): dict(category) for category in categories if isinstance(category, dict)}
