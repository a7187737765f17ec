"""Synthetic images with labels and simulated predictions, for trying the product without data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.geometry import to_xywh
from fiftyone_dualmem.demo.scenes import SHAPES, SIZE, draw_scene
from fiftyone_dualmem.io import files

KNOWN_CLASSES = ("car", "house", "tree")
NOTICE = (
    "The demo's images are generated, and its detector is simulated. The model and the pipeline are the real ones, "
    "but the metrics do not predict results on photographs."
)


@dataclass(frozen=True)
class DemoPaths:
    images: Path
    annotations: Path
    predictions: Path


def generate(directory: files.PathLike, images: int = 72, seed: int = 0) -> DemoPaths:
    """Write `images` images to `directory`, with their annotations and predictions as COCO files."""
    directory = Path(directory)
    rng = np.random.default_rng(seed)
    paths = DemoPaths(directory / "images", directory / "annotations.json", directory / "predictions.json")
    category_ids = {name: category_id for category_id, name in enumerate([*SHAPES, "unknown"], 1)}
    image_records = []
    annotations = []
    predictions = []
    for image_id in range(1, images + 1):
        image, objects, clutter = draw_scene(rng, KNOWN_CLASSES)
        file_name = f"scene-{image_id:03}.jpg"
        image_records.append({"id": image_id, "file_name": file_name, "width": SIZE[0], "height": SIZE[1]})
        with files.write_file_atomically(paths.images / file_name) as path:
            image.save(path, "JPEG", quality=90)
        annotations += [_make_annotation(image_id, category_ids[label], box) for label, box in objects]
        predictions += [
            _make_annotation(image_id, category_ids[label], box) | {"score": score}
            for label, box, score in _simulate_detections(rng, objects, clutter)
        ]
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    object_categories = [category for category in categories if category["name"] != "unknown"]
    _write_coco(paths.annotations, image_records, object_categories, annotations)
    _write_coco(paths.predictions, image_records, categories, predictions)
    return paths


def generate_closed_set(directory: files.PathLike, images: int = 16, seed: int = 0) -> None:
    """Write the same data as `generate`, for a closed-set detector.

    Beside images/, labels.json and detections.json have only the known classes, and answers.json has every label.
    """
    directory = Path(directory)
    paths = generate(directory, images, seed)
    for source, file_name in ((paths.annotations, "labels.json"), (paths.predictions, "detections.json")):
        content = files.read_json(source)
        categories = [category for category in content["categories"] if category["name"] in KNOWN_CLASSES]
        known_ids = {category["id"] for category in categories}
        annotations = [record for record in content["annotations"] if record["category_id"] in known_ids]
        _write_coco(directory / file_name, content["images"], categories, annotations)
    paths.annotations.replace(directory / "answers.json")
    paths.predictions.unlink()


def _write_coco(
    path: Path,
    images: Sequence[Mapping[str, object]],
    categories: Sequence[Mapping[str, object]],
    annotations: Sequence[Mapping[str, object]],
) -> None:
    numbered = [{"id": annotation_id, **record} for annotation_id, record in enumerate(annotations, 1)]
    files.write_file(path, json.dumps({"images": images, "categories": categories, "annotations": numbered}))


def _make_annotation(image_id: int, category_id: int, xyxy: FloatArray) -> dict[str, object]:
    xywh = to_xywh(xyxy.clip(0, SIZE * 2)).round(1).tolist()
    return {"image_id": image_id, "category_id": category_id, "bbox": xywh}


def _simulate_detections(
    rng: np.random.Generator, objects: list[tuple[str, FloatArray]], clutter: list[FloatArray]
) -> list[tuple[str, FloatArray, float]]:
    """Return (label, xyxy, confidence) for each box of a simulated open-world detector.

    Its unknown boxes are poorly localized, mostly false positives, and barely separable by confidence.
    """

    def add_jitter(box: FloatArray, relative_std: float) -> FloatArray:
        return box + rng.normal(0, relative_std, 4).clip(-0.4, 0.4) * np.tile(box[2:] - box[:2], 2)

    def make_unknown(box: FloatArray, confidence_bias: float = 0.0) -> tuple[str, FloatArray, float]:
        return "unknown", box, round(float(rng.beta(4 + confidence_bias, 9)), 3)

    detections = []
    for label, box in objects:
        if label in KNOWN_CLASSES:
            detections.append((label, add_jitter(box, 0.03), round(float(rng.uniform(0.6, 0.99)), 3)))
        if rng.random() < (0.3 if label in KNOWN_CLASSES else 0.9):
            detections.append(make_unknown(add_jitter(box, 0.12), confidence_bias=0.5))
    detections += [make_unknown(add_jitter(clutter[index], 0.15)) for index in rng.permutation(len(clutter))[:2]]
    for _ in range(2):
        extent = rng.uniform(24, 170, 2)
        corner = rng.uniform(0, SIZE - extent)
        detections.append(make_unknown(np.concatenate([corner, corner + extent])))
    return detections
