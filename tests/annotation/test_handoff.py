"""The labels are scripted."""

import csv
import json
import socket

import fiftyone as fo
import fiftyone.operators as foo
import numpy as np
import pytest
import yaml
from helpers import edit_json, read_csv, read_json, run_cli
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.plugin import NAME

GROUPS = ["kite?", "kite?", "=1+1", "#3", "unsorted", "yak?"]
LABELS = ["kite", "background", "=1+1", "car", None, None]  # None leaves the label as it came
VERDICTS = [("novel", "kite"), ("background", None), ("novel", "=1+1"), ("known", "car"), (None, None), (None, None)]
TOKEN = "0" * 40


@pytest.fixture
def queued_dataset(empty_dataset, tmp_path):
    """Six queued boxes on three images of one name and three sizes. Each has an unqueued near-duplicate."""
    for n in range(3):
        (path := tmp_path / str(n) / "image.png").parent.mkdir()
        Image.new("RGB", (200 + 100 * n, 100)).save(path)
        boxes = [fo.Detection(label="car", bounding_box=[0, 0.8, 0.1, 0.1])]
        for rank in (2 * n + 1, 2 * n + 2):
            queued = {"dualmem_rank": rank, "dualmem_group": GROUPS[rank - 1]}
            boxes.append(fo.Detection(label="unknown", bounding_box=[rank / 10 + 0.01, 0.1, 0.1, 0.5]))
            boxes.append(fo.Detection(label="unknown", bounding_box=[rank / 10, 0.1, 0.1, 0.5], **queued))
        empty_dataset.add_sample(fo.Sample(path, predictions=fo.Detections(detections=boxes)))
    return empty_dataset


def read_verdicts(dataset):
    boxes = [box for sample in dataset for box in sample.predictions.detections]
    decisions = [
        (box.get_attribute_value("review_verdict", None), box.get_attribute_value("review_class", None))
        for box in boxes
    ]
    assert not any(
        decision[0] for box, decision in zip(boxes, decisions, strict=True) if not box.has_attribute("dualmem_rank")
    )
    return [decision for box, decision in zip(boxes, decisions, strict=True) if box.has_attribute("dualmem_rank")]


def label_coco(directory):
    """Label, renumber and reorder the boxes, and shift them toward their near-duplicates."""

    def update_labels(content):
        ids, boxes = {c["name"]: c["id"] for c in content["categories"]}, content["annotations"]
        for box, name in zip(boxes, LABELS, strict=True):
            box.update(id=100 - box["id"], category_id=ids.get(name, box["category_id"]))
            box["bbox"][0] += 0.6
        content["annotations"] = boxes[::-1]

    edit_json(directory / "labels.json", update_labels)


def label_yolo(directory):
    names, labels = (directory / "classes.txt").read_text().splitlines(), iter(LABELS)
    for file in sorted((directory / "labels/train").iterdir()):
        rows = [(line.split(" ", 1), next(labels)) for line in file.read_text().splitlines()]
        file.write_text("".join(f"{names.index(name) if name else old} {box}\n" for (old, box), name in rows[::-1]))


def label_csv(directory):
    rows = read_csv(directory / "labels.csv")
    assert rows[2]["label"] == "'=1+1?"
    with (directory / "labels.csv").open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0], delimiter=";")).writeheader()
        writer.writerows([row | {"label": name or row["label"]} for row, name in zip(rows, LABELS, strict=True)][::-1])


@pytest.mark.parametrize(("format", "label"), [("coco", label_coco), ("yolo", label_yolo), ("csv", label_csv)])
def test_take_back_matches_labels_and_accepts_suggestions_on_request(queued_dataset, tmp_path, format, label):
    output_directory = tmp_path / "out"
    assert dm.hand_off(queued_dataset, "predictions", output_directory, format=format).boxes == 6
    assert dm.take_back(queued_dataset, "predictions", output_directory).verdicts == 0
    label(output_directory)
    assert dm.take_back(queued_dataset, "predictions", output_directory, reviewer="script").verdicts == 4
    assert read_verdicts(queued_dataset) == VERDICTS
    assert (
        dm.take_back(
            queued_dataset, "predictions", output_directory, accept_suggestions=True, reviewer="script"
        ).verdicts
        == 1
    )
    assert read_verdicts(queued_dataset) == [*VERDICTS[:5], ("novel", "yak")]
    with pytest.raises(dm.DualMemError, match="not empty"):
        dm.hand_off(queued_dataset, "predictions", output_directory, format=format)


