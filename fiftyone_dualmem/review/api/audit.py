"""The audit: review decisions on a random sample of the unfiltered stream, to calibrate a filter without ground truth.

The stream has one fixed random order. Only the decisions before its first unreviewed box are used, so neither the
queue's ranking nor a reviewer's preference for easy boxes can bias the sample.
"""

import math
from dataclasses import dataclass

import fiftyone as fo
import numpy as np

from fiftyone_dualmem.core.arrays import IntArray, indices_to_mask
from fiftyone_dualmem.core.budget import Budget
from fiftyone_dualmem.core.defaults import AUDIT_SIZE, DEFAULT_KEY
from fiftyone_dualmem.core.errors import InsufficientDataError, InvalidArgumentError, format_count
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.tabular import TabularResult
from fiftyone_dualmem.core.verdicts import get_verdict_mask
from fiftyone_dualmem.evaluation.api.recalibrate import calibrate_thresholds, commit_thresholds
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.fit import fit_run_filter
from fiftyone_dualmem.filtering.api.options import FitOptions
from fiftyone_dualmem.filtering.api.scores import ensure_scores
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.filtering.presets import LABEL_FREE
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.review.api.queue import replace_queue, require_queue_size
from fiftyone_dualmem.review.grouping import AUDIT
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult(TabularResult):
    reviewed: int
    novel: int
    needed: int  # number of additional independent novel boxes
    filter: Filter | None
    outcome: str = ""

    @property
    def summary(self) -> str:
        counts = (
            f"The audit has {format_count(self.reviewed, 'consecutive verdict')}, of which {self.novel:,} are novel."
        )
        if self.filter:
            return f"{counts} {self.outcome} {self.filter.summary}"
        estimate = ""
        if self.novel:
            estimate = f", or about {math.ceil(self.needed * self.reviewed / self.novel):,} more verdicts"
        requirement = f"A filter needs {self.needed:,} more novel boxes in other scenes{estimate}."
        return f"{counts} {requirement} Run `build_audit` again."

    def rows(self) -> list[tuple[object, ...]]:
        return list(self.filter.rows()) if self.filter else []


def _shuffle_unknown_rows(context: RunContext) -> IntArray:
    if context.run.discovery:
        raise InvalidArgumentError(
            f"{context.run.pred_field!r} is a discovery field, which has no unknown stream or filter to audit."
        )
    context.require_unknowns()
    rows = np.flatnonzero(context.predictions.unknown)
    boxes = context.predictions.context.boxes[rows]
    sort_keys = hash_rows(hash_values("audit"), context.scope.keys[boxes.image_index], *boxes.xyxy.T)
    return rows[np.argsort(sort_keys, kind="stable")]


@with_dataset_lock
def build_audit(
    samples: SampleCollection, pred_field: str, *, size: int = AUDIT_SIZE, key: str = DEFAULT_KEY
) -> fo.DatasetView:
    """Queue a random sample of all the dataset's unknown boxes, including suppressed ones.

    Review every box, and choose `novel` only if it localizes a novel object correctly. Then call
    `calibrate_from_audit`.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        size: how many boxes to queue.
        key: the run's name.

    Example:
        ```python
        queue = dm.build_audit(dataset, "predictions", size=150)
        ```
    """
    require_queue_size(size)
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key, may_start=True))
    order = _shuffle_unknown_rows(context)
    rows = order[~context.boxes.get_flag("verdict")[order]][:size]
    return replace_queue(context, context.boxes[rows], np.full(len(rows), AUDIT), AUDIT)


@with_dataset_lock
def calibrate_from_audit(
    samples: SampleCollection,
    pred_field: str,
    *,
    alpha: float | None = None,
    confidence: float | None = None,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: Progress = None,
) -> AuditResult:
    """Calibrate the filter on the audit's novel boxes and apply it, or report how many more are needed.

    With too few novel boxes, nothing changes. A run without a filter gets the label-free scorer, with a recall
    guarantee from the audit. Like `build_audit`, this uses the whole dataset.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        alpha: the largest fraction of novel boxes that may be suppressed. By default the run's, else 0.1.
        confidence: the confidence level of the recall guarantee. By default the run's, else 0.9.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: how many threads read images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        print(dm.calibrate_from_audit(dataset, "predictions", alpha=0.1))
        ```
    """
    execution = ExecutionOptions(batch_size, num_workers, progress=progress)
    context = read_run_context(get_root_dataset(samples), open_run(samples, pred_field, key))
    default_budget = context.run.budget or Budget()
    if alpha is None:
        alpha = default_budget.alpha
    if confidence is None:
        confidence = default_budget.confidence or FitOptions.confidence
    budget = Budget(alpha, confidence)
    boxes = context.boxes
    order = _shuffle_unknown_rows(context)
    audited_rows = order[np.logical_and.accumulate(boxes.get_flag("verdict")[order])]
    novel_rows = audited_rows[get_verdict_mask(boxes.attrs["verdict"][audited_rows], "is_novel")]
    scenes = context.find_scenes(context.predictions.predicted)
    missing_scene_count = budget.min_sample_count - len(np.unique(scenes[boxes.image_index[novel_rows]]))
    if missing_scene_count > 0:
        return AuditResult(len(audited_rows), len(novel_rows), missing_scene_count, None)

    if context.filter is None:
        context = fit_run_filter(context, FitOptions(alpha, confidence, LABEL_FREE), execution)
    scores = ensure_scores(context, execution)
    calibrated_filter = calibrate_thresholds(
        context, scores, indices_to_mask(len(boxes), novel_rows), boxes.count_per_image(audited_rows) > 0, scenes
    )
    try:
        calibrated_filter = calibrated_filter.with_alpha(alpha, confidence)
    except InsufficientDataError:
        effective_size = (
            calibrated_filter.calibration.effective_sample_size if len(calibrated_filter.calibration.scores) else 0
        )
        return AuditResult(
            len(audited_rows), len(novel_rows), max(math.ceil(budget.min_sample_count - effective_size), 1), None
        )
    return AuditResult(
        len(audited_rows),
        len(novel_rows),
        0,
        calibrated_filter,
        commit_thresholds(context, calibrated_filter, scores, execution),
    )
