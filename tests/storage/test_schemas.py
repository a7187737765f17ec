"""Stored keys, hashes and public names do not depend on Python names. Expected values come from commit bc373b8."""

import ast
import inspect
import json
import runpy
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json
from released import V2, V2_EXPECTED, unpack_v2_archive

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.hashing import HashKey, hash_rows, hash_values, sample_by_hash
from fiftyone_dualmem.core.prefilter import Prefilter
from fiftyone_dualmem.core.undetr import PostprocessConfig
from fiftyone_dualmem.detection.config import DetectorConfig, read_detector_config
from fiftyone_dualmem.detection.detector import Detector
from fiftyone_dualmem.detectors.recipe import TrainingConfig, get_recipe
from fiftyone_dualmem.discovery import owl_proposer
from fiftyone_dualmem.evaluation.reports.selections import BoxQuery
from fiftyone_dualmem.filtering.knn_ensemble import _assign_folds
from fiftyone_dualmem.filtering.presets import get_preset
from fiftyone_dualmem.models.encoders import CRITICS, get_critic
from fiftyone_dualmem.storage.image_set import ImageSet
from fiftyone_dualmem.storage.runs import DiscoverySettings, QueueSettings, Run

IMAGE_KEYS = np.arange(100, 112)


@pytest.fixture(scope="module")
def files_directory(tmp_path_factory):
    return unpack_v2_archive("files", tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (Prefilter(), 5641547013095353693),
        (Prefilter.from_dict({"unknown_label": np.str_("other"), "top_k": 5.0, "min_confidence": np.float32(0.25)}),
         5937165981650743685),
        (Budget(0.2, None), 59039615902343782),
        (PostprocessConfig(min_known=0.3), 6809258451947463656),
        (CRITICS["dinov2-fast"], 6458566452459013278),
        (get_recipe("paper"), 40967954213130933),
        (get_recipe("small", "one-to-one", epochs=3), 932389243331582905),
    ],
)  # fmt: skip
def test_config_hashes_are_unchanged(config, expected):
    assert hash_values(config.hash_key) == expected
    assert type(config).from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert len(config.to_dict()) == len(fields(config))


def test_model_fingerprints_are_unchanged():
    assert hash_values(("default", 0, Prefilter().hash_key, ("car",)), None) == 7851266209780327642
    assert [CRITICS[name].fingerprint for name in ("dinov2", "dinov2-fast", "siglip", "dinov2-crops", "clip")] == [
        3096938602689128770, 5884778802001478187, 5229825498752446849, 4532951014340374922, 6676485328007631351,
    ]  # fmt: skip
    assert get_critic("timm:resnet18").name == "model_timm_resnet18_5d7a"
    assert owl_proposer.CONFIG_HASH == 8726245968619609212
    detector = Detector(
        "org/model",
        DetectorConfig(("car", "tree"), PostprocessConfig(), frozen="org/model", revision="abc", job_id=7),
        100,
    )
    assert (detector.model_fingerprint, detector.fingerprint) == (3232251442782815412, 1225592899766801900)


def test_seeded_splits_are_unchanged():
    assert hash_rows(5, IMAGE_KEYS[:2], np.array([0.25, 1.5])).tolist() == [8541711951034709145, 5197647529041660352]
    assert _assign_folds(IMAGE_KEYS, 0).tolist() == [1, 1, 3, 2, 1, 4, 0, 4, 3, 4, 0, 0]
    assert IMAGE_KEYS[get_preset("paper").get_threshold_mask(IMAGE_KEYS, IMAGE_KEYS, 0)].tolist() == [102, 108, 110]
    assert IMAGE_KEYS[sample_by_hash(IMAGE_KEYS, 0.25, 3, "evaluation")].tolist() == [104, 105, 108]


@pytest.mark.parametrize(
    "value", [Prefilter(), ("a", [Budget()]), HashKey("A", {"b": PostprocessConfig()}), Enum("Color", "RED").RED]
)
def test_hash_rejects_repr_with_python_names(value):
    with pytest.raises(TypeError, match="contains Python names"):
        hash_values(value)


@pytest.mark.parametrize("key", ["dualmem", "paper", "unlabeled"])
def test_filter_file_round_trips_to_same_bytes(key, files_directory):
    path = files_directory / f"{key}.safetensors"
    fitted_filter = dm.load_filter(path)
    expected = V2_EXPECTED["filtering"]["filters"][key]
    assert fitted_filter.to_bytes() == path.read_bytes()
    assert (fitted_filter.id, fitted_filter.version) == (expected["id"], expected["version"])
    assert list(fitted_filter.describe()) == list(expected["description"])
    assert fitted_filter.describe()["critic"] == expected["description"]["critic"]


