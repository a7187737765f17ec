"""Fit a filter's memories and thresholds on exhaustively labeled images."""

from dataclasses import replace

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray, StringArray
from fiftyone_dualmem.core.box_features import ImageDetections
from fiftyone_dualmem.core.boxes import Boxes, Images
from fiftyone_dualmem.core.classes import normalize_class_name
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.errors import (
    InsufficientDataError,
)
from fiftyone_dualmem.core.geometry import find_best_overlap
from fiftyone_dualmem.core.hashing import hash_values, sample_by_hash
from fiftyone_dualmem.core.matching import MATCH_IOU
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.core.scenes import Scenes
from fiftyone_dualmem.core.threads import map_parallel
from fiftyone_dualmem.filtering.api.changes import plan_run_changes
from fiftyone_dualmem.filtering.api.context import RunContext, read_filter, read_run_context
from fiftyone_dualmem.filtering.api.embedding import choose_critic, ensure_embeddings
from fiftyone_dualmem.filtering.api.options import FitOptions
from fiftyone_dualmem.filtering.api.scores import compute_context_fingerprints
from fiftyone_dualmem.filtering.api.settings import resolve_image_selection
from fiftyone_dualmem.filtering.drift import DriftReference
from fiftyone_dualmem.filtering.leave_classes_out import LeaveClassesOutEstimate
from fiftyone_dualmem.filtering.model import Filter
from fiftyone_dualmem.filtering.object_selector import ObjectSelector
from fiftyone_dualmem.filtering.presets import LABEL_FREE, LABEL_FREE_HINT, get_preset
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.io.image_statistics import compute_perceptual_hash, compute_scene_signatures
from fiftyone_dualmem.models.encoders import DETECTOR_QUERY_CRITIC, Critic
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage import fields
from fiftyone_dualmem.storage.commit import commit_changes
from fiftyone_dualmem.storage.lock import with_dataset_lock
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.scenes import compute_scene_keys
from fiftyone_dualmem.storage.selection import SampleCollection

_DRIFT_SAMPLE_SIZE = 20_000  # boxes for the drift reference
_SELECTOR_SAMPLE_SIZE = 20_000  # boxes for the object selector
_MIN_KNOWN_OBJECT_CONFIDENCE = 0.5  # from which a known detection counts as an object
_MIN_QUERY_COVERAGE = 0.99  # fraction of the boxes that must have a query embedding for the scorer to use them


@with_dataset_lock
def fit_filter(
    samples: SampleCollection,
    pred_field: str,
    *,
    alpha: float = FitOptions.alpha,
    confidence: float = FitOptions.confidence,
    preset: str = FitOptions.preset,
    critic: str | None = None,
    embeddings: PathLike | None = None,
    hold_out: float = FitOptions.hold_out,
    seed: int = FitOptions.seed,
    key: str = DEFAULT_KEY,
    batch_size: int | None = None,
    num_workers: int | None = None,
    ray: str | None = None,
    progress: Progress = None,
) -> Filter:
    """Fit a filter on the collection's exhaustively labeled images, and store it in the run.

    All unknown boxes of those images are used, including those that a view hides.
    Missing embeddings are computed. If only the budget differs from the stored filter's, the scorer is reused.
    Boxes that a previous filter scored are updated, in the whole dataset.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        alpha: the largest fraction of novel boxes that may be suppressed.
        confidence: the confidence level of the recall guarantee. Only the default preset has one.
        preset: "default"; "paper"; or "label-free", which needs no labels for novel objects.
        critic: the model. By default, what `compute_embeddings` used, else the preset's own.
        embeddings: precomputed embeddings, as in `compute_embeddings`.
        hold_out: the fraction of the labeled images to hold out for evaluation.
        seed: the seed of the random split.
        key: the run's name.
        batch_size: the model's batch size.
        num_workers: the number of image-loading threads.
        ray: a Ray cluster's address, or "local".
        progress: whether to show progress, or a callback.

    Example:
        ```python
        fitted = dm.fit_filter(dataset.match_tags("calibration"), "predictions", alpha=0.1)
        fitted.save("filter.safetensors")
        ```
    """
    options = FitOptions(alpha, confidence, preset, critic, embeddings, seed, hold_out)
    execution = ExecutionOptions(batch_size, num_workers, ray, progress=progress)
    context = read_run_context(samples, open_run(samples, pred_field, key, may_start=preset == LABEL_FREE))
    context = fit_run_filter(context, options, execution)
    commit_changes(context.dataset, plan_run_changes(context, execution, tagged=True))
    return context.require_filter()


