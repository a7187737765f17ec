"""Text files with a name followed by numbers on each line."""

from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.io import files


def read_rows(path: Path, columns: str) -> tuple[list[str], FloatArray]:
    """Return each line's first value, which may contain spaces, and the numbers after it. `columns` names them all."""
    number_count = len(columns.split()) - 1
    lines = files.read_text(path).splitlines()

    def parse_lines(selected_lines: list[str]) -> tuple[list[str], FloatArray] | None:
        names = []
        number_texts = []
        for line in selected_lines:
            if values := line.rsplit(None, number_count):
                names.append(values[0].strip())
                number_texts += values[1:]
        try:
            numbers = np.array(number_texts, dtype=np.float64).reshape(len(names), number_count)
        except ValueError:
            return None
        return (names, numbers) if np.isfinite(numbers).all() else None

    parsed = parse_lines(lines)
    if parsed is None:
        line_number, line = next(
            (line_number, line) for line_number, line in enumerate(lines, 1) if parse_lines([line]) is None
        )
        raise InvalidFileError(
            f"{path}, line {line_number}: expected {number_count + 1} values ({columns}), the last "
            f"{number_count} of them finite numbers. "
            f"Found {len(line.split())}: {line.strip()!r:.120}"
        )
    return parsed
