"""A repeated import neither deletes manual work nor mixes two detectors' boxes."""

import json

import fiftyone as fo
import pytest
from helpers import (
    KNOWN,
    assert_raises_without_changes,
    edit_box,
    edit_json,
    get_values,
    map_by_label_id,
    read_json,
    snapshot_dataset,
)

import fiftyone_dualmem as dm

P = "predictions"


def write_other_predictions(directory, images=range(1, 73)):
    """Write shifted predictions as a results list, a format that omits images without boxes."""
    records = [r for r in read_json(directory / "predictions.json")["annotations"] if r["image_id"] in images]
    shifted_records = [
        r | {"id": r["id"] + 10_000, "bbox": [r["bbox"][0] * 0.5 + 0.01, *r["bbox"][1:]], "score": 0.5} for r in records
    ]
    (directory / "other.json").write_text(json.dumps(shifted_records))
    return directory / "other.json"


def test_overwrite_affects_only_listed_images(dataset, tmp_path):
    other_ids = get_values(dataset[1:], "id")
    (tmp_path / "one.csv").write_text("image,x,y,w,h,confidence\nscene-001.jpg,1,2,30,40,0.5\n")
    result = dm.import_predictions(dataset, tmp_path / "one.csv", overwrite=True)
    assert len(get_values(dataset[:1], "id")) == 1 and get_values(dataset[1:], "id") == other_ids
    assert "71 images that the file does not list" in repr(result)


def test_new_detector_clears_images_without_detections(dataset, writable_scenes):
    dm.import_predictions(dataset, write_other_predictions(writable_scenes, range(2, 73)), overwrite=True)
    assert get_values(dataset[:1], "id") == [] and min(get_values(dataset, "source_id")) > 10_000


def test_superseded_boxes_are_retained_and_excluded_from_metrics(dataset, writable_scenes, tmp_path):
    dm.tag_unknowns(dataset, P, known_classes=KNOWN)
    novel_ids = [key for key, tag in map_by_label_id(dataset, "dualmem_tag").items() if tag == "pos"][:30]
    dm.Review(dataset, P).judge(novel_ids, "novel", "owl")
    with assert_raises_without_changes(dataset, "overwrite"):
        dm.import_predictions(dataset, write_other_predictions(writable_scenes))
    dm.import_predictions(dataset, writable_scenes / "other.json", overwrite=True)
    dm.import_predictions(dataset, writable_scenes / "other.json", "fresh")
    dm.tag_unknowns(dataset, "fresh", known_classes=KNOWN, key="fresh")
    mixed, fresh = dm.evaluate_filter(dataset, P), dm.evaluate_filter(dataset, "fresh", key="fresh")
    assert (mixed.tags, mixed.raw, mixed.open_world.raw) == (fresh.tags, fresh.raw, fresh.open_world.raw)
    assert get_values(dataset, "review_class").count("owl") == 30
    assert {map_by_label_id(dataset, "dualmem_tag")[key] for key in novel_ids} == {None}

    dm.import_predictions(dataset, writable_scenes / "predictions.json", overwrite=True)
    assert dm.tag_unknowns(dataset, P, known_classes=KNOWN).counts["pos"] > 30 and not any(
        get_values(dataset, "import_superseded")
    )
    assert len(get_values(dataset, "id")) == len(read_json(writable_scenes / "predictions.json")["annotations"])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("field", "input_name"), [("ground_truth", "annotations"), (P, "predictions")])
def test_reimport_preserves_manual_edits(dataset, scenes, field, input_name, overwrite):
    ids = get_values(dataset, "id", field)
    dataset.delete_labels(ids=ids[:1], fields=field)
    edit_box(dataset, ids[1], field, label="yak")
    edit_box(dataset, ids[2], field, bounding_box=[0.9, 0.9, 0.05, 0.05])
    edit_box(dataset, ids[20], field, iscrowd=1)
    sample = dataset.last()
    sample[field].detections.append(fo.Detection(label="car", bounding_box=[0, 0, 0.1, 0.1]))
    sample.save()
    before = snapshot_dataset(dataset)
    result = getattr(dm, f"import_{input_name}")(dataset, scenes / f"{input_name}.json", overwrite=overwrite)
    assert snapshot_dataset(dataset) == before and "4 boxes edited or deleted" in repr(result)


def test_deletion_persists_after_new_labels_and_new_ids(dataset, writable_scenes):
    path = writable_scenes / "annotations.json"
    dataset.delete_labels(ids=get_values(dataset, "id", "ground_truth")[:1], fields="ground_truth")
    copies = [sample.copy() for sample in dataset]
    dataset.clear()
    dataset.add_samples(copies)
    edit_json(path, lambda c: c["annotations"].append(c["annotations"][0] | {"id": 9999, "bbox": [1, 1, 9, 9]}))
    dm.import_annotations(dataset, path)
    assert {1, 9999} & set(get_values(dataset, "source_id", "ground_truth")) == {9999}


def test_overwrite_retains_boxes_with_user_attributes(dataset, writable_scenes):
    ids = get_values(dataset, "id")
    edit_box(dataset, ids[0], tags=["odd"])
    edit_box(dataset, ids[30], note="mine")
    dataset.evaluate_detections(P, eval_key="eval")
    dm.import_predictions(dataset, write_other_predictions(writable_scenes), overwrite=True)
    assert set(ids) & set(get_values(dataset, "id")) == {ids[0], ids[30]}


def test_equivalent_directory_paths_add_no_images(dataset, scenes, tmp_path):
    (tmp_path / "link").symlink_to(scenes / "images")
    for directory in (scenes / "images" / ".." / "images", tmp_path / "link"):
        assert dm.import_images(dataset, directory) == 0


@pytest.mark.parametrize("field", ["prob.v2", "$x", "", "tags", "save"])
def test_invalid_field_name_raises_before_writing(empty_dataset, scenes, field):
    with assert_raises_without_changes(empty_dataset, "name"):
        dm.import_files(empty_dataset, scenes / "images", scenes / "predictions.json", pred_field=field)
