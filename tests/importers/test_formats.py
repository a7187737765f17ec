"""Import of every format into a dataset, and export from it."""

import fiftyone as fo
import fiftyone.operators as foo
import numpy as np
import pytest
import rewriting
from helpers import KNOWN, edit_json, get_run_options, get_values, read_csv, read_json, run_cli
from pycocotools.coco import COCO

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.classes import COCO_IDS, SPLITS, normalize_class_name
from fiftyone_dualmem.io.ingest.alignment import ImportOptions
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC
from fiftyone_dualmem.plugin import NAME

BY_COCO_ID = {name: int(key) for key, name in COCO_IDS.items()}
WRITERS = {
    "voc": rewriting.write_voc_detections,
    "csv": rewriting.write_csv,
    "train.json": rewriting.write_train_json,
    "undetr": lambda coco, directory: rewriting.write_yolo(coco, directory, rewriting.make_id_lookup("voc", 1, 81)),
    "yolo": lambda coco, directory: rewriting.write_yolo(coco, directory, rewriting.make_id_lookup("voc", 0, 20)),
    "unsniffer": lambda coco, directory: rewriting.write_results(
        coco, directory, rewriting.make_id_lookup("uod", 1, 81), complete=True
    ),
    "indices": lambda coco, directory: rewriting.write_results(coco, directory, rewriting.make_id_lookup("voc", 0, 80)),
    "coco ids": lambda coco, directory: rewriting.write_results(coco, directory, lambda name: BY_COCO_ID.get(name, 81)),
    "arrays": lambda coco, _: rewriting.to_arrays(coco, rewriting.make_id_lookup("voc", 0, 80)),
}


def list_sorted_boxes(dataset, field):
    """Return each image's labels and boxes, sorted so that the file's order has no effect."""
    columns = dataset.values([f"{field}.detections.{name}" for name in ("label", "bounding_box")])
    return [
        sorted(
            (normalize_class_name(label), *np.round(box, 4))
            for label, box in zip(labels or [], bounding_boxes or [], strict=True)
        )
        for labels, bounding_boxes in zip(*columns, strict=True)
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_tags_match_in_every_format(sample, empty_dataset, tmp_path, name):
    content = read_json(sample / "predictions.json")
    content["images"] = content["images"][:100]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] in image_ids]
    empty_dataset.add_samples(fo.Sample(str(sample / "images" / image["file_name"])) for image in content["images"])
    path, options = WRITERS[name](content, tmp_path), ImportOptions(known_classes=SPLITS["m-owodb/t1"])
    dm.import_files(empty_dataset, None, path, sample / "instances.json", options=options)
    dm.tag_unknowns(empty_dataset, "predictions", known_classes="m-owodb/t1")

    expected = {int(row["id"]): row["tag"] for row in read_csv(sample / "expected-tags.csv")}
    order = sorted(
        zip(content["annotations"], rewriting.list_boxes(content), strict=True),
        key=lambda pair: pair[1][0]["file_name"],
    )
    labels = sorted(map(normalize_class_name, get_values(empty_dataset, "label")))
    assert labels == sorted(normalize_class_name(row[1]) for _, row in order)
    tags = [tag for tag in get_values(empty_dataset.sort_by("filepath"), "dualmem_tag") if tag]
    is_equal = [
        a == b for a, b in zip(tags, (expected[box["id"]] for box, row in order if row[1] == "unknown"), strict=True)
    ]
    assert np.mean(is_equal) >= (0.99 if name == "voc" else 0.999)


def test_undetr_output_imports_without_options(sample, capsys):
    directory = sample.parent / "undetr-output"
    assert run_cli("import", images=sample / "images", predictions=directory, dataset="undetr") is None
    dataset, output = fo.load_dataset("undetr"), capsys.readouterr().out
    assert get_values(dataset, "label") == ["unknown"] * 71 and "71 boxes on 24 images" in output
    assert all(f.name in output for f in directory.iterdir() if not (sample / "images" / f"{f.stem}.jpg").exists())
    for image in dataset.exists("predictions"):
        lines = np.loadtxt(directory / image.filename.replace(".jpg", ".txt"), ndmin=2)
        imported_boxes = np.array([box.bounding_box for box in image.predictions.detections])
        assert imported_boxes == pytest.approx(np.hstack([lines[:, 1:3] - lines[:, 3:5] / 2, lines[:, 3:5]]))
    dataset.delete()


