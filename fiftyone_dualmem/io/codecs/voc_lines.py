"""VOC detection results: one text file per class, with 1 added to xmin and ymin."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, StringArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import ConflictError, InvalidArgumentError, InvalidFileError
from fiftyone_dualmem.io import files, lines
from fiftyone_dualmem.io.codecs import yolo
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes

OFFSET = np.array([1.0, 1.0, 0.0, 0.0])
_COLUMNS = "image score xmin ymin xmax ymax"
_DEVKIT_PREFIX = re.compile(r"^comp\d_(.*_)?det_[a-z]+_")
_INVALID_FILE_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|^$')


def read_boxes(path: Path) -> ParsedAnnotations:
    images: list[str] = []
    labels: list[str] = []
    tables: list[FloatArray] = [np.empty((0, 5))]
    names = []
    for file in yolo.find_label_files(path):
        name = _DEVKIT_PREFIX.sub("", file.stem)
        if name in names:
            raise InvalidFileError(
                f"{path} contains two files for the class {name!r}.", hint="Pass the directory of a single evaluation."
            )
        names.append(name)
        image_names, numbers = lines.read_rows(file, _COLUMNS)
        images += image_names
        labels += [name] * len(image_names)
        tables.append(numbers)
    table = np.concatenate(tables)
    boxes = collect_boxes(images, table[:, 1:] - OFFSET, to_object_array(labels), table[:, 0])
    categories = {name: name for name in names if not name.isdecimal()}
    return ParsedAnnotations(str(path), boxes, categories, lists_images=False, format="voc", columns=_COLUMNS)


def write_boxes(output_directory: Path, boxes: Boxes, image_names: StringArray, classes: Iterable[str]) -> None:
    """Write one file per class, even without boxes. Scores are not rounded, so that their ranking is preserved."""
    if np.isnan(boxes.confidence).any():
        raise InvalidArgumentError(
            "VOC results need a confidence on every box, and some have none.", hint="Export as COCO."
        )
    class_names = sorted({*classes, *boxes.label})
    if invalid_name := next((name for name in class_names if _INVALID_FILE_NAME.search(name)), None):
        raise InvalidArgumentError(
            f"The class {invalid_name!r} is not a valid file name.", hint="Rename it, or export as COCO."
        )
    if unrelated_file := next(
        (file for file in files.find_files(output_directory, ".txt") if file.stem not in class_names), None
    ):
        raise ConflictError(
            f"{unrelated_file} would be read as a class of this export.", hint="Choose an empty directory."
        )
    for name in class_names:
        class_boxes = boxes[boxes.label == name]
        xyxy = (class_boxes.xyxy + OFFSET).round(4)
        rows = zip(image_names[class_boxes.image_index], class_boxes.confidence.tolist(), xyxy.tolist(), strict=True)
        text = "".join(f"{image} {score} {' '.join(map(str, corners))}\n" for image, score, corners in rows)
        files.write_file(output_directory / f"{name}.txt", text)
