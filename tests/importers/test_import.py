"""Import of predictions and ground truth into a dataset."""

import json
from dataclasses import replace
from pathlib import PurePosixPath

import exporting as e
import fiftyone as fo
import numpy as np
import pytest
from helpers import KNOWN, edit_json, get_run_options, get_values, load_scenes, make_boxes, read_csv, read_json, run_cli
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.io.export import kept
from fiftyone_dualmem.storage import runs
from fiftyone_dualmem.storage.commit import Changes, commit_changes


def test_imported_boxes_are_valid_fiftyone_detections(dataset, scenes):
    record = read_json(scenes / "predictions.json")["annotations"][0]
    sample = dataset.first()
    box = sample.predictions.detections[0]
    assert [v * s for v, s in zip(box.bounding_box, [512, 384] * 2, strict=True)] == pytest.approx(record["bbox"])
    assert (box.source_id, box.confidence, box.tags) == (1, record["score"], [])
    box.tags.append("seen")
    sample.save()
    assert dataset.count_label_tags() == {"seen": 1}
    assert len(dataset.to_patches("predictions")) == len(get_values(dataset, "id"))


def test_results_list_uses_class_names_of_annotations(dataset, scenes, tmp_path):
    records = [{k: v for k, v in r.items() if k != "id"} for r in read_json(scenes / "predictions.json")["annotations"]]
    (tmp_path / "results.json").write_text(json.dumps(records))
    dm.import_predictions(dataset, tmp_path / "results.json", "listed")
    assert get_values(dataset, "source_id", "listed") == list(range(1, len(records) + 1))
    assert get_values(dataset, "bounding_box", "listed") == get_values(dataset, "bounding_box")
    expected = dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN)
    assert dm.tag_unknowns(dataset, "listed", known_classes=KNOWN, key="other").counts == expected.counts


def test_import_is_idempotent(fitted_dataset, scenes):
    initial_values = [sample.to_dict() for sample in fitted_dataset]
    assert [sample.to_dict() for sample in load_scenes(fitted_dataset, scenes)] == initial_values


def test_changed_box_requires_overwrite_and_other_scores_remain(fitted_dataset, writable_scenes):
    path, initial_values = writable_scenes / "predictions.json", get_values(fitted_dataset, "dualmem_score")
    edit_json(path, lambda content: content["annotations"][0].update(bbox=[1, 2, 3, 4]))
    with pytest.raises(dm.DualMemError, match=r"different boxes on 1 image \(scene-001.jpg\).*overwrite"):
        dm.import_predictions(fitted_dataset, path, "predictions")
    assert get_values(fitted_dataset, "bounding_box")[0][0] != 1 / 512
    dm.import_predictions(fitted_dataset, path, "predictions", overwrite=True)
    assert get_values(fitted_dataset, "bounding_box")[0][0] == 1 / 512
    assert get_values(fitted_dataset, "dualmem_score")[1:] == initial_values[1:]


def test_image_without_boxes_is_unlabeled_unless_keep_empty(empty_dataset, writable_scenes):
    path = writable_scenes / "annotations.json"
    edit_json(path, lambda c: c.update(annotations=[a for a in c["annotations"] if a["image_id"] != 1]))
    assert load_scenes(empty_dataset, writable_scenes).first().ground_truth is None
    dm.import_annotations(empty_dataset, path, keep_empty=True)
    assert empty_dataset.first().ground_truth.detections == []


def test_label_with_query_syntax_is_stored_literally(empty_dataset, writable_scenes):
    edit_json(writable_scenes / "annotations.json", lambda c: c["categories"][3].update(name="$filepath"))
    dm.tag_unknowns(load_scenes(empty_dataset, writable_scenes), "predictions", known_classes=KNOWN)
    assert "$filepath" in get_values(empty_dataset, "dualmem_match_label")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, "entry 3: 'bbox' must be 4 finite numbers"),
        ({"score": "high"}, "entry 3: 'score' must be a finite number"),
        ({"image_id": None}, "entry 3: 'image_id' is missing"),
    ],
)
def test_invalid_entries_raise_with_first_index(dataset, writable_scenes, change, message):
    def update_records(content):
        for record in content["annotations"][2::2]:
            record.update(change)

    edit_json(writable_scenes / "predictions.json", update_records)
    with pytest.raises(dm.DualMemError, match=message):
        dm.import_predictions(dataset, writable_scenes / "predictions.json", "other")
    assert not dataset.has_sample_field("other")


