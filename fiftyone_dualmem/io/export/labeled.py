"""The output directory of an export, and the image copies in it. `writers/` has the label formats."""

import io
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tifffile

from fiftyone_dualmem.core.arrays import Array, BoolArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.io import files, unreadable
from fiftyone_dualmem.io.export.metadata import remove_metadata
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS, read_header
from fiftyone_dualmem.io.pixels import can_exceed_8_bits, load_image, load_raw_values, load_top_bits

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_TRAINER_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff")  # that both OpenCV and Pillow decode
_JPEG_QUALITY = 95


def clip_to_images(boxes: Boxes, image_mask: BoolArray) -> Boxes:
    """Return the images in `image_mask`, with their boxes clipped to the image bounds."""
    return replace(boxes, xyxy=boxes.xyxy.clip(0, boxes.scale)).select_images(image_mask)


@contextmanager
def create_dataset_directory(path: files.PathLike, classes: Sequence[str]) -> Iterator[Path]:
    """Yield a directory with classes.txt. It is moved to `path` on success, and never replaces existing files."""
    with files.write_directory_atomically(path) as output_directory:
        write_lines(output_directory / "classes.txt", classes)
        yield output_directory


def copy_image(
    path: str,
    output_directory: Path,
    stem: str,
    suffixes: Container[str] = _TRAINER_SUFFIXES,
    keep_pixel_values: bool = False,
) -> Path:
    """Write an upright copy without metadata. It is a JPEG if the file cannot be copied in one of `suffixes`.

    Values of over 8 bits are scaled to the image's range, for display. With `keep_pixel_values` they are not,
    because a detector that is trained on scaled copies would later predict on unscaled originals.
    """
    try:
        suffix, content = _encode_copy(path, suffixes, keep_pixel_values)
    except IMAGE_READ_ERRORS as error:
        cause = unreadable.find_cause(path) or error
        raise InvalidFileError(
            f"Cannot copy {path} ({cause}).", hint="Fix the file, or exclude its sample with a view."
        ) from None
    output_path = output_directory / (stem + suffix)
    output_path.write_bytes(content)
    return output_path


def _encode_copy(path: str, suffixes: Container[str], keep_pixel_values: bool) -> tuple[str, bytes]:
    """Return the suffix and the content of an image's copy."""
    suffix = Path(path).suffix.lower()
    is_copyable = (
        suffix in suffixes and read_header(path)[2] == 1 and (keep_pixel_values or not can_exceed_8_bits(path))
    )
    if is_copyable and (content := remove_metadata(Path(path).read_bytes())):
        return suffix, content
    buffer = io.BytesIO()
    values = load_raw_values(path) if keep_pixel_values else None
    if values is None:
        load_image(path).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    elif ".tif" in suffixes:
        is_color = values.ndim == 3 and values.shape[2] >= 3
        photometric = "rgb" if is_color else "minisblack"
        planarconfig = "contig" if values.ndim == 3 else None
        tifffile.imwrite(buffer, values, photometric=photometric, planarconfig=planarconfig, compression="zlib")
        return ".tif", buffer.getvalue()
    else:
        load_top_bits(values).save(buffer, "JPEG", quality=_JPEG_QUALITY)  # as OpenCV reads the original
    return ".jpg", buffer.getvalue()


def copy_images(
    output_directory: Path, images: Images, stems: Array, jpeg: bool = False, keep_pixel_values: bool = False
) -> Array:
    """Copy each image, and return the file names of the copies. With `jpeg`, they all end in .jpg."""
    files.make_directory(output_directory)
    names = []
    for path, stem in zip(images.path, stems, strict=True):
        output_path = copy_image(
            path, output_directory, stem, _JPEG_SUFFIXES if jpeg else _TRAINER_SUFFIXES, keep_pixel_values
        )
        if jpeg:
            output_path = output_path.replace(output_path.with_suffix(".jpg"))
        names.append(output_path.name)
    return to_object_array(names)


def write_lines(path: Path, lines: Sequence[str]) -> None:
    files.write_file(path, "".join(f"{line}\n" for line in lines))
