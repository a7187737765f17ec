"""Evaluation of a filter on held-out labeled images."""

from dataclasses import replace

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InsufficientDataError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.api.open_world import EvaluationInputs
from fiftyone_dualmem.evaluation.metrics.protocols import get_protocol
from fiftyone_dualmem.evaluation.metrics.stream import EvaluationSet
from fiftyone_dualmem.evaluation.reports.report import Report
from fiftyone_dualmem.filtering.api.apply import find_drift, summarize_application
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import ensure_scores, predict_object_probabilities
from fiftyone_dualmem.filtering.api.tag import compute_decomposition
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection


@with_dataset_lock
def evaluate_filter(
    samples: SampleCollection,
    pred_field: str,
    *,
    protocol: str = "default",
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: Progress = None,
) -> Report:
    """Evaluate the raw and the filtered stream on the collection's labeled images, excluding calibration images.

    Stale tags and scores are recomputed first. A run without a filter gives only the raw metrics.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        protocol: for the report's `open_world` part, as in `evaluate_open_world`.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        report = dm.evaluate_filter(dataset.match_tags("test"), "predictions")
        ```
    """
    execution = ExecutionOptions(batch_size, num_workers, progress=progress)
    context = read_run_context(samples, open_run(samples, pred_field, key))
    context.require_truth()
    report, scores = evaluate_run(context, execution, protocol)
    commit_changes(context.dataset, plan_run_changes(context, execution, context.predictions.visible, scores))
    return report


def evaluate_run(
    context: RunContext, execution: ExecutionOptions, protocol: str = "default"
) -> tuple[Report, FloatArray]:
    """Return the report and the box scores from which it was computed."""
    evaluation_protocol = get_protocol(protocol)
    context.require_unknowns()
    if not context.complete.any() and not context.filter:
        raise InsufficientDataError(
            f"None of these images has both predictions in {context.run.pred_field!r} and complete labels in "
            f"{context.run.gt_field!r}."
        )
    scores = ensure_scores(context, execution)
    report = build_report(context, scores)
    if context.filter:
        result = summarize_application(context, scores, find_drift(context))
        report.applied = replace(result, marks=result.marks.with_attrs(tag=context.tags.tag))
        report.notes += result.notes
    if context.run.gt_field:
        report.open_world = EvaluationInputs.from_run_context(context).compute_metrics(evaluation_protocol, scores)
        report.notes += report.open_world.notes
    return report, scores


def build_report(context: RunContext, scores: FloatArray, subset_mask: BoolArray | bool = True) -> Report:
    """Build the report on the held-out images with complete labels, restricted to `subset_mask`."""
    decomposition = compute_decomposition(context)
    truth = context.truth
    image_mask = context.complete & context.held_out & subset_mask
    boxes = decomposition.boxes.with_attrs(score=scores[decomposition.boxes.attrs["row"]])
    if context.filter:
        boxes = boxes.with_attrs(probability=predict_object_probabilities(context, scores)[boxes.attrs["row"]])
    evaluation_set = EvaluationSet(
        boxes[image_mask[boxes.image_index]], image_mask, truth.boxes.count_per_image(truth.novel), context.scenes
    )
    scored_boxes = context.boxes.with_attrs(score=scores, cut=~context.predictions.passes_prefilter)[
        context.predictions.unknown
    ]
    return Report(decomposition, evaluation_set, context.filter, scored_boxes, context.run.prefilter)
