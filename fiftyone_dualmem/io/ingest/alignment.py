"""Alignment of a file's boxes with the available images: matching, validation and class names. Nothing is stored."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fiftyone_dualmem.core.arrays import Array, BoolArray, IntArray, indices_to_mask, to_object_array
from fiftyone_dualmem.core.box_formats import BOX_FORMATS
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import CLASS_ORDERS, SPLITS, is_number, normalize_class_name, resolve_known_classes
from fiftyone_dualmem.core.crowds import CROWD_MODES, find_crowds
from fiftyone_dualmem.core.errors import (
    DualMemError,
    InvalidArgumentError,
    InvalidFileError,
    MissingPrerequisiteError,
    format_count,
    format_names,
)
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.hints import format_reference
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.io.codecs import class_file
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.image_paths import parse_split
from fiftyone_dualmem.io.images import is_too_large
from fiftyone_dualmem.io.ingest.class_ids import ClassIdResolver, ClassMatchCounts, shift_class_ids
from fiftyone_dualmem.io.ingest.format_resolution import MAX_SCORED_BOXES, FormatResolver
from fiftyone_dualmem.io.ingest.index import ImageIndex
from fiftyone_dualmem.io.ingest.matching import MATCHES, match_images
from fiftyone_dualmem.io.ingest.orientation import FRAMES, transform_to_upright
from fiftyone_dualmem.io.source import ParsedAnnotations, format_id


@dataclass(frozen=True)
class ImportOptions:
    """Options for reading a predictions or annotations file. An option that is None is inferred from the file.

    Args:
        format: the file format, such as "coco" or "yolo".
        classes: the class names, in order or by id.
        first_id: the id of the first of `classes`.
        unknown_id: the class id of unknown boxes, or "none".
        box_format: the coordinate format, such as "xywh" or "cxcywhn".
        frame: the coordinate frame of the boxes: "upright" (after the EXIF rotation), "stored" (before it), or
            "listed" (the image size that the file lists).
        detector_features: an .npz file with source `ids` and the detector's embeddings in `vectors`.
        image_list: a file that lists the images to import.
        unknown_label: the label of unknown boxes.
        known_classes: the detector's classes, which help to resolve its class ids.
        match_by: whether a number that refers to an image is its "id" or its file's "stem".
        crowds: whether boxes with `iscrowd` are single "objects" or "regions".

    Example:
        ```python
        options = dm.ImportOptions(format="yolo", classes=["car", "tree"], unknown_id=2)
        dm.import_files(dataset, "images/", "labels/", options=options)
        ```
    """

    format: str | None = None
    classes: class_file.Classes | None = None
    first_id: int | None = None
    unknown_id: int | str | None = None
    box_format: str | None = None
    frame: str | None = None
    detector_features: PathLike | None = None
    image_list: PathLike | None = None
    unknown_label: str = "unknown"
    known_classes: Sequence[str] = ()
    match_by: str | None = None
    crowds: str | None = None

    def __post_init__(self) -> None:
        for name, choices in {
            "box_format": BOX_FORMATS,
            "frame": FRAMES,
            "match_by": MATCHES,
            "crowds": CROWD_MODES,
        }.items():
            if getattr(self, name) not in (None, *choices):
                raise InvalidArgumentError(
                    f"`{name}` must be one of {', '.join(choices)}; got {getattr(self, name)!r}."
                )


@dataclass(frozen=True, eq=False)
class MatchedBoxes:
    """A file's boxes, and their alignment with the available images."""

    source: ParsedAnnotations  # in pixels of the file's coordinate frames
    rows: IntArray  # per source image: its index among the available images, or -1
    boxes: Boxes  # the imported boxes, on the available images
    taken: BoolArray  # per source box: whether it is imported
    duplicates: BoolArray  # per source box: whether it equals an earlier box
    dropped_duplicates: BoolArray  # per source box: whether it is omitted as a duplicate
    too_large: list[str]  # names of the images over Pillow's pixel limit
    masks: int = 0  # number of single objects that the file marks with `iscrowd`

    @property
    def unmatched(self) -> list[str]:
        source_images = self.source.boxes.images
        return list(np.where(source_images.path != "", source_images.path, source_images.id)[self.rows < 0])

    @property
    def splits(self) -> dict[str, BoolArray]:
        """Each split's mask over the available images. An unlabeled image gets the split of its directory."""
        source_splits = self.source.image_splits
        is_referenced = indices_to_mask(len(self.boxes.images), self.rows)
        # A single source such as val.json is a split if it labels only a part of the images.
        source_split = parse_split(Path(self.source.path).stem.removeprefix("instances_"))
        if source_split and not any(source_splits) and not is_referenced.all():
            return {source_split: is_referenced}
        sibling_masks = {
            split: self.get_sibling_mask(self.rows[source_splits == split])
            for split in sorted(set(source_splits[self.rows >= 0]))
        }
        is_unambiguous = np.sum([*sibling_masks.values()], axis=0) == 1
        return {
            split: indices_to_mask(len(is_referenced), self.rows[source_splits == split])
            | (sibling_mask & is_unambiguous & ~is_referenced)
            for split, sibling_mask in sibling_masks.items()
            if split
        }

    def get_sibling_mask(self, rows: IntArray) -> BoolArray:
        """Return a mask of the readable images that are in the same directory as one of the images at `rows`."""
        images = self.boxes.images
        directory_ids = pd.factorize(to_object_array(map(os.path.dirname, images.path)))[0]
        return np.asarray(np.isin(directory_ids, directory_ids[rows[rows >= 0]]) & ~np.isnan(images.size[:, 0]))

    def merge_coco_ids(self, existing_ids: Array) -> Array:
        """Return the available images' ids: those that this file provides, and else `existing_ids`."""
        ids = existing_ids.copy()
        source_images = self.source.boxes.images
        for row, key, path in zip(self.rows.tolist(), source_images.id, source_images.path, strict=True):
            if row >= 0 and path and key != path:
                ids[row] = int(key) if is_number(key) and str(int(key)) == key else key
        return ids


