"""A dataset that is imported, given a new class and exported has its class ids, splits, boxes and masks unchanged."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import fiftyone as fo
import numpy as np
import pytest
import yaml
from helpers import read_csv, read_json
from PIL import Image
from pycocotools import mask as coco_mask

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.io.export.writers import WRITERS

PPE = Path(__file__).parents[3] / "shared" / "discovery" / "ppe-tune"
CLASS_NAMES = ["K", "k", "Fish", "fish", "hard hat", "Zèbre", "no", "7", "a&b", "car"]
NEW_CLASS = "star"
NEW_BOX = [2, 2, 6, 6]  # x, y, width, height in pixels; the random boxes start at 10
OUTPUT_SPLITS = {"train": "train", "valid": "val", "test": "test"}


def create_annotation(rng, class_id, width, height):
    x, y, box_width, box_height = (*rng.integers(10, 30, 2).tolist(), *rng.integers(8, 20, 2).tolist())
    annotation = {"category_id": class_id, "bbox": [x, y, box_width, box_height], "iscrowd": 0}
    geometry_type = rng.choice(["box", "polygon", "rle"])
    if geometry_type == "polygon":
        annotation["segmentation"] = [[x, y, x + box_width, y + 2.5, x + 3, y + box_height]]
    elif geometry_type == "rle":
        pixels = np.zeros((height, width), dtype=np.uint8, order="F")
        pixels[y : y + box_height, x : x + box_width] = rng.random((box_height, box_width)) < 0.8
        rle = coco_mask.encode(pixels)
        annotation["segmentation"] = {"size": rle["size"], "counts": rle["counts"].decode()}
    return annotation


def write_random_dataset(rng, directory, source_format):
    """Return class name -> id, and stem -> (split, annotations). Two of the classes have no box."""
    names = [*rng.permutation(["K", "k", *rng.choice(CLASS_NAMES[2:], 4, replace=False)]).tolist()]
    ids = range(len(names)) if source_format == "yolo" else rng.integers(0, 2) + np.cumsum([0, *rng.integers(1, 3, 5)])
    class_ids = dict(zip(names, map(int, ids), strict=True))
    used_ids = rng.choice(list(class_ids.values()), 4, replace=False).tolist()
    images = {}
    for split in OUTPUT_SPLITS:
        (directory / split / "images").mkdir(parents=True)
        (directory / split / "labels").mkdir()
        content = {"images": [], "annotations": [], "categories": [{"id": i, "name": n} for n, i in class_ids.items()]}
        for image_id in range(rng.integers(2, 5)):
            stem = f"{split}-{image_id}"
            width, height = rng.integers(56, 96, 2).tolist()
            pixels = rng.integers(0, 256, (height, width, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / split / "images" / f"{stem}.png")
            annotations = [create_annotation(rng, i, width, height) for i in rng.choice(used_ids, 3).tolist()]
            images[stem] = (OUTPUT_SPLITS[split], annotations)
            content["images"].append({"id": image_id, "file_name": f"{stem}.png", "width": width, "height": height})
            lines = []
            for annotation in annotations:
                content["annotations"].append({**annotation, "id": len(content["annotations"]), "image_id": image_id})
                x, y, box_width, box_height = np.divide(annotation["bbox"], [width, height] * 2)
                center = f"{x + box_width / 2} {y + box_height / 2}"
                lines.append(f"{annotation['category_id']} {center} {box_width} {box_height}\n")
            if source_format == "yolo":
                (directory / split / "labels" / f"{stem}.txt").write_text("".join(lines))
        if source_format == "coco":
            (directory / split / "_annotations.coco.json").write_text(json.dumps(content))
    if source_format == "yolo":
        description = {output: f"{split}/images" for split, output in OUTPUT_SPLITS.items()}
        (directory / "data.yaml").write_text(yaml.safe_dump({**description, "names": names}))
    return class_ids, images


def read_coco(directory):
    """Like each reader here: return class name -> id, and stem -> (split, [(class name, box in pixels)])."""
    images = {}
    for split in OUTPUT_SPLITS.values():
        content = read_json(directory / f"{split}.json")
        names = {category["id"]: category["name"] for category in content["categories"]}
        for image in content["images"]:
            annotations = [entry for entry in content["annotations"] if entry["image_id"] == image["id"]]
            images[Path(image["file_name"]).stem] = (split, [(names[a["category_id"]], a["bbox"]) for a in annotations])
    return {name: class_id for class_id, name in names.items()}, images


def parse_yolo_box(line):
    """Return normalized [x, y, width, height] of a box line, or around a polygon line, as Ultralytics does."""
    points = np.array(line.split()[1:], dtype=float).reshape(-1, 2)
    if len(points) == 2:
        return np.concatenate([points[0] - points[1] / 2, points[1]])
    return np.concatenate([points.min(axis=0), np.ptp(points, axis=0)])


def read_yolo(directory):
    description = yaml.safe_load((directory / "data.yaml").read_text(encoding="utf-8"))
    names = description["names"]
    assert list(names) == list(range(len(names)))
    images = {}
    for split in OUTPUT_SPLITS.values():
        for path in (directory / description[split]).iterdir():
            lines = (directory / "labels" / split / f"{path.stem}.txt").read_text().splitlines()
            with Image.open(path) as image:
                labels = [(names[int(line.split()[0])], parse_yolo_box(line) * (image.size * 2)) for line in lines]
            images[path.stem] = (split, labels)
    return {name: class_id for class_id, name in names.items()}, images


def read_voc(directory):
    source_stems = {row["stem"]: Path(row["filepath"]).stem for row in read_csv(directory / "sources.csv")}
    images = {}
    for split in OUTPUT_SPLITS.values():
        for stem in (directory / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
            labels = []
            for element in ElementTree.parse(directory / "Annotations" / f"{stem}.xml").iter("object"):
                left, top, right, bottom = (int(corner.text) for corner in element.find("bndbox"))
                labels.append((element.findtext("name"), [left - 1, top - 1, right - left + 1, bottom - top + 1]))
            images[source_stems[stem]] = (split, labels)
    names = (directory / "classes.txt").read_text(encoding="utf-8").splitlines()
    return {name: index for index, name in enumerate(names)}, images


READERS = {"coco": read_coco, "yolo": read_yolo, "voc": read_voc}


def sort_labels(labels):
    return sorted((name, np.round(box, 2).tolist()) for name, box in labels)


@pytest.mark.parametrize("seed", range(8))
def test_random_dataset_is_unchanged_by_adding_a_class(empty_dataset, tmp_path, seed):
    dataset = empty_dataset
    source_format = "yolo" if seed % 4 == 0 else "coco"
    class_ids, images = write_random_dataset(np.random.default_rng(seed), tmp_path / "source", source_format)
    names = {class_id: name for name, class_id in class_ids.items()}
    dm.import_files(dataset, tmp_path / "source", None, tmp_path / "source")
    boxes = [
        fo.Detection(label="unknown", bounding_box=np.divide(NEW_BOX, size * 2).tolist(), confidence=0.9)
        for size in zip(*dataset.values(["metadata.width", "metadata.height"]), strict=True)
    ]
    dataset.set_values("predictions", [fo.Detections(detections=[box]) for box in boxes])
    dm.tag_unknowns(dataset, "predictions", known_classes=list(class_ids))
    dm.Review(dataset, "predictions").judge([box.id for box in boxes], "novel", NEW_CLASS)
    dm.finish_images(dataset, "predictions")
    dm.promote(dataset, "predictions")

    for format in WRITERS:
        dm.export_training_set(dataset, "next_task", tmp_path / format, format=format, unfinished=True)
        output_ids, output_images = READERS[format](tmp_path / format)
        output_ids = {name: class_id for name, class_id in output_ids.items() if not name.startswith("unused_")}
        assert sorted(output_ids, key=output_ids.get) == [*class_ids, NEW_CLASS]
        if format == "coco" or (format == "yolo" and 0 in names):
            assert output_ids == {**class_ids, NEW_CLASS: max(names) + 1}
        assert output_images.keys() == images.keys()
        for stem, (split, annotations) in images.items():
            expected = [(NEW_CLASS, NEW_BOX), *((names[a["category_id"]], a["bbox"]) for a in annotations)]
            assert (output_images[stem][0], sort_labels(output_images[stem][1])) == (split, sort_labels(expected))

    if source_format == "coco":
        content = read_json(tmp_path / "coco" / "labels.json")
        assert all(category["supercategory"] == category["name"] for category in content["categories"])
        stems = {image["id"]: Path(image["file_name"]).stem for image in content["images"]}
        masks = [
            (stems[a["image_id"]], a["bbox"], a["segmentation"])
            for a in content["annotations"]
            if a.get("segmentation")
        ]
        expected = [
            (stem, a["bbox"], a["segmentation"])
            for stem, (_, entries) in images.items()
            for a in entries
            if "segmentation" in a
        ]
        assert len(masks) == len(expected) and all(mask in masks for mask in expected)


@pytest.mark.slow
@pytest.mark.skipif(not PPE.is_dir(), reason="the PPE images are not beside the checkout")
def test_discovery_on_real_images_keeps_splits_and_class_ids(empty_dataset, tmp_path, monkeypatch):
    if cache_directory := os.environ.get("DUALMEM_SLOW_TESTS_CACHE"):
        monkeypatch.setenv("DUALMEM_CACHE_DIR", cache_directory)
    labels = read_json(PPE / "labels.json")
    expected_splits = {}
    for split, remainders in {"train": range(7), "valid": (7, 8), "test": (9,)}.items():
        images = {image["id"]: image for image in labels["images"] if image["id"] % 10 in remainders}
        annotations = [annotation for annotation in labels["annotations"] if annotation["image_id"] in images]
        (tmp_path / "source" / split).mkdir(parents=True)
        content = {**labels, "images": list(images.values()), "annotations": annotations}
        (tmp_path / "source" / split / "_annotations.coco.json").write_text(json.dumps(content))
        for image in images.values():
            (tmp_path / "source" / split / image["file_name"]).write_bytes(
                (PPE / "images" / image["file_name"]).read_bytes()
            )
            expected_splits[Path(image["file_name"]).stem] = OUTPUT_SPLITS[split]
    dataset = empty_dataset
    dm.import_files(dataset, tmp_path / "source", PPE / "known.json", tmp_path / "source", pred_field="known")
    dm.discover(dataset, "found", "known", "ground_truth", cache=True)

    class_ids = {category["name"]: category["id"] for category in labels["categories"]}
    dm.import_annotations(dataset, PPE / "hidden.json", "hidden")
    hidden_objects = dict(zip(*dataset.values(["id", "hidden.detections"]), strict=True))

    def find_class(sample_id, box):
        candidates = [entry for entry in hidden_objects[sample_id] or [] if entry.label not in class_ids]
        overlaps = compute_iou(
            to_xyxy(np.array(box)), to_xyxy(np.reshape([c.bounding_box for c in candidates], (-1, 4)))
        )
        return candidates[overlaps.argmax()].label if (overlaps >= 0.5).any() else "background"

    for _ in range(3):
        queue = dm.build_queue(dataset, "found", size=50, suggest_names=False)
        rows = zip(*queue.values(["id", "sample_id", "found.bounding_box"]), strict=True)
        dm.Review(dataset, "found").record({key: ("novel", find_class(sample_id, box)) for key, sample_id, box in rows})
    dm.confirm_images(dataset, "found")
    new_classes = dm.promote(dataset, "found").new_classes
    assert new_classes

    names = {class_id: name for name, class_id in class_ids.items()}
    for format in ("coco", "yolo"):
        dm.export_training_set(dataset, "next_task", tmp_path / format, format=format, unfinished=True)
        output_ids, images = READERS[format](tmp_path / format)
        assert {stem: split for stem, (split, _) in images.items()} == expected_splits
        first_id = 1 if format == "coco" else 0
        assert output_ids == {name: index for index, name in enumerate([*class_ids, *new_classes], first_id)}
        for image in labels["images"]:
            expected = [
                (names[a["category_id"]], a["bbox"]) for a in labels["annotations"] if a["image_id"] == image["id"]
            ]
            exported = [label for label in images[Path(image["file_name"]).stem][1] if label[0] in class_ids]
            for name, box in expected:
                assert any(name == label[0] and np.allclose(box, label[1], atol=0.5) for label in exported)
