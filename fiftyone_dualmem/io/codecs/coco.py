"""COCO JSON: a dataset file, or a flat list of results."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    pause_garbage_collection,
    to_object_array,
)
from fiftyone_dualmem.core.box_formats import enclose_rotated_boxes
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import is_number, normalize_class_name
from fiftyone_dualmem.core.crowds import is_set
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.geometry import to_xywh, to_xyxy
from fiftyone_dualmem.core.label_content import CONTENT
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.codecs import coco_content
from fiftyone_dualmem.io.source import ParsedAnnotations, format_id, is_tolerable_count, validate_skipped_entries

UPRIGHT = {"description": "Boxes are drawn on the images after their EXIF turn"}
JSON_LINES = (".jsonl", ".ndjson")
_UNDETR_UNKNOWN = "unknow object"
_RESULT_LINE = re.compile(rb'\{[^\n]*"bbox"[^\n]*\}\s*\n\s*\{')


@pause_garbage_collection()
def load_json(path: files.PathLike) -> Any:
    """Read a JSON file. JSON Lines content is returned as a list of results, regardless of the suffix."""
    start = files.read_start(path).lstrip()
    if _RESULT_LINE.match(start) or (start.startswith(b"{") and os.fspath(path).lower().endswith(JSON_LINES)):
        return files.read_json_lines(path)
    return files.read_json(path)


def read_boxes(path: files.PathLike) -> ParsedAnnotations:
    return parse_boxes(path, load_json(path))


@pause_garbage_collection()
def parse_boxes(path: files.PathLike, content: Any, is_truth: bool = False) -> ParsedAnnotations:
    """Parse COCO `content`. With `is_truth`, the boxes keep their masks, keypoints and attributes."""
    document = content if isinstance(content, dict) else {"annotations": content}
    if not isinstance(document.get("annotations"), list):
        raise InvalidFileError(f"{path} is not COCO: expected a list of results, or an object with 'annotations'.")
    boxes = _Records(path, "annotations", document)
    images = _Records(path, "images", document)
    categories = _Records(path, "categories", document)
    xywh = _parse_numbers(boxes.get_column("bbox", required=False), 4)
    geometry_errors: dict[int, str] = {}
    if xywh is None or not xywh[:, 2:].all():
        geometry_errors = _infer_empty_boxes(boxes)
        xywh = _parse_numbers(boxes.get_column("bbox", required=False), 4)
    skipped = _skip_malformed_entries(boxes, categories, xywh is None, geometry_errors) + _skip_unlisted(boxes, images)
    if xywh is None or skipped:
        xywh = boxes.get_numbers("bbox", 4)
    all_images, image_rows = _read_images(images, boxes)

    from_cvat, degrees = _read_cvat_attributes(boxes)
    xyxy = enclose_rotated_boxes(to_xyxy(xywh), degrees) if degrees.any() else to_xyxy(xywh)
    source_ids = boxes.get_column("id", required=False)
    attrs = {
        # Entries without an id are numbered from 1, as in pycocotools.
        "source_id": to_object_array(
            position + 1 if key is None else _normalize_id(key)
            for position, key in zip(boxes.positions, source_ids, strict=True)
        ),
        "iscrowd": np.array(
            [bool(flag) and is_set(flag) for flag in boxes.get_column("iscrowd", required=False)], bool
        ),
        "from_cvat": from_cvat,
    }
    if is_truth:
        attrs |= coco_content.read_contents(boxes.records, degrees)
    labels = to_object_array(boxes.get_ids("category_id"))
    confidence = boxes.get_numbers("score")
    objectness = boxes.get_numbers("objectness")
    complete_scores = boxes.get_numbers("complete_scores")
    has_complete_scores = not np.isnan(complete_scores).all()
    if has_complete_scores:  # UnSniffer and UN-DETR rank their unknown boxes by this score
        is_ranked_unknown = (labels == "81") & ~np.isnan(complete_scores)
        confidence = np.where(np.isnan(confidence) | is_ranked_unknown, complete_scores, confidence)
        objectness = complete_scores
    if not np.isnan(objectness).all():
        attrs["objectness"] = objectness
    parsed_boxes = Boxes(all_images, image_rows, xyxy, labels, confidence, attrs)
    declared_names = dict(zip(labels, boxes.get_column("category_name", required=False), strict=True))
    declared_names |= dict(zip(categories.get_unique_ids(), categories.get_column("name"), strict=True))
    names = {
        key: "unknown" if name == _UNDETR_UNKNOWN else str(name)
        for key, name in declared_names.items()
        if name is not None
    }
    format = "unsniffer" if has_complete_scores and not names else "coco"
    # The ids of UN-DETR's converter are line numbers, so duplicate lines have distinct ids.
    has_ids = None not in source_ids and _UNDETR_UNKNOWN not in declared_names.values()
    return ParsedAnnotations(
        str(path),
        parsed_boxes,
        names,
        lists_images=bool(images.records),
        format=format,
        box_format="xywh",
        has_ids=has_ids,
        frame="upright" if document.get("info") == UPRIGHT else None,
        skipped=skipped,
        entries=np.array(boxes.positions, dtype=np.int64),
        category_attributes=coco_content.read_category_attributes(categories.records) if is_truth else {},
    )


def _skip_malformed_entries(
    boxes: "_Records", categories: "_Records", has_malformed_boxes: bool, geometry_errors: Mapping[int, str]
) -> tuple[str, ...]:
    """Drop the entries without a valid box, image or class, and return an error for each. Raise if there are many."""
    errors = {}
    if has_malformed_boxes:
        for row, record in enumerate(boxes.records):
            if _parse_numbers([record.get("bbox")], 4) is None:
                errors[row] = "'bbox' must be 4 finite numbers"
    errors |= geometry_errors
    for key in ("category_id", "image_id"):
        if None in (values := boxes.get_column(key, required=False)):
            errors |= {row: f"{key!r} is missing" for row, value in enumerate(values) if value is None}
    is_truth = boxes.records and "score" not in boxes.records[0]
    if is_truth and (category_ids := set(categories.get_ids("id"))):
        keys = map(format_id, boxes.get_column("category_id", required=False))
        category_errors = {
            row: "its class is not in 'categories'" for row, key in enumerate(keys) if key not in category_ids
        }
        if is_tolerable_count(len(category_errors), len(boxes.records)):
            errors = category_errors | errors
    messages = [boxes.format_error(row, errors[row]) for row in sorted(errors)]
    skipped = validate_skipped_entries(messages, len(boxes.records) - len(errors))
    boxes.drop_rows(errors.keys())
    return skipped


def _skip_unlisted(boxes: "_Records", images: "_Records") -> tuple[str, ...]:
    """Drop the entries of unlisted images. Users shorten `images` to make a subset, so do not match those by stem."""
    listed_ids = set(images.get_ids("id"))
    rows = [row for row, key in enumerate(boxes.get_ids("image_id")) if key not in listed_ids] if listed_ids else []
    skipped = tuple(boxes.format_error(row, "its image is not in 'images'") for row in rows)
    if rows and len(rows) == len(boxes.records):
        raise InvalidFileError(f"{skipped[0]}. The same applies to every other entry.")
    boxes.drop_rows(set(rows))
    return skipped


def _infer_empty_boxes(boxes: "_Records") -> dict[int, str]:
    """Replace each `bbox` that is missing or has no area with the box around the entry's other geometry.

    Return the error, by row, of each such entry whose other geometry is malformed.
    """
    errors = {}
    for row, record in enumerate(boxes.records):
        bbox = record.get("bbox")
        is_empty = not bbox or (isinstance(bbox, list) and any(side in (0, "0", "0.0") for side in bbox[2:]))
        if not is_empty:
            continue
        if inferred_box := coco_content.infer_box(record):
            boxes.records[row] = {**record, "bbox": inferred_box}
        elif key := coco_content.find_malformed_geometry(record):
            errors[row] = f"'bbox' is empty, and {key!r} is not a polygon of finite numbers or a valid RLE mask"
    return errors


def _read_cvat_attributes(boxes: "_Records") -> tuple[BoolArray, FloatArray]:
    """Return a mask of the entries that CVAT wrote, and each rotation in degrees. A mask's `bbox` is not rotated."""
    from_cvat = np.zeros(len(boxes.records), dtype=bool)
    degrees = np.zeros(len(boxes.records))
    for row, record in enumerate(boxes.records):
        if "attributes" in record and isinstance(extra := record["attributes"], dict):
            from_cvat[row] = "occluded" in extra
        elif "rotation" in record:  # FiftyOne's exporter writes CVAT's attributes at the top level
            extra = record
        else:
            continue
        if extra.get("rotation") and not record.get("segmentation"):
            rotation = _parse_numbers([extra["rotation"]], None)
            degrees[row] = 0 if rotation is None else np.nan_to_num(rotation[0])
    return from_cvat, degrees


