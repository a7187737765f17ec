"""A step that raises a validation error changes nothing, and a step on a view keeps the dataset consistent."""

import fiftyone as fo
import fiftyone.operators as foo
import numpy as np
import pytest
from fiftyone import ViewField as F
from helpers import KNOWN, assert_raises_without_changes, get_values, load_scenes, snapshot_dataset

import fiftyone_dualmem as dm
from fiftyone_dualmem.plugin import NAME

PRED_FIELD = "predictions"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda dataset: dm.run(dataset, PRED_FIELD, known_classes=[*KNOWN, "kite"], embeddings="nowhere.npz"),
            "nowhere.npz",
        ),
        (lambda dataset: dm.run(dataset, PRED_FIELD, known_classes=[*KNOWN, "kite"], critic="nope"), "no critic named"),
        (lambda dataset: dm.run(dataset, PRED_FIELD, known_classes=KNOWN, top_k=2, alpha=0.01), "too few"),
        (lambda dataset: dm.apply_filter(dataset, PRED_FIELD, alpha=0.4, embeddings="nowhere.npz"), "nowhere.npz"),
        (
            lambda dataset: dm.compute_embeddings(dataset, PRED_FIELD, critic="timm:no_such_model"),
            "Cannot load the model",
        ),
        (lambda dataset: dm.fit_filter(dataset, PRED_FIELD, critic="timm:no_such_model"), "Cannot load the model"),
        (
            lambda dataset: dm.compare_methods(dataset, PRED_FIELD, critics=["timm:no_such_model"]),
            "Cannot load the model",
        ),
        (lambda dataset: dm.build_queue(dataset, PRED_FIELD, vocabulary=[" "]), "must contain a class name"),
        (
            lambda dataset: dm.send_queue(dataset, PRED_FIELD, backend="nope", url="http://127.0.0.1:9"),
            "must be labelstudio or cvat",
        ),
        (lambda dataset: dm.rename_run(dataset, "dualmem", "x" * 99), "A run key must"),
        (lambda dataset: dm.promote(dataset, PRED_FIELD, label_field="a.b"), "Cannot name a field"),
        (
            lambda dataset: dm.tag_unknowns(
                dataset, PRED_FIELD, known_classes=KNOWN, known_only=dataset.match_tags("knwon")
            ),
            "without images",
        ),
        (
            lambda dataset: dm.run(
                dataset.map_labels("ground_truth", {"kite": "car"}), PRED_FIELD, known_classes=KNOWN
            ),
            "changes the boxes",
        ),
        (
            lambda dataset: dm.build_queue(dataset.map_labels(PRED_FIELD, {"car": "unknown"}), PRED_FIELD),
            "changes the boxes",
        ),
        (
            lambda dataset: dm.apply_filter(dataset.set_field(f"{PRED_FIELD}.detections.confidence", 1), PRED_FIELD),
            "changes the boxes",
        ),
    ],
)
def test_validation_error_changes_nothing(in_review, step, message):
    with assert_raises_without_changes(in_review, message):
        step(in_review)


def test_budget_is_not_stored_if_scoring_fails(fitted_dataset):
    sample = fitted_dataset.add_sample(fo.Sample("new.jpg", metadata=fo.ImageMetadata(width=9, height=9)))
    boxes = fo.Detections(detections=[fo.Detection(label="unknown", bounding_box=[0, 0, 0.5, 0.5])])
    fitted_dataset.select(sample).set_values(PRED_FIELD, [boxes])
    with assert_raises_without_changes(fitted_dataset, "these boxes have none"):
        dm.apply_filter(fitted_dataset.select(sample), PRED_FIELD, alpha=0.4)


def test_insufficient_audit_changes_nothing(fitted_dataset, monkeypatch):
    dm.Review(fitted_dataset, PRED_FIELD).judge(dm.build_audit(fitted_dataset, PRED_FIELD, size=60), "novel")
    dm.delete_run(fitted_dataset, "dualmem")
    dm.build_audit(fitted_dataset, PRED_FIELD, size=1)
    monkeypatch.setattr("fiftyone_dualmem.filtering.threshold.Calibration.effective_sample_size", 21)
    monkeypatch.setattr("fiftyone_dualmem.models.embedding.embed_rows", embed_random_rows)
    before = snapshot_dataset(fitted_dataset)
    assert (
        dm.calibrate_from_audit(fitted_dataset, PRED_FIELD).needed == 1 and snapshot_dataset(fitted_dataset) == before
    )


