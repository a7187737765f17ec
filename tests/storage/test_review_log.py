"""Review data survives every view's `save()`, a clone, an export and deleted samples. The decisions are scripted."""

import shutil
from dataclasses import replace
from pathlib import Path

import fiftyone as fo
import pytest
from bson import ObjectId
from fiftyone import ViewField as F
from fiftyone.core.odm import get_db_conn
from helpers import KNOWN, assert_raises_without_changes, edit_box, get_values, map_by_label_id, snapshot_dataset
from released import load_v2_dataset

import fiftyone_dualmem as dm
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.review.api.queue import replace_queue
from fiftyone_dualmem.review.api.state import COMPLETE
from fiftyone_dualmem.storage.boxes import find_images_with_attribute
from fiftyone_dualmem.storage.commit.saved_views import save_discovery_view
from fiftyone_dualmem.storage.runs import find_run
from fiftyone_dualmem.training_data.api.pseudo_labels import select_unreviewed_detections

P = "predictions"


def get_reviewed_boxes(dataset, field=P):
    """Return the stored documents of the boxes with a verdict, by id."""
    boxes = dataset.values(f"{field}.detections", unwind=True, _raw=True)
    return {str(box["_id"]): box for box in boxes if box and box.get("review_verdict")}


def delete_reviewed_boxes(dataset, field=P):
    dataset.filter_labels(field, ~F("review_verdict").exists(), only_matches=False).save()
    assert not get_reviewed_boxes(dataset, field)


def count_decisions(dataset):
    status = dm.ReviewDesk(dataset, "script", "tab").status()
    return sum(row["count"] for row in (*status["classes"], *status["others"]))


def save_without_background(dataset):
    save_discovery_view(dataset, find_run(dataset, "dualmem"))
    dataset.load_saved_view("dualmem: without background").save()


def save_images_to_finish(dataset):
    dm.images_to_finish(dataset, P, save=True)
    dataset.load_saved_view("dualmem: images to finish").save()


def keep_one_patch(dataset):
    dataset.filter_labels(P, F("review_verdict").exists()).to_patches(P).limit(1).keep()


@pytest.fixture
def reviewed(in_review):
    """12 accepted boxes, 4 rejected ones, a drawn one, and a confirmed image."""
    review = dm.Review(in_review, P, reviewer="script")
    review.judge([box["_id"] for box in review.list_queued_boxes() if review.is_waiting(box)][:4], "background")
    review.draw(in_review.last().id, [0.9, 0.9, 0.05, 0.05], "owl")
    dm.confirm_images(in_review[-1:], P, reviewer="script")
    return in_review


@pytest.mark.parametrize(
    "lose_review_data",
    [
        save_without_background,
        save_images_to_finish,
        keep_one_patch,
        lambda dataset: dataset.select_fields("ground_truth").save(),
        lambda dataset: dataset.exclude_fields(f"{P}.detections.review_verdict").save(),
    ],
)
def test_lost_review_data_is_read_and_restored(reviewed, lose_review_data):
    expected = get_reviewed_boxes(reviewed)
    image_status = reviewed.values([f"{P}.finished_by", f"{P}.finished_at", f"{P}.confirmed_at"])
    original = reviewed.clone()
    lose_review_data(reviewed)
    assert len(get_reviewed_boxes(reviewed)) < len(expected) == 17

    before = snapshot_dataset(reviewed)
    assert count_decisions(reviewed) == 17
    assert set(dm.images_to_finish(reviewed, P).values("id")) == set(dm.images_to_finish(original, P).values("id"))
    assert snapshot_dataset(reviewed) == before

    assert dm.promote(reviewed, P).new_classes == dm.promote(original, P).new_classes
    assert get_reviewed_boxes(reviewed).keys() == expected.keys()
    for box_id, box in get_reviewed_boxes(reviewed).items():
        assert {name: value for name, value in box.items() if value is not None} == {
            name: value for name, value in expected[box_id].items() if value is not None
        }
    assert reviewed.values([f"{P}.finished_by", f"{P}.finished_at", f"{P}.confirmed_at"]) == image_status
    original.delete()


def test_deleted_reviewed_boxes_train_ranker(reviewed):
    original = reviewed.clone()
    delete_reviewed_boxes(reviewed)
    queues = [dm.build_queue(dataset, P, size=10, suggest_names=False) for dataset in (reviewed, original)]
    assert get_values(reviewed, "id") == get_values(original, "id")
    assert queues[0].values(["id", f"{P}.dualmem_chance"]) == queues[1].values(["id", f"{P}.dualmem_chance"])
    original.delete()


