"""A critic whose local directory is overwritten with other weights."""

import json
import re

import pytest
import safetensors.torch
import timm
import torch
from helpers import KNOWN, load_scenes

import fiftyone_dualmem as dm
from fiftyone_dualmem.demo import generate
from fiftyone_dualmem.models.encoders.loading import load_encoder

PRED_FIELD = "predictions"
MODEL_ARGS = {"depth": 1, "embed_dim": 12, "num_heads": 1, "patch_size": 112}


def save_model(directory, seed):
    directory.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    network = timm.create_model("vit_tiny_patch16_224", **MODEL_ARGS)
    safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": MODEL_ARGS,
        "pretrained_cfg": network.pretrained_cfg,
    }
    (directory / "config.json").write_text(json.dumps(config))
    load_encoder.cache_clear()  # as in a new process
    return f"timm:local-dir:{directory}"


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("few")
    generate(directory, images=10)
    return directory


def test_changed_weights_invalidate_embeddings_and_filters(scene_directory, empty_dataset, tmp_path):
    dataset = load_scenes(empty_dataset, scene_directory)
    critic = save_model(tmp_path / "model", seed=0)
    dm.tag_unknowns(dataset, PRED_FIELD, known_classes=KNOWN)
    dm.fit_filter(dataset[:8], PRED_FIELD, critic=critic, preset="paper").save(tmp_path / "filter")
    fitted_filter = dm.load_filter(tmp_path / "filter")
    request = (dataset.first().filepath, [[10, 10, 60, 60]], [0.5], [True])
    before = fitted_filter.score(*request)

    save_model(tmp_path / "model", seed=1)
    with pytest.raises(dm.DualMemError, match="fitted with other weights"):
        fitted_filter.score(*request)
    with pytest.raises(
        dm.DualMemError, match="have changed since this dataset's embeddings were computed"
    ) as error_info:
        dm.apply_filter(dataset, PRED_FIELD)
    dataset.delete_sample_fields(re.findall(rf"'({PRED_FIELD}\.\S+)'", str(error_info.value)))
    assert dm.compute_embeddings(dataset, PRED_FIELD).reused == 0
    with pytest.raises(dm.DualMemError, match="fitted with other weights"):
        dm.apply_filter(dataset, PRED_FIELD)
    assert dm.fit_filter(dataset[:8], PRED_FIELD, critic=critic, preset="paper").score(*request) != before

    save_model(tmp_path / "model", seed=0)
    assert fitted_filter.score(*request) == before


def test_cache_separates_revisions(scene_directory, empty_dataset, tmp_path):
    dataset = load_scenes(empty_dataset, scene_directory)[:2]

    def compute_embedding(critic):
        copy = dataset.clone()
        result = dm.compute_embeddings(copy, PRED_FIELD, critic=critic, cache=True)
        embedding = copy.first()[PRED_FIELD].detections[-1][result.critic.name].tolist()
        copy.delete()
        return result.computed, embedding

    computed, first = compute_embedding(save_model(tmp_path / "model", seed=0))
    critic = save_model(tmp_path / "model", seed=1)
    recomputed, second = compute_embedding(critic)
    assert recomputed == computed > 0 and second != first
    load_encoder.cache_clear()
    assert compute_embedding(critic) == (0, second)
    assert load_encoder.cache_info().currsize == 0
    assert compute_embedding(save_model(tmp_path / "model", seed=0)) == (0, first)
