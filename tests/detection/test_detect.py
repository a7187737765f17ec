"""End-to-end training and detection. The few training steps test the pipeline, not its accuracy."""

import json
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from unittest import mock

import fiftyone.operators as foo
import numpy as np
import pytest
import safetensors.numpy
import transformers
from helpers import KNOWN, build_command, edit_json, get_values, read_csv, read_json, run_cli
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import compute_iou, to_xyxy
from fiftyone_dualmem.demo import generate
from fiftyone_dualmem.detection.detector import OWL_MODEL, open_detector, predict_queries
from fiftyone_dualmem.detectors.recipe import get_recipe
from fiftyone_dualmem.plugin import NAME

STEPS = 30


def get_training_options(directory, **changes):
    files = {"images": directory / "images", "annotations": directory / "annotations.json"}
    return files | {"known_classes": ",".join(KNOWN), "config": "small", "steps": STEPS, "batch_size": 2} | changes


def has_same_weights(a, b, name="model.safetensors"):
    a, b = (safetensors.numpy.load_file(directory / name) for directory in (a, b))
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    generate(directory := tmp_path_factory.mktemp("few"), images=10)
    return directory


@pytest.fixture(scope="module")
def trained(scene_directory):
    assert run_cli("undetr", "train", out=scene_directory / "trained", **get_training_options(scene_directory)) is None
    return scene_directory / "trained"


@pytest.mark.slow
def test_resumed_training_ignores_novel_labels_and_matches_weights(scene_directory, trained, empty_dataset, tmp_path):
    annotations = shutil.copy(scene_directory / "annotations.json", tmp_path / "known.json")
    edit_json(annotations, lambda c: {**c, "annotations": [a for a in c["annotations"] if a["category_id"] <= 3]})
    options = get_training_options(scene_directory, annotations=annotations, out=tmp_path / "out")
    program = "from fiftyone_dualmem import cli\nfrom fiftyone_dualmem.detection.undetr import training_loop\n"
    program += "training_loop.SAVE_SECONDS = 0, 0\ncli.main()"
    with subprocess.Popen([sys.executable, "-c", program, *build_command("undetr", "train", **options)[1:]]) as process:
        while not any(tmp_path.glob("out/*/checkpoint-6")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert "has not finished" in run_cli(
        "detect", model=tmp_path / "out", images=scene_directory / "images", out=tmp_path
    )
    steps = []
    dataset = empty_dataset
    dm.import_images(dataset, scene_directory / "images")
    dm.import_annotations(dataset, annotations)
    config = get_recipe("small", steps=STEPS, batch_size=2)
    dm.train_detector(
        dataset,
        "ground_truth",
        tmp_path / "out",
        known_classes=KNOWN,
        config=config,
        progress=lambda bar: steps.append(bar.iteration),
    )
    assert 6 <= next(filter(None, steps)) <= 9
    assert has_same_weights(trained, tmp_path / "out") and not any(tmp_path.glob("out/checkpoint*"))


def test_finished_model_is_not_retrained_or_overwritten(scene_directory, trained):
    before = (trained / "model.safetensors").stat().st_mtime_ns
    assert run_cli("undetr", "train", out=trained, **get_training_options(scene_directory)) is None
    assert "other data or settings" in run_cli(
        "undetr", "train", out=trained, **get_training_options(scene_directory, seed=1)
    )
    assert (trained / "model.safetensors").stat().st_mtime_ns == before
    assert {"known_map", "u_ap", "u_f1"} <= read_json(trained / "detector.json")["validation"].keys()


@pytest.mark.slow
def test_training_loads_pretrained_weights(scene_directory, tmp_path):
    (listed := tmp_path / "list.txt").write_text("scene-001\nscene-002")
    options = {
        "images": scene_directory / "images",
        "config": "small",
        "steps": 3,
        "batch_size": 2,
        "image_list": listed,
    }
    assert run_cli("undetr", "pretrain", out=tmp_path / "pre", **options) is None
    assert (
        run_cli(
            "undetr",
            "train",
            out=tmp_path / "a",
            **get_training_options(scene_directory, steps=1, seed=1, pretrained=tmp_path / "pre"),
        )
        is None
    )
    before, after = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("pre", "a"))
    assert all(np.allclose(after[k], before[k], atol=2e-3) for k in after if "class_embed" not in k and "ips." not in k)
    assert before["imitation.2.weight"].shape[0] == 384 and "imitation.2.weight" not in after
    other = get_training_options(scene_directory, config="paper", pretrained=tmp_path / "pre")
    assert "another backbone" in run_cli("undetr", "train", out=tmp_path / "b", **other)


