"""A serializable query over boxes. Each bar, bin and point of a figure carries one, which a click selects."""

import json
from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.boxes import SIZE_CLASSES, Boxes


@dataclass(frozen=True)
class BoxQuery:
    """The unknown boxes that meet every condition given. Ranges include their start and exclude their end."""

    tag: str | None = None
    label: str | None = None  # of the matched object
    size: str | None = None
    confidence: tuple[float | None, float | None] | None = None
    score: tuple[float | None, float | None] | None = None
    probe: str | None = None  # `score` refers to this probe instead of the filter
    method: str | None = None  # `score` refers to this method of a comparison
    alpha: float | None = None  # `score` is relative to the box's threshold at this alpha
    held_out: bool = False  # only on evaluation images

    def __str__(self) -> str:
        conditions = {
            "tag": self.tag,
            "label": self.label,
            "size": self.size,
            "confidence": self.confidence,
            "score": self.score,
            "probe": self.probe,
            "method": self.method,
            "alpha": self.alpha,
            "held_out": self.held_out,
        }
        return json.dumps({key: value for key, value in conditions.items() if value not in (None, False)})

    def get_mask(self, boxes: Boxes) -> BoolArray:
        """Return which boxes match. They need the attributes `tag` and `match_label`, and `score` for a score range."""
        box_mask = np.ones(len(boxes), dtype=bool)
        if self.tag is not None:
            box_mask &= boxes.attrs["tag"] == self.tag
        if self.label is not None:
            box_mask &= boxes.attrs["match_label"] == self.label
        if self.size is not None:
            box_mask &= boxes.size_class == list(SIZE_CLASSES).index(self.size)
        for bounds, values in ((self.confidence, boxes.confidence), (self.score, boxes.attrs.get("score"))):
            if bounds is not None:
                low = -np.inf if bounds[0] is None else bounds[0]
                high = np.inf if bounds[1] is None else bounds[1]
                box_mask &= (np.asarray(values) >= low) & (np.asarray(values) < high)
        return box_mask

    @classmethod
    def from_json(cls, text: str) -> "BoxQuery":
        conditions = json.loads(text)
        return cls(
            tag=conditions.get("tag"),
            label=conditions.get("label"),
            size=conditions.get("size"),
            confidence=conditions.get("confidence"),
            score=conditions.get("score"),
            probe=conditions.get("probe"),
            method=conditions.get("method"),
            alpha=conditions.get("alpha"),
            held_out=conditions.get("held_out", False),
        )