def _parse_numbers(values: list[Any], width: int | None) -> FloatArray | None:
    """Return (n, width) finite numbers, or (n,) optional numbers if `width` is None. Return None for invalid input."""
    shape = (len(values), width) if width else (len(values),)
    try:
        array = np.array(values, dtype=np.float64) if values else np.empty(shape)
    except (TypeError, ValueError, OverflowError):
        return None
    is_valid = np.isfinite(array) if width else ~np.isinf(array)
    return array if array.shape == shape and is_valid.all() else None


def _read_images(images: "_Records", boxes: "_Records") -> tuple[Images, IntArray]:
    """Return the images that are listed or have a box, and the image index of each box."""
    listed_ids = images.get_unique_ids()
    box_image_ids = boxes.get_ids("image_id")
    rows = {key: row for row, key in enumerate(dict.fromkeys([*listed_ids, *box_image_ids]))}
    paths = np.full(len(rows), "", dtype=object)
    sizes = np.full((len(rows), 2), np.nan)
    paths[: len(listed_ids)] = [str(name or "") for name in images.get_column("file_name", required=False)]
    sizes[: len(listed_ids)] = np.stack([images.get_numbers("width"), images.get_numbers("height")], axis=1)
    sizes[~(sizes > 0).all(axis=1)] = np.nan
    if not listed_ids:  # results lists that this package writes have a `file_name` in each entry
        file_names = dict(zip(box_image_ids, boxes.get_column("file_name", required=False), strict=True))
        for key, name in file_names.items():
            paths[rows[key]] = str(name or "")
    return Images(to_object_array(rows), paths, sizes), np.array([rows[key] for key in box_image_ids], dtype=np.int64)


