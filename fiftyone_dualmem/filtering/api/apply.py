"""Apply a filter: store a score and a suppression flag on each unknown box. No box is deleted."""

import logging
from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import (
    InvalidArgumentError,
    format_names,
)
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.filtering.api.changes import compute_filter_columns, plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.embedding import summarize_embeddings
from fiftyone_dualmem.filtering.api.precomputed_embeddings import (
    require_same_embedding_model,
    stage_precomputed_embeddings,
)
from fiftyone_dualmem.filtering.api.scores import (
    ensure_scores,
    get_scorable_mask,
    predict_object_probabilities,
    score_stored_embeddings,
)
from fiftyone_dualmem.filtering.drift import Drift
from fiftyone_dualmem.filtering.model import Filter, to_filter
from fiftyone_dualmem.filtering.results import ApplyResult
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import Run, find_run, open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset


@with_dataset_lock
def apply_filter(
    samples: SampleCollection,
    pred_field: str,
    *,
    filter: Filter | PathLike | None = None,
    alpha: float | None = None,
    embeddings: PathLike | None = None,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    ray: str | None = None,
    cache: bool = False,
    progress: Progress = None,
) -> ApplyResult:
    """Set `<key>_score` and `<key>_suppressed` on each unknown box, and compute any missing embeddings.

    A run has one filter and one budget. If either changes, already filtered boxes outside the view are updated too.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        filter: a filter or its path, which replaces the run's. By default, the run's filter.
        alpha: a new budget. Up-to-date scores are reused, so only the thresholds are recomputed.
        embeddings: as in `compute_embeddings`, for a filter that was fitted on precomputed embeddings.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of image-loading threads.
        ray: a Ray cluster's address, or "local".
        cache: also store the embeddings in the user's cache directory.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.apply_filter(dataset, "predictions", filter="filter.safetensors", alpha=0.05)
        ```
    """
    execution = ExecutionOptions(batch_size, num_workers, ray, cache, progress)
    new_filter = to_filter(filter)
    run = open_run(samples, pred_field, key, may_start=new_filter is not None)
    context = read_run_context(samples, configure_run_for_filter(run, new_filter) if new_filter else run)
    context = attach_filter(context, new_filter, alpha, embeddings)
    scores = ensure_scores(context, execution)
    result = summarize_application(context, scores, find_drift(context))
    commit_changes(context.dataset, plan_run_changes(context, execution, scores=scores))
    if result.drift and result.drift.found:
        logging.getLogger(__name__).warning(result.drift.warning)
    return result


@with_dataset_lock
def change_budget(samples: SampleCollection, alpha: float, *, key: str = DEFAULT_KEY) -> ApplyResult:
    """Set a run's `alpha`, and update the suppression flag of every scored box in the dataset. Nothing is embedded.

    Args:
        samples: a dataset or a view.
        alpha: the largest fraction of novel boxes that may be suppressed.
        key: the run's name.

    Example:
        ```python
        dm.change_budget(dataset, 0.2)
        ```
    """
    execution = ExecutionOptions()
    context = attach_filter(read_run_context(get_root_dataset(samples), find_run(samples, key)), None, alpha, None)
    predictions = context.predictions
    has_score = np.not_equal(context.boxes.attrs["score"], np.array(None)) & get_scorable_mask(context)
    context = context.with_visible_mask(has_score | (predictions.unknown & ~predictions.passes_prefilter))
    scores = score_stored_embeddings(context, execution)
    result = summarize_application(context, scores)
    commit_changes(context.dataset, plan_run_changes(context, execution, scores=scores))
    return result


def configure_run_for_filter(run: Run, fitted_filter: Filter) -> Run:
    """Return `run` with the pre-filter and the known classes of `fitted_filter`."""
    if run.gt_field and run.known_classes != fitted_filter.known_classes:
        differing_classes = sorted(set(run.known_classes) ^ set(fitted_filter.known_classes))
        raise InvalidArgumentError(
            f"The filter and the run {run.key!r} disagree on whether these classes are known: "
            f"{format_names(differing_classes)}.",
            hint="Use another `key`, or run `tag_unknowns` with the filter's `known_classes`.",
        )
    return replace(run, prefilter=fitted_filter.prefilter, known_classes=fitted_filter.known_classes)


def attach_filter(
    context: RunContext, new_filter: Filter | None, alpha: float | None, embeddings: PathLike | None
) -> RunContext:
    """Return `context` with `new_filter` or else the run's filter, validated against the boxes, at budget `alpha`."""
    fitted_filter = new_filter or context.require_filter()
    if alpha is not None:
        fitted_filter = fitted_filter.with_alpha(alpha)
    fitted_filter.require_detector(context.boxes.label[context.predictions.context.known])
    if embeddings is not None and context.predictions.passes_prefilter.any():
        if not fitted_filter.critic.is_precomputed:
            raise InvalidArgumentError(
                f"The filter computes its own embeddings with {fitted_filter.critic.model}.", hint="Omit `embeddings`."
            )
        stage_precomputed_embeddings(context, fitted_filter.critic, embeddings, fitted_filter)
    if fitted_filter.critic.is_precomputed and (new_filter or embeddings is not None):
        require_same_embedding_model(context, fitted_filter)
    return context.with_filter(fitted_filter)


def summarize_application(context: RunContext, scores: FloatArray, drift: Drift | None = None) -> ApplyResult:
    fitted_filter = context.require_filter()
    predictions = context.predictions
    columns = compute_filter_columns(context, scores)
    copied_attrs = {name: context.boxes.attrs[name] for name in ("id", "tag", "verdict")}
    scored_boxes = replace(context.boxes, attrs={**copied_attrs, "score": scores, "suppressed": columns["suppressed"]})
    probabilities = predict_object_probabilities(context, scores)
    scored_boxes = scored_boxes.with_attrs(
        object=probabilities * (fitted_filter.get_object_mask(probabilities, scores) & predictions.passes_prefilter)
    )
    return ApplyResult(
        boxes=int(predictions.unknown.sum()),
        suppressed=int(scored_boxes.get_flag("suppressed").sum()),
        cut=int((predictions.unknown & ~predictions.passes_prefilter).sum()),
        filter=fitted_filter,
        embedded=summarize_embeddings(context, fitted_filter.critic, predictions.passes_prefilter & np.isnan(scores)),
        marks=scored_boxes,
        drift=drift,
    )


def find_drift(context: RunContext) -> Drift | None:
    """Return the drift of the held-out images, or None if none has embeddings.

    An image with hidden boxes that are not embedded is skipped, because its visible boxes are a biased sample.
    """
    fitted_filter = context.require_filter()
    predictions = context.predictions
    stream = predictions.context.stream
    has_embedding = stream & context.embeddings.has_embeddings(fitted_filter.critic)
    is_fully_embedded = context.boxes.count_per_image(stream & ~has_embedding & ~predictions.visible) == 0
    rows = predictions.sample_rows(has_embedding & (context.held_out & is_fully_embedded)[context.boxes.image_index])
    if not len(rows):
        return None
    return fitted_filter.drift_reference.measure_drift(
        context.compute_features(fitted_filter.critic, rows), context.compute_pixel_statistics(rows)
    )
