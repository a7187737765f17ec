"""Matching of the images that a file refers to with the available images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from fiftyone_dualmem.core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    group_indices_by_key,
    indices_to_mask,
    pause_garbage_collection,
    to_object_array,
)
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.classes import is_number
from fiftyone_dualmem.core.errors import InvalidFileError, format_count, format_names
from fiftyone_dualmem.io import image_paths
from fiftyone_dualmem.io.ingest.format_resolution import FormatResolver
from fiftyone_dualmem.io.ingest.index import ImageIndex, ImageMatch, ImageReference
from fiftyone_dualmem.io.source import ParsedAnnotations, format_id

MATCHES = ("id", "stem")
"""Whether a number refers to an image by its id in the annotations, or by its file stem, ignoring directories."""


@dataclass(frozen=True, eq=False)
class ImageAssignment:
    rows: IntArray  # per source image: its index among the available images, or -1
    canonical_indices: IntArray  # per source image: the index of the source image that represents it and its duplicates
    notes: list[str]


@pause_garbage_collection()
def match_images(
    source: ParsedAnnotations, available_images: Images, coco_ids: Array, match_by: str | None, resolver: FormatResolver
) -> ImageAssignment:
    source_images = source.boxes.images
    texts = np.where(source_images.path != "", source_images.path, source_images.id)
    index = ImageIndex(available_images, source_images.path)
    matches = []
    for text, path, base_directory in zip(texts, source_images.path, source.image_base_directories, strict=True):
        matches.append(index.find_image(text, base_directory, use_directories=match_by != "stem"))
        if path and len(matches[-1].rows) > 1:
            _raise_ambiguous_image(source.path, text, available_images.path[matches[-1].rows])

    notes: list[str] = []
    if match_by != "stem" and (source_images.path == "").any():
        matches, by_id = _match_by_stem_and_id(source_images, matches, coco_ids)
        chosen = match_by
        if chosen is None:
            chosen, notes = _choose_match_mode(source, available_images, by_id, matches, resolver)
        if chosen == "id":
            matches = by_id
        elif all(key.isdecimal() for key in source_images.id) and not any(match.rows for match in by_id):
            _check_numbers_are_stems(source, available_images, _get_unique_rows(matches), resolver)
    for text, match in zip(texts, matches, strict=True):
        if len(match.rows) > 1:
            _raise_ambiguous_image(source.path, text, available_images.path[match.rows])

    rows, canonical_indices = _resolve_conflicts(source, available_images, index, matches)
    moved_paths = [
        texts[position]
        for position in np.flatnonzero(rows >= 0)
        if index.has_disjoint_directories(matches[position].reference, rows[position])
    ]
    if moved_paths:
        notes.append(
            f"Matched by name, although the directories differ: {format_count(len(moved_paths), 'image')} "
            f"({moved_paths[0]})"
        )
    upload_paths = [
        texts[position]
        for position in np.flatnonzero(rows >= 0)
        if _is_upload_prefix_removed(texts[position], matches[position].reference)
    ]
    if upload_paths:
        notes.append(
            f"Matched without Label Studio's prefix: {format_count(len(upload_paths), 'image')} ({upload_paths[0]})"
        )
    return ImageAssignment(rows, canonical_indices, notes)


def _is_upload_prefix_removed(text: str, reference: ImageReference) -> bool:
    return not reference.name.startswith(image_paths.get_upload_prefix(text))


def _match_by_stem_and_id(
    source_images: Images, by_stem: list[ImageMatch], coco_ids: Array
) -> tuple[list[ImageMatch], list[ImageMatch]]:
    """Return the matches by stem and by id of references without a path. Non-numeric ones fall back to the other."""
    rows_by_id = defaultdict(list)
    for row, key in enumerate(coco_ids):
        if key is not None:
            rows_by_id[format_id(key)].append(row)
    stems = list(by_stem)
    ids = list(by_stem)
    for position in np.flatnonzero(source_images.path == ""):
        key = source_images.id[position]
        id_match = ImageMatch(by_stem[position].reference, rows_by_id.get(key, []))
        if id_match.rows or key.isdecimal():
            ids[position] = id_match
        is_among_stem_matches = len(id_match.rows) == 1 and id_match.rows[0] in by_stem[position].rows
        if is_among_stem_matches or not (by_stem[position].rows or key.isdecimal()):
            stems[position] = id_match
    return stems, ids


def _choose_match_mode(
    source: ParsedAnnotations,
    available_images: Images,
    by_id: list[ImageMatch],
    by_stem: list[ImageMatch],
    resolver: FormatResolver,
) -> tuple[str, list[str]]:
    """Return "id" or "stem" for the whole file, with a note if the two disagree."""
    pairs = list(zip(by_id, by_stem, strict=True))
    if all(not match.rows or match.rows == other.rows for match, other in pairs):
        return "stem", []
    if all(not other.rows or match.rows == other.rows for match, other in pairs):
        return "id", []
    differs = np.array([match.rows != other.rows for match, other in pairs])
    candidates = {"id": by_id, "stem": by_stem}
    if chosen := resolver.choose_images(
        {name: np.where(differs, _get_unique_rows(matches), -1) for name, matches in candidates.items()}
    ):
        return chosen, [f"The images' ids and stems disagree. Matched by {chosen}, which the labels confirm"]
    match_rates = {name: np.mean([bool(match.rows) for match in matches]) for name, matches in candidates.items()}
    if max(match_rates.values()) == 1 and min(match_rates.values()) < 0.5:
        chosen = max(match_rates, key=match_rates.__getitem__)
        return chosen, [f"The images' ids and stems disagree. Matched by {chosen}, because only that finds all images"]
    position = max(np.flatnonzero(differs), key=lambda position: bool(by_id[position].rows and by_stem[position].rows))
    as_id, as_stem = (
        format_names(available_images.name[matches[position].rows], 2) or "no image" for matches in candidates.values()
    )
    raise InvalidFileError(
        f"{source.path}: the images' ids and stems disagree. The image {source.boxes.images.id[position]} is "
        f"{as_id} by the "
        f"annotations' ids, and {as_stem} by its stem.",
        hint="Pass `match_by='id'` or `match_by='stem'`.",
    )


def _check_numbers_are_stems(
    source: ParsedAnnotations, available_images: Images, rows: IntArray, resolver: FormatResolver
) -> None:
    """Raise if numbers that match the stems are ids from other annotations, often indices of the sorted images."""
    order = np.append(np.argsort(available_images.path), -1)
    numbers = np.array([int(key) if is_number(key) else -1 for key in source.boxes.images.id])
    are_ids = resolver.is_random_match(rows)
    for first_index in (0, 1):
        positions = numbers - first_index
        rows_by_position = order[np.where((positions >= 0) & (positions < len(available_images)), positions, -1)]
        are_ids |= resolver.choose_images({"stem": rows, "position": rows_by_position}) == "position"
    if are_ids and (rows >= 0).any():
        raise InvalidFileError(
            f"{source.path}: its image numbers match the file stems, but its boxes then miss the labeled objects.",
            hint="If they are ids, import the annotations that define them. If not, pass `match_by='stem'`.",
        )


def _get_unique_rows(matches: list[ImageMatch]) -> IntArray:
    return np.array([match.rows[0] if len(match.rows) == 1 else -1 for match in matches], dtype=np.int64)


def _resolve_conflicts(
    source: ParsedAnnotations, available_images: Images, index: ImageIndex, matches: list[ImageMatch]
) -> tuple[IntArray, IntArray]:
    """Assign each image to its best reference. Its other references are duplicates of that one, or unmatched."""
    source_images = source.boxes.images
    rows = _get_unique_rows(matches)
    canonical_indices = np.arange(len(rows))
    contested = np.flatnonzero((rows >= 0) & (np.bincount(rows + 1)[rows + 1] > 1))

    def is_same_image(position: int, best: int) -> bool:
        reference = matches[position].reference
        best_reference = matches[best].reference
        if (reference.path_directories, reference.name) != (best_reference.path_directories, best_reference.name) or (
            np.abs(source_images.size[position] - source_images.size[best]) > 0
        ).any():
            return False
        if image_paths.get_upload_prefix(source_images.path[position]) != image_paths.get_upload_prefix(
            source_images.path[best]
        ):
            return False
        if reference.base_directory == best_reference.base_directory:
            return True
        has_same_id = source_images.id[position] == source_images.id[best] != source_images.path[position]
        return (
            has_same_id
            and not _has_conflicting_bases(reference, best_reference)
            and not index.has_same_name_file(reference, rows[best])
        )

    for row, member_indices in group_indices_by_key(rows[contested]):
        scores = {
            position: index.score_match(matches[position].reference, row)
            for position in contested[member_indices].tolist()
        }
        best = max(scores, key=scores.__getitem__)
        for position in scores.keys() - {best}:
            if is_same_image(position, best):
                canonical_indices[position] = best
            elif scores[position] < scores[best]:
                rows[position] = -1
            else:
                descriptions = " and ".join(
                    _describe_image(source, reference) for reference in sorted((position, best))
                )
                raise InvalidFileError(
                    f"{source.path}: the images {descriptions} would both be {available_images.path[row]}.",
                    hint="Keep the images in the directories that the file specifies, or remove one from the file.",
                )
    return rows, canonical_indices


def _has_conflicting_bases(a: ImageReference, b: ImageReference) -> bool:
    pairs = zip(
        image_paths.normalize_directories(a.base_directory),
        image_paths.normalize_directories(b.base_directory),
        strict=False,
    )
    return any(image_paths.is_split_conflict(x, y) or image_paths.is_same_series(x, y) for x, y in pairs)


def _describe_image(source: ParsedAnnotations, position: int) -> str:
    source_images = source.boxes.images
    path = "/".join(filter(None, (source.image_base_directories[position], source_images.path[position])))
    return (
        path
        if source_images.id[position] == source_images.path[position]
        else f"{path} (id {source_images.id[position]})".lstrip()
    )


def _raise_ambiguous_image(source_name: str, text: str, paths: Array) -> NoReturn:
    raise InvalidFileError(
        f"{source_name}: the image {text!r} could be any of {format_names(paths)}.",
        hint="Write its full name and directory in the file, or use a directory or view that has only one of them.",
    )


def lookup_image_sizes(available_images: Images, coco_ids: Array | None, source_images: Images) -> FloatArray:
    """Return the (n, 2) sizes of the referenced images, or NaN, for readers that need them before `match_images`."""
    index = ImageIndex(available_images)
    matches = [
        index.find_image(path or key, use_directories=False)
        for key, path in zip(source_images.id, source_images.path, strict=True)
    ]
    if coco_ids is not None:
        matches = [
            match if match.rows else other
            for other, match in zip(*_match_by_stem_and_id(source_images, matches, coco_ids), strict=True)
        ]
    rows = [match.rows[0] if match.rows else -1 for match in matches]
    return np.vstack([available_images.size, [np.nan, np.nan]])[rows]


@pause_garbage_collection()
def select_images(entries: Sequence[str], available_images: Images, source_name: str) -> tuple[BoolArray, list[str]]:
    """Return a mask of the images that a list of paths, file names or stems refers to, and the unmatched entries."""
    texts = to_object_array(map(str, entries))
    index = ImageIndex(available_images, texts)
    matches = []
    for text in texts:
        matches.append(index.find_image(text))
        if len(matches[-1].rows) > 1:
            _raise_ambiguous_image(source_name, text, available_images.path[matches[-1].rows])
    rows = _get_unique_rows(matches)
    if len(rows) and (rows < 0).all():
        raise InvalidFileError(
            f"{source_name}: none of its entries ({format_names(texts, 3)}) names an image of the dataset."
        )
    return indices_to_mask(len(available_images), rows), list(texts[rows < 0])
