"""The review queue: one unlabeled box per object, ranked by the probability that the object is novel."""

import json
from collections.abc import Sequence
from dataclasses import replace

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import (
    Array,
    StringArray,
    to_object_array,
)
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, MAX_QUEUE_SIZE, QUEUE_SIZE
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.models.encoders.text import load_default_vocabulary
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.api.candidate_sources import CandidateSource, QueueRequest, create_candidate_source
from fiftyone_dualmem.review.api.review import collect_label_edits
from fiftyone_dualmem.review.api.state import QueueCandidates
from fiftyone_dualmem.review.gaussian_process import MIN_CLASS_SIMILARITY, compute_class_similarity
from fiftyone_dualmem.review.grouping import assign_groups
from fiftyone_dualmem.review.similar_names import merge_vocabularies
from fiftyone_dualmem.storage import views
from fiftyone_dualmem.storage.commit import Changes, LogEntries, commit_changes
from fiftyone_dualmem.storage.commit.queue_update import plan_queue_update
from fiftyone_dualmem.storage.image_set import ImageSet
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import QueueSettings, open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset, list_sample_ids, require_unedited


@with_dataset_lock
def build_queue(
    samples: SampleCollection,
    pred_field: str,
    *,
    size: int = QUEUE_SIZE,
    vocabulary: Sequence[str] | None = None,
    suggest_names: bool = True,
    labelled: bool = False,
    second_look: bool = False,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    cache: bool = False,
    progress: Progress = None,
) -> fo.DatasetView:
    """Rank and group the unreviewed boxes, and return the top `size` as a patches view in rank order.

    The queue replaces the run's previous one. The ranker is trained on all review decisions so far. After `discover`,
    all proposals are candidates. `<key>_chance` is the probability that a box localizes a novel object correctly.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        size: how many boxes to queue.
        vocabulary: the class names to suggest. By default, the dataset's, the reviewers' and common nouns.
        suggest_names: whether to name the groups by zero-shot classification. A detector's boxes use SigLIP.
        labelled: also queue boxes on images with complete labels, where a label may be missing.
        second_look: queue the most object-like suppressed boxes instead of the kept ones.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: how many threads read images.
        cache: also store the embeddings in the cache directory.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        queue = dm.build_queue(dataset, "predictions", size=50)
        ```
    """
    require_queue_size(size)
    execution = ExecutionOptions(batch_size, num_workers, cache=cache, progress=progress)
    # The ranker is trained on the whole dataset, even if `samples` is a view.
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key))
    stored_vocabulary = vocabulary if vocabulary is None or isinstance(vocabulary, str) else list(vocabulary)
    options: dict[str, object] = {"vocabulary": stored_vocabulary, "suggest_names": bool(suggest_names)}
    options |= {"labelled": bool(labelled), "second_look": bool(second_look)}
    context = with_queue_settings(context, samples, options)
    if context.run.gt_field:
        require_unedited(samples, context.run.gt_field)
    source = create_candidate_source(context)
    names = _resolve_vocabulary(source, vocabulary) if suggest_names else to_object_array([])
    request = QueueRequest(samples, size, names, include_labeled_images=labelled, select_suppressed=second_look)
    candidates, changes = source.select_candidates(request, execution)
    changes.queue = plan_queue_update(
        context.predictions, context.run, candidates.boxes, _build_queue_columns(candidates, names)
    )
    return _commit_queue(context, changes)


def _commit_queue(context: RunContext, changes: Changes) -> fo.DatasetView:
    """Commit the queue. Labels edited in the App are logged as decisions before their boxes leave the old queue."""
    edits = collect_label_edits(context.dataset, context.run)
    commit_changes(context.dataset, replace(changes, log=LogEntries(context.run.pred_field, edits) if edits else None))
    return views.build_queue_view(context.dataset, context.run)


def with_queue_settings(context: RunContext, samples: SampleCollection, options: dict[str, object]) -> RunContext:
    images = None
    if samples.view()._all_stages:
        images = ImageSet().with_selection(context.scope, context.scope.contains_ids(list_sample_ids(samples)))
    return context.with_run(replace(context.run, queue_settings=QueueSettings(json.dumps(options), images)))


def _build_queue_columns(candidates: QueueCandidates, names: StringArray) -> dict[str, Array]:
    """Return the queue's attributes. A box that is similar to an accepted class joins the group of that class."""
    batch = candidates.selection
    nearest_classes = np.full(len(batch.rows), "", dtype=object)
    if (has_class := candidates.classes != "").any():
        classes, similarities = compute_class_similarity(
            batch.embeddings, candidates.accepted_embeddings[has_class], candidates.classes[has_class]
        )
        nearest_classes = np.where(
            similarities.max(axis=1) > MIN_CLASS_SIMILARITY, classes[similarities.argmax(axis=1)], nearest_classes
        )
    titles, group_order = assign_groups(
        batch.embeddings, batch.probabilities, candidates.name_probabilities, names, nearest_classes
    )
    return {"group": titles, "group_order": group_order, "chance": batch.probabilities.round(3)}


def replace_queue(
    context: RunContext, boxes: Boxes, titles: StringArray, purpose: str, changes: Changes | None = None
) -> fo.DatasetView:
    """Replace the run's queue with `boxes`, grouped by `titles`, and commit it together with `changes`."""
    _, group_indices, group_sizes = np.unique(titles, return_inverse=True, return_counts=True)
    order = np.argsort(np.argsort(-group_sizes, kind="stable"))[group_indices]
    columns = {"group": titles, "group_order": order, "purpose": np.full(len(boxes), purpose)}
    if "chance" in boxes.attrs and "id" not in boxes.attrs:
        columns["chance"] = boxes.attrs["chance"].round(3)
    queue = plan_queue_update(context.predictions, context.run, boxes, columns)
    return _commit_queue(context, replace(changes or Changes(), run=context.run, queue=queue))


def require_queue_size(size: int) -> None:
    if not isinstance(size, int | np.integer) or not 1 <= size <= MAX_QUEUE_SIZE:
        raise InvalidArgumentError(f"The queue size must be an integer from 1 to {MAX_QUEUE_SIZE:,}; got {size!r}.")


def _resolve_vocabulary(source: CandidateSource, vocabulary: Sequence[str] | None) -> StringArray:
    if vocabulary is None:
        vocabulary = merge_vocabularies(source.list_class_names(), load_default_vocabulary())
    names = vocabulary.split(",") if isinstance(vocabulary, str) else vocabulary
    unique_names = dict.fromkeys(name.strip() for name in names if name.strip())
    if not unique_names:
        raise InvalidArgumentError(f"`vocabulary` must contain a class name; got {vocabulary!r}.")
    return to_object_array(unique_names)
