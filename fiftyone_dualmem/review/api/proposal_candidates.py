"""Ranks the proposal pool with a classifier that is trained on review decisions, labels and drawn boxes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, StringArray, rank_within_groups
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.geometry import compute_area, compute_intersection, find_best_overlap
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.verdicts import Verdict, get_verdict_mask
from fiftyone_dualmem.discovery.api.pool import ProposalPool, read_pool
from fiftyone_dualmem.discovery.owl_proposer import embed_phrases
from fiftyone_dualmem.discovery.proposals import unpack_embeddings
from fiftyone_dualmem.filtering.api.class_names import get_reviewed_classes, list_dataset_classes
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.acquisition import LinearSurrogate, select_above_threshold, select_batch
from fiftyone_dualmem.review.api.state import (
    EmptyQueueError,
    QueueCandidates,
    get_finished_mask,
    select_confirmed_objects,
)
from fiftyone_dualmem.review.gaussian_process import MAX_VERDICTS, GaussianProcessClassifier, compute_class_similarity
from fiftyone_dualmem.review.grouping import DATASET_CLASS_LOGIT_BONUS
from fiftyone_dualmem.storage import promoted
from fiftyone_dualmem.storage.boxes import read_boxes

_MIN_SHORTLIST_SIZE = 6000
_SHORTLIST_FACTOR = 30  # shortlisted proposals for each queued box
_RARE_CLASS_EXAMPLE_COUNT = 20  # of each class are trained on, even if there are more than MAX_VERDICTS examples
_LABELED_CLASS_PENALTY = 50  # logit against a known class's name on a labeled image, whose objects are not queued
_REVIEWED_BOX_IOU = 0.8  # a proposal that overlaps a rejected box less than this may still fit the object


@dataclass(frozen=True, eq=False)
class ProposalRanker:
    """A proposal pool with its trained classifier."""

    pool: ProposalPool
    labeled_examples: Boxes  # review decisions, labels and drawn boxes, with `verdict`, and the class as its label
    classifier: GaussianProcessClassifier
    accepted_embeddings: FloatArray  # of the novel objects
    classes: StringArray  # and their names, or ""

    @classmethod
    def from_run_context(cls, context: RunContext, execution: ExecutionOptions) -> "ProposalRanker":
        pool = read_pool(context, execution)
        examples = _read_labeled_examples(context)
        training_examples = examples[
            get_verdict_mask(examples.attrs["verdict"], "trains_ranker") & ~examples.get_flag("model")
        ]
        return cls(pool, examples, *_fit_classifier(pool, training_examples))

    @cached_property
    def confirmed_objects(self) -> Boxes:
        return select_confirmed_objects(self.labeled_examples)

    def find_pending_rows(self, images: BoolArray, max_count: int) -> IntArray:
        """Return the most probable proposals on these images that match no label and no reviewed box."""
        pool = self.pool
        pending_mask = images[pool.image_index] & ~pool.is_labeled
        rows = _select_shortlist(
            pool, pending_mask, self.classifier, self.accepted_embeddings, max_count + 4 * len(self.labeled_examples)
        )
        boxes = pool.get_boxes(rows)
        boxed_objects = self.confirmed_objects[~self.confirmed_objects.get_flag("lacks_box")]
        is_new = (
            find_best_overlap(boxes.xyxy, boxes.image_index, boxed_objects.xyxy, boxed_objects.image_index)[0]
            < MATCH_IOU
        )
        is_new &= (
            find_best_overlap(
                boxes.xyxy, boxes.image_index, self.labeled_examples.xyxy, self.labeled_examples.image_index
            )[0]
            < _REVIEWED_BOX_IOU
        )
        return rows[is_new]

    def select_likely_objects(self, rows: IntArray, min_probability: float) -> tuple[Boxes, StringArray, FloatArray]:
        """Return one box for each probable object, best first; the classes; and each box's similarity to each class."""
        selection = select_above_threshold(
            self.pool.get_boxes(rows),
            self.pool.get_candidates(rows),
            self.classifier,
            self.confirmed_objects,
            min_probability,
        )
        has_class = self.classes != ""
        classes, similarities = compute_class_similarity(
            selection.embeddings, self.accepted_embeddings[has_class], self.classes[has_class]
        )
        return (
            self.pool.get_boxes(rows[selection.rows]).with_attrs(chance=selection.probabilities),
            classes,
            similarities,
        )


def _read_labeled_examples(context: RunContext) -> Boxes:
    """Return the review decisions, the labels of novel classes, and the boxes drawn into a promoted field."""
    reviewed = context.predictions.reviewed
    classes = get_reviewed_classes(context)
    attrs = {"verdict": reviewed.attrs["verdict"], "model": reviewed.get_flag("model")}
    parts = [replace(reviewed, label=classes, attrs=attrs)]
    truth = context.truth
    parts.append(
        truth.boxes[truth.novel & ~truth.boxes.get_flag("iscrowd")].with_constant_attrs(
            verdict=Verdict.NOVEL.value, model=False
        )
    )
    for field in promoted.list_promoted_fields(context.dataset):
        labels, _ = read_boxes(context.scope, field, {"origin": "origin"})
        is_drawn = ~labels.get_flag("origin") & ~is_in_classes(labels.label, context.run.known_classes)
        parts.append(labels[is_drawn].with_constant_attrs(verdict=Verdict.NOVEL.value, model=False))
    return Boxes.concatenate_parts(parts)


