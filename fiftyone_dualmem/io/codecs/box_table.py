"""CSV tables with one box per row. The header determines the box format."""

import csv
import io
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import Array, FloatArray, to_object_array
from fiftyone_dualmem.core.box_formats import to_corners
from fiftyone_dualmem.core.errors import InvalidFileError, format_names
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.source import ParsedAnnotations, collect_boxes, validate_skipped_entries

_COLUMNS = {
    "image": "image filename filepath file path imagename imagepath imageid img",
    "label": (
        "label labels classname classnames categoryname labelname class classes category categories predclass "
        "predclasses predlabel predlabels predictedclass predictedlabel detectionclass detectionclasses name names "
        "classid classids categoryid labelid cls"
    ),
    "confidence": (
        "confidence confidences conf confs score scores predscore predscores predconf predconfidence confidencescore "
        "detectionscore detectionscores prob probs probability"
    ),
    "objectness": "objectness ips completescores",
    "id": "id sourceid boxid",
}
_LAYOUTS = {
    "xyxy": ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom"),
    "cxcywh": ("cx cy w h", "cx cy width height", "xcenter ycenter width height", "xcenter ycenter w h"),
    "xywh": ("x y w h", "x y width height", "left top width height", "xmin ymin width height", "xmin ymin w h"),
}
_MAX_HEADER_ROW = 20
_MAX_HEADER_CHARACTERS = 50_000
_INTEGER_ID = re.compile(r"\d+(\.0+)?")
_MISSING_COLUMN_NOTES = {"label": "No class column, so every box is unknown", "confidence": "No confidence column"}
_THOUSANDS_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class _Header:
    separator: str
    row: int  # 1-based
    names: list[str]  # column names, in lower case and without punctuation
    box_format: str
    coordinate_names: list[str]  # names of the four coordinate columns


@dataclass(frozen=True)
class _Table:
    """The data rows of a table, read by column. Errors name the first invalid row."""

    path: Path
    header: _Header
    titles: list[str]  # column names as written in the file
    rows: list[tuple[int, list[str]]]  # 1-based row number, and cells

    def get_cells(self, name: str, required: bool = True) -> list[str]:
        if self.header.names.count(name) > 1:
            raise InvalidFileError(f"{self.path}: two columns are named {name!r}.", hint="Remove one.")
        column = self.header.names.index(name)
        values = [re.sub(r"^'(?=\s*[=+\-@])", "", row[column].strip()) for _, row in self.rows]
        if required and "" in values:
            raise InvalidFileError(f"{self._format_location(values.index(''))}: {name!r} is empty.")
        return values

    def get_numbers(self, name: str, required: bool = True) -> FloatArray:
        values = self.get_cells(name, required)
        texts = [value.replace(",", ".") for value in values] if _has_decimal_commas(values) else values
        numbers = np.array([_parse_number(text) for text in texts], float)
        is_invalid = ~np.isfinite(numbers) if required else np.isinf(numbers)
        if is_invalid.any():
            invalid_index = int(is_invalid.argmax())
            raise InvalidFileError(
                f"{self._format_location(invalid_index)}: {name!r} must be a number; got {values[invalid_index]!r:.60}."
            )
        return numbers

    def drop_rows_without_box(self) -> "_Table":
        """Return the table without rows that have no coordinates, which tools write for an image without boxes."""
        columns = [self.header.names.index(name) for name in self.header.coordinate_names]
        return replace(
            self,
            rows=[(row_number, row) for row_number, row in self.rows if _has_text([row[column] for column in columns])],
        )

    def drop_incomplete_rows(self, names: list[str]) -> tuple["_Table", tuple[str, ...]]:
        """Return the table without rows in which a column of `names` is empty, and an error for each such row."""
        errors = {}
        for name in names:
            for index, cell in enumerate(self.get_cells(name, required=False)):
                if not cell:
                    errors[index] = f"{self._format_location(index)}: {name!r} is empty"
        rows = [row for index, row in enumerate(self.rows) if index not in errors]
        return replace(self, rows=rows), validate_skipped_entries(
            [errors[index] for index in sorted(errors)], len(rows)
        )

    def has_only_ids(self, name: str) -> bool:
        return all(_INTEGER_ID.fullmatch(cell) for cell in self.get_cells(name, required=False) if cell)

    def _format_location(self, index: int) -> str:
        return f"{self.path}, row {self.rows[index][0]}"


def has_header(path: Path) -> bool:
    try:
        _find_header(files.read_text(path), path)
    except (InvalidFileError, csv.Error):
        return False
    return True


