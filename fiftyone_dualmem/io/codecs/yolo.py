"""YOLO text, which UN-DETR also writes: one file per image, with boxes as normalized center and size."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from fiftyone_dualmem.core.arrays import indices_to_mask, pause_garbage_collection, to_object_array
from fiftyone_dualmem.core.classes import ClassNamesById
from fiftyone_dualmem.core.errors import InvalidFileError, format_names
from fiftyone_dualmem.core.label_content import build_content_column
from fiftyone_dualmem.io import files, image_paths
from fiftyone_dualmem.io.codecs import class_file
from fiftyone_dualmem.io.codecs.yolo_lines import read_shapes
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes, merge_annotations, validate_skipped_entries

NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names", "data.yaml", "dataset.yaml")
_UNDETR_IDS = {*map(str, range(1, 21)), "81"}
_CLASS_ID = re.compile(r"[0-9]{1,9}(\.0*)?|[0-9]\.[0-9]+e\+0[0-8]")  # the second form is numpy.savetxt's
_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"
_LABEL_LINE = re.compile(rf"^\s*(\d+[ \t,;]+{_NUMBER}\s*$|.*\S([ \t,;]+{_NUMBER}){{3}})", re.MULTILINE)


def list_label_files(path: Path) -> tuple[Path, list[str]]:
    """Return the base directory and the relative paths of its .txt files, except class name files and READMEs.

    If `path` has `labels` subdirectories, only their files are listed.
    """
    if not path.is_dir():
        return path.parent, [path.name]
    if (path / "labels").is_dir():
        file_names = [f"labels/{name}" for name in files.list_relative_files(path / "labels", ".txt")]
    else:
        file_names = files.list_relative_files(path, ".txt")
        file_names = [name for name in file_names if "/labels/" in name] or file_names
    return path, [name for name in file_names if _is_label_file_name(name.rpartition("/")[2])]


def _is_label_file_name(name: str) -> bool:
    return name not in NAME_FILES and name.lower().partition(".")[0] != "readme"


def find_label_files(path: Path) -> list[Path]:
    directory, file_names = list_label_files(path)
    return [directory / name for name in file_names]


def is_other_text(text: str) -> bool:
    """Return whether `text` is not empty and has no line that resembles a label, like prose or an image list."""
    return bool(text.strip()) and not _LABEL_LINE.search(text)


def read_boxes(path: Path, scored: bool = True, check_order: bool = False) -> ParsedAnnotations:
    """Read label files, each with the class names of its nearest name file.

    `scored` lines end in a confidence. `check_order` validates each name file against a data.yaml beside it.
    """
    directory, file_names = list_label_files(path)
    root = files.to_absolute_path(directory)
    # For predictions, a name file in a parent directory more likely describes the ground truth.
    search_root = root if scored else root.parents[:2][-1] if root.parents else root

    @cache
    def find_nearest_name_file(parent: Path) -> Path | None:
        name_file = find_name_file(parent, scored)
        return name_file if name_file or parent == search_root else find_nearest_name_file(parent.parent)

    by_parent = defaultdict(list)
    for name in file_names:
        by_parent[name.rpartition("/")[0]].append(name)
    files_by_name_file: dict[Path | None, list[str]] = defaultdict(list)
    for parent, member_files in by_parent.items():
        files_by_name_file[find_nearest_name_file(root / parent)] += member_files
    files_by_name_file = files_by_name_file or {find_nearest_name_file(root): []}
    if check_order:
        for name_file in filter(None, files_by_name_file):
            _check_class_order(name_file)
    source = merge_annotations(
        [
            read_files(directory, member_files, name_file, scored)
            for name_file, member_files in files_by_name_file.items()
        ]
    )
    labels = set(source.boxes.label)
    is_undetr = scored and not source.categories and "81" in labels and labels <= _UNDETR_IDS
    boxes = source.boxes.with_attrs(source_id=to_object_array(range(1, len(source.boxes) + 1)))
    format = "undetr" if is_undetr else "yolo"
    return replace(source, path=str(path), boxes=boxes, format=format, omits_backgrounds=path.is_dir())


def find_name_file(directory: Path, scored: bool = False) -> Path | None:
    """Return the first of `NAME_FILES` in `directory`. Unless `scored`, also accept YAML files with equal `names`."""
    standard_file = next((directory / name for name in NAME_FILES if (directory / name).is_file()), None)
    if standard_file or scored:
        return standard_file
    yaml_files = [path for path in sorted(directory.glob("*.y*ml")) if class_file.is_dataset_yaml(path)]
    are_equal = all(class_file.read_classes(path) == class_file.read_classes(yaml_files[0]) for path in yaml_files)
    return yaml_files[0] if yaml_files and are_equal else None


def _check_class_order(name_file: Path) -> None:
    """Raise if a data.yaml beside `name_file` has another class order, as one is outdated. Renames are allowed."""
    yaml_file = name_file.with_name("data.yaml")
    if not class_file.is_dataset_yaml(yaml_file):
        return
    names = class_file.index_by_id(class_file.read_classes(name_file))
    yaml_names = class_file.index_by_id(class_file.read_classes(yaml_file))
    for key, name in names.items():
        if yaml_names.get(key) != name and name in yaml_names.values():
            raise InvalidFileError(
                f"{name_file} and {yaml_file.name} give {name!r} different ids.", hint="Remove the outdated file."
            )


@dataclass
class _ParsedLines:
    """The parsed lines of several label files, as parallel lists."""

    label_files: list[str] = field(default_factory=list)
    ignored_files: list[str] = field(default_factory=list)
    file_names: list[str] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)  # 1-based
    labels: list[str] = field(default_factory=list)
    values: list[list[float]] = field(default_factory=list)
    errors: list[tuple[str, int, str]] = field(default_factory=list)  # file name, line number and cause
    all_end_in_one: bool = True  # the integer "1" on every line is a single object's track id; a confidence would vary

    def add_file(self, name: str, text: str) -> None:
        rows = [
            (line_number, tokens) for line_number, line in enumerate(text.splitlines(), 1) if (tokens := line.split())
        ]
        parsed = [_parse_line(tokens) for _, tokens in rows]
        is_empty_list = not rows and "/" not in name and image_paths.parse_split(name[:-4])
        if is_empty_list or (None in parsed and is_other_text(text)):
            self.ignored_files.append(name)
            return
        self.label_files.append(name)
        self.all_end_in_one &= all(tokens[-1] == "1" for _, tokens in rows)
        for (line_number, _), line in zip(rows, parsed, strict=True):
            if line is None:
                self.errors.append(
                    (name, line_number, "the first value must be a class id, and the others finite numbers")
                )
                continue
            self.file_names.append(name)
            self.line_numbers.append(line_number)
            self.labels.append(line[0])
            self.values.append(line[1])


def _parse_line(tokens: list[str]) -> tuple[str, list[float]] | None:
    try:
        values = list(map(float, tokens[1:]))
    except ValueError:
        return None
    if not (_CLASS_ID.fullmatch(tokens[0]) and values and math.isfinite(sum(values))):
        return None
    return str(int(float(tokens[0]))), values


@pause_garbage_collection()
def read_files(
    directory: Path, file_names: Sequence[str], name_file: Path | None, scored: bool, missing_files: Sequence[str] = ()
) -> ParsedAnnotations:
    """Read `file_names`, relative to `directory`. `missing_files` do not exist, and denote images without boxes."""
    columns = "class cx cy w h confidence" if scored else "class cx cy w h"
    lines = _ParsedLines(list(missing_files))
    for name in file_names:
        lines.add_file(name, files.read_text(f"{directory}/{name}"))
    keypoint_shape = class_file.read_keypoint_shape(name_file) if name_file else None
    shapes = read_shapes(lines.values, scored, keypoint_shape, has_tracks=scored and lines.all_end_in_one)

    errors = lines.errors + [
        (lines.file_names[row], lines.line_numbers[row], cause) for row, cause in shapes.errors.items()
    ]
    valid_mask = ~indices_to_mask(len(lines.labels), list(shapes.errors))
    messages = _format_errors(directory, sorted(errors), columns)
    # A detector writes no malformed lines, so any one indicates a wrong or corrupt file.
    skipped = validate_skipped_entries(messages, 0 if scored else int(valid_mask.sum()))
    images = to_object_array(lines.file_names)[valid_mask].tolist()
    boxes = collect_boxes(
        images,
        shapes.xyxy[valid_mask],
        to_object_array(lines.labels)[valid_mask],
        shapes.confidence[valid_mask],
        lines.label_files,
    )
    boxes = boxes.with_attrs(**build_content_column(shapes.contents[valid_mask].tolist()))
    notes = list(dict.fromkeys(shapes.notes))
    if lines.ignored_files:
        notes.append(f"Skipped files without boxes: {format_names(lines.ignored_files)}")
    categories: ClassNamesById = class_file.index_by_id(class_file.read_classes(name_file)) if name_file else {}
    if name_file and name_file.name not in NAME_FILES:
        notes.append(f"Class ids: named by {name_file}")
    return ParsedAnnotations(
        str(directory),
        boxes,
        categories,
        lists_images=not scored,
        format="yolo",
        box_format="cxcywhn",
        notes=tuple(notes),
        columns=columns,
        skipped=skipped,
    )


def _format_errors(directory: Path, errors: list[tuple[str, int, str]], columns: str) -> list[str]:
    """Return a message for each error. Only the first quotes its line, because only the first is shown in full."""
    messages = [f"{directory / name}, line {line_number}: {cause}" for name, line_number, cause in errors]
    for name, line_number, cause in errors[:1]:
        line = files.read_text(directory / name).splitlines()[line_number - 1]
        actual = f"Found {len(line.split())}: {line.strip()!r:.120}"
        messages[0] = (
            f"{directory / name}, line {line_number}: expected {len(columns.split())} values ({columns}). "
            f"{actual}, and {cause}"
        )
    return messages
