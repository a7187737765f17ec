"""Builders that write one set of boxes in the format of each labeling tool and each type of detector."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import numpy as np
from PIL import Image

from fiftyone_dualmem.io.image_scan import scan_images
from fiftyone_dualmem.io.images import describe_images
from fiftyone_dualmem.io.ingest import readers
from fiftyone_dualmem.io.ingest.alignment import (
    ImportOptions,
    align_boxes,
    resolve_ground_truth_classes,
    resolve_prediction_classes,
)
from fiftyone_dualmem.io.ingest.matching import lookup_image_sizes

WIDTH, HEIGHT = 200, 100
CLASSES = ["cat", "dog"]


@dataclass
class Photo:
    path: PurePosixPath  # relative to the image directory
    id: int | str
    boxes: list  # (class, x, y, w, h)

    @property
    def split(self):
        return self.path.parent.name


def save(root, texts):
    """Write each file: a string as text, None as an image, and any other value as JSON."""
    for name, content in texts.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("L", (WIDTH, HEIGHT), len(name)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return Path(root)


def import_both(images, annotations=None, predictions=None, **options):
    """Run an import without a database. Return the `MatchedBoxes` of the annotations, then of the predictions."""
    available_images = describe_images(scan_images(images).paths)
    ids = np.full(len(available_images), None)
    import_options = ImportOptions(**options)
    matched = []
    if annotations:
        source = readers.read_truth(annotations if isinstance(annotations, list) else [annotations])
        truth_options = ImportOptions() if predictions else import_options
        matched.append(
            resolve_ground_truth_classes(
                align_boxes(source, available_images, ids, truth_options, is_truth=True), truth_options
            )
        )
        ids = matched[0].merge_coco_ids(ids)
    if predictions:
        truth = matched[0].boxes if matched else None
        source = readers.read_predictions(
            predictions, import_options.format, lambda references: lookup_image_sizes(available_images, ids, references)
        )
        matched.append(
            resolve_prediction_classes(
                align_boxes(source, available_images, ids, import_options, False, truth), import_options, {}, truth
            )
        )
    return matched


def listed(matched, root):
    """Return a sorted (path relative to `root`, class, x, y, w, h) for each box."""
    boxes = matched.boxes
    xywh = np.hstack([boxes.xyxy[:, :2], boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]]).round(2).tolist()
    paths = [Path(path).relative_to(root).as_posix() for path in boxes.images.path[boxes.image_index]]
    return sorted((path, label, *box) for path, label, box in zip(paths, boxes.label, xywh, strict=True))


def group_by_split(images):
    splits = defaultdict(list)
    for image in images:
        splits[image.split].append(image)
    return splits.items()


def coco(images, name=lambda image: str(image.path), **extra_keys):
    return {
        "images": [{"id": p.id, "file_name": name(p), "width": WIDTH, "height": HEIGHT} for p in images],
        "categories": [{"id": n, "name": label} for n, label in enumerate(CLASSES)],
        "annotations": results(images, lambda image: image.id, **extra_keys),
    }


def results(images, key, **extra_keys):
    boxes = ((image, label, box) for image in images for label, *box in image.boxes)
    return [
        {"image_id": key(p), "category_id": CLASSES.index(label), "bbox": box, **extra_keys} for p, label, box in boxes
    ]


def yolo(images, shape=lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], end="", directory="labels"):
    def format_line(label, x, y, w, h):
        values = shape(x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT)
        return f"{CLASSES.index(label)} {' '.join(map(str, values))}{end}\n"

    return {f"{directory}/{p.path.with_suffix('.txt')}": "".join(format_line(*box) for box in p.boxes) for p in images}


def to_polygon(x, y, w, h):
    return [x, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h / 2]


def to_pose(x, y, w, h):
    return [x + w / 2, y + h / 2, w, h, x + w / 4, y + h / 4, 2, 0, 0, 0]


def format_table(images, header, row, name=lambda image: image.path):
    lines = (f"{name(p)},{label},{','.join(map(str, row(*box)))}" for p in images for label, *box in p.boxes)
    return "\n".join([f"image,class,{header}", *lines])


def format_voc_xml(images):
    def format_object(label, x, y, w, h):
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        return f"<object><name>{label}</name><bndbox>{box}</bndbox></object>"

    texts = {p.path.with_suffix(".xml"): "".join(format_object(*box) for box in p.boxes) for p in images}
    return {f"Annotations/{path}": f"<annotation>{text}</annotation>" for path, text in texts.items()}


def format_cvat_xml(images):
    def format_image(image):
        boxes = (f'<box label="{c}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>' for c, x, y, w, h in image.boxes)
        return f'<image name="{image.path}" width="{WIDTH}" height="{HEIGHT}">{"".join(boxes)}</image>'

    return f"<annotations>{''.join(map(format_image, images))}</annotations>"


def label_studio(images, **extra_keys):
    def build_result(label, x, y, w, h):
        value = {"x": x / 2, "y": y, "width": w / 2, "height": h, "rectanglelabels": [label], **extra_keys}
        return {"type": "rectanglelabels", "original_width": WIDTH, "original_height": HEIGHT, "value": value}

    return [
        {
            "data": {"image": f"/data/local-files/?d={quote(str(image.path))}"},
            "annotations": [{"result": [build_result(*box) for box in image.boxes]}],
        }
        for image in images
    ]


def build_voc_results(images, key):
    texts = defaultdict(str)
    for image in images:
        for label, x, y, w, h in image.boxes:
            texts[f"out/{label}.txt"] += f"{key(image)} 0.5 {x + 1} {y + 1} {x + w} {y + h}\n"
    return texts


def build_per_image_files(images):
    def format_line(label, x, y, w, h):
        return f"{CLASSES.index(label)} 0.5 {x} {y} {x + w} {y + h}\n"

    return {f"out/{p.path.with_suffix('.txt')}": "".join(format_line(*box) for box in p.boxes) for p in images}


def stem(image):
    return image.path.stem


def get_numeric_stem(image):
    return int(stem(image)) if stem(image).isdecimal() else stem(image)


def build_dataset_yaml(images):
    splits = "".join(f"{split}: images/{split}\n" for split, _ in group_by_split(images) if split in ("train", "val"))
    return f"path: ../elsewhere\n{splits}names:\n  0: cat\n  1: dog\n"


NON_LABEL_FILES = {"README.dataset.txt": "Made on 5 6 2020 by a test\n", "train.txt": "images/train/1.png\n"}
LABELS = {
    "coco": lambda p: ("labels.json", {"labels.json": coco(p)}),
    "coco by split": lambda p: (
        "",
        NON_LABEL_FILES
        | {
            f"annotations/instances_{s}.json": coco(split_images, lambda image: image.path.name)
            for s, split_images in group_by_split(p)
        },
    ),
    "yolo": lambda p: ("", NON_LABEL_FILES | yolo(p) | {"classes.txt": "cat\ndog"}),
    "yolo by its yaml": lambda p: ("pets.yaml", yolo(p) | {"pets.yaml": build_dataset_yaml(p)}),
    "polygons": lambda p: ("labels", yolo(p, to_polygon) | {"pets.yaml": build_dataset_yaml(p)}),
    "poses": lambda p: ("labels", yolo(p, to_pose) | {"labels/classes.txt": "cat\ndog"}),
    "tracks": lambda p: ("labels", yolo(p, end=" 7") | {"obj.names": "cat\ndog"}),
    "voc": lambda p: ("", format_voc_xml(p)),
    "csv": lambda p: (
        "l.csv",
        {"l.csv": format_table(p, "xmin,ymin,xmax,ymax", lambda x, y, w, h: (x, y, x + w, y + h))},
    ),
    "cvat": lambda p: ("", {"annotations.xml": format_cvat_xml(p)}),
    "label studio": lambda p: ("tasks.json", {"tasks.json": label_studio(p)}),
}
"""Each builder takes the images, and returns the path to import and the files to write."""
PREDICTIONS = {
    "coco": lambda p: ("p.json", {"p.json": coco(p, score=0.5)}),
    "results by id": lambda p: ("p.json", {"p.json": results(p, lambda image: image.id, score=0.5)}),
    "results by number": lambda p: ("p.json", {"p.json": results(p, get_numeric_stem, score=0.5)}),
    "json lines": lambda p: ("p.jsonl", {"p.jsonl": "\n".join(map(json.dumps, results(p, stem, score=0.5)))}),
    "voc by stem": lambda p: ("out", build_voc_results(p, stem)),
    "voc by id": lambda p: ("out", build_voc_results(p, lambda image: image.id)),
    "yolo": lambda p: ("out", yolo(p, end=" 0.5", directory="out")),
    "yolo with tracks": lambda p: ("out", yolo(p, end=" 0.5 12", directory="out")),
    "polygons": lambda p: ("out", yolo(p, to_polygon, end=" 0.5", directory="out")),
    "per image": lambda p: ("out", build_per_image_files(p)),
    "corners": lambda p: ("p.csv", {"p.csv": format_table(p, "x,y,width,height", lambda *box: box)}),
    "centers": lambda p: (
        "p.csv",
        {"p.csv": format_table(p, "x,y,width,height", lambda x, y, w, h: (x + w / 2, y + h / 2, w, h))},
    ),
    "csv by id": lambda p: ("p.csv", {"p.csv": format_table(p, "x,y,w,h", lambda *box: box, lambda image: image.id)}),
}
