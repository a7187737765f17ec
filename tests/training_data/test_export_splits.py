"""An export keeps the user's splits, and splits the other images by scene, permanently."""

import json

import fiftyone as fo
import fiftyone.operators as foo
import numpy as np
import pytest
import yaml
from helpers import assert_raises_without_changes, read_csv, run_cli
from PIL import Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.core.splits import Split, assign_splits
from fiftyone_dualmem.plugin import NAME

NONE, TRAIN, VAL, TEST = Split


def create_texture(seed, width=128):
    noise = np.random.default_rng(seed).integers(0, 256, (16, width // 8), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, 128), Image.Resampling.BICUBIC).convert("RGB")


def promote_new_class(dataset):
    """Accept one unknown box as "star" on each image that has no predictions yet, and promote it."""
    new_ids = [sample.id for sample in dataset if not sample.has_field("predictions") or sample.predictions is None]
    new_samples = dataset.select(new_ids)
    boxes = [fo.Detection(label="unknown", bounding_box=[0.7, 0.7, 0.2, 0.2], confidence=0.9) for _ in new_ids]
    new_samples.set_values("predictions", [fo.Detections(detections=[box]) for box in boxes])
    dm.tag_unknowns(dataset, "predictions", known_classes=["fish"])
    dm.Review(dataset, "predictions").judge([box.id for box in boxes], "novel", "star")
    dm.finish_images(dataset, "predictions")
    dm.promote(dataset, "predictions")


def add_images(dataset, directory, images, tags=None, **fields):
    samples = []
    for index, (stem, image) in enumerate(images.items()):
        image.save(directory / f"{stem}.png")
        labels = fo.Detections(detections=[fo.Detection(label="fish", bounding_box=[0.1, 0.1, 0.2, 0.2])])
        values = {name: column[index] for name, column in fields.items()}
        samples.append(fo.Sample(directory / f"{stem}.png", (tags or {}).get(stem), ground_truth=labels, **values))
    dataset.add_samples(samples)
    promote_new_class(dataset)


def read_splits(output_directory):
    return {row["stem"]: row["split"] for row in read_csv(output_directory / "sources.csv")}


def export_unchecked(samples, output_directory, **options):
    return dm.export_training_set(samples, "next_task", output_directory, unfinished=True, **options)


def test_imported_yolo_splits_are_exported_unchanged(empty_dataset, tmp_path):
    source = tmp_path / "set"
    image_counts = {"train": 6, "val": 2, "test": 2}
    expected = {f"{split}{index}": split for split, size in image_counts.items() for index in range(size)}
    for seed, (stem, split) in enumerate(expected.items()):
        for subdirectory in ("images", "labels"):
            (source / subdirectory / split).mkdir(parents=True, exist_ok=True)
        create_texture(seed).save(source / "images" / split / f"{stem}.png")
        (source / "labels" / split / f"{stem}.txt").write_text("0 0.3 0.3 0.2 0.2\n")
    description = {"train": "images/train", "val": "images/val", "test": "images/test"}
    (source / "data.yaml").write_text(yaml.safe_dump({**description, "names": ["fish"]}))
    dm.import_images(empty_dataset, source / "images")
    dm.import_annotations(empty_dataset, source / "data.yaml")
    promote_new_class(empty_dataset)

    output_directory = tmp_path / "out"
    options = {"dataset": empty_dataset.name, "format": "yolo", "out": output_directory}
    assert run_cli("export-training-set", "--unfinished", **options) is None
    assert {path.stem: path.parent.name for path in output_directory.glob("images/*/*")} == expected
    assert read_splits(output_directory) == expected
    assert yaml.safe_load((output_directory / "data.yaml").read_text()) == {
        **description,
        "names": {0: "fish", 1: "star"},
    }
    assert str(tmp_path) not in (output_directory / "sources.csv").read_text()

    voc_lists = export_unchecked(empty_dataset, tmp_path / "voc", format="voc").path / "ImageSets/Main"
    sizes = {path.stem: len(path.read_text().split()) for path in voc_lists.iterdir()}
    assert sizes == {**image_counts, "trainval": 8}


def test_untagged_duplicates_of_val_and_test_images_never_enter_train(empty_dataset, tmp_path):
    tags = {"a": ["Train2017"], "b": ["valid", "night"], "c": ["test"], "d": ["train", "validation"]}
    images = {stem: create_texture(seed) for seed, stem in enumerate(tags)}
    images |= {f"{stem}-mirrored": images[stem].transpose(Image.Transpose.FLIP_LEFT_RIGHT) for stem in "abc"}
    add_images(empty_dataset, tmp_path, images, tags)
    result = export_unchecked(empty_dataset, tmp_path / "all")
    untagged_splits = {"a-mirrored": "train", "b-mirrored": "val"}
    assert read_splits(result.path) == {"a": "train", "b": "val", "c": "test", "d": "val", **untagged_splits}
    assert "Left out 1 image without a split tag" in result.summary
    assert read_splits(export_unchecked(empty_dataset[4:], tmp_path / "view", validation=0).path) == untagged_splits
    with assert_raises_without_changes(empty_dataset, "No image is left to export. Left out 1 image"):
        export_unchecked(empty_dataset[6:], tmp_path / "empty")


def test_user_split_images_are_exported_even_if_a_run_held_them_out(empty_dataset, tmp_path):
    tags = {"a": ["train", "dualmem-held-out"], "b": ["test"], "c": ["dualmem-held-out"]}
    add_images(empty_dataset, tmp_path, {"a": create_texture(0), "b": create_texture(0), "c": create_texture(1)}, tags)
    result = export_unchecked(empty_dataset, tmp_path / "out")
    assert read_splits(result.path) == {"a": "train", "b": "test"}
    assert "put 1 image into val or test whose scenes are also in train" in result.summary


def test_frames_that_join_or_bridge_scenes_move_no_image(empty_dataset, tmp_path):
    panorama = create_texture(0, 640)
    frames = {f"frame{left}": panorama.crop((left, 0, left + 128, 128)) for left in range(0, 513, 16)}
    add_images(empty_dataset, tmp_path, {stem: frames.pop(stem) for stem in ("frame0", "frame512")})
    first = read_splits(export_unchecked(empty_dataset, tmp_path / "first").path)
    assert sorted(first.values()) == ["train", "val"]

    add_images(empty_dataset, tmp_path, {stem: frames.pop(stem) for stem in ("frame16", "frame496")})
    joined = read_splits(export_unchecked(empty_dataset, tmp_path / "joined").path)
    assert joined == {**first, "frame16": first["frame0"], "frame496": first["frame512"]}

    add_images(empty_dataset, tmp_path, frames)
    bridged = read_splits(export_unchecked(empty_dataset, tmp_path / "bridged").path)
    assert bridged == dict.fromkeys([*frames, *(stem for stem, split in joined.items() if split == "val")], "val")


def test_scene_field_keeps_each_clip_in_one_split(empty_dataset, tmp_path, plugin):
    images = {f"clip{index // 4}-{index}": create_texture(index) for index in range(24)}
    add_images(empty_dataset, tmp_path, images, clip=[stem.partition("-")[0] for stem in images])

    def count_clip_splits(name):
        splits = read_splits(tmp_path / name)
        assert len(splits) == 24 and set(splits.values()) == {"train", "val"}
        return len({(stem.partition("-")[0], split) for stem, split in splits.items()})

    export_unchecked(empty_dataset, tmp_path / "by-appearance", validation=0.5)
    assert count_clip_splits("by-appearance") > 6
    for seed in range(5):
        export_unchecked(empty_dataset, tmp_path / f"seed{seed}", validation=0.5, seed=seed, scene_field="clip")
        assert count_clip_splits(f"seed{seed}") == 6
    assert len({tuple(read_splits(tmp_path / f"seed{seed}").values()) for seed in range(5)}) > 1
    options = {"scene_field": "clip", "validation": 0.5}
    assert not run_cli(
        "export-training-set", "--unfinished", dataset=empty_dataset.name, out=tmp_path / "cli", **options
    )
    operator = foo.get_operator(f"{NAME}/export_training_set")
    operator(empty_dataset, folder=str(tmp_path), name="app", unfinished=True, **options)
    assert read_splits(tmp_path / "cli") == read_splits(tmp_path / "app") == read_splits(tmp_path / "seed0")
    with assert_raises_without_changes(empty_dataset, "has no field 'clips'"):
        export_unchecked(empty_dataset, tmp_path / "typo", scene_field="clips")
    with assert_raises_without_changes(empty_dataset, "not empty"):
        export_unchecked(empty_dataset, tmp_path / "cli", seed=9)


def test_yolo_export_without_validation_images_requires_validation_zero(empty_dataset, tmp_path):
    add_images(empty_dataset, tmp_path, {"a": create_texture(0), "b": create_texture(1)}, {"b": ["test"]})
    with assert_raises_without_changes(empty_dataset, "no validation image.*scene_field.*validation=0"):
        export_unchecked(empty_dataset, tmp_path / "out", format="yolo")
    assert not (tmp_path / "out").exists()
    assert "The val split is empty" in export_unchecked(empty_dataset, tmp_path / "coco").summary
    result = export_unchecked(empty_dataset, tmp_path / "out", format="yolo", validation=0)
    description = yaml.safe_load((result.path / "data.yaml").read_text())
    assert [description[split] for split in ("train", "val", "test")] == ["images/train", "images/train", "images/test"]
    assert "validates on train" in result.summary


@pytest.mark.parametrize("seed", range(30))
def test_splits_hold_while_images_are_added_and_scenes_merge(seed):
    rng = np.random.default_rng(seed)
    scenes = rng.integers(0, 30, 60)
    user_splits = rng.choice(len(Split), 60, p=[0.85, 0.05, 0.05, 0.05]) * (seed % 2)
    is_untagged = user_splits == NONE
    recorded_splits = np.zeros(60, dtype=np.int64)
    for image_count in range(5, 61, 5):
        image_mask = (np.arange(60) < image_count) & (rng.random(60) < 0.8)
        splits = assign_splits(scenes, user_splits, recorded_splits, image_mask, 0.3, seed)
        is_written = splits != NONE
        assert not is_written[~image_mask].any()
        assert (splits == user_splits)[image_mask & ~is_untagged].all()
        assert (splits == recorded_splits)[is_written & (recorded_splits != NONE)].all()
        for scene in set(scenes[is_written & is_untagged]):
            in_scene = scenes == scene
            assert {*splits[in_scene], *user_splits[in_scene]} - {NONE} in ({TRAIN}, {VAL})
        for index in np.flatnonzero(image_mask & ~is_written):
            scene_splits = {*user_splits[scenes == scenes[index]], *recorded_splits[scenes == scenes[index]]} - {NONE}
            assert TEST in scene_splits or len(scene_splits) > 1
        recorded_splits = np.where(is_written & is_untagged, splits, recorded_splits)
        scenes = np.where(np.isin(scenes, rng.choice(scenes, 2)), rng.integers(100, 2**62), scenes)


@pytest.mark.parametrize("directories", [[""], ["valid", "train", "test", "new"], ["test", "new", "valid", "train"]])
def test_image_directories_become_split_tags_in_any_import_order(empty_dataset, tmp_path, directories):
    root = tmp_path / "test"
    for name in ("train", "valid", "test", "new"):
        (root / name / "images").mkdir(parents=True)
        create_texture(len(name)).save(root / name / "images" / f"{name}.png")
    for name in directories:
        dm.import_images(empty_dataset, root / name)
    tags = {sample.filename: sample.tags for sample in empty_dataset}
    assert tags == {"train.png": ["train"], "valid.png": ["valid"], "test.png": ["test"], "new.png": []}

    empty_dataset.untag_samples("valid")
    create_texture(9).save(root / "train" / "images" / "later.png")
    dm.import_images(empty_dataset, root)
    assert empty_dataset.count_sample_tags() == {"train": 2, "test": 1}


@pytest.mark.parametrize("directories", [("images", "images"), ("test", "train")])
def test_label_files_that_are_imported_one_by_one_set_the_splits(empty_dataset, tmp_path, directories):
    for index, directory in enumerate(directories):
        (tmp_path / directory).mkdir(exist_ok=True)
        create_texture(index).save(tmp_path / directory / f"image{index}.png")
    dm.import_images(empty_dataset, tmp_path)
    for index, name in enumerate(("instances_train.json", "val.json")):
        content = {
            "images": [{"id": index, "file_name": f"image{index}.png"}],
            "annotations": [{"id": index, "image_id": index, "category_id": 1, "bbox": [1, 1, 9, 9]}],
            "categories": [{"id": 1, "name": "fish"}],
        }
        (tmp_path / name).write_text(json.dumps(content))
        dm.import_annotations(empty_dataset, tmp_path / name)
    assert empty_dataset.values("tags") == [["train"], ["val"]]
