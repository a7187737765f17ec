"""Ranking of a detector's unknown boxes: a prior from the labels or the filter, updated by the review decisions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import expit, logit

from fiftyone_dualmem.core.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    StringArray,
    group_indices_by_key,
    indices_to_mask,
    iterate_chunks,
    normalize_rows,
    to_object_array,
)
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.features import apply_quantile_transform, compute_quantile_grid
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.hashing import sample_by_hash
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.discovery.candidates import Candidates
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.filtering.api.embedding import ensure_embeddings
from fiftyone_dualmem.filtering.api.scores import get_scorable_mask
from fiftyone_dualmem.filtering.object_selector import ObjectSelector
from fiftyone_dualmem.filtering.ranking import CLASS_AGNOSTIC_WEIGHT, MAX_EXAMPLES, CascadeRanker, convert_iou_to_target
from fiftyone_dualmem.models.encoders import ZERO_SHOT_CRITIC
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.acquisition import Selection, select_batch
from fiftyone_dualmem.review.api.state import select_confirmed_objects
from fiftyone_dualmem.review.gaussian_process import MAX_VERDICTS, GaussianProcessClassifier

_UNLABELED_FOLD = 2  # images with training examples are in the folds 0 and 1
_UNIT_VARIANCE_SCALE = np.float32(12**0.5)  # a uniform quantile has the variance 1/12


@dataclass(frozen=True)
class DetectionRankingConfig:
    min_shortlist_size: int = 20_000
    shortlist_factor: int = 8  # shortlisted boxes per queued box
    quantile_sample_size: int = 10_000
    min_prior_probability: float = 1e-3
    max_prior_probability: float = 0.99
    min_positive_count: int = 20  # labeled examples that are needed to train the prior
    supervised_kernel_scale: float = 0.1  # of the Gaussian process, if the prior was trained on labels
    known_iou_midpoint: float = 0.4  # of the sigmoid that lowers the prior of a box on a known detection
    known_iou_slope: float = 15


CONFIG = DetectionRankingConfig()


def fill_missing_rows(embeddings: FloatArray, has_embedding: BoolArray) -> FloatArray:
    """Return one row per element of `has_embedding`, with zeros where it is false."""
    filled = np.zeros((len(has_embedding), embeddings.shape[1]), dtype=np.float32)
    filled[has_embedding] = embeddings
    return filled


def embed_crops(context: RunContext, rows: IntArray, execution: ExecutionOptions) -> FloatArray:
    """Return the boxes' SigLIP embeddings, computed on demand, with zeros for an empty crop. (n,) -> (n, d)."""
    box_mask = indices_to_mask(len(context.boxes), rows)
    has_embedding = ensure_embeddings(context, ZERO_SHOT_CRITIC, box_mask, execution)[rows]
    return fill_missing_rows(context.embeddings.read_embeddings(ZERO_SHOT_CRITIC, rows[has_embedding]), has_embedding)


def _compute_box_features(context: RunContext, rows: IntArray) -> BoxFeatures:
    fitted_filter = context.require_filter()
    return context.compute_features(fitted_filter.critic, rows, query=bool(fitted_filter.query_dimensions))


