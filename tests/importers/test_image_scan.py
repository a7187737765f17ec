"""Every image in a directory is imported and exported, or is counted and named with a cause."""

import cv2
import fiftyone as fo
import numpy as np
import pytest
import tifffile
from helpers import run_cli
from PIL import ExifTags, Image

import fiftyone_dualmem as dm
from fiftyone_dualmem.io.export.labeled import copy_images
from fiftyone_dualmem.io.files import list_relative_files
from fiftyone_dualmem.io.image_scan import scan_images
from fiftyone_dualmem.io.images import describe_images, read_header
from fiftyone_dualmem.io.pixels import load_image

PILLOW_FORMATS = {
    ".HEIC": "HEIF",
    ".heif": "HEIF",
    ".jpg": "HEIF",
    ".jfif": "JPEG",
    ".jp2": "JPEG2000",
    ".avif": "AVIF",
    ".mpo": "MPO",
    ".gif": "GIF",
    ".ppm": "PPM",
    ".webp": "WEBP",
}


def create_pixels():
    """Return a 64 x 48 image whose top left quarter is red."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:24, :32, 0] = 255
    return pixels


def write_image(path, image_format=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(create_pixels()).save(path, image_format, **options)
    return path


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def read_training_copy(path, output_directory):
    """Return the RGB values that OpenCV decodes from the exported copy of an image."""
    (name,) = copy_images(output_directory, describe_images([str(path)]), ["copy"], keep_pixel_values=True)
    return cv2.imread(str(output_directory / name), cv2.IMREAD_UNCHANGED)[..., ::-1]


def compute_mean_error(image, expected_pixels):
    return np.abs(np.asarray(image, float) - expected_pixels).mean()


@pytest.mark.parametrize(("suffix", "image_format"), PILLOW_FORMATS.items())
def test_format_is_read_and_exported_for_training(tmp_path, suffix, image_format):
    path = write_image(tmp_path / "images" / f"photo{suffix}", image_format)
    images = describe_images(scan_images(path.parent).paths)
    assert images.size.tolist() == [[64, 48]]
    assert compute_mean_error(load_image(path), create_pixels()) < 5

    (name,) = copy_images(tmp_path / "out", images, ["photo"])
    with Image.open(tmp_path / "out" / name) as copy:
        assert (name, copy.format) in {("photo.jpg", "JPEG"), ("photo.png", "PNG"), ("photo.webp", "WEBP")}
        assert compute_mean_error(copy.convert("RGB"), create_pixels()) < 5


@pytest.mark.parametrize("suffix", [".heif", ".avif", ".jfif"])
def test_orientation_is_applied_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = write_image(tmp_path / f"photo{suffix}", PILLOW_FORMATS[suffix], exif=exif.tobytes())
    assert read_header(path)[:2] == (48, 64)
    assert compute_mean_error(load_image(path), np.rot90(create_pixels(), -1)) < 5


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (6, -1)])
def test_dng_is_decoded_from_sensor_data_and_not_from_thumbnail(tmp_path, orientation, quarter_turns):
    mosaic = np.zeros((48, 64), np.uint16)
    mosaic[:24:2, :32:2] = 60_000  # the red sites of an RGGB pattern
    main_tags = [(50706, "B", 4, (1, 4, 0, 0), True), (274, "H", 1, orientation, True)]  # DNGVersion, Orientation
    pattern_tags = [(33421, "H", 2, (2, 2), True), (33422, "B", 4, (0, 1, 1, 2), True)]
    path = tmp_path / "photo.dng"
    with tifffile.TiffWriter(path) as writer:
        writer.write(np.zeros((12, 16, 3), np.uint8), subfiletype=1, subifds=1, extratags=main_tags, metadata=None)
        writer.write(mosaic, photometric="cfa", subfiletype=0, extratags=pattern_tags, metadata=None)
    expected_pixels = np.rot90(create_pixels(), quarter_turns)
    assert read_header(path)[:2] == expected_pixels.shape[1::-1]
    assert compute_mean_error(load_image(path), expected_pixels) < 10
    assert compute_mean_error(read_training_copy(path, tmp_path / "out"), expected_pixels) < 10


@pytest.mark.parametrize("planar_configuration", ["contig", "separate"])
@pytest.mark.parametrize(("band_count", "dtype"), [(20, np.uint16), (20, np.uint8), (224, np.float32)])
def test_tiff_with_many_bands_uses_first_three(tmp_path, caplog, band_count, dtype, planar_configuration):
    bands = np.full((48, 64, band_count), 99, dtype)
    bands[..., :3] = create_pixels()
    stored_bands = bands if planar_configuration == "contig" else np.moveaxis(bands, -1, 0)
    path = tmp_path / "cube.tif"
    tifffile.imwrite(path, stored_bands, photometric="minisblack", planarconfig=planar_configuration)
    assert read_header(path)[:2] == (64, 48)
    assert np.array_equal(load_image(path), create_pixels())
    assert np.array_equal(read_training_copy(path, tmp_path / "out"), create_pixels())
    assert not caplog.records


def test_16_bit_jpeg_2000_is_scaled_for_models_and_exported_unscaled(tmp_path):
    gray_values = create_pixels()[..., 0].astype(np.uint16) * 8
    Image.fromarray(gray_values).save(tmp_path / "scan.jp2")
    assert np.array_equal(load_image(tmp_path / "scan.jp2").getchannel(0), create_pixels()[..., 0])
    assert np.array_equal(read_training_copy(tmp_path / "scan.jp2", tmp_path / "out")[:, ::-1], gray_values)


def test_import_reads_phone_formats_and_names_skipped_files(tmp_path, capsys):
    photos = tmp_path / "photos"
    for name, image_format in {"1.jpg": None, "2.HEIC": "HEIF", "3.jfif": "JPEG", "4.jp2": None}.items():
        write_image(photos / name, image_format)
        write_text(tmp_path / "predictions" / f"{name[0]}.txt", "0 0.5 0.5 0.2 0.2 0.9")
    write_image(photos / "download", "PNG")
    for name in ("a.CR3", "b.cr3", "clip.mp4", "broken.png", "notes.md", ".hidden.cr3"):
        write_text(photos / name, "text")
    (photos / "val").symlink_to(tmp_path / "unmounted")

    assert (
        run_cli("import", images=photos, predictions=tmp_path / "predictions", classes="fish", dataset="phone") is None
    )
    dataset = fo.load_dataset("phone")
    assert dataset.count("predictions.detections") == 4
    dataset.delete()
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith("Skipped")] == [
        "Skipped 1 file (PNG content without a supported suffix; rename or convert): download.",
        "Skipped 1 file (symbolic link to a missing target): val.",
        "Skipped 2 files (unsupported format .cr3; convert to JPEG, PNG or TIFF): a.CR3, b.cr3.",
        "Skipped 1 file (video; extract its frames): clip.mp4.",
    ]
    assert any(line.startswith("Cannot read 1 image") and "broken.png" in line for line in lines)


def test_directory_with_only_unsupported_images_names_them(tmp_path):
    write_text(tmp_path / "a.jxl", "text")
    with pytest.raises(dm.DualMemError, match=r"contains no images.*unsupported format \.jxl.*a\.jxl"):
        scan_images(tmp_path)


@pytest.mark.parametrize("annotations", ["data.yaml", "labels", "."])
def test_linked_split_directories_are_imported(empty_dataset, tmp_path, annotations):
    root = tmp_path / "set"
    write_image(root / "images/train/one.png")
    write_image(tmp_path / "storage/two.png")
    write_text(root / "labels/train/one.txt", "0 0.5 0.5 0.2 0.2")
    write_text(tmp_path / "label-storage/two.txt", "0 0.5 0.5 0.2 0.2")
    write_text(root / "data.yaml", "train: images/train\nval: images/val\nnames: [fish]")
    (root / "images/val").symlink_to(tmp_path / "storage")
    (root / "labels/val").symlink_to(tmp_path / "label-storage")

    dm.import_files(empty_dataset, root / "images", annotations=root / annotations)
    assert empty_dataset.values("ground_truth.detections.label") == [["fish"], ["fish"]]
    assert empty_dataset.values("tags") == [["train"], ["val"]]
    assert dm.import_images(empty_dataset, tmp_path / "storage") == 0


def test_link_cycles_and_aliases_yield_each_file_once(tmp_path):
    for name in ("images/real/one.png", "storage/two.png", "unrelated/three.png"):
        write_image(tmp_path / name)
    links = {
        "images/alias": "images/real",
        "images/real/root": "images",
        "images/parent": ".",
        "images/self": "images/self",
        "images/val": "storage",
        "images/val2": "storage",
        "storage/back": "images",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    expected_names = ["real/one.png", "val/two.png"]
    assert list_relative_files(tmp_path / "images", ".png") == expected_names
    assert scan_images(tmp_path / "images").paths == [str(tmp_path / "images" / name) for name in expected_names]
