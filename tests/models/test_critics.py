"""Embeddings from the real models, and image loading."""

import shutil

import fiftyone as fo
import numpy as np
import pytest
from helpers import get_run_options, get_values, read_csv, read_json, run_cli
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.geometry import to_xyxy
from fiftyone_dualmem.io.images import read_header
from fiftyone_dualmem.io.pixels import load_image


@pytest.fixture
def small_dataset(empty_dataset, writable_scenes):
    boxes = [[0.1, 0.5, 0.3, 0.3], [0.5, 0.5, 0.0005, 0.3], [0.2, 0.2, 0, 0.1], [1.2, 0.2, 0.1, 0.1]]
    for name in ("scene-001.jpg", "scene-002.jpg"):
        detections = fo.Detections(detections=[fo.Detection(label="unknown", bounding_box=box) for box in boxes])
        empty_dataset.add_sample(fo.Sample(str(writable_scenes / "images" / name), predictions=detections))
    return empty_dataset


def compute_embedding_counts(dataset, **options):
    result = dm.compute_embeddings(dataset, "predictions", **{"critic": "siglip"} | options)
    return result.computed, result.reused, result.failed


@pytest.mark.slow
def test_embeddings_match_open_clip_and_skip_empty_boxes(small_dataset):
    import open_clip
    import torch

    assert compute_embedding_counts(small_dataset, batch_size=3) == (4, 0, 4)
    model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-16-SigLIP", pretrained="webli")
    with torch.inference_mode():
        crop = preprocess(Image.open(small_dataset.last().filepath).crop((51, 192, 205, 308)))
        expected = model.eval().encode_image(crop[None], normalize=True)[0].numpy()
    stored = get_values(small_dataset, "siglip_224")
    assert [embedding is None for embedding in stored] == [False, False, True, True] * 2
    assert stored[4] @ expected > 0.998


def test_default_embedding_is_mean_center_token(small_dataset):
    import timm
    import torch

    sample = small_dataset.first()
    sample.predictions.detections[0].bounding_box = [8 / 32, 12 / 24, 8 / 32, 4 / 24]  # 512 x 384 is 32 x 24 patches
    sample.save()
    assert compute_embedding_counts(small_dataset, critic="dinov2") == (4, 0, 4)
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, dynamic_img_size=True).eval()
    pixels = np.asarray(Image.open(sample.filepath).resize((448, 336))) / 255
    pixels = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)
    with torch.inference_mode():
        tokens = model.forward_features(pixels[None])[0, 1:].reshape(24, 32, -1)
    expected = tokens[13:15, 10:14].mean((0, 1)).numpy()
    assert get_values(small_dataset, "dinov2_patches")[0][:384] @ expected / np.linalg.norm(expected) > 0.99


def test_any_timm_model_can_be_a_critic(small_dataset):
    assert compute_embedding_counts(small_dataset, critic="timm:resnet18.a1_in1k") == (4, 0, 4)


@pytest.mark.slow
def test_only_stale_embeddings_are_recomputed(small_dataset):
    compute_embedding_counts(small_dataset)
    assert compute_embedding_counts(small_dataset, key="another") == (0, 4, 4)
    sample = small_dataset.first()
    sample.predictions.detections[0].bounding_box = [0.1, 0.1, 0.3, 0.3]
    sample.save()
    assert compute_embedding_counts(small_dataset) == (1, 3, 4)
    shutil.copy(sample.filepath, small_dataset.last().filepath)
    assert compute_embedding_counts(small_dataset) == (2, 2, 4)


def test_corrupt_image_is_skipped_and_reported(small_dataset):
    with open(small_dataset.first().filepath, "r+b") as file:  # noqa: PTH123
        file.truncate(3000)
    result = dm.compute_embeddings(small_dataset, "predictions")
    assert (result.computed, result.failed) == (2, 6) and "scene-001.jpg" in result.summary


