"""A YOLO dataset read through its YAML file, which specifies each split's images as a directory or a list file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.io import files, image_paths
from fiftyone_dualmem.io.codecs import class_file, yolo
from fiftyone_dualmem.io.source import ParsedAnnotations


def read_dataset(path: Path) -> ParsedAnnotations:
    """Read the labels of all splits. If no split path exists, as after a move, read all labels beside the file."""
    if not class_file.is_dataset_yaml(path):
        class_file.read_classes(path)
        raise InvalidFileError(f"{path} is not a YOLO dataset file: it has no 'names'.")
    content = class_file.read_yaml(path)
    yaml_directory = files.to_absolute_path(path).parent
    declared_root = files.to_absolute_path(yaml_directory / Path(str(content.get("path", ""))).expanduser())
    roots = [declared_root, yaml_directory, yaml_directory / declared_root.name]
    split_by_file: dict[str, str] = {}
    has_lists = False
    for split, entries in _get_split_entries(content).items():
        for entry in entries if isinstance(entries, list) else [entries]:
            images = _find_split_path(str(entry), roots)
            has_lists |= bool(images and images.is_file())
            for file in _list_split_label_files(images):
                split_by_file.setdefault(file, split)
    if not split_by_file:
        split_by_file = dict.fromkeys(map(str, yolo.find_label_files(yaml_directory)), "")
    if not split_by_file:
        raise InvalidFileError(
            f"{path}: found no label files at its split paths or beside it.", hint="Pass the label directory."
        )

    root = Path(os.path.commonpath([yaml_directory, *{os.path.dirname(file) for file in split_by_file}]))  # noqa: PTH120
    prefix_length = len(str(root).rstrip(os.sep)) + 1
    splits = {file[prefix_length:].replace(os.sep, "/"): split for file, split in split_by_file.items()}
    missing_files = {name for name in splits if not (root / name).is_file()} if has_lists else set()
    source = yolo.read_files(
        root, sorted(splits.keys() - missing_files), path, scored=False, missing_files=sorted(missing_files)
    )
    image_splits = to_object_array(
        image_paths.find_split(name.rpartition("/")[0]) or splits[name] for name in source.boxes.images.path
    )
    notes = tuple(note for note in source.notes if str(path) not in note)
    source = replace(source, path=str(path), splits=image_splits, notes=notes, omits_backgrounds=not has_lists)
    return source.with_base_directory(root.as_posix())


def _get_split_entries(content: dict[str, Any]) -> dict[str, Any]:
    """Return the split entries. CVAT writes a key and a list file for each subset, with any name."""
    return {
        key: value
        for key, value in content.items()
        if value and (image_paths.parse_split(key) or value == f"{key}.txt")
    }


def _find_split_path(entry: str, roots: list[Path]) -> Path | None:
    """Return the existing path for `entry`, or None. Roboflow writes `../train/images` for `./train/images`."""
    entry = entry.replace("\\", "/")
    candidates = (
        files.to_absolute_path(root / variant) for variant in (entry.removeprefix("../"), entry) for root in roots
    )
    return next(
        (candidate for candidate in candidates if candidate.exists() or _to_label_path(candidate).is_dir()), None
    )


def _list_split_label_files(images: Path | None) -> list[str]:
    if images is None:
        return []
    if not images.is_file():
        directory = _to_label_path(images)
        return list(map(str, yolo.find_label_files(directory if directory.is_dir() else images)))
    label_files = []
    for line in files.read_lines(images):
        entry = line.replace("\\", "/")
        # CVAT prefixes each entry with "data/", a directory that it does not write.
        for image in (
            files.to_absolute_path(images.parent / variant) for variant in (entry, entry.removeprefix("data/"))
        ):
            file = _to_label_path(image).with_suffix(".txt")
            if file.is_file() or image.is_file():
                label_files.append(str(file))
                break
    return label_files


def _to_label_path(images: Path) -> Path:
    """Return the label path as Ultralytics does, by replacing the last `images` component with `labels`."""
    before, separator, after = f"{images.as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if separator else images
