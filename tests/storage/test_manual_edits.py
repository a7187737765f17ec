"""Manual work is never overwritten, and is stored persistently. The review decisions are scripted."""

import shutil

import fiftyone as fo
import numpy as np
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


def test_decision_makes_dataset_persistent(fitted_dataset):
    assert not fitted_dataset.persistent
    dm.Review(fitted_dataset, P).judge(dm.build_audit(fitted_dataset, P, size=1), "background")
    assert fo.load_dataset(fitted_dataset.name, reload=True).persistent


def test_reviewed_demo_dataset_is_not_deleted(in_review):
    from fiftyone_dualmem.plugin import discard_unless_reviewed

    assert "is kept" in discard_unless_reviewed(in_review.name)
    discard_unless_reviewed(name := fo.Dataset().name)
    assert fo.dataset_exists(in_review.name) and not fo.dataset_exists(name)


def test_images_to_finish_view_rejects_save(in_review):
    view = dm.images_to_finish(in_review, P)
    for guarded_view in (view, view.limit(2)):
        with assert_raises_without_changes(in_review, "would delete"):
            guarded_view.save()


def test_repeated_promote_preserves_manual_edits(in_review, tmp_path):
    dm.promote(in_review, P)
    origins = map_by_label_id(in_review, "origin", "next_task")
    renamed, moved, deleted = [key for key, origin in origins.items() if origin == "review"][:3]
    edit_box(in_review, renamed, "next_task", label="parachute")
    edit_box(in_review, moved, "next_task", bounding_box=[0.5, 0.5, 0.1, 0.1])
    edit_box(in_review, next(iter(origins)), "next_task", label="car", bounding_box=[0, 0, 0.1, 0.1])
    in_review.delete_labels(ids=[deleted], fields="next_task")
    before = in_review.values("next_task.detections")
    assert "parachute" in dm.promote(in_review, P).known_classes
    assert in_review.values("next_task.detections") == before
    dm.export_training_set(in_review, "next_task", tmp_path / "set", unfinished=True)
    assert "parachute" in (tmp_path / "set" / "classes.txt").read_text()


def test_repeated_take_back_preserves_later_corrections(in_review, tmp_path):
    def set_category_names(name):
        edit_json(
            tmp_path / "out/labels.json",
            lambda content: [category.update(name=name) for category in content["categories"]] and None,
        )

    dm.hand_off(in_review, P, tmp_path / "out")
    set_category_names("owl")
    assert dm.take_back(in_review, P, tmp_path / "out").verdicts == 8
    box_id = next(key for key, name in map_by_label_id(in_review, "review_class").items() if name == "owl")
    dm.Review(in_review, P).judge(box_id, "background")
    for directory in (tmp_path / "out", shutil.copytree(tmp_path / "out", tmp_path / "moved")):
        assert "the correction is kept" in repr(dm.take_back(in_review, P, directory))
    assert map_by_label_id(in_review, "review_verdict")[box_id] == "background"
    for name in ("hawk", "owl"):  # every change in the file is a new decision, including a change back
        set_category_names(name)
        assert dm.take_back(in_review, P, tmp_path / "out").verdicts == 8


@pytest.mark.parametrize("attribute_name", ["qa_suppressed", "qa_stamp", "qa_rank", "given_vectors"])
def test_undeclared_user_attribute_is_not_overwritten(dataset, scenes, attribute_name):
    edit_box(dataset, get_values(dataset, "id")[-1], **{attribute_name: "mine"})
    with assert_raises_without_changes(dataset, f"already has an attribute '{attribute_name}'"):
        dm.run(dataset, P, known_classes=KNOWN, embeddings=scenes / "vectors.npz", key="qa")


def test_user_attribute_with_run_prefix_is_preserved(fitted_dataset):
    box_id = get_values(fitted_dataset, "id")[-1]
    edit_box(fitted_dataset, box_id, dualmem_rank=-7, review_by="me")
    with assert_raises_without_changes(fitted_dataset, "dualmem_rank"):
        dm.build_audit(fitted_dataset, P)
    with assert_raises_without_changes(fitted_dataset, "review_by"):
        dm.Review(fitted_dataset, P).judge(box_id, "background")
    dm.rename_run(fitted_dataset, "dualmem", "other")
    dm.rename_run(fitted_dataset, "other", "third")
    dm.delete_run(fitted_dataset, "third", vectors=True)
    assert map_by_label_id(fitted_dataset, "dualmem_rank")[box_id] == -7


def test_plugin_owns_attributes_on_copied_samples(in_review, scenes):
    copy = fo.Dataset()
    copy.add_samples(in_review)
    dm.run(copy, P, known_classes=KNOWN, calibration=copy[:54], embeddings=scenes / "vectors.npz")
    assert dm.Review(copy, P).judge(dm.build_queue(copy, P, size=3, suggest_names=False), "background") == 3
    copy.delete()


def test_steps_reject_read_only_field(in_review, scenes, tmp_path):
    dm.promote(in_review, P)
    dm.Review(in_review, P).judge(dm.Review(in_review, P).groups()[-1].ids[:1], "novel", "owl")
    box_id = next(key for key, rank in map_by_label_id(in_review, "dualmem_rank").items() if rank)
    for name in (P, "next_task"):
        field = in_review.get_field(name)
        field.read_only = True
        field.save()
    steps = [
        lambda: dm.tag_unknowns(in_review, P, known_classes=KNOWN, key="other"),
        lambda: dm.compute_embeddings(in_review, P, critic="dinov2"),
        lambda: dm.apply_filter(in_review, P, alpha=0.4),
        lambda: dm.import_predictions(in_review, {"scene-001": np.ones((0, 6))}, overwrite=True),
        lambda: dm.Review(in_review, P).judge(box_id, "background"),
        lambda: dm.hand_off(in_review, P, tmp_path / "out"),
        lambda: dm.finish_images(in_review, P, force=True),
        lambda: dm.promote(in_review, P),
        lambda: dm.rename_run(in_review, "dualmem", "other"),
        lambda: dm.delete_run(in_review, "dualmem"),
    ]
    for step in steps:
        with assert_raises_without_changes(in_review, "read-only"):
            step()
    assert not any(tmp_path.iterdir()) and dm.export_kept(in_review, P, tmp_path / "kept.json").boxes


def test_accepted_box_overrides_suppression(fitted_dataset, tmp_path):
    box_id = next(
        key for key, is_suppressed in map_by_label_id(fitted_dataset, "dualmem_suppressed").items() if is_suppressed
    )
    dm.Review(fitted_dataset, P).judge(box_id, "novel", "kite")
    dm.export_kept(fitted_dataset, P, tmp_path / "kept.json")
    assert map_by_label_id(fitted_dataset, "source_id")[box_id] in [r["id"] for r in read_json(tmp_path / "kept.json")]
    assert box_id in get_values(fitted_dataset.load_saved_view("dualmem: kept"), "id")


def test_reads_do_not_write_pending_repairs(in_review):
    previous_queue = dm.build_queue(in_review, P, size=5, suggest_names=False)
    dm.Review(in_review, P).judge(previous_queue, "background")
    previous_queue.save()
    before = snapshot_dataset(in_review)
    assert sum(group.reviewed for group in dm.Review(in_review, P).groups()) == 5
    dm.images_to_finish(in_review, P)
    dm.diagnose(in_review, P)
    assert dm.snapshot(in_review).report.summary and snapshot_dataset(in_review) == before
