"""The user's class list keeps its ids, order and spelling. Review decisions are scripted."""

import json

import fiftyone as fo
import pytest
import yaml
from helpers import get_values, run_cli
from PIL import Image
from released import load_v2_dataset

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.classes import assign_class_ids, merge_class_lists
from fiftyone_dualmem.storage.promoted import read_promotion

FIELD = "predictions"


def write_yolo_dataset(directory, names, class_ids):
    """Write one image with a box of each of `class_ids`, and return the path of data.yaml."""
    for subdirectory in ("images", "labels"):
        (directory / subdirectory / "train").mkdir(parents=True)
    Image.effect_noise((96, 96), 60).convert("RGB").save(directory / "images/train/one.png")
    lines = [f"{class_id} {0.1 + 0.2 * index:.1f} 0.2 0.1 0.2\n" for index, class_id in enumerate(class_ids)]
    (directory / "labels/train/one.txt").write_text("".join(lines))
    (directory / "data.yaml").write_text(yaml.safe_dump({"train": "images/train", "names": names}))
    return directory / "data.yaml"


def draw_and_promote(dataset, name="star", x=0.7):
    dm.Review(dataset, FIELD).draw(dataset.first().id, [x, 0.7, 0.2, 0.2], name)
    return dm.promote(dataset, FIELD)


@pytest.mark.parametrize("use_class_file", [False, True])
@pytest.mark.parametrize(
    ("names", "class_ids"),
    [
        (["K", "Q", "k", "q"], [0, 1, 2, 3]),
        (["fish", "unknown", "background", "crab"], [0, 1, 2, 3]),
        (["fish", "eel", "crab"], [0, 2]),
        (["sofa", "couch", "sea_star", "sea star", "eel"], [3, 2, 1, 0]),
    ],
)
def test_discover_and_export_keep_the_class_list(empty_dataset, tmp_path, names, class_ids, use_class_file):
    class_file = write_yolo_dataset(tmp_path / "set", names, class_ids)
    dm.import_files(empty_dataset, tmp_path / "set/images", annotations=class_file)
    dm.discover(empty_dataset, FIELD, gt_field="ground_truth", known_classes=class_file if use_class_file else None)
    promoted = draw_and_promote(empty_dataset)
    assert promoted.known_classes == list(promoted.class_ids) == [*names, "star"]
    assert get_values(empty_dataset, "label", "next_task") == [*(names[class_id] for class_id in class_ids), "star"]
    exported = dm.export_training_set(
        empty_dataset, "next_task", tmp_path / "out", format="yolo", validation=0, unfinished=True
    )
    assert (exported.path / "classes.txt").read_text().splitlines() == [*names, "star"]
    (label_file,) = exported.path.glob("labels/*/one.txt")
    assert [int(line.split()[0]) for line in label_file.read_text().splitlines()] == [*class_ids, len(names)]
    assert not exported.left_out


@pytest.mark.parametrize("use_class_file", [False, True])
def test_command_keeps_a_listed_class_without_boxes(empty_dataset, tmp_path, use_class_file):
    class_file = write_yolo_dataset(tmp_path / "set", ["fish", "eel", "crab"], [0, 2])
    (tmp_path / "boxes").mkdir()
    (tmp_path / "boxes/one.txt").write_text("0 0.1 0.2 0.1 0.2 0.9\n")
    options = {"annotations": class_file, "known_predictions": tmp_path / "boxes", "classes": class_file}
    options |= {"known_classes": class_file, "scene_field": "filepath"} if use_class_file else {}
    assert run_cli("discover", images=tmp_path / "set/images", dataset=empty_dataset.name, **options) is None
    empty_dataset.reload()
    assert draw_and_promote(empty_dataset).class_ids == {"fish": 0, "eel": 1, "crab": 2, "star": 3}
    assert read_promotion(empty_dataset, "next_task").run.scene_field == options.get("scene_field")


