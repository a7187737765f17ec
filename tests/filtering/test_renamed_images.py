"""A renamed copy of a calibration image is still that calibration image."""

import numpy as np
import pytest
from helpers import edit_json, get_values, load_scenes
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.filtering.api import context
from fiftyone_dualmem.io.images import compute_image_key


@pytest.fixture
def fitted_filter(fitted_dataset):
    return dm.evaluate_filter(fitted_dataset, "predictions").filter


@pytest.mark.parametrize("min_cached_image_count", [1, 2000])
def test_renamed_images_keep_their_scores_and_are_not_evaluated(
    fitted_dataset, fitted_filter, empty_dataset, writable_scenes, monkeypatch, min_cached_image_count
):
    def rename_images(content):
        for image in content["images"]:
            image["file_name"] = f"copy-{image['file_name']}"

    monkeypatch.setattr(context, "_MIN_CACHED_IMAGE_COUNT", min_cached_image_count)
    for path in list((writable_scenes / "images").iterdir()):
        path.rename(path.with_name(f"copy-{path.name}"))
    edit_json(writable_scenes / "annotations.json", rename_images)
    edit_json(writable_scenes / "predictions.json", rename_images)
    dataset = load_scenes(empty_dataset, writable_scenes)
    # With a scene for each file, scene detection cannot link a copy to its original.
    dm.tag_unknowns(dataset, "predictions", known_classes=fitted_filter.known_classes, scene_field="filepath")
    dm.apply_filter(dataset, "predictions", filter=fitted_filter, embeddings=writable_scenes / "vectors.npz")
    expected_scores = np.array(get_values(fitted_dataset, "dualmem_score"), dtype=float)
    np.testing.assert_allclose(np.array(get_values(dataset, "dualmem_score"), dtype=float), expected_scores, atol=1e-4)
    assert dm.evaluate_filter(dataset, "predictions").images == 18


def test_similar_image_with_another_name_is_not_matched(fitted_filter, scenes, tmp_path):
    original_path = scenes / "images/scene-001.jpg"
    (tmp_path / "copy.jpeg").write_bytes(original_path.read_bytes())
    Image.open(original_path).save(tmp_path / "next-frame.jpg", quality=99)
    paths = np.array([str(tmp_path / "copy.jpeg"), str(tmp_path / "next-frame.jpg")], dtype=object)
    keys = np.array([compute_image_key(path) for path in paths])
    assert fitted_filter.resolve_image_keys(paths, keys).tolist() == [compute_image_key(original_path), keys[1]]
