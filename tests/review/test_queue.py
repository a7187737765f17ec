import json
import threading

import fiftyone as fo
import numpy as np
import pytest
from helpers import KNOWN, compute_reference_tags, edit_box, edit_json, get_values, load_scenes, make_boxes, read_json

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.core.verdicts import Verdict
from fiftyone_dualmem.discovery.candidates import Candidates
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.review.acquisition import select_batch
from fiftyone_dualmem.review.gaussian_process import GaussianProcessClassifier

FIELD = "predictions"


@pytest.fixture
def tags(scenes):
    return compute_reference_tags(read_json(scenes / "predictions.json"), read_json(scenes / "annotations.json"))


@pytest.fixture
def partly_labeled_dataset(fitted_dataset):
    """Its last 18 images have no labels."""
    fitted_dataset[54:].clear_sample_field("ground_truth")
    return fitted_dataset


def build_test_queue(samples, size=20, **options):
    return dm.build_queue(samples, FIELD, size=size, suggest_names=False, **options)


def test_queue_has_one_kept_box_per_unlabeled_object(partly_labeled_dataset, tags):
    queue_view = build_test_queue(partly_labeled_dataset)
    assert queue_view.values(f"{FIELD}.dualmem_rank") == list(range(1, 21))
    assert set(queue_view.values("sample_id")) <= set(partly_labeled_dataset[54:].values("id")) and not any(
        queue_view.values(f"{FIELD}.dualmem_suppressed")
    )
    assert np.mean([tags[i] == "pos" for i in queue_view.values(f"{FIELD}.source_id")]) >= 0.9
    full_queue = build_test_queue(partly_labeled_dataset, 500)
    xyxy, image = (
        to_xyxy(np.array(full_queue.values(f"{FIELD}.bounding_box"))),
        np.array(full_queue.values("sample_id")),
    )
    assert np.triu(compute_iou(xyxy[:, None], xyxy) * (image[:, None] == image), 1).max() < 0.5
    assert all(build_test_queue(partly_labeled_dataset, second_look=True).values(f"{FIELD}.dualmem_suppressed"))
    assert set(build_test_queue(partly_labeled_dataset[54:57]).values("sample_id")) <= set(
        partly_labeled_dataset[54:57].values("id")
    )


def test_labeled_images_are_queued_only_on_request(fitted_dataset):
    with pytest.raises(dm.DualMemError, match="labelled=True"):
        build_test_queue(fitted_dataset)
    assert set(build_test_queue(fitted_dataset, labelled=True).values(f"{FIELD}.dualmem_tag")) <= {"neg", "amb"}


def test_select_batch_prefers_rare_class_to_repeated_class():
    embeddings = np.repeat(np.eye(2, dtype=np.float32), [10, 1], axis=0)
    candidates = Candidates(embeddings, np.zeros((11, 3), np.float32), np.array([2.0] * 10 + [1.4]))
    boxes = make_boxes([[0, 0, 9, 9]] * 11, image=np.arange(11), images=11)
    untrained_classifier = GaussianProcessClassifier.fit(candidates[:0], np.zeros(0, bool))
    assert list(select_batch(boxes, candidates, untrained_classifier, boxes[:0], embeddings[:0], 3).rows) == [0, 1, 10]
    assert select_batch(boxes, candidates, untrained_classifier, boxes[:0], embeddings[:5], 1).rows[0] == 10


def test_undo_reverts_each_review_action(partly_labeled_dataset):
    build_test_queue(partly_labeled_dataset)
    review = dm.Review(partly_labeled_dataset, FIELD, reviewer="a")
    before = [(group.title, group.ids) for group in review.groups()]
    ids = [i for _, members in before for i in members]
    review.split(ids[:4], "$kites")
    review.strike(ids[:1])
    review.rename("$kites", "kite")
    assert review.accept("kite") == 3 and review.group("kite").reviewed == 3
    review.judge(ids[4:6], "background")
    verdicts = (
        partly_labeled_dataset.to_patches(FIELD)
        .select(ids[:6], ordered=True)
        .values([f"{FIELD}.review_{n}" for n in ("verdict", "class", "by")])
    )
    assert list(verdicts) == [
        [None, *["novel"] * 3, *["background"] * 2],
        [None, *["kite"] * 3, None, None],
        [None, *"aaaaa"],
    ]
    for _ in range(5):
        review.undo()
    assert [(group.title, group.ids) for group in review.groups()] == before and not any(
        get_values(partly_labeled_dataset, "review_verdict")
    )
    with pytest.raises(dm.DualMemError, match="no action to undo"):
        review.undo()


