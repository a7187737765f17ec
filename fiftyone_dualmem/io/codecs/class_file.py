"""Parsing of the `classes` option: a built-in order, a list of names, an id-to-name mapping, or a file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from fiftyone_dualmem.core.classes import (
    CLASS_FILE_SUFFIXES,
    CLASS_ORDERS,
    ClassNamesById,
    enumerate_classes,
    parse_class_list,
)
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.source import format_id

Classes = files.PathLike | Sequence[str] | Mapping[Any, str]
YAML_SUFFIXES = (".yaml", ".yml")


def parse_classes(classes: Classes) -> ClassNamesById | tuple[str, ...]:
    """Return the class names by id if `classes` specifies ids, and else in order."""
    if isinstance(classes, Mapping):
        return {format_id(key).strip(): str(name).strip() for key, name in classes.items()}
    if isinstance(classes, os.PathLike):
        return read_classes(Path(classes))
    if isinstance(classes, str):
        if classes.lower().endswith(CLASS_FILE_SUFFIXES):
            return read_classes(Path(classes))
        if classes.strip().lower() in CLASS_ORDERS:
            return CLASS_ORDERS[classes.strip().lower()]
    names = parse_class_list(classes)
    if names and all("=" in name for name in names):
        return parse_classes(dict(name.split("=", 1) for name in names))
    return names


def read_classes(path: Path) -> ClassNamesById | tuple[str, ...]:
    """Read one name per line, a YOLO YAML file, or JSON with a list, an object or COCO's `categories`."""
    if path.suffix.lower() not in (".json", *YAML_SUFFIXES):
        return tuple(files.read_lines(path))
    content = files.read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
    if isinstance(content, dict):
        content = content.get("names", content.get("categories", content))
    if isinstance(content, list) and all(
        isinstance(category, dict) and str(category.get("id")).isdecimal() for category in content
    ):
        content = {category["id"]: category.get("name") for category in content}
    names = list(content.values()) if isinstance(content, dict) else content
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise InvalidFileError(f"{path}: expected a list of class names, or a mapping from class id to name.")
    return parse_classes(content)


def read_yaml(path: Path) -> Any:
    """Read a YAML file with all scalars as strings, so that the class names "no" and "007" are preserved."""
    try:
        return yaml.load(files.read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidFileError(f"{path} is not valid YAML: {error}") from None


def is_dataset_yaml(path: Path) -> bool:
    return path.is_file() and bool(
        re.search(rb"(^|[{,] *|[\r\xbf])[\"']?names[\"']? *:", files.read_bytes(path), re.MULTILINE)
    )


def read_keypoint_shape(path: Path) -> tuple[int, int] | None:
    """Return `kpt_shape` (keypoint count, values per keypoint) if `path` is the YAML file of a pose dataset."""
    content = read_yaml(path) if path.suffix.lower() in YAML_SUFFIXES else None
    shape = content.get("kpt_shape") if isinstance(content, dict) else None
    if isinstance(shape, list) and len(shape) == 2 and str(shape[0]).isdecimal() and shape[1] in ("2", "3"):
        return int(shape[0]), int(shape[1])
    return None


def index_by_id(classes: ClassNamesById | tuple[str, ...], first_id: int = 0) -> ClassNamesById:
    return classes if isinstance(classes, dict) else enumerate_classes(classes, first_id)
