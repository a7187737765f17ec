"""Finding the images in a directory, and reporting the image-like files that are skipped."""

import mimetypes
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from fiftyone_dualmem.core.errors import InvalidFileError, format_count, format_names
from fiftyone_dualmem.io.files import PathLike, to_absolute_path, walk_files
from fiftyone_dualmem.io.images import IMAGE_READ_ERRORS, SUFFIXES

# The MIME types of these differ between systems, and Pillow does not identify most of them.
_UNSUPPORTED_SUFFIXES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw", ".x3f"),
    *(".dcm", ".dicom", ".czi", ".nd2", ".ndpi", ".nii", ".svs", ".fits", ".ecw", ".nitf", ".ntf", ".sid"),
    *(".exr", ".hdr", ".jxl", ".jxr", ".pdf", ".pfm", ".psd", ".svg", ".tga", ".xcf"),
}
_VIDEO_SUFFIXES = {".asf", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"}
_ANNOTATION_SUFFIXES = {".txt", ".xml", ".json", ".csv", ".yaml"}


@dataclass(frozen=True)
class ImageScan:
    paths: list[str]  # absolute and sorted
    notes: list[str]  # one for each cause of skipped files


def scan_images(directory: PathLike) -> ImageScan:
    """Find the images in `directory` and its subdirectories, including linked ones, but not hidden ones."""
    root = to_absolute_path(directory)
    if not root.is_dir():
        raise InvalidFileError(f"The image directory {directory} does not exist.")
    image_paths = []
    skipped_paths = defaultdict(list)

    def record_error(error: OSError) -> None:
        skipped_paths["directory tree", f"cannot be listed: {error.strerror}"].append(error.filename)

    for parent, names in walk_files(root, record_error):
        for name in names:
            path = f"{parent}{os.sep}{name}"
            if name.lower().endswith(SUFFIXES):
                image_paths.append(path)
            elif cause := _get_skip_cause(Path(path)):
                skipped_paths["file", cause].append(path)

    notes = []
    for (noun, cause), paths in sorted(skipped_paths.items()):
        names_text = format_names(sorted(os.path.relpath(path, root) for path in paths))
        notes.append(f"Skipped {format_count(len(paths), noun)} ({cause}): {names_text}.")
    if not image_paths:
        raise InvalidFileError(" ".join([f"{directory} contains no images ({', '.join(SUFFIXES)}).", *notes]))
    return ImageScan(sorted(image_paths), notes)


def _get_skip_cause(path: Path) -> str | None:
    """Return why a file without a supported suffix is skipped, or None if it is not image-like."""
    suffix = path.suffix.lower()
    if suffix in _ANNOTATION_SUFFIXES:
        return None
    if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a permission error)
        return "symbolic link to a missing target"
    if suffix in _VIDEO_SUFFIXES:
        return "video; extract its frames"
    mime_type = mimetypes.guess_type(path.name)[0] or ""
    if suffix in _UNSUPPORTED_SUFFIXES or mime_type.startswith("image/"):
        return f"unsupported format {suffix}; convert to JPEG, PNG or TIFF"
    try:
        if not path.is_file():  # opening a pipe would block
            return None
        with Image.open(path) as image:
            return f"{image.format} content without a supported suffix; rename or convert"
    except IMAGE_READ_ERRORS:
        return None
