"""Read and validate precomputed embeddings, from a file or from a box attribute."""

import os
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.errors import (
    ConflictError,
    InvalidArgumentError,
    InvalidFileError,
    MissingPrerequisiteError,
    format_names,
)
from fiftyone_dualmem.core.hashing import hash_rows
from fiftyone_dualmem.filtering.api.context import RunContext, read_filter
from fiftyone_dualmem.filtering.base import validate_dimensions
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.io.codecs.vectors import read_embeddings
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.npz import MappedArray
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.storage import embeddings as embedding_storage
from fiftyone_dualmem.storage import fields, runs

_MAX_COMPARISON_COUNT = 256  # boxes
_MIN_COMPARISON_COUNT = 50  # calibration boxes that are needed to detect another model
_SAME_MODEL_COSINE = 0.99  # minimum cosine between two embeddings of one box by one model


def get_source_name(source: PathLike) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(
            f"`embeddings` must be the path of an .npz file or the name of an attribute; got {type(source).__name__}."
        )
    return Path(source).stem


def stage_precomputed_embeddings(
    context: RunContext, critic: Critic, source: PathLike, fitted_filter: Filter | None = None
) -> None:
    """Match the embeddings in `source` to boxes, and stage them for the commit. `fitted_filter` will score them."""
    store = context.embeddings
    rows = np.flatnonzero(context.predictions.passes_prefilter)
    embeddings, row_indices = _read_source(context, rows, source)
    source_indices = np.full(len(context.boxes), -1)
    source_indices[rows] = row_indices
    if not (source_indices >= 0).any():
        ids = format_names(context.boxes.attrs["source_id"][rows], 3)
        raise InvalidFileError(f"{source} has no embedding for any unknown box. Their source ids are {ids}.")
    if fitted_filter:
        validate_dimensions(fitted_filter.dimensions, embeddings.shape[1])

    is_stored = store.has_embeddings(critic)
    compared_rows = np.flatnonzero(is_stored & (source_indices >= 0))[:_MAX_COMPARISON_COUNT]
    if len(compared_rows):
        old = store.read_embeddings(critic, compared_rows)
        new = embeddings[source_indices[compared_rows]]
        is_same_model = (
            old.shape == new.shape
            and np.nanmedian((normalize_rows(old) * normalize_rows(new)).sum(axis=1)) >= _SAME_MODEL_COSINE
        )
        replaces_all = context.scope.is_full_dataset and not (is_stored & (source_indices < 0)).any()
        if not is_same_model and not (
            replaces_all and fitted_filter and _is_correction(context, fitted_filter, old, new)
        ):
            raise ConflictError(
                f"The embeddings in {source} differ from those stored under the name {critic.name!r}, so they are "
                "from another model.",
                hint="Give them another name with `critic`, and fit a filter on them.",
            )
    store.stage_embeddings(critic, embeddings, source_indices)


def _is_correction(context: RunContext, fitted_filter: Filter, old: FloatArray, new: FloatArray) -> bool:
    """Return whether `new` should replace `old`: no other filter uses `old`, and `new` is closer to the memories."""
    for run in runs.read_runs(context.dataset):
        other_filter = read_filter(context.dataset, run) if run.pred_field == context.run.pred_field else None
        if other_filter and other_filter.critic == fitted_filter.critic and other_filter.id != fitted_filter.id:
            return False
    if old.shape[1] != fitted_filter.dimensions:
        return True
    return bool(
        np.median(_compute_max_similarity(fitted_filter, new)) > np.median(_compute_max_similarity(fitted_filter, old))
    )


def require_same_embedding_model(context: RunContext, fitted_filter: Filter) -> None:
    """Raise if the precomputed embeddings are detectably from another model than the filter's.

    The checks are the dimension, and the similarity to the memories for the filter's own calibration boxes.
    """
    has_embedding = context.predictions.passes_prefilter & context.embeddings.has_embeddings(fitted_filter.critic)
    if not has_embedding.any():
        return
    first_embedding = context.embeddings.read_embeddings(fitted_filter.critic, np.flatnonzero(has_embedding)[:1])
    validate_dimensions(fitted_filter.dimensions, first_embedding.shape[1])
    boxes = context.boxes
    examples = fitted_filter.examples
    example_hashes = hash_rows(0, examples.images.id[examples.image_index], *examples.xyxy.T)
    rows = np.flatnonzero(
        has_embedding & np.isin(hash_rows(0, context.scope.keys[boxes.image_index], *boxes.xyxy.T), example_hashes)
    )
    rows = rows[:: len(rows) // _MAX_COMPARISON_COUNT + 1]
    if (
        len(rows) >= _MIN_COMPARISON_COUNT
        and _compute_max_similarity(fitted_filter, context.embeddings.read_embeddings(fitted_filter.critic, rows)).max()
        < _SAME_MODEL_COSINE
    ):
        raise InvalidArgumentError(
            f"The embeddings {fitted_filter.critic.name!r} do not match the filter's stored embeddings "
            "of the calibration boxes.",
            hint="Pass embeddings from the same model, or run `fit_filter` again.",
        )


def _compute_max_similarity(fitted_filter: Filter, embeddings: FloatArray) -> FloatArray:
    """Return each embedding's highest cosine similarity to an entry of the filter's memories."""
    embeddings = np.nan_to_num(embeddings)
    zeros = np.zeros(len(embeddings), dtype=np.int64)
    neighbors = fitted_filter.scorer.find_neighbors(
        BoxFeatures(embeddings, zeros, embeddings[:, :0], zeros, embeddings[:, :0])
    )
    return np.maximum(neighbors["pos"][0][:, 0], neighbors["neg"][0][:, 0])


def require_precomputed(context: RunContext, critic: Critic, requested_mask: BoolArray) -> None:
    if requested_mask.any() and not (requested_mask & context.embeddings.has_embeddings(critic)).any():
        raise make_missing_embeddings_error(critic)


def make_missing_embeddings_error(critic: Critic) -> MissingPrerequisiteError:
    return MissingPrerequisiteError(
        f"The embeddings {critic.name!r} are precomputed, and these boxes have none.", hint="Pass them as `embeddings`."
    )


def _read_source(context: RunContext, rows: IntArray, source: PathLike) -> tuple[FloatArray | MappedArray, IntArray]:
    """Return the embeddings in `source`, and the index of each of `rows` among them, or -1."""
    field = context.run.pred_field
    is_attribute = get_source_name(source) == source and str(source).isidentifier() and not Path(source).is_file()
    if not is_attribute:
        predictions = context.predictions
        last_positional_id = fields.read_last_positional_id(context.dataset, field)
        return read_embeddings(
            source, context.boxes, predictions.passes_prefilter, predictions.context.known, last_positional_id
        )
    try:
        embeddings = embedding_storage.read_embeddings(
            context.dataset, field, context.boxes[rows], str(source), np.float32
        )
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The attribute {source!r} does not contain embeddings: {error}") from None
    if np.isnan(embeddings).all():
        raise InvalidArgumentError(
            f"`embeddings` is {source!r}, which is neither a file nor an attribute of the unknown boxes."
        )
    return embeddings, np.arange(len(rows))
