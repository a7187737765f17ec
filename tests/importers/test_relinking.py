"""An import relinks the samples of moved files by content, and adds no duplicates."""

import shutil
from pathlib import Path

import fiftyone as fo
import numpy as np
import pytest
from helpers import assert_raises_without_changes, run_cli, snapshot_dataset
from PIL import Image
from released import load_v2_dataset

import fiftyone_dualmem as dm


def write_images(directory, seeds_by_name):
    for name, seed in seeds_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)).save(directory / name)
    return directory


def get_relative_paths(dataset, directory):
    return [path.removeprefix(f"{directory}/") for path in dataset.values("filepath")]


def test_moved_and_renamed_files_keep_their_samples(empty_dataset, tmp_path):
    before = write_images(tmp_path / "before", {"a/1.png": 0, "b/1.png": 0, "c/1.png": 1, "old.jpg": 2})
    (before / "broken.jpg").write_bytes(b"not an image")
    dm.import_images(empty_dataset, before)
    sample_ids = empty_dataset.values("id")
    loaded_sample = empty_dataset.first()
    after = before.rename(tmp_path / "after")
    (after / "old.jpg").rename(after / "new.jpg")
    write_images(after, {"0/1.png": 0})

    assert dm.import_images(empty_dataset, after) == 1
    assert empty_dataset.values("id")[:5] == sample_ids
    expected_paths = ["a/1.png", "b/1.png", "broken.jpg", "c/1.png", "new.jpg", "0/1.png"]
    assert get_relative_paths(empty_dataset, after) == expected_paths
    assert loaded_sample.filepath == str(after / "a/1.png")


def test_file_with_same_name_and_size_but_other_pixels_is_not_relinked(empty_dataset, tmp_path):
    before = write_images(tmp_path / "before", {"1.bmp": 0, "2.bmp": 1})
    dm.import_images(empty_dataset, before)
    after = before.rename(tmp_path / "after")
    with Image.open(after / "1.bmp") as image:
        image.putpixel((32, 24), (1, 2, 3))
        image.save(after / "1.bmp")

    assert dm.import_images(empty_dataset, after) == 1
    assert get_relative_paths(empty_dataset, tmp_path) == ["before/1.bmp", "after/2.bmp", "after/1.bmp"]


def test_sample_follows_its_content_when_another_image_takes_its_path(empty_dataset, tmp_path):
    incoming = write_images(tmp_path / "incoming", {"1.bmp": 0})
    dm.import_images(empty_dataset, incoming)
    incoming.rename(tmp_path / "day1")
    write_images(incoming, {"1.bmp": 1})
    assert dm.import_images(empty_dataset, tmp_path) == 1
    assert get_relative_paths(empty_dataset, tmp_path) == ["day1/1.bmp", "incoming/1.bmp"]


def test_copy_does_not_relink_sample_whose_file_exists(empty_dataset, tmp_path):
    before = write_images(tmp_path / "before", {"1.png": 0})
    dm.import_images(empty_dataset, before)
    dm.import_images(empty_dataset, shutil.copytree(before, tmp_path / "copy"))
    assert get_relative_paths(empty_dataset, tmp_path) == ["before/1.png", "copy/1.png"]


def test_relinking_is_committed_with_the_boxes_or_not_at_all(empty_dataset, tmp_path):
    before = write_images(tmp_path / "before", {"1.png": 0})
    dm.import_images(empty_dataset, before)
    after = before.rename(tmp_path / "after")
    predictions = {"1.png": np.array([[8, 6, 24, 18, 0.9, 0]])}
    options = dm.ImportOptions(classes=["fish"])
    with assert_raises_without_changes(empty_dataset, "none of its images"):
        dm.import_files(empty_dataset, after, {"2.png": predictions["1.png"]}, options=options)
    initial_state = snapshot_dataset(empty_dataset)
    assert dm.import_files(empty_dataset, after, predictions, options=options, dry_run=True).changes_dataset
    assert snapshot_dataset(empty_dataset) == initial_state

    result = dm.import_files(empty_dataset, after, predictions, options=options, folder_only=True)
    assert "Relinked 1 sample" in result.summary
    assert empty_dataset.values("predictions.detections.bounding_box") == [[[0.125, 0.125, 0.25, 0.25]]]


def test_unverifiable_move_raises_before_adding_duplicates(empty_dataset, tmp_path):
    before = write_images(tmp_path / "before", {"1.png": 0})
    empty_dataset.add_sample(fo.Sample(str(before / "1.png")))
    after = before.rename(tmp_path / "after")
    with assert_raises_without_changes(empty_dataset, r"no content hash.*set_values\('filepath'"):
        dm.import_images(empty_dataset, after)
    empty_dataset.set_values("filepath", [str(after / "1.png")])
    assert dm.import_images(empty_dataset, after) == 0


@pytest.mark.parametrize("has_content_hashes", [True, False])
def test_discover_command_keeps_decisions_after_directory_is_moved(tmp_path, has_content_hashes):
    name = f"moved-{has_content_hashes}"
    before = write_images(tmp_path / "before", {"one.png": 0, "two.png": 1})
    assert run_cli("discover", images=before, dataset=name) is None
    dataset = fo.load_dataset(name)
    if not has_content_hashes:
        dataset.compute_metadata(overwrite=True, num_workers=1)
    review = dm.Review(dataset, "predictions", reviewer="script")
    for sample_id in dataset.values("id"):
        review.draw(sample_id, [0.7, 0.7, 0.2, 0.2], "star")
    after = before.rename(tmp_path / "after")

    assert run_cli("promote", dataset=name) is None
    assert run_cli("discover", images=after, dataset=name) is None
    assert get_relative_paths(dataset, after) == ["one.png", "two.png"]
    assert run_cli("export-training-set", "--unfinished", dataset=name, format="yolo", out=tmp_path / "out") is None
    label_paths = (tmp_path / "out" / "labels").rglob("*.txt")
    assert {path.stem: len(path.read_text().splitlines()) for path in label_paths} == {"one": 1, "two": 1}
    dataset.delete()


def test_discovery_stored_without_content_hashes_is_relinked(tmp_path):
    dataset = load_v2_dataset("discovery", tmp_path / "stored")
    sample_ids = dataset.values("id")
    after = Path(dataset.first().filepath).parent.rename(tmp_path / "after")
    assert dm.import_images(dataset, after) == 0
    assert dataset.values("id") == sample_ids
    assert {Path(path).parent for path in dataset.values("filepath")} == {after}
    dataset.delete()
