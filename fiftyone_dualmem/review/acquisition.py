"""Batch acquisition: upper-confidence-bound scores, with penalties for duplicate and for similar boxes."""

from dataclasses import dataclass

import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.linear_model import Ridge

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, group_indices_by_key
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.geometry import compute_iou, find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.discovery.candidates import Candidates
from fiftyone_dualmem.review.gaussian_process import (
    GaussianProcessClassifier,
    compute_similarity_kernel,
    convert_logits_to_probability,
)


@dataclass(frozen=True)
class AcquisitionConfig:
    """Tuned constants. Weights, bonuses and penalties are in logits."""

    min_shortlist_size: int = 1500
    shortlist_factor: int = 8  # shortlisted candidates per queued box
    exploration_weight: float = 0.5  # per posterior standard deviation
    diversity_weight: float = 0.7  # per unit of log(1 + similarity to the selected and accepted boxes)
    # Number of accepted boxes that halves `diversity_weight`. Diversity finds classes early, and costs recall later.
    diversity_half_life: int = 100
    rare_class_weight: float = 4  # for a candidate that is identical to the only accepted box of its class
    replacement_bonus: float = 2  # for a candidate on an object whose only box was judged a bad box
    min_replacement_iou: float = 0.2
    duplicate_penalty: float = 4  # rises linearly from `min_duplicate_iou`, over `duplicate_iou_range`
    min_duplicate_iou: float = 0.1
    duplicate_iou_range: float = 0.3
    max_prototype_count: int = 16
    prototype_weight: float = 20  # per unit of cosine similarity


CONFIG = AcquisitionConfig()


@dataclass(frozen=True, eq=False)
class Selection:
    rows: IntArray  # best first
    probabilities: FloatArray
    embeddings: FloatArray


def select_batch(
    boxes: Boxes,
    candidates: Candidates,
    classifier: GaussianProcessClassifier,
    confirmed_objects: Boxes,
    accepted_embeddings: FloatArray,
    size: int,
) -> Selection:
    """Select up to `size` diverse candidates. `accepted_embeddings` are those of the novel `confirmed_objects`."""
    logits = _predict_logits(boxes, candidates, classifier, confirmed_objects)
    shortlist_size = max(CONFIG.min_shortlist_size, CONFIG.shortlist_factor * size)
    shortlist_rows = np.argsort(-logits, kind="stable")[:shortlist_size]
    shortlist = candidates[shortlist_rows]
    acquisition_scores = (
        logits[shortlist_rows]
        + CONFIG.exploration_weight * classifier.predict_std(shortlist)
        + CONFIG.rare_class_weight * _compute_rare_class_similarity(shortlist.embeddings, accepted_embeddings)
    )
    half_life = CONFIG.diversity_half_life
    prior_example_count = half_life if classifier.kernel_scale < 1 else 0  # labels have already revealed the classes
    diversity_weight = (
        CONFIG.diversity_weight * half_life / (half_life + prior_example_count + len(accepted_embeddings))
    )
    order = _select_diverse_rows(
        boxes[shortlist_rows], acquisition_scores, shortlist.embeddings, accepted_embeddings, diversity_weight, size
    )
    rows = shortlist_rows[order]
    return Selection(rows, convert_logits_to_probability(logits[rows]), shortlist.embeddings[order])


def select_above_threshold(
    boxes: Boxes,
    candidates: Candidates,
    classifier: GaussianProcessClassifier,
    confirmed_objects: Boxes,
    min_probability: float,
) -> Selection:
    """Select every box whose probability is at least `min_probability` after soft non-maximum suppression."""
    logits = _predict_logits(boxes, candidates, classifier, confirmed_objects)
    likely_rows = np.flatnonzero(convert_logits_to_probability(logits) >= min_probability)
    selected_rows = []
    for _, members in group_indices_by_key(boxes.image_index[likely_rows]):
        rows = likely_rows[members]
        while len(rows):
            best_row = rows[logits[rows].argmax()]
            selected_rows.append(best_row)
            iou = compute_iou(boxes.xyxy[rows], boxes.xyxy[best_row])
            rows = rows[(iou < MATCH_IOU) & (rows != best_row)]
            logits[rows] -= _compute_duplicate_penalty(compute_iou(boxes.xyxy[rows], boxes.xyxy[best_row]))
            rows = rows[convert_logits_to_probability(logits[rows]) >= min_probability]
    order = np.array(selected_rows, dtype=np.int64)[np.argsort(-logits[selected_rows], kind="stable")]
    return Selection(order, convert_logits_to_probability(logits[order]), candidates.embeddings[order])