def align_boxes(
    source: ParsedAnnotations,
    available_images: Images,
    coco_ids: Array,
    options: ImportOptions,
    is_truth: bool,
    truth: Boxes | None = None,
) -> MatchedBoxes:
    """Match the file's images, and convert its boxes to upright pixels.

    `truth`, the ground truth on `available_images`, resolves an ambiguous file. `is_truth` is true for annotations.
    """
    if not len(available_images):
        raise MissingPrerequisiteError(
            "There are no images for the boxes.", hint="Add them first with `import_images`."
        )
    resolver = FormatResolver(source, available_images, truth, options.box_format)
    matched = match_images(source, available_images, coco_ids, options.match_by, resolver)
    original_image_index = source.boxes.image_index
    is_canonical = matched.canonical_indices == np.arange(len(matched.canonical_indices))
    notes = list(matched.notes)
    if repeated_names := format_names(source.boxes.images.name[~is_canonical]):
        notes.append(
            f"Listed more than once, and imported as one: {format_count((~is_canonical).sum(), 'image')} "
            f"({repeated_names})"
        )
    source = source.with_images_joined(matched.canonical_indices)
    rows = matched.rows[is_canonical]

    source_images = source.boxes.images
    is_unreadable = (rows >= 0) & np.isnan(available_images.size[rows, 0])
    oversized_names = [
        available_images.name[row] for row in rows[is_unreadable] if is_too_large(available_images.path[row])
    ]
    sizes = available_images.size.copy()
    sizes[rows[is_unreadable]] = source_images.size[is_unreadable]
    available_images = replace(available_images, size=sizes)
    rows[np.isnan(sizes[rows, 0])] = -1
    if oversized_names and (rows < 0).all():
        raise InvalidFileError(
            f"{format_names(oversized_names)}: over the limit of 179 megapixels.", hint="Split such images into tiles."
        )
    if len(rows) and (rows < 0).all():
        raise _build_no_match_error(source, available_images, is_unreadable)

    box_format = replace(resolver, source=source, available_images=available_images).choose_box_format(rows, is_truth)
    if box_format != options.box_format:
        notes.append("x and y are read as the box center, which fits the data best")
    transformed = transform_to_upright(source, available_images, rows, box_format, options.frame, is_truth)
    source_boxes = transformed.boxes
    table = pd.DataFrame(np.column_stack([source_boxes.image_index, source.boxes.xyxy, source_boxes.confidence]))
    table["label"] = pd.factorize(source_boxes.label)[0]
    is_duplicate = table.duplicated().to_numpy()
    is_dropped = is_duplicate
    if is_truth or source.has_ids:  # equal boxes may be intentional here, unless their image is listed twice
        is_dropped = is_duplicate & ~table.assign(listed_as=original_image_index).duplicated().to_numpy()
    imported_mask = (rows[source_boxes.image_index] >= 0) & ~is_dropped
    imported_boxes = source_boxes[imported_mask]
    image_index = rows[source_boxes.image_index[imported_mask]]
    xyxy = transformed.upright_xyxy[imported_mask] * np.tile(sizes[image_index], 2)
    boxes = Boxes(
        available_images, image_index, xyxy, imported_boxes.label, imported_boxes.confidence, imported_boxes.attrs
    )
    source = replace(source, boxes=source_boxes, notes=(*source.notes, *notes, *transformed.notes))
    return MatchedBoxes(source, rows, boxes, imported_mask, is_duplicate, is_dropped, oversized_names)


