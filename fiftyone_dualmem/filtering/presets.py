"""Presets: named combinations of a critic, a scorer and a threshold rule."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, StringArray
from fiftyone_dualmem.core.box_features import BoxFeatures, Scorer
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.errors import InsufficientDataError, InvalidArgumentError, format_count, format_suggestion
from fiftyone_dualmem.core.features import GEOMETRY_FEATURE_NAMES, compute_prior_objectness
from fiftyone_dualmem.core.hashing import hash_rows, hash_values, sample_by_hash
from fiftyone_dualmem.filtering.knn_ensemble import KnnEnsembleScorer
from fiftyone_dualmem.filtering.memory import DualMemory
from fiftyone_dualmem.filtering.threshold import Calibration, count_scenes

LABEL_FREE = "label-free"
LABEL_FREE_HINT = f"Without such labels, `preset={LABEL_FREE!r}` fits a weaker filter that has no recall guarantee."
_MIN_UNLABELED_BOX_COUNT = 40
_PAPER_THRESHOLD_FRACTION = 0.25  # of the calibration scenes
_PSEUDO_POSITIVE_QUANTILE = 0.6  # of the prior objectness
CalibrationSplit = tuple[BoolArray, BoolArray, BoolArray]
"""Box masks for the positive memory, the negative memory and the threshold."""


@dataclass(frozen=True)
class Preset:
    """The default preset: all calibration scenes fit both the memories and the threshold, with a recall guarantee."""

    critic: str = "dinov2"
    uses_query: bool = True
    revision: int = 1  # of the fitting procedure; a stored filter of another revision is refitted
    max_fitted: ClassVar[dict[str, int]] = {"pos": 5_000, "neg": 10_000, "known": 3_000, "amb": 3_000, "": 15_000}

    def make_budget(self, alpha: float, confidence: float) -> Budget:
        return Budget(float(alpha), float(confidence))

    def split_calibration_rows(
        self, group_ids: IntArray, tags: StringArray, scene_keys: IntArray, budget: Budget, seed: int
    ) -> CalibrationSplit:
        """Split the boxes, or raise if the labels cannot support a filter. `scene_keys` has one key for each image."""
        positive_mask, negative_mask = _get_class_masks(tags, len(scene_keys))
        budget.validate_sample_size(group_ids[positive_mask], *count_scenes(scene_keys))
        _require_scenes(KnnEnsembleScorer.count_folds(group_ids[positive_mask], seed) >= 2, "novel boxes", scene_keys)
        _require_scenes(KnnEnsembleScorer.count_folds(group_ids[negative_mask], seed) >= 2, "background", scene_keys)
        return positive_mask, negative_mask, positive_mask

    def fit_scorer(
        self, features: BoxFeatures, positive_mask: BoolArray, negative_mask: BoolArray, seed: int
    ) -> Scorer:
        return KnnEnsembleScorer.fit(features, positive_mask, negative_mask, seed)

    def fit(
        self, features: BoxFeatures, tags: StringArray, scene_keys: IntArray, budget: Budget, seed: int = 0
    ) -> tuple[Scorer, Calibration]:
        """Fit the scorer and its calibration. `features` and `tags` cover the calibration images' unknown boxes."""
        positive_mask, negative_mask, threshold_mask = self.split_calibration_rows(
            features.group_ids, tags, scene_keys, budget, seed
        )
        scorer = self.fit_scorer(features, positive_mask, negative_mask, seed)
        threshold_features = features[threshold_mask]
        return scorer, Calibration(
            scorer.score(threshold_features),
            threshold_features.group_ids,
            threshold_features.size,
            *count_scenes(scene_keys),
        )

    def get_threshold_mask(self, group_ids: IntArray, scene_keys: IntArray, seed: int) -> BoolArray:
        """Return which boxes are in the scenes that calibrate the threshold."""
        return np.ones(len(group_ids), dtype=bool)

    def sample_fit_rows(
        self, candidate_mask: BoolArray, tags: StringArray, image_keys: IntArray, xyxy: FloatArray, seed: int
    ) -> BoolArray:
        """Return `candidate_mask`, with each tag subsampled to its limit in `max_fitted`, which bounds search time.

        Boxes on objects calibrate thresholds, so they are sampled by image. Others are sampled by box, for diversity.
        """
        salt = hash_values(int(seed), "fitted")
        sample_mask = candidate_mask.copy()
        for name, max_count in self.max_fitted.items():
            rows = np.flatnonzero(candidate_mask & (tags == name))
            if len(rows) <= max_count:
                continue
            columns = [image_keys[rows]]
            if name not in ("pos", "known"):
                columns.extend(xyxy[rows].T)
            hashes = hash_rows(salt, *columns)
            sample_mask[rows] = hashes <= np.sort(hashes)[max_count - 1]
        return sample_mask


