"""Object-level metrics: how closely a selection gives one box for each novel object that the stream covers."""

from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, rank_within_groups


@dataclass(frozen=True)
class ObjectMetrics:
    objects: int  # novel objects that the raw stream covers
    lost: float  # fraction of those without a selected box
    needless: float  # false positives per image, duplicates included
    ap: float  # average precision over those objects


def is_first_match(match: IntArray, selected_mask: BoolArray, scores: FloatArray) -> BoolArray:
    """Return which boxes are their object's top-scoring selected box. `match` is each box's novel object, or -1."""
    match = np.where(selected_mask, match, -1)
    return (match >= 0) & (rank_within_groups(match, scores) == 0)


def measure_objects(match: IntArray, selected_mask: BoolArray, scores: FloatArray, images: int) -> ObjectMetrics:
    """Return the metrics of the boxes in `selected_mask`. At least one element of `match` must be non-negative."""
    object_count = len(np.unique(match[match >= 0]))
    is_true_positive = is_first_match(match, selected_mask, scores)[selected_mask][
        np.argsort(-scores[selected_mask], kind="stable")
    ]
    precision = np.cumsum(is_true_positive) / np.arange(1, len(is_true_positive) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    matched_count = int(is_true_positive.sum())
    return ObjectMetrics(
        object_count,
        1 - matched_count / object_count,
        (len(is_true_positive) - matched_count) / images,
        float(envelope @ is_true_positive) / object_count,
    )
