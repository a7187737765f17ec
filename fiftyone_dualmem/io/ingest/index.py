"""An index of the available images by stem and directory. Lookup time does not depend on the number of images."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.io import image_paths
from fiftyone_dualmem.io.images import SUFFIXES


class ImageReference(NamedTuple):
    """An image as an annotation file refers to it."""

    parent: str
    name: str
    base_directory: str  # the base of a relative path, or "" if it is not known

    @property
    def path_directories(self) -> tuple[str, ...]:
        return image_paths.normalize_directories(self.parent)

    @property
    def directories(self) -> tuple[str, ...]:
        return (
            self.path_directories
            if image_paths.is_absolute(self.parent)
            else self.path_directories + image_paths.normalize_directories(self.base_directory)
        )


class ImageMatch(NamedTuple):
    reference: ImageReference
    rows: list[int]  # indices of the matching images; several if the reference is ambiguous


@dataclass(frozen=True)
class _DirectoryDifference:
    """The innermost directory in which a reference and an image's path differ."""

    depth: int
    referenced_directory: str
    image_directory: str


class ImageIndex:
    def __init__(self, available_images: Images, referenced_paths: Iterable[str] = ()) -> None:
        """`referenced_paths` are all paths in the file. They show which directories the file distinguishes."""
        self._images = available_images
        self._paths = available_images.path
        self._parts = [image_paths.split_path(path) for path in available_images.path]
        self._names = {name.casefold() for _, name in self._parts}
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        for row, (_, name) in enumerate(self._parts):
            self._by_stem[_get_stem(name).casefold()].append(row)
        self._branches: dict[tuple[str, ...], dict[str, list[int]]] = {}
        parents = {
            image_paths.split_path(next(image_paths.iterate_path_variants(path)))[0] for path in referenced_paths
        }
        self._contains_images = cache(_contains_images)
        self._referenced_directories = {
            directories[start:]
            for directories in map(image_paths.normalize_directories, parents)
            for start in range(len(directories))
        }

    def find_image(self, path: str, base_directory: str = "", use_directories: bool = True) -> ImageMatch:
        """Match `path` by its full stem, and then by the longest common suffix of directories."""
        for variant in self._iterate_variants(path):
            reference = ImageReference(*image_paths.split_path(variant), base_directory)
            if (stem := self._find_stem(reference.name.casefold())) is None:
                continue
            rows = self._filter_by_directories(stem, reference.directories)
            if use_directories and self._is_other_image(reference, rows[0]):
                return ImageMatch(reference, [])
            return ImageMatch(reference, rows if len(rows) == 1 else self._select_best_rows(reference, rows))
        is_integer = path.isdecimal() and (path == "0" or not path.startswith("0"))  # VOC's 000139 is not COCO's 139
        return ImageMatch(
            ImageReference("", path, base_directory), self._by_number.get(path.lstrip("0"), []) if is_integer else []
        )

    def score_match(self, reference: ImageReference, row: int) -> tuple[int, ...]:
        """Return a sort key that is higher for the better of two references to the image at `row`."""
        depth = _count_common_prefix(reference.directories, self._get_directories(row))
        directory_count = len(reference.path_directories)
        return min(depth, directory_count), depth >= directory_count, *self._score_name(reference, row), depth

    def has_disjoint_directories(self, reference: ImageReference, row: int) -> bool:
        return bool(reference.path_directories) and not _count_common_prefix(
            reference.path_directories, self._get_directories(row)
        )

    def has_same_name_file(self, reference: ImageReference, row: int) -> bool:
        """Return whether a file with this image's name exists in the directory that `reference` names."""
        difference = self._find_difference(reference, row)
        if difference is None:
            return False
        directory = self._get_referenced_directory(reference, row, difference)
        file_names = {self._parts[row][1], reference.name}
        return any(os.path.isfile(f"{directory}/{name}") for name in file_names if name.lower().endswith(SUFFIXES))  # noqa: PTH113

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        numbers: dict[str, list[int]] = defaultdict(list)
        for stem, rows in self._by_stem.items():
            if stem.isdecimal():
                numbers[stem.lstrip("0")] += rows
        return numbers

    @cached_property
    def _by_uploaded_stem(self) -> dict[str, list[str]]:
        stems = defaultdict(list)
        for stem in self._by_stem:
            stems[image_paths.to_upload_name(stem)].append(stem)
        return stems

    def _iterate_variants(self, path: str) -> Iterator[str]:
        """Yield the variants of `path`, and then the unique stem that Label Studio would rename to it on upload."""
        for variant in image_paths.iterate_path_variants(path):
            yield variant
        if image_paths.get_upload_prefix(path):
            parent, name = image_paths.split_path(variant)
            stem = _get_stem(name)
            if len(originals := self._by_uploaded_stem.get(stem.casefold(), [])) == 1:
                yield f"{parent}/{originals[0]}{name.removeprefix(stem)}"

    def _get_directories(self, row: int) -> tuple[str, ...]:
        return image_paths.normalize_directories(self._parts[row][0])

    def _find_stem(self, name: str) -> str | None:
        """Return the indexed stem for `name`. Only known suffixes are removed, so "scan.2" never matches "scan"."""
        if name in self._names:
            return _get_stem(name)
        if name.endswith(image_paths.LABEL_SUFFIXES):
            name = _get_stem(name)
            if name not in self._by_stem and name in self._names:
                return _get_stem(name)
        elif name not in self._by_stem and name.endswith(SUFFIXES):
            name = _get_stem(name)
        return name if name in self._by_stem else None

    def _filter_by_directories(self, stem: str, directories: tuple[str, ...]) -> list[int]:
        rows = self._by_stem[stem]
        for depth, directory in enumerate(directories):
            if len(rows) == 1:
                break
            key = (stem, *directories[:depth])
            if key not in self._branches:
                self._branches[key] = self._group_by_directory(rows, depth)
            if directory not in self._branches[key]:
                break
            rows = self._branches[key][directory]
        return rows

    def _group_by_directory(self, rows: list[int], depth: int) -> dict[str, list[int]]:
        branches = defaultdict(list)
        for row in rows:
            directories = self._get_directories(row)
            if depth < len(directories):
                branches[directories[depth]].append(row)
        return branches

    def _score_name(self, reference: ImageReference, row: int) -> tuple[bool, ...]:
        name = self._parts[row][1]
        is_same_stem = _get_stem(name) in (reference.name, _get_stem(reference.name))
        return (
            name in (reference.name, _get_stem(reference.name)),
            name.casefold() == reference.name.casefold(),
            is_same_stem,
        )

    def _select_best_rows(self, reference: ImageReference, rows: list[int]) -> list[int]:
        """Return the best rows by suffix and letter case, then by exact directories, then by full relative path."""
        referenced_directories = [directory for directory in reference.parent.split("/") if directory not in ("", ".")]

        def score_row(row: int) -> tuple[int, ...]:
            image_directories = self._parts[row][0].split("/")
            is_full_path = (
                image_paths.is_path(reference.name)
                and self._images.relative_path[row].split("/")[:-1] == referenced_directories
            )
            return (
                *self._score_name(reference, row),
                _count_common_prefix(referenced_directories[::-1], image_directories[::-1]),
                is_full_path,
            )

        scores = list(map(score_row, rows))
        best = max(scores)
        return [row for row, score in zip(rows, scores, strict=True) if score == best]

    def _find_difference(self, reference: ImageReference, row: int) -> _DirectoryDifference | None:
        referenced_directories = reference.directories
        image_directories = self._get_directories(row)
        depth = _count_common_prefix(referenced_directories, image_directories)
        return (
            _DirectoryDifference(depth, referenced_directories[depth], image_directories[depth])
            if depth < min(len(referenced_directories), len(image_directories))
            else None
        )

    def _is_other_image(self, reference: ImageReference, row: int) -> bool:
        """Return whether `reference` denotes another image with the same name, and not this image after a move."""
        difference = self._find_difference(reference, row)
        if difference is None:
            return False
        depth = difference.depth
        is_other_split = image_paths.is_split_conflict(difference.referenced_directory, difference.image_directory)
        if depth >= len(reference.path_directories):
            is_label_file = reference.name.lower().endswith(image_paths.LABEL_SUFFIXES)
            is_outside_split = is_label_file and difference.referenced_directory not in self._get_directories(row)
            return is_other_split and (is_outside_split or self.has_same_name_file(reference, row))
        is_absolute = image_paths.is_absolute(reference.parent)
        path = f"{reference.parent}/{reference.name}"
        if is_absolute and all(map(os.path.isfile, (path, self._paths[row]))):
            return not (Path(path).samefile(self._paths[row]) or filecmp.cmp(path, self._paths[row], shallow=False))
        is_parent_directory = depth == 0 and image_paths.is_distinctive(reference.parent.rpartition("/")[2])
        return (
            is_other_split
            or (
                image_paths.is_same_series(difference.referenced_directory, difference.image_directory)
                and (is_parent_directory or not is_absolute)
            )
            or (difference.image_directory, *reference.path_directories[depth + 1 :]) in self._referenced_directories
            or self._contains_images(self._get_referenced_directory(reference, row, difference))
        )

    def _get_referenced_directory(self, reference: ImageReference, row: int, difference: _DirectoryDifference) -> str:
        """Return the image's directory, with the differing component replaced by the referenced one."""
        parts = self._parts[row][0].split("/")
        distinctive_indices = [index for index, part in enumerate(parts) if image_paths.is_distinctive(part)]
        referenced_directories = image_paths.list_directories(reference.parent) + image_paths.list_directories(
            reference.base_directory
        )
        parts[distinctive_indices[-1 - difference.depth]] = referenced_directories[difference.depth]
        return "/".join(parts)


def _contains_images(directory: str) -> bool:
    try:
        with os.scandir(directory) as entries:
            return any(entry.name.lower().endswith(SUFFIXES) for entry in entries)
    except (OSError, ValueError):
        return False


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _count_common_prefix(a: Iterable[str], b: Iterable[str]) -> int:
    """Return the length of the common prefix of two sequences."""
    depth = 0
    for x, y in zip(a, b, strict=False):
        if x != y:
            break
        depth += 1
    return depth
