"""The default scorer on simulated data, whose novel classes differ in embedding but share class-agnostic features."""

from dataclasses import replace
from pathlib import Path

import fiftyone as fo
import numpy as np
import pytest
from helpers import KNOWN, get_run_options, get_values, load_scenes, make_boxes, make_features, read_json, run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from pycocotools import mask

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.features import GEOMETRY_FEATURE_NAMES, compute_geometry_features
from fiftyone_dualmem.core.geometry import to_xyxy
from fiftyone_dualmem.evaluation.metrics.baselines import evaluate_methods
from fiftyone_dualmem.filtering import knn_ensemble
from fiftyone_dualmem.filtering.drift import DriftReference
from fiftyone_dualmem.filtering.leave_classes_out import LeaveClassesOutEstimate
from fiftyone_dualmem.filtering.presets import PRESETS


def simulate_features(rng, image_count, feature_gap=1.3, first_group_id=0):
    """Return features and class indices. Classes 0 to 3 are novel, and the other eight are background."""
    group_ids = first_group_id + np.repeat(np.arange(image_count), 8)
    classes, class_means = rng.integers(0, 12, len(group_ids)), np.random.default_rng(0).normal(size=(12, 24))
    geometry_features = (
        rng.normal(size=(len(group_ids), len(GEOMETRY_FEATURE_NAMES)))
        + 0.4 * rng.normal(size=(image_count, len(GEOMETRY_FEATURE_NAMES)))[group_ids - first_group_id]
    )
    geometry_features[:, :3] += feature_gap * (classes < 4)[:, None]
    embeddings = class_means[classes] + 0.8 * rng.normal(size=(len(group_ids), 24))
    return make_features(embeddings.astype(np.float16), group_ids, geometry_features), classes


def fit_preset(preset, features, is_novel, budget=Budget(0.1, None)):  # noqa: B008
    return PRESETS[preset].fit(features, np.where(is_novel, "pos", "neg"), np.unique(features.group_ids), budget)


