"""Transformation of boxes from a file's coordinate frame to the upright image."""

from dataclasses import dataclass, replace

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, StringArray
from fiftyone_dualmem.core.box_formats import (
    apply_exif_orientation,
    compute_enclosing_box,
    is_inverted,
    is_out_of_bounds,
    to_pixels,
    validate_box_format,
)
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidFileError, format_count, format_names
from fiftyone_dualmem.core.hints import format_reference
from fiftyone_dualmem.core.label_content import normalize_contents
from fiftyone_dualmem.io.images import read_header
from fiftyone_dualmem.io.source import ParsedAnnotations, is_tolerable_count

FRAMES = ("upright", "stored", "listed")
"""Coordinates refer to the image after its EXIF rotation, before it, or resized to the size that the file lists."""
_MAX_COORDINATE = 1e9  # pixels
_ROUNDING_TOLERANCE = 1.5  # pixels


@dataclass(frozen=True, eq=False)
class TransformedBoxes:
    boxes: Boxes  # in pixels of the file's frames; NaN if the conversion needs a missing image
    upright_xyxy: FloatArray  # (n, 4) normalized coordinates in the upright images
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _ImageFiles:
    """The matched image file of each source image."""

    name: StringArray  # "" if unmatched
    size: FloatArray  # upright; NaN if unmatched
    is_used: BoolArray  # matched, and with at least one box
    orientation: IntArray  # EXIF orientation where `is_used`, and else 1

    @classmethod
    def from_matches(cls, boxes: Boxes, available_images: Images, rows: IntArray) -> "_ImageFiles":
        is_used = (rows >= 0) & (boxes.count_per_image() > 0)
        orientation = np.ones(len(rows), dtype=np.int64)
        orientation[is_used] = [read_header(path)[2] for path in available_images.path[rows[is_used]]]
        name = np.append(available_images.name, [""])[rows]
        size = np.vstack([available_images.size, [np.nan, np.nan]])[rows]
        return cls(name, size, is_used, orientation)

    @property
    def stored_size(self) -> FloatArray:
        return np.where((self.orientation >= 5)[:, None], self.size[:, ::-1], self.size)

    def describe_images(self, image_mask: BoolArray) -> str:
        return f"{format_count(image_mask.sum(), 'image')} ({format_names(self.name[image_mask], 3)})"


def transform_to_upright(
    source: ParsedAnnotations,
    available_images: Images,
    rows: IntArray,
    box_format: str | None,
    frame: str | None,
    is_truth: bool,
) -> TransformedBoxes:
    """Convert the source's boxes. `rows` has each source image's index in `available_images`, or -1."""
    source_boxes = source.boxes
    actual_format = box_format or source.box_format
    image_files = _ImageFiles.from_matches(source_boxes, available_images, rows)
    notes = []

    # Ultralytics applies the EXIF orientation when it trains and when it predicts.
    format_frame = "upright" if source.format == "yolo" and actual_format.endswith("n") else None
    is_stored_frame = _get_stored_frame_mask(source, image_files, actual_format, frame or source.frame or format_frame)
    if is_stored_frame.any():
        notes.append(f"Boxes rotated upright by EXIF on {image_files.describe_images(is_stored_frame)}")
    size = np.where(is_stored_frame[:, None], image_files.stored_size, image_files.size)

    is_scaled = _get_listed_frame_mask(source, image_files, size, actual_format, frame)
    if is_scaled.any():
        notes.append(f"Boxes scaled from the size that the file lists on {image_files.describe_images(is_scaled)}")
    size = np.where((is_scaled | (rows < 0))[:, None], source_boxes.images.size, size)

    scale = np.tile(size[source_boxes.image_index], 2)
    matched_mask = rows[source_boxes.image_index] >= 0
    if box_format is None:
        validate_box_format(
            source_boxes.xyxy[matched_mask],
            source.box_format,
            scale[matched_mask],
            source.path,
            is_truth,
            source.columns,
        )
    xyxy = to_pixels(source_boxes.xyxy, source.box_format, actual_format, scale)
    inverted_mask = is_inverted(xyxy)
    # Inverted corners in predictions indicate a wrong box format, so they are not corrected.
    if (
        inverted_mask.any()
        and is_tolerable_count(inverted_mask.sum(), len(xyxy))
        and (is_truth or "wh" in actual_format)
    ):
        xyxy = compute_enclosing_box(xyxy.reshape(-1, 2, 2))
        ids = format_names(source_boxes.attrs["source_id"][inverted_mask])
        notes.append(
            f"Swapped the corners of {format_count(inverted_mask.sum(), 'box')} with a negative width or height ({ids})"
        )
    is_invalid = is_inverted(xyxy) | (np.abs(xyxy) > _MAX_COORDINATE).any(axis=1)
    if is_invalid.any():
        invalid_index = is_invalid.argmax()
        raise InvalidFileError(
            f"{source.path}, box {source_boxes.attrs['source_id'][invalid_index]}, on "
            f"{source_boxes.images.id[source_boxes.image_index[invalid_index]]}: "
            f"read as {actual_format}, it has a negative size or a coordinate above {_MAX_COORDINATE:g}.",
            hint=f"Fix the box, or pass {format_reference('box_format', is_ground_truth=is_truth)}.",
        )
    orientations = np.where(is_stored_frame, image_files.orientation, 1)
    upright_xyxy = apply_exif_orientation(xyxy / scale, orientations[source_boxes.image_index])
    source_boxes = normalize_contents(
        source_boxes, np.ones_like(size) if actual_format.endswith("n") else size, orientations
    )
    return TransformedBoxes(
        replace(source_boxes, images=replace(source_boxes.images, size=size), xyxy=xyxy), upright_xyxy, notes
    )