@pytest.mark.slow
def test_paper_config_trains_saves_and_predicts(dataset, tmp_path):
    config = replace(get_recipe("paper", steps=1, batch_size=1), short_sides=(160,))  # on small images, for speed
    dm.train_detector(dataset[:2], "ground_truth", tmp_path, known_classes=KNOWN, config=config)
    [(_, queries)] = predict_queries(open_detector(tmp_path).backend, [dataset.first().filepath])
    assert [part.shape for part in queries] == [(300, 3), (300, 4), (300,), (300, 256)]
    assert np.isfinite(queries.boxes).all() and queries.probability.std() > 0


def test_frozen_head_ignores_other_classes(scene_directory, tiny_detr, tmp_path):
    changed = shutil.copytree(tiny_detr, tmp_path / "changed")
    network = transformers.DetrForObjectDetection.from_pretrained(tiny_detr)
    network.class_labels_classifier.bias.data[[0, 4]] += 20
    network.save_pretrained(changed)
    for name, model in (("a", tiny_detr), ("b", changed)):
        assert (
            run_cli("undetr", "train", out=tmp_path / name, **get_training_options(scene_directory, frozen=model))
            is None
        )
        assert (
            run_cli("detect", model=tmp_path / name, images=scene_directory / "images", out=tmp_path / name, top_k=3)
            is None
        )
    assert has_same_weights(tmp_path / "a", tmp_path / "b", "head.safetensors")
    assert (predictions := read_json(tmp_path / "a/predictions.json")) == read_json(tmp_path / "b/predictions.json")
    assert sorted(category["name"] for category in predictions["categories"]) == [*KNOWN, "unknown"]
    assert "no class 'balloon'" in run_cli(
        "undetr",
        "train",
        out=tmp_path,
        **get_training_options(scene_directory, frozen=tiny_detr, known_classes="balloon"),
    )


def test_head_raises_after_base_weights_change(scene_directory, tiny_detr, tmp_path):
    model = shutil.copytree(tiny_detr, tmp_path / "model")
    head = tmp_path / "head"
    assert run_cli("undetr", "train", out=head, **get_training_options(scene_directory, frozen=model)) is None
    (model / "model.safetensors").touch()
    assert open_detector(head).config.revision == open_detector(tiny_detr).config.revision
    weights = safetensors.numpy.load_file(model / "model.safetensors")
    safetensors.numpy.save_file({name: -value for name, value in weights.items()}, model / "model.safetensors")
    assert "have changed since the head" in run_cli(
        "detect", model=head, images=scene_directory / "images", out=tmp_path / "out"
    )


def test_a_model_from_the_hub_is_pinned_to_its_commit():
    assert re.fullmatch("[0-9a-f]{40}", open_detector(OWL_MODEL).config.revision)


@pytest.mark.parametrize(("size", "padding_scale"), [((128, 64), [1, 2, 1, 2]), ((32, 128), [4, 1, 4, 1])])
def test_boxes_are_renormalized_after_padding(tiny_detr, tmp_path, size, padding_scale):
    model = shutil.copytree(tiny_detr, tmp_path / "padding")
    square = {"size": {"max_height": 128, "max_width": 128}, "pad_size": {"height": 128, "width": 128}}
    processor = transformers.DetrImageProcessor(**square)
    processor.save_pretrained(model)
    image = Image.effect_noise(size, 60).convert("RGB")
    network = transformers.DetrForObjectDetection.from_pretrained(model).eval()
    padded_boxes = network(processor(image, return_tensors="pt")["pixel_values"]).pred_boxes[0].detach().numpy()
    with mock.patch.dict("os.environ", DUALMEM_FLOAT32="1"):
        [(_, queries)] = predict_queries(open_detector(model).backend, [image])
    assert queries.boxes == pytest.approx(padded_boxes * padding_scale, abs=1e-3)


