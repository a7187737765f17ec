"""Bulk acceptance: a reviewed random sample of high-probability boxes bounds the error rate of the rest.

The lot is fixed before it is sampled.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import Array, BoolArray, to_object_array
from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InsufficientDataError, MissingPrerequisiteError, format_count, format_percent
from fiftyone_dualmem.core.geometry import find_best_overlap, to_xywh
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.api.proposal_candidates import ProposalRanker
from fiftyone_dualmem.review.api.queue import replace_queue
from fiftyone_dualmem.review.api.review import Drawn, Review
from fiftyone_dualmem.review.api.state import match_verdicts
from fiftyone_dualmem.storage import cache
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset, list_sample_ids
from fiftyone_dualmem.training_data.acceptance_sampling import AcceptancePlan
from fiftyone_dualmem.training_data.api.pseudo_labels import select_unreviewed_detections

BULK = "bulk"
MIN_BULK_PROBABILITY = 0.9
_MAX_RANKED_PROPOSALS = 100_000
_MIN_CLASS_EXAMPLES = 5
_MIN_CLASS_MARGIN = 0.1  # cosine similarity to the nearest class, minus that to the second nearest
_MAX_SAMPLE_FRACTION = 0.8  # of the lot; a larger sample saves too little review


@dataclass(frozen=True, repr=False)
class BulkAcceptResult(TabularResult):
    accepted: int
    checked: int
    mistakes: int
    allowed: int  # the acceptance number
    budget: AcceptancePlan

    @property
    def summary(self) -> str:
        sample_summary = f"The sample of {self.checked:,} has {format_count(self.mistakes, 'error')}"
        if self.mistakes > self.allowed:
            return (
                f"{sample_summary}, and the limit is {self.allowed}. Nothing was accepted. "
                "Review another queue, and try again."
            )
        return (
            f"{sample_summary}. Accepted {format_count(self.accepted, 'more box')} as pseudo-labels: with "
            f"{format_percent(self.budget.confidence)} confidence, at most {format_percent(self.budget.error)} of "
            "them are wrong. One undo reverts them."
        )


@with_dataset_lock
def build_bulk_sample(
    samples: SampleCollection,
    pred_field: str,
    *,
    known: bool = False,
    sure: float = MIN_BULK_PROBABILITY,
    error: float = AcceptancePlan.error,
    confidence: float = AcceptancePlan.confidence,
    key: str = DEFAULT_KEY,
    progress: Progress = None,
) -> fo.DatasetView:
    """Store the high-probability boxes as a lot, and queue a random sample. Review it, then call `accept_in_bulk`.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        known: use the detector's known-class boxes on unlabeled images, instead of the ranker's novel boxes.
        sure: the lowest probability, or detector confidence, of a box in the lot.
        error: the largest error rate of the accepted boxes.
        confidence: the confidence level of that bound.
        key: the run's name.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        queue = dm.build_bulk_sample(dataset, "predictions", sure=0.95)
        ```
    """
    acceptance_plan = AcceptancePlan(error, confidence)
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key), proposals=True)
    image_mask = context.scope.contains_ids(list_sample_ids(samples)) & ~context.truth.complete
    if known:
        lot = select_unreviewed_detections(context)
        lot = replace(lot, attrs={})[image_mask[lot.image_index] & (lot.confidence >= sure)]
    else:
        lot = _select_confident_objects(
            ProposalRanker.from_run_context(context, ExecutionOptions(cache=True, progress=progress)), image_mask, sure
        )
    acceptance_number = acceptance_plan.compute_acceptance_number(len(lot)) if len(lot) else 0
    sample_size = acceptance_plan.compute_sample_size(len(lot), acceptance_number) if len(lot) else 0
    if sample_size >= _MAX_SAMPLE_FRACTION * len(lot):
        raise InsufficientDataError(
            f"Too few boxes ({len(lot):,}) have a probability of at least `sure={sure}` for acceptance sampling.",
            hint="Review more of the queue to train the ranker.",
        )
    lot = lot[np.random.default_rng(hash_values(lot.xyxy)).permutation(len(lot))]
    plan = {"size": sample_size, "allowed": acceptance_number, "error": error, "confidence": confidence}
    queue = replace_queue(context, lot[:sample_size], lot.label[:sample_size] + "?", BULK)
    _write_lot(context, lot, plan)
    return queue


def _select_confident_objects(ranker: ProposalRanker, image_mask: BoolArray, min_probability: float) -> Boxes:
    boxes, classes, similarities = ranker.select_likely_objects(
        ranker.find_pending_rows(image_mask, _MAX_RANKED_PROPOSALS), min_probability
    )
    if not len(classes):
        raise InsufficientDataError(
            "There is no class to accept in bulk.", hint="Accept some queued boxes with a class name first."
        )
    nearest = similarities.argmax(axis=1)
    second_similarities = np.sort(np.column_stack([np.zeros(len(boxes)), similarities]), axis=1)[:, -2]
    example_counts = np.array([(ranker.classes == name).sum() for name in classes])
    is_unambiguous = (similarities.max(axis=1) >= second_similarities + _MIN_CLASS_MARGIN) & (
        example_counts[nearest] >= _MIN_CLASS_EXAMPLES
    )
    return replace(boxes, label=classes[nearest])[is_unambiguous]


@with_dataset_lock
def accept_in_bulk(
    samples: SampleCollection, pred_field: str, *, reviewer: str | None = None, key: str = DEFAULT_KEY
) -> BulkAcceptResult:
    """Accept the lot of `build_bulk_sample` if the errors in its sample do not exceed the acceptance number.

    The boxes are stored as pseudo-labels, in one action that `Review.undo` reverts.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        reviewer: who is recorded as the reviewer.
        key: the run's name.

    Example:
        ```python
        dm.accept_in_bulk(dataset, "predictions", reviewer="kim")
        ```
    """
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key), proposals=True)
    lot, plan = read_lot(context)
    sample = lot[: plan["size"]]
    verdict, name = match_verdicts(sample, context.predictions.reviewed)
    if pending_count := int((verdict == "").sum()):
        raise MissingPrerequisiteError(
            f"The sample still has {format_count(pending_count, 'box')} without a verdict.",
            hint="Review its queue first.",
        )
    has_same_class = name == to_object_array(map(normalize_class_name, sample.label))
    is_correct = get_verdict_mask(verdict, "is_exportable") & has_same_class
    error_count = int((~is_correct).sum())
    acceptance_plan = AcceptancePlan(plan["error"], plan["confidence"])
    if error_count > plan["allowed"]:
        return BulkAcceptResult(0, len(sample), error_count, plan["allowed"], acceptance_plan)

    unsampled = lot[plan["size"] :]
    reviewed = context.predictions.reviewed
    unsampled = unsampled[
        find_best_overlap(unsampled.xyxy, unsampled.image_index, reviewed.xyxy, reviewed.image_index)[0] < MATCH_IOU
    ]
    new_boxes = zip(
        unsampled.images.id[unsampled.image_index],
        to_xywh(unsampled.xyxy / unsampled.scale).tolist(),
        unsampled.label,
        strict=True,
    )
    review = Review(context.dataset, pred_field, reviewer=reviewer, key=key)
    accepted_count = review.record({}, drawn=[Drawn(*new_box, by_hand=False) for new_box in new_boxes], model=True)
    return BulkAcceptResult(accepted_count, len(sample), error_count, plan["allowed"], acceptance_plan)


def _get_lot_name(context: RunContext) -> str:
    return f"bulk_lot_{hash_values(context.run.pred_field)}"


def _write_lot(context: RunContext, lot: Boxes, plan: dict[str, float]) -> None:
    metadata = {**plan, "images": list(map(str, lot.images.id[lot.image_index])), "labels": list(lot.label)}
    arrays: dict[str, Array] = {"words": np.frombuffer(json.dumps(metadata).encode(), np.uint8)}
    cache.write_persistent(context.dataset, _get_lot_name(context), arrays | {"shares": lot.xyxy / lot.scale})


def read_lot(context: RunContext) -> tuple[Boxes, dict[str, Any]]:
    if (stored := cache.read_arrays(context.dataset, _get_lot_name(context))) is None:
        raise MissingPrerequisiteError(
            f"{context.run.pred_field!r} has no stored lot to accept.", hint="Run `build_bulk_sample` first."
        )
    plan = json.loads(stored["words"].tobytes())
    images = context.boxes.images
    rows = {str(sample_id): row for row, sample_id in enumerate(images.id)}
    exists = np.array([sample_id in rows for sample_id in plan["images"]])
    image_index = np.array([rows[sample_id] for sample_id in plan["images"] if sample_id in rows], dtype=np.int64)
    xyxy = stored["shares"][exists] * np.tile(images.size[image_index], 2)
    lot = Boxes(images, image_index, xyxy, to_object_array(plan["labels"])[exists], np.ones(len(image_index)))
    return lot, plan if exists.all() else _reduce_plan(plan, len(lot), int(exists[: plan["size"]].sum()))


def _reduce_plan(plan: dict[str, Any], lot_size: int, sample_size: int) -> dict[str, Any]:
    """Return the plan for a lot whose images were partly deleted. The acceptance number may decrease."""
    acceptance_plan = AcceptancePlan(plan["error"], plan["confidence"])
    for acceptance_number in range(plan["allowed"], -1, -1):
        if sample_size and acceptance_plan.compute_sample_size(lot_size, acceptance_number) <= sample_size:
            return plan | {"size": sample_size, "allowed": acceptance_number}
    raise InsufficientDataError(
        f"Deleted images reduced the lot's sample from {plan['size']} to {sample_size} boxes, too few for "
        f"`error={acceptance_plan.error}`.",
        hint="Run `build_bulk_sample` again; the review decisions so far are stored.",
    )