def test_embedding_resumes_and_prioritizes_labeled_images(small_dataset):
    small_dataset[1:].set_values(
        "truth", [fo.Detections(detections=[fo.Detection(label="car", bounding_box=[0, 0, 1, 1])])]
    )
    dm.tag_unknowns(small_dataset, "predictions", "truth", known_classes=["car"])

    def raise_interrupt(bar):
        if bar.iteration:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compute_embedding_counts(small_dataset, progress=raise_interrupt)
    assert [embedding is not None for embedding in get_values(small_dataset, "siglip_224")[::4]] == [False, True]
    assert compute_embedding_counts(small_dataset) == (2, 2, 4)


@pytest.mark.slow
def test_demo_end_to_end_reuses_embeddings(tmp_path, capsys):
    assert run_cli("demo", out=tmp_path) is None
    assert "generated" in capsys.readouterr().out
    first, scenes = read_json(tmp_path / "report.json"), tmp_path / "input"
    assert first["filtered"]["sg"] > 0.7 and first["filtered"]["nmh"] <= 0.1
    assert run_cli("run", **get_run_options(scenes, out=tmp_path / "again", embeddings=None)) is None
    assert read_json(tmp_path / "again" / "report.json")["embedding"]["computed"] == 0
    assert read_csv(tmp_path / "again" / "boxes.csv") == read_csv(tmp_path / "boxes.csv")

    records = [r for r in read_json(scenes / "predictions.json")["annotations"] if r["image_id"] == 1]
    scores = {int(row["id"]): float(row["score"]) for row in read_csv(tmp_path / "boxes.csv")}
    boxes = to_xyxy(np.array([r["bbox"] for r in records])), [r["score"] for r in records]
    fitted_filter, unknown = dm.load_filter(tmp_path / "filter.safetensors"), [r["id"] in scores for r in records]
    served = fitted_filter.score(scenes / "images" / "scene-001.jpg", *boxes, unknown)
    assert served == pytest.approx([scores.get(r["id"], np.nan) for r in records], abs=0.05, nan_ok=True)
    assert fitted_filter.keep(np.zeros((9, 9, 3), np.uint8), [], [], []).shape == (0,)

    label_free_options = get_run_options(scenes, out=tmp_path / "free", embeddings=None, annotations=None)
    assert "'label-free'" in run_cli("run", **label_free_options)
    assert run_cli("run", **label_free_options, preset="label-free") is None
    assert "no recall guarantee" in capsys.readouterr().out
    rows, tags = read_csv(tmp_path / "free" / "boxes.csv"), [row["tag"] for row in read_csv(tmp_path / "boxes.csv")]
    mean = {tag: np.mean([float(r["score"]) for r, t in zip(rows, tags, strict=True) if t == tag]) for tag in tags}
    assert mean["neg"] > mean["pos"] and read_json(tmp_path / "free" / "report.json")["filtered"]["sg"] is None


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_load_image_applies_exif_orientation(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :20] = 255
    Image.fromarray(pixels).save(path := tmp_path / f"rotated.{suffix}", exif=exif)
    upright = load_image(path)
    assert upright.size == read_header(str(path))[:2] == (20, 40)
    assert upright.getpixel((10, 5))[0] > 200 > upright.getpixel((10, 35))[0]


@pytest.mark.parametrize(
    ("mode", "color", "suffix", "expected"),
    [
        ("I;16", 0x8000, "png", 128),
        ("L", 90, "png", 90),
        ("RGBA", (0, 0, 0, 0), "png", 255),
        ("CMYK", (0, 0, 0, 255), "tiff", 0),
    ],
)
def test_load_image_converts_modes_to_rgb(tmp_path, mode, color, suffix, expected):
    Image.new(mode, (4, 4), color).save(path := tmp_path / f"image.{suffix}")
    assert load_image(path).getpixel((0, 0)) == (expected,) * 3
