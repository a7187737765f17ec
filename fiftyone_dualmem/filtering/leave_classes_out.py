"""Leave-classes-out cross-validation: the recall loss on classes that are absent from the calibration labels."""

from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, StringArray
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.errors import InsufficientDataError
from fiftyone_dualmem.core.hashing import sample_by_hash
from fiftyone_dualmem.filtering.presets import Preset

_MAX_BOX_COUNT = 15_000


def _split_classes(novel_classes: StringArray, seed: int) -> list[BoolArray]:
    """Return the box masks of two random halves of the classes. `novel_classes` is "" for boxes that are not novel."""
    classes = np.random.default_rng(seed).permutation(sorted(set(novel_classes) - {""}))
    if len(classes) < 2:
        return []
    return [np.isin(novel_classes.astype(str), classes[start::2]) for start in (0, 1)]


@dataclass(frozen=True, eq=False)
class LeaveClassesOutEstimate:
    """The score ranks of held-out classes, relative to the classes that the scorer was fitted on."""

    quantiles: (
        FloatArray  # for each held-out novel box, the fraction of the other novel boxes that score at least as high
    )

    def estimate_loss(self, alpha: float) -> float:
        """Return the held-out classes' suppression rate at the threshold that suppresses `alpha` of the others."""
        return float(np.mean(self.quantiles < alpha))

    @classmethod
    def from_calibration_set(
        cls,
        preset: Preset,
        features: BoxFeatures,
        tags: StringArray,
        novel_classes: StringArray,
        scene_keys: IntArray,
        seed: int,
    ) -> "LeaveClassesOutEstimate | None":
        """Refit twice, with each half of the classes labeled as background. Return None if the labels are too few."""
        scene_keys = np.unique(scene_keys)
        scene_keys = scene_keys[sample_by_hash(scene_keys, min(_MAX_BOX_COUNT / len(tags), 1), seed, "withheld")]
        sample_mask = np.isin(features.group_ids, scene_keys)
        features = features[sample_mask]
        tags = tags[sample_mask]
        quantiles = []
        for held_out_mask in _split_classes(novel_classes[sample_mask], seed):
            try:
                scorer, calibration = preset.fit(
                    features, np.where(held_out_mask, "neg", tags), scene_keys, Budget(0.1, None), seed
                )
            except InsufficientDataError:
                return None
            held_out_positives = held_out_mask & (tags == "pos")
            if held_out_positives.any():
                lower_counts = np.searchsorted(np.sort(calibration.scores), scorer.score(features[held_out_positives]))
                quantiles.append(1 - lower_counts / len(calibration.scores))
        return cls(np.concatenate(quantiles).astype(np.float32)) if quantiles else None
