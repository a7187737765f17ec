"""Each injected fault gives the correct result or an error message, and a rerun completes the job."""

import os
import resource
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import fiftyone as fo
import numpy as np
import pytest
from helpers import KNOWN, build_command, get_run_options, get_values, read_csv, run_cli
from isolation import find_free_port, run_mongod
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.storage import lock

OUTPUTS = ["boxes.csv", "filter.safetensors", "kept.json", "objects.json", "report.html", "report.json"]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module")
def expected_rows(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    assert run_cli("run", **get_run_options(scenes, out=out)) is None
    return read_csv(out / "boxes.csv")


@pytest.mark.slow
def test_full_disk_leaves_no_partial_files(scenes, expected_rows, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))  # only report.html exceeds this
    try:
        message = run_cli("run", **get_run_options(scenes, out=tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message and "report.html" in message
    assert list_file_names(tmp_path) == []
    assert run_cli("run", **get_run_options(scenes, out=tmp_path)) is None
    assert list_file_names(tmp_path) == OUTPUTS and read_csv(tmp_path / "boxes.csv") == expected_rows


@pytest.mark.slow
def test_run_resumes_after_database_failure_and_kill(scenes, expected_rows, tmp_path):
    port = find_free_port()
    command = build_command("run", **get_run_options(scenes, out=tmp_path / "out", dataset="kept"))
    environment = os.environ | {"FIFTYONE_DATABASE_URI": f"mongodb://127.0.0.1:{port}/?serverSelectionTimeoutMS=1000"}

    def start_until_imported():
        process = subprocess.Popen(
            command, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=-1, stderr=-1, text=True
        )
        assert "Imported" in process.stdout.readline()
        return process

    with run_mongod(tmp_path, port) as server:
        process = start_until_imported()
        server.kill()
        message = process.communicate()[1]
    assert process.returncode == 1 and "database is not available" in message and "Traceback" not in message
    with run_mongod(tmp_path, port):
        with start_until_imported() as process:
            time.sleep(0.5)
            process.kill()
        subprocess.run(command, env=environment, check=True, capture_output=True, timeout=100)
    assert read_csv(tmp_path / "out" / "boxes.csv") == expected_rows


def test_concurrent_runs_are_serialized(dataset, scenes):
    def run_pipeline(alpha):
        return dm.run(
            dataset, "predictions", known_classes=KNOWN, embeddings=scenes / "vectors.npz", alpha=alpha
        ).filter.alpha

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_pipeline, (0.1, 0.4))) == [0.1, 0.4]
    suppression_flags = get_values(dataset, "dualmem_suppressed")
    dm.apply_filter(dataset, "predictions")
    assert get_values(dataset, "dualmem_suppressed") == suppression_flags


def test_lock_blocks_until_lease_expires():
    def acquire_lock():
        with dm.lock("leased", wait=False):
            return True

    with dm.lock("leased"), ThreadPoolExecutor(1) as pool:
        assert acquire_lock()
        assert f"process {os.getpid()}" in str(pool.submit(acquire_lock).exception())
    now = datetime.now(timezone.utc)
    remote_owner = {"host": "elsewhere", "pid": 1}
    lock._get_lease_collection().insert_one({"_id": "leased", "owner": remote_owner, "renewed": now})
    with pytest.raises(dm.DualMemError, match="on elsewhere"):
        acquire_lock()
    lock._get_lease_collection().update_one({"_id": "leased"}, {"$set": {"renewed": now - timedelta(minutes=3)}})
    assert acquire_lock()


@pytest.mark.slow
def test_offline_error_names_model_and_writes_nothing(scenes, tmp_path):
    offline = os.environ | {
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "DUALMEM_CACHE_DIR": str(tmp_path),
    }
    command = build_command("run", **get_run_options(scenes, out=tmp_path / "out", embeddings=None))
    result = subprocess.run(command, env=offline, capture_output=True, text=True, check=False)
    assert (
        result.returncode == 1 and "Cannot load the model timm:" in result.stderr and "Traceback" not in result.stderr
    )
    assert not list_file_names(tmp_path / "out")