def embed_random_rows(critic, batch_size, num_workers, boxes):
    yield boxes.attrs["row"], np.random.default_rng(0).normal(size=(len(boxes), 32)).astype(np.float16)


@pytest.mark.parametrize(("dimensions", "message"), [(9, "16 dimensions; got 9"), (16, "do not match the filter")])
def test_mismatched_embeddings_raise_and_retry_succeeds(fitted_dataset, scenes, tmp_path, dimensions, message):
    archive, cloned_dataset = np.load(scenes / "vectors.npz"), fitted_dataset.clone()
    np.savez(tmp_path / "right.npz", ids=archive["ids"], vectors=archive["vectors"][:, ::-1])
    np.savez(tmp_path / "wrong.npz", ids=archive["ids"], vectors=archive["vectors"][:, :dimensions])
    other_filter = dm.fit_filter(cloned_dataset, PRED_FIELD, embeddings=tmp_path / "right.npz")
    cloned_dataset.delete()
    with assert_raises_without_changes(fitted_dataset, message):
        dm.apply_filter(fitted_dataset, PRED_FIELD, filter=other_filter, embeddings=tmp_path / "wrong.npz")
    assert dm.apply_filter(
        fitted_dataset, PRED_FIELD, filter=other_filter, embeddings=tmp_path / "right.npz"
    ).suppressed


def test_undetected_wrong_embeddings_can_be_replaced(fitted_dataset, scenes, tmp_path):
    archive, fitted_filter = np.load(scenes / "vectors.npz"), dm.get_filter(fitted_dataset)
    np.savez(tmp_path / "wrong.npz", ids=archive["ids"], vectors=archive["vectors"][:, ::-1])
    new_dataset = load_scenes(fo.Dataset(), scenes)
    new_dataset[54:].keep()
    for path in (tmp_path / "wrong.npz", scenes / "vectors.npz"):
        dm.apply_filter(new_dataset, PRED_FIELD, filter=fitted_filter, embeddings=path)
    assert get_values(new_dataset, "dualmem_suppressed") == get_values(fitted_dataset[54:], "dualmem_suppressed")
    new_dataset.delete()


@pytest.mark.parametrize(
    "step",
    [
        lambda dataset: dm.run(dataset[:60], PRED_FIELD, known_classes=KNOWN, alpha=0.4),
        lambda dataset: dm.run(dataset[:60], PRED_FIELD, known_classes=[*KNOWN, "kite"], top_k=5, alpha=0.3),
        lambda dataset: dm.fit_filter(dataset[20:], PRED_FIELD, alpha=0.3),
        lambda dataset: dm.apply_filter(dataset.to_patches(PRED_FIELD)[:9], PRED_FIELD, alpha=0.4),
    ],
)
def test_new_settings_update_results_outside_view(fitted_dataset, step):
    def read_results():
        return [get_values(fitted_dataset, f"dualmem_{name}") for name in ("tag", "score", "suppressed")]

    before = read_results()
    step(fitted_dataset)
    after = read_results()
    dm.evaluate_filter(fitted_dataset, PRED_FIELD)
    assert read_results() == after != before


def test_promote_view_preserves_other_classes_and_boxes(in_review, tmp_path):
    classes = dm.promote(in_review, PRED_FIELD).known_classes
    box_count = dm.export_training_set(in_review, "next_task", tmp_path / "a", unfinished=True).boxes
    without_yaks = in_review.match(F(f"{PRED_FIELD}.detections").filter(F("review_class") == "yak").length() == 0)
    assert dm.promote(without_yaks, PRED_FIELD).known_classes == classes == [*KNOWN, "kite", "yak"]
    assert dm.export_training_set(in_review, "next_task", tmp_path / "b", unfinished=True).boxes == box_count


def test_prefilter_persists_until_cleared(dataset, plugin):
    def get_top_k():
        return dm.list_runs(dataset).runs[0].prefilter.top_k

    form = foo.get_operator(f"{NAME}/tag_unknowns")
    for clear in (
        lambda: dm.tag_unknowns(dataset, PRED_FIELD, known_classes=KNOWN, top_k=None),
        lambda: form(dataset, no_cut=True),
        lambda: form(dataset, top_k=None),
    ):
        dm.tag_unknowns(dataset, PRED_FIELD, known_classes=KNOWN, top_k=3)
        dm.tag_unknowns(dataset, PRED_FIELD, known_classes=KNOWN)
        form(dataset)
        assert get_top_k() == 3
        clear()
        assert get_top_k() is None
