"""Reading of an image directory with its labels or predictions, without a database."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.errors import InvalidFileError, format_names
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.image_scan import scan_images
from fiftyone_dualmem.io.images import describe_images
from fiftyone_dualmem.io.ingest import readers
from fiftyone_dualmem.io.ingest.alignment import (
    ImportOptions,
    MatchedBoxes,
    align_boxes,
    resolve_ground_truth_classes,
    resolve_prediction_classes,
)
from fiftyone_dualmem.io.ingest.matching import lookup_image_sizes, select_images


def read_images(directory: files.PathLike, image_list: files.PathLike | None) -> Images:
    """Return all images in `directory`, or only those in the file `image_list`."""
    scan = scan_images(directory)
    for note in scan.notes:
        logging.getLogger(__name__).warning(note)
    paths = to_object_array(scan.paths)
    if image_list is not None:
        unsized = Images(paths, paths, np.empty((len(paths), 2)))
        listed_mask, unmatched_entries = select_images(files.read_lines(image_list), unsized, str(image_list))
        if unmatched_entries:
            logging.getLogger(__name__).warning(
                "%s lists images that were not found: %s.", image_list, format_names(unmatched_entries)
            )
        paths = paths[listed_mask]
        if not len(paths):
            raise InvalidFileError(f"{image_list} lists no images.")
    return describe_images(paths)


def read_truth(paths: Sequence[files.PathLike], images: Images, options: ImportOptions) -> MatchedBoxes:
    source = readers.read_truth(paths, options.format, options.image_list)
    return resolve_ground_truth_classes(
        align_boxes(source, images, np.full(len(images), None), options, is_truth=True), options
    )


def read_predictions(path: files.PathLike, images: Images, options: ImportOptions) -> MatchedBoxes:
    source = readers.read_predictions(path, options.format, partial(lookup_image_sizes, images, None))
    matched = align_boxes(source, images, np.full(len(images), None), options, is_truth=False)
    return resolve_prediction_classes(matched, options, {}, None)
