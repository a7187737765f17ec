"""Class ids, EXIF orientation and column order of the files that YOLO tools write."""

import json

import numpy as np
import pytest
from helpers import assert_raises_without_changes, get_values
from PIL import ExifTags, Image

import fiftyone_dualmem as dm

CLASSES = ["fish", "crab", "eel"]
BOXES = [(0.1 + 0.16 * column, 0.2 + 0.3 * row, 0.14, 0.05) for row in range(3) for column in range(6)]
EXPECTED_LABELS = CLASSES * 6


def write_lines(directory, rows):
    directory.mkdir()
    (directory / "one.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return directory


@pytest.fixture
def single_image_dataset(empty_dataset, tmp_path):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images/one.png")
    (tmp_path / "data.yaml").write_text("names:\n  0: fish\n  1: crab\n  2: eel\n")
    dm.import_images(empty_dataset, tmp_path / "images")
    return empty_dataset


def import_labels(dataset, tmp_path):
    dm.import_annotations(dataset, write_lines(tmp_path / "labels", [(n % 3, *box) for n, box in enumerate(BOXES)]))


def write_results(tmp_path, first_id):
    records = [
        {
            "image_id": "one",
            "category_id": n % 3 + first_id,
            "bbox": [200 * (cx - w / 2), 100 * (cy - h / 2), 200 * w, 100 * h],
            "score": 0.9,
        }
        for n, (cx, cy, w, h) in enumerate(BOXES)
    ]
    (tmp_path / "predictions.json").write_text(json.dumps(records))
    return tmp_path / "predictions.json"


@pytest.mark.parametrize("first_id", [0, 1, 5])
@pytest.mark.parametrize("classes", ["data.yaml", dict(enumerate(CLASSES)), "1=fish,2=crab,3=eel", CLASSES, None])
def test_first_id_applies_to_every_source_of_names(single_image_dataset, tmp_path, classes, first_id):
    if classes is None:
        import_labels(single_image_dataset, tmp_path)
    classes = tmp_path / classes if classes == "data.yaml" else classes
    dm.import_predictions(single_image_dataset, write_results(tmp_path, first_id), classes=classes, first_id=first_id)
    assert get_values(single_image_dataset, "label") == EXPECTED_LABELS


def test_first_id_applies_to_class_file_beside_predictions(single_image_dataset, tmp_path):
    directory = write_lines(tmp_path / "predictions", [(n % 3 + 1, *box, 0.9) for n, box in enumerate(BOXES)])
    (directory / "classes.txt").write_text("\n".join(CLASSES))
    dm.import_predictions(single_image_dataset, directory, first_id=1)
    assert get_values(single_image_dataset, "label") == EXPECTED_LABELS


def test_first_id_without_classes_is_checked_against_labels(single_image_dataset, tmp_path):
    import_labels(single_image_dataset, tmp_path)
    with assert_raises_without_changes(single_image_dataset, "class order looks wrong"):
        dm.import_predictions(single_image_dataset, write_results(tmp_path, 1), first_id=0)


@pytest.mark.parametrize(("frame", "expected_box"), [(None, [0.1, 0.2, 0.2, 0.4]), ("stored", [0.4, 0.1, 0.4, 0.2])])
def test_yolo_boxes_are_on_upright_photo_by_default(empty_dataset, tmp_path, frame, expected_box):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "one.jpg", exif=exif)
    options = dm.ImportOptions(classes=["fish"], frame=frame)
    predictions = write_lines(tmp_path / "predictions", [(0, 0.2, 0.4, 0.2, 0.4, 0.9)])
    labels = write_lines(tmp_path / "labels", [(0, 0.2, 0.4, 0.2, 0.4)])
    dm.import_files(empty_dataset, tmp_path, predictions, labels, options=options, gt_options=options)
    for field in ("predictions", "ground_truth"):
        assert np.allclose(get_values(empty_dataset, "bounding_box", field), [expected_box])


def test_error_for_amodal_boxes_names_option_that_imports_them(single_image_dataset, tmp_path):
    rows = [(0, 0.05 + 0.1 * n, cy, 0.08, h) for cy, h in ((0.15, 0.15), (0.55, 0.15), (0.95, 0.35)) for n in range(10)]
    directory = write_lines(tmp_path / "amodal", rows)
    with assert_raises_without_changes(
        single_image_dataset, "extend past the edges.*ground-truth `box_format='cxcywhn'`"
    ):
        dm.import_annotations(single_image_dataset, directory)
    assert dm.import_annotations(single_image_dataset, directory, box_format="cxcywhn").boxes == 30


@pytest.mark.parametrize(
    ("order", "has_labels"),
    [
        ("confidence cx cy w h", False),
        ("confidence cx cy w h", True),
        ("cy cx h w confidence", True),
        ("cy cx w h confidence", True),
        ("cx cy h w confidence", True),
    ],
)
def test_swapped_columns_raise_with_actual_order(single_image_dataset, tmp_path, order, has_labels):
    if has_labels:
        import_labels(single_image_dataset, tmp_path)
    records = [dict(zip(["cx", "cy", "w", "h", "confidence"], [*box, 0.9], strict=True)) for box in BOXES]
    directory = write_lines(tmp_path / "swapped", [(0, *map(record.get, order.split())) for record in records])
    with assert_raises_without_changes(single_image_dataset, f"if read as 'class {order}'"):
        dm.import_predictions(single_image_dataset, directory, classes=CLASSES)