def _get_stored_frame_mask(
    source: ParsedAnnotations, image_files: _ImageFiles, box_format: str, frame: str | None
) -> BoolArray:
    """Return a mask of the images whose boxes precede the EXIF rotation. Raise if both frames are plausible."""
    is_rotated = image_files.orientation > 1
    if frame is not None or not is_rotated.any():
        return is_rotated & (frame == "stored")
    listed_sizes = source.boxes.images.size
    has_size = ~np.isnan(listed_sizes[:, 0])

    def is_consistent(size: FloatArray) -> BoolArray:
        """Return a mask of the images whose boxes are consistent with a frame of `size`."""
        return np.where(has_size, _has_same_aspect_ratio(listed_sizes, size), _contains_boxes(source, size, box_format))

    fits_upright = is_consistent(image_files.size)
    fits_stored = is_consistent(image_files.stored_size)
    is_ambiguous = is_rotated & (fits_upright == fits_stored) & (fits_upright | ~has_size)
    if is_ambiguous.any():
        raise InvalidFileError(
            f"{source.path}: EXIF rotates {image_files.describe_images(is_ambiguous)}, and the boxes could "
            f"refer to either orientation.",
            hint="Pass `frame='upright'` if they refer to the rotated images, as with OpenCV, Detectron2 and "
            "Ultralytics, or `frame='stored'` if they refer to the stored pixels, as with Pillow.",
        )
    return is_rotated & fits_stored & ~fits_upright


def _get_listed_frame_mask(
    source: ParsedAnnotations, image_files: _ImageFiles, size: FloatArray, box_format: str, frame: str | None
) -> BoolArray:
    """Return a mask of the images whose boxes refer to the listed size. Another aspect ratio requires `frame`."""
    listed_sizes = source.boxes.images.size
    has_size = ~np.isnan(listed_sizes[:, 0])
    differs = image_files.is_used & has_size & (listed_sizes != size).any(axis=1)
    if frame in ("listed", "upright"):
        return differs & (frame == "listed")
    is_stretched = differs & ~_has_same_aspect_ratio(listed_sizes, size)
    if is_stretched.any() and frame is None:
        width, height = listed_sizes[is_stretched][0]
        real_width, real_height = image_files.size[is_stretched][0]
        raise InvalidFileError(
            f"{source.path} lists another aspect ratio for {image_files.describe_images(is_stretched)} than "
            f"the files have: "
            f"{width:g} x {height:g} for {real_width:g} x {real_height:g}.",
            hint="Pass `frame='listed'` if the boxes refer to stretched copies, "
            "or `frame='upright'` if the listed sizes are wrong.",
        )
    is_scaled = differs & ~is_stretched
    is_too_small = (
        is_scaled & ~_contains_boxes(source, listed_sizes, box_format) & _contains_boxes(source, size, box_format)
    )
    if frame is None and is_too_small.sum() > 0.25 * is_scaled.sum():
        raise InvalidFileError(
            f"{source.path} lists a smaller size for {image_files.describe_images(is_too_small)} than the "
            "files have, and the boxes exceed the listed size.",
            hint="Pass `frame='upright'` if the listed sizes are wrong, "
            "or `frame='listed'` if the boxes refer to smaller copies.",
        )
    return is_scaled


def _contains_boxes(source: ParsedAnnotations, size: FloatArray, box_format: str) -> BoolArray:
    """Return a mask of the images whose boxes are all inside a frame of `size`."""
    boxes = source.boxes
    scale = np.tile(size[boxes.image_index], 2)
    outside = is_out_of_bounds(to_pixels(boxes.xyxy, source.box_format, box_format, scale), scale)
    return np.asarray(boxes.count_per_image(outside) == 0)


def _has_same_aspect_ratio(a: FloatArray, b: FloatArray) -> BoolArray:
    """Return whether each size in `a` is the one in `b`, resized and rounded to whole pixels. (n, 2) -> (n,)."""
    tolerance = np.maximum(a.max(axis=1), b.max(axis=1)) * _ROUNDING_TOLERANCE
    return np.asarray(np.abs(a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]) <= tolerance)
