"""Everything that commit bc373b8 stored opens without loss."""

import fiftyone as fo
import numpy as np
import pytest
from helpers import edit_box, get_values, map_by_label_id, read_json
from released import V2_EXPECTED, load_v2_dataset, unpack_v2_archive

import fiftyone_dualmem as dm

FILTERING = V2_EXPECTED["filtering"]
DISCOVERY = V2_EXPECTED["discovery"]


@pytest.fixture
def filtering_dataset(tmp_path):
    dataset = load_v2_dataset("filtering", tmp_path / "filtering")
    yield dataset
    dataset.delete()


@pytest.fixture
def discovery_dataset(tmp_path):
    dataset = load_v2_dataset("discovery", tmp_path / "discovery")
    yield dataset
    dataset.delete()


@pytest.fixture
def files_directory(tmp_path):
    return unpack_v2_archive("files", tmp_path / "files")


def assert_contains(actual, expected, path=""):
    """Assert that `actual` has every key of the JSON value `expected`, with equal numbers. Sentences may differ."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}.{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-6), path
    elif not (isinstance(expected, str) and expected.endswith(".")):
        assert actual == expected, path


def get_box_values(dataset, field, attributes):
    columns = [get_values(dataset, attribute, field) for attribute in ("id", *attributes)]
    return {box_id: row for box_id, *row in zip(*columns, strict=True)}


def get_decisions(dataset):
    rows = get_box_values(dataset, "found", ["review_verdict", "review_class", "bounding_box"])
    return {box_id: row for box_id, row in rows.items() if row[0]}


def test_runs_keep_their_settings_filters_and_saved_views(filtering_dataset):
    runs = {run.key: run for run in dm.list_runs(filtering_dataset).runs}
    for key, expected in FILTERING["filters"].items():
        assert_contains(runs[key].settings, expected["run_settings"])
        assert_contains(dm.get_filter(filtering_dataset, key).describe(), expected["description"])
    for name, sample_count in FILTERING["saved_views"].items():
        assert len(filtering_dataset.load_saved_view(name)) == sample_count


def test_stored_scores_are_current_and_give_the_same_report_and_queue(filtering_dataset, files_directory):
    attributes = ["dualmem_score", "dualmem_suppressed", "dualmem_stamp", "review_verdict", "review_class"]
    before = get_box_values(filtering_dataset, "predictions", attributes)
    assert dm.apply_filter(filtering_dataset, "predictions").embedded.computed == 0
    assert get_box_values(filtering_dataset, "predictions", attributes) == before
    report = dm.evaluate_filter(filtering_dataset, "predictions").to_dict()
    expected = read_json(files_directory / "report" / "report.json")
    assert report.keys() >= expected.keys()
    keys = ["images", "tags", "evaluation_tags", "objects", "raw", "filtered", "by_cut", "filter", "sweep"]
    assert_contains(report, {key: expected[key] for key in keys})
    methods = dm.compare_methods(filtering_dataset, "predictions").to_dict()["methods"]
    assert all(list(row) == ["cut", "removed", "gain", "lost_by_size", "auroc"] for row in methods.values())
    queue = dm.build_queue(filtering_dataset, "predictions", size=8, suggest_names=False)
    assert queue.values("id") == FILTERING["next_queue_ids"]
    assert dm.Review(filtering_dataset, "predictions", reviewer="script").undo() == 2


def test_fitting_from_scratch_gives_the_same_filter_id(filtering_dataset, files_directory):
    options = {"preset": "paper", "embeddings": files_directory / "vectors.npz", "key": "refit"}
    dm.tag_unknowns(filtering_dataset, "predictions", known_classes=["car", "house", "tree"], key="refit")
    fitted_filter = dm.fit_filter(filtering_dataset[:28], "predictions", alpha=0.25, **options)
    assert fitted_filter.id == FILTERING["filters"]["paper"]["id"]
    fitted_filter = dm.fit_filter(filtering_dataset[:28], "predictions", alpha=0.25)
    assert fitted_filter.version == FILTERING["filters"]["dualmem"]["version"]


@pytest.mark.parametrize("key", ["dualmem", "paper", "unlabeled"])
def test_filter_file_scores_and_selects_the_same_boxes(key, files_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("DUALMEM_FLOAT32", "1")
    image = unpack_v2_archive("filtering", tmp_path / "dataset") / "data" / "scene-040.jpg"
    fitted_filter = dm.load_filter(files_directory / f"{key}.safetensors")
    expected = FILTERING["filters"][key]
    request = FILTERING["request"] | ({"vectors": FILTERING["request_embeddings"]} if key == "paper" else {})
    assert np.nan_to_num(fitted_filter.score(image, **request)) == pytest.approx(expected["scores"], abs=0.02)
    indices, probabilities = fitted_filter.objects(image, **request)
    assert indices.tolist() == expected["object_indices"]
    assert probabilities == pytest.approx(expected["object_probabilities"], abs=0.02)
    assert (fitted_filter.object_selector is not None) == (key != "unlabeled")


def test_discovery_keeps_its_proposals_decisions_and_finished_images(discovery_dataset):
    assert_contains(dm.list_runs(discovery_dataset).runs[0].settings, DISCOVERY["run_settings"])
    for name, sample_count in DISCOVERY["saved_views"].items():
        assert len(discovery_dataset.load_saved_view(name)) == sample_count
    discovered = dm.discover(discovery_dataset, "found")
    assert (discovered.images, discovered.new_images) == (14, 0)
    queue_ids = dm.build_queue(discovery_dataset, "found", size=5).values("id")
    assert len(queue_ids) == 5 and not set(queue_ids) & set(DISCOVERY["decisions"])
    decisions = get_decisions(discovery_dataset)
    assert decisions == DISCOVERY["decisions"]
    assert discovery_dataset.exists("found.finished_at").values("id") == DISCOVERY["finished_image_ids"]
    box_ids = DISCOVERY["box_ids"]
    assert {name: decisions[box_id][:2] for name, box_id in box_ids.items() if box_id in decisions} == {
        "bad_box": ["bad box", "kite"],
        "known_with_class": ["known", "car"],
        "known_without_class": ["known", None],
        "replaced": ["bad box", "kite"],
        "redrawn": ["novel", "kite"],
        "reverted": ["background", None],
        "drawn": ["novel", "kite"],
    }


def test_undo_follows_the_stored_review_log(discovery_dataset):
    review = dm.Review(discovery_dataset, "found", reviewer="kim")
    box_ids = DISCOVERY["box_ids"]
    assert [review.undo() for _ in range(4)] == [1, 1, 1, 2]  # the drawn, moved, reverted and redrawn boxes
    retracted = {box_ids[name] for name in ("drawn", "reverted", "replaced", "redrawn")}
    assert get_decisions(discovery_dataset).keys() == DISCOVERY["decisions"].keys() - retracted


def test_promoted_field_keeps_its_labels_check_and_splits(discovery_dataset, files_directory, tmp_path):
    promoted = dm.promote(discovery_dataset, "found")
    assert (promoted.known_classes, promoted.new_classes) == (DISCOVERY["known_classes"], DISCOVERY["new_classes"])
    labels = get_box_values(discovery_dataset, "next_task", ["label", "origin", "bounding_box"])
    assert {box_id: labels.get(box_id) for box_id in DISCOVERY["promoted_labels"]} == DISCOVERY["promoted_labels"]
    dm.export_training_set(discovery_dataset, "next_task", tmp_path / "set", format="yolo", unfinished=True)
    for split, names in DISCOVERY["training_splits"].items():
        assert sorted(path.name for path in (tmp_path / "set" / "images" / split).iterdir()) == names
    dm.export_training_set(discovery_dataset[:8], "next_task", tmp_path / "checked", format="yolo", unfinished=True)
    quality = read_json(tmp_path / "checked" / "quality.json")
    expected = read_json(files_directory / "quality.json")
    assert "12 boxes and 5 whole images" in quality["method"] and "12 boxes and 5 whole images" in expected["method"]
    for metric in ("missing", "wrong"):
        # The old release gave a class without a checked box the interval 0 to 0. It now has no estimate.
        estimated_classes = {name for name, estimate in expected[metric]["classes"].items() if estimate["high"]}
        assert quality[metric]["classes"].keys() >= estimated_classes
        assert quality[metric]["new_classes"].keys() == {"share", "low", "high"}
        assert quality[metric]["new_classes"]["share"] == expected[metric]["new_classes"]["share"]


def test_stored_checksums_protect_edited_label(discovery_dataset):
    box_id = next(key for key, (_, origin, _) in DISCOVERY["promoted_labels"].items() if origin == "review")
    edit_box(discovery_dataset, box_id, "next_task", label="car")
    dm.promote(discovery_dataset, "found")
    assert map_by_label_id(discovery_dataset, "label", "next_task")[box_id] == "car"


def test_pending_bulk_lot_is_accepted(discovery_dataset):
    review = dm.Review(discovery_dataset, "found", reviewer="script")
    titles = map_by_label_id(discovery_dataset, "dualmem_group", "found")
    review.record({box_id: ("known", titles[box_id]) for box_id in DISCOVERY["bulk_sample_ids"]})
    assert dm.accept_in_bulk(discovery_dataset, "found").accepted == DISCOVERY["bulk_accepted_count"] > 0


def test_yolo_hand_off_is_taken_back(discovery_dataset, files_directory):
    directory = files_directory / "hand-off"
    background_id = read_json(directory / ".hand-off.json")["classes"].index("background")
    for path in (directory / "labels").glob("*.txt"):
        lines = path.read_text().splitlines()
        path.write_text("".join(f"{background_id} {line.split(maxsplit=1)[1]}\n" for line in lines))
    dm.take_back(discovery_dataset, "found", directory, reviewer="kim")
    decisions = get_decisions(discovery_dataset)
    assert [decisions[box_id][0] for box_id in DISCOVERY["handed_off_ids"]] == ["background"] * 3


def test_detector_finds_the_same_boxes(filtering_dataset, files_directory, monkeypatch):
    monkeypatch.setenv("DUALMEM_FLOAT32", "1")
    boxes = dm.detect(filtering_dataset[:2], files_directory / "detector" / "head", "detected").boxes
    assert np.column_stack([boxes.xyxy, boxes.confidence]) == pytest.approx(np.array(V2_EXPECTED["detected"]), abs=0.02)


def test_recording_is_imported(empty_dataset, files_directory, tmp_path):
    image = unpack_v2_archive("discovery", tmp_path / "dataset") / "data" / "scene-001.jpg"
    empty_dataset.add_sample(fo.Sample(image.rename(tmp_path / "000001.jpg")))
    dm.import_predictions(empty_dataset, files_directory / "recording", "predictions")
    class_ids, scores, _ = V2_EXPECTED["recorded"]
    assert get_values(empty_dataset, "label") == ["unknown" if index == 80 else f"class {index}" for index in class_ids]
    assert get_values(empty_dataset, "confidence") == pytest.approx(scores)
