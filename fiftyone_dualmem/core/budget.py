"""The recall constraint of a filter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import IntArray
from fiftyone_dualmem.core.errors import InsufficientDataError, InvalidArgumentError, format_count, format_percent
from fiftyone_dualmem.core.hashing import HashKey


@dataclass(frozen=True)
class Budget:
    """Suppress at most `alpha` of the novel boxes, at level `confidence`.

    If `confidence` is None, the threshold is the empirical quantile, with no recall guarantee.
    """

    alpha: float = 0.1
    confidence: float | None = 0.9

    def __post_init__(self) -> None:
        for name, value in (("alpha", self.alpha), ("confidence", self.confidence)):
            if value is not None and not 0 < value < 1:
                raise InvalidArgumentError(f"`{name}` must be between 0 and 1 (0.1 is 10%); got {value}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {"alpha": self.alpha, "confidence": self.confidence}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Budget":
        return cls(alpha=stored["alpha"], confidence=stored["confidence"])

    @property
    def hash_key(self) -> HashKey:
        """The stable key for `hash_values`."""
        return HashKey("Budget", self.to_dict())

    @property
    def guarantee(self) -> str:
        alpha = format_percent(self.alpha)
        if self.confidence is None:
            return f"The filter aims to lose {alpha} of the novel boxes, with no recall guarantee."
        return (
            f"With {format_percent(self.confidence)} confidence, at most {alpha} of the novel boxes are lost, "
            "for the kinds of object and image in the calibration set. The bound is approximate."
        )

    @property
    def min_sample_count(self) -> int:
        """The minimum number of independent novel boxes for the recall guarantee."""
        return math.ceil(math.log(1 - (self.confidence or 0)) / math.log(1 - self.alpha))

    def validate_sample_size(
        self, novel_scenes: IntArray, labeled_count: int, unit: str, independent_count: float = math.inf
    ) -> None:
        """Raise if there are too few novel boxes for the recall guarantee. `novel_scenes` has each box's scene key."""
        if self.confidence is None:
            return
        scene_count = len(np.unique(novel_scenes))
        effective_count = min(scene_count, independent_count)
        required_count = self.min_sample_count
        if effective_count < required_count:
            additional_count = math.ceil(labeled_count * (required_count / max(effective_count, 1) - 1))
            min_alpha_percent = math.ceil(
                100 * (1 - (1 - self.confidence) ** (1 / math.floor(max(effective_count, 1))))
            )
            note = " Frames of one clip, and near-duplicate images, count as one scene." if unit == "scene" else ""
            raise InsufficientDataError(
                f"Only {format_count(len(novel_scenes), 'novel box')} in {format_count(scene_count, unit)}: too few to "
                f"guarantee a {format_percent(self.alpha)} budget with {format_percent(self.confidence)} confidence, "
                f"which requires {required_count} independent ones.{note}",
                hint=f"Label about {format_count(additional_count, f'more {unit}')}, "
                f"or raise `alpha` to {min(min_alpha_percent, 99) / 100:g}.",
            )
