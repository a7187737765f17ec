"""Interpretation of `iscrowd`. In COCO it marks a region with many objects, but CVAT also sets it on every mask."""

import numpy as np
import pandas as pd

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidFileError

CROWD_MODES = ("objects", "regions")
"""Boxes with `iscrowd` are single objects, or regions with a crowd."""
_MIN_INSTANCES = 10  # COCO annotators drew a crowd only after this many instances of a class in an image
_MIN_AMBIGUOUS_COUNT = 5


def is_set(value: object) -> bool:
    """Parse a flag that is a number, a boolean, or either as a string."""
    text = str(value).strip().lower()
    try:
        return float(text) > 0
    except ValueError:
        return text in ("true", "yes")


def find_crowds(boxes: Boxes, crowd_mode: str | None, source_name: str, hint: str) -> BoolArray:
    """Return the mask of crowd regions. If `crowd_mode` is None, infer it, and raise if it is ambiguous."""
    if crowd_mode is None:
        crowd_mode = infer_crowd_mode(boxes, source_name, hint)
        return get_crowd_flags(boxes) & (crowd_mode == "regions")
    return boxes.get_flag("iscrowd") & (crowd_mode == "regions")


def get_crowd_flags(boxes: Boxes) -> BoolArray:
    """Return the mask of boxes with `iscrowd`, excluding CVAT's instance masks (marked by `from_cvat`)."""
    flagged_mask = boxes.get_flag("iscrowd")
    cvat_mask = flagged_mask & boxes.get_flag("from_cvat")
    if not cvat_mask.any():
        return flagged_mask
    instance_counts = pd.Series(~flagged_mask).groupby([boxes.image_index, boxes.label]).transform("sum").to_numpy()
    return np.asarray(flagged_mask & (~cvat_mask | (instance_counts >= _MIN_INSTANCES)))


def infer_crowd_mode(boxes: Boxes, source_name: str, hint: str) -> str:
    """Infer one of `CROWD_MODES` from the frequency of `iscrowd`. About 1% of COCO's boxes are crowds."""
    flagged_mask = get_crowd_flags(boxes)
    if not flagged_mask.any():
        return "regions"
    if flagged_mask.sum() >= max(3, 0.9 * len(boxes)):
        return "objects"
    by_class = pd.Series(flagged_mask).groupby(boxes.label).agg(["sum", "mean"])
    dominates_class = ((by_class["sum"] >= _MIN_AMBIGUOUS_COUNT) & (by_class["mean"] > 0.5)).any()
    if dominates_class or flagged_mask.sum() >= max(_MIN_AMBIGUOUS_COUNT, 0.2 * len(boxes)):
        raise InvalidFileError(
            f"{source_name}: {flagged_mask.sum():,} of {len(boxes):,} boxes have iscrowd set. They could be "
            "single objects that were drawn as masks, or crowd regions, which all metrics ignore.",
            hint=hint,
        )
    return "regions"
