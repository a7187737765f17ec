"""Perceptual hashes, pixel statistics and scene signatures of images."""

from functools import lru_cache

import numpy as np
from PIL import Image, ImageOps

from fiftyone_dualmem.core import scenes
from fiftyone_dualmem.core.arrays import Array, IntArray, StringArray
from fiftyone_dualmem.core.threads import map_parallel
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS
from fiftyone_dualmem.io.pixels import can_exceed_8_bits, load_image

_MAX_DUPLICATE_DISTANCE = 6  # Hamming distance between perceptual hashes
_MAX_SIDE = 512  # pixels; larger images are reduced before their statistics are computed
_FILES_PER_TASK = 64


def compute_perceptual_hash(path: str) -> int:
    """Return a 64-bit median hash, which is robust to re-encoding, or 0 if the image cannot be read."""
    try:
        with Image.open(path) as file:
            file.draft("L", (64, 64))
            gray = np.asarray(load_image(file).convert("L").resize((8, 8), Image.Resampling.BOX))
    except IMAGE_READ_ERRORS:
        return 0
    return int(np.packbits(gray > np.median(gray)).view(np.int64)[0])


def compute_pixel_statistics(image: Image.Image) -> tuple[float, float, float, float]:
    """Return the sharpness, brightness, contrast and colorfulness of an RGB image."""
    reduced = ImageOps.contain(image, (_MAX_SIDE, _MAX_SIDE)) if max(image.size) > _MAX_SIDE else image
    rgb = np.asarray(reduced, dtype=np.float32)
    gray = rgb @ np.full(3, 1 / 3, dtype=np.float32)
    detail = np.abs(np.diff(gray, 2, axis=0)).sum() + np.abs(np.diff(gray, 2, axis=1)).sum()
    sharpness = np.log((detail / gray.size + 0.1) / (gray.std() + 1))
    colorfulness = np.abs(rgb[::4, ::4, 0] - rgb[::4, ::4, 2]).mean()
    return float(sharpness), float(gray.mean()), float(gray.std()), float(colorfulness)


@lru_cache(maxsize=1024)
def compute_file_statistics(path: str, _key: int) -> tuple[float, ...]:
    """Return `compute_pixel_statistics` of a file, or NaN. `_key`, from `compute_image_key`, invalidates the cache."""
    try:
        return compute_pixel_statistics(load_image(path))
    except IMAGE_READ_ERRORS:
        return (np.nan,) * 4


def is_near_duplicate(first_hash: int, second_hash: int) -> bool:
    return ((first_hash ^ second_hash) % 2**64).bit_count() <= _MAX_DUPLICATE_DISTANCE


def compute_scene_signatures(paths: StringArray, keys: IntArray) -> Array:
    """Return (n, SIGNATURE_BYTES) signatures. An unreadable image has an empty signature, which matches no other."""

    def compute_chunk(rows: IntArray) -> bytes:
        return b"".join(map(_compute_file_signature, paths[rows], keys[rows].tolist()))

    parts = map_parallel(compute_chunk, np.array_split(np.arange(len(paths)), len(paths) // _FILES_PER_TASK + 1))
    return np.frombuffer(b"".join(parts), dtype=np.uint8).reshape(-1, scenes.SIGNATURE_BYTES)


@lru_cache(maxsize=2**17)
def _compute_file_signature(path: str, _key: int) -> bytes:
    return scenes.compute_scene_signature(_load_thumbnail(path))


def _load_thumbnail(path: str) -> Array:
    size = (scenes.THUMBNAIL_SIZE, scenes.THUMBNAIL_SIZE)
    try:
        if can_exceed_8_bits(path):
            return np.asarray(load_image(path).convert("L").resize(size, Image.Resampling.BOX))
        with Image.open(path) as file:
            file.draft("L", size)
            ImageOps.exif_transpose(file, in_place=True)
            return np.asarray(file.convert("L").resize(size, Image.Resampling.BOX))
    except IMAGE_READ_ERRORS:
        return np.zeros(size, dtype=np.uint8)
