"""Plan the writes of a run's tags and filter results (score, suppression flag and object probability).

Settings belong to the whole run. When a step on a view changes them, the tags and results outside the view are
updated too, so that all of them reflect the same known classes, filter and budget.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, to_object_array
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import (
    compute_score_fingerprints,
    predict_object_probabilities,
    score_stored_embeddings,
)
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import attributes, runs
from fiftyone_dualmem.storage.boxes import fill_unselected_with_none, find_images_with_attribute, get_changed_mask
from fiftyone_dualmem.storage.commit import BoxColumns, Changes, ImageTag

Columns = dict[str, Array]
"""Attribute name, without the run key -> one value for each box."""


def compute_tag_columns(context: RunContext) -> Columns:
    tags = context.tags
    ground_truth = context.truth.boxes
    is_tagged = tags.tag != ""
    return {
        "tag": fill_unselected_with_none(tags.tag, is_tagged),
        "match_id": context.get_matched_values(to_object_array(map(str, ground_truth.attrs["id"]))),
        "match_label": context.get_matched_values(ground_truth.label),
        "match_iou": fill_unselected_with_none(tags.iou, is_tagged),
    }


def compute_filter_columns(context: RunContext, scores: FloatArray) -> Columns:
    fitted_filter = context.require_filter()
    predictions = context.predictions
    is_scored = ~np.isnan(scores)
    suppressed = fitted_filter.get_suppressed_mask(context.boxes, scores) | ~predictions.passes_prefilter
    return {
        "score": fill_unselected_with_none(scores, is_scored),
        "suppressed": fill_unselected_with_none(suppressed, predictions.unknown),
        "stamp": fill_unselected_with_none(compute_score_fingerprints(context, fitted_filter), is_scored),
    }


def _compute_result_columns(context: RunContext, scores: FloatArray) -> Columns:
    """Return the filter columns, and the probability of each box that is selected as an object."""
    probabilities = predict_object_probabilities(context, scores)
    is_object = context.require_filter().get_object_mask(probabilities, scores) & context.predictions.passes_prefilter
    return compute_filter_columns(context, scores) | {
        "object": fill_unselected_with_none(probabilities.round(5), is_object)
    }


def select_changed_columns(context: RunContext, columns: Mapping[str, Array]) -> BoxColumns:
    """Return the writes for the visible boxes whose stored values differ from `columns`."""
    run = context.run
    rows = get_changed_mask(context.boxes, columns) & context.predictions.visible
    boxes = context.boxes[rows]
    values = {run.get_attribute_name(name): column[rows] for name, column in columns.items()}
    is_first_write = np.equal(boxes.attrs[next(iter(columns))], np.array(None))
    return BoxColumns(run.pred_field, boxes, values, attributes.get_run_attributes(run.key, columns), is_first_write)


def plan_run_changes(
    context: RunContext, execution: ExecutionOptions, tagged: BoolArray | bool = False, scores: FloatArray | None = None
) -> Changes:
    """Return the writes of the run, its filter, the tags of the `tagged` boxes, and the visible boxes' `scores`."""
    run = context.run
    stored_run = runs.read_run(context.dataset, run.key)
    changes = Changes(run=run, filter=context.new_filter, embedding_stores=[context.embeddings])
    has_new_tag_settings = (
        stored_run is not None and stored_run.gt_field is not None and stored_run.tag_settings != run.tag_settings
    )
    has_new_filter_settings = stored_run is not None and stored_run.filter_settings != run.filter_settings
    if stored_run is None or stored_run.filter_id is None:  # a cloned view has filter results, but no run
        has_new_filter_settings = run.filter_id is not None

    if has_new_tag_settings:
        tagged = tagged | _get_tagged_image_box_mask(context)
    if np.any(tagged) and (run.gt_field or has_new_tag_settings):
        changes.box_columns.append(_plan_tag_changes(context.with_visible_mask(tagged)))
    if scores is not None and context.filter:
        changes.box_columns.append(select_changed_columns(context, _compute_result_columns(context, scores)))
    if has_new_filter_settings:
        updated_mask = context.predictions.visible & (scores is not None)
        changes.box_columns += _plan_result_updates(context, ~updated_mask, execution)

    if has_new_tag_settings:
        changes.box_columns += [
            _plan_tag_changes(outside_context.with_visible_mask(_get_tagged_image_box_mask(outside_context)))
            for outside_context in _iterate_outside_contexts(context, "tag")
        ]
    if has_new_filter_settings:
        for outside_context in _iterate_outside_contexts(context, "suppressed"):
            changes.box_columns += _plan_result_updates(
                outside_context, np.ones(len(outside_context.boxes), dtype=bool), execution
            )
    return changes


def plan_held_out_tag(context: RunContext) -> ImageTag:
    """Return the sample tag for the labeled images outside the calibration set, which the evaluation uses."""
    ids = context.scope.images.id
    is_held_out = context.complete & context.held_out
    return ImageTag(context.run.held_out_tag, ids[is_held_out], ids[~is_held_out])


def _plan_tag_changes(context: RunContext) -> BoxColumns:
    return select_changed_columns(context, compute_tag_columns(context))


def _get_tagged_image_box_mask(context: RunContext) -> BoolArray:
    boxes = context.boxes
    return (boxes.count_per_image(boxes.get_flag("tag")) > 0)[boxes.image_index]


def _plan_result_updates(context: RunContext, box_mask: BoolArray, execution: ExecutionOptions) -> list[BoxColumns]:
    """Update the results of the already filtered boxes in `box_mask`. Clear those of a box that has no embedding."""
    filtered_mask = box_mask & np.not_equal(context.boxes.attrs["suppressed"], np.array(None))
    if not filtered_mask.any():
        return []
    context = context.with_visible_mask(filtered_mask)
    scores = score_stored_embeddings(context, execution)
    columns = _compute_result_columns(context, scores)
    had_score = np.not_equal(context.boxes.attrs["score"], np.array(None))
    was_decided = had_score | context.boxes.get_flag("suppressed")
    columns["suppressed"][context.predictions.passes_prefilter & np.isnan(scores) & was_decided] = None
    columns["object"][np.isnan(scores)] = None
    return [select_changed_columns(context, columns)]


def _iterate_outside_contexts(context: RunContext, column: str) -> Iterator[RunContext]:
    """Yield a context for the images outside the selection where some box has a value in `column`, if any exist."""
    run = context.run
    if context.scope.is_full_dataset or not context.dataset.has_sample_field(
        f"{run.pred_field}.detections.{run.get_attribute_name(column)}"
    ):
        return
    image_ids = find_images_with_attribute(context.dataset, run.pred_field, run.get_attribute_name(column))
    if outside_ids := set(image_ids) - set(context.scope.images.id):
        outside_context = read_run_context(context.dataset, run, only=list(outside_ids))
        yield outside_context.with_filter(context.new_filter) if context.new_filter else outside_context