def test_cli_operator_and_apply_model_agree(scene_directory, trained, empty_dataset, plugin, tmp_path):
    dataset = empty_dataset
    dm.import_images(dataset, scene_directory / "images")
    assert run_cli("detect", model=trained, images=scene_directory / "images", out=tmp_path, top_k=4) is None
    dm.import_predictions(
        dataset, tmp_path / "predictions.json", "a", detector_features=tmp_path / "detector-features.npz"
    )
    assert (
        "40 unknown boxes"
        in foo.get_operator(f"{NAME}/detect")(dataset, model=str(trained), pred_field="b", top_k=4)["summary"]
    )
    dataset.apply_model(dm.detector_model(trained, top_k=4), "c", skip_failures=False)
    for attr in ("bounding_box", "confidence", "objectness", "detector_query"):
        values = [np.array([box[attr] for row in dataset for box in row[f].detections], float) for f in "abc"]
        assert np.allclose(values[0], values[1], atol=1e-6) and np.allclose(values[0], values[2], atol=1e-6)
    for field in "abc":
        assert dm.compute_embeddings(dataset, field, critic="detector_query", key=field).reused == 40


def test_detect_resumes_and_recomputes_replaced_image(scene_directory, trained, empty_dataset, tmp_path):
    images, totals = shutil.copytree(scene_directory / "images", tmp_path / "images"), []
    (images / "broken.jpg").write_text("no image")
    dm.import_images(empty_dataset, images)

    def raise_interrupt(bar):
        if bar.iteration == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dm.detect(empty_dataset, trained, top_k=5, progress=raise_interrupt)
    shutil.copy(images / "scene-009.jpg", images / "scene-001.jpg")
    result = dm.detect(empty_dataset, trained, top_k=5, progress=lambda bar: totals.append(bar.total))
    assert set(totals) == {7} and "broken.jpg" in repr(result)
    boxes = empty_dataset.values("predictions.detections.bounding_box")
    assert boxes[0] is None and boxes[1] == boxes[9]


@pytest.fixture(scope="module")
def proposed(scenes, tmp_path_factory):
    """OWL-ViT's proposals together with a closed-set detector's boxes, on 32 scenes."""
    directory = tmp_path_factory.mktemp("proposed")
    (directory / "images").mkdir()
    for path in sorted((scenes / "images").iterdir())[:32]:
        shutil.copy(path, directory / "images")
    closed = shutil.copy(scenes / "predictions.json", directory / "closed.json")
    edit_json(closed, lambda c: {**c, "annotations": [a for a in c["annotations"] if a["category_id"] <= 3]})
    options = {
        "model": "google/owlvit-base-patch32",
        "images": directory / "images",
        "known_predictions": closed,
        "top_k": 6,
    }
    assert run_cli("detect", out=directory, **options) is None
    return directory, options


@pytest.mark.slow
def test_known_boxes_are_kept_and_exclude_proposals(proposed):
    annotations, closed = (read_json(proposed[0] / f"{name}.json")["annotations"] for name in ("predictions", "closed"))
    assert [box for box in annotations if box["category_id"] <= 3] == [box for box in closed if box["image_id"] <= 32]
    assert len({box["id"] for box in annotations}) == len(annotations)
    for image in range(1, 33):
        known, unknown = (
            to_xyxy(
                np.array(
                    [b["bbox"] for b in annotations if b["image_id"] == image and (b["category_id"] > 3) == is_unknown]
                )
            )
            for is_unknown in (False, True)
        )
        assert len(unknown) == 6 and compute_iou(known[:, None], unknown).max() < 0.5


@pytest.mark.slow
def test_detect_run_queue_pipeline_and_filter(proposed, scenes, tmp_path):
    (directory, options), name = proposed, f"chain-{tmp_path.name}"
    files = {"predictions": directory / "predictions.json", "detector_features": directory / "detector-features.npz"}
    labels = {"annotations": scenes / "annotations.json", "known_classes": ",".join(KNOWN), "alpha": 0.3}
    assert (
        run_cli(
            "run", images=directory / "images", out=tmp_path, dataset=name, critic="detector_query", **files, **labels
        )
        is None
    )
    assert run_cli("queue", "--labelled", "--no-names", dataset=name, size=2, out=tmp_path) is None
    assert len(read_csv(tmp_path / "queue.csv")) == 2

    (listed := tmp_path / "list.txt").write_text("scene-001\nscene-002\nscene-003")
    assert run_cli("detect", out=tmp_path, filter=tmp_path / "filter.safetensors", image_list=listed, **options) is None
    kept, filtered = (
        [b["bbox"] for b in read_json(tmp_path / f"{n}.json")["annotations"] if b["image_id"] <= 3]
        for n in ("kept", "predictions")
    )
    assert filtered == kept and len(kept) < 3 * 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": "tiny"}, "no configuration 'tiny'"),
        ({"row": "one-to-two"}, "The nearest is"),
        ({"steps": 0}, "at least 1"),
        ({"known_classes": "cat"}, "matches no label"),
        ({"known_classes": None}, "is empty"),
        ({"pretrained": "nowhere"}, "contains no pretrained"),
        ({"frozen": "nowhere"}, "neither a directory nor a name"),
    ],
)
def test_invalid_training_options_raise(scene_directory, tmp_path, changes, message):
    assert message in run_cli("undetr", "train", out=tmp_path, **get_training_options(scene_directory, **changes))