def test_find_images_with_attribute_includes_boxes_only_in_log(fitted_dataset):
    sample = fitted_dataset.last()
    marked_ids = [box.id for box in sample[P].detections if box.get_attribute_value("dualmem_score", None) is not None]
    dm.Review(fitted_dataset, P).judge(marked_ids, "background")
    expected = find_images_with_attribute(fitted_dataset, P, "dualmem_score")
    assert ObjectId(sample.id) in expected

    delete_reviewed_boxes(fitted_dataset)
    assert not any(get_values(fitted_dataset[-1:], "dualmem_score"))
    assert sorted(find_images_with_attribute(fitted_dataset, P, "dualmem_score")) == sorted(expected)
    assert find_images_with_attribute(fitted_dataset, P, "absent_attribute") == []


def test_saving_images_to_finish_keeps_unreviewed_boxes(reviewed):
    expected = set(get_values(reviewed, "id")) - get_reviewed_boxes(reviewed).keys()
    save_images_to_finish(reviewed)
    assert expected <= set(get_values(reviewed, "id"))


def test_saved_views_that_hide_unreviewed_boxes_cannot_be_saved(reviewed):
    name = "dualmem: kept"
    description = reviewed.get_saved_view_info(name)["description"]
    unguarded = reviewed.filter_labels(P, F("dualmem_suppressed") != True)  # noqa: E712
    reviewed.save_view(name, unguarded, description=description, overwrite=True)  # as earlier releases saved it
    dm.apply_filter(reviewed, P)
    before = snapshot_dataset(reviewed)
    assert len(reviewed.list_saved_views()) == 5
    for name in reviewed.list_saved_views():
        with pytest.raises(ValueError, match="read-only"):
            reviewed.load_saved_view(name).save()
    assert snapshot_dataset(reviewed) == before


def copy_by_export(dataset, directory):
    dataset.export(str(directory), fo.types.FiftyOneDataset, export_media=False)
    return fo.Dataset.from_dir(str(directory), fo.types.FiftyOneDataset)


@pytest.mark.parametrize("copy_dataset", [lambda dataset, _: dataset.clone(), copy_by_export])
def test_log_survives_dataset_copy(reviewed, copy_dataset, tmp_path):
    expected = get_reviewed_boxes(reviewed)
    delete_reviewed_boxes(reviewed)
    copy = copy_dataset(reviewed, tmp_path)
    assert count_decisions(copy) == 17
    assert dm.Review(copy, P, reviewer="script").undo() == 1
    assert len(get_reviewed_boxes(copy)) == 16
    dm.apply_filter(reviewed, P)
    assert get_reviewed_boxes(reviewed).keys() == expected.keys()
    copy.delete()


def test_copied_samples_have_each_reviewed_box_once(reviewed, scenes):
    copy = fo.Dataset()
    copy.add_samples(sample.copy() for sample in reviewed)
    dm.run(copy, P, known_classes=KNOWN, calibration=copy[:54], embeddings=scenes / "vectors.npz")
    dm.Review(copy, P).draw(copy.last().id, [0, 0, 0.1, 0.1], "owl")
    expected = get_reviewed_boxes(copy)
    assert len(expected) == 18
    delete_reviewed_boxes(copy)
    dm.apply_filter(copy, P)
    assert get_reviewed_boxes(copy).keys() == expected.keys()
    copy.delete()


def load_first_release(directory):
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / "v1" / "dataset.zip", directory)
    return fo.Dataset.from_dir(str(directory), fo.types.FiftyOneDataset)


@pytest.mark.parametrize("fixture_name", ["v1", "filtering", "discovery"])
def test_old_logs_migrate_on_first_write(fixture_name, tmp_path):
    dataset = load_first_release(tmp_path) if fixture_name == "v1" else load_v2_dataset(fixture_name, tmp_path)
    run = dm.list_runs(dataset).runs[0]
    expected = get_reviewed_boxes(dataset, run.pred_field)
    dm.confirm_images(dataset[:1], run.pred_field, key=run.key)
    delete_reviewed_boxes(dataset, run.pred_field)
    dm.reopen_images(dataset[:1], run.pred_field, key=run.key)
    restored = get_reviewed_boxes(dataset, run.pred_field)
    assert expected and restored.keys() == expected.keys()
    for name in ("bounding_box", "review_class", "review_log"):
        assert all(restored[box_id].get(name) == box.get(name) for box_id, box in expected.items())
    dataset.delete()


def test_discovery_decisions_survive_view_saves(tmp_path):
    dataset = load_v2_dataset("discovery", tmp_path)
    run = dm.list_runs(dataset).runs[0]
    expected = get_reviewed_boxes(dataset, run.pred_field)
    box_ids = get_values(dataset, "id", run.pred_field)
    dm.images_to_finish(dataset, run.pred_field, save=True, key=run.key)
    for name in dataset.list_saved_views():
        dataset.load_saved_view(name).save()
    assert len(get_reviewed_boxes(dataset, run.pred_field)) < len(expected)
    dm.promote(dataset, run.pred_field, key=run.key)
    assert get_reviewed_boxes(dataset, run.pred_field).keys() == expected.keys()
    assert get_values(dataset, "id", run.pred_field) == box_ids
    dataset.delete()


