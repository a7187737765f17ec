"""Validation of the images and detector outputs that a caller passes to `Filter`."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fiftyone_dualmem.core.arrays import FloatArray, to_array, to_object_array
from fiftyone_dualmem.core.box_features import ImageDetections, normalize_valid_embeddings
from fiftyone_dualmem.core.box_formats import parse_request_boxes
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_count

ImageInput: TypeAlias = str | PathLike[str] | bytes | Image.Image | ArrayLike
"""A path, a file's bytes, a Pillow image or an RGB array."""


@dataclass(frozen=True, eq=False)
class Request:
    """One image with its validated boxes."""

    image: ImageInput  # the caller's argument
    pixels: Image.Image  # decoded, with the EXIF orientation applied
    detections: ImageDetections
    embeddings: FloatArray  # (n, d) precomputed; d is 0 if the critic computes them
    queries: FloatArray  # (n, q); q is 0 if the filter does not use them


def split_by_image(
    images: Sequence[ImageInput], columns: Mapping[str, Sequence[ArrayLike] | None]
) -> Iterator[dict[str, Any]]:
    """Yield a batch's arguments for each image. A column that is None gives None for every image."""
    if isinstance(images, str | bytes | bytearray | memoryview) or not isinstance(images, Sized):
        raise InvalidArgumentError(f"`images` must be a list of images; got {type(images).__name__}.")
    provided: dict[str, Sequence[object]] = {name: column for name, column in columns.items() if column is not None}
    for name, column in provided.items():
        if not isinstance(column, Sized) or len(column) != len(images):
            actual = len(column) if isinstance(column, Sized) else type(column).__name__
            raise InvalidArgumentError(
                f"The batch has {format_count(len(images), 'image')}, so `{name}` needs as many entries; got {actual}."
            )
    provided["image"] = images
    for entries in zip(*provided.values(), strict=True):
        yield dict.fromkeys(columns) | dict(zip(provided, entries, strict=True))


def concatenate_images(parts: Sequence[Boxes]) -> Boxes:
    """Concatenate single-image box sets. Each image's path is its index in `parts`, as a string."""
    indices = np.arange(len(parts))
    images = Images(indices, to_object_array(map(str, indices)), np.concatenate([part.images.size for part in parts]))
    return Boxes(
        images,
        np.repeat(indices, [len(part) for part in parts]),
        np.concatenate([part.xyxy for part in parts]),
        np.concatenate([part.label for part in parts]),
        np.concatenate([part.confidence for part in parts]),
    )


def parse_boxes(
    size: tuple[int, int],
    boxes: ArrayLike,
    scores: ArrayLike,
    is_unknown: ArrayLike,
    box_format: str | None,
    unknown_label: str,
) -> Boxes:
    """Validate one image's detections, and return them in pixel corners. `size` is (width, height)."""
    coordinates = _parse_array(boxes)
    confidences = _parse_array(scores)
    unknown_flags = _parse_array(is_unknown)
    box_count = confidences.size
    coordinates = coordinates if coordinates.size else coordinates.reshape(0, 4)
    shapes = (coordinates.shape, confidences.shape, unknown_flags.shape)
    if shapes != ((box_count, 4), (box_count,), (box_count,)) or not np.isfinite(coordinates).all():
        raise InvalidArgumentError(
            "Expected finite `boxes_xyxy` (n, 4), `scores` (n,) and `is_unknown` (n,); "
            f"got shapes {coordinates.shape}, {confidences.shape} and {unknown_flags.shape}."
        )
    if not np.isin(unknown_flags, (0, 1)).all():
        raise InvalidArgumentError("`is_unknown` must contain booleans, not class ids.")
    xyxy = parse_request_boxes(coordinates, box_format, size)
    labels = to_object_array(unknown_label if flag else "" for flag in unknown_flags)
    images = Images(np.zeros(1), to_object_array([""]), np.array([size], dtype=float))
    return Boxes(images, np.zeros(box_count, dtype=np.int64), xyxy, labels, confidences)


def parse_embeddings(values: ArrayLike | None, box_count: int) -> FloatArray:
    """Return (box_count, d) embeddings in their stored form: normalized float16, with NaN rows for invalid ones."""
    embeddings = _parse_array(values)
    if embeddings.ndim != 2 or len(embeddings) != box_count:
        raise InvalidArgumentError(
            f"Expected an embedding for each of {box_count} boxes; got shape {embeddings.shape}."
        )
    valid_rows, normalized = normalize_valid_embeddings(embeddings)
    result = np.full(embeddings.shape, np.nan, dtype=np.float16)
    result[valid_rows] = normalized
    return result


def _parse_array(values: ArrayLike | None) -> FloatArray:
    try:
        return to_array(values)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"`boxes_xyxy`, `scores`, `is_unknown`, `vectors` and `queries` must be arrays of numbers: {error}"
        ) from None