@dataclass(frozen=True)
class Paper(Preset):
    """DualMem as published. Its behavior must not change."""

    # The limits exceed the paper's memories, which hold about 8,000 and 30,000 boxes.
    max_fitted: ClassVar[dict[str, int]] = Preset.max_fitted | {"pos": 12_000, "neg": 40_000}

    def get_threshold_mask(self, group_ids: IntArray, scene_keys: IntArray, seed: int) -> BoolArray:
        unique_keys = np.unique(scene_keys)
        is_selected = sample_by_hash(unique_keys, _PAPER_THRESHOLD_FRACTION, seed, "threshold")
        return np.isin(group_ids, unique_keys[is_selected])

    def make_budget(self, alpha: float, confidence: float) -> Budget:
        return Budget(float(alpha), None)

    def split_calibration_rows(
        self, group_ids: IntArray, tags: StringArray, scene_keys: IntArray, budget: Budget, seed: int
    ) -> CalibrationSplit:
        positive_mask, negative_mask = _get_class_masks(tags, len(scene_keys))
        threshold_mask = self.get_threshold_mask(group_ids, scene_keys, seed)
        _require_scenes(len(np.unique(group_ids[positive_mask & ~threshold_mask])) >= 2, "novel boxes", scene_keys)
        _require_scenes(len(np.unique(group_ids[negative_mask])) >= 2, "background", scene_keys)
        _require_scenes(bool((positive_mask & threshold_mask).any()), "novel boxes", scene_keys)
        return positive_mask & ~threshold_mask, negative_mask, positive_mask & threshold_mask

    def fit_scorer(
        self, features: BoxFeatures, positive_mask: BoolArray, negative_mask: BoolArray, seed: int
    ) -> Scorer:
        return DualMemory.fit(features, positive_mask, negative_mask)


@dataclass(frozen=True)
class LabelFree(Preset):
    """The default scorer, trained on pseudo-labels from a fixed prior. Thresholds are quantiles of all scores."""

    def make_budget(self, alpha: float, confidence: float) -> Budget:
        return Budget(float(alpha), None)

    def split_calibration_rows(
        self, group_ids: IntArray, tags: StringArray, scene_keys: IntArray, budget: Budget, seed: int
    ) -> CalibrationSplit:
        unlabeled_mask = tags != "known"
        if (
            unlabeled_mask.sum() < _MIN_UNLABELED_BOX_COUNT
            or KnnEnsembleScorer.count_folds(group_ids[unlabeled_mask], seed) < 3
        ):
            scene_count, unit = count_scenes(scene_keys)
            raise InsufficientDataError(
                f"A {LABEL_FREE} filter needs {_MIN_UNLABELED_BOX_COUNT} unknown boxes on about 10 {unit}s; got "
                f"{format_count(unlabeled_mask.sum(), 'unknown box')} on "
                f"{format_count(scene_count, f'calibration {unit}')}.",
                hint=f"Add {unit}s.",
            )
        return unlabeled_mask, unlabeled_mask, unlabeled_mask

    def fit(
        self, features: BoxFeatures, tags: StringArray, scene_keys: IntArray, budget: Budget, seed: int = 0
    ) -> tuple[Scorer, Calibration]:
        scorer, calibration = super().fit(features, tags, scene_keys, budget, seed)
        return scorer, replace(calibration, is_label_free=True)

    def fit_scorer(
        self, features: BoxFeatures, positive_mask: BoolArray, negative_mask: BoolArray, seed: int
    ) -> Scorer:
        if features.features.shape[1] == len(GEOMETRY_FEATURE_NAMES):
            raise InvalidArgumentError(
                f"A {LABEL_FREE} filter needs appearance features, which this critic does not compute.",
                hint="Use a `critic` that encodes whole images, such as the default.",
            )
        prior_objectness = compute_prior_objectness(features.features)
        is_pseudo_positive = prior_objectness > np.quantile(prior_objectness[positive_mask], _PSEUDO_POSITIVE_QUANTILE)
        return KnnEnsembleScorer.fit(
            features, positive_mask & is_pseudo_positive, negative_mask & ~is_pseudo_positive, seed
        )


def _get_class_masks(tags: StringArray, image_count: int) -> tuple[BoolArray, BoolArray]:
    """Return the masks of the positive and the negative boxes, or raise if there is no positive."""
    if not (tags == "pos").any():
        raise InsufficientDataError(
            f"No unknown box matches a novel object in the {format_count(image_count, 'calibration image')}, so no "
            "filter can be fitted.",
            hint="Check `known_classes`, or label novel objects. `evaluate_filter` can still report what the unknown "
            f"boxes are. {LABEL_FREE_HINT}",
        )
    return tags == "pos", tags == "neg"


def _require_scenes(is_sufficient: bool, content: str, scene_keys: IntArray) -> None:
    if not is_sufficient:
        scene_count, unit = count_scenes(scene_keys)
        raise InsufficientDataError(
            f"Too few of the {format_count(scene_count, f'calibration {unit}')} contain {content}.",
            hint=f"Label more {unit}s.",
        )


PRESETS = {
    "default": Preset(),
    "paper": Paper("siglip", uses_query=False, revision=2),
    LABEL_FREE: LabelFree(uses_query=False, revision=2),
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InvalidArgumentError(f"There is no preset named {name!r}.", hint=format_suggestion(name, PRESETS))
    return PRESETS[name]