def fit_run_filter(context: RunContext, options: FitOptions, execution: ExecutionOptions) -> RunContext:
    """Return `context` with a newly fitted filter. The caller commits it."""
    preset = get_preset(options.preset)
    budget = preset.make_budget(options.alpha, options.confidence)
    image_mask, scene_keys = _select_calibration_images(context, options)
    # The recall guarantee covers all unknown boxes, so those that a view hides are calibrated on too.
    full_context = context.with_visible_mask(True)
    full_context.require_unknowns()
    tags = _get_training_tags(full_context, options)
    passes_prefilter = full_context.predictions.passes_prefilter
    requested_mask = passes_prefilter & image_mask[full_context.boxes.image_index]
    # Validate the labels before the slow embedding step.
    preset.split_calibration_rows(
        scene_keys[full_context.boxes.image_index[requested_mask]],
        tags[requested_mask],
        scene_keys[image_mask],
        budget,
        options.seed,
    )

    full_context, critic = choose_critic(full_context, options.critic, options.embeddings, options.preset)
    stage = "Embedding"
    if remaining_count := int(
        (passes_prefilter & ~requested_mask & ~full_context.embeddings.has_embeddings(critic)).sum()
    ):
        stage = f"Embedding the calibration boxes ({remaining_count:,} others are not embedded yet)"
    has_embedding = ensure_embeddings(full_context, critic, requested_mask, execution, stage)
    fitted_filter = _compute_filter(
        full_context, options, critic, image_mask, scene_keys, has_embedding, tags, execution
    )
    is_recalibrated = len(fitted_filter.examples.images) != image_mask.sum()
    if fitted_filter.object_selector is None and options.preset != LABEL_FREE and not is_recalibrated:
        fitted_filter = replace(
            fitted_filter, object_selector=_fit_object_selector(full_context, fitted_filter, has_embedding, scene_keys)
        )
    return context.with_run(full_context.run).with_filter(fitted_filter.with_alpha(options.alpha, options.confidence))


def _fit_object_selector(
    context: RunContext, fitted_filter: Filter, has_embedding: BoolArray, scene_keys: IntArray
) -> ObjectSelector | None:
    """Fit the object selector on all boxes of a sample of the calibration images."""
    if fitted_filter.query_dimensions:
        has_embedding = has_embedding & context.embeddings.has_embeddings(DETECTOR_QUERY_CRITIC)
    rows = context.predictions.sample_rows(has_embedding, _SELECTOR_SAMPLE_SIZE)
    scores = np.full(len(context.boxes), np.nan)
    scores[rows] = fitted_filter.score_features(
        context.compute_features(fitted_filter.critic, rows, scene_keys, bool(fitted_filter.query_dimensions))
    )
    detections = context.predictions.context
    keys = context.scope.keys
    image_rows = np.flatnonzero(detections.boxes.count_per_image(rows)[detections.boxes.image_index])
    image_rows = image_rows[
        np.argsort(keys[detections.boxes.image_index[image_rows]], kind="stable")
    ]  # independent of sample order
    sample_detections = ImageDetections(
        detections.boxes[image_rows], detections.stream[image_rows], detections.known[image_rows]
    )
    truth = context.truth
    return ObjectSelector.fit(
        sample_detections, scores[image_rows], truth.boxes[truth.novel & ~truth.boxes.get_flag("iscrowd")], scene_keys
    )


