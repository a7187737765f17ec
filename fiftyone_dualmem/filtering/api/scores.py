"""Read a run's up-to-date scores, and compute the missing or stale ones."""

from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, iterate_chunks
from fiftyone_dualmem.core.errors import (
    InvalidFileError,
    MissingPrerequisiteError,
    format_count,
)
from fiftyone_dualmem.core.hashing import hash_image_boxes, hash_rows, hash_values
from fiftyone_dualmem.filtering.api.context import RunContext, read_filter
from fiftyone_dualmem.filtering.api.embedding import compute_missing, require_any_embedding
from fiftyone_dualmem.filtering.api.precomputed_embeddings import make_missing_embeddings_error
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.io import unreadable
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC, Critic
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import runs
from fiftyone_dualmem.storage.progress import create_progress_bar

_MAX_CONCURRENT_TASKS = 128  # each task holds its embeddings in memory


def compute_context_fingerprints(context: RunContext) -> IntArray:
    """Return, for each box, a hash of all boxes of its image, on which its score depends."""
    return hash_image_boxes(context.boxes, context.predictions.context.known)[context.boxes.image_index]


def compute_score_fingerprints(context: RunContext, fitted_filter: Filter) -> IntArray:
    columns = [context.embeddings.get_fingerprints(fitted_filter.critic), compute_context_fingerprints(context)]
    if fitted_filter.query_dimensions:
        columns.append(context.embeddings.get_fingerprints(DETECTOR_QUERY_CRITIC))
    return hash_rows(fitted_filter.id, *columns)


def _has_valid_embedding(context: RunContext, critic: Critic) -> BoolArray:
    """Return which boxes have an up-to-date embedding.

    If the image is unreadable, the embedding cannot be validated. It is accepted if the box's score is up to date.
    """
    has_embedding = context.embeddings.has_embeddings(critic)
    unverifiable_mask = (
        ~has_embedding
        & (context.scope.keys < 0)[context.boxes.image_index]
        & (context.embeddings.get_fingerprints(critic) >= 0)
    )
    if not unverifiable_mask.any():
        return has_embedding
    stored_run = runs.read_run(context.dataset, context.run.key)
    stored_filter = read_filter(context.dataset, stored_run) if stored_run else None
    if stored_filter is None or critic not in (stored_filter.critic, DETECTOR_QUERY_CRITIC):
        return has_embedding
    return has_embedding | (
        unverifiable_mask & (context.boxes.attrs["stamp"] == compute_score_fingerprints(context, stored_filter))
    )


def get_scorable_mask(context: RunContext) -> BoolArray:
    """Return which boxes pass the pre-filter and have every embedding that the filter needs."""
    fitted_filter = context.require_filter()
    scorable_mask = context.predictions.passes_prefilter & _has_valid_embedding(context, fitted_filter.critic)
    if fitted_filter.query_dimensions:
        scorable_mask &= _has_valid_embedding(context, DETECTOR_QUERY_CRITIC)
    return scorable_mask


def read_current_scores(context: RunContext) -> FloatArray:
    """Return the stored scores that are up to date, and NaN for every other box."""
    attrs = context.boxes.attrs
    is_current = get_scorable_mask(context) & (
        attrs["stamp"] == compute_score_fingerprints(context, context.require_filter())
    )
    return np.where(is_current, attrs["score"].astype(float), np.nan)


def predict_object_probabilities(context: RunContext, scores: FloatArray) -> FloatArray:
    """Return each box's object probability. Boxes that a view hides take part in NMS with their stored scores."""
    visible_mask = context.predictions.visible
    if not visible_mask.all():
        scores = np.where(visible_mask, scores, read_current_scores(context.with_visible_mask(True)))
    return _predict_cached_probabilities(context, scores)


def _hash_probability_inputs(context: RunContext, scores: FloatArray) -> int:
    fitted_filter = context.require_filter()
    budget_key = fitted_filter.object_selector is None and fitted_filter.budget.hash_key
    return hash_values(fitted_filter.version, budget_key, scores, compute_context_fingerprints(context))


@cached(LRUCache(maxsize=1), key=_hash_probability_inputs, lock=Lock())  # one step needs the result several times
def _predict_cached_probabilities(context: RunContext, scores: FloatArray) -> FloatArray:
    return context.require_filter().predict_object_probabilities(context.predictions.context, scores)


def ensure_scores(context: RunContext, execution: ExecutionOptions) -> FloatArray:
    """Return the visible boxes' scores, computing missing embeddings. NaN if unscorable, or if there is no filter."""
    if (fitted_filter := context.filter) is None:
        return np.full(len(context.boxes), np.nan)
    requested_mask = context.predictions.passes_prefilter
    _require_readable_images(context)
    if (
        requested_mask.any()
        and fitted_filter.query_dimensions
        and not (requested_mask & _has_valid_embedding(context, DETECTOR_QUERY_CRITIC)).any()
    ):
        raise MissingPrerequisiteError(
            "The filter was fitted with the detector's query embeddings, and these boxes have none.",
            hint="Import them with `detector_features`.",
        )
    compute_missing(context, fitted_filter.critic, requested_mask, execution)
    has_embedding = requested_mask & _has_valid_embedding(context, fitted_filter.critic)
    if fitted_filter.critic.is_precomputed and requested_mask.any() and not has_embedding.any():
        raise make_missing_embeddings_error(fitted_filter.critic)
    require_any_embedding(context, requested_mask, has_embedding)
    return score_stored_embeddings(context, execution)


def _require_readable_images(context: RunContext) -> None:
    """Raise if stale scores cannot be recomputed, so that an unmounted disk does not clear the stored results."""
    boxes = context.boxes
    unreadable_mask = context.predictions.passes_prefilter & (context.scope.keys < 0)[boxes.image_index]
    unreadable_mask &= np.not_equal(boxes.attrs["score"], np.array(None))
    if unreadable_mask.any() and (stale_mask := unreadable_mask & ~get_scorable_mask(context)).any():
        paths = boxes.images.path[np.unique(boxes.image_index[stale_mask])]
        raise InvalidFileError(
            f"The scores on {format_count(len(paths), 'image')} must be recomputed, but the files cannot be read "
            f"({unreadable.describe_images(paths.tolist())}).",
            hint="Restore the files, or exclude these images with a view.",
        )


def score_stored_embeddings(context: RunContext, execution: ExecutionOptions) -> FloatArray:
    """Return the scores like `ensure_scores`, but from the stored embeddings only."""
    fitted_filter = context.require_filter()
    scores = read_current_scores(context)
    missing_rows = np.flatnonzero(get_scorable_mask(context) & np.isnan(scores))
    if not len(missing_rows):
        return scores
    group_ids = context.get_owner_keys(missing_rows)
    uses_queries = bool(fitted_filter.query_dimensions)
    tasks = (
        (rows, context.compute_features(fitted_filter.critic, rows, group_ids, uses_queries))
        for rows in iterate_chunks(missing_rows)
    )
    with create_progress_bar("Scoring", len(missing_rows), execution.progress) as bar:
        for rows, batch_scores in execution.cluster.map_tasks(
            fitted_filter.score_rows, tasks, gpu=False, max_concurrency=_MAX_CONCURRENT_TASKS
        ):
            scores[rows] = batch_scores
            bar.update(len(rows))
    return scores
