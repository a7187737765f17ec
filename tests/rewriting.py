"""Converters from a COCO dataset file to the output formats of detectors and labeling tools."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.classes import CLASS_ORDERS, normalize_class_name


def list_boxes(content):
    """Return (image, class name, x, y, w, h, score) for each box."""
    images = {image["id"]: image for image in content["images"]}
    names = {category["id"]: category["name"] for category in content["categories"]}
    return [
        (images[record["image_id"]], names[record["category_id"]], *record["bbox"], record.get("score"))
        for record in content["annotations"]
    ]


def make_id_lookup(order, first_id, unknown_id):
    id_by_name = {
        normalize_class_name(name): index
        for index, name in enumerate(CLASS_ORDERS[order] if isinstance(order, str) else order, first_id)
    }
    return lambda name: unknown_id if name == "unknown" else id_by_name[normalize_class_name(name)]


def get_stem(image):
    return Path(image["file_name"]).stem


def save(directory, lines):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in lines.items():
        (directory / name).write_text("".join(text))
    return directory


def write_voc_detections(content, directory):
    lines = defaultdict(list)
    for image, name, x, y, w, h, score in list_boxes(content):
        lines[f"{name}.txt"].append(f"{get_stem(image)} {score:.3f} {x + 1:.1f} {y + 1:.1f} {x + w:.1f} {y + h:.1f}\n")
    return save(directory / "voc", lines)


def write_yolo(content, directory, get_class_id):
    lines = {f"{get_stem(image)}.txt": [] for image in content["images"]}
    for image, name, x, y, w, h, score in list_boxes(content):
        normalized_box = np.array([x + w / 2, y + h / 2, w, h]) / ([image["width"], image["height"]] * 2)
        values = [get_class_id(name), *normalized_box.round(6), *([] if score is None else [score])]
        lines[f"{get_stem(image)}.txt"].append(" ".join(map(str, values)) + "\n")
    return save(directory / "yolo", lines)


def write_results(content, directory, get_class_id, complete=False):
    records = [
        {"image_id": image["id"], "category_id": get_class_id(name), "bbox": box, "score": score}
        | ({"complete_scores": score, "score": 0.01 if name == "unknown" else score} if complete else {})
        for image, name, *box, score in list_boxes(content)
    ]
    return save(directory, {"results.json": json.dumps(records)}) / "results.json"


def write_train_json(content, directory):
    records = json.loads(write_results(content, directory, make_id_lookup("voc", 1, 81)).read_text())
    for index, record in enumerate(records):
        record.update(id=index, complete_scores=record.pop("score"))
    names = [{"id": index, "name": name} for index, name in (*enumerate(CLASS_ORDERS["voc"], 1), (81, "unknow object"))]
    dataset = {"images": content["images"], "categories": names, "annotations": records}
    return save(directory, {"train.json": json.dumps(dataset)}) / "train.json"


def write_csv(content, directory):
    lines = [
        f"{image['file_name']},{name},{score},{x},{y},{x + w},{y + h}\n"
        for image, name, x, y, w, h, score in list_boxes(content)
    ]
    return save(directory, {"table.csv": ["image,label,score,xmin,ymin,xmax,ymax\n", *lines]}) / "table.csv"


def to_arrays(content, get_class_id):
    boxes_by_image = defaultdict(list)
    for image, name, x, y, w, h, score in list_boxes(content):
        boxes_by_image[image["file_name"]].append([x, y, x + w, y + h, score, get_class_id(name)])
    return {name: np.array(boxes) for name, boxes in boxes_by_image.items()}


def write_voc_xml(content, directory):
    texts = {
        f"{get_stem(image)}.xml": [
            f"<annotation><size><width>{image['width']}</width><height>{image['height']}</height></size>"
        ]
        for image in content["images"]
    }
    for index, (image, name, x, y, w, h, _) in enumerate(list_boxes(content)):
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        element = f"<name>{name}</name><difficult>{int(index == 0)}</difficult><bndbox>{box}</bndbox>"
        texts[f"{get_stem(image)}.xml"].append(f"<object>{element}</object>")
    return save(directory / "Annotations", {name: [*text, "</annotation>"] for name, text in texts.items()})