@pause_garbage_collection()
def make_records(
    boxes: Boxes, image_ids: Array, category_ids: Mapping[str, Any], **extra: Array
) -> list[dict[str, Any]]:
    """Return one COCO entry per box, without the keys whose value is None or NaN."""
    columns = {
        "id": boxes.attrs["source_id"].tolist(),
        "image_id": image_ids[boxes.image_index].tolist(),
        "category_id": [category_ids[label] for label in boxes.label],
        "bbox": to_xywh(boxes.xyxy).round(6).tolist(),
        "score": boxes.confidence.tolist(),
    }
    if "objectness" in boxes.attrs:
        columns["objectness"] = boxes.attrs["objectness"].tolist()
    columns |= {name: column.tolist() for name, column in extra.items()}
    rows = zip(*columns.values(), strict=True)
    return [
        {key: value for key, value in zip(columns, row, strict=True) if value is not None and value == value}
        for row in rows
    ]


def write_dataset(
    path: files.PathLike,
    boxes: Boxes,
    category_ids: Mapping[str, Any],
    image_ids: Array,
    info: Mapping[str, str] | None = None,
    category_attributes: Mapping[str, Mapping[str, Any]] | None = None,
    **extra: Array,
) -> None:
    """Write a COCO dataset file. `category_ids` has an id for each label, and `image_ids` one for each image."""
    images = []
    for key, name, (width, height) in zip(image_ids.tolist(), boxes.images.path, boxes.images.size, strict=True):
        image = {"id": key, "file_name": name}
        if not np.isnan(width):
            image |= {"width": int(width), "height": int(height)}
        images.append(image)
    categories = [
        {**(category_attributes or {}).get(name, {}), "id": key, "name": name} for name, key in category_ids.items()
    ]
    annotations = make_records(boxes, image_ids, category_ids, **extra)
    if CONTENT in boxes.attrs:
        coco_content.add_contents(annotations, boxes)
    content = {"info": info or {}, "images": images, "categories": categories, "annotations": annotations}
    files.write_file(path, json.dumps(content))


def assign_image_ids(images: Images, known_ids: Array) -> Array:
    """Return an id per image: the known id, else the stem (as an integer if those are unique), else the path."""
    stems = to_object_array(stem if key is None else key for key, stem in zip(known_ids, images.stem, strict=True))
    integer_ids = to_object_array(
        int(stem) if key is None and is_number(stem) else stem for key, stem in zip(known_ids, stems, strict=True)
    )
    for ids in (integer_ids, stems):
        if len(set(ids)) == len(ids):
            return ids
    return images.path