def test_missing_image_is_not_matched_by_file_name(empty_dataset, writable_scenes):
    def rename_images(content):
        content["images"][0]["file_name"], content["images"][1]["file_name"] = (
            "images/scene-001.jpg",
            "train/scene-001.jpg",
        )

    edit_json(writable_scenes / "predictions.json", rename_images)
    dm.import_images(empty_dataset, writable_scenes / "images")
    assert dm.import_predictions(empty_dataset, writable_scenes / "predictions.json").unmatched == [
        "train/scene-001.jpg"
    ]


def test_video_dataset_raises(empty_dataset, scenes):
    empty_dataset.add_sample(fo.Sample("clip.mp4"))
    with pytest.raises(dm.DualMemError, match="video dataset"):
        dm.import_predictions(empty_dataset, scenes / "predictions.json", "predictions")


@pytest.mark.parametrize(("has_ids", "message"), [(True, "coincidental match"), (False, "numbered by position")])
def test_embeddings_of_other_predictions_raise(dataset, writable_scenes, has_ids, message):
    path, embeddings_path = writable_scenes / "predictions.json", writable_scenes / "vectors.npz"
    records = read_json(path)["annotations"][::-1][: None if has_ids else 200]
    records = [record | {"id": n if has_ids else None} for n, record in enumerate(records, 1)]
    edit_json(path, lambda content: content.update(annotations=records))
    with pytest.raises(dm.DualMemError, match=message):
        dm.import_predictions(dataset, path, "other", detector_features=embeddings_path)
    dm.import_predictions(dataset, path, "other")
    with pytest.raises(dm.DualMemError, match=message):
        dm.compute_embeddings(dataset, "other", embeddings=embeddings_path)


def test_embeddings_may_cover_extra_images(dataset, writable_scenes):
    path = writable_scenes / "predictions.json"
    edit_json(path, lambda content: content.update(annotations=content["annotations"][:200]))
    assert dm.import_predictions(dataset, path, "other", detector_features=writable_scenes / "vectors.npz").vectors


def test_numeric_known_labels_have_no_map(dataset):
    id_by_name = {name: str(n) for n, name in enumerate([*KNOWN, "unknown"])}
    dataset.map_labels("predictions", id_by_name).save()
    dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN, unknown_label="3")
    result = dm.evaluate_open_world(dataset, "predictions")
    assert result.raw["known_map"] is None and "`classes`" in result.summary


def test_export_uses_class_order_and_spelling_of_split(fitted_dataset, tmp_path):
    fitted_dataset.map_labels("predictions", {"house": "couch"}).save()
    for name in ("predictions", "ground_truth"):
        field = fitted_dataset.get_field(name)
        field.info = {}
        field.save()
    commit_changes(fitted_dataset, Changes(run=replace(runs.read_run(fitted_dataset, "dualmem"), split="m-owodb/t1")))
    assert (
        "1 to 20 in the order of m-owodb/t1"
        in dm.export_kept(fitted_dataset, "predictions", tmp_path / "r.json").summary
    )
    ids = {record["category_name"]: record["category_id"] for record in read_json(tmp_path / "r.json")}
    assert (ids["car"], ids["couch"], ids["unknown"]) == (7, 18, 81)
    dm.export_kept(fitted_dataset, "predictions", tmp_path)
    assert (tmp_path / "sofa.txt").read_text() and not (tmp_path / "couch.txt").exists()


def test_yolo_export_imports_with_splits_and_negatives(empty_dataset, tmp_path):
    line = "0 0.125 0.4 0.15 0.4"
    texts = {"data.yaml": "names: [cat]", "train/labels/1.txt": line, "valid/labels/1.txt": line}
    e.save(tmp_path, texts | dict.fromkeys(["train/images/1.png", "train/images/2.png", "valid/images/1.png"]))
    dm.import_files(empty_dataset, tmp_path, None, tmp_path, keep_empty=True)
    assert empty_dataset.values("tags") == [["train"], ["train"], ["valid"]]
    assert empty_dataset.values("ground_truth.detections.label") == [["cat"], [], ["cat"]]
    empty_dataset.untag_samples("train")
    dm.import_files(empty_dataset, tmp_path, None, tmp_path, keep_empty=True)
    assert empty_dataset.count_sample_tags() == {"valid": 1}


