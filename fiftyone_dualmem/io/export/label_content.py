"""Polygons, masks, keypoints and attributes in each output format, and the count of what a format cannot store."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.box_formats import compute_enclosing_box, from_corners
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import format_count, format_names
from fiftyone_dualmem.core.label_content import SOURCE_ROTATION, LabelContent, get_contents
from fiftyone_dualmem.io.codecs.xml_attributes import append_element, is_element_value, is_xml_text

_VOC_BOX_TAGS = ("name", "bndbox", "robndbox", "attributes", "polygon")
_GEOMETRY_ATTRIBUTES = ("area", "num_keypoints")  # computed from the geometry, so omitting them loses nothing
_POLYGON_TOLERANCE_PIXELS = 1.5
_POLYGON_TOLERANCE_FRACTION = 0.05  # of the box's side


@dataclass
class ContentLosses:
    """What an export omits or replaces, as counts of labels."""

    mask_count: int = 0
    keypoint_count: int = 0
    attribute_counts: Counter[str] = field(default_factory=Counter)
    rectangle_count: int = 0  # labels without a polygon that are written as their box's four corners

    def format_notes(self, boxes: Boxes) -> list[str]:
        rotated_count = sum(
            SOURCE_ROTATION in content.attributes or SOURCE_ROTATION in content.nested_attributes
            for content in filter(None, get_contents(boxes))
        )
        templates = (
            (self.mask_count, "mask", "Dropped {} that this format cannot store; `format='coco'` keeps all masks."),
            (self.keypoint_count, "label", "Dropped the keypoints of {}; `format='coco'` keeps them."),
            (self.rectangle_count, "box", "Wrote {} as four corners, since YOLO cannot mix boxes and polygons."),
            (rotated_count, "rotated box", "Replaced {} with the enclosing upright box."),
        )
        notes = [template.format(format_count(number, noun)) for number, noun, template in templates if number]
        if self.attribute_counts:
            names = format_names([f"{name} ({number:,})" for name, number in self.attribute_counts.most_common()], 10)
            notes.append(f"Dropped attributes that this format cannot store: {names}. `format='coco'` keeps them.")
        return notes


def _has_mask(content: LabelContent) -> bool:
    return bool(content.polygons) or content.rle is not None


def append_voc_content(element: Element, content: LabelContent, image_size: FloatArray, losses: ContentLosses) -> None:
    """Add attributes to an <object> as child elements or as CVAT's <attributes>, and a polygon as Roboflow does."""
    nested_attributes = list(content.nested_attributes.items())
    for name, value in content.attributes.items():
        if name == "difficult" or name in _GEOMETRY_ATTRIBUTES:
            continue
        if name in _VOC_BOX_TAGS or not is_element_value(name, value):
            nested_attributes.append((name, value))
        elif (default_element := element.find(name)) is not None:
            default_element.text = str(int(value) if isinstance(value, bool) else value)
        else:
            append_element(element, name, value)
    container = Element("attributes")
    for name, value in nested_attributes:
        if isinstance(value, str | int | float) and is_xml_text(f"{name}{value}"):
            append_element(container, "attribute", {"name": name, "value": value})
        else:
            losses.attribute_counts[name] += 1
    if len(container):
        element.append(container)
    if len(content.polygons) == 1:
        polygon_element = SubElement(element, "polygon")
        for number, (x, y) in enumerate((content.polygons[0] * image_size).tolist(), 1):
            append_element(polygon_element, f"x{number}", f"{x:.12g}")
            append_element(polygon_element, f"y{number}", f"{y:.12g}")
    else:
        losses.mask_count += _has_mask(content)
    losses.keypoint_count += content.keypoints is not None


@dataclass(frozen=True, eq=False)
class YoloRows:
    values: list[str]  # per box: the text after the class id
    yaml_entries: dict[str, Any]


def format_yolo_rows(boxes: Boxes, losses: ContentLosses) -> YoloRows:
    """Format poses if any label has keypoints, else polygons if any has one, else boxes.

    Ultralytics reads a whole dataset as one of the three, so labels without keypoints get zeros, and labels without a
    polygon get their box's corners. It reads no attributes, not even a track id.
    """
    contents = [content or LabelContent() for content in get_contents(boxes)]
    for content in filter(None, contents):
        losses.attribute_counts.update({*content.attributes, *content.nested_attributes} - {*_GEOMETRY_ATTRIBUTES})
    corners = boxes.xyxy / boxes.scale
    rows = [" ".join(f"{value:.6f}" for value in row) for row in from_corners(corners, "cxcywh").tolist()]
    mask_count = sum(map(_has_mask, contents))

    if keypoint_shapes := [content.keypoints.shape for content in contents if content.keypoints is not None]:
        losses.mask_count += mask_count
        shape = np.max(keypoint_shapes, axis=0).tolist()
        poses = (_format_values(_pad_keypoints(content.keypoints, shape)) for content in contents)
        return YoloRows([f"{row} {pose}" for row, pose in zip(rows, poses, strict=True)], {"kpt_shape": shape})

    polygons = list(map(_get_yolo_polygon, contents, corners, boxes.scale))
    polygon_count = sum(polygon is not None for polygon in polygons)
    losses.mask_count += mask_count - polygon_count
    if polygon_count:
        losses.rectangle_count += len(boxes) - polygon_count
        rectangles = corners[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        rows = [_format_values(rectangles[row] if points is None else points) for row, points in enumerate(polygons)]
    return YoloRows(rows, {})


def _get_yolo_polygon(content: LabelContent, corners: FloatArray, scale: FloatArray) -> FloatArray | None:
    """Return the polygon if its enclosing box equals the label's box, because a line stores no separate box."""
    if len(content.polygons) != 1 or len(content.polygons[0]) < 3:
        return None
    polygon = content.polygons[0].clip(0, 1)
    sides = np.tile(corners[2:] - corners[:2], 2)
    tolerance = np.maximum(_POLYGON_TOLERANCE_PIXELS / scale, _POLYGON_TOLERANCE_FRACTION * sides)
    return polygon if (np.abs(compute_enclosing_box(polygon) - corners) <= tolerance).all() else None


def _pad_keypoints(keypoints: FloatArray | None, shape: list[int]) -> FloatArray:
    padded = np.zeros(shape)
    if keypoints is not None:
        padded[: len(keypoints), 2:] = 2 * keypoints.any(axis=1, keepdims=True)
        padded[: len(keypoints), : keypoints.shape[1]] = keypoints
    return padded


def _format_values(values: FloatArray) -> str:
    return " ".join(f"{value:.12g}" for value in values.ravel().tolist())
