"""COCO: `data/`, `labels.json` with all images, and a JSON file for each split."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fiftyone_dualmem.core.geometry import compute_area
from fiftyone_dualmem.core.label_content import CONTENT, get_contents
from fiftyone_dualmem.io.codecs import coco
from fiftyone_dualmem.io.export.label_content import ContentLosses
from fiftyone_dualmem.io.export.labeled import copy_images
from fiftyone_dualmem.io.export.writers.base import DatasetWriter, LabeledDataset


class CocoWriter(DatasetWriter):
    title = "COCO"
    supports_arbitrary_class_ids = True

    def write(self, output_directory: Path, dataset: LabeledDataset) -> ContentLosses:
        boxes = dataset.boxes
        file_names = copy_images(
            output_directory / "data", boxes.images, dataset.stems, keep_pixel_values=dataset.keep_pixel_values
        )
        annotations = replace(
            boxes,
            images=replace(boxes.images, path=file_names),
            confidence=np.full(len(boxes), np.nan),
            attrs={"source_id": np.arange(len(boxes)) + 1, CONTENT: get_contents(boxes)},
        )
        columns = {"area": compute_area(boxes.xyxy).round(6), "iscrowd": boxes.get_flag("iscrowd").astype(int)}
        if "origin" in boxes.attrs:
            columns["origin"] = boxes.attrs["origin"]
        # Some loaders require the key. In COCO, a top-level class is its own supercategory.
        category_attributes = {
            name: {"supercategory": name, **dataset.category_attributes.get(name, {})} for name in dataset.class_ids
        }
        for name, image_mask in {"labels": np.ones(len(file_names), dtype=bool), **dataset.splits}.items():
            coco.write_dataset(
                output_directory / f"{name}.json",
                annotations.select_images(image_mask),
                dataset.class_ids,
                np.flatnonzero(image_mask) + 1,
                None,
                category_attributes,
                **{key: column[image_mask[boxes.image_index]] for key, column in columns.items()},
            )
        return ContentLosses()
