"""The default scorer: a box's class-agnostic objectness, smoothed over its nearest neighbors.

    objectness(p) = (head(p) + sum_i w_i head(m_i)) / 2
    w_i           = softmax(cos(p, m_i) / T), over the k nearest entries of both memories
    score(p)      = likelihood_ratio_weight * log(w- / w+) - objectness(p) - offset[size]

A neighbor contributes its objectness logit instead of its label, so instances of an unlabeled class still support
each other. The paper's likelihood ratio uses the labels, and gets weight only where objectness alone separates poorly.
"""

from dataclasses import dataclass, replace

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.boxes import SIZE_CLASSES
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.core.special_functions import softmax
from fiftyone_dualmem.core.threads import map_parallel
from fiftyone_dualmem.filtering.memory import DualMemory, Neighbors
from fiftyone_dualmem.filtering.objectness import ObjectnessHead


@dataclass(frozen=True)
class KnnEnsembleConfig:
    fold_count: int = 5
    temperature: float = 0.1
    # A size class's offset is this fraction of the gap between its novel boxes' score quantile and the overall one.
    # The per-size thresholds correct the remainder.
    size_offset_weight: float = 0.3
    size_offset_quantile: float = 0.85
    size_offset_prior_count: int = 10  # shrinks the offset of a size class with few boxes
    # Fractions of the background that objectness alone removes at `probe_recall`, at which
    # `likelihood_ratio_weight` is 1 and 0.
    removal_range: tuple[float, float] = (0.45, 0.62)
    probe_recall: float = 0.9
    probe_box_count: int = 1500  # for each of the positive and the negative class
    max_exact_size: int = 4_000_000  # embedding values; larger memories are searched after a projection
    projection_dimensions: int = 64


_CONFIG = KnnEnsembleConfig()


@dataclass(frozen=True, eq=False)
class FoldModel:
    """The objectness head and score corrections, fitted without one fold of the scenes."""

    head: ObjectnessHead
    example_logits: FloatArray  # the head's logit for each training example
    likelihood_ratio_weight: float
    offsets: FloatArray  # by size class

    def score(self, features: BoxFeatures, neighbors: Neighbors) -> FloatArray:
        positive_cosines, positive_rows = neighbors["pos"]
        negative_cosines, negative_rows = neighbors["neg"]
        cosines = np.hstack([positive_cosines, negative_cosines])
        rows = np.hstack([positive_rows, negative_rows])
        is_nearest = cosines >= np.median(cosines, axis=1, keepdims=True)  # k of the two memories' 2k neighbors
        masked_cosines = np.where(is_nearest, np.maximum(cosines, -2), -2).astype(np.float64)
        weights = softmax(masked_cosines / _CONFIG.temperature, axis=1)
        neighbor_logits = self.example_logits[rows.astype(np.int64)]
        objectness = (self.head(features) + (weights * neighbor_logits).sum(axis=1)) / 2
        # A negative with high objectness is often an unlabeled object, so it does not count as a negative.
        is_clean = neighbor_logits <= self.head.noisy_negative_threshold
        is_negative = (np.arange(rows.shape[1]) >= positive_rows.shape[1]) & is_clean
        negative_weight = (weights * is_negative).sum(axis=1)
        log_likelihood_ratio = np.log((negative_weight + 0.01) / (1.01 - negative_weight))  # additive smoothing
        return self.likelihood_ratio_weight * log_likelihood_ratio - objectness - self.offsets[features.size]

    @classmethod
    def fit(
        cls, features: BoxFeatures, positive_mask: BoolArray, negative_mask: BoolArray, rng: np.random.Generator
    ) -> "FoldModel":
        training_rows = rng.permutation(np.flatnonzero(positive_mask | negative_mask))
        optimism = np.zeros(len(features))  # in-sample bias of the head's logits
        head, optimism[training_rows] = ObjectnessHead.fit(features[training_rows], positive_mask[training_rows], rng)
        logits = head(features)
        model = cls(head, logits.astype(np.float32), 0.0, np.zeros(len(SIZE_CLASSES)))

        clean_negative_mask = negative_mask & (logits <= head.noisy_negative_threshold)
        probe_masks = (positive_mask, clean_negative_mask)
        rows = np.concatenate(
            [rng.permutation(np.flatnonzero(mask))[: _CONFIG.probe_box_count] for mask in probe_masks]
        )
        probe_features = features[rows]
        is_novel = positive_mask[rows]
        neighbors = DualMemory.fit(features, positive_mask, negative_mask).find_neighbors(probe_features)
        scores = model.score(probe_features, neighbors) + optimism[rows] / 2
        removal_rate = 0.0
        if clean_negative_mask.any():
            removal_rate = np.mean(scores[~is_novel] > np.quantile(scores[is_novel], _CONFIG.probe_recall))
        model = replace(model, likelihood_ratio_weight=float(np.interp(removal_rate, _CONFIG.removal_range, (1, 0))))

        scores = (model.score(probe_features, neighbors) + optimism[rows] / 2)[is_novel]
        size_classes = probe_features.size[is_novel]
        quantile = _CONFIG.size_offset_quantile
        for size_class in np.unique(size_classes):
            class_scores = scores[size_classes == size_class]
            gap = np.quantile(class_scores, quantile) - np.quantile(scores, quantile)
            count = len(class_scores)
            model.offsets[size_class] = (
                _CONFIG.size_offset_weight * gap * count / (count + _CONFIG.size_offset_prior_count)
            )
        return model


