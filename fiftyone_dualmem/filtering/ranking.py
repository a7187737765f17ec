"""Supervised ranking of unknown boxes by how well each localizes a novel object."""

from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.features import apply_quantile_transform, compute_quantile_grid
from fiftyone_dualmem.core.special_functions import compute_gaussian_kernel

MAX_EXAMPLES = 20_000
# Weight of the filter's class-agnostic probability, when it is combined with the ranker's. The ranker alone
# learns to demote the classes that are absent from the labels.
CLASS_AGNOSTIC_WEIGHT = 0.5
_BATCH_SIZE = 4096  # rows


@dataclass(frozen=True)
class RankerConfig:
    # The target rises linearly from 0 at `min_target_iou` to 1 over `target_iou_range`.
    min_target_iou: float = 0.3
    target_iou_range: float = 0.4
    feature_weight: float = 0.8  # of the standardized features, relative to the unit-norm embedding
    landmark_count: int = 1200
    coarse_kernel_width: float = 0.8
    coarse_penalty: float = 0.5
    fine_kernel_width: float = 1.5
    fine_example_count: int = 4000  # the coarse model's top examples
    min_fine_value: float = 0.1  # coarse prediction above which the two models are averaged
    fine_weight: float = 0.6
    min_value: float = 1e-3


_CONFIG = RankerConfig()


def convert_iou_to_target(novel_iou: FloatArray) -> FloatArray:
    """Return the regression target: 0 for a box that misses every novel object, 1 for a well-localized box."""
    return ((novel_iou - _CONFIG.min_target_iou) / _CONFIG.target_iou_range).clip(0, 1)


@dataclass(frozen=True, eq=False)
class KernelRidgeModel:
    """A fitted kernel ridge regression: the targets' mean, plus a weighted sum of Gaussian kernels."""

    centers: FloatArray
    weights: FloatArray
    gamma: float
    mean: float

    def __call__(self, x: FloatArray) -> FloatArray:
        batches = (x[start : start + _BATCH_SIZE] for start in range(0, len(x), _BATCH_SIZE))
        predictions = [compute_gaussian_kernel(batch, self.centers, self.gamma) @ self.weights for batch in batches]
        return np.concatenate([np.empty(0), *predictions]) + self.mean

    @classmethod
    def fit(
        cls, x: FloatArray, y: FloatArray, width: float, landmarks: int | None = None, penalty: float = 1
    ) -> "KernelRidgeModel":
        """Fit exactly, or with a Nyström approximation on the first `landmarks` rows."""
        from sklearn.kernel_approximation import Nystroem  # imported here, because serving has no scikit-learn
        from sklearn.kernel_ridge import KernelRidge
        from sklearn.linear_model import Ridge

        gamma = width / max(2 * float(x.var(axis=0).sum()), 1e-6)
        mean = float(y.mean())
        if landmarks is None or len(x) <= landmarks:
            exact_model = KernelRidge(alpha=penalty, kernel="precomputed").fit(
                compute_gaussian_kernel(x, x, gamma), y - mean
            )
            return cls(x, exact_model.dual_coef_, gamma, mean)
        unique_landmarks = np.unique(
            x[:landmarks], axis=0
        )  # duplicates make the kernel singular, which float32 cannot whiten
        nystroem = Nystroem(gamma=gamma, n_components=len(unique_landmarks), random_state=0).fit(unique_landmarks)
        ridge = Ridge(alpha=penalty, fit_intercept=False, copy_X=False).fit(nystroem.transform(x), y - mean)
        # The whitening is folded into the weights, so prediction needs no extra matrix product.
        return cls(nystroem.components_, nystroem.normalization_.T @ ridge.coef_, gamma, mean)


def _build_design_matrix(features: BoxFeatures, grid: FloatArray) -> FloatArray:
    quantiles = apply_quantile_transform(features.features, grid)
    scale = np.float32(_CONFIG.feature_weight * (12 / quantiles.shape[1]) ** 0.5)  # a quantile has variance 1/12
    return np.hstack([normalize_rows(features.embeddings), quantiles * scale, normalize_rows(features.query)])


@dataclass(frozen=True, eq=False)
class CascadeRanker:
    """A coarse model for all boxes, and a narrow-kernel model that re-ranks the top ones."""

    grid: FloatArray  # feature quantiles
    coarse_model: KernelRidgeModel
    fine_model: KernelRidgeModel

    @classmethod
    def fit(cls, features: BoxFeatures, target: FloatArray) -> "CascadeRanker":
        grid = compute_quantile_grid(features.features)
        order = np.random.default_rng(0).permutation(len(features))
        x = _build_design_matrix(features[order], grid)
        y = target[order].astype(np.float32)
        coarse_model = KernelRidgeModel.fit(
            x, y, _CONFIG.coarse_kernel_width, _CONFIG.landmark_count, penalty=_CONFIG.coarse_penalty
        )
        top_rows = np.argsort(-coarse_model(x), kind="stable")[: _CONFIG.fine_example_count]
        return cls(grid, coarse_model, KernelRidgeModel.fit(x[top_rows], y[top_rows], _CONFIG.fine_kernel_width))

    def __call__(self, features: BoxFeatures) -> FloatArray:
        x = _build_design_matrix(features, self.grid)
        values = self.coarse_model(x)
        top_rows = np.flatnonzero(values > _CONFIG.min_fine_value)
        fine_values = self.fine_model(x[top_rows])
        values[top_rows] = (1 - _CONFIG.fine_weight) * values[top_rows] + _CONFIG.fine_weight * fine_values
        return values.clip(_CONFIG.min_value, 1)
