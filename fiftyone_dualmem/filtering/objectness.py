"""The class-agnostic head: kernel logistic regression from a box's features to its logit of being a novel object."""

from dataclasses import dataclass

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.features import GEOMETRY_FEATURE_NAMES, apply_quantile_transform, compute_quantile_grid
from fiftyone_dualmem.core.special_functions import compute_gaussian_kernel, expit


@dataclass(frozen=True)
class ObjectnessConfig:
    landmark_count: int = 600
    kernel_width: float = 0.6  # the kernel between two typical boxes is exp(-kernel_width)
    appearance_weight: float = 2  # of an appearance feature, relative to a geometry feature
    l2_penalty: float = 0.3


_CONFIG = ObjectnessConfig()
_BATCH_SIZE = 512  # rows; a batch's kernel matrix fits in the CPU cache


@dataclass(frozen=True, eq=False)
class ObjectnessHead:
    grid: FloatArray  # feature quantiles
    landmarks: FloatArray  # quantile-transformed features of a sample of the training boxes
    weights: FloatArray  # for the landmarks, followed by those for the detector's query embedding, if any
    bias: float
    noisy_negative_threshold: float  # median logit of the positives; a negative above it may be an unlabeled object

    def __call__(self, features: BoxFeatures) -> FloatArray:
        quantiles = apply_quantile_transform(features.features, self.grid)
        kernel_weights, query_weights = np.split(self.weights, [len(self.landmarks)])
        batches = np.array_split(quantiles, len(quantiles) // _BATCH_SIZE + 1)
        kernel_logits = np.concatenate([_compute_kernel(batch, self.landmarks) @ kernel_weights for batch in batches])
        return kernel_logits + normalize_rows(features.query) @ query_weights + self.bias

    @classmethod
    def fit(
        cls, features: BoxFeatures, is_novel: BoolArray, rng: np.random.Generator
    ) -> tuple["ObjectnessHead", FloatArray]:
        """Fit twice, the second time without the negatives above `noisy_negative_threshold`.

        Return the head, and each box's optimism: the first-order influence of its own scene's labels on its logit.
        """
        from scipy.sparse import csr_array  # imported here, because serving does not install SciPy or scikit-learn
        from sklearn.linear_model import LogisticRegression

        grid = compute_quantile_grid(features.features)
        quantiles = apply_quantile_transform(features.features, grid)
        landmarks = quantiles[rng.permutation(len(quantiles))[: _CONFIG.landmark_count]]
        eigenvalues, eigenvectors = np.linalg.eigh(_compute_kernel(landmarks, landmarks).astype(np.float64))
        whitening = (eigenvectors / np.sqrt(eigenvalues.clip(1e-4))).astype(np.float32)  # Nyström feature map
        design_matrix = np.hstack([_compute_kernel(quantiles, landmarks) @ whitening, normalize_rows(features.query)])

        model = LogisticRegression(C=1 / _CONFIG.l2_penalty, max_iter=500, warm_start=True)
        logits = model.fit(design_matrix, is_novel).decision_function(design_matrix)
        clean_mask = is_novel | (logits <= np.median(logits[is_novel]))
        if clean_mask.sum() > is_novel.sum():
            logits = model.fit(design_matrix[clean_mask], is_novel[clean_mask]).decision_function(design_matrix)
        kernel_weights, query_weights = np.split(model.coef_[0].astype(np.float64), [len(landmarks)])
        weights = np.concatenate([whitening @ kernel_weights, query_weights])
        head = cls(grid, landmarks, weights, float(model.intercept_[0]), float(np.median(logits[is_novel])))

        probabilities = expit(logits)
        group_indices = np.unique(features.group_ids, return_inverse=True)[1]
        hessian = (
            design_matrix.T * (clean_mask * probabilities * (1 - probabilities))
        ) @ design_matrix + _CONFIG.l2_penalty * np.eye(design_matrix.shape[1])
        group_gradients = (
            csr_array((clean_mask * (is_novel - probabilities), (group_indices, np.arange(len(group_indices)))))
            @ design_matrix
        )
        return head, (design_matrix * np.linalg.solve(hessian, group_gradients.T).T[group_indices]).sum(axis=1)


def _compute_kernel(a: FloatArray, b: FloatArray) -> FloatArray:
    weights = np.where(np.arange(a.shape[1]) < len(GEOMETRY_FEATURE_NAMES), 1, _CONFIG.appearance_weight).astype(
        np.float32
    )
    # A quantile has variance 1/12, so the expected squared difference between two boxes is 1/6.
    gamma = float(_CONFIG.kernel_width * 6 / weights.sum())
    scale = np.sqrt(weights, dtype=np.float64)  # whitening would amplify float32 rounding errors
    return compute_gaussian_kernel(a * scale, b * scale, gamma).astype(np.result_type(a, b))
