"""Ground truth in Label Studio's JSON format: tasks with shapes in percent of the image size, and brush masks."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fiftyone_dualmem.core import masks
from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, to_object_array
from fiftyone_dualmem.core.box_formats import compute_enclosing_box, enclose_rotated_boxes, to_corners
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.label_content import LabelContent, build_content_column, reset_rotation
from fiftyone_dualmem.io import image_paths
from fiftyone_dualmem.io.images import SUFFIXES
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes, validate_skipped_entries, with_sizes

_GEOMETRY_KEYS = {"height", "points", "rle", "radiusX"}
# Results that describe a shape with the same id, and repeat its geometry.
_SHAPE_ATTRIBUTE_TYPES = ("labels", "choices", "textarea", "rating", "number", "taxonomy", "datetime")
_KEYPOINT = "keypointlabels"
_PARSE_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError)


def is_export(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and {"data", "annotations"} <= first.keys()


def read_boxes(path: Path, tasks: Any) -> ParsedAnnotations:
    """Read the last annotation of each task. A task without annotations is unlabeled, and is omitted."""
    if not is_export(tasks):
        raise InvalidFileError(
            f"{path} is not Label Studio's JSON: expected a list of tasks with 'data' and 'annotations'."
        )
    image_sizes = {}
    images = []
    labels = []
    rows = []
    errors = []
    contents = []
    keypoint_names = _collect_keypoint_names(tasks)
    for task_number, task in enumerate(tasks, 1):
        try:
            name = _get_image_path(task["data"])
            annotation_results = [
                annotation["result"] for annotation in task["annotations"] if not annotation.get("was_cancelled")
            ]
            shapes = [result for result in annotation_results[-1] if _is_shape(result)] if annotation_results else None
        except _PARSE_ERRORS:
            errors.append(f"{path}, task {task_number}: expected an image in 'data', and 'annotations' with results")
            continue
        if shapes is None:
            continue
        image_sizes[name] = [np.nan, np.nan]
        related_results = defaultdict(list)  # by the id of the shape that they describe
        for result in annotation_results[-1]:
            related_results[str(result.get("parentID" if result["type"] == _KEYPOINT else "id"))].append(result)
        for shape in shapes:
            try:
                size = [float(shape["original_width"]), float(shape["original_height"])]
                related = related_results[str(shape["id"])] if "id" in shape else []
                content = _read_content(shape["value"], related, np.array(size), keypoint_names)
                box = _compute_box(shape["value"], np.array(size), content)
                label = _get_label(shape, annotation_results[-1])
            except _PARSE_ERRORS:
                errors.append(
                    f"{path}, task {task_number}: only rectangles, polygons and brushes with a label are supported"
                )
                continue
            image_sizes[name] = size
            images.append(name)
            labels.append(label)
            rows.append(box)
            contents.append(content)
    xyxy = np.array(rows, float).reshape(-1, 4)
    boxes = with_sizes(
        collect_boxes(images, xyxy, to_object_array(labels), np.full(len(xyxy), np.nan), [*image_sizes]),
        [*image_sizes.values()],
    )
    boxes = boxes.with_attrs(**build_content_column(contents))
    categories = {label: label for label in labels}
    return ParsedAnnotations(
        str(path), boxes, categories, format="label-studio", skipped=validate_skipped_entries(errors, len(boxes))
    )


def _is_shape(result: dict[str, Any]) -> bool:
    return result["type"] not in _SHAPE_ATTRIBUTE_TYPES and not _GEOMETRY_KEYS.isdisjoint(result.get("value", ()))


def _get_image_path(data: dict[str, Any]) -> str:
    texts = [value for value in data.values() if isinstance(value, str)]
    images = [
        text
        for text in texts
        if any(path.lower().endswith(SUFFIXES) for path in image_paths.iterate_path_variants(text))
    ]
    return str(data["image"] if "image" in data else images[0])


def _get_label(shape: dict[str, Any], results: list[dict[str, Any]]) -> str:
    """Return a shape's label. For a plain rectangle, it is in another result with the same id."""
    if shape["type"].endswith("labels"):
        return str(shape["value"][shape["type"]][0]).strip()
    labels_by_id = {result["id"]: result["value"]["labels"] for result in results if result["type"] == "labels"}
    return str(labels_by_id[shape["id"]][0])