def test_corrupt_or_newer_detector_raises(scene_directory, trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "copy")
    (copy / "model.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:9999])
    assert "Cannot load the model" in run_cli("detect", model=copy, images=scene_directory / "images", out=tmp_path)
    edit_json(copy / "detector.json", lambda config: {**config, "format_version": 2})
    assert "newer release" in run_cli("detect", model=copy, images=scene_directory / "images", out=tmp_path)


@pytest.mark.slow
def test_missing_detect_extra_is_reported(scene_directory, tmp_path, monkeypatch):
    program = "import sys; sys.modules['transformers'] = None; from fiftyone_dualmem import *"
    subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    for command, options in (
        (["detect"], {"model": "a/b", "images": scene_directory}),
        (["undetr", "train"], get_training_options(scene_directory)),
        (["undetr", "pretrain"], {"images": scene_directory}),
    ):
        assert 'pip install ".[detect]"' in run_cli(*command, out=tmp_path, **options)


@pytest.mark.slow
def test_known_only_labels_yield_novel_queue(proposed, scenes, tmp_path):
    directory, name, truth = proposed[0], f"closed-{tmp_path.name}", read_json(scenes / "annotations.json")
    known = {**truth, "annotations": [box for box in truth["annotations"] if box["category_id"] <= 3]}
    (tmp_path / "known.json").write_text(json.dumps(known))
    files = {
        "images": directory / "images",
        "predictions": directory / "predictions.json",
        "annotations": tmp_path / "known.json",
    }
    options = {"known_classes": ",".join(KNOWN), "preset": "label-free", "dataset": name, "out": tmp_path}
    assert run_cli("run", "--known-only", **files, **options) is None
    assert read_json(tmp_path / "report.json")["filtered"]["sg"] is None
    assert run_cli("queue", "--no-names", dataset=name, size=20, out=tmp_path) is None
    hits = 0
    for row in read_csv(tmp_path / "queue.csv"):
        novel = [
            b["bbox"] for b in truth["annotations"] if b["category_id"] > 3 and b["image_id"] == int(row["image"][6:9])
        ]
        hits += (
            compute_iou(
                to_xyxy(np.array([float(row[is_unknown]) for is_unknown in "xywh"])), to_xyxy(np.array(novel))
            ).max()
            >= 0.5
        )
    assert hits >= 14  # 7 of 20 proposals are novel objects


def test_detections_on_exif_rotated_images_import_unambiguously(scene_directory, trained, empty_dataset, tmp_path):
    (exif := Image.Exif())[274] = 3
    Image.open(scene_directory / "images/scene-001.jpg").rotate(180).save(tmp_path / "rotated.png", exif=exif)
    shutil.copy(scene_directory / "images/scene-001.jpg", tmp_path)
    assert run_cli("detect", model=trained, images=tmp_path, out=tmp_path, top_k=3) is None
    dm.import_images(empty_dataset, tmp_path)
    dm.import_predictions(empty_dataset, tmp_path / "predictions.json")
    boxes = get_values(empty_dataset, "bounding_box")
    assert boxes[:3] == boxes[3:]


def test_apply_model_takes_known_boxes_and_a_confidence_threshold(dataset, trained):
    view = dataset[:3]
    dm.detect(view, trained, "a", known_field="ground_truth", top_k=2)
    model = dm.detector_model(trained, known_field="ground_truth", top_k=2)
    view.apply_model(model, "b", skip_failures=False)
    assert (
        get_values(view, "label", "a") == get_values(view, "label", "b")
        and len(get_values(view, "label", "b")) == 3 * 6
    )
    assert np.allclose(get_values(view, "bounding_box", "a"), get_values(view, "bounding_box", "b"))
    view.apply_model(dm.detector_model(trained, top_k=2), "c", confidence_thresh=0.99, skip_failures=False)
    assert get_values(view, "label", "c") == []
