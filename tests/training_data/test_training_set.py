"""Quality estimates, bulk acceptance and export. Review decisions are scripted."""

import fiftyone as fo
import numpy as np
import pytest
import yaml
from fiftyone import ViewField as F
from helpers import KNOWN, assert_raises_without_changes, edit_json, get_values, read_csv, read_json

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.demo.scenes import SIZE

FIELD = "predictions"


def find_true_class(dataset, sample_id, box):
    true_objects = dataset[sample_id].hidden.detections
    overlap = compute_iou(
        to_xyxy(np.array(box)), to_xyxy(np.array([true_object.bounding_box for true_object in true_objects]))
    )
    return true_objects[overlap.argmax()].label if overlap.max() >= 0.5 else "background"


def review_queue(dataset, queue):
    rows = zip(*queue.values(["id", "sample_id", f"{FIELD}.bounding_box"]), strict=True)
    verdicts = {label_id: ("novel", find_true_class(dataset, sample_id, box)) for label_id, sample_id, box in rows}
    dm.Review(dataset, FIELD, reviewer="script").record(verdicts)


def list_unlabeled_objects(sample):
    boxes = to_xyxy(np.reshape([box.bounding_box for box in sample.next_task.detections], (-1, 4)))
    return [
        entry
        for entry in sample.hidden.detections
        if not (compute_iou(boxes, to_xyxy(np.array(entry.bounding_box))) >= 0.5).any()
    ]


@pytest.fixture
def promoted(dataset, scenes):
    """The last 24 images have labels of the known classes only, and all their kept boxes are reviewed."""
    dataset.clone_sample_field("ground_truth", "hidden")
    dataset[48:].filter_labels("ground_truth", F("label").is_in(KNOWN), only_matches=False).save("ground_truth")
    options = {"known_only": dataset[48:], "calibration": dataset[:40], "embeddings": scenes / "vectors.npz"}
    dm.run(dataset, FIELD, known_classes=["tree", "car", "house"], alpha=0.45, **options)
    review_queue(dataset, dm.build_queue(dataset, FIELD, suggest_names=False))
    dm.finish_images(dataset, FIELD)
    dm.promote(dataset, FIELD)
    dataset.reload()
    return dataset


def test_missing_rate_from_labels_then_from_check(promoted, tmp_path):
    result = dm.promote(promoted, FIELD)
    finished = promoted.exists(f"{FIELD}.finished_at")
    unlabeled_objects = [
        entry for sample in finished for entry in list_unlabeled_objects(sample) if entry.label in result.new_classes
    ]
    truth = len(unlabeled_objects) / (len(unlabeled_objects) + sum(result.new_classes.values()))
    assert result.missing.overall.low <= truth <= result.missing.overall.high and truth > 0.2
    with assert_raises_without_changes(
        promoted, r"labels of 48 other images.*lacks about.*complete_classes.*unfinished=True"
    ):
        dm.export_training_set(promoted, "next_task", tmp_path / "set")

    reviewer = dm.Review(promoted, FIELD)
    for sample in finished:
        for true_object in list_unlabeled_objects(sample):
            reviewer.draw(sample.id, true_object.bounding_box, true_object.label)
    dm.promote(promoted, FIELD)
    check = dm.build_check(promoted, boxes=20, images=12)
    assert dm.build_check(promoted).boxes.values("id") == check.boxes.values("id")
    review_queue(promoted, check.boxes)
    assert "check" not in dm.promote(promoted, FIELD).quality.method
    assert dm.confirm_check(promoted).images == 12
    dm.promote(promoted, FIELD)
    exported = dm.export_training_set(promoted, "next_task", tmp_path / "set")
    assert exported.missing.overall == exported.wrong.overall == 0 < exported.missing.overall.high
    assert read_json(tmp_path / "set" / "quality.json")["missing"] == exported.missing.to_dict()

    others = finished.exclude(check.images.values("id"))
    others.filter_labels("next_task", F("origin") != "review", only_matches=False).save("next_task")
    with assert_raises_without_changes(promoted, r"lacks about [3-6]\d%"):
        dm.export_training_set(promoted, "next_task", tmp_path / "fewer")


