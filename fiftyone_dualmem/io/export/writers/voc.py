"""Pascal VOC: `JPEGImages/`, `Annotations/`, and a list of stems for each split in `ImageSets/Main/`."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from fiftyone_dualmem.core.arrays import group_indices_by_key
from fiftyone_dualmem.core.label_content import get_contents
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.codecs.voc_lines import OFFSET
from fiftyone_dualmem.io.export.label_content import ContentLosses, append_voc_content
from fiftyone_dualmem.io.export.labeled import copy_images, write_lines
from fiftyone_dualmem.io.export.writers.base import DatasetWriter, LabeledDataset

_OWOD_STEM = re.compile(r"\d{6}|\d{12}|20\d\d_\d{6}")


class VocWriter(DatasetWriter):
    title = "VOC, as OWOD code reads it"
    supports_images_without_boxes = False  # OWOD's own data has none

    def is_valid_stem(self, stem: str, /) -> bool:
        """Accept only stems that OWOD's loaders can convert to integers and back."""
        return bool(_OWOD_STEM.fullmatch(stem))

    def write(self, output_directory: Path, dataset: LabeledDataset) -> ContentLosses:
        """Write each object with `pose` and `truncated`, which Detectron2's `parse_rec` requires."""
        boxes = dataset.boxes
        file_names = copy_images(
            output_directory / "JPEGImages",
            boxes.images,
            dataset.stems,
            jpeg=True,
            keep_pixel_values=dataset.keep_pixel_values,
        )
        corners = (boxes.xyxy + OFFSET).round().astype(int)
        is_difficult = boxes.get_flag("iscrowd") | boxes.get_flag("difficult")
        contents = get_contents(boxes)
        losses = ContentLosses()
        for image_index, box_indices in group_indices_by_key(boxes.image_index):
            root = _add_children(Element("annotation"), filename=file_names[image_index])
            width, height = boxes.images.size[image_index]
            _add_children(SubElement(root, "size"), width=int(width), height=int(height), depth=3)
            for box_index in box_indices:
                element = _add_children(
                    SubElement(root, "object"),
                    name=boxes.label[box_index],
                    pose="Unspecified",
                    truncated=0,
                    difficult=int(is_difficult[box_index]),
                )
                if "origin" in boxes.attrs:
                    _add_children(element, origin=boxes.attrs["origin"][box_index])
                left, top, right, bottom = corners[box_index]
                _add_children(
                    SubElement(element, "bndbox"), xmin=left, ymin=top, xmax=max(left, right), ymax=max(top, bottom)
                )
                if contents[box_index]:
                    append_voc_content(element, contents[box_index], boxes.images.size[image_index], losses)
            indent(root)
            files.write_file(output_directory / "Annotations" / f"{dataset.stems[image_index]}.xml", tostring(root))
        is_test = dataset.splits.get("test", np.zeros(len(file_names), dtype=bool))
        for name, image_mask in {"trainval": ~is_test, **dataset.splits}.items():
            write_lines(output_directory / "ImageSets" / "Main" / f"{name}.txt", list(dataset.stems[image_mask]))
        return losses


def _add_children(parent: Element, **children: object) -> Element:
    for name, value in children.items():
        SubElement(parent, name).text = str(value)
    return parent
