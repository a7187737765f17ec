"""`detect`: known boxes and an unknown stream, from images alone or together with a closed-set detector's boxes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.detection.detector import OWL_MODEL, open_detector
from fiftyone_dualmem.detection.inference import UNKNOWN, DetectionPipeline, DetectionResult
from fiftyone_dualmem.filtering.model import Filter, to_filter
from fiftyone_dualmem.importers.detector_embeddings import (
    require_writable_detector_embeddings,
    store_detector_embeddings,
)
from fiftyone_dualmem.io.codecs import coco
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import fields
from fiftyone_dualmem.storage.attributes import SUPERSEDED
from fiftyone_dualmem.storage.boxes import fill_unselected_with_none, read_boxes
from fiftyone_dualmem.storage.commit import Changes, commit_changes
from fiftyone_dualmem.storage.commit.merge import MergeKind, plan_merge
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.progress import report_stage_progress
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection


@with_dataset_lock
def detect(
    samples: SampleCollection,
    model: PathLike = OWL_MODEL,
    pred_field: str = "predictions",
    *,
    known_field: str | None = None,
    known_confidence: float = DetectionPipeline.known_confidence,
    top_k: int | None = None,
    filter: Filter | PathLike | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    num_workers: int | None = None,
    ray: str | None = None,
    progress: Progress = None,
) -> DetectionResult:
    """Write known and unknown boxes to a field, each with its query embedding and its instance presence score.

    That score is stored as `objectness`.

    Args:
        samples: a dataset or a view.
        model: a directory that `train_detector` wrote, or OWL-ViT or a DETR-family model by hub name or directory.
        pred_field: the field of predicted boxes.
        known_field: another detector's boxes. They are copied as the known boxes, and `model` only adds proposals
            that match none of those with at least `known_confidence`.
        known_confidence: the minimum confidence at which a known box excludes a proposal.
        top_k: the number of unknown boxes on each image. By default, those over UN-DETR's threshold; for any other
            model, 16.
        filter: a filter or its file. The boxes that it suppresses are omitted.
        overwrite: as in `import_predictions`.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        ray: a Ray cluster's address, or "local".
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.detect(dataset, pred_field="predictions", known_field="yolo", top_k=16)
        ```
    """
    selection = SampleSelection(samples)
    if known_field == pred_field:
        raise InvalidArgumentError(
            f"`pred_field` and `known_field` are both {known_field!r}, and the known boxes are never modified.",
            hint="Choose another `pred_field`.",
        )
    if not len(selection.images):
        raise InvalidArgumentError(
            "The collection has no images.", hint="Widen the view, or add images with `import_images`."
        )
    dataset = selection.dataset
    fields.require_field_name(dataset, pred_field)
    require_writable_detector_embeddings(dataset, pred_field)
    execution = ExecutionOptions(batch_size, num_workers, ray)
    pipeline = make_pipeline(model, top_k, filter, known_confidence, execution)
    known = None
    known_ids = None
    if known_field is not None:
        known, _ = read_boxes(selection, known_field, {"source_id": "source_id", SUPERSEDED: SUPERSEDED})
        known = known[selection.get_visible_mask(known, known_field) & ~known.get_flag(SUPERSEDED)]
        known_ids = fields.read_categories(dataset, known_field)
    with report_stage_progress(progress) as on_progress:
        detected = pipeline.detect_images(selection.images, known, on_progress)

    boxes = detected.boxes
    objectness = boxes.attrs["objectness"]
    queries = boxes.attrs["query"]
    attrs = {
        "source_id": boxes.attrs["source_id"],
        "objectness": fill_unselected_with_none(objectness, np.isfinite(objectness)),
    }
    merge = plan_merge(
        selection, pred_field, replace(boxes, attrs=attrs), detected.readable, MergeKind.PREDICTIONS, overwrite
    )
    names = {str(key): name for name, key in assign_class_ids(pipeline, boxes, known_ids).items()}
    info = fields.update_import_info(dataset, pred_field, names, None, [])
    commit_changes(
        dataset, Changes(merges=[replace(merge, dimensions=queries.shape[1])], field_info={pred_field: info})
    )
    store_detector_embeddings(selection, merge, queries, np.arange(len(boxes)))
    return detected


def make_pipeline(
    model: PathLike,
    top_k: int | None,
    filter: Filter | PathLike | None,
    known_confidence: float,
    execution: ExecutionOptions,
) -> DetectionPipeline:
    if not 0 <= known_confidence <= 1:
        raise InvalidArgumentError(f"`known_confidence` must be between 0 and 1; got {known_confidence}.")
    fitted_filter = to_filter(filter)
    detector = open_detector(model, top_k)
    return DetectionPipeline(
        detector, fitted_filter, known_confidence, execution.batch_size, execution.num_workers, execution.cluster
    )


def assign_class_ids(pipeline: DetectionPipeline, boxes: Boxes, known_ids: Mapping[str, str] | None) -> dict[str, int]:
    """Return the id of each class. `known_ids` are the categories of the detector that made the known boxes, if any."""
    labels = {*boxes.label, UNKNOWN}
    if known_ids is not None:
        return coco.assign_class_ids(labels, known_ids)
    config = pipeline.detector.config
    return coco.assign_class_ids({*labels, *config.classes}, config.categories)