def _predict_logits(
    boxes: Boxes, candidates: Candidates, classifier: GaussianProcessClassifier, confirmed_objects: Boxes
) -> FloatArray:
    """Return logits that are lowered on confirmed objects, and raised on those with the attribute `lacks_box`."""
    localized = confirmed_objects[~confirmed_objects.get_flag("lacks_box")]
    unlocalized = confirmed_objects[confirmed_objects.get_flag("lacks_box")]
    localized_iou = find_best_overlap(boxes.xyxy, boxes.image_index, localized.xyxy, localized.image_index)[0]
    unlocalized_iou = find_best_overlap(boxes.xyxy, boxes.image_index, unlocalized.xyxy, unlocalized.image_index)[0]
    bonus = CONFIG.replacement_bonus * (unlocalized_iou > CONFIG.min_replacement_iou)
    return classifier.predict_logits(candidates) - _compute_duplicate_penalty(localized_iou) + bonus


def _compute_rare_class_similarity(embeddings: FloatArray, accepted_embeddings: FloatArray) -> FloatArray:
    """Return the largest similarity to an accepted box, divided by that box's squared density. (n, d) -> (n,)."""
    inverse_densities = compute_similarity_kernel(accepted_embeddings, accepted_embeddings).sum(axis=1) ** -2
    return (compute_similarity_kernel(embeddings, accepted_embeddings) * inverse_densities).max(axis=1, initial=0)


def _compute_duplicate_penalty(iou: FloatArray) -> FloatArray:
    """Return the logit penalty for each IoU with an object that already has a box."""
    return CONFIG.duplicate_penalty * ((iou - CONFIG.min_duplicate_iou) / CONFIG.duplicate_iou_range).clip(0, 1)


def _select_diverse_rows(
    boxes: Boxes,
    acquisition_scores: FloatArray,
    embeddings: FloatArray,
    accepted_embeddings: FloatArray,
    diversity_weight: float,
    size: int,
) -> IntArray:
    """Select rows greedily, with a penalty for similarity to the selected rows and to the accepted boxes."""
    remaining_scores = acquisition_scores.astype(np.float64)
    similarity_sums = compute_similarity_kernel(embeddings, accepted_embeddings).sum(axis=1)
    order: list[int] = []
    while len(order) < size and np.isfinite(remaining_scores).any():
        best_row = int(np.argmax(remaining_scores - diversity_weight * np.log1p(similarity_sums)))
        order.append(best_row)
        same_image_rows = np.flatnonzero(boxes.image_index == boxes.image_index[best_row])
        iou = compute_iou(boxes.xyxy[same_image_rows], boxes.xyxy[best_row])
        remaining_scores[same_image_rows] -= np.where(iou < MATCH_IOU, _compute_duplicate_penalty(iou), np.inf)
        remaining_scores[best_row] = -np.inf
        similarity_sums += compute_similarity_kernel(embeddings, embeddings[best_row, None])[:, 0]
    return np.array(order, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class LinearSurrogate:
    """Linear approximations of the classifier, for millions of boxes: one global, and one per accepted prototype."""

    embedding_weights: FloatArray  # (d, 1 + prototypes)
    feature_weights: FloatArray  # (features,), shared by all columns

    @classmethod
    def fit(
        cls, classifier: GaussianProcessClassifier, training_candidates: Candidates, accepted_embeddings: FloatArray
    ) -> "LinearSurrogate":
        residuals = classifier.predict_logits(training_candidates) - training_candidates.prior_logits
        weights = (
            Ridge()
            .fit(np.hstack([training_candidates.embeddings, training_candidates.features]), residuals)
            .coef_.astype(np.float32)
        )
        embedding_weights, feature_weights = np.split(weights, [training_candidates.embeddings.shape[1]])
        prototypes = accepted_embeddings
        if len(accepted_embeddings) > CONFIG.max_prototype_count:
            prototypes = (
                MiniBatchKMeans(CONFIG.max_prototype_count, random_state=0, n_init=1)
                .fit(accepted_embeddings)
                .cluster_centers_
            )
        return cls(np.column_stack([embedding_weights, CONFIG.prototype_weight * prototypes.T]), feature_weights)

    def __call__(self, candidates: Candidates) -> FloatArray:
        """Return scores of shape (n, 1 + prototypes). Scores of different columns are not comparable."""
        return (
            candidates.embeddings @ self.embedding_weights
            + (candidates.prior_logits + candidates.features @ self.feature_weights)[:, None]
        )
