"""Discovery, with the real models on a few generated scenes."""

import shutil

import fiftyone as fo
import fiftyone.operators as foo
import numpy as np
import pytest
from fiftyone import ViewField as F
from helpers import (
    KNOWN,
    assert_raises_without_changes,
    get_values,
    map_by_label_id,
    read_csv,
    run_cli,
    snapshot_dataset,
)
from PIL import Image
from scipy.optimize import minimize
from scipy.special import expit

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.demo import generate
from fiftyone_dualmem.discovery import owl_proposer
from fiftyone_dualmem.discovery.api.proposers import PROPOSERS
from fiftyone_dualmem.plugin import NAME
from fiftyone_dualmem.review import gaussian_process

P = "predictions"


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    generate(directory := tmp_path_factory.mktemp("few"), images=10, seed=3)
    return directory


@pytest.fixture
def labeled_dataset(empty_dataset, demo_directory):
    """`hidden` has every label, `ground_truth` the known classes', and `yolo` a detector's boxes."""
    dataset = empty_dataset
    dm.import_files(
        dataset,
        demo_directory / "images",
        demo_directory / "predictions.json",
        demo_directory / "annotations.json",
        pred_field="yolo",
        gt_field="hidden",
    )
    known = dataset.filter_labels("hidden", F("label").is_in(KNOWN), only_matches=False)
    known.clone_sample_field("hidden", "ground_truth")
    return dataset


@pytest.fixture
def discovered(labeled_dataset):
    dm.discover(labeled_dataset, P, known_field="yolo", gt_field="ground_truth")
    return labeled_dataset


def match_objects(dataset, queue, field=P):
    """For each queued box, the labeled object that it is on, or None."""
    accepted = []
    for sample_id, box in zip(*queue.values(["sample_id", f"{field}.bounding_box"]), strict=True):
        hidden_objects = dataset[sample_id].hidden.detections
        overlap = compute_iou(
            to_xyxy(np.array(box)), to_xyxy(np.array([hidden_object.bounding_box for hidden_object in hidden_objects]))
        )
        accepted.append(hidden_objects[overlap.argmax()] if overlap.max() >= 0.5 else None)
    return accepted


def review_next_queue(dataset, size):
    return review_all(dataset, dm.build_queue(dataset, P, size=size))


