"""Index the stored embeddings with FiftyOne Brain, for its Embeddings panel and similarity search."""

import logging
from importlib.util import find_spec

from fiftyone import ViewField as F

from fiftyone_dualmem.core.arrays import normalize_rows
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import (
    ConflictError,
    InsufficientDataError,
)
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.filtering.api.embedding import choose_critic, ensure_embeddings
from fiftyone_dualmem.filtering.api.options import FitOptions
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_on_success
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection

_MAX_INDEX_SIZE = 100_000  # boxes; Brain stores an index as one JSON string
_MIN_INDEX_SIZE = 3


@with_dataset_lock
def index_embeddings(
    samples: SampleCollection,
    pred_field: str,
    *,
    critic: str | None = None,
    key: str = DEFAULT_KEY,
    progress: Progress = None,
) -> tuple[str, str]:
    """Create a Brain similarity index and a 2-D visualization of the unknown boxes, and return their Brain keys.

    Stored embeddings are reused. The visualization uses UMAP if umap-learn is installed, else PCA.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        critic: the critic whose embeddings to index. By default the filter's, else the run's latest.
        key: the run's name.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        brain_keys = dm.index_embeddings(dataset, "predictions")
        ```
    """
    import fiftyone.brain as fob

    execution = ExecutionOptions(progress=progress)
    context = read_run_context(samples, open_run(samples, pred_field, key))
    context.require_unknowns()
    dataset = context.dataset
    similarity_key = f"{key}_similarity"
    layout_key = f"{key}_layout"
    for brain_key in (similarity_key, layout_key):
        if dataset.has_brain_run(brain_key) and dataset.get_brain_info(brain_key).config.patches_field != pred_field:
            raise ConflictError(
                f"The dataset has a Brain run named {brain_key!r} for another field than {pred_field!r}.",
                hint="Rename or delete that Brain run.",
            )
    if critic is None and context.filter:
        selected_critic = context.filter.critic
    else:
        _, selected_critic = choose_critic(context, critic, None, FitOptions.preset)
    context = context.with_run(
        context.run.with_critic(selected_critic)
    )  # discards the selection: it must not affect the next fit
    has_embedding = ensure_embeddings(context, selected_critic, context.predictions.passes_prefilter, execution)
    rows = context.predictions.sample_rows(has_embedding, _MAX_INDEX_SIZE)
    if len(rows) < _MIN_INDEX_SIZE:
        raise InsufficientDataError(
            f"An index needs at least {_MIN_INDEX_SIZE} boxes with embeddings; got {len(rows)}."
        )

    boxes = context.boxes[rows]
    sample_ids = boxes.images.id[boxes.image_index].astype(str)
    view = dataset
    if len(rows) < has_embedding.sum():
        logging.getLogger(__name__).warning("Indexing a seeded sample: %s of %s boxes.", len(rows), has_embedding.sum())
        view = dataset.select(set(sample_ids))
    view = view.filter_labels(pred_field, F(selected_critic.name).exists())
    brain_options = {"patches_field": pred_field, "progress": False}
    with (
        commit_on_success(dataset, plan_run_changes(context, execution)),
        create_progress_bar("Indexing", 2, progress, "indexes") as bar,
    ):
        index = fob.compute_similarity(
            view, embeddings=False, backend="sklearn", brain_key=similarity_key, **brain_options
        )
        index.add_to_index(
            normalize_rows(context.embeddings.read_embeddings(selected_critic, rows)),
            sample_ids,
            label_ids=boxes.attrs["id"].astype(str),
        )
        index.save()
        bar.update()
        method = "umap" if find_spec("umap") else "pca"
        fob.compute_visualization(
            view, similarity_index=index, method=method, brain_key=layout_key, seed=0, **brain_options
        )
        bar.update()
    return similarity_key, layout_key
