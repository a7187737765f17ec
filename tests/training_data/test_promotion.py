"""Review decisions are scripted."""

import fiftyone as fo
import fiftyone.operators as foo
import numpy as np
import pytest
from helpers import get_values, read_json
from PIL import Image
from pycocotools.coco import COCO

import fiftyone_dualmem as dm
from fiftyone_dualmem.plugin import NAME

BOXES = [[0.05 + 0.25 * n, 0.1, 0.2, 0.4] for n in range(4)]


@pytest.fixture
def reviewed_dataset(empty_dataset, tmp_path):
    """Four images: with ground truth; fully reviewed; with a pending box; unreviewed. Each has 2 cars, 2 unknowns."""
    for n in range(4):
        Image.new("RGB", (200, 100), (60 * n, 0, 0)).save(path := tmp_path / f"{n}.png")
        detection_rows = zip(["car", "unknown", "unknown", "car"], BOXES, [0.9, 0.5, 0.5, 0.1], strict=True)
        boxes = [fo.Detection(label=label, bounding_box=box, confidence=score) for label, box, score in detection_rows]
        truth = [
            fo.Detection(label=label, bounding_box=BOXES[index]) for index, label in enumerate(["car", "Kite", "yak"])
        ]
        truth = fo.Detections(detections=truth) if n == 0 else None
        empty_dataset.add_sample(fo.Sample(path, predictions=fo.Detections(detections=boxes), ground_truth=truth))
    dm.tag_unknowns(empty_dataset, "predictions", known_classes=["car"])
    ids, kite = empty_dataset.values("predictions.detections.id"), ("novel", "kite")
    verdicts = {ids[0][1]: kite, ids[1][1]: kite, ids[1][2]: ("background", None), ids[2][1]: ("novel", "<owl>")}
    dm.Review(empty_dataset, "predictions", reviewer="script").record(verdicts)
    return empty_dataset


def test_promote_merges_ground_truth_decisions_and_detections(reviewed_dataset):
    before = reviewed_dataset.values(["ground_truth", "predictions"])
    result = dm.promote(reviewed_dataset, "predictions", known_confidence=0.5)
    assert result.known_classes == reviewed_dataset.classes["next_task"] == ["car", "<owl>", "Kite"]
    labels = [["car", "Kite", "yak"], ["Kite", "car"], ["<owl>", "car"], None]
    assert reviewed_dataset.values("next_task.detections.label") == labels
    assert get_values(reviewed_dataset, "origin", "next_task") == ["ground_truth"] * 3 + ["review", "detector"] * 2
    assert reviewed_dataset.values("next_task.partial") == [False, True, True, None]
    assert reviewed_dataset.values(["ground_truth", "predictions"]) == before
    for field in ("ground_truth", "predictions", "filepath", "_x"):
        with pytest.raises(dm.DualMemError, match="field"):
            dm.promote(reviewed_dataset, "predictions", label_field=field)
    with pytest.raises(dm.DualMemError, match="nearest is 'kite'"):
        dm.promote(reviewed_dataset, "predictions", classes=["kyte"])


def test_partially_labeled_images_give_no_negatives(reviewed_dataset):
    known = dm.promote(reviewed_dataset, "predictions").known_classes
    assert dm.tag_unknowns(reviewed_dataset, "predictions", "next_task", known_classes=known, key="task2").images == 1
    assert "neg" not in get_values(reviewed_dataset, "task2_tag")


def test_repeated_promote_updates_copies_and_keeps_drawn_boxes(reviewed_dataset, tmp_path):
    dm.promote(reviewed_dataset, "predictions")
    sample = reviewed_dataset.skip(1).first()
    sample.next_task.detections.append(fo.Detection(label="kite", bounding_box=[0.1, 0.6, 0.2, 0.2]))
    sample.save()
    review, ids = (
        dm.Review(reviewed_dataset, "predictions", reviewer="script"),
        reviewed_dataset.values("predictions.detections.id"),
    )
    review.undo()
    review.judge(ids[3][1], "novel", "owl")
    with pytest.raises(dm.DualMemError, match="Run `promote` again"):
        dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "out", unfinished=True)
    dm.promote(reviewed_dataset, "predictions")
    assert reviewed_dataset.values("next_task.detections.label")[1:] == [["kite"], None, ["owl"]]


