"""The result of every reader: a file's boxes, with the file's image names and class ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import Array, FloatArray, IntArray, StringArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.errors import InvalidFileError
from fiftyone_dualmem.core.label_content import CONTENT, get_contents
from fiftyone_dualmem.io.image_paths import is_path

_MIN_TOLERATED_COUNT = 3
_TOLERATED_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class ParsedAnnotations:
    """Boxes in file order. Their labels are the file's class ids, and they have the attribute `source_id`."""

    path: str
    boxes: Boxes
    categories: Mapping[str, str] = field(default_factory=dict)  # class id -> name, where the file provides one
    lists_images: bool = True  # false if the format cannot represent an image without boxes
    format: str = ""
    box_format: str = "xyxy"  # assumed when parsing. If it ends in "n", `boxes.xyxy` is normalized
    has_ids: bool = False  # whether the file gives each box an id
    notes: tuple[str, ...] = ()
    frame: str | None = None  # the coordinate frame that the file declares
    columns: str = ""  # column order, for a text file without a header
    may_be_centers: bool = False  # whether the header allows x and y to be a box's center
    omits_backgrounds: bool = False  # whether images without objects may have no label file, as in YOLO
    base_directories: StringArray | None = None  # per image: the base of its path, which disambiguates equal names
    splits: StringArray | None = None  # per image: its split, or ""
    skipped: tuple[str, ...] = ()  # location and cause of each malformed entry
    entries: IntArray | None = None  # per box: its 0-based index in a COCO file's list
    category_attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # COCO's keys, by class name

    @property
    def image_base_directories(self) -> StringArray:
        return self._get_per_image(self.base_directories)

    @property
    def image_splits(self) -> StringArray:
        return self._get_per_image(self.splits)

    def _get_per_image(self, values: StringArray | None) -> StringArray:
        return np.full(len(self.boxes.images), "", dtype=object) if values is None else values

    def with_base_directory(self, directory: str) -> "ParsedAnnotations":
        return replace(self, base_directories=np.full(len(self.boxes.images), directory, dtype=object))

    def with_images_joined(self, canonical_indices: IntArray) -> "ParsedAnnotations":
        """Merge duplicate images. `canonical_indices` has, per image, the index of the image that gets its boxes."""
        is_canonical = canonical_indices == np.arange(len(canonical_indices))
        image_index = (np.cumsum(is_canonical) - 1)[canonical_indices[self.boxes.image_index]]
        boxes = replace(self.boxes, images=self.boxes.images[is_canonical], image_index=image_index)
        return replace(
            self,
            boxes=boxes,
            base_directories=self.image_base_directories[is_canonical],
            splits=self.image_splits[is_canonical],
        )

    @property
    def last_positional_id(self) -> int | None:
        """The highest source id if the boxes are numbered by their position in the file, and else None."""
        numbers = (key for key in self.boxes.attrs["source_id"] if isinstance(key, int))
        return None if self.has_ids else max(numbers, default=None)


def make_images(texts: Sequence[str]) -> Images:
    """Return images of unknown size from their paths, stems or ids."""
    paths = to_object_array(text if is_path(text) else "" for text in texts)
    return Images(to_object_array(texts), paths, np.full((len(texts), 2), np.nan))


def collect_boxes(
    image_names: Sequence[str],
    xyxy: FloatArray,
    label: Array,
    confidence: FloatArray,
    listed_images: Sequence[str] = (),
    **attrs: Array,
) -> Boxes:
    """Return boxes numbered from 1, given each box's image name. `listed_images` are included even without boxes."""
    rows = {name: row for row, name in enumerate(dict.fromkeys([*listed_images, *image_names]))}
    images = make_images(list(rows))
    image_index = np.fromiter(map(rows.__getitem__, image_names), np.int64, len(image_names))
    return Boxes(
        images,
        image_index,
        xyxy,
        label,
        confidence,
        {"source_id": to_object_array(range(1, len(image_names) + 1)), **attrs},
    )