def test_check_counts_and_corrects_errors(promoted):
    before = dm.promote(promoted, FIELD)
    check = dm.build_check(promoted, boxes=10, images=8)
    review_queue(promoted, check.boxes)
    reviewer = dm.Review(promoted, FIELD)
    reviewer.judge(check.boxes[:2], "background")
    drawn = [
        reviewer.draw(sample.id, true_object.bounding_box, true_object.label)
        for sample in check.images
        for true_object in list_unlabeled_objects(sample)
        if true_object.label in before.new_classes
    ]
    dm.confirm_check(promoted)
    after = dm.promote(promoted, FIELD)
    assert sum(after.new_classes.values()) >= sum(before.new_classes.values()) - 2 + len(drawn) - 1
    assert sum(after.new_classes.values()) < sum(before.new_classes.values()) + len(drawn)
    assert 0.1 < after.wrong.overall <= 0.2 and after.missing.overall > 0.05 and "random check" in after.summary


def test_unreviewed_image_is_never_finished(in_review):
    reviewed_count = len(in_review.exists(f"{FIELD}.review_log"))
    assert dm.finish_images(in_review, FIELD, force=True).images == reviewed_count < 18
    assert (
        dm.confirm_images(in_review[:1], FIELD).images == 1
        and len(in_review.exists(f"{FIELD}.finished_at")) == reviewed_count + 1
    )


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_export_keeps_class_ids_and_excludes_held_out_images(promoted, scenes, tmp_path, format):
    held_out = promoted.match_tags("dualmem-held-out")
    assert held_out.values("id") == promoted[40:48].values("id")
    options = {"format": format, "labelled_images": True, "unfinished": True}
    output_directory = dm.export_training_set(promoted, "next_task", tmp_path / "set", **options).path
    classes = (output_directory / "classes.txt").read_text().splitlines()
    sources = read_csv(output_directory / "sources.csv")
    assert format == "coco" or classes[:3] == ["tree", "car", "house"]
    assert not {row["sample_id"] for row in sources} & set(held_out.values("id"))
    validation = {row["stem"] for row in sources if row["split"] == "val"}
    assert 0.1 < len(validation) / len(sources) < 0.35
    if format == "coco":
        labels = read_json(output_directory / "val.json")
        names = {category["id"]: category["name"] for category in labels["categories"]}
        source_categories = read_json(scenes / "annotations.json")["categories"]
        assert names == {category["id"]: category["name"] for category in source_categories}
        assert all(classes[class_id] == name for class_id, name in names.items())
        assert {image["file_name"][:-4] for image in labels["images"]} == validation
        assert {box["origin"] for box in read_json(output_directory / "train.json")["annotations"]} == {
            "ground_truth",
            "review",
        }
    elif format == "voc":
        assert set((output_directory / "ImageSets/Main/val.txt").read_text().split()) == validation
    else:
        assert yaml.safe_load((output_directory / "data.yaml").read_text())["names"] == dict(enumerate(classes))
        loaded_dataset = fo.Dataset.from_dir(
            output_directory, fo.types.YOLOv5Dataset, yaml_path="data.yaml", split="val"
        )
        validation_view = promoted.select([row["sample_id"] for row in sources if row["split"] == "val"])
        assert get_values(loaded_dataset, "label", "ground_truth") == get_values(validation_view, "label", "next_task")
        assert np.allclose(
            get_values(loaded_dataset, "bounding_box", "ground_truth"),
            get_values(validation_view, "bounding_box", "next_task"),
            atol=1e-4,
        )
        assert len(read_csv(output_directory / "origins.csv")) > len(sources)
    fewer = dm.export_training_set(promoted[:30], "next_task", tmp_path / "fewer", **options).path
    split_assignments = {(row["filepath"], row["split"]) for row in sources}
    assert {(row["filepath"], row["split"]) for row in read_csv(fewer / "sources.csv")} <= split_assignments


