"""Selective Search (Uijlings et al., 2013) on scikit-image's segmentation, which avoids a second OpenCV package.

Neighboring segments are merged greedily by their similarity in color, texture, size and fill.
"""

import heapq

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import find_objects, gaussian_filter
from skimage.segmentation import felzenszwalb

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.geometry import apply_nms, compute_area

_SIDE = 256
_COLOR_BINS = 25
_ORIENTATION_BINS = 8


def run_selective_search(image: Image.Image, max_count: int) -> FloatArray:
    """Return the (n, 4) xyxy pixel boxes of the regions at the top of the hierarchy, after NMS."""
    thumbnail = ImageOps.contain(image, (_SIDE, _SIDE))
    rgb = np.asarray(thumbnail)
    boxes = _merge_segments(felzenszwalb(rgb, scale=200, sigma=0.8, min_size=20), rgb)
    extent = (boxes[:, 2:] - boxes[:, :2]) / thumbnail.size
    # A region that spans the image is usually sky, ground or wall.
    rows = np.flatnonzero((extent.min(axis=1) > 0.03) & (extent.max(axis=1) < 0.95))
    rows = rows[apply_nms(boxes[rows], rows.astype(float), 0.5)][:max_count]
    return boxes[rows] * np.tile(np.divide(image.size, thumbnail.size), 2)


def _compute_histograms(segments: IntArray, rgb: IntArray) -> FloatArray:
    """Return each segment's color and gradient orientation histograms, concatenated. Each sums to one."""
    segment_count = segments.max() + 1
    channel = np.arange(3)

    def count_bins(bins: IntArray, size: int, weights: FloatArray | None) -> FloatArray:
        cells = (segments[..., None] * 3 + channel) * size + bins
        counts = np.bincount(cells.ravel(), weights, segment_count * 3 * size).reshape(segment_count, -1)
        return counts / counts.sum(axis=1, keepdims=True)

    dy = gaussian_filter(rgb.astype(np.float32), 1, (1, 0), axes=(0, 1))
    dx = gaussian_filter(rgb.astype(np.float32), 1, (0, 1), axes=(0, 1))
    direction = (np.arctan2(dy, dx) / (2 * np.pi) * _ORIENTATION_BINS).round().astype(int) % _ORIENTATION_BINS
    colors = count_bins(rgb.astype(int) * _COLOR_BINS // 256, _COLOR_BINS, None)
    return np.hstack([colors, count_bins(direction, _ORIENTATION_BINS, np.hypot(dx, dy).ravel() + 1e-3)])


def _merge_segments(segments: IntArray, rgb: IntArray) -> FloatArray:
    """Return the box of every segment, followed by the box of every merged region in merge order."""
    segment_count = int(segments.max()) + 1
    pixel_count = segments.size
    histograms = list(_compute_histograms(segments, rgb))
    sizes = np.bincount(segments.ravel()).tolist()
    boxes = [np.array([x.start, y.start, x.stop, y.stop], float) for y, x in find_objects(segments + 1)]
    neighbors: dict[int, set[int]] = {region: set() for region in range(segment_count)}
    for a, b in ((segments[1:], segments[:-1]), (segments[:, 1:], segments[:, :-1])):
        for i, j in set(zip(a[a != b].tolist(), b[a != b].tolist(), strict=True)):
            neighbors[i].add(j)
            neighbors[j].add(i)

    def merge_boxes(i: int, j: int) -> FloatArray:
        return np.concatenate([np.minimum(boxes[i], boxes[j])[:2], np.maximum(boxes[i], boxes[j])[2:]])

    def score_pair(i: int, j: int) -> tuple[float, int, int]:
        """Return a heap entry. The size and fill similarities sum to 2 - (enclosing box area / image area)."""
        return (
            float(compute_area(merge_boxes(i, j)) / pixel_count - np.minimum(histograms[i], histograms[j]).sum()),
            i,
            j,
        )

    heap = sorted(score_pair(i, j) for i in neighbors for j in neighbors[i] if i < j)
    while heap:
        _, i, j = heapq.heappop(heap)
        if i not in neighbors or j not in neighbors:
            continue
        merged = len(boxes)
        boxes.append(merge_boxes(i, j))
        sizes.append(sizes[i] + sizes[j])
        histograms.append((histograms[i] * sizes[i] + histograms[j] * sizes[j]) / sizes[merged])
        neighbors[merged] = (neighbors.pop(i) | neighbors.pop(j)) - {i, j}
        for other in neighbors[merged]:
            neighbors[other] -= {i, j}
            neighbors[other].add(merged)
            heapq.heappush(heap, score_pair(other, merged))
    return np.array(boxes)
