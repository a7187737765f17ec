"""Image files: supported suffixes, upright size, and content hashes."""

import hashlib
import io
import logging
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import TiffFile

from fiftyone_dualmem.core.arrays import IntArray, to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.io.files import PathLike

_COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif")
JPEG_2000_SUFFIXES = (".jp2", ".j2k", ".jpf", ".jpx")
SUFFIXES = (
    *_COMPRESSED_SUFFIXES,
    *JPEG_2000_SUFFIXES,
    *(".jfif", ".jpe", ".mpo", ".heic", ".heif", ".hif"),
    *(".bmp", ".tif", ".tiff", ".dng", ".ppm", ".pgm"),
)
IMAGE_READ_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""The exceptions that Pillow raises for a missing, corrupt or oversized file."""
_SAMPLED_BYTES = 4096
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

with suppress(ImportError):  # the serving package does not require it
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)

# Pillow logs this before it rejects a TIFF with many bands, which tifffile then decodes.
logging.getLogger("PIL.TiffImagePlugin").addFilter(lambda record: "More samples per pixel" not in record.getMessage())


def is_too_large(path: str) -> bool:
    """Return whether an image exceeds Pillow's limit of 179 megapixels, which makes it unreadable."""
    try:
        Image.open(path).close()
    except IMAGE_READ_ERRORS as error:
        return isinstance(error, Image.DecompressionBombError)
    return False


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, from 1 to 8. A missing or malformed tag gives 1 (no rotation)."""
    try:
        # The PNG subclass's getexif decodes all pixels to find a tag after the image data.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (*IMAGE_READ_ERRORS, TypeError, struct.error):
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def to_upright(image: Image.Image) -> Image.Image:
    """Return an upright copy without tags. Pillow's `exif_transpose` rewrites the tags, and fails on mistyped ones."""
    orientation = 1 if image.format == "TIFF" else read_orientation(image)  # Pillow rotates a TIFF on load
    upright = image.transpose(_EXIF_TRANSPOSES[orientation]) if orientation in _EXIF_TRANSPOSES else image.copy()
    upright.info = {key: value for key, value in upright.info.items() if key == "transparency"}
    return upright


def to_file_argument(file: PathLike | bytes) -> Any:
    """Convert a path or a file's bytes to an argument for Pillow and tifffile."""
    return io.BytesIO(file) if isinstance(file, bytes) else file


def read_header(path: PathLike | bytes) -> tuple[float, float, int]:
    """Return the upright width and height, and the EXIF orientation. The size is NaN if the file is unreadable."""
    try:
        with Image.open(to_file_argument(path)) as image:
            if image.format == "TIFF" and ExifTags.Base.DNGVersion in image.getexif():
                return _read_tiff_header(path)
            orientation = read_orientation(image)
            # Pillow reports the upright size of a TIFF.
            is_transposed = orientation in (5, 6, 7, 8) and image.format != "TIFF"
            width, height = image.size[::-1] if is_transposed else image.size
            return width, height, orientation
    except UnidentifiedImageError:
        return _read_tiff_header(path)
    except IMAGE_READ_ERRORS:
        return np.nan, np.nan, 1


def _read_tiff_header(path: PathLike | bytes) -> tuple[float, float, int]:
    """Read the header of a TIFF that Pillow does not support, such as one with float color or many bands."""
    try:
        with TiffFile(to_file_argument(path)) as file:
            page = file.pages.first
            orientation = int(page.tags.valueof("Orientation", 1))
            size = (page.imagewidth, page.imagelength)
            if page.is_dng:
                with open_dng(path) as raw_image:
                    size = (raw_image.sizes.width, raw_image.sizes.height)
    except IMAGE_READ_ERRORS:
        return np.nan, np.nan, 1
    width, height = size[::-1] if orientation in (5, 6, 7, 8) else size
    return width, height, orientation


@contextmanager
def open_dng(file: PathLike | bytes) -> Iterator[Any]:
    """Open a DNG file's sensor data. Pillow and tifffile would decode its first page, which is a thumbnail."""
    try:
        import rawpy
    except ImportError:
        raise OSError("a DNG file needs a decoder. Run: pip install rawpy") from None
    try:
        with rawpy.imread(io.BytesIO(file if isinstance(file, bytes) else Path(file).read_bytes())) as raw_image:
            yield raw_image
    except rawpy.LibRawError as error:
        raise OSError(f"LibRaw cannot decode this DNG file ({error})") from error


def describe_images(paths: Iterable[str]) -> Images:
    """Return the images at `paths` with their upright sizes, and with the paths as ids."""
    path_array = to_object_array(paths)
    return Images(
        path_array, path_array, np.array([read_header(path)[:2] for path in path_array], float).reshape(-1, 2)
    )


def compute_image_key(path: PathLike, name: str | None = None) -> int:
    """Return a hash of an image's file name and content, independent of its directory. Negative if it is missing.

    A change to a compressed image alters its size or its first or last bytes, so only those are read. `name`
    overrides the file name.
    """
    name = name or Path(path).name
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not name.lower().endswith(_COMPRESSED_SUFFIXES):
                return hash_values(name, file.read())
            head = file.read(_SAMPLED_BYTES)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            return hash_values(name, size, head, file.read())
    except OSError:
        return -1 - hash_values(name)


def compute_content_hash(path: PathLike) -> str | None:
    """Return the SHA-256 of a whole file, or None if it cannot be opened."""
    hasher = hashlib.sha256()
    try:
        with Path(path).open("rb") as file:
            while chunk := file.read(2**20):
                hasher.update(chunk)
    except OSError:
        return None
    return hasher.hexdigest()


def compute_image_keys(images: Images) -> IntArray:
    return np.array([compute_image_key(path) for path in images.path], dtype=np.int64)
