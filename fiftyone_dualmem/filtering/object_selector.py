"""Select one box for each novel object, with a calibrated probability.

The inputs are the filter's scores and box geometry, never embeddings, so unlabeled classes are not penalized.
"""

from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, indices_to_mask, rank_within_groups
from fiftyone_dualmem.core.box_features import ImageDetections
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.errors import InsufficientDataError
from fiftyone_dualmem.core.features import apply_quantile_transform, compute_geometry_features, compute_quantile_grid
from fiftyone_dualmem.core.geometry import (
    compute_area,
    compute_intersection,
    compute_iou,
    find_best_overlap,
    iterate_index_pairs,
)
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.special_functions import expit
from fiftyone_dualmem.filtering.ranking import KernelRidgeModel, convert_iou_to_target
from fiftyone_dualmem.filtering.threshold import Calibration, count_scenes


@dataclass(frozen=True)
class ObjectSelectorConfig:
    fold_count: int = 4
    landmark_count: int = 400
    kernel_width: float = 0.6
    ridge_penalty: float = 0.5
    softplus_sharpness: int = 50
    score_weight: float = 0.3  # exponent of the filter's score in the quality; it stabilizes a fit on few objects
    min_scene_count: int = 10  # scenes with a scored box on a novel object
    # A box is no candidate if it scores above this quantile of the objects' best scores, plus a margin in
    # standard errors: a small sample underestimates the tail.
    candidate_quantile: float = 0.995
    candidate_margin: int = 10
    # Soft-NMS: a value decays linearly from `nms_decay_start` IoU over `nms_decay_range`, and is 0 from `nms_iou`.
    nms_decay_start: float = 0.1
    nms_decay_range: float = 0.7
    nms_iou: float = 0.6
    # Neighborhood features.
    duplicate_iou: float = 0.5
    neighbor_iou: float = 0.2
    containment_ioa: float = 0.8
    # Calibration curve: bins shrink geometrically toward the highest values.
    bin_count: int = 10
    top_bin_size: int = 60


_CONFIG = ObjectSelectorConfig()


@dataclass(frozen=True, eq=False)
class LocalizationQualityModel:
    """Kernel ridge regression from class-agnostic features to how well a box localizes a novel object."""

    grid: FloatArray
    regression: KernelRidgeModel

    @classmethod
    def fit(cls, features: FloatArray, target: FloatArray) -> "LocalizationQualityModel":
        grid = compute_quantile_grid(features)
        order = np.random.default_rng(0).permutation(len(target))
        inputs = apply_quantile_transform(features[order], grid)
        regression = KernelRidgeModel.fit(
            inputs, target[order], _CONFIG.kernel_width, _CONFIG.landmark_count, penalty=_CONFIG.ridge_penalty
        )
        return cls(grid, regression)

    def __call__(self, features: FloatArray) -> FloatArray:
        predictions = self.regression(apply_quantile_transform(features, self.grid))
        # Softplus makes the predictions positive and preserves their order.
        quality = np.logaddexp(0, _CONFIG.softplus_sharpness * predictions) / _CONFIG.softplus_sharpness
        objectness = features[:, 0]
        return quality ** (1 - _CONFIG.score_weight) * objectness**_CONFIG.score_weight