@dataclass(frozen=True, eq=False)
class KnnEnsembleScorer:
    """A cross-fitted ensemble: a calibration scene gets its out-of-fold score, any other image the members' mean."""

    memory: DualMemory
    members: tuple[FoldModel, ...]
    training_group_ids: IntArray  # the keys of the calibration scenes
    seed: int
    axes: FloatArray | None = None  # (d, projection_dimensions) principal axes, for a large memory

    @classmethod
    def fit(
        cls, features: BoxFeatures, positive_mask: BoolArray, negative_mask: BoolArray, seed: int
    ) -> "KnnEnsembleScorer":
        axes = _compute_principal_axes(features.embeddings[positive_mask | negative_mask])
        features = _project_embeddings(features, axes)
        folds = _assign_folds(features.group_ids, seed)

        def fit_fold(fold: int) -> FoldModel:
            is_training = folds != fold
            rng = np.random.default_rng([seed, fold])
            return FoldModel.fit(features, positive_mask & is_training, negative_mask & is_training, rng)

        members = tuple(map_parallel(fit_fold, range(_CONFIG.fold_count)))
        memory = DualMemory.fit(features, positive_mask, negative_mask)
        return cls(memory, members, np.unique(features.group_ids), seed, axes)

    @staticmethod
    def count_folds(group_ids: IntArray, seed: int) -> int:
        """Return how many folds contain one of `group_ids`. Fitting needs 2 for the positives and for the negatives."""
        return len(np.unique(_assign_folds(group_ids, seed)))

    def find_neighbors(self, features: BoxFeatures) -> Neighbors:
        return self.memory.find_neighbors(_project_embeddings(features, self.axes))

    def score(self, features: BoxFeatures) -> FloatArray:
        neighbors = self.find_neighbors(features)
        scores = np.zeros(len(features))
        is_training = np.isin(features.group_ids, self.training_group_ids)
        folds = np.where(is_training, _assign_folds(features.group_ids, self.seed), -1)
        for fold, member in enumerate(self.members):
            mask = (folds == fold) | (folds < 0)
            if mask.any():
                member_neighbors = {name: (cosines[mask], rows[mask]) for name, (cosines, rows) in neighbors.items()}
                member_counts = np.where(folds[mask] < 0, len(self.members), 1)
                scores[mask] += member.score(features[mask], member_neighbors) / member_counts
        return scores


def _compute_principal_axes(embeddings: FloatArray) -> FloatArray | None:
    """Return the uncentered principal axes, or None if the embeddings are small enough for an exact search."""
    if embeddings.size <= _CONFIG.max_exact_size or embeddings.shape[1] <= _CONFIG.projection_dimensions:
        return None
    normalized = normalize_rows(embeddings)
    return np.linalg.eigh(normalized.T @ normalized)[1][:, -_CONFIG.projection_dimensions :].copy()


def _project_embeddings(features: BoxFeatures, axes: FloatArray | None) -> BoxFeatures:
    if axes is None:
        return features
    return replace(features, embeddings=normalize_rows(features.embeddings.astype(np.float32) @ axes))


def _assign_folds(group_ids: IntArray, seed: int) -> IntArray:
    return hash_rows(hash_values(int(seed), "fold"), group_ids) % _CONFIG.fold_count
