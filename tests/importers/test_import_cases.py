"""Small real-world layouts that release 0.1.0 imported wrongly or rejected, each with its expected boxes."""

import json
import unicodedata

import numpy as np
import pytest
from exporting import import_both, listed, save

from fiftyone_dualmem.core.errors import DualMemError

BOX = (25, 12.5, 50, 25)  # x, y, width, height on an image of 200 x 100 pixels
YOLO_BOX = "0.25 0.25 0.25 0.25"
OTHER_BOX = (100, 50, 50, 25)
THIRD_BOX = (10, 60, 30, 30)


def format_coco(file_names, boxes=None):
    """`file_names` maps image ids to names. `boxes` are (image id, bbox), by default `BOX` on each image."""
    boxes = boxes or [(image_id, BOX) for image_id in file_names]
    return {
        "images": [{"id": key, "file_name": name, "width": 200, "height": 100} for key, name in file_names.items()],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": image_id, "category_id": 1, "bbox": box} for image_id, box in boxes],
    }


def format_results(boxes, category_id=1):
    return [{"image_id": image_id, "category_id": category_id, "bbox": box, "score": 0.5} for image_id, box in boxes]


def format_voc(label="cat", header="", size="", extra=""):
    corners = "<xmin>5</xmin><ymin>5</ymin><xmax>90</xmax><ymax>44</ymax>"
    return (
        f"{header}<annotation>{size}<object><name>{label}</name>{extra}<bndbox>{corners}</bndbox></object></annotation>"
    )


VOC_BOX = (4, 4, 86, 40)
ROBOFLOW_FILES = {
    "README.roboflow.txt": "Export notes",
    "data.yaml": "nc: 2\nnames: ['cat', 'dog']",
    "train/images/a.png": None,
    "train/labels/a.txt": f"1 {YOLO_BOX}",
    "valid/images/b.png": None,
    "valid/labels/b.txt": f"1 {YOLO_BOX}",
}
ROBOFLOW_BOXES = [("train/images/a.png", "dog", *BOX), ("valid/images/b.png", "dog", *BOX)]
ENCODED_NAMES = {
    "a.png": "a.png",
    "b c.png": "/data/upload/1/b%20c.png",
    "café.png": unicodedata.normalize("NFD", "café.png"),
    "d.png": "/data/local-files/?d=d.png",
}
# Name -> files, label paths, options and expected boxes. Without an image among the files, a.png is added.
LABEL_CASES = {
    "coco splits restart ids": (
        {"train/a.png": None, "train/labels.json": format_coco({0: "a.png"})}
        | {"valid/b.png": None, "valid/labels.json": format_coco({0: "b.png"})},
        ["train/labels.json", "valid/labels.json"],
        {},
        [("train/a.png", "cat", *BOX), ("valid/b.png", "cat", *BOX)],
    ),
    "encoded file names": (
        dict.fromkeys(ENCODED_NAMES) | {"gt.json": format_coco(dict(enumerate(ENCODED_NAMES.values())))},
        ["gt.json"],
        {},
        [(name, "cat", *BOX) for name in ENCODED_NAMES],
    ),
    "upright frame ignores the listed size": (
        {"xml/a.xml": format_voc(size="<size><width>100</width><height>50</height></size>")},
        ["xml"],
        {"frame": "upright"},
        [("a.png", "cat", *VOC_BOX)],
    ),
    "coco box with negative size": (
        {"gt.json": format_coco({1: "a.png"}, [(1, BOX), (1, [150, 75, -50, -25])])},
        ["gt.json"],
        {},
        [("a.png", "cat", *BOX), ("a.png", "cat", *OTHER_BOX)],
    ),
    "coco entry without box": (
        {"gt.json": format_coco({1: "a.png"}, [(1, BOX), (1, [])])},
        ["gt.json"],
        {},
        [("a.png", "cat", *BOX)],
    ),
    "coco image listed twice": (
        {"gt.json": format_coco({1: "a.png", 2: "a.png"})},
        ["gt.json"],
        {},
        [("a.png", "cat", *BOX)],
    ),
    "csv labels": (
        {"truth.csv": "image,label,x,y,w,h\na.png,cat,25,12.5,50,25"},
        ["truth.csv"],
        {},
        [("a.png", "cat", *BOX)],
    ),
    "xml declares gb2312": (
        {"xml/a.xml": format_voc(header='<?xml version="1.0" encoding="gb2312"?>')},
        ["xml"],
        {},
        [("a.png", "cat", *VOC_BOX)],
    ),
    "voc difficult is unspecified": (
        {"xml/a.xml": format_voc(extra="<difficult>Unspecified</difficult>")},
        ["xml"],
        {},
        [("a.png", "cat", *VOC_BOX)],
    ),
    "roboflow yolo export": (ROBOFLOW_FILES, [""], {}, ROBOFLOW_BOXES),
    "roboflow yolo splits": (ROBOFLOW_FILES, ["train/labels", "valid/labels"], {}, ROBOFLOW_BOXES),
    "yolo names in other yaml": (
        {"labels/a.txt": f"1 {YOLO_BOX}", "pets.yaml": "names:\n  0: cat\n  1: dog"},
        ["labels"],
        {},
        [("a.png", "dog", *BOX)],
    ),
    "yolo box and polygon": (
        {"labels/a.txt": f"0 {YOLO_BOX}\n0 0.5 0.5 0.75 0.5 0.75 0.75 0.5 0.75", "labels/classes.txt": "cat"},
        ["labels"],
        {},
        [("a.png", "cat", *BOX), ("a.png", "cat", *OTHER_BOX)],
    ),
    "yolo pose": (
        {"labels/a.txt": f"0 {YOLO_BOX} 0.2 0.2 2 0.3 0.3 2", "labels/classes.txt": "cat"},
        ["labels"],
        {},
        [("a.png", "cat", *BOX)],
    ),
}


