"""Evaluation with the metrics of the open-world detection literature, before and after the filter."""

from dataclasses import dataclass

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray
from fiftyone_dualmem.core.classes import is_number
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InsufficientDataError, format_names
from fiftyone_dualmem.core.matching import GroundTruth
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.metrics.open_world import Benchmark, MetricValues, compute_box_precision
from fiftyone_dualmem.evaluation.metrics.protocols import Protocol, get_protocol
from fiftyone_dualmem.evaluation.reports.open_world import METRIC_LABELS, OpenWorldResult
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.scores import ensure_scores
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, describe_hidden_boxes


@with_dataset_lock
def evaluate_open_world(
    samples: SampleCollection,
    pred_field: str,
    *,
    protocol: str = "default",
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: Progress = None,
) -> OpenWorldResult:
    """Compute known mAP, U-Recall, WI, A-OSE and related metrics on labeled images, excluding calibration images.

    The run provides the ground truth and the known classes, so call `tag_unknowns` first. Stale scores are recomputed.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        protocol: "default" counts each image once; "prob", "ore" and "uod" follow the published evaluators.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        result = dm.evaluate_open_world(dataset, "predictions", protocol="prob")
        print(result.raw["u_recall"])
        ```
    """
    evaluation_protocol = get_protocol(protocol)
    execution = ExecutionOptions(batch_size, num_workers, progress=progress)
    context = read_run_context(samples, open_run(samples, pred_field, key))
    evaluation = EvaluationInputs.from_run_context(context)
    if not evaluation.image_mask.any():
        raise InsufficientDataError(
            f"None of these images has both predictions and labels in {context.run.gt_field!r}, and is outside "
            "the filter's calibration set.",
            hint="Evaluate on other labeled images.",
        )
    scores = ensure_scores(context, execution)
    result = evaluation.compute_metrics(evaluation_protocol, scores)
    commit_changes(context.dataset, plan_run_changes(context, execution, scores=scores))
    return result


@dataclass(frozen=True, eq=False)
class EvaluationInputs:
    """A run, and the images on which it can be evaluated."""

    context: RunContext
    truth: GroundTruth
    image_mask: BoolArray  # held out, predicted, and labeled at least for the known classes

    @classmethod
    def from_run_context(cls, context: RunContext) -> "EvaluationInputs":
        context.require_truth()
        return cls(context, context.truth, context.labels.labeled & context.predictions.predicted & context.held_out)

    @property
    def numeric_labels(self) -> list[str]:
        """The known boxes' labels if all are numeric ids that match no known class, else an empty list."""
        labels = set(self.context.boxes.label[self.context.predictions.context.known])
        if all(map(is_number, labels)) and labels.isdisjoint(self.context.run.known_classes):
            return sorted(labels, key=int)
        return []

    @property
    def notes(self) -> list[str]:
        predictions = self.context.predictions
        notes = describe_hidden_boxes(
            predictions.visible[self.image_mask[predictions.boxes.image_index]], predictions.field
        )
        if numeric_labels := self.numeric_labels:
            notes.append(
                f"The known boxes of {predictions.field!r} have ids for labels ({format_names(numeric_labels)}), "
                "so known mAP, WI and A-OSE cannot be computed. Import them again with `classes` and "
                "`overwrite=True`."
            )
        return notes

    def compute_metrics(self, protocol: Protocol, scores: FloatArray) -> OpenWorldResult:
        predictions = self.context.predictions
        boxes = predictions.context.boxes
        benchmark = Benchmark(boxes[predictions.visible & ~predictions.unknown], self.truth, self.image_mask, protocol)
        tagged_mask = (self.image_mask & self.truth.complete)[boxes.image_index]
        undefined_metrics: MetricValues = dict.fromkeys(("known_map", "wi", "a_ose")) if self.numeric_labels else {}

        def compute_stream_metrics(kept_mask: BoolArray) -> MetricValues:
            precision = compute_box_precision(self.context.tags.tag[kept_mask & tagged_mask])
            return benchmark.compute_metrics(boxes[kept_mask]) | {"box_precision": precision} | undefined_metrics

        raw = compute_stream_metrics(predictions.unknown)
        filtered: MetricValues = dict.fromkeys(METRIC_LABELS)
        if fitted_filter := self.context.filter:
            filtered = compute_stream_metrics(
                predictions.passes_prefilter & ~fitted_filter.get_suppressed_mask(boxes, scores)
            )
        elif self.context.run.prefilter.description:
            filtered = compute_stream_metrics(predictions.passes_prefilter)
        known_ap = {} if undefined_metrics else benchmark.known_ap
        open_image_count = int(benchmark.open_image_mask.sum())
        return OpenWorldResult(
            protocol, int(self.image_mask.sum()), open_image_count, raw, filtered, known_ap, self.notes
        )
