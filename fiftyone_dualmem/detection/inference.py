"""Run a detector on many images. Each image's result is cached, so an interrupted job resumes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    IntArray,
    group_indices_by_key,
    indices_to_mask,
    to_object_array,
)
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, format_count, format_names
from fiftyone_dualmem.core.hashing import hash_image_boxes, hash_rows, hash_values
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.detection.detector import DetectionColumns, Detector, predict_queries
from fiftyone_dualmem.io import unreadable
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.io.images import compute_image_keys
from fiftyone_dualmem.models.cluster import Cluster, require_files
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC

if TYPE_CHECKING:
    from fiftyone_dualmem.detection.backends import Queries
    from fiftyone_dualmem.filtering.model import Filter

UNKNOWN = "unknown"


@dataclass(frozen=True)
class DetectionPipeline:
    """A detector, an optional filter, and the options that produce the unknown stream."""

    detector: Detector
    filter: "Filter | None" = None
    known_confidence: float = 0.3  # another detector's boxes with at least this confidence exclude matching proposals
    batch_size: int | None = None
    num_workers: int | None = None
    cluster: Cluster = field(default_factory=Cluster)

    def validate_inputs(self, known: Boxes | None) -> None:
        if (fitted_filter := self.filter) is None:
            return
        if fitted_filter.critic.is_precomputed and fitted_filter.critic != DETECTOR_QUERY_CRITIC:
            raise InvalidArgumentError(
                "The filter was fitted on precomputed embeddings, so it cannot score new boxes.",
                hint="Fit it with a `critic`.",
            )
        if known is None:
            fitted_filter.require_detector(to_object_array(self.detector.config.classes), excused=0)
        else:
            fitted_filter.require_detector(known.label)

    def postprocess_queries(
        self, image: Any, size: ArrayLike, queries: "Queries", known: Boxes | None
    ) -> DetectionColumns:
        """Convert one image's queries to filtered detections. `known`, another detector's boxes, are not returned."""
        confident_xyxy = None if known is None else known.xyxy[~(known.confidence < self.known_confidence)]
        detections = self.detector.select_detections(queries, size, confident_xyxy)
        if self.filter is None:
            return detections
        known_xyxy = np.empty((0, 4)) if known is None else known.xyxy
        known_confidence = np.empty(0) if known is None else known.confidence
        box_count = len(detections["class"])
        known_count = len(known_xyxy)
        embeddings = np.pad(detections["query"], ((0, known_count), (0, 0)))
        keep_mask = self.filter.keep(
            image,
            np.vstack([detections["xyxy"], known_xyxy]),
            np.append(detections["confidence"], known_confidence),
            np.pad(detections["class"] < 0, (0, known_count)),
            embeddings if self.filter.critic.is_precomputed else None,
            embeddings,
            box_format="xyxy",
        )
        return {name: column[keep_mask[:box_count]] for name, column in detections.items()}

    def detect_batch(self, task: tuple[IntArray, Images, Boxes | None]) -> Iterator[tuple[int, DetectionColumns]]:
        """Run one cluster task: image indices, those images, and their known boxes."""
        rows, images, known = task
        require_files(images.path)
        rows_by_image = {} if known is None else dict(group_indices_by_key(known.image_index))
        for index, queries in predict_queries(self.detector.backend, images.path, self.batch_size, self.num_workers):
            image_known = None if known is None else known[rows_by_image.get(index, rows[:0])]
            yield (
                int(rows[index]),
                self.postprocess_queries(images.path[index], images.size[index], queries, image_known),
            )

    def compute_cache_keys(self, image_keys: IntArray, images: Images, known: Boxes | None) -> IntArray:
        known_hashes = np.zeros(len(images), dtype=np.int64) if known is None else hash_image_boxes(known)
        filter_key = (self.filter.version, self.filter.budget.hash_key) if self.filter else None
        known_key = True if known is None else self.known_confidence
        salt = hash_values(self.detector.fingerprint, filter_key, known_key)
        return hash_rows(salt, image_keys, *images.size.T, known_hashes)

    def detect_images(self, images: Images, known: Boxes | None, on_progress: ProgressCallback) -> "DetectionResult":
        """Detect on all images. With `known`, the detector only proposes boxes that match none of them."""
        if known is not None:
            known = known[~is_in_classes(known.label, [UNKNOWN])]
            known = known[np.argsort(known.image_index, kind="stable")]
        self.validate_inputs(known)
        cache = Cache()
        image_keys = compute_image_keys(images)
        cache_keys = self.compute_cache_keys(image_keys, images, known)
        detections = {
            row: safetensors.numpy.load(value) for row, value in enumerate(cache.get_values(cache_keys)) if value
        }
        readable = ~np.isnan(images.size[:, 0]) & (image_keys >= 0)
        missing = np.setdiff1d(np.flatnonzero(readable), list(detections))
        partitions = (missing[rows] for rows in self.cluster.partition_rows(missing) if len(rows))
        tasks = _iterate_tasks(images, known, partitions)
        for done, (row, image_detections) in enumerate(self.cluster.map_tasks(self.detect_batch, tasks, gpu=True), 1):
            cache.put_values(cache_keys[[row]], [safetensors.numpy.save(image_detections)])
            detections[row] = image_detections
            on_progress("Detecting", done, len(missing))
        if not detections:
            raise InvalidFileError(
                f"None of the images can be read ({unreadable.describe_images(images.path.tolist())})."
            )
        return DetectionResult(
            self.collect_boxes(images, detections, known), indices_to_mask(len(images), list(detections))
        )

    def collect_boxes(self, images: Images, detections: Mapping[int, DetectionColumns], known: Boxes | None) -> Boxes:
        """Return all boxes, sorted by image. The `known` boxes keep their ids if those are distinct integers."""
        columns = self._concatenate_columns(detections)
        source_ids = _assign_source_ids(known, len(columns["image"]))
        if known is not None:
            columns = {name: _prepend_known(known, name, column) for name, column in columns.items()}
        image = columns.pop("image")
        xyxy = columns.pop("xyxy")
        label = columns.pop("label")
        confidence = columns.pop("confidence")
        boxes = Boxes(images, image, xyxy, label, confidence, {**columns, "source_id": source_ids})
        return boxes[np.argsort(image, kind="stable")]

    def _concatenate_columns(self, detections: Mapping[int, DetectionColumns]) -> dict[str, Array]:
        """Concatenate all images' columns, add `image`, and replace `class` with `label`."""
        rows = sorted(detections)
        columns = {name: np.concatenate([detections[row][name] for row in rows]) for name in detections[rows[0]]}
        columns["image"] = np.repeat(rows, [len(detections[row]["class"]) for row in rows])
        labels = to_object_array([*self.detector.config.classes, UNKNOWN])
        columns["label"] = labels[columns.pop("class")]
        return columns


