"""Data that release 0.1.0 stored opens without loss, and the programs in its docs still run."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import fiftyone as fo
import numpy as np
import pytest
from helpers import (
    edit_box,
    edit_json,
    get_values,
    map_by_label_id,
    read_json,
)

import fiftyone_dualmem as dm

PRED_FIELD = "predictions"


V1 = Path(__file__).parents[1] / "data" / "v1"
EXPECTED = read_json(V1 / "expected.json")


@pytest.fixture
def stored_dataset(tmp_path):
    shutil.unpack_archive(V1 / "dataset.zip", tmp_path / "dataset")
    dataset = fo.Dataset.from_dir(str(tmp_path / "dataset"), fo.types.FiftyOneDataset)
    yield dataset
    dataset.delete()


def test_stored_dataset_keeps_filter_results_decisions_and_promoted_labels(stored_dataset, tmp_path):
    def read_state():
        attributes = [
            "dualmem_score",
            "dualmem_suppressed",
            "dualmem_stamp",
            "dualmem_rank",
            "review_log",
            "review_class",
        ]
        return [get_values(stored_dataset, name) for name in attributes], stored_dataset.values("next_task.detections")

    before = read_state()
    exported = dm.export_training_set(
        stored_dataset, "next_task", tmp_path / "a", labelled_images=True, unfinished=True
    )
    evaluation_labels = get_values(stored_dataset[24:30], "label", "next_task")  # evaluation images are not exported
    excluded_count = sum(name in stored_dataset.classes["next_task"] for name in evaluation_labels)
    assert exported.boxes == EXPECTED["training_boxes"] - excluded_count
    report = dm.evaluate_filter(stored_dataset, PRED_FIELD).to_dict()
    assert {name: report[name] for name in EXPECTED["report"]} == EXPECTED["report"]
    assert (
        stored_dataset.get_run_info("dualmem").config.format_version == 2
        and len(stored_dataset.list_saved_views()) == 5
    )
    assert (
        dm.fit_filter(stored_dataset[:22], PRED_FIELD, alpha=0.25).version
        == dm.list_runs(stored_dataset).runs[0].filter_id
    )
    assert dm.promote(stored_dataset, PRED_FIELD).new_classes == {"kite": 4} and read_state() == before
    assert dm.Review(stored_dataset, PRED_FIELD, reviewer="script").undo() == 2


def test_promote_keeps_edited_label(stored_dataset):
    box = next(
        key for key, origin in map_by_label_id(stored_dataset, "origin", "next_task").items() if origin == "review"
    )
    edit_box(stored_dataset, box, "next_task", label="car")
    for _ in range(2):
        dm.promote(stored_dataset, PRED_FIELD)
        assert map_by_label_id(stored_dataset, "label", "next_task")[box] == "car"


def test_stored_detector_predicts_same_boxes(stored_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("DUALMEM_FLOAT32", "1")
    shutil.unpack_archive(V1 / "detector.zip", tmp_path)
    edit_json(tmp_path / "head" / "detector.json", lambda config: config.update(frozen=str(tmp_path / "frozen")))
    boxes = dm.detect(stored_dataset[:2], tmp_path / "head", "found").boxes
    assert np.column_stack([boxes.xyxy, boxes.confidence]) == pytest.approx(np.array(EXPECTED["detected"]), abs=0.02)


@pytest.mark.slow
def test_documented_programs_run_unchanged(tmp_path, monkeypatch, plugin):
    """Only each page's preconditions run between the programs. A program that needs a server is skipped."""
    from fiftyone_dualmem.demo import generate

    programs = re.findall(r"```python\n(.*?)```", (V1 / "programs.md").read_text(), re.DOTALL)
    sdk, serving, metrics, metric, compare, queue, review, promote, audit, hand_off, _, readme = programs
    scenes = generate(tmp_path, 36)
    edit_json(
        scenes.annotations.rename(tmp_path / "instances.json"),
        lambda content: content["categories"][1].update(name="dog"),
    )
    edit_json(tmp_path / "instances.json", lambda content: content["categories"][2].update(name="person"))
    edit_json(
        scenes.predictions,
        lambda content: content["categories"][1].update(name="dog") or content["categories"][2].update(name="person"),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("webbrowser.open", lambda url: None)
    monkeypatch.setattr("fiftyone_dualmem.review.api.queue.load_default_vocabulary", lambda: ["kite", "snowman"])
    namespace = {
        "image": scenes.images / "scene-001.jpg",
        "boxes_xyxy": [[9, 9, 99, 99]],
        "scores": [0.5],
        "is_unknown": [True],
    }

    exec(sdk.replace("[:800]", "[:32]"), namespace)
    dataset = namespace["dataset"]
    for path in ("filter.safetensors", "cleaned/filter.safetensors"):
        namespace["fitted"].save(path)
    for key in ("prob", "owdetr"):
        dm.tag_unknowns(dataset, PRED_FIELD, known_classes="m-owodb/t1", key=key)
    for program in (serving, metrics, metric, compare):
        exec(program, namespace)
    dataset[32:].clear_sample_field("ground_truth")
    exec(readme.replace('"car"])', '"car"], alpha=0.2)'), namespace)
    exec(queue, namespace)
    exec(review, namespace)
    namespace["review"].judge(namespace["queue"], "novel", "kite")
    exec(upgrade_program(promote), namespace)
    assert (tmp_path / "task2" / "classes.txt").read_text().split()[-1] == "kite"
    shutil.rmtree("task2")
    for program in (audit, hand_off):
        exec(upgrade_program(program), namespace)
    assert namespace["keep"].shape == (1,) and namespace["report"].filter.alpha == 0.2
    dataset.delete()


def upgrade_program(program):
    """Apply the changelog's upgrade step for a training set that was never checked."""
    return program.replace('format="voc")', 'format="voc", unfinished=True)')


def test_mypy_resolves_every_public_name(tmp_path):
    lines = ["import fiftyone_dualmem as dm", *(f"reveal_type(dm.{name})" for name in dm.__all__), "dm.promot(1)"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--no-site-packages",
        "--ignore-missing-imports",
        "user.py",
    ]
    (tmp_path / "fiftyone_dualmem").symlink_to(Path(dm.__file__).parent)
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert output.count('Revealed type is "def (') == len(dm.__all__) >= 43
    assert 'has no attribute "promot"' in output and all(getattr(dm, name) for name in dm.__all__)
