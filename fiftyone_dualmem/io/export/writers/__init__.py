"""The registry of dataset formats. A new format is one module with a `DatasetWriter`, and one entry in `WRITERS`."""

from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.io.export.writers.base import DatasetWriter
from fiftyone_dualmem.io.export.writers.coco import CocoWriter
from fiftyone_dualmem.io.export.writers.voc import VocWriter
from fiftyone_dualmem.io.export.writers.yolo import YoloWriter

WRITERS: dict[str, DatasetWriter] = {"coco": CocoWriter(), "yolo": YoloWriter(), "voc": VocWriter()}


def get_writer(format: str) -> DatasetWriter:
    if format not in WRITERS:
        raise InvalidArgumentError(f"`format` must be one of {', '.join(WRITERS)}; got {format!r}.")
    return WRITERS[format]
