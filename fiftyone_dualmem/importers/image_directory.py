"""Planning the import of an image directory: which files are new, already imported, or moved."""

import os
from dataclasses import dataclass
from functools import cache

import fiftyone as fo
import numpy as np
from bson import ObjectId

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.errors import format_count
from fiftyone_dualmem.io import unreadable
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.image_scan import scan_images
from fiftyone_dualmem.io.images import describe_images
from fiftyone_dualmem.storage import guards
from fiftyone_dualmem.storage.commit import ImageColumns
from fiftyone_dualmem.storage.relinking import find_moved_files


@dataclass(frozen=True, eq=False)
class ImageImportPlan:
    sample_ids: list[ObjectId]  # of the existing samples whose files are in the directory, including the moved ones
    new_images: Images
    moved_paths: dict[ObjectId, str]  # sample id -> new path
    notes: tuple[str, ...] = ()

    @property
    def filepath_columns(self) -> ImageColumns:
        return ImageColumns(
            "", to_object_array(self.moved_paths), {"filepath": to_object_array(self.moved_paths.values())}, {}
        )


def plan_image_import(dataset: fo.Dataset, directory: PathLike | None) -> ImageImportPlan:
    """Compare the files in `directory` with the samples. A linked directory is identical to its target."""
    if directory is None:
        return ImageImportPlan([], describe_images([]), {})
    resolve_directory = cache(os.path.realpath)

    def resolve_location(path: str) -> tuple[str, str]:
        parent, name = os.path.split(path)
        return resolve_directory(parent), name

    scan = scan_images(directory)
    paths_by_location = {resolve_location(path): path for path in scan.paths}
    all_ids, sample_paths = dataset.values(["_id", "filepath"])
    sample_locations = dict(zip(all_ids, map(resolve_location, sample_paths), strict=True))
    imported_locations = set(sample_locations.values())
    unimported_paths = [path for location, path in paths_by_location.items() if location not in imported_locations]

    moved_paths = find_moved_files(dataset, unimported_paths)
    sample_locations |= {sample_id: resolve_location(path) for sample_id, path in moved_paths.items()}
    used_locations = set(sample_locations.values())
    new_images = describe_images(path for location, path in paths_by_location.items() if location not in used_locations)
    sample_ids = [sample_id for sample_id, location in sample_locations.items() if location in paths_by_location]
    notes = list(scan.notes)
    if unreadable_paths := list(new_images.path[np.isnan(new_images.size[:, 0])]):
        image_count = format_count(len(unreadable_paths), "image")
        notes.append(f"Cannot read {image_count}: {unreadable.describe_images(unreadable_paths)}.")
    if moved_paths:
        guards.require_editable(dataset, ["filepath"])
        notes.append(
            f"Relinked {format_count(len(moved_paths), 'sample')} to the files that were moved to {directory}."
        )
    return ImageImportPlan(sample_ids, new_images, moved_paths, tuple(notes))