def test_class_ids_are_stable_when_classes_change(in_review):
    first = dm.promote(in_review, FIELD).known_classes
    dm.Review(in_review, FIELD).judge(dm.build_queue(in_review, FIELD, size=2, suggest_names=False), "novel", "ant")
    assert dm.promote(in_review, FIELD).known_classes == [*first, "ant"]
    assert dm.promote(in_review, FIELD, classes="ant,yak").known_classes == [*first, "ant"]
    assert "kite" not in get_values(in_review.filter_labels("next_task", F("origin") == "review"), "label", "next_task")
    assert dm.promote(in_review, FIELD, classes="kite").known_classes == [*first, "ant"]
    assert dm.promote(in_review, FIELD, rename={"yak": "ox"}).known_classes == [*first[:-1], "ox", "ant"]
    first[-1] = "ox"
    dm.tag_unknowns(in_review, FIELD, "next_task", known_classes=[*first, "ant"], key="second")
    dm.Review(in_review, FIELD).draw(in_review.last().id, [0, 0, 0.1, 0.1], "aardvark")
    assert dm.promote(in_review, FIELD, label_field="third", key="second").known_classes == [*first, "ant", "aardvark"]
    assert (
        get_values(in_review, "origin", "third").count("review")
        == get_values(in_review, "origin", "next_task").count("review") + 1
    )


def test_similar_class_name_blocks_export_until_renamed(in_review, tmp_path):
    dm.Review(in_review, FIELD).judge(dm.build_queue(in_review, FIELD, size=2, suggest_names=False), "novel", "cone")
    dm.finish_images(in_review, FIELD, force=True)
    assert "Is 'cone' the same as 'traffic cone'?" in dm.promote(in_review, FIELD).summary
    with assert_raises_without_changes(in_review, r"'cone' may be the same as 'traffic cone', whose \d+ labels"):
        dm.export_training_set(in_review, "next_task", tmp_path / "set", labelled_images=True)
    dm.promote(in_review, FIELD, rename={"cone": "traffic cone"})
    assert dm.promote(in_review, FIELD).new_classes["traffic cone"] == 2
    result = dm.export_training_set(in_review, "next_task", tmp_path / "set", labelled_images=True, unfinished=True)
    assert result.classes["traffic cone"] > 10 and f"balloon ({result.left_out['balloon']})" in result.summary


def test_benchmark_split_classes_use_label_spelling(writable_scenes, empty_dataset):
    def rename_category(content):
        next(entry for entry in content["categories"] if entry["name"] == "house")["name"] = "couch"

    edit_json(writable_scenes / "annotations.json", rename_category)
    dm.import_files(
        empty_dataset, *(writable_scenes / name for name in ("images", "predictions.json", "annotations.json"))
    )
    dm.tag_unknowns(empty_dataset, FIELD, known_classes="m-owodb/t1")
    dm.Review(empty_dataset, FIELD).draw(empty_dataset.first().id, [0, 0, 0.1, 0.1], "yak")
    assert dm.promote(empty_dataset, FIELD).known_classes[16:] == ["sheep", "couch", "train", "tvmonitor", "yak"]


@pytest.fixture
def detected(dataset):
    """No image has labels, and the detector is right about all its known boxes."""
    dataset.rename_sample_field("ground_truth", "hidden")
    known = dataset.filter_labels("hidden", F("label").is_in(KNOWN), only_matches=False)
    dataset.delete_sample_field(FIELD)
    known.set_field("hidden.detections.confidence", 0.95).clone_sample_field("hidden", FIELD)
    return dataset


