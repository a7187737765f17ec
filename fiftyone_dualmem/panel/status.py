"""The status of a review: the queue's purpose, each class's progress, and the estimated remaining objects."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.defaults import LABEL_FIELD
from fiftyone_dualmem.core.verdicts import Verdict, list_verdicts
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.models.encoders.text import load_default_vocabulary
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.panel.tiles import Json
from fiftyone_dualmem.review.api.proposal_candidates import ProposalRanker
from fiftyone_dualmem.review.api.review import Review
from fiftyone_dualmem.review.api.state import COMPLETE
from fiftyone_dualmem.review.grouping import AUDIT, get_suggested_class
from fiftyone_dualmem.review.similar_names import merge_vocabularies
from fiftyone_dualmem.storage import fields, patches, promoted
from fiftyone_dualmem.storage import review as store
from fiftyone_dualmem.storage.attributes import REVIEW
from fiftyone_dualmem.storage.review import Box
from fiftyone_dualmem.storage.runs import Run
from fiftyone_dualmem.training_data.api.bulk import BULK
from fiftyone_dualmem.training_data.api.check import CHECK, QualitySampleResults

NAMELESS = "without a name"
_MAX_ESTIMATE_CANDIDATES = 20_000
_MIN_ESTIMATE_PROBABILITY = 0.05
_INSTRUCTIONS = {
    "": "",
    AUDIT: "Audit: review every box. Accept it only if it fits a novel object.",
    COMPLETE: "Completing your classes: an image is finished when all of its boxes are reviewed.",
    BULK: "A random sample of the most probable boxes: if their classes and locations are right, accept the rest.",
    CHECK: "A check of the training set: review each label again, then the sampled images.",
}


def get_queue_purpose(run: Run, queued: Sequence[Box]) -> str:
    """Return "" for a ranked queue. Release 0.1.0 marks an audit only by its group."""
    if not queued:
        return ""
    return queued[0].get(run.get_attribute_name("purpose")) or (
        AUDIT if queued[0].get(run.get_attribute_name("group")) == AUDIT else ""
    )


def list_reviewed_boxes(review: Review) -> list[Box]:
    boxes = store.find_logged_boxes(review.dataset, review.field, ["label", "bounding_box", *REVIEW])
    return [box for box in boxes if box.get("review_verdict")]


def get_heading(box: Box) -> str:
    """Return the box's class if it is novel, else its verdict."""
    if Verdict(box["review_verdict"]).is_novel:
        return box.get("review_class") or NAMELESS
    return box["review_verdict"]


def find_label_field(review: Review) -> str:
    """Return the label field that the run promotes to."""
    dataset = review.dataset
    promoted_fields = promoted.list_promoted_fields(dataset)
    run_fields = [
        field for field in promoted_fields if promoted.read_promotion(dataset, field).run.key == review.run.key
    ]
    if run_fields:
        return run_fields[-1]
    return f"{LABEL_FIELD}_{review.run.key}" if dataset.has_sample_field(LABEL_FIELD) else LABEL_FIELD


def get_status(review: Review) -> Json:
    run = review.run
    patches.restore_proposals(review.dataset, run.pred_field)  # the grid may show a queue that `learn` has replaced
    queued = review.list_queued_boxes()
    pending_count = sum(map(review.is_waiting, queued))
    boxes = sorted(list_reviewed_boxes(review), key=lambda box: box["review_at"].isoformat())
    counts = Counter(map(get_heading, boxes))  # in order of first use, so that a class keeps its digit key
    others = [*(verdict.value for verdict in Verdict if not verdict.is_novel), NAMELESS]
    classes = [name for name in counts if name not in others]
    purpose = get_queue_purpose(run, queued)
    instruction = _INSTRUCTIONS[purpose]
    if purpose == AUDIT:
        instruction += f" {_describe_audit_progress(run, queued, pending_count)}"
    dataset_names = _list_dataset_names(review, classes)
    return {
        "purpose": purpose,
        "instruction": instruction,
        "queued": len(queued),
        "waiting": pending_count,
        "classes": [{"name": name, "count": counts[name]} for name in classes],
        "others": [{"name": name, "count": counts[name]} for name in others if counts[name]],
        "own_names": dataset_names,
        "names": merge_vocabularies(dataset_names, load_default_vocabulary()),
        "images_to_check": _list_unconfirmed_images(review) if purpose == CHECK else [],
    }


def _describe_audit_progress(run: Run, queued: list[Box], pending_count: int) -> str:
    required_count = (run.budget if run.budget and run.budget.confidence else Budget()).min_sample_count
    novel_verdicts = list_verdicts("is_novel")
    image_count = len({box["sample_id"] for box in queued if box.get("review_verdict") in novel_verdicts})
    return (
        f"It needs {pending_count:,} more decisions, and novel boxes on {required_count} images: "
        f"this queue has them on {image_count}."
    )


def _list_dataset_names(review: Review, classes: list[str]) -> list[str]:
    """Return the class names of the dataset and the run, one spelling each, without scanning the dataset."""
    run = review.run
    names = [*classes, *(run.discovery.names if run.discovery else ()), *run.known_order]
    for field in filter(None, (run.gt_field, run.pred_field)):
        names += [
            *fields.read_categories(review.dataset, field).values(),
            *sorted(fields.sample_labels(review.dataset, field)),
        ]
    spelling: dict[str, str] = {}
    for name in [*names, *run.known_classes]:
        spelling.setdefault(normalize_class_name(name), name)
    return [name for name in spelling.values() if not run.prefilter.is_unknown(name)]


def _list_unconfirmed_images(review: Review) -> list[str]:
    field = find_label_field(review)
    promotion = promoted.read_promotion(review.dataset, field)
    context = read_run_context(review.dataset, review.run)
    results = QualitySampleResults.from_run_context(context, field, promotion.trained_classes, promotion.renames)
    return list(map(str, context.scope.images.id[results.images[~results.is_confirmed]])) if results else []


def estimate_remaining_objects(review: Review) -> dict[str, int]:
    """Return each class's summed probability of unreviewed boxes: over a discovery's proposals, else the queue."""
    run = review.run
    remaining: dict[str, float] = {}
    if run.discovery:
        context = read_run_context(review.dataset, run)
        ranker = ProposalRanker.from_run_context(context, ExecutionOptions())
        boxes, classes, similarities = ranker.select_likely_objects(
            ranker.find_pending_rows(context.predictions.predicted, _MAX_ESTIMATE_CANDIDATES), _MIN_ESTIMATE_PROBABILITY
        )
        if len(classes):
            sums = np.bincount(similarities.argmax(axis=1), boxes.attrs["chance"], len(classes))
            remaining = dict(zip(classes, sums.tolist(), strict=True))
    else:
        for box in filter(review.is_waiting, review.list_queued_boxes()):
            name = get_suggested_class(box.get(run.get_attribute_name("group")) or "") or NAMELESS
            remaining[name] = remaining.get(name, 0) + (box.get(run.get_attribute_name("chance")) or 0)
    return {name: round(number) for name, number in remaining.items()}
