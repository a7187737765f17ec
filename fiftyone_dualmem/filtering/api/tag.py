"""Tag each unknown box by matching it to the ground truth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import (
    format_count,
    format_names,
)
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.options import UNSET, ImageSelection, RunSettingsUpdate, Unset
from fiftyone_dualmem.filtering.api.settings import apply_settings
from fiftyone_dualmem.filtering.results import Decomposition
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection


@with_dataset_lock
def tag_unknowns(
    samples: SampleCollection,
    pred_field: str,
    gt_field: str = "ground_truth",
    *,
    known_classes: str | Sequence[str],
    unknown_label: str | Unset = UNSET,
    known_only: ImageSelection | None = None,
    empty: ImageSelection | None = None,
    top_k: int | Unset | None = UNSET,
    min_confidence: float | Unset | None = UNSET,
    scene_field: str | Unset | None = UNSET,
    key: str = DEFAULT_KEY,
) -> Decomposition:
    """Tag each unknown box `pos`, `known`, `neg` or `amb`, and store these settings for the run's later steps.

    An omitted setting keeps the run's value.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        gt_field: the field of labels.
        known_classes: the classes that the detector knows: a list, or a split such as "m-owodb/t1".
        unknown_label: the label of unknown boxes. For a new run, "unknown".
        known_only: images on which only the known classes are labeled. An empty list means none.
        empty: images without ground truth that are verified to contain no object.
        top_k: keep only this many unknown boxes on each image, by confidence. None keeps all.
        min_confidence: keep only the unknown boxes with at least this confidence. None keeps all.
        scene_field: a sample field that names each image's clip or camera, or "folder". Without one, and on images that
            have no value in it, scenes are found by image similarity.
        key: the run's name.

    Example:
        ```python
        print(dm.tag_unknowns(dataset, "predictions", "ground_truth", known_classes=["car", "tree"]))
        ```
    """
    update = RunSettingsUpdate(
        gt_field, known_classes, unknown_label, known_only, empty, top_k, min_confidence, scene_field
    )
    context = read_context_with_settings(samples, pred_field, key, update)
    decomposition = compute_decomposition(context)
    commit_changes(context.dataset, plan_run_changes(context, ExecutionOptions(), tagged=context.predictions.visible))
    return decomposition


def read_context_with_settings(
    samples: SampleCollection, pred_field: str, key: str, update: RunSettingsUpdate
) -> RunContext:
    """Return the context of the run with `update` applied. A run that does not exist is created in memory."""
    selection = SampleSelection(samples)
    run = open_run(samples, pred_field, key, may_start=True)
    context = read_run_context(selection, apply_settings(selection, run, update))
    context.require_unknowns()
    return context


def compute_decomposition(context: RunContext) -> Decomposition:
    """Return the tagged unknown boxes of the exhaustively labeled images."""
    attrs = {
        "id": context.boxes.attrs["id"],
        "tag": context.tags.tag,
        "match": context.tags.match,
        "match_label": context.get_matched_values(context.truth.boxes.label),
        "cut": ~context.predictions.passes_prefilter,
        "row": np.arange(len(context.boxes)),
    }
    boxes = replace(context.boxes, attrs=attrs)
    unknown_mask = context.predictions.unknown
    labeled_mask = unknown_mask & context.complete[boxes.image_index]

    notes = []
    known_labels = boxes.label[context.predictions.context.known]
    if unlisted_classes := sorted(set(known_labels[~is_in_classes(known_labels, context.run.known_classes)])):
        notes.append(
            f"The detector also predicts {format_names(unlisted_classes)}. Those are not known classes, so they "
            "count as novel."
        )
    if empty_image_count := int((context.complete & (boxes.count_per_image() == 0)).sum()):
        notes.append(
            f"The detector predicted no box on {format_count(empty_image_count, 'labeled image')}. "
            "They count in the metrics."
        )
    return Decomposition(
        boxes[labeled_mask], int(context.complete.sum()), int((unknown_mask & ~labeled_mask).sum()), notes
    )