def _build_no_match_error(
    source: ParsedAnnotations, available_images: Images, is_unreadable: BoolArray
) -> InvalidFileError:
    source_images = source.boxes.images
    references = np.where(source_images.path != "", source_images.path, source_images.id)
    if is_unreadable.any():
        return InvalidFileError(
            f"{source.path}: none of its images ({format_names(references[is_unreadable], 3)}) can be read."
        )
    index = ImageIndex(available_images)
    for path, base_directory in zip(source_images.path[:100], source.image_base_directories, strict=False):
        if rows := index.find_image(path, use_directories=False).rows:
            return InvalidFileError(
                f"{source.path}: none of its images was found: "
                f"{'/'.join(filter(None, (base_directory, path)))} refers to "
                f"another directory than {available_images.path[rows[0]]}.",
                hint="If they are the same images, pass `match_by='stem'`.",
            )
    cause = (
        f"{source.path}: none of its images ({format_names(references, 3)}) is among "
        f"{format_names(available_images.name, 3)}."
    )
    if (source_images.path == "").all():
        return InvalidFileError(cause, hint="If those are ids, first import the annotations that define them.")
    return InvalidFileError(cause, hint="Check the image directory.")


def resolve_prediction_classes(
    matched: MatchedBoxes,
    options: ImportOptions,
    previous_mappings: Mapping[str, Mapping[str, str]],
    truth: Boxes | None,
) -> MatchedBoxes:
    """Replace class ids with names. `previous_mappings` are other files' ids, and `truth` is on the same images."""
    source = matched.source
    match_counts = ClassMatchCounts()
    if truth is not None and len(truth):
        sampled_boxes = matched.boxes[:: len(matched.boxes) // MAX_SCORED_BOXES + 1]
        overlap, match = find_best_overlap(sampled_boxes.xyxy, sampled_boxes.image_index, truth.xyxy, truth.image_index)
        is_on_object = overlap >= MATCH_IOU
        match_counts.update(
            zip(
                sampled_boxes.label[is_on_object],
                map(normalize_class_name, truth.label[match[is_on_object]]),
                strict=True,
            )
        )
    unknown_id = None
    if options.unknown_id is not None:
        unknown_id = format_id(options.unknown_id).strip().lower()
    elif is_number(options.unknown_label):
        unknown_id = options.unknown_label
    resolver = ClassIdResolver(
        source_name=source.path,
        format=source.format,
        id_counts=Counter(source.boxes.label),
        file_mapping=source.categories,
        user_classes=class_file.parse_classes(options.classes) if options.classes is not None else None,
        first_id=options.first_id,
        unknown_id=unknown_id,
        unknown_label=options.unknown_label,
        previous_mappings=previous_mappings,
        known_classes=options.known_classes,
        match_counts=match_counts,
    )
    names, note = resolver.resolve_names()
    if truth is not None and len(truth):
        _check_known_classes(resolver, truth)
    if note:
        return _with_names(matched, names, f"Class ids: {note}")
    return _with_names(matched, names)


def resolve_ground_truth_classes(
    matched: MatchedBoxes, options: ImportOptions, detector_classes: class_file.Classes | None = None
) -> MatchedBoxes:
    """Replace class ids with names, and resolve `iscrowd`. YOLO labels without names use `detector_classes`."""
    source = matched.source
    names = dict(source.categories)
    notes = []
    if source.format == "yolo":
        names = shift_class_ids(names, options.first_id)
    if options.classes is not None:
        names |= shift_class_ids(class_file.index_by_id(class_file.parse_classes(options.classes)), options.first_id)
    elif source.format == "yolo" and not names and detector_classes is not None:
        parsed_classes = class_file.parse_classes(detector_classes)
        if parsed_classes not in CLASS_ORDERS.values():
            names = {
                key: name
                for key, name in class_file.index_by_id(parsed_classes).items()
                if normalize_class_name(name) != "unknown"
            }
            notes.append("Class ids: named by your classes")
    if unnamed_ids := format_names(sorted(set(source.boxes.label) - set(names))):
        if source.format == "coco":
            raise InvalidFileError(f"{source.path}: 'categories' has no name for the category id {unnamed_ids}.")
        raise InvalidFileError(
            f"{source.path}: no name for the class id {unnamed_ids}.",
            hint="List the names in a classes.txt beside the labels, or pass them as "
            f"{format_reference('classes', is_ground_truth=True)}.",
        )
    matched = _with_names(matched, names, *notes)
    hint = "Pass `crowds='objects'` or `crowds='regions'`."
    is_crowd = find_crowds(matched.boxes, options.crowds, source.path, hint)
    is_single_object = matched.boxes.get_flag("iscrowd") & ~is_crowd
    return replace(matched, boxes=matched.boxes.with_attrs(iscrowd=is_crowd), masks=int(is_single_object.sum()))


def _check_known_classes(resolver: ClassIdResolver, truth: Boxes) -> None:
    """Raise for a misspelled known class. Unnamed ids are named after the known classes, which would hide it later."""
    known_classes = tuple(resolver.known_classes)
    has_numeric_ids = any(map(is_number, resolver.id_counts))
    if (
        not known_classes
        or known_classes in SPLITS.values()
        or resolver.user_classes is not None
        or not has_numeric_ids
    ):
        return
    declared_names = [
        name for names in (resolver.file_mapping, *resolver.previous_mappings.values()) for name in names.values()
    ]
    if resolver.format in ("undetr", "unsniffer"):
        declared_names += CLASS_ORDERS["voc"]
    try:
        resolve_known_classes(known_classes, {*truth.label, *declared_names, *resolver.id_counts})
    except DualMemError as error:
        raise InvalidArgumentError(
            str(error), hint="If the name is correct, pass the detector's class names as `classes`."
        ) from None


def _with_names(matched: MatchedBoxes, names: Mapping[str, str], *notes: str) -> MatchedBoxes:
    labels = to_object_array(names.get(key, key) for key in matched.boxes.label)
    source = replace(matched.source, categories=names, notes=(*matched.source.notes, *notes))
    return replace(matched, source=source, boxes=replace(matched.boxes, label=labels))
