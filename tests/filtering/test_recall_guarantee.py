"""The recall guarantee with clips, pre-filters and large images, and at inference."""

import json
from dataclasses import replace

import fiftyone as fo
import numpy as np
import pytest
from helpers import (
    KNOWN,
    assert_raises_without_changes,
    get_run_options,
    get_values,
    load_scenes,
    make_boxes,
    make_features,
    read_csv,
    read_json,
    run_cli,
)
from PIL import Image, ImageOps

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.scenes import SIGNATURE_BYTES, THUMBNAIL_SIZE, compute_scene_signature, find_scenes
from fiftyone_dualmem.filtering.presets import PRESETS
from fiftyone_dualmem.filtering.threshold import Calibration
from fiftyone_dualmem.models.embedding import embed_boxes
from fiftyone_dualmem.models.encoders import CRITICS
from fiftyone_dualmem.storage.embeddings import compute_expected_fingerprints


def make_texture(rng, size=(320, 240)):
    coarse = Image.fromarray(rng.integers(0, 256, (size[1] // 20, size[0] // 20), dtype=np.uint8))
    return coarse.resize(size, Image.Resampling.BICUBIC)


def find_image_scenes(images):
    thumbnails = (np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BOX)) for image in images)
    return find_scenes(
        np.frombuffer(b"".join(map(compute_scene_signature, thumbnails)), np.uint8).reshape(-1, SIGNATURE_BYTES)
    )


def add_brightness_noise(image, rng):
    pixels = np.asarray(image) * rng.uniform(0.5, 1) + rng.normal(0, 4, np.shape(image))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def test_scene_detection_is_invariant_to_shift_brightness_and_flip():
    rng = np.random.default_rng(0)
    clip = rng.permutation(np.repeat(np.arange(40), rng.choice([1, 2, 7, 30], 40)))
    views = [make_texture(rng) for _ in range(40)]
    frames = []
    for clip_index in clip:
        x, y = rng.integers(0, 30, 2)
        frame = add_brightness_noise(views[clip_index].crop(tuple(map(int, (x, y, x + 290, y + 210)))), rng)
        frames.append(ImageOps.mirror(frame) if rng.random() < 0.3 else frame)
    scene_ids = find_image_scenes(frames)
    assert len(set(scene_ids)) == len(set(zip(scene_ids, clip, strict=True))) == 40


def test_pan_is_one_scene_and_blank_images_are_separate():
    wide = make_texture(np.random.default_rng(0), (1200, 240))
    assert len(set(find_image_scenes([wide.crop((x, 0, x + 320, 240)) for x in range(0, 880, 20)]))) == 1
    assert len(set(find_image_scenes([Image.new("L", (64, 64), 90)] * 5))) == 5


def write_clips(scenes, directory, frames):
    """Write each demo image as several frames with unrelated file names, and return the directory."""
    rng = np.random.default_rng(0)
    (directory / "images").mkdir(parents=True)
    contents = {name: read_json(scenes / f"{name}.json") for name in ("annotations", "predictions")}
    images = []
    for image in contents["annotations"]["images"]:
        for frame in range(frames):
            name = f"{rng.integers(10**9)}.jpg"
            add_brightness_noise(Image.open(scenes / "images" / image["file_name"]), rng).save(
                directory / "images" / name
            )
            images.append(image | {"id": image["id"] * frames + frame, "file_name": name})
    for name, content in contents.items():
        boxes = [
            box | {"id": box["id"] * frames + frame, "image_id": box["image_id"] * frames + frame}
            for box in content["annotations"]
            for frame in range(frames)
        ]
        (directory / f"{name}.json").write_text(json.dumps(content | {"images": images, "annotations": boxes}))
    archive = np.load(scenes / "vectors.npz")
    ids = (archive["ids"][:, None] * frames + np.arange(frames)).ravel()
    np.savez(directory / "vectors.npz", ids=ids, vectors=np.repeat(archive["vectors"], frames, axis=0))
    return directory


def test_split_keeps_clips_together_and_too_few_raise(empty_dataset, scenes, tmp_path):
    directory = write_clips(scenes, tmp_path / "clips", 3)
    dataset = load_scenes(empty_dataset, directory)
    dataset.set_values("clip", [number // 3 for number in dataset.values("coco_id")])
    options = {"known_classes": KNOWN, "embeddings": directory / "vectors.npz"}
    with assert_raises_without_changes(dataset, r"in 1?\d scenes: too few.*Label about \d+ more scenes"):
        dm.run(dataset, "predictions", calibration=dataset.match(fo.ViewField("clip") <= 12), **options)

    report = dm.run(dataset, "predictions", **options)
    fitted_filter = report.filter
    assert (len(fitted_filter.examples.images), fitted_filter.describe()["calibration_scenes"], report.images) == (
        162,
        54,
        54,
    )
    clip_by_path = dict(zip(map(str, dataset.values("filepath")), dataset.values("clip"), strict=True))
    evaluated = {clip_by_path[path] for path in report.evaluation_set.boxes.images.path[report.evaluation_set.images]}
    assert evaluated.isdisjoint(
        clip_by_path[str(directory / "images" / name)] for name in fitted_filter.examples.images.name
    )

    # Other frames of a calibration scene are not evaluated, even if the view excludes the calibration images.
    one_frame = dataset.match((fo.ViewField("clip") <= 54) & (fo.ViewField("coco_id") % 3 == 0))
    dm.fit_filter(one_frame, "predictions")
    assert dm.evaluate_filter(dataset.exclude(one_frame), "predictions").images == 3 * 72 - 3 * len(one_frame)


def test_scene_field_defines_scenes(dataset, scenes):
    dataset.set_values("camera", [f"north {n % 6}" for n in range(len(dataset))])
    options = {"known_classes": KNOWN, "embeddings": scenes / "vectors.npz"}
    with assert_raises_without_changes(dataset, "in 4 scenes: too few"):
        dm.run(dataset, "predictions", scene_field="camera", **options)
    with assert_raises_without_changes(dataset, "in 1 scene: too few"):
        dm.run(dataset, "predictions", scene_field="folder", **options)
    with assert_raises_without_changes(dataset, "no field 'camra'.*camera"):
        dm.run(dataset, "predictions", scene_field="camra", **options)


@pytest.mark.parametrize(
    "options", [{"top_k": 3}, {"top_k": 4, "alpha": 0.4}, {"min_confidence": 0.2, "preset": "paper"}], ids=str
)
def test_report_includes_prefilter_loss(scenes, tmp_path, options):
    names = sorted(path.name for path in (scenes / "images").iterdir())
    (tmp_path / "calibration.txt").write_text("\n".join(names[:48]))
    path_options = {"calibration_list": tmp_path / "calibration.txt", "out": tmp_path / "out"}
    assert run_cli("run", **get_run_options(scenes, **path_options, **options)) is None
    report = read_json(tmp_path / "out" / "report.json")
    novel = [row for row in read_csv(tmp_path / "out" / "boxes.csv") if row["tag"] == "pos"]
    test_rows = [row for row in novel if not any(name in row.values() for name in names[:48])]
    suppressed = [row for row in test_rows if row["suppressed"].lower() in ("true", "1")]
    assert report["filtered"]["nmh"] == pytest.approx(len(suppressed) / len(test_rows))
    assert report["by_cut"]["nmh"] == pytest.approx(sum(not row["score"] for row in suppressed) / len(test_rows))
    assert report["filter"]["cut_loss"] > 0 and "The pre-filter" in report["filter"]["promise"]


def test_budget_includes_prefilter_loss():
    rng = np.random.default_rng(0)
    calibration = Calibration(rng.random(950), np.arange(950), rng.integers(0, 3, 950), 1000)
    with_losses = calibration.with_prefilter_losses(np.arange(950, 1000), np.ones(50, dtype=int))
    suppressed = with_losses.scores > with_losses.compute_thresholds(Budget())[with_losses.size]
    assert 0.07 < (suppressed.sum() + (np.isinf(with_losses.scores) & ~suppressed).sum()) / 1000 < 0.1
    assert np.isinf(with_losses.compute_thresholds(Budget(0.04))).all()


@pytest.mark.parametrize("alpha", [0.02, 0.1, 0.2])
def test_label_free_loss_is_bounded_for_random_scores(alpha):
    rng = np.random.default_rng(0)
    size = rng.integers(0, 3, 6000)
    stream = Calibration(rng.normal(size=6000) - 3 * size, np.arange(6000), size, 6000, is_label_free=True)
    is_suppressed = stream.scores > stream.compute_thresholds(Budget(alpha, None))[size]
    assert all(alpha < is_suppressed[size == size_class].mean() <= 1.5 * alpha for size_class in range(3))


def test_paper_preset_does_not_subsample_at_published_size():
    rng = np.random.default_rng(0)
    tags = rng.permutation(np.repeat(["pos", "neg"], [1000, 30_000])).astype(object)
    features = make_features(rng.normal(size=(len(tags), 4)), rng.integers(0, 400, len(tags)))
    paper = PRESETS["paper"]
    assert paper.sample_fit_rows(
        np.ones(len(tags), bool), tags, features.group_ids, rng.random((len(tags), 4)), 0
    ).all()
    memory, calibration = paper.fit(features, tags, np.arange(400), Budget(0.1, None))
    assert len(memory.neg.group_ids) == 30_000
    assert len(memory.pos.group_ids) + len(calibration.scores) == 1000
    assert set(memory.pos.group_ids).isdisjoint(calibration.scene_keys)


@pytest.fixture
def inference_case(fitted_dataset):
    """Return the filter, a `keep` function for one image, its boxes as pixel corners, and its size."""
    fitted_filter = dm.get_filter(fitted_dataset)
    sample = fitted_dataset.last()
    detections = sample.predictions.detections
    size = np.tile([sample.metadata.width, sample.metadata.height], 2)
    xywh = np.array([box.bounding_box for box in detections]) * size
    embeddings = [
        np.ones(16) if box.get_attribute_value("given_vectors", None) is None else box.given_vectors
        for box in detections
    ]
    other_arguments = [box.confidence for box in detections], [box.label == "unknown" for box in detections], embeddings

    def get_keep_mask(boxes, image=sample.filepath, **options):
        return fitted_filter.keep(image, boxes, *other_arguments, **options).tolist()

    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    assert get_keep_mask(xyxy) == [
        not is_suppressed for is_suppressed in get_values(fitted_dataset.select(sample.id), "dualmem_suppressed")
    ]
    return fitted_filter, get_keep_mask, xyxy, size


def test_keep_accepts_explicit_box_formats_and_rejects_implicit(inference_case):
    _, get_keep_mask, xyxy, size = inference_case
    extent = xyxy[:, 2:] - xyxy[:, :2]
    boxes_by_format = {
        "xywh": np.hstack([xyxy[:, :2], extent]),
        "cxcywh": np.hstack([xyxy[:, :2] + extent / 2, extent]),
        "yxyx": xyxy[:, [1, 0, 3, 2]],
        "xyxyn": xyxy / size,
    }
    for name, boxes in boxes_by_format.items():
        assert get_keep_mask(boxes, box_format=name) == get_keep_mask(xyxy)
        with pytest.raises(dm.DualMemError, match=rf"The boxes are valid as .*\b{name}\b"):
            get_keep_mask(boxes)
    with pytest.raises(dm.DualMemError, match="resized"):
        get_keep_mask(xyxy * 4)


def test_inference_reports_drift(inference_case):
    fitted_filter, get_keep_mask, xyxy, size = inference_case
    assert replace(fitted_filter).drift() is None
    assert not fitted_filter.drift().found
    for _ in range(30):
        get_keep_mask(xyxy, np.zeros((size[1], size[0], 3), np.uint8))
    assert fitted_filter.drift().found and "appearance" in fitted_filter.drift().warning


def test_small_object_embedding_is_stable_on_large_image(scenes):
    small_image = Image.open(next((scenes / "images").iterdir())).convert("RGB")
    canvas = Image.new("RGB", (3200, 2400), "grey")
    canvas.paste(small_image, (1000, 800))
    corners = np.random.default_rng(0).uniform(0, np.array(small_image.size) - 40, (12, 2))
    xyxy = np.hstack([corners, corners + 40])
    small = make_boxes(xyxy, size=small_image.size)
    large = make_boxes(xyxy + np.array([1000, 800] * 2), size=canvas.size)

    def compute_embeddings(critic, boxes, image):
        rows, embeddings = map(
            np.concatenate, zip(*embed_boxes(critic, boxes, open_image=lambda _: image), strict=True)
        )
        return embeddings[np.argsort(rows), :384].astype(float)

    new = CRITICS["dinov2"]
    old = replace(new, version=1)
    expected = compute_embeddings(new, small, small_image)
    similarities = {
        critic: (compute_embeddings(critic, large, canvas) * expected).sum(axis=1).mean() for critic in (old, new)
    }
    assert similarities[new] > similarities[old] + 0.05
    key = np.ones(1, dtype=int)
    assert (compute_expected_fingerprints(old, key, small) == compute_expected_fingerprints(new, key, small)).all()
    assert (compute_expected_fingerprints(old, key, large) != compute_expected_fingerprints(new, key, large)).all()