def _select_calibration_images(context: RunContext, options: FitOptions) -> tuple[BoolArray, IntArray]:
    """Return the mask of the calibration images, and each image's scene key. Scenes are held out as a whole."""
    labeled_mask = context.complete
    image_mask = context.predictions.predicted.copy() if options.preset == LABEL_FREE else labeled_mask.copy()
    scene_keys = compute_scene_keys(context.scope, context.run.scene_field, image_mask)
    if options.calibration is None:
        labeled_scenes = np.unique(scene_keys[labeled_mask])
        image_mask &= ~np.isin(
            scene_keys, labeled_scenes[sample_by_hash(labeled_scenes, options.hold_out, options.seed, "evaluation")]
        )
    else:
        image_mask &= resolve_image_selection(context.scope, options.calibration, "the calibration list")
    if not image_mask.any():
        raise InsufficientDataError(
            "No calibration image has both predictions and exhaustive labels, which are needed to identify background.",
            hint=f"Label every object on some images, and run `tag_unknowns`. {LABEL_FREE_HINT}",
        )
    return image_mask, scene_keys


def _get_training_tags(context: RunContext, options: FitOptions) -> StringArray:
    """Return each box's training tag. A label-free fit gets only the tag "known"."""
    if options.preset != LABEL_FREE:
        return context.tags.tag
    return np.where(find_known_object_boxes(context, context.truth.boxes[context.truth.known]), "known", "")


def find_known_object_boxes(context: RunContext, labeled_objects: Boxes) -> BoolArray:
    """Return which boxes overlap a known object: one of `labeled_objects`, or a confident known detection."""
    boxes = context.boxes
    confident_detections = boxes[context.predictions.context.known & ~(boxes.confidence < _MIN_KNOWN_OBJECT_CONFIDENCE)]
    overlaps = [
        find_best_overlap(boxes.xyxy, boxes.image_index, objects.xyxy, objects.image_index)[0]
        for objects in (labeled_objects, confident_detections)
    ]
    return np.maximum(*overlaps) >= MATCH_IOU


def _should_use_queries(context: RunContext, options: FitOptions, critic: Critic, has_embedding: BoolArray) -> bool:
    if (
        not get_preset(options.preset).uses_query
        or critic == DETECTOR_QUERY_CRITIC
        or DETECTOR_QUERY_CRITIC not in context.critics
    ):
        return False
    return bool(context.embeddings.has_embeddings(DETECTOR_QUERY_CRITIC)[has_embedding].mean() > _MIN_QUERY_COVERAGE)


def _get_novel_classes(context: RunContext, rows: IntArray, row_tags: StringArray) -> StringArray:
    """Return the class of the novel object that each of `rows` matches or partly overlaps, or ""."""
    truth = context.truth
    names = context.get_matched_values(np.where(truth.novel, truth.boxes.label, ""))[rows]
    names[~np.isin(row_tags, ("pos", "amb")) | ~names.astype(bool)] = ""
    return names