def with_sizes(boxes: Boxes, sizes: Sequence[Sequence[float]]) -> Boxes:
    """Set the width and height that the file lists for each image. Tools write 0 for an unknown size."""
    size = np.array(sizes, float).reshape(-1, 2)
    size[~(size > 0).all(axis=1)] = np.nan
    return replace(boxes, images=replace(boxes.images, size=size))


def is_tolerable_count(invalid_count: int, total_count: int) -> bool:
    """Return whether so few entries are malformed that they are isolated errors, and the format is not wrong."""
    return invalid_count == 0 or (
        invalid_count < total_count and invalid_count <= max(_MIN_TOLERATED_COUNT, _TOLERATED_FRACTION * total_count)
    )


def validate_skipped_entries(errors: Sequence[str], valid_count: int) -> tuple[str, ...]:
    """Return `errors`, or raise if there are too many to skip."""
    if not is_tolerable_count(len(errors), len(errors) + valid_count):
        summary = f" In total, {len(errors):,} entries are invalid." if len(errors) > 1 else ""
        raise InvalidFileError(f"{errors[0]}.{summary}")
    return tuple(errors)


def merge_annotations(sources: Sequence[ParsedAnnotations]) -> ParsedAnnotations:
    """Merge files of one format. Equal image ids denote one image only if the paths are equal, or one is missing."""
    if len(sources) == 1:
        return sources[0]
    if other := next((source for source in sources if source.box_format != sources[0].box_format), None):
        raise InvalidFileError(
            f"{sources[0].path} and {other.path} have different box formats.", hint="Import one at a time."
        )
    names: dict[str, str] = {}
    labels: list[str] = []
    for source in sources:
        keys = {
            key: key if names.get(key, name) == name else f"{key}:{name}" for key, name in source.categories.items()
        }
        names |= {keys[key]: name for key, name in source.categories.items()}
        labels += [keys.get(label, label) for label in source.boxes.label]
    parts = [source.boxes for source in sources]
    starts = np.cumsum([0, *(len(part.images) for part in parts[:-1])])
    images = Images.concatenate([part.images for part in parts])
    attrs = [name for name in parts[0].attrs if all(name in part.attrs for part in parts)]
    columns = {name: np.concatenate([part.attrs[name] for part in parts]) for name in attrs}
    if any(CONTENT in part.attrs for part in parts):
        columns[CONTENT] = np.concatenate([get_contents(part) for part in parts])
    boxes = Boxes(
        images,
        np.concatenate([part.image_index + start for part, start in zip(parts, starts, strict=True)]),
        np.concatenate([part.xyxy for part in parts]),
        to_object_array(labels),
        np.concatenate([part.confidence for part in parts]),
        columns,
    )
    merged = replace(
        sources[0],
        boxes=boxes,
        categories=names,
        notes=tuple(dict.fromkeys(note for source in sources for note in source.notes)),
        base_directories=np.concatenate([source.image_base_directories for source in sources]),
        splits=np.concatenate([source.image_splits for source in sources]),
        skipped=tuple(fault for source in sources for fault in source.skipped),
        omits_backgrounds=all(source.omits_backgrounds for source in sources),
        entries=None,
        category_attributes={name: keys for source in sources for name, keys in source.category_attributes.items()},
    )
    return merged.with_images_joined(_find_canonical_indices(images, merged.image_base_directories))


def _find_canonical_indices(images: Images, base_directories: StringArray) -> IntArray:
    keys = list(zip(images.id, images.path, base_directories, strict=True))
    first_rows = {key: row for row, key in reversed(list(enumerate(keys)))}
    rows_with_path: dict[str, list[int]] = {}
    for (key, path, _), row in first_rows.items():
        if path:
            rows_with_path.setdefault(key, []).append(row)
    rows = [first_rows[key] for key in keys]
    for row, (key, path, _) in enumerate(keys):
        if not path and len(rows_with_path.get(key, ())) == 1:
            rows[row] = rows_with_path[key][0]
    return np.array(rows, dtype=np.int64)


def format_id(value: object) -> str:
    """Return an id as a string, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