def test_finish_images_requires_no_pending_box(reviewed_dataset):
    view = dm.images_to_finish(reviewed_dataset, "predictions")
    assert [len(ids) for ids in view.values("predictions.detections.id")] == [0, 0, 1]
    assert dm.finish_images(view, "predictions", reviewer="script").waiting == 1
    assert reviewed_dataset.values("predictions.finished_by") == ["script", "script", None, None]
    assert dm.finish_images(dm.images_to_finish(reviewed_dataset, "predictions"), "predictions", force=True).images == 1
    assert dm.reopen_images(reviewed_dataset[:1], "predictions") == 1
    assert [bool(index) for index in reviewed_dataset.values("predictions.finished_at")] == [False, True, True, False]


def test_images_to_finish_avoids_linear_id_lookup(reviewed_dataset):
    view = dm.images_to_finish(reviewed_dataset, "predictions", save=True)
    stages = view._pipeline()
    assert "$in" not in str(stages[1:]) and "$indexOfArray" not in str(stages)
    (name,) = [name for name in reviewed_dataset.list_saved_views() if "finish" in name]
    assert reviewed_dataset.load_saved_view(name).values("id") == view.values("id")


def test_export_of_finished_images_round_trips(reviewed_dataset, tmp_path, plugin):
    def run_operator(name, /, **params):
        return foo.get_operator(f"{NAME}/{name}")(reviewed_dataset, **params)

    run_operator("promote", known_confidence=0.5)
    with pytest.raises(dm.DualMemError, match="No image's review is finished"):
        dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "coco")
    assert "3 images" in run_operator("finish_images", action="list")["summary"]
    run_operator("finish_images")
    with pytest.raises(dm.DualMemError, match="never checked"):
        dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "coco")
    run_operator("check_training_set")
    review = dm.Review(reviewed_dataset, "predictions")
    for group in review.groups():
        review.accept(group.title)
    run_operator("check_training_set", step="confirm")
    assert "lacks about 0% (0% to 85%)" in run_operator("promote")["summary"]
    assert "4 boxes on 2 images" in run_operator("export_training_set", folder=str(tmp_path), name="coco")["summary"]
    coco = COCO(tmp_path / "coco" / "labels.json")
    assert {(coco.cats[a["category_id"]]["name"], a["area"]) for a in coco.imgToAnns[2]} == {
        ("Kite", 1600),
        ("car", 1600),
    }
    assert not any("score" in box for box in read_json(tmp_path / "coco" / "labels.json")["annotations"])
    loaded_dataset = fo.Dataset.from_dir(tmp_path / "coco", fo.types.COCODetectionDataset, label_types="detections")
    assert np.allclose(
        sorted(get_values(loaded_dataset, "bounding_box", "ground_truth")), [BOXES[n] for n in (0, 0, 1, 1)]
    )
    with pytest.raises(dm.DualMemError, match="not empty"):
        dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "coco")

    voc = dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "voc", format="voc", unfinished=True).path
    assert (voc / "ImageSets/Main/trainval.txt").read_text().split() == [f"90000000000{n}" for n in "123"]
    assert Image.open(voc / "JPEGImages/900000000003.jpg").format == "JPEG"
    paths = {"data_path": str(voc / "JPEGImages"), "labels_path": str(voc / "Annotations")}
    loaded_dataset = fo.Dataset.from_dir(dataset_type=fo.types.VOCDetectionDataset, **paths)
    assert sorted(get_values(loaded_dataset, "label", "ground_truth")) == ["<owl>", "Kite", "Kite", "car", "car", "car"]
    dm.import_annotations(loaded_dataset, voc, "ours")
    assert np.allclose(
        sorted(get_values(loaded_dataset, "bounding_box", "ours")), [BOXES[n] for n in (0, 0, 0, 1, 1, 1)]
    )


def test_export_applies_orientation_and_cleans_up_on_missing_image(reviewed_dataset, tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (100, 200)).save(tmp_path / "1.png", exif=exif)
    dm.promote(reviewed_dataset, "predictions")
    output_directory = dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "out", unfinished=True).path
    assert Image.open(output_directory / "data/1.jpg").size == (200, 100)
    (tmp_path / "2.png").unlink()
    with pytest.raises(dm.DualMemError, match=r"Cannot copy .*2\.png"):
        dm.export_training_set(reviewed_dataset, "next_task", tmp_path / "sets/out", unfinished=True)
    assert not any((tmp_path / "sets").iterdir())