def test_concurrent_reviewers_lose_no_decision_and_undo_independently(partly_labeled_dataset):
    ids = build_test_queue(partly_labeled_dataset).values("id")

    def review_boxes_as(name, verdict):
        for label_id in ids:
            dm.Review(partly_labeled_dataset, FIELD, reviewer=name).judge([label_id], verdict)

    dm.Review(partly_labeled_dataset, FIELD, reviewer="first").judge(ids, "known")
    threads = [threading.Thread(target=review_boxes_as, args=pair) for pair in (("a", "novel"), ("b", "background"))]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    logs = [
        sorted(json.loads(entry)["by"] for entry in log)
        for log in get_values(partly_labeled_dataset, "review_log")
        if log
    ]
    assert logs == [["a", "b", "first"]] * len(ids)
    dm.Review(partly_labeled_dataset, FIELD, reviewer="b").undo()
    assert partly_labeled_dataset.to_patches(FIELD).select(ids[-1]).first()[FIELD].review_verdict == "novel"


def test_decisions_survive_reimport_and_do_not_train_filter(partly_labeled_dataset, writable_scenes):
    ids, fitted_filter = (
        build_test_queue(partly_labeled_dataset).values("id")[:10],
        dm.get_filter(partly_labeled_dataset),
    )
    dm.Review(partly_labeled_dataset, FIELD).judge(ids, "novel", "kite")
    sample = partly_labeled_dataset[partly_labeled_dataset.to_patches(FIELD).select(ids[0]).first().sample_id]
    corrected = next(box for box in sample[FIELD].detections if box.id == ids[0])
    corrected.bounding_box = [0.1, 0.1, 0.2, 0.2]
    sample.save()
    before = {
        i: v
        for i, v in zip(
            get_values(partly_labeled_dataset, "id"), get_values(partly_labeled_dataset, "review_at"), strict=True
        )
        if v
    }

    edit_json(writable_scenes / "predictions.json", lambda content: content["annotations"][0].update(score=0.5))
    dm.import_predictions(partly_labeled_dataset, writable_scenes / "predictions.json", FIELD, overwrite=True)
    assert {
        i: v
        for i, v in zip(
            get_values(partly_labeled_dataset, "id"), get_values(partly_labeled_dataset, "review_at"), strict=True
        )
        if v
    } == before
    assert partly_labeled_dataset.to_patches(FIELD).select(ids[0]).first()[FIELD].bounding_box == [0.1, 0.1, 0.2, 0.2]
    assert not set(build_test_queue(partly_labeled_dataset).values("id")) & set(ids)
    dm.delete_run(partly_labeled_dataset, "dualmem")
    report = dm.run(
        partly_labeled_dataset,
        FIELD,
        known_classes=KNOWN,
        calibration=partly_labeled_dataset[:54],
        embeddings=writable_scenes / "vectors.npz",
    )
    assert len(report.filter.calibration.scores) == len(fitted_filter.calibration.scores) and report.images == 0
    assert get_values(partly_labeled_dataset, "review_class").count("kite") == 10


def test_saving_stale_queue_view_keeps_decisions(partly_labeled_dataset):
    stale_view, review = build_test_queue(partly_labeled_dataset), dm.Review(partly_labeled_dataset, FIELD)
    review.judge(stale_view[:5], "novel", "kite")
    stale_view.save()
    assert sum(group.reviewed for group in review.groups()) == 5
    dm.apply_filter(partly_labeled_dataset, FIELD)
    assert get_values(partly_labeled_dataset, "review_class").count("kite") == 5
    stale_view.save()
    assert review.undo() == 5


def test_search_by_example_finds_the_example_first(partly_labeled_dataset):
    label_id = build_test_queue(partly_labeled_dataset).values("id")[7]
    assert dm.search_queue(partly_labeled_dataset, FIELD, like=label_id, size=3).values("id")[0] == label_id


def test_audit_calibrates_on_reviewed_prefix(fitted_dataset, tags):
    dataset, review = fitted_dataset, dm.Review(fitted_dataset, FIELD)
    dataset.clear_sample_field("ground_truth")

    def review_boxes(view):
        pairs = zip(*view.values(["id", f"{FIELD}.source_id"]), strict=True)
        review.record({i: ("novel" if tags[source] == "pos" else "background", None) for i, source in pairs})

    audit_view = dm.build_audit(dataset, FIELD, size=40)
    assert set(audit_view.values(f"{FIELD}.dualmem_suppressed")) == {True, False}
    review_boxes(audit_view.exclude(audit_view[10:].first().id))
    partial_result = dm.calibrate_from_audit(dataset, FIELD)
    assert (
        (partial_result.reviewed, partial_result.filter) == (10, None)
        and partial_result.needed >= 12
        and "more novel" in partial_result.summary
    )
    review_boxes(dm.build_audit(dataset, FIELD, size=200))
    final_result = dm.calibrate_from_audit(dataset, FIELD)
    assert final_result.reviewed == 239 and len(final_result.filter.calibration.scores) == final_result.novel
    suppression_flags = zip(get_values(dataset, "source_id"), get_values(dataset, "dualmem_suppressed"), strict=True)
    assert np.mean([is_suppressed for source, is_suppressed in suppression_flags if tags.get(source) == "pos"]) <= 0.1


