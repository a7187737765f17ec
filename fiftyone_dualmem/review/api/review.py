"""Review decisions on queued boxes, and edits of the queue's groups. Each call is one action that `undo` reverts."""

import getpass
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_count, format_names, format_suggestion
from fiftyone_dualmem.core.geometry import compute_iou, to_xywh, to_xyxy
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.review.api import finish
from fiftyone_dualmem.review.api.state import CHECK, COMPLETE, MIN_REPLACEMENT_IOU
from fiftyone_dualmem.review.grouping import UNSORTED, get_suggested_class
from fiftyone_dualmem.storage import review as store
from fiftyone_dualmem.storage.attributes import AS_PROPOSED, LOG, QUEUE_COLUMNS, SUPERSEDED
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.commit import Changes, LogEntries, commit_changes
from fiftyone_dualmem.storage.decisions import Decision, infer_label_decision, resolve_decision
from fiftyone_dualmem.storage.patches import restore_proposals
from fiftyone_dualmem.storage.predictions import find_detected_classes
from fiftyone_dualmem.storage.review import Box, LogUpdate
from fiftyone_dualmem.storage.review_log import get_active_entries, get_verdict_attributes
from fiftyone_dualmem.storage.runs import Run, open_run
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection, get_root_dataset, is_collection

BoxId = str | ObjectId
BoxIds = BoxId | Sequence[BoxId] | SampleCollection  # a collection must be a patches view

_MAX_NORMALIZED_COORDINATE = 1.5  # larger values are assumed to be pixels


@dataclass(frozen=True)
class Group:
    """A candidate class. A title that ends in "?" is a model's suggestion.

    Args:
        title: its name in the queue.
        boxes: its boxes that are pending review.
        reviewed: the number of its reviewed boxes.

    Example:
        ```python
        group: dm.Group = dm.Review(dataset, "predictions").groups()[0]
        print(group.title, group.ids)
        ```
    """

    title: str
    boxes: list[Box]  # in rank order. Each has `_id`, `sample_id`, `filepath` and `bounding_box`
    reviewed: int

    @property
    def ids(self) -> list[str]:
        return [str(box["_id"]) for box in self.boxes]

    @property
    def name(self) -> str | None:
        return get_suggested_class(self.title)


@dataclass(frozen=True)
class Drawn:
    """A new box to add to the field, with its review decision.

    Args:
        sample_id: its image's id.
        bounding_box: [x, y, width, height], normalized to [0, 1].
        name: its class.
        verdict: as in `Review.judge`.
        id: the id that the box gets. By default, a new one.
        by_hand: whether a person drew it.

    Example:
        ```python
        box = dm.Drawn(sample.id, [0.1, 0.2, 0.3, 0.3], "kite")
        dm.Review(dataset, "predictions").record({}, drawn=[box])
        ```
    """

    sample_id: str | ObjectId
    bounding_box: Sequence[float]
    name: str | None = None
    verdict: str = Verdict.NOVEL.value
    id: BoxId = field(default_factory=ObjectId)
    by_hand: bool = True


def _list_box_ids(ids: BoxIds) -> list[BoxId]:
    if is_collection(ids):
        return ids.values("id")
    return [ids] if isinstance(ids, str | ObjectId) else list(ids)


