"""UN-DETR's post-processing: IPS-guided DIoU NMS, then the dual-criteria known/unknown decision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from fiftyone_dualmem.core.arrays import FloatArray, IntArray
from fiftyone_dualmem.core.geometry import apply_nms, compute_iou
from fiftyone_dualmem.core.hashing import HashKey

UNKNOWN_ID = 81


def compute_diou(a: FloatArray, b: FloatArray) -> FloatArray:
    """Return IoU - (distance between the centers / diagonal of the enclosing box)^2."""
    distance = (((a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2) ** 2).sum(axis=-1)
    diagonal = ((np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])) ** 2).sum(axis=-1)
    return compute_iou(a, b) - distance / np.maximum(diagonal, 1e-12)


@dataclass(frozen=True)
class PostprocessConfig:
    """Thresholds that select detections from queries. The defaults are the closest fit to the authors' four scripts."""

    min_ips: float = 0.52
    max_overlap: float = 0.35
    min_known: float = 0.9
    nms: str = "ips"  # DIoU by IPS; "class": IoU by class probability; "unknown": as "ips", but keeps all known boxes

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {"min_ips": self.min_ips, "max_overlap": self.max_overlap, "min_known": self.min_known, "nms": self.nms}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "PostprocessConfig":
        return cls(
            min_ips=stored["min_ips"],
            max_overlap=stored["max_overlap"],
            min_known=stored["min_known"],
            nms=stored["nms"],
        )

    @property
    def hash_key(self) -> HashKey:
        """The stable key for `hash_values`."""
        return HashKey("Rule", self.to_dict())

    def select_queries(
        self, probability: FloatArray, xyxy: FloatArray, ips: FloatArray
    ) -> tuple[IntArray, IntArray, FloatArray]:
        """Return the indices, classes and scores of one image's kept queries.

        The inputs are (q, c) class probabilities, (q, 4) pixel coordinates and (q,) IPS values.

        A box is known, and scored by its class probability, if that exceeds `min_known`. Otherwise its class is -1,
        and its score is its IPS.
        """
        max_probability = probability.max(axis=1, initial=0)
        known_mask = max_probability > self.min_known
        exempt_mask = known_mask & (self.nms == "unknown")
        rows = np.flatnonzero((ips > self.min_ips) | exempt_mask)
        if self.nms == "class":
            kept = rows[apply_nms(xyxy[rows], max_probability[rows], self.max_overlap, compute_iou)]
        else:
            priority = np.where(exempt_mask, 1 + max_probability, ips)
            kept = rows[apply_nms(xyxy[rows], priority[rows], self.max_overlap, compute_diou)]
        kept = np.concatenate([np.flatnonzero(exempt_mask), kept[~exempt_mask[kept]]])
        label = probability[kept].argmax(axis=1) if probability.shape[1] else -1
        return kept, np.where(known_mask[kept], label, -1), np.where(known_mask, max_probability, ips)[kept]


def postprocess(
    logits: FloatArray,
    xyxy: FloatArray,
    ips: FloatArray,
    min_ips: float = PostprocessConfig.min_ips,
    max_diou: float = PostprocessConfig.max_overlap,
    min_known: float = PostprocessConfig.min_known,
) -> tuple[IntArray, IntArray, FloatArray]:
    """Apply `PostprocessConfig.select_queries` with the class ids of the authors' network. Logit 0 is not a class."""
    rows, label, score = PostprocessConfig(min_ips, max_diou, min_known).select_queries(
        softmax(logits, axis=1)[:, 1:], xyxy, ips
    )
    return rows, np.where(label < 0, UNKNOWN_ID, label + 1), score
