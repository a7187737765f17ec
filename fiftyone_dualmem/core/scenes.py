"""Group images into scenes: frames of a clip, images from a fixed camera, and near-duplicates.

An image's *signature* is the sign of a difference of Gaussians of its 32 x 32 thumbnail, which is invariant to
brightness and contrast. Two images are linked if their signatures correlate under some shift or horizontal flip.
A scene is a connected component of these links, so it can follow a moving camera.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, IntArray, group_indices_by_key, normalize_rows
from fiftyone_dualmem.core.threads import map_parallel

THUMBNAIL_SIZE = 32
SIGNATURE_BYTES = THUMBNAIL_SIZE * THUMBNAIL_SIZE // 4
_MAX_SHIFT = 8  # in thumbnail pixels
_MIN_CORRELATION = 0.45
_MIN_ENERGY = 250  # floor of the correlation's denominator, since sparse signatures correlate by chance
_PAIRS_PER_ROUND = 300_000  # pairs verified in one round, subject to `_NEIGHBOR_COUNT_RANGE` for each image
_NEIGHBOR_COUNT_RANGE = (3, 24)
_MAX_ROUNDS = 4
_BUCKET_SIZE = 1500  # images that are compared exhaustively
_IMAGE_CHUNK_SIZE = 2048
_PAIR_CHUNK_SIZE = 256  # small enough for the spectra to stay in the CPU cache


@dataclass(frozen=True, eq=False)
class Scenes:
    """The scene key and the signature of each image."""

    key: IntArray
    signatures: Array

    def __add__(self, other: "Scenes") -> "Scenes":
        return Scenes(np.concatenate([self.key, other.key]), np.concatenate([self.signatures, other.signatures]))


@cache
def _build_blur_matrix(sigma: float) -> FloatArray:
    """Return the matrix that applies a one-dimensional Gaussian blur."""
    from scipy.ndimage import gaussian_filter1d  # lazy: the server imports `Scenes` without SciPy

    return gaussian_filter1d(np.eye(THUMBNAIL_SIZE), sigma, axis=0)


def compute_scene_signature(thumbnail: Array) -> bytes:
    """Return the signature of a grayscale thumbnail: one bit plane of brighter pixels, then one of darker pixels."""
    fine = _build_blur_matrix(0.5)
    coarse = _build_blur_matrix(1.5)
    detail = fine @ thumbnail @ fine.T - coarse @ thumbnail @ coarse.T
    threshold = max(0.2 * np.abs(detail).mean(), 0.3)
    return np.packbits([detail > threshold, detail < -threshold]).tobytes()


def find_scenes(signatures: Array, known_groups: IntArray | None = None, settled: int = 0) -> IntArray:
    """Return a scene index for each signature. Images with the same value in `known_groups` are in one scene.

    Pairs among the first `settled` images were compared before, and are skipped.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(signatures))
    scene = np.unique(rows if known_groups is None else known_groups, return_inverse=True)[1]
    if len(rows) < 2:
        return scene
    descriptors = np.concatenate(
        [_compute_descriptors(signatures[start : start + _IMAGE_CHUNK_SIZE]) for start in rows[::_IMAGE_CHUNK_SIZE]]
    )
    descriptors = normalize_rows(descriptors - descriptors.mean(axis=0))
    neighbor_count = int(np.clip(_PAIRS_PER_ROUND // len(rows), *_NEIGHBOR_COUNT_RANGE))
    query_mask = np.asarray(signatures.any(axis=1))
    for seed in range(_MAX_ROUNDS):
        pairs = _find_candidate_pairs(descriptors, scene, query_mask, neighbor_count, seed)
        pairs = pairs[pairs.max(axis=1) >= settled]
        linked = pairs[_verify_pairs(signatures, pairs)]
        if not len(linked):
            break
        links = coo_array((np.ones(len(linked)), tuple(scene[linked].T)), shape=(scene.max() + 1,) * 2)
        scene = connected_components(links, directed=False)[1][scene]
        query_mask = np.isin(scene, scene[linked])  # a long clip is first found as several components
    return scene


def _unpack_signatures(signatures: Array) -> FloatArray:
    """Return (n, 32, 32) sign maps. Row and column means are removed, to ignore horizons, waves and letterboxing."""
    bits = np.unpackbits(signatures, axis=1).reshape(-1, 2, THUMBNAIL_SIZE, THUMBNAIL_SIZE).astype(np.float32)
    signs = bits[:, 0] - bits[:, 1]
    signs -= signs.mean(axis=1, keepdims=True)
    return signs - signs.mean(axis=2, keepdims=True)


def _compute_descriptors(signatures: Array) -> FloatArray:
    """Return the low-frequency Fourier magnitudes, which are invariant to flips and nearly invariant to shifts."""
    from scipy import fft

    window = np.hanning(THUMBNAIL_SIZE + 2)[1:-1].astype(np.float32) ** 0.5
    magnitudes = np.abs(fft.rfft2(_unpack_signatures(signatures) * np.outer(window, window)))
    frequencies = np.arange(12)
    return normalize_rows(
        (magnitudes[:, frequencies, :12] + magnitudes[:, -frequencies, :12]).reshape(len(signatures), -1)
    )


def _find_candidate_pairs(
    descriptors: FloatArray, scene: IntArray, query_mask: BoolArray, neighbor_count: int, seed: int
) -> IntArray:
    """Return (n, 2) index pairs of a query image and one of its nearest neighbors in another scene."""
    rows, others, similarity = [np.zeros(0, int)], [np.zeros(0, int)], [np.zeros(0)]
    for members in _iterate_buckets(descriptors, seed):
        query_rows = members[query_mask[members]]
        similarities = descriptors[query_rows] @ descriptors[members].T
        similarities[scene[query_rows, None] == scene[members]] = -np.inf
        nearest = np.argpartition(-similarities, min(neighbor_count, len(members)) - 1, axis=1)[:, :neighbor_count]
        rows.append(np.repeat(query_rows, nearest.shape[1]))
        others.append(members[nearest].ravel())
        similarity.append(np.take_along_axis(similarities, nearest, axis=1).ravel())
    pairs = np.sort([np.concatenate(rows), np.concatenate(others)], axis=0).T
    pairs = pairs[np.isfinite(np.concatenate(similarity))]
    codes = np.unique(pairs[:, 0] * len(scene) + pairs[:, 1])
    return np.column_stack(np.divmod(codes, len(scene)))


def _iterate_buckets(descriptors: FloatArray, seed: int) -> Iterator[IntArray]:
    """Yield buckets of similar images, to avoid comparing all pairs. Each image joins its two nearest centers."""
    if len(descriptors) <= 3 * _BUCKET_SIZE:
        yield np.arange(len(descriptors))
        return
    rng = np.random.default_rng(seed)
    centers = descriptors[rng.permutation(len(descriptors))[: 2 * len(descriptors) // _BUCKET_SIZE]]
    nearest = np.argpartition(-(descriptors @ centers.T), 2, axis=1)[:, :2]
    for _, indices in group_indices_by_key(nearest.ravel()):
        yield from np.array_split(rng.permutation(indices // 2), len(indices) // (3 * _BUCKET_SIZE) + 1)


def _verify_pairs(signatures: Array, pairs: IntArray) -> BoolArray:
    parts = (signatures[pairs[start : start + _PAIR_CHUNK_SIZE].T] for start in range(0, len(pairs), _PAIR_CHUNK_SIZE))
    correlations = map_parallel(lambda part: _compute_correlations(*part), parts)
    return np.concatenate([np.zeros(0), *correlations]) > _MIN_CORRELATION


def _compute_correlations(first: Array, second: Array) -> FloatArray:
    """Return the maximum normalized cross-correlation of each pair of signatures, over shifts and a flip."""
    from scipy import fft

    a = _unpack_signatures(first)
    b = _unpack_signatures(second)
    shape = (THUMBNAIL_SIZE + _MAX_SHIFT,) * 2
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    overlap = 1 - np.abs(shifts, dtype=np.float32) / THUMBNAIL_SIZE
    # A shift reduces the overlap. The correction is partial, since a small overlap has a noisier correlation.
    overlap_weights = np.outer(overlap, overlap) ** 0.7
    spectrum = fft.rfft2(a, shape).conj()
    best_values = np.zeros(len(a))
    for variant in (b, b[:, :, ::-1]):
        correlation = fft.irfft2(spectrum * fft.rfft2(variant, shape), shape)[:, shifts][:, :, shifts]
        best_values = np.maximum(best_values, (correlation / overlap_weights).max(axis=(1, 2)))
    energy = np.sqrt((a**2).sum(axis=(1, 2)) * (b**2).sum(axis=(1, 2)))
    return best_values / np.maximum(energy, _MIN_ENERGY)
