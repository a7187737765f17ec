"""Explanation of a box's score: its threshold, and its nearest neighbors in both memories."""

from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InvalidArgumentError, StaleResultError
from fiftyone_dualmem.core.geometry import compute_iou
from fiftyone_dualmem.evaluation.reports.explanation import Explanation
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import read_current_scores
from fiftyone_dualmem.io.images import compute_image_key
from fiftyone_dualmem.storage.boxes import find_sample_id, read_boxes
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection, find_images_by_name, get_root_dataset

_SAME_BOX_IOU = 0.999


def explain_box(
    samples: SampleCollection, pred_field: str, label_id: str, *, neighbours: int = 6, key: str = DEFAULT_KEY
) -> Explanation:
    """Return an unknown box's score, its threshold, and its nearest neighbors in each memory.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        label_id: the box's `id` in FiftyOne.
        neighbours: the number of nearest neighbors to return from each memory.
        key: the run's name.

    Example:
        ```python
        print(dm.explain_box(dataset, "predictions", box.id))
        ```
    """
    dataset = get_root_dataset(samples)
    run = open_run(dataset, pred_field, key)
    try:
        sample_id = find_sample_id(dataset, pred_field, label_id)
    except InvalidArgumentError:
        raise InvalidArgumentError(
            f"Box {label_id} is not in {pred_field!r}.", hint="Choose an unknown box of that field."
        ) from None
    context = read_run_context(dataset.select(sample_id), run)
    fitted_filter = context.require_filter()
    rows = np.flatnonzero(context.boxes.attrs["id"].astype(str) == label_id)[:1]
    if not len(rows):
        raise InvalidArgumentError(
            f"Box {label_id} is from an earlier import, and has no score. It is kept for its review or edits."
        )
    if not context.predictions.unknown[rows[0]]:
        raise InvalidArgumentError(
            f"Box {label_id} is a known box ({context.boxes.label[rows[0]]}). The filter scores only unknown boxes."
        )
    if not context.predictions.passes_prefilter[rows[0]]:
        raise InvalidArgumentError(
            f"Box {label_id} was removed by the pre-filter (`top_k` or `min_confidence`), and has no score."
        )
    score = float(read_current_scores(context)[rows[0]])
    if np.isnan(score):
        raise StaleResultError(
            f"Box {label_id} has no up-to-date score.", hint="Run `apply_filter`. A box without pixels is always kept."
        )

    features = context.compute_features(fitted_filter.critic, rows, context.get_owner_keys(rows))
    neighbors = {}
    for memory, (cosines, example_rows) in fitted_filter.scorer.find_neighbors(features).items():
        ranks = np.flatnonzero(np.isfinite(cosines[0]))[:neighbours]
        examples = fitted_filter.examples[example_rows[0, ranks]].with_attrs(cosine=cosines[0, ranks])
        neighbors[memory] = _resolve_examples(context, examples)
    return Explanation(context.boxes[rows], score, fitted_filter, neighbors)


def _resolve_examples(context: RunContext, examples: Boxes) -> Boxes:
    """Return the filter's examples with their image paths and label ids, where the dataset contains them."""
    images = examples.images
    documents = {
        compute_image_key(document["filepath"]): document
        for document in find_images_by_name(context.dataset, images.name[examples.image_index])
    }
    paths = to_object_array(documents[key]["filepath"] if key in documents else "" for key in images.id.tolist())
    selection = SampleSelection(context.dataset.select([str(document["_id"]) for document in documents.values()]))
    boxes, _ = read_boxes(selection, context.run.pred_field)
    is_same_box = (
        selection.keys[boxes.image_index] == images.id[examples.image_index, None]
    ) & context.run.prefilter.get_unknown_mask(boxes)
    is_same_box &= compute_iou(examples.xyxy[:, None], boxes.xyxy) > _SAME_BOX_IOU
    ids = to_object_array(str(boxes.attrs["id"][row.argmax()]) if row.any() else None for row in is_same_box)
    return replace(examples, images=replace(images, path=paths)).with_attrs(id=ids)
