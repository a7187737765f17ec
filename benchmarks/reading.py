"""Time reading a million boxes, matching them to images, validating them and resolving their classes (no database).

pycocotools loads the same results list for comparison. The images are 10,000 hard links to one generated file.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import CLASS_ORDERS
from fiftyone_dualmem.io.codecs import coco, voc_lines
from fiftyone_dualmem.io.ingest import readers
from fiftyone_dualmem.io.ingest.alignment import ImportOptions, align_boxes, resolve_prediction_classes

CLASSES = (*CLASS_ORDERS["voc"], "unknown")


def generate(directory, box_count):
    Image.new("RGB", (640, 480)).save(directory / "image.jpg")
    paths = to_object_array(str(directory / f"{index:012}.jpg") for index in range(1, 10_001))
    for path in paths:
        Path(path).hardlink_to(directory / "image.jpg")
    images, rng = Images(paths, paths, np.tile([640.0, 480.0], (len(paths), 1))), np.random.default_rng(0)
    xyxy = (np.sort(rng.random((box_count, 2, 2)), axis=1) * [640, 480]).reshape(box_count, 4).round(1)
    labels, ids = (
        to_object_array(CLASSES)[rng.integers(len(CLASSES), size=box_count)],
        {"source_id": np.arange(1, box_count + 1)},
    )
    boxes = Boxes(images, rng.integers(len(paths), size=box_count), xyxy, labels, rng.random(box_count).round(3), ids)
    records = coco.make_records(
        boxes, np.arange(1, len(paths) + 1), {name: index for index, name in enumerate(CLASSES)}
    )
    (directory / "results.json").write_text(json.dumps(records))
    voc_lines.write_boxes(directory / "voc", boxes, images.stem, CLASSES)
    return images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxes", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as name:
        directory, options = Path(name), ImportOptions(known_classes=CLASS_ORDERS["voc"])
        images = generate(directory, parser.parse_args().boxes)
        for file in ("results.json", "voc"):
            start, cpu = time.perf_counter(), time.process_time()
            source = readers.read_predictions(directory / file, None, lambda references: references.size)
            read_seconds = time.perf_counter() - start
            matched = align_boxes(source, images, to_object_array([None] * len(images)), options, is_truth=False)
            boxes = resolve_prediction_classes(matched, options, {}, None).boxes
            total_seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
            print(
                f"{file}: {len(boxes):,} boxes read in {read_seconds:.1f} s; "
                f"{total_seconds:.1f} s with the checks ({cpu:.1f} s CPU)"
            )
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {
                "info": {},
                "images": [{"id": index + 1} for index in range(len(images))],
                "categories": [],
            }
            truth.createIndex()
            start = time.perf_counter()
            truth.loadRes(str(directory / "results.json"))
        print(f"pycocotools loadRes: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
