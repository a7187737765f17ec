"""Comparison of several detectors, tasks or filters on the images that are held out for all of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.errors import InsufficientDataError, MissingPrerequisiteError, format_names
from fiftyone_dualmem.core.matching import TAGS
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.api.diagnosis import fit_signal_probes
from fiftyone_dualmem.evaluation.api.evaluate import build_report
from fiftyone_dualmem.evaluation.api.open_world import EvaluationInputs
from fiftyone_dualmem.evaluation.metrics.protocols import Protocol, get_protocol
from fiftyone_dualmem.evaluation.reports.comparison import Comparison
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import read_run_context
from fiftyone_dualmem.filtering.api.scores import ensure_scores
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_on_success
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.runs import Run, find_run, read_runs
from fiftyone_dualmem.storage.selection import SampleCollection, get_root_dataset


@with_dataset_lock
def compare(
    samples: SampleCollection,
    keys: str | Sequence[str] | None = None,
    *,
    protocol: str = "default",
    probes: bool = False,
    batch_size: int | None = None,
    num_workers: int | None = None,
    progress: Progress = None,
) -> Comparison:
    """Evaluate several runs on the same images.

    It uses the images that have labels and predictions in every run, and are in no run's calibration set.

    Args:
        samples: a dataset or a view.
        keys: the run keys. By default, all runs that have ground truth.
        protocol: as in `evaluate_open_world`.
        probes: also compute each signal's AUROC on those images, as `diagnose` does.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.compare(dataset, ["prob", "owdetr"], protocol="prob").to_csv("comparison.csv")
        ```
    """
    evaluation_protocol = get_protocol(protocol)
    execution = ExecutionOptions(batch_size, num_workers, progress=progress)
    entries = [EvaluationInputs.from_run_context(read_run_context(samples, run)) for run in _select_runs(samples, keys)]
    run_image_masks = np.array([entry.image_mask for entry in entries])
    image_mask = np.logical_and.reduce(run_image_masks)
    if not image_mask.any():
        raise InsufficientDataError(
            "No labeled image has predictions and is outside the calibration set in all of the runs "
            f"{format_names(entry.context.run.key for entry in entries)}.",
            hint="Fit the filters on the same calibration images, or compare fewer runs.",
        )
    complete_mask = np.logical_and.reduce([entry.truth.complete for entry in entries])
    records: list[dict[str, Any]] = []
    notes: list[str] = []
    with ExitStack() as commits:
        for entry in entries:
            restricted = replace(entry, image_mask=image_mask, truth=replace(entry.truth, complete=complete_mask))
            scores = ensure_scores(entry.context, execution)
            aurocs = _compute_aurocs(restricted, progress) if probes else {}
            records += _iterate_records(restricted, evaluation_protocol, scores, aurocs)
            notes += [note for note in restricted.notes if note not in notes]
            commits.enter_context(
                commit_on_success(get_root_dataset(samples), plan_run_changes(entry.context, execution, scores=scores))
            )
    excluded_mask = run_image_masks.any(axis=0) & ~image_mask
    return Comparison(evaluation_protocol, int(image_mask.sum()), int(excluded_mask.sum()), records, notes)


def _select_runs(samples: SampleCollection, keys: str | Sequence[str] | None) -> list[Run]:
    if keys is None:
        runs = [run for run in read_runs(samples) if run.gt_field]
    else:
        unique_keys = [keys] if isinstance(keys, str) else dict.fromkeys(keys)
        runs = [find_run(samples, key) for key in unique_keys]
    if not runs:
        raise MissingPrerequisiteError(
            "There is no run to compare.", hint="Run `tag_unknowns` for each detector, with a distinct `key`."
        )
    return runs


def _compute_aurocs(entry: EvaluationInputs, progress: Progress) -> dict[str, float]:
    context = entry.context
    complete_mask = entry.image_mask & entry.truth.complete
    context = context.with_visible_mask(context.predictions.visible & complete_mask[context.boxes.image_index])
    probes = fit_signal_probes(context, context.get_sampled_mask(), progress).probes
    return {f"auroc_{name}": probe.auroc for name, probe in probes.items()}


def _iterate_records(
    entry: EvaluationInputs, protocol: Protocol, scores: FloatArray, aurocs: dict[str, float]
) -> Iterator[dict[str, Any]]:
    """Yield the record of the run's raw stream, then that of its filtered stream if it has a filter."""
    run = entry.context.run
    report = build_report(entry.context, scores, entry.image_mask & entry.truth.complete)
    open_world = entry.compute_metrics(protocol, scores)

    def make_record(stream: str, fitted_filter: Filter | None, metrics: Mapping[str, Any]) -> dict[str, Any]:
        tags = report.evaluation_set.boxes.attrs["tag"][~report.get_suppressed_mask(fitted_filter)]
        return {
            "run": run.key,
            "stream": stream,
            "predictions": run.pred_field,
            "known_classes": run.split or str(len(run.known_classes)),
            "critic": fitted_filter.critic.name if fitted_filter else None,
            "alpha": fitted_filter.alpha if fitted_filter else None,
            "protocol": protocol.name,
            "images": open_world.images,
            **{tag: int((tags == tag).sum()) for tag in TAGS},
            **metrics,
        }

    yield make_record("raw", None, report.raw | open_world.raw | aurocs)
    if entry.context.filter:
        yield make_record("filtered", entry.context.filter, report.filtered | open_world.filtered)