class Review(TabularResult):
    """One reviewer's interface to a run's queue. Boxes are identified by FiftyOne id, and groups by title.

    The first review decision makes the dataset persistent.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        reviewer: who is recorded as the reviewer.
        key: the run's name.

    Example:
        ```python
        review = dm.Review(dataset, "predictions", reviewer="kim")
        review.accept(review.groups()[0].title, "kite")
        ```
    """

    headers = ("Group (? marks a suggested name)", "To review", "Reviewed")

    def __init__(
        self, samples: SampleCollection, pred_field: str, *, reviewer: str | None = None, key: str = DEFAULT_KEY
    ) -> None:
        self.dataset = get_root_dataset(samples)
        self.field = pred_field
        self.run = open_run(samples, pred_field, key)
        self.reviewer = reviewer or getpass.getuser()
        self._rank_attribute = self.run.get_attribute_name("rank")
        self._group_attribute = self.run.get_attribute_name("group")
        self._order_attribute = self.run.get_attribute_name("group_order")
        self._purpose_attribute = self.run.get_attribute_name("purpose")
        self._attribute_names = ["label", "bounding_box", "review_verdict", "review_class", LOG]
        self._attribute_names += map(self.run.get_attribute_name, QUEUE_COLUMNS)

    def _query_boxes(self, conditions: Mapping[str, object]) -> list[Box]:
        return store.find_boxes(self.dataset, self.field, conditions, self._attribute_names)

    def _commit_updates(self, updates: list[LogUpdate]) -> int:
        if updates:
            commit_changes(self.dataset, Changes(log=LogEntries(self.field, updates), requires_persistence=True))
            completing_sample_ids = [
                update.box["sample_id"] for update in updates if update.box.get(self._purpose_attribute) == COMPLETE
            ]
            finish.finish_completed_images(self.dataset, self.run, completing_sample_ids, self.reviewer)
        return len(updates)

    def list_queued_boxes(self) -> list[Box]:
        return sorted(self._query_boxes({self._rank_attribute: {"$gte": 0}}), key=lambda box: box[self._rank_attribute])

    def find_boxes(self, ids: BoxIds) -> list[Box]:
        """Return the boxes of `ids` that exist in the field."""
        object_ids = store.to_object_ids(_list_box_ids(ids))
        id_condition = {"_id": {"$in": object_ids}}
        boxes = self._query_boxes({self._rank_attribute: {"$gte": 0}, **id_condition}) if object_ids else []
        return (
            boxes if len(boxes) == len(set(object_ids)) else self._query_boxes(id_condition)
        )  # slower: some are outside the queue

    def _skip_deleted(self, message: str, remaining_count: int) -> None:
        """Warn about ids that may belong to deleted samples, so that the action's other boxes are still recorded."""
        if not remaining_count or not store.has_deleted_samples(self.dataset):
            raise InvalidArgumentError(message)
        logging.getLogger(__name__).warning("%s Skipped, as samples were deleted from the dataset.", message)

    def _require_boxes(self, ids: BoxIds) -> list[Box]:
        object_ids = store.to_object_ids(_list_box_ids(ids))
        boxes = self.find_boxes(object_ids)
        if absent_ids := set(object_ids) - {box["_id"] for box in boxes}:
            restore_proposals(self.dataset, self.field, absent_ids)
            boxes = self.find_boxes(object_ids)
        if missing_ids := set(object_ids) - {box["_id"] for box in boxes}:
            self._skip_deleted(f"No box in {self.field!r} has the id {format_names(missing_ids)}.", len(boxes))
        unqueued = [box for box in boxes if not box.get(self._rank_attribute) and not box.get(LOG)]
        if known_boxes := [box for box in unqueued if not self.run.prefilter.is_unknown(box.get("label") or "")]:
            raise InvalidArgumentError(
                f"The box {known_boxes[0]['_id']} is a known-class detection and cannot be reviewed."
            )
        return boxes

    def is_waiting(self, box: Box) -> bool:
        """Return whether the box has no review decision, either logged or implied by an edited label."""
        return not box.get("review_verdict") and infer_label_decision(self.run, box.get("label")) is None

    def groups(self) -> list[Group]:
        """Return the queue's groups, ordered by the expected number of accepted objects per action.

        Example:
            ```python
            for group in review.groups():
                print(group.title, len(group.ids))
            ```
        """
        members: dict[str, list[Box]] = {}
        for box in sorted(self.list_queued_boxes(), key=lambda box: box.get(self._order_attribute) or 0):
            members.setdefault(box.get(self._group_attribute) or UNSORTED, []).append(box)
        groups = []
        for title in sorted(members, key=lambda title: title == UNSORTED):
            pending_boxes = [box for box in members[title] if self.is_waiting(box)]
            pending_boxes.sort(key=lambda box: box[self._rank_attribute])
            groups.append(Group(title, pending_boxes, len(members[title]) - len(pending_boxes)))
        return groups

    def group(self, title: str) -> Group:
        """Return one group of the queue.

        Args:
            title: its title, with the question mark if it has one.

        Example:
            ```python
            ids = review.group("kite?").ids
            ```
        """
        groups = {group.title: group for group in self.groups()}
        if title not in groups:
            raise InvalidArgumentError(f"The queue has no group {title!r}.", hint=format_suggestion(title, groups))
        return groups[title]

    def judge(self, ids: BoxIds, verdict: str, name: str | None = None) -> int:
        """Give all the boxes the same verdict, and return their number.

        Args:
            ids: one box's id, several, or a patches view.
            verdict: `novel`, `known`, `background`, or `bad box` for a poorly localized box on a real object.
            name: their class, if you know it. For `known`, the default is the class that the detector gave.

        Example:
            ```python
            review.judge(queue[:3], "novel", "kite")
            ```
        """
        return self.record(dict.fromkeys(_list_box_ids(ids), (verdict, name)))

    def record(
        self,
        verdicts: Mapping[BoxId, tuple[str, str | None]],
        source: str | None = None,
        *,
        drawn: Sequence[Drawn] = (),
        model: bool = False,
        action_id: str | None = None,
    ) -> int:
        """Record a decision per box and add the `drawn` boxes, as one action. Return the total number of boxes.

        Args:
            verdicts: a (verdict, class) for each box's id. The class may be None.
            source: the hand-off that the decisions were imported from.
            drawn: new boxes to add to the field.
            model: whether the decisions are pseudo-labels from the ranker.
            action_id: an id by which `undo` can find the action.

        Example:
            ```python
            review.record({first_id: ("novel", "kite"), second_id: ("background", None)})
            ```
        """
        action = store.create_action(self.reviewer, action_id)
        if source:
            action["from"] = source
        if model:
            action["model"] = True
        verdicts_by_id = {str(label_id): request for label_id, request in verdicts.items()}
        reviewed_boxes = self._require_boxes(list(verdicts_by_id))
        decisions = []
        for box in reviewed_boxes:
            request = verdicts_by_id[str(box["_id"])]
            verdict, class_name = (request, None) if isinstance(request, str) else request
            decisions.append((box, _to_log_entry(resolve_decision(self.run, verdict, class_name))))
        drawn = self._filter_drawn(drawn, len(reviewed_boxes))
        for drawn_box, box in zip(drawn, self._create_box_documents(drawn), strict=True):
            decisions.append(
                (box, _to_log_entry(resolve_decision(self.run, drawn_box.verdict, drawn_box.name)) | {"new": True})
            )
        unnamed = [(box, entry) for box, entry in decisions if entry["verdict"] == Verdict.KNOWN and not entry["class"]]
        for (_, decision), name in zip(unnamed, self._find_known_classes([box for box, _ in unnamed]), strict=True):
            decision["class"] = name
        updates = [
            LogUpdate(box, action | decision, get_verdict_attributes([action | decision]), is_new="new" in decision)
            for box, decision in decisions
        ]
        recorded_count = self._commit_updates(updates)
        bad_box_sample_ids = {
            update.box["sample_id"] for update in updates if update.entry["verdict"] == Verdict.BAD_BOX
        }
        if unresolved_sample_ids := bad_box_sample_ids - {
            update.box["sample_id"] for update in updates if update.is_new
        }:
            finish.mark_unfinished(self.dataset, self.run, list(unresolved_sample_ids))
        return recorded_count

    def _find_known_classes(self, boxes: Sequence[Box]) -> list[str | None]:
        """Return each box's known class: its previous one, the one under quality check, or the detector's."""
        if not boxes:
            return []
        selection = SampleSelection(self.dataset, list({box["sample_id"] for box in boxes}))
        field_boxes, _ = read_boxes(selection, self.field, {SUPERSEDED: SUPERSEDED})
        image_indices = {sample_id: index for index, sample_id in enumerate(selection.images.id)}
        image_index = np.array([image_indices[box["sample_id"]] for box in boxes])
        xyxy = to_xyxy(np.array([box["bounding_box"] for box in boxes])) * np.tile(
            field_boxes.images.size[image_index], 2
        )
        query_boxes = Boxes(
            field_boxes.images, image_index, xyxy, np.full(len(boxes), "", dtype=object), np.ones(len(boxes))
        )
        classes = []
        for box, detected_class in zip(boxes, find_detected_classes(query_boxes, field_boxes, self.run), strict=True):
            checked_class = (
                get_suggested_class(box.get(self._group_attribute) or UNSORTED)
                if box.get(self._purpose_attribute) == CHECK
                else None
            )
            names = [name for name in (box.get("review_class"), checked_class) if name]
            classes.append(
                next((name for name in names if normalize_class_name(name) in self.run.known_classes), detected_class)
            )
        return classes

    def _filter_drawn(self, drawn: Sequence[Drawn], judged_count: int) -> list[Drawn]:
        """Return those of `drawn` whose samples exist."""
        sample_ids = store.to_object_ids([drawn_box.sample_id for drawn_box in drawn], "an image")
        existing = store.find_existing_images(self.dataset, sample_ids)
        kept = [drawn_box for drawn_box, sample_id in zip(drawn, sample_ids, strict=True) if sample_id in existing]
        if missing_ids := set(sample_ids) - existing:
            self._skip_deleted(
                f"No image of the dataset has the id {format_names(missing_ids)}.", judged_count + len(kept)
            )
        return kept

    def _create_box_documents(self, drawn: Sequence[Drawn]) -> list[Box]:
        sample_ids = store.to_object_ids([drawn_box.sample_id for drawn_box in drawn], "an image")
        return [
            store.create_box_document(
                ObjectId(drawn_box.id), self.run.prefilter.unknown_label, _clip_bounding_box(drawn_box.bounding_box)
            )
            | {"sample_id": image_index}
            | ({} if drawn_box.by_hand else {AS_PROPOSED: _clip_bounding_box(drawn_box.bounding_box)})
            for drawn_box, image_index in zip(drawn, sample_ids, strict=True)
        ]

    def draw(self, sample_id: str | ObjectId, bounding_box: Sequence[float], name: str | None = None) -> str:
        """Add a box for an object that has no candidate, and return its id.

        Args:
            sample_id: its image's id.
            bounding_box: [x, y, width, height], normalized to [0, 1].
            name: its class.

        Example:
            ```python
            review.draw(sample.id, [0.1, 0.2, 0.3, 0.3], "kite")
            ```
        """
        drawn_box = Drawn(sample_id, bounding_box, name)
        self.record({}, drawn=[drawn_box])
        return str(drawn_box.id)

    def redraw(self, label_id: BoxId, bounding_box: Sequence[float], name: str | None = None) -> str:
        """Replace a box with a better one on the same object, and return the new id.

        The old box gets the verdict `bad box`, or `background` if their IoU is below 0.1.

        Args:
            label_id: the old box's id.
            bounding_box: [x, y, width, height], normalized to [0, 1].
            name: its class. By default the old box's, or else the suggested one.

        Example:
            ```python
            review.redraw(box.id, [0.1, 0.2, 0.3, 0.3])
            ```
        """
        [old_box] = self._require_boxes([label_id])
        suggested = get_suggested_class(old_box.get(self._group_attribute) or UNSORTED)
        drawn_box = Drawn(old_box["sample_id"], bounding_box, name or old_box.get("review_class") or suggested)
        self.record(
            {label_id: (get_redraw_verdict(old_box["bounding_box"], bounding_box), drawn_box.name)}, drawn=[drawn_box]
        )
        return str(drawn_box.id)

    def accept(self, title: str, name: str | None = None) -> int:
        """Accept a group's pending boxes as novel objects, and return their number.

        Args:
            title: the group.
            name: their class. By default, the one in the title.

        Example:
            ```python
            review.accept("bird?", "kite")
            ```
        """
        group = self.group(title)
        name = (name or "").strip() or group.name
        if not name:
            raise InvalidArgumentError(f"The group {title!r} has no suggested class.", hint="Pass the class as `name`.")
        return self.judge(group.ids, Verdict.NOVEL, name)

    def move(self, ids: BoxIds, title: str) -> int:
        """Move boxes to a group, and return their number.

        Args:
            ids: one box's id, several, or a patches view.
            title: the group, which may be new.

        Example:
            ```python
            review.move(group.ids[:2], "balloon?")
            ```
        """
        title = title.strip()
        if not title:
            raise InvalidArgumentError("The group's `title` must not be empty.")
        boxes = self._require_boxes(ids)
        if unqueued_ids := [box["_id"] for box in boxes if not box.get(self._rank_attribute)]:
            raise InvalidArgumentError(
                f"Only queued boxes can join a group. Not queued: {format_names(unqueued_ids, 3)}."
            )
        group_boxes = [box for box in self.list_queued_boxes() if box.get(self._group_attribute) == title]
        order = min((box.get(self._order_attribute) or 0 for box in group_boxes or boxes), default=0)
        values = {self._group_attribute: title, self._order_attribute: order}
        action = store.create_action(self.reviewer) | {"set": values}
        return self._commit_updates(
            [LogUpdate(box, action | {"was": {name: box.get(name) for name in values}}, values) for box in boxes]
        )

    def strike(self, ids: BoxIds) -> int:
        """Move outliers to the group "unsorted" without a verdict, and return their number.

        Args:
            ids: one box's id, several, or a patches view.

        Example:
            ```python
            review.strike(group.ids[-2:])
            ```
        """
        return self.move(ids, UNSORTED)

    def split(self, ids: BoxIds, title: str | None = None) -> int:
        """Move boxes to a new group, and return their number.

        Args:
            ids: one box's id, several, or a patches view.
            title: the new group's. By default, it is numbered.

        Example:
            ```python
            review.split(group.ids[:5])
            ```
        """
        existing_titles = {group.title for group in self.groups()}
        numbered_titles = (f"#{number}" for number in itertools.count(1))
        return self.move(ids, title or next(name for name in numbered_titles if name not in existing_titles))

    def rename(self, title: str, new_title: str) -> int:
        """Rename a group, and return its number of boxes.

        Args:
            title: the group.
            new_title: its new title.

        Example:
            ```python
            review.rename("#3", "kite")
            ```
        """
        self.group(title)
        members = [
            box["_id"] for box in self.list_queued_boxes() if (box.get(self._group_attribute) or UNSORTED) == title
        ]
        return self.move(members, new_title)

    def merge(self, title: str, into: str) -> int:
        """Move all boxes of one group into another, and return their number.

        Args:
            title: the source group.
            into: the destination group.

        Example:
            ```python
            review.merge("bird?", into="kite?")
            ```
        """
        return self.rename(title, self.group(into).title)

    def get_latest_action(self) -> tuple[str, list[Box]]:
        """Return the id and the boxes of this reviewer's latest action that has not been undone."""
        boxes = store.find_logged_boxes(self.dataset, self.field, self._attribute_names)
        active_entries = [
            (entry, box) for box in boxes for entry in get_active_entries(box[LOG]) if entry["by"] == self.reviewer
        ]
        if not active_entries:
            raise InvalidArgumentError(f"The reviewer {self.reviewer!r} has no action to undo.")
        target_action = max(active_entries, key=lambda pair: pair[0]["at"])[0]["action"]
        return target_action, [box for entry, box in active_entries if entry["action"] == target_action]

    def undo(self, action_id: str | None = None, ids: BoxIds | None = None) -> int:
        """Revert this reviewer's latest action, and return its number of boxes. Other reviewers' decisions remain.

        Boxes that the action added are removed. An image that loses a decision becomes unfinished.

        Args:
            action_id: an earlier action of this reviewer, instead of the latest.
            ids: the boxes of that earlier action.

        Example:
            ```python
            review.undo()
            ```
        """
        target_action, boxes = (action_id, self.find_boxes(ids or [])) if action_id else self.get_latest_action()
        undo = store.create_action(self.reviewer) | {"undo": target_action}
        logs = [(box, get_active_entries(box.get(LOG))) for box in boxes]
        action_key = target_action, self.reviewer
        affected = [
            (box, entries)
            for box, entries in logs
            if action_key in [(entry["action"], entry["by"]) for entry in entries]
        ]
        reviewed_sample_ids = [
            box["sample_id"] for box, entries in affected if "verdict" in _find_entry(entries, target_action)
        ]
        finish.mark_unfinished(self.dataset, self.run, reviewed_sample_ids)
        undone = [
            LogUpdate(
                box,
                undo,
                _compute_reverted_attributes(box, entries, target_action),
                is_removed=len(entries) == 1 and "new" in entries[0],
            )
            for box, entries in affected
        ]
        commit_changes(self.dataset, Changes(log=LogEntries(self.field, undone)))
        return len(undone)

    @property
    def summary(self) -> str:
        groups = self.groups()
        pending_count = sum(len(group.boxes) for group in groups)
        reviewed_count = sum(group.reviewed for group in groups)
        return (
            f"The queue has {format_count(pending_count, 'box')} to review in {format_count(len(groups), 'group')}; "
            f"{reviewed_count:,} are done."
        )

    def rows(self) -> list[tuple[object, ...]]:
        return [(group.title, str(len(group.boxes)), str(group.reviewed)) for group in self.groups()]