def assign_class_ids(labels: Iterable[str], *mappings: Mapping[str, str]) -> dict[str, int]:
    """Return an id per label: the first unused id that one of `mappings` has for its name, else a new id."""
    pairs = [
        (int(key), normalize_class_name(name)) for names in mappings for key, name in names.items() if is_number(key)
    ]
    ids: dict[str, int] = {}
    for label in sorted(set(labels)):
        free_ids = (key for key, name in pairs if name == normalize_class_name(label) and key not in ids.values())
        max_id = max([0, *ids.values(), *(key for key, _ in pairs)])
        ids[label] = next(free_ids, max_id + 1)
    return ids


@pause_garbage_collection()
def write_subset(
    source: files.PathLike, entry_indices: IntArray, path: files.PathLike, scores: FloatArray | None = None
) -> None:
    """Copy the entries at `entry_indices` of a COCO file unchanged, adding an id to each that has none.

    `scores` replace the entries' scores, except where they are NaN.
    """
    content = load_json(source)
    records = content["annotations"] if isinstance(content, dict) else content
    records[:] = [
        records[position] if records[position].get("id") is not None else {**records[position], "id": position + 1}
        for position in entry_indices.tolist()
    ]
    if scores is not None:
        for index in np.flatnonzero(~np.isnan(scores)):
            records[index] = {**records[index], "score": float(scores[index])}
    files.write_file(path, json.dumps(content))


def _normalize_id(value: Any) -> int | str:
    return value if type(value) is int and abs(value) < 2**63 else format_id(value)


class _Records:
    """A top-level list of a COCO file, read by key. Errors name the first invalid entry."""

    def __init__(self, path: files.PathLike, name: str, content: dict[str, Any]) -> None:
        self.location = f"{path}, {name}"
        self.records = content.get(name) or []
        if not isinstance(self.records, list):
            raise InvalidFileError(f"{self.location}: expected a list.")
        self.positions: Sequence[int] = range(len(self.records))  # 0-based, in the file's list
        self.check_rows([isinstance(record, dict) for record in self.records], "expected an object")

    def check_rows(self, valid_mask: ArrayLike, cause: str) -> None:
        if not np.all(valid_mask):
            row = int(np.argmin(valid_mask))
            raise InvalidFileError(self.format_error(row, cause))

    def format_error(self, row: int, cause: str) -> str:
        return f"{self.location}, entry {self.positions[row] + 1}: {cause}. Found {json.dumps(self.records[row]):.200}"

    def drop_rows(self, rows: Collection[int]) -> None:
        if rows:
            self.positions = [position for row, position in enumerate(self.positions) if row not in rows]
            self.records = [record for row, record in enumerate(self.records) if row not in rows]

    def get_column(self, key: str, required: bool = True) -> list[Any]:
        values = [record.get(key) for record in self.records]
        if required:
            self.check_rows([value is not None for value in values], f"{key!r} is missing")
        return values

    def get_ids(self, key: str) -> list[str]:
        return [str(value) if type(value) is int else format_id(value) for value in self.get_column(key)]

    def get_unique_ids(self) -> list[str]:
        """Drop identical entries, and return the ids. Raise if two different entries have the same id."""
        ids = self.get_ids("id")
        if len(set(ids)) < len(ids):
            copies = {json.dumps(record, sort_keys=True): row for row, record in enumerate(self.records)}
            self.drop_rows(set(range(len(ids))) - set(copies.values()))
            ids = self.get_ids("id")
        first_rows = dict(zip(ids[::-1], range(len(ids) - 1, -1, -1), strict=True))
        self.check_rows([first_rows[key] == row for row, key in enumerate(ids)], "an earlier entry has the same 'id'")
        return ids

    def get_numbers(self, key: str, width: int | None = None) -> FloatArray:
        """Return (n, width) required numbers, or (n,) optional numbers with NaN for missing ones."""
        values = self.get_column(key, required=bool(width))
        if not width and values.count(None) == len(values):
            return np.full(len(values), np.nan)
        array = _parse_numbers(values, width)
        if array is None:
            expected = f"{width} finite numbers" if width else "a finite number"
            self.check_rows(
                [_parse_numbers([value], width) is not None for value in values], f"{key!r} must be {expected}"
            )
        assert array is not None
        return array