def select_detections(
    context: RunContext, rows: IntArray, scores: FloatArray, size: int
) -> tuple[Selection, FloatArray, StringArray]:
    """Return the best `size` of `rows`, and the embeddings and classes of the accepted boxes."""
    boxes = context.boxes
    predict_prior, kernel_scale = _fit_prior(context, scores)
    grid = compute_quantile_grid(
        _compute_box_features(context, rows[:: len(rows) // CONFIG.quantile_sample_size + 1]).features
    )

    def build_candidates(query_rows: IntArray) -> Candidates:
        box_features = _compute_box_features(context, query_rows)
        embeddings = normalize_rows(
            np.hstack([normalize_rows(box_features.embeddings), normalize_rows(box_features.query)])
        )
        prior = predict_prior(query_rows, box_features).clip(CONFIG.min_prior_probability, CONFIG.max_prior_probability)
        quantiles = apply_quantile_transform(box_features.features, grid) * _UNIT_VARIANCE_SCALE
        return Candidates(embeddings, quantiles, logit(prior).astype(np.float32))

    is_training_example = get_verdict_mask(boxes.attrs["verdict"], "trains_ranker") & ~boxes.get_flag("model")
    training_rows = context.predictions.sample_rows(is_training_example & ~np.isnan(scores), MAX_VERDICTS)
    training_candidates = build_candidates(training_rows) if len(training_rows) else build_candidates(rows[:1])[:0]
    is_novel = get_verdict_mask(boxes.attrs["verdict"][training_rows], "is_novel")
    classifier = GaussianProcessClassifier.fit(training_candidates, is_novel, kernel_scale)
    if len(rows) > (shortlist_size := max(CONFIG.min_shortlist_size, CONFIG.shortlist_factor * size)):
        logits = np.concatenate([classifier.predict_logits(build_candidates(chunk)) for chunk in iterate_chunks(rows)])
        rows = np.sort(rows[np.argsort(-logits, kind="stable")[:shortlist_size]])
    confirmed_objects = select_confirmed_objects(context.predictions.reviewed)
    accepted_embeddings = training_candidates.embeddings[is_novel]
    batch = select_batch(boxes[rows], build_candidates(rows), classifier, confirmed_objects, accepted_embeddings, size)
    classes = to_object_array(name or "" for name in boxes.attrs["class"][training_rows[is_novel]])
    return replace(batch, rows=rows[batch.rows]), accepted_embeddings, classes


def _fit_prior(context: RunContext, scores: FloatArray) -> tuple[Callable[[IntArray, BoxFeatures], FloatArray], float]:
    """Return a function for the prior probabilities of rows, and the Gaussian process's kernel scale."""
    predictions = context.predictions
    boxes = predictions.context.boxes
    known_boxes = boxes[predictions.context.known]
    novel_boxes = context.truth.boxes[context.truth.novel]
    example_rows = predictions.sample_rows(
        get_scorable_mask(context) & context.complete[boxes.image_index], MAX_EXAMPLES
    )
    target = convert_iou_to_target(
        find_best_overlap(
            boxes.xyxy[example_rows], boxes.image_index[example_rows], novel_boxes.xyxy, novel_boxes.image_index
        )[0]
    )
    has_labels = np.count_nonzero(target > 0.5) >= CONFIG.min_positive_count
    # Two-fold cross-fitting: an image with training examples is scored by the model of the other fold.
    image_folds = sample_by_hash(context.scope.keys, 0.5, 0, "ranker")
    box_folds = np.where(boxes.count_per_image(example_rows) > 0, image_folds, _UNLABELED_FOLD)[boxes.image_index]

    @cache
    def fit_ranker(held_out_fold: int) -> CascadeRanker | None:
        training_mask = box_folds[example_rows] != held_out_fold
        if not has_labels or training_mask.sum() < 2:
            return None
        return CascadeRanker.fit(_compute_box_features(context, example_rows[training_mask]), target[training_mask])

    def predict_class_agnostic(query_rows: IntArray) -> FloatArray:
        if selector := context.require_filter().object_selector:
            return predict_localization(selector)[query_rows]
        known_iou = find_best_overlap(
            boxes.xyxy[query_rows], boxes.image_index[query_rows], known_boxes.xyxy, known_boxes.image_index
        )[0]
        return expit(-scores[query_rows]) * expit((CONFIG.known_iou_midpoint - known_iou) * CONFIG.known_iou_slope)

    @cache
    def predict_localization(selector: ObjectSelector) -> FloatArray:
        return selector.predict_localization_quality(predictions.context, scores)

    def predict_prior(query_rows: IntArray, box_features: BoxFeatures) -> FloatArray:
        probabilities = predict_class_agnostic(query_rows) + CONFIG.min_prior_probability
        for held_out_fold, fold_rows in group_indices_by_key(box_folds[query_rows]):
            if fold_ranker := fit_ranker(held_out_fold):
                probabilities[fold_rows] = CLASS_AGNOSTIC_WEIGHT * probabilities[fold_rows] + (
                    1 - CLASS_AGNOSTIC_WEIGHT
                ) * fold_ranker(box_features[fold_rows])
        return probabilities

    return predict_prior, CONFIG.supervised_kernel_scale if has_labels else 1