def _compute_filter(
    context: RunContext,
    options: FitOptions,
    critic: Critic,
    image_mask: BoolArray,
    scene_keys: IntArray,
    has_embedding: BoolArray,
    tags: StringArray,
    execution: ExecutionOptions,
) -> Filter:
    run = context.run
    boxes = context.boxes
    keys = context.scope.keys
    preset = get_preset(options.preset)
    has_query = _should_use_queries(context, options, critic, has_embedding)
    if has_query:
        has_embedding = has_embedding & context.embeddings.has_embeddings(DETECTOR_QUERY_CRITIC)
    # Pre-filtered novel boxes count as lost, so they are sampled together with those that calibrate the threshold.
    prefiltered_mask = ~context.predictions.passes_prefilter & (tags == "pos") & image_mask[boxes.image_index]
    sample_mask = preset.sample_fit_rows(
        has_embedding | prefiltered_mask, tags, keys[boxes.image_index], boxes.xyxy, options.seed
    )
    prefiltered_mask &= sample_mask & preset.get_threshold_mask(
        scene_keys[boxes.image_index], scene_keys[image_mask], options.seed
    )
    rows = np.flatnonzero(sample_mask & has_embedding)
    rows = rows[np.argsort(keys[boxes.image_index[rows]], kind="stable")]  # independent of sample order
    image_order = np.flatnonzero(image_mask)[np.argsort(keys[image_mask], kind="stable")]
    row_tags = tags[rows]
    novel_classes = _get_novel_classes(context, rows, row_tags)

    critics = [critic, DETECTOR_QUERY_CRITIC] if has_query else [critic]
    fingerprints = [context.embeddings.get_fingerprints(used_critic)[rows] for used_critic in critics]
    settings = (options.preset, int(options.seed), run.prefilter.hash_key, run.known_classes, list(novel_classes))
    filter_id = hash_values(
        settings, scene_keys[image_order], compute_context_fingerprints(context)[rows], row_tags, *fingerprints
    )
    if run.prefilter.description or preset.revision > 1:
        filter_id = hash_values(filter_id, preset.revision, np.sort(keys[boxes.image_index[prefiltered_mask]]))
    stored_filter = read_filter(context.dataset, run)
    if stored_filter and stored_filter.id == filter_id:
        return stored_filter  # keeps the thresholds that an audit or a recalibration may have set

    budget = preset.make_budget(options.alpha, options.confidence)
    with create_progress_bar("Fitting", 2, execution.progress, "fits") as bar:
        features = context.compute_features(critic, rows, scene_keys, has_query)
        scorer, calibration = preset.fit(features, row_tags, scene_keys[image_order], budget, options.seed)
        if options.preset != LABEL_FREE:
            calibration = calibration.with_prefilter_losses(
                scene_keys[boxes.image_index[prefiltered_mask]], boxes.size_class[prefiltered_mask]
            )
        bar.update()
        leave_classes_out = LeaveClassesOutEstimate.from_calibration_set(
            preset, features, row_tags, novel_classes, scene_keys[image_order], options.seed
        )
        bar.update()
    reference_features = features
    if len(rows) < has_embedding.sum():
        reference_features = context.compute_features(
            critic, context.predictions.sample_rows(has_embedding, _DRIFT_SAMPLE_SIZE), scene_keys
        )
    examples = Boxes(
        Images(keys[image_order], boxes.images.name[image_order], boxes.images.size[image_order]),
        np.searchsorted(keys[image_order], keys[boxes.image_index[rows]]),
        boxes.xyxy[rows],
        np.where(row_tags == "pos", novel_classes, ""),
        boxes.confidence[rows],
    )
    detector_labels = {normalize_class_name(label) for label in set(boxes.label[image_mask[boxes.image_index]])}
    return Filter(
        id=filter_id,
        preset=options.preset,
        critic=replace(critic, revision=context.embeddings.get_revision(critic)),
        dimensions=features.embeddings.shape[1],
        query_dimensions=features.query.shape[1],
        prefilter=run.prefilter,
        known_classes=run.known_classes,
        detector_labels=tuple(sorted(detector_labels)),
        categories=fields.read_categories(context.dataset, run.pred_field),
        examples=examples,
        perceptual_hashes=np.fromiter(map_parallel(compute_perceptual_hash, boxes.images.path[image_order]), np.int64),
        scorer=scorer,
        calibration=calibration,
        budget=budget,
        drift_reference=DriftReference.from_features(reference_features, context.compute_pixel_statistics(rows)),
        leave_classes_out=leave_classes_out,
        scenes=Scenes(
            scene_keys[image_order], compute_scene_signatures(boxes.images.path[image_order], keys[image_order])
        ),
    )
