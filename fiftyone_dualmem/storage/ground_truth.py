"""Ground truth with normalized crowd and difficulty flags, independent of the importer that stored it."""

from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.crowds import CROWD_MODES, find_crowds, get_crowd_flags, infer_crowd_mode, is_set
from fiftyone_dualmem.storage.boxes import read_boxes
from fiftyone_dualmem.storage.selection import SampleSelection

CROWD_INFO = "dualmem_crowds"
"""Key in a field's `info` for the meaning of its `iscrowd`: "objects" or "regions"."""
_CROWD_SAMPLE_SIZE = 1000
_COLUMNS = {
    name: {"$ifNull": [f"$$this.{name}", f"$$this.attributes.{name}.value"]}
    for name in ("iscrowd", "difficult", "times_listed", "occluded")
}


def read_truth(selection: SampleSelection, field: str) -> tuple[Boxes, BoolArray]:
    """Return the same as `read_boxes`, with `iscrowd` set only on crowd regions."""
    boxes, has_field = _read_flagged_boxes(selection, field)
    if boxes.get_flag("iscrowd").any():
        boxes = boxes.with_attrs(iscrowd=_find_crowd_regions(selection, field, boxes))
    return boxes, has_field


def _read_flagged_boxes(selection: SampleSelection, field: str) -> tuple[Boxes, BoolArray]:
    boxes, has_field = read_boxes(selection, field, _COLUMNS)
    attrs = dict(boxes.attrs)
    from_cvat = np.not_equal(attrs.pop("occluded"), np.array(None))
    attrs |= {
        "iscrowd": _parse_flags(attrs["iscrowd"]),
        "difficult": _parse_flags(attrs["difficult"]),
        "from_cvat": from_cvat,
    }
    return replace(boxes, attrs=attrs), has_field


def _parse_flags(values: Array) -> BoolArray:
    flags = values.astype(bool)
    flags[flags] = [is_set(value) for value in values[flags]]
    return flags


def _find_crowd_regions(selection: SampleSelection, field: str, boxes: Boxes) -> BoolArray:
    """Return which boxes are crowd regions. A small selection infers the mode from the first labeled images."""
    dataset = selection.dataset
    declared_mode = (dataset.get_field(field).info or {}).get(CROWD_INFO)
    location = f"The field {field!r}"
    hint = (
        f"Set the crowd mode: field = dataset.get_field({field!r}); "
        f"field.info = {{**(field.info or {{}}), {CROWD_INFO!r}: "
        "'objects'}; field.save(), or the same with 'regions'."
    )
    if declared_mode in CROWD_MODES:
        return find_crowds(boxes, declared_mode, location, hint)
    sampled_boxes = boxes
    if selection.query and len(selection.images) < _CROWD_SAMPLE_SIZE:
        cursor = dataset._sample_collection.find({f"{field}.detections.0": {"$exists": True}}, []).sort("_id")
        sampled_boxes, _ = _read_flagged_boxes(
            SampleSelection(dataset, only=[document["_id"] for document in cursor.limit(_CROWD_SAMPLE_SIZE)]), field
        )
    return get_crowd_flags(boxes) & (infer_crowd_mode(sampled_boxes, location, hint) == "regions")