def test_projection_preserves_scores(monkeypatch):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(900, 20)) @ rng.normal(size=(20, 200)) + rng.normal(size=(900, 200))
    features = make_features(embeddings, np.arange(900) // 3, rng.normal(size=(900, len(GEOMETRY_FEATURE_NAMES))))
    is_novel = embeddings[:, 0] > 2
    exact = knn_ensemble.KnnEnsembleScorer.fit(features, is_novel, ~is_novel, 0)
    monkeypatch.setattr(knn_ensemble, "_CONFIG", replace(knn_ensemble._CONFIG, max_exact_size=1000))
    projected = knn_ensemble.KnnEnsembleScorer.fit(features, is_novel, ~is_novel, 0)
    assert exact.axes is None and projected.memory.neg.embeddings.shape[1] == 64
    assert np.corrcoef(exact.score(features), projected.score(features))[0, 1] > 0.95


def test_unlabeled_class_is_kept_by_default_preset_only():
    rng = np.random.default_rng(1)
    (features, classes), (test, test_classes) = (
        simulate_features(rng, 150),
        simulate_features(rng, 150, first_group_id=1000),
    )
    loss_rates = {}
    for preset in ("default", "paper"):
        scorer, calibration = fit_preset(preset, features, classes < 3)
        suppressed_mask = scorer.score(test) > calibration.compute_thresholds(Budget(0.1, None))[0]
        loss_rates[preset] = suppressed_mask[test_classes == 3].mean()
        assert suppressed_mask[test_classes >= 4].mean() > 0.8
    assert loss_rates["default"] < 0.3 < 0.9 < loss_rates["paper"]
    names = np.where(classes < 4, classes.astype(str), "").astype(object)
    estimate = LeaveClassesOutEstimate.from_calibration_set(
        PRESETS["paper"], features, np.where(classes < 4, "pos", "neg"), names, np.arange(150), 0
    )
    assert estimate.estimate_loss(0.1) > 0.9


def test_uninformative_features_fall_back_to_likelihood_ratio():
    rng = np.random.default_rng(2)
    (features, classes), (test, test_classes) = simulate_features(rng, 100, 0), simulate_features(rng, 100, 0, 1000)
    scorer, calibration = fit_preset("default", features, classes < 4)
    assert np.mean(scorer.score(test)[test_classes >= 4] > calibration.compute_thresholds(Budget(0.1, None))[0]) > 0.9


def test_recall_guarantee_holds_end_to_end():
    rng, losses = np.random.default_rng(3), []
    test, test_classes = simulate_features(rng, 400, first_group_id=1000)
    for _ in range(25):
        features, classes = simulate_features(rng, 40)
        scorer, calibration = fit_preset("default", features, classes < 4, Budget())
        losses.append(np.mean(scorer.score(test[test_classes < 4]) > calibration.compute_thresholds(Budget())[1]))
    assert np.sum(np.array(losses) > 0.1) <= 5 and np.mean(losses) > 0.01


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_geometry_features_match_pycocotools(seed, box_count):
    rng = np.random.default_rng(seed)
    xywh, image, known_mask = (
        rng.uniform(1, 50, (box_count, 4)),
        rng.integers(0, 2, box_count),
        np.arange(box_count) % 3 == 2,
    )
    boxes = make_boxes(to_xyxy(xywh), image=image, images=2)
    features = dict(
        zip(
            GEOMETRY_FEATURE_NAMES,
            compute_geometry_features(boxes, np.flatnonzero(~known_mask), ~known_mask, known_mask).T,
            strict=True,
        )
    )
    pair_mask = (image[:, None] == image) & ~np.eye(box_count, dtype=bool)
    iou, ioa = (mask.iou(xywh, xywh, [crowd] * box_count) * pair_mask for crowd in (0, 1))
    assert features["unknown_iou"] == pytest.approx((iou * ~known_mask).max(axis=1)[~known_mask], abs=1e-4)
    assert features["known_insides"] == pytest.approx((ioa * known_mask).sum(axis=1)[~known_mask], abs=1e-4)
    assert features["unknown_holds"] == pytest.approx((ioa.T * ~known_mask).max(axis=1)[~known_mask], abs=1e-4)


@pytest.mark.parametrize("image_count", [3, 30, 1000])
def test_drift_depends_on_effect_size_not_batch_size(image_count):
    rng = np.random.default_rng(4)
    reference = DriftReference.from_features(simulate_features(rng, 200)[0], no_pixels := np.empty((0, 4)))
    assert sum(reference.measure_drift(simulate_features(rng, image_count)[0], no_pixels).found for _ in range(40)) <= 2
    assert not reference.measure_drift(simulate_features(rng, image_count, feature_gap=1.5)[0], no_pixels).found
    shifted = simulate_features(rng, max(image_count, 30))[0]
    shifted.embeddings[:] += 1
    assert reference.measure_drift(shifted, no_pixels).found


def test_blur_is_detected_with_unchanged_embeddings(fitted_dataset, writable_scenes):
    for path in sorted((writable_scenes / "images").iterdir())[54:]:
        Image.open(path).filter(ImageFilter.GaussianBlur(2)).save(path)
    blurred, options = load_scenes(fo.Dataset(), writable_scenes), {"embeddings": writable_scenes / "vectors.npz"}
    assert dm.apply_filter(blurred, "predictions", filter=dm.get_filter(fitted_dataset), **options).drift.found
    assert not dm.apply_filter(fitted_dataset, "predictions").drift.found


def test_methods_are_compared_at_equal_loss():
    novel, score = np.arange(40) < 20, np.concatenate([np.arange(20.0), np.arange(20) + 12.5])
    table = evaluate_methods({"a": score, "b": -score}, "b", novel, np.zeros(40, dtype=int), np.arange(40) % 20, 0.1)
    assert (table["a"].threshold, table["a"].removed, table["a"].lost_by_size[0]) == (17, 0.75, 0.1)
    assert 0 < table["a"].gain[0] <= 0.75 <= table["a"].gain[1]


def test_score_is_recomputed_when_hidden_box_changes(fitted_dataset):
    before, sample = get_values(fitted_dataset, "dualmem_score"), fitted_dataset.last()
    sample.predictions.detections[0].bounding_box = [0, 0, 1, 1]
    assert sample.predictions.detections[0].label != "unknown"
    sample.save()
    dm.apply_filter(fitted_dataset.filter_labels("predictions", {"$eq": ["$$this.label", "unknown"]}), "predictions")
    after, box_count = get_values(fitted_dataset, "dualmem_score"), len(sample.predictions.detections)
    assert after[:-box_count] == before[:-box_count] and after[-1] != before[-1]


def test_method_comparison_includes_ablations_and_query_embeddings(dataset, scenes, tmp_path):
    archive = np.load(scenes / "vectors.npz")
    np.savez(tmp_path / "queries.npz", ids=archive["ids"], vectors=archive["vectors"][:, :5])
    dm.import_predictions(dataset, scenes / "predictions.json", detector_features=tmp_path / "queries.npz")
    report = dm.run(dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz")
    compared = dm.compare_methods(dataset, "predictions")
    assert compared.rows() == report.methods.rows() and compared.summary.replace("'", "&#39;") in report.to_html()
    for substring in ("k = 5", "T = 0.2", "K-means", "given_vectors + detector_query", "residual head", "confidence"):
        assert any(substring in name for name in compared.results)
    assert compared.results["this filter (default)"].removed > compared.results["a cut on confidence"].removed

    assert report.filter.query_dimensions == 5
    report.filter.save(tmp_path / "filter")
    options = get_run_options(scenes, filter=tmp_path / "filter", out=tmp_path, annotations=None, known_classes=None)
    assert "--detector-features" in run_cli("apply", **options)
    assert run_cli("apply", **options, detector_features=tmp_path / "queries.npz") is None


def test_apply_warns_of_drift_and_recalibration_restores_budget(scenes, writable_scenes, tmp_path, capsys):
    (tmp_path / "list").write_text("\n".join(f"scene-{n:03}" for n in range(1, 37)))
    assert (
        run_cli("run", **get_run_options(scenes, out=tmp_path, calibration_list=tmp_path / "list", alpha=0.2)) is None
    )
    assert "WARNING" not in capsys.readouterr().out
    archive = dict(np.load(scenes / "vectors.npz"))
    shifted_ids = [box["id"] for box in read_json(scenes / "predictions.json")["annotations"] if box["image_id"] > 36]
    archive["vectors"][np.isin(archive["ids"], shifted_ids), 0] -= 4
    np.savez(writable_scenes / "vectors.npz", **archive)
    options = get_run_options(
        writable_scenes, filter=tmp_path / "filter.safetensors", out=(recalibrated_directory := tmp_path / "again")
    )
    assert run_cli("apply", **options | {"annotations": None, "known_classes": None, "out": tmp_path / "new"}) is None
    assert "WARNING: these boxes differ from the calibration boxes" in capsys.readouterr().out

    assert run_cli("evaluate", "--recalibrate", **options) is None
    assert (
        "budget of 20% was exceeded" in capsys.readouterr().out
        and read_json(recalibrated_directory / "report.json")["drift"]["found"]
    )
    old, new = (dm.load_filter(directory / "filter.safetensors") for directory in (tmp_path, recalibrated_directory))
    assert (new.thresholds > old.thresholds).all() and len(new.examples.images) == 72
    assert (new.scorer.members[0].head.weights == old.scorer.members[0].head.weights).all()


def test_recalibration_updates_all_images_and_survives_refit(fitted_dataset):
    dataset = fitted_dataset
    dm.apply_filter(dataset, "predictions", alpha=0.3)
    assert dm.recalibrate_filter(dataset, "predictions", check_only=True).filter is None
    result, flags = dm.recalibrate_filter(dataset[54:], "predictions"), get_values(dataset, "dualmem_suppressed")
    assert dm.fit_filter(dataset[:54], "predictions", alpha=0.3).version == result.filter.version
    assert dm.apply_filter(dataset, "predictions").suppressed == flags.count(True)
    assert f"suppress {flags.count(True)} boxes" in result.summary


def test_format_1_filter_loads_with_same_scores():
    fitted_filter = dm.load_filter(Path(__file__).parents[1] / "data" / "v1" / "filter.safetensors")
    boxes, embeddings = [[10, 10, 60, 80], [30, 20, 200, 99], [0, 0, 300, 200]], np.eye(3, 16) * [[1], [-1], [1]]
    scores = fitted_filter.score(
        np.zeros((384, 512, 3), np.uint8), boxes, [0.3, 0.2, 0.9], [True, True, False], embeddings
    )
    assert scores[:2] == pytest.approx([0.5358, 1.959], abs=1e-3)
