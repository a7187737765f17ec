"""Test data builders, and independent reference implementations."""

import csv
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from bson import ObjectId
from pycocotools import mask

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.features import GEOMETRY_FEATURE_NAMES
from fiftyone_dualmem.models.encoders import CRITICS

KNOWN = ["car", "house", "tree"]


def make_boxes(xyxy, labels="unknown", image=0, confidence=0.5, images=1, size=(100, 100), **attrs):
    xyxy = np.array(xyxy, dtype=float).reshape(-1, 4)
    n = len(xyxy)
    names = to_object_array(f"{i}.jpg" for i in range(images))
    return Boxes(
        Images(names, names, np.tile(np.array(size, dtype=float), (images, 1))),
        np.broadcast_to(image, n).astype(int),
        xyxy,
        to_object_array([labels] * n if isinstance(labels, str) else labels),
        np.broadcast_to(confidence, n).astype(float),
        {name: np.array(values) for name, values in attrs.items()},
    )


def make_features(embeddings, group_ids, features=None):
    features = np.zeros((len(group_ids), len(GEOMETRY_FEATURE_NAMES))) if features is None else features
    return BoxFeatures(
        embeddings, group_ids, features.astype(np.float32), np.ones(len(group_ids), dtype=int), embeddings[:, :0]
    )


def compute_reference_tags(predictions, annotations, known=KNOWN):
    """Return each unknown box's tag by source id, computed with pycocotools' IoU."""
    names = {c["id"]: c["name"] for c in annotations["categories"] + predictions["categories"]}
    tags = {}
    for box in predictions["annotations"]:
        if names[box["category_id"]] == "unknown":
            max_iou = {True: 0, False: 0}
            for annotation in annotations["annotations"]:
                if annotation["image_id"] == box["image_id"]:
                    is_known = names[annotation["category_id"]] in known
                    max_iou[is_known] = max(max_iou[is_known], mask.iou([box["bbox"]], [annotation["bbox"]], [0])[0, 0])
            is_background = max(max_iou.values()) < 0.3
            tags[box["id"]] = (
                "pos"
                if max_iou[False] >= 0.5
                else "known"
                if max_iou[True] >= 0.5
                else "neg"
                if is_background
                else "amb"
            )
    return tags


def load_scenes(dataset, directory):
    dm.import_images(dataset, directory / "images")
    dm.import_annotations(dataset, directory / "annotations.json")
    dm.import_predictions(dataset, directory / "predictions.json", "predictions")
    return dataset


def get_values(samples, attr, field="predictions"):
    return [value for row in samples.values(f"{field}.detections.{attr}") for value in row or []]


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, change):
    content = read_json(path)
    path.write_text(json.dumps(change(content) or content))


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def build_command(*arguments, **options):
    """Return the arguments that run the command line in a subprocess."""
    pairs = [(f"--{name.replace('_', '-')}", str(value)) for name, value in options.items() if value is not None]
    return [
        str(Path(sys.executable).with_name("dualmem")),
        *arguments,
        *(argument for pair in pairs for argument in pair),
    ]


def run_cli(*arguments, **options):
    """Run the command line in this process. Return its error message, or None."""
    from fiftyone_dualmem.cli import main

    with mock.patch.object(sys, "argv", build_command(*arguments, **options)):
        try:
            main()
        except SystemExit as exit_error:
            return exit_error.code or None


def get_run_options(directory, **changes):
    """Return the options of `dualmem run` for a directory of scenes."""
    files = {"annotations": directory / "annotations.json", "predictions": directory / "predictions.json"}
    defaults = {
        "images": directory / "images",
        "known_classes": ",".join(KNOWN),
        "embeddings": directory / "vectors.npz",
    }
    return files | defaults | changes


def snapshot_dataset(dataset):
    """Return the stored state, without embeddings and modification times."""

    def is_computed(name):
        return any(name.startswith(critic.name) for critic in CRITICS.values())

    def strip_volatile_values(value):
        if isinstance(value, dict):
            return {
                k: strip_volatile_values(v) for k, v in value.items() if k != "last_modified_at" and not is_computed(k)
            }
        return [strip_volatile_values(item) for item in value] if isinstance(value, list) else value

    dataset.reload()
    schema = dataset.get_field_schema(flat=True)
    return {
        "samples": [strip_volatile_values(sample) for sample in dataset._sample_collection.find().sort("_id")],
        "schema": {path: field.info for path, field in schema.items() if not is_computed(path.rpartition(".")[2])},
        "runs": {key: dataset.get_run_info(key).config.serialize() for key in dataset.list_runs()},
        "views": [*dataset.list_saved_views(), *dataset.list_workspaces()],
        "other": (dict(dataset.classes), dataset.persistent),
    }


@contextmanager
def assert_raises_without_changes(dataset, message):
    """Assert that the block raises an error that matches `message`, and leaves the dataset unchanged."""
    before = snapshot_dataset(dataset)
    with pytest.raises(dm.DualMemError, match=message):
        yield
    assert snapshot_dataset(dataset) == before


def edit_box(dataset, label_id, field="predictions", **changes):
    """Edit a box through FiftyOne, as a user does in the App or a notebook."""
    sample = dataset.match({f"{field}.detections._id": ObjectId(label_id)}).first()
    sample = dataset[sample.id]
    box = next(box for box in sample[field].detections if box.id == label_id)
    for name, value in changes.items():
        box[name] = value
    sample.save()


def map_by_label_id(samples, attr, field="predictions"):
    return dict(zip(get_values(samples, "id", field), get_values(samples, attr, field), strict=True))