def test_take_back_rejects_labels_of_other_images(queued_dataset, scenes):
    with pytest.raises(dm.DualMemError, match="Keep the images' file names"):
        dm.take_back(queued_dataset, "predictions", scenes / "annotations.json")


@pytest.mark.parametrize("url", [None, "", "localhost"])
def test_nothing_is_sent_without_a_url(queued_dataset, monkeypatch, url):
    monkeypatch.setattr(fo.annotation_config, "backends", {})
    with pytest.raises(dm.DualMemError, match="must be the server's URL"):
        dm.send_queue(queued_dataset, "predictions", backend="cvat", url=url)
    assert not queued_dataset.has_sample_field("dualmem_sent_1")


def test_failed_upload_leaves_no_field_or_run(queued_dataset, monkeypatch):
    monkeypatch.setitem(fo.annotation_config.backends["labelstudio"], "api_key", TOKEN)
    with socket.socket() as closed_socket, pytest.raises(dm.DualMemError, match="failed"):
        closed_socket.bind(("127.0.0.1", 0))
        dm.send_queue(
            queued_dataset,
            "predictions",
            backend="labelstudio",
            url=f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
        )
    assert not queued_dataset.has_sample_field("dualmem_sent_1") and not queued_dataset.list_annotation_runs()


def test_one_round_from_the_command_line(fitted_dataset, scenes, tmp_path, plugin):
    fitted_dataset[54:].clear_sample_field("ground_truth")
    name = fitted_dataset.name
    assert run_cli("queue", "--no-names", dataset=name, size=12, out=tmp_path) is None
    rows, predictions = read_csv(tmp_path / "queue.csv"), read_json(scenes / "predictions.json")
    assert ",".join(rows[0]) == "rank,id,image,x,y,w,h,group"
    assert [row["rank"] for row in rows] == [str(n) for n in range(1, 13)]
    boxes, images = ({str(entry["id"]): entry for entry in predictions[part]} for part in ("annotations", "images"))
    for row in rows:
        assert np.allclose([float(row[coordinate]) for coordinate in "xywh"], boxes[row["id"]]["bbox"])
        assert row["image"] == images[str(boxes[row["id"]]["image_id"])]["file_name"]
    page = (tmp_path / "queue.html").read_text()
    assert (page.count("<img"), page.count("<h2"), "http" in page) == (12, len({row["group"] for row in rows}), False)

    foo.get_operator(f"{NAME}/hand_off")(fitted_dataset, to="csv", folder=str(tmp_path))
    assert run_cli("hand-off", dataset=name, to="coco", out=tmp_path / "coco") is None
    edit_json(
        tmp_path / "coco/labels.json", lambda c: [entry.update(name="kite") for entry in c["categories"]] and None
    )
    assert (
        "0 verdicts"
        in foo.get_operator(f"{NAME}/take_back")(fitted_dataset, path=str(tmp_path / "hand-off"))["summary"]
    )
    assert run_cli("take-back", dataset=name, labels=tmp_path / "coco", classes="kite", reviewer="script") is None
    for _ in range(2):  # the second time, no image is left
        assert run_cli("finish", "--force", dataset=name, reviewer="script") is None
    assert run_cli("promote", dataset=name) is None
    assert run_cli("check", dataset=name) is None
    assert "never checked" in run_cli("export-training-set", dataset=name, out=tmp_path / "train")
    assert run_cli("export-training-set", "--unfinished", dataset=name, out=tmp_path / "train") is None
    train = read_json(tmp_path / "train/labels.json")
    class_ids = {category["name"]: category["id"] for category in train["categories"]}
    assert [class_ids[name] for name in ("car", "house", "tree")] == [1, 2, 3]
    assert sum(box["category_id"] == class_ids["kite"] for box in train["annotations"]) == 12


