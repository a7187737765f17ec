"""Images of more than 8 bits, or of more than three bands."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fiftyone_dualmem.io.images import read_header
from fiftyone_dualmem.io.pixels import can_exceed_8_bits, load_image, load_top_bits

COLOR = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
GRAY = COLOR[..., 0]
INFRARED = np.random.default_rng(1).integers(20, 200, (40, 60, 1), dtype=np.uint8)
CASES = {
    "12-bit gray": (GRAY.astype(np.uint16) * 16, GRAY),
    "12-bit color": (COLOR.astype(np.uint16) * 16, COLOR),
    "thermal": (GRAY.astype(np.uint16) * 3 + 29_000, GRAY),
    "normalized float": (GRAY.astype(np.float32) / 255, GRAY),
    "float kelvin": (GRAY.astype(np.float32) / 10 + 280, GRAY),
    "float color": (COLOR.astype(np.float32) / 255, COLOR),
    "signed": (GRAY.astype(np.int16) * 8 - 1000, GRAY),
    "infrared": (np.dstack([COLOR, INFRARED]), COLOR),
    "12-bit infrared": (np.dstack([COLOR, INFRARED]).astype(np.uint16) * 16, COLOR),
    "six bands": (np.dstack([COLOR, COLOR[::-1]]).astype(np.uint16) * 40, COLOR),
}


def assert_pixels_close(image, expected):
    assert np.abs(np.asarray(image).astype(int) - np.atleast_3d(expected)).max() <= 1


@pytest.mark.parametrize("case", CASES)
def test_file_and_array_are_scaled_by_value_range(tmp_path, case):
    values, expected = CASES[case]
    paths = [tmp_path / "image.tif"]
    tifffile.imwrite(paths[0], values, photometric="rgb" if values.ndim == 3 else None, compression="lzw")
    if values.dtype.kind == "u" and np.atleast_3d(values).shape[2] <= 4:
        paths.append(tmp_path / "image.png")
        paths[1].write_bytes(imagecodecs.png_encode(values))
    assert_pixels_close(load_image(values), expected)
    for path in paths:
        assert can_exceed_8_bits(str(path))
        assert read_header(str(path))[:2] == (60, 40)
        assert_pixels_close(load_image(path), expected)


def test_planar_tiff_with_orientation_is_upright(tmp_path):
    path = tmp_path / "planes.tif"
    planes = np.moveaxis(COLOR.astype(np.float32), -1, 0)
    tifffile.imwrite(path, planes, photometric="rgb", planarconfig="separate", extratags=[(274, "H", 1, 6, True)])
    assert read_header(str(path)) == (40, 60, 6)
    assert_pixels_close(load_image(path), np.rot90(COLOR, -1))


def test_outliers_and_missing_data_do_not_set_range():
    values = GRAY.astype(np.float32)
    values[0, :3] = 1e9, np.nan, np.finfo(np.float32).min
    assert_pixels_close(load_image(values).crop((0, 1, 60, 40)), GRAY[1:])


def test_version_1_critics_get_top_bits(tmp_path):
    Image.fromarray(GRAY.astype(np.uint16) * 16).save(path := tmp_path / "deep.png")
    assert_pixels_close(load_top_bits(path), GRAY // 16)