def read_boxes(path: Path, is_truth: bool = False) -> ParsedAnnotations:
    full_table = _read_table(path)
    header = full_table.header
    table = full_table.drop_rows_without_box()
    columns = _resolve_columns(table)
    skipped: tuple[str, ...] = ()
    if is_truth:
        if not columns["label"]:
            raise InvalidFileError(
                f"{path}: a ground-truth table needs a class column.", hint="Name that column 'label'."
            )
        table, skipped = table.drop_incomplete_rows([*header.coordinate_names, columns["label"], columns["image"]])
    listed_images = [name for name in full_table.get_cells(columns["image"], required=False) if name]
    # The boxes.csv that this package writes has only unknown boxes and no class column.
    labels = ["unknown"] * len(table.rows)
    if columns["label"]:
        labels = [re.sub(r"^(\d+)\.0+$", r"\1", cell) for cell in table.get_cells(columns["label"])]
    attrs: dict[str, Array] = {}
    if columns["objectness"]:
        attrs["objectness"] = table.get_numbers(columns["objectness"], required=False)
    images = table.get_cells(columns["image"])
    coordinates = np.stack([table.get_numbers(name) for name in header.coordinate_names], axis=1)
    confidence = np.full(len(table.rows), np.nan)
    if columns["confidence"]:
        confidence = table.get_numbers(columns["confidence"], required=False)
    if columns["id"]:
        attrs["source_id"] = to_object_array(map(_parse_source_id, table.get_cells(columns["id"])))
    boxes = collect_boxes(
        images, to_corners(coordinates, header.box_format), to_object_array(labels), confidence, listed_images, **attrs
    )
    return ParsedAnnotations(
        str(path),
        boxes,
        lists_images=False,
        format="csv",
        box_format=header.box_format,
        has_ids=bool(columns["id"]),
        may_be_centers=header.coordinate_names == ["x", "y", "width", "height"],
        notes=_describe_missing_columns(table, columns),
        skipped=skipped,
    )


def _read_table(path: Path) -> _Table:
    text = files.read_text(path)
    try:
        header = _find_header(text, path)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=header.separator, skipinitialspace=True)
        rows = list(enumerate(reader, 1))
    except csv.Error as error:
        raise InvalidFileError(f"{path} is not a valid CSV table: {error}.") from None
    titles = rows[header.row - 1][1]
    rows = [(number, row) for number, row in rows[header.row :] if _has_text(row) and row != titles]
    column_count = max(number for number, name in enumerate(header.names, 1) if name)
    for number, row in rows:
        if len(row) < column_count or _has_text(row[len(titles) :]):
            raise InvalidFileError(
                f"{path}, row {number}: expected {column_count} values as in the header, found {len(row)}."
            )
    return _Table(path, header, titles, rows)


def _resolve_columns(table: _Table) -> dict[str, str]:
    """Return the column name for each role in `_COLUMNS`, or "" if the table has none."""
    candidates = {
        role: [name for name in names.split() if name in table.header.names] for role, names in _COLUMNS.items()
    }
    columns = {role: names[0] if names else "" for role, names in candidates.items()}
    if columns["label"] and table.has_only_ids(columns["label"]):  # prefer a column of class names to one of ids
        for name in candidates["label"]:
            if all(table.get_cells(name, required=False)) and not table.has_only_ids(name):
                columns["label"] = name
                break
    return columns


def _describe_missing_columns(table: _Table, columns: dict[str, str]) -> tuple[str, ...]:
    used = {"", *columns.values(), *table.header.coordinate_names}
    unused = [title for title, name in zip(table.titles, table.header.names, strict=True) if name not in used]
    notes = []
    for role, note in _MISSING_COLUMN_NOTES.items():
        if columns[role]:
            continue
        if unused:
            note += f". If it is among {format_names(unused, 12)}, name it {role!r}"
        notes.append(note)
    return tuple(notes)


def _find_header(text: str, path: Path) -> _Header:
    for separator in ",;\t|":
        leading_rows = csv.reader(
            io.StringIO(text[:_MAX_HEADER_CHARACTERS], newline=""), delimiter=separator, skipinitialspace=True
        )
        for row_number, row in enumerate(islice(leading_rows, _MAX_HEADER_ROW), 1):
            names = [re.sub(r"\(.*\)|[\W_]", "", cell.casefold()) for cell in row]
            if not any(name in names for name in _COLUMNS["image"].split()):
                continue
            for box_format, layouts in _LAYOUTS.items():
                for coordinate_names in map(str.split, layouts):
                    if set(coordinate_names) <= set(names):
                        return _Header(separator, row_number, names, box_format, coordinate_names)
            if {"annotationid", "annotator"} <= set(names):
                raise InvalidFileError(
                    f"{path} is Label Studio's CSV export, which is not supported.", hint="Export the labels as JSON."
                )
    raise InvalidFileError(
        f"{path}: found no header in its first {_MAX_HEADER_ROW} rows.",
        hint="Name the columns image, label and confidence, and either x,y,w,h or xmin,ymin,xmax,ymax or cx,cy,w,h.",
    )


def _has_text(cells: list[str]) -> bool:
    return bool("".join(cells).strip())


def _has_decimal_commas(values: list[str]) -> bool:
    if any("." in value for value in values):
        return False
    return any("," in value and not _THOUSANDS_NUMBER.fullmatch(value) for value in values)


def _parse_source_id(text: str) -> int | str:
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text


def _parse_number(text: str) -> float:
    """Return NaN for an empty cell, and infinity for a cell that is not a number."""
    try:
        return float(text or "nan")
    except ValueError:
        return np.inf
