"""The DualMem paper's metrics of an unknown stream, with confidence intervals clustered by scene."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from fiftyone_dualmem.core.arrays import BoolArray, IntArray
from fiftyone_dualmem.core.boxes import SIZE_CLASSES, Boxes
from fiftyone_dualmem.core.proportions import compute_interval

METRICS = {
    "fupi": "Background boxes per image (FUPI)",
    "sg": "Background removed (SG)",
    "nmh": "Novel boxes lost (NMH)",
    "objects_lost": "Novel objects lost with all their boxes",
    "u_recall": "Novel objects found (U-Recall)",
}


@dataclass(frozen=True)
class Estimate:
    """count / total, with its 95% interval."""

    count: int
    total: int
    low: float
    high: float

    @property
    def value(self) -> float:
        return self.count / self.total


def estimate_proportion(hits: IntArray, totals: IntArray) -> Estimate | None:
    """Return a proportion and its interval from per-scene counts, or None if all `totals` are 0."""
    return Estimate(int(hits.sum()), int(totals.sum()), *compute_interval(hits, totals)) if totals.any() else None


def estimate_mean(counts: IntArray, image_counts: IntArray) -> Estimate | None:
    """Return the mean count per image and its Student's t interval, from per-scene box and image counts."""
    if not image_counts.any():
        return None
    scene_count = np.count_nonzero(image_counts)
    value = float(counts.sum() / image_counts.sum())
    residuals = (counts - value * image_counts)[image_counts > 0] * scene_count / image_counts.sum()
    half_width = (
        float(stdtrit(scene_count - 1, 0.975) * residuals.std(ddof=1) / np.sqrt(scene_count))
        if scene_count > 1
        else np.inf
    )
    return Estimate(int(counts.sum()), int(image_counts.sum()), max(value - half_width, 0.0), value + half_width)


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """The unknown boxes of the evaluation images, with the attributes `tag`, `match` and `match_label`."""

    boxes: Boxes
    images: BoolArray  # mask of the evaluated images
    novel_objects: IntArray  # per image
    scenes: IntArray  # per image

    @cached_property
    def _scene_indices(self) -> IntArray:
        return np.unique(self.scenes, return_inverse=True)[1]

    def _aggregate_by_scene(self, per_image: IntArray | BoolArray) -> IntArray:
        return np.bincount(self._scene_indices, per_image).astype(np.int64)

    def _count_per_scene(self, box_mask: BoolArray) -> IntArray:
        return self._aggregate_by_scene(self.boxes.count_per_image(box_mask))

    def _estimate_fraction(self, hits: BoolArray, box_mask: BoolArray) -> Estimate | None:
        return estimate_proportion(self._count_per_scene(hits & box_mask), self._count_per_scene(box_mask))

    def compute_metrics(self, suppressed_mask: BoolArray) -> dict[str, Estimate | None]:
        novel_mask = self.boxes.attrs["tag"] == "pos"
        background_mask = self.boxes.attrs["tag"] == "neg"
        raw_object_counts = self._count_matched_objects(novel_mask)
        kept_object_counts = self._count_matched_objects(novel_mask & ~suppressed_mask)
        return {
            "fupi": estimate_mean(
                self._count_per_scene(background_mask & ~suppressed_mask), self._aggregate_by_scene(self.images)
            ),
            "sg": self._estimate_fraction(suppressed_mask, background_mask),
            "nmh": self._estimate_fraction(suppressed_mask, novel_mask),
            "objects_lost": estimate_proportion(raw_object_counts - kept_object_counts, raw_object_counts),
            "u_recall": estimate_proportion(
                kept_object_counts, self._aggregate_by_scene(self.novel_objects * self.images)
            ),
        }

    def _count_matched_objects(self, box_mask: BoolArray) -> IntArray:
        hits = self.boxes[box_mask]
        return self._aggregate_by_scene(hits.count_per_image(np.unique(hits.attrs["match"], return_index=True)[1]))

    def compute_loss_by(self, group_by: str, suppressed_mask: BoolArray) -> dict[str, Estimate]:
        """Return NMH for each "size" or "class" that has novel boxes."""
        novel_mask = self.boxes.attrs["tag"] == "pos"
        if group_by == "size":
            names = list(SIZE_CLASSES)
            values = np.array(list(SIZE_CLASSES))[self.boxes.size_class]
        else:
            values = self.boxes.attrs["match_label"]
            names = sorted(set(values[novel_mask]))
        losses = {name: self._estimate_fraction(suppressed_mask, novel_mask & (values == name)) for name in names}
        return {name: lost for name, lost in losses.items() if lost}
