"""Labels are evidence only about the classes that they cover. Review decisions are scripted."""

import fiftyone as fo
import pytest
from helpers import assert_raises_without_changes, get_values
from PIL import Image

import fiftyone_dualmem as dm

FIELD = "predictions"
LEFT_BOX = [0.1, 0.1, 0.25, 0.25]
RIGHT_BOX = [0.6, 0.1, 0.25, 0.25]
LOWER_BOX = [0.7, 0.7, 0.2, 0.2]


def add_image(dataset, directory, **boxes_by_field):
    """Add an image. Each field's value is a list of (label, bounding_box, confidence)."""
    path = directory / f"{len(dataset)}.png"
    Image.effect_noise((96, 96), 60).convert("RGB").save(path)
    sample = fo.Sample(path)
    for field, boxes in boxes_by_field.items():
        detections = [fo.Detection(label=label, bounding_box=box, confidence=score) for label, box, score in boxes]
        sample[field] = fo.Detections(detections=detections)
    dataset.add_sample(sample)


def review_check(dataset, **options):
    check = dm.build_check(dataset, **options)
    review = dm.Review(dataset, FIELD)
    for group in review.groups() if len(check.boxes) else ():
        review.accept(group.title)
    dm.confirm_check(dataset)


@pytest.fixture
def bee_dataset(empty_dataset, tmp_path):
    """The detector knows bee, and the labels have only the new class, pollen."""
    add_image(empty_dataset, tmp_path, ground_truth=[("pollen", RIGHT_BOX, None)], yolo=[("bee", LEFT_BOX, 0.97)])
    dm.discover(empty_dataset, FIELD, "yolo", "ground_truth", known_classes="bee")
    dm.Review(empty_dataset, FIELD).draw(empty_dataset.first().id, LOWER_BOX, "pollen")
    return empty_dataset


def test_detections_become_pseudo_labels_for_uncovered_class(bee_dataset, tmp_path):
    promoted = dm.promote(bee_dataset, FIELD)
    assert promoted.coverage["bee"] == {"none": 1} and "Left out 1 known box" in promoted.summary
    promoted = dm.promote(bee_dataset, FIELD, known_confidence=0.5)
    assert promoted.coverage["bee"] == {"detector": 1} and "detector 1" in str(promoted)
    exported = dm.export_training_set(
        bee_dataset, "next_task", tmp_path / "out", format="yolo", validation=0, unfinished=True
    )
    assert exported.classes == {"bee": 1, "pollen": 2}


def test_complete_classes_queues_detections_that_labels_do_not_cover(bee_dataset):
    queue = dm.complete_classes(bee_dataset, FIELD)
    boxes = dict(zip(*queue.values(["id", f"{FIELD}.bounding_box"]), strict=True))
    (bee_id,) = [label_id for label_id, box in boxes.items() if box == pytest.approx(LEFT_BOX)]
    decisions = dict.fromkeys(boxes, ("background", None)) | {bee_id: ("known", "bee")}
    dm.Review(bee_dataset, FIELD).record(decisions)
    assert dm.promote(bee_dataset, FIELD).coverage == {"bee": {"review": 1}, "pollen": {"review": 1}}
    assert sorted(get_values(bee_dataset, "label", "next_task")) == ["bee", "pollen", "pollen"]


def test_labels_without_new_class_give_no_estimate(empty_dataset, tmp_path):
    dataset = empty_dataset
    for _ in range(2):
        add_image(dataset, tmp_path, ground_truth=[("fish", LEFT_BOX, None)], predictions=[("unknown", LOWER_BOX, 0.9)])
    dm.tag_unknowns(dataset, FIELD, known_classes=["fish"])
    dm.Review(dataset, FIELD).judge(get_values(dataset, "id"), "novel", "star")
    dm.finish_images(dataset, FIELD)
    promoted = dm.promote(dataset, FIELD)
    assert promoted.missing is None and promoted.format_class_rates("star") == ("not checked", "not checked")
    assert promoted.coverage == {"fish": {"labels": 2}, "star": {"review": 2}}
    with assert_raises_without_changes(dataset, "never checked.*build_check"):
        dm.export_training_set(dataset, "next_task", tmp_path / "out")

    review_check(dataset)
    dm.promote(dataset, FIELD)
    exported = dm.export_training_set(dataset, "next_task", tmp_path / "out")
    assert exported.missing["star"] == exported.wrong["star"] == 0
    assert exported.missing["star"].high > 0.5 and exported.wrong["star"].high > 0.5
    assert exported.wrong["fish"] is None


def test_known_boxes_restored_after_a_check_are_not_reported_missing(empty_dataset, tmp_path):
    dataset = empty_dataset
    for index in range(24):
        bees = [("bee", LEFT_BOX, 0.9)] if index < 12 else []
        extra = [("unknown", [0.1 * n, 0.5, 0.08, 0.1], 0.9) for n in range(8 * (index >= 12))]
        add_image(dataset, tmp_path, predictions=[*bees, ("unknown", LOWER_BOX, 0.9), *extra])
    unknown_ids = [
        i for i, label in zip(get_values(dataset, "id"), get_values(dataset, "label"), strict=True) if label != "bee"
    ]
    dm.Review(dataset, FIELD).judge(unknown_ids, "novel", "mite")
    dm.finish_images(dataset, FIELD, force=True)
    assert dm.promote(dataset, FIELD).coverage["bee"] == {"detector": 12, "none": 12}
    for _ in range(4):  # each check draws other images
        dm.promote(dataset, FIELD, known_confidence=0.95)
        review_check(dataset, boxes=2, images=12)
        restored = dm.promote(dataset, FIELD, known_confidence=0.5)
        assert restored.coverage["bee"] == {"detector": 24}
        assert restored.missing["bee"] < 0.1
