"""Replacement of a run's queue. Proposals are in the field only while they are queued or have manual work."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import Array, group_indices_by_key, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.models.encoders import ZERO_SHOT_CRITIC
from fiftyone_dualmem.storage import attributes, guards, review
from fiftyone_dualmem.storage.attributes import AS_PROPOSED
from fiftyone_dualmem.storage.boxes import Update, to_stored_boxes
from fiftyone_dualmem.storage.predictions import Predictions
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.storage.updates import build_merge_expression, update_images

_SAME_BOX_IOU = 0.999


@dataclass(frozen=True, eq=False)
class QueueUpdate:
    run: Run
    boxes: Boxes  # in rank order, with `id`, `is_new` and the queue columns
    previous_sample_ids: Array  # the samples with a box in the previous queue

    @property
    def attributes(self) -> attributes.Attributes:
        columns = attributes.get_run_attributes(self.run.key, attributes.QUEUE_COLUMNS)
        return {**columns, **attributes.PROPOSED} if self.boxes.get_flag("is_new").any() else columns


def plan_queue_update(predictions: Predictions, run: Run, boxes: Boxes, columns: Mapping[str, Array]) -> QueueUpdate:
    """Plan the queue. Boxes without an `id` are inserted, unless the field has an identical unreviewed box."""
    if "id" not in boxes.attrs:
        unreviewed = predictions.boxes[~predictions.context.known & ~predictions.boxes.get_flag("verdict")]
        overlap, row = find_best_overlap(boxes.xyxy, boxes.image_index, unreviewed.xyxy, unreviewed.image_index)
        is_new = overlap < _SAME_BOX_IOU
        ids = np.append(unreviewed.attrs["id"], [None])[row]
        ids[is_new] = [ObjectId() for _ in range(is_new.sum())]
        boxes = boxes.with_attrs(id=ids, is_new=is_new)
    unset = {name: np.full(len(boxes), None) for name in attributes.QUEUE_COLUMNS}
    boxes = boxes.with_attrs(**{**unset, "rank": np.arange(1, len(boxes) + 1), **columns})
    previous_sample_ids = review.find_queued_images(
        predictions.scope.dataset, run.pred_field, run.get_attribute_name("rank")
    )
    return QueueUpdate(run, boxes, to_object_array(previous_sample_ids))


def check_queue_update(dataset: fo.Dataset, update: QueueUpdate) -> None:
    guards.require_writable(dataset, f"{update.run.pred_field}.detections", update.attributes)


def write_queue_update(dataset: fo.Dataset, update: QueueUpdate) -> None:
    attributes.declare_attributes(dataset, f"{update.run.pred_field}.detections", update.attributes)
    boxes = update.boxes
    by_image = dict.fromkeys(update.previous_sample_ids, boxes[:0])
    by_image |= {
        boxes.images.id[image_index]: boxes[rows] for image_index, rows in group_indices_by_key(boxes.image_index)
    }
    update_images(
        dataset,
        (_build_image_update(update.run, sample_id, image_boxes) for sample_id, image_boxes in by_image.items()),
    )


def _build_image_update(run: Run, sample_id: ObjectId, boxes: Boxes) -> Update:
    """Return one image's update. The database evaluates the removal, so a concurrent decision preserves its box."""
    path = f"{run.pred_field}.detections"
    names = [run.get_attribute_name(name) for name in attributes.QUEUE_COLUMNS]
    rows = zip(*(boxes.attrs[name].tolist() for name in attributes.QUEUE_COLUMNS), strict=True)
    queue_values = [dict(zip(names, row, strict=True)) for row in rows]
    ids = boxes.attrs["id"].tolist()
    new_documents = [
        {
            **review.create_box_document(label_id, run.prefilter.unknown_label, bounding_box),
            AS_PROPOSED: bounding_box,
            **values,
        }
        for label_id, bounding_box, values, is_new in zip(
            ids, to_stored_boxes(boxes).tolist(), queue_values, boxes.get_flag("is_new"), strict=True
        )
        if is_new
    ]
    is_retained = {"$or": [{"$in": ["$$this._id", ids]}, {"$not": _build_untouched_expression(run, names)}]}
    retained = {"$filter": {"input": f"${path}", "cond": is_retained}}
    is_queued = {"$isNumber": f"$$this.{run.get_attribute_name('rank')}"}
    unqueued = {"$cond": [is_queued, {"$mergeObjects": ["$$this", dict.fromkeys(names)]}, "$$this"]}
    updated_boxes = build_merge_expression(
        {"$map": {"input": retained, "in": unqueued}}, {"$literal": ids}, {"$literal": queue_values}, others_win=True
    )
    return {"_id": sample_id, path: {"$type": "array"}}, {
        path: {"$concatArrays": [updated_boxes, {"$literal": new_documents}]}
    }


def _build_untouched_expression(run: Run, queue_names: list[str]) -> dict[str, Any]:
    """Return the expression for whether `$$this` is a proposal without a decision, edit, tag or added attribute."""
    plugin_names = ["_id", "_cls", "label", "bounding_box", attributes.PROPOSAL, AS_PROPOSED, *queue_names]
    plugin_names += [ZERO_SHOT_CRITIC.name, f"{ZERO_SHOT_CRITIC.name}_stamp"]
    is_empty = {"$in": ["$$pair.v", {"$literal": [None, [], {}]}]}
    is_plugin_value = {"$or": [is_empty, {"$in": ["$$pair.k", plugin_names]}]}
    is_in_entry = {"$regexMatch": {"input": "$$entry", "regex": {"$toString": "$$this._id"}}}
    log = {"$ifNull": [f"${run.pred_field}.{attributes.LOG}", []]}
    return {
        "$and": [
            {"$eq": ["$$this.label", {"$literal": run.prefilter.unknown_label}]},
            {"$eq": ["$$this.bounding_box", f"$$this.{AS_PROPOSED}"]},
            {
                "$allElementsTrue": {
                    "$map": {"input": {"$objectToArray": "$$this"}, "as": "pair", "in": is_plugin_value}
                }
            },
            {"$not": {"$anyElementTrue": {"$map": {"input": log, "as": "entry", "in": is_in_entry}}}},
        ]
    }