def test_string_image_ids_distinguish_equal_file_names(empty_dataset, tmp_path):
    photos = [e.Photo(PurePosixPath(f"cam{n}/1.png"), f"k{n}", [("cat", 10, 20, 30, 40)]) for n in (0, 1)]
    results = [{"image_id": "k1", "category_id": 81, "bbox": box, "score": 0.5} for box in ([], [1, 2, 30, 40])]
    e.save(tmp_path, {"l.json": e.coco(photos), "p.json": results, "cam0/1.png": None, "cam1/1.png": None})
    dm.import_files(empty_dataset, tmp_path, None, tmp_path / "l.json")
    imported = dm.import_predictions(empty_dataset, tmp_path / "p.json")
    assert empty_dataset.values("predictions.detections.source_id") == [[], [2]]
    filter_results = make_boxes(
        [[1, 2, 31, 42]], id=imported.label_ids, tag=[""], score=[0], verdict=[""], object=[0.5]
    )
    classes = kept.ClassIds([{}], None, [], "unknown")
    kept.write_decisions(tmp_path, imported.matched, imported.label_ids, filter_results, np.full(2, None), classes)
    assert read_csv(tmp_path / "boxes.csv")[0]["image"] == "cam1/1.png"
    assert read_json(tmp_path / "kept.json") == [results[1] | {"id": 2}]


def test_swapped_labels_and_predictions_raise(empty_dataset, tmp_path):
    photos = [e.Photo(PurePosixPath("a.png"), 1, [("cat", 10, 20, 30, 40)])]
    e.save(tmp_path, {"l.json": e.coco(photos), "p.json": e.coco(photos, score=0.5), "a.png": None})
    with pytest.raises(dm.DualMemError, match="predictions are swapped"):
        dm.import_files(empty_dataset, tmp_path, tmp_path / "l.json", tmp_path / "p.json")


@pytest.mark.parametrize("format", ["MPO", "PNG", "WEBP"])
def test_exif_orientation_applies_to_fiftyone_metadata(empty_dataset, tmp_path, format):
    path, exif = tmp_path / f"a.{format.lower().replace('mpo', 'jpg')}", Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (200, 100))
    image.save(path, format, exif=exif, **({"save_all": True, "append_images": [image]} if format == "MPO" else {}))
    empty_dataset.add_sample(fo.Sample(str(path)))
    empty_dataset.compute_metadata(num_workers=1, progress=False)
    dm.import_predictions(empty_dataset, {"a": [[10, 20, 60, 120, 0.5, 81]]}, frame="upright")
    assert get_values(empty_dataset, "bounding_box") == [pytest.approx([0.1, 0.1, 0.5, 0.5])]


@pytest.mark.parametrize("flags", [{"iscrowd": "0"}, {"iscrowd": 1, "attributes": {"occluded": False}}, {"iscrowd": 1}])
def test_masks_imported_by_fiftyone_are_not_crowds(dataset, scenes, tmp_path, flags):
    content = read_json(scenes / "annotations.json")
    content["annotations"] = [record | flags for record in content["annotations"]]
    fiftyone_dataset = fo.Dataset.from_dir(
        dataset_type=fo.types.COCODetectionDataset,
        data_path=str(scenes / "images"),
        labels_path=str(e.save(tmp_path, {"l.json": content}) / "l.json"),
        label_types="detections",
        label_field="ground_truth",
        max_samples=8,
        progress=False,
    )
    dm.import_predictions(fiftyone_dataset, scenes / "predictions.json")
    tag_counts = [
        dm.tag_unknowns(samples, "predictions", known_classes=KNOWN).counts
        for samples in (fiftyone_dataset, dataset[:8])
    ]
    fiftyone_dataset.delete()
    assert tag_counts[0] == tag_counts[1]


def test_known_classes_are_read_from_file(scenes, tmp_path):
    options = get_run_options(scenes, known_classes=tmp_path / "known.txt", out=tmp_path / "out", embeddings=None)
    assert "Cannot read" in run_cli("evaluate", **options)
    (tmp_path / "known.txt").write_text("car\nhuose\nunknown\n")
    assert "'huose' matches no label" in run_cli("evaluate", **options)
