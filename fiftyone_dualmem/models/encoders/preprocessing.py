"""Image preprocessing for a critic, shared by torch and ONNX Runtime."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.arrays import Array, FloatArray

_ZOOM_CROP_PATCHES = 10  # side of a zoom crop, in patches
_CONTEXT_SCALE = 2  # side of a zoom crop, divided by the longer side of its box
_ZOOM_BATCH_SIZE = 8

Views = tuple[Array, FloatArray]
"""Pixels (v, height, width, 3), and each view's boxes (v, n, 4) in units of patches."""


def make_full_view(image: Image.Image, xyxy: FloatArray, patch_size: int, patches: int) -> Views:
    """Return the whole image, resized to about `patches` patches, as one view."""
    zoom = np.sqrt(patches / (image.width * image.height))
    grid = (np.array(image.size) * zoom).round().clip(1, patches).astype(int)
    pixels = image.resize((grid * patch_size).tolist(), Image.Resampling.BICUBIC)
    return np.asarray(pixels)[None], (xyxy * np.tile(grid / image.size, 2))[None]


def make_zoom_crops(image: Image.Image, xyxy: FloatArray, patch_size: int) -> Iterator[tuple[slice, Views]]:
    """Yield batches of one view for each box. A window stays within the image, and is never smaller than the view."""
    for start in range(0, len(xyxy), _ZOOM_BATCH_SIZE):
        batch_slice = slice(start, start + _ZOOM_BATCH_SIZE)
        side = _ZOOM_CROP_PATCHES * patch_size
        low, high = xyxy[batch_slice, :2], xyxy[batch_slice, 2:]
        extent = np.minimum(np.maximum(_CONTEXT_SCALE * (high - low).max(axis=1, keepdims=True), side), image.size)
        corner = ((low + high - extent) / 2).clip(0, image.size - extent)
        windows = np.hstack([corner, np.minimum(corner + extent, image.size)]).tolist()
        pixels = [image.resize((side, side), Image.Resampling.BICUBIC, window, reducing_gap=3) for window in windows]
        yield (
            batch_slice,
            (
                np.array(pixels),
                ((xyxy[batch_slice] - np.tile(corner, 2)) / np.tile(extent, 2) * _ZOOM_CROP_PATCHES)[:, None],
            ),
        )


def extract_crops(image: Image.Image, xyxy: FloatArray, size: tuple[int, int]) -> list[Array]:
    """Return the resized crops of boxes that are clipped to the image."""
    corners = np.concatenate([np.floor(xyxy[:, :2]), np.ceil(xyxy[:, 2:])], axis=1).astype(int).tolist()
    return [np.asarray(image.crop(box).resize(size, Image.Resampling.BICUBIC)) for box in corners]
