"""Select a critic, and compute and incrementally store the embeddings that are missing."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, iterate_chunks
from fiftyone_dualmem.core.errors import (
    InvalidFileError,
    StaleResultError,
)
from fiftyone_dualmem.core.geometry import compute_area
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.filtering.api.precomputed_embeddings import (
    get_source_name,
    require_precomputed,
    stage_precomputed_embeddings,
)
from fiftyone_dualmem.filtering.presets import get_preset
from fiftyone_dualmem.filtering.results import EmbeddingResult
from fiftyone_dualmem.io import unreadable
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.models.encoders import Critic, get_critic, make_precomputed_critic
from fiftyone_dualmem.models.encoders.revisions import (
    CachedRevisions,
    has_revision_changed,
    load_current_revision,
    require_fitted_weights,
)
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.progress import create_progress_bar

_SAVE_INTERVAL_SECONDS = 5


def choose_critic(
    context: RunContext, name: str | None, embeddings: PathLike | None, preset: str
) -> tuple[RunContext, Critic]:
    """Return the updated context and the critic: the one named now, else the one selected before, else the preset's."""
    run = context.run
    if embeddings is not None:
        critic = make_precomputed_critic(name or get_source_name(embeddings))
        stage_precomputed_embeddings(context, critic, embeddings)
    elif name is not None:
        matching_critics = [
            critic for critic in context.critics if critic.name in (name, make_precomputed_critic(name).name)
        ]
        critic = matching_critics[0].latest_version if matching_critics else get_critic(name)
    elif run.selected_critic and (run.selected_critic.is_precomputed or preset != "paper"):
        critic = run.selected_critic.latest_version
    else:
        critic = get_critic(get_preset(preset).critic)
        return context.with_run(run.with_critic(critic)), critic
    return context.with_run(replace(run.with_critic(critic), selected_critic=critic)), critic


def ensure_embeddings(
    context: RunContext,
    critic: Critic,
    requested_mask: BoolArray,
    execution: ExecutionOptions,
    stage: str = "Embedding",
) -> BoolArray:
    """Compute the missing embeddings in `requested_mask`, and return the requested boxes that now have one."""
    if critic.is_precomputed:
        require_precomputed(context, critic, requested_mask)
    compute_missing(context, critic, requested_mask, execution, stage)
    has_embedding = requested_mask & context.embeddings.has_embeddings(critic)
    require_any_embedding(context, requested_mask, has_embedding)
    return has_embedding


def require_any_embedding(context: RunContext, requested_mask: BoolArray, has_embedding: BoolArray) -> None:
    if requested_mask.any() and not has_embedding.any():
        paths = context.boxes.images.path[np.unique(context.boxes.image_index[requested_mask])]
        raise InvalidFileError(
            "No box could be embedded: the boxes are empty, or the images cannot be read "
            f"({unreadable.describe_images(paths.tolist())})."
        )


def compute_missing(
    context: RunContext,
    critic: Critic,
    requested_mask: BoolArray,
    execution: ExecutionOptions,
    stage: str = "Embedding",
) -> None:
    store = context.embeddings
    has_pixels = compute_area(context.boxes.xyxy.clip(0, context.boxes.scale)) > 0
    missing_mask = (
        requested_mask
        & has_pixels
        & ~store.has_embeddings(critic)
        & (context.scope.keys >= 0)[context.boxes.image_index]
    )
    require_fitted_weights(critic, store.get_revision(critic))
    if critic.is_precomputed or not missing_mask.any():
        return
    store.require_writable(critic)
    revision = _resolve_revision(context, critic, missing_mask, execution)
    _require_stored_weights(context, critic, revision)
    require_fitted_weights(critic, revision)
    batches = _iterate_embeddings(context, replace(critic, revision=revision), missing_mask, execution, stage)
    for batch_index, (rows, embeddings) in enumerate(batches):
        if batch_index == 0:  # the dimension is known only after the first batch
            store.check_document_size(critic, missing_mask, embeddings.shape[1])
            store.record_revision(critic, revision)
        store.put_embeddings(critic, rows, embeddings)


