"""An exported filter, with the real model."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import fiftyone as fo
import numpy as np
import pytest
from helpers import KNOWN, load_scenes, read_json, run_cli

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import to_xyxy

SERVER_SCRIPT = """
import json, sys
for module in ("fiftyone", "torch", "timm", "scipy", "sklearn", "pandas", "plotly", "jinja2", "yaml", "psutil"):
    sys.modules[module] = None
import fiftyone_dualmem as dm
fitted = dm.load_filter(sys.argv[1], threads=1)
path, *boxes = json.load(sys.stdin)
image = open(path, "rb").read()
outputs = fitted.score(image, *boxes), fitted.keep(image, *boxes), fitted.objects(image, *boxes)[0]
print(json.dumps([output.tolist() for output in outputs] + [fitted.drift().found, fitted.promise]))
"""


@pytest.fixture(scope="module")
def filter_directory(scenes, tmp_path_factory):
    """Return a directory with `filter.safetensors` and its ONNX export."""
    directory = tmp_path_factory.mktemp("served")
    dataset = load_scenes(fo.Dataset(), scenes)
    dm.tag_unknowns(dataset, "predictions", known_classes=KNOWN)
    dm.fit_filter(dataset[:30], "predictions", critic="dinov2-fast", alpha=0.25).save(directory / "filter.safetensors")
    dataset.delete()
    assert run_cli("export-filter", filter=directory / "filter.safetensors", out=directory / "exported") is None
    return directory


@pytest.fixture(scope="module")
def requests(scenes):
    """Return the arguments of `keep` for four held-out images."""
    coco = read_json(scenes / "predictions.json")
    unknown_id = next(category["id"] for category in coco["categories"] if category["name"] == "unknown")
    arguments = []
    for image in coco["images"][-4:]:
        boxes = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        xyxy = to_xyxy(np.array([box["bbox"] for box in boxes])).tolist()
        is_unknown = [box["category_id"] == unknown_id for box in boxes]
        arguments.append(
            [str(scenes / "images" / image["file_name"]), xyxy, [box["score"] for box in boxes], is_unknown]
        )
    return arguments


@pytest.mark.slow
def test_onnx_matches_torch_without_fiftyone_or_torch(filter_directory, requests, monkeypatch):
    command = [sys.executable, "-c", SERVER_SCRIPT, filter_directory / "exported"]
    process = subprocess.run(command, input=json.dumps(requests[0]), capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    scores, keep, objects, has_drift, guarantee = json.loads(process.stdout)

    monkeypatch.setenv("DUALMEM_FLOAT32", "1")
    fitted_filter = dm.load_filter(filter_directory / "filter.safetensors")
    assert scores == pytest.approx(fitted_filter.score(*requests[0]).tolist(), abs=0.02, nan_ok=True)
    assert keep == fitted_filter.keep(*requests[0]).tolist() and not all(keep)
    assert objects == fitted_filter.objects(*requests[0])[0].tolist()
    assert (has_drift, guarantee) == (False, fitted_filter.promise)


@pytest.mark.slow
def test_batch_matches_single_image_calls(filter_directory, requests):
    fitted_filter = dm.load_filter(filter_directory / "exported")
    batch = [*requests[:2], [np.zeros((9, 9, 3), np.uint8), [], [], []], *requests[2:]]
    columns = list(zip(*batch, strict=True))
    for output, request in zip(fitted_filter.score_batch(*columns), batch, strict=True):
        assert output == pytest.approx(fitted_filter.score(*request), abs=1e-6, nan_ok=True)
    assert [output.tolist() for output in fitted_filter.keep_batch(*columns)] == [
        fitted_filter.keep(*request).tolist() for request in batch
    ]
    assert fitted_filter.objects_batch(*columns)[3][0].tolist() == fitted_filter.objects(*batch[3])[0].tolist()
    assert fitted_filter.keep_batch([], [], [], []) == []

    with pytest.raises(dm.DualMemError, match="5 images, so `scores` needs as many"):
        fitted_filter.keep_batch(columns[0], columns[1], columns[2][:1], columns[3])
    with pytest.raises(dm.DualMemError, match="index 1 of the batch: Cannot read the image"):
        fitted_filter.keep_batch([columns[0][0], b"not an image"], *(column[:2] for column in columns[1:]))


@pytest.mark.slow
def test_exported_filter_survives_new_budget_and_pickling(filter_directory, requests):
    fitted_filter = dm.load_filter(filter_directory / "exported")
    expected = fitted_filter.score(*requests[0])
    copy = pickle.loads(pickle.dumps(fitted_filter.with_alpha(0.4)))
    assert copy.onnx_encoder and copy.score(*requests[0]) == pytest.approx(expected, nan_ok=True)
    assert fitted_filter.to_bytes() == dm.load_filter(filter_directory / "filter.safetensors").to_bytes()
    assert str(Path(dm.__file__).parent).encode() not in (filter_directory / "exported" / "critic.onnx").read_bytes()


@pytest.mark.slow
def test_corrupt_export_and_nonempty_directory_raise(filter_directory, requests, tmp_path):
    assert "not empty" in run_cli(
        "export-filter", filter=filter_directory / "filter.safetensors", out=filter_directory / "exported"
    )
    shutil.copy(filter_directory / "filter.safetensors", tmp_path)
    with pytest.raises(dm.DualMemError, match=r"has no critic\.onnx"):
        dm.load_filter(tmp_path)
    (tmp_path / "critic.onnx").write_bytes((filter_directory / "exported" / "critic.onnx").read_bytes()[:5000])
    with pytest.raises(dm.DualMemError, match="Export the filter again"):
        dm.load_filter(tmp_path).keep(*requests[0])
