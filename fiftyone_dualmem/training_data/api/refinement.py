"""Box refinement: store tighter coordinates for accepted boxes, which `promote` copies instead of the originals."""

import numpy as np

from fiftyone_dualmem.core.arrays import group_indices_by_key, to_object_array
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.detection import box_refiner, require_transformers
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.review.api.state import SAME_BOX_IOU
from fiftyone_dualmem.storage import attributes
from fiftyone_dualmem.storage.commit import BoxColumns, Changes, commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.predictions import apply_refined_boxes
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection


@with_dataset_lock
def tighten_boxes(
    samples: SampleCollection, pred_field: str, *, key: str = DEFAULT_KEY, progress: Progress = None
) -> int:
    """Refine the accepted novel boxes to their SAM 2 masks, for `promote` to copy, and return their number.

    Use this if your labels should be tight. It takes seconds per image on a CPU, and resumes after an interruption.
    The reviewed coordinates are unchanged, and manually drawn boxes are skipped.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        key: the run's name.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.tighten_boxes(dataset, "predictions")
        ```
    """
    require_transformers()
    context = read_run_context(samples, open_run(samples, pred_field, key), proposals=True)
    boxes = context.predictions.reviewed
    is_novel = get_verdict_mask(boxes.attrs["verdict"], "is_novel")
    boxes = boxes[is_novel & ~boxes.get_flag("tight") & ~boxes.get_flag("drawn")]
    refined = apply_refined_boxes(context.boxes[context.boxes.get_flag("tight")])
    refined_iou, _ = find_best_overlap(boxes.xyxy, boxes.image_index, refined.xyxy, refined.image_index)
    boxes = boxes[refined_iou < SAME_BOX_IOU]  # skips the copies of refined boxes that a check queued
    refined_count = 0
    with create_progress_bar("Refining boxes", len(boxes), progress) as progress_bar:
        for image_index, rows in group_indices_by_key(boxes.image_index):
            progress_bar.update(len(rows))
            try:
                pil_image = load_image(boxes.images.path[image_index])
            except IMAGE_READ_ERRORS:
                continue
            scale = np.tile(pil_image.size, 2)
            normalized_boxes = boxes[rows].xyxy / boxes[rows].scale
            box_pairs = np.hstack(
                [normalized_boxes, box_refiner.refine_boxes(pil_image, normalized_boxes * scale) / scale]
            )
            columns = BoxColumns(
                pred_field,
                boxes[rows],
                {attributes.REFINED_BOX: to_object_array(box_pairs.tolist())},
                attributes.REFINED,
            )
            commit_changes(context.dataset, Changes(box_columns=[columns]))
            refined_count += len(rows)
    return refined_count
