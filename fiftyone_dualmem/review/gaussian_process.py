"""Gaussian process classifier that updates each candidate's prior logit from the reviewed boxes.

The kernel is the sum of three terms. An RBF kernel on embeddings correlates boxes of similar appearance. A linear
kernel on features models localization quality for all classes. The product of RBF kernels on both models
class-specific localization, such as a typical size.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.special import expit

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, StringArray, group_indices_by_key
from fiftyone_dualmem.discovery.candidates import Candidates

MAX_VERDICTS = 2000  # largest training set; a larger one is subsampled with a fixed seed
MIN_CLASS_SIMILARITY = 0.4  # lowest `compute_class_similarity` at which a class is suggested
_BATCH_SIZE = 4096


@dataclass(frozen=True)
class GaussianProcessConfig:
    """Tuned constants. Variances are prior variances of the logit."""

    embedding_gamma: float = 3
    feature_gamma: float = 0.5
    embedding_variance: float = 4
    feature_variance: float = 4
    product_variance: float = 10
    newton_step_count: int = 7
    min_likelihood_precision: float = 0.02
    logit_scale: float = 0.85  # the logits of selected boxes were equally overconfident on all tested domains
    similarity_gamma: float = 5
    class_neighbor_count: int = 3


CONFIG = GaussianProcessConfig()


def _compute_kernel(first: Candidates, second: Candidates) -> FloatArray:
    embedding_kernel = np.exp(CONFIG.embedding_gamma * (first.embeddings @ second.embeddings.T - 1))
    linear_kernel = first.features @ second.features.T / np.float32(first.features.shape[1])
    negative_distances = linear_kernel - (first.features**2).mean(axis=1)[:, None] / 2
    negative_distances -= (second.features**2).mean(axis=1) / 2
    variances = CONFIG.embedding_variance + CONFIG.product_variance * np.exp(CONFIG.feature_gamma * negative_distances)
    return embedding_kernel * variances + CONFIG.feature_variance * linear_kernel + 1


@dataclass(frozen=True, eq=False)
class GaussianProcessClassifier:
    """The Laplace approximation of the posterior (Rasmussen and Williams, section 3.4)."""

    training_candidates: Candidates
    weights: FloatArray
    cholesky_factor: FloatArray  # lower, of the kernel matrix plus the likelihood's noise
    kernel_scale: float

    @classmethod
    def fit(cls, candidates: Candidates, is_novel: BoolArray, kernel_scale: float = 1) -> "GaussianProcessClassifier":
        """Fit by Newton's method. Use `kernel_scale` < 1 if the prior logits were trained on many labels."""
        kernel = np.float32(kernel_scale) * _compute_kernel(candidates, candidates)
        residuals = weights = np.zeros(len(candidates), dtype=np.float32)
        cholesky_factor = kernel
        for _ in range(CONFIG.newton_step_count if len(candidates) else 0):
            probabilities = expit(candidates.prior_logits + residuals)
            noise = (1 / np.maximum(probabilities * (1 - probabilities), CONFIG.min_likelihood_precision)).astype(
                np.float32
            )
            cholesky_factor = cho_factor(kernel + np.diag(noise), lower=True, check_finite=False)[0]
            weights = cho_solve(
                (cholesky_factor, True), (residuals + (is_novel - probabilities) * noise).astype(np.float32)
            )
            residuals = kernel @ weights
        return cls(candidates, weights, cholesky_factor, kernel_scale)

    def predict_logits(self, candidates: Candidates) -> FloatArray:
        batches = (candidates[start : start + _BATCH_SIZE] for start in range(0, len(candidates), _BATCH_SIZE))
        residuals = [_compute_kernel(batch, self.training_candidates) @ self.weights for batch in batches]
        return candidates.prior_logits + self.kernel_scale * np.concatenate([np.zeros(0), *residuals])

    def predict_std(self, candidates: Candidates) -> FloatArray:
        """Return the posterior standard deviation of each logit. (n,)."""
        linear_variance = CONFIG.feature_variance * (candidates.features**2).mean(axis=1)
        variance = self.kernel_scale * (CONFIG.embedding_variance + CONFIG.product_variance + linear_variance + 1)
        if len(self.training_candidates):
            covariances = np.float32(self.kernel_scale) * _compute_kernel(self.training_candidates, candidates)
            variance -= (solve_triangular(self.cholesky_factor, covariances, lower=True, check_finite=False) ** 2).sum(
                axis=0
            )
        return np.sqrt(variance.clip(0))


def convert_logits_to_probability(logits: FloatArray) -> FloatArray:
    """Return calibrated probabilities, by temperature scaling."""
    return expit(CONFIG.logit_scale * logits)


def compute_similarity_kernel(embeddings: FloatArray, other_embeddings: FloatArray) -> FloatArray:
    """Return an RBF kernel on unit embeddings: 1 if identical, near 0 for different classes. (n, m)."""
    return np.exp(CONFIG.similarity_gamma * (embeddings @ other_embeddings.T - 1))


def compute_class_similarity(
    embeddings: FloatArray, example_embeddings: FloatArray, example_classes: StringArray
) -> tuple[StringArray, FloatArray]:
    """Return the classes, and each embedding's mean cosine similarity to their nearest examples. (n, classes)."""
    classes, class_indices = np.unique(example_classes, return_inverse=True)
    cosines = embeddings @ example_embeddings.T
    similarities = np.zeros((len(embeddings), len(classes)), dtype=np.float32)
    for column, example_rows in group_indices_by_key(class_indices):
        similarities[:, column] = np.sort(cosines[:, example_rows], axis=1)[:, -CONFIG.class_neighbor_count :].mean(
            axis=1
        )
    return classes, similarities
