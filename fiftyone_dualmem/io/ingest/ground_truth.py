"""Ground-truth exports as downloaded: discovery of their label files, and of each image's split."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import StringArray, to_object_array
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, format_names
from fiftyone_dualmem.io import files, image_paths, xml
from fiftyone_dualmem.io.codecs import box_table, class_file, coco, cvat_xml, label_studio, voc_xml, yolo
from fiftyone_dualmem.io.ingest import yolo_dataset
from fiftyone_dualmem.io.source import ParsedAnnotations, merge_annotations

TRUTH_FORMATS = ("coco", "voc", "yolo", "csv", "cvat", "label-studio")
SWAPPED_INPUTS_HINT = (
    "Check whether the labels and the predictions are swapped. If these are the labels, "
    "pass ground-truth `format='{}'`."
)
_COCO_MIXED_NAME = re.compile(r"mixed_(ID|OOD)(?=\.json$)")
_JSON_SUFFIXES = (".json", *coco.JSON_LINES)
_TABLE_SUFFIXES = (".csv", ".tsv")
_UNSUPPORTED_JSON_KEYS = {
    "CreateML": {"image", "annotations"},
    "Datumaro": {"items", "categories"},
    "LabelMe": {"shapes", "imagePath"},
    "JSON-MIN of Label Studio": {"annotation_id", "annotator"},
}


def read_ground_truth(
    paths: Sequence[Path], format: str | None, image_list: files.PathLike | None
) -> ParsedAnnotations:
    if len(paths) == 1 and _COCO_MIXED_NAME.search(paths[0].name):
        halves = [paths[0].with_name(_COCO_MIXED_NAME.sub(f"mixed_{half}", paths[0].name)) for half in ("ID", "OOD")]
        paths = [half for half in halves if half.exists()]
    sources = [_read_path(path, format, image_list) for path in paths]
    for source in sources:
        if source.format != sources[0].format:
            raise InvalidFileError(
                f"{sources[0].path} is {sources[0].format}, and {source.path} is {source.format}.",
                hint="Import one at a time.",
            )
        if format is None and _is_detector_output(source):
            raise InvalidFileError(
                f"{source.path} contains boxes with confidences.", hint=SWAPPED_INPUTS_HINT.format(source.format)
            )
    merged = merge_annotations(sources)
    if len(sources) > 1:
        merged = replace(merged, notes=(*merged.notes, f"Merged {format_names(paths)}"))
    base_directories = merged.image_base_directories
    directory_splits = to_object_array(
        image_paths.parse_split(next(iter(image_paths.list_directories(base_directory)), ""))
        for base_directory in base_directories
    )
    # A single directory is not a split, even if it is named "test".
    splits = np.where(
        merged.image_splits != "", merged.image_splits, directory_splits if len(set(directory_splits)) > 1 else ""
    )
    return replace(merged, splits=splits)


def has_confidences(source: ParsedAnnotations) -> bool:
    """Return whether every box has a confidence, and not all are 1, which some tools assign to every label."""
    confidence = source.boxes.confidence
    return bool(len(confidence) and not np.isnan(confidence).any() and (confidence != 1).any())


def _is_detector_output(source: ParsedAnnotations) -> bool:
    labels = to_object_array(source.categories.get(key, key) for key in set(source.boxes.label))
    return has_confidences(source) and (not source.categories or bool(is_in_classes(labels, ["unknown"]).any()))


def _read_path(path: Path, format: str | None, image_list: files.PathLike | None) -> ParsedAnnotations:
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix == ".txt" and image_list is None:  # a list in VOC's ImageSets
        root = next(
            (directory for directory in path.absolute().parents[:3] if (directory / "Annotations").is_dir()), None
        )
        if root:
            return _read_path(root, format, path)
    if suffix == ".data":  # Darknet's dataset file, which CVAT writes beside the labels
        return _read_path(path.parent, format, image_list)
    resolved_format = format or detect_format(path)
    if resolved_format != "voc" and image_list is not None:
        raise InvalidArgumentError(
            f"`image_list` applies only to VOC XML files, and {path} is {resolved_format}.", hint="Omit it."
        )
    if suffix in class_file.YAML_SUFFIXES:
        return yolo_dataset.read_dataset(path)
    if resolved_format not in ("voc", "yolo"):
        return (
            _read_file(path, resolved_format, format)
            if path.is_file()
            else _read_directory(path, resolved_format, format)
        )
    directory = path if path.is_dir() else path.parent
    source = (
        voc_xml.read_boxes(path, image_list)
        if resolved_format == "voc"
        else yolo.read_boxes(path, scored=False, check_order=True)
    )
    if not len(source.boxes.images):
        raise InvalidFileError(
            f"{path} contains no labels in a supported format: COCO, VOC, YOLO, CSV, CVAT or Label Studio."
        )
    return _with_splits(source, directory).with_base_directory(files.to_absolute_path(directory).as_posix())


def detect_format(path: Path) -> str:
    """Return the format of a label file or directory. Any JSON is "coco" until its content is read."""
    if path.is_file():
        suffix = path.suffix.lower()
        if suffix == ".xml":
            return _detect_xml_format(path)
        if suffix in (".txt", *class_file.YAML_SUFFIXES):
            return "yolo"
        return "csv" if suffix in _TABLE_SUFFIXES else "coco"
    for name in files.list_relative_files(path, ".xml"):
        if xml.parse_file(path / name).tag in (voc_xml.ROOT, cvat_xml.ROOT):
            return _detect_xml_format(path / name)
    directory, file_names = yolo.list_label_files(path)
    texts = (files.read_text(directory / name) for name in file_names)
    if any(text.strip() and not yolo.is_other_text(text) for text in texts):
        return "yolo"
    # Label Studio writes notes.json beside YOLO text.
    if any(name != "notes.json" for name in files.list_relative_files(path, *_JSON_SUFFIXES)):
        return "coco"
    return "csv" if files.list_relative_files(path, *_TABLE_SUFFIXES) else "yolo"


def _detect_xml_format(file: Path) -> str:
    return "cvat" if xml.parse_file(file).tag == cvat_xml.ROOT else "voc"


def _read_file(path: Path, resolved_format: str, format: str | None) -> ParsedAnnotations:
    if resolved_format == "cvat":
        source = cvat_xml.read_boxes(path)
    elif resolved_format == "csv":
        source = box_table.read_boxes(path, is_truth=True)
        categories = {label: label for label in source.boxes.label if not label.isdecimal()}
        source = replace(source, categories=categories, notes=())
    else:
        content = coco.load_json(path)
        _reject_unsupported_json(path, content)
        is_label_studio = format == "label-studio" or (format is None and label_studio.is_export(content))
        source = (
            label_studio.read_boxes(path, content)
            if is_label_studio
            else replace(coco.parse_boxes(path, content, is_truth=True), format="coco")
        )
    if "mixed_OOD" in path.name:  # all its boxes are unknown, regardless of their class ids
        boxes = replace(source.boxes, label=to_object_array(["81"] * len(source.boxes)))
        source = replace(source, boxes=boxes, categories={"81": "unknown"})
    base_directory = files.to_absolute_path(path).parent
    subset = path.stem.removeprefix("instances_")
    if image_paths.parse_split(subset) or (base_directory.parent / "images" / subset).is_dir():
        base_directory /= subset
    splits = to_object_array(image_paths.find_split(name.rpartition("/")[0]) for name in source.boxes.images.path)
    is_relative = np.array([not image_paths.is_absolute(name) for name in source.boxes.images.path], dtype=bool)
    return replace(source, splits=np.where(is_relative, splits, "")).with_base_directory(base_directory.as_posix())


def _reject_unsupported_json(path: Path, content: object) -> None:
    first = content[0] if isinstance(content, list) and content else content
    if isinstance(first, dict) and first.keys().isdisjoint(("bbox", "images", "data")):
        for tool, keys in _UNSUPPORTED_JSON_KEYS.items():
            if keys <= first.keys():
                raise InvalidFileError(
                    f"{path} is in the format {tool}, which is not supported.", hint="Export the labels as COCO."
                )


def _read_directory(directory: Path, resolved_format: str, format: str | None) -> ParsedAnnotations:
    """Read the label files of all splits of an export. Other files, including predictions, are ignored."""
    paths = files.find_files(
        directory, *{"cvat": (".xml",), "csv": _TABLE_SUFFIXES}.get(resolved_format, _JSON_SUFFIXES)
    )
    paths = [file for file in paths if file.name.startswith("instances_")] or paths
    candidates = [file for file in paths if _is_label_file(file, resolved_format)] or paths
    if not candidates:
        raise InvalidFileError(f"{directory} contains no {resolved_format} files.")
    sources = [_read_file(file, resolved_format, format) for file in candidates]
    sources = [source for source in sources if not has_confidences(source)] or sources
    root = files.to_absolute_path(directory).as_posix()
    source_by_image: dict[tuple[str, str], str] = {}
    for index, source in enumerate(sources):
        for key in set(zip(source.image_base_directories, source.boxes.images.path, strict=True)):
            if source_by_image.setdefault(key, source.path) != source.path:
                raise InvalidFileError(
                    f"{source_by_image[key]} and {source.path} both label {key[1]}.",
                    hint="Pass only the files to import.",
                )
        splits = to_object_array(
            image_paths.find_split(base_directory.removeprefix(root))
            for base_directory in source.image_base_directories
        )
        sources[index] = replace(source, splits=np.where(source.image_splits != "", source.image_splits, splits))
    merged = merge_annotations(sources)
    file_names = format_names(Path(source.path).relative_to(directory).as_posix() for source in sources)
    return replace(merged, path=str(directory), notes=(*merged.notes, f"Read from {file_names}"))


def _is_label_file(file: Path, resolved_format: str) -> bool:
    if resolved_format == "csv":
        return box_table.has_header(file)
    if resolved_format == "cvat":
        return xml.parse_file(file).tag == cvat_xml.ROOT
    return b'"annotations"' in files.read_bytes(file)


def _with_splits(source: ParsedAnnotations, directory: Path) -> ParsedAnnotations:
    """Assign splits from the label files' directories, or else from image lists that are named after splits."""
    paths = source.boxes.images.path
    splits = to_object_array(image_paths.find_split(path.rpartition("/")[0]) for path in paths)
    roots = [directory, *(sets.parent for sets in sorted(directory.glob("*/ImageSets")))]
    for root in roots:
        list_files = [*sorted(root.glob("*.txt")), *sorted(root.glob("ImageSets/Main/*.txt"))]
        list_files = [file for file in list_files if image_paths.parse_split(file.stem)]
        if list_files:
            prefix = "" if root == directory else f"{root.name}/"
            rows = [row for row, path in enumerate(paths) if path.startswith(prefix) and not splits[row]]
            splits[rows] = _read_listed_splits([paths[row].removeprefix(prefix) for row in rows], list_files)
    return replace(source, splits=splits)


def _read_listed_splits(paths: list[str], list_files: list[Path]) -> StringArray:
    """Return the name of the list that contains each label file, by relative path or by unique stem."""
    relative_stems = [path.removeprefix("Annotations/").rpartition(".")[0] for path in paths]
    stems = [path.rpartition("/")[2] for path in relative_stems]
    stem_counts = Counter(stems)
    split_by_entry = {
        entry: file.stem for file in list_files for entry in voc_xml.read_listed_stems(file, set(relative_stems))
    }
    by_stem = {stem: split_by_entry.get(stem, "") for stem in stems if stem_counts[stem] == 1}
    return to_object_array(
        split_by_entry.get(path) or by_stem.get(stem, "") for path, stem in zip(relative_stems, stems, strict=True)
    )