@pytest.mark.parametrize("case", LABEL_CASES)
def test_labels_are_imported(tmp_path, case):
    contents, label_paths, options, expected = LABEL_CASES[case]
    save(tmp_path, contents if None in contents.values() else {"a.png": None, **contents})
    (labels,) = import_both(tmp_path, [tmp_path / path for path in label_paths], **options)
    assert listed(labels, tmp_path) == expected
    assert not labels.boxes.get_flag("difficult").any()


def test_same_file_name_in_other_directory_is_not_matched(tmp_path):
    contents = dict.fromkeys(f"images/{split}/{stem}.png" for split in ("train", "val") for stem in "12")
    contents |= {"labels/train/2.txt": f"0 {YOLO_BOX}", "labels/val/1.txt": f"1 {YOLO_BOX}"}
    contents["data.yaml"] = "names: [cat, dog]"
    rows = (f"{name},unknown,0.5,100,50,50,25" for name in ("train/1.png", "val/2.png"))
    contents["pred.csv"] = "\n".join(["image,label,confidence,x,y,w,h", *rows])
    image_directory = save(tmp_path, contents) / "images/val"
    labels, predictions = import_both(image_directory, tmp_path / "labels", tmp_path / "pred.csv")
    assert listed(labels, image_directory) == [("1.png", "dog", *BOX)]
    assert listed(predictions, image_directory) == [("2.png", "unknown", *OTHER_BOX)]


@pytest.mark.parametrize("image_ids", [(3, 1, 2), (0, 1, 2)])
def test_numeric_stems_are_not_read_as_coco_ids(tmp_path, image_ids):
    names = ["0001.png", "0002.png", "0003.png"]
    boxes = [BOX, OTHER_BOX, THIRD_BOX]
    labels = format_coco(dict(zip(image_ids, names, strict=True)), list(zip(image_ids, boxes, strict=True)))
    save(tmp_path, dict.fromkeys(names) | {"gt.json": labels, "results.json": format_results(enumerate(boxes, 1))})
    options = {"classes": "1=cat", "unknown_id": "none"}
    _, predictions = import_both(tmp_path, tmp_path / "gt.json", tmp_path / "results.json", **options)
    assert listed(predictions, tmp_path) == [(name, "cat", *box) for name, box in zip(names, boxes, strict=True)]


@pytest.mark.parametrize("image_id", ["k7-ab", "0007", 10**19])
def test_results_match_text_and_large_image_ids(tmp_path, image_id):
    results = format_results([(image_id, OTHER_BOX)], category_id=81)
    save(tmp_path, {"a.png": None, "gt.json": format_coco({image_id: "a.png"}), "results.json": results})
    _, predictions = import_both(tmp_path, tmp_path / "gt.json", tmp_path / "results.json")
    assert listed(predictions, tmp_path) == [("a.png", "unknown", *OTHER_BOX)]


def test_json_lines_are_imported(tmp_path):
    results = format_results([("a", BOX), ("a", OTHER_BOX)], category_id=81)
    save(tmp_path, {"a.png": None, "results.jsonl": "\n".join(map(json.dumps, results))})
    (predictions,) = import_both(tmp_path, None, tmp_path / "results.jsonl")
    assert listed(predictions, tmp_path) == [("a.png", "unknown", *BOX), ("a.png", "unknown", *OTHER_BOX)]


def test_numeric_per_image_files_are_not_read_as_per_class_files(tmp_path):
    lines = {"000001": "2 0.9 4 4 24 20\n3 0.8 30 20 50 40", "000002": "1 0.7 6 26 20 40", "000003": "1 0.6 9 9 30 30"}
    save(tmp_path, {f"{stem}.png": None for stem in lines} | {f"out/{stem}.txt": lines[stem] for stem in lines})
    classes = "1=cat,2=dog,3=unknown"
    with pytest.raises(DualMemError, match=r"named after images.*format='per-image'"):
        import_both(tmp_path, None, tmp_path / "out", classes=classes)
    (predictions,) = import_both(tmp_path, None, tmp_path / "out", classes=classes, format="per-image")
    assert listed(predictions, tmp_path) == [
        ("000001.png", "dog", 4, 4, 20, 16),
        ("000001.png", "unknown", 30, 20, 20, 20),
        ("000002.png", "cat", 6, 26, 14, 14),
        ("000003.png", "cat", 9, 9, 21, 21),
    ]


def import_yolo_predictions(directory, last_values):
    lines = "".join(f"{class_id} {YOLO_BOX} {value}\n" for class_id, value in enumerate(last_values))
    save(directory, {"a.png": None, "labels/a.txt": lines})
    return import_both(directory, None, directory / "labels", classes="cat,dog", unknown_id="none")[0]


@pytest.mark.parametrize("track_ids", [("2", "17"), ("1", "2"), ("1", "1"), ("1",)])
def test_track_ids_are_not_read_as_confidences(tmp_path, track_ids):
    with pytest.raises(DualMemError, match=r"track id.*save_conf=True"):
        import_yolo_predictions(tmp_path, track_ids)


@pytest.mark.parametrize(
    ("last_values", "expected"), [(("1.0", "1.0"), [1, 1]), (("1", "0.5"), [1, 0.5]), (("0.9 1", "0.5 1"), [0.9, 0.5])]
)
def test_confidence_of_one_is_kept(tmp_path, last_values, expected):
    np.testing.assert_allclose(import_yolo_predictions(tmp_path, last_values).boxes.confidence, expected)