def _resolve_revision(context: RunContext, critic: Critic, missing_mask: BoolArray, execution: ExecutionOptions) -> str:
    """Return the revision of the weights for the missing embeddings. No model is loaded if all of them are cached."""
    on_cpu = bool(execution.cluster.address)
    if not execution.cache:
        return load_current_revision(critic, on_cpu)
    cached_revisions = CachedRevisions(Cache(), critic)
    if last_revision := cached_revisions.get_last_revision():
        keys = cached_revisions.compute_cache_keys(context.embeddings.get_expected_fingerprints(critic), last_revision)
        if all(
            None not in cached_revisions.cache.get_values(keys[chunk])
            for chunk in iterate_chunks(np.flatnonzero(missing_mask))
        ):
            return last_revision
    revision = load_current_revision(critic, on_cpu)
    cached_revisions.record_revision(revision)
    return revision


def _require_stored_weights(context: RunContext, critic: Critic, revision: str) -> None:
    store = context.embeddings
    if has_revision_changed(store.get_revision(critic), revision):
        paths = [store.get_path(critic), f"{store.get_path(critic)}_stamp"]
        raise StaleResultError(
            f"The weights of {critic.model} have changed since this dataset's embeddings were computed.",
            hint=f"Restore the previous weights, or delete the embeddings with dataset.delete_sample_fields({paths}) "
            "and run `fit_filter` again.",
        )


def _iterate_embeddings(
    context: RunContext, critic: Critic, missing_mask: BoolArray, execution: ExecutionOptions, stage: str
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield rows with their embeddings: first from the user's cache, if enabled, and then from the model."""
    keys = context.embeddings.get_expected_fingerprints(critic)
    cache = Cache() if execution.cache else None
    uncached_mask = missing_mask.copy()
    if cache:
        keys = CachedRevisions(cache, critic).compute_cache_keys(keys, critic.revision)
        for chunk in iterate_chunks(np.flatnonzero(missing_mask)):
            hits, embeddings = cache.get_embeddings(keys[chunk])
            uncached_mask[chunk[hits]] = False
            if len(hits):
                yield chunk[hits], embeddings
    if not uncached_mask.any():
        return
    for rows, embeddings in _merge_results(_run_encoder(context, critic, uncached_mask, execution, stage)):
        if cache:
            cache.put_embeddings(keys[rows], embeddings)
        context.embeddings.computed += len(rows)
        yield rows, embeddings


def _run_encoder(
    context: RunContext, critic: Critic, requested_mask: BoolArray, execution: ExecutionOptions, stage: str
) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield rows with their embeddings from the critic's model, labeled images first."""
    from fiftyone_dualmem.models.embedding import embed_rows

    boxes = replace(context.boxes, attrs={"row": np.arange(len(context.boxes))})[requested_mask]
    is_labeled = context.truth.complete[boxes.image_index]
    cluster = execution.cluster
    parts = boxes[is_labeled], boxes[~is_labeled]
    tasks = (part[rows].drop_empty_images() for part in parts for rows in cluster.partition_rows(part.image_index))
    embed_task = partial(embed_rows, critic, execution.batch_size, execution.num_workers)
    with create_progress_bar(stage, len(boxes), execution.progress) as bar:
        for rows, embeddings in cluster.map_tasks(embed_task, tasks, gpu=True):
            yield rows, embeddings
            bar.update(len(rows))
        bar.set_iteration(bar.total)


def _merge_results(results: Iterator[tuple[IntArray, FloatArray]]) -> Iterator[tuple[IntArray, FloatArray]]:
    """Concatenate `results` into one batch for each save interval. On an error, yield the buffer before raising."""
    buffer: list[tuple[IntArray, FloatArray]] = []

    def flush_buffer() -> tuple[IntArray, FloatArray]:
        rows, embeddings = zip(*buffer, strict=True)
        buffer.clear()
        return np.concatenate(rows), np.concatenate(embeddings)

    deadline = time.monotonic() + _SAVE_INTERVAL_SECONDS
    try:
        for rows, embeddings in results:
            if len(rows):
                buffer.append((rows, embeddings))
            if buffer and time.monotonic() > deadline:
                yield flush_buffer()
                deadline = time.monotonic() + _SAVE_INTERVAL_SECONDS
    finally:
        if buffer:
            yield flush_buffer()


def summarize_embeddings(context: RunContext, critic: Critic, failed_mask: BoolArray) -> EmbeddingResult:
    """Return the counts of computed, reused and failed embeddings."""
    computed_count = context.embeddings.computed
    embedded_count = int((context.predictions.passes_prefilter & ~failed_mask).sum())
    image_names = context.boxes.images.name[np.unique(context.boxes.image_index[failed_mask])]
    return EmbeddingResult(
        critic, computed_count, max(embedded_count - computed_count, 0), int(failed_mask.sum()), list(image_names)
    )
