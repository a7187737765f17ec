"""Reads the labels of a hand-off from its own directory, or from a labeling tool's export."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.errors import InvalidFileError, format_names
from fiftyone_dualmem.io.codecs import box_table, yolo
from fiftyone_dualmem.io.export import numbering
from fiftyone_dualmem.io.ingest import ground_truth, readers
from fiftyone_dualmem.io.source import ParsedAnnotations

_SAMPLE_ID = re.compile(r"dm-([0-9a-f]{24})")  # tools add prefixes and suffixes to the file name


def find_labels(path: Path) -> Path:
    """Return the label file of a COCO or CSV hand-off directory, or else `path`."""
    return next((file for file in (path / "labels.csv", path / "labels.json") if file.is_file()), path)


def read_labels(path: Path) -> ParsedAnnotations:
    """Return the boxes in any format that `import_annotations` reads, with class names as their labels."""
    readers.require_readable(path)
    if path.is_file() and path.suffix.lower() in (".yaml", ".yml", ".data"):  # these describe a YOLO directory
        path = path.parent
    format = ground_truth.detect_format(path)
    if format == "yolo":
        source = _read_yolo(path)
    elif format == "csv" and path.is_file():
        source = box_table.read_boxes(path)
    else:
        source = _resolve_class_names(readers.read_truth([path]))
    if source.skipped:  # each may be a review decision
        raise InvalidFileError(f"{source.skipped[0]}.", hint="Fix or remove that entry.")
    if not len(source.boxes):
        raise InvalidFileError(
            f"{path} contains no boxes. Expected labels as COCO, VOC, YOLO, CSV, CVAT for images or Label Studio JSON."
        )
    return source


def _read_yolo(path: Path) -> ParsedAnnotations:
    """A tool may have renumbered only some of the files, so `numbering` selects the class list of each."""
    source = yolo.read_boxes(path, scored=False)
    boxes = source.boxes
    label_files = to_object_array(path / name if path.is_dir() else path for name in boxes.images.id)
    names = numbering.read_names(path, list(label_files[boxes.image_index]), list(boxes.label))
    return replace(source, boxes=replace(boxes, label=names))


def _resolve_class_names(source: ParsedAnnotations) -> ParsedAnnotations:
    boxes = source.boxes
    if unnamed_ids := sorted(set(boxes.label) - set(source.categories)):
        raise InvalidFileError(
            f"{source.path}: the class id {unnamed_ids[0]} has no name.", hint="List it in the categories."
        )
    return replace(source, boxes=replace(boxes, label=to_object_array(map(source.categories.get, boxes.label))))


def match_images(source: ParsedAnnotations, images: Images) -> IntArray:
    """Return for each box of `source` the index of its image in `images`, or -1."""
    index_by_id = {str(sample_id): index for index, sample_id in enumerate(images.id)}
    names = source.boxes.images.path
    matches = (_SAMPLE_ID.search(name or str(key)) for name, key in zip(names, source.boxes.images.id, strict=True))
    indices = np.array([index_by_id.get(match[1], -1) if match else -1 for match in matches], dtype=np.int64)
    is_labeled = (source.boxes.count_per_image() > 0) & (indices >= 0)
    for index, copy_count in Counter(indices[is_labeled].tolist()).most_common(1):
        if copy_count > 1:
            raise InvalidFileError(
                f"{source.path} labels {copy_count} copies of one image ({format_names(names[indices == index], 3)}).",
                hint="Export each image once, without augmentation: flipped or cropped copies cannot be matched.",
            )
    return indices[source.boxes.image_index]


def scale_boxes(source: ParsedAnnotations, image_sizes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the boxes in the pixels of `image_sizes` (n, 2), and each coordinate's largest rounding error. (n, 4).

    Tools round to the pixels of their own, possibly resized, images. VOC files may also lack the offset of 1.
    """
    boxes = source.boxes
    scale = np.tile(image_sizes, 2)
    if source.box_format.endswith("n"):
        return boxes.xyxy * scale, np.zeros_like(scale)
    resize_factors = np.nan_to_num(scale / boxes.scale, nan=1)
    return boxes.xyxy * resize_factors, resize_factors * (2 if source.format == "voc" else 1)
