"""Detections as one text file per image with boxes in pixels, the input format of common mAP scripts."""

from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, to_object_array
from fiftyone_dualmem.io import lines
from fiftyone_dualmem.io.codecs import yolo
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes

COLUMNS = "class confidence xmin ymin xmax ymax"


def read_boxes(path: Path) -> ParsedAnnotations:
    directory, file_names = yolo.list_label_files(path)
    images: list[str] = []
    labels: list[str] = []
    tables: list[FloatArray] = [np.empty((0, 5))]
    for name in file_names:
        class_names, numbers = lines.read_rows(directory / name, COLUMNS)
        images += [name] * len(class_names)
        labels += class_names
        tables.append(numbers)
    table = np.concatenate(tables)
    boxes = collect_boxes(images, table[:, 1:], to_object_array(labels), table[:, 0], file_names)
    categories = {name: name for name in labels if not name.isdecimal()}
    return ParsedAnnotations(str(path), boxes, categories, lists_images=False, format="per-image", columns=COLUMNS)