def _assign_source_ids(known: Boxes | None, new_count: int) -> Array:
    """Return ids for the known boxes, followed by `new_count` unused ids."""
    ids = [] if known is None else known.attrs["source_id"].tolist()
    distinct_numbers = {key for key in ids if type(key) is int}
    if len(distinct_numbers) < len(ids):
        ids = list(range(1, len(ids) + 1))
    first = max(ids, default=0) + 1
    return to_object_array([*ids, *range(first, first + new_count)])


def _prepend_known(known: Boxes, name: str, column: Array) -> Array:
    """Prepend the known boxes' values to `column`, or NaN if they have no such column."""
    known_columns = {
        "image": known.image_index,
        "xyxy": known.xyxy,
        "label": known.label,
        "confidence": known.confidence,
    }
    if name in known_columns:
        return np.concatenate([known_columns[name], column])
    padding = np.full((len(known), *column.shape[1:]), np.nan, column.dtype)
    return np.concatenate([padding, column])


def _iterate_tasks(
    images: Images, known: Boxes | None, partitions: Iterable[IntArray]
) -> Iterator[tuple[IntArray, Images, Boxes | None]]:
    """Yield a task for each partition of image indices. `known` must be sorted by image."""
    for rows in partitions:
        if known is None:
            yield rows, images[rows], None
        else:
            start, stop = np.searchsorted(known.image_index, [rows[0], rows[-1] + 1])
            yield rows, images[rows], known[start:stop].select_images(rows)


@dataclass(frozen=True, eq=False, repr=False)
class DetectionResult(TabularResult):
    boxes: Boxes  # with the attributes `source_id`, `objectness` and `query`
    readable: BoolArray  # per image

    @property
    def summary(self) -> str:
        unknown = int((self.boxes.label == UNKNOWN).sum())
        return (
            f"Found {format_count(len(self.boxes) - unknown, 'known box')} and {format_count(unknown, 'unknown box')} "
            f"on {format_count(self.readable.sum(), 'image')}."
        )

    def rows(self) -> list[tuple[Any, ...]]:
        skipped = self.boxes.images.name[~self.readable]
        return [("Skipped unreadable images", format_names(skipped))] if len(skipped) else []