def _to_log_entry(decision: Decision) -> store.Entry:
    return {"verdict": decision.verdict.value, "class": decision.class_name}


def collect_label_edits(dataset: fo.Dataset, run: Run) -> list[LogUpdate]:
    """Return the log updates for the unreviewed queued boxes whose labels were edited in the App."""
    is_queued = {run.get_attribute_name("rank"): {"$gte": 0}}
    action = store.create_action("the App's editor")
    updates = []
    for box in store.find_boxes(dataset, run.pred_field, is_queued, ["label", "review_verdict"]):
        if not box.get("review_verdict") and (decision := infer_label_decision(run, box.get("label"))):
            entry = action | _to_log_entry(decision)
            updates.append(LogUpdate(box, entry, get_verdict_attributes([entry])))
    return updates


def _clip_bounding_box(bounding_box: Sequence[float]) -> list[float]:
    normalized_box = np.array(bounding_box, dtype=float)
    if normalized_box.shape == (4,) and (np.abs(normalized_box) <= _MAX_NORMALIZED_COORDINATE).all():
        corners = to_xyxy(normalized_box).clip(0, 1)
        if (corners[2:] > corners[:2]).all():
            return to_xywh(corners).tolist()
    raise InvalidArgumentError(
        f"`bounding_box` must be [x, y, width, height], normalized to [0, 1]; got {list(bounding_box)}."
    )


def get_redraw_verdict(old_box: Sequence[float], new_box: Sequence[float]) -> str:
    """Return the verdict for the old box of a redraw: `background` if the new box is on a different object."""
    overlap = compute_iou(to_xyxy(np.array(old_box)), to_xyxy(np.array(_clip_bounding_box(new_box))))
    return (Verdict.BAD_BOX if overlap >= MIN_REPLACEMENT_IOU else Verdict.BACKGROUND).value


def _find_entry(entries: list[store.Entry], action: str) -> store.Entry:
    return next(entry for entry in entries if entry["action"] == action)


def _compute_reverted_attributes(box: Box, entries: list[store.Entry], action: str) -> dict[str, object]:
    """Return the box's attributes after `action` is undone. A later change of group is kept."""
    undone = _find_entry(entries, action)
    if "verdict" in undone:
        return get_verdict_attributes([entry for entry in entries if entry is not undone])
    is_unchanged = all(box.get(name) == value for name, value in undone["set"].items())
    return undone["was"] if is_unchanged else {}
