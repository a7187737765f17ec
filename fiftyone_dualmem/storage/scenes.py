"""The scene of each image: the value of a scene field, or else its cluster of near-duplicates."""

import os

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_suggestion
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.scenes import SIGNATURE_BYTES, Scenes, find_scenes
from fiftyone_dualmem.io.image_statistics import compute_scene_signatures
from fiftyone_dualmem.storage import cache
from fiftyone_dualmem.storage.selection import SampleSelection

DIRECTORY_SCENE_FIELD = "folder"
"""As `scene_field`, unless the dataset has a field of this name: each image directory is one scene."""
_NO_SCENES = Scenes(np.zeros(0, dtype=np.int64), np.zeros((0, SIGNATURE_BYTES), dtype=np.uint8))
_MIN_CACHED_IMAGE_COUNT = 2000  # fewer images are decoded again within seconds


def require_scene_field(selection: SampleSelection, field: str) -> None:
    if field != DIRECTORY_SCENE_FIELD and selection.dataset.get_field(field) is None:
        hint = format_suggestion(field, [*selection.dataset.get_field_schema(), DIRECTORY_SCENE_FIELD])
        raise InvalidArgumentError(
            f"`scene_field`: the dataset {selection.dataset.name!r} has no field {field!r}.", hint
        )


def compute_scene_keys(
    selection: SampleSelection, field: str | None, image_mask: BoolArray, known_scenes: Scenes | None = None
) -> IntArray:
    """Return each image's scene key. Only images in `image_mask` are decoded; any other is its own scene.

    A near-duplicate of an image in `known_scenes` gets that scene's key. A new scene has the lowest key of its images.
    """
    field_keys = _read_field_keys(selection, field)
    keys = np.where(field_keys != 0, field_keys, selection.keys)
    rows = np.flatnonzero(image_mask & (field_keys == 0))
    rows = rows[np.argsort(keys[rows], kind="stable")]  # makes the result independent of the dataset's order
    known_scenes = known_scenes or _NO_SCENES
    if len(rows) < _MIN_CACHED_IMAGE_COUNT:
        keys[rows] = _cluster_near_duplicates(selection, rows, known_scenes)
        return keys
    cache_key = f"scenes_{hash_values(keys[rows], known_scenes.key)}"
    if (cached := cache.read_arrays(selection.dataset, cache_key)) is None:
        cached = {"keys": _cluster_near_duplicates(selection, rows, known_scenes)}
        cache.write_arrays(selection.dataset, cache_key, cached)
    keys[rows] = cached["keys"]
    return keys


def _read_field_keys(selection: SampleSelection, field: str | None) -> IntArray:
    """Return each image's hash of its value in `field`, or 0 if it has none."""
    if field is None:
        return np.zeros(len(selection.images), dtype=np.int64)
    require_scene_field(selection, field)
    if selection.dataset.get_field(field) is None:
        values = [os.path.dirname(path) for path in selection.images.path]  # noqa: PTH120  (much faster than Path)
    else:
        documents = selection.dataset._sample_collection.aggregate(
            [{"$match": selection.query}, {"$project": {"value": f"${selection.dataset._handle_db_field(field)}"}}]
        )
        value_by_id = {document["_id"]: document.get("value") for document in documents}
        values = [value_by_id[sample_id] for sample_id in selection.images.id]
    return np.array([0 if value in (None, "", []) else hash_values("scene", value) for value in values], dtype=np.int64)


def _cluster_near_duplicates(selection: SampleSelection, rows: IntArray, known_scenes: Scenes) -> IntArray:
    if not len(rows):
        return rows
    keys = selection.keys[rows]
    all_scenes = known_scenes + Scenes(keys, compute_scene_signatures(selection.images.path[rows], keys))
    # Roboflow names augmented copies "<source>.rf.<hash>". Their rotation or zoom can defeat the signature.
    sources = [name.rpartition(".rf.")[0] for name in selection.images.name[rows]]
    source_keys = [hash_values(source) if source else key for source, key in zip(sources, keys.tolist(), strict=True)]
    group_keys = np.concatenate([known_scenes.key, np.array(source_keys, dtype=np.int64)])
    scene_indices = find_scenes(all_scenes.signatures, group_keys, settled=len(known_scenes.key))
    first_indices = np.unique(scene_indices, return_index=True)[1]
    return all_scenes.key[first_indices[scene_indices[len(known_scenes.key) :]]]
