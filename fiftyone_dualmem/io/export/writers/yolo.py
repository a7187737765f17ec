"""YOLO as Ultralytics reads it: `data.yaml`, `images/SPLIT/` and `labels/SPLIT/`."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fiftyone_dualmem.core.arrays import group_indices_by_key, rank_within_groups
from fiftyone_dualmem.io import files, table
from fiftyone_dualmem.io.export.label_content import ContentLosses, format_yolo_rows
from fiftyone_dualmem.io.export.labeled import copy_image, write_lines
from fiftyone_dualmem.io.export.writers.base import DatasetWriter, LabeledDataset


class YoloWriter(DatasetWriter):
    title = "YOLO, with data.yaml"
    supports_crowd_regions = False
    requires_validation_split = True

    def write(self, output_directory: Path, dataset: LabeledDataset) -> ContentLosses:
        """Omit the `SPLIT/` level if there are no splits. Write `origin` to origins.csv, as a line cannot store it."""
        boxes = dataset.boxes
        losses = ContentLosses()
        rows = format_yolo_rows(boxes, losses)
        label_lines = [f"{dataset.class_ids[label]} {row}" for label, row in zip(boxes.label, rows.values, strict=True)]
        box_indices = dict(group_indices_by_key(boxes.image_index))
        for split, image_mask in (dataset.splits or {"": np.ones(len(boxes.images), dtype=bool)}).items():
            image_directory = output_directory / "images" / split
            files.make_directory(image_directory)
            for image_index in np.flatnonzero(image_mask).tolist():
                stem = dataset.stems[image_index]
                copy_image(
                    boxes.images.path[image_index], image_directory, stem, keep_pixel_values=dataset.keep_pixel_values
                )
                lines = [label_lines[box_index] for box_index in box_indices.get(image_index, [])]
                write_lines(output_directory / "labels" / split / f"{stem}.txt", lines)
        files.write_file(output_directory / "data.yaml", _format_data_yaml(dataset, rows.yaml_entries))
        if "origin" in boxes.attrs:
            line_numbers = rank_within_groups(boxes.image_index, np.zeros(len(boxes))) + 1
            columns = {"stem": dataset.stems[boxes.image_index], "line": line_numbers, "origin": boxes.attrs["origin"]}
            table.write_table(output_directory / "origins.csv", columns)
        return losses


def _format_data_yaml(dataset: LabeledDataset, other_entries: dict[str, Any]) -> str:
    """Return data.yaml. Paths are relative and use "/", so that a dataset written on Windows loads on any platform.

    Ultralytics rejects a missing or empty `val`, so without validation images it names the training images.
    """
    directories = {split: f"images/{split}" for split, image_mask in dataset.splits.items() if image_mask.any()}
    train_directory = "images/train" if dataset.splits else "images"
    directories = {"train": train_directory, "val": train_directory, **directories}
    names = {class_id: str(name) for name, class_id in dataset.class_ids.items()}
    return yaml.safe_dump({**directories, **other_entries, "names": names}, allow_unicode=True, sort_keys=False)