def test_voc_and_yolo_ground_truth_match_coco(dataset, scenes, tmp_path):
    content = read_json(scenes / "annotations.json")
    names = [category["name"] for category in content["categories"]]
    directory = rewriting.save(
        rewriting.write_yolo(content, tmp_path, rewriting.make_id_lookup(names, 0, None)),
        {"classes.txt": "\n".join(names)},
    )
    dm.import_annotations(dataset, directory, "yolo")
    assert np.allclose(
        get_values(dataset, "bounding_box", "yolo"), get_values(dataset, "bounding_box", "ground_truth"), atol=1e-5
    )
    assert get_values(dataset, "label", "yolo") == get_values(dataset, "label", "ground_truth")

    rewriting.write_voc_xml(content, tmp_path)
    image_list = (
        rewriting.save(tmp_path / "ImageSets/Main", {"test.txt": "scene-001\nscene-002\nscene-001\n"}) / "test.txt"
    )
    dm.import_annotations(dataset, image_list, "voc")
    assert list_sorted_boxes(dataset, "voc") == list_sorted_boxes(dataset, "ground_truth")[:2] + [[]] * 70
    assert [set(get_values(dataset[n : n + 1], "times_listed", "voc")) for n in (0, 1)] == [{2}, {1}]
    assert get_values(dataset, "difficult", "voc")[:2] == [1, 0]


@pytest.mark.parametrize("name", ["kept.json", "voc"])
def test_export_import_round_trip(fitted_dataset, scenes, tmp_path, name):
    dm.export_kept(fitted_dataset, "predictions", tmp_path / name)
    is_kept = fo.ViewField("dualmem_suppressed") != True  # noqa: E712
    kept_boxes = fitted_dataset.filter_labels("predictions", is_kept, only_matches=False)
    new_dataset = fo.Dataset()
    dm.import_files(new_dataset, scenes / "images", tmp_path / name, None)
    assert (
        list_sorted_boxes(new_dataset, "predictions")
        == list_sorted_boxes(kept_boxes, "predictions")
        != list_sorted_boxes(fitted_dataset, "predictions")
    )
    assert sorted(get_values(new_dataset, "confidence")) == sorted(get_values(kept_boxes, "confidence"))
    if name == "kept.json":
        assert len(COCO(scenes / "annotations.json").loadRes(read_json(tmp_path / name)).anns) == len(
            get_values(kept_boxes, "id")
        )
    new_dataset.delete()


def test_operators_apply_export_and_import_options(fitted_dataset, tmp_path, plugin):
    output = foo.get_operator(f"{NAME}/export_kept")(fitted_dataset, folder=str(tmp_path), format="voc")
    options = {"predictions": str(tmp_path / "voc"), "pred_field": "again", "format": "voc", "box_format": "xyxy"}
    foo.get_operator(f"{NAME}/import_predictions")(fitted_dataset, **options)
    assert output["summary"].startswith(f"Exported {len(get_values(fitted_dataset, 'id', 'again')):,} boxes")


def test_outputs_of_yolo_run_are_importable(dataset, scenes, tmp_path):
    directory, out = (
        rewriting.write_yolo(read_json(scenes / "predictions.json"), tmp_path, rewriting.make_id_lookup(KNOWN, 0, 80)),
        tmp_path / "out",
    )
    assert (
        run_cli("run", "--export", "coco", "--export", "voc", **get_run_options(scenes, predictions=directory, out=out))
        is None
    )
    suppressed_ids = {int(row["id"]) for row in read_csv(out / "boxes.csv") if row["suppressed"] == "true"}
    kept_ids = [n for n in get_values(dataset, "source_id") if n not in suppressed_ids]
    for n, name in enumerate(("kept.json", "results.json", "voc")):
        assert dm.import_predictions(dataset, out / name, f"again{n}").boxes == len(kept_ids)
        assert set(get_values(dataset, "label", f"again{n}")) == {*KNOWN, "unknown"}
    assert suppressed_ids and get_values(dataset, "source_id", "again0") == kept_ids
    assert dm.import_predictions(dataset, out / "boxes.csv", "table").boxes == get_values(dataset, "label").count(
        "unknown"
    )


def test_objectness_and_detector_embeddings_are_imported(dataset, scenes):
    detections = {"boxes": [[1, 2, 30, 40]] * 2, "scores": [0.5, 0.6], "objectness": [0.25, np.nan], "query": np.eye(2)}
    assert dm.import_predictions(dataset[:1], [detections], "mine").vectors == 2
    assert get_values(dataset, "objectness", "mine") == [0.25, None]
    assert isinstance(dataset.get_field("mine.detections.objectness"), fo.FloatField)
    dm.import_predictions(dataset, scenes / "predictions.json", detector_features=scenes / "vectors.npz")
    has_embedding = [embedding is not None for embedding in get_values(dataset, DETECTOR_QUERY_CRITIC.name)]
    assert has_embedding == [label == "unknown" for label in get_values(dataset, "label")]


def test_failed_import_writes_nothing(empty_dataset, writable_scenes):
    files = [writable_scenes / name for name in ("images", "predictions.json", "annotations.json")]
    with pytest.raises(dm.DualMemError, match="Cannot read"):
        dm.import_files(empty_dataset, *files, options=ImportOptions(detector_features="nowhere.npz"))
    assert not len(empty_dataset) and not empty_dataset.has_sample_field("ground_truth")
    dm.import_files(empty_dataset, *files[:2], None)
    edit_json(files[1], lambda content: content["annotations"][0].update(bbox=[1, 2, 3, 4]))
    with pytest.raises(dm.DualMemError, match="overwrite"):
        dm.import_files(empty_dataset, *files)
    assert not empty_dataset.has_sample_field("ground_truth")
