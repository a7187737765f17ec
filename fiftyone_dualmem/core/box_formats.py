"""Conversion and validation of box coordinate formats, and EXIF orientation."""

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, format_count, format_suggestion
from fiftyone_dualmem.core.geometry import to_xywh, to_xyxy
from fiftyone_dualmem.core.hints import format_reference

BOX_FORMATS = ("xywh", "xyxy", "cxcywh", "xywhn", "xyxyn", "cxcywhn")
"""Pixel coordinates, or with the suffix "n" coordinates normalized to [0, 1]."""
REQUEST_BOX_FORMATS = (*BOX_FORMATS, "yxyx", "yxyxn")
"""The formats that a filter accepts at inference time."""
_MARGIN = 0.05  # detectors do not clip, so a box may extend beyond its image by this fraction of the image size
_NORMALIZED_PROBLEM = "no coordinate is above 2, so the coordinates appear to be normalized and not in pixels"


def to_corners(coordinates: FloatArray, box_format: str) -> FloatArray:
    """Convert (n, 4) coordinates from `box_format` to xyxy, in the same unit."""
    if box_format.startswith("yxyx"):
        return coordinates[:, [1, 0, 3, 2]]
    if box_format.startswith("cxcywh"):
        return np.hstack([coordinates[:, :2] - coordinates[:, 2:] / 2, coordinates[:, :2] + coordinates[:, 2:] / 2])
    return to_xyxy(coordinates) if box_format.startswith("xywh") else coordinates


def from_corners(xyxy: FloatArray, box_format: str) -> FloatArray:
    """Convert (n, 4) xyxy coordinates to one of `BOX_FORMATS`, in the same unit."""
    if box_format.startswith("cxcywh"):
        return np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]])
    return to_xywh(xyxy) if box_format.startswith("xywh") else xyxy


def to_pixels(xyxy: FloatArray, assumed_format: str, box_format: str, scale: FloatArray) -> FloatArray:
    """Return xyxy in pixels for boxes that were parsed as `assumed_format` but are in `box_format`."""
    if assumed_format.rstrip("n") != box_format.rstrip("n"):
        xyxy = to_corners(from_corners(xyxy, assumed_format), box_format)
    return xyxy * scale if box_format.endswith("n") else xyxy


def compute_enclosing_box(points: FloatArray) -> FloatArray:
    """Return the axis-aligned xyxy box that encloses the points. (..., k, 2) -> (..., 4)."""
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def enclose_rotated_boxes(xyxy: FloatArray, degrees: FloatArray, pivot: FloatArray | None = None) -> FloatArray:
    """Return the axis-aligned boxes that enclose pixel boxes rotated clockwise about `pivot` (default: the center)."""
    if pivot is None:
        pivot = (xyxy[:, :2] + xyxy[:, 2:]) / 2
    corners = xyxy[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] - pivot[:, None]
    rotated = (corners[..., 0] + 1j * corners[..., 1]) * np.exp(1j * np.radians(degrees))[:, None]
    enclosing = compute_enclosing_box(np.stack([rotated.real, rotated.imag], axis=-1) + pivot[:, None])
    return np.where((degrees == 0)[:, None], xyxy, enclosing)


def is_inverted(xyxy: FloatArray) -> BoolArray:
    return np.asarray((xyxy[:, 2:] < xyxy[:, :2] - 1e-6).any(axis=1))


def is_out_of_bounds(xyxy: FloatArray, scale: FloatArray, margin: float = _MARGIN) -> BoolArray:
    return np.asarray(((xyxy < -margin * scale) | (xyxy > (1 + margin) * scale)).any(axis=1))


def _count_invalid_boxes(xyxy: FloatArray, assumed_format: str, box_format: str, scale: FloatArray) -> int:
    """Count the boxes that are inverted or out of bounds if their coordinates are in `box_format`."""
    pixels = to_pixels(xyxy, assumed_format, box_format, scale)
    return int((is_out_of_bounds(pixels, scale) | is_inverted(pixels)).sum())


def _is_normalized(coordinates: FloatArray, scale: FloatArray) -> bool:
    """Return whether the values are too small and fractional to be pixel coordinates."""
    return bool(0 < np.abs(coordinates).max() <= 2 and (coordinates % 1).any() and scale.min() > 8)


def _describe_invalid_boxes(invalid_count: int, box_count: int) -> str:
    return f"{invalid_count:,} of {format_count(box_count, 'box')} are inverted or extend far beyond the image"


def _suggest_formats(valid_formats: list[str], is_ground_truth: bool = False) -> str:
    option = format_reference("box_format", valid_formats[0], is_ground_truth)
    return f"The boxes are valid as {' or '.join(valid_formats)}. Set the format, e.g. {option}."


