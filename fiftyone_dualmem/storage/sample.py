"""A deterministic sample of a large collection's images, for plots and probes, chosen without loading the boxes."""

from itertools import islice
from pathlib import PurePath

from bson import ObjectId

from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.storage.selection import SampleSelection

MAX_BOXES = 40_000  # on labeled images; unlabeled images add up to a quarter of this
_BATCH_SIZE = 500  # images


def sample_image_ids(selection: SampleSelection, pred_field: str, gt_field: str | None) -> list[ObjectId] | None:
    """Return the ids of a sample of images, chosen by file name hash, or None if the collection needs no sampling."""
    collection = selection.dataset._sample_collection
    if selection.is_full_dataset:  # a covered query: only the index is read
        paths = {
            document["filepath"] for document in collection.find({"filepath": {"$gt": ""}}, {"filepath": 1, "_id": 0})
        }
    else:
        paths = set(selection.images.path)
    selected_ids = None if selection.is_full_dataset else set(selection.images.id)
    ordered_paths = iter(sorted(paths, key=lambda path: (hash_values(PurePath(path).name), path)))
    projection = {
        "filepath": 1,
        "boxes": {"$size": {"$ifNull": [f"${pred_field}.detections", []]}},
        "labeled": {"$isArray": f"${gt_field or pred_field}.detections"},
    }
    remaining_boxes = {True: MAX_BOXES, False: MAX_BOXES // 4}  # by whether an image is labeled
    sample_ids = []
    is_truncated = False
    while batch := {path: index for index, path in enumerate(islice(ordered_paths, _BATCH_SIZE))}:
        images = collection.find({"filepath": {"$in": list(batch)}}, projection)
        for image in sorted(images, key=lambda image: batch[image["filepath"]]):
            if selected_ids is not None and image["_id"] not in selected_ids:
                continue
            if remaining_boxes[image["labeled"]] > 0:
                remaining_boxes[image["labeled"]] -= image["boxes"]
                sample_ids.append(image["_id"])
            else:
                is_truncated = True
        if is_truncated and remaining_boxes[True] <= 0:
            break
    return sample_ids if is_truncated else None
