"""Upgrades what earlier releases stored to the current schema of each format. Readers handle only that schema.

Serving an exported filter imports this module, so it must not import FiftyOne at run time.
"""

from base64 import b64encode
from typing import TYPE_CHECKING, Any

import numpy as np

from fiftyone_dualmem.core.arrays import StringArray, group_indices_by_key
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.hashing import hash_values

if TYPE_CHECKING:
    import fiftyone as fo

_FILTER_V2_DEFAULTS: dict[str, dict[str, Any]] = {
    "Filter": {"scenes": None, "finder": None},
    "Critic": {"version": 1, "revision": None, "patches": 768},
    "Calibration": {"unit": "image", "counts_cut": False, "of_stream": False},
    "Lookalikes": {"axes": None},
}
"""By record tag: the keys that version 2 of the filter file added, with the values that reproduce version 1."""
_RUN_V2_DEFAULTS = {
    "scene_field": None,
    "discovery": None,
    "known_order": (),
    "queueing": {"options": "{}", "images": None},
}
_PROMOTION_V2_DEFAULTS = {"known_confidence": 0.5, "renames": (), "vacant": (), "is_gated": False, "settings": None}


def upgrade_filter_record(format_version: int, tag: str, values: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the values of one record of a filter file."""
    return _FILTER_V2_DEFAULTS.get(tag, {}) | values if format_version < 2 else values


def upgrade_run_settings(dataset: "fo.Dataset", settings: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a run's settings. The copy in a promoted field has no version, so the keys identify the version."""
    if "queueing" not in settings:
        critic_defaults = _FILTER_V2_DEFAULTS["Critic"]
        settings = {
            **_RUN_V2_DEFAULTS,
            **settings,
            "known_only": _upgrade_sample_ids(dataset, settings["known_only"]),
            "empty": _upgrade_sample_ids(dataset, settings["empty"]),
            "critics": [critic_defaults | critic for critic in settings["critics"]],
            "chosen": settings["chosen"] and critic_defaults | settings["chosen"],
        }
    return settings


def _upgrade_sample_ids(dataset: "fo.Dataset", sample_ids: list[str]) -> dict[str, str]:
    """Convert the sample ids of a version 1 run to a stored image set: the sorted hashes of the ids and filepaths."""
    from bson import ObjectId

    documents = dataset._sample_collection.find({"_id": {"$in": list(map(ObjectId, sample_ids))}}, ["filepath"])
    hashes = [hash_values(text) for text in (*sample_ids, *(document["filepath"] for document in documents))]
    return {"text": b64encode(np.unique(hashes).astype("<i8").tobytes()).decode()}


def upgrade_promotion(info: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the `info` entry of a promoted field."""
    if info["version"] < 2:
        info = _PROMOTION_V2_DEFAULTS | info
    if info["version"] < 3:  # each class was exported under its index
        info = info | {"class_ids": [(name, index) for index, name in enumerate(info["classes"])]}
    return info


def compute_v1_decision_hashes(reviewed: Boxes) -> StringArray:
    """Return each image's hash of its reviewed boxes with a class, which a version 1 promotion stored as `verdicts`."""
    boxes = reviewed[reviewed.get_flag("class")]
    normalized_xyxy = (boxes.xyxy / boxes.scale).round(5)
    hashes = np.full(len(boxes.images), "", dtype=object)
    for image_index, rows in group_indices_by_key(boxes.image_index):
        decisions = zip(boxes.attrs["class"][rows], normalized_xyxy[rows].tolist(), strict=True)
        hashes[image_index] = str(hash_values(sorted(decisions)))
    return hashes