def test_field_of_an_earlier_release_keeps_its_exported_ids(tmp_path):
    dataset = load_v2_dataset("discovery", tmp_path)
    promotion = read_promotion(dataset, "next_task")
    expected = {name: index for index, name in enumerate(dataset.classes["next_task"])}
    assert promotion.class_ids == expected
    pred_field, key = promotion.run.pred_field, promotion.run.key
    dm.Review(dataset, pred_field, key=key).draw(dataset.first().id, [0, 0, 0.1, 0.1], "ant")
    assert dm.promote(dataset, pred_field, key=key).class_ids == {**expected, "ant": len(expected)}
    dataset.delete()


def test_coco_ids_with_gaps_are_stable_across_promotions(empty_dataset, tmp_path):
    write_yolo_dataset(tmp_path, [], [])
    source_ids = {"fish": 3, "Eel": 7, "crab": 12, "ray": 40}
    content = {
        "images": [{"id": 1, "file_name": "one.png", "width": 96, "height": 96}],
        "categories": [{"id": class_id, "name": name} for name, class_id in source_ids.items()],
        "annotations": [{"id": n, "image_id": 1, "category_id": n, "bbox": [4 * n, 1, 9, 9]} for n in (3, 12)],
    }
    (tmp_path / "labels.json").write_text(json.dumps(content))
    dm.import_files(empty_dataset, tmp_path / "images", annotations=tmp_path / "labels.json")
    empty_dataset.set_values(
        FIELD, [fo.Detections(detections=[fo.Detection(label="unknown", bounding_box=[0, 0.4, 0.1, 0.1])])]
    )
    dm.tag_unknowns(empty_dataset, FIELD, known_classes=["crab", "fish"])
    assert draw_and_promote(empty_dataset).class_ids == {**source_ids, "star": 41}
    assert draw_and_promote(empty_dataset, "eel", 0.4).known_classes == ["crab", "fish", "star", "Eel"]
    assert draw_and_promote(empty_dataset, "ant", 0.1).class_ids == {**source_ids, "star": 41, "ant": 42}
    renamed = dm.promote(empty_dataset, FIELD, rename={"star": "starfish"})
    assert renamed.class_ids == {**source_ids, "starfish": 41, "ant": 42}
    assert read_promotion(empty_dataset, "next_task").class_ids == renamed.class_ids


def test_class_file_without_labels_gives_ids_and_scene_field_is_stored(empty_dataset, tmp_path):
    class_file = write_yolo_dataset(tmp_path, {0: "fish", 2: "crab"}, [])
    dm.import_images(empty_dataset, tmp_path / "images")
    empty_dataset.set_values("camera", ["north"])
    dm.discover(empty_dataset, FIELD, known_classes=str(class_file), scene_field="camera")
    dm.discover(empty_dataset, FIELD)
    assert draw_and_promote(empty_dataset).class_ids == {"fish": 0, "crab": 2, "star": 3}
    promotion = read_promotion(empty_dataset, "next_task")
    assert promotion.indexed_classes == ["fish", "unused_1", "crab", "star"]
    assert promotion.run.scene_field == "camera"
    with pytest.raises(dm.DualMemError, match="camara"):
        dm.discover(empty_dataset, FIELD, scene_field="camara")


@pytest.mark.parametrize(
    ("class_lists", "expected"),
    [
        ([["K", "k"], ["k"]], ["K", "k"]),
        ([["Car"], ["car", "bus"]], ["Car", "bus"]),
        ([["K"], ["k", "K"]], ["K", "k"]),
        ([["couch"], ["sofa"]], ["couch"]),
    ],
)
def test_merge_class_lists_joins_spellings_only_across_lists(class_lists, expected):
    assert merge_class_lists(class_lists) == expected


def test_assign_class_ids_never_reuses_an_id():
    assigned = assign_class_ids(["x", "y", "z", "a"], {"a": 1, "b": 5}, {"x": 5, "y": 9, "z": 0})
    assert assigned == {"a": 1, "b": 5, "y": 9, "x": 10, "z": 11}
