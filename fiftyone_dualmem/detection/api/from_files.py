"""Detection and training on files, without a FiftyOne dataset."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.errors import format_names
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.detection import require_transformers
from fiftyone_dualmem.detection.api.detect import assign_class_ids, make_pipeline
from fiftyone_dualmem.detection.api.training import open_trainer, run_trainer
from fiftyone_dualmem.detection.detector import OWL_MODEL
from fiftyone_dualmem.detection.inference import DetectionPipeline, DetectionResult
from fiftyone_dualmem.detectors.recipe import TrainingConfig, get_recipe
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.codecs import coco
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.ingest import directory
from fiftyone_dualmem.io.ingest.alignment import ImportOptions, MatchedBoxes
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.progress import report_stage_progress

if TYPE_CHECKING:
    from fiftyone_dualmem.detection.trainer import TrainingResult


def detect_files(
    images: PathLike,
    out: PathLike,
    model: PathLike = OWL_MODEL,
    *,
    image_list: PathLike | None = None,
    known_predictions: PathLike | None = None,
    options: ImportOptions | None = None,
    known_confidence: float = DetectionPipeline.known_confidence,
    top_k: int | None = None,
    filter: Filter | PathLike | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
    progress: Progress = None,
) -> DetectionResult:
    """Run `detect` on a directory of images. Write predictions.json, and the query embeddings to detector-features.npz.

    Args:
        images: a directory of images.
        out: the output directory.
        model: a trained detector's directory, or a model's name, as in `detect`.
        image_list: a file that lists the images to use.
        known_predictions: another detector's boxes.
        options: how to read `known_predictions`.
        known_confidence: the minimum confidence at which a known box excludes a proposal.
        top_k: the maximum number of unknown boxes on each image.
        filter: a filter or its file. The boxes that it suppresses are omitted.
        batch_size: the model's batch size.
        ray: a Ray cluster's address, or "local".
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.detect_files("images/", "found/", model="head/", top_k=16)
        ```
    """
    require_transformers()
    out = Path(out).expanduser()
    paths = out / "predictions.json", out / "detector-features.npz"
    files.require_no_input(paths, [known_predictions] if known_predictions else [])
    input_images = directory.read_images(images, image_list)
    known = None
    if known_predictions:
        known = directory.read_predictions(known_predictions, input_images, options or ImportOptions())
        _log_import_warnings(known, is_listed=image_list is not None)
    pipeline = make_pipeline(model, top_k, filter, known_confidence, ExecutionOptions(batch_size, ray=ray))
    files.make_directory(out)
    with report_stage_progress(progress) as on_progress:
        detected = pipeline.detect_images(input_images, known.boxes if known else None, on_progress)

    boxes = detected.boxes
    has_embedding = np.isfinite(boxes.attrs["objectness"])
    ids = boxes.attrs["source_id"][has_embedding].astype(np.int64)
    image_root = files.to_absolute_path(images)
    relative_images = replace(
        input_images, path=to_object_array(Path(path).relative_to(image_root).as_posix() for path in input_images.path)
    )
    no_ids = np.full(len(input_images), None)
    image_ids = coco.assign_image_ids(relative_images, known.merge_coco_ids(no_ids) if known else no_ids)
    classes = assign_class_ids(pipeline, boxes, known.source.categories if known else None)
    readable = replace(boxes, images=relative_images).select_images(detected.readable)
    with files.write_file_atomically(paths[1]) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, ids=ids, vectors=boxes.attrs["query"][has_embedding])
        coco.write_dataset(paths[0], readable, classes, image_ids[detected.readable], info=coco.UPRIGHT)
    return detected


def _log_import_warnings(known: MatchedBoxes, is_listed: bool) -> None:
    log = logging.getLogger(__name__)
    if ids := sorted(label for label in set(known.boxes.label) if label.isdecimal()):
        log.warning("The known boxes have numeric ids as labels (%s). Name them with `classes`.", format_names(ids))
    if known.unmatched and not is_listed:
        log.warning("Skipped known boxes on images that were not found: %s", format_names(known.unmatched))


def train_from_files(
    images: PathLike,
    annotations: Sequence[PathLike],
    out: PathLike,
    *,
    image_list: PathLike | None = None,
    options: ImportOptions | None = None,
    known_classes: str | Sequence[str] | None = None,
    frozen: PathLike | None = None,
    pretrained: PathLike | None = None,
    config: str | TrainingConfig = "paper",
    devices: int | None = None,
    progress: Progress = None,
) -> "TrainingResult":
    """Run `train_detector` on a directory of images and their annotations.

    Args:
        images: a directory of images.
        annotations: files or directories of labels, in one format.
        out: the output directory.
        image_list: a file that lists the images to use.
        options: how to read the annotations.
        known_classes: the classes to learn.
        frozen: a DETR-family model, on which only a head is fitted.
        pretrained: the directory that pretraining wrote.
        config: "paper", "small" for a CPU, or a `TrainingConfig`.
        devices: the number of GPUs to use. By default, all.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.train_from_files("images/", ["instances.json"], "undetr/", known_classes=["car"], config="small")
        ```
    """
    with open_trainer(out, get_recipe(config), devices, progress) as trainer:
        truth = directory.read_truth(annotations, directory.read_images(images, image_list), options or ImportOptions())
        return run_trainer(trainer, truth.boxes, truth.source.categories, known_classes, frozen, pretrained)


def pretrain_from_files(
    images: PathLike,
    out: PathLike,
    *,
    image_list: PathLike | None = None,
    config: str | TrainingConfig = "paper",
    devices: int | None = None,
    progress: Progress = None,
) -> "TrainingResult":
    """Run `pretrain_detector` on a directory of images.

    Args:
        images: a directory of images.
        out: the output directory.
        image_list: a file that lists the images to use.
        config: "paper", "small" for a CPU, or a `TrainingConfig`.
        devices: the number of GPUs to use. By default, all.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.pretrain_from_files("images/", "pretrained/", config="small")
        ```
    """
    with open_trainer(out, get_recipe(config), devices, progress) as trainer:
        return trainer.pretrain_network(directory.read_images(images, image_list))
