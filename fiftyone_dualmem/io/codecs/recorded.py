"""The recorders' output: a directory with one .npz file per image."""

from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.arrays import Array, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidFileError, UnsupportedVersionError
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.npz import read_arrays
from fiftyone_dualmem.io.source import ParsedAnnotations

FORMAT_VERSION = 1
SUFFIX = ".dualmem.npz"
_REQUIRED_ARRAYS = ("version", "size", "classes", "unknown", "boxes", "scores", "labels")


def is_recording(path: Path) -> bool:
    return path.is_dir() and any(path.glob(f"*{SUFFIX}"))


def read_boxes(path: PathLike) -> ParsedAnnotations:
    paths = sorted(file for file in Path(path).expanduser().glob(f"*{SUFFIX}") if not file.name.startswith("."))
    if not paths:
        raise InvalidFileError(f"{path} contains no recordings (*{SUFFIX}).")
    records = [_read_record(file) for file in paths]

    def get_detector_signature(record: dict[str, Array]) -> tuple[str, int, dict[str, tuple[int, ...]]]:
        widths = {name: values.shape[1:] for name, values in record.items() if values.ndim}
        return str(record["classes"]), int(record["unknown"]), widths

    for file, record in zip(paths, records, strict=True):
        if get_detector_signature(record) != get_detector_signature(records[0]):
            raise InvalidFileError(
                f"{file} and {paths[0].name} are from different detectors.", hint="Record into an empty directory."
            )

    def concatenate_column(name: str) -> Array:
        return np.concatenate([record[name] for record in records])

    stems = to_object_array(file.name.removesuffix(SUFFIX) for file in paths)
    images = Images(
        stems, to_object_array([""] * len(stems)), np.array([record["size"] for record in records], dtype=float)
    )
    image_index = np.repeat(np.arange(len(records)), [len(record["scores"]) for record in records])
    attrs: dict[str, Array] = {name: concatenate_column(name) for name in ("objectness", "query") if name in records[0]}
    attrs["source_id"] = np.arange(1, len(image_index) + 1).astype(object)
    labels: Array = concatenate_column("labels").astype(int).astype(str).astype(object)
    names = {str(index): name for index, name in enumerate(str(records[0]["classes"]).splitlines())}
    names[str(int(records[0]["unknown"]))] = "unknown"
    boxes = Boxes(images, image_index, concatenate_column("boxes"), labels, concatenate_column("scores"), attrs)
    return ParsedAnnotations(str(path), boxes, names)


def _read_record(path: Path) -> dict[str, Array]:
    record = read_arrays(path, _REQUIRED_ARRAYS)
    numeric_arrays = {name: values for name, values in record.items() if name != "classes"}
    if all(values.dtype.kind in "fiu" and np.isfinite(values).all() for values in numeric_arrays.values()):
        if (record["version"] > FORMAT_VERSION).any():
            raise UnsupportedVersionError(f"{path} is from a newer recorder.", hint="Upgrade fiftyone-dualmem.")
        box_count = record["scores"].size
        shapes: dict[str, tuple[int, ...]] = {"version": (), "unknown": (), "size": (2,), "boxes": (box_count, 4)}
        if "query" in record:
            shapes["query"] = (box_count, *record["query"].shape[-1:])
        if all(values.shape == shapes.get(name, (box_count,)) for name, values in numeric_arrays.items()):
            return record
    raise InvalidFileError(
        f"{path} is damaged: its arrays must be finite numbers with one row per box.", hint="Record the image again."
    )
