"""`take_back` on labeling tools' own exports, and on misspelled labels. The labels are scripted."""

import json

import numpy as np
import pytest
from exporting import save
from helpers import read_csv, read_json
from test_handoff import VERDICTS, label_yolo, queued_dataset, read_verdicts  # noqa: F401

import fiftyone_dualmem as dm
from fiftyone_dualmem.annotation.typos import find_typos

LABELS = ["kite", "background", "star", "car", "unsorted?", "yak?"]
EXPECTED_VERDICTS = [("novel", "kite"), ("background", None), ("novel", "star"), ("known", "car"), *[(None, None)] * 2]
CLASSES = sorted(LABELS)


@pytest.fixture
def dataset(queued_dataset):  # noqa: F811
    return queued_dataset


@pytest.fixture
def images(dataset, tmp_path):
    """The handed-off images, each with its `boxes` as (label, x, y, width, height)."""
    dm.hand_off(dataset, "predictions", tmp_path / "sent")
    content = read_json(tmp_path / "sent/labels.json")
    for image in content["images"]:
        labeled = zip(LABELS, content["annotations"], strict=True)
        image["boxes"] = [(label, *box["bbox"]) for label, box in labeled if box["image_id"] == image["id"]]
        image["stem"] = image["file_name"].rpartition(".")[0]
    return content["images"]


def format_coco(images, name_format="{}.png", scale=1):
    return {
        "images": [
            {
                "id": index,
                "file_name": name_format.format(image["stem"]),
                "width": image["width"] * scale,
                "height": image["height"] * scale,
            }
            for index, image in enumerate(images)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": index, "category_id": CLASSES.index(label), "bbox": [round(value * scale) for value in box]}
            for index, image in enumerate(images)
            for label, *box in image["boxes"]
        ],
    }


def format_yolo(images, path_format):
    def format_line(image, label, x, y, width, height):
        box = np.array([x + width / 2, y + height / 2, width, height]) / ([image["width"], image["height"]] * 2)
        return " ".join(map(str, [CLASSES.index(label), *box])) + "\n"

    return {
        path_format.format(image["stem"]): "".join(format_line(image, *box) for box in image["boxes"])
        for image in images
    }


def format_cvat_xml(images):
    text = ""
    for image in images:
        text += f'<image name="{image["file_name"]}" width="{image["width"]}" height="{image["height"]}">'
        for label, x, y, width, height in image["boxes"]:
            text += f'<box label="{label}" xtl="{x}" ytl="{y}" xbr="{x + width}" ybr="{y + height}"/>'
        text += "</image>"
    return f"<annotations>{text}</annotations>"


def format_voc(images):
    """Without VOC's offset of 1 and truncated to integers, as Label Studio writes it."""

    def format_object(label, x, y, width, height):
        corners = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
        elements = "".join(f"<{name}>{int(value - 0.01)}</{name}>" for name, value in corners.items())
        return f"<object><name>{label}</name><bndbox>{elements}</bndbox></object>"

    texts = {image["stem"]: "".join(format_object(*box) for box in image["boxes"]) for image in images}
    return {f"Annotations/{stem}.xml": f"<annotation>{text}</annotation>" for stem, text in texts.items()}


def format_label_studio_tasks(images):
    def format_result(image, label, *box):
        percentages = 100 * np.array(box) / ([image["width"], image["height"]] * 2)
        value = dict(zip(("x", "y", "width", "height"), percentages.tolist(), strict=True), rectanglelabels=[label])
        size = {"original_width": image["width"], "original_height": image["height"]}
        return {"type": "rectanglelabels", "value": value, **size}

    return [
        {
            "data": {"image": f"/data/upload/1/0a1b2c3d-{image['file_name']}"},
            "annotations": [{"result": [format_result(image, *box) for box in image["boxes"]]}],
        }
        for image in images
    ]


def format_csv(images):
    rows = [
        f"{image['stem']}_png.rf.0a1b.jpg,{image['width']},{image['height']},{label},{x},{y},{x + width},{y + height}"
        for image in images
        for label, x, y, width, height in image["boxes"]
    ]
    return "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows])


