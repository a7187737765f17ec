"""Decoding of any image to the upright 8-bit RGB pixels that a model expects."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tifffile import PHOTOMETRIC, TiffFile

from fiftyone_dualmem.core.arrays import Array
from fiftyone_dualmem.core.errors import InvalidArgumentError, MissingPrerequisiteError
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.images import JPEG_2000_SUFFIXES, open_dng, read_header, to_file_argument, to_upright

_TIFF_SUFFIXES = (".tif", ".tiff")
_TIFF_SIGNATURES = (b"II", b"MM")
_PNG_DEPTH_OFFSET = 24  # byte offset of the bit depth in a PNG file
_CLIPPED_PERCENT = 0.1  # at each end of the range, so that a few dead or hot pixels do not set it
_MAX_BAND_COUNT = 16  # of an in-memory array; more indicates the layout (channels, height, width)


def load_image(source: Any) -> Image.Image:
    """Load a path, a file's bytes, a Pillow image, or a (height, width[, channels]) array that starts with RGB.

    Values of more than 8 bits are scaled by the image's own range.
    """
    if (file := _to_file(source)) is not None:
        return _load_file(file)
    if not isinstance(source, Image.Image):
        return _convert_array(np.asarray(source))
    image = to_upright(source)
    if image.mode.startswith(("I", "F")):
        return _convert_array(np.asarray(image))
    if image.mode == "RGBA" and not _is_alpha_mask(np.asarray(image.getchannel("A"))):
        return image.convert("RGB")
    return _flatten_transparency(image)


def load_top_bits(source: Any) -> Image.Image:
    """Load an image as critics of version 1 expect it: the top 8 of 16 bits, and any fourth channel as alpha."""
    if (file := _to_file(source)) is not None:
        with Image.open(to_file_argument(file)) as opened:
            return load_top_bits(opened)
    if not isinstance(source, Image.Image):
        values = np.asarray(source)
        if values.dtype not in (np.uint8, np.uint16) or values.shape[2:] not in ((), (3,), (4,)) or values.ndim < 2:
            return _convert_array(values)
        source = Image.fromarray((values >> 8).astype(np.uint8) if values.dtype == np.uint16 else values)
    image = to_upright(source)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return _flatten_transparency(image)


def load_raw_values(path: PathLike) -> Array | None:
    """Return the upright, unscaled values of a file with over 8 bits or over 3 bands, and None for any other."""
    if (values := _read_high_depth_values(path)) is None:
        return None
    orientation = read_header(path)[2]
    if orientation >= 5:
        values = values.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return values[::row_step, ::column_step]


def has_high_bit_depth(path: str) -> bool:
    """Return whether a PNG or TIFF file has over 8 bits for each channel. Reads only the header."""
    if not can_exceed_8_bits(path):
        return False
    if _read_bytes(path, 2).startswith(_TIFF_SIGNATURES):
        with TiffFile(path) as file:
            return bool(np.max(file.pages.first.bitspersample) > 8)
    return path.lower().endswith(".png") and _read_png_layout(path)[0] == 16


def get_image_loader(critic_version: int) -> Callable[[Any], Image.Image]:
    return load_top_bits if critic_version == 1 else load_image


def can_exceed_8_bits(path: str) -> bool:
    """Return whether a file may exceed 8-bit RGB, so that `load_image` and `load_top_bits` may differ on it."""
    name = path.lower()
    if not name.endswith(".png"):
        return name.endswith((*_TIFF_SUFFIXES, *JPEG_2000_SUFFIXES, ".dng", ".pgm", ".ppm"))
    try:
        depth, color_type = _read_png_layout(path)
    except (OSError, ValueError):
        return False
    return depth == 16 or color_type == 6  # color type 6 is RGBA


def _to_file(source: Any) -> PathLike | bytes | None:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    return source if isinstance(source, str | os.PathLike) else None


def _read_bytes(file: PathLike | bytes, max_bytes: int | None = None) -> bytes:
    if isinstance(file, bytes):
        return file[:max_bytes]
    with Path(file).open("rb") as opened:
        return opened.read(max_bytes)


def _read_png_layout(file: PathLike | bytes) -> tuple[int, int]:
    depth, color_type = _read_bytes(file, _PNG_DEPTH_OFFSET + 2)[_PNG_DEPTH_OFFSET:]
    return depth, color_type


def _load_file(path: PathLike | bytes) -> Image.Image:
    values = _read_high_depth_values(path)
    if values is None:
        with Image.open(to_file_argument(path)) as file:
            return load_image(file)
    image = _convert_array(values)
    image.getexif()[ExifTags.Base.Orientation] = read_header(path)[2]
    return ImageOps.exif_transpose(image)


def _read_high_depth_values(path: PathLike | bytes) -> Array | None:
    """Return the values of a file that Pillow would truncate to 8 bits or cannot open, and None for any other."""
    try:
        with Image.open(to_file_argument(path)) as image:
            if image.format == "PNG" and _read_png_layout(path)[0] == 16:
                return _decode_16_bit_png(path)
            if image.format == "JPEG2000" and image.mode == "I;16":
                return np.asarray(image)
            if image.format != "TIFF":
                return None
    except Image.UnidentifiedImageError:
        if not _read_bytes(path, 2).startswith(_TIFF_SIGNATURES):
            raise
    with TiffFile(to_file_argument(path)) as file:
        page = file.pages.first
        if page.is_dng:
            with open_dng(path) as raw_image:
                return np.asarray(raw_image.postprocess(use_camera_wb=True, user_flip=0))
        is_plain = page.samplesperpixel <= 3 or page.photometric == PHOTOMETRIC.SEPARATED  # which is CMYK
        if page.bitspersample <= 8 and is_plain:
            return None
        if page.imagewidth * page.imagelength > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError("The image has too many pixels.")
        values = _call_decoder(page.asarray)
        values = np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values
        return values[..., :3] if page.samplesperpixel > 4 else values  # OpenCV decodes at most 4 bands


def _decode_16_bit_png(file: PathLike | bytes) -> Array:
    try:
        import imagecodecs
    except ImportError:
        raise MissingPrerequisiteError("A 16-bit PNG needs a decoder.", hint="Run: pip install imagecodecs") from None
    return _call_decoder(lambda: imagecodecs.png_decode(_read_bytes(file)))


def _call_decoder(decode: Callable[[], Any]) -> Array:
    try:
        return decode()
    except RuntimeError as error:  # each codec has its own subclass
        raise OSError(str(error)) from error


def _convert_array(values: Array) -> Image.Image:
    if (
        values.dtype.kind not in "uif"
        or values.ndim not in (2, 3)
        or not values.size
        or values[0, 0].size > _MAX_BAND_COUNT
    ):
        raise InvalidArgumentError(
            f"An image array must be numeric with shape (height, width, channels); got {values.dtype} {values.shape}."
        )
    bands = np.atleast_3d(values)
    color = bands[..., :3] if bands.shape[2] >= 3 else bands[..., 0]
    image = Image.fromarray(color if color.dtype == np.uint8 else _scale_by_range(color))
    if bands.shape[2] in (2, 4) and _is_alpha_mask(bands[..., -1]):
        image.putalpha(Image.fromarray(_scale_by_dtype(bands[..., -1])))
    return _flatten_transparency(image)


def _scale_by_range(values: Array) -> Array:
    """Scale from the image's value range to 0-255. All channels use the same range, which preserves the colors."""
    step = max(int(np.sqrt(values.shape[0] * values.shape[1]) / 512), 1)
    sampled = values[::step, ::step].astype(np.float64)
    sampled = sampled[np.abs(sampled) < 1e30]  # geospatial rasters mark "no data" with NaN or with the lowest float
    low, high = np.percentile(sampled, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT]) if sampled.size else (0, 0)
    if high <= low and sampled.size:
        low, high = sampled.min(), sampled.max()
    if high <= low:
        return _scale_by_dtype(values)
    normalized = (np.nan_to_num(values.astype(np.float32), nan=low).clip(low, high) - low) / (high - low)
    return (255 * normalized).round().astype(np.uint8)


def _scale_by_dtype(values: Array) -> Array:
    """Scale from the nominal range of the dtype (0-1 for floats, else 0-65535) to 0-255."""
    if values.dtype == np.uint8:
        return values
    max_value = 1 if values.dtype.kind == "f" else 65535
    return (255 * (np.nan_to_num(values).clip(0, max_value) / max_value)).round().astype(np.uint8)


def _is_alpha_mask(band: Array) -> bool:
    """Return whether most values are 0 or the maximum, as in an alpha mask but not in an infrared band."""
    return bool(np.isin(_scale_by_dtype(band[::4, ::4]), (0, 255)).mean() > 0.5)


def _flatten_transparency(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
