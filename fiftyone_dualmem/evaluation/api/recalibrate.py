"""Recalibration: check a filter's budget on newly labeled images and recompute its thresholds, without refitting."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.boxes import Images
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import InsufficientDataError, format_count, format_percent
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.scenes import Scenes
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.evaluation.api.evaluate import build_report
from fiftyone_dualmem.evaluation.metrics.stream import Estimate
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.options import FitOptions
from fiftyone_dualmem.filtering.api.scores import ensure_scores
from fiftyone_dualmem.filtering.drift import DriftReference
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.filtering.presets import LABEL_FREE, get_preset
from fiftyone_dualmem.filtering.threshold import Calibration, count_scenes
from fiftyone_dualmem.io.image_statistics import compute_perceptual_hash, compute_scene_signatures
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.boxes import count_true
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection


@dataclass(frozen=True, eq=False, repr=False)
class RecalibrationResult(TabularResult):
    """The novel-box loss on new images, and the filter with its new thresholds."""

    lost: Estimate  # fraction of the new images' novel boxes that the previous thresholds suppress
    images: int
    alpha: float
    filter: Filter | None  # None if the thresholds were not changed
    outcome: str

    @property
    def summary(self) -> str:
        lost = self.lost
        if lost.low > self.alpha:
            status = "was exceeded"
        elif lost.high <= self.alpha:
            status = "held"
        else:
            status = "may or may not have held"
        return (
            f"On {format_count(self.images, 'new image')}, the filter lost {lost.value:.1%} of the novel boxes "
            f"(95% interval {lost.low:.1%} to {lost.high:.1%}), so its budget of {format_percent(self.alpha)} "
            f"{status}. {self.outcome}"
        )

    def rows(self) -> list[tuple[Any, ...]]:
        return self.filter.rows() if self.filter else []


@with_dataset_lock
def recalibrate_filter(
    samples: SampleCollection,
    pred_field: str,
    *,
    check_only: bool = False,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: Progress = None,
) -> RecalibrationResult:
    """Check the budget on the collection's held-out labeled images, then calibrate the thresholds on only those.

    They become calibration images, and are excluded from later evaluations. Few images give conservative thresholds,
    so run with `check_only=True` first.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        check_only: report whether the budget held, and leave the thresholds unchanged.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        print(dm.recalibrate_filter(dataset.match_tags("new"), "predictions", check_only=True))
        ```
    """
    execution = ExecutionOptions(batch_size, num_workers, progress=progress)
    context = read_run_context(samples, open_run(samples, pred_field, key))
    context.require_truth()
    fitted_filter = context.require_filter()
    context = context.with_visible_mask(context.complete[context.boxes.image_index])
    scores = ensure_scores(context, execution)
    report = build_report(context, scores)
    if (lost := report.compute_metrics(fitted_filter)["nmh"]) is None:
        raise InsufficientDataError(
            "No labeled image outside the filter's calibration set contains a novel box.", hint="Label more images."
        )
    if check_only:
        return RecalibrationResult(lost, report.images, fitted_filter.alpha, None, "The thresholds are unchanged.")

    scored_mask = report.evaluation_set.images[context.boxes.image_index] & ~np.isnan(scores)
    rows = context.predictions.sample_rows(scored_mask)
    reference = DriftReference.from_features(
        context.compute_features(fitted_filter.critic, rows), context.compute_pixel_statistics(rows)
    )
    try:
        novel_mask = report.evaluation_set.images[context.boxes.image_index] & (context.tags.tag == "pos")
        recalibrated_filter = calibrate_thresholds(
            context, scores, novel_mask, report.evaluation_set.images, context.scenes
        )
        recalibrated_filter = replace(recalibrated_filter, drift_reference=reference).with_alpha(fitted_filter.alpha)
    except InsufficientDataError as error:
        return RecalibrationResult(
            lost, report.images, fitted_filter.alpha, None, f"The thresholds are unchanged. {error}"
        )
    outcome = commit_thresholds(context, recalibrated_filter, scores, execution)
    return RecalibrationResult(lost, report.images, fitted_filter.alpha, recalibrated_filter, outcome)


def commit_thresholds(
    context: RunContext, recalibrated_filter: Filter, scores: FloatArray, execution: ExecutionOptions
) -> str:
    """Store a recalibrated filter, reapply it to the full dataset, and return a summary of the change."""
    run = context.run
    added_image_count = len(recalibrated_filter.examples.images) - len(context.require_filter().examples.images)
    previous_count = count_true(context.dataset, run.pred_field, run.get_attribute_name("suppressed"))
    commit_changes(
        context.dataset,
        plan_run_changes(context.with_filter(recalibrated_filter), execution, context.predictions.visible, scores),
    )
    suppressed_count = count_true(context.dataset, run.pred_field, run.get_attribute_name("suppressed"))
    novel_count = len(recalibrated_filter.calibration.scores)
    return (
        f"The thresholds are now calibrated on {format_count(novel_count, 'novel box')}, and suppress "
        f"{suppressed_count:,} boxes instead of {previous_count:,}. The calibration set, which evaluations exclude, "
        f"has {format_count(added_image_count, 'more image')}."
    )


def calibrate_thresholds(
    context: RunContext, scores: FloatArray, novel_mask: BoolArray, image_mask: BoolArray, scenes: IntArray
) -> Filter:
    """Return the filter with thresholds calibrated on `novel_mask`, and `image_mask` added to its calibration set."""
    fitted_filter = context.require_filter()
    boxes = context.boxes
    keys = context.get_calibration_keys(image_mask)
    previous_images = fitted_filter.examples.images
    box_scenes = scenes[boxes.image_index]
    scored_mask = novel_mask & ~np.isnan(scores)
    prefiltered_mask = novel_mask & ~context.predictions.passes_prefilter
    calibration = Calibration(
        scores[scored_mask], box_scenes[scored_mask], boxes.size_class[scored_mask], *count_scenes(scenes[image_mask])
    )
    calibration = calibration.with_prefilter_losses(box_scenes[prefiltered_mask], boxes.size_class[prefiltered_mask])
    new_image_mask = image_mask & ~np.isin(keys, previous_images.id)
    merged_images = Images(
        np.concatenate([previous_images.id, keys[new_image_mask]]),
        np.concatenate([previous_images.path, boxes.images.name[new_image_mask]]),
        np.concatenate([previous_images.size, boxes.images.size[new_image_mask]]),
    )
    perceptual_hashes = np.array(
        [compute_perceptual_hash(path) for path in boxes.images.path[new_image_mask]], dtype=np.int64
    )
    # With ground truth, a label-free filter gains a recall guarantee.
    preset = "default" if fitted_filter.preset == LABEL_FREE else fitted_filter.preset
    return replace(
        fitted_filter,
        preset=preset,
        examples=replace(fitted_filter.examples, images=merged_images),
        perceptual_hashes=np.concatenate([fitted_filter.perceptual_hashes, perceptual_hashes]),
        scenes=fitted_filter.calibration_scenes
        + Scenes(
            scenes[new_image_mask], compute_scene_signatures(boxes.images.path[new_image_mask], keys[new_image_mask])
        ),
        calibration=calibration,
        object_selector=None,  # its guarantee was calibrated on the previous images
        budget=get_preset(preset).make_budget(
            fitted_filter.alpha, fitted_filter.budget.confidence or FitOptions.confidence
        ),
    )
