"""The end-to-end pipeline in one call, with a newly fitted filter or an existing one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fiftyone_dualmem.core.arrays import BoolArray
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, HOLD_OUT
from fiftyone_dualmem.core.errors import InsufficientDataError, InvalidArgumentError, MissingPrerequisiteError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.api.diagnosis import fit_signal_probes
from fiftyone_dualmem.evaluation.api.evaluate import evaluate_run
from fiftyone_dualmem.evaluation.api.methods import measure_methods
from fiftyone_dualmem.evaluation.reports.report import Report
from fiftyone_dualmem.filtering.api.apply import attach_filter, configure_run_for_filter
from fiftyone_dualmem.filtering.api.changes import plan_held_out_tag, plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext
from fiftyone_dualmem.filtering.api.embedding import choose_critic
from fiftyone_dualmem.filtering.api.fit import fit_run_filter
from fiftyone_dualmem.filtering.api.options import UNSET, FitOptions, ImageSelection, RunSettingsUpdate, Unset
from fiftyone_dualmem.filtering.api.tag import read_context_with_settings
from fiftyone_dualmem.filtering.model import Filter, to_filter
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.selection import SampleCollection


@with_dataset_lock
def run(
    samples: SampleCollection,
    pred_field: str,
    gt_field: str | None = "ground_truth",
    *,
    known_classes: str | Sequence[str],
    calibration: ImageSelection | None = None,
    alpha: float = FitOptions.alpha,
    confidence: float = FitOptions.confidence,
    preset: str = FitOptions.preset,
    critic: str | None = None,
    embeddings: PathLike | None = None,
    unknown_label: str | Unset = UNSET,
    known_only: ImageSelection | None = None,
    empty: ImageSelection | None = None,
    top_k: int | Unset | None = UNSET,
    min_confidence: float | Unset | None = UNSET,
    scene_field: str | Unset | None = UNSET,
    seed: int = FitOptions.seed,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    ray: str | None = None,
    cache: bool = False,
    progress: Progress = None,
) -> Report:
    """Tag and embed the unknown boxes, fit and apply a filter, and evaluate the result.

    See `tag_unknowns`, `compute_embeddings` and `fit_filter` for details of the arguments.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        gt_field: may be None for the "label-free" preset.
        known_classes: the detector's classes: a list, or a split such as "m-owodb/t1".
        calibration: the images to fit on; the other labeled images are evaluated. By default, a seeded random 75% of
            the labeled images.
        alpha: the maximum fraction of novel boxes that may be suppressed.
        confidence: the confidence level of the recall guarantee.
        preset: "default", "paper" or "label-free".
        critic: the model that embeds the boxes.
        embeddings: precomputed embeddings, as in `compute_embeddings`.
        unknown_label: the label of unknown boxes.
        known_only: images on which only the known classes were labeled.
        empty: images without labels that are confirmed to contain no object.
        top_k: the maximum number of unknown boxes to keep on each image.
        min_confidence: the minimum confidence of an unknown box to keep.
        scene_field: a sample field that names each image's scene, or "folder".
        seed: the seed of the random split.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        ray: a Ray cluster's address, or "local".
        cache: also store embeddings in the user's cache directory.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        report = dm.run(dataset, "predictions", "ground_truth", known_classes="m-owodb/t1")
        report.save("report/")
        ```
    """
    settings = RunSettingsUpdate(
        gt_field, known_classes, unknown_label, known_only, empty, top_k, min_confidence, scene_field
    )
    options = FitOptions(alpha, confidence, preset, critic, embeddings, seed, HOLD_OUT, calibration)
    execution = ExecutionOptions(batch_size, num_workers, ray, cache, progress)
    context = fit_run_filter(read_context_with_settings(samples, pred_field, key, settings), options, execution)
    return _report_and_commit(context, execution, tag_mask=True)


@with_dataset_lock
def run_evaluation(
    samples: SampleCollection,
    pred_field: str,
    gt_field: str = "ground_truth",
    *,
    known_classes: str | Sequence[str],
    filter: Filter | PathLike | None = None,
    alpha: float | None = None,
    embeddings: PathLike | None = None,
    protocol: str = "default",
    unknown_label: str | Unset = UNSET,
    known_only: ImageSelection | None = None,
    empty: ImageSelection | None = None,
    top_k: int | Unset | None = UNSET,
    min_confidence: float | Unset | None = UNSET,
    scene_field: str | Unset | None = UNSET,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    ray: str | None = None,
    cache: bool = False,
    progress: Progress = None,
) -> Report:
    """Run the pipeline without fitting: evaluate `filter`, else the run's filter, else only the raw stream.

    `filter` includes its pre-filter settings. See `tag_unknowns` and `apply_filter` for details of the arguments.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        gt_field: the field of labels.
        known_classes: the detector's classes: a list, or a split such as "m-owodb/t1".
        filter: a filter or its file.
        alpha: a new budget for the filter.
        embeddings: precomputed embeddings, as in `compute_embeddings`.
        protocol: the evaluation protocol, as in `evaluate_open_world`.
        unknown_label: the label of unknown boxes.
        known_only: images on which only the known classes were labeled.
        empty: images without labels that are confirmed to contain no object.
        top_k: the maximum number of unknown boxes to keep on each image.
        min_confidence: the minimum confidence of an unknown box to keep.
        scene_field: a sample field that names each image's scene, or "folder".
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of threads that read images.
        ray: a Ray cluster's address, or "local".
        cache: also store embeddings in the user's cache directory.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        report = dm.run_evaluation(dataset, "predictions", known_classes=["car"], filter="filter.safetensors")
        ```
    """
    settings = RunSettingsUpdate(
        gt_field, known_classes, unknown_label, known_only, empty, top_k, min_confidence, scene_field
    )
    execution = ExecutionOptions(batch_size, num_workers, ray, cache, progress)
    if provided_filter := to_filter(filter):
        settings = _with_filter_prefilter(provided_filter, settings)
    context = read_context_with_settings(samples, pred_field, key, settings)
    if provided_filter:
        context = context.with_run(configure_run_for_filter(context.run, provided_filter))
    if provided_filter or context.filter or alpha is not None:
        context = attach_filter(context, provided_filter, alpha, embeddings)
    elif embeddings is not None:
        context, _ = choose_critic(context, None, embeddings, FitOptions.preset)
    return _report_and_commit(context, execution, context.predictions.visible, protocol)


def _with_filter_prefilter(fitted_filter: Filter, settings: RunSettingsUpdate) -> RunSettingsUpdate:
    prefilter = fitted_filter.prefilter
    pairs = (
        (settings.unknown_label, prefilter.unknown_label),
        (settings.top_k, prefilter.top_k),
        (settings.min_confidence, prefilter.min_confidence),
    )
    if any(requested not in (UNSET, stored) for requested, stored in pairs):
        raise InvalidArgumentError(
            "`unknown_label`, `top_k` and `min_confidence` are part of the filter, which was fitted with "
            f"{prefilter.unknown_label!r}, {prefilter.top_k} and {prefilter.min_confidence}.",
            hint="Omit them.",
        )
    return replace(
        settings, unknown_label=prefilter.unknown_label, top_k=prefilter.top_k, min_confidence=prefilter.min_confidence
    )


def _report_and_commit(
    context: RunContext, execution: ExecutionOptions, tag_mask: BoolArray | bool, protocol: str = "default"
) -> Report:
    """Evaluate the run, with probes and the method comparison, and commit its changes."""
    report, scores = evaluate_run(context, execution, protocol)
    sampled_mask = context.get_sampled_mask()
    report.diagnosis = fit_signal_probes(context, sampled_mask, execution.progress)
    with suppress(MissingPrerequisiteError, InsufficientDataError):  # no filter, or too few labeled images
        report.methods = measure_methods(context, scores, sampled_mask & context.complete, execution.progress)
    changes = plan_run_changes(context, execution, tag_mask, scores)
    if context.filter:
        changes.image_tag = plan_held_out_tag(context)
    commit_changes(context.dataset, changes)
    return report