ROBOFLOW_NAME = "{}_png.rf.0a1b.jpg"
EXPORTS = {
    "cvat coco": lambda images: ("", {"annotations/instances_default.json": format_coco(images)}),
    "cvat xml file": lambda images: ("cvat.xml", {"cvat.xml": format_cvat_xml(images)}),
    "cvat xml directory": lambda images: ("", {"annotations.xml": format_cvat_xml(images)}),
    "cvat yolo": lambda images: (
        "",
        format_yolo(images, "obj_train_data/{}.txt")
        | {"obj.names": "\n".join(CLASSES), "obj.data": "classes = 6", "train.txt": "data/obj_train_data/a.png"},
    ),
    "ultralytics yaml": lambda images: (
        "reef.yaml",
        format_yolo(images, "labels/train/{}.txt") | {"reef.yaml": f"train: train.txt\nnames: {json.dumps(CLASSES)}"},
    ),
    "label studio coco": lambda images: ("", {"result.json": format_coco(images, "images\\0a1b2c3d-{}.png")}),
    "label studio json": lambda images: ("tasks.json", {"tasks.json": format_label_studio_tasks(images)}),
    "label studio voc": lambda images: ("", format_voc(images)),
    "label studio yolo": lambda images: (
        "",
        format_yolo(images, "labels/0a1b2c3d-{}.txt") | {"classes.txt": "\n".join(CLASSES), "notes.json": {}},
    ),
    "roboflow resized coco": lambda images: (
        "",
        {
            "train/_annotations.coco.json": format_coco(images[:2], ROBOFLOW_NAME, scale=0.13),
            "valid/_annotations.coco.json": format_coco(images[2:], ROBOFLOW_NAME, scale=0.13),
        },
    ),
    "roboflow csv file": lambda images: ("_annotations.csv", {"_annotations.csv": format_csv(images)}),
    "roboflow csv directory": lambda images: (
        "",
        {"train/_annotations.csv": format_csv(images[:2]), "test/_annotations.csv": format_csv(images[2:])},
    ),
}


@pytest.mark.parametrize("layout", EXPORTS)
def test_take_back_reads_tool_export(dataset, images, tmp_path, layout):
    relative_path, contents = EXPORTS[layout](images)
    box_count = dataset.count("predictions.detections")
    assert dm.take_back(dataset, "predictions", save(tmp_path / "export", contents) / relative_path).verdicts == 4
    assert read_verdicts(dataset) == EXPECTED_VERDICTS
    assert dataset.count("predictions.detections") == box_count


def test_take_back_errors_name_their_cause(dataset, images, tmp_path):
    cases = {
        "labels.zip": ({"labels.zip": "archive"}, "is an archive"),
        "notes": ({"notes/readme.md": "text"}, "contains no boxes. Expected labels as COCO"),
        "items.json": ({"items.json": {"items": [], "categories": {}}}, "Datumaro"),
        "augmented": (
            {f"augmented/train/{copy}.json": format_coco(images, f"{{}}.rf.{copy}.jpg") for copy in "ab"},
            "2 copies of one image",
        ),
    }
    for relative_path, (contents, message) in cases.items():
        with pytest.raises(dm.DualMemError, match=message):
            dm.take_back(dataset, "predictions", save(tmp_path, contents) / relative_path)
    assert read_verdicts(dataset) == [(None, None)] * 6


def write_first_label(path, label):
    rows = read_csv(path)
    path.write_text(f"id,image,x,y,w,h,label\n{rows[0]['id']},{rows[0]['image']},1,1,1,1,{label}\n")


def test_typo_records_nothing_until_it_is_corrected_or_confirmed(dataset, tmp_path):
    dm.hand_off(dataset, "predictions", tmp_path / "sent", format="csv", classes=["hovel"])
    for label, correction in {"backgound": "background", "Knwon": "known", "kitte": "kite"}.items():
        write_first_label(tmp_path / "sent/labels.csv", label)
        with pytest.raises(dm.DualMemError, match=f"'{label}' for '{correction}'"):
            dm.take_back(dataset, "predictions", tmp_path / "sent", classes=["kite"])
    assert read_verdicts(dataset) == [(None, None)] * 6
    dm.take_back(dataset, "predictions", tmp_path / "sent", classes=["kitte"])
    assert read_verdicts(dataset)[0] == ("novel", "kitte")
    write_first_label(tmp_path / "sent/labels.csv", "hovel")
    dm.take_back(dataset, "predictions", tmp_path / "sent")
    assert read_verdicts(dataset)[0] == ("novel", "hovel")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["bakcgruond", "back ground", "backgrounds"], ["background"] * 3),
        (["badbox", "bad-box", "novle"], ["bad box", "bad box", "novel"]),
        (["cra", "Stingary", "sting ray"], ["car", "Stingray", "Stingray"]),
        (["starfsh", "starfish", "starfish"], ["starfish"]),
        (["Background", "bad_box", "STINGRAY", "horse", "shovel", "crown"], []),
        (["cart", "cat", "type1", "type2", "grade a", "grade b", "ripe", "unripe", "大型红色卡车", "大型蓝色卡车"], []),
    ],
)
def test_find_typos(labels, expected):
    keywords = ["background", "bad box", "known", "novel"]
    assert list(find_typos(labels, keywords, ["car", "house", "Stingray"], ["horse"]).values()) == expected


@pytest.mark.parametrize("has_subset_directory", [True, False])
def test_yolo_hand_off_returns_in_current_and_previous_layout(dataset, tmp_path, has_subset_directory):
    directory = tmp_path / "sent"
    dm.hand_off(dataset, "predictions", directory, format="yolo")
    assert {path.parent for path in directory.rglob("*.png")} == {directory / "images/train"}
    label_yolo(directory)
    if not has_subset_directory:  # as release 0.2.0 wrote it
        for path in list(directory.glob("*/train/*")):
            path.rename(path.parents[1] / path.name)
    dm.take_back(dataset, "predictions", directory)
    assert read_verdicts(dataset) == VERDICTS
