"""The keys of a COCO annotation besides its class and box: `segmentation`, `keypoints` and any others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fiftyone_dualmem.core import masks
from fiftyone_dualmem.core.arrays import Array, FloatArray
from fiftyone_dualmem.core.box_formats import compute_enclosing_box
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import to_xywh
from fiftyone_dualmem.core.label_content import (
    LabelContent,
    build_content_column,
    drop_exported_origin,
    get_contents,
    reset_rotation,
)

_BOX_KEYS = frozenset(("id", "image_id", "category_id", "category_name", "file_name", "bbox", "score", "iscrowd"))
_SHAPE_KEYS = frozenset(("area", "segmentation"))
Annotation = dict[str, Any]


def read_contents(annotations: Sequence[Annotation], degrees: FloatArray) -> dict[str, Array]:
    """Return the content column. `degrees` is the rotation that was applied to each annotation's box."""
    has_other_keys = set().union(*annotations) - _BOX_KEYS - _SHAPE_KEYS
    if not has_other_keys and not any(annotation.get("segmentation") for annotation in annotations):
        return {}
    return build_content_column(map(_read_content, annotations, degrees.tolist()))


def _read_content(annotation: Annotation, degrees: float) -> LabelContent:
    """Return an annotation's content. A malformed `segmentation` or `keypoints` is kept as an attribute."""
    attributes = drop_exported_origin({key: value for key, value in annotation.items() if key not in _BOX_KEYS})
    segmentation = attributes.get("segmentation")
    polygons = _parse_polygons(segmentation)
    rle = {key: segmentation[key] for key in ("size", "counts")} if masks.is_valid_rle(segmentation) else None  # type: ignore[index]
    if polygons or rle or not segmentation:
        attributes.pop("segmentation", None)
    if not segmentation:
        attributes.pop("area", None)  # the export computes it from the box
    keypoints = _parse_points(attributes.get("keypoints"), 3)
    if keypoints is not None:
        del attributes["keypoints"]
    nested_attributes = attributes.pop("attributes") if isinstance(attributes.get("attributes"), dict) else {}
    if "rotation" not in nested_attributes:
        return LabelContent(polygons, rle, keypoints, reset_rotation(attributes, degrees), nested_attributes)
    return LabelContent(polygons, rle, keypoints, attributes, reset_rotation(nested_attributes, degrees))


def infer_box(annotation: Annotation) -> list[float] | None:
    """Return [x, y, width, height] around the `segmentation`, or around an oriented box's `poly`, if there is one."""
    segmentation = annotation.get("segmentation")
    if masks.is_valid_rle(segmentation):
        return masks.compute_rle_box(annotation["segmentation"])
    polygons = _parse_polygons(segmentation) or _parse_polygons(annotation.get("poly"))
    return to_xywh(compute_enclosing_box(np.concatenate(polygons))).tolist() if polygons else None


def find_malformed_geometry(annotation: Annotation) -> str | None:
    """Return the key, "segmentation" or "poly", whose value is neither empty nor a valid shape, if there is one."""
    for key in ("segmentation", "poly"):
        value = annotation.get(key)
        is_empty = not value or (isinstance(value, list) and all(part == [] for part in value))
        if not (is_empty or masks.is_valid_rle(value) or _parse_polygons(value)):
            return key
    return None


def _parse_polygons(value: Any) -> tuple[FloatArray, ...]:
    """Accept a list of polygons, or the coordinates of a single one. Return () for anything else."""
    if not isinstance(value, list) or not value:
        return ()
    parts = [part for part in value if part != []] if isinstance(value[0], list) else [value]
    polygons = tuple(points for part in parts if (points := _parse_points(part, 2)) is not None)
    return polygons if len(polygons) == len(parts) else ()


def _parse_points(values: Any, dimension_count: int) -> FloatArray | None:
    if not isinstance(values, list) or not values:
        return None
    try:
        points = np.array(values, float).reshape(-1, dimension_count)
    except (TypeError, ValueError, OverflowError):
        return None
    return points if np.isfinite(points).all() else None


def read_category_attributes(categories: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the other keys, such as `supercategory`, `keypoints` and `skeleton`, by class name."""
    return {
        str(category["name"]): attributes
        for category in categories
        if (attributes := {key: value for key, value in category.items() if key not in ("id", "name")})
    }


def add_contents(annotations: list[Annotation], boxes: Boxes) -> None:
    """Update each box's annotation with its content. If any has keypoints, all get the keys, as pycocotools needs."""
    contents = get_contents(boxes)
    shapes = [content.keypoints.shape for content in filter(None, contents) if content.keypoints is not None]
    no_keypoints = {"keypoints": [0] * 3 * max(shapes)[0], "num_keypoints": 0} if shapes else {}
    for annotation, content, image_index in zip(annotations, contents, boxes.image_index, strict=True):
        annotation |= no_keypoints
        if content:
            annotation |= _format_content(content, boxes.images.size[image_index])


def _format_content(content: LabelContent, image_size: FloatArray) -> Annotation:
    """Return an annotation's keys for normalized `content`, in pixels of an image of [width, height] `image_size`."""
    keys = {key: value for key, value in content.attributes.items() if key not in _BOX_KEYS}
    nested_attributes = {key: value for key, value in content.attributes.items() if key in _BOX_KEYS}
    if nested_attributes := {**nested_attributes, **content.nested_attributes}:
        keys["attributes"] = nested_attributes
    if content.rle is not None:
        keys["segmentation"] = masks.resize_rle(content.rle, int(image_size[0]), int(image_size[1]))
        keys.setdefault("area", masks.compute_rle_area(keys["segmentation"]))
    elif content.polygons:
        polygons = [polygon * image_size for polygon in content.polygons]
        keys["segmentation"] = [_format_coordinates(polygon) for polygon in polygons]
        keys.setdefault("area", round(sum(map(_compute_polygon_area, polygons)), 6))
    if content.keypoints is not None:
        visibility = content.keypoints[:, 2] if content.keypoints.shape[1] == 3 else 2 * content.keypoints.any(axis=1)
        keys["keypoints"] = _format_coordinates(np.column_stack([content.keypoints[:, :2] * image_size, visibility]))
        keys.setdefault("num_keypoints", int((visibility > 0).sum()))
    return keys


def _format_coordinates(points: FloatArray) -> list[float]:
    """Flatten `points`, rounded to 12 significant digits to remove the error of normalizing and scaling back."""
    values = (float(f"{value:.12g}") for value in points.ravel().tolist())
    return [int(value) if value.is_integer() else value for value in values]


def _compute_polygon_area(polygon: FloatArray) -> float:
    x, y = polygon.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