def count_dataclass_fields(value):
    if isinstance(value, tuple):
        return sum(map(count_dataclass_fields, value))
    children = [getattr(value, field.name) for field in fields(value)] if is_dataclass(value) else []
    return len(children) + sum(map(count_dataclass_fields, children))


def count_record_keys(value):
    if isinstance(value, list):
        return sum(map(count_record_keys, value))
    if not isinstance(value, dict) or value.keys() & {"tensor", "texts", "mapping"}:
        return 0
    [record] = value.values()
    return len(record) + sum(map(count_record_keys, record.values()))


def test_filter_schema_has_key_for_every_field(files_directory):
    fitted_filter = dm.load_filter(files_directory / "dualmem.safetensors")
    data = fitted_filter.to_bytes()
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    key_count = count_record_keys(json.loads(metadata["fiftyone-dualmem"])["filter"])
    assert key_count == count_dataclass_fields(fitted_filter) - 1  # the ONNX session is not stored


def test_run_settings_have_a_key_for_every_field(empty_dataset):
    critic = replace(CRITICS["dinov2-fast"], revision="abc")
    images = ImageSet("AAAAAAAAAAA=")
    run = Run(
        "key", "boxes", Prefilter("other", 5, 0.25), known_classes=("car",), split="m-owodb/t1", known_only=images,
        empty=images, critics=(critic,), selected_critic=critic, filter_id=7, budget=Budget(0.2, None),
        scene_field="camera", discovery=DiscoverySettings("yolo", ("kite",), True), known_order=("Car",),
        queue_settings=QueueSettings('{"size": 3}', images),
    )  # fmt: skip
    assert Run.from_settings(empty_dataset, "key", json.loads(json.dumps(run.settings))) == run
    for value, stored in ((run.discovery, run.settings["discovery"]), (run.queue_settings, run.settings["queueing"])):
        assert len(stored) == len(fields(value))
    assert len(run.settings) == len(fields(run)) - 1  # FiftyOne stores the run's key


def test_detector_json_round_trips_to_the_same_text(files_directory, tmp_path):
    directory = files_directory / "detector" / "head"
    read_detector_config(directory).save_config(tmp_path)
    assert (tmp_path / "detector.json").read_text() == (directory / "detector.json").read_text()
    assert len(read_json(tmp_path / "detector.json")) == len(fields(DetectorConfig)) + 1
    assert len(TrainingConfig().to_dict()) == len(fields(TrainingConfig))


def test_box_query_json_is_unchanged():
    text = '{"tag": "pos", "score": [0.5, null], "held_out": true}'
    assert str(BoxQuery("pos", score=(0.5, None), held_out=True)) == str(BoxQuery.from_json(text)) == text


def test_public_parameters_command_options_and_operator_names_still_exist():
    current = runpy.run_path(str(V2 / "make_interface.py"))["describe_interface"]()
    released = read_json(V2 / "interface.json")
    assert set(released["operators"]) <= set(current["operators"])
    for section in ("parameters", "commands"):
        missing = {name: set(names) - set(current[section][name]) for name, names in released[section].items()}
        assert not any(missing.values()), missing


def test_undetr_weight_names_are_unchanged():
    from transformers import DeformableDetrConfig, ResNetConfig

    from fiftyone_dualmem.detection.undetr.network import UnDetr

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    names = UnDetr(DeformableDetrConfig(backbone_config=backbone, imitated=8, **sizes)).state_dict().keys()
    assert {"ips.0.weight", "imitation.0.weight", "imitation.2.weight"} <= names


def test_review_panel_parameter_names_are_unchanged():
    """The browser sends these by name, also from unsent decisions in its localStorage."""
    expected = {
        dm.ReviewDesk.page: {"size", "showing"},
        dm.ReviewDesk.learn: {"showing"},
        dm.ReviewDesk.save: {"action", "verdicts", "drawn"},
        dm.ReviewDesk.undo: {"action", "ids"},
        dm.ReviewDesk.image: {"sample_id"},
        dm.ReviewDesk.confirm: {"sample_id"},
        dm.ReviewDesk.reviewed: {"title", "size", "skip"},
        dm.ReviewDesk.search: {"size", "text", "like"},
        dm.ReviewDesk.similar_names: {"name", "names"},
        dm.ReviewDesk.step: {"name"},
    }
    for method, names in expected.items():
        assert names <= inspect.signature(method).parameters.keys(), method


def test_no_serialization_by_field_names():
    calls = [
        f"{path}:{node.lineno}"
        for path in Path(dm.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("asdict", "_asdict", "vars")
    ]
    assert not calls