@dataclass(frozen=True, eq=False)
class ObjectSelector:
    max_candidate_score: float  # a box with a higher filter score is not a candidate
    localization_model: LocalizationQualityModel
    calibration_curve: FloatArray  # (2, k) values after soft-NMS and their probabilities, both increasing
    calibration: Calibration  # negated probability of each object's best box; inf if it has no candidate

    def predict_localization_quality(self, detections: ImageDetections, scores: FloatArray) -> FloatArray:
        """Return each box's quality before NMS. A NaN score counts as 0, and a known box gets quality 0."""
        rows, features = _compute_candidate_features(detections, scores, self.max_candidate_score)
        quality = np.zeros(len(scores))
        if len(rows):
            quality[rows] = self.localization_model(features)
        return quality

    def predict_probabilities(self, detections: ImageDetections, scores: FloatArray) -> FloatArray:
        """Return the probability that each box is the best box of a novel object."""
        return np.interp(
            apply_soft_nms(detections.boxes, self.predict_localization_quality(detections, scores)),
            *self.calibration_curve,
        )

    def find_min_probability(self, budget: Budget) -> float | None:
        """Return the probability from which a box is selected, or None if no threshold satisfies `budget`."""
        try:
            threshold = self.calibration.compute_thresholds(budget)[0]
        except InsufficientDataError:
            return None
        return None if threshold == np.inf else -float(threshold)

    @classmethod
    def fit(
        cls, detections: ImageDetections, scores: FloatArray, novel_objects: Boxes, scene_keys: IntArray
    ) -> "ObjectSelector | None":
        """Fit on all boxes of some images, with out-of-fold `scores` and one of `scene_keys` for each image.

        Return None if too few scenes contain a detected novel object.
        """
        boxes = detections.boxes
        iou, matches = find_best_overlap(boxes.xyxy, boxes.image_index, novel_objects.xyxy, novel_objects.image_index)
        matches = np.where((iou >= MATCH_IOU) & ~detections.known, matches, -1)
        detected_objects = np.unique(matches[matches >= 0])
        is_scored = (matches >= 0) & ~np.isnan(scores)
        best_scores = scores[is_scored][rank_within_groups(matches[is_scored], -scores[is_scored]) == 0]
        if len(np.unique(scene_keys[boxes.image_index[is_scored]])) < _CONFIG.min_scene_count:
            return None
        margin = _CONFIG.candidate_margin * best_scores.std() / len(best_scores) ** 0.5
        max_candidate_score = float(np.quantile(best_scores, _CONFIG.candidate_quantile) + margin)
        rows, features = _compute_candidate_features(detections, scores, max_candidate_score)
        target = convert_iou_to_target(iou[rows]).astype(np.float32)
        folds = hash_rows(hash_values("objects"), scene_keys[boxes.image_index[rows]]) % _CONFIG.fold_count
        quality = np.zeros(len(boxes))
        for fold in np.unique(folds):
            is_held_out = folds == fold
            fold_model = LocalizationQualityModel.fit(features[~is_held_out], target[~is_held_out])
            quality[rows[is_held_out]] = fold_model(features[is_held_out])

        values = apply_soft_nms(boxes, quality)
        is_best_box = (matches >= 0) & (rank_within_groups(matches, values) == 0)
        curve = _fit_calibration_curve(values[values > 0], is_best_box[values > 0])
        object_probabilities = np.zeros(len(novel_objects))
        object_probabilities[matches[is_best_box]] = np.interp(values[is_best_box], *curve)
        probabilities = object_probabilities[detected_objects]
        scene_count, unit = count_scenes(scene_keys[boxes.count_per_image() > 0])
        calibration = Calibration(
            scores=np.where(probabilities > 0, -probabilities, np.inf),
            scene_keys=scene_keys[novel_objects.image_index[detected_objects]],
            size=np.zeros(len(detected_objects), dtype=np.int64),  # one threshold for all size classes
            labeled_scene_count=scene_count,
            unit=unit,
            includes_prefilter_loss=True,
        )
        return cls(max_candidate_score, LocalizationQualityModel.fit(features, target), curve, calibration)


