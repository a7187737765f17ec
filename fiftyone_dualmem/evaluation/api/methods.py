"""Comparison of the run's filter with the paper's baselines, kernels and critics, on the user's data."""

from collections.abc import Sequence

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InsufficientDataError
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.metrics.baselines import (
    evaluate_methods,
    format_memory_method_name,
    iterate_paper_methods,
)
from fiftyone_dualmem.evaluation.reports.methods import MethodComparison
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.embedding import ensure_embeddings
from fiftyone_dualmem.filtering.api.scores import ensure_scores
from fiftyone_dualmem.models.encoders import CRITICS, DETECTOR_QUERY_CRITIC, Critic, get_critic
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import cache
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.sample import sample_image_ids
from fiftyone_dualmem.storage.selection import (
    SampleCollection,
    SampleSelection,
    get_root_dataset,
    list_sample_ids,
    require_unedited,
)

_MIN_IMAGES_PER_TAG = 2
_MIN_EMBEDDED_FRACTION = 0.99


@with_dataset_lock
def compare_methods(
    samples: SampleCollection,
    pred_field: str,
    *,
    critics: Sequence[str] = (),
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: Progress = None,
) -> MethodComparison:
    """Fit each method on the filter's calibration images, and evaluate it on the collection's other labeled images.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        critics: models to embed the boxes with first, such as "siglip", "dinov2-crops" or "clip". Critics whose
            embeddings the run already has, and the detector's query embeddings, are always included.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        print(dm.compare_methods(dataset, "predictions", critics=["siglip"]))
        ```
    """
    execution = ExecutionOptions(batch_size, num_workers, progress=progress)
    new_critics = [get_critic(name) for name in ([critics] if isinstance(critics, str) else critics)]
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key))
    context.require_filter()
    for field in filter(None, (pred_field, context.run.gt_field)):
        require_unedited(samples, field)
    test_mask = context.scope.contains_ids(
        sample_image_ids(SampleSelection(samples), pred_field, context.run.gt_field) or list_sample_ids(samples)
    )
    image_mask = np.where(context.held_out, test_mask, context.get_sampled_mask()) & context.complete
    context = context.with_visible_mask(image_mask[context.boxes.image_index])
    scores = ensure_scores(context, execution)
    for critic in new_critics:
        ensure_embeddings(context, critic, np.isin(context.tags.tag, ("pos", "neg")) & ~np.isnan(scores), execution)
        context = context.with_run(context.run.with_critic(critic))
    result = measure_methods(context, scores, image_mask, progress)
    assert result
    commit_changes(context.dataset, plan_run_changes(context, execution, scores=scores))
    return result


def measure_methods(
    context: RunContext, filter_scores: FloatArray, image_mask: BoolArray, progress: Progress, compute: bool = True
) -> MethodComparison | None:
    """Compare the methods on `image_mask`, which includes the calibration images.

    With `compute=False`, return None unless the scores are cached.
    """
    fitted_filter = context.require_filter()
    tags = context.tags.tag
    image_index = context.boxes.image_index
    is_test = context.held_out[image_index]
    box_mask = np.isin(tags, ("pos", "neg")) & ~np.isnan(filter_scores) & image_mask[image_index]
    critics = _select_critics(context, box_mask)
    for critic in critics:
        box_mask &= context.embeddings.has_embeddings(critic)
    train_rows = np.flatnonzero(box_mask & ~is_test)
    test_rows = np.flatnonzero(box_mask & is_test)
    min_image_count = min(
        len(np.unique(image_index[rows][tags[rows] == tag]))
        for rows in (train_rows, test_rows)
        for tag in ("pos", "neg")
    )
    if min_image_count < _MIN_IMAGES_PER_TAG or not critics:
        raise InsufficientDataError(
            f"Comparing methods needs labeled novel boxes and background, each on at least {_MIN_IMAGES_PER_TAG} "
            f"calibration images and {_MIN_IMAGES_PER_TAG} other images of this dataset."
        )

    fingerprints = [context.embeddings.get_fingerprints(critic)[box_mask] for critic in critics]
    cache_key = f"methods_{hash_values(*fingerprints, tags[box_mask], is_test[box_mask])}"
    scores = cache.read_arrays(context.dataset, cache_key)
    if scores is None:
        if not compute:
            return None
        with create_progress_bar("Comparing methods", 1, progress, "comparisons") as bar:
            scores = _score_paper_methods(context, critics, train_rows, test_rows)
            cache.write_arrays(context.dataset, cache_key, scores)
            bar.update()

    boxes = context.boxes[test_rows].with_attrs(tag=tags[test_rows])
    method_scores = {f"this filter ({fitted_filter.preset})": filter_scores[test_rows]}
    method_scores |= {numbered.partition(" ")[2]: scores[numbered] for numbered in sorted(scores)}
    signals: dict[str, FloatArray] = {
        "confidence": boxes.confidence,
        "objectness": boxes.attrs["objectness"].astype(float),
    }
    method_scores |= {f"a cut on {signal}": -values for signal, values in signals.items() if np.isfinite(values).all()}
    scene_index = np.unique(context.scenes, return_inverse=True)[1][boxes.image_index]
    reference = format_memory_method_name(critics[0].name)
    results = evaluate_methods(
        method_scores, reference, tags[test_rows] == "pos", boxes.size_class, scene_index, fitted_filter.alpha
    )
    return MethodComparison(
        boxes,
        method_scores,
        results,
        reference,
        fitted_filter.alpha,
        fitted_filter.get_suppressed_mask(boxes, filter_scores[test_rows]),
    )


def _select_critics(context: RunContext, box_mask: BoolArray) -> list[Critic]:
    """Return the critics that have embedded nearly all of `box_mask`: the paper's first, the detector's last."""
    filter_critic = context.require_filter().critic
    order = sorted(
        context.critics,
        key=lambda critic: (critic == DETECTOR_QUERY_CRITIC, critic != CRITICS["siglip"], critic != filter_critic),
    )
    return [
        critic
        for critic in order
        if box_mask.any() and context.embeddings.has_embeddings(critic)[box_mask].mean() > _MIN_EMBEDDED_FRACTION
    ]


def _score_paper_methods(
    context: RunContext, critics: list[Critic], train_rows: IntArray, test_rows: IntArray
) -> dict[str, FloatArray]:
    """Return each method's test scores. Keys start with a sequence number, because the cache does not keep order."""
    scene_ids = context.scenes
    features = {
        critic.name: (
            context.compute_features(critic, train_rows, scene_ids),
            context.compute_features(critic, test_rows, scene_ids),
        )
        for critic in critics
    }
    tags = context.tags.tag[train_rows]
    methods = iterate_paper_methods(
        features, tags == "pos", tags == "neg", DETECTOR_QUERY_CRITIC.name if DETECTOR_QUERY_CRITIC in critics else None
    )
    return {f"{index:02} {method}": values for index, (method, values) in enumerate(methods)}