def test_from_known_labels_to_a_training_set(discovered, tmp_path):
    hidden = [name for name in get_values(discovered, "label", "hidden") if name not in KNOWN]
    accepted = [hidden_object for _ in range(3) for hidden_object in review_next_queue(discovered, len(hidden) // 2)]
    assert not {hidden_object.label for hidden_object in accepted} & set(KNOWN)
    assert len(accepted) == len({hidden_object.id for hidden_object in accepted}) >= 0.8 * len(hidden)
    finished = dm.finish_images(discovered, P)
    promoted = dm.promote(discovered, P)
    assert promoted.known_classes[:3] == KNOWN and sum(promoted.new_classes.values()) == len(accepted)
    assert finished.images >= 8
    dm.export_training_set(discovered, "next_task", tmp_path / "set", unfinished=True)
    assert len(list((tmp_path / "set").rglob("*.jpg"))) == finished.images

    check = dm.build_check(discovered, boxes=5, images=5)
    dm.Review(discovered, P).judge(check.boxes[:1], "novel", "zeppelin")
    assert "before the class zeppelin was added" in dm.promote(discovered, P).summary


def review_all(dataset, queue, field=P):
    hidden_objects = match_objects(dataset, queue, field)
    verdicts = [
        ("novel", hidden_object.label) if hidden_object else ("background", None) for hidden_object in hidden_objects
    ]
    dm.Review(dataset, field, reviewer="script").record(dict(zip(queue.values("id"), verdicts, strict=True)))
    return [hidden_object for hidden_object in hidden_objects if hidden_object]


def test_emptying_one_queue_finishes_the_images_and_an_undo_reopens_them(discovered):
    accepted = review_next_queue(discovered, 10)
    queue = dm.complete_classes(discovered, P)
    queued_sample_ids = set(queue.values("sample_id"))
    assert not queued_sample_ids & set(discovered.exists(f"{P}.finished_at").values("id"))
    accepted += review_all(discovered, queue)
    assert queued_sample_ids <= set(discovered.match(F(f"{P}.finished_by") == "script").values("id"))
    names = {hidden_object.label for hidden_object in accepted[:10]}
    assert sum(hidden_object.label in names for hidden_object in accepted) >= 0.85 * sum(
        name in names for name in get_values(discovered, "label", "hidden")
    )
    assert not len(dm.complete_classes(discovered, P, classes=sorted(names)))
    dm.Review(discovered, P, reviewer="script").undo()
    assert not queued_sample_ids & set(discovered.exists(f"{P}.finished_at").values("id"))


def test_completing_a_stream_keeps_its_metrics(labeled_dataset):
    dm.tag_unknowns(labeled_dataset, "yolo", "hidden", known_classes=KNOWN, key="measured")
    before = dm.evaluate_filter(labeled_dataset, "yolo", key="measured").raw
    dm.tag_unknowns(labeled_dataset, "yolo", "ground_truth", known_classes=KNOWN, known_only=labeled_dataset)
    sample = labeled_dataset.match(F("hidden.detections.label").contains("mushroom")).first()
    first = next(hidden_object for hidden_object in sample.hidden.detections if hidden_object.label == "mushroom")
    dm.Review(labeled_dataset, "yolo").draw(sample.id, first.bounding_box, "mushroom")
    accepted = review_all(labeled_dataset, dm.complete_classes(labeled_dataset, "yolo"), "yolo")
    mushrooms = get_values(labeled_dataset, "label", "hidden").count("mushroom")
    assert sum(hidden_object.label == "mushroom" for hidden_object in accepted) == mushrooms - 1
    assert dm.promote(labeled_dataset, "yolo", classes="mushroom").new_classes == {"mushroom": mushrooms}
    assert dm.evaluate_filter(labeled_dataset, "yolo", key="measured").raw == before


def test_a_bad_box_is_no_background_and_keeps_its_image_open(discovered):
    queue = dm.build_queue(discovered, P, size=1)
    [hidden_object] = match_objects(discovered, queue)
    box, image = queue.first().id, discovered.select(queue.values("sample_id"))
    review = dm.Review(discovered, P)
    review.judge(box, "bad box", hidden_object.label)
    assert dm.finish_images(image, P).waiting == 1
    review.redraw(box, hidden_object.bounding_box)
    assert dm.finish_images(image, P).images == 1
    dm.promote(discovered, P)
    reviewed = discovered.filter_labels("next_task", F("origin") == "review")
    assert np.allclose(get_values(reviewed, "bounding_box", "next_task"), [hidden_object.bounding_box], atol=1e-5)


@pytest.mark.slow
def test_the_end_of_completing_names_an_image_that_a_bad_box_keeps_open(discovered, caplog):
    review_next_queue(discovered, 8)
    queue = dm.build_queue(discovered, P, size=1)
    image = discovered.select(queue.values("sample_id"))
    review = dm.Review(discovered, P)
    review.judge(queue, "bad box")
    while len(queue := dm.complete_classes(image, P)):
        review.judge(queue, "background")
    assert f"on 1 image ({image.first().filename})" in caplog.text


@pytest.mark.slow
def test_a_loose_box_is_promoted_tighter_and_stays_as_it_was_judged(labeled_dataset):
    sample = labeled_dataset.match(F("hidden.detections.label").contains("balloon")).first()
    truth = np.array(
        next(
            hidden_object for hidden_object in sample.hidden.detections if hidden_object.label == "balloon"
        ).bounding_box
    )
    loose = truth + np.tile(truth[2:], 2) * [-0.1, -0.1, 0.2, 0.2]
    sample.yolo.detections.append(box := fo.Detection(label="unknown", bounding_box=loose.tolist()))
    sample.save()
    dm.Review(labeled_dataset, "yolo").judge(box.id, "novel", "balloon")
    assert [dm.tighten_boxes(labeled_dataset, "yolo") for _ in range(2)] == [1, 0]
    dm.promote(labeled_dataset, "yolo")
    [tight] = get_values(
        labeled_dataset.filter_labels("next_task", F("label") == "balloon"), "bounding_box", "next_task"
    )
    assert compute_iou(to_xyxy(np.array(tight)), to_xyxy(truth)) > 0.8
    assert map_by_label_id(labeled_dataset, "bounding_box", "yolo")[box.id] == loose.tolist()


def test_the_operator_discovers_and_the_queue_follows(labeled_dataset, plugin):
    def run_operator(name, **params):
        return foo.get_operator(f"{NAME}/{name}")(labeled_dataset, **params)["summary"]

    assert "ready on 10 images" in run_operator("discover", known_field="yolo", gt_field="ground_truth")
    assert "8 boxes to review" in run_operator("build_queue", size=8)
    review = dm.Review(labeled_dataset, P)
    review.accept(review.groups()[0].title)
    assert "to review" in run_operator("complete_classes")


def test_field_holds_only_queued_and_edited_boxes(discovered):
    known = len(get_values(discovered, "id"))
    assert known == sum(label != "unknown" for label in get_values(discovered, "label", "yolo"))
    queue = dm.build_queue(discovered, P, size=30)
    ids, samples, probabilities = queue.values(["id", "sample_id", f"{P}.dualmem_chance"])
    assert len(get_values(discovered, "id")) == known + 30 and all(0 < probability < 1 for probability in probabilities)
    assert dm.build_queue(discovered, P, size=30).values("id") == ids

    dm.Review(discovered, P).judge(ids[-1], "background")
    for n, change in ((-2, {"tags": ["odd"]}), (-3, {"bounding_box": [0, 0, 0.1, 0.1]}), (-4, {"note": "a bird?"})):
        sample = discovered[samples[n]]
        sample.reload()
        box = next(box for box in sample[P].detections if box.id == ids[n])
        for name, value in change.items():
            box[name] = value
        sample.save()
    new = dm.build_queue(discovered, P, size=3).values("id")
    unknown = discovered.filter_labels(P, F("label") == "unknown")
    assert set(get_values(unknown, "id")) == {*new, *ids[-4:]}

    before = snapshot_dataset(discovered)
    assert dm.discover(discovered, P).new_images == 0
    assert snapshot_dataset(discovered) == before


def test_a_box_that_a_new_queue_dropped_still_takes_its_verdict(discovered):
    dm.build_queue(discovered, P, size=30)
    service = dm.ReviewDesk(discovered, "kim", "a browser")
    tile = service.page(30)["tiles"][-1]
    dm.build_queue(discovered, P, size=1)
    assert tile["id"] not in get_values(discovered, "id")
    service.save("one", [tile | {"verdict": "novel", "name": "ant"}])
    assert map_by_label_id(discovered, "review_class")[tile["id"]] == "ant" and "ant" in service.learn()["left"]


def test_drawn_box_ranks_its_class_higher_and_is_promoted(discovered):
    first = match_objects(discovered, dm.build_queue(discovered, P, size=6))
    counts = {name: n for name, n in discovered.count_values("hidden.detections.label").items() if name not in KNOWN}
    name = max(counts, key=lambda name: counts[name] - 2 * sum(bool(match) and match.label == name for match in first))
    sample = discovered.match(F("hidden.detections.label").contains(name)).first()
    hidden_object = next(hidden_object for hidden_object in sample.hidden.detections if hidden_object.label == name)
    sample[P].detections.append(fo.Detection(label=name, bounding_box=hidden_object.bounding_box))
    sample.save()

    queue = dm.build_queue(discovered, P, size=6)
    groups = queue.values(f"{P}.dualmem_group")
    same_class_boxes = [
        (match.id, group)
        for match, group in zip(match_objects(discovered, queue), groups, strict=True)
        if match and match.label == name
    ]
    assert len(same_class_boxes) > sum(bool(match) and match.label == name for match in first)
    assert all(label_id != hidden_object.id and group == f"{name}?" for label_id, group in same_class_boxes)
    assert dm.promote(discovered, P).new_classes == {name: 1}


def test_a_known_class_is_not_suggested_on_an_image_that_has_its_labels(discovered):
    queue = dm.build_queue(discovered, P, size=30, vocabulary=["tree", "asteroid"])
    assert set(queue.values(f"{P}.dualmem_group")) == {"asteroid?"}


def test_expected_name_ranks_higher_and_excludes_no_class(discovered):
    def classes(size):
        return [
            hidden_object.label
            for hidden_object in match_objects(discovered, dm.build_queue(discovered, P, size=size))
            if hidden_object
        ]

    plain = classes(5)
    everything = set(classes(30))
    dm.discover(discovered, P, names=["flower"])
    assert classes(5).count("flower") > plain.count("flower")
    assert set(classes(30)) >= everything


@pytest.mark.slow
def test_discover_resumes_after_interruption_and_adds_images(labeled_dataset, demo_directory, tmp_path, monkeypatch):
    dm.discover(labeled_dataset[:9], P)
    for n, path in enumerate(sorted((demo_directory / "images").iterdir())[:2]):
        Image.open(path).convert("L").save(tmp_path / f"grey-{n}.png")
    (tmp_path / "broken.jpg").write_bytes(b"no image")
    dm.import_images(labeled_dataset, tmp_path)
    propose = owl_proposer.propose_boxes

    def propose_until_interrupted(workers, images):
        yield next(propose(workers, images))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owl_proposer, "propose_boxes", propose_until_interrupted)
        dm.discover(labeled_dataset, P)
    done = dm.discover(labeled_dataset, P)
    assert (done.images, done.unreadable, done.known_classes) == (12, ["broken.jpg"], []) and done.new_images <= 2
    grey = labeled_dataset.match(F("filepath").contains_str("grey"))
    assert set(dm.build_queue(grey, P, size=5).values("sample_id")) <= set(grey.values("id"))
    assert dm.finish_images(labeled_dataset, P).images == 0


@pytest.mark.slow
def test_tiling_finds_small_objects_on_large_image(demo_directory, tmp_path, empty_dataset):
    small = fo.Dataset()
    dm.import_files(small, demo_directory / "images", annotations=demo_directory / "annotations.json")
    sample = small.first()
    canvas = Image.new("RGB", (2800, 700), "lightgrey")
    canvas.paste(image := Image.open(sample.filepath), (2000, 200))
    canvas.save(tmp_path / "wide.jpg")
    dm.import_images(empty_dataset, tmp_path)
    dm.discover(empty_dataset, P)
    queued = to_xyxy(np.array(dm.build_queue(empty_dataset, P, size=30).values(f"{P}.bounding_box"))) * [
        2800,
        700,
        2800,
        700,
    ]
    hidden_objects = to_xyxy(np.array([hidden_object.bounding_box for hidden_object in sample.ground_truth.detections]))
    hidden_objects = hidden_objects * np.tile(image.size, 2) + [2000, 200, 2000, 200]
    assert (compute_iou(hidden_objects[:, None], queued).max(axis=1) >= 0.5).mean() >= 0.75
    small.delete()


class FixedBoxProposer:
    def get_fingerprint(self, context):
        return 0

    def propose(self, context, index):
        images = context.boxes.images
        xyxy = np.array([[0.01, 0.02, 0.03, 0.04]]) * np.tile(images.size[0], 2)
        return index.embed_boxes(Boxes(images, np.array([0]), xyxy, np.array([""], dtype=object), np.array([0.99])))


def test_registered_proposer_adds_boxes_to_queue(discovered, monkeypatch):
    def is_queued():
        boxes = dm.build_queue(discovered, P, size=30).values(f"{P}.bounding_box")
        return any(np.allclose(box, [0.01, 0.02, 0.02, 0.02], atol=1e-4) for box in boxes)

    assert not is_queued()
    monkeypatch.setitem(PROPOSERS, "fixed", FixedBoxProposer())
    assert is_queued()


def test_validation_error_changes_nothing(labeled_dataset):
    for message, arguments in {
        "holds other boxes.*known_field='yolo'": {"pred_field": "yolo"},
        "no Detections field 'yolov8'": {"known_field": "yolov8"},
        "'hose' matches no label.*house": {"gt_field": "ground_truth", "known_classes": ["hose"]},
    }.items():
        with assert_raises_without_changes(labeled_dataset, message):
            dm.discover(labeled_dataset, **arguments)


def test_the_command_line_needs_only_images(demo_directory, tmp_path):
    images = shutil.copytree(demo_directory / "images", tmp_path / "images")
    assert run_cli("discover", images=images, dataset="found-by-command", names="kite") is None
    assert run_cli("queue", dataset="found-by-command", size=12, out=tmp_path / "queue") is None
    assert len(read_csv(tmp_path / "queue" / "queue.csv")) == 12
    fo.delete_dataset("found-by-command")


def test_classifier_matches_posterior_mode():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(40, 5)).astype(np.float32)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    boxes = gaussian_process.Candidates(embeddings, rng.normal(size=(40, 3)).astype(np.float32), rng.normal(size=40))
    is_novel = embeddings[:, 0] + rng.normal(0, 0.3, 40) > 0
    root = np.linalg.cholesky(gaussian_process._compute_kernel(boxes, boxes).astype(float))

    def compute_loss(hidden):
        logits = boxes.prior_logits + root @ hidden
        return np.logaddexp(0, np.where(is_novel, -logits, logits)).sum() + hidden @ hidden / 2

    expected = expit(boxes.prior_logits + root @ minimize(compute_loss, np.zeros(40)).x)
    classifier = gaussian_process.GaussianProcessClassifier.fit(boxes, is_novel)
    assert expit(classifier.predict_logits(boxes)) == pytest.approx(expected, abs=0.01)
    assert (
        classifier.predict_std(boxes)
        < gaussian_process.GaussianProcessClassifier.fit(boxes[:0], is_novel[:0]).predict_std(boxes)
    ).all()
