"""The Review panel's service for one browser session. The frontend only renders and handles input."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.defaults import DEFAULT_KEY, MAX_QUEUE_SIZE, QUEUE_SIZE
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.panel.status import (
    estimate_remaining_objects,
    find_label_field,
    get_heading,
    get_queue_purpose,
    get_status,
    list_reviewed_boxes,
)
from fiftyone_dualmem.panel.tiles import Json, build_tiles, describe_image
from fiftyone_dualmem.review.api.finish import confirm_images
from fiftyone_dualmem.review.api.queue import build_queue
from fiftyone_dualmem.review.api.review import Drawn, Review, get_redraw_verdict
from fiftyone_dualmem.review.api.search import search_queue
from fiftyone_dualmem.review.api.state import COMPLETE, EmptyQueueError
from fiftyone_dualmem.review.similar_names import find_similar_names
from fiftyone_dualmem.storage import review_leases
from fiftyone_dualmem.storage.attributes import LOG
from fiftyone_dualmem.storage.lock import describe_lock_owner
from fiftyone_dualmem.storage.review import Box, find_existing_images, to_object_ids
from fiftyone_dualmem.storage.runs import find_run
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection, get_root_dataset
from fiftyone_dualmem.training_data.api.bulk import accept_in_bulk, build_bulk_sample
from fiftyone_dualmem.training_data.api.check import build_check
from fiftyone_dualmem.training_data.api.complete import complete_classes
from fiftyone_dualmem.training_data.api.promotion import promote

_SAME_OBJECT_IOU = 0.5
_SAME_BOX_IOU = 0.999
_MAX_PAGE_SIZE = 200
_MAX_UNDO_TILES = 52
_LEASE_LOCK = threading.Lock()


class ReviewDesk:
    """The Review panel's backend. Each method takes and returns plain JSON. Scripts use `Review` instead.

    A box is identified by `id`, `sample_id` and `bounding_box`.

    Args:
        samples: a dataset or a view.
        reviewer: the name that is stored with each review decision.
        browser: a unique id of the open panel.
        key: the run key.

    Example:
        ```python
        desk = dm.ReviewDesk(dataset, reviewer="kim", browser="tab-1")
        page = desk.page(26)
        ```
    """

    def __init__(self, samples: SampleCollection, reviewer: str, browser: str, key: str = DEFAULT_KEY) -> None:
        if not reviewer.strip():
            raise InvalidArgumentError("The reviewer's name is empty.", hint="Enter one: each decision stores it.")
        self.dataset = get_root_dataset(samples)
        self.run = find_run(samples, key)
        self.browser = browser
        self.review = Review(samples, self.run.pred_field, reviewer=reviewer.strip(), key=key)

    def status(self) -> Json:
        """Return the queue's purpose and instruction, each class's box count, and the names for autocompletion."""
        review_leases.renew_lease(self.browser)
        return get_status(self.review)

    def page(self, size: int, showing: Sequence[Box] = ()) -> Json:
        """Lease and return the top `size` pending boxes that are neither in `showing` nor leased by another browser."""
        with _LEASE_LOCK:
            leased = [*showing, *review_leases.list_other_leases(self.dataset, self.browser)]
            pending = self._list_pending_boxes()
            min_iou = _SAME_BOX_IOU if get_queue_purpose(self.run, pending) else _SAME_OBJECT_IOU
            available = [box for box in pending if not _has_overlap(box, leased, min_iou)]
            page = self._sort_boxes(available)[: min(size, _MAX_PAGE_SIZE)]
            review_leases.acquire_lease(self.dataset, self.browser, [*showing, *page])
        return {"tiles": build_tiles(self.run, page)}

    def _list_pending_boxes(self) -> list[Box]:
        return [box for box in self.review.list_queued_boxes() if self.review.is_waiting(box)]

    def _sort_boxes(self, boxes: list[Box]) -> list[Box]:
        """Sort by group if the queue must be reviewed in full. A ranked queue keeps its order."""
        if get_queue_purpose(self.run, boxes):
            return sorted(boxes, key=lambda box: box.get(self.run.get_attribute_name("group_order")) or 0)
        return boxes

    def learn(self, showing: int = 0) -> Json:
        """Re-rank the queue from the review decisions, unless the dataset is locked. Estimate the remaining objects."""
        queued = self.review.list_queued_boxes()
        purpose = get_queue_purpose(self.run, queued)
        options = json.loads(self.run.queue_settings.options)
        if describe_lock_owner(self.dataset.name) or not self.run.can_queue:
            return {}
        if purpose == COMPLETE and not any(map(self.review.is_waiting, queued)):
            self._complete_classes(options.get("classes"))
        elif not purpose and "classes" not in options:
            leased_count = showing + len(review_leases.list_other_leases(self.dataset, self.browser))
            size = min(
                max(len(queued) if not self.run.discovery else 0, leased_count + QUEUE_SIZE // 2), MAX_QUEUE_SIZE
            )
            with suppress(EmptyQueueError):
                build_queue(
                    self._select_queue_images(), self.run.pred_field, size=size, key=self.run.key, cache=True, **options
                )
        return {"left": estimate_remaining_objects(self.review)}

    def _select_queue_images(self) -> fo.DatasetView:
        """Return the images from which the queue was last built."""
        if (images := self.run.queue_settings.images) is None:
            return self.dataset
        selection = SampleSelection(self.dataset)
        return self.dataset.select(list(map(str, selection.images.id[images.get_mask(selection)])))

    def _complete_classes(self, classes: list[str] | None) -> int:
        """Queue the remaining candidates of `classes`, and return their count."""
        images = self._select_queue_images()
        reviewer = self.review.reviewer
        return len(complete_classes(images, self.run.pred_field, classes=classes, reviewer=reviewer, key=self.run.key))

    def _build_ranked_queue(self) -> None:
        """Rank the whole dataset's kept boxes, with the other options of the last `build_queue` call."""
        stored_options = json.loads(self.run.queue_settings.options)
        options = {name: value for name, value in stored_options.items() if name not in ("classes", "second_look")}
        build_queue(self.dataset, self.run.pred_field, key=self.run.key, cache=True, **options)

    def save(self, action: str, verdicts: Sequence[Box] = (), drawn: Sequence[Box] = ()) -> Json:
        """Store one action, idempotently. Each box has a `verdict` and a `name`.

        A proposal that a newer queue has removed since it was shown is restored. A drawn box may name the box that it
        `replaces`. Boxes on a deleted image are skipped.
        """
        replaced = [box["replaces"] | _get_replacement_decision(box) for box in drawn if box.get("replaces")]
        decisions = {box["id"]: box for box in (*verdicts, *replaced, *drawn)}
        sample_ids = to_object_ids([box["sample_id"] for box in decisions.values()], "an image")
        existing_ids = find_existing_images(self.dataset, sample_ids)
        decisions = {label_id: box for label_id, box in decisions.items() if ObjectId(box["sample_id"]) in existing_ids}
        stored_boxes = {str(box["_id"]): box for box in self.review.find_boxes(list(decisions))}
        manual_ids = {box["id"] for box in drawn}
        updates = {}
        new_boxes = []
        for label_id, decision in decisions.items():
            box = stored_boxes.get(label_id)
            if box is None:
                location = decision["sample_id"], decision["bounding_box"]
                new_boxes.append(
                    Drawn(*location, decision.get("name"), decision["verdict"], label_id, label_id in manual_ids)
                )
            elif not any(action in text for text in box.get(LOG) or ()) and not self._has_label_edit(box):
                updates[label_id] = decision["verdict"], decision.get("name")
        self.review.record(updates, drawn=new_boxes, action_id=action)
        review_leases.renew_lease(self.browser)
        return {}

    def _has_label_edit(self, box: Box) -> bool:
        return not box.get("review_verdict") and not self.review.is_waiting(box)

    def undo(self, action: str, ids: Sequence[str]) -> Json:
        """Undo the action with the id `action` on the boxes `ids`."""
        self.review.undo(action, ids)
        review_leases.renew_lease(self.browser)
        return {}

    def undo_latest(self) -> Json:
        """Undo the reviewer's latest action, such as a bulk accept or one of a previous session. Return its boxes."""
        action, boxes = self.review.get_latest_action()
        ids = [box["_id"] for box in boxes]
        undone_count = self.review.undo(action, ids)
        return {"count": undone_count, "tiles": build_tiles(self.run, self.review.find_boxes(ids[:_MAX_UNDO_TILES]))}

    def image(self, sample_id: str) -> Json:
        """Return an image's pixels and boxes."""
        return describe_image(self.dataset, self.run, sample_id)

    def confirm(self, sample_id: str) -> Json:
        """Record that an image is fully labeled."""
        image = self.dataset.select(sample_id)
        confirm_images(image, self.run.pred_field, reviewer=self.review.reviewer, key=self.run.key)
        review_leases.renew_lease(self.browser)
        return {}

    def reviewed(self, title: str, size: int, skip: int = 0) -> Json:
        """Return the reviewed boxes under the heading `title` of `status`, latest first."""
        boxes = [box for box in list_reviewed_boxes(self.review) if get_heading(box) == title]
        boxes.sort(key=lambda box: (box["review_at"].isoformat(), box["_id"]), reverse=True)
        return {"tiles": build_tiles(self.run, boxes[skip : skip + min(size, _MAX_PAGE_SIZE)]), "total": len(boxes)}

    def search(self, size: int, text: str | None = None, like: str | None = None) -> Json:
        """Return the `size` queued boxes that are most similar to the phrase `text` or the box `like`."""
        matches = search_queue(self.dataset, self.run.pred_field, text=text, like=like, size=size, key=self.run.key)
        order = {label_id: n for n, label_id in enumerate(matches.values("id"))}
        boxes = sorted(self.review.find_boxes(list(order)), key=lambda box: order[str(box["_id"])])
        return {"tiles": build_tiles(self.run, boxes)}

    def similar_names(self, name: str, names: Sequence[str]) -> Json:
        """Return the `names` of which `name` may be a misspelling."""
        return {"names": find_similar_names(name, names)}

    def step(self, name: str) -> Json:
        """Run the workflow step `name`: rank, sample, accept, complete, check or promote. Return its message."""
        field = self.run.pred_field
        options: dict[str, Any] = {"key": self.run.key}
        label_field = find_label_field(self.review)
        if name == "rank":
            self._build_ranked_queue()
        elif name == "sample":
            build_bulk_sample(self.dataset, field, **options)
        elif name == "accept":
            message = accept_in_bulk(self.dataset, field, reviewer=self.review.reviewer, **options).summary
            with suppress(EmptyQueueError):
                self._build_ranked_queue()
            return {"said": message}
        elif name == "complete":
            return {"said": "" if self._complete_classes(None) else "No candidates remain. Next, check the set."}
        elif name in ("check", "promote"):
            message = promote(self.dataset, field, label_field=label_field, **options).summary
            if name == "promote":
                return {"said": message}
            build_check(self.dataset, label_field)
        else:
            raise InvalidArgumentError(f"Unknown step {name!r}: use rank, sample, accept, complete, check or promote.")
        return {"said": ""}


def _get_replacement_decision(drawn: Box) -> Json:
    return {
        "verdict": get_redraw_verdict(drawn["replaces"]["bounding_box"], drawn["bounding_box"]),
        "name": drawn["name"],
    }


def _has_overlap(box: Box, others: Sequence[Box], min_iou: float) -> bool:
    """Compare by IoU, not id: a new queue may have another box for the same object, or another id for the same box."""
    same_image_boxes = [other["bounding_box"] for other in others if other["sample_id"] == str(box["sample_id"])]
    if not same_image_boxes:
        return False
    ious = compute_iou(to_xyxy(np.array(same_image_boxes)), to_xyxy(np.array(box["bounding_box"])))
    return bool((ious >= min_iou).any())
