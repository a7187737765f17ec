"""Compute an embedding for each unknown box. Results are stored incrementally, so the step can resume."""

from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.embedding import choose_critic, ensure_embeddings, summarize_embeddings
from fiftyone_dualmem.filtering.api.options import UNSET, FitOptions, RunSettingsUpdate, Unset
from fiftyone_dualmem.filtering.api.tag import read_context_with_settings
from fiftyone_dualmem.filtering.results import EmbeddingResult
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.selection import SampleCollection


@with_dataset_lock
def compute_embeddings(
    samples: SampleCollection,
    pred_field: str,
    *,
    critic: str | None = None,
    embeddings: PathLike | None = None,
    unknown_label: str | Unset = UNSET,
    top_k: int | Unset | None = UNSET,
    min_confidence: float | Unset | None = UNSET,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    ray: str | None = None,
    cache: bool = False,
    progress: Progress = None,
) -> EmbeddingResult:
    """Compute an embedding for each unknown box that has no up-to-date one. Labeled images are processed first.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        critic: the model; by default the last one selected, else the default preset's. With `embeddings`, their name.
        embeddings: precomputed embeddings instead of a model: an .npz file with `ids` (source ids) and `vectors`, or
            the name of a box attribute.
        unknown_label: the label of unknown boxes. By default, the run's.
        top_k: the maximum number of unknown boxes to keep on each image. By default, the run's.
        min_confidence: the minimum confidence of an unknown box to keep. By default, the run's.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of image-loading threads.
        ray: the address of a Ray cluster to work on, or "local" to start one.
        cache: also read and write the embeddings in the user's cache directory, which outlives the dataset.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.compute_embeddings(dataset, "predictions", critic="siglip")
        ```
    """
    execution = ExecutionOptions(batch_size, num_workers, ray, cache, progress)
    update = RunSettingsUpdate(unknown_label=unknown_label, top_k=top_k, min_confidence=min_confidence)
    context = read_context_with_settings(samples, pred_field, key, update)
    context, selected_critic = choose_critic(context, critic, embeddings, FitOptions.preset)
    requested_mask = context.predictions.passes_prefilter
    has_embedding = ensure_embeddings(context, selected_critic, requested_mask, execution)
    commit_changes(context.dataset, plan_run_changes(context, execution))
    return summarize_embeddings(context, selected_critic, requested_mask & ~has_embedding)
