"""In-memory detections by image: arrays, tensors, supervision's `Detections`, or UN-DETR's raw outputs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fiftyone_dualmem.core import undetr
from fiftyone_dualmem.core.arrays import Array, FloatArray, to_array, to_object_array
from fiftyone_dualmem.core.box_formats import to_corners
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError
from fiftyone_dualmem.io.npz import read_arrays
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes, format_id, make_images

SizeLookup = Callable[[Images], FloatArray]
"""Returns the (n, 2) sizes of the referenced images, with NaN for those that are not available."""
_RAW_OUTPUT_KEYS = ("pred_logits", "pred_boxes", "obj")
_COLUMN_ALIASES = {
    "xyxy": ("xyxy", "boxes", "bboxes"),
    "confidence": ("confidence", "scores"),
    "label": ("class_name", "class_id", "labels"),
    "objectness": ("objectness",),
    "query": ("query",),
}


def read_boxes(
    detections: Mapping[Any, Any], lookup_sizes: SizeLookup, source_name: str = "The predictions"
) -> ParsedAnnotations:
    names = [format_id(key.item() if hasattr(key, "item") else key) for key in detections]
    sizes = lookup_sizes(make_images(names))
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"{source_name} name an image twice.", hint="Pass each image once.")
    is_raw = any(isinstance(value, Mapping) and "pred_logits" in value for value in detections.values())
    parts = []
    for name, value, size in zip(names, detections.values(), sizes, strict=True):
        try:
            parts.append(_postprocess_raw_outputs(value, size) if is_raw else _parse_columns(value))
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise InvalidArgumentError(f"{source_name}, image {name!r}: {error}.") from None
    images = [name for name, part in zip(names, parts, strict=True) for _ in part["xyxy"]]
    parts = [part for part in parts if len(part["xyxy"])] or [_parse_columns(np.empty((0, 6)))]
    layouts = {(tuple(part), part["query"].shape[1:] if "query" in part else ()) for part in parts}
    if len(layouts) > 1:
        raise InvalidArgumentError(
            f"{source_name}: 'objectness' and 'query' must be provided for all images with the same "
            f"dimension, or for none."
        )
    joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    boxes = collect_boxes(images, joined.pop("xyxy"), joined.pop("label"), joined.pop("confidence"), names, **joined)
    return ParsedAnnotations(
        source_name, boxes, {}, True, "undetr" if is_raw else "arrays", "cxcywhn" if is_raw else "xyxy"
    )


def read_raw(path: Path, lookup_sizes: SizeLookup) -> ParsedAnnotations:
    """Read UN-DETR's raw outputs from an .npz file, which has one row for each entry of its array `images`."""
    arrays = read_arrays(path, ("images", *_RAW_OUTPUT_KEYS))
    if arrays["images"].ndim != 1 or any(arrays[key].shape[:1] != arrays["images"].shape for key in _RAW_OUTPUT_KEYS):
        raise InvalidFileError(
            f"{path}: {', '.join(_RAW_OUTPUT_KEYS)} must each have a row for every entry of 'images'."
        )
    outputs = {
        name: {key: arrays[key][index] for key in _RAW_OUTPUT_KEYS}
        for index, name in enumerate(arrays["images"].tolist())
    }
    return read_boxes(outputs, lookup_sizes, str(path))


def _to_mapping(value: Any) -> Mapping[str, Any]:
    """Convert one image's detections, in any supported form, to columns by name."""
    if hasattr(value, "xyxy") and hasattr(value, "class_id"):
        columns = {name: getattr(value, name) for name in ("xyxy", "confidence", "class_id")}
        return {**getattr(value, "data", {}), **columns}
    if isinstance(value, tuple) and len(value) == 3:
        return dict(zip(("boxes", "scores", "labels"), value, strict=True))
    if isinstance(value, Mapping):
        return value
    table = to_array(value)
    if table.size and table.shape[1:] != (6,):
        raise ValueError(f"expected rows of x1, y1, x2, y2, score and class; got shape {table.shape}")
    table = table.reshape(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5]}


def _parse_columns(value: Any) -> dict[str, Array]:
    provided = _to_mapping(value)
    values = {}
    for name, aliases in _COLUMN_ALIASES.items():
        if provided_keys := [key for key in aliases if provided.get(key) is not None]:
            values[name] = provided[provided_keys[0]]
    if "xyxy" not in values:
        raise ValueError("expected 'boxes', 'scores' and 'labels'")
    xyxy = to_array(values.pop("xyxy"))
    if xyxy.size and (xyxy.shape[1:] != (4,) or not np.isfinite(xyxy).all()):
        raise ValueError(f"boxes must be rows of 4 finite numbers; got shape {xyxy.shape}")
    box_count = xyxy.size // 4
    labels = to_array(values.pop("label"), object).ravel().tolist() if "label" in values else ["unknown"] * box_count
    columns = {"label": to_object_array(map(format_id, labels)), "confidence": np.full(box_count, np.nan)}
    columns |= {name: to_array(column) for name, column in values.items()}
    for name, column in columns.items():
        dimensions = 2 if name == "query" else 1
        if box_count and (column.shape[:1] != (box_count,) or column.ndim != dimensions):
            raise ValueError(f"there are {box_count} boxes, and {name} has the shape {column.shape}")
    return {"xyxy": xyxy.reshape(-1, 4), **columns}


def _postprocess_raw_outputs(outputs: Mapping[str, Any], size: FloatArray) -> dict[str, Array]:
    if not all(key in outputs for key in _RAW_OUTPUT_KEYS):
        raise ValueError(
            f"UN-DETR's raw outputs need the keys {', '.join(_RAW_OUTPUT_KEYS)}. Post-process other "
            f"detectors' outputs first"
        )
    logits = to_array(outputs["pred_logits"])
    logits = logits.reshape(-1, logits.shape[-1])
    cxcywh = to_array(outputs["pred_boxes"]).reshape(-1, 4)
    ips = to_array(outputs["obj"]).ravel()
    if not len(logits) == len(cxcywh) == len(ips) or not all(
        np.isfinite(array).all() for array in (logits, cxcywh, ips)
    ):
        raise ValueError("expected a row of finite logits, a box and an IPS for each query")
    if ((ips < 0) | (ips > 1)).any():
        raise ValueError("'obj' must be in [0, 1]. Apply the sigmoid first")
    normalized_xyxy = to_corners(cxcywh, "cxcywh")
    rows, labels, scores = undetr.postprocess(logits, normalized_xyxy * np.tile(np.nan_to_num(size, nan=1), 2), ips)
    return {
        "xyxy": normalized_xyxy[rows],
        "label": to_object_array(map(str, labels)),
        "confidence": scores,
        "objectness": ips[rows],
    }