def _collect_keypoint_names(tasks: list[Any]) -> list[str]:
    """Return the keypoint labels in order of first use. The export lacks the labeling configuration's order."""
    names: dict[str, None] = {}
    for task in tasks:
        with suppress(*_PARSE_ERRORS):  # `read_boxes` reports the task
            results = (result for annotation in task["annotations"] for result in annotation["result"])
            names |= {str(result["value"][_KEYPOINT][0]): None for result in results if result["type"] == _KEYPOINT}
    return list(names)


def _read_content(
    value: dict[str, Any], related_results: list[dict[str, Any]], size: FloatArray, keypoint_names: list[str]
) -> LabelContent:
    """Per-region controls become attributes, named by their `from_name`. Child regions give the keypoints."""
    attributes: dict[str, Any] = {}
    keypoints = np.zeros((len(keypoint_names), 3))
    for result in related_results:
        result_type = result["type"]
        if result_type == _KEYPOINT:
            position = np.array([result["value"]["x"], result["value"]["y"]], float) * size / 100
            keypoints[keypoint_names.index(str(result["value"][_KEYPOINT][0]))] = [*position, 2]
            attributes["keypoint_names"] = keypoint_names
        elif result_type in _SHAPE_ATTRIBUTE_TYPES and result_type != "labels":
            answer = result["value"].get("text" if result_type == "textarea" else result_type)
            is_single = isinstance(answer, list) and len(answer) == 1
            attributes[str(result.get("from_name", result_type))] = answer[0] if is_single else answer
    return LabelContent(
        polygons=(np.array(value["points"], float).reshape(-1, 2) * size / 100,) if "points" in value else (),
        rle=masks.encode_mask(_decode_brush(value["rle"], size)) if "rle" in value else None,
        keypoints=keypoints if keypoints.any() else None,
        attributes=reset_rotation(attributes, float(value.get("rotation") or 0)),
    )


def _decode_brush(packed_bytes: list[int], size: FloatArray) -> BoolArray:
    """Decode the bit-packed run lengths of a brush's RGBA image, and return where its alpha is over one half."""
    bits = "".join(f"{byte:08b}" for byte in packed_bytes)
    position = 0

    def read_integer(bit_count: int) -> int:
        nonlocal position
        position += bit_count
        return int(bits[position - bit_count : position], 2)

    value_count = read_integer(32)
    word_size = read_integer(5) + 1
    length_sizes = [read_integer(4) + 1 for _ in range(4)]
    if not value_count == 4 * size.prod() < 4 * masks.MAX_PIXEL_COUNT or word_size != 8:
        raise ValueError
    values = np.zeros(value_count, dtype=np.uint8)
    start = 0
    while start < value_count:
        is_run = read_integer(1)
        length = read_integer(length_sizes[read_integer(2)]) + 1
        values[start : start + length] = read_integer(8) if is_run else [read_integer(8) for _ in range(length)]
        start += length
    return values.reshape(int(size[1]), int(size[0]), 4)[..., 3] > 127


def _compute_box(value: dict[str, Any], size: FloatArray, content: LabelContent) -> FloatArray:
    if content.polygons:
        box = compute_enclosing_box(content.polygons[0])
    elif content.rle is not None:
        box = to_corners(np.array([masks.compute_rle_box(content.rle)]), "xywh")[0]
    else:
        xywh = np.array([[value[key] for key in ("x", "y", "width", "height")]], float) * np.tile(size, 2) / 100
        xywh[~np.isfinite(xywh)] = np.nan
        box = enclose_rotated_boxes(
            to_corners(xywh, "xywh"), np.array([value.get("rotation") or 0], float), xywh[:, :2]
        )[0]
    if not np.isfinite(box).all():
        raise ValueError
    return box