def test_bulk_accept_stores_pseudo_labels_and_is_undoable(detected):
    lot_size = len(get_values(detected, "id"))
    sample = dm.build_bulk_sample(detected, FIELD, known=True)
    with assert_raises_without_changes(detected, f"still has {len(sample)} boxes without a verdict"):
        dm.accept_in_bulk(detected, FIELD)
    review_queue(detected, sample)
    assert dm.accept_in_bulk(detected, FIELD, reviewer="kim").accepted == lot_size - len(sample) > 60
    assert dm.accept_in_bulk(detected, FIELD, reviewer="kim").accepted == 0
    dm.Review(detected, FIELD).draw(detected.first().id, [0, 0, 0.1, 0.1], "yak")
    dm.promote(detected, FIELD)
    origins = detected.count_values("next_task.detections.origin")
    assert (origins["model"], origins["review"]) == (lot_size - len(sample), len(sample) + 1)
    assert dm.finish_images(detected, FIELD, force=True).unseen > 10
    assert dm.Review(detected, FIELD, reviewer="kim").undo() == lot_size - len(sample)
    assert len(get_values(detected, "id")) == lot_size + len(sample) + 1
    dm.promote(detected, FIELD)
    assert set(get_values(detected, "origin", "next_task")) == {"review"}


def test_bulk_accept_rejects_small_lot_with_one_error(detected):
    sample = dm.build_bulk_sample(detected, FIELD, known=True)
    review_queue(detected, sample)
    dm.Review(detected, FIELD).judge(sample[:1], "bad box")
    assert "Nothing was accepted" in dm.accept_in_bulk(detected, FIELD).summary
    assert not any(get_values(detected, "review_model"))


@pytest.mark.parametrize(("unlabeled_count", "expect_pseudo_labels"), [(0, True), (12, False)])
def test_pseudo_labels_require_precision_on_labeled_images(detected, unlabeled_count, expect_pseudo_labels):
    detected[:60].clone_sample_field("hidden", "ground_truth")
    detected[:unlabeled_count].set_field("ground_truth.detections", []).save()
    dm.Review(detected, FIELD).draw(detected.last().id, [0, 0, 0.1, 0.1], "yak")
    sample = detected.last()
    sample[FIELD].detections.append(fo.Detection(label="unknown", bounding_box=[0.5, 0.5, 0.1, 0.1], confidence=0.5))
    sample.save()
    dm.tag_unknowns(detected, FIELD, known_classes=KNOWN)
    dm.promote(detected, FIELD)
    assert ("detector" in get_values(detected, "origin", "next_task")) is expect_pseudo_labels


def test_take_back_imports_new_and_redrawn_boxes_once(in_review, tmp_path):
    dm.hand_off(in_review, FIELD, tmp_path / "out")

    def update_labels(content):
        kite = next(entry["id"] for entry in content["categories"] if entry["name"] == "kite")
        moved = content["annotations"][0]
        x, y, width, height = moved["bbox"]
        moved.update(category_id=kite, bbox=[x, y, width * 0.7, height])
        content["annotations"].append({**moved, "id": 999, "bbox": [1, 1, 8, 8]})

    edit_json(tmp_path / "out" / "labels.json", update_labels)
    before = dm.promote(in_review, FIELD).new_classes["kite"]
    outcomes = dm.take_back(in_review, FIELD, tmp_path / "out").outcomes
    assert (outcomes["New"], outcomes["Redrawn, in place of a bad box"]) == (1, 1)
    assert dm.take_back(in_review, FIELD, tmp_path / "out").verdicts == 0
    assert dm.promote(in_review, FIELD).new_classes["kite"] == before + 2

    edit_json(tmp_path / "out" / "labels.json", lambda content: content["annotations"][-1].update(bbox=[1, 1, 6, 8]))
    dm.take_back(in_review, FIELD, tmp_path / "out")
    assert dm.promote(in_review, FIELD).new_classes["kite"] == before + 2
    assert min(box[2] for box in get_values(in_review, "bounding_box", "next_task")) == pytest.approx(6 / SIZE[0])