def select_from_pool(
    context: RunContext, image_mask: BoolArray, size: int, vocabulary: StringArray, execution: ExecutionOptions
) -> QueueCandidates:
    """Select `size` proposals from the images of `image_mask`."""
    ranker = ProposalRanker.from_run_context(context, execution)
    pool = ranker.pool
    rows = ranker.find_pending_rows(
        image_mask & ~get_finished_mask(context), max(_MIN_SHORTLIST_SIZE, _SHORTLIST_FACTOR * size)
    )
    if not len(rows):
        raise EmptyQueueError(
            "No proposal is left to queue: each is outside the view, on a finished image, or on a box that has a "
            "label or a review decision.",
            hint="After adding images, run `discover` again.",
        )
    selection = select_batch(
        pool.get_boxes(rows),
        pool.get_candidates(rows),
        ranker.classifier,
        ranker.confirmed_objects,
        ranker.accepted_embeddings,
        size,
    )
    rows = rows[selection.rows]
    name_probabilities = None
    if len(vocabulary):
        logits = pool.quantizer.compute_name_logits(pool.packed[rows], embed_phrases(list(vocabulary)))
        has_labels = context.labels.labeled[pool.image_index[rows]]
        is_covered = is_in_classes(vocabulary, context.run.known_classes) & is_in_classes(
            vocabulary, context.labels.labeled_classes
        )
        logits -= _LABELED_CLASS_PENALTY * np.outer(has_labels, is_covered)
        name_probabilities = softmax(
            logits + DATASET_CLASS_LOGIT_BONUS * is_in_classes(vocabulary, list_dataset_classes(context)), axis=1
        )
    return QueueCandidates(
        pool.get_boxes(rows), selection, name_probabilities, ranker.accepted_embeddings, ranker.classes
    )


def _fit_classifier(pool: ProposalPool, examples: Boxes) -> tuple[GaussianProcessClassifier, FloatArray, StringArray]:
    """Return the classifier, and the embeddings and classes of the novel objects."""
    rows = pool.find_nearest_rows(examples)
    example_indices = np.flatnonzero(rows >= 0)
    is_novel = get_verdict_mask(examples.attrs["verdict"], "is_novel")
    class_indices = np.unique(np.where(is_novel, examples.label, " ")[example_indices], return_inverse=True)[1]
    random_keys = np.random.default_rng(0).random(len(example_indices))
    is_rare = rank_within_groups(class_indices, random_keys) < _RARE_CLASS_EXAMPLE_COUNT
    example_indices = example_indices[np.argsort(random_keys - is_rare)[:MAX_VERDICTS]]
    novel = example_indices[is_novel[example_indices]]
    parts = _find_part_rows(pool, examples[novel[: MAX_VERDICTS // 4]])
    classifier = GaussianProcessClassifier.fit(
        pool.get_candidates(np.append(rows[example_indices], parts)),
        np.append(is_novel[example_indices], np.zeros(len(parts), bool)),
    )
    return classifier, unpack_embeddings(pool.packed[rows[novel]]), examples.label[novel]


def _find_part_rows(pool: ProposalPool, objects: Boxes) -> IntArray:
    """Return each object's most probable proposal on only a part of it: a negative that needs no review decision."""
    rows = pool.get_image_rows(objects.image_index)
    proposals = pool.get_boxes(rows)
    overlap, object_indices = find_best_overlap(
        proposals.xyxy, proposals.image_index, objects.xyxy, objects.image_index
    )
    contained_fractions = (
        compute_intersection(proposals.xyxy, objects.xyxy[object_indices]) / compute_area(proposals.xyxy).clip(1e-9)
        if len(objects)
        else overlap
    )
    is_part = (overlap > 0.05) & (overlap < 0.25) & (contained_fractions > 0.8)
    return rows[is_part][
        rank_within_groups(object_indices[is_part], pool.get_candidates(rows[is_part]).prior_logits) == 0
    ]


def _select_shortlist(
    pool: ProposalPool,
    pending_mask: BoolArray,
    classifier: GaussianProcessClassifier,
    accepted_embeddings: FloatArray,
    size: int,
) -> IntArray:
    """Return `size` pending proposals: half by the classifier's logit, and half by similarity to accepted boxes."""
    if pending_mask.sum() <= size:
        return np.flatnonzero(pending_mask)
    surrogate = LinearSurrogate.fit(
        classifier, pool.get_candidates(slice(None, None, len(pending_mask) // 2000 + 1)), accepted_embeddings
    )
    scores = np.empty((surrogate.embedding_weights.shape[1], len(pending_mask)), dtype=np.float32)
    for start in range(0, len(pending_mask), 8192):
        part = slice(start, start + 8192)
        scores[:, part] = np.where(pending_mask[part], surrogate(pool.get_candidates(part)).T, -np.inf)
    cluster_count = len(scores) - 1
    counts = [size // 2, *[size // (2 * cluster_count) + 1] * cluster_count] if cluster_count else [size]
    return np.unique(
        np.concatenate(
            [
                np.argpartition(-column_scores, count)[:count]
                for column_scores, count in zip(scores, counts, strict=True)
            ]
        )
    )
