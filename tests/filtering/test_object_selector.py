"""Selection of one box for each object, with its probability."""

import numpy as np
import pytest
from helpers import KNOWN, get_run_options, get_values, make_boxes, read_json, run_cli
from sklearn.metrics import average_precision_score

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.evaluation.metrics.objects import measure_objects
from fiftyone_dualmem.filtering.object_selector import apply_soft_nms

PRED_FIELD = "predictions"


def test_soft_nms_matches_sequential_reference():
    rng = np.random.default_rng(0)
    corner, image, initial_values = rng.random((300, 2)) * 30, rng.integers(0, 9, 300), rng.random(300)
    xyxy = np.hstack([corner, corner + rng.uniform(20, 40, (300, 2))])
    expected, remaining = initial_values.copy(), set(range(300))
    while remaining:
        remaining.remove(best_row := max(remaining, key=expected.__getitem__))
        for row in remaining:
            iou = compute_iou(xyxy[row], xyxy[best_row]) * (image[row] == image[best_row]) * (expected[best_row] > 0)
            expected[row] *= 0 if iou >= 0.6 else min(1, 1 - (iou - 0.1) / 0.7)
    assert apply_soft_nms(make_boxes(xyxy, image=image, images=9), initial_values) == pytest.approx(expected)


def test_duplicates_and_missed_objects_lower_metrics():
    match, scores = np.array([0, 1, 1, -1, 2]), np.array([0.9, 0.8, 0.7, 0.6, 0.5])
    metrics = measure_objects(match, np.array([True] * 4 + [False]), scores, images=2)
    assert (metrics.objects, metrics.lost, metrics.needless) == (3, pytest.approx(1 / 3), 1)
    assert metrics.ap == pytest.approx(average_precision_score([1, 1, 0, 0], scores[:4]) * 2 / 3)


def test_export_inference_and_saved_view_agree(scenes, tmp_path):
    output_directory = tmp_path / "out"
    assert run_cli("run", **get_run_options(scenes, out=output_directory, dataset="objects", alpha=0.2)) is None
    import fiftyone as fo

    predictions, exported = read_json(scenes / "predictions.json"), read_json(output_directory / "objects.json")
    unknown_id = next(category["id"] for category in predictions["categories"] if category["name"] == "unknown")
    probabilities = {box["id"]: box["score"] for box in exported["annotations"] if box["category_id"] == unknown_id}
    known = [box for box in predictions["annotations"] if box["category_id"] != unknown_id]
    assert [box for box in exported["annotations"] if box["id"] not in probabilities] == known
    view = fo.load_dataset("objects").load_saved_view("dualmem: objects")
    assert dict(zip(get_values(view, "source_id"), get_values(view, "dualmem_object"), strict=True)) == probabilities
    assert "pos" in get_values(view, "dualmem_tag") and get_values(view, "dualmem_tag").count("known") <= 1
    fo.delete_dataset("objects")

    fitted_filter, archive = dm.load_filter(output_directory / "filter.safetensors"), np.load(scenes / "vectors.npz")
    embeddings = dict(zip(archive["ids"].tolist(), archive["vectors"], strict=True))
    for image in predictions["images"][:12]:
        boxes = [box for box in predictions["annotations"] if box["image_id"] == image["id"]]
        xyxy = to_xyxy(np.array([box["bbox"] for box in boxes]))
        rows, served_probabilities = fitted_filter.objects(
            scenes / "images" / image["file_name"],
            xyxy,
            [box["score"] for box in boxes],
            [box["id"] in embeddings for box in boxes],
            [embeddings.get(box["id"], np.zeros(16)) for box in boxes],
        )
        expected = {box["id"]: probabilities[box["id"]] for box in boxes if box["id"] in probabilities}
        assert {
            boxes[row]["id"]: probability for row, probability in zip(rows, served_probabilities, strict=True)
        } == pytest.approx(expected, abs=0.02)
        assert (np.triu(compute_iou(xyxy[rows, None], xyxy[rows]), 1) < 0.6).all()
    report = read_json(output_directory / "report.json")["objects"]
    assert report["objects"]["lost"] <= 0.25 and report["objects"]["needless"] < report["kept"]["needless"]


def test_object_selection_follows_budget_and_reports_no_guarantee(fitted_dataset, scenes):
    def count_objects():
        return sum(map(bool, get_values(fitted_dataset, "dualmem_object")))

    before = count_objects()
    assert "40% of the novel objects" in dm.change_budget(fitted_dataset, 0.4).filter.object_promise
    assert 0 < count_objects() < before
    report = dm.run(
        fitted_dataset, PRED_FIELD, known_classes=KNOWN, top_k=2, embeddings=scenes / "vectors.npz", alpha=0.2
    )
    assert "cannot be guaranteed" in report.filter.object_promise and count_objects()
