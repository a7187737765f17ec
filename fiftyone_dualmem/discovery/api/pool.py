"""The proposal pool: the boxes of all proposers, with the features that depend on the run."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logit

from fiftyone_dualmem.core.arrays import Array, BoolArray, FloatArray, IntArray, indices_to_mask, iterate_chunks
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.defaults import MIN_KNOWN_CONFIDENCE
from fiftyone_dualmem.core.geometry import compute_area, compute_intersection, find_best_overlap, iterate_index_pairs
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.discovery.api.proposals import (
    ensure_proposals,
    open_proposal_store,
    read_proposal_index,
    read_quantizer,
)
from fiftyone_dualmem.discovery.api.proposers import PROPOSERS
from fiftyone_dualmem.discovery.candidates import Candidates
from fiftyone_dualmem.discovery.owl_proposer import embed_phrases
from fiftyone_dualmem.discovery.proposals import (
    PackedProposals,
    ProposalQuantizer,
    compute_prior_logits,
    unpack_boxes,
    unpack_embeddings,
    unpack_features,
)
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.models.execution import ExecutionOptions

_DETECTED_OBJECT_LOGIT = -8  # added for a box on a known detection, which may be wrong, so the box is kept
_NAME_LOGIT_WEIGHT = 0.7  # prior logit for each standard deviation of the maximum class-name logit
_CONFIDENCE_RANGE = (0.01, 0.99)


@dataclass(frozen=True, eq=False)
class ProposalPool:
    """The proposals of some images, with the known objects and the expected class names of a run."""

    quantizer: ProposalQuantizer
    packed: Array
    images: Images
    image_index: IntArray
    confidences: FloatArray  # NaN where the proposer gives none
    known: Boxes  # with `is_label`
    names: tuple[str, ...]

    def get_boxes(self, rows: IntArray) -> Boxes:
        xyxy = unpack_boxes(self.packed[rows]) * np.tile(self.images.size[self.image_index[rows]], 2)
        return Boxes(
            self.images, self.image_index[rows], xyxy, np.full(len(rows), "", dtype=object), np.ones(len(rows))
        )

    def get_image_rows(self, images: IntArray) -> IntArray:
        return np.flatnonzero(indices_to_mask(len(self.images), images)[self.image_index])

    @cached_property
    def _known_overlaps(self) -> FloatArray:
        """(n, 3): the values of `KNOWN_OVERLAP_FEATURE_NAMES`."""
        overlaps = np.zeros((len(self.image_index), 3), dtype=np.float32)
        known = (self.known.xyxy / self.known.scale).astype(np.float32)
        normalized_boxes = unpack_boxes(self.packed).astype(np.float32)
        proposal_areas = compute_area(normalized_boxes).clip(1e-9)
        known_areas = compute_area(known).clip(1e-9)
        for proposal_indices, known_indices in iterate_index_pairs(self.image_index, self.known.image_index):
            intersections = compute_intersection(normalized_boxes[proposal_indices], known[known_indices])
            starts = np.flatnonzero(np.diff(proposal_indices, prepend=-1))
            for column, denominators in enumerate(
                (
                    proposal_areas[proposal_indices] + known_areas[known_indices] - intersections,
                    proposal_areas[proposal_indices],
                    known_areas[known_indices],
                )
            ):
                overlaps[proposal_indices[starts], column] = np.maximum.reduceat(intersections / denominators, starts)
        return overlaps

    @cached_property
    def is_labeled(self) -> BoolArray:
        is_label = self.known.get_flag("is_label")
        rows = np.flatnonzero(
            (self._known_overlaps[:, 0] >= MATCH_IOU) & (self.known.count_per_image(is_label) > 0)[self.image_index]
        )
        labels = self.known[is_label]
        overlap, _ = find_best_overlap(
            unpack_boxes(self.packed[rows]), self.image_index[rows], labels.xyxy / labels.scale, labels.image_index
        )
        return indices_to_mask(len(self.image_index), rows[overlap >= MATCH_IOU])

    @cached_property
    def _run_features(self) -> FloatArray:
        """(n, 4), standardized: the overlaps with known objects, then the highest logit of an expected name."""
        name_logits = np.zeros(len(self.image_index), dtype=np.float32)
        if self.names:
            name_embeddings = embed_phrases(self.names)
            for rows in iterate_chunks(np.arange(len(name_logits))):
                name_logits[rows] = self.quantizer.compute_name_logits(self.packed[rows], name_embeddings).max(axis=1)
        features = np.column_stack([self._known_overlaps, name_logits])
        return ((features - features.mean(axis=0)) / features.std(axis=0).clip(0.1)).clip(-4, 6)

    def get_candidates(self, rows: IntArray | slice) -> Candidates:
        packed = self.packed[rows]
        features = np.hstack([unpack_features(packed), self._run_features[rows]])
        prior_logits = compute_prior_logits(features[:, :-1]) + _NAME_LOGIT_WEIGHT * features[:, -1]
        prior_logits = np.fmax(prior_logits, logit(self.confidences[rows].clip(*_CONFIDENCE_RANGE)))
        prior_logits += _DETECTED_OBJECT_LOGIT * (self._known_overlaps[rows, 0] >= MATCH_IOU)
        return Candidates(unpack_embeddings(packed), features, prior_logits)

    def find_nearest_rows(self, boxes: Boxes, min_iou: float = 0.4) -> IntArray:
        """Return the row of the proposal that overlaps each box most, or -1 below `min_iou`."""
        rows = self.get_image_rows(boxes.image_index)
        overlap, nearest_indices = find_best_overlap(
            boxes.xyxy / boxes.scale, boxes.image_index, unpack_boxes(self.packed[rows]), self.image_index[rows]
        )
        return np.where(overlap >= min_iou, np.append(rows, -1)[nearest_indices], -1)


class _PoolCache:
    """Holds the most recently used pool, because every queue of a review reads the same one. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry: tuple[int, ProposalPool] | None = None

    def get_or_create(self, fingerprint: int, create_pool: Callable[[], ProposalPool]) -> ProposalPool:
        with self._lock:
            if self._entry is None or self._entry[0] != fingerprint:
                self._entry = None  # free the previous pool before the next one is read
                self._entry = fingerprint, create_pool()
            return self._entry[1]


