"""Format detection, and dispatch of a path to its reader."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, format_names
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.codecs import box_table, class_file, coco, image_lines, memory, recorded, voc_lines, yolo
from fiftyone_dualmem.io.ingest import ground_truth
from fiftyone_dualmem.io.source import ParsedAnnotations, make_images

FORMATS = ("coco", "voc", "yolo", "per-image", "csv", "undetr", "unsniffer", "recorded")
_NORMALIZED_NUMBER = re.compile(r"[01]?(\.\d*)?|.*e-\d+")
_ULTRALYTICS_TASKS = ("detect", "segment", "pose", "obb", "runs")
_DETECTION_SAMPLE_SIZE = 200  # lines or files that format detection inspects


def read_predictions(
    location: files.PathLike, format: str | None, lookup_sizes: memory.SizeLookup
) -> ParsedAnnotations:
    path = _validate_path(location, format, FORMATS)
    suffix = path.suffix.lower()
    if path.is_file() and suffix in (".xml", *class_file.YAML_SUFFIXES):
        raise InvalidFileError(f"{path} is a ground-truth file, not predictions.", hint="Pass it as the annotations.")
    resolved_format = format or _detect_format(path, lookup_sizes)
    if resolved_format != "recorded" and not yolo.list_label_files(path)[1]:
        if files.list_relative_files(path, ".xml"):
            raise InvalidFileError(f"{path} contains XML labels, not predictions.", hint="Pass it as the annotations.")
        raise InvalidFileError(
            f"{path} contains no .txt files or recordings.", hint="For COCO or CSV, pass the file itself."
        )
    if resolved_format == "undetr" and suffix == ".npz":
        return memory.read_raw(path, lookup_sizes)
    if resolved_format in ("coco", "unsniffer") or (resolved_format == "undetr" and suffix == ".json"):
        source = coco.read_boxes(path)
    elif resolved_format in ("yolo", "undetr"):
        source = _set_base_directory(yolo.read_boxes(path), path)
        # UN-DETR writes a file for every image, and the score of an unknown box is its IPS.
        if (format or source.format) == "undetr":
            ips = np.where(source.boxes.label == "81", source.boxes.confidence, np.nan)
            source = replace(source, boxes=source.boxes.with_attrs(objectness=ips), lists_images=True)
    elif resolved_format == "per-image":
        source = _set_base_directory(image_lines.read_boxes(path), path)
    else:
        source = {"voc": voc_lines.read_boxes, "csv": box_table.read_boxes, "recorded": recorded.read_boxes}[
            resolved_format
        ](path)
    return replace(source, format=format or source.format or resolved_format)


def read_truth(
    locations: Sequence[files.PathLike], format: str | None = None, image_list: files.PathLike | None = None
) -> ParsedAnnotations:
    return ground_truth.read_ground_truth(
        [_validate_path(location, format, ground_truth.TRUTH_FORMATS) for location in locations], format, image_list
    )


def _validate_path(location: files.PathLike, format: str | None, formats: Sequence[str]) -> Path:
    if format not in (None, *formats):
        raise InvalidArgumentError(f"There is no format {format!r}.", hint=f"Choose one of {', '.join(formats)}.")
    path = Path(location).expanduser()
    require_readable(path)
    return path


def require_readable(path: Path) -> None:
    """Raise if `path` is missing, or of a type that no reader accepts."""
    if not path.exists():
        raise InvalidFileError(f"Cannot read {path}: there is no such file or directory.")
    if not (path.is_file() or path.is_dir()):
        raise InvalidFileError(f"{path} is a pipe or a device.", hint="Save its content as a file.")
    if path.is_file() and path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz"):
        raise InvalidFileError(f"{path} is an archive.", hint="Unpack it, and pass the directory.")
    if path.is_file() and path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InvalidFileError(f"{path} is a binary table.", hint="Save it as CSV.")


def _set_base_directory(source: ParsedAnnotations, path: Path) -> ParsedAnnotations:
    """Set the base directory, except for an Ultralytics run, whose directory is named `val` for any split."""
    directory = files.to_absolute_path(path if path.is_dir() else path.parent)
    is_run = any(part in _ULTRALYTICS_TASKS for part in directory.parts[-3:])
    return source if is_run else source.with_base_directory(directory.as_posix())


def _detect_format(path: Path, lookup_sizes: memory.SizeLookup) -> str:
    suffix = path.suffix.lower()
    if recorded.is_recording(path):
        return "recorded"
    if path.is_file() and suffix in (".pkl", ".pickle", ".pt", ".pth"):
        raise InvalidFileError(
            f"{path} is a pickle, and loading one can run code.", hint="Load it yourself, and pass the arrays."
        )
    if path.is_file() and suffix != ".txt":
        return {".csv": "csv", ".tsv": "csv", ".npz": "undetr"}.get(suffix, "coco")
    directory, file_names = yolo.list_label_files(path)
    texts = (files.read_text(directory / name) for name in file_names)
    lines = (line for text in texts if path.is_file() or not yolo.is_other_text(text) for line in text.splitlines())
    rows = list(islice(filter(None, map(str.split, lines)), _DETECTION_SAMPLE_SIZE))
    has_unknown_file = any(
        name.endswith(("/unknown.txt", "_unknown.txt")) or name == "unknown.txt" for name in file_names
    )
    if rows and path.is_file() and (not re.search(r"\d", rows[0][-1]) or box_table.has_header(path)):
        return "csv"
    if not rows:
        return "voc" if has_unknown_file else "yolo"
    if sum(map(_is_yolo_line, rows)) > len(rows) / 2:
        return "yolo"
    return (
        "voc"
        if has_unknown_file
        else _detect_line_format(path, file_names[:_DETECTION_SAMPLE_SIZE], rows, lookup_sizes)
    )


def _is_yolo_line(values: list[str]) -> bool:
    """Return whether a line ends in a confidence or has normalized coordinates. A VOC line ends in a pixel value."""
    box = values[1:5] or values
    return bool(_NORMALIZED_NUMBER.fullmatch(values[-1])) or all(map(_NORMALIZED_NUMBER.fullmatch, box))


def _detect_line_format(
    path: Path, file_names: list[str], rows: list[list[str]], lookup_sizes: memory.SizeLookup
) -> str:
    """Return "voc" or "per-image", by whether the lines' first values or the file names refer to images."""
    first_values = list(dict.fromkeys(" ".join(row[:-5]) for row in rows))
    is_image = ~np.isnan(lookup_sizes(make_images([*file_names, *first_values]))[:, 0])
    files_are_images = is_image[: len(file_names)]
    values_are_images = is_image[len(file_names) :]
    if not files_are_images.any() or (
        values_are_images.any() and files_are_images.mean() < 0.5 and not _is_class_id_list(first_values)
    ):
        return "voc"
    if not values_are_images.any():
        return "per-image"
    raise InvalidFileError(
        f"{path}: its files ({format_names(file_names, 3)}) are named after images, and the first value on "
        f"each line could "
        "be an image too.",
        hint=f"Pass `format='per-image'` for one file per image with lines of {image_lines.COLUMNS}, "
        "or `format='voc'` for one file per class.",
    )


def _is_class_id_list(first_values: list[str]) -> bool:
    return all(value.isdecimal() and len(value) <= 3 for value in first_values)
