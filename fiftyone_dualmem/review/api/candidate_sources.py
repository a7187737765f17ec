"""The sources of a queue's candidates: a detector's filtered detections, or the proposals of `discover`."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, StringArray, normalize_rows
from fiftyone_dualmem.core.classes import is_in_classes
from fiftyone_dualmem.core.errors import InvalidArgumentError, MissingPrerequisiteError
from fiftyone_dualmem.discovery.api.pool import read_pool
from fiftyone_dualmem.discovery.proposals import unpack_embeddings
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.class_names import list_dataset_classes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import ensure_scores, read_current_scores
from fiftyone_dualmem.models.encoders.text import embed_names
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.api.detection_candidates import embed_crops, fill_missing_rows, select_detections
from fiftyone_dualmem.review.api.proposal_candidates import select_from_pool
from fiftyone_dualmem.review.api.state import EmptyQueueError, QueueCandidates, is_explained
from fiftyone_dualmem.review.grouping import predict_name_probabilities
from fiftyone_dualmem.storage.attributes import PROPOSAL
from fiftyone_dualmem.storage.commit import Changes
from fiftyone_dualmem.storage.progress import create_progress_bar, report_stage_progress
from fiftyone_dualmem.storage.selection import SampleCollection, list_sample_ids

_MIN_PROPOSAL_IOU = 0.05  # between a box and the proposal whose embedding represents it


@dataclass(frozen=True, eq=False)
class QueueRequest:
    """The arguments of `build_queue` that select candidates."""

    samples: SampleCollection
    size: int
    vocabulary: StringArray  # empty if no class names are suggested
    include_labeled_images: bool
    select_suppressed: bool


class CandidateSource(Protocol):
    """The operations of the queue and of search that depend on where the candidates come from."""

    def list_class_names(self) -> list[str]:
        """Return the class names to add to the default vocabulary."""

    def select_candidates(self, request: QueueRequest, execution: ExecutionOptions) -> tuple[QueueCandidates, Changes]:
        """Return the candidates in rank order, and the changes to commit with the queue."""

    def read_embeddings(self, rows: IntArray) -> FloatArray:
        """Return the unit embeddings of the context's boxes, with zeros for a box that has none. (n,) -> (n, d)."""


def create_candidate_source(context: RunContext) -> CandidateSource:
    return DiscoveredProposals(context) if context.run.discovery else FilteredDetections(context)


@dataclass(frozen=True, eq=False)
class FilteredDetections:
    """A detector's unknown boxes, scored by the run's filter."""

    context: RunContext

    def list_class_names(self) -> list[str]:
        reviewed_classes = set(filter(None, self.context.predictions.reviewed.attrs["class"]))
        return [*list_dataset_classes(self.context), *sorted(reviewed_classes)]

    def select_candidates(self, request: QueueRequest, execution: ExecutionOptions) -> tuple[QueueCandidates, Changes]:
        context = self.context
        boxes = context.boxes
        pred_field = context.run.pred_field
        box_mask = context.scope.get_view_mask(request.samples, boxes, pred_field)
        box_mask &= request.include_labeled_images | ~context.truth.complete[boxes.image_index]
        if not context.run.can_queue and context.dataset.has_sample_field(f"{pred_field}.detections.{PROPOSAL}"):
            raise MissingPrerequisiteError(
                f"The field {pred_field!r} has neither a discovery run nor a filter.",
                hint="Run `discover` or `fit_filter`.",
            )
        fitted_filter = context.require_filter()
        new_scores = ensure_scores(context.with_visible_mask(box_mask), execution)
        scores = np.where(box_mask, new_scores, read_current_scores(context))
        is_pending = box_mask & ~np.isnan(scores) & ~boxes.get_flag("verdict") & ~is_explained(context)
        is_suppressed = fitted_filter.get_suppressed_mask(boxes, scores)
        rows = np.flatnonzero(is_pending & (is_suppressed == request.select_suppressed))
        if not len(rows):
            raise EmptyQueueError(
                f"No box in {pred_field!r} is left to queue: each is outside the view, suppressed, reviewed, on a "
                "labeled object or on an image with complete labels.",
                hint="Pass `labelled=True` to include those images, or `second_look=True` for the suppressed boxes.",
            )
        with create_progress_bar("Ranking", 1, execution.progress, "queues") as progress_bar:
            batch, accepted_embeddings, accepted_classes = select_detections(context, rows, scores, request.size)
            progress_bar.update()
        name_probabilities = self._predict_names(batch.rows, request.vocabulary, execution)
        candidates = QueueCandidates(
            boxes[batch.rows], batch, name_probabilities, accepted_embeddings, accepted_classes
        )
        return candidates, plan_run_changes(context.with_visible_mask(box_mask), execution, scores=new_scores)

    def _predict_names(self, rows: IntArray, vocabulary: StringArray, execution: ExecutionOptions) -> FloatArray | None:
        if not len(vocabulary):
            return None
        is_dataset_class = is_in_classes(vocabulary, list_dataset_classes(self.context))
        with report_stage_progress(execution.progress) as report_progress:
            name_embeddings = embed_names(list(vocabulary), report_progress)
        return predict_name_probabilities(embed_crops(self.context, rows, execution), name_embeddings, is_dataset_class)

    def read_embeddings(self, rows: IntArray) -> FloatArray:
        """A moved box keeps its stored embedding."""
        context = self.context
        if context.boxes.get_flag(PROPOSAL)[rows].any():  # `complete_classes` queues proposals in these runs too
            return DiscoveredProposals(context).read_embeddings(rows)
        critic = context.require_filter().critic
        has_embedding = context.embeddings.get_fingerprints(critic)[rows] >= 0
        embeddings = normalize_rows(context.embeddings.read_embeddings(critic, rows[has_embedding]))
        return fill_missing_rows(embeddings, has_embedding)


@dataclass(frozen=True, eq=False)
class DiscoveredProposals:
    """The proposal pool of a discovery run."""

    context: RunContext

    def list_class_names(self) -> list[str]:
        """Reviewed classes are omitted: their examples suggest them, so the text encoder need not be loaded."""
        return list_dataset_classes(self.context)

    def select_candidates(self, request: QueueRequest, execution: ExecutionOptions) -> tuple[QueueCandidates, Changes]:
        if request.select_suppressed:
            raise InvalidArgumentError(
                "`second_look=True` selects suppressed boxes, but a discovery run suppresses none.",
                hint="Omit it: the queue already ranks all proposals.",
            )
        image_mask = self.context.scope.contains_ids(list_sample_ids(request.samples))
        candidates = select_from_pool(self.context, image_mask, request.size, request.vocabulary, execution)
        return candidates, Changes(run=self.context.run)

    def read_embeddings(self, rows: IntArray) -> FloatArray:
        """Each box has the embedding of the proposal that overlaps it most."""
        full_context = read_run_context(self.context.dataset, self.context.run, proposals=True)
        pool = read_pool(full_context, ExecutionOptions())
        index_by_id = {sample_id: index for index, sample_id in enumerate(pool.images.id)}
        boxes = self.context.boxes[rows]
        image_index = np.array([index_by_id[sample_id] for sample_id in boxes.images.id[boxes.image_index]])
        boxes = replace(boxes, images=pool.images, image_index=image_index)
        nearest_rows = pool.find_nearest_rows(boxes, min_iou=_MIN_PROPOSAL_IOU)
        return unpack_embeddings(pool.packed[nearest_rows]) * (nearest_rows >= 0)[:, None]
