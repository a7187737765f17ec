"""Selection of the detector's boxes that form the unknown stream."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, rank_within_groups
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes, normalize_class_name
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.hashing import HashKey


@dataclass(frozen=True)
class Prefilter:
    """The unknown label, and the `top_k` and confidence limits that are applied to unknown boxes before scoring."""

    unknown_label: str = "unknown"
    top_k: int | None = None
    min_confidence: float | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise InvalidArgumentError(f"`top_k` must be at least 1; got {self.top_k}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {"unknown_label": self.unknown_label, "top_k": self.top_k, "min_confidence": self.min_confidence}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Prefilter":
        """Convert NumPy scalars, which cannot be serialized, to Python values."""
        return cls(
            unknown_label=str(stored["unknown_label"]),
            top_k=None if stored["top_k"] is None else int(stored["top_k"]),
            min_confidence=None if stored["min_confidence"] is None else float(stored["min_confidence"]),
        )

    @property
    def hash_key(self) -> HashKey:
        """The stable key for `hash_values`."""
        return HashKey("Cut", self.to_dict())

    @property
    def description(self) -> str:
        """The limits as text, or "" if none is set."""
        limits = {"top_k": self.top_k, "min_confidence": self.min_confidence}
        return " and ".join(f"{name}={value:g}" for name, value in limits.items() if value is not None)

    def is_unknown(self, label: str) -> bool:
        return normalize_class_name(label) == normalize_class_name(self.unknown_label)

    def get_unknown_mask(self, boxes: Boxes) -> BoolArray:
        return is_in_classes(boxes.label, [self.unknown_label])

    def get_passing_mask(self, boxes: Boxes) -> BoolArray:
        """Return the mask of the unknown boxes within the limits. `boxes` must hold all boxes of their images."""
        passing_mask = self.get_unknown_mask(boxes)
        if self.description and np.isnan(boxes.confidence[passing_mask]).any():
            raise InvalidArgumentError(
                "`top_k` and `min_confidence` need a confidence on every unknown box, and some have none."
            )
        if self.min_confidence is not None:
            passing_mask &= boxes.confidence >= self.min_confidence
        if self.top_k is not None:
            passing_mask[passing_mask] = (
                rank_within_groups(boxes.image_index[passing_mask], boxes.confidence[passing_mask]) < self.top_k
            )
        return passing_mask