def _compute_candidate_features(
    detections: ImageDetections, scores: FloatArray, max_score: float
) -> tuple[IntArray, FloatArray]:
    """Return the candidate rows and their features: objectness, the neighbors' relative objectness, and geometry."""
    rows = np.flatnonzero(detections.stream & ~(scores > max_score))
    boxes = detections.boxes[rows]
    objectness = expit(-np.nan_to_num(scores[rows])).astype(np.float32)
    xyxy = boxes.xyxy.astype(np.float32)
    areas = compute_area(xyxy).clip(1e-6)
    neighborhood = np.zeros((7, len(rows)), dtype=np.float32)
    for i, j in iterate_index_pairs(boxes.image_index, boxes.image_index):
        starts = np.flatnonzero(np.diff(i, prepend=-1))
        intersection = compute_intersection(xyxy[i], xyxy[j])
        iou = intersection / (areas[i] + areas[j] - intersection)
        neighbor_objectness = objectness[j] * (i != j)
        is_distinct = iou < _CONFIG.duplicate_iou
        neighbor_masks = (
            ~is_distinct,  # duplicates
            iou > _CONFIG.neighbor_iou,
            is_distinct & (intersection > _CONFIG.containment_ioa * areas[i]),  # boxes that contain box i
            is_distinct & (intersection > _CONFIG.containment_ioa * areas[j]),  # boxes inside box i
            True,  # all boxes of the image
        )
        for index, mask in enumerate(neighbor_masks):
            neighborhood[index, i[starts]] = (
                np.maximum.reduceat(neighbor_objectness * mask, starts) - objectness[i[starts]]
            )
        neighborhood[5, i[starts]] = np.add.reduceat(iou**2 * neighbor_objectness, starts)
        neighborhood[6, i[starts]] = np.add.reduceat(iou * (neighbor_objectness > objectness[i]), starts)
    candidate_mask = indices_to_mask(len(scores), rows)
    return rows, np.column_stack(
        [objectness, *neighborhood, compute_geometry_features(detections.boxes, rows, candidate_mask, detections.known)]
    )


def apply_soft_nms(boxes: Boxes, values: FloatArray) -> FloatArray:
    """Return `values` after soft non-maximum suppression. Each iteration selects the best box of every image."""
    values = values.copy()
    remaining = np.flatnonzero(values > 0)
    remaining = remaining[np.argsort(boxes.image_index[remaining], kind="stable")]
    while len(remaining):
        is_start = np.diff(boxes.image_index[remaining], prepend=-1) > 0
        groups = np.cumsum(is_start) - 1
        maxima = np.maximum.reduceat(values[remaining], np.flatnonzero(is_start))
        max_indices = np.flatnonzero(values[remaining] == maxima[groups])
        selected = remaining[max_indices[np.diff(groups[max_indices], prepend=-1) > 0]][groups]
        is_unselected = remaining != selected
        remaining = remaining[is_unselected]
        iou = compute_iou(boxes.xyxy[remaining], boxes.xyxy[selected[is_unselected]])
        decay = ((iou - _CONFIG.nms_decay_start) / _CONFIG.nms_decay_range).clip(0, 1)
        values[remaining] *= (1 - decay) * (iou < _CONFIG.nms_iou)
        remaining = remaining[values[remaining] > 0]
    return values


def _fit_calibration_curve(values: FloatArray, is_best_box: BoolArray) -> FloatArray:
    """Return the (2, k) knots of a strictly increasing map from `values` to the smoothed rate of `is_best_box`."""
    order = np.argsort(values)
    tail_fractions = np.geomspace(1, min(_CONFIG.top_bin_size / len(order), 0.5), _CONFIG.bin_count)
    bin_edges = (len(order) * (1 - tail_fractions)).astype(int)[1:]
    bins = [rows for rows in np.split(order, bin_edges) if len(rows)]
    bin_means = np.array([values[rows].mean() for rows in bins])
    rates = np.maximum.accumulate([(is_best_box[rows].sum() + 0.5) / (len(rows) + 1) for rows in bins])
    max_value = max(values.max(), 1) * 1.2  # the last knot lies above every training value
    # The small ramp breaks ties between bins.
    probabilities = np.array([0, *rates, (1 + rates[-1]) / 2]) * 0.999 + np.linspace(0, 0.001, len(bins) + 2)
    return np.array([[0, *bin_means, max_value], probabilities])
