"""Ground truth in the "CVAT for images" XML format. Each shape is converted to its enclosing box."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from fiftyone_dualmem.core import masks
from fiftyone_dualmem.core.arrays import FloatArray, to_object_array
from fiftyone_dualmem.core.box_formats import compute_enclosing_box, enclose_rotated_boxes, to_corners
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.label_content import LabelContent, build_content_column, reset_rotation
from fiftyone_dualmem.io import image_paths, xml
from fiftyone_dualmem.io.codecs.xml_attributes import parse_value
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes, validate_skipped_entries, with_sizes

ROOT = "annotations"
_SHAPES = ("box", "polygon", "mask", "ellipse", "skeleton")
_FLAGS = ("occluded", "z_order", "group_id")


def read_boxes(path: Path) -> ParsedAnnotations:
    root = xml.parse_file(path)
    if root.tag != ROOT or root.find("track") is not None:
        raise InvalidFileError(
            f"{path} is not in the format 'CVAT for images'.", hint="Export the task in that format, or as COCO."
        )
    image_sizes = {}
    images = []
    labels = []
    rows = []
    errors = []
    contents = []
    for image_number, image in enumerate(root.findall("image"), 1):
        subset = image.get("subset", "")
        name = image.get("name", "")
        is_in_subset = bool(subset) and (path.parent / "images" / subset).is_dir()
        key = f"{subset}/{name}" if is_in_subset or image_paths.parse_split(subset) else name
        image_sizes[key] = [xml.parse_number(image.get("width")), xml.parse_number(image.get("height"))]
        for shape, skeleton in _match_skeletons(image):
            box = _read_box(shape)
            if not shape.get("label") or np.isnan(box).any():
                errors.append(
                    f"{path}, image {image_number} ({name}): a <{shape.tag}> has no label or invalid coordinates"
                )
                continue
            try:
                contents.append(_read_content(shape, skeleton, image_sizes[key]))
            except ValueError as error:
                errors.append(f"{path}, image {image_number} ({name}): {error}")
                continue
            images.append(key)
            labels.append(shape.get("label"))
            rows.append(box)
    xyxy = np.array(rows, float).reshape(-1, 4)
    boxes = collect_boxes(
        images,
        xyxy,
        to_object_array(labels),
        np.full(len(xyxy), np.nan),
        list(image_sizes),
        **build_content_column(contents),
    )
    declared_names = [name.text for name in root.findall("meta/*/labels/label/name") if name.text]
    categories = {str(name): str(name) for name in (*declared_names, *labels)}
    skipped = validate_skipped_entries(errors, len(boxes))
    return ParsedAnnotations(
        str(path), with_sizes(boxes, list(image_sizes.values())), categories, format="cvat", skipped=skipped
    )


def _read_box(shape: Element) -> FloatArray:
    def read_numbers(*keys: str) -> FloatArray:
        return np.array([[xml.parse_number(shape.get(key)) for key in keys]])

    degrees = np.nan_to_num(read_numbers("rotation")[0])
    if shape.tag == "box":
        return enclose_rotated_boxes(read_numbers("xtl", "ytl", "xbr", "ybr"), degrees)[0]
    if shape.tag == "mask":
        return to_corners(read_numbers("left", "top", "width", "height"), "xywh")[0]
    if shape.tag == "ellipse":
        center = read_numbers("cx", "cy")[0]
        rx, ry = read_numbers("rx", "ry")[0]
        cos = np.cos(np.radians(degrees[0]))
        sin = np.sin(np.radians(degrees[0]))
        half_extent = np.hypot([rx * cos, rx * sin], [ry * sin, ry * cos])
        return np.concatenate([center - half_extent, center + half_extent])
    if shape.tag == "skeleton":
        keypoints = _read_keypoints(shape)
        return (
            compute_enclosing_box(keypoints[keypoints[:, 2] > 0, :2]) if keypoints[:, 2].any() else np.full(4, np.nan)
        )
    return compute_enclosing_box(_read_points(shape))


def _read_points(shape: Element) -> FloatArray:
    """Return the (point_count, 2) coordinates, with NaN for malformed ones."""
    values = np.array([xml.parse_number(text) for text in re.split("[,;]", shape.get("points", ""))])
    return np.full((1, 2), np.nan) if len(values) % 2 else values.reshape(-1, 2)


def _match_skeletons(image: Element) -> list[tuple[Element, Element | None]]:
    """Return each shape with its skeleton. A skeleton that is not grouped with a shape is a label of its own."""
    skeletons = {skeleton.get("group_id"): skeleton for skeleton in image.findall("skeleton[@group_id]")}
    pairs = [
        (shape, shape if shape.tag == "skeleton" else skeletons.pop(shape.get("group_id"), None))
        for shape in image
        if shape.tag in _SHAPES
    ]
    grouped = {skeleton for shape, skeleton in pairs if skeleton is not shape}
    return [(shape, skeleton) for shape, skeleton in pairs if shape not in grouped]


def _read_keypoints(skeleton: Element) -> FloatArray:
    """Return (keypoint_count, 3), with COCO's visibility: 0 for outside, 1 for occluded, and else 2."""
    keypoints = [
        [*_read_points(point)[0], 0 if point.get("outside") == "1" else 1 if point.get("occluded") == "1" else 2]
        for point in skeleton.findall("points")
    ]
    return np.array(keypoints, float).reshape(-1, 3)


def _read_content(shape: Element, skeleton: Element | None, image_size: list[float]) -> LabelContent:
    attributes = {name: parse_value(shape.get(name)) for name in _FLAGS if name in shape.attrib}
    attributes |= {child.get("name", ""): parse_value(child.text) for child in shape.findall("attribute")}
    degrees = xml.parse_number(shape.get("rotation"))
    keypoints = None if skeleton is None else _read_keypoints(skeleton)
    if keypoints is not None and not (len(keypoints) and np.isfinite(keypoints).all()):
        raise ValueError("a <skeleton> needs <points> with two numbers each")
    return LabelContent(
        polygons=(_read_points(shape),) if shape.tag == "polygon" else (),
        rle=_read_mask(shape, image_size) if shape.tag == "mask" and shape.get("rle") else None,
        keypoints=keypoints,
        nested_attributes=reset_rotation(attributes, 0 if np.isnan(degrees) else degrees),
    )


def _read_mask(shape: Element, image_size: list[float]) -> masks.Rle:
    """CVAT's `rle` has the row-major run lengths inside the mask's box, starting with background."""
    box = np.array([xml.parse_number(shape.get(name)) for name in ("left", "top", "width", "height")])
    runs = np.array([xml.parse_number(text) for text in shape.get("rle", "").split(",")])
    if not (min(image_size) >= 1 and np.prod(image_size) < masks.MAX_PIXEL_COUNT):
        raise ValueError(f"a <mask> needs its image's width and height; got {image_size}")
    if not ((runs >= 0).all() and runs.sum() == box[2] * box[3] and 0 < runs.sum() < masks.MAX_PIXEL_COUNT):
        raise ValueError(
            f"the rle of a <mask> must sum to width x height ({box[2]:g} x {box[3]:g}); got {runs.sum():g}"
        )
    box_mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs.astype(int)).reshape(int(box[3]), int(box[2]))
    return masks.paste_mask(box_mask, box / np.tile(image_size, 2), int(image_size[0]), int(image_size[1]))
