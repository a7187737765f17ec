"""Runs, fields and images stay linked through renames and copies, or a step raises with the cause."""

import pytest
from helpers import KNOWN, assert_raises_without_changes, edit_box, get_values, load_scenes, snapshot_dataset

import fiftyone_dualmem as dm

P = "predictions"


def count_exported_boxes(dataset, output_directory):
    return dm.export_training_set(dataset, "next_task", output_directory, labelled_images=True, unfinished=True).boxes


@pytest.mark.parametrize("key", ["renamed", "检测", "DualMem"])
def test_promoted_field_survives_run_rename_and_deletion(in_review, tmp_path, key):
    dm.promote(in_review, P)
    box_count = count_exported_boxes(in_review, tmp_path / "a")
    view_count = len(in_review.list_saved_views())
    dm.rename_run(in_review, "dualmem", key)
    assert (
        count_exported_boxes(in_review, tmp_path / "b") == box_count and len(in_review.list_saved_views()) == view_count
    )
    assert dm.promote(in_review, P, key=key).new_classes and len(in_review.list_workspaces()) == 1
    assert sum(len(group.ids) for group in dm.Review(in_review, P, key=key).groups()) == 8
    dm.delete_run(in_review, key)
    assert count_exported_boxes(in_review, tmp_path / "c") == box_count


def test_unknown_key_raises_with_suggestion(in_review, tmp_path):
    steps = [dm.promote, dm.finish_images, dm.reopen_images, dm.images_to_finish, dm.Review, dm.fit_filter]
    steps += [dm.apply_filter, dm.evaluate_filter, dm.calibrate_from_audit, dm.index_embeddings, dm.build_queue]
    steps += [
        lambda *arguments, step=step, **options: step(*arguments, tmp_path, **options)
        for step in (dm.hand_off, dm.take_back, dm.export_kept)
    ]
    for step in steps:
        with assert_raises_without_changes(in_review, "nearest is 'dualmem'"):
            step(in_review, P, key="dualmen")


def test_keys_differing_by_case_have_separate_views(fitted_dataset):
    dm.apply_filter(fitted_dataset, P, filter=dm.get_filter(fitted_dataset), alpha=0.4, key="DualMem")
    view = fitted_dataset.load_saved_view("DualMem: suppressed (2)")
    assert len(get_values(view, "id")) == get_values(fitted_dataset, "DualMem_suppressed").count(True)
    dm.delete_run(fitted_dataset, "DualMem")
    assert len(fitted_dataset.list_saved_views()) == 5 and fitted_dataset.list_workspaces() == ["dualmem"]


def test_run_resolves_renamed_fields(in_review, tmp_path):
    dm.promote(in_review, P)
    box_count = count_exported_boxes(in_review, tmp_path / "a")
    tags = dm.evaluate_filter(in_review, P).tags
    in_review.rename_sample_fields({P: "prob", "ground_truth": "labels"})
    assert count_exported_boxes(in_review, tmp_path / "b") == box_count
    report = dm.evaluate_filter(in_review, "prob")
    assert report.tags == tags and dm.promote(in_review, "prob").new_classes
    assert len(get_values(in_review.load_saved_view("dualmem: suppressed"), "id", "prob")) == report.applied.suppressed
    in_review.delete_sample_field("labels")
    with assert_raises_without_changes(in_review, "'labels' of the run 'dualmem' no longer exists"):
        dm.evaluate_filter(in_review, "prob")


def test_known_only_survives_new_ids_and_paths(dataset, scenes, writable_scenes):
    dm.tag_unknowns(dataset, P, known_classes=KNOWN, known_only=dataset[:40])
    copies = [sample.copy() for sample in dataset]
    dataset.clear()
    dataset.add_samples(copies)
    assert dm.tag_unknowns(dataset, P, known_classes=KNOWN).images == 32
    dataset.set_values(
        "filepath", [path.replace(str(scenes), str(writable_scenes)) for path in dataset.values("filepath")]
    )
    assert dm.tag_unknowns(dataset, P, known_classes=KNOWN).images == 32
    assert dm.tag_unknowns(dataset, P, known_classes=KNOWN, known_only=[]).images == 72


def test_export_rejects_stale_promotion(in_review, tmp_path):
    dm.promote(in_review, P)
    edit_box(in_review, get_values(in_review, "id", "ground_truth")[0], "ground_truth", label="yak")
    with assert_raises_without_changes(in_review, "Run `promote` again"):
        count_exported_boxes(in_review, tmp_path / "a")
    dm.promote(in_review, P)
    assert count_exported_boxes(in_review, tmp_path / "a") and get_values(in_review, "label", "next_task")[0] == "yak"


def test_missing_images_keep_filter_results(empty_dataset, writable_scenes, tmp_path):
    dataset = load_scenes(empty_dataset, writable_scenes)
    applied = dm.run(dataset, P, known_classes=KNOWN, embeddings=writable_scenes / "vectors.npz").applied
    before = snapshot_dataset(dataset)
    (writable_scenes / "images").rename(writable_scenes / "away")
    assert dm.export_kept(dataset, P, tmp_path / "kept.json").suppressed == applied.suppressed
    assert snapshot_dataset(dataset) == before and dm.change_budget(dataset, 0.4).suppressed > applied.suppressed
    dataset.clear_sample_field("metadata")
    for step in (lambda: dm.apply_filter(dataset, P), lambda: dm.export_kept(dataset, P, tmp_path / "kept.json")):
        with assert_raises_without_changes(dataset, "Restore the files"):
            step()
