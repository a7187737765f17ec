"""Invariants of the filter's public functions, on a real database."""

import fiftyone as fo
import numpy as np
import pytest
from fiftyone import ViewField as F
from helpers import KNOWN, compute_reference_tags, get_values, read_json

import fiftyone_dualmem as dm
from fiftyone_dualmem.filtering.memory import Memory


def map_by_source_id(dataset, attr):
    return {
        source_id: value
        for source_id, value in zip(get_values(dataset, "source_id"), get_values(dataset, attr), strict=True)
        if value is not None
    }


def test_individual_steps_match_run(fitted_dataset, scenes):
    dataset, key = fitted_dataset, {"key": "steps"}
    dm.tag_unknowns(dataset, "predictions", gt_field="ground_truth", known_classes=KNOWN, **key)
    dm.compute_embeddings(dataset, "predictions", embeddings=scenes / "vectors.npz", **key)
    dm.fit_filter(dataset[:54], "predictions", alpha=0.1, **key)
    dm.apply_filter(dataset, "predictions", **key)
    report = dm.evaluate_filter(dataset[54:], "predictions", **key)
    assert get_values(dataset, "steps_score") == get_values(dataset, "dualmem_score")
    assert report.filtered == dm.evaluate_filter(dataset, "predictions").filtered
    assert report.images == 18 and report.filtered["sg"] > 0.5
    assert "Background removed" in repr(report) and "<table>" in report._repr_html_()
    assert dm.diagnose(dataset, "predictions", **key).probes["given_vectors"].auroc > 0.9
    expected = compute_reference_tags(read_json(scenes / "predictions.json"), read_json(scenes / "annotations.json"))
    assert map_by_source_id(dataset, "steps_tag") == expected