def test_undo_and_new_decision_apply_to_deleted_box(reviewed):
    kite_id = next(key for key, name in map_by_label_id(reviewed, "review_class").items() if name == "kite")
    review = dm.Review(reviewed, P, reviewer="script")
    delete_reviewed_boxes(reviewed)
    assert review.undo() == 1
    delete_reviewed_boxes(reviewed)
    assert review.judge(kite_id, "background") == 1
    assert dm.promote(reviewed, P).new_classes == {"kite": 7, "yak": 4}
    assert len(get_reviewed_boxes(reviewed)) == 16 and "owl" not in get_values(reviewed, "review_class")


def test_restored_box_reflects_edits_and_run_deletion(reviewed):
    box_id = min(get_reviewed_boxes(reviewed))
    edit_box(reviewed, box_id, bounding_box=[0.1, 0.1, 0.2, 0.2], note="mine")
    dm.delete_run(reviewed, "dualmem")
    reviewed.rename_sample_field(P, "renamed")
    delete_reviewed_boxes(reviewed, "renamed")
    dm.reopen_images(reviewed[:1], "renamed")
    box = get_reviewed_boxes(reviewed, "renamed")[box_id]
    assert (box["bounding_box"], box["note"]) == ([0.1, 0.1, 0.2, 0.2], "mine") and "dualmem_score" not in box


def test_log_of_deleted_field_is_not_restored(reviewed, scenes):
    dm.delete_run(reviewed, "dualmem")
    reviewed.delete_sample_field(P)
    dm.import_predictions(reviewed, scenes / "predictions.json", P)
    dm.Review(reviewed, P).draw(reviewed.first().id, [0, 0, 0.1, 0.1], "owl")
    dm.reopen_images(reviewed[:1], P)
    assert len(get_reviewed_boxes(reviewed)) == 1


@pytest.mark.parametrize("interface", ["panel", "sdk"])
def test_deleted_image_does_not_block_other_decisions(in_review, interface):
    service = dm.ReviewDesk(in_review, "script", "tab")
    tiles = service.page(8)["tiles"]
    in_review.delete_samples(tiles[0]["sample_id"])
    expected = {tile["id"] for tile in tiles if tile["sample_id"] != tiles[0]["sample_id"]}
    if interface == "panel":
        service.save("page", [tile | {"verdict": "background"} for tile in tiles])
    else:
        assert service.review.judge([tile["id"] for tile in tiles], "background") == len(expected)
        with assert_raises_without_changes(in_review, "No box"):
            service.review.judge(tiles[0]["id"], "background")
    verdicts = map_by_label_id(in_review, "review_verdict")
    assert expected and {key for key, verdict in verdicts.items() if verdict == "background"} == expected


def test_known_verdict_defaults_to_detected_class(in_review):
    context = read_run_context(in_review, find_run(in_review, "dualmem"), proposals=True)
    detections = replace(select_unreviewed_detections(context)[:12], attrs={})
    queue = replace_queue(context, detections, detections.label + "?", COMPLETE)  # as `complete_classes` queues them
    expected = dict(zip(queue.values("id"), detections.label, strict=True))
    assert dm.Review(in_review, P).judge(queue, "known") == len(expected) == 12
    assert expected.items() <= map_by_label_id(in_review, "review_class").items()
    dm.promote(in_review, P)
    promoted = zip(*(get_values(in_review, name, "next_task") for name in ("source_id", "label")), strict=True)
    assert expected.items() <= dict(promoted).items()


def test_bulk_lot_survives_cache_expiry_and_image_deletion(in_review):
    sample_ids = in_review[54:].values("id")
    grid = [[x / 10, y / 10, 0.04, 0.04] for x in range(4) for y in range(4)]
    for sample in in_review[54:]:
        sample[P].detections.extend(fo.Detection(label="car", bounding_box=box, confidence=1.0) for box in grid)
        sample.save()
    queue = dm.build_bulk_sample(in_review, P, known=True, sure=1.0, error=0.1)
    sample_size = len(queue)
    queued_images = queue.values("sample_id")
    dm.Review(in_review, P).judge(queue, "known")
    get_db_conn().execution_store.delete_many({"dataset_id": in_review._doc.id, "expires_at": {"$type": "date"}})
    deleted_id = min(sample_ids, key=lambda key: queued_images.count(key) or sample_size)
    in_review.delete_samples(deleted_id)
    result = dm.accept_in_bulk(in_review, P)
    assert (result.checked, result.mistakes) == (sample_size - queued_images.count(deleted_id), 0)
    assert result.accepted == get_values(in_review, "review_model").count(True) > 150
