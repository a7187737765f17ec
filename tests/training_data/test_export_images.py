"""Exported images have the original's pixel values, and none of its metadata."""

import io
from xml.etree import ElementTree

import cv2
import fiftyone as fo
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

import fiftyone_dualmem as dm
from fiftyone_dualmem.io.export.labeled import copy_image
from fiftyone_dualmem.io.export.writers import WRITERS
from fiftyone_dualmem.io.pixels import load_raw_values

LOCATION = "SecretLocation"
TWELVE_BIT_VALUES = np.tile(np.arange(0, 4096, 64, dtype=np.uint16), (40, 1))


@pytest.mark.parametrize("keep_pixel_values", [False, True])
@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("name", ["a.jpg", "progressive.jpg", "multi.jpg", "a.png", "a.webp", "a.avif", "a.tif"])
def test_copy_has_no_gps_tags(tmp_path, name, orientation, keep_pixel_values):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: LOCATION, ExifTags.GPS.GPSLatitude: (48.0, 8.0, 1.0)}
    png_text = PngImagePlugin.PngInfo()
    png_text.add_itxt("XML:com.adobe.xmp", LOCATION)
    options = {"exif": exif.tobytes(), "xmp": LOCATION.encode(), "comment": LOCATION, "pnginfo": png_text}
    source = tmp_path / name
    image.save(source, progressive=name == "progressive.jpg", **options)
    if name == "multi.jpg":
        source.write_bytes(source.read_bytes() * 2)
    assert LOCATION.encode() in source.read_bytes()

    copy = copy_image(str(source), tmp_path, "copy", keep_pixel_values=keep_pixel_values)
    assert LOCATION.encode() not in copy.read_bytes()
    with Image.open(copy) as copied, Image.open(source) as original:
        assert not copied.getexif()
        assert copied.size == ImageOps.exif_transpose(original).size
        if orientation == 1 and source.suffix in (".jpg", ".png"):
            assert np.array_equal(copied, original)


def test_copy_of_an_image_without_metadata_is_identical(tmp_path):
    for name in ("a.jpg", "a.png", "a.webp", "a.bmp"):
        Image.effect_noise((64, 48), 50).convert("RGB").save(tmp_path / name, icc_profile=b"profile")
        assert copy_image(str(tmp_path / name), tmp_path, "copy").read_bytes() == (tmp_path / name).read_bytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_raw_values_are_upright(orientation):
    values = np.arange(12, dtype=np.uint16).reshape(3, 4)
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, photometric="minisblack", extratags=[(274, "H", 1, orientation)])
    reference = Image.fromarray(values.astype(np.uint8))
    reference.getexif()[ExifTags.Base.Orientation] = orientation
    assert np.array_equal(load_raw_values(buffer.getvalue()), ImageOps.exif_transpose(reference))


@pytest.mark.parametrize("format", WRITERS)
def test_trainer_reads_the_same_values_from_a_twelve_bit_image_and_its_copy(empty_dataset, tmp_path, format):
    Image.fromarray(TWELVE_BIT_VALUES).save(tmp_path / "000001.png")
    tifffile.imwrite(tmp_path / "000002.tif", np.dstack([TWELVE_BIT_VALUES] * 3), description=LOCATION)
    originals = sorted(tmp_path.iterdir())
    empty_dataset.add_samples([fo.Sample(path, predictions=fo.Detections()) for path in originals])
    for sample_id in empty_dataset.values("id"):
        dm.Review(empty_dataset, "predictions").draw(sample_id, [0, 0, 0.5, 0.5], "cell")
    dm.promote(empty_dataset, "predictions")
    result = dm.export_training_set(
        empty_dataset, "next_task", tmp_path / "set", format=format, validation=0, unfinished=True
    )
    assert "Did not rescale 2 images" in result.summary
    for original in originals:
        (copy,) = (path for path in result.path.rglob(f"{original.stem}.*") if path.suffix not in (".txt", ".xml"))
        assert np.allclose(cv2.imread(str(copy)), cv2.imread(str(original)), atol=2 if format == "voc" else 0)
        assert LOCATION.encode() not in copy.read_bytes()
    if format == "voc":
        element = ElementTree.parse(result.path / "Annotations/000001.xml").find("object")
        assert (element.findtext("pose"), element.findtext("truncated")) == ("Unspecified", "0")


def test_hand_off_copy_of_a_twelve_bit_image_is_rescaled(tmp_path):
    Image.fromarray(TWELVE_BIT_VALUES).save(tmp_path / "a.png")
    assert np.array(Image.open(copy_image(str(tmp_path / "a.png"), tmp_path, "copy"))).max() > 240
