"""The content of a label besides its class and box: polygons, a mask, keypoints and attributes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core import masks
from fiftyone_dualmem.core.arrays import Array, FloatArray, IntArray, to_object_array
from fiftyone_dualmem.core.box_formats import apply_exif_orientation
from fiftyone_dualmem.core.boxes import Boxes

CONTENT = "content"
"""The column of `Boxes.attrs` with a `LabelContent` or None for each box. It is absent if no box has content."""
SOURCE_ROTATION = "source_rotation"
"""The attribute with the angle, in degrees, of a rotated box that was replaced by the axis-aligned box around it."""
_ORIGINS = ("ground_truth", "review", "model", "detector", "drawn")


@dataclass(frozen=True, eq=False, slots=True)
class LabelContent:
    """A reader gives coordinates in the unit of its boxes. `normalize_contents` maps them to [0, 1]."""

    polygons: tuple[FloatArray, ...] = ()  # (vertex_count, 2) for each part
    rle: masks.Rle | None = None
    keypoints: FloatArray | None = None  # (keypoint_count, 2), or (keypoint_count, 3) with COCO's visibility
    attributes: Mapping[str, Any] = field(default_factory=dict)
    nested_attributes: Mapping[str, Any] = field(default_factory=dict)  # in CVAT's `attributes` object or element

    def __bool__(self) -> bool:
        has_geometry = bool(self.polygons) or self.rle is not None or self.keypoints is not None
        return has_geometry or bool(self.attributes or self.nested_attributes)


def build_content_column(contents: Iterable[LabelContent | None]) -> dict[str, Array]:
    """Return the `CONTENT` entry for `Boxes.attrs`, or no entry if every content is empty."""
    column = [content or None for content in contents]
    return {CONTENT: to_object_array(column)} if column.count(None) < len(column) else {}


def get_contents(boxes: Boxes) -> Array:
    return boxes.attrs[CONTENT] if CONTENT in boxes.attrs else np.full(len(boxes), None)


def reset_rotation(attributes: Mapping[str, Any], degrees: float) -> Mapping[str, Any]:
    """Return the attributes of a rotated box's enclosing box, so that no reader applies the angle twice."""
    return {**attributes, "rotation": 0.0, SOURCE_ROTATION: float(degrees)} if degrees else attributes


def drop_exported_origin(attributes: dict[str, Any]) -> dict[str, Any]:
    """Remove the `origin` that `export_training_set` writes, since the next promotion sets its own."""
    if attributes.get("origin") in _ORIGINS:
        del attributes["origin"]
    return attributes


def normalize_contents(boxes: Boxes, frame_sizes: FloatArray, orientations: IntArray) -> Boxes:
    """Divide the coordinates by `frame_sizes` (image_count, 2), and apply each image's EXIF orientation."""
    if CONTENT not in boxes.attrs:
        return boxes
    contents = (
        None if content is None else _normalize_content(content, frame_sizes[image], int(orientations[image]))
        for content, image in zip(boxes.attrs[CONTENT], boxes.image_index.tolist(), strict=True)
    )
    return boxes.with_attrs(**{CONTENT: to_object_array(contents)})


def _normalize_content(content: LabelContent, frame_size: FloatArray, orientation: int) -> LabelContent:
    if not content.polygons and content.rle is None and content.keypoints is None:
        return content

    def normalize_points(points: FloatArray) -> FloatArray:
        if orientation == 1:
            return points / frame_size
        return apply_exif_orientation(np.tile(points / frame_size, 2), np.full(len(points), orientation))[:, :2]

    keypoints = content.keypoints
    if keypoints is not None:
        keypoints = keypoints.copy()
        is_labeled = keypoints.any(axis=1)  # all zeros stands for an unlabeled keypoint, in any orientation
        keypoints[is_labeled, :2] = normalize_points(keypoints[is_labeled, :2])
    rle = content.rle
    if rle is not None and orientation != 1:
        rle = masks.apply_orientation(rle, orientation)
    return replace(content, polygons=tuple(map(normalize_points, content.polygons)), rle=rle, keypoints=keypoints)
