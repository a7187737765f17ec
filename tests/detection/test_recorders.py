import ast
import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import fiftyone as fo
import numpy as np
import pytest
from helpers import KNOWN, get_values, run_cli
from scipy.special import expit

import fiftyone_dualmem as dm
from fiftyone_dualmem.io.codecs import recorded

STEMS = ["000001", "2008_000001", "000000000001"]  # the first and the last are the same integer


def start_detector(detector_name, directory, stems):
    """Start a fake detector in an interpreter that has this one's libraries, but cannot import fiftyone_dualmem."""
    if not (directory / "fake_detectors.py").exists():
        assert run_cli("recorder", out=directory) is None
        shutil.copy(Path(__file__).parents[1] / "fake_detectors.py", directory)
    program = "import sys, runpy; sys.modules['fiftyone_dualmem'] = None; "
    program += "runpy.run_path('fake_detectors.py', run_name='__main__')"
    environment = {"PYTHONPATH": sysconfig.get_path("purelib")}
    command = [sys.executable, "-S", "-c", program, detector_name, "recorded", *stems]
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE)


@pytest.mark.parametrize("detector_name", ["prob", "hyp-ow", "detectron2"])
def test_recording_matches_evaluator_input(detector_name, empty_dataset, scenes, tmp_path):
    scored = json.loads(start_detector(detector_name, tmp_path, STEMS).communicate()[0])
    for stem in STEMS:
        empty_dataset.add_sample(fo.Sample(shutil.copy(scenes / "images/scene-001.jpg", tmp_path / f"{stem}.jpg")))
    dm.import_predictions(empty_dataset, tmp_path / "recorded", "predictions")
    labels, scores, boxes = (np.concatenate(column) for column in zip(*scored.values(), strict=True))
    assert get_values(empty_dataset, "label") == ["unknown" if n == 80 else f"class {n}" for n in labels]
    assert get_values(empty_dataset, "confidence") == pytest.approx(scores)
    stored = np.array(get_values(empty_dataset, "bounding_box")) * [512, 384, 512, 384]
    assert np.hstack([stored[:, :2], stored[:, :2] + stored[:, 2:]]) == pytest.approx(boxes, abs=0.01)
    assert empty_dataset.has_sample_field("predictions.detections.detector_query") == (detector_name != "detectron2")


def test_concurrent_recorders_match_boxes_to_queries(tmp_path):
    for process in [start_detector("prob", tmp_path, STEMS[:2]), start_detector("prob", tmp_path, STEMS[1:])]:
        process.communicate()
    boxes = recorded.read_boxes(tmp_path / "recorded").boxes
    query = boxes.attrs["query"].astype(float)
    assert len(boxes) == 300 and query.shape[1] == 256
    assert boxes.xyxy[:, 2] - boxes.xyxy[:, 0] == pytest.approx(0.4 * 512 * expit(query[:, 2]), abs=0.1)
    assert boxes.attrs["objectness"] == pytest.approx(np.exp(-1.3 * query[:, 4] ** 2), abs=0.002)


def test_recorder_parses_as_python_3_6():
    source = (Path(dm.__file__).parent / "detection" / "recorder.py").read_text()
    assert ast.parse(source, feature_version=(3, 6)).body


@pytest.mark.parametrize(
    ("change", "message"),
    [({"boxes": np.ones((2, 4))}, "damaged"), ({"version": 2}, "newer"), ({"scores": [object()]}, "Cannot read")],
)
def test_invalid_recording_raises(tmp_path, change, message):
    valid_record = {
        "version": 1,
        "size": (9, 9),
        "classes": "",
        "unknown": 80,
        "boxes": [[0, 0, 1, 1]],
        "scores": [1],
        "labels": [0],
    }
    np.savez(tmp_path / "a.dualmem.npz", **valid_record | change)
    with pytest.raises(dm.DualMemError, match=rf"a\.dualmem\.npz.*{message}|{message}.*a\.dualmem\.npz"):
        recorded.read_boxes(tmp_path)


def test_probes_include_objectness_and_query_embeddings(dataset, scenes):
    dm.import_predictions(dataset, scenes / "predictions.json", detector_features=scenes / "vectors.npz")
    dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN)
    tags = dataset.values("predictions.detections.dualmem_tag")
    dataset.set_values("predictions.detections.objectness", [[float(tag == "pos") for tag in row] for row in tags])
    probes = dm.diagnose(dataset, "predictions").probes
    assert probes["objectness"].auroc == 1 and probes["detector_query"].auroc > 0.9