def save_with_reversed_classes(directory, saved_count, list_file="labels/classes.txt"):
    """Relabel the first `saved_count` files with a reversed class list, and write that list."""
    sent = (directory / "classes.txt").read_text().splitlines()
    reversed_names = sent[::-1]
    for n, file in enumerate(sorted((directory / "labels/train").iterdir())[:saved_count]):
        rows = zip((line.split(" ", 1) for line in file.read_text().splitlines()), LABELS[2 * n :], strict=False)
        file.write_text("".join(f"{reversed_names.index(name or sent[int(old)])} {box}\n" for (old, box), name in rows))
    (directory / list_file).write_text(
        json.dumps({"names": reversed_names}) if list_file == "data.yaml" else "\n".join(reversed_names)
    )


@pytest.mark.parametrize(
    ("saved_count", "list_file", "subdirectory"),
    [
        (3, "labels/classes.txt", ""),
        (2, "labels/classes.txt", "labels"),
        (2, "classes.txt", ""),
        (2, "data.yaml", ""),
        (2, "labels/train/classes.txt", "labels/train"),
    ],
)
def test_yolo_ids_use_class_list_of_each_file(queued_dataset, tmp_path, saved_count, list_file, subdirectory):
    dm.hand_off(queued_dataset, "predictions", tmp_path / "out", format="yolo")
    save_with_reversed_classes(tmp_path / "out", saved_count, list_file)
    dm.take_back(queued_dataset, "predictions", tmp_path / "out" / subdirectory)
    assert read_verdicts(queued_dataset) == VERDICTS


def test_conflicting_class_lists_raise(queued_dataset, tmp_path):
    output_directory = tmp_path / "out"
    dm.hand_off(queued_dataset, "predictions", output_directory, format="yolo")
    save_with_reversed_classes(output_directory, 3)
    (output_directory / ".hand-off.json").unlink()  # release 0.1.0 wrote neither
    (output_directory / "data.yaml").unlink()
    with pytest.raises(dm.DualMemError, match=r"is '.+' in .*classes.txt and '.+' in .*labels.classes.txt"):
        dm.take_back(queued_dataset, "predictions", output_directory)
    assert read_verdicts(queued_dataset) == [(None, None)] * 6
    (output_directory / "classes.txt").unlink()
    dm.take_back(queued_dataset, "predictions", output_directory)
    assert read_verdicts(queued_dataset) == VERDICTS


def test_renaming_a_suggestion_in_the_list_labels_its_boxes(queued_dataset, tmp_path):
    dm.hand_off(queued_dataset, "predictions", tmp_path / "out", format="yolo")
    names = tmp_path / "out" / "classes.txt"
    names.write_text(names.read_text().replace("kite?", "kite"))
    dm.take_back(queued_dataset, "predictions", tmp_path / "out")
    assert read_verdicts(queued_dataset) == [("novel", "kite")] * 2 + [(None, None)] * 4


def test_yolo_hand_off_loads_from_data_yaml(queued_dataset, tmp_path):
    dm.hand_off(queued_dataset, "predictions", tmp_path / "out", format="yolo", classes=["no", "1"])
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text())["names"][0] == "no"
    opened = fo.Dataset.from_dir(tmp_path / "out", fo.types.YOLOv5Dataset, yaml_path="data.yaml", split="train")
    labels = opened.values("ground_truth.detections.label", unwind=True)
    opened.delete()
    assert labels == ["kite?", "kite?", "=1+1?", "#3?", "unsorted?", "yak?"]


def test_malformed_entry_aborts_take_back(queued_dataset, tmp_path):
    dm.hand_off(queued_dataset, "predictions", tmp_path / "out", format="coco")
    content = read_json(tmp_path / "out/labels.json")
    content["annotations"][0]["bbox"] = []
    (tmp_path / "out/labels.json").write_text(json.dumps(content))
    with pytest.raises(dm.DualMemError, match=r"entry 1.*Fix or remove"):
        dm.take_back(queued_dataset, "predictions", tmp_path / "out")
