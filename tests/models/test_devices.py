"""Other devices and platforms, simulated with mocks."""

import sys
from types import SimpleNamespace

import fiftyone as fo
import pytest
import torch

import fiftyone_dualmem as dm
from fiftyone_dualmem import doctor
from fiftyone_dualmem.io import unreadable
from fiftyone_dualmem.models.encoders.loading import has_native_bfloat16


@pytest.mark.parametrize(("generation", "expected"), [(7, False), (8, True)], ids=["T4 and V100", "A100"])
def test_bfloat16_requires_native_support(monkeypatch, generation, expected):
    monkeypatch.setattr(torch.version, "cuda", "12.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=generation))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)  # each can emulate it
    assert has_native_bfloat16("cuda") is expected


def test_windows_mongodb_install_suggests_wheel(monkeypatch, tmp_path):
    monkeypatch.setattr("fiftyone.constants.FIFTYONE_DB_BIN_DIR", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(dm.DualMemError, match=r"mongod.exe is missing.*fiftyone-db"):
        patch.setattr(sys, "platform", "win32")
        doctor.install_mongodb()
    assert not any(tmp_path.iterdir())


def test_cloud_media_error_reports_cause(empty_dataset):
    boxes = fo.Detections(detections=[fo.Detection(label="unknown", bounding_box=[0.1, 0.1, 0.5, 0.5])])
    empty_dataset.add_sample(fo.Sample("s3://bucket/a.jpg", predictions=boxes))
    with pytest.raises(dm.DualMemError, match=r"cloud storage.*Mount or download"):
        dm.compute_embeddings(empty_dataset, "predictions")


def test_unreadable_image_causes(tmp_path):
    (tmp_path / "broken.jpg").write_text("no image")
    assert "cloud storage" in unreadable.find_cause(fo.Sample("s3://bucket/a.jpg").filepath)
    assert "cloud storage" in unreadable.find_cause("gs://bucket/a.jpg")
    assert "No such file" in unreadable.find_cause(str(tmp_path / "gone.jpg"))
    assert unreadable.find_cause(str(tmp_path / "broken.jpg"))
