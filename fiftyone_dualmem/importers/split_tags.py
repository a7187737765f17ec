"""The sample tags by which an import records the user's splits."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import fiftyone as fo

from fiftyone_dualmem.core.arrays import to_object_array
from fiftyone_dualmem.io import image_paths
from fiftyone_dualmem.storage import guards
from fiftyone_dualmem.storage.commit import ImageColumns


def plan_split_tags(dataset: fo.Dataset, new_paths: Sequence[str], label_splits: Mapping[Any, str]) -> ImageColumns:
    """Return the tags of the images whose split becomes known with this import, so a removed tag is not restored.

    Args:
        dataset: the dataset before the import.
        new_paths: the images to add. Their paths serve as their ids.
        label_splits: image id -> the split that the label files give. It replaces the split of the image's directory.
    """
    if not len(new_paths) and not label_splits:
        return ImageColumns("", to_object_array([]), {}, {})
    sample_ids, paths, tag_lists = dataset.values(["_id", "filepath", "tags"])
    previous_splits = dict(zip(sample_ids, _infer_directory_splits(paths), strict=True))
    directory_splits = _infer_directory_splits([*paths, *new_paths])
    previous_tags = dict(zip(sample_ids, tag_lists, strict=True))
    updated_tags = {}
    for image_id, directory_split in zip([*sample_ids, *new_paths], directory_splits, strict=True):
        tags = previous_tags.get(image_id) or []
        if label_split := label_splits.get(image_id):
            if label_split not in tags:
                updated_tags[image_id] = [*(tag for tag in tags if tag != directory_split), label_split]
        elif directory_split and not previous_splits.get(image_id) and not any(map(image_paths.parse_split, tags)):
            updated_tags[image_id] = [*tags, directory_split]
    if updated_tags:
        guards.require_editable(dataset, ["tags"])
    return ImageColumns("", to_object_array(updated_tags), {"tags": to_object_array(updated_tags.values())}, {})


def _infer_directory_splits(paths: Sequence[str]) -> list[str]:
    """Return each path's split directory, or "". Only directories of at least two different splits count."""
    parents = [image_paths.split_path(path)[0] for path in paths]
    root_length = os.path.commonprefix([f"{parent}/" for parent in set(parents)]).rfind("/")  # noqa: RUF071
    splits = [image_paths.find_split(parent[root_length + 1 :]) for parent in parents]
    first_split = next(filter(None, splits), "")
    return (
        splits if any(image_paths.is_split_conflict(first_split, split) for split in set(splits)) else [""] * len(paths)
    )