_POOL_CACHE = _PoolCache()


def read_pool(context: RunContext, execution: ExecutionOptions) -> ProposalPool:
    """Return the boxes of all `PROPOSERS`. Compute missing ones, as for a filtering run or a cloned dataset."""
    selection = context.scope
    ready_mask, _ = ensure_proposals(selection, context.predictions.predicted, execution)
    store = open_proposal_store(selection)
    quantizer = read_quantizer(store)
    assert quantizer
    image_keys = np.where(ready_mask, selection.keys, -1)
    known = _select_known_objects(context)
    names = context.run.discovery.names if context.run.discovery else ()

    def create_pool() -> ProposalPool:
        index = read_proposal_index(store, quantizer, image_keys)
        proposals = PackedProposals.concatenate([proposer.propose(context, index) for proposer in PROPOSERS.values()])
        images = context.boxes.images
        return ProposalPool(
            quantizer, proposals.packed, images, proposals.image_index, proposals.confidences, known, names
        )

    fingerprint = hash_values(
        list(selection.images.id),
        image_keys,
        quantizer.feature_mean,
        known.image_index,
        known.xyxy,
        known.get_flag("is_label"),
        names,
        [(name, proposer.get_fingerprint(context)) for name, proposer in PROPOSERS.items()],
    )
    return _POOL_CACHE.get_or_create(fingerprint, create_pool)


def _select_known_objects(context: RunContext) -> Boxes:
    """Return the known labels, and the confident detections on images or of classes that have no labels."""
    truth = context.truth
    labels = truth.boxes[truth.known & ~truth.boxes.get_flag("iscrowd")]
    boxes = context.boxes
    confident_mask = (
        context.predictions.context.known & ~(boxes.confidence < MIN_KNOWN_CONFIDENCE) & ~boxes.get_flag("verdict")
    )
    detected = boxes[
        confident_mask & ((labels.count_per_image() == 0)[boxes.image_index] | ~context.labels.covers(boxes))
    ]
    return Boxes.concatenate_parts(
        [labels.with_constant_attrs(is_label=True), detected.with_constant_attrs(is_label=False)]
    )
