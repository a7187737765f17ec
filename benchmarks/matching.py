"""Time reading YOLO labels from per-clip directories with repeated names and matching them to images (no database).

The images are hard links to a few generated files. Doubling `--files` should double each duration.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.io.ingest import readers
from fiftyone_dualmem.io.ingest.alignment import ImportOptions, align_boxes
from fiftyone_dualmem.io.ingest.format_resolution import FormatResolver
from fiftyone_dualmem.io.ingest.matching import match_images

FRAMES_PER_CLIP = 50


def generate(directory, file_count):
    (directory / "classes.txt").write_text("cat\n")
    paths = []
    for clip in range(file_count // FRAMES_PER_CLIP):
        images = directory / "images" / f"clip{clip}"
        labels = directory / "labels" / f"clip{clip}"
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        Image.new("RGB", (64, 48)).save(images / "0.jpg")
        for frame in range(FRAMES_PER_CLIP):
            if frame:
                (images / f"{frame}.jpg").hardlink_to(images / "0.jpg")
            (labels / f"{frame}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
            paths.append(str(images / f"{frame}.jpg"))
    return Images(to_object_array(paths), to_object_array(paths), np.tile([64.0, 48.0], (len(paths), 1)))


def measure_duration(label, function):
    start = time.perf_counter()
    cpu_start = time.process_time()
    result = function()
    print(f"{label}: {time.perf_counter() - start:.1f} s ({time.process_time() - cpu_start:.1f} s CPU)")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        images = generate(directory, parser.parse_args().files)
        no_ids = np.full(len(images), None)
        source = measure_duration("Reading", lambda: readers.read_truth([directory]))
        resolver = FormatResolver(source, images, None, None)
        matched = measure_duration("Matching", lambda: match_images(source, images, no_ids, None, resolver))
        assert len(set(matched.rows) - {-1}) == len(images)
        measure_duration(
            "Matching with all checks", lambda: align_boxes(source, images, no_ids, ImportOptions(), is_truth=True)
        )


if __name__ == "__main__":
    main()
