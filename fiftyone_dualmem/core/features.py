"""Class-agnostic box features: geometry relative to the image's other boxes, and contrast with the surroundings."""

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import compute_area, compute_intersection, iterate_index_pairs

GEOMETRY_FEATURE_NAMES = (
    *("off_centre", "height_in_image", "side_margin", "end_margin", "width", "height", "pixels", "aspect"),
    *("confidence", "confidence_in_image", "known_boxes", "best_stronger_overlap", "agreement"),
    *(f"{kind}_{what}" for kind in ("unknown", "known") for what in ("iou", "inside", "holds", "insides", "holdings")),
)
APPEARANCE_FEATURE_NAMES = (
    *("centre_box", "centre_ring", "box_ring", "least_side", "most_side", "coherence", "contrast"),
    *("centre_average", "centre_summary", "box_summary", "ring_summary"),
    *("loose_own", "tight_own", "tight_fill", "tight_leak", "distinct_own", "distinct_leak", "distinct_side"),
)
"""Defined in `models.encoders.patches`. They are appended to each embedding, times `APPEARANCE_FEATURE_SCALE`."""
APPEARANCE_FEATURE_SCALE = 2.0**-5  # negligible in a cosine similarity, and large enough for float16 precision


def compute_geometry_features(
    boxes: Boxes, rows: IntArray, stream_mask: BoolArray, known_mask: BoolArray
) -> FloatArray:
    """Return the `GEOMETRY_FEATURE_NAMES` of `rows`, (len(rows), c). `boxes` must hold all boxes of their images."""
    selected = boxes[rows]
    row_count = len(rows)
    confidence = np.nan_to_num(boxes.confidence)
    left, top, right, bottom = (selected.xyxy / selected.scale).T
    extent = np.maximum(selected.xyxy[:, 2:] - selected.xyxy[:, :2], 1)
    image_count = len(boxes.images)
    mean_confidence = np.bincount(boxes.image_index[stream_mask], confidence[stream_mask], image_count) / np.maximum(
        boxes.count_per_image(stream_mask), 1
    )
    features = {name: np.zeros(row_count) for name in GEOMETRY_FEATURE_NAMES} | {
        "off_centre": abs(left + right - 1),
        "height_in_image": top + bottom,
        "side_margin": np.minimum(left, 1 - right).clip(0),
        "end_margin": np.minimum(top, 1 - bottom).clip(0),
        "width": right - left,
        "height": bottom - top,
        "pixels": extent.prod(axis=1),
        "aspect": extent[:, 0] / extent[:, 1],
        "confidence": confidence[rows],
        "confidence_in_image": confidence[rows] - mean_confidence[selected.image_index],
        "known_boxes": boxes.count_per_image(known_mask)[selected.image_index],
    }
    areas = np.maximum(compute_area(boxes.xyxy), 1e-9)
    for group, group_rows in (("unknown", np.flatnonzero(stream_mask)), ("known", np.flatnonzero(known_mask))):
        for row_indices, group_indices in iterate_index_pairs(selected.image_index, boxes.image_index[group_rows]):
            i = rows[row_indices]
            j = group_rows[group_indices]
            starts = np.flatnonzero(np.diff(row_indices, prepend=-1))
            intersection = compute_intersection(boxes.xyxy[i], boxes.xyxy[j]) * (i != j)
            iou = intersection / (areas[i] + areas[j] - intersection)
            inside_fraction = intersection / areas[i]
            contained_fraction = intersection / areas[j]
            max_features = {
                f"{group}_iou": iou,
                f"{group}_inside": inside_fraction,
                f"{group}_holds": contained_fraction,
            }
            sum_features = {f"{group}_insides": inside_fraction, f"{group}_holdings": contained_fraction}
            if group == "unknown":
                max_features["best_stronger_overlap"] = iou * (confidence[j] > confidence[i])
                sum_features["agreement"] = iou**2
            for reduce, values in ((np.maximum, max_features), (np.add, sum_features)):
                for name, value in values.items():
                    features[name][row_indices[starts]] = reduce.reduceat(value, starts)
    # Rounding makes full containment and edge contact independent of the box's storage format.
    return np.stack(list(features.values()), axis=1).round(5).astype(np.float32)


def apply_quantile_transform(features: FloatArray, grid: FloatArray) -> FloatArray:
    """Map each feature to its quantile in `grid` (q, c), shifted to [-0.5, 0.5]. Ties get their mean quantile."""
    levels = np.linspace(-0.5, 0.5, len(grid))
    columns = []
    for values, quantiles in zip(features.T, grid.T, strict=True):
        distinct, inverse = np.unique(quantiles, return_inverse=True)
        columns.append(np.interp(values, distinct, np.bincount(inverse, levels) / np.bincount(inverse)))
    return np.stack(columns, axis=1).astype(np.float32)


def compute_quantile_grid(features: FloatArray) -> FloatArray:
    return np.quantile(features, np.linspace(0, 1, 65), axis=0, method="nearest")


def compute_prior_objectness(features: FloatArray) -> FloatArray:
    """Return a label-free objectness: high for a salient, central, tight box that differs from its ring."""
    weights = {"tight_own": 1, "centre_ring": -1, "centre_summary": 1, "off_centre": -0.5}
    selected_features = features[
        :, [(GEOMETRY_FEATURE_NAMES + APPEARANCE_FEATURE_NAMES).index(name) for name in weights]
    ]
    return apply_quantile_transform(selected_features, compute_quantile_grid(selected_features)) @ np.array(
        list(weights.values()), dtype=np.float32
    )
