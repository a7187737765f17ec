"""Marking images as finished: the reviewer states that they have no unreviewed object."""

import getpass
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

import fiftyone as fo
from bson import ObjectId

from fiftyone_dualmem.core.arrays import Array, to_object_array
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.review.api.state import (
    get_finished_mask,
    get_pending_mask,
    get_started_mask,
    read_completed_classes,
)
from fiftyone_dualmem.storage import attributes
from fiftyone_dualmem.storage.boxes import read_boxes, read_image_attribute
from fiftyone_dualmem.storage.commit import Changes, ImageColumns, commit_changes
from fiftyone_dualmem.storage.commit.saved_views import save_view
from fiftyone_dualmem.storage.runs import Run, open_run
from fiftyone_dualmem.storage.selection import (
    GuardedView,
    SampleCollection,
    SampleSelection,
    get_root_dataset,
    list_sample_ids,
)


@dataclass(frozen=True, repr=False)
class FinishResult(TabularResult):
    images: int
    waiting: int  # images that were skipped because they have pending boxes
    unseen: int  # images that were skipped because they have no review decision
    may_hold_more: bool = False

    @property
    def summary(self) -> str:
        parts = [f"Marked {format_count(self.images, 'image')} as finished."]
        if self.may_hold_more:
            parts.append("They may contain objects that were never queued. `complete_classes` searches for those.")
        if self.waiting:
            parts.append(
                f"Skipped {format_count(self.waiting, 'image')} with boxes left to review. `complete_classes` queues "
                "the relevant boxes, and `force=True` ignores them."
            )
        if self.unseen:
            parts.append(f"Skipped {format_count(self.unseen, 'image')} without a review decision.")
        return " ".join(parts)


def images_to_finish(
    samples: SampleCollection, pred_field: str, *, save: bool = False, key: str = DEFAULT_KEY
) -> fo.DatasetView:
    """Return the started but unfinished images with their pending boxes, ordered by the number of those boxes.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        save: also store a saved view of these images, which replaces the run's previous one and hides only
            reviewed boxes.
        key: the run's name.

    Example:
        ```python
        view = dm.images_to_finish(dataset, "predictions")
        ```
    """
    context = read_run_context(samples, open_run(samples, pred_field, key), proposals=True)
    boxes = context.boxes
    image_mask = get_started_mask(context) & ~get_finished_mask(context)
    is_pending = get_pending_mask(context) & image_mask[boxes.image_index]
    view = GuardedView(context.dataset).select(list(map(str, boxes.images.id[image_mask])))
    view = view.filter_labels(pred_field, _build_id_filter(boxes.attrs["id"][is_pending].tolist()), only_matches=False)
    pending_count = fo.ViewField(f"{pred_field}.detections").length()
    view = view.sort_by([(pending_count, 1), ("id", 1)])
    if save:
        commit_changes(context.dataset, Changes())  # synchronizes the review log
        # A loaded view has no guard against `save()`, so it hides only boxes that the review log can restore.
        is_shown = ~fo.ViewField("review_verdict").exists() | _build_id_filter(boxes.attrs["id"][is_pending].tolist())
        saved_view = context.dataset.select(view.values("id"), ordered=True)
        saved_view = saved_view.filter_labels(pred_field, is_shown, only_matches=False)
        save_view(context.dataset, context.run, "images to finish", "Fewest boxes left first", saved_view)
    return view


def _build_id_filter(ids: Sequence[ObjectId]) -> fo.ViewExpression:
    """MongoDB hashes the list of a subset test once, whereas `is_in` scans the list for every box."""
    box_id = fo.ViewExpression([fo.ViewField("_id")])
    return box_id.is_subset(ids)


