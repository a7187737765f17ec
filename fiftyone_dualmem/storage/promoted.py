"""The metadata of a promoted field: its source run, its classes, and the images whose labels are partial."""

from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from typing import Any

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.errors import (
    InvalidArgumentError,
    MissingPrerequisiteError,
    UnsupportedVersionError,
    format_names,
    format_suggestion,
)
from fiftyone_dualmem.storage import migrations, runs
from fiftyone_dualmem.storage.boxes import read_image_attribute
from fiftyone_dualmem.storage.selection import SampleSelection

FORMAT_VERSION = 3
_INFO_KEY = "dualmem_promoted"


@dataclass(frozen=True)
class Promotion:
    run: runs.Run
    classes: list[str]  # the next task's known classes
    known_confidence: float
    renames: dict[str, str] = dataclass_field(default_factory=dict)  # normalized reviewer name -> class name
    retired_classes: tuple[str, ...] = ()  # classes that are not promoted, and only reserve their ids
    is_gated: bool = False  # whether `known_confidence` was estimated from labels, instead of set by the user
    class_ids: dict[str, int] = dataclass_field(default_factory=dict)  # also of the user's other classes; in id order

    @property
    def indexed_classes(self) -> list[str]:
        """The class names by index, for formats whose ids are consecutive from 0.

        If `class_ids` start at 0 they are the indices, and a gap gets a placeholder. Otherwise these are `classes`.
        """
        names = {class_id: name for name, class_id in self.class_ids.items()}
        if 0 not in names:
            return self.classes
        return [names.get(class_id, f"unused_{class_id}") for class_id in range(max(names) + 1)]

    @property
    def trained_classes(self) -> list[str]:
        return [name for name in self.classes if name not in self.retired_classes]

    @property
    def info(self) -> dict[str, Any]:
        """The entry for the field's `info`. It includes the run's settings, so the field works without the run."""
        stored = {
            "version": FORMAT_VERSION,
            "key": self.run.key,
            "pred_field": self.run.pred_field,
            "classes": self.classes,
            "class_ids": [list(pair) for pair in self.class_ids.items()],
            "known_confidence": self.known_confidence,
            "renames": list(self.renames.items()),
            "is_gated": self.is_gated,
            "vacant": list(self.retired_classes),
            "settings": replace(self.run, filter_id=None, budget=None, queue_settings=runs.QueueSettings()).settings,
        }
        return {_INFO_KEY: stored}


def list_promoted_fields(dataset: fo.Dataset) -> list[str]:
    schema = dataset.get_field_schema(embedded_doc_type=fo.Detections)
    return [name for name, field in schema.items() if _INFO_KEY in (field.info or {})]


def is_partial(selection: SampleSelection, field: str) -> BoolArray:
    """Return, per image, whether `field` has promoted labels that are not exhaustive ground truth."""
    if field not in list_promoted_fields(selection.dataset):
        return np.zeros(len(selection.images), dtype=bool)
    return read_image_attribute(selection, field, "partial").astype(bool)


def read_promotion(dataset: fo.Dataset, field: str) -> Promotion:
    fields = list_promoted_fields(dataset)
    if field not in fields:
        hint = format_suggestion(field, fields) or "Run `promote` first."
        raise InvalidArgumentError(f"{field!r} is not a promoted field.", hint=hint)
    info = dataset.get_field(field).info[_INFO_KEY]
    if info["version"] > FORMAT_VERSION:
        raise UnsupportedVersionError(
            f"The promoted field {field!r} has format version {info['version']}; this release reads {FORMAT_VERSION}.",
            hint="Upgrade fiftyone-dualmem.",
        )
    info = migrations.upgrade_promotion(info)
    return Promotion(
        run=_resolve_source_run(dataset, field, info),
        classes=list(info["classes"]),
        known_confidence=info["known_confidence"],
        renames=dict(info["renames"]),
        retired_classes=tuple(info["vacant"]),
        is_gated=info["is_gated"],
        class_ids=dict(info["class_ids"]),
    )


def _resolve_source_run(dataset: fo.Dataset, field: str, info: dict[str, Any]) -> runs.Run:
    if run := runs.read_run(dataset, info["key"]):
        return run
    if info["settings"]:
        return runs.Run.from_settings(dataset, info["key"], info["settings"])
    # Version 1 stored no settings, and `rename_run` did not update its key.
    candidate_runs = [run for run in runs.read_runs(dataset) if run.pred_field == info["pred_field"]]
    if len(candidate_runs) > 1:
        raise MissingPrerequisiteError(
            f"{field!r} was promoted from the run {info['key']!r}, which no longer exists.",
            hint=f"If it was renamed to one of {format_names(run.key for run in candidate_runs)}, restore its key with "
            "`rename_run`.",
        )
    return candidate_runs[0] if candidate_runs else runs.Run(info["key"], info["pred_field"])


def rename_run_in_infos(dataset: fo.Dataset, key: str, new_key: str) -> dict[str, dict[str, Any]]:
    """Return the updated `info` entry of each field that was promoted from the run `key`."""
    infos = {field: dataset.get_field(field).info[_INFO_KEY] for field in list_promoted_fields(dataset)}
    return {field: {_INFO_KEY: {**info, "key": new_key}} for field, info in infos.items() if info["key"] == key}