@pytest.mark.slow
def test_groups_get_suggested_names_from_the_real_model(scenes):
    dataset = load_scenes(fo.Dataset(), scenes)
    dm.run(dataset, FIELD, known_classes=KNOWN, calibration=dataset[:54], embeddings=scenes / "vectors.npz")
    truth = dataset.clone()
    dataset[54:].clear_sample_field("ground_truth")
    names = ["hot air balloon", "kite", "mushroom", "traffic cone", "snowman", "flower"]
    queue_view = dm.build_queue(dataset, FIELD, size=24, vocabulary=names)
    true_labels = (
        truth.to_patches(FIELD).select(queue_view.values("id"), ordered=True).values(f"{FIELD}.dualmem_match_label")
    )
    title_label_pairs = [
        (title, label)
        for title, label in zip(queue_view.values(f"{FIELD}.dualmem_group"), true_labels, strict=True)
        if title != "unsorted"
    ]
    assert (
        len(title_label_pairs) > 12
        and np.mean([bool(label) and title.endswith(f"{label}?") for title, label in title_label_pairs]) > 0.8
    )
    assert (
        true_labels[queue_view.values("id").index(dm.search_queue(dataset, FIELD, text="snowman").first().id)]
        == "snowman"
    )


@pytest.fixture
def added_verdict(monkeypatch):
    """Extend `Verdict` as the line `UNSURE = "unsure", False, False, False, False` would."""
    member = Verdict.__new_member__(Verdict, "unsure", False, False, False, False)
    member._name_ = "UNSURE"
    monkeypatch.setitem(Verdict._member_map_, "UNSURE", member)
    monkeypatch.setitem(Verdict._value2member_map_, "unsure", member)
    monkeypatch.setattr(Verdict, "_member_names_", [*Verdict._member_names_, "UNSURE"])
    return member


@pytest.mark.parametrize("is_discovery", [False, True])
def test_new_verdict_is_stored_and_does_not_train_ranker(
    partly_labeled_dataset, added_verdict, monkeypatch, is_discovery
):
    dataset = partly_labeled_dataset
    field, key = ("found", "discovery") if is_discovery else (FIELD, "dualmem")
    if is_discovery:
        dm.discover(dataset[54:58], field, key=key)
    negative_counts = []
    fit = GaussianProcessClassifier.fit

    def record_fit(candidates, is_novel, *args):
        negative_counts.append(int((~is_novel).sum()))
        return fit(candidates, is_novel, *args)

    def build_queue():
        return dm.build_queue(dataset, field, size=5, suggest_names=False, key=key)

    monkeypatch.setattr(GaussianProcessClassifier, "fit", record_fit)
    ids = build_queue().values("id")
    review = dm.Review(dataset, field, key=key)
    review.judge(ids, "unsure", "kite")
    assert get_values(dataset, "review_verdict", field).count("unsure") == 5
    assert not set(build_queue().values("id")) & set(ids)
    with pytest.raises(dm.DualMemError, match="no new class"):
        dm.promote(dataset, field, key=key)
    review.judge(ids, "background")
    build_queue()
    assert np.diff(negative_counts).tolist() == [0, 5]


@pytest.mark.parametrize(
    ("label", "expected"),
    [("kite?", ("novel", "kite")), ("car", ("known", "car")), ("Background", ("background", None)), ("", (None, None))],
)
def test_edited_label_is_same_decision_before_and_after_logging(partly_labeled_dataset, label, expected):
    dataset = partly_labeled_dataset
    label_id = build_test_queue(dataset).first().id
    edit_box(dataset, label_id, FIELD, label=label)
    review = dm.Review(dataset, FIELD)
    assert any(label_id in group.ids for group in review.groups()) == (expected[0] is None)
    boxes = read_run_context(dataset, review.run).boxes
    (row,) = np.flatnonzero(boxes.attrs["id"].astype(str) == label_id)
    assert (boxes.attrs["verdict"][row], boxes.attrs["class"][row]) == expected
    build_test_queue(dataset)
    (box,) = review.find_boxes([label_id])
    assert (box.get("review_verdict"), box.get("review_class")) == expected
