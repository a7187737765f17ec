"""The fitted parameters of a filter, and its decision rules on arrays. The file schema and inference build on it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, StringArray
from fiftyone_dualmem.core.box_features import BoxFeatures, ImageDetections, Scorer
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_names
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.prefilter import Prefilter
from fiftyone_dualmem.core.scenes import SIGNATURE_BYTES, Scenes
from fiftyone_dualmem.core.special_functions import expit
from fiftyone_dualmem.core.threads import map_threaded
from fiftyone_dualmem.filtering.drift import DriftReference
from fiftyone_dualmem.filtering.leave_classes_out import LeaveClassesOutEstimate
from fiftyone_dualmem.filtering.object_selector import ObjectSelector, apply_soft_nms
from fiftyone_dualmem.filtering.threshold import Calibration
from fiftyone_dualmem.io.image_statistics import compute_perceptual_hash, is_near_duplicate
from fiftyone_dualmem.io.images import compute_image_key
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.models.onnx_runtime import OnnxImageEncoder

_DECODER_THREAD_COUNT = 4
_MAX_UNSEEN_LABEL_FRACTION = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class BaseFilter:
    """A fitted scorer with its calibration. `Filter` adds the public methods for serving, saving and reporting."""

    id: int  # hash of the scorer's training data and settings
    preset: str
    critic: Critic
    dimensions: int  # of the critic's embeddings
    query_dimensions: int  # of the detector's query embeddings; 0 if the scorer does not use them
    prefilter: Prefilter
    known_classes: tuple[str, ...]
    detector_labels: tuple[str, ...]  # the labels that the detector predicted on the calibration images
    categories: Mapping[str, str]  # class id -> name, for files that have only ids
    examples: Boxes  # the training boxes; `examples.images` lists all calibration images, with image keys as ids
    perceptual_hashes: IntArray  # one for each calibration image
    scorer: Scorer
    calibration: Calibration
    budget: Budget
    drift_reference: DriftReference
    leave_classes_out: LeaveClassesOutEstimate | None
    scenes: Scenes | None = None  # of the calibration images
    object_selector: ObjectSelector | None = None  # None if label-free, in format version 1, or after recalibration
    onnx_encoder: OnnxImageEncoder | None = None  # replaces the torch encoder; not serialized

    @property
    def version(self) -> int:
        """Hash of the scorer and its calibration. Unlike `id`, it changes on recalibration."""
        selector_scores = [self.object_selector.calibration.scores] if self.object_selector else []
        return hash_values(self.id, self.calibration.scores, self.examples.images.id, *selector_scores)

    @cached_property
    def thresholds(self) -> FloatArray:
        """Thresholds for small, medium and large boxes, shape (3,). A box that scores above its own is suppressed."""
        return self.calibration.compute_thresholds(self.budget)

    def compute_margins(self, boxes: Boxes, scores: FloatArray) -> FloatArray:
        """Return each score minus the threshold of its box's size class."""
        return scores - self.thresholds[boxes.size_class]

    def get_suppressed_mask(self, boxes: Boxes, scores: FloatArray) -> BoolArray:
        """Return which boxes score above their threshold. A box with a NaN score is not suppressed."""
        return self.compute_margins(boxes, scores) > 0

    def predict_object_probabilities(self, detections: ImageDetections, scores: FloatArray) -> FloatArray:
        """Return the probability that each box is the best box of a novel object.

        Without an `object_selector` the values are uncalibrated, and only their order is meaningful.
        """
        if self.object_selector:
            return self.object_selector.predict_probabilities(detections, scores)
        is_kept = detections.stream & ~self.get_suppressed_mask(detections.boxes, scores)
        return apply_soft_nms(detections.boxes, expit(-np.nan_to_num(scores)) * is_kept)

    @cached_property
    def min_object_probability(self) -> float | None:
        """The probability from which a box is selected as an object. None if no threshold satisfies the budget."""
        return self.object_selector.find_min_probability(self.budget) if self.object_selector else None

    def get_object_mask(self, probabilities: FloatArray, scores: FloatArray) -> BoolArray:
        """Return which boxes are selected as objects. An unscored box is selected if its probability is positive."""
        return (probabilities > 0) & ((probabilities >= (self.min_object_probability or 0)) | np.isnan(scores))

    def resolve_image_keys(self, paths: StringArray, keys: IntArray, search_mask: BoolArray | None = None) -> IntArray:
        """Return `keys`, with the original key for each calibration image that was re-encoded, renamed or is missing.

        Finding a renamed copy decodes the image, so only the images in `search_mask` (default: all) are checked.
        """
        calibration_images = self.examples.images
        keys = keys.copy()
        rows_by_name = defaultdict(list)
        for row, name in enumerate(calibration_images.name):
            rows_by_name[name].append(row)
        for index in np.flatnonzero(~np.isin(keys, calibration_images.id)):
            if rows := rows_by_name.get(Path(paths[index]).name):
                perceptual_hash = compute_perceptual_hash(paths[index])
                for row in rows:
                    if keys[index] < 0 or is_near_duplicate(perceptual_hash, int(self.perceptual_hashes[row])):
                        keys[index] = calibration_images.id[row]
                        break
        is_unmatched = ~np.isin(keys, calibration_images.id) & (keys >= 0)
        indices = np.flatnonzero(is_unmatched if search_mask is None else is_unmatched & search_mask)
        original_keys = map_threaded(self._find_original_key, paths[indices], _DECODER_THREAD_COUNT)
        for index, original_key in zip(indices, original_keys, strict=True):
            if original_key is not None:
                keys[index] = original_key
        return keys

    def _find_original_key(self, path: str) -> int | None:
        """Return the key of the calibration image that has this file's content under another name.

        The perceptual hash only selects the names to try, so a similar frame of the same clip never matches.
        """
        images = self.examples.images
        candidates = np.flatnonzero(self.perceptual_hashes == compute_perceptual_hash(path))
        return next(
            (images.id[row] for row in candidates if compute_image_key(path, images.name[row]) == images.id[row]), None
        )

    @property
    def calibration_scenes(self) -> Scenes:
        """The scenes of the calibration images. In format version 1, each image is its own scene."""
        keys = self.examples.images.id
        return self.scenes or Scenes(keys, np.zeros((len(keys), SIGNATURE_BYTES), dtype=np.uint8))

    def find_calibration_indices(self, keys: IntArray) -> IntArray:
        """Return the index of each image key among the calibration images, or -1."""
        index_by_key = {key: index for index, key in enumerate(self.examples.images.id.tolist())}
        return np.array([index_by_key.get(key, -1) for key in keys.tolist()], dtype=np.int64)

    def get_group_ids(self, keys: IntArray) -> IntArray:
        """Return `keys`, with the scene key in place of the image key for each of the scorer's training images."""
        indices = self.find_calibration_indices(keys)
        # Images that a recalibration added come after the training images.
        is_training_image = (indices >= 0) & (indices <= self.examples.image_index.max())
        return np.where(is_training_image, self.calibration_scenes.key[indices], keys)

    def require_detector(self, labels: StringArray, excused: int = 5) -> None:
        """Raise if over 5% of the known boxes' `labels`, and more than `excused`, are new to the filter."""
        unseen_labels = labels[~is_in_classes(labels, (*self.known_classes, *self.detector_labels))]
        if len(unseen_labels) > max(_MAX_UNSEEN_LABEL_FRACTION * len(labels), excused):
            raise InvalidArgumentError(
                "The predictions have classes that the filter's detector did not predict: "
                f"{format_names(sorted(set(unseen_labels)))}.",
                hint="A filter is valid for one detector and one set of known classes. Run `fit_filter` again.",
            )

    def score_features(self, features: BoxFeatures) -> FloatArray:
        """Return each box's background score, shape (n,)."""
        validate_dimensions(self.dimensions, features.embeddings.shape[1])
        validate_dimensions(self.query_dimensions, features.query.shape[1])
        return self.scorer.score(features)

    def score_rows(self, task: tuple[IntArray, BoxFeatures]) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield the task's rows with their scores. This is `score_features` as a task for `Cluster.map_tasks`."""
        rows, features = task
        yield rows, self.score_features(features)


def validate_dimensions(expected: int, actual: int) -> None:
    """Raise if embeddings have another dimension than those that the filter was fitted on."""
    if actual != expected:
        raise InvalidArgumentError(
            f"The filter was fitted on embeddings of {expected} dimensions; got {actual}.",
            hint="Pass embeddings from the same model, or run `fit_filter` again.",
        )
