"""The random sample of a promoted field's quality check, which is stored in the field's `info`."""

from dataclasses import dataclass
from typing import Any

import fiftyone as fo

from fiftyone_dualmem.core.errors import UnsupportedVersionError
from fiftyone_dualmem.storage.image_set import ImageSet

FORMAT_VERSION = 1
_INFO_KEY = "dualmem_check"

LabelRecord = tuple[str, str, list[float]]
"""A label's image key, class name and normalized xyxy coordinates."""


@dataclass(frozen=True)
class QualitySample:
    created_at: str
    classes: list[str]
    population: ImageSet  # the images from which the sample was drawn
    inclusion_probabilities: list[tuple[str, float]]  # (image key, probability) of each sampled image
    initial_labels: list[LabelRecord]  # the labels of the sampled images at sampling time
    unsampled_label_counts: list[int]  # per class: the number of labels on the other images
    boxes: list[LabelRecord]  # the labels sampled for a second review

    @property
    def info(self) -> dict[str, Any]:
        stored = {
            "version": FORMAT_VERSION,
            "at": self.created_at,
            "classes": self.classes,
            "population": self.population.to_dict(),
            "chances": self.inclusion_probabilities,
            "held": self.initial_labels,
            "elsewhere": self.unsampled_label_counts,
            "boxes": self.boxes,
        }
        return {_INFO_KEY: stored}


def read_check(dataset: fo.Dataset, field: str) -> QualitySample | None:
    stored = dict((dataset.get_field(field).info or {}).get(_INFO_KEY) or {})
    if not stored:
        return None
    if stored["version"] > FORMAT_VERSION:
        raise UnsupportedVersionError(
            f"The quality check of {field!r} has format version {stored['version']}; this release reads "
            f"{FORMAT_VERSION}.",
            hint="Upgrade fiftyone-dualmem.",
        )
    return QualitySample(
        created_at=stored["at"],
        classes=stored["classes"],
        population=ImageSet.from_dict(stored["population"]),
        inclusion_probabilities=stored["chances"],
        initial_labels=stored["held"],
        unsampled_label_counts=stored["elsewhere"],
        boxes=stored["boxes"],
    )
