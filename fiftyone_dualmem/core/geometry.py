"""Box overlap measures and non-maximum suppression. Arrays of shape (..., 4) broadcast against each other."""

from collections.abc import Callable, Iterator

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray

OverlapFunction = Callable[[FloatArray, FloatArray], FloatArray]
_EPSILON = 1e-12
_PAIR_CHUNK_SIZE = 250_000


def to_xyxy(xywh: FloatArray) -> FloatArray:
    return np.concatenate([xywh[..., :2], xywh[..., :2] + xywh[..., 2:]], axis=-1)


def to_xywh(xyxy: FloatArray) -> FloatArray:
    return np.concatenate([xyxy[..., :2], xyxy[..., 2:] - xyxy[..., :2]], axis=-1)


def compute_area(xyxy: FloatArray) -> FloatArray:
    return np.maximum(xyxy[..., 2] - xyxy[..., 0], 0) * np.maximum(xyxy[..., 3] - xyxy[..., 1], 0)


def compute_intersection(a: FloatArray, b: FloatArray) -> FloatArray:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(a: FloatArray, b: FloatArray) -> FloatArray:
    intersection = compute_intersection(a, b)
    return intersection / np.maximum(compute_area(a) + compute_area(b) - intersection, _EPSILON)


def compute_ioa(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return the intersection over the area of `a`."""
    return compute_intersection(a, b) / np.maximum(compute_area(a), _EPSILON)


def apply_nms(
    xyxy: FloatArray, scores: FloatArray, max_overlap: float, measure: OverlapFunction = compute_iou
) -> IntArray:
    """Return the indices that greedy non-maximum suppression keeps, by descending score. Ties keep their order.

    A box is suppressed if `measure(kept_box, box) > max_overlap` for a kept box with a higher score.
    """
    remaining = np.argsort(-scores, kind="stable")
    kept = []
    while len(remaining):
        kept.append(remaining[0])
        remaining = remaining[1:][measure(xyxy[remaining[0]], xyxy[remaining[1:]]) <= max_overlap]
    return np.array(kept, dtype=np.int64)


def iterate_index_pairs(keys_a: IntArray, keys_b: IntArray) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield all (i, j) with keys_a[i] == keys_b[j], ordered by i, in bounded chunks that never split one i."""
    order = np.argsort(keys_b, kind="stable")
    first = np.searchsorted(keys_b[order], keys_a)
    counts = np.searchsorted(keys_b[order], keys_a, side="right") - first
    rows = np.flatnonzero(counts)
    if not len(rows):
        return
    chunk_indices = np.cumsum(counts[rows]) // _PAIR_CHUNK_SIZE
    for chunk in np.split(rows, np.flatnonzero(np.diff(chunk_indices)) + 1):
        pair_counts = counts[chunk]
        starts = np.cumsum(pair_counts) - pair_counts
        sorted_indices = np.arange(pair_counts.sum()) + np.repeat(first[chunk] - starts, pair_counts)
        yield np.repeat(chunk, pair_counts), order[sorted_indices]


def find_best_overlap(
    a: FloatArray, keys_a: IntArray, b: FloatArray, keys_b: IntArray, measure: OverlapFunction = compute_iou
) -> tuple[FloatArray, IntArray]:
    """Return, for each box of `a`, the highest overlap with a box of `b` that has the same key, and that box's index.

    The first box wins a tie. A box that overlaps nothing gets 0 and -1.
    """
    best_overlaps = np.zeros(len(a))
    best_indices = np.full(len(a), -1)
    for i, j in iterate_index_pairs(keys_a, keys_b):
        values = measure(a[i], b[j])
        starts = np.flatnonzero(np.diff(i, prepend=-1))
        best_overlaps[i[starts]] = np.maximum.reduceat(values, starts)
        best_pairs = np.flatnonzero((values == best_overlaps[i]) & (values > 0))
        best_pairs = best_pairs[np.diff(i[best_pairs], prepend=-1) > 0]
        best_indices[i[best_pairs]] = j[best_pairs]
    return best_overlaps, best_indices
