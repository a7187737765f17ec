"""CSV tables."""

import csv
import re
from collections.abc import Iterable, Mapping

from fiftyone_dualmem.io import files

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")


def write_table(path: files.PathLike, columns: Mapping[str, Iterable[object]]) -> None:
    """Write columns under their names. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with (
        files.write_file_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, columns))
        writer.writerows(zip(*(map(_format_cell, column) for column in columns.values()), strict=True))


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, bool):
        return "true" if value else "false"
    return None if value != value else value  # NaN is an empty cell
