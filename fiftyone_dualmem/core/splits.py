"""Assignment of images to the train, val and test splits. A scene is never divided between splits."""

from enum import IntEnum

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray
from fiftyone_dualmem.core.hashing import hash_rows, hash_values


class Split(IntEnum):
    """Where splits conflict, the highest value wins, so that evaluation data never enters `TRAIN`."""

    NONE = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


def assign_splits(
    scenes: IntArray,
    user_splits: IntArray,
    recorded_splits: IntArray,
    image_mask: BoolArray,
    validation: float,
    seed: int,
) -> IntArray:
    """Return the `Split` of each image in `image_mask`, or `NONE` if it cannot be exported without a leak.

    An image with a user split keeps it. Any other image gets the split of its scene: the user's, else the recorded
    one, else a seeded draw. It is excluded if the scene has a user's test image, user images in two splits, or
    another split than the image's recorded one. All arrays have one value for each image of the dataset.

    Args:
        scenes: the scene keys.
        user_splits: the splits that the user gave.
        recorded_splits: the splits of earlier exports with the same settings.
        image_mask: the images to export.
        validation: the probability that a new scene is assigned to `VAL`.
        seed: the seed of the draw.
    """
    scene_keys, scene_indices = np.unique(scenes, return_inverse=True)

    def compute_scene_maximum(values: IntArray) -> IntArray:
        maximum = np.zeros(len(scene_keys), dtype=np.int64)
        np.maximum.at(maximum, scene_indices, values)
        return maximum[scene_indices]

    has_user_split = user_splits != Split.NONE
    user_scene_splits = compute_scene_maximum(user_splits)
    has_user_conflict = compute_scene_maximum(has_user_split & (user_splits != user_scene_splits)) > 0
    scene_splits = np.where(user_scene_splits, user_scene_splits, compute_scene_maximum(recorded_splits))
    would_change_split = (recorded_splits != Split.NONE) & (recorded_splits != scene_splits)
    is_excluded = has_user_conflict | (scene_splits == Split.TEST) | would_change_split

    splits = np.where(has_user_split, user_splits, np.where(is_excluded, Split.NONE, scene_splits))
    splits[~image_mask] = Split.NONE
    is_new = image_mask & (scene_splits == Split.NONE)
    splits[is_new] = _draw_splits(scenes[is_new], splits, validation, seed)
    return splits


def _draw_splits(scenes: IntArray, other_splits: IntArray, validation: float, seed: int) -> IntArray:
    """Draw a split for each scene. If `TRAIN` or `VAL` would be empty, it gets one scene, `TRAIN` first."""
    draws = hash_rows(hash_values("validation", int(seed)), scenes) / 2**63
    is_validation = draws < validation
    if validation and Split.VAL not in other_splits:
        is_validation |= draws == draws.min(initial=1)
    if Split.TRAIN not in other_splits:
        is_validation &= draws < draws.max(initial=0)
    return np.where(is_validation, Split.VAL, Split.TRAIN)
