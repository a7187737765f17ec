"""Instance masks: COCO's run-length encoding (RLE) of the whole image, and FiftyOne's array inside the box."""

from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray

Rle = dict[str, Any]
"""`size` is [height, width]. `counts` is a list of column-major run lengths, or COCO's compressed string."""
MAX_PIXEL_COUNT = 179_000_000  # the limit for images


def is_valid_rle(value: Any) -> bool:
    """Return whether `value` is an RLE whose runs cover exactly its `size`."""
    try:
        height, width = value["size"]
        counts = value["counts"]
        if type(height) is not int or type(width) is not int or height <= 0 or not 0 < height * width < MAX_PIXEL_COUNT:
            return False
        if isinstance(counts, str):
            return counts.isascii() and encode_mask(decode_rle(value))["counts"] == counts
        return all(type(run) is int and run >= 0 for run in counts) and sum(counts) == height * width
    except (KeyError, TypeError, ValueError):
        return False


def _compress_rle(rle: Rle) -> Rle:
    return rle if isinstance(rle["counts"], str) else coco_mask.frPyObjects(rle, *rle["size"])


def decode_rle(rle: Rle) -> BoolArray:
    """Return the (height, width) mask."""
    return np.asarray(coco_mask.decode([_compress_rle(rle)])[..., 0]).view(bool)


def encode_mask(mask: Array) -> Rle:
    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": list(map(int, rle["size"])), "counts": rle["counts"].decode()}


def compute_rle_box(rle: Rle) -> list[float]:
    """Return [x, y, width, height] in pixels."""
    return list(map(float, coco_mask.toBbox(_compress_rle(rle))))


def compute_rle_area(rle: Rle) -> int:
    return int(coco_mask.area(_compress_rle(rle)))


def apply_orientation(rle: Rle, orientation: int) -> Rle:
    """Map a mask on an image's stored pixels to the image after its EXIF `orientation` (1 to 8) is applied."""
    mask = decode_rle(rle).T if orientation >= 5 else decode_rle(rle)
    return encode_mask(mask[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1])


def resize_rle(rle: Rle, width: int, height: int) -> Rle:
    if list(rle["size"]) == [height, width]:
        return rle
    return encode_mask(_resize_mask(decode_rle(rle), width, height))


def crop_rle(rle: Rle, bounding_box: FloatArray) -> BoolArray:
    """Return the mask inside a normalized [x, y, width, height] box. Pixels outside the image are False."""
    height, width = rle["size"]
    shape, image_slices, box_slices = _compute_overlap(bounding_box, width, height)
    box_mask = np.zeros(shape, dtype=bool)
    box_mask[box_slices] = decode_rle(rle)[image_slices]
    return box_mask


def paste_mask(box_mask: Array, bounding_box: FloatArray, width: int, height: int) -> Rle:
    """Return the RLE of a mask that is stretched over a normalized [x, y, width, height] box."""
    shape, image_slices, box_slices = _compute_overlap(bounding_box, width, height)
    mask = np.zeros((height, width), dtype=np.uint8, order="F")
    mask[image_slices] = _resize_mask(box_mask, shape[1], shape[0])[box_slices]
    return encode_mask(mask)


def _resize_mask(mask: Array, width: int, height: int) -> BoolArray:
    image = Image.fromarray((mask > 0).astype(np.uint8))
    return np.asarray(image.resize((width, height), Image.Resampling.NEAREST), dtype=bool)


def _compute_overlap(
    bounding_box: FloatArray, width: int, height: int
) -> tuple[tuple[int, int], tuple[slice, ...], tuple[slice, ...]]:
    """Return the box's shape in pixels, and the slices of its overlap with the image, in the image and in the box."""
    size = np.array([height, width])
    box = np.clip(bounding_box, -2, 4)  # bounds the memory for a box far outside the image
    start = np.round(box[1::-1] * size).astype(int)
    stop = np.maximum(np.round((box[1::-1] + box[:1:-1]) * size).astype(int), start + 1)
    low = start.clip(0, size)
    high = stop.clip(0, size)
    box_low = (low - start).clip(0)
    shape = (int(stop[0] - start[0]), int(stop[1] - start[1]))
    return shape, tuple(map(slice, low, high)), tuple(map(slice, box_low, box_low + high - low))