def test_known_boxes_and_ground_truth_are_never_changed(dataset, scenes):
    def snapshot_known_boxes():
        known = dataset.filter_labels("predictions", F("label") != "unknown")
        return [
            sample.to_dict() | {"last_modified_at": 0, "tags": set(sample.tags) - {"dualmem-held-out"}}
            for sample in known
        ]

    before, boxes = snapshot_known_boxes(), get_values(dataset, "id")
    dm.run(dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz")
    assert snapshot_known_boxes() == before and get_values(dataset, "id") == boxes


def test_attributes_are_declared_and_embeddings_are_readable(fitted_dataset):
    schema = fitted_dataset.get_field_schema(flat=True)
    assert isinstance(schema["predictions.detections.dualmem_suppressed"], fo.BooleanField)
    embedding = next(value for value in get_values(fitted_dataset, "given_vectors") if value is not None)
    assert embedding.dtype == np.float16 and np.linalg.norm(embedding) == pytest.approx(1, abs=0.01)


def test_unlabeled_and_known_only_images_are_scored_but_not_negatives(dataset, scenes):
    dataset[:4].clear_sample_field("ground_truth")
    options = {"known_only": dataset[4:8], "empty": ["scene-001"], "embeddings": scenes / "vectors.npz"}
    report = dm.run(dataset, "predictions", known_classes=KNOWN, **options)
    assert report.decomposition.images == 65
    assert set(get_values(dataset[:1], "dualmem_tag")) == {"neg", None}
    assert set(get_values(dataset[1:4], "dualmem_tag")) == {None}
    assert not {"neg", "amb"} & set(get_values(dataset[4:8], "dualmem_tag"))
    assert len(map_by_source_id(dataset, "dualmem_score")) == get_values(dataset, "label").count("unknown")


def test_score_is_independent_of_same_image_labels(fitted_dataset):
    dataset, before = fitted_dataset, get_values(fitted_dataset[:1], "dualmem_score")
    other_scores = get_values(dataset[1:], "dualmem_score")
    dataset[:1].set_values("ground_truth", [fo.Detections()])
    dm.fit_filter(dataset[:54], "predictions")
    dm.apply_filter(dataset, "predictions")
    assert get_values(dataset[:1], "dualmem_score") == pytest.approx(before, abs=1e-4)
    assert get_values(dataset[1:], "dualmem_score") != other_scores


def test_evaluation_excludes_calibration_images(fitted_dataset):
    report = dm.evaluate_filter(fitted_dataset[:54], "predictions")
    assert report.raw == report.filtered == dict.fromkeys(["fupi", "sg", "nmh", "objects_lost", "u_recall"])
    assert "could not be measured" in report.summary and "could not be measured" in report.to_html()


def test_hidden_ground_truth_is_still_matched(fitted_dataset):
    view = fitted_dataset.filter_labels("ground_truth", F("label") == "car", only_matches=False)
    dm.tag_unknowns(view, "predictions", known_classes=KNOWN, key="hidden")
    assert get_values(fitted_dataset, "hidden_tag") == get_values(fitted_dataset, "dualmem_tag")


def test_patches_view_tags_only_its_boxes(fitted_dataset):
    patches = fitted_dataset.to_patches("predictions").match(F("predictions.label") == "unknown")[:7]
    assert len(dm.tag_unknowns(patches, "predictions", known_classes=KNOWN, key="some").boxes) == 7
    assert (
        list(map_by_source_id(fitted_dataset, "some_tag").items())
        == list(map_by_source_id(fitted_dataset, "dualmem_tag").items())[:7]
    )


def test_new_alpha_skips_neighbor_search(fitted_dataset, monkeypatch):
    before = sum(map_by_source_id(fitted_dataset, "dualmem_suppressed").values())
    monkeypatch.delattr(Memory, "search_neighbors")
    assert dm.apply_filter(fitted_dataset, "predictions", alpha=0.3).suppressed > before
    assert dm.fit_filter(fitted_dataset[:54], "predictions", alpha=0.2).alpha == 0.2
    assert dm.evaluate_filter(fitted_dataset, "predictions").filter.alpha == 0.2


def test_moved_box_invalidates_precomputed_embedding(fitted_dataset, scenes):
    sample = fitted_dataset.last()
    box = next(box for box in sample.predictions.detections if getattr(box, "dualmem_suppressed", False))
    box.bounding_box = [0.1, 0.1, 0.2, 0.2]
    sample.save()
    assert dm.apply_filter(fitted_dataset, "predictions", embeddings=scenes / "vectors.npz").embedded.failed == 1
    after = next(other for other in fitted_dataset.last().predictions.detections if other.id == box.id)
    assert (after.dualmem_score, after.dualmem_suppressed) == (None, False)


def test_embeddings_from_another_model_raise(fitted_dataset, scenes, tmp_path):
    archive = np.load(scenes / "vectors.npz")
    np.savez(tmp_path / "vectors.npz", ids=archive["ids"][:99], vectors=archive["vectors"][:99, ::-1])
    with pytest.raises(dm.DualMemError, match="from another model"):
        dm.compute_embeddings(fitted_dataset, "predictions", embeddings=tmp_path / "vectors.npz")


def test_patches_view_is_refreshed_and_save_preserves_results(fitted_dataset):
    patches = fitted_dataset.to_patches("predictions")
    suppressed = dm.apply_filter(patches, "predictions", alpha=0.4).suppressed
    assert patches.count_values("predictions.dualmem_suppressed")[True] == suppressed
    patches.save()
    assert get_values(fitted_dataset, "dualmem_suppressed").count(True) == suppressed


def test_fit_includes_hidden_boxes(fitted_dataset):
    wide_box_view = fitted_dataset[:54].filter_labels("predictions", F("bounding_box")[2] > 0.1, only_matches=False)
    assert dm.get_filter(fitted_dataset).id == dm.fit_filter(wide_box_view, "predictions").id


def test_new_budget_applies_outside_view(fitted_dataset):
    dm.apply_filter(fitted_dataset[:3], "predictions", alpha=0.4)
    flags = get_values(fitted_dataset, "dualmem_suppressed")
    assert dm.apply_filter(fitted_dataset, "predictions").filter.alpha == 0.4
    assert get_values(fitted_dataset, "dualmem_suppressed") == flags


def test_filter_for_other_known_classes_raises(fitted_dataset):
    dm.tag_unknowns(fitted_dataset, "predictions", known_classes=[*KNOWN, "kite"])
    with pytest.raises(dm.DualMemError, match="fitted for other known classes"):
        dm.apply_filter(fitted_dataset, "predictions")


def test_prefilter_is_stored_in_filter(dataset, scenes):
    options = {"top_k": 5, "alpha": 0.2, "embeddings": scenes / "vectors.npz"}
    report = dm.run(dataset, "predictions", known_classes=KNOWN, **options)
    assert sum(report.tags.values()) - report.applied.cut <= 5 * 72 and report.filter.prefilter.top_k == 5
    flags = zip(get_values(dataset, "dualmem_suppressed"), get_values(dataset, "dualmem_score"), strict=True)
    assert sum(bool(flag) and score is None for flag, score in flags) == report.applied.cut > 0


def test_user_attribute_conflict_raises(dataset):
    dataset.add_sample_field("predictions.detections.mine_score", fo.FloatField)
    with pytest.raises(dm.DualMemError, match="already has an attribute 'mine_score'"):
        dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN, key="mine")


def test_run_survives_clone_and_export(fitted_dataset, tmp_path):
    expected = dm.evaluate_filter(fitted_dataset, "predictions").filtered
    fitted_dataset.export(str(tmp_path / "export"), dataset_type=fo.types.FiftyOneDataset)
    for copy in (fitted_dataset.clone(), fo.Dataset.from_dir(str(tmp_path / "export"), fo.types.FiftyOneDataset)):
        assert dm.evaluate_filter(copy, "predictions").filtered == expected
        copy.delete()
