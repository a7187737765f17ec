import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from isolation import start_isolated_fiftyone

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

SAMPLE = Path(__file__).parents[2] / "shared" / "coco-sample"


def pytest_collection_modifyitems(items):
    if not os.environ.get("DUALMEM_SLOW_TESTS"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow; `make test-all` runs it"))


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with DUALMEM_SLOW_TESTS=1")
    stack = ExitStack()
    stack.enter_context(start_isolated_fiftyone())
    config.add_cleanup(stack.close)


@pytest.fixture(scope="session")
def sample():
    if not SAMPLE.is_dir():
        pytest.skip("the COCO sample is not beside the checkout")
    return SAMPLE


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A directory of generated scenes, with `vectors.npz`: noisy embeddings that correlate with the tags."""
    from helpers import compute_reference_tags

    from fiftyone_dualmem.demo import generate

    directory = tmp_path_factory.mktemp("scenes")
    generate(directory)
    tags = compute_reference_tags(
        *(json.loads((directory / f"{name}.json").read_text()) for name in ("predictions", "annotations"))
    )
    embeddings = np.random.default_rng(0).normal(size=(len(tags), 16))
    embeddings[:, 0] += [1.6 if tag == "pos" else -1.6 for tag in tags.values()]
    np.savez(directory / "vectors.npz", ids=list(tags), vectors=embeddings)
    return directory


@pytest.fixture
def writable_scenes(scenes, tmp_path):
    """A copy of `scenes` that a test may modify."""
    return shutil.copytree(scenes, tmp_path / "scenes")


@pytest.fixture
def empty_dataset():
    import fiftyone as fo

    dataset = fo.Dataset()
    yield dataset
    dataset.delete()


def clone_temporarily(original):
    """Yield a clone, which is much faster than building the dataset again."""
    copy = original.clone()
    yield copy
    copy.delete()


@pytest.fixture(scope="session")
def _loaded(scenes):
    import fiftyone as fo
    from helpers import load_scenes

    return load_scenes(fo.Dataset(), scenes)


@pytest.fixture(scope="session")
def _fitted(_loaded, scenes):
    from helpers import KNOWN

    import fiftyone_dualmem as dm

    dataset = _loaded.clone()
    dm.run(dataset, "predictions", known_classes=KNOWN, calibration=dataset[:54], embeddings=scenes / "vectors.npz")
    return dataset


@pytest.fixture
def dataset(_loaded):
    yield from clone_temporarily(_loaded)


@pytest.fixture
def fitted_dataset(_fitted):
    """The dataset after `dm.run`, with the first 54 images for calibration."""
    yield from clone_temporarily(_fitted)


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs chromium or google-chrome on the PATH")
    arguments = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=arguments)


@pytest.fixture(scope="session")
def plugin():
    from fiftyone_dualmem.plugin import install_plugin

    install_plugin()


@pytest.fixture(scope="session")
def tiny_detr(tmp_path_factory):
    """A random DETR that knows five of the scenes' classes."""
    import torch
    import transformers
    from helpers import KNOWN

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 20, "init_std": 0.3}
    names = dict(enumerate(["kite", *KNOWN, "flower"]))
    directory = tmp_path_factory.mktemp("detr")
    config = transformers.DetrConfig(backbone_config=backbone, id2label=names, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(directory)
    transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 128}).save_pretrained(directory)
    return directory


@pytest.fixture
def in_review(fitted_dataset):
    """Its last 18 images have no labels, and a script has accepted 12 of their boxes as kites and yaks."""
    import fiftyone_dualmem as dm

    fitted_dataset[54:].clear_sample_field("ground_truth")
    ids = dm.build_queue(fitted_dataset, "predictions", size=20, suggest_names=False).values("id")
    review = dm.Review(fitted_dataset, "predictions", reviewer="script")
    review.judge(ids[:8], "novel", "kite")
    review.judge(ids[8:12], "novel", "yak")
    return fitted_dataset
