"""Similarity search in the queue, by text or by an example box."""

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidArgumentError, MissingPrerequisiteError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.models.encoders.text import embed_names
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.api.candidate_sources import create_candidate_source
from fiftyone_dualmem.review.api.detection_candidates import embed_crops
from fiftyone_dualmem.review.api.queue import require_queue_size
from fiftyone_dualmem.storage import review, views
from fiftyone_dualmem.storage.boxes import find_sample_id
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset


def read_queue(samples: SampleCollection, pred_field: str, key: str, box_id: str | None = None) -> RunContext:
    """Read the images that have a queued box or `box_id`. The visible mask selects the boxes in `samples`."""
    dataset = get_root_dataset(samples)
    run = open_run(dataset, pred_field, key)
    ids = review.find_queued_images(dataset, pred_field, run.get_attribute_name("rank"))
    if box_id:
        ids.append(ObjectId(find_sample_id(dataset, pred_field, box_id)))
    context = read_run_context(dataset, run, only=ids, proposals=True)
    return context.with_visible_mask(context.scope.get_view_mask(samples, context.boxes, pred_field))


def search_queue(
    samples: SampleCollection,
    pred_field: str,
    *,
    text: str | None = None,
    like: str | None = None,
    size: int = 50,
    key: str = DEFAULT_KEY,
    progress: Progress = None,
) -> fo.DatasetView:
    """Return the pending queued boxes that are most similar to a phrase or to a box, as a patches view.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        text: a phrase to search for.
        like: the id of an example box, instead of `text`.
        size: how many boxes to return.
        key: the run's name.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        kites = dm.search_queue(dataset, "predictions", text="a kite")
        ```
    """
    require_queue_size(size)
    if bool(text) == bool(like):
        raise InvalidArgumentError(f"Pass exactly one of `text` and `like` (a box id); got {text!r} and {like!r}.")
    context = read_queue(samples, pred_field, key, like)
    boxes = context.boxes
    rows = np.flatnonzero(boxes.get_flag("rank") & ~boxes.get_flag("verdict") & context.predictions.visible)
    if not len(rows):
        raise MissingPrerequisiteError(
            f"The view has no queued box of {pred_field!r} that is pending review.", hint="Run `build_queue` first."
        )
    if text:
        similarity = embed_crops(context, rows, ExecutionOptions(progress=progress)) @ embed_names([text])[0]
    else:
        example_row = np.flatnonzero(boxes.attrs["id"].astype(str) == like)[:1]
        unique_rows, inverse_indices = np.unique(np.append(example_row, rows), return_inverse=True)
        embeddings = create_candidate_source(context).read_embeddings(unique_rows)[inverse_indices]
        if not embeddings[0].any():
            raise InvalidArgumentError(f"The box {like} has no embedding.", hint="Pass a queued box's id as `like`.")
        similarity = embeddings[1:] @ embeddings[0]
    ids = boxes.attrs["id"][rows[np.argsort(-similarity, kind="stable")[:size]]]
    return views.build_queue_view(context.dataset, context.run).select(list(map(str, ids)), ordered=True)