def finish_images(
    samples: SampleCollection,
    pred_field: str,
    *,
    force: bool = False,
    reviewer: str | None = None,
    key: str = DEFAULT_KEY,
) -> FinishResult:
    """Mark the images that have no pending box as finished, and record the reviewer and the time.

    Finished images can be exported as a training set, but their labels do not count as complete ground truth. An
    image without a review decision is never finished: review one of its boxes, or call `confirm_images`.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        force: also finish images with pending boxes, which training will treat as background.
        reviewer: who is recorded as the reviewer.
        key: the run's name.

    Example:
        ```python
        dm.finish_images(dataset, "predictions", reviewer="kim")
        ```
    """
    context = read_run_context(samples, open_run(samples, pred_field, key), proposals=True)
    is_unfinished = context.predictions.predicted & ~get_finished_mask(context)
    is_started = get_started_mask(context)
    is_ready = is_unfinished & is_started & (force | (context.boxes.count_per_image(get_pending_mask(context)) == 0))
    finished_columns = make_finished_columns(
        context.run, context.scope.images.id[is_ready], reviewer or getpass.getuser()
    )
    commit_changes(
        context.dataset, Changes(image_columns=[finished_columns], requires_persistence=bool(is_ready.any()))
    )
    is_unreviewed = is_unfinished & ~is_started & ~context.truth.complete
    is_unsearched = is_ready & ~read_completed_classes(context).astype(bool)
    return FinishResult(
        int(is_ready.sum()),
        int((is_unfinished & is_started & ~is_ready).sum()),
        int(is_unreviewed.sum()),
        bool(context.run.discovery and is_unsearched.any()),
    )


def confirm_images(
    samples: SampleCollection, pred_field: str, *, reviewer: str | None = None, key: str = DEFAULT_KEY
) -> FinishResult:
    """Record that you inspected these images in full, and that every object of your classes has a box.

    Draw the missing boxes first. This finishes the images, and also confirms them for `build_check`.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        reviewer: who is recorded as the reviewer.
        key: the run's name.

    Example:
        ```python
        dm.confirm_images(dataset.match_tags("seen"), "predictions", reviewer="kim")
        ```
    """
    run = open_run(samples, pred_field, key)
    selection = SampleSelection(samples)
    ids = selection.images.id[read_boxes(selection, pred_field)[1]]
    confirmed_values = {"confirmed_at": to_object_array([datetime.now(timezone.utc)] * len(ids))}
    finished_columns = make_finished_columns(run, ids, reviewer or getpass.getuser())
    columns = [finished_columns, ImageColumns(pred_field, ids, confirmed_values, attributes.CONFIRMED)]
    commit_changes(selection.dataset, Changes(image_columns=columns, requires_persistence=True))
    return FinishResult(len(ids), 0, 0)


def reopen_images(samples: SampleCollection, pred_field: str, *, key: str = DEFAULT_KEY) -> int:
    """Mark finished images as unfinished, and return their number.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        key: the run's name.

    Example:
        ```python
        dm.reopen_images(dataset.match_tags("redo"), "predictions")
        ```
    """
    return mark_unfinished(get_root_dataset(samples), open_run(samples, pred_field, key), list_sample_ids(samples))


def mark_unfinished(dataset: fo.Dataset, run: Run, sample_ids: Sequence[ObjectId]) -> int:
    selection = SampleSelection(dataset, sample_ids)
    ids = selection.images.id[read_image_attribute(selection, run.pred_field, "finished_at").astype(bool)]
    commit_changes(dataset, Changes(image_columns=[make_finished_columns(run, ids, None)]))
    return len(ids)


def finish_completed_images(dataset: fo.Dataset, run: Run, sample_ids: Sequence[ObjectId], reviewer: str) -> None:
    """Finish those of `sample_ids` that have no pending box."""
    if not sample_ids:
        return
    context = read_run_context(dataset, run, only=sample_ids, proposals=True)
    is_ready = (
        get_started_mask(context)
        & ~get_finished_mask(context)
        & (context.boxes.count_per_image(get_pending_mask(context)) == 0)
    )
    commit_changes(
        dataset, Changes(image_columns=[make_finished_columns(run, context.scope.images.id[is_ready], reviewer)])
    )


def make_finished_columns(run: Run, ids: Array, reviewer: str | None) -> ImageColumns:
    """Return the columns that mark the images as finished, or as unfinished if `reviewer` is None."""
    finished_at = datetime.now(timezone.utc) if reviewer else None
    values = {
        "finished_by": to_object_array([reviewer] * len(ids)),
        "finished_at": to_object_array([finished_at] * len(ids)),
    }
    return ImageColumns(run.pred_field, ids, values, attributes.FINISHED)