def test_box_limit_raises_before_writing(dataset):
    crowded = {"scene-001": np.zeros((0, 6)), "scene-072": np.tile([1.0, 1, 9, 9, 0.5, 0], (10_001, 1))}
    crowded["scene-072"][:, 4] = np.linspace(0, 1, 10_001)
    with pytest.raises(dm.DualMemError, match=r"scene-072.jpg has 10,001 boxes .* limit is 10,000"):
        dm.import_predictions(dataset, crowded, "crowded", classes=["unknown"])
    assert not dataset.has_sample_field("crowded")


def test_document_size_limit_raises_before_writing(dataset, tmp_path):
    last_sample = dataset.last()
    last_sample["notes"] = "x" * 15_450_000
    last_sample.save()
    ids = get_values(dataset, "source_id")
    np.savez(tmp_path / "long.npz", ids=ids, vectors=np.ones((len(ids), 8000), np.float16))
    with pytest.raises(dm.DualMemError, match=r"scene-072.jpg needs 16 MB"):
        dm.compute_embeddings(dataset, "predictions", embeddings=tmp_path / "long.npz")
    assert not dataset.has_sample_field("predictions.detections.given_long")


def test_image_above_pixel_limit_is_reported(empty_dataset, tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    Image.new("1", (99, 99)).save(tmp_path / "usual.png")
    dm.import_images(empty_dataset, tmp_path)
    boxes = {name: {"boxes": [[1, 1, 9, 9]]} for name in ("huge", "usual")}
    assert ("Over the limit of 179 megapixels, so unreadable", "huge.png") in dm.import_predictions(
        empty_dataset, boxes
    ).rows()
    with pytest.raises(dm.DualMemError, match="over the limit of 179 megapixels"):
        dm.import_predictions(empty_dataset, {"huge": boxes["huge"]})


@pytest.mark.parametrize("media_type", ["video", "group", "3d"])
def test_unsupported_media_type_raises(empty_dataset, media_type):
    if media_type == "group":
        empty_dataset.add_sample(fo.Sample("a.jpg", group=fo.Group().element("left")))
    else:
        empty_dataset.add_sample(fo.Sample({"video": "a.mp4", "3d": "a.fo3d"}[media_type]))
    for step in (dm.detect, dm.compare, lambda samples: dm.diagnose(samples, "predictions")):
        with pytest.raises(dm.DualMemError, match=f"is a {media_type} dataset"):
            step(empty_dataset)


def test_batch_size_halves_on_out_of_memory():
    import torch

    from fiftyone_dualmem.models.prefetch import run_batched

    def make_forward(max_batch_size):
        def forward(batch):
            sizes.append(len(batch))
            if len(batch) > max_batch_size:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return [values.sum() for values in batch]

        return forward

    inputs, sizes = [(n, np.full(1 + n % 2, n)) for n in range(20)], []
    assert dict(run_batched(make_forward(3), inputs, 8)) == {n: values.sum() for n, values in inputs}
    assert sizes[:3] == [8, 4, 2] and max(sizes[2:]) == 2
    with pytest.raises(dm.DualMemError, match="does not fit the GPU"):
        list(run_batched(make_forward(0), inputs, 8))


def test_rejected_filter_does_not_replace_stored_filter(fitted_dataset, scenes, tmp_path):
    other = fitted_dataset.clone()
    embeddings_path = shutil.copy(scenes / "vectors.npz", tmp_path / "other.npz")
    other_filter = dm.fit_filter(other, "predictions", embeddings=embeddings_path)
    expected_version = dm.get_filter(fitted_dataset).version
    with pytest.raises(dm.DualMemError, match="these boxes have none"):
        dm.apply_filter(fitted_dataset, "predictions", filter=other_filter)
    assert dm.get_filter(fitted_dataset).version == expected_version
