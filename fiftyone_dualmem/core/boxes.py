"""`Images` and `Boxes`: containers of aligned arrays, used by all packages."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal, get_args

import numpy as np

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    RowSelector,
    StringArray,
    to_object_array,
)
from fiftyone_dualmem.core.geometry import compute_area

SIZE_CLASSES = {"small": (0.0, 32.0**2), "medium": (32.0**2, 96.0**2), "large": (96.0**2, np.inf)}
"""COCO's size classes, as ranges of box area in square pixels."""

FlagColumn = Literal[
    "class",
    "cut",
    "difficult",
    "drawn",
    "dualmem_proposal",
    "from_cvat",
    "import_superseded",
    "is_judged",
    "is_label",
    "is_new",
    "is_right",
    "iscrowd",
    "lacks_box",
    "model",
    "origin",
    "rank",
    "removed",
    "review_log",
    "review_sent",
    "suppressed",
    "tag",
    "tight",
    "verdict",
]
"""The optional columns of `Boxes.attrs` that `Boxes.get_flag` reads."""
_FLAG_COLUMNS = frozenset(get_args(FlagColumn))


@dataclass(frozen=True, eq=False)
class Images:
    """Image ids, paths and sizes, one row for each image."""

    id: Array  # the id in the dataset or the file
    path: StringArray  # "" if the file has only the id
    size: FloatArray  # (m, 2) width and height in pixels; NaN where unknown

    def __len__(self) -> int:
        return len(self.id)

    @staticmethod
    def concatenate(parts: "list[Images]") -> "Images":
        return Images(
            np.concatenate([part.id for part in parts]),
            np.concatenate([part.path for part in parts]),
            np.concatenate([part.size for part in parts]),
        )

    def __getitem__(self, rows: RowSelector) -> "Images":
        return Images(self.id[rows], self.path[rows], self.size[rows])

    @cached_property
    def name(self) -> StringArray:
        return to_object_array(path.replace("\\", "/").rpartition("/")[2] for path in self.path)

    @cached_property
    def relative_path(self) -> StringArray:
        """The paths relative to the common parent directory."""
        parts = [path.replace("\\", "/").split("/") for path in self.path]
        prefix_length = len(os.path.commonprefix([part[:-1] for part in parts]))  # noqa: RUF071 (of lists)
        return to_object_array("/".join(part[prefix_length:]) for part in parts)

    @cached_property
    def distinct_name(self) -> StringArray:
        """The file names, or the relative paths if the file names are not unique."""
        return self.name if len(set(self.name)) == len(self) else self.relative_path

    @cached_property
    def stem(self) -> StringArray:
        return to_object_array(PurePosixPath(name).stem for name in self.name)


@dataclass(frozen=True, eq=False)
class Boxes:
    """One row for each box. `boxes[rows]` selects boxes and keeps all the images."""

    images: Images
    image_index: IntArray  # row of `images`
    xyxy: FloatArray  # (n, 4) pixels, after EXIF orientation
    label: StringArray
    confidence: FloatArray  # NaN where there is none
    attrs: Mapping[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        n = len(self.image_index)
        if self.xyxy.shape != (n, 4) or any(len(c) != n for c in (self.label, self.confidence, *self.attrs.values())):
            raise ValueError(f"xyxy, label, confidence and attrs must have {n} rows, as image_index does.")
        if n and not 0 <= self.image_index.min() <= self.image_index.max() < len(self.images):
            raise ValueError(f"image_index must be in [0, {len(self.images)}).")

    def __len__(self) -> int:
        return len(self.image_index)

    def __getitem__(self, rows: RowSelector) -> "Boxes":
        attrs = {name: column[rows] for name, column in self.attrs.items()}
        return Boxes(
            self.images, self.image_index[rows], self.xyxy[rows], self.label[rows], self.confidence[rows], attrs
        )

    def select_images(self, images: BoolArray | IntArray) -> "Boxes":
        """Return the selected images with their boxes, reindexed."""
        new_indices = np.full(len(self.images), -1)
        new_indices[images] = np.arange(len(new_indices[images]))
        boxes = self[new_indices[self.image_index] >= 0]
        return replace(boxes, images=self.images[images], image_index=new_indices[boxes.image_index])

    def drop_empty_images(self) -> "Boxes":
        """Remove the images that have no box."""
        used_indices, image_index = np.unique(self.image_index, return_inverse=True)
        return replace(self, images=self.images[used_indices], image_index=image_index)

    def with_attrs(self, **columns: Array) -> "Boxes":
        return replace(self, attrs={**self.attrs, **columns})

    def with_constant_attrs(self, **values: object) -> "Boxes":
        """Replace `attrs` with one constant column for each keyword."""
        return replace(self, attrs={name: np.full(len(self), value, dtype=object) for name, value in values.items()})

    @staticmethod
    def concatenate_parts(parts: "list[Boxes]") -> "Boxes":
        """Concatenate boxes that have the same `images`, keeping the columns of the first part."""
        attrs = {name: np.concatenate([part.attrs[name] for part in parts]) for name in parts[0].attrs}
        return Boxes(
            parts[0].images,
            np.concatenate([part.image_index for part in parts]),
            np.concatenate([part.xyxy for part in parts]),
            np.concatenate([part.label for part in parts]),
            np.concatenate([part.confidence for part in parts]),
            attrs,
        )

    def get_flag(self, name: FlagColumn) -> BoolArray:
        """Return a column's truth values, or all False if a `FlagColumn` is absent. Raise for any other absent name."""
        if name in self.attrs:
            return self.attrs[name].astype(bool)
        if name not in _FLAG_COLUMNS:
            raise KeyError(f"{name!r} is neither a column of these boxes ({sorted(self.attrs)}) nor a FlagColumn.")
        return np.zeros(len(self), dtype=bool)

    @property
    def scale(self) -> FloatArray:
        """(n, 4): width, height, width and height of each box's image."""
        return np.tile(self.images.size[self.image_index], 2)

    @property
    def size_class(self) -> IntArray:
        """Each box's index in `SIZE_CLASSES`."""
        return np.searchsorted(
            [high for _, high in SIZE_CLASSES.values()], compute_area(self.xyxy).round(4), side="right"
        )

    def count_per_image(self, rows: BoolArray | IntArray | slice = slice(None)) -> IntArray:
        """Return the number of boxes among `rows` in each image."""
        return np.bincount(self.image_index[rows], minlength=len(self.images))
