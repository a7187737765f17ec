"""The interface of a dataset writer, and its input."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fiftyone_dualmem.core.arrays import BoolArray, StringArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.io.export.label_content import ContentLosses


@dataclass(frozen=True, eq=False)
class LabeledDataset:
    """Images and their labels. Writers also read the columns `origin`, `iscrowd`, `difficult` and `content`."""

    boxes: Boxes  # every image in `boxes.images` is written
    stems: StringArray  # per image: its output file name without the suffix, unique ignoring case
    class_ids: Mapping[str, int]  # in ascending order of the ids; includes classes without boxes
    splits: Mapping[str, BoolArray] = field(default_factory=dict)  # "train", "val" or "test" -> image mask
    keep_pixel_values: bool = False  # see `copy_image`
    category_attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # COCO's keys, by class name


class DatasetWriter(ABC):
    """Writes a `LabeledDataset` in one format. The caller removes what the format does not support."""

    title: str
    supports_arbitrary_class_ids = False  # if not, the ids are 0 to n - 1
    supports_crowd_regions = True
    supports_images_without_boxes = True
    requires_validation_split = False  # if so, the training images replace an empty validation split

    def is_valid_stem(self, _stem: str, /) -> bool:
        """Return whether the format's loaders accept an image with this file stem."""
        return True

    @abstractmethod
    def write(self, output_directory: Path, dataset: LabeledDataset) -> ContentLosses:
        """Write the label files and a copy of each image into an existing directory. Count the omitted content."""