def validate_box_format(
    xyxy: FloatArray, assumed_format: str, scale: FloatArray, source_name: str, is_ground_truth: bool, columns: str = ""
) -> None:
    """Raise if the boxes of a file are implausible in `assumed_format`, which the user did not confirm.

    `is_ground_truth` selects the option that the hint names, and `columns` is the assumed column order.
    """
    if not len(xyxy):
        return
    box_count = len(xyxy)
    coordinates = np.abs(from_corners(xyxy, assumed_format))
    invalid_count = _count_invalid_boxes(xyxy, assumed_format, assumed_format, scale)
    is_normalized = _is_normalized(coordinates, scale)
    has_wrong_unit = is_normalized and not assumed_format.endswith("n")
    if not has_wrong_unit and invalid_count < max(min(3, box_count), 0.1 * box_count):
        return
    image_side = 1 if assumed_format.endswith("n") else scale.max()
    if box_count < 3 and not is_normalized and coordinates.max() <= 2 * image_side:
        return

    alternatives = [name for name in BOX_FORMATS if name != assumed_format and name.endswith("n") == is_normalized]
    alternatives.sort(key=lambda name: name.rstrip("n") != assumed_format.rstrip("n"))
    tolerance = min(invalid_count / 5 or np.inf, 0.05 * box_count)
    valid_formats = [
        name for name in alternatives if _count_invalid_boxes(xyxy, assumed_format, name, scale) <= tolerance
    ]
    if valid_formats:
        hint = _suggest_formats(valid_formats, is_ground_truth)
    elif has_wrong_unit or invalid_count >= min(box_count / 2, max(10, box_count / 4)):
        order = f" Are the columns in the order {columns}?" if columns else ""
        hint = f"No other box format fits.{order} Were the images resized for the detector?"
    else:
        return
    if not has_wrong_unit and not is_inverted(xyxy).any():
        option = format_reference("box_format", assumed_format, is_ground_truth)
        hint += f" If the boxes do extend past the edges, confirm the format with {option}."
    problem = _NORMALIZED_PROBLEM if has_wrong_unit else _describe_invalid_boxes(invalid_count, box_count)
    raise InvalidFileError(f"{source_name}: read as {assumed_format}, {problem}.", hint=hint)


def parse_request_boxes(coordinates: FloatArray, box_format: str | None, size: tuple[int, int]) -> FloatArray:
    """Validate one image's (n, 4) coordinates, by default xyxy, and return them as xyxy in pixels.

    This is more tolerant than `validate_box_format`: detectors do emit single invalid boxes, and one image has few.
    """
    if box_format not in (None, *REQUEST_BOX_FORMATS):
        suggestion = format_suggestion(str(box_format), REQUEST_BOX_FORMATS)
        raise InvalidArgumentError(f"There is no `box_format` {box_format!r}.", hint=suggestion)
    assumed_format = box_format or "xyxy"
    scale = np.tile(size, 2)
    xyxy = to_pixels(coordinates, "xyxy", assumed_format, scale)
    box_count = len(coordinates)
    if not box_count:
        return xyxy
    is_normalized = _is_normalized(coordinates, scale)
    has_wrong_unit = is_normalized and not assumed_format.endswith("n")
    invalid_count = _count_invalid_boxes(coordinates, "xyxy", assumed_format, scale)
    if not has_wrong_unit and not invalid_count:
        return xyxy

    valid_formats = [
        name
        for name in REQUEST_BOX_FORMATS
        if name.endswith("n") == is_normalized and not _count_invalid_boxes(coordinates, "xyxy", name, scale)
    ]
    is_impossible = has_wrong_unit or (is_inverted(xyxy) | is_out_of_bounds(xyxy, scale, 0.5)).mean() > 0.5
    is_implausible = invalid_count >= max(2, 0.1 * box_count) and (valid_formats or invalid_count > box_count / 2)
    if not is_impossible and not (box_format is None and is_implausible):
        return xyxy
    problem = _NORMALIZED_PROBLEM if has_wrong_unit else _describe_invalid_boxes(invalid_count, box_count)
    hint = "No other box format fits. Was the image resized or rotated for the detector?"
    raise InvalidArgumentError(
        f"Read as {assumed_format} on an image of {size[0]} x {size[1]}, {problem}.",
        hint=_suggest_formats(valid_formats) if valid_formats else hint,
    )


def apply_exif_orientation(xyxyn: FloatArray, orientation: IntArray) -> FloatArray:
    """Map normalized xyxy coordinates on the stored image to the image after its EXIF `orientation` is applied."""
    xyxyn = np.where((orientation >= 5)[:, None], xyxyn[:, [1, 0, 3, 2]], xyxyn)
    for columns, mirrored in (([0, 2], (2, 3, 6, 7)), ([1, 3], (3, 4, 7, 8))):
        rows = np.isin(orientation, mirrored)[:, None]
        xyxyn[:, columns] = np.where(rows, 1 - xyxyn[:, columns[::-1]], xyxyn[:, columns])
    return xyxyn
