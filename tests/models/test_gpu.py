"""CUDA tests. They need no database: `pytest --noconftest tests/models/test_gpu.py` runs them without FiftyOne."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from fiftyone_dualmem.core.arrays import normalize_rows, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.geometry import to_xyxy
from fiftyone_dualmem.demo import KNOWN_CLASSES, generate
from fiftyone_dualmem.models.embedding import embed_boxes
from fiftyone_dualmem.models.encoders import get_critic
from fiftyone_dualmem.models.encoders.loading import choose_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CRITIC = get_critic(os.environ.get("DUALMEM_TEST_CRITIC", "dinov2"))
"""On an offline machine, DUALMEM_TEST_CRITIC can name a local directory with the same model."""


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    scenes = generate(tmp_path_factory.mktemp("scenes"), images=40)
    coco = json.loads(scenes.annotations.read_text())
    ids = np.array([image["id"] for image in coco["images"]])
    paths = to_object_array(str(scenes.images / image["file_name"]) for image in coco["images"])
    sizes = np.array([(image["width"], image["height"]) for image in coco["images"]], dtype=float)
    names = {category["id"]: category["name"] for category in coco["categories"]}
    records = coco["annotations"]
    return Boxes(
        Images(ids, paths, sizes),
        np.searchsorted(ids, [record["image_id"] for record in records]),
        to_xyxy(np.array([record["bbox"] for record in records], dtype=float)),
        to_object_array(names[record["category_id"]] for record in records),
        np.ones(len(records)),
    )


def compute_embeddings(critic, boxes, **options):
    rows, embeddings = zip(*embed_boxes(critic, boxes, **options), strict=True)
    assert sum(map(len, rows)) == len(boxes)
    return normalize_rows(np.concatenate(embeddings)[np.argsort(np.concatenate(rows))])


@pytest.mark.parametrize("method", ["patches", "crops"])
def test_gpu_embeddings_match_cpu(truth, method, monkeypatch):
    critic = replace(CRITIC, method=method)
    assert choose_device() == ("cuda", torch.float16)
    on_gpu = compute_embeddings(critic, truth)
    monkeypatch.setenv("DUALMEM_DEVICE", "cpu")
    monkeypatch.setenv("DUALMEM_FLOAT32", "1")
    assert (on_gpu * compute_embeddings(critic, truth)).sum(axis=1).min() > 0.998


def test_batch_size_shrinks_when_out_of_memory(truth):
    unbatched = compute_embeddings(CRITIC, truth, batch_size=1)
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    memory_limit = torch.cuda.memory_reserved() + 120e6
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        batched = compute_embeddings(CRITIC, truth, batch_size=40)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert (unbatched * batched).sum(axis=1).min() > 0.998


def test_mixed_precision_training_matches_cpu_inference(truth, tmp_path, monkeypatch):
    import timm

    from fiftyone_dualmem.detection.detector import open_detector, predict_queries
    from fiftyone_dualmem.detection.trainer import DetectorTrainer
    from fiftyone_dualmem.detectors.recipe import get_recipe

    create = timm.create_model  # a random backbone needs no download
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))
    config = replace(get_recipe("small", steps=500), backbone_rate=1e-3)
    trained = DetectorTrainer(tmp_path, config, lambda *_: None).train_network(truth, KNOWN_CLASSES, {}, None)
    assert trained.config.validation["images"] == 4

    def predict_confident_boxes():
        [(_, queries)] = predict_queries(open_detector(tmp_path).backend, [truth.images.path[0]])
        return queries.boxes[queries.probability.max(axis=1) > 0.5]

    on_gpu = predict_confident_boxes()
    monkeypatch.setenv("DUALMEM_DEVICE", "cpu")
    monkeypatch.setenv("DUALMEM_FLOAT32", "1")
    distances = np.abs(on_gpu[:, None] - predict_confident_boxes()).max(axis=2).min(axis=1)
    assert len(on_gpu) and np.median(distances) < 0.02
